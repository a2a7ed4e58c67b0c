//! Turns a stored side of a join into chunks that every task can read by row: its index, and each
//! column that is carried in one piece.

use std::sync::Arc;

use arrow::array::{ArrayRef, NullBufferBuilder};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::BatchCoalescer;
use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::{ChunkRef, Content};

use super::{Index, Spec};
use crate::exec::eval::evaluate;
use crate::exec::store::{self, Decoder, Encoded, Layout, Stored};
use crate::exec::{Cx, Out, Sizes, Source, batch};
use crate::fault::Res;

/// Its first partition makes the index, and each other a column.
#[derive(Serialize, Deserialize)]
pub struct Build {
    spec: Arc<Spec>,
    side: usize,
    layout: Layout,
    rows: usize,
    /// Of the keys, if they are not packed.
    key_bytes: usize,
    /// The place and about the size of each.
    carried: Vec<(usize, usize)>,
}

/// The size of each column of `stored`, by the share that its type suggests.
pub fn column_bytes(stored: &Stored) -> Vec<usize> {
    let (rows, fields) = (stored.rows() as usize, stored.layout.schema.fields());
    let fixed =
        fields.iter().map(|field| field.data_type().primitive_width().map(|width| width * rows));
    let rest = (stored.bytes() as usize).saturating_sub(fixed.clone().flatten().sum());
    fixed.map(|bytes| bytes.unwrap_or(rest)).collect()
}

/// A column from its two chunks: its null bits and values if it has a fixed width, or else nothing
/// and an Arrow message.
pub fn open_column(
    cx: Cx<'_>,
    of: &DataType,
    rows: usize,
    [nulls, values]: &[ChunkRef; 2],
) -> Res<ArrayRef> {
    let (nulls, values) = (store::share(cx.task.pin(nulls)?), store::share(cx.task.pin(values)?));
    if !of.is_primitive() {
        return Ok(store::decode_all(&batch::unnamed([of.clone()]), values)?[0].column(0).clone());
    }
    let nulls = (!nulls.is_empty()).then(|| NullBuffer::new(BooleanBuffer::new(nulls, 0, rows)));
    batch::fixed(of, rows, values, nulls)
}

impl Build {
    pub fn new(spec: Arc<Spec>, side: usize, stored: &Stored) -> Self {
        let (sizes, rows) = (column_bytes(stored), stored.rows() as usize);
        let width: Option<usize> = spec.key_types(side).iter().map(DataType::primitive_width).sum();
        let key_bytes = width.map_or(stored.bytes() as usize, |width| width * rows / 3);
        let carried = spec.carried(side).into_iter().map(|at| (at, sizes[at])).collect();
        Self { spec, side, layout: stored.layout.clone(), rows, key_bytes, carried }
    }

    fn index(&self, cx: Cx<'_>) -> Res {
        let (spec, schema) = (&self.spec, &self.layout.schema);
        let _lease = cx.lease("join index", Index::memory(self.rows, self.key_bytes) / 4 * 3)?;
        let mut read = spec.key_columns[self.side]
            .clone()
            .unwrap_or_else(|| (0..schema.fields().len()).collect());
        read.sort_unstable();
        read.dedup();
        let index =
            Index::build(&spec.key_types(self.side), self.rows, spec.nulls_match, &|visit| {
                store::read_columns(cx, Decoder::new(schema)?.only(&read)?, self.layout.pieces())?
                    .try_for_each(|batch| {
                        let batch = batch?;
                        let column =
                            |at| batch.column(read.binary_search(at).expect("it is read")).clone();
                        let keys = match &spec.key_columns[self.side] {
                            Some(columns) => columns.iter().map(column).collect(),
                            None => evaluate(&spec.keys[self.side], &batch)?,
                        };
                        visit(&keys, batch.num_rows())
                    })
            })?;
        index.parts().into_iter().try_for_each(|part| cx.send_marks(part))?;
        cx.note(&index.header)
    }

    fn column(&self, cx: Cx<'_>, (at, bytes): (usize, usize)) -> Res {
        let (schema, of) = (&self.layout.schema, self.layout.schema.field(at).data_type());
        let batches =
            store::read_columns(cx, Decoder::new(schema)?.only(&[at])?, self.layout.pieces())?;
        let arrays = batches.map(|batch| Res::Ok(batch?.column(0).clone()));
        let Some(width) = of.primitive_width() else {
            let _lease = cx.lease("join column", bytes)?;
            let mut whole = BatchCoalescer::new(batch::unnamed([of.clone()]), self.rows.max(1));
            for array in arrays {
                // Copied as they come, so that the chunks which they lie in need not stay pinned.
                whole.push_batch(batch::lone(batch::owned(&array?)?)?)?;
            }
            whole.finish_buffered_batch()?;
            let whole = whole
                .next_completed_batch()
                .map_or_else(|| batch::lone(batch::concat(&[], of)?), Ok)?;
            cx.send(&[])?;
            return Encoded::send(&[Encoded::new(&whole)?], cx.task, cx.data_port(), 0);
        };
        let (mut values, mut nulls) =
            (cx.task.buffer("join column", width * self.rows)?, NullBufferBuilder::new(self.rows));
        for array in arrays {
            let array = array?;
            values[width * nulls.len()..][..width * array.len()]
                .copy_from_slice(batch::fixed_bytes(&array));
            batch::append_nulls(&mut nulls, &array, 0..array.len());
        }
        cx.send(nulls.as_slice().unwrap_or_default())?;
        cx.task.emit(cx.data_port(), Content::Bytes(values));
        Ok(())
    }
}

impl Source for Build {
    fn name(&self) -> String {
        "build".into()
    }

    fn partitions(&self) -> usize {
        1 + self.carried.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        partition.checked_sub(1).map_or(48 * self.rows, |at| self.carried[at].1) as u64
    }

    fn memory(&self, sizes: Sizes) -> usize {
        let widest = self.carried.iter().map(|column| column.1).max().unwrap_or(0);
        Index::memory(self.rows, self.key_bytes).max(2 * widest) + 2 * sizes.chunk()
    }

    fn sends(&self) -> bool {
        true
    }

    fn read(&self, cx: Cx<'_>, partition: usize, _: Out<'_>) -> Res {
        partition
            .checked_sub(1)
            .map_or_else(|| self.index(cx), |at| self.column(cx, self.carried[at]))
    }
}
