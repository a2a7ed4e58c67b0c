//! The mean over all places for each month of the year.

mod common;

use std::process::ExitCode;

use clap::Parser;
use tidemill::prelude::*;

/// The mean over all places for each month of the year.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    files: common::Gridded,
    /// The variable
    #[arg(long, value_name = "NAME", default_value = "t2m")]
    var: String,
}

fn main() -> ExitCode {
    let args = Args::parse();
    args.files.run(|dataset, out| {
        let variable = dataset.var(&args.var)?;
        let time = variable.time_dim()?;
        let series =
            variable.mean(variable.dims().iter().filter(|dim| *dim != time).collect::<Vec<_>>())?;
        series.group_by(&format!("{time}.month"))?.mean()?.export(out, true)
    })
}
