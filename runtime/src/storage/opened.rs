//! A file or an object that is open for reading.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::objects::Download;

/// An open [`InputFile`](crate::InputFile). Each clone has a position of its own.
#[derive(Debug, Clone)]
pub struct Opened {
    source: Arc<Source>,
    len: u64,
    position: u64,
}

#[derive(Debug)]
enum Source {
    File(File),
    Object(Download),
}

impl Opened {
    pub(crate) fn of_file(file: File, len: u64) -> Self {
        Self { source: Arc::new(Source::File(file)), len, position: 0 }
    }

    pub(crate) fn of_object(object: Download, len: u64) -> Self {
        Self { source: Arc::new(Source::Object(object)), len, position: 0 }
    }

    /// The file, if it is one of this machine's.
    pub fn file(&self) -> Option<&File> {
        if let Source::File(file) = &*self.source { Some(file) } else { None }
    }

    /// A clone at another position.
    #[must_use]
    pub fn at(&self, position: u64) -> Self {
        Self { position, ..self.clone() }
    }

    /// Its size when it was opened.
    pub fn size(&self) -> u64 {
        self.len
    }

    /// Fills `bytes` from `offset`.
    ///
    /// # Errors
    /// If it ends too soon, or cannot be read.
    pub fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        match self.file() {
            Some(file) => file.read_exact_at(bytes, offset),
            None => self.at(offset).read_exact(bytes),
        }
    }
}

impl Read for Opened {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = match &*self.source {
            Source::File(file) => file.read_at(bytes, self.position),
            Source::Object(object) => object.read_at(bytes, self.position),
        }?;
        self.position += len as u64;
        Ok(len)
    }
}

impl Seek for Opened {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(by) => self.len.checked_add_signed(by),
            SeekFrom::Current(by) => self.position.checked_add_signed(by),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
