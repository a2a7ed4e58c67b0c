//! What users' functions cost as delayed calls and as futures: `cargo bench --bench functions [-- CASE]`.

use std::time::{Duration, Instant};

use tidemill::Result;
use tidemill::prelude::*;

fn spin(micros: u64) -> u64 {
    let began = Instant::now();
    while began.elapsed() < Duration::from_micros(micros) {}
    micros
}

/// Runs a case, which returns the microseconds that its function took, and says how busy that kept the threads.
fn busy(runtime: &Runtime, case: impl FnOnce() -> Result<Vec<u64>>) -> Result<String> {
    let began = Instant::now();
    let micros: u64 = case()?.iter().sum();
    let share = micros as f64 / 1e4 / began.elapsed().as_secs_f64() / runtime.threads() as f64;
    Ok(format!("the threads spend {share:.1}% of the time in the function"))
}

/// Runs a case, which returns how many calls it made, and says what each cost.
fn each(case: impl FnOnce() -> Result<u64>) -> Result<String> {
    let began = Instant::now();
    let calls = case()?;
    Ok(format!("{:.2?} a call", began.elapsed() / calls as u32))
}

fn main() -> Result<()> {
    let runtime = Runtime::builder().build()?;
    let (slow, next) = (delayed(spin), delayed(|n: u64| n + 1));
    let cases: [(&str, &dyn Fn() -> Result<String>); 7] = [
        ("calls of 20 µs", &|| {
            let calls: Vec<_> = (0..100_000).map(|_| slow.call((20,))).collect();
            busy(&runtime, || runtime.compute(&calls))
        }),
        ("calls of 20 µs, summed", &|| {
            let (sum, calls) = (
                delayed(|all: Vec<u64>| all.iter().sum::<u64>()),
                Vec::from_iter((0..100_000).map(|_| slow.call((20,)))),
            );
            let sums: Vec<_> = calls.chunks(100).map(|hundred| sum.call((hundred,))).collect();
            busy(&runtime, || runtime.compute(&sums))
        }),
        ("one call of 1 s among 50,000 of 20 µs", &|| {
            let calls: Vec<_> = (0..50_001)
                .map(|at| slow.call((if at == 1000 { 1_000_000 } else { 20 },)))
                .collect();
            busy(&runtime, || runtime.compute(&calls))
        }),
        ("futures of 20 µs", &|| busy(&runtime, || gather(runtime.map(spin, vec![20; 100_000])))),
        ("chain of a million", &|| {
            each(|| runtime.compute((0..1_000_000).fold(Delayed::value(0), |n, _| next.call((n,)))))
        }),
        ("empty futures at once", &|| {
            each(|| Ok(gather(runtime.map(|n: u64| n, 0..100_000))?.len() as u64))
        }),
        ("jobs one by one", &|| {
            each(|| (0..10_000).try_fold(0, |n, _| runtime.compute(next.call((n,)))))
        }),
    ];
    let wanted = std::env::args().skip(1).find(|word| !word.starts_with('-')).unwrap_or_default();
    for (name, case) in cases.iter().filter(|(name, _)| name.starts_with(&wanted)) {
        println!("{name}: {}", case()?);
    }
    Ok(())
}
