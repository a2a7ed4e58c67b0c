//! The 22 queries of TPC-H, on Parquet files of the `tpchgen` crate's data.

use std::path::Path;

use arrow::array::RecordBatch;
use tidemill_frame::{DataFrame, sql};
use tidemill_runtime::Lazy;
use tpchgen::q_and_a::{answers_sf1, queries};

use crate::limited;
use crate::oracle::{Oracle, cells};

/// A line for each query: the specification's validation parameters, and its row limit.
const PARAMETERS: &str = include_str!("tpch-parameters.txt");

fn query(number: usize) -> String {
    let (values, limit) = PARAMETERS.lines().nth(number - 1).unwrap().split_once(';').unwrap();
    let text = queries::query(number as i32).unwrap();
    let values = Vec::from_iter(values.split('|'));
    let text =
        values.iter().enumerate().rev().fold(text.to_owned(), |text, (at, value)| {
            text.replace(&format!(":{}", at + 1), value)
        });
    // One statement, in which the view of query 15 is a `WITH` table.
    let text = text
        .replace("drop view revenue:s;", "")
        .replace("create view", "with")
        .replace("total_revenue) as", "total_revenue) as (");
    let text = text.replace("l_suppkey;", "l_suppkey)").replace(":s", "").replace("day (3)", "day");
    format!("{} {limit}", text.trim().trim_end_matches(';'))
}

fn generate(scale: f64) -> [(&'static str, Vec<RecordBatch>); 8] {
    use tpchgen::generators::*;
    use tpchgen_arrow::*;
    macro_rules! tables {
        ($($name:literal $Arrow:ident $Generator:ident,)+) => {
            [$(($name, $Arrow::new($Generator::new(scale, 1, 1)).map(Result::unwrap).collect())),+]
        };
    }
    tables! {
        "customer" CustomerArrow CustomerGenerator,
        "lineitem" LineItemArrow LineItemGenerator,
        "nation" NationArrow NationGenerator,
        "orders" OrderArrow OrderGenerator,
        "part" PartArrow PartGenerator,
        "partsupp" PartSuppArrow PartSuppGenerator,
        "region" RegionArrow RegionGenerator,
        "supplier" SupplierArrow SupplierGenerator,
    }
}

/// Checks every query under each limit. `expected` gives the cells of one.
fn check(
    tables: &[(&str, Vec<RecordBatch>)],
    dir: &Path,
    limits: [&str; 2],
    expected: impl Fn(usize) -> Vec<Vec<String>>,
) {
    let write = |(name, batches): &(&str, Vec<RecordBatch>)| {
        let frame = DataFrame::from_batches(batches.clone()).unwrap();
        limited("1GiB").scope(|| frame.to_parquet(dir.join(name)).compute()).unwrap();
        DataFrame::read_parquet(dir.join(name)).unwrap()
    };
    let frames = Vec::from_iter(tables.iter().map(write));
    for number in 1..=22 {
        let (frame, expected) = (
            sql(&query(number), tables.iter().map(|table| table.0).zip(&frames)).unwrap(),
            expected(number),
        );
        for limit in limits {
            let rows = limited(limit)
                .compute(&frame)
                .unwrap_or_else(|error| panic!("query {number} under {limit}: {error}"));
            let rows = cells(rows.batches(), |x| x.to_string());
            assert_eq!(rows.len(), expected.len(), "query {number} under {limit}");
            for (ours, theirs) in rows.iter().flatten().zip(expected.iter().flatten()) {
                // The answers have two decimals. That of query 17 is off by three cents, and the
                // specification allows a sum to be off by $100.
                let slack = if number == 17 { 0.05 } else { 0.0101 };
                let is_close = ours
                    .parse::<f64>()
                    .ok()
                    .zip(theirs.trim().parse::<f64>().ok())
                    .is_some_and(|(a, b)| (a - b).abs() < slack);
                // The crate's answer to query 11 has lost the last two digits of each key.
                let is_cut = number == 11 && ours[..ours.len().saturating_sub(2)] == *theirs.trim();
                assert!(
                    is_close || is_cut || ours.trim() == theirs.trim(),
                    "query {number} under {limit}: {ours} is not {theirs}"
                );
            }
        }
    }
}

#[test]
fn a_small_scale_agrees_with_datafusion() {
    let (tables, dir) = (generate(0.02), tempfile::tempdir().unwrap());
    let oracle = Oracle::new(tables.clone(), true);
    check(&tables, dir.path(), ["1GiB", "8MiB"], |number| {
        cells(&oracle.run(&query(number)), |x| x.to_string())
    });
}

#[test]
fn scale_factor_one_gives_the_answers_of_the_specification() {
    let answer = |number: usize| {
        let lines = answers_sf1::answer(number as i32).unwrap().trim().lines().skip(1);
        lines.map(|line| line.split('|').map(String::from).collect()).collect()
    };
    check(&generate(1.0), tempfile::tempdir().unwrap().path(), ["4GiB", "200MiB"], answer);
}
