//! Turns a task's chunk of an array into a file of a store. No two tasks write to one.

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::{DraftRef, Error, Result, Task};

use super::metadata::Keys;
use super::{Compression, blosc};
use crate::copy::{Strided, copy};
use crate::io::save::Target;
use crate::region::{Dims, Region, Span, lens, try_each_index};
use crate::{Array, Cuts, Grid};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Encoding {
    pub(super) folder: String,
    pub(super) keys: Keys,
    /// The place of the array's first file among those of the stored array.
    pub(super) first: Vec<usize>,
    pub(super) chunk: Dims,
    /// The lengths of a file's box, if it is a shard.
    pub(super) shard: Option<Dims>,
    pub(super) size: usize,
    pub(super) compression: Compression,
}

impl Encoding {
    pub(super) fn file_name(&self, place: &[usize]) -> String {
        format!(
            "{}{}",
            self.folder,
            self.keys.name(
                &place.iter().zip(&self.first).map(|(at, first)| at + first).collect::<Dims>()
            )
        )
    }

    pub(super) fn file_lens(&self) -> &Dims {
        self.shard.as_ref().unwrap_or(&self.chunk)
    }

    pub(super) fn writing(self, array: &Array) -> Result<(Array, Target)> {
        let grid = Grid(
            array
                .shape()
                .iter()
                .zip(self.file_lens())
                .map(|(&len, &step)| Cuts::regular(len, step))
                .collect::<Result<_>>()?,
        );
        // An array that has these chunks already shares its scan with its other readers.
        let array = if array.0.layout.explicit().as_ref() == Some(&grid) {
            array.clone()
        } else {
            array.rechunk(grid)?
        };
        Ok((array, Target::Chunks(self)))
    }

    fn chunk_bytes(&self) -> usize {
        self.chunk.iter().product::<usize>() * self.size
    }

    fn encoded_bytes(&self) -> usize {
        if self.compression == Compression::None {
            0
        } else {
            self.chunk_bytes() + self.chunk_bytes() / 128 + 1024
        }
    }

    fn counts(&self) -> Dims {
        self.file_lens().iter().zip(&self.chunk).map(|(file, chunk)| file / chunk).collect()
    }

    /// What the compressor's library allocates.
    fn codec_bytes(&self) -> u64 {
        let most = match self.compression {
            Compression::None => 0,
            Compression::Zstd(0..=3) | Compression::Blosc(_) => 4 << 20,
            Compression::Zstd(4..=9) => 16 << 20,
            Compression::Zstd(_) => 96 << 20,
        };
        most.min(24 * self.chunk_bytes() as u64 + (64 << 10))
    }

    /// The memory that writing takes, beside the task's chunk of the array.
    pub fn memory(&self, shape: &[usize]) -> u64 {
        let copies = self.shard.is_some()
            || shape.iter().zip(&self.chunk).any(|(len, &step)| !len.is_multiple_of(step));
        [
            usize::from(copies) * self.chunk_bytes(),
            self.encoded_bytes(),
            16 * self.counts().iter().product::<usize>(),
        ]
        .map(Buffer::footprint)
        .iter()
        .sum::<u64>()
            + self.codec_bytes()
    }

    fn compress<'a>(&self, chunk: &'a [u8], out: &'a mut [u8]) -> Result<&'a [u8]> {
        let len = match self.compression {
            Compression::None => return Ok(chunk),
            Compression::Zstd(level) => {
                let mut zstd = zstd::bulk::Compressor::new(level.into())?;
                zstd.include_checksum(true)?;
                zstd.compress_to_buffer(chunk, out)?
            }
            Compression::Blosc(level) => blosc::compress(chunk, self.size, level, out)
                .ok_or_else(|| Error::invalid("Blosc could not compress a chunk"))?,
        };
        Ok(&out[..len])
    }

    /// Writes the file that holds `region`, whose elements are given.
    pub fn write(
        &self,
        task: &Task,
        dir: &DraftRef,
        region: &[Span],
        elements: &[u8],
    ) -> Result<()> {
        if elements.is_empty() {
            return Ok(());
        }
        let (shape, counts, _codec) =
            (lens(region), self.counts(), task.lease("codec", self.codec_bytes())?);
        let mut chunk =
            task.buffer("stored chunk", if shape == self.chunk { 0 } else { self.chunk_bytes() })?;
        let (mut encoded, mut index) = (
            task.buffer("stored chunk", self.encoded_bytes())?,
            task.buffer("shard index", 16 * counts.iter().product::<usize>())?,
        );
        let place: Dims =
            region.iter().zip(self.file_lens()).map(|(span, len)| span.start / len).collect();
        let (mut file, mut entries, mut offset) =
            (dir.create(&self.file_name(&place))?, index.typed_mut::<[u64; 2]>().iter_mut(), 0);
        try_each_index(&counts, |at| {
            task.yield_now()?;
            let part: Region = at
                .iter()
                .zip(&self.chunk)
                .zip(&shape)
                .map(|((at, step), &len)| (len.min(at * step)..len.min((at + 1) * step)).into())
                .collect();
            let (entry, lens) = (entries.next().expect("one for each chunk"), lens(&part));
            if lens.contains(&0) {
                *entry = [u64::MAX; 2];
                return Ok(());
            }
            if shape != self.chunk {
                // A chunk at the edge is stored whole.
                if lens != self.chunk {
                    chunk.fill(0);
                }
                copy(
                    &lens,
                    self.size,
                    elements,
                    &Strided::dense(&shape, self.size).part(part),
                    &mut chunk,
                    &Strided::dense(&self.chunk, self.size),
                );
            }
            let bytes =
                self.compress(if shape == self.chunk { elements } else { &chunk }, &mut encoded)?;
            (*entry, offset) =
                ([offset, bytes.len() as u64].map(u64::to_le), offset + bytes.len() as u64);
            file.append(bytes)
        })?;
        if self.shard.is_some() {
            file.append(&index)?;
            file.append(&crc32c::crc32c(&index).to_le_bytes())?;
        }
        file.finish()
    }
}
