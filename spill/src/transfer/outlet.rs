//! Puts chunks where another process can read them.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Depot, Parcel, Place, Terms};
use crate::disk::{Disk, Kind};
use crate::record::Record;
use crate::segment::Segment;
use crate::{ChunkRef, Result, Store};

/// Which chunks are too small to be worth a trip through a file.
#[derive(Debug, Clone, Copy)]
pub struct Inlining {
    /// The largest of them.
    pub chunk_bytes_max: u64,
    /// The most that one outlet packs that way.
    pub bytes_max: u64,
}

/// Packs the chunks of one message. They stay where their parcels say for as long as it lives.
#[derive(Debug)]
pub struct Outlet {
    disk: Arc<Disk>,
    inlining: Inlining,
    /// The one that it writes to.
    segment: Option<Arc<Segment>>,
    held: Vec<Arc<Record>>,
}

impl Outlet {
    /// For a process on this machine, which is sent the [files](Self::files).
    pub fn of_store(store: &Store, inlining: Inlining) -> Self {
        Self::new(store.disk.clone(), None, inlining)
    }

    /// For the lender of `file`.
    pub fn of_loan(terms: Terms, file: File, inlining: Inlining) -> Self {
        let disk = Arc::new(Disk::borrowed(terms.dir.into(), terms.used, terms.limit));
        let segment = Segment::known_as(terms.segment, Some(file), terms.end, disk.clone());
        Self::new(disk, Some(Arc::new(segment)), inlining)
    }

    /// For a process on any machine, once it has been [published](Self::publish).
    pub fn of_depot(depot: &Depot, inlining: Inlining) -> Self {
        Self::new(depot.0.clone(), None, inlining)
    }

    fn new(disk: Arc<Disk>, segment: Option<Arc<Segment>>, inlining: Inlining) -> Self {
        Self { disk, inlining, segment, held: Vec::new() }
    }

    fn reaches(&self, segment: &Arc<Segment>) -> bool {
        let is_open = segment.file().is_some();
        match self.disk.kind {
            Kind::Spill => is_open,
            _ if is_open => self.segment.as_ref().is_some_and(|own| Arc::ptr_eq(own, segment)),
            _ => Arc::ptr_eq(&segment.disk, &self.disk),
        }
    }

    /// The parcel for a chunk, which moves to where that says unless it is small.
    ///
    /// # Errors
    /// If it cannot be encoded or written.
    pub fn pack(&mut self, chunk: &ChunkRef) -> Result<Parcel> {
        let (id, bytes) = (chunk.id(), chunk.raw_len().map_or(chunk.bytes(), |len| len as u64));
        let value_bytes = chunk.raw_len().is_none().then_some(bytes);
        let record = match chunk.record().filter(|record| self.reaches(record.segment())) {
            Some(record) => record,
            None if bytes <= self.inlining.chunk_bytes_max.min(self.inlining.bytes_max) => {
                let mut inline = Vec::with_capacity(bytes as usize);
                chunk.write(&mut inline)?;
                self.inlining.bytes_max =
                    self.inlining.bytes_max.saturating_sub(inline.len() as u64);
                return Ok(Parcel { id, value_bytes, place: Place::Inline(inline) });
            }
            None => {
                let segment = match &self.segment {
                    Some(segment) => segment,
                    None => self.segment.insert(self.disk.take_segment()?),
                };
                let is_spilled = matches!(self.disk.kind, Kind::Spill);
                let quota = chunk.account().quota().filter(|_| is_spilled).cloned();
                let record = Arc::new(Record::write(segment, id, quota, |out| chunk.write(out))?);
                chunk.move_to(record.clone());
                record
            }
        };
        let (segment, offset, len) = (record.segment().id, record.offset(), record.len());
        let id = record.id();
        self.held.push(record);
        Ok(Parcel { id, value_bytes, place: Place::Stored { segment, offset, len } })
    }

    /// The segments that the parcels lie in.
    pub fn files(&self) -> Vec<(u64, Arc<File>)> {
        let mut segments = Vec::from_iter(self.held.iter().map(|record| record.segment()));
        segments.sort_unstable_by_key(|segment| segment.id);
        segments.dedup_by_key(|segment| segment.id);
        segments.into_iter().filter_map(|segment| Some((segment.id, segment.file()?))).collect()
    }

    /// Puts what it has written on the shelf. Nothing may be packed after this.
    ///
    /// # Errors
    /// If the shelf fails.
    pub fn publish(&self) -> Result<()> {
        if let (Kind::Shelf(shelf), Some(segment)) = (&self.disk.kind, &self.segment)
            && let Some(file) = segment.file()
        {
            shelf.publish(segment.id, &file).map_err(|cause| self.disk.error(cause))?;
            segment.close();
        }
        Ok(())
    }

    /// Leaves what it has written to the process that [takes over](super::Inlet::of_depot) these
    /// parcels. If none of them lies there, it is removed.
    pub fn hand_over<'a>(self, mut parcels: impl Iterator<Item = &'a Parcel>) {
        if let Some(segment) = &self.segment
            && parcels.any(|parcel| matches!(parcel.place, Place::Stored { .. }))
        {
            segment.is_owned.store(false, Relaxed);
        }
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        self.segment.iter().for_each(|segment| self.disk.put_back(segment));
    }
}
