//! The flags, logging and reporting that all examples share.

#![allow(dead_code, reason = "no example needs all of it")]

#[path = "../../src/bin/tidemill/flags.rs"]
mod flags;

use std::path::Path;
use std::time::Instant;

#[allow(unused_imports, reason = "no example needs all of it")]
pub use flags::{Flags, Limits, exit_code};
use tidemill::runtime::InputFile;
use tidemill::runtime::spill::Bytes;
use tidemill::{Error, Result, Runtime};

/// Prints the time since `began`, and the process's peak memory beside the limit.
pub fn report(runtime: &Runtime, began: Instant) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kibibytes = status
        .split_once("VmHWM:")
        .and_then(|(_, rest)| rest.split_whitespace().next()?.parse::<u64>().ok());
    let peak =
        kibibytes.map_or_else(|| "unknown".into(), |kibibytes| Bytes(kibibytes << 10).to_string());
    let (limit, spilled) =
        (Bytes(runtime.memory_limit()), Bytes(runtime.stats().spill.written_bytes));
    println!(
        "{:.3} s, peak memory {peak} of {limit}, {spilled} spilled",
        began.elapsed().as_secs_f64()
    );
}

/// Writes a small table to `out`, or prints it.
pub fn write_csv(out: Option<&Path>, table: &str) -> Result<()> {
    match out {
        Some(path) => tidemill::runtime::OutputFile::write(path, true, table.as_bytes()),
        None => Ok(std::io::Write::write_all(&mut std::io::stdout(), table.as_bytes())?),
    }
}

/// Examples replace their outputs, so an output must not be among the inputs.
pub fn check_apart(input: &Path, out: &Path) -> Result<()> {
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
    match InputFile::matching(input, |_, _| true)?.iter().any(|input| real(input) == real(out)) {
        true => Err(Error::invalid("--out names an input")),
        false => Ok(()),
    }
}

/// The arguments of an example that makes one result from gridded files.
#[cfg(feature = "dataset")]
#[derive(clap::Args)]
pub struct Gridded {
    /// A NetCDF file, a Zarr store, or a glob in quotes
    pub path: std::path::PathBuf,
    /// Where the result goes: .nc, .zarr, .npy, .csv, .png or .svg
    #[arg(long, value_name = "FILE")]
    pub out: std::path::PathBuf,
    #[command(flatten)]
    flags: Flags,
}

#[cfg(feature = "dataset")]
impl Gridded {
    /// Opens the files, does the work, and reports.
    pub fn run(
        &self,
        work: impl FnOnce(tidemill::dataset::Dataset, &Path) -> Result<()>,
    ) -> std::process::ExitCode {
        self.flags.run(|runtime| {
            let began = Instant::now();
            check_apart(&self.path, &self.out)?;
            let dataset = tidemill::dataset::Dataset::open(&self.path)?;
            dataset.warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));
            work(dataset, &self.out).map(|()| report(runtime, began))
        })
    }
}

/// The arguments of an example that makes a small table.
#[cfg(feature = "frame")]
#[derive(clap::Args)]
pub struct Tabular {
    /// Where the result goes: .csv, .jsonl or .parquet; by default it is printed
    #[arg(long, value_name = "FILE")]
    out: Option<std::path::PathBuf>,
    #[command(flatten)]
    flags: Flags,
}

#[cfg(feature = "frame")]
impl Tabular {
    /// Computes the frame that `query` makes of `inputs`, and reports.
    pub fn run(
        &self,
        inputs: &[&Path],
        query: impl FnOnce() -> Result<tidemill::frame::DataFrame>,
    ) -> std::process::ExitCode {
        use tidemill::Lazy;
        self.flags.run(|runtime| {
            let began = Instant::now();
            match &self.out {
                Some(out) => {
                    inputs.iter().try_for_each(|input| check_apart(input, out))?;
                    query()?.write(out)?.overwrite(true).compute()?;
                }
                None => println!("{}", query()?.compute()?),
            }
            report(runtime, began);
            Ok(())
        })
    }
}
