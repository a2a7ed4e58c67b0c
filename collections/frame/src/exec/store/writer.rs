//! Ends a pipe by sending its batches in chunks.

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};
use tidemill_runtime::Task;

use crate::exec::pile::Pile;
use crate::exec::sizes::BATCH_ROWS;
use crate::exec::{Cx, Operator, Out, Sizes, Step, batch};
use crate::fault::Res;

use super::{Encoded, Packer};

/// The rows and the bytes of each chunk that a task sent for one partition.
#[derive(Serialize, Deserialize)]
pub(super) struct Note(pub Vec<(u64, u64)>);

/// Gathers batches into chunks.
pub struct Writer<'a> {
    task: &'a Task,
    port: u32,
    chunk_bytes: usize,
    /// Batches that are too small to be worth a message each.
    small: Option<Pile>,
    encoded: Vec<Encoded>,
    bytes: usize,
    rows: u64,
    sent: Vec<(u64, u64)>,
    encode: fn(&RecordBatch) -> Res<Encoded>,
}

impl<'a> Writer<'a> {
    pub fn memory(sizes: Sizes) -> usize {
        3 * sizes.chunk()
    }

    pub fn new(task: &'a Task, port: u32, sizes: Sizes) -> Self {
        let (small, encoded, sent) = Default::default();
        Self {
            task,
            port,
            chunk_bytes: sizes.chunk(),
            small,
            encoded,
            bytes: 0,
            rows: 0,
            sent,
            encode: Encoded::new,
        }
    }

    pub fn write(&mut self, batch: RecordBatch) -> Res {
        batch::each_slice(batch, self.chunk_bytes / 2, &mut |batch, bytes| {
            if self.bytes + bytes > self.chunk_bytes / 32 * 31 {
                self.flush()?;
            }
            (self.bytes, self.rows) = (self.bytes + bytes, self.rows + batch.num_rows() as u64);
            if batch.num_rows() >= BATCH_ROWS / 4 || bytes >= self.chunk_bytes / 16 {
                self.close_small()?;
                self.encoded.push((self.encode)(&batch)?);
                return Ok(());
            }
            let small = self.small.get_or_insert_with(|| Pile::new(batch.schema()));
            small.push(&batch, bytes);
            let is_full =
                small.rows() >= BATCH_ROWS / 4 * 3 || small.bytes() >= self.chunk_bytes / 8;
            if is_full { self.close_small() } else { Ok(()) }
        })
    }

    fn close_small(&mut self) -> Res {
        if let Some(mut small) = self.small.take() {
            self.encoded.push((self.encode)(&small.take(None)?)?);
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Res {
        self.close_small()?;
        if self.rows > 0 {
            Encoded::send(&self.encoded, self.task, self.port, self.chunk_bytes)?;
            self.sent.push((self.rows, self.encoded.iter().map(|own| own.bytes as u64).sum()));
        }
        self.encoded.clear();
        (self.bytes, self.rows) = (0, 0);
        Ok(())
    }

    /// Ends a partition, and tells the planner of its chunks.
    pub fn end_partition(&mut self, cx: Cx<'_>) -> Res {
        self.flush()?;
        cx.note(&Note(std::mem::take(&mut self.sent)))
    }
}

/// Ends a pipe by keeping its rows, partition by partition.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Store {
    /// So that they can be read without a copy.
    Plain,
    Packed,
}

struct Storing<'a>(Cx<'a>, Writer<'a>, #[expect(dead_code)] tidemill_runtime::spill::Lease);

impl Step for Store {
    fn name(&self) -> &str {
        "store"
    }

    fn memory(&self, sizes: Sizes) -> usize {
        Writer::memory(sizes)
    }

    fn start<'a>(&'a self, cx: Cx<'a>) -> Res<Box<dyn Operator + 'a>> {
        let lease = cx.lease("batches to store", 2 * cx.sizes.chunk())?;
        let encode = if let Self::Packed = self { Packer::all } else { Encoded::new };
        Ok(Box::new(Storing(
            cx,
            Writer { encode, ..Writer::new(cx.task, cx.data_port(), cx.sizes) },
            lease,
        )))
    }
}

impl Operator for Storing<'_> {
    fn push(&mut self, batch: RecordBatch, _: Out<'_>) -> Res {
        self.1.write(batch)
    }

    fn end_partition(&mut self, _: usize, _: Out<'_>) -> Res {
        self.1.end_partition(self.0)
    }

    /// What a step sends only at the end of its task is a partition of its own.
    fn finish(&mut self, _: Out<'_>) -> Res {
        self.1.flush()?;
        if self.1.sent.is_empty() { Ok(()) } else { self.1.end_partition(self.0) }
    }
}

/// Ends a pipe by sending its rows to the planner.
#[derive(Serialize, Deserialize)]
pub struct Inline;

impl Step for Inline {
    fn name(&self) -> &str {
        "fetch"
    }

    fn start<'a>(&'a self, cx: Cx<'a>) -> Res<Box<dyn Operator + 'a>> {
        Ok(Box::new(move |batch: RecordBatch, _: Out<'_>| {
            Encoded::send(&[Encoded::new(&batch)?], cx.task, cx.port, 0)
        }))
    }
}
