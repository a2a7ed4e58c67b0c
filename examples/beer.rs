//! The mean rating of the beers of one style.

mod common;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use tidemill::prelude::*;

/// The mean rating of the beers of one style.
#[derive(Parser)]
struct Args {
    /// The CSV file of beers
    beers: PathBuf,
    /// CSV files of reviews, as a glob in quotes
    reviews: PathBuf,
    /// The style
    #[arg(long, value_name = "NAME", default_value = "American IPA")]
    style: String,
    #[command(flatten)]
    table: common::Tabular,
}

fn main() -> ExitCode {
    tidemill::worker_entry();
    let args = Args::parse();
    args.table.run(&[&args.beers, &args.reviews], || {
        let ids =
            DataFrame::read_csv(&args.beers)?.filter(col("style").eq(&*args.style))?.col("id")?;
        let reviews = DataFrame::read_csv(&args.reviews)?;
        reviews.filter(col("beer_id").is_in_column(&ids))?.select([mean("overall")])
    })
}
