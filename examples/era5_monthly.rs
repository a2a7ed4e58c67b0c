//! The mean over all places for each month of the year, by way of a dataframe.

mod common;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use tidemill::prelude::*;

/// The mean over all places for each month of the year, by way of a dataframe.
#[derive(Parser)]
struct Args {
    /// A NetCDF file, a Zarr store, or a glob in quotes
    path: PathBuf,
    /// The variable
    #[arg(long, value_name = "NAME", default_value = "t2m")]
    var: String,
    #[command(flatten)]
    table: common::Tabular,
}

fn main() -> ExitCode {
    tidemill::worker_entry();
    let args = Args::parse();
    args.table.run(&[&args.path], || {
        let dataset = Dataset::open(&args.path)?;
        let month = col(dataset.time_dim()?).month().alias("month");
        DataFrame::from_dataset(&dataset)?.group_by([month]).agg([mean(&args.var)])?.sort(["month"])
    })
}
