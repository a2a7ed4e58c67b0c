//! The spill directory: where it is, how much it may hold, and the segments open for writing.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use crate::record::Record;
use crate::segment::Segment;
use crate::{ChunkId, Content, Error, Result};

/// Large, so that terabytes of spill take few descriptors. Freed ranges take no disk.
const SEGMENT_BYTES_MAX: u64 = 16 << 30;

/// How much of the spill directory is used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct DiskUsage {
    /// Bytes on disk now.
    pub bytes: u64,
    /// The most that was ever on disk at once.
    pub peak_bytes: u64,
    /// All bytes ever written.
    pub written_bytes: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Disk {
    dir: OnceLock<PathBuf>,
    limit: OnceLock<u64>,
    /// Whether it is a checkpoint's, whose records outlive their chunks.
    pub is_durable: bool,
    bytes: AtomicU64,
    peak_bytes: AtomicU64,
    written_bytes: AtomicU64,
    /// Segments that no one is writing to. A segment closes with its last record.
    open: Mutex<Vec<Weak<Segment>>>,
}

impl Disk {
    pub fn new(dir: Option<PathBuf>, limit: Option<u64>) -> Self {
        Self {
            dir: dir.map(OnceLock::from).unwrap_or_default(),
            limit: limit.map(OnceLock::from).unwrap_or_default(),
            ..Self::default()
        }
    }

    pub fn of_checkpoint(dir: PathBuf) -> Self {
        Self { is_durable: true, ..Self::new(Some(dir), Some(u64::MAX)) }
    }

    pub fn dir(&self) -> &Path {
        self.dir.get_or_init(|| {
            let cache = std::env::home_dir().map(|home| home.join(".cache"));
            let places = [Some(std::env::temp_dir()), Some("/var/tmp".into()), cache];
            first_on_disk(places.into_iter().flatten()).unwrap_or_else(|| ".".into())
        })
    }

    pub fn usage(&self) -> DiskUsage {
        DiskUsage {
            bytes: self.bytes.load(Relaxed),
            peak_bytes: self.peak_bytes.load(Relaxed),
            written_bytes: self.written_bytes.load(Relaxed),
        }
    }

    pub fn write(self: &Arc<Self>, id: ChunkId, content: &Content) -> Result<Record> {
        let reused = std::iter::from_fn(|| self.open.lock().pop()).find_map(|weak| weak.upgrade());
        let segment = reused.map_or_else(|| self.create_segment(), Ok)?;
        let quota = content.lease().account().quota().cloned();
        // A segment whose write failed may end out of alignment, and is not written to again.
        let record = Record::write(&segment, id, quota, |out| content.write(out))?;
        if segment.end() < SEGMENT_BYTES_MAX {
            self.open.lock().push(Arc::downgrade(&segment));
        }
        Ok(record)
    }

    pub fn claim(&self, bytes: u64) -> Result<()> {
        let limit = *self.limit.get_or_init(|| {
            let space = rustix::fs::statvfs(self.dir());
            space.map_or(u64::MAX, |space| space.f_bavail.saturating_mul(space.f_frsize) / 10 * 9)
        });
        let fits = |used: u64| Some(used + bytes).filter(|&sum| sum <= limit);
        let Ok(before) = self.bytes.try_update(Relaxed, Relaxed, fits) else {
            return Err(Error::DiskLimit { dir: self.dir().into(), limit });
        };
        self.peak_bytes.fetch_max(before + bytes, Relaxed);
        self.written_bytes.fetch_add(bytes, Relaxed);
        Ok(())
    }

    pub fn give_back(&self, bytes: u64) {
        self.bytes.fetch_sub(bytes, Relaxed);
    }

    pub fn error(&self, cause: io::Error) -> Error {
        let dir = self.dir().into();
        if self.is_durable { Error::Checkpoint { dir, cause } } else { Error::Disk { dir, cause } }
    }

    fn create_segment(self: &Arc<Self>) -> Result<Arc<Segment>> {
        let file = std::fs::create_dir_all(self.dir())
            .and_then(|()| tempfile::tempfile_in(self.dir()))
            .map_err(|cause| self.error(cause))?;
        Ok(Arc::new(Segment::new(file, self.clone())))
    }
}

/// The first writable directory that is not memory in disguise.
fn first_on_disk(mut places: impl Iterator<Item = PathBuf>) -> Option<PathBuf> {
    places.find(|dir| rustix::fs::access(dir, rustix::fs::Access::WRITE_OK).is_ok() && !in_ram(dir))
}

fn in_ram(dir: &Path) -> bool {
    const TMPFS: u32 = 0x0102_1994;
    const RAMFS: u32 = 0x8584_58f6;
    rustix::fs::statfs(dir).is_ok_and(|system| matches!(system.f_type as u32, TMPFS | RAMFS))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn the_default_directory_is_never_tmpfs() {
        let places = ["/dev/shm", "/no/such/directory"].map(PathBuf::from);
        assert_eq!(first_on_disk(places.into_iter()), None);
        assert!(!in_ram(Disk::default().dir()));
    }
}
