//! Looks up stored chunks in any of HDF5's indexes, a window at a time.

use std::collections::HashMap;

use hdf5_reader::btree_v1::{BTreeV1Key, collect_btree_v1_leaves_storage};
use hdf5_reader::chunk_index::{self, ChunkEntry};
use hdf5_reader::extensible_array::collect_extensible_array_chunk_entries_storage;
use hdf5_reader::fixed_array::collect_fixed_array_chunk_entries_storage;
use hdf5_reader::messages::dataspace::DataspaceMessage;
use hdf5_reader::messages::layout::ChunkIndexing;
use hdf5_reader::storage::Storage;
use hdf5_reader::superblock::Superblock;
use serde::{Deserialize, Serialize};
use tidemill_array::region::Dims;
use tidemill_runtime::Result;

use super::storage::Ranges;

/// How many chunks are looked up at once. A whole index can be larger than the memory limit.
const WINDOW_CHUNKS: u64 = 512;
/// What a window and the parser's nodes take.
pub(super) const WINDOW_BYTES: u64 = 256 << 10;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct ChunkIndex {
    address: u64,
    kind: Kind,
    offset_size: u8,
    length_size: u8,
    /// The variable's own extent, which along an unlimited dimension may be less than the file's.
    extent: Vec<u64>,
    extent_max: Option<Vec<u64>>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
enum Kind {
    BTreeV1,
    BTreeV2,
    Single { bytes: u64, skipped_filters: u32 },
    Implicit,
    FixedArray,
    ExtensibleArray,
}

/// The entries between two corners of the grid of chunks, both included.
#[derive(Default)]
pub(super) struct Window {
    corners: Option<(Vec<u64>, Vec<u64>)>,
    entries: HashMap<Dims<u64>, ChunkEntry>,
}

impl ChunkIndex {
    pub fn new(
        address: u64,
        indexing: Option<&ChunkIndexing>,
        superblock: &Superblock,
        space: &DataspaceMessage,
    ) -> Self {
        let kind = match indexing {
            None => Kind::BTreeV1,
            Some(ChunkIndexing::BTreeV2) => Kind::BTreeV2,
            Some(&ChunkIndexing::SingleChunk { filtered_size, filters }) => {
                Kind::Single { bytes: filtered_size, skipped_filters: filters }
            }
            Some(ChunkIndexing::Implicit) => Kind::Implicit,
            Some(ChunkIndexing::FixedArray { .. }) => Kind::FixedArray,
            Some(ChunkIndexing::ExtensibleArray { .. }) => Kind::ExtensibleArray,
        };
        let Superblock { offset_size, length_size, .. } = *superblock;
        Self {
            address,
            kind,
            offset_size,
            length_size,
            extent: space.dims.clone(),
            extent_max: space.max_dims.clone(),
        }
    }

    /// The entry of the chunk at `cell`, or `None` if it was never written.
    pub fn find<'a>(
        &self,
        ranges: &Ranges,
        window: &'a mut Window,
        chunk: &[usize],
        size: usize,
        cell: &[usize],
    ) -> Result<Option<&'a ChunkEntry>> {
        let cell: Dims<u64> = cell.iter().map(|&at| at as u64).collect();
        let counts: Vec<u64> =
            self.extent.iter().zip(chunk).map(|(len, &step)| len.div_ceil(step as u64)).collect();
        if counts.len() != cell.len() || cell.iter().zip(&counts).any(|(at, count)| at >= count) {
            return Ok(None);
        }
        let holds = |(first, last): &(Vec<u64>, Vec<u64>)| {
            (0..cell.len()).all(|axis| (first[axis]..=last[axis]).contains(&cell[axis]))
        };
        if !window.corners.as_ref().is_some_and(holds) {
            let (mut first, mut last, mut room) = (cell.to_vec(), cell.to_vec(), WINDOW_CHUNKS);
            for axis in (0..cell.len()).rev() {
                // Along the first axis there is always room for a few, since tasks run along it.
                let len = counts[axis].min(if axis == 0 { room } else { (room / 8).max(1) });
                first[axis] = cell[axis] / len * len;
                last[axis] = (first[axis] + len).min(counts[axis]) - 1;
                room /= len;
            }
            let dims: Vec<u32> = chunk.iter().map(|&len| len as u32).collect();
            let entries = ranges.parse(|| self.collect(ranges, &dims, size, (&first, &last)))?;
            let cell_of = |entry: &ChunkEntry| {
                entry.offsets.iter().zip(chunk).map(|(at, &len)| at / len as u64).collect()
            };
            window.entries = entries.into_iter().map(|entry| (cell_of(&entry), entry)).collect();
            window.corners = Some((first, last));
        }
        Ok(window.entries.get(&cell))
    }

    fn collect(
        &self,
        file: &Ranges,
        chunk: &[u32],
        size: usize,
        corners: (&[u64], &[u64]),
    ) -> hdf5_reader::error::Result<Vec<ChunkEntry>> {
        let Self { address, offset_size, length_size, ref extent, .. } = *self;
        let (ndim, corners, extent_max) =
            (chunk.len() as u32, Some(corners), self.extent_max.as_deref());
        // These two number their chunks by the largest extent that the variable may grow to.
        let numbered = extent_max.filter(|most| !most.contains(&u64::MAX)).unwrap_or(extent);
        match self.kind {
            Kind::BTreeV1 => {
                let leaves = collect_btree_v1_leaves_storage(
                    file,
                    address,
                    offset_size,
                    length_size,
                    Some(ndim),
                    chunk,
                    corners,
                )?;
                let entry = |(key, address)| match key {
                    BTreeV1Key::RawData { chunk_size, filter_mask, offsets } => {
                        Ok(ChunkEntry { address, size: chunk_size.into(), filter_mask, offsets })
                    }
                    BTreeV1Key::Group { .. } => {
                        Err(std::io::Error::other("a group is in an index of chunks").into())
                    }
                };
                leaves.into_iter().map(entry).collect()
            }
            Kind::BTreeV2 => chunk_index::collect_v2_chunk_entries_storage(
                file,
                address,
                offset_size,
                length_size,
                ndim,
                chunk,
                corners,
            ),
            Kind::Single { bytes, skipped_filters } => Ok(vec![chunk_index::single_chunk_entry(
                address,
                bytes,
                skipped_filters,
                chunk.len(),
            )]),
            Kind::Implicit => chunk_index::collect_implicit_chunk_entries(
                address,
                numbered,
                chunk,
                size,
                corners,
                file.len(),
            ),
            Kind::FixedArray => collect_fixed_array_chunk_entries_storage(
                file,
                address,
                offset_size,
                length_size,
                numbered,
                chunk,
                corners,
            ),
            Kind::ExtensibleArray => collect_extensible_array_chunk_entries_storage(
                file,
                address,
                offset_size,
                length_size,
                extent,
                extent_max,
                chunk,
                corners,
            ),
        }
    }
}
