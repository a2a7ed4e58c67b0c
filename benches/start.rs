//! How long a trivial job takes, from building its runtime to having its answer.

use std::time::Instant;

use tidemill::Result;
use tidemill::prelude::*;

const RUNS: usize = 101;

fn time(name: &str, job: impl Fn(&Runtime) -> Result<()>) -> Result<()> {
    let run = |_| {
        let began = Instant::now();
        let runtime = Runtime::builder().build()?;
        job(&runtime).map(|()| began.elapsed())
    };
    let mut times = (0..RUNS).map(run).collect::<Result<Vec<_>>>()?;
    let first = times[0];
    times.sort();
    println!("{name}: {first:.2?} the first time, and then a median of {:.2?}", times[RUNS / 2]);
    Ok(())
}

fn main() -> Result<()> {
    time("a delayed call", |runtime| {
        runtime.compute(delayed(|n: u32| n + 1).call((1,))).map(drop)
    })?;
    time("the sum of an array", |runtime| {
        runtime.compute(Array::arange(0, 100, 1)?.sum(..)?).map(drop)
    })?;
    time("the sum of a bag", |runtime| runtime.compute(Bag::range(0..100).sum()).map(drop))?;
    #[cfg(feature = "frame")]
    time("a query", |runtime| runtime.compute(sql("select 1 + 1", [])?).map(drop))?;
    Ok(())
}
