//! Builds and runs a tree of tiny delayed calls, to show what one costs.

mod common;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use tidemill::prelude::*;

/// Adds one to each of many numbers, and adds those up in pairs.
#[derive(Parser)]
struct Args {
    /// How many numbers there are
    #[arg(long, default_value_t = 1 << 16, value_parser = clap::value_parser!(u64).range(1..))]
    leaves: u64,
    /// A CSV file for the total
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    flags: common::Flags,
}

#[delayed]
fn add(a: u64, b: u64) -> u64 {
    a + b
}

fn main() -> ExitCode {
    tidemill::worker_entry();
    let args = Args::parse();
    args.flags.run(|runtime| {
        let began = Instant::now();
        let mut level: Vec<_> = (0..args.leaves).map(|leaf| add(leaf, 1)).collect();
        while level.len() > 1 {
            let pair =
                |pair: &[Delayed<u64>]| if let [a, b] = pair { add(a, b) } else { pair[0].clone() };
            level = level.chunks(2).map(pair).collect();
        }
        common::write_csv(args.out.as_deref(), &format!("total\n{}\n", level[0].compute()?))?;
        let each = began.elapsed().as_secs_f64() * 1e6 / runtime.stats().tasks as f64;
        println!("{} tasks, {each:.2} µs each with building the graph", runtime.stats().tasks);
        common::report(runtime, began);
        Ok(())
    })
}
