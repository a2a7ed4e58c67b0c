//! The flags and the logging that the command and the examples share.

use std::process::ExitCode;

use tidemill::{Result, Runtime, Scheduler};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(clap::Args)]
pub struct Flags {
    /// The most memory to use, such as 256MiB
    #[arg(long, global = true, value_name = "SIZE")]
    pub memory_limit: Option<String>,
    /// Where tasks run: sync or threads
    #[arg(long, global = true, value_name = "NAME")]
    scheduler: Option<Scheduler>,
    /// How many tasks run at once
    #[arg(long, global = true, value_name = "N")]
    pub threads: Option<usize>,
}

impl Flags {
    /// Does the work on the runtime that the flags ask for, logging as `RUST_LOG` asks.
    pub fn run(&self, work: impl FnOnce(&Runtime) -> Result<()>) -> ExitCode {
        let targets = std::env::var("RUST_LOG").ok().and_then(|text| text.parse::<Targets>().ok());
        let log = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
        tracing_subscriber::registry().with(log.with_filter(targets.unwrap_or_default())).init();

        match self.runtime().and_then(|runtime| runtime.scope(|| work(&runtime))) {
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
