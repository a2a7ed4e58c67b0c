//! Tidemill's side of the sweep, which `sweep.py` runs as `sweep FAMILY DIR [CASE ...]`.
//!
//! Each case prints its name, its best time in seconds, and a sum of its result.

mod arrays;
mod bags;
mod datasets;
mod frames;

use std::path::Path;
use std::time::{Duration, Instant};

use tidemill::prelude::*;
use tidemill::{Error, Result};

/// A case is repeated for this long, and at least twice.
const PATIENCE: Duration = Duration::from_millis(300);

/// A name, and what builds its lazy value.
type Case<'a, T> = (&'static str, &'a dyn Fn() -> Result<T>);

struct Sweep {
    runtime: Runtime,
    wanted: Vec<String>,
}

impl Sweep {
    /// Times each case from building its graph to having its whole result.
    fn time<T: Lazy>(
        &self,
        cases: &[Case<T>],
        sum: impl Fn(T::Output) -> Result<f64>,
    ) -> Result<()> {
        for (name, build) in cases {
            if !self.wanted.is_empty() && !self.wanted.iter().any(|wanted| wanted == name) {
                continue;
            }
            let (first, mut times) = (Instant::now(), Vec::new());
            let result = loop {
                let began = Instant::now();
                let result = self.runtime.scope(|| build()?.compute())?;
                times.push(began.elapsed().as_secs_f64());
                if times.len() > 1 && first.elapsed() > PATIENCE {
                    break result;
                }
            };
            println!("{name} {} {}", times.into_iter().fold(f64::MAX, f64::min), sum(result)?);
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let [family, dir, wanted @ ..] = &words[..] else {
        println!("run benches/sweep/run, which calls this");
        return Ok(());
    };
    let runtime = Runtime::builder().memory_limit("8GiB").build()?;
    let (sweep, dir) = (Sweep { runtime, wanted: wanted.to_vec() }, Path::new(dir));
    match family.as_str() {
        "arrays" => arrays::run(&sweep, dir),
        "bags" => bags::run(&sweep, dir),
        "datasets" => datasets::run(&sweep, dir),
        "frames" => frames::run(&sweep, dir),
        _ => Err(Error::invalid(format_args!("there is no family `{family}`"))),
    }
}
