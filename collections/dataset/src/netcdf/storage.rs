//! A file as the NetCDF and HDF5 parsers read it: by range, never mapped.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hdf5_reader::storage::{Storage, StorageBuffer};
use tidemill_runtime::{Error, InputFile, Result};

/// No piece of metadata is this large, so a length beyond it is damage.
const READ_BYTES_MAX: usize = 64 << 20;

pub(super) struct Ranges {
    pub input: InputFile,
    pub file: File,
    /// Where addresses count from: HDF5 files may start with a block of something else.
    pub base: u64,
    /// The furthest that anything has tried to read.
    reached: AtomicU64,
}

impl Ranges {
    pub fn new(input: InputFile, file: File, base: u64) -> Self {
        Self { input, file, base, reached: 0.into() }
    }

    /// Runs a parser on this file, and words its failure.
    pub fn parse<T, E: std::fmt::Display>(
        &self,
        parser: impl FnOnce() -> Result<T, E>,
    ) -> Result<T> {
        let why = match catch_unwind(AssertUnwindSafe(parser)) {
            Ok(Ok(parsed)) => return Ok(parsed),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "its metadata makes no sense".into(),
        };
        self.input.require(self.reached.load(Relaxed))?;
        Err(Error::format(format_args!(
            "{} is truncated or damaged: {why}",
            self.input.path().display()
        )))
    }
}

impl Storage for Ranges {
    fn len(&self) -> u64 {
        self.input.size().saturating_sub(self.base)
    }

    fn read_range(&self, offset: u64, len: usize) -> hdf5_reader::error::Result<StorageBuffer> {
        if len > READ_BYTES_MAX {
            return Err(
                std::io::Error::other("a piece of its metadata is larger than 64 MiB").into()
            );
        }
        let offset = offset.saturating_add(self.base);
        self.reached.fetch_max(offset.saturating_add(len as u64), Relaxed);
        let mut bytes = vec![0; len];
        self.file.read_exact_at(&mut bytes, offset)?;
        Ok(StorageBuffer::from_vec(bytes))
    }
}
