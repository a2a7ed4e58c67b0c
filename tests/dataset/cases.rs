//! Small cases, each with the one right result.

use tidemill::array::ndarray::array;
use tidemill::dataset::Labels;
use tidemill::prelude::*;

use super::{numbers, row, series, texts, write};
use crate::support::*;

fn packed(path: std::path::PathBuf, day: i32, stored: Vec<i16>, scale: f64, offset: f64) {
    let times = Vec::from_iter(day..day + stored.len() as i32);
    write(
        series("days since 2000-01-01", times, stored)
            .with_attr("scale_factor", scale)
            .with_attr("add_offset", offset),
        path,
    );
}

#[test]
fn each_file_is_unpacked_by_its_own_attributes() {
    let dir = tempfile::tempdir().unwrap();
    packed(dir.path().join("z.nc"), 0, vec![0, 10], 0.5, 100.0);
    packed(dir.path().join("a.nc"), 2, vec![0, 10], 2.0, -10.0);
    let joined = Dataset::open(dir.path().join("*.nc")).unwrap().var("t2m").unwrap();
    for runtime in every_runtime("2MiB") {
        for len in [1, 3, -1] {
            assert_eq!(
                runtime.scope(|| numbers(joined.chunk([("time", len)]))),
                [100.0, 105.0, -10.0, 10.0]
            );
        }
    }
}

#[test]
fn files_packed_far_apart_are_written_without_wrapping() {
    let dir = tempfile::tempdir().unwrap();
    packed(dir.path().join("in1.nc"), 0, vec![-30_000, 30_000], 0.001, 270.0);
    packed(dir.path().join("in2.nc"), 2, vec![-30_000, 30_000], 0.001, 300.0);
    for out in ["out.nc", "out.zarr"].map(|name| dir.path().join(name)) {
        write(Dataset::open(dir.path().join("in*.nc")).unwrap(), &out);
        assert_eq!(numbers(Dataset::open(out).unwrap().var("t2m")), [240.0, 300.0, 270.0, 330.0]);
    }
}

#[test]
fn each_calendar_and_unit_gives_its_own_date() {
    let date = |units: &str, calendar: &str, count: Values| {
        row("time", "time", count)
            .with_attr("units", units)
            .with_attr("calendar", calendar)
            .labels()
            .map(|labels| labels.text(0))
    };
    for (calendar, day) in [
        ("standard", "02-29"),
        ("noleap", "03-01"),
        ("360_day", "02-30"),
        ("all_leap", "02-29"),
        ("JULIAN", "02-29"),
    ] {
        assert_eq!(
            date("days since 2000-01-01", calendar, vec![59].into()).unwrap(),
            format!("2000-{day} 00:00:00")
        );
    }
    let cases: [(_, Values, _); 7] = [
        ("days since 1582-10-04", vec![1].into(), "1582-10-15 00:00:00"),
        ("hours since 1-1-1 00:00:0.0", vec![17_067_072.0].into(), "1948-01-01 00:00:00"),
        ("days since -4713-01-01 12:00", vec![2_451_545].into(), "2000-01-01 12:00:00"),
        ("days since 2000-01-01", vec![100.041_664_f32].into(), "2000-04-10 01:00:00"),
        ("day as %Y%m%d.%f", vec![20_190_301.041_666_7].into(), "2019-03-01 01:00:00"),
        ("months since 1960-01-15", vec![13.0].into(), "1961-02-15 00:00:00"),
        (
            "nanoseconds since 1970-01-01",
            vec![1_704_067_200_000_001_000_i64].into(),
            "2024-01-01 00:00:00.000001",
        ),
    ];
    for (units, count, right) in cases {
        assert_eq!(date(units, "gregorian", count).unwrap(), right, "{units}");
    }
    assert_mentions(
        &date("days since 2000-01-01", "martian", vec![1].into()).unwrap_err(),
        &["no calendar `martian`"],
    );
    assert_mentions(
        &date("days since 2000-01-01", "standard", vec![f64::NAN].into()).unwrap_err(),
        &["some are missing"],
    );
}

#[test]
fn a_range_is_selected_whichever_way_it_and_the_axis_run() {
    let x = row("x", "lat", vec![1, 2, 3, 4])
        .with_coord(row("lat", "lat", vec![60f32, 30.1, 0.0, -30.0]))
        .unwrap();
    #[allow(clippy::reversed_empty_ranges)]
    for range in [-10..=40, 40..=-10] {
        assert_eq!(numbers(x.sel("lat", range)), [2.0, 3.0]);
    }
    assert_eq!(numbers(x.sel("lat", 0.0..=30.1)), [2.0, 3.0]);
    assert_eq!(numbers(x.sel("lat", 0.0..30.1)), [3.0]);
    assert_eq!(numbers(x.sel("lat", [0.0, 30.1])), [3.0, 2.0]);
    assert_eq!(x.sel("lat", Select::nearest(50)).unwrap().shape(), [0usize; 0]);
    assert_mentions(
        &x.sel("lat", 70..=80).unwrap_err(),
        &["60, 30.1, 0, -30", "no label is selected"],
    );
    assert_mentions(&x.sel("lat", 31).unwrap_err(), &["no label 31"]);
}

#[test]
fn a_box_of_longitudes_crosses_the_seam() {
    let globe = |labels: [f64; 4]| {
        row("x", "lon", vec![1, 2, 3, 4]).with_coord(row("lon", "lon", labels.to_vec())).unwrap()
    };
    let (east, centred) = (globe([0.0, 90.0, 180.0, 270.0]), globe([-180.0, -90.0, 0.0, 90.0]));
    for (x, west, to, values, labels) in [
        (&east, -100, 100, vec![4.0, 1.0, 2.0], "-90 0 90"),
        (&east, 260, 10, vec![4.0, 1.0], "-90 0"),
        (&east, 100, 10, vec![2.0], "90"),
        (&centred, 80, -170, vec![4.0, 1.0], "90 180"),
        (&centred, 0, 360, vec![3.0, 4.0, 1.0, 2.0], "0 90 180 270"),
    ] {
        let found = x.sel("lon", west..=to).unwrap();
        assert_eq!((texts(&found, "lon").join(" "), numbers(Ok(found))), (labels.into(), values));
    }
    assert_eq!(
        (numbers(east.sel("lon", -90)), numbers(east.sel("lon", Select::nearest(350)))),
        (vec![4.0], vec![1.0])
    );
}

#[test]
fn expver_layers_merge_and_the_first_wins() {
    let nan = f64::NAN;
    for (layers, labels) in [
        (array![[280.0, 281.0, nan, nan], [nan, 9.0, 282.0, 283.0]], vec![1, 5]),
        (array![[nan, nan, 282.0, 283.0], [280.0, 281.0, nan, nan]], vec![5, 1]),
    ] {
        let x = DataArray::new("t2m", ["expver", "time"], Array::from_ndarray(layers))
            .unwrap()
            .with_coord(row("expver", "expver", labels))
            .unwrap();
        assert_eq!(numbers(x.merge_expver().unwrap().mean("time")), [281.5]);
    }
}

#[test]
fn old_and_new_downloads_share_one_time_axis() {
    let dir = tempfile::tempdir().unwrap();
    let old = series("hours since 1900-01-01 00:00:00.0", vec![1_086_960], vec![1.0]);
    let new = |seconds: i64| {
        series("seconds since 1970-01-01", vec![seconds], vec![2f32])
            .rename("time", "valid_time")
            .unwrap()
    };
    for x in [&old, &new(1_704_067_200)] {
        assert_eq!(texts(x, x.time_dim().unwrap()), ["2024-01-01 00:00:00"]);
    }
    write(old, dir.path().join("old.nc"));
    write(new(1_704_067_200 + 3600), dir.path().join("new.nc"));
    let joined = Dataset::open(dir.path().join("*.nc")).unwrap().var("t2m").unwrap();
    assert_eq!(
        (texts(&joined, "time"), numbers(Ok(joined))),
        (vec!["2024-01-01 00:00:00".into(), "2024-01-01 01:00:00".into()], vec![1.0, 2.0])
    );
}

#[test]
fn hours_are_appended_to_a_store_of_whole_days() {
    let dir = tempfile::tempdir().unwrap();
    let (path, hours) = (dir.path().join("x.zarr"), |hours: Vec<i32>| {
        Dataset::from(series("hours since 2000-01-01", hours.clone(), hours))
    });
    write(series("days since 2000-01-01", vec![0], vec![0]), &path);
    let (more, rival) = (
        hours(vec![3, 6]).append_to_zarr(&path).unwrap(),
        hours(vec![9]).append_to_zarr(&path).unwrap(),
    );
    more.compute().unwrap();
    assert_mentions(&rival.compute().unwrap_err(), &["has changed"]);
    assert_mentions(
        &hours(vec![6, 9]).append_to_zarr(&path).unwrap_err(),
        &["do not ascend from there"],
    );
    let halves = Dataset::from(series("days since 2000-01-01", vec![1], vec![0.5]));
    assert_mentions(
        &halves.append_to_zarr(&path).unwrap_err(),
        &["stored as i32, which cannot hold f64"],
    );
    let stored = Dataset::open(&path).unwrap().var("t2m").unwrap();
    assert_eq!(
        texts(&stored, "time"),
        ["00", "03", "06"].map(|hour| format!("2000-01-01 {hour}:00:00"))
    );
    assert_eq!(numbers(Ok(stored)), [0.0, 3.0, 6.0]);
}

#[test]
fn arithmetic_refuses_labels_that_disagree() {
    let along = |labels: Vec<i32>| {
        row("x", "level", vec![1.0; labels.len()])
            .with_coord(row("level", "level", labels))
            .unwrap()
    };
    assert_mentions(
        &(along(vec![500, 850]) + along(vec![500, 700])).unwrap_err(),
        &["disagree on `level`", "850 in one and 700"],
    );
    assert_mentions(
        &(row("a", "x", vec![1]) + row("b", "x", vec![1, 2])).unwrap_err(),
        &["`x` has 1 positions in one and 2"],
    );
    let both = along(vec![500, 850]);
    let thickness = (both.sel("level", 500).unwrap() - both.sel("level", 850).unwrap()).unwrap();
    assert!(thickness.coord("level").is_err());
    assert_eq!(
        (&both - both.sel("level", 500).unwrap())
            .unwrap()
            .coord("level")
            .unwrap()
            .labels()
            .unwrap(),
        Labels::Integers(vec![500, 850])
    );
    assert!((both.with_attr("units", "K") - 273.15).attrs().is_empty());
}

#[test]
fn a_climatology_that_lacks_a_group_says_which() {
    let x = series("days since 2000-01-01", vec![0, 365], vec![1.0, 2.0]);
    let normal = x.isel("time", ..1).unwrap().group_by("time.dayofyear").unwrap().mean().unwrap();
    assert_mentions(
        &(x.group_by("time.dayofyear").unwrap() - normal).unwrap_err(),
        &["nothing for dayofyear 366"],
    );
    assert_mentions(&x.resample("time", "ME").unwrap_err(), &["not a frequency", "MS"]);
}
