//! Standardises a matrix that is larger than the memory limit, and clusters its rows.

mod common;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use tidemill::prelude::*;
use tidemill::{Error, Result};

/// Lloyd's algorithm, with one pass over the matrix for each round.
#[derive(Parser)]
struct Arguments {
    /// A .npy file or a Zarr array with a row for each point; without one, 1 GB of points is made up
    file: Option<PathBuf>,
    /// How many clusters to find
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    clusters: u16,
    /// The most rounds to take
    #[arg(long, default_value_t = 30)]
    rounds: usize,
    /// A .npy file for the cluster of each row
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    flags: common::Flags,
}

/// Points around so many centres, in columns of very different scales.
fn made_up(runtime: &Runtime, clusters: usize) -> Result<Array> {
    let (mut random, [rows, columns]) = (Random::new(1), [8_000_000, 16]);
    let centres =
        (random.normal([clusters, columns])? * 3.0).take((0..clusters).cycle().take(1000), 0)?;
    let points =
        (random.normal([rows / 1000, 1000, columns])? + centres)?.reshape([rows, columns])?;
    runtime.persist(&(points * Array::linspace(0.0, 7.0, columns)?.exp())?)
}

/// The squared distance of each point from each centre, less the point's own squared length.
fn distances(points: &Array, centres: &Array) -> Result<Array> {
    centres.square().sum(1)? - points.matmul(&centres.t())? * 2.0
}

/// First centres that are far apart, from a sample of the points.
fn first_centres(runtime: &Runtime, points: &Array, clusters: usize) -> Result<Array> {
    let rows =
        runtime.compute(Random::new(2).integers(0..points.shape()[0] as i64, [64 * clusters])?)?;
    let sample = runtime.persist(&points.take(rows.cast::<i64>(), 0)?)?;
    let mut chosen = vec![0];
    while chosen.len() < clusters {
        let nearest = (distances(&sample, &sample.take(chosen.clone(), 0)?)?.min(1)?
            + sample.square().sum(1)?)?;
        chosen.push(runtime.compute(nearest.argmax(0)?)?.item::<i64>()?);
    }
    sample.take(chosen, 0)
}

fn main() -> ExitCode {
    tidemill::worker_entry();
    let mut arguments = Arguments::parse();
    if arguments.file.is_none() {
        arguments.flags.limits.memory_limit.get_or_insert("256MiB".into());
    }
    arguments.flags.run(|runtime| {
        let clusters = usize::from(arguments.clusters);
        let matrix = match &arguments.file {
            Some(path) if path.is_dir() => Array::from_zarr(path)?,
            Some(path) => Array::from_npy(path)?,
            None => made_up(runtime, clusters)?,
        };
        if matrix.ndim() != 2 || matrix.shape()[0] < clusters {
            return Err(Error::invalid(format_args!(
                "{matrix} is not a matrix of {clusters} rows or more"
            )));
        }
        println!("{matrix}");
        let (began, matrix) = (Instant::now(), matrix.astype(DType::F64));
        let (mean, deviation) = runtime.compute((matrix.mean(0)?, matrix.std(0, 0)?))?;
        if !deviation.cast::<f64>().iter().all(|x| x.is_finite()) {
            return Err(Error::invalid("the matrix has NaN or infinite elements"));
        }
        let (mean, deviation) = (Array::from_ndarray(mean), Array::from_ndarray(deviation));
        let points = ((matrix - mean)? * deviation.equal(0)?.r#where(0, 1.0 / &deviation)?)?;

        let mut centres = first_centres(runtime, &points, clusters)?;
        for round in 1..=arguments.rounds {
            let labels = distances(&points, &centres)?.argmin(1)?;
            let members = labels.expand_dims(1)?.equal(Array::arange(0, clusters as i64, 1)?)?;
            // A column of ones beside the points counts the members in the same product.
            let sums = runtime.persist(&members.t().matmul(&points.pad_axis(
                1,
                (0, 1),
                Boundary::Constant(1.0),
            )?)?)?;
            let counts = sums.slice(s![.., -1..])?;
            let next = runtime.persist(
                &counts.equal(0)?.r#where(&centres, (sums.slice(s![.., ..-1])? / &counts)?)?,
            )?;
            let (moved, counts) =
                runtime.compute(((&next - &centres)?.abs().max(..)?, counts.ravel()))?;
            let moved = moved.item::<f64>()?;
            println!("round {round}: centres moved by {moved:.1e}; sizes {}", counts.cast::<u64>());
            centres = next;
            if moved < 1e-4 {
                break;
            }
        }
        if let Some(out) = &arguments.out {
            runtime
                .compute(distances(&points, &centres)?.argmin(1)?.to_npy(out).overwrite(true))?;
        }
        common::report(runtime, began);
        Ok(())
    })
}
