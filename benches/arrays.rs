//! Array operations, as `benches/arrays.py` times them beside dask.array.
//!
//! `cargo bench --bench arrays -- FILE LIMIT CASE...` persists the square matrix of a `.npy` file, and
//! prints for each case its name, its best time in seconds, and the number that it computes.

use std::time::Instant;

use tidemill::array::ndarray::{ArrayView2, Zip, s as part};
use tidemill::prelude::*;
use tidemill::{Error, Result};

#[allow(clippy::reversed_empty_ranges, reason = "-1 counts from the end")]
fn laplacian(x: ArrayView2<f64>) -> tidemill::array::ndarray::Array2<f64> {
    Zip::from(x.slice(part![1..-1, 1..-1]))
        .and(x.slice(part![..-2, 1..-1]))
        .and(x.slice(part![2.., 1..-1]))
        .and(x.slice(part![1..-1, ..-2]))
        .and(x.slice(part![1..-1, 2..]))
        .map_collect(|here, up, down, left, right| up + down + left + right - 4.0 * here)
}

fn case(name: &str, x: &Array) -> Result<Array> {
    let side = x.shape()[0];
    match name {
        "chain" => ((x * 2.0 + 1.0).sqrt() * (-x).exp() - x.square())?.mean(..),
        "variance-0" => x.var(0, 0)?.mean(..),
        "variance-1" => x.var(1, 0)?.mean(..),
        "transpose" => (x + x.t())?.max(..),
        "stencil" => x.map_overlap([1, 1], Boundary::Edge, laplacian)?.max(..),
        "rechunk" => {
            let columns = x.rechunk([side, side.div_ceil(if side > 1000 { 256 } else { 4 })])?;
            Array::map_blocks_of(
                &[&columns],
                [1.into(), Chunk::Auto],
                |_, blocks: &[ArrayView2<f64>]| {
                    &blocks[0].slice(part![-1.., ..]) - &blocks[0].slice(part![..1, ..])
                },
            )?
            .max(..)
        }
        "matmul" => x.matmul(&x.slice(s![.., ..1000])?)?.max(..),
        _ => Err(Error::invalid(format_args!("there is no case `{name}`"))),
    }
}

fn main() -> Result<()> {
    let arguments: Vec<String> =
        std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let [file, limit, cases @ ..] = &arguments[..] else {
        println!("run benches/arrays.py, which calls this");
        return Ok(());
    };
    let runtime = Runtime::builder().memory_limit(limit).build()?;
    let x = runtime.persist(&Array::from_npy(file)?)?;
    for name in cases {
        let (mut best, mut value) = (f64::MAX, 0.0);
        for _ in 0..if x.size() > 1 << 20 { 3 } else { 50 } {
            let began = Instant::now();
            value = runtime.compute(case(name, &x)?)?.item()?;
            best = best.min(began.elapsed().as_secs_f64());
        }
        println!("{name} {best} {value}");
    }
    Ok(())
}
