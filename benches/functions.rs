//! What users' functions cost as delayed calls and as futures: `cargo bench --bench functions`.

use std::time::{Duration, Instant};

use tidemill::Result;
use tidemill::prelude::*;

fn spin(micros: u64) -> u64 {
    let began = Instant::now();
    while began.elapsed() < Duration::from_micros(micros) {}
    micros
}

fn main() -> Result<()> {
    let runtime = Runtime::builder().build()?;
    let busy = |name: &str, began: Instant, micros: u64| {
        let share = micros as f64 / 1e4 / began.elapsed().as_secs_f64() / runtime.threads() as f64;
        println!("{name}: the threads spend {share:.1}% of the time in the function");
    };
    let each = |name: &str, began: Instant, calls: u32| {
        println!("{name}: {:.2?} a call", began.elapsed() / calls)
    };

    let (began, slow) = (Instant::now(), delayed(spin));
    let calls: Vec<_> = (0..100_000).map(|_| slow.call((20,))).collect();
    let micros = runtime.compute(calls)?.iter().sum();
    busy("100,000 calls of 20 µs, with building the graph", began, micros);

    let began = Instant::now();
    let micros = gather(runtime.map(spin, vec![20; 100_000]))?.iter().sum();
    busy("100,000 futures of 20 µs", began, micros);

    let (began, next) = (Instant::now(), delayed(|n: u64| n + 1));
    let chain = (0..1_000_000).fold(Delayed::value(0), |n, _| next.call((n,)));
    assert_eq!(runtime.compute(chain)?, 1_000_000);
    each("a chain of a million calls, built, run and dropped", began, 1_000_000);

    let began = Instant::now();
    assert_eq!(gather(runtime.map(|n: u64| n + 1, 0..100_000))?.len(), 100_000);
    each("100,000 futures at once", began, 100_000);

    let began = Instant::now();
    assert_eq!((0..10_000).try_fold(0, |n, _| runtime.compute(next.call((n,))))?, 10_000);
    each("10,000 jobs, each awaited before the next", began, 10_000);
    Ok(())
}
