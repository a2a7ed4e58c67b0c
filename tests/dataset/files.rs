//! Many files as one dataset, within limits of memory and of open files.

use std::path::Path;

use tidemill::dataset::Keep;
use tidemill::prelude::*;

use super::{numbers, row, series, texts, write};
use crate::support::*;

fn days(dir: &Path, name: &str, days: &[i32], value: f64) -> DataArray {
    let x = (series("days since 2000-01-01", days.to_vec(), vec![value; days.len()])
        * row("w", "lat", vec![1.0]).with_coord(row("lat", "lat", vec![5.0])).unwrap())
    .unwrap();
    write(&x, dir.join(name));
    x
}

#[test]
fn files_that_do_not_fit_are_both_named() {
    let dir = tempfile::tempdir().unwrap();
    let (dir, open) = (dir.path(), || Dataset::open(dir.path().join("*.nc")));
    days(dir, "a.nc", &[0, 1], 1.0);
    let later = days(dir, "b.nc", &[2, 3], 2.0);
    let time = later.coord("time").unwrap();
    for (odd, cause) in [
        (
            later.clone().with_coord(row("lat", "lat", vec![5.25])).unwrap(),
            "label 0 is 5 in one and 5.25",
        ),
        (
            later.clone().with_coord(time.with_attr("calendar", "noleap")).unwrap(),
            "calendars are standard and noleap",
        ),
        (later.isel("lat", 0).unwrap().drop("lat").unwrap(), "it has dimensions"),
        (later.clone().with_name("tp"), "`t2m` and `tp` have different times"),
        (days(dir, "b.nc", &[1, 2], 2.0), "both have `t2m` at 2000-01-02"),
    ] {
        write(odd, dir.join("b.nc"));
        assert_mentions(&open().unwrap_err(), &["a.nc", "b.nc", cause]);
    }
    for (keep, middle) in [(Keep::First, 1.0), (Keep::Last, 2.0)] {
        assert_eq!(
            numbers(Dataset::options().keep(keep).open(dir.join("*.nc")).unwrap().var("t2m")),
            [1.0, middle, 2.0]
        );
    }
    let shifted = Dataset::options().chunks([("time", 3)]).preprocess(|file, path| {
        if path.ends_with("b.nc") { file.isel("time", 1..) } else { Ok(file) }
    });
    assert_eq!(
        shifted.open(dir.join("*.nc")).unwrap().var("t2m").unwrap().data().chunks().to_string(),
        "1 chunk of [3, 1]"
    );
    assert_mentions(&Dataset::open(dir.join("*.grib")).unwrap_err(), &["no file matches"]);
}

#[test]
fn times_interleave_variables_merge_and_a_gap_is_reported() {
    let dir = tempfile::tempdir().unwrap();
    days(dir.path(), "even.nc", &[0, 2, 4], 1.0);
    days(dir.path(), "odd.nc", &[1, 3, 9], 2.0);
    write(
        days(dir.path(), "tp.nc", &[0, 1, 2, 3, 4, 9], 3.0).with_name("tp"),
        dir.path().join("tp.nc"),
    );
    write(row("land", "lat", vec![7]), dir.path().join("static.nc"));
    let all = Dataset::open(dir.path().join("*.nc")).unwrap();
    assert_eq!(
        numbers(all.var("t2m").unwrap() + all.var("tp") + all.var("land").unwrap()),
        [11.0, 12.0, 11.0, 12.0, 11.0, 12.0]
    );
    let [warning] = all.warnings() else { panic!("{all}") };
    assert!(
        ["gap from 2000-01-05", "even.nc", "to 2000-01-10", "odd.nc"]
            .iter()
            .all(|part| warning.contains(part)),
        "{warning}"
    );
}

#[test]
fn real_downloads_join() {
    let Some(data) = shared_data() else { return };
    let months = Dataset::open(data.join("netcdf/era5_oldcds_finse_monthly/*.nc")).unwrap();
    let november =
        Dataset::open(data.join("netcdf/era5_oldcds_finse_monthly/SURF_201811.nc")).unwrap();
    assert_eq!(
        numbers(months.sel("time", "2018-11").unwrap().var("t2m")),
        numbers(november.var("t2m"))
    );
    assert!(
        months.warnings().is_empty()
            && months
                .to_string()
                .contains("* time       (time) time 8.6 KiB  2018-10-01 ... 2018-12-31 23:00:00"),
        "{months}"
    );

    let both = data.join("netcdf/era5_???cds_t2m_tp.nc");
    assert_mentions(
        &Dataset::open(&both).unwrap_err(),
        &["era5_newcds", "era5_oldcds", "say which to keep"],
    );
    let [new, old] = [Keep::First, Keep::Last]
        .map(|keep| Dataset::options().keep(keep).open(&both).unwrap().var("t2m").unwrap());
    assert!(numbers((new - old).unwrap().abs().max(..))[0] < 0.001);

    let cities =
        Dataset::open(data.join("netcdf/era5_xclim_cities_daily.nc")).unwrap().var("tas").unwrap();
    assert_eq!(
        texts(&cities.sel("location", ["Victoria", "Montréal"]).unwrap(), "lat"),
        ["48.5", "45.5"]
    );
}

#[test]
fn a_thousand_files_need_few_descriptors() {
    if let Some(dir) = child_argument() {
        let all = Dataset::open(Path::new(&dir).join("*.nc")).unwrap();
        return assert_eq!(
            numbers(all.var("t2m").unwrap().cumsum("time").unwrap().isel("time", [10, -1])),
            [55.0, 499_500.0]
        );
    }
    let dir = tempfile::tempdir().unwrap();
    (0..1000).for_each(|day| _ = days(dir.path(), &format!("{day}.nc"), &[day], day.into()));
    let (test, mut shell) = (child(dir.path()), std::process::Command::new("sh"));
    shell
        .args(["-c", r#"ulimit -n 64 && exec "$@""#, "sh"])
        .arg(test.get_program())
        .args(test.get_args());
    shell.envs(test.get_envs().filter_map(|(name, value)| Some((name, value?))));
    assert_passes(shell);
}

#[test]
fn an_anomaly_of_five_times_the_limit_spills_nothing() {
    within_limit(limited("64MiB"), |runtime| {
        let (dir, steps) = (tempfile::tempdir().unwrap(), 8 * 365 * 24);
        let values = Array::from_fn([steps, 30, 40], |at| {
            (at[0] / 24 % 365 + at[0] / (365 * 24) % 2 * 2 + at[1]) as f32
        })
        .unwrap();
        let time = row("time", "time", Vec::from_iter(0..steps as i32))
            .with_attr("units", "hours since 2000-01-01")
            .with_attr("calendar", "noleap");
        let made = DataArray::new("t2m", ["time", "lat", "lon"], values)
            .unwrap()
            .with_coord(time)
            .unwrap();
        for name in ["x.nc", "x.zarr"] {
            write(made.chunk([("time", 100)]).unwrap(), dir.path().join(name));
            let days = Dataset::open(dir.path().join(name))
                .unwrap()
                .var("t2m")
                .unwrap()
                .group_by("time.dayofyear")
                .unwrap();
            let size = (&days - days.mean().unwrap()).unwrap().abs();
            assert_eq!(numbers(size.equal(1).unwrap().all(..)), [1.0]);
        }
        assert_eq!(runtime.stats().spill.written_bytes, 0);
    });
}
