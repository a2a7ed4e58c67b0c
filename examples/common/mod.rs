//! The flags, logging and reporting that all examples share.

use std::process::ExitCode;
use std::time::Instant;

use tidemill::runtime::spill::Bytes;
use tidemill::{Result, Runtime, Scheduler};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(clap::Args)]
pub struct Flags {
    /// The most memory to use, such as 256MiB
    #[arg(long, value_name = "SIZE")]
    pub memory_limit: Option<String>,
    /// Where tasks run: sync or threads
    #[arg(long, value_name = "NAME")]
    scheduler: Option<Scheduler>,
    /// How many tasks run at once
    #[arg(long, value_name = "N")]
    pub threads: Option<usize>,
}

impl Flags {
    /// Runs an example on the runtime that the flags ask for, logging as `RUST_LOG` asks.
    pub fn run(&self, example: impl FnOnce(&Runtime) -> Result<()>) -> ExitCode {
        let targets = std::env::var("RUST_LOG").ok().and_then(|text| text.parse::<Targets>().ok());
        let log = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
        tracing_subscriber::registry().with(log.with_filter(targets.unwrap_or_default())).init();

        match self.runtime().and_then(|runtime| runtime.scope(|| example(&runtime))) {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => {
                eprintln!("error: {error}");
                ExitCode::FAILURE
            }
        }
    }

    fn runtime(&self) -> Result<Runtime> {
        let mut builder = Runtime::builder().progress(true);
        if let Some(limit) = &self.memory_limit {
            builder = builder.memory_limit(limit);
        }
        if let Some(scheduler) = self.scheduler {
            builder = builder.scheduler(scheduler);
        }
        if let Some(threads) = self.threads {
            builder = builder.threads(threads);
        }
        builder.build()
    }
}

/// Prints the time since `began`, and the process's peak memory beside the limit.
pub fn report(runtime: &Runtime, began: Instant) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kibibytes = status
        .split_once("VmHWM:")
        .and_then(|(_, rest)| rest.split_whitespace().next()?.parse::<u64>().ok());
    let peak =
        kibibytes.map_or_else(|| "unknown".into(), |kibibytes| Bytes(kibibytes << 10).to_string());
    let (limit, spilled) =
        (Bytes(runtime.memory_limit()), Bytes(runtime.stats().spill.written_bytes));
    println!(
        "{:.3} s, peak memory {peak} of {limit}, {spilled} spilled",
        began.elapsed().as_secs_f64()
    );
}

/// Writes a small table to `out`, or prints it.
#[allow(dead_code, reason = "not every example has a table")]
pub fn write_csv(out: Option<&std::path::Path>, table: &str) -> Result<()> {
    match out {
        Some(path) => tidemill::runtime::OutputFile::write(path, true, table.as_bytes()),
        None => Ok(std::io::Write::write_all(&mut std::io::stdout(), table.as_bytes())?),
    }
}
