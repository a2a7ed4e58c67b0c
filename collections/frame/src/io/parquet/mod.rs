//! Parquet files as a table, with a partition for each row group or each part of a large one.

mod batches;
mod column;
mod file;
pub(super) mod footer;
mod hive;
mod large;
mod pages;
mod read;
mod runs;
mod snappy;
mod statistics;
mod thrift;
mod values;

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, UInt64Array};
use arrow::datatypes::SchemaRef;
use serde::{Deserialize, Serialize};
use tidemill_runtime::Portable;

use file::File;
pub use hive::folder_name;

use super::columns::Typed;
use super::prune::prune;
use super::{FileOptions, Request, Scan};
use crate::exec::Source;
use crate::fault::Res;
use crate::plan::Guess;

/// A row group with more rows is shared among tasks.
const PARTITION_ROWS_MAX: usize = 2 << 20;
/// Skipping to a part costs a look at every page before it.
const PARTS_MAX: usize = 64;

const GROUP_ROWS_MAX: usize = 1 << 40;

#[derive(Serialize, Deserialize)]
struct Part {
    file: usize,
    group: usize,
    rows: Range<usize>,
}

#[derive(Serialize, Deserialize)]
pub struct ParquetFiles {
    files: Vec<File>,
    typed: Typed,
    parts: Vec<Part>,
    #[serde(skip)]
    guess: OnceLock<Guess>,
}

impl ParquetFiles {
    pub fn open(pattern: &Path, options: &FileOptions) -> Res<Self> {
        let ((paths, constants), mut files) = (hive::list(pattern)?, Vec::new());
        for path in &paths {
            files.push(File::open(path, files.last())?);
        }
        let schemas =
            Vec::from_iter(files.iter().map(|file| (file.input.path(), &*file.shape.arrow)));
        let (typed, mut parts) = (Typed::new(&schemas, constants, options)?, Vec::new());
        for (at, file) in files.iter().enumerate() {
            for (group, rows) in file.groups.iter().map(|group| group.rows).enumerate() {
                if rows > GROUP_ROWS_MAX {
                    let path = file.input.path().display();
                    let why = format_args!("cannot read {path}: a row group claims {rows} rows");
                    return Err(tidemill_runtime::Error::format(why).into());
                }
                let count = rows.div_ceil(PARTITION_ROWS_MAX).min(PARTS_MAX);
                parts.extend((0..count).map(|part| Part {
                    file: at,
                    group,
                    rows: rows * part / count..rows * (part + 1) / count,
                }));
            }
        }
        Ok(Self { files, typed, parts, guess: OnceLock::new() })
    }

    fn kept(&self, request: &Request<'_>) -> Res<Vec<bool>> {
        self.typed.require(request.columns, |file| self.files[file].input.path())?;
        let rows: ArrayRef = Arc::new(UInt64Array::from_iter_values(
            self.parts.iter().map(|part| part.rows.len() as u64),
        ));
        let is_tested = |column: &usize| {
            !self.typed.schema.field(*column).data_type().is_nested()
                && request.tests.iter().any(|test| test.columns.contains(column))
        };
        let tested = Vec::from_iter(request.columns.iter().copied().filter(is_tested));
        let bounds = self.bounds(&Vec::from_iter(&self.parts), &tested)?;
        Ok(prune(request.tests, &rows, |column| {
            Some(bounds[tested.binary_search(&column).ok()?].clone())
        }))
    }
}

impl Scan for ParquetFiles {
    fn name(&self) -> &'static str {
        "parquet"
    }

    fn schema(&self) -> SchemaRef {
        self.typed.schema.clone()
    }

    fn partitions(&self) -> usize {
        self.parts.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        8 * (self.parts[partition].rows.len() * self.typed.schema.fields().len()) as u64
    }

    fn guess(&self) -> Guess {
        let guess = || {
            let rows = self.parts.iter().map(|part| part.rows.len() as f64).sum();
            let mut guess = Guess::of(&self.typed.schema, rows);
            // What is wrong with a file is said when it is read.
            guess.is_measured = self.study(&mut guess).is_ok();
            guess
        };
        self.guess.get_or_init(guess).clone()
    }

    fn source(self: Arc<Self>, request: &Request<'_>) -> Res<Portable<dyn Source>> {
        Ok(Portable::new(read::Read::new(self, request, false)?))
    }

    fn filtered_source(
        self: Arc<Self>,
        request: &Request<'_>,
    ) -> Res<Option<Portable<dyn Source>>> {
        Ok(Some(Portable::new(read::Read::new(self, request, true)?)))
    }
}
