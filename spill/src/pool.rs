//! Idle anonymous mappings, kept because fresh pages cost more than most kernels.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memmap2::MmapMut;
use parking_lot::Mutex;

/// Bounds the search for a buffer of the right size.
const IDLE_BUFFERS_MAX: usize = 256;

#[derive(Debug, Default)]
pub(crate) struct Pool {
    /// Oldest first.
    maps: Mutex<VecDeque<MmapMut>>,
    idle: AtomicU64,
}

impl Pool {
    pub fn idle(&self) -> u64 {
        self.idle.load(Relaxed)
    }

    /// A mapping of exactly `len` bytes, which may hold old data.
    pub fn take(&self, len: usize) -> io::Result<MmapMut> {
        let mut maps = self.maps.lock();
        let found = maps.iter().rposition(|map| map.len() == len);
        if let Some(map) = found.and_then(|at| maps.remove(at)) {
            self.idle.fetch_sub(len as u64, Relaxed);
            return Ok(map);
        }
        drop(maps);
        let map = MmapMut::map_anon(len)?;
        // Only advice: a kernel without huge pages refuses it, and loses nothing but speed.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(map)
    }

    pub fn put(&self, map: MmapMut) {
        let mut maps = self.maps.lock();
        self.idle.fetch_add(map.len() as u64, Relaxed);
        maps.push_back(map);
        if maps.len() > IDLE_BUFFERS_MAX {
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
