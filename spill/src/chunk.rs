//! Immutable data that is in memory or on disk, and the handle it travels by.

use std::any::Any;
use std::fmt;
use std::io::Write;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::record::{Mapped, Record};
use crate::{Account, Buffer, Error, Lease};

/// What it costs to know of a chunk, wherever it is: its cell, and its entries in tables.
pub(crate) const HANDLE_BYTES: u64 = 384;

/// Which output of which task a chunk is. The same graph gives the same ids on every run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ChunkId {
    /// The stage's place in its graph.
    pub stage: u32,
    /// The task's place in its stage.
    pub task: u32,
    /// The output port.
    pub port: u32,
    /// The chunk's place among those that the task sent to that port.
    pub sequence: u32,
}

impl fmt::Display for ChunkId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "chunk {}.{}.{}.{}", self.stage, self.task, self.port, self.sequence)
    }
}

/// Writes a type-erased value as bytes.
pub type Encoder = fn(&dyn Any, &mut dyn Write) -> crate::Result<()>;

/// A Rust value, with the lease that pays for it.
#[derive(Debug)]
pub struct Value {
    /// The value itself.
    pub value: Box<dyn Any + Send + Sync>,
    /// How to spill it. Without an encoder it stays in memory.
    pub encoder: Option<Encoder>,
    /// Covers the value and all that it owns.
    pub lease: Lease,
}

/// A value that has come from another process, which each reader decodes for itself.
struct Encoding(Vec<u8>);

/// What a chunk holds while it is in memory.
#[derive(Debug)]
pub enum Content {
    /// Raw bytes, which are read from disk without a copy.
    Bytes(Buffer),
    /// A value, which its reader decodes if it was spilled.
    Value(Value),
}

impl Content {
    /// The lease that pays for it.
    pub fn lease(&self) -> &Lease {
        match self {
            Self::Bytes(buffer) => buffer.lease(),
            Self::Value(value) => &value.lease,
        }
    }

    /// Whether it can go to disk.
    pub fn can_spill(&self) -> bool {
        !matches!(self, Self::Value(Value { encoder: None, .. }))
    }

    pub(crate) fn encoded(bytes: Vec<u8>, lease: Lease) -> Self {
        let encoder: Encoder = |value, out| {
            let Encoding(bytes) = value.downcast_ref().expect("stored with its own encoder");
            out.write_all(bytes).map_err(|e| Error::Encode(e.to_string()))
        };
        Self::Value(Value { value: Box::new(Encoding(bytes)), encoder: Some(encoder), lease })
    }

    fn encoding(&self) -> Option<&[u8]> {
        let Self::Value(Value { value, .. }) = self else { return None };
        value.downcast_ref().map(|Encoding(bytes)| &bytes[..])
    }

    pub(crate) fn lease_mut(&mut self) -> &mut Lease {
        match self {
            Self::Bytes(buffer) => buffer.lease_mut(),
            Self::Value(value) => &mut value.lease,
        }
    }

    pub(crate) fn write(&self, out: &mut dyn Write) -> crate::Result<()> {
        match self {
            Self::Bytes(buffer) => out.write_all(buffer).map_err(|e| Error::Encode(e.to_string())),
            Self::Value(Value { value, encoder: Some(encode), .. }) => encode(&**value, out),
            Self::Value(_) => {
                Err(Error::Encode("it holds data that cannot leave this process".into()))
            }
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) enum Place {
    Memory(Arc<Content>),
    Disk(Arc<Record>),
}

#[derive(Debug)]
pub(crate) struct Cell {
    id: ChunkId,
    bytes: u64,
    /// The length of a chunk of raw bytes.
    raw_len: Option<usize>,
    load_bytes: AtomicU64,
    place: Mutex<Place>,
    /// Its record in a checkpoint.
    copy: OnceLock<Arc<Record>>,
    key: OnceLock<[u64; 2]>,
    handle: Lease,
}

/// A handle on a chunk. The chunk's memory or disk is given back when its last handle drops.
#[derive(Debug, Clone)]
pub struct ChunkRef(pub(crate) Arc<Cell>);

impl ChunkRef {
    /// A chunk in memory that no [store](crate::Store) knows of.
    pub fn new(id: ChunkId, content: Content) -> Self {
        let lease = content.lease();
        Self(Arc::new(Cell {
            id,
            bytes: lease.bytes(),
            raw_len: if let Content::Bytes(buffer) = &content { Some(buffer.len()) } else { None },
            load_bytes: 0.into(),
            handle: lease.beside("chunk handle", HANDLE_BYTES),
            place: Mutex::new(Place::Memory(Arc::new(content))),
            copy: OnceLock::new(),
            key: OnceLock::new(),
        }))
    }

    /// The chunk of a record, which is raw bytes unless the size of a value is given.
    pub(crate) fn on_disk(record: Record, value_bytes: Option<u64>, account: &Account) -> Self {
        Self(Arc::new(Cell {
            id: record.id(),
            bytes: value_bytes.unwrap_or_else(|| Buffer::footprint(record.len())),
            raw_len: value_bytes.is_none().then(|| record.len()),
            load_bytes: (Record::mapping_bytes(record.len()) + value_bytes.unwrap_or(0)).into(),
            handle: account.charge("chunk handle", HANDLE_BYTES),
            place: Mutex::new(Place::Disk(Arc::new(record))),
            copy: OnceLock::new(),
            key: OnceLock::new(),
        }))
    }

    /// What stands for its content in any run, if a job with a checkpoint made it and could tell.
    pub fn key(&self) -> Option<u128> {
        self.0.key.get().map(|&words| bytemuck::cast(words))
    }

    /// Sets its [key](Self::key), unless it has one.
    pub fn set_key(&self, key: u128) {
        self.0.key.get_or_init(|| bytemuck::cast(key));
    }

    /// The chunk's stable id.
    pub fn id(&self) -> ChunkId {
        self.0.id
    }

    /// The job that made it.
    pub fn job(&self) -> u64 {
        self.account().job()
    }

    /// The account that pays for it.
    pub fn account(&self) -> &crate::Account {
        self.0.handle.account()
    }

    /// The memory that the chunk takes when it is resident.
    pub fn bytes(&self) -> u64 {
        self.0.bytes
    }

    /// The length of a chunk of raw bytes; `None` for a value.
    pub fn raw_len(&self) -> Option<usize> {
        self.0.raw_len
    }

    /// The memory that reading the whole chunk would add: none while it is resident, else its
    /// mapping and, for a value, the decoded copy.
    pub fn load_bytes(&self) -> u64 {
        self.0.load_bytes.load(Relaxed)
    }

    /// Whether the chunk is in memory now.
    pub fn is_resident(&self) -> bool {
        self.load_bytes() == 0
    }

    /// Holds the chunk still for reading. If it is on disk it is mapped and verified, and `lease`
    /// is asked to pay for the mapping.
    ///
    /// # Errors
    /// What `lease` returns, or [`Error::Damaged`] if the disk gives back other bytes than it got.
    pub fn pin<E: From<Error>>(
        &self,
        lease: impl FnOnce(u64) -> Result<Lease, E>,
    ) -> Result<Pinned, E> {
        self.pin_part(None, lease)
    }

    /// Like [`pin`](Self::pin), for a part of a chunk of raw bytes. Only that part is mapped.
    ///
    /// # Panics
    /// If the chunk is a value, or shorter than `range`.
    pub fn pin_range<E: From<Error>>(
        &self,
        range: Range<usize>,
        lease: impl FnOnce(u64) -> Result<Lease, E>,
    ) -> Result<Pinned, E> {
        assert!(self.raw_len().is_some_and(|len| range.start <= range.end && range.end <= len));
        self.pin_part(Some(range), lease)
    }

    fn pin_part<E: From<Error>>(
        &self,
        range: Option<Range<usize>>,
        lease: impl FnOnce(u64) -> Result<Lease, E>,
    ) -> Result<Pinned, E> {
        let place = self.0.place.lock().clone();
        Ok(Pinned(match place {
            Place::Memory(content) => {
                Pin::Memory(content, range.unwrap_or(0..self.raw_len().unwrap_or(0)))
            }
            Place::Disk(record) => {
                let range = range.unwrap_or(0..record.len());
                let lease = lease(Record::mapping_bytes(range.len()))?;
                Pin::Disk(record.map(range, lease)?)
            }
        }))
    }

    /// Takes the content out, if this is the only handle and the chunk is resident, unpinned and
    /// not a value that has yet to be decoded.
    pub fn into_content(self) -> Result<Content, Self> {
        let mut cell = Arc::try_unwrap(self.0).map_err(Self)?;
        let whole = matches!(cell.place.get_mut(), Place::Memory(own) if Arc::strong_count(own) == 1 && own.encoding().is_none());
        if !whole {
            return Err(Self(Arc::new(cell)));
        }
        match cell.place.into_inner() {
            Place::Memory(content) => Ok(Arc::into_inner(content).expect("the only handle")),
            Place::Disk(_) => unreachable!("the chunk is resident"),
        }
    }

    pub(crate) fn downgrade(&self) -> Weak<Cell> {
        Arc::downgrade(&self.0)
    }

    /// The content, if writing it to disk would free it.
    pub(crate) fn unpinned_content(&self) -> Option<Arc<Content>> {
        match &*self.0.place.lock() {
            Place::Memory(content) if Arc::strong_count(content) == 1 => Some(content.clone()),
            _ => None,
        }
    }

    pub(crate) fn move_to(&self, record: Arc<Record>) {
        let decoded = if self.raw_len().is_some() { 0 } else { self.bytes() };
        self.0.load_bytes.store(Record::mapping_bytes(record.len()) + decoded, Relaxed);
        *self.0.place.lock() = Place::Disk(record);
    }

    /// Where it is on disk, even if it is in memory too.
    pub(crate) fn record(&self) -> Option<Arc<Record>> {
        match &*self.0.place.lock() {
            Place::Disk(record) => Some(record.clone()),
            Place::Memory(_) => self.copy(),
        }
    }

    pub(crate) fn copy(&self) -> Option<Arc<Record>> {
        self.0.copy.get().cloned()
    }

    pub(crate) fn set_copy(&self, record: Record) {
        let copy = self.0.copy.get_or_init(|| Arc::new(record));
        // One on a shelf stays where other machines can read it.
        if !self.is_resident() && self.record().is_some_and(|own| own.segment().file().is_some()) {
            self.move_to(copy.clone());
        }
    }

    /// Writes its bytes or its encoding, from wherever it is.
    pub(crate) fn write(&self, out: &mut dyn Write) -> crate::Result<()> {
        let place = self.0.place.lock().clone();
        match place {
            Place::Memory(content) => content.write(out),
            Place::Disk(record) => record.parts(self.account()).try_for_each(|part| {
                out.write_all(part?.bytes()).map_err(|e| Error::Encode(e.to_string()))
            }),
        }
    }

    /// Whether all of it can be read, unless `goes_on` says to give up.
    pub(crate) fn verify(&self, goes_on: &dyn Fn() -> bool) -> bool {
        let Place::Disk(record) = self.0.place.lock().clone() else { return true };
        record.has_its_digest()
            && record.parts(self.account()).all(|part| part.is_ok() && goes_on())
    }
}

/// A chunk held still for reading. Dropping it gives mapped pages back.
#[derive(Debug)]
pub struct Pinned(Pin);

#[derive(Debug)]
enum Pin {
    Memory(Arc<Content>, Range<usize>),
    Disk(Mapped),
}

impl Pinned {
    /// The raw bytes, or the encoding of a value that [is not at hand](Self::value). A whole
    /// chunk is aligned for any number type.
    pub fn bytes(&self) -> &[u8] {
        match &self.0 {
            Pin::Memory(content, range) => match &**content {
                Content::Bytes(buffer) => &buffer[range.clone()],
                Content::Value(_) => content.encoding().unwrap_or_default(),
            },
            Pin::Disk(mapped) => mapped.bytes(),
        }
    }

    /// The value, if the chunk is one and has been neither spilled nor sent.
    pub fn value(&self) -> Option<&(dyn Any + Send + Sync)> {
        match &self.0 {
            Pin::Memory(content, _) => match &**content {
                Content::Value(value) if content.encoding().is_none() => Some(&*value.value),
                _ => None,
            },
            Pin::Disk(_) => None,
        }
    }
}
