//! Opens 1,000 small monthly files as one dataset: `cargo bench --bench open -- [GLOB]`.

use std::path::PathBuf;
use std::time::Instant;

use tidemill::dataset::{Calendar, DateTime, Labels};
use tidemill::prelude::*;

fn main() -> tidemill::Result<()> {
    let (dir, given) =
        (tempfile::tempdir()?, std::env::args().skip(1).find(|word| word != "--bench"));
    for month in 0..if given.is_none() { 1000 } else { 0 } {
        let start = |month: i32| {
            Calendar::Standard.ticks(DateTime::date(1940 + month / 12, (month % 12) as u8 + 1, 1))
        };
        let times: Vec<i64> = (start(month)?..start(month + 1)?).step_by(3_600_000_000).collect();
        let values = Array::full([times.len(), 7, 10], 280f32)?;
        let t2m = DataArray::new("t2m", ["time", "lat", "lon"], values)?
            .with_coord(DataArray::from_labels("time", Labels::Times(Calendar::Standard, times)))?
            .with_coord(DataArray::new("lat", ["lat"], Array::linspace(61.0, 59.5, 7)?)?)?
            .with_coord(DataArray::new("lon", ["lon"], Array::linspace(6.0, 8.25, 10)?)?)?;
        t2m.to_netcdf(dir.path().join(format!("{month}.nc")))?.compute()?;
    }
    let began = Instant::now();
    let dataset = Dataset::open(given.map_or(dir.path().join("*.nc"), PathBuf::from))?;
    println!("{dataset}\nopened in {:.0?}", began.elapsed());
    let began = Instant::now();
    dataset.mean(dataset.time_dim()?)?.compute()?;
    println!("averaged in {:.0?}", began.elapsed());
    Ok(())
}
