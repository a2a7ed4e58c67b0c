//! A saved task on its way back, and the check that it is whole.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::{Entry, Written};
use crate::ChunkRef;

/// Small enough to be still in the cache when it is checksummed.
const READ_BYTES: u64 = 256 << 10;

/// The chunks that a task sent in an earlier run.
#[derive(Debug)]
pub struct Restored {
    /// What the manifest says of it.
    pub entry: Arc<Entry>,
    /// One for each that the entry lists.
    pub chunks: Vec<ChunkRef>,
}

impl Restored {
    /// The memory that verifying takes.
    pub const VERIFYING_BYTES: u64 = 2 * READ_BYTES;

    /// How much verifying reads.
    pub fn bytes(&self) -> u64 {
        let ranges = self.entry.written.parts.iter().flat_map(|part| &part.ranges);
        let written: u64 = ranges.map(|range| range.end - range.start).sum();
        written + self.entry.chunks.iter().map(|chunk| chunk.len).sum::<u64>()
    }

    /// Whether its chunks, and what it wrote to outputs, read back as they were written. It gives up
    /// if `goes_on`, which it calls between reads, says so.
    pub fn verify(&self, goes_on: &dyn Fn() -> bool) -> bool {
        self.chunks.iter().all(|chunk| chunk.verify(goes_on))
            && self.entry.written.checksum_now(goes_on) == Some(self.entry.written.checksum)
    }
}

impl Written {
    fn checksum_now(&self, goes_on: &dyn Fn() -> bool) -> Option<u32> {
        let (mut hasher, mut block) = (crc32fast::Hasher::new(), Vec::new());
        for part in &self.parts {
            let path = part.file.as_ref().map_or(part.draft.clone(), |name| part.draft.join(name));
            let (file, end) = (File::open(path).ok()?, part.ranges.last()?.end);
            if part.file.is_some() && file.metadata().ok()?.len() != end {
                return None;
            }
            for range in &part.ranges {
                for start in range.clone().step_by(READ_BYTES as usize) {
                    block.resize(READ_BYTES.min(range.end - start) as usize, 0);
                    file.read_exact_at(&mut block, start).ok().filter(|()| goes_on())?;
                    hasher.update(&block);
                }
            }
        }
        Some(hasher.finalize())
    }
}
