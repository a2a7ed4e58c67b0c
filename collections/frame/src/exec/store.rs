//! Tables at rest: batches as Arrow IPC messages in chunks, which are read without a copy.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::datatypes::SchemaRef;
use arrow::ipc::MetadataVersion;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::{IpcWriteOptions, StreamEncoder};
use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::{ChunkRef, Content, Pinned, codec};
use tidemill_runtime::{Outputs, Task, exchange};

use super::pile::Pile;
use super::sizes::BATCH_ROWS;
use super::{Cx, Input, Operator, Out, Rel, Sizes, Source, Step, batch};
use crate::fault::Res;

/// Every message is a multiple of this long, which is what the widest numbers need.
pub const ALIGNMENT: usize = 16;

/// The messages of one batch, which can be read without any before them but the schema's.
pub struct Encoded(Vec<Buffer>);

/// A stream of one batch, and the length of its first message, which is the schema.
fn stream(batch: &RecordBatch) -> Res<(Vec<Buffer>, usize)> {
    let options = IpcWriteOptions::try_new(ALIGNMENT, false, MetadataVersion::V5)?;
    let buffers =
        StreamEncoder::try_new_with_options(batch.schema_ref(), options)?.encode(batch)?;
    let prefix: Vec<u8> =
        buffers.iter().flat_map(|buffer| buffer.iter()).take(8).copied().collect();
    let len = u32::from_le_bytes(prefix[4..].try_into().expect("a message starts with its length"));
    Ok((buffers, 8 + len as usize))
}

impl Encoded {
    pub fn new(batch: &RecordBatch) -> Res<Self> {
        let columns = batch.columns().iter().map(batch::compact).collect();
        let (mut buffers, mut skip) =
            stream(&batch::make(batch.schema_ref(), columns, batch.num_rows())?)?;
        for buffer in &mut buffers {
            let skipped = skip.min(buffer.len());
            buffer.advance(skipped);
            skip -= skipped;
        }
        Ok(Self(buffers))
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(Buffer::len).sum()
    }

    pub fn write(&self, mut to: &mut [u8]) {
        for buffer in &self.0 {
            to.split_off_mut(..buffer.len()).expect("there is room").copy_from_slice(buffer);
        }
    }

    /// Sends some batches as one chunk. Its buffer has `capacity` if that wastes little, since
    /// buffers of one size are recycled.
    pub fn send(all: &[Self], task: &Task, port: u32, capacity: usize) -> Res<usize> {
        let len = all.iter().map(Self::len).sum();
        let snug = (capacity / 8 * 7..capacity).contains(&len);
        let (mut buffer, mut at) = (task.buffer("chunk", if snug { capacity } else { len })?, 0);
        buffer.truncate(len);
        for encoded in all {
            encoded.write(&mut buffer[at..]);
            at += encoded.len();
        }
        task.emit(port, Content::Bytes(buffer));
        Ok(len)
    }
}

pub struct Decoder(StreamDecoder);

impl Decoder {
    pub fn new(schema: &SchemaRef) -> Res<Self> {
        // SAFETY: it reads only what `Encoded` wrote of valid arrays of these types, which is either
        // still in this process's memory or has passed its checksum.
        #[allow(unsafe_code)]
        let mut decoder = unsafe { StreamDecoder::new().with_skip_validation(true) };
        for mut buffer in stream(&RecordBatch::new_empty(schema.clone()))?.0 {
            while !buffer.is_empty() {
                decoder.decode(&mut buffer)?;
            }
        }
        Ok(Self(decoder))
    }

    pub fn all(&mut self, mut bytes: Buffer) -> Res<Vec<RecordBatch>> {
        let mut batches = Vec::new();
        while !bytes.is_empty() {
            batches.extend(self.0.decode(&mut bytes)?);
        }
        Ok(batches)
    }
}

pub fn decode_all(schema: &SchemaRef, bytes: Buffer) -> Res<Vec<RecordBatch>> {
    Decoder::new(schema)?.all(bytes)
}

/// Bytes that stay pinned for as long as any array shows them.
pub fn share(pinned: Pinned) -> Buffer {
    share_bytes(pinned).into()
}

pub fn share_bytes(pinned: Pinned) -> bytes::Bytes {
    struct Owner(Pinned);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            self.0.bytes()
        }
    }
    bytes::Bytes::from_owner(Owner(pinned))
}

#[derive(Clone)]
pub enum Span {
    Whole,
    Bytes(Range<usize>),
    /// Of runs of an exchange. They are read whole, so their count of rows may be a guess.
    Buckets(Range<usize>),
}

/// Some rows: the same span of each of some chunks, less the first `skip`.
#[derive(Clone)]
pub struct Piece {
    pub input: u64,
    pub chunks: Range<usize>,
    pub span: Span,
    pub skip: u64,
    /// `u64::MAX` for all that there are, if they have not been counted.
    pub rows: u64,
    pub bytes: u64,
}

impl Piece {
    pub fn wanted(&self) -> Range<u64> {
        match self.span {
            Span::Buckets(_) => 0..u64::MAX,
            _ => self.skip..self.skip.saturating_add(self.rows),
        }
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

/// Reads stored batches of one schema.
pub struct Reader<'a>(Cx<'a>, Decoder);

impl<'a> Reader<'a> {
    pub fn new(cx: Cx<'a>, schema: &SchemaRef) -> Res<Self> {
        Ok(Self(cx, Decoder::new(schema)?))
    }

    /// All the batches in a piece's span of one of its chunks.
    pub fn chunk(&mut self, piece: &Piece, chunk: usize) -> Res<Vec<RecordBatch>> {
        let (task, chunk) = (self.0.task, &self.0.chunks(piece.input)[chunk]);
        task.yield_now()?;
        let range = match &piece.span {
            Span::Whole => 0..chunk.raw_len().unwrap_or(0),
            Span::Bytes(range) => range.clone(),
            Span::Buckets(buckets) => exchange::locate_all(task, chunk, buckets.clone())?,
        };
        if range.is_empty() {
            Ok(Vec::new())
        } else {
            self.1.all(share(task.pin_range(chunk, range)?))
        }
    }
}

/// The batches of some pieces. Only one chunk at a time is pinned.
pub fn read<'a>(
    cx: Cx<'a>,
    schema: &SchemaRef,
    pieces: impl IntoIterator<Item = &'a Piece, IntoIter: 'a>,
) -> Res<impl Iterator<Item = Res<RecordBatch>> + 'a> {
    let (mut reader, mut wanted) = (Reader::new(cx, schema)?, 0..0);
    let chunks =
        pieces.into_iter().flat_map(|piece| piece.chunks.clone().map(move |at| (piece, at)));
    Ok(chunks.flat_map(move |(piece, at)| {
        if at == piece.chunks.start {
            wanted = piece.wanted();
        }
        match reader.chunk(piece, at) {
            Ok(batches) => {
                let trimmed = batches.into_iter().map(|batch| Piece::trim(&mut wanted, batch));
                trimmed.flat_map(|batch| batch::slices(batch, BATCH_ROWS)).map(Ok).collect()
            }
            Err(fault) => vec![Err(fault)],
        }
    }))
}

pub fn rows(pieces: &[Piece]) -> u64 {
    pieces.iter().fold(0, |sum, piece| sum.saturating_add(piece.rows))
}

pub fn bytes(pieces: &[Piece]) -> u64 {
    pieces.iter().map(|piece| piece.bytes).sum()
}

/// Where the rows of each partition are.
#[derive(Clone)]
pub struct Layout {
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

/// The rows of each chunk that a task sent for one partition.
#[derive(Serialize, Deserialize)]
struct Note(Vec<u64>);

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
            vec![Piece {
                input: input.id,
                chunks,
                span: Span::Whole,
                skip: 0,
                rows: u64::MAX,
                bytes,
            }]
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
            let piece = |(rows, at): (u64, usize)| {
                let bytes = input.outputs.chunks()[at].raw_len().unwrap_or(0) as u64;
                Piece {
                    input: input.id,
                    chunks: at..at + 1,
                    span: Span::Whole,
                    skip: 0,
                    rows,
                    bytes,
                }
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
    sent: Vec<u64>,
}

impl<'a> Writer<'a> {
    pub fn memory(sizes: Sizes) -> usize {
        3 * sizes.chunk()
    }

    pub fn new(task: &'a Task, port: u32, sizes: Sizes) -> Self {
        let (small, encoded, sent) = Default::default();
        Self { task, port, chunk_bytes: sizes.chunk(), small, encoded, bytes: 0, rows: 0, sent }
    }

    pub fn write(&mut self, batch: RecordBatch) -> Res {
        batch::each_slice(batch, self.chunk_bytes / 2, &mut |batch, bytes| {
            if self.bytes + bytes > self.chunk_bytes / 32 * 31 {
                self.flush()?;
            }
            (self.bytes, self.rows) = (self.bytes + bytes, self.rows + batch.num_rows() as u64);
            if batch.num_rows() >= BATCH_ROWS / 4 || bytes >= self.chunk_bytes / 16 {
                self.close_small()?;
                self.encoded.push(Encoded::new(&batch)?);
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
            self.encoded.push(Encoded::new(&small.take(None)?)?);
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Res {
        self.close_small()?;
        if self.rows > 0 {
            Encoded::send(&self.encoded, self.task, self.port, self.chunk_bytes)?;
            self.sent.push(self.rows);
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
pub struct Store;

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
        Ok(Box::new(Storing(cx, Writer::new(cx.task, cx.data_port(), cx.sizes), lease)))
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
pub struct Inline;

impl Step for Inline {
    fn name(&self) -> &str {
        "fetch"
    }

    fn start<'a>(&'a self, cx: Cx<'a>) -> Res<Box<dyn Operator + 'a>> {
        Ok(Box::new(move |batch: RecordBatch, _: Out<'_>| {
            Encoded::send(&[Encoded::new(&batch)?], cx.task, cx.port, 0).map(drop)
        }))
    }
}
