//! Small cases that similar systems got wrong, on each scheduler, with ample and with scarce memory.

use tidemill::prelude::*;

use super::{csv_with, numbers, table, text};
use crate::support::every_runtime;

#[track_caller]
fn check(frame: impl Fn() -> tidemill::Result<DataFrame>, expected: &str) {
    for runtime in every_runtime("4MiB") {
        assert_eq!(text(&runtime.compute(frame().unwrap()).unwrap()), expected);
    }
}

#[test]
fn a_quoted_note_that_looks_like_records_at_every_partition_size() {
    let dir = tempfile::tempdir().unwrap();
    let file = "n,note\n10,a\n20,\"first\n99,b\nlast\"\n30,c\n";
    for bytes in 1..file.len() as u64 {
        let frame =
            || csv_with(dir.path(), "a.csv", file, CsvOptions::new().partition_bytes(bytes));
        check(frame, "10,a 20,first\n99,b\nlast 30,c");
    }
    // Here any guess at a start is sure to be wrong, and the false rows would widen `n`.
    let file = format!("n,note\n10,\"{}\"\n20,b\n", "x,y\n".repeat(50_000));
    let frame = || csv_with(dir.path(), "b.csv", &file, CsvOptions::new().partition_bytes(20_000));
    check(|| frame()?.select([sum("n"), col("note").char_count().max()]), "30,200000");
}

#[test]
fn a_last_row_widens_its_column() {
    let dir = tempfile::tempdir().unwrap();
    let file = format!("x,word\n{}0.25,late\n", "2,\n".repeat(40_000));
    for bytes in [10_000, 1 << 20] {
        let frame =
            || csv_with(dir.path(), "a.csv", &file, CsvOptions::new().partition_bytes(bytes));
        check(
            || frame()?.select([sum("x"), col("word").count(), col("word").last(), count()]),
            "80000.25,1,late,40001",
        );
    }
    let blank = format!("k,x\n{}1,2.5\n", "1,\n".repeat(40_000));
    let frame = || csv_with(dir.path(), "c.csv", &blank, CsvOptions::new());
    check(|| frame()?.select([sum("x"), mean("x")]), "2.5,2.5");
    check(|| frame()?.sql("select max(s) from (select sum(x) over () s from self)"), "2.5");
    check(|| frame()?.head(5)?.select([sum("x"), mean("x")]), "_,_");
    let alone = format!("word\n{}late\n", "\n".repeat(40_000));
    check(
        || {
            csv_with(dir.path(), "b.csv", &alone, CsvOptions::new())?
                .select([count(), col("word").last()])
        },
        "40001,late",
    );
}

#[test]
fn columns_in_another_order_are_matched_by_name() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("1.csv"), "a,b\n1,2\n").unwrap();
    std::fs::write(dir.path().join("2.csv"), "B , a\n4,3\n").unwrap();
    check(|| DataFrame::read_csv(dir.path().join("*.csv")), "1,2 3,4");
}

#[test]
fn null_never_matches_null() {
    let (left, right) = (table("id,k\n0,x\n1,\n2,\n3,y\n4,z\n"), table("k,v\nx,1\ny,2\n,3\n"));
    check(|| left.join(&right, ["k"], JoinType::Left)?.select(["v"]), "1 _ _ 2 _");
}

#[test]
fn text_keys_join_in_any_number_of_partitions() {
    let keys = numbers(2000).select([lit("key ").append(col("n"))]).unwrap();
    for partitions in [127, 128, 129, 256, 257] {
        let keys = keys.repartition(partitions).unwrap();
        assert_eq!(keys.partition_lengths().unwrap().len(), partitions);
        check(|| keys.join(&keys, ["n"], JoinType::Inner)?.select([count()]), "2000");
    }
}

#[test]
fn a_join_larger_than_the_budget_streams() {
    let side = numbers(1000).with_column("k", 7).unwrap();
    check(
        || side.join(&side, ["k"], JoinType::Inner)?.select([count(), sum("n_right")]),
        "1000000,499500000",
    );
}

#[test]
fn rolling_sums_cross_partitions() {
    let six = table("x\n1\n2\n3\n4\n5\n6\n").repartition(6).unwrap();
    let sums = [4, 2].map(|rows| col("x").rolling(rows).sum().alias(rows.to_string()));
    check(|| six.select(sums.clone()), "_,_ _,3 _,5 10,7 14,9 18,11");
}

#[test]
fn a_running_total_passes_empty_partitions_and_nulls() {
    let parts = ["x\n2\n3\n", "x\n", "x\n5\nNA\n", "x\n1\n"].map(table);
    check(|| DataFrame::concat(&parts)?.select([col("x").cum_sum()]), "2 5 10 _ 11");
}

#[test]
fn variances_of_groups_are_stable() {
    let rows = table(&format!(
        "k,x\n{}b,1000000001\nb,1000000002\nb,1000000003\nb,1000000004\n",
        "a,0.3\n".repeat(12)
    ));
    check(
        || rows.group_by(["k"]).agg([col("x").var().round(12)])?.sort(["k"]),
        "a,0.0 b,1.666666666667",
    );
    check(|| rows.filter(col("k").eq("a"))?.select([col("x").var()]), "0.0");
}

#[test]
fn a_nan_of_either_sign_is_one_value_above_all_numbers() {
    let rows = table("x,y\n1.0,1.0\n0.0,0.0\n-2.0,1.0\nNaN,1.0\n-NaN,1.0\n");
    let of = |value: &str, query: &str, expected| {
        let query = format!("with t as (select {value} v, y from self) {query}");
        check(|| rows.sql(&query), expected);
    };
    for value in ["x / y", "-(-x / y)", "(x / y)::float", "[x / y][1]"] {
        of(value, "select v from t order by v", "-2.0 1.0 NaN NaN NaN");
        of(value, "select v from t order by v limit 1", "-2.0");
        of(value, "select v > 5, v > y from t where y = 0", "true,true");
        of(value, "select count(distinct v), min(v), max(v) from t", "3,-2.0,NaN");
        of(value, "select min(v), max(v) from t group by y order by y", "NaN,NaN -2.0,NaN");
        of(value, "select count(*) from t a join t b on a.v = b.v", "11");
    }
    of("x", "select count(*) from t where v > 5", "2");
    let infinities = table("k,x\n1,inf\n1,-inf\n2,3.0\n");
    check(|| infinities.sql("select k from self group by k order by sum(x)"), "2 1");
}

#[test]
fn a_variance_survives_a_large_offset() {
    check(|| numbers(20_001).select([(col("n") * 0.0 + 0.1).var()]), "0.0");
    check(|| numbers(20_001).select([(col("n") + 1e12).var().round(1)]), "33338333.5");
}
