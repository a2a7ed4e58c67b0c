//! The cases of `on_datasets.py`.

use std::path::Path;

use tidemill::Result;
use tidemill::prelude::*;

use crate::{Case, Sweep};

pub fn run(sweep: &Sweep, dir: &Path) -> Result<()> {
    let x = Dataset::open(dir.join("grid.nc"))?.var("x")?;
    let cases: &[Case<DataArray>] = &[
        ("mean-time", &|| x.mean("time")),
        ("mean-space", &|| x.mean(["lat", "lon"])),
        ("std", &|| x.std("time", 0)),
        ("argmax", &|| x.argmax("time")),
        ("quantile", &|| x.quantile(0.9, "time")),
        ("weighted", &|| x.weighted_mean(&x.coord("lat")?.to_radians().cos(), ["lat", "lon"])),
        ("point", &|| x.isel("lat", 3)?.isel("lon", 5)),
        ("month", &|| x.sel("time", "2000-02")),
        ("season", &|| x.sel("time", Season::Djf)),
        ("where", &|| x.r#where(&x.greater(0.5)?)?.fill_nan(1.0)),
        ("group", &|| x.group_by("time.month")?.mean()),
        ("group-median", &|| x.group_by("time.hour")?.median()),
        ("anomaly", &|| Ok((x.group_by("time.hour")? - x.group_by("time.hour")?.mean()?)?.abs())),
        ("bins", &|| x.group_by_bins("lat", &[-1.0, 10.0, 50.0])?.mean()),
        ("resample", &|| x.resample("time", "1D")?.max()),
        ("rolling-mean", &|| x.rolling("time", 24).mean()),
        ("rolling-max", &|| x.rolling("time", 24).max()),
        ("rolling-last", &|| x.rolling("lon", 5).mean()),
        ("coarsen", &|| x.coarsen(Statistic::Mean.skip_nan(), &[("lat", 2), ("lon", 2)], true)),
        ("diff", &|| Ok(x.diff("time")?.abs())),
        ("cumsum", &|| x.cumsum("time")),
        ("shift", &|| x.shift("time", 3)),
        ("interp", &|| x.interp("lat", [0.5, 7.25, 9.5])),
        ("trend", &|| Ok(x.trend("lon")?.slope.abs())),
    ];
    sweep.time(cases, |field| crate::arrays::sum(field.values))
}
