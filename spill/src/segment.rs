//! One append-only file. Unless it is a checkpoint's it has no name, and its freed ranges go back to
//! the file system.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::Result;
use crate::disk::Disk;

/// File systems free whole blocks only.
const BLOCK: u64 = 4096;

#[derive(Debug)]
pub(crate) struct Segment {
    pub file: File,
    pub disk: Arc<Disk>,
    /// Where the next record goes. A segment has one writer at a time.
    end: AtomicU64,
    /// Bytes of this file that are counted against the disk limit.
    counted: AtomicU64,
    /// Freed ranges by their start, merged with their neighbours.
    freed: Mutex<BTreeMap<u64, u64>>,
}

impl Segment {
    pub fn new(file: File, disk: Arc<Disk>) -> Self {
        Self { file, disk, end: 0.into(), counted: 0.into(), freed: Mutex::default() }
    }

    pub fn end(&self) -> u64 {
        self.end.load(Relaxed)
    }

    /// Makes room for `len` more bytes, and says where they go.
    pub fn extend(&self, len: u64) -> Result<u64> {
        self.disk.claim(len)?;
        self.counted.fetch_add(len, Relaxed);
        Ok(self.end.fetch_add(len, Relaxed))
    }

    /// Gives back every block that `range`, with the ranges freed before it, covers whole.
    pub fn free(&self, range: Range<u64>) {
        if range.is_empty() || self.disk.is_durable {
            return;
        }
        let mut merged = range.clone();
        {
            let mut freed = self.freed.lock();
            if let Some((&start, &end)) = freed.range(..range.start).next_back()
                && end == range.start
            {
                merged.start = start;
            }
            merged.end = freed.remove(&range.end).unwrap_or(range.end);
            freed.insert(merged.start, merged.end);
        }
        let start = merged.start.next_multiple_of(BLOCK).max(range.start / BLOCK * BLOCK);
        let end = (merged.end / BLOCK * BLOCK).min(range.end.next_multiple_of(BLOCK));
        if start < end && punch_hole(&self.file, start, end - start) {
            self.counted.fetch_sub(end - start, Relaxed);
            self.disk.give_back(end - start);
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        self.disk.give_back(*self.counted.get_mut());
    }
}

/// Where this fails, the blocks come back when the segment closes.
#[cfg(target_os = "linux")]
fn punch_hole(file: &File, offset: u64, len: u64) -> bool {
    use rustix::fs::{FallocateFlags, fallocate};
    fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len).is_ok()
}

#[cfg(not(target_os = "linux"))]
fn punch_hole(_: &File, _: u64, _: u64) -> bool {
    false
}
