//! Batches that are held by column, to be put together or reordered one column at a time.

use std::ops::Range;

use arrow::array::{ArrayRef, NullBufferBuilder, RecordBatch, UInt32Array};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow::datatypes::{ArrowNativeType, DataType, SchemaRef};

use super::batch;
use super::store::{Encoded, Packer};
use crate::fault::Res;

/// What an array costs beside its values.
const ARRAY_BYTES: usize = 256;

enum Column {
    Arrays(Vec<ArrayRef>),
    /// Copies, in memory that is used again: fresh pages would cost more than the copying.
    Fixed {
        width: usize,
        bytes: Vec<u8>,
        nulls: NullBufferBuilder,
    },
}

/// A column in one piece.
enum Whole<'a> {
    Array(ArrayRef),
    Fixed { of: &'a DataType, width: usize, bytes: &'a [u8], nulls: Option<NullBuffer> },
}

impl Whole<'_> {
    fn take(&self, rows: &UInt32Array) -> Res<ArrayRef> {
        fn gather<const N: usize, T: ArrowNativeType>(
            bytes: &[u8],
            rows: &[u32],
            value: impl Fn([u8; N]) -> T,
        ) -> Buffer {
            let values = bytes.as_chunks().0;
            Vec::from_iter(rows.iter().map(|&row| value(values[row as usize]))).into()
        }
        let (of, width, bytes, nulls) = match self {
            Self::Array(array) => return batch::take(array, rows),
            Self::Fixed { of, width, bytes, nulls } => (*of, width, bytes, nulls),
        };
        let rows = rows.values();
        let values = match width {
            4 => gather(bytes, rows, i32::from_ne_bytes),
            8 => gather(bytes, rows, i64::from_ne_bytes),
            _ => gather(bytes, rows, i128::from_ne_bytes),
        };
        let valid = |all: &NullBuffer| {
            BooleanBuffer::collect_bool(rows.len(), |at| all.is_valid(rows[at] as usize))
        };
        batch::fixed(of, rows.len(), values, nulls.as_ref().map(valid).map(NullBuffer::new))
    }
}

pub struct Pile {
    schema: SchemaRef,
    columns: Vec<Column>,
    rows: usize,
    bytes: usize,
}

impl Pile {
    pub fn new(schema: SchemaRef) -> Self {
        Self::refilled(schema, 0)
    }

    /// One that will be filled again and again, with about so many `rows`.
    pub fn refilled(schema: SchemaRef, rows: usize) -> Self {
        let column = |field: &arrow::datatypes::FieldRef| match field.data_type().primitive_width()
        {
            Some(width @ (4 | 8 | 16)) if rows > 0 => Column::Fixed {
                width,
                bytes: Vec::with_capacity(width * rows),
                nulls: NullBufferBuilder::new(0),
            },
            _ => Column::Arrays(Vec::new()),
        };
        Self { columns: schema.fields().iter().map(column).collect(), schema, rows: 0, bytes: 0 }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds a batch that has so many `bytes`.
    pub fn push(&mut self, batch: &RecordBatch, bytes: usize) {
        for (column, array) in self.columns.iter_mut().zip(batch.columns()) {
            if let Column::Arrays(arrays) = column {
                arrays.push(batch::compact(array));
                self.bytes += ARRAY_BYTES;
            }
        }
        self.push_fixed(batch, 0..batch.num_rows());
        self.bytes += bytes;
    }

    /// Adds some rows of a batch whose memory someone else accounts for.
    pub fn push_rows(&mut self, batch: &RecordBatch, rows: Range<usize>) {
        for (column, array) in self.columns.iter_mut().zip(batch.columns()) {
            if let Column::Arrays(arrays) = column {
                arrays.push(array.slice(rows.start, rows.len()));
            }
        }
        self.push_fixed(batch, rows);
    }

    fn push_fixed(&mut self, batch: &RecordBatch, rows: Range<usize>) {
        for (column, array) in self.columns.iter_mut().zip(batch.columns()) {
            if let Column::Fixed { width, bytes, nulls } = column {
                bytes.extend_from_slice(
                    &batch::fixed_bytes(array)[*width * rows.start..*width * rows.end],
                );
                batch::append_nulls(nulls, array, rows.clone());
            }
        }
        self.rows += rows.len();
    }

    /// About what each row takes.
    pub fn row_bytes(&self) -> Vec<u32> {
        let fixed = self
            .columns
            .iter()
            .map(|column| if let Column::Fixed { width, .. } = column { *width } else { 0 });
        let mut sums = vec![fixed.sum::<usize>() as u32; self.rows];
        for column in &self.columns {
            let (Column::Arrays(arrays), mut rest) = (column, &mut sums[..]) else { continue };
            for array in arrays {
                batch::add_row_bytes(
                    array,
                    rest.split_off_mut(..array.len()).expect("it has the rows"),
                );
            }
        }
        sums
    }

    /// Empties it a column at a time, so that only one is ever held twice.
    fn drain(&mut self, mut visit: impl FnMut(Whole<'_>) -> Res) -> Res {
        for (column, field) in self.columns.iter_mut().zip(self.schema.fields()) {
            match column {
                Column::Arrays(arrays) => {
                    let whole = batch::concat(&std::mem::take(arrays), field.data_type())?;
                    visit(Whole::Array(whole))?;
                }
                Column::Fixed { width, bytes, nulls } => {
                    visit(Whole::Fixed {
                        of: field.data_type(),
                        width: *width,
                        bytes,
                        nulls: nulls.finish(),
                    })?;
                    bytes.clear();
                }
            }
        }
        (self.rows, self.bytes) = (0, 0);
        Ok(())
    }

    /// Empties it into one batch, of all its rows or of these.
    pub fn take(&mut self, rows: Option<&UInt32Array>) -> Res<RecordBatch> {
        let (len, mut columns) = (rows.map_or(self.rows, UInt32Array::len), Vec::new());
        self.drain(|whole| {
            columns.push(match (whole, rows) {
                (whole, Some(rows)) => whole.take(rows)?,
                (Whole::Array(array), None) => array,
                (whole, None) => whole.take(&UInt32Array::from_iter_values(0..len as u32))?,
            });
            Ok(())
        })?;
        batch::make(&self.schema, columns, len)
    }

    /// Empties one that is not [refilled](Self::refilled) into the arrays of each column, as they came.
    pub fn take_arrays(&mut self) -> Vec<Vec<ArrayRef>> {
        let arrays = |column| {
            if let Column::Arrays(arrays) = column {
                arrays
            } else {
                unreachable!("it is not refilled")
            }
        };
        std::mem::replace(self, Self::new(self.schema.clone()))
            .columns
            .into_iter()
            .map(arrays)
            .collect()
    }

    /// Empties it into a packed batch for each of some lists of rows.
    pub fn deal(&mut self, hands: &[UInt32Array]) -> Res<Vec<Encoded>> {
        let mut packers = Vec::from_iter(hands.iter().map(|rows| Packer::new(rows.len())));
        self.drain(|whole| {
            packers.iter_mut().zip(hands).try_for_each(|(packer, rows)| {
                tidemill_runtime::yield_now()?;
                packer.push(&whole.take(rows)?)
            })
        })?;
        Ok(packers.into_iter().map(Packer::finish).collect())
    }
}
