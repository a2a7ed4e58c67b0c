//! Batches that a task puts aside for itself, and that may be spilled meanwhile.

use std::ops::Range;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use tidemill_runtime::spill::{ChunkRef, Content, Lease};

use super::{Decoder, Encoded, share};
use crate::exec::Cx;
use crate::fault::Res;

pub struct Stash<'a> {
    cx: Cx<'a>,
    schema: SchemaRef,
    waiting: Vec<Encoded>,
    /// Each with the places of its batches. The last has no chunk yet.
    places: Vec<Vec<Range<usize>>>,
    chunks: Vec<ChunkRef>,
    lease: Lease,
}

impl<'a> Stash<'a> {
    pub fn new(cx: Cx<'a>, schema: SchemaRef) -> Res<Self> {
        let (waiting, chunks, lease) =
            (Vec::new(), Vec::new(), cx.lease("batches put aside", 2 * cx.sizes.chunk())?);
        Ok(Self { cx, schema, waiting, places: vec![Vec::new()], chunks, lease })
    }

    pub fn push(&mut self, batch: &RecordBatch) -> Res {
        let (encoded, places) =
            (Encoded::new(batch)?, self.places.last_mut().expect("there is one"));
        let start = places.last().map_or(0, |last| last.end);
        let end = start + encoded.len();
        places.push(start..end);
        self.waiting.push(encoded);
        if end >= self.cx.sizes.chunk() { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Res {
        let buffer = Encoded::buffer(&std::mem::take(&mut self.waiting), self.cx.task, 0)?;
        self.chunks.push(self.cx.task.stash(Content::Bytes(buffer))?);
        self.places.push(Vec::new());
        Ok(())
    }

    /// The batches as they came. Only one at a time is pinned.
    pub fn into_batches(mut self) -> Res<impl Iterator<Item = Res<RecordBatch>> + 'a> {
        self.flush()?;
        let Self { cx, schema, places, chunks, mut lease, .. } = self;
        lease.shrink_to(
            (size_of::<Range<usize>>() * places.iter().map(Vec::capacity).sum::<usize>()) as u64,
        );
        let mut decoder = Decoder::new(&schema)?;
        let each = chunks
            .into_iter()
            .zip(places)
            .flat_map(|(chunk, own)| own.into_iter().map(move |place| (chunk.clone(), place)));
        Ok(each.map(move |(chunk, place)| {
            let _held = &lease;
            Ok(decoder.all(share(cx.task.pin_range(&chunk, place)?))?.remove(0))
        }))
    }
}
