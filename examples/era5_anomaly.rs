//! Subtracts the mean of each day of the year. The input is read twice, and never held.

mod common;

use std::process::ExitCode;

use clap::Parser;
use tidemill::array::zarr::{Compression, Version};
use tidemill::prelude::*;

/// Subtracts the mean of each day of the year. The input is read twice, and never held.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    files: common::Gridded,
    /// The variable
    #[arg(long, value_name = "NAME", default_value = "t2m")]
    var: String,
    /// How a .zarr output is compressed
    #[arg(long, default_value = "zstd", value_parser = ["none", "zstd", "blosc"])]
    compression: String,
}

fn main() -> ExitCode {
    tidemill::worker_entry();
    let args = Args::parse();
    args.files.run(|dataset, out| {
        let variable = dataset.var(&args.var)?;
        let days = variable.group_by(&format!("{}.dayofyear", variable.time_dim()?))?;
        let anomaly = (&days - days.mean()?)?;
        let compression = match &*args.compression {
            "none" => Compression::None,
            "blosc" => Compression::Blosc(5),
            _ => return anomaly.export(out, true),
        };
        match out.extension() {
            Some(ending) if ending == "zarr" => {
                anomaly.to_zarr_with(out, Version::V3, compression)?.overwrite(true).compute()
            }
            _ => anomaly.export(out, true),
        }
    })
}
