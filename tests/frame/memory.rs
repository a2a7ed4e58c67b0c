//! Tables larger than the limit, in a process whose peak memory is checked.

use tidemill::prelude::*;

use super::{numbers, text};
use crate::support::{limited, within_limit};

const ROWS: u64 = 3_000_000;

/// `k` is a permutation of `n`, and half of all rows have the same `hot`.
fn rows() -> DataFrame {
    let k = (col("n") * 1_000_003i64 % ROWS as i64).alias("k");
    let hot = when((col("n") % 2).eq(0), -1).otherwise(col("n")).alias("hot");
    numbers(ROWS)
        .with_columns([k, hot, lit("a text of some length ").append(col("n")).alias("s")])
        .unwrap()
}

fn check(query: &str, expected: &str) {
    within_limit(limited("128MiB"), |runtime| {
        assert_eq!(text(&rows().sql(query).unwrap().compute().unwrap()), expected);
        assert!(runtime.stats().spill.written_bytes > 10 << 20);
    });
}

#[test]
fn sorting_and_windows() {
    let ranked = "select k, s, row_number() over (order by k) - 1 place, count(*) over (partition by hot) peers from self";
    check(
        &format!("select bool_and(k = place), max(peers), min(length(s)) from ({ranked})"),
        "true,1500000,23",
    );
}

#[test]
fn more_groups_and_a_larger_group_than_memory() {
    let groups = "select count(*) from (select s, max(k) from self group by s)";
    check(
        &format!("select count(distinct s), median(k), ({groups}) from self group by n < 0"),
        "3000000,1499999.5,3000000",
    );
}

#[test]
fn a_join_with_a_hot_key() {
    check(
        "select count(*), sum(length(a.s) - length(b.s)) from self a join self b on a.hot = b.n - (b.n = 0)::int",
        "3000000,8444445",
    );
}

#[test]
fn frames_as_long_as_the_table() {
    let rest = "over (order by k rows between current row and unbounded following)";
    check(
        &format!(
            "select bool_and(left_over = {ROWS} - k), min(first), min(last) from (select k, count(*) {rest} left_over, \
             first_value(s) over (order by k) first, last_value(k) {rest} last, s from self)"
        ),
        "true,a text of some length 0,2999999",
    );
}

#[test]
fn a_running_extreme_of_text_lets_go_of_earlier_rows() {
    let running = "select s, max(s) over (order by n / 1000000) most from self";
    check(
        &format!("select min(most), min(length(s)) from ({running})"),
        "a text of some length 999999,23",
    );
}

#[test]
fn a_sort_is_stable_whatever_its_keys() {
    let (runtime, count) = (limited("4MiB").build().unwrap(), 300_000);
    let long = format!("'{}' || (n * 7 % 1000 + 1000)", "x".repeat(90));
    let rows = runtime.persist(&numbers(count).repartition(50).unwrap()).unwrap();
    type Value = fn(i64) -> i64;
    let keys: [(&str, Value); 5] = [
        ("n", |n| n),
        ("-n", |n| -n),
        ("n < 0", |_| 0),
        ("n % 3", |n| n % 3),
        (&long, |n| n * 7 % 1000),
    ];
    for (key, value) in keys {
        let sorted = rows.sql(&format!("select n from self order by {key}")).unwrap();
        let mut expected = Vec::from_iter(0..count as i64);
        expected.sort_by_key(|&n| value(n));
        let expected = Vec::from_iter(expected.iter().map(i64::to_string)).join(" ");
        assert!(text(&runtime.compute(sorted).expect(key)) == expected, "{key}");
    }
    assert!(runtime.stats().spill.written_bytes > 0);
}

#[test]
fn a_wide_table_goes_to_parquet_and_back() {
    const COLUMNS: i64 = 600;
    within_limit(limited("128MiB"), |_| {
        let (dir, odd) = (tempfile::tempdir().unwrap(), |at: i64| 2 * at + 1_000_001);
        let columns = (0..COLUMNS).map(|at| (col("n") * odd(at)).alias(format!("c{at}")));
        numbers(40_000)
            .select(columns)
            .unwrap()
            .to_parquet(dir.path().join("a"))
            .compute()
            .unwrap();
        let read = |name: &str| DataFrame::read_parquet(dir.path().join(name)).unwrap();
        read("a").to_parquet(dir.path().join("b")).compute().unwrap();
        let sums = read("b").select([sum("c0"), sum("c599")]).unwrap().compute().unwrap();
        assert_eq!(text(&sums), format!("{},{}", odd(0) * 799_980_000, odd(599) * 799_980_000));
    });
}

#[test]
fn long_strings_go_to_parquet_and_back_and_are_sorted() {
    within_limit(limited("128MiB"), |_| {
        let (dir, long) =
            (tempfile::tempdir().unwrap(), "repeat('é', 25000) || (n * 7 % 4000 + 1000)");
        let rows = numbers(4000)
            .repartition(800)
            .unwrap()
            .sql(&format!("select n, {long} s from self"))
            .unwrap();
        rows.to_parquet(dir.path().join("a")).compute().unwrap();
        let ranked =
            "select right(s, 4)::int - 999 = row_number() over (order by s) is_placed from self";
        let read = DataFrame::read_parquet(dir.path().join("a")).unwrap();
        let all =
            read.sql(&format!("select count(*), bool_and(is_placed) from ({ranked})")).unwrap();
        assert_eq!(text(&all.compute().unwrap()), "4000,true");
    });
}
