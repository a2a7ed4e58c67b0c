//! Gives the library the bytes of pages, by their places in a file.

use std::io::{BufReader, Read};

use bytes::Bytes;
use parquet::errors::{ParquetError, Result};
use parquet::file::reader::{ChunkReader, Length};
use rustix::buffer::spare_capacity;
use tidemill_runtime::Activity;
use tidemill_runtime::storage::Opened;

/// A place in an open file, which other columns read elsewhere.
pub struct At(pub Opened);

impl Read for At {
    fn read(&mut self, bytes: &mut [u8]) -> std::io::Result<usize> {
        Activity::Read.time(|| self.0.read(bytes))
    }
}

#[derive(Clone)]
pub struct Pages(pub Opened);

impl Length for Pages {
    fn len(&self) -> u64 {
        self.0.size()
    }
}

impl ChunkReader for Pages {
    type T = BufReader<At>;

    fn get_read(&self, start: u64) -> Result<Self::T> {
        const HEADER_BYTES: usize = 256;
        Ok(BufReader::with_capacity(HEADER_BYTES, At(self.0.at(start))))
    }

    fn get_bytes(&self, start: u64, len: usize) -> Result<Bytes> {
        let past_the_end = || ParquetError::EOF("a page lies past the end of the file".into());
        if start.saturating_add(len as u64) > self.0.size() {
            return Err(past_the_end());
        }
        let Some(file) = self.0.file() else {
            let mut bytes = vec![0; len];
            At(self.0.at(start)).read_exact(&mut bytes)?;
            return Ok(bytes.into());
        };
        let mut bytes = Vec::with_capacity(len);
        while bytes.len() < len {
            let at = start + bytes.len() as u64;
            match rustix::io::pread(file, spare_capacity(&mut bytes), at) {
                Ok(0) => return Err(past_the_end()),
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(cause) => return Err(std::io::Error::from(cause).into()),
            }
        }
        bytes.truncate(len);
        Ok(bytes.into())
    }
}
