//! Idle anonymous mappings, kept because fresh pages cost more than most kernels.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use memmap2::MmapMut;
use parking_lot::Mutex;

/// Bounds the search for a buffer of the right size.
const IDLE_BUFFERS_MAX: usize = 256;

#[derive(Debug, Default)]
pub(crate) struct Pool {
    /// Oldest first.
    maps: Mutex<VecDeque<MmapMut>>,
    idle: AtomicU64,
    /// Whether a mapping has been taken since the last [release](Self::release), so that another
    /// release is sure to come. It changes only under the lock.
    is_in_use: AtomicBool,
}

impl Pool {
    pub fn idle(&self) -> u64 {
        self.idle.load(Relaxed)
    }

    /// A mapping of exactly `len` bytes, and whether it is fresh. If not, it holds old data.
    pub fn take(&self, len: usize) -> io::Result<(MmapMut, bool)> {
        let mut maps = self.maps.lock();
        self.is_in_use.store(true, Relaxed);
        let found = maps.iter().rposition(|map| map.len() == len);
        if let Some(map) = found.and_then(|at| maps.remove(at)) {
            self.idle.fetch_sub(len as u64, Relaxed);
            return Ok((map, false));
        }
        drop(maps);
        let map = MmapMut::map_anon(len)?;
        // Only advice: a kernel without huge pages refuses it, and loses nothing but speed.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok((map, true))
    }

    /// Keeps a mapping, unless nothing would ever release it.
    pub fn put(&self, map: MmapMut) {
        let mut maps = self.maps.lock();
        if !self.is_in_use.load(Relaxed) {
            return;
        }
        self.idle.fetch_add(map.len() as u64, Relaxed);
        maps.push_back(map);
        if maps.len() > IDLE_BUFFERS_MAX {
            self.unmap_oldest(&mut maps);
        }
    }

    /// Unmaps every buffer, and those that come back before the next is taken.
    pub fn release(&self) {
        let mut maps = self.maps.lock();
        self.is_in_use.store(false, Relaxed);
        while !maps.is_empty() {
            self.unmap_oldest(&mut maps);
        }
    }

    /// Unmaps the oldest buffers until at most `bytes` are idle.
    pub fn trim(&self, bytes: u64) {
        if self.idle() > bytes {
            let mut maps = self.maps.lock();
            while self.idle() > bytes {
                self.unmap_oldest(&mut maps);
            }
        }
    }

    fn unmap_oldest(&self, maps: &mut VecDeque<MmapMut>) {
        // Unmapped before it is uncounted, so that the count never understates.
        let len = maps.pop_front().map_or(0, |map| map.len());
        self.idle.fetch_sub(len as u64, Relaxed);
    }
}
