//! One append-only file. Unless it is a checkpoint's or on a shelf it has no name, and its freed ranges
//! go back to the file system.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::Result;
use crate::disk::{Disk, Kind};

/// File systems free whole blocks only.
const BLOCK: u64 = 4096;

#[derive(Debug)]
pub(crate) struct Segment {
    /// What other processes know it by.
    pub id: u64,
    /// `None` once it is on a shelf.
    file: Mutex<Option<Arc<File>>>,
    /// Whether it is taken off its shelf on drop.
    pub is_owned: AtomicBool,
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
        Self::known_as(Self::new_id(), Some(file), 0, disk)
    }

    pub fn new_id() -> u64 {
        RandomState::new().hash_one(())
    }

    /// One whose next record goes at `end`.
    pub fn known_as(id: u64, file: Option<File>, end: u64, disk: Arc<Disk>) -> Self {
        let (file, is_owned) = (Mutex::new(file.map(Arc::new)), false.into());
        Self {
            id,
            file,
            is_owned,
            disk,
            end: end.into(),
            counted: 0.into(),
            freed: Mutex::default(),
        }
    }

    pub fn file(&self) -> Option<Arc<File>> {
        self.file.lock().clone()
    }

    /// From now on it is read from its shelf.
    pub fn close(&self) {
        self.file.lock().take();
    }

    pub fn read_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        match (self.file(), &self.disk.kind) {
            (Some(file), _) => file.read_exact_at(bytes, offset),
            (None, Kind::Shelf(shelf)) => shelf.read_at(self.id, bytes, offset),
            (None, _) => unreachable!("only a shelf's segment is closed"),
        }
    }

    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        let file = self.file().expect("it is closed after its last write");
        file.write_all_at(bytes, offset).map_err(|cause| self.disk.error(cause))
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
        if range.is_empty() || !matches!(self.disk.kind, Kind::Spill) {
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
        if start < end && self.file().is_some_and(|file| punch_hole(&file, start, end - start)) {
            self.counted.fetch_sub(end - start, Relaxed);
            self.disk.give_back(end - start);
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        self.disk.give_back(*self.counted.get_mut());
        if let (Kind::Shelf(shelf), true) = (&self.disk.kind, *self.is_owned.get_mut()) {
            self.close();
            shelf.remove(self.id);
        }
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
