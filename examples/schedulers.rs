//! One mean on each of the four schedulers.

mod common;

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use tidemill::Result;
use tidemill::prelude::*;

/// Times the mean of many random numbers on every scheduler.
#[derive(Parser)]
struct Args {
    /// How many millions of numbers
    #[arg(long, default_value_t = 400, value_name = "N")]
    millions: usize,
    /// The cluster: local-cluster, or a Dask scheduler at tcp://HOST:PORT or tls://HOST:PORT
    #[arg(long, default_value = "local-cluster", value_name = "NAME")]
    cluster: Scheduler,
    #[command(flatten)]
    limits: common::Limits,
}

fn main() -> ExitCode {
    tidemill::worker_entry();
    common::exit_code(race(&Args::parse()))
}

fn race(args: &Args) -> Result<()> {
    let runtime = args.limits.builder().build()?;
    let mean = Random::new(7).normal([args.millions, 1_000_000])?.mean(..)?;

    println!("{:<22} {:>10} {:>10}  mean", "scheduler", "first run", "second run");
    for scheduler in
        [Scheduler::Sync, Scheduler::Threads, Scheduler::Processes, args.cluster.clone()]
    {
        // The first run also starts the workers, or joins the cluster.
        let run = || {
            let began = Instant::now();
            let value = runtime.with_scheduler(scheduler.clone()).compute(&mean)?.item::<f64>()?;
            Ok::<_, tidemill::Error>((began.elapsed().as_secs_f64(), value))
        };
        match run().and_then(|first| Ok((first, run()?))) {
            Ok(((first, _), (second, value))) => {
                println!("{scheduler:<22} {first:>8.3} s {second:>8.3} s  {value:.9}")
            }
            Err(error) if scheduler == args.cluster => println!("{scheduler:<22} {error}"),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
