//! Each operation's result is written to a file, which xarray opens and compares with its own.

use tidemill::Result;
use tidemill::array::Reduction;
use tidemill::array::zarr::{Compression, Version};
use tidemill::prelude::*;

use super::write;
use crate::support::*;

fn operations(all: &Dataset) -> Result<Vec<(&'static str, Dataset)>> {
    let (x, w) = (all.var("t2m")?, all.var("wind")?);
    let (months, weights) = (x.group_by("time.month")?, x.coord("lat")?.to_radians().cos());
    let spread = |lanes: &[&[f64]], out: &mut [f64]| {
        out[0] = lanes[0].iter().zip(lanes[1]).map(|(a, b)| a * b).sum()
    };
    let arrays = [
        ("years", x.sel("time", "2001"..="2002")),
        ("day", x.sel("time", "2001-03-04")),
        ("instant", x.sel("time", "2001-03-04 12:00")),
        (
            "nearest",
            x.sel("time", Select::nearest("2001-03-04 10:00"))?.sel("lat", Select::nearest(52.4)),
        ),
        ("summer", x.sel("time", Season::Jja)?.isel("lon", [2, 0])),
        ("station", w.sel("station", ["Köln", "Oslo"])),
        ("broadcast", &x * &w - w.mean("time")?),
        ("masked", x.r#where(&x.greater(281)?)?.fill_nan(&x.min("time")?)),
        ("deviation", x.std(["time", "lon"], 1)),
        ("sum", x.reduce(Reduction { min_count: 3, ..Statistic::Sum.skip_nan() }, "lon")),
        ("argmax", w.argmax("time")),
        ("quantiles", x.quantiles(&[0.1, 0.75], "time", true)),
        ("weighted", x.weighted_mean(&weights, ["lat", "lon"])),
        ("monthly", months.mean()),
        ("pooled", months.clone().pooling(["lon"])?.variance(0)),
        ("pooled_median", x.group_by("time.year")?.pooling(["lat", "lon"])?.median()),
        ("seasons", x.group_by("time.season")?.max()),
        ("hours", w.group_by("time.hour")?.quantile(0.3)),
        ("anomaly", x.group_by("time.dayofyear")? - x.group_by("time.dayofyear")?.mean()?),
        ("above", months.greater(&months.median()?)),
        ("bins", x.group_by_bins("lat", &[40.0, 50.0, 54.0, 60.0])?.mean()),
        ("regions", x.group_by_labels(&all.var("region")?)?.mean()),
        ("daily", x.resample("time", "5D")?.min()),
        ("winters", x.resample("time", "QS-DEC")?.mean()),
        ("with_gaps", x.sel("time", Season::Djf)?.resample("time", "MS")?.mean()),
        ("rolling", x.rolling("time", 8).centred().min_periods(5).mean()),
        ("trailing", w.rolling("time", 3).std(1)),
        ("coarse", x.coarsen(Statistic::Mean.skip_nan(), &[("time", 7), ("lon", 2)], true)),
        ("diff", x.diff("time")),
        ("cumsum", w.cumsum("time")),
        ("shift", x.shift("time", -2)?.shift("lat", 1)),
        ("interp", w.interp("time", ["1999-01-01", "2001-02-03 01:30"])),
        ("regrid", x.interp("lat", [51.0, 55.5, 70.0])),
        ("slope", Ok(x.trend("time")?.slope)),
        ("intercept", Ok(x.trend("time")?.intercept)),
        ("stacked", DataArray::concat([x.sel("lat", 50)?, x.sel("lat", 56)?], "lat")),
        ("function", DataArray::apply_along(&[&x, &w], "time", ("time", 1), spread)),
    ];
    let mut results = arrays
        .into_iter()
        .map(|(name, array)| Ok((name, array?.with_name("x").into())))
        .collect::<Result<Vec<_>>>()?;
    results.push(("whole", all.clone()));
    results.push((
        "merged",
        Dataset::merge([&x, &w])?.assign("twice", &(&w * 2))?.drop("wind")?.mean("time")?,
    ));
    Ok(results)
}

#[test]
fn operations_and_outputs_agree_with_xarray() {
    let dir = tempfile::tempdir().unwrap();
    let Some(()) = python("write_xarray.py", dir.path()) else { return };
    let inputs = ["standard.nc", "360_day.nc", "noleap.zarr", "julian.zarr"];
    for (input, runtime) in inputs.into_iter().zip(every_runtime("16MiB")) {
        let out = dir.path().join("out").join(input);
        std::fs::create_dir_all(&out).unwrap();
        runtime.scope(|| {
            let all = Dataset::open(dir.path().join(input)).unwrap();
            let all = if input.starts_with("360") {
                all.chunk([("time", 333), ("lat", 3)]).unwrap()
            } else {
                all
            };
            for (name, result) in operations(&all).unwrap() {
                match input {
                    "julian.zarr" => result
                        .to_zarr_with(
                            out.join(format!("{name}.zarr")),
                            Version::V2,
                            Compression::Blosc(5),
                        )
                        .unwrap()
                        .compute()
                        .unwrap(),
                    _ => write(
                        result,
                        out.join(name).with_extension(input.split_once('.').unwrap().1),
                    ),
                }
            }
            if input.ends_with("zarr") {
                for part in [1001..1002, 1002..usize::MAX] {
                    all.isel("time", part)
                        .unwrap()
                        .append_to_zarr(dir.path().join(format!("start-{input}")))
                        .unwrap()
                        .compute()
                        .unwrap();
                }
            }
        });
    }
    let nested = Dataset::options().group("/a/b").open(dir.path().join("groups.nc")).unwrap();
    assert_eq!(
        (super::texts(&nested.var("x").unwrap(), "letter"), nested.unreadable().count()),
        (vec!["ab".into(), "c".into()], 1)
    );
    assert_eq!(Dataset::open(dir.path().join("groups.nc")).unwrap().groups(), ["a"]);

    let heatwave =
        std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples/heatwave");
    let mut heatwave = std::process::Command::new(heatwave);
    heatwave
        .args(["climate.nc", "--base-from", "2000", "--base-to", "2011", "--out", "heatwave.nc"])
        .current_dir(dir.path());
    assert!(heatwave.output().expect("the examples are built").status.success());
    python("check_xarray.py", dir.path());
}
