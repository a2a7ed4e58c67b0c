//! The flags, the logging and the handling of Ctrl-C that the command and the examples share.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;
use tidemill::runtime::Builder;
use tidemill::{Result, Runtime, Scheduler};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// How long an interrupted program may take to end by itself. Only a user's function, or a blocked write, takes this long.
const GRACE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Limits {
    /// The most memory to use, such as 256MiB
    #[arg(long, global = true, value_name = "SIZE")]
    pub memory_limit: Option<String>,
    /// How many tasks run at once
    #[arg(long, global = true, value_name = "N")]
    pub threads: Option<usize>,
}

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    pub limits: Limits,
    /// Where tasks run: sync, threads, processes, local-cluster, or a Dask scheduler at tcp://HOST:PORT or tls://HOST:PORT
    #[arg(long, global = true, value_name = "NAME")]
    scheduler: Option<Scheduler>,
    /// A directory or an s3:// prefix that a cluster's workers see too, for the chunks that they exchange
    #[arg(long, global = true, value_name = "DIR")]
    shared_dir: Option<PathBuf>,
    /// Saves finished work there, so that a run that is started again does only what is missing
    #[arg(long, global = true, value_name = "DIR")]
    checkpoint: Option<PathBuf>,
    /// Serves a live page of the work on loopback, and prints its address
    #[cfg(feature = "dashboard")]
    #[arg(long, global = true, value_name = "PORT", require_equals = true, num_args = 0..=1, default_missing_value = "0")]
    dashboard: Option<u16>,
    /// Saves that page as one file when the work has ended
    #[cfg(feature = "dashboard")]
    #[arg(long, global = true, value_name = "FILE.html")]
    report: Option<PathBuf>,
}

impl Limits {
    /// A runtime with these limits. Starts logging as `RUST_LOG` asks.
    pub fn builder(&self) -> Builder {
        let targets = std::env::var("RUST_LOG").ok().and_then(|text| text.parse::<Targets>().ok());
        let log = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
        tracing_subscriber::registry().with(log.with_filter(targets.unwrap_or_default())).init();

        let mut builder = Runtime::builder();
        if let Some(limit) = &self.memory_limit {
            builder = builder.memory_limit(limit);
        }
        if let Some(threads) = self.threads {
            builder = builder.threads(threads);
        }
        builder
    }
}

impl Flags {
    /// Does the work on the runtime that the flags ask for.
    pub fn run(&self, work: impl FnOnce(&Runtime) -> Result<()>) -> ExitCode {
        let mut builder = self.limits.builder().progress(true);
        if let Some(scheduler) = &self.scheduler {
            builder = builder.scheduler(scheduler.clone());
        }
        if let Some(dir) = &self.shared_dir {
            builder = builder.shared_dir(dir);
        }
        if let Some(dir) = &self.checkpoint {
            builder = builder.checkpoint(dir);
        }
        let mut signal = None;
        let run = |builder: Builder| interruptible(&builder.build()?, &mut signal, work);
        #[cfg(feature = "dashboard")]
        let run = |builder| self.watched(builder, run);
        let result = run(builder);
        if let (Some(signal), Err(_)) = (signal, &result) {
            // A shell's loop stops only if its child dies of the signal.
            let _ = emulate_default_handler(signal);
        }
        exit_code(result)
    }

    #[cfg(feature = "dashboard")]
    fn watched(&self, builder: Builder, run: impl FnOnce(Builder) -> Result<()>) -> Result<()> {
        use tidemill::dashboard::Dashboard;
        if self.dashboard.is_none() && self.report.is_none() {
            return run(builder);
        }
        self.report.as_deref().map(Dashboard::check_report).transpose()?;
        let dashboard = Dashboard::new()?;
        let server = self.dashboard.map(|port| dashboard.serve(port)).transpose()?;
        server.iter().for_each(|server| eprintln!("dashboard: {}", server.url()));
        let result = run(builder.observer(dashboard.clone()));
        result.and(self.report.iter().try_for_each(|path| dashboard.report(path)))
    }
}

/// Does the work, which a signal cancels.
fn interruptible(
    runtime: &Runtime,
    caught: &mut Option<i32>,
    work: impl FnOnce(&Runtime) -> Result<()>,
) -> Result<()> {
    struct Stop(signal_hook::iterator::Handle, #[expect(dead_code)] mpsc::Sender<()>);
    impl Drop for Stop {
        fn drop(&mut self) {
            self.0.close();
        }
    }
    let (mut signals, (working, ended)) = (Signals::new([SIGINT, SIGTERM])?, mpsc::channel());
    std::thread::scope(|scope| {
        let _stop = Stop(signals.handle(), working);
        std::thread::Builder::new().name("signals".into()).spawn_scoped(scope, move || {
            let signal = *caught.insert(signals.forever().next()?);
            runtime.close();
            let is_late = ended.recv_timeout(GRACE) == Err(mpsc::RecvTimeoutError::Timeout);
            is_late.then(|| emulate_default_handler(signal))
        })?;
        runtime.scope(|| work(runtime))
    })
}

/// Prints the error, if there is one.
pub fn exit_code(result: Result<()>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
