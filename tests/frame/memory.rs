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
