//! Checkpoints of dataframes.

use std::fmt::Write;
use std::path::Path;

use tidemill::prelude::*;

use crate::support::*;
use crate::text;

fn write_trips(dir: &Path, name: &str, seed: u64) {
    let (mut random, mut rows) = (fastrand::Rng::with_seed(seed), "riders,miles,note\n".to_owned());
    for _ in 0..200_000 {
        writeln!(rows, "{},{},trip {}", random.u8(..5), random.u32(..1000), random.u64(..))
            .unwrap();
    }
    std::fs::write(dir.join(name), rows).unwrap();
}

fn saving(dir: &Path) -> Runtime {
    limited("256MiB").checkpoint(dir.join("saved")).build().unwrap()
}

#[test]
fn one_more_file_is_all_that_a_grouping_reads() {
    if child_argument().is_none() {
        return assert_passes(child(""));
    }
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    let files_read = |least: i64| {
        let trips = DataFrame::read_csv(dir.join("*.csv")).unwrap();
        let query = format!(
            "select riders, sum(miles), count(*) from t where miles >= {least} group by 1 order by 1"
        );
        let query = sql(&query, [("t", &trips)]).unwrap();
        let (got, read) = reading(|| saving(dir).compute(&query).unwrap());
        assert_eq!(text(&got), text(&roomy().compute(query).unwrap()));
        (read as f64 / bytes_in(&dir.join("0.csv")) as f64).round()
    };
    (0..3).for_each(|month| write_trips(dir, &format!("{month}.csv"), month));
    assert!(files_read(1) >= 3.0);
    assert_eq!(files_read(1), 0.0);
    write_trips(dir, "3.csv", 3);
    assert_eq!(files_read(1), 1.0);
    write_trips(dir, "1.csv", 9);
    assert_eq!(files_read(1), 1.0);
    assert_eq!(files_read(2), 4.0);
}

/// Each query follows one that differs from it in a single place, and whose work is still there.
#[test]
fn a_query_never_gets_the_work_of_another() {
    let dir = tempfile::tempdir().unwrap();
    write_trips(dir.path(), "trips.csv", 1);
    let trips = DataFrame::read_csv(dir.path().join("trips.csv")).unwrap();
    let pairs = [
        ("select riders, {}(miles) from t group by 1 order by 1", "min", "max"),
        ("select quantile_cont(miles, {}) from t", "0.25", "0.5"),
        ("select count({} miles) from t", "", "distinct"),
        ("select count(*) from t where note {} 'trip 1%'", "like", "not like"),
        ("select sum(cast(miles / 3.0 as {})) from t", "int", "decimal(9, 1)"),
        ("select sum(miles) filter (where riders in ({})) from t", "1, 2", "1, 3"),
        ("select max({}(note)) from t", "upper", "reverse"),
        ("select sum(case when riders = 1 then miles else {} end) from t", "0", "1"),
        ("select first_value(note order by note {}) from t", "asc", "desc"),
        ("select note from t order by note {} limit 3 offset 100000", "asc", "desc"),
        ("select note from t order by note limit 3 offset {}", "100000", "100001"),
        (
            "select count(*) from t {} join (select distinct miles m from t where miles < 9) on miles = m",
            "inner",
            "left",
        ),
        (
            "select sum(s) from (select sum(miles) over (order by note rows {} preceding) s from t)",
            "1",
            "2",
        ),
        ("select sum(miles) from t where miles > (select {}(riders) from t)", "min", "max"),
    ];
    let mut restored = 0;
    for (form, first, second) in pairs {
        for word in [first, second, first] {
            let (runtime, query) =
                (saving(dir.path()), sql(&form.replace("{}", word), [("t", &trips)]).unwrap());
            assert_eq!(
                text(&runtime.compute(&query).unwrap()),
                text(&roomy().compute(query).unwrap()),
                "{form}: {word}"
            );
            restored += runtime.stats().restored;
            // A run that does not end well keeps its work.
            runtime.close();
            runtime.compute(trips.len()).unwrap_err();
        }
    }
    assert!(restored > 0);
}

#[test]
#[cfg(feature = "cli")]
fn a_sort_that_is_killed_again_and_again_gives_the_same_file() {
    let dir = tempfile::tempdir().unwrap();
    (0..12).for_each(|month| write_trips(dir.path(), &format!("{month:02}.csv"), month));
    let command = |out: &str| {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_tidemill"));
        command.args([
            "sql",
            "select * from t order by miles",
            "--table=t=??.csv",
            "--memory-limit",
            "256MiB",
            "--out",
            out,
        ]);
        command.current_dir(&dir);
        command
    };
    for ending in ["parquet", "csv"] {
        let [unbroken, out] = ["unbroken", "resumed"].map(|name| format!("{name}.{ending}"));
        assert!(command(&unbroken).status().unwrap().success());
        let (saved, mut resumed, out) =
            (dir.path().join("saved"), command(&out), dir.path().join(&out));
        resumed.arg("--checkpoint").arg(&saved);
        for _ in 0..8 {
            if !out.exists() {
                stop_after_saving(&mut resumed, &saved, "KILL");
            }
        }
        assert!(out.exists() || resumed.status().unwrap().success());
        let rows = |path: &Path| {
            roomy()
                .compute(DataFrame::read(path, CsvOptions::new()).unwrap())
                .unwrap()
                .to_batch()
                .unwrap()
        };
        assert!(rows(&dir.path().join(unbroken)) == rows(&out));
    }
}

#[test]
fn a_sample_never_gets_the_work_of_another_seed() {
    let dir = tempfile::tempdir().unwrap();
    write_trips(dir.path(), "trips.csv", 1);
    let trips = DataFrame::read_csv(dir.path().join("trips.csv")).unwrap();
    for (fraction, seed) in [(0.5, 1), (0.5, 2), (0.25, 2)] {
        let (runtime, rows) = (saving(dir.path()), trips.sample(fraction, seed).unwrap().len());
        assert_eq!(runtime.compute(&rows).unwrap(), roomy().compute(&rows).unwrap());
        runtime.close();
        runtime.compute(&rows).unwrap_err();
    }
}
