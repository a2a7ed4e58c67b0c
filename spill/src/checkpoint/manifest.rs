//! The list of what a checkpoint holds: a file that only grows, and is good up to its first bad frame.
//!
//! It starts with `TIDECKPT`, the format's version and a CRC-32 of those. Each frame after that is a
//! length, a CRC-32 and one encoded [`Item`]. Numbers outside the items are little-endian `u32`s.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{ChunkId, codec};

const MAGIC: &[u8; 8] = b"TIDECKPT";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(super) enum Item {
    Task(Arc<Entry>),
    Note(u128, Vec<u8>),
}

/// A finished task.
#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    /// Stands for the task's code and all that it read.
    pub key: u128,
    /// Whether it is kept when its run has ended.
    pub lasting: bool,
    /// What it sent, in order.
    pub chunks: Vec<SavedChunk>,
    /// What it wrote to outputs.
    pub written: Written,
}

/// Where a chunk is in its job's folder.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SavedChunk {
    pub(super) id: ChunkId,
    pub(super) segment: u32,
    pub(super) offset: u64,
    pub(super) len: u64,
    /// The memory that it takes, if it is a value and not raw bytes.
    pub(super) value_bytes: Option<u64>,
    /// The port that it was sent to.
    pub port: u32,
    /// A CRC-32 of its record's checksums.
    pub digest: u32,
}

/// The bytes that a task wrote to the drafts of outputs.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Written {
    /// In the order of writing.
    pub parts: Vec<WrittenPart>,
    /// A CRC-32 of all those bytes.
    pub checksum: u32,
}

/// Some bytes of one file.
#[derive(Debug, Serialize, Deserialize)]
pub struct WrittenPart {
    /// The draft, which is a file or a directory.
    pub draft: PathBuf,
    /// In a directory, the file, which has no other bytes.
    pub file: Option<String>,
    /// In the order of writing.
    pub ranges: Vec<Range<u64>>,
}

#[derive(Debug)]
pub(super) struct Manifest {
    file: File,
    end: u64,
}

fn header(version: u32) -> Vec<u8> {
    let start = [&MAGIC[..], &version.to_le_bytes()].concat();
    [&start[..], &crc32fast::hash(&start).to_le_bytes()].concat()
}

fn word(bytes: &mut &[u8]) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.split_off(..4)?.first_chunk()?))
}

fn frame(mut bytes: &[u8]) -> Option<(Item, &[u8])> {
    let (len, checksum) = (word(&mut bytes)?, word(&mut bytes)?);
    let body = bytes.split_off(..len as usize).filter(|body| crc32fast::hash(body) == checksum)?;
    Some((codec::decode(body).ok()?, bytes))
}

impl Manifest {
    pub fn file(path: &Path) -> io::Result<File> {
        File::options().read(true).write(true).create(true).truncate(false).open(path)
    }

    /// Reads the items, and cuts off what follows the last good one.
    pub fn open(mut file: File) -> io::Result<(Self, Vec<Item>)> {
        let (mut bytes, mut items) = (Vec::new(), Vec::new());
        file.read_to_end(&mut bytes)?;
        let version = bytes.get(MAGIC.len()..).and_then(|mut rest| word(&mut rest));
        let mut rest = match version.filter(|&version| bytes.starts_with(&header(version))) {
            Some(VERSION) => &bytes[header(VERSION).len()..],
            Some(version) => {
                return Err(io::Error::other(format!(
                    "it has format version {version}, and this Tidemill reads version {VERSION}"
                )));
            }
            None => {
                bytes = header(VERSION);
                file.write_all_at(&bytes, 0)?;
                &[]
            }
        };
        while let Some((item, after)) = frame(rest) {
            items.push(item);
            rest = after;
        }
        let end = (bytes.len() - rest.len()) as u64;
        if file.metadata()?.len() != end {
            file.set_len(end)?;
        }
        Ok((Self { file, end }, items))
    }

    pub fn append(&mut self, item: &Item) -> io::Result<()> {
        let body = codec::encode(item).map_err(io::Error::other)?;
        let words = [body.len() as u32, crc32fast::hash(&body)].map(u32::to_le_bytes);
        let frame = [words.as_flattened(), &body].concat();
        self.file.write_all_at(&frame, self.end)?;
        self.end += frame.len() as u64;
        Ok(())
    }

    /// Appends to a manifest that has been read before.
    pub fn reopen(path: &Path) -> io::Result<Self> {
        let file = Self::file(path)?;
        match file.metadata()?.len() {
            0 => Ok(Self::open(file)?.0),
            end => Ok(Self { file, end }),
        }
    }

    /// Puts a manifest of these items in the place of the one at `path`.
    pub fn replace(path: &Path, items: impl IntoIterator<Item = Item>) -> io::Result<()> {
        let draft = path.with_extension("new");
        let file = Self::file(&draft)?;
        file.set_len(0)?;
        let mut manifest = Self::open(file)?.0;
        items.into_iter().try_for_each(|item| manifest.append(&item))?;
        std::fs::rename(draft, path)
    }
}

impl Drop for Manifest {
    fn drop(&mut self) {
        // A child that another thread is starting has the file open too, until it runs its program.
        let _ = self.file.unlock();
    }
}
