//! The `tidemill` command on tables.
#![cfg(feature = "cli")]

use std::process::Command;

#[test]
fn it_queries_describes_and_converts() {
    let dir = tempfile::tempdir().unwrap();
    let run = |words: &[&str]| {
        let output = Command::new(env!("CARGO_BIN_EXE_tidemill"))
            .args(words)
            .current_dir(dir.path())
            .output()
            .unwrap();
        String::from_utf8(if output.status.success() { output.stdout } else { output.stderr })
            .unwrap()
    };
    std::fs::write(dir.path().join("a.csv"), "k;day\n007;03/04/2020\n008;05/04/2020\n").unwrap();
    assert!(run(&["convert", "a.csv", "a.parquet"]).contains("`day_first`"));
    assert_eq!(
        run(&["convert", "a.csv", "a.parquet", "--day-first", "true", "--dtype", "k=int"]),
        ""
    );
    assert!(run(&["info", "a.parquet"]).starts_with("k    Int64\nday  Date32\n"));
    let query = ["sql", "select sum(k) total, max(day) last from t", "--table", "t=*.parquet"];
    assert_eq!(run(&query), "total  last\n─────  ──────────\n   15  2020-04-05\n(1 row)\n");
    let to_file = [&query[..], &["--out", "b.jsonl"]].concat();
    assert!(run(&to_file).is_empty() && run(&to_file).contains("exists already"));
    assert_eq!(
        std::fs::read_to_string(dir.path().join("b.jsonl")).unwrap(),
        "{\"total\":15,\"last\":\"2020-04-05\"}\n"
    );
}
