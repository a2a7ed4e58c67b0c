//! Reads a NetCDF-4 variable that is stored in chunks, which may be compressed.

use hdf5_reader::FilterRegistry;
use hdf5_reader::messages::filter_pipeline::FilterDescription;
use serde::{Deserialize, Serialize};
use tidemill_array::copy::{Strided, copy, fill, swap_bytes, unshuffle};
use tidemill_array::region::{Dims, Piece, Span, regular, try_each_cell};
use tidemill_array::{Array, Cuts, DType, Grid, Reader, Source};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::{Error, InputFile, Result, Task};

use super::index::{ChunkIndex, WINDOW_BYTES, Window};
use super::storage::Ranges;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum Filter {
    Deflate,
    Zstd,
    Shuffle,
    /// One of the rarer ones, which the HDF5 parser undoes.
    Other(u16, Vec<u32>),
}

impl Filter {
    pub fn new(filter: &FilterDescription) -> Result<Self> {
        match filter.id {
            1 => Ok(Self::Deflate),
            2 => Ok(Self::Shuffle),
            32015 => Ok(Self::Zstd),
            3..=6 | 32004 => Ok(Self::Other(filter.id, filter.client_data.clone())),
            id => Err(Error::format(format_args!(
                "it is compressed with HDF5 filter {id} ({}); recompress it with `nccopy -F none -d 1`",
                filter.name.as_deref().unwrap_or("unnamed")
            ))),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Chunked {
    pub name: String,
    pub file: InputFile,
    pub base: u64,
    pub shape: Dims,
    pub chunk: Dims,
    pub dtype: DType,
    pub big_endian: bool,
    /// The stored bytes of an element that was never written.
    pub fill: Vec<u8>,
    pub filters: Vec<Filter>,
    pub index: ChunkIndex,
}

impl Chunked {
    pub fn into_array(self) -> Result<Array> {
        let bytes =
            self.chunk.iter().try_fold(self.dtype.size(), |bytes, &len| bytes.checked_mul(len));
        if self.chunk.len() != self.shape.len()
            || !bytes.is_some_and(|bytes| (1..=u32::MAX as usize).contains(&bytes))
        {
            return Err(Error::format(format_args!(
                "its chunks have the impossible shape {:?}",
                self.chunk
            )));
        }
        let cuts = self.shape.iter().zip(&self.chunk).map(|(&len, &step)| Cuts::regular(len, step));
        let (grid, dtype) = (Grid(cuts.collect::<Result<_>>()?), self.dtype);
        Array::from_source(self, &grid.shape(), dtype, Some(&grid))
    }

    fn chunk_bytes(&self) -> usize {
        self.chunk.iter().product::<usize>() * self.dtype.size()
    }

    /// Room for a chunk at any step of its decoding: what does not compress grows a little.
    fn buffer_bytes(&self) -> usize {
        self.chunk_bytes() + self.chunk_bytes() / 64 + 1024
    }

    /// The memory that the parser's own filters allocate.
    fn unbuffered_bytes(&self) -> u64 {
        let allocates =
            self.filters.iter().any(|filter| matches!(filter, Filter::Other(..) | Filter::Zstd));
        WINDOW_BYTES + if allocates { 2 * self.buffer_bytes() as u64 } else { 0 }
    }
}

impl Source for Chunked {
    fn name(&self) -> String {
        format!("read {}", self.name)
    }

    fn scratch_bytes(&self, _: usize) -> u64 {
        (1 + u64::from(!self.filters.is_empty())) * Buffer::footprint(self.buffer_bytes())
            + self.unbuffered_bytes()
    }

    fn open<'a>(&'a self, task: &'a Task, _: usize) -> Result<Box<dyn Reader + 'a>> {
        Ok(Box::new(Decoder {
            variable: self,
            task,
            ranges: Ranges::new(self.file.clone(), self.file.open()?, self.base),
            window: Window::default(),
            inflater: libdeflater::Decompressor::new(),
            held: None,
            bytes: task.buffer("stored chunk", self.buffer_bytes())?,
            spare: task.buffer(
                "stored chunk",
                if self.filters.is_empty() { 0 } else { self.buffer_bytes() },
            )?,
            _unbuffered: task.lease("chunk index", self.unbuffered_bytes())?,
        }))
    }
}

/// Keeps the last chunk that it decoded. Tiles come one stored chunk after another.
struct Decoder<'a> {
    variable: &'a Chunked,
    task: &'a Task,
    ranges: Ranges,
    window: Window,
    inflater: libdeflater::Decompressor,
    /// The chunk that is in `bytes`, and whether it is still shuffled.
    held: Option<(Dims, bool)>,
    bytes: Buffer,
    spare: Buffer,
    _unbuffered: tidemill_runtime::spill::Lease,
}

impl Decoder<'_> {
    /// Decodes a chunk into `bytes`, all but a last unshuffling. Returns whether that is left to do.
    fn load(&mut self, cell: &[usize]) -> Result<bool> {
        let Chunked { name, file, chunk, dtype, filters, index, .. } = self.variable;
        let (size, chunk_bytes) = (dtype.size(), self.variable.chunk_bytes());
        self.task.yield_now()?;
        let Some(entry) = index.find(&self.ranges, &mut self.window, chunk, size, cell)? else {
            fill(&mut self.bytes[..chunk_bytes], &self.variable.fill);
            return Ok(false);
        };
        let damaged = |why: &dyn std::fmt::Display| {
            Error::format(format_args!(
                "{} is damaged: chunk {cell:?} of `{name}` {why}",
                file.path().display()
            ))
        };
        let undecodable =
            |why: &dyn std::fmt::Display| damaged(&format_args!("cannot be decoded: {why}"));
        let mut len = if entry.size == 0 { chunk_bytes } else { entry.size as usize };
        let stored =
            self.bytes.get_mut(..len).ok_or_else(|| damaged(&"is larger than what it holds"))?;
        file.read_at(&self.ranges.file, stored, entry.address.saturating_add(self.ranges.base))?;

        let is_applied =
            |at: &usize| entry.filter_mask.checked_shr(*at as u32).unwrap_or(0) & 1 == 0;
        let mut shuffled = false;
        for at in (0..filters.len()).rev().filter(is_applied) {
            let (input, output) = (&self.bytes[..len], &mut self.spare[..]);
            len = match &filters[at] {
                Filter::Shuffle if at == 0 => {
                    shuffled = true;
                    break;
                }
                Filter::Shuffle => {
                    let whole = len / size * size;
                    unshuffle(&input[..whole], size, 0, &mut output[..whole]);
                    output[whole..len].copy_from_slice(&input[whole..]);
                    len
                }
                Filter::Deflate => {
                    self.inflater.zlib_decompress(input, output).map_err(|why| undecodable(&why))?
                }
                Filter::Zstd => zstd::bulk::decompress_to_buffer(input, output)
                    .map_err(|why| undecodable(&why))?,
                Filter::Other(id, settings) => {
                    let filter =
                        FilterDescription { id: *id, name: None, client_data: settings.clone() };
                    let undone = FilterRegistry::new().apply_with_limit(
                        &filter,
                        input,
                        size,
                        Some(output.len()),
                    );
                    let undone = undone.map_err(|why| undecodable(&why))?;
                    output
                        .get_mut(..undone.len())
                        .ok_or_else(|| damaged(&"is too long"))?
                        .copy_from_slice(&undone);
                    undone.len()
                }
            };
            std::mem::swap(&mut self.bytes, &mut self.spare);
        }
        if len != chunk_bytes {
            return Err(damaged(&format_args!("has {len} bytes instead of {chunk_bytes}")));
        }
        Ok(shuffled)
    }

    fn read_piece(&mut self, pieces: &[Piece], region: &[Span], out: &mut [u8]) -> Result<()> {
        let (size, chunk_bytes) = (self.variable.dtype.size(), self.variable.chunk_bytes());
        let cell: Dims = pieces.iter().map(|piece| piece.cell).collect();
        let mut shuffled = match self.held.take() {
            Some((held, shuffled)) if held == cell => shuffled,
            _ => self.load(&cell)?,
        };
        let (from, to, shape) = Strided::of_pieces(pieces, region, size);
        match from.contiguous(&shape, size).zip(to.contiguous(&shape, size)) {
            // One pass, straight into the tile.
            Some((from, to)) if shuffled => {
                unshuffle(&self.bytes[..chunk_bytes], size, from.start / size, &mut out[to])
            }
            _ => {
                if std::mem::take(&mut shuffled) {
                    unshuffle(&self.bytes[..chunk_bytes], size, 0, &mut self.spare[..chunk_bytes]);
                    std::mem::swap(&mut self.bytes, &mut self.spare);
                }
                copy(&shape, size, &self.bytes, &from, out, &to);
            }
        }
        self.held = Some((cell, shuffled));
        Ok(())
    }
}

impl Reader for Decoder<'_> {
    fn read(&mut self, region: &[Span], out: &mut [u8]) -> Result<()> {
        let Chunked { chunk, big_endian, dtype, .. } = self.variable;
        let locate = |axis: usize, position| regular(chunk[axis], position);
        try_each_cell(region, locate, |pieces| self.read_piece(pieces, region, out))?;
        if *big_endian != cfg!(target_endian = "big") {
            swap_bytes(out, dtype.size());
        }
        Ok(())
    }
}
