//! JSON Lines, Parquet and Arrow IPC, and writing.

use tidemill::prelude::*;

use super::{numbers, refusal, shown, table};
use crate::support::{assert_mentions, python, roomy, shared_data};

#[test]
fn what_is_written_reads_back() {
    let (dir, runtime) = (tempfile::tempdir().unwrap(), roomy());
    let rows = table("s,n,x\n\"a,\"\"b\"\"\nc\",1,0.1\n\"\",,1e300\nz,3,-2\n\"\",,\n");
    let rows = rows
        .with_column("s", when(col("x").is_not_null(), col("s")).otherwise(None::<&str>))
        .unwrap();
    for name in ["a.csv", "a.tsv", "a.csv.gz", "a.jsonl", "a.jsonl.zst", "a.parquet", "a.arrow"] {
        let path = dir.path().join(name);
        runtime.compute(rows.write(&path).unwrap()).unwrap();
        assert_eq!(
            shown(DataFrame::read(&path, CsvOptions::new())),
            shown(Ok(rows.clone())),
            "{name}"
        );
        assert_mentions(
            &runtime.compute(rows.write(&path).unwrap()).unwrap_err(),
            &["exists already"],
        );
        // A job that fails leaves what was there.
        let failing = rows.select([col("s").cast(DataType::Int64)]).unwrap();
        runtime.compute(failing.write(&path).unwrap().overwrite(true)).unwrap_err();
        assert_eq!(
            shown(DataFrame::read(&path, CsvOptions::new()).unwrap().select([count()])),
            "4"
        );
    }
    assert_eq!(dir.path().read_dir().unwrap().count(), 7);
}

#[test]
fn folders_become_columns_and_are_skipped() {
    let (dir, runtime) = (tempfile::tempdir().unwrap(), roomy());
    let (path, rows) = (
        dir.path().join("out"),
        table("year,place,x\n2020,a/b,1\n2021,,2\n2020,a/b,3\n2021,c,4\n"),
    );
    runtime.compute(rows.to_parquet(&path).partition_by(["year", "place"]).unwrap()).unwrap();
    let read = DataFrame::read_parquet(&path).unwrap();
    assert_eq!(shown(read.sort(["x"])), "1,2020,a/b 2,2021,_ 3,2020,a/b 4,2021,c");
    std::fs::remove_dir_all(path.join("year=2020")).unwrap();
    assert_eq!(shown(read.filter(col("year").gt(2020)).unwrap().select([sum("x")])), "6");
    assert_mentions(&refusal(Ok(read)), &["year=2020"]);
}

#[test]
fn row_groups_that_cannot_match_are_not_read() {
    let (dir, runtime) = (tempfile::tempdir().unwrap(), roomy());
    let path = |name: &str| dir.path().join(name);
    let side = |low: i64| {
        numbers(1000).select([col("n") + low, (col("n") / lit(low - 1000)).alias("x")]).unwrap()
    };
    runtime
        .compute((side(0).to_parquet(path("1.parquet")), side(1000).to_parquet(path("2.parquet"))))
        .unwrap();
    let both = DataFrame::read_parquet(path("*.parquet")).unwrap();
    assert_eq!(shown(both.filter(col("x").is_nan()).unwrap().select(["n"])), "1000");
    let mut damaged = std::fs::read(path("1.parquet")).unwrap();
    damaged[4..100].fill(0xff);
    std::fs::write(path("1.parquet"), damaged).unwrap();
    let both = DataFrame::read_parquet(path("*.parquet")).unwrap();
    assert_mentions(&refusal(both.select(["n"])), &["1.parquet"]);
    assert_eq!(shown(both.filter(col("n").ge(1998)).unwrap().select(["n"])), "1998 1999");
    assert_eq!(
        shown(both.join(&table("n\n1500\n"), ["n"], JoinType::Semi).unwrap().select(["n"])),
        "1500"
    );
}

#[test]
fn json_lines_widen_and_name_a_bad_line() {
    let dir = tempfile::tempdir().unwrap();
    let open = |last: &str| {
        std::fs::write(
            dir.path().join("a.jsonl"),
            "{\"n\":2,\"o\":{\"l\":[]}}\n".repeat(40_000) + last,
        )
        .unwrap();
        DataFrame::read_json_lines(dir.path().join("a.jsonl"))
    };
    let late = "{\"o\":{\"l\":[1,\"b\"]},\"n\":0.25,\"new\":true}";
    assert_eq!(shown(open(late).unwrap().select([sum("n")])), "80000.25");
    assert_eq!(shown(open(late).unwrap().filter(col("n").lt(1))), "0.25,{l: [1, b]},true");
    assert_mentions(&refusal(open("{\"n\":2,")), &["a.jsonl, line 40001"]);
    assert_mentions(&refusal(open("{\"n\":2,\"n\":3}")), &["line 40001", "twice"]);
}

#[test]
fn the_real_files_agree_with_pyarrow() {
    let (Some(data), dir, runtime) = (shared_data(), tempfile::tempdir().unwrap(), roomy()) else {
        return;
    };
    let parquet =
        data.join("parquet/parquet-testing").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut paths = Vec::from_iter(parquet.filter(|path| path.extension().unwrap() == "parquet"));
    paths.push(data.join("jsonl/stac_naip_items.ndjson"));
    paths.extend(
        ["2019/yellow_tripdata_sample_2019-01.csv", "yellow_tripdata_2020-07_head.csv"]
            .map(|name| data.join("csv/taxi").join(name)),
    );
    for (at, path) in paths.iter().enumerate() {
        let (frame, out) =
            (DataFrame::read(path, CsvOptions::new()).unwrap(), dir.path().join(at.to_string()));
        let written = (
            frame.to_ipc(out.with_extension("arrow")),
            frame.to_parquet(out.with_extension("parquet")),
        );
        runtime.compute(written).unwrap_or_else(|error| panic!("{path:?}: {error}"));
    }
    std::fs::write(dir.path().join("paths.json"), serde_json::to_vec(&paths).unwrap()).unwrap();
    if python("check_tables.py", dir.path()).is_some() {
        assert_eq!(shown(DataFrame::read_ipc(dir.path().join("theirs.*"))), "1,a _,b 1,a _,b");
    }
}
