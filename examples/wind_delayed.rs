//! The mean wind speed by three delayed functions over loaded arrays, with a picture of their graph.

mod common;

use std::process::ExitCode;

use clap::Parser;
use tidemill::array::ndarray::ArrayD;
use tidemill::prelude::*;

/// The mean wind speed by three delayed functions over loaded arrays, with a picture of their graph.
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
    /// Where the graph goes: .svg or .dot
    #[arg(long, value_name = "FILE", default_value = "wind_graph.svg")]
    graph: std::path::PathBuf,
}

#[delayed]
fn square(x: ArrayD<f32>) -> ArrayD<f32> {
    x.mapv_into(|x| x * x)
}

#[delayed]
fn add(a: ArrayD<f32>, b: ArrayD<f32>) -> ArrayD<f32> {
    a + b
}

#[delayed]
fn root(x: ArrayD<f32>) -> ArrayD<f32> {
    x.mapv_into(f32::sqrt)
}

fn main() -> ExitCode {
    tidemill::worker_entry();
    let args = Args::parse();
    args.files.run(|dataset, out| {
        let (u, v) = (dataset.var(&args.u)?, dataset.var(&args.v)?);
        let (east, north) = (u.data(), v.data()).compute()?;
        let speed = root(add(square(east.cast::<f32>()), square(north.cast::<f32>())));
        speed.visualize(&args.graph)?;
        let speed =
            u.map_data(|_| Array::from_delayed(&speed, u.shape(), DType::F32))?.with_name("speed");
        speed.mean(speed.time_dim()?)?.export(out, true)
    })
}
