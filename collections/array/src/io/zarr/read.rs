//! Reads an array's chunks, from files of their own or from shards.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::storage::Opened;
use tidemill_runtime::{Activity, Error, InputDir, InputFile, Result, Task};

use super::blosc;
use super::codec::{Step, WRONG_SIZE};
use super::metadata::{Format, Shards};
use crate::copy::{Strided, copy, fill};
use crate::region::{Dims, Span, try_each_cell};
use crate::{Array, Cuts, DType, Grid, Reader, Source};

/// What a codec's library allocates for itself.
const CODEC_BYTES: u64 = 8 * blosc::BLOCK_BYTES as u64;
/// A compressed chunk is expected to be no larger than this, and more is leased if it is.
const EXPECTED_BYTES_MAX: usize = 8 << 20;

/// Its axes are in the order that a chunk has them.
#[derive(Serialize, Deserialize)]
struct Chunks {
    metadata: InputFile,
    dir: InputDir,
    format: Format,
}

pub(super) fn array(metadata: InputFile, format: Format) -> Result<Array> {
    Array::check_shape(&format.shape)?;
    let cuts =
        format.order.iter().map(|&axis| Cuts::regular(format.shape[axis], format.chunk[axis]));
    let (grid, dtype) = (Grid(cuts.collect::<Result<_>>()?), format.dtype);
    let back: Dims = (0..format.order.len())
        .filter_map(|axis| format.order.iter().position(|&other| other == axis))
        .collect();
    let dir = InputDir::around(&metadata);
    Ok(Array::from_source(Chunks { metadata, dir, format }, &grid.shape(), dtype, Some(&grid))?
        .permuted(&back))
}

impl Shards {
    fn index_bytes(&self) -> usize {
        16 * self.counts.iter().product::<usize>()
            + 4 * self.index_steps.iter().filter(|step| **step == Step::Crc32c).count()
    }
}

impl Chunks {
    fn chunk_bytes(&self) -> usize {
        self.format.chunk.iter().product::<usize>() * self.format.dtype.size()
    }

    /// Room for a chunk at any step of its decoding: what does not compress grows a little.
    fn room(&self) -> usize {
        let widest = self
            .format
            .steps
            .iter()
            .map(|step| step.element_bytes())
            .fold(self.format.dtype.size(), usize::max);
        let bytes = self.format.chunk.iter().product::<usize>() * widest;
        bytes + bytes / 64 + 1024
    }

    fn copies(&self) -> usize {
        self.format.steps.iter().filter(|step| !step.is_in_place()).count()
    }

    fn spare_bytes(&self) -> usize {
        match self.copies() {
            0 => 0,
            1 => self.room().min(EXPECTED_BYTES_MAX),
            _ => self.room(),
        }
    }

    fn codec_bytes(&self) -> u64 {
        CODEC_BYTES.min(4 * self.room() as u64 + (192 << 10))
    }
}

impl Source for Chunks {
    fn name(&self) -> String {
        format!("read {}", self.dir.path().file_name().unwrap_or_default().display())
    }

    fn scratch_bytes(&self, _: usize) -> u64 {
        let index = self.format.shards.as_ref().map_or(0, Shards::index_bytes);
        [self.room(), self.spare_bytes(), index].map(Buffer::footprint).iter().sum::<u64>()
            + self.codec_bytes()
    }

    fn open<'a>(&'a self, task: &'a Task, _: usize) -> Result<Box<dyn Reader + 'a>> {
        self.metadata.verify()?;
        let index =
            task.buffer("shard index", self.format.shards.as_ref().map_or(0, Shards::index_bytes))?;
        let buffers = [
            task.buffer("stored chunk", self.room())?,
            task.buffer("stored chunk", self.spare_bytes())?,
        ];
        Ok(Box::new(Decoder {
            chunks: self,
            task,
            held: None,
            file: None,
            index,
            buffers,
            _codec: task.lease("codec", self.codec_bytes())?,
        }))
    }
}

/// Keeps the last chunk that it decoded, and the last file that it opened.
struct Decoder<'a> {
    chunks: &'a Chunks,
    task: &'a Task,
    /// The chunk that is in the first buffer.
    held: Option<Dims>,
    file: Option<(PathBuf, Option<Opened>)>,
    index: Buffer,
    buffers: [Buffer; 2],
    _codec: tidemill_runtime::spill::Lease,
}

fn damaged(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::format(format_args!("{} is damaged: {why}", path.display()))
}

fn read(path: &Path, file: &Opened, bytes: &mut [u8], offset: u64) -> Result<()> {
    Activity::Read.time(|| file.read_exact_at(bytes, offset)).map_err(|cause| match cause.kind() {
        ErrorKind::UnexpectedEof => damaged(path, "it is truncated"),
        _ => Error::io("read", path, cause),
    })
}

impl Decoder<'_> {
    /// Opens a file unless it is open, and reads its index if it is a shard.
    fn open(&mut self, path: PathBuf) -> Result<()> {
        if self.file.as_ref().is_some_and(|(open, _)| *open == path) {
            return Ok(());
        }
        let file = match InputFile::find(&path)? {
            Some((_, file)) => Some(file),
            // A chunk that was never written holds the fill value, unless the whole store has gone.
            None => self.chunks.metadata.verify().map(|_| None)?,
        };
        if let Some((shards, file)) = self.chunks.format.shards.as_ref().zip(file.as_ref()) {
            let offset = if shards.index_first {
                0
            } else {
                file.size().saturating_sub(self.index.len() as u64)
            };
            read(&path, file, &mut self.index, offset)?;
            let len = self.index.len();
            shards
                .index_steps
                .iter()
                .try_fold(len, |len, step| step.in_place(&mut self.index[..len]))
                .map_err(|why| damaged(&path, why))?;
        }
        self.file = Some((path, file));
        Ok(())
    }

    fn load(&mut self, cell: &[usize]) -> Result<()> {
        let (chunks, Format { order, dtype, steps, keys, shards, .. }) =
            (self.chunks, &self.chunks.format);
        self.task.yield_now()?;
        let mut index = Dims::from_slice(cell);
        order.iter().zip(cell).for_each(|(&axis, &at)| index[axis] = at);
        let entry = shards.as_ref().map(|Shards { counts, order, .. }| {
            let entry = order
                .iter()
                .fold(0, |entry, &axis| entry * counts[axis] + index[axis] % counts[axis]);
            index.iter_mut().zip(counts).for_each(|(at, count)| *at /= count);
            entry
        });
        self.open(chunks.dir.path().join(keys.name(&index)))?;
        let (path, file) = self.file.as_ref().expect("just opened");
        let place = |file: &Opened| {
            entry.map_or([0, file.size()], |entry| {
                bytemuck::pod_read_unaligned(&self.index[16 * entry..][..16])
            })
        };
        let Some((file, [offset, len])) = file
            .as_ref()
            .map(|file| (file, place(file)))
            .filter(|(_, place)| *place != [u64::MAX; 2])
        else {
            fill(&mut self.buffers[0][..chunks.chunk_bytes()], &chunks.format.fill[..dtype.size()]);
            return Ok(());
        };
        if len > chunks.room() as u64 || offset > i64::MAX as u64 {
            return Err(damaged(path, WRONG_SIZE));
        }
        // Each copy goes to the other buffer, and the last ends in the first.
        let (mut len, mut at) = (len as usize, chunks.copies() % 2);
        if len > self.buffers[at].len() {
            self.buffers[at] = self.task.buffer("stored chunk", 0)?;
            self.buffers[at] =
                self.task.buffer("stored chunk", chunks.room().min(len + len / 8))?;
        }
        read(path, file, &mut self.buffers[at][..len], offset)?;
        for step in steps {
            let [input, out] = self.buffers.get_disjoint_mut([at, 1 - at]).expect("there are two");
            let done = if step.is_in_place() {
                step.in_place(&mut input[..len])
            } else {
                at = 1 - at;
                step.apply(&input[..len], out)
            };
            len = done.map_err(|why| damaged(path, why))?;
        }
        if len != chunks.chunk_bytes() {
            return Err(damaged(path, WRONG_SIZE));
        }
        if *dtype == DType::Bool {
            self.buffers[0][..len].iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Ok(())
    }
}

impl Reader for Decoder<'_> {
    fn read(&mut self, region: &[Span], out: &mut [u8]) -> Result<()> {
        let Format { chunk, order, dtype, .. } = &self.chunks.format;
        try_each_cell(
            region,
            |axis, position| crate::region::regular(chunk[order[axis]], position),
            |pieces| {
                let cell: Dims = pieces.iter().map(|piece| piece.cell).collect();
                if self.held.take().is_none_or(|held| held != cell) {
                    self.load(&cell)?;
                }
                self.held = Some(cell);
                let (from, to, shape) = Strided::of_pieces(pieces, region, dtype.size());
                copy(&shape, dtype.size(), &self.buffers[0], &from, out, &to);
                Ok(())
            },
        )
    }
}
