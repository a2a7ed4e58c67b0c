//! The time mean of a NetCDF variable of any size, as an array or a map.

mod common;

use std::f64::consts::TAU;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use tidemill::prelude::*;
use tidemill::runtime::spill::Bytes;
use tidemill::{Error, Result};

/// The time mean of a NetCDF variable. Without a file, it makes one up that is larger than its limit.
#[derive(Parser)]
struct Args {
    /// A NetCDF file, a Zarr store, or a glob in quotes
    file: Option<PathBuf>,
    /// The variable; needed if the file has several
    #[arg(long, value_name = "NAME")]
    var: Option<String>,
    /// Where the mean goes: .png or .svg for a map; .nc, .zarr, .npy or .csv for the numbers
    #[arg(long, value_name = "FILE", default_value = "era5_mean.png")]
    out: PathBuf,
    #[command(flatten)]
    flags: common::Flags,
}

fn main() -> ExitCode {
    tidemill::worker_entry();
    let mut args = Args::parse();
    if args.file.is_none() {
        args.flags.limits.memory_limit.get_or_insert("128MiB".into());
    }
    args.flags.run(|runtime| match &args.file {
        Some(file) => time_mean(runtime, file, &args),
        None => {
            let dir = tempfile::tempdir()?;
            let file = dir.path().join("made_up_era5.nc");
            make_up(runtime, &file)?;
            time_mean(runtime, &file, &args)
        }
    })
}

fn time_mean(runtime: &Runtime, file: &Path, args: &Args) -> Result<()> {
    let began = Instant::now();
    let dataset = Dataset::open(file)?;
    let variable = match (&args.var, &dataset.data_vars().collect::<Vec<_>>()[..]) {
        (Some(name), _) => dataset.var(name)?,
        (None, [only]) => dataset.var(only)?,
        (None, names) => return Err(Error::invalid(format!("choose one of {names:?} with --var"))),
    };
    let mean = variable.mean(variable.time_dim()?)?;

    common::check_apart(file, &args.out)?;
    mean.export(&args.out, true)?;
    let size = Bytes(variable.data().nbytes());
    println!("wrote the time mean of `{}` ({size}) to {}", variable.name(), args.out.display());
    common::report(runtime, began);
    Ok(())
}

/// Writes hourly temperatures over Europe, six times the size of the memory limit.
fn make_up(runtime: &Runtime, file: &Path) -> Result<()> {
    let coord = |name: &str, units: &str, values: &Array| {
        Ok::<_, Error>(DataArray::new(name, [name], values.clone())?.with_attr("units", units))
    };
    let (lat, lon) = (Array::linspace(70.0, 35.0, 141)?, Array::linspace(-15.0, 35.0, 201)?);
    let steps = 6 * runtime.memory_limit() / (lat.size() * lon.size() * size_of::<f32>()) as u64;
    let hours = Array::arange(0.0, steps as f64, 1.0)?;

    let north = lat.expand_dims(1)?;
    let ridges = ((&lon / 5.0).sin() * (&north / 4.0).cos())?;
    let climate = (308.0 - &north * 0.5 + ridges * 3.0)?.astype(DType::F32).persist()?;
    let cycles = ((&hours * (TAU / 8766.0)).sin() * 8.0 + (&hours * (TAU / 24.0)).sin() * 2.0)?;
    let values = (cycles.astype(DType::F32).expand_dims(1)?.expand_dims(2)? + climate)?;

    let t2m = DataArray::new("t2m", ["time", "latitude", "longitude"], values)?
        .with_attr("long_name", "2 metre temperature (made up)")
        .with_attr("units", "K")
        .with_coord(coord("time", "hours since 1979-01-01", &hours)?)?
        .with_coord(coord("latitude", "degrees_north", &lat)?)?
        .with_coord(coord("longitude", "degrees_east", &lon)?)?;
    println!("writing {} of made-up ERA5 temperatures", Bytes(t2m.data().nbytes()));
    runtime.compute(Dataset::from(t2m).to_netcdf(file)?)
}
