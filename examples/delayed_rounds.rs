//! Seven slow calls that an ordinary `if` chooses, and then their sum: two sleeps on seven threads.

mod common;

use std::path::PathBuf;
use std::process::ExitCode;
use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::Parser;
use tidemill::prelude::*;

const SLEEP: Duration = Duration::from_secs(1);
const WEEK: [&str; 7] =
    ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];

/// Counts a week's rounds, with one slow call for each day.
#[derive(Parser)]
struct Args {
    /// Draw the graph to this .svg or .dot file
    #[arg(long, value_name = "FILE")]
    graph: Option<PathBuf>,
    #[command(flatten)]
    flags: common::Flags,
}

#[delayed(memory = "1MiB")]
fn weekday_rounds(day: usize) -> usize {
    sleep(SLEEP);
    day + 1
}

#[delayed(memory = "1MiB")]
fn weekend_rounds(day: usize) -> usize {
    sleep(SLEEP);
    day * 2
}

#[delayed(memory = "1MiB")]
fn total(rounds: Vec<usize>) -> usize {
    sleep(SLEEP);
    rounds.iter().sum()
}

fn main() -> ExitCode {
    tidemill::worker_entry();
    let mut args = Args::parse();
    args.flags.limits.threads.get_or_insert(WEEK.len());
    args.flags.run(|runtime| {
        let mut rounds = Vec::new();
        for (day, name) in WEEK.into_iter().enumerate() {
            rounds.push(if matches!(name, "Saturday" | "Sunday") {
                weekend_rounds(day)
            } else {
                weekday_rounds(day)
            });
        }
        let week = total(rounds);
        if let Some(path) = &args.graph {
            week.visualize(path)?;
        }
        let began = Instant::now();
        println!("{} rounds, from eight calls of {SLEEP:?} each", week.compute()?);
        common::report(runtime, began);
        Ok(())
    })
}
