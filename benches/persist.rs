//! Persists 4 GiB under a limit of 256 MiB and reduces it twice: `cargo bench --bench persist`.

use std::time::Instant;

use tidemill::prelude::*;
use tidemill::runtime::spill::Bytes;

fn main() -> tidemill::Result<()> {
    let runtime = Runtime::builder().memory_limit("256MiB").build()?;
    let (len, began) = (1i64 << 29, Instant::now());
    let persisted = runtime.persist(&Array::arange(0, len, 1)?)?;
    println!("persist: {:.2?}, {} on disk", began.elapsed(), Bytes(runtime.stats().spill.bytes));
    for (statistic, expected) in [(Statistic::Sum, len * (len - 1) / 2), (Statistic::Max, len - 1)]
    {
        let began = Instant::now();
        assert_eq!(runtime.compute(persisted.reduce(statistic, ..)?)?.item::<i64>()?, expected);
        println!("{statistic:?}: {:.2?}", began.elapsed());
    }
    Ok(())
}
