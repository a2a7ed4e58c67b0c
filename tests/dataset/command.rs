//! The `tidemill` command on gridded files.

use std::path::Path;
use std::process::Command;

use tidemill::prelude::*;

use super::{numbers, row, series, write};

/// What it prints, as an error if it fails.
fn run(dir: &Path, words: &str) -> Result<String, String> {
    let output = Command::new(env!("CARGO_BIN_EXE_tidemill"))
        .args(words.split(' '))
        .current_dir(dir)
        .output()
        .unwrap();
    if output.status.success() {
        Ok(String::from_utf8(output.stdout).unwrap())
    } else {
        Err(String::from_utf8(output.stderr).unwrap())
    }
}

#[test]
fn it_shows_reduces_and_converts() {
    let dir = tempfile::tempdir().unwrap();
    let (dir, read) =
        (dir.path(), |name: &str| std::fs::read_to_string(dir.path().join(name)).unwrap());
    let places = row("w", "lat", vec![1.0, 3.0, f64::NAN])
        .with_coord(row("lat", "lat", vec![20.0, 10.0, -5.5]))
        .unwrap();
    let x = (series("days since 2000-01-01", vec![0, 15, 31, 366], vec![1.0, 2.0, 5.0, 9.0])
        * places)
        .unwrap()
        .with_attr("long_name", "<b> & \"c\"");
    write(x.isel("time", ..3).unwrap(), dir.join("in1.nc"));
    write(x.isel("time", 3..).unwrap(), dir.join("in2.nc"));
    assert!(run(dir, "info in*.nc").unwrap().contains("Dimensions: (time: 4, lat: 3)"));

    run(dir, "reduce in*.nc --var t2m --op mean --group-by time.month --dim lat --sel time=..2000 --out a.csv").unwrap();
    assert_eq!(read("a.csv"), "month,t2m\n1,3\n2,10\n");
    let again = "reduce in1.nc in2.nc --op p50 --dim time --sel lat=-5.5..10 --out a.csv --memory-limit 64MiB";
    assert!(run(dir, again).unwrap_err().contains("exists already"));
    run(dir, &format!("{again} --overwrite")).unwrap();
    assert_eq!(read("a.csv"), "lat,t2m\n10,10.5\n-5.5,\n");

    run(dir, "convert in*.nc all.zarr --chunks time=-1,lat=2 --scheduler sync").unwrap();
    assert!(dir.join("all.zarr/t2m/c/0/1").exists());
    assert_eq!(
        numbers(Dataset::open(dir.join("all.zarr")).unwrap().var("t2m").unwrap().sum(..)),
        [68.0]
    );
    for out in ["a.nc", "a.npy", "a.png", "a.svg"] {
        run(dir, &format!("reduce all.zarr --op max --dim lat --out {out}")).unwrap();
    }
    assert!(read("a.svg").contains("&lt;b&gt; &amp; &quot;c&quot;"));
    assert!(
        run(dir, "reduce all.zarr --op max --out a.xls").unwrap_err().contains("must end in .nc")
    );
    assert!(
        run(dir, "reduce all.zarr --op max --dim lon --out b.nc")
            .unwrap_err()
            .contains("no dimension `lon`; there are `time`, `lat`")
    );
}
