//! Gives the library the bytes of pages, by their places in a file.

use std::fs::File;
use std::io::{BufReader, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use parquet::errors::{ParquetError, Result};
use parquet::file::reader::{ChunkReader, Length};
use rustix::buffer::spare_capacity;

/// A place in an open file, which other columns read elsewhere.
pub struct At(pub Arc<File>, pub u64);

impl Read for At {
    fn read(&mut self, bytes: &mut [u8]) -> std::io::Result<usize> {
        tidemill_runtime::Activity::Read
            .time(|| self.0.read_at(bytes, self.1))
            .inspect(|&len| self.1 += len as u64)
    }
}

/// A file and its size.
#[derive(Clone)]
pub struct Pages(pub Arc<File>, pub u64);

impl Length for Pages {
    fn len(&self) -> u64 {
        self.1
    }
}

impl ChunkReader for Pages {
    type T = BufReader<At>;

    fn get_read(&self, start: u64) -> Result<Self::T> {
        const HEADER_BYTES: usize = 256;
        Ok(BufReader::with_capacity(HEADER_BYTES, At(self.0.clone(), start)))
    }

    fn get_bytes(&self, start: u64, len: usize) -> Result<Bytes> {
        let past_the_end = || ParquetError::EOF("a page lies past the end of the file".into());
        if start.saturating_add(len as u64) > self.1 {
            return Err(past_the_end());
        }
        let mut bytes = Vec::with_capacity(len);
        while bytes.len() < len {
            let at = start + bytes.len() as u64;
            match rustix::io::pread(&*self.0, spare_capacity(&mut bytes), at) {
                Ok(0) => return Err(past_the_end()),
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(cause) => return Err(std::io::Error::from(cause).into()),
            }
        }
        bytes.truncate(len);
        Ok(bytes.into())
    }
}
