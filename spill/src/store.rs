//! Knows which chunks are in memory, and moves them to disk on request.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::chunk::{Cell, HANDLE_BYTES};
use crate::disk::Disk;
use crate::{ChunkId, ChunkRef, Content, DiskUsage, Result};

/// When a chunk is likely to be read, which decides the order of spilling.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// After its whole stage has finished. Such chunks are read in the order they were made, so the
    /// newest is needed last.
    Later,
    /// As soon as its reader's other inputs exist. Work goes depth-first, so the oldest is needed
    /// last.
    Soon,
}

/// The chunks that could be spilled, and the disk that they would go to.
#[derive(Debug)]
pub struct Store {
    pub(crate) disk: Arc<Disk>,
    later: Mutex<Residents>,
    soon: Mutex<Residents>,
}

/// Chunks in the order they were made. Dead and spilled ones are swept out now and then.
#[derive(Debug, Default)]
struct Residents {
    chunks: Vec<Weak<Cell>>,
    sweep_at: usize,
}

impl Store {
    /// A store that spills at most `limit` bytes into `dir`. Nothing is created until it does.
    ///
    /// The default directory is the first of the temporary directory, `/var/tmp` and `~/.cache`
    /// that is on real disk, or else the current one. The default limit is nine tenths of the space
    /// that is free there at the first spill.
    pub fn new(dir: Option<PathBuf>, limit: Option<u64>) -> Self {
        let disk = Arc::new(Disk::new(dir, limit));
        Self { disk, later: Mutex::default(), soon: Mutex::default() }
    }

    /// Makes a chunk of `content`, in memory.
    pub fn insert(&self, id: ChunkId, mut content: Content, need: Need) -> ChunkRef {
        content.lease_mut().detach();
        let worth_spilling = content.can_spill() && content.lease().bytes() >= HANDLE_BYTES;
        let chunk = ChunkRef::new(id, content);
        if worth_spilling {
            let mut residents = self.residents(need).lock();
            if residents.chunks.len() >= residents.sweep_at {
                residents.chunks.retain(|chunk| chunk.strong_count() > 0);
                residents.sweep_at = 2 * residents.chunks.len() + 64;
            }
            residents.chunks.push(chunk.downgrade());
        }
        chunk
    }

    /// The resident chunks that are needed no sooner than `need`, those needed last first.
    pub fn victims(&self, need: Need) -> impl Iterator<Item = ChunkRef> + use<> {
        let mut chunks = self.snapshot(Need::Later);
        chunks.reverse();
        if need == Need::Soon {
            chunks.extend(self.snapshot(Need::Soon));
        }
        chunks.into_iter().filter_map(|chunk| chunk.upgrade().map(ChunkRef))
    }

    /// Moves a chunk to disk unless it is pinned or there already, and returns the bytes freed.
    ///
    /// # Errors
    /// If the disk is full or fails, or the value cannot be encoded. The chunk stays in memory.
    pub fn spill(&self, chunk: &ChunkRef) -> Result<u64> {
        let Some(content) = chunk.unpinned_content() else { return Ok(0) };
        let write = || self.disk.write(chunk.id(), &content).map(Arc::new);
        chunk.move_to(chunk.copy().map_or_else(write, Ok)?);
        Ok(chunk.bytes())
    }

    /// The spill directory.
    pub fn dir(&self) -> &Path {
        self.disk.dir()
    }

    /// How much is on disk.
    pub fn usage(&self) -> DiskUsage {
        self.disk.usage()
    }

    fn residents(&self, need: Need) -> &Mutex<Residents> {
        match need {
            Need::Later => &self.later,
            Need::Soon => &self.soon,
        }
    }

    fn snapshot(&self, need: Need) -> Vec<Weak<Cell>> {
        // Looked at outside the lock: a handle made here may be the last, and drop a user's value.
        let mut chunks = std::mem::take(&mut self.residents(need).lock().chunks);
        chunks.retain(|chunk| chunk.upgrade().is_some_and(|cell| ChunkRef(cell).is_resident()));
        self.residents(need).lock().chunks.splice(..0, chunks.iter().cloned());
        chunks
    }
}
