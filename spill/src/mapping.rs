//! Read-only mappings of segments: this crate's only `unsafe`.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;

use memmap2::{Mmap, MmapOptions};

/// Maps `len` bytes at `offset` of a segment, with their pages in place.
pub(crate) fn map(segment: &File, offset: u64, len: usize) -> io::Result<Mmap> {
    // SAFETY: a segment has no name, or is in a directory that this process has locked, so only this
    // process writes to it. It only appends, and it
    // frees a record's range only after the record's last mapping has gone. The caller has checked
    // that the file reaches the end of the range.
    unsafe { MmapOptions::new().offset(offset).len(len).populate().map(segment) }
}
