//! Chunks on their way between processes.
//!
//! A chunk travels as a [`Parcel`], which says where in a segment it lies, or holds it if it is small.
//! On one machine a segment is shared by its descriptor: the process that owns the spill directory
//! [lends](Loan) one to each worker, and takes over what that appends. Between machines it is a file on a
//! [`Shelf`], which one process writes and any may read from then on.

mod inlet;
mod outlet;

use std::ffi::OsString;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

pub use inlet::{Inlet, Unpacked};
pub use outlet::{Inlining, Outlet};
use serde::{Deserialize, Serialize};

use crate::disk::{Disk, SEGMENT_BYTES_MAX};
use crate::segment::Segment;
use crate::{ChunkId, Result, Store};

/// A chunk, as one process tells another of it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Parcel {
    id: ChunkId,
    /// What a value takes once it is decoded; `None` for raw bytes.
    value_bytes: Option<u64>,
    place: Place,
}

#[derive(Debug, Serialize, Deserialize)]
enum Place {
    Inline(#[serde(with = "serde_bytes")] Vec<u8>),
    Stored { segment: u64, offset: u64, len: usize },
}

/// Storage that several machines see, with a file for each segment.
#[allow(clippy::missing_errors_doc, reason = "each fails as the storage does")]
pub trait Shelf: fmt::Debug + Send + Sync {
    /// Where it is, for messages.
    fn path(&self) -> &Path;

    /// An empty file to write a new segment to, and to read it from meanwhile.
    fn create(&self, segment: u64) -> io::Result<File>;

    /// Makes what was written to that file readable everywhere.
    fn publish(&self, segment: u64, file: &File) -> io::Result<()>;

    /// Fills `bytes` from a published segment.
    fn read_at(&self, segment: u64, bytes: &mut [u8], offset: u64) -> io::Result<()>;

    /// Removes a segment, if it can.
    fn remove(&self, segment: u64);
}

/// One process's use of a [`Shelf`]. Clones share it.
#[derive(Debug, Clone)]
pub struct Depot(Arc<Disk>);

impl Depot {
    /// Starts using `shelf`, which is kept for as long as any chunk lies on it.
    pub fn new(shelf: Arc<dyn Shelf>) -> Self {
        Self(Arc::new(Disk::of_shelf(shelf)))
    }
}

/// A segment of the spill directory that another process appends to.
#[derive(Debug)]
pub struct Loan(Arc<Segment>);

/// What the borrower has to know of a [`Loan`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Terms {
    end: u64,
    segment: u64,
    dir: OsString,
    used: u64,
    limit: u64,
}

impl Terms {
    /// The spill directory, and the most that it may hold.
    pub fn spill(&self) -> (&Path, u64) {
        (self.dir.as_ref(), self.limit)
    }
}

impl Loan {
    /// Sets a segment aside.
    ///
    /// # Errors
    /// If the spill directory cannot be written to.
    pub fn new(store: &Store) -> Result<Self> {
        store.disk.take_segment().map(Self)
    }

    /// Whether it is time for another.
    pub fn is_full(&self) -> bool {
        self.0.end() >= SEGMENT_BYTES_MAX
    }

    /// The terms as they are now, and the file.
    pub fn terms(&self) -> (Terms, Arc<File>) {
        let Segment { id, disk, .. } = &*self.0;
        let (dir, used, limit) = (disk.dir().into(), disk.usage().bytes, disk.limit());
        (
            Terms { end: self.0.end(), segment: *id, dir, used, limit },
            self.0.file().expect("it is open"),
        )
    }

    /// Gives back the room of what was appended and not [unpacked](Inlet::of_loan).
    pub fn discard_rest(&self) {
        self.0.file().map(|file| file.set_len(self.0.end()));
    }
}
