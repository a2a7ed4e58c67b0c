//! Batches that are held by column, to be put together or reordered one column at a time.

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::datatypes::SchemaRef;

use super::batch;
use crate::fault::Res;

/// What an array costs beside its values.
const ARRAY_BYTES: usize = 256;

pub struct Pile {
    schema: SchemaRef,
    columns: Vec<Vec<ArrayRef>>,
    rows: usize,
    bytes: usize,
}

impl Pile {
    pub fn new(schema: SchemaRef) -> Self {
        Self { columns: vec![Vec::new(); schema.fields().len()], schema, rows: 0, bytes: 0 }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds a batch that has so many `bytes`.
    pub fn push(&mut self, batch: &RecordBatch, bytes: usize) {
        for (arrays, array) in self.columns.iter_mut().zip(batch.columns()) {
            arrays.push(batch::compact(array));
        }
        self.rows += batch.num_rows();
        self.bytes += bytes + ARRAY_BYTES * self.columns.len();
    }

    /// Empties it into one batch, of all its rows or of these. Only one column is ever held twice.
    pub fn take(&mut self, rows: Option<&UInt32Array>) -> Res<RecordBatch> {
        let column = |(arrays, field): (&mut Vec<_>, &arrow::datatypes::FieldRef)| {
            let whole = batch::concat(&std::mem::take(arrays), field.data_type())?;
            rows.map_or_else(|| Ok(whole.clone()), |rows| batch::take(&whole, rows))
        };
        let columns = self.columns.iter_mut().zip(self.schema.fields()).map(column);
        let (columns, len) =
            (columns.collect::<Res<_>>()?, rows.map_or(self.rows, |rows| rows.len()));
        (self.rows, self.bytes) = (0, 0);
        batch::make(&self.schema, columns, len)
    }
}
