//! Tables at rest: where the rows of each partition are, and reading them.

mod messages;
mod narrow;
mod packed;
mod read;
mod stash;
mod writer;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::datatypes::SchemaRef;
use serde::{Deserialize, Serialize};
use tidemill_runtime::Outputs;
use tidemill_runtime::spill::{ChunkRef, codec};

use crate::exec::{Cx, Input, Out, Rel, Sizes, Source, batch};
use crate::fault::Res;

pub use messages::Decoder;
pub use messages::{ALIGNMENT, Encoded, decode_all, share, share_bytes};
pub use packed::Packer;
pub use read::{read, read_columns};
pub use stash::Stash;
use writer::Note;
pub use writer::{Inline, Store, Writer};

/// Some rows: those of some chunks, less the first `skip`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Piece {
    pub input: u64,
    pub chunks: Range<usize>,
    /// Set if the chunks are runs of an exchange. A bucket is read whole, so `rows` may be a guess.
    pub bucket: Option<usize>,
    pub skip: u64,
    /// `u64::MAX` for all that there are, if they have not been counted.
    pub rows: u64,
    /// What they take once they are read.
    pub bytes: u64,
}

impl Piece {
    pub fn wanted(&self) -> Range<u64> {
        self.bucket.map_or(self.skip..self.skip.saturating_add(self.rows), |_| 0..u64::MAX)
    }

    /// Its batches, from the bytes of its one chunk.
    pub fn decode(&self, schema: &SchemaRef, bytes: Buffer) -> Res<Vec<RecordBatch>> {
        let mut wanted = self.wanted();
        let trimmed =
            decode_all(schema, bytes)?.into_iter().map(|batch| Self::trim(&mut wanted, batch));
        Ok(trimmed.filter(|batch| batch.num_rows() > 0).collect())
    }

    /// Keeps what lies in `range` of some batches that it spans.
    pub fn trim(range: &mut Range<u64>, batch: RecordBatch) -> RecordBatch {
        let len = batch.num_rows() as u64;
        let (start, end) = (range.start.min(len), range.end.min(len));
        *range = range.start - start..range.end - end;
        if end - start == len { batch } else { batch.slice(start as usize, (end - start) as usize) }
    }
}

pub fn rows(pieces: &[Piece]) -> u64 {
    pieces.iter().fold(0, |sum, piece| sum.saturating_add(piece.rows))
}

pub fn bytes(pieces: &[Piece]) -> u64 {
    pieces.iter().map(|piece| piece.bytes).sum()
}

/// Where the rows of each partition are.
#[derive(Clone, Serialize, Deserialize)]
pub struct Layout {
    #[serde(with = "crate::travel::types")]
    pub schema: SchemaRef,
    pub partitions: Arc<Vec<Vec<Piece>>>,
}

impl Layout {
    pub fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.partitions.iter().flatten()
    }

    /// With the chunks that were [gathered](Stored::gathered) along with it.
    pub fn with(mut self, outputs: Outputs) -> Stored {
        let input = Input::new(outputs);
        let pieces = Arc::make_mut(&mut self.partitions).iter_mut().flatten();
        pieces.for_each(|piece| piece.input = input.id);
        Stored { layout: self, inputs: vec![input] }
    }
}

impl Source for Layout {
    fn name(&self) -> String {
        "read".into()
    }

    fn partitions(&self) -> usize {
        self.partitions.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        bytes(&self.partitions[partition])
    }

    fn memory(&self, sizes: Sizes) -> usize {
        2 * sizes.chunk()
    }

    fn read(&self, cx: Cx<'_>, partition: usize, out: Out<'_>) -> Res {
        read(cx, &self.schema, &self.partitions[partition])?.try_for_each(|batch| out(batch?))
    }
}

/// A table that has been computed.
#[derive(Clone)]
pub struct Stored {
    pub layout: Layout,
    pub inputs: Vec<Input>,
}

impl Stored {
    pub fn new(schema: SchemaRef, partitions: Vec<Vec<Piece>>, inputs: Vec<Input>) -> Self {
        Self { layout: Layout { schema, partitions: Arc::new(partitions) }, inputs }
    }

    pub fn empty(schema: SchemaRef) -> Self {
        Self::new(schema, Vec::new(), Vec::new())
    }

    /// A partition for each task of a stage, whose rows have not been counted.
    pub fn of_tasks(schema: SchemaRef, sent: Outputs) -> Self {
        let (input, mut at) = (Input::new(sent), 0);
        let partition = |task| {
            let own = input.outputs.of_task(task);
            at += own.len();
            let (chunks, bytes) = (at - own.len()..at, own.iter().map(ChunkRef::bytes).sum());
            vec![Piece { input: input.id, chunks, bucket: None, skip: 0, rows: u64::MAX, bytes }]
        };
        let partitions = (0..input.outputs.tasks()).map(partition).collect();
        Self::new(batch::loose(&schema), partitions, vec![input])
    }

    pub fn named(mut self, schema: SchemaRef) -> Self {
        self.layout.schema = schema;
        self
    }

    /// Adds what the tasks of a [`Store`] step sent.
    pub fn append_sent(&mut self, data: Outputs, notes: &[Vec<u8>]) -> Res {
        let (input, mut chunks) = (Input::new(data), 0..);
        for note in notes {
            let piece = |((rows, bytes), at): ((u64, u64), usize)| Piece {
                input: input.id,
                chunks: at..at + 1,
                bucket: None,
                skip: 0,
                rows,
                bytes,
            };
            let pieces = codec::decode::<Note>(note)?.0.into_iter().zip(&mut chunks).map(piece);
            Arc::make_mut(&mut self.layout.partitions).push(pieces.collect());
        }
        self.inputs.push(input);
        Ok(())
    }

    pub fn append(&mut self, other: Self) {
        let more = Arc::unwrap_or_clone(other.layout.partitions);
        Arc::make_mut(&mut self.layout.partitions).extend(more);
        self.inputs.extend(other.inputs);
    }

    pub fn rows(&self) -> u64 {
        self.layout.partitions.iter().map(|pieces| rows(pieces)).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.layout.partitions.iter().map(|pieces| bytes(pieces)).sum()
    }

    pub fn rel(&self) -> Rel {
        let rel = Rel::new(self.layout.schema.clone(), self.layout.clone(), self.inputs.clone());
        Rel { stored: Some(self.clone()), ..rel }
    }

    /// The same chunks, in other partitions.
    pub fn rearranged(&self, partitions: Vec<Vec<Piece>>) -> Self {
        Self::new(self.layout.schema.clone(), partitions, self.inputs.clone())
    }

    /// Takes the first `rows` off `pieces`.
    fn split(pieces: &mut std::collections::VecDeque<Piece>, mut rows: u64) -> Vec<Piece> {
        let mut front = Vec::new();
        while rows > 0
            && let Some(mut piece) = pieces.pop_front()
        {
            if piece.rows > rows {
                let bytes = (piece.bytes as f64 * rows as f64 / piece.rows as f64) as u64;
                let (skip, left) = (piece.skip + rows, piece.rows - rows);
                pieces.push_front(Piece {
                    skip,
                    rows: left,
                    bytes: piece.bytes - bytes,
                    ..piece.clone()
                });
                (piece.rows, piece.bytes) = (rows, bytes);
            }
            rows -= piece.rows;
            front.push(piece);
        }
        front
    }

    /// At most `count` rows, after the first `skip`.
    pub fn slice(&self, mut skip: u64, mut count: u64) -> Self {
        let mut partitions = Vec::new();
        for pieces in self.layout.partitions.iter() {
            let mut pieces = pieces.iter().cloned().collect();
            skip -= rows(&Self::split(&mut pieces, skip));
            let kept = Self::split(&mut pieces, count);
            count -= rows(&kept);
            partitions.extend((!kept.is_empty()).then_some(kept));
        }
        self.rearranged(partitions)
    }

    /// The same rows in `count` even partitions.
    pub fn repartition(&self, count: usize) -> Self {
        let (mut pieces, total) =
            (self.layout.pieces().cloned().collect(), u128::from(self.rows()));
        let border = |at: usize| (total * at as u128).div_ceil(count as u128) as u64;
        let cut = |at| Self::split(&mut pieces, border(at + 1) - border(at));
        self.rearranged((0..count).map(cut).collect())
    }

    /// As one list of only the chunks that it reads, and a layout of those.
    pub fn gathered(self) -> (Layout, Outputs) {
        let (mut layout, mut sent) = (self.layout, Vec::new());
        for piece in Arc::make_mut(&mut layout.partitions).iter_mut().flatten() {
            let input = self.inputs.iter().find(|input| input.id == piece.input);
            let chunks = &input.expect("it is wired").outputs.chunks()[piece.chunks.clone()];
            piece.chunks = sent.len()..sent.len() + chunks.len();
            sent.extend(chunks.iter().map(|chunk| (0, chunk.clone())));
        }
        (layout, Outputs::new(1, sent))
    }
}
