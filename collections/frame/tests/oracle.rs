//! Random queries give what plain DataFusion gives on one partition.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, Int64Array, RecordBatch, StringViewArray};
use arrow::datatypes::{DataType, Float64Type};
use datafusion::datasource::MemTable;
use datafusion::prelude::{SessionConfig, SessionContext};
use fastrand::Rng;
use tidemill_frame::{DataFrame, sql};
use tidemill_runtime::Scheduler;

use crate::limited;

pub struct Oracle(SessionContext, tokio::runtime::Runtime);

impl Oracle {
    pub fn new<'a>(
        tables: impl IntoIterator<Item = (&'a str, Vec<RecordBatch>)>,
        exact_decimals: bool,
    ) -> Self {
        let config = SessionConfig::new().with_target_partitions(1);
        let context = SessionContext::new_with_config(
            config.set_bool("datafusion.sql_parser.parse_float_as_decimal", exact_decimals),
        );
        for (name, batches) in tables {
            let table = MemTable::try_new(batches[0].schema(), vec![batches]).unwrap();
            context.register_table(name, Arc::new(table)).unwrap();
        }
        Self(context, tokio::runtime::Builder::new_current_thread().build().unwrap())
    }

    pub fn run(&self, query: &str) -> Vec<RecordBatch> {
        let rows = self.1.block_on(async { self.0.sql(query).await?.collect().await });
        rows.unwrap_or_else(|error| panic!("{query}: {error}"))
    }
}

/// Each cell as text, and numbers as floats that are rounded by `round`.
pub fn cells(batches: &[RecordBatch], round: impl Fn(f64) -> String) -> Vec<Vec<String>> {
    let mut rows = Vec::new();
    for batch in batches {
        let texts = |column: &ArrayRef| -> Vec<Option<String>> {
            if column.data_type().is_numeric() {
                let floats = arrow::compute::cast(column, &DataType::Float64).unwrap();
                return floats
                    .as_primitive::<Float64Type>()
                    .iter()
                    .map(|x| x.map(&round))
                    .collect();
            }
            let texts = arrow::compute::cast(column, &DataType::Utf8).unwrap();
            texts.as_string::<i32>().iter().map(|text| text.map(String::from)).collect()
        };
        let columns = Vec::from_iter(batch.columns().iter().map(texts));
        let row = |row: usize| {
            columns.iter().map(|column| column[row].clone().unwrap_or("null".into())).collect()
        };
        rows.extend((0..batch.num_rows()).map(row));
    }
    rows
}

/// `id` is unique, `k` has few values and one hot one, `j` many, and `x` sums exactly.
fn table(rng: &mut Rng, rows: usize) -> RecordBatch {
    let mut column = |value: &mut dyn FnMut(&mut Rng) -> i64| {
        Vec::from_iter((0..rows).map(|_| (rng.u8(..10) > 0).then(|| value(rng))))
    };
    let k = column(&mut |rng| if rng.bool() { 3 } else { rng.i64(-2..6) });
    let j = column(&mut |rng| rng.i64(0..=rows as i64) * 1_000_003);
    let x = column(&mut |rng| rng.i64(-400..400)).into_iter().map(|x| x.map(|x| x as f64 / 4.0));
    let s = column(&mut |rng| rng.i64(0..=rows as i64 / 2));
    let s =
        s.into_iter().map(|s| s.map(|s| format!("{}{s}", "a longer text ".repeat(s as usize % 3))));
    let columns: [(_, ArrayRef, _); 5] = [
        ("id", Arc::new(Int64Array::from_iter_values(0..rows as i64)), true),
        ("k", Arc::new(Int64Array::from(k)), true),
        ("j", Arc::new(Int64Array::from(j)), true),
        ("x", Arc::new(Float64Array::from_iter(x)), true),
        ("s", Arc::new(StringViewArray::from_iter(s)), true),
    ];
    RecordBatch::try_from_iter_with_nullable(columns).unwrap()
}

/// A query, and whether it orders its rows fully. With `is_large`, no join multiplies the rows.
fn query(rng: &mut Rng, is_large: bool) -> (String, bool) {
    let mut pick = |options: &[&'static str]| options[rng.usize(..options.len())];
    let filters = [
        "true",
        "true",
        "x > 0",
        "k <> 3",
        "s like '%1%'",
        "j is null or k = 1",
        "id % 7 = 0",
        "id < 0",
        "k in (1, 2, 3) and x < 50",
    ];
    let [a, b] =
        ["a", "b"].map(|name| format!("(select * from {name} where {}) {name}", pick(&filters)));
    let keys = [
        "a.j = b.j",
        "a.s = b.s",
        "a.id = b.id",
        "a.j = b.j and a.k = b.k",
        "a.s = b.s and a.x < b.x",
        "a.id = b.id and a.k is not distinct from b.k",
    ];
    let on = if is_large {
        pick(&keys)
    } else {
        pick(&[
            keys[0],
            keys[1],
            keys[3],
            keys[4],
            "a.k = b.k",
            "a.x < b.x - 90",
            "a.k is not distinct from b.k",
            "a.x = b.x",
        ])
    };
    let (group, order) = (
        pick(&["k", "j", "s", "k, s", "x", "id % 5, k"]),
        pick(&["k", "x desc", "s nulls first", "k desc, s", "j desc nulls last"]),
    );
    let aggregates = [
        "count(*)",
        "count(x)",
        "sum(x)",
        "sum(j)",
        "avg(x)",
        "min(s)",
        "max(j)",
        "var(x)",
        "stddev_pop(x)",
        "count(distinct k)",
        "count(distinct s)",
        "sum(distinct x)",
        "median(x)",
        "percentile_cont(0.25) within group (order by x)",
        "sum(x) filter (where k = 3)",
        "first_value(s order by id)",
        "bool_or(x > 0)",
    ];
    let values =
        format!("{} v, {} w, {} z", pick(&aggregates), pick(&aggregates), pick(&aggregates));
    let (within, negation) =
        (pick(&["", "partition by k", "partition by j", "partition by s, k"]), pick(&["", "not"]));
    let text = match pick(&[
        "join", "join", "exists", "in", "three", "group", "group", "whole", "sets", "sort",
        "frame", "frame", "rank", "set",
    ]) {
        "join" => format!(
            "select a.id, b.id i, a.s, b.x from {a} {} join {b} on {on}",
            pick(&["", "left", "right", "full"])
        ),
        "exists" => format!(
            "select id, s from {a} where {negation} exists (select 1 from {b} where {on}) {}",
            pick(&["", "or x > 80"])
        ),
        "in" => format!(
            "select id from {a} where {0} {negation} in (select {0} from {b}) {1}",
            pick(&["j", "s", "k"]),
            pick(&["", "or x > 80"])
        ),
        "three" => format!(
            "select a.id, b.s, c.x from {a}, {b}, a c where {on} and {}",
            pick(&["b.id = c.id", "c.j = a.j", "c.id = a.id and c.k = b.k"])
        ),
        "group" => format!("select {group}, {values} from {a} group by {group}"),
        "whole" => format!("select {values}, (select max(x) from {b}) m from {a}"),
        "sets" => format!(
            "select k, s, grouping(k), {values} from {a} group by {}(k, s)",
            pick(&["rollup", "cube"])
        ),
        "sort" => {
            return (
                format!(
                    "select * from {a} order by {order}, id {}",
                    pick(&["", "", "limit 7", "limit 3000 offset 5"])
                ),
                true,
            );
        }
        "frame" => {
            let frame = pick(&[
                "",
                "order by x",
                "order by id rows 3 preceding",
                "order by x, id rows between 2 preceding and 4 following",
                "order by id rows between unbounded preceding and 2 following",
                "order by id range between 5 preceding and current row",
                "order by x, id rows between 1 preceding and unbounded following",
                "order by x range between current row and unbounded following",
                "order by id rows between unbounded preceding and unbounded following",
            ]);
            // DataFusion takes quadratic time for an extreme of the rest of a partition.
            let last = if frame.ends_with("unbounded following") { "sum(x)" } else { "max(s)" };
            let picks = [
                "first_value(s)",
                "last_value(x)",
                "nth_value(s, 3)",
                "last_value(s) ignore nulls",
                "first_value(x) ignore nulls",
            ];
            let picked = if frame.contains("id") { pick(&picks) } else { "count(s)" };
            format!(
                "select id, {} over ({within} {frame}), {picked} over ({within} {frame}) p from {a}",
                pick(&["count(x)", "sum(x)", "sum(j)", "avg(x)", "min(x)", "max(j)", last])
            )
        }
        "rank" => {
            let unique =
                pick(&["row_number()", "lag(s)", "lead(x, 3, 1.5)", "ntile(7)", "first_value(s)"]);
            let tied = pick(&["rank()", "dense_rank()", "percent_rank()", "cume_dist()"]);
            format!(
                "select id, {unique} over ({within} order by {order}, id), {tied} over ({within} order by {order}) from {a}"
            )
        }
        _ => format!(
            "select k, s from {a} {} select k, s from {b}",
            pick(&["union", "union all", "intersect", "except"])
        ),
    };
    (text, false)
}

fn compare(seeds: std::ops::Range<u64>, rows: &[usize], limit: &str) -> u64 {
    let runtime = limited(limit);
    for seed in seeds {
        let mut rng = Rng::with_seed(seed);
        let tables = ["a", "b"]
            .map(|name| (name, rows[rng.usize(..rows.len())]))
            .map(|(name, rows)| (name, table(&mut rng, rows)));
        let oracle =
            Oracle::new(tables.iter().map(|(name, rows)| (*name, vec![rows.clone()])), false);
        let frames = tables.each_ref().map(|(_, all)| {
            let mut cuts = Vec::from_iter(
                (0..rng.usize(..12))
                    .map(|_| rng.usize(..=all.num_rows()))
                    .chain([0, all.num_rows()]),
            );
            cuts.sort_unstable();
            DataFrame::from_batches(cuts.windows(2).map(|cut| all.slice(cut[0], cut[1] - cut[0])))
                .unwrap()
        });
        let runtime = runtime.with_scheduler(if rng.u8(..4) == 0 {
            Scheduler::Sync
        } else {
            Scheduler::Threads
        });
        for _ in 0..10 {
            let (query, is_ordered) = query(&mut rng, rows[0] > 1000);
            let ours = sql(&query, [("a", &frames[0]), ("b", &frames[1])])
                .and_then(|frame| runtime.compute(frame));
            let ours = ours.unwrap_or_else(|error| panic!("seed {seed}: {query}: {error}"));
            let [mut ours, mut theirs] = [ours.batches(), &oracle.run(&query)]
                .map(|rows| cells(rows, |x| format!("{:.4}", x + 0.123_456_789e-4)));
            if !is_ordered {
                ours.sort();
                theirs.sort();
            }
            let first = ours.iter().zip(&theirs).find(|(ours, theirs)| ours != theirs);
            assert!(
                ours == theirs,
                "seed {seed}: {query}: {} rows, not {}; {first:?}",
                ours.len(),
                theirs.len()
            );
        }
    }
    runtime.stats().spill.written_bytes
}

/// Set `TIDEMILL_FUZZ` to run more seeds than these.
pub fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("TIDEMILL_FUZZ").map_or(usual, |count| count.parse().unwrap())
}

#[test]
fn small_tables_with_ample_memory() {
    assert_eq!(compare(seeds(60), &[0, 1, 5, 40, 300, 300], "1GiB"), 0);
}

#[test]
fn tables_larger_than_memory() {
    assert!(compare(seeds(8), &[30_000, 50_000], "3MiB") > 10 << 20);
}
