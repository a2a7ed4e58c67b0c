//! A file as the NetCDF and HDF5 parsers read it: by range, never mapped.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hdf5_reader::storage::{Storage, StorageBuffer};
use tidemill_runtime::storage::Opened;
use tidemill_runtime::{Error, InputFile, Result};

/// No piece of metadata is this large, so a length beyond it is damage.
const READ_BYTES_MAX: usize = 64 << 20;

pub(super) struct Ranges {
    pub input: InputFile,
    pub file: Opened,
    /// Where addresses count from: HDF5 files may start with a block of something else.
    pub base: u64,
    /// The furthest that anything has tried to read.
    reached: AtomicU64,
    /// A failure to read, which is no damage, although the parsers would report it as that.
    failure: OnceLock<Error>,
}

impl Ranges {
    pub fn new(input: InputFile, file: Opened, base: u64) -> Self {
        Self { input, file, base, reached: 0.into(), failure: OnceLock::new() }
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
        self.failure.get().cloned().map_or(Ok(()), Err)?;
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
        let failed = |error: Error| {
            if error.kind() != tidemill_runtime::ErrorKind::Format {
                self.failure.get_or_init(|| error.clone());
            }
            std::io::Error::other(error)
        };
        self.input.read_at(&self.file, &mut bytes, offset).map_err(failed)?;
        Ok(StorageBuffer::from_vec(bytes))
    }
}
