//! The spill directory: where it is, how much it may hold, and the segments open for writing.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use crate::record::Record;
use crate::segment::Segment;
use crate::transfer::Shelf;
use crate::{ChunkId, Content, Error, Result};

/// Large, so that terabytes of spill take few descriptors. Freed ranges take no disk.
pub(crate) const SEGMENT_BYTES_MAX: u64 = 16 << 30;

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

/// Whose segments a disk holds. Only the spill directory's give back a record's room by itself.
#[derive(Debug, Default)]
pub(crate) enum Kind {
    #[default]
    Spill,
    Checkpoint,
    /// Another process's.
    Borrowed,
    Shelf(Arc<dyn Shelf>),
}

#[derive(Debug, Default)]
pub(crate) struct Disk {
    dir: OnceLock<PathBuf>,
    limit: OnceLock<u64>,
    pub kind: Kind,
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
        Self { kind: Kind::Checkpoint, ..Self::new(Some(dir), Some(u64::MAX)) }
    }

    pub fn of_shelf(shelf: Arc<dyn Shelf>) -> Self {
        let dir = shelf.path().into();
        Self { kind: Kind::Shelf(shelf), ..Self::new(Some(dir), Some(u64::MAX)) }
    }

    /// Another process's spill directory, of which so much is `used`.
    pub fn borrowed(dir: PathBuf, used: u64, limit: u64) -> Self {
        Self { kind: Kind::Borrowed, bytes: used.into(), ..Self::new(Some(dir), Some(limit)) }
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
        let (segment, quota) = (self.take_segment()?, content.lease().account().quota().cloned());
        let record = Record::write(&segment, id, quota, |out| content.write(out))?;
        self.put_back(&segment);
        Ok(record)
    }

    /// A segment that no one else writes to.
    pub fn take_segment(self: &Arc<Self>) -> Result<Arc<Segment>> {
        let reused = std::iter::from_fn(|| self.open.lock().pop()).find_map(|weak| weak.upgrade());
        reused.map_or_else(|| self.create_segment().map_err(|cause| self.error(cause)), Ok)
    }

    pub fn put_back(&self, segment: &Arc<Segment>) {
        if matches!(self.kind, Kind::Spill) && segment.end() < SEGMENT_BYTES_MAX {
            self.open.lock().push(Arc::downgrade(segment));
        }
    }

    pub fn limit(&self) -> u64 {
        *self.limit.get_or_init(|| {
            let space = rustix::fs::statvfs(self.dir());
            space.map_or(u64::MAX, |space| space.f_bavail.saturating_mul(space.f_frsize) / 10 * 9)
        })
    }

    pub fn claim(&self, bytes: u64) -> Result<()> {
        let limit = self.limit();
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
        match self.kind {
            Kind::Checkpoint => Error::Checkpoint { dir, cause },
            Kind::Shelf(_) => Error::Shelf { dir, cause },
            Kind::Spill | Kind::Borrowed => Error::Disk { dir, cause },
        }
    }

    fn create_segment(self: &Arc<Self>) -> io::Result<Arc<Segment>> {
        let id = Segment::new_id();
        let file = match &self.kind {
            Kind::Shelf(shelf) => shelf.create(id)?,
            _ => std::fs::create_dir_all(self.dir())
                .and_then(|()| tempfile::tempfile_in(self.dir()))?,
        };
        let segment = Segment::known_as(id, Some(file), 0, self.clone());
        segment.is_owned.store(true, Relaxed);
        Ok(Arc::new(segment))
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
