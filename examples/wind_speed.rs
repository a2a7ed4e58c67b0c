//! The time mean of the wind speed, from its two components.

mod common;

use std::process::ExitCode;

use clap::Parser;
use tidemill::prelude::*;

/// The time mean of the wind speed, from its two components.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    files: common::Gridded,
    /// The eastward component
    #[arg(long, value_name = "NAME", default_value = "u10")]
    u: String,
    /// The northward component
    #[arg(long, value_name = "NAME", default_value = "v10")]
    v: String,
}

fn main() -> ExitCode {
    tidemill::worker_entry();
    let args = Args::parse();
    args.files.run(|dataset, out| {
        let (u, v) = (dataset.var(&args.u)?, dataset.var(&args.v)?);
        let mut speed = (u.square() + v.square())?
            .sqrt()
            .with_name("speed")
            .with_attr("long_name", "mean wind speed");
        if let Some(units) = u.attrs().get("units") {
            speed = speed.with_attr("units", units.clone());
        }
        speed.mean(speed.time_dim()?)?.export(out, true)
    })
}
