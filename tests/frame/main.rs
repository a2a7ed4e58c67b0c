//! Dataframes and SQL. They are a binary of their own, since DataFusion's code alone would fill the
//! smallest limits that the other tests run under.

mod cases;
mod checkpoint;
#[cfg(all(feature = "cloud", feature = "cluster"))]
mod cloud;
#[cfg(feature = "cluster")]
mod cluster;
mod command;
mod convert;
mod csv;
mod files;
mod memory;
mod operations;
#[cfg(feature = "cluster")]
mod schedulers;
#[cfg(feature = "cluster")]
mod servers;
#[path = "../support.rs"]
#[allow(dead_code, reason = "the other tests use the rest")]
mod support;
mod windows;

use std::path::Path;

use tidemill::frame::arrow::util::display::{ArrayFormatter, FormatOptions};
use tidemill::prelude::*;

/// The cells of each row between commas, and the rows between spaces. A null is `_`.
fn text(table: &Table) -> String {
    let (mut rows, options) = (Vec::new(), FormatOptions::new().with_null("_"));
    for batch in table.batches() {
        let columns = Vec::from_iter(
            batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options).unwrap()),
        );
        let cells = |row| {
            Vec::from_iter(columns.iter().map(|column| column.value(row).to_string())).join(",")
        };
        rows.extend((0..batch.num_rows()).map(cells));
    }
    rows.join(" ")
}

#[track_caller]
fn shown(frame: tidemill::Result<DataFrame>) -> String {
    text(&crate::support::roomy().compute(frame.unwrap()).unwrap())
}

#[track_caller]
fn refusal(frame: tidemill::Result<DataFrame>) -> tidemill::Error {
    frame.and_then(|frame| crate::support::roomy().compute(frame)).unwrap_err()
}

/// Writes a file, and opens it as CSV.
fn csv_with(
    dir: &Path,
    name: &str,
    text: impl AsRef<[u8]>,
    options: CsvOptions,
) -> tidemill::Result<DataFrame> {
    std::fs::write(dir.join(name), text).unwrap();
    DataFrame::read_csv_with(dir.join(name), options)
}

/// The table of some CSV text, persisted, with about a row in each partition.
fn table(text: &str) -> DataFrame {
    let dir = tempfile::tempdir().unwrap();
    let frame =
        csv_with(dir.path(), "table.csv", text, CsvOptions::new().partition_bytes(3)).unwrap();
    crate::support::roomy().persist(&frame).unwrap()
}

/// The numbers from 0 to `count`, as a column `n`.
fn numbers(count: u64) -> DataFrame {
    let range = Array::arange(0, count as i64, 1).unwrap();
    DataFrame::from_array(&range, ["n"]).unwrap()
}
