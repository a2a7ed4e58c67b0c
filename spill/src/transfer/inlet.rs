//! Makes chunks of the parcels that another process has sent.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Depot, Loan, Parcel, Place, Terms};
use crate::disk::{Disk, Kind};
use crate::record::Record;
use crate::segment::Segment;
use crate::{Account, Buffer, ChunkRef, Content, Error, Lease, Result};

/// What was in a parcel.
#[derive(Debug)]
pub enum Unpacked {
    /// It was small, and is in memory.
    Content(Content),
    /// It is on disk.
    Chunk(ChunkRef),
}

/// Unpacks the parcels of one message.
#[derive(Debug)]
pub struct Inlet {
    disk: Arc<Disk>,
    segments: HashMap<u64, Arc<Segment>>,
    /// Whether the sender has left the chunks to this process, and is not merely showing them.
    takes_over: bool,
}

impl Inlet {
    /// Reads chunks in the segments that a lender has sent.
    pub fn of_files(terms: &Terms, files: impl IntoIterator<Item = (u64, File)>) -> Self {
        let disk = Arc::new(Disk::borrowed(terms.dir.clone().into(), 0, 0));
        let segment =
            |(id, file)| (id, Arc::new(Segment::known_as(id, Some(file), 0, disk.clone())));
        Self { segments: files.into_iter().map(segment).collect(), disk, takes_over: false }
    }

    /// Takes over what the borrower has appended.
    pub fn of_loan(Loan(segment): &Loan) -> Self {
        let segments = [(segment.id, segment.clone())].into();
        Self { disk: segment.disk.clone(), segments, takes_over: true }
    }

    /// Reads chunks on a shelf. If it takes them over, a segment is removed with its last chunk.
    pub fn of_depot(depot: &Depot, takes_over: bool) -> Self {
        Self { disk: depot.0.clone(), segments: HashMap::new(), takes_over }
    }

    /// Opens a parcel. `lease` pays for one that is in memory, and `account` for the handle of any other.
    ///
    /// # Errors
    /// If it takes a limit on disk over, or lies in a segment that was not sent.
    pub fn unpack(
        &mut self,
        Parcel { id, value_bytes, place }: Parcel,
        account: &Account,
        lease: impl FnOnce(u64) -> Lease,
    ) -> Result<Unpacked> {
        let (segment, offset, len) = match (place, value_bytes) {
            (Place::Stored { segment, offset, len }, _) => (segment, offset, len),
            (Place::Inline(bytes), Some(decoded)) => {
                let lease = lease(decoded.max(bytes.len() as u64));
                return Ok(Unpacked::Content(Content::encoded(bytes, lease)));
            }
            (Place::Inline(bytes), None) => {
                let mut buffer = Buffer::new(lease(Buffer::footprint(bytes.len())), bytes.len())?;
                buffer.copy_from_slice(&bytes);
                return Ok(Unpacked::Content(Content::Bytes(buffer)));
            }
        };
        let is_shelved = matches!(self.disk.kind, Kind::Shelf(_));
        if is_shelved && !self.segments.contains_key(&segment) {
            let found = Segment::known_as(segment, None, 0, self.disk.clone());
            found.is_owned.store(self.takes_over, Relaxed);
            self.segments.insert(segment, Arc::new(found));
        }
        let missing =
            || Error::Damaged { dir: self.disk.dir().into(), chunk: id, fault: "was not sent" };
        let segment = self.segments.get(&segment).ok_or_else(missing)?.clone();
        let mut record = Record::at(segment, offset, id, len, 0);
        if self.takes_over && !is_shelved {
            record.adopt(account.quota().cloned())?;
        }
        Ok(Unpacked::Chunk(ChunkRef::on_disk(record, value_bytes, account)))
    }
}
