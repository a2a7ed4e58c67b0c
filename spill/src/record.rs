//! How a chunk is laid out in a segment, written, and verified on the way back.
//!
//! A record is a header, the payload, and one CRC-32 for each block of the payload, padded to a
//! multiple of 64 bytes. Checksums by block let a reader verify a part without reading the whole.
//! The header's fields, all little-endian:
//!
//! | bytes | field |
//! |---|---|
//! | 0..8 | `TIDECHNK` |
//! | 8..12 | layout version, 1 |
//! | 12..16 | block size |
//! | 16..32 | the chunk's stage, task, port and sequence |
//! | 32..40 | payload length |
//! | 60..64 | CRC-32 of the bytes before it |

use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::sync::Arc;

use memmap2::Mmap;

use crate::quota::DiskClaim;
use crate::segment::Segment;
use crate::{Account, Buffer, ChunkId, Error, Lease, Quota, Result, mapping};

const HEADER: usize = 64;
const BLOCK: usize = 16 << 10;
/// Small enough to be still in the cache when it is written, just after it was checksummed.
const WRITE_BYTES_MAX: usize = 512 << 10;

/// Shorter parts are copied. Unmapping interrupts every other thread, which costs more than that.
const MAPPED_BYTES_MIN: usize = 256 << 10;

fn header(id: ChunkId, len: usize) -> [u8; HEADER] {
    let mut bytes = [0; HEADER];
    bytes[..8].copy_from_slice(b"TIDECHNK");
    let words = [1, BLOCK as u32, id.stage, id.task, id.port, id.sequence];
    bytes[8..32].copy_from_slice(words.map(u32::to_le_bytes).as_flattened());
    bytes[32..40].copy_from_slice(&(len as u64).to_le_bytes());
    let checksum = crc32fast::hash(&bytes[..60]);
    bytes[60..].copy_from_slice(&checksum.to_le_bytes());
    bytes
}

/// A chunk's place on disk, which is given back on drop.
#[derive(Debug)]
pub(crate) struct Record {
    segment: Arc<Segment>,
    extent: Range<u64>,
    id: ChunkId,
    len: usize,
    /// A CRC-32 of its checksums.
    digest: u32,
    claim: Option<DiskClaim>,
}

impl Record {
    /// Appends what `fill` writes to a segment that no one else is writing to.
    pub fn write(
        segment: &Arc<Segment>,
        id: ChunkId,
        quota: Option<Arc<Quota>>,
        fill: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<Self> {
        // A write that failed may have left the end out of alignment.
        let start = segment.end().next_multiple_of(HEADER as u64);
        segment.extend(start - segment.end())?;
        let claim = quota.map(DiskClaim::new);
        let mut writer = Writer {
            record: Self {
                segment: segment.clone(),
                extent: start..start,
                id,
                len: 0,
                digest: 0,
                claim,
            },
            checksums: Vec::new(),
            block: crc32fast::Hasher::new(),
            failure: None,
        };
        writer.record.extend(HEADER)?;
        let mut buffered = BufWriter::with_capacity(4 * BLOCK, &mut writer);
        let written = fill(&mut buffered);
        // A failure to flush is one that the writer has kept.
        let _ = buffered.flush();
        drop(buffered.into_parts());
        writer.failure.take().map_or(written, Err)?;
        writer.finish()
    }

    /// One that an earlier run wrote.
    pub fn at(segment: Arc<Segment>, offset: u64, id: ChunkId, len: usize, digest: u32) -> Self {
        let extent = offset..offset + Self::extent_bytes(len);
        Self { segment, extent, id, len, digest, claim: None }
    }

    /// Counts a record that another process has appended against this one's limits.
    pub fn adopt(&mut self, quota: Option<Arc<Quota>>) -> Result<()> {
        self.segment.extend(self.extent.end.saturating_sub(self.segment.end()))?;
        self.claim = quota.map(DiskClaim::new);
        self.claim.iter_mut().try_for_each(|claim| claim.grow(self.extent.end - self.extent.start))
    }

    pub fn segment(&self) -> &Arc<Segment> {
        &self.segment
    }

    /// What a payload of `len` takes in its segment.
    pub fn extent_bytes(len: usize) -> u64 {
        (HEADER + (len + 4 * len.div_ceil(BLOCK)).next_multiple_of(HEADER)) as u64
    }

    pub fn id(&self) -> ChunkId {
        self.id
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn offset(&self) -> u64 {
        self.extent.start
    }

    pub fn digest(&self) -> u32 {
        self.digest
    }

    /// Whether the checksums on disk are those of the payload that was written.
    pub fn has_its_digest(&self) -> bool {
        let mut checksums = vec![0; 4 * self.len.div_ceil(BLOCK)];
        let table = self.extent.start + (HEADER + self.len) as u64;
        self.segment.read_at(&mut checksums, table).is_ok()
            && crc32fast::hash(&checksums) == self.digest
    }

    /// The payload in short parts, which `account` pays for.
    pub fn parts(self: Arc<Self>, account: &Account) -> impl Iterator<Item = Result<Mapped>> {
        const PART: usize = MAPPED_BYTES_MIN - BLOCK;
        (0..self.len).step_by(PART).map(move |start| {
            let lease = account.charge("mapped chunk", Self::mapping_bytes(PART));
            self.clone().map(start..self.len.min(start + PART), lease)
        })
    }

    /// The most resident memory that mapping `len` bytes of a payload can take.
    pub fn mapping_bytes(len: usize) -> u64 {
        (len + 2 * BLOCK + 2 * rustix::param::page_size()) as u64
    }

    /// Maps or reads the blocks that hold `range` of the payload, and verifies them.
    pub fn map(self: Arc<Self>, range: Range<usize>, lease: Lease) -> Result<Mapped> {
        let (file, disk) = (self.segment.file(), &self.segment.disk);
        let damaged = |fault| Error::Damaged { dir: disk.dir().into(), chunk: self.id, fault };
        let failed = |cause| disk.error(cause);

        let read = |bytes: &mut [u8], at| match self.segment.read_at(bytes, at) {
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {
                Err(damaged("is cut short"))
            }
            read => read.map_err(failed),
        };
        // On a shelf a read is dear, and a name is never used for other content.
        if file.is_some() {
            let mut found = [0; HEADER];
            read(&mut found, self.extent.start)?;
            if found != header(self.id, self.len) {
                return Err(damaged("has a wrong header"));
            }
        }

        let payload = self.extent.start + HEADER as u64;
        let blocks = range.start / BLOCK..range.end.div_ceil(BLOCK);
        let mut checksums = vec![[0; 4]; blocks.len()];
        let table = payload + (self.len + 4 * blocks.start) as u64;
        // The table lies after the payload, so this also shows that no mapped page is past the end of
        // the file, where touching it would be a signal.
        read(checksums.as_flattened_mut(), table)?;

        let span = blocks.start * BLOCK..self.len.min(blocks.end * BLOCK);
        let (start, len) = (payload + span.start as u64, span.len());
        let map = match file {
            _ if len < MAPPED_BYTES_MIN => {
                let mut words = vec![0; len.div_ceil(size_of::<u128>())];
                read(&mut bytemuck::cast_slice_mut(&mut words)[..len], start)?;
                Pages::Copied { words, _lease: lease }
            }
            Some(file) => Pages::Mapped {
                map: mapping::map(&file, start, len).map_err(failed)?,
                _lease: lease,
            },
            // A mapping of a network's file is a signal when the network fails.
            None => {
                let mut buffer = Buffer::new(lease, len)?;
                read(&mut buffer, start)?;
                Pages::Fetched(buffer)
            }
        };
        if !map.bytes()[..len]
            .chunks(BLOCK)
            .map(|block| crc32fast::hash(block).to_le_bytes())
            .eq(checksums)
        {
            return Err(damaged("fails its checksum"));
        }
        let range = range.start - span.start..range.end - span.start;
        Ok(Mapped { map, range, _record: self })
    }

    fn extend(&mut self, len: usize) -> Result<u64> {
        self.claim.iter_mut().try_for_each(|claim| claim.grow(len as u64))?;
        let offset = self.segment.extend(len as u64)?;
        self.extent.end = offset + len as u64;
        Ok(offset)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let offset = self.extend(bytes.len())?;
        self.segment.write_at(bytes, offset)
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.segment.free(self.extent.clone());
    }
}

#[derive(Debug)]
enum Pages {
    Mapped { map: Mmap, _lease: Lease },
    Copied { words: Vec<u128>, _lease: Lease },
    Fetched(Buffer),
}

impl Pages {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Mapped { map, .. } => map,
            Self::Copied { words, .. } => bytemuck::cast_slice(words),
            Self::Fetched(buffer) => buffer,
        }
    }
}

/// Verified bytes of a record. Its pages go before its room on disk does.
#[derive(Debug)]
pub(crate) struct Mapped {
    map: Pages,
    range: Range<usize>,
    _record: Arc<Record>,
}

impl Mapped {
    pub fn bytes(&self) -> &[u8] {
        &self.map.bytes()[self.range.clone()]
    }
}

struct Writer {
    record: Record,
    checksums: Vec<u8>,
    block: crc32fast::Hasher,
    /// The cause of a failed write, which an encoder would bury in its own error.
    failure: Option<Error>,
}

impl Writer {
    fn end_block(&mut self) {
        self.checksums.extend(std::mem::take(&mut self.block).finalize().to_le_bytes());
    }

    fn finish(mut self) -> Result<Record> {
        let len = self.record.len;
        if !len.is_multiple_of(BLOCK) {
            self.end_block();
        }
        self.record.digest = crc32fast::hash(&self.checksums);
        self.checksums.resize((len + self.checksums.len()).next_multiple_of(HEADER) - len, 0);
        self.record.append(&self.checksums)?;
        self.record.segment.write_at(&header(self.record.id, len), self.record.extent.start)?;
        Ok(self.record)
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // Writes that end on a round offset let the page cache use large pages.
        let room = WRITE_BYTES_MAX - (self.record.extent.end % WRITE_BYTES_MAX as u64) as usize;
        let bytes = &bytes[..bytes.len().min(room)];
        let mut rest = bytes;
        while !rest.is_empty() {
            let (head, tail) = rest.split_at(rest.len().min(BLOCK - self.record.len % BLOCK));
            self.block.update(head);
            self.record.len += head.len();
            if self.record.len.is_multiple_of(BLOCK) {
                self.end_block();
            }
            rest = tail;
        }
        if let Err(error) = self.record.append(bytes) {
            self.failure.get_or_insert(error);
            return Err(io::Error::other("the spill failed"));
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
