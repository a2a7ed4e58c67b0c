//! Rechunks a Zarr store of maps into one of time series, under a limit of 256 MiB:
//! `cargo bench --bench rechunk -- [GB]...`. It needs three times the largest size in the temporary directory.

use std::time::Instant;

use tidemill::array::zarr::{Compression, Options};
use tidemill::prelude::*;
use tidemill::runtime::spill::Bytes;

fn main() -> tidemill::Result<()> {
    let given: Vec<f64> = std::env::args().filter_map(|word| word.parse().ok()).collect();
    for gigabytes in if given.is_empty() { vec![0.8, 2.5, 8.0] } else { given } {
        let (runtime, dir) =
            (Runtime::builder().memory_limit("256MiB").build()?, tempfile::tempdir()?);
        let [maps, series] = ["maps", "series"].map(|name| dir.path().join(name));
        let shape = [(gigabytes * 1e9 / (4.0 * 721.0 * 1440.0)) as usize, 721, 1440];
        let x = Random::new(1).uniform(shape)?.astype(DType::F32);
        let options = |chunks: [i32; 3]| Options {
            chunks: chunks.into(),
            compression: Compression::None,
            ..Options::default()
        };
        runtime.compute(x.to_zarr_with(&maps, options([1, -1, -1]))?)?;

        let began = Instant::now();
        runtime.compute(Array::from_zarr(&maps)?.to_zarr_with(&series, options([-1, 16, 16]))?)?;
        let (seconds, spill) = (began.elapsed().as_secs_f64(), runtime.stats().spill);
        let status = std::fs::read_to_string("/proc/self/status")?;
        println!(
            "{gigabytes} GB: {seconds:.2} s, {:.2} s/GB, spill peaked at {} ({:.2} of the data); {}",
            seconds / gigabytes,
            Bytes(spill.peak_bytes),
            spill.peak_bytes as f64 / x.nbytes() as f64,
            status.lines().find(|line| line.starts_with("VmHWM")).unwrap_or_default()
        );
        assert!(runtime.compute(Array::from_zarr(&series)?.equal(&x)?.all(..)?)?.item::<bool>()?);
    }
    Ok(())
}
