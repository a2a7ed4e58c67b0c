//! NetCDF files in all their forms read as libnetcdf and xarray read them.

use std::path::Path;

use tidemill::ErrorKind;
use tidemill::prelude::*;

use crate::support::*;

#[track_caller]
fn assert_close(got: f64, expected: f64, what: &str) {
    assert!(
        (got - expected).abs() <= 2e-6 * expected.abs() + 1e-12,
        "{what}: {got} is not {expected}"
    );
}

#[test]
fn real_files_have_their_shapes_missing_values_and_time_means() {
    let Some(data) = shared_data() else { return };
    let expected: serde_json::Value =
        serde_json::from_slice(&std::fs::read(data.join("expected.json")).unwrap()).unwrap();
    let runtime = limited("32MiB").build().unwrap();
    let item = |lazy: &DataArray| {
        runtime.compute(lazy.data()).unwrap().cast::<f64>().first().copied().unwrap()
    };
    let mut time_means = 0;
    for (file, facts) in expected.as_object().unwrap() {
        let dataset = Dataset::open(data.join(file)).unwrap();
        assert_eq!(dataset.unreadable().count(), 0, "{dataset}");
        if let Some(name) = facts["time"]["name"].as_str() {
            let times = dataset.labels(name).unwrap().times().unwrap();
            assert_eq!(facts["time"]["first"], times[0].to_string(), "{file}");
            assert_eq!(facts["time"]["last"], times[times.len() - 1].to_string(), "{file}");
        }
        for (name, known) in facts["variables"].as_object().unwrap() {
            let (variable, what) = (dataset.var(name).unwrap(), format!("{file} {name}"));
            assert_eq!(
                serde_json::json!([variable.dims(), variable.shape()]),
                serde_json::json!([known["dims"], known["shape"]]),
                "{what}"
            );
            let missing = variable.data().size() as f64 - item(&variable.count(..).unwrap());
            assert_eq!(Some(missing), known["missing"].as_f64(), "{what}");
            assert_close(item(&variable.mean(..).unwrap()), known["mean"].as_f64().unwrap(), &what);
            if let Some(mean) = known["time_mean_at_first_cell"].as_f64() {
                assert_eq!(variable.time_dim().unwrap(), facts["time"]["name"]);
                assert_close(
                    item(&variable.mean(variable.time_dim().unwrap()).unwrap()),
                    mean,
                    &what,
                );
                time_means += 1;
            }
        }
    }
    assert!(time_means > 50);
}

#[test]
fn every_way_to_store_a_variable_reads_as_libnetcdf_reads_it() {
    let dir = tempfile::tempdir().unwrap();
    let Some(()) = python("write_netcdf.py", dir.path()) else { return };
    let (runtime, mut checked) = (limited("16MiB").build().unwrap(), 0);
    let mut random = fastrand::Rng::with_seed(1);
    for file in dir.path().read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if file.extension().unwrap() != "nc" {
            continue;
        }
        let dataset = Dataset::open(&file).unwrap();
        assert!(!dataset.to_string().contains("Not readable"), "{file:?} {dataset}");
        for name in dataset.data_vars() {
            let ours = dataset.var(name).unwrap().data().clone();
            let theirs = Array::from_npy(file.with_extension(format!("{name}.npy"))).unwrap();
            for round in 0..4 {
                let mut part = |&len: &usize| match round {
                    0 => (..).into(),
                    _ => tidemill::array::Index::from(random.usize(..len)..)
                        .step(random.choice([1, 1, 2, 7, -1, -3]).unwrap()),
                };
                let part: Vec<_> = theirs.shape().iter().map(&mut part).collect();
                let (ours, theirs) = runtime
                    .compute((ours.slice(&part).unwrap(), theirs.slice(&part).unwrap()))
                    .unwrap();
                assert_eq!(ours.shape(), theirs.shape());
                let same = |(a, b): (&f64, &f64)| {
                    (a.is_nan() && b.is_nan()) || (a - b).abs() <= 1e-6 * b.abs()
                };
                assert!(
                    ours.cast().iter().zip(&theirs.cast()).all(same),
                    "{file:?} {name} {part:?}\n{ours}\n{theirs}"
                );
            }
            checked += 1;
        }
    }
    assert!(checked > 80, "{checked}");
}

/// Writes 0..24 as `t2m(step, lat)`, whose time axis only its units give away.
fn write_sample(path: &Path, dtype: DType) {
    let steps = DataArray::new("step", ["step"], Array::arange(0, 6, 1).unwrap()).unwrap();
    let values =
        tidemill::array::ndarray::Array::from_iter(0..24).into_shape_with_order((6, 4)).unwrap();
    let t2m =
        DataArray::new("t2m", ["step", "lat"], Array::from_ndarray(values).astype(dtype)).unwrap();
    let t2m = t2m
        .with_attr("units", "K")
        .with_coord(steps.with_attr("units", "hours since 2000-01-01"))
        .unwrap();
    roomy().compute(Dataset::from(t2m).to_netcdf(path).unwrap()).unwrap();
}

#[test]
fn what_is_written_reads_back_here_and_in_libnetcdf() {
    let dir = tempfile::tempdir().unwrap();
    for dtype in DType::ALL.into_iter().filter(|dtype| dtype.is_integer() || dtype.is_float()) {
        let path = dir.path().join(format!("{dtype}.nc"));
        write_sample(&path, dtype);
        let t2m = Dataset::open(&path).unwrap().rename("t2m", "air").unwrap().var("air").unwrap();
        assert_eq!((t2m.dtype(), t2m.time_dim().unwrap()), (dtype, "step"));
        let mean = roomy().compute(t2m.isel("lat", 1..3).unwrap().mean("step").unwrap()).unwrap();
        assert_eq!(mean.values.cast::<f64>().as_slice().unwrap(), [11.0, 12.0]);
        assert_eq!(mean.attrs["units"], "K".into());
    }
    python("check_netcdf.py", dir.path());
}

#[test]
fn a_bad_file_or_name_is_an_error_that_names_the_cause() {
    let dir = tempfile::tempdir().unwrap();
    let (good, bad) = (dir.path().join("good.nc"), dir.path().join("bad.nc"));
    write_sample(&good, DType::F32);
    let missing = Dataset::open(&bad).unwrap_err();
    assert_mentions(&missing, &["cannot open", "bad.nc", "No such file"]);
    assert_eq!(
        missing.downcast_ref::<std::io::Error>().unwrap().kind(),
        std::io::ErrorKind::NotFound
    );
    assert_mentions(&Dataset::open(dir.path()).unwrap_err(), &["is not a Zarr store"]);

    let whole = std::fs::read(&good).unwrap();
    let contents: [(&[u8], _); 6] = [
        (b"", "is empty"),
        (b"lat,lon\n1,2\n", "not a NetCDF file"),
        (b"PK\x03\x04....", "ZIP archive"),
        (b"GRIB....", "it is GRIB"),
        (&whole[..50], "truncated"),
        (&whole[..whole.len() - 1], "truncated"),
    ];
    for (content, cause) in contents {
        std::fs::write(&bad, content).unwrap();
        let error = Dataset::open(&bad).unwrap_err();
        assert_mentions(&error, &["bad.nc", cause]);
        assert_eq!(error.kind(), ErrorKind::Format);
    }

    let dataset = Dataset::open(&good).unwrap();
    assert_eq!(
        dataset.var("tp").unwrap_err().to_string(),
        "there is no variable `tp`; there are `t2m`, `step`"
    );
    assert_mentions(
        &dataset.var("t2m").unwrap().mean("time").unwrap_err(),
        &["no dimension `time`", "`step`, `lat`"],
    );
}

#[test]
fn real_files_that_are_cut_short_or_damaged_never_panic_or_hang() {
    let Some(data) = shared_data() else { return };
    let (runtime, dir) = (limited("64MiB").build().unwrap(), tempfile::tempdir().unwrap());
    let (path, mut random) = (dir.path().join("x.nc"), fastrand::Rng::with_seed(3));
    for file in [
        "era5_newcds_t2m_tp.nc",
        "era5_oldcds_t2m_tp.nc",
        "era5_cdo_uint16_t2m.nc",
        "era5_cdo_cdf5.nc",
    ] {
        let whole = std::fs::read(data.join("netcdf").join(file)).unwrap();
        for _ in 0..20 {
            std::fs::write(&path, &whole[..random.usize(8..whole.len() - 4)]).unwrap();
            assert_mentions(&Dataset::open(&path).unwrap_err(), &["x.nc is truncated"]);
        }
        for _ in 0..150 {
            let mut damaged = whole.clone();
            let reach = random.choice([400, 2000, whole.len()]).unwrap();
            (0..3).for_each(|_| damaged[random.usize(..reach)] = random.u8(..));
            std::fs::write(&path, damaged).unwrap();
            let means = Dataset::open(&path).and_then(|dataset| {
                let mean = |name| dataset.var(name)?.data().nanmean(..);
                runtime
                    .compute(dataset.data_vars().map(mean).collect::<tidemill::Result<Vec<_>>>()?)
            });
            assert!(
                means.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Format),
                "{file}: {means:?}"
            );
        }
    }
}

#[test]
fn a_map_has_north_at_the_top_whichever_way_its_axes_run() {
    let dir = tempfile::tempdir().unwrap();
    let picture = |dims: [&str; 2], latitudes: Array| {
        let lat = DataArray::new("lat", ["lat"], latitudes.clone()).unwrap();
        let by_rows = latitudes.expand_dims(1).unwrap().broadcast_to([5, 7]).unwrap();
        let warmth =
            DataArray::new("t", dims, if dims[0] == "lat" { by_rows } else { by_rows.t() })
                .unwrap();
        let path = dir.path().join("map.png");
        roomy().compute(warmth.with_coord(lat).unwrap()).unwrap().plot(&path).unwrap();
        let mut reader =
            png::Decoder::new(std::io::BufReader::new(std::fs::File::open(path).unwrap()))
                .read_info()
                .unwrap();
        let mut pixels = vec![0; reader.output_buffer_size().unwrap()];
        reader.next_frame(&mut pixels).unwrap();
        pixels
    };
    let ascending = picture(["lat", "lon"], Array::linspace(10.0, 14.0, 5).unwrap());
    assert_eq!(
        ascending[(80 * 1000 + 400) * 3..][..3],
        [253, 231, 37],
        "the top is the scale's yellow end"
    );
    assert!(ascending == picture(["lat", "lon"], Array::linspace(14.0, 10.0, 5).unwrap()));
    assert!(ascending == picture(["lon", "lat"], Array::linspace(14.0, 10.0, 5).unwrap()));
}
