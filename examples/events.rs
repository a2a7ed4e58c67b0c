//! Folds JSON Lines by key: the repositories that had the most pushed to them.

mod common;

use std::cmp::Reverse;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use serde::{Deserialize, Serialize};
use tidemill::prelude::*;

/// The ten repositories with the greatest total size of pushes.
#[derive(Parser)]
struct Args {
    /// Files with lines such as {"kind": "push", "repo": {"name": "a/b"}, "size": 3}
    #[arg(value_name = "GLOB")]
    files: PathBuf,
    /// A CSV file for the result
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    flags: common::Flags,
}

#[derive(Clone, Serialize, Deserialize)]
struct Event {
    kind: Kind,
    repo: Repo,
    size: u64,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Push,
    #[serde(other)]
    Other,
}

#[derive(Clone, Serialize, Deserialize)]
struct Repo {
    name: String,
}

fn main() -> ExitCode {
    tidemill::worker_entry();
    let args = Args::parse();
    args.flags.run(|runtime| {
        let began = Instant::now();
        let top = Bag::<Event>::read_json_lines(&args.files)?
            .filter(|event| event.kind == Kind::Push)
            .fold_by(
                |event| event.repo.name.clone(),
                || 0,
                |total, event| total + event.size,
                |a, b| a + b,
            )
            .top_k(10, |(repo, size)| (*size, Reverse(repo.clone())));

        let rows = top
            .compute()?
            .into_iter()
            .map(|(repo, size)| format!("\"{}\",{size}\n", repo.replace('"', "\"\"")));
        common::write_csv(args.out.as_deref(), &format!("repo,size\n{}", String::from_iter(rows)))?;
        common::report(runtime, began);
        Ok(())
    })
}
