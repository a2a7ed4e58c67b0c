//! Tables that queries read, and the files that they write.

mod columns;
pub mod csv;
mod ipc;
pub mod json;
mod memory;
mod parquet;
mod prune;
mod text;
pub mod write;

use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use tidemill_runtime::Portable;

pub use self::parquet::{ParquetFiles, folder_name};
pub use columns::{FileOptions, fold};
pub use ipc::IpcFiles;
pub use memory::{Batches, Persisted};

use crate::exec::filter::Test;
use crate::exec::{Input, Pour, Sizes, Source};
use crate::fault::Res;
use crate::plan::Guess;

/// Stands for every file's column limit.
pub const COLUMNS_MAX: usize = 16_384;

/// What a stage asks of a table.
pub struct Request<'a> {
    /// The columns to read, in rising order.
    pub columns: &'a [usize],
    /// Those that are left once the tests have been made.
    pub wanted: &'a [usize],
    /// No row that fails one of these is needed.
    pub tests: &'a [Test],
    pub sizes: Sizes,
}

pub trait Scan: Send + Sync {
    fn name(&self) -> &'static str;

    /// It changes if the type of a column is widened.
    fn schema(&self) -> SchemaRef;

    fn partitions(&self) -> usize;

    /// As for [`Source::weight`].
    fn weight(&self, partition: usize) -> u64;

    fn guess(&self) -> Guess;

    /// Reads the request's columns.
    fn source(self: Arc<Self>, request: &Request<'_>) -> Res<Portable<dyn Source>>;

    /// Reads the wanted columns of the rows that pass the tests, if it can do that with less work.
    fn filtered_source(
        self: Arc<Self>,
        _request: &Request<'_>,
    ) -> Res<Option<Portable<dyn Source>>> {
        Ok(None)
    }

    /// A source of no rows that has to run before these columns can be read.
    fn survey(self: Arc<Self>, _columns: &[usize]) -> Res<Option<Portable<dyn Source>>> {
        Ok(None)
    }

    /// The chunks that it is in.
    fn inputs(&self) -> Vec<Input> {
        Vec::new()
    }

    /// If it has one, its rows come from that and not from a source.
    fn pour(&self) -> Option<&dyn Pour> {
        None
    }
}

/// The one type that a frame has for each kind of value.
pub fn plain_type(of: &DataType) -> DataType {
    match of {
        DataType::Utf8 | DataType::LargeUtf8 => DataType::Utf8View,
        DataType::Binary | DataType::LargeBinary => DataType::BinaryView,
        DataType::Dictionary(_, values) => plain_type(values),
        DataType::RunEndEncoded(_, values) => plain_type(values.data_type()),
        other => other.clone(),
    }
}

pub fn plain_schema(schema: &arrow::datatypes::Schema) -> Res<SchemaRef> {
    let mut names = std::collections::HashSet::new();
    if let Some(twice) = schema.fields().iter().find(|field| !names.insert(field.name())) {
        crate::fault::refuse!("two columns are named `{}`", twice.name());
    }
    let fields = schema.fields().iter().map(|field| (field.name(), plain_type(field.data_type())));
    Ok(crate::exec::batch::schema_of(fields))
}
