//! Days a year in runs of three or more above the 90th percentile of that day of the year.

mod common;

use std::process::ExitCode;

use clap::Parser;
use tidemill::prelude::*;

/// Days a year in runs of three or more above the 90th percentile of that day of the year.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    files: common::Gridded,
    /// The variable
    #[arg(long, value_name = "NAME", default_value = "t2m")]
    var: String,
    /// The first year of the base period
    #[arg(long, value_name = "YEAR", default_value = "1991")]
    base_from: String,
    /// Its last year
    #[arg(long, value_name = "YEAR", default_value = "2020")]
    base_to: String,
}

fn main() -> ExitCode {
    tidemill::worker_entry();
    let args = Args::parse();
    args.files.run(|dataset, out| {
        let variable = dataset.var(&args.var)?;
        let time = variable.time_dim()?;
        let (daily, day) = (variable.resample(time, "D")?.max()?, format!("{time}.dayofyear"));
        let threshold =
            daily.sel(time, &args.base_from..=&args.base_to)?.group_by(&day)?.quantile(0.9)?;
        let excess = (daily.group_by(&day)? - threshold)?;

        // A day is in a run if it or a neighbour is the middle one of three hot days.
        let middle =
            excess.greater(0)?.astype(DType::F32).rolling(time, 3).centred().min()?.fill_nan(0)?;
        let in_run = middle.rolling(time, 3).centred().min_periods(1).max()?;

        // This sum does not skip, so a year with a missing day is missing.
        let days =
            in_run.r#where(&excess.is_finite())?.resample(time, "YS")?.reduce(Statistic::Sum)?;
        days.with_name("heatwave_days")
            .with_attr("long_name", "days in heatwaves")
            .with_attr("units", "d")
            .export(out, true)
    })
}
