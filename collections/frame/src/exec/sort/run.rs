//! A sorted run at rest: chunks of packed slices, each chunk ending in a list of its slices. The
//! planner knows only a sample of those, or its memory would grow with the table.

use std::ops::Range;

use arrow::buffer::Buffer;
use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::codec;

use crate::exec::Cx;
use crate::exec::store::Encoded;
use crate::fault::Res;

/// No more than this of a slice's first key is kept beside it.
pub const MARK_BYTES_MAX: usize = 64;
const SLICES_PER_SAMPLE: usize = 16;
const WORD: usize = size_of::<u64>();

/// A chunk, and a slice in it.
pub type Spot = (u32, u32);

/// A place in the merged order: a key, a run and a slice. Equal keys are in the order of their runs,
/// so a border can lie among them.
pub type Place<'a> = (&'a [u8], usize, Spot);

/// A place that no row of a slice comes before. No key is the start of another, so a mark that may
/// have been cut short comes before every row that starts with it.
pub fn start_of(mark: &[u8], run: usize, spot: Spot) -> Place<'_> {
    if mark.len() < MARK_BYTES_MAX { (mark, run, spot) } else { (mark, 0, (0, 0)) }
}

#[derive(Serialize, Deserialize)]
pub struct Slice {
    /// The start of its first key.
    pub mark: Box<[u8]>,
    /// Its place in its chunk.
    pub bytes: Range<usize>,
    pub unpacked_bytes: usize,
}

/// A slice, with the sizes of all from it to the next sample.
#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub mark: Box<[u8]>,
    pub spot: Spot,
    pub bytes: u64,
    pub unpacked_bytes: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Run {
    pub input: u64,
    pub chunks: Range<u32>,
    /// The first slice is one of them.
    pub samples: Vec<Sample>,
    pub slice_bytes_max: usize,
}

impl Run {
    /// Sends some slices with their marks, and tells the planner of them.
    pub fn send(cx: Cx<'_>, slices: Vec<(Box<[u8]>, Encoded)>) -> Res {
        let (mut run, mut list, mut encoded) = (Self::default(), Vec::<Slice>::new(), Vec::new());
        // Runs of like rows have like marks, which they should not all sample at the same ranks.
        let phase = slices
            .last()
            .map_or(0, |last| crate::exec::hash::hash_text(&last.0) as usize % SLICES_PER_SAMPLE);
        let mut slices = slices.into_iter().enumerate().peekable();
        while let Some((at, (mark, slice))) = slices.next() {
            if at == 0 || at % SLICES_PER_SAMPLE == phase {
                let spot = (run.chunks.end, list.len() as u32);
                run.samples.push(Sample { mark: mark.clone(), spot, bytes: 0, unpacked_bytes: 0 });
            }
            let sample = run.samples.last_mut().expect("the first is one");
            sample.bytes += slice.len() as u64;
            sample.unpacked_bytes += slice.bytes as u64;
            run.slice_bytes_max = run.slice_bytes_max.max(slice.bytes);
            let start = list.last().map_or(0, |last| last.bytes.end);
            let end = start + slice.len();
            list.push(Slice { mark, bytes: start..end, unpacked_bytes: slice.bytes });
            encoded.push(slice);
            if slices
                .peek()
                .is_none_or(|(_, (_, next))| end + next.len() > cx.sizes.chunk() / 64 * 63)
            {
                cx.task.yield_now()?;
                let mut trailer = codec::encode(&std::mem::take(&mut list))?;
                trailer.extend((end as u64).to_le_bytes());
                encoded.push(Encoded::raw(trailer.into(), 0));
                Encoded::send(
                    &std::mem::take(&mut encoded),
                    cx.task,
                    cx.data_port(),
                    cx.sizes.chunk(),
                )?;
                run.chunks.end += 1;
            }
        }
        cx.note(&run)
    }

    /// As one of an input's runs, after so many of its chunks.
    pub fn placed(mut self, input: u64, before: u32) -> Self {
        self.samples.iter_mut().for_each(|sample| sample.spot.0 += before);
        Self { input, chunks: before..before + self.chunks.end, ..self }
    }

    /// With a run that goes on from it, in the next chunks of its input.
    pub fn and(mut self, next: Self) -> Self {
        self.samples.extend(next.samples);
        let slice_bytes_max = self.slice_bytes_max.max(next.slice_bytes_max);
        Self { chunks: self.chunks.start..next.chunks.end, slice_bytes_max, ..self }
    }
}

/// Goes through the slices of a run.
pub struct Cursor<'a> {
    run: &'a Run,
    pub spot: Spot,
    /// The slices of that chunk.
    list: Vec<Slice>,
}

impl<'a> Cursor<'a> {
    /// At the last slice that starts before `start`, or else the first. `number` is the run's.
    pub fn new(cx: Cx<'_>, run: &'a Run, number: usize, start: Option<Place<'_>>) -> Res<Self> {
        let is_before = |mark: &[u8], spot| Some(start_of(mark, number, spot)) < start;
        let samples = run.samples.partition_point(|sample| is_before(&sample.mark, sample.spot));
        let mut cursor =
            Self { run, spot: run.samples[samples.saturating_sub(1)].spot, list: Vec::new() };
        cursor.read_list(cx)?;
        let mut last = cursor.spot;
        while cursor.slice().is_some_and(|slice| is_before(&slice.mark, cursor.spot)) {
            last = cursor.spot;
            cursor.advance(cx)?;
        }
        if std::mem::replace(&mut cursor.spot, last).0 != last.0 {
            cursor.read_list(cx)?;
        }
        Ok(cursor)
    }

    /// A copy, since a pin takes whole blocks of a spilled chunk, and keeps all of a resident one.
    fn copy(&self, cx: Cx<'_>, part: impl FnOnce(usize) -> Range<usize>) -> Res<Buffer> {
        let chunk = &cx.chunks(self.run.input)[self.spot.0 as usize];
        Ok(cx.task.pin_range(chunk, part(chunk.raw_len().unwrap_or(0)))?.bytes().into())
    }

    fn read_list(&mut self, cx: Cx<'_>) -> Res {
        let start: u64 = bytemuck::pod_read_unaligned(&self.copy(cx, |len| len - WORD..len)?);
        self.list = codec::decode(&self.copy(cx, |len| u64::from_le(start) as usize..len - WORD)?)?;
        Ok(())
    }

    pub fn slice(&self) -> Option<&Slice> {
        self.list.get(self.spot.1 as usize)
    }

    /// The bytes of that slice.
    pub fn read(&self, cx: Cx<'_>) -> Res<Buffer> {
        self.copy(cx, |_| self.list[self.spot.1 as usize].bytes.clone())
    }

    pub fn advance(&mut self, cx: Cx<'_>) -> Res {
        self.spot.1 += 1;
        if self.slice().is_none() && self.spot.0 + 1 < self.run.chunks.end {
            self.spot = (self.spot.0 + 1, 0);
            self.read_list(cx)?;
        }
        Ok(())
    }

    pub fn memory(&self) -> usize {
        self.list.len() * (size_of::<Slice>() + MARK_BYTES_MAX / 2)
    }
}
