//! Read-only mappings of segments: this crate's only `unsafe`.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;

use memmap2::{Mmap, MmapOptions};

/// Maps `len` bytes at `offset` of a segment, with their pages in place.
pub(crate) fn map(segment: &File, offset: u64, len: usize) -> io::Result<Mmap> {
    // SAFETY: a segment has no name, or is in a directory that is locked or private, so only the
    // runtime and its workers write to it. They only append, and a record's range is freed only after
    // its last mapping has gone. The caller has checked that the file reaches the end of the range.
    unsafe { MmapOptions::new().offset(offset).len(len).populate().map(segment) }
}
