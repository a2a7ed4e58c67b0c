//! Tidemill's dataframes and SQL: lazy tables that may be larger than memory.
//!
//! A [`DataFrame`] is a logical plan of DataFusion's, which also optimises it and supplies the
//! expressions and aggregate functions. Tidemill reads the files, cuts the plan into stages, and joins,
//! groups and sorts within the memory limit. Computing a frame gives a [`Table`] of Arrow batches.
//!
//! ```
//! use tidemill_frame::{DataFrame, col, mean};
//! use tidemill_runtime::Lazy;
//!
//! # let dir = tempfile::tempdir()?;
//! # let path = dir.path().join("trips.csv");
//! std::fs::write(&path, "riders,miles\n1,2.5\n2,1.0\n1,3.5\n")?;
//! let trips = DataFrame::read_csv(&path)?.filter(col("miles").gt(0))?;
//! let miles = trips.group_by(["riders"]).agg([mean("miles")])?.sort(["riders"])?;
//! let (rows, miles) = (trips.len(), miles).compute()?; // one scan serves both
//! assert_eq!((rows, miles.values::<f64>("miles")?), (3, vec![3.0, 1.0]));
//! # Ok::<(), tidemill_runtime::Error>(())
//! ```

mod api;
mod exec;
mod fault;
mod io;
mod plan;
mod travel;

pub use api::{
    Column, DataFrame, Expr, GroupBy, JoinType, Operand, Rolling, Scalar, SortKey, Stream, Table,
    When, WriteTable, call, coalesce, col, count, lit, max, mean, min, sql, sum, when,
};
pub use arrow;
pub use arrow::datatypes::{DataType, TimeUnit};
pub use io::FileOptions;
pub use io::csv::CsvOptions;
pub use io::write::Compression;
