//! An exact quantile over time at each place, for files of any size.

mod common;

use std::process::ExitCode;

use clap::Parser;
use tidemill::prelude::*;

/// An exact quantile over time at each place, for files of any size.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    files: common::Gridded,
    /// The variable
    #[arg(long, value_name = "NAME", default_value = "t2m")]
    var: String,
    /// The quantile, from 0 to 1
    #[arg(long, default_value_t = 0.95)]
    q: f64,
}

fn main() -> ExitCode {
    tidemill::worker_entry();
    let args = Args::parse();
    args.files.run(|dataset, out| {
        let variable = dataset.var(&args.var)?;
        variable.quantile(args.q, variable.time_dim()?)?.export(out, true)
    })
}
