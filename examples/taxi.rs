//! The mean distance of taxi trips, for each number of passengers.

mod common;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use tidemill::prelude::*;

/// The mean distance of taxi trips, for each number of passengers.
#[derive(Parser)]
struct Args {
    /// CSV files of trips, as a glob in quotes
    trips: PathBuf,
    #[command(flatten)]
    table: common::Tabular,
}

fn main() -> ExitCode {
    tidemill::worker_entry();
    let args = Args::parse();
    args.table.run(&[&args.trips], || {
        let trips = DataFrame::read_csv(&args.trips)?.group_by(["passenger_count"]);
        trips.agg([mean("trip_distance"), count().alias("trips")])?.sort(["passenger_count"])
    })
}
