//! What can go wrong with memory and spill files.

use std::{fmt, io, path::PathBuf};

use crate::ChunkId;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to hold, write or read back a chunk.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum Error {
    #[error("`{name}` needs {} but only {} of the budget is free", Bytes(*bytes), Bytes(*free))]
    OverBudget { name: &'static str, bytes: u64, free: u64 },

    #[error("the operating system refused {} of memory: {cause}", Bytes(*bytes))]
    Allocation { bytes: u64, cause: io::Error },

    #[error(
        "the spill directory {} is full: it has reached its limit of {}; \
         raise the spill limit or the memory limit, or spill elsewhere",
        dir.display(), Bytes(*limit)
    )]
    DiskLimit { dir: PathBuf, limit: u64 },

    #[error("the group `{group}` has reached its spill limit of {}", Bytes(*limit))]
    SpillQuota { group: String, limit: u64 },

    #[error("cannot use the spill directory {}: {cause}", dir.display())]
    Disk { dir: PathBuf, cause: io::Error },

    #[error("cannot use the checkpoint directory {}: {cause}", dir.display())]
    Checkpoint { dir: PathBuf, cause: io::Error },

    #[error("cannot use the shared directory {}: {cause}", dir.display())]
    Shelf {
        dir: PathBuf,
        #[source]
        cause: io::Error,
    },

    #[error("a segment in {} is damaged: {chunk} {fault}", dir.display())]
    Damaged { dir: PathBuf, chunk: ChunkId, fault: &'static str },

    #[error("cannot serialize a value: {0}")]
    Encode(String),

    #[error("cannot deserialize a value: {0}")]
    Decode(String),
}

/// Prints a byte count in binary units, such as `1.5 GiB`.
#[derive(Debug, Clone, Copy)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&bytesize::ByteSize(self.0).display().iec().to_string().replace(".0 ", " "))
    }
}
