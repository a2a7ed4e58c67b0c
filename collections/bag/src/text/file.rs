//! A text file as a stream of UTF-8, whatever it is compressed with.

use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::{Deserialize, Serialize};
use tidemill_runtime::{Error, InputFile, Result};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Packing {
    /// It can be read from any offset.
    Plain,
    Utf16,
    Gzip,
    Zstd,
}

impl Packing {
    /// What an output's name asks for.
    pub fn of_name(path: &Path) -> Self {
        match path.extension().and_then(|extension| extension.to_str()) {
            Some("gz") => Self::Gzip,
            Some("zst" | "zstd") => Self::Zstd,
            _ => Self::Plain,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct TextFile {
    pub input: InputFile,
    pub packing: Packing,
}

impl TextFile {
    pub fn new(input: InputFile) -> Result<Self> {
        let mut start = vec![0; input.size().min(4) as usize];
        input.read_at(&input.open()?, &mut start, 0)?;
        let refuse = |what| {
            Err(Error::format(format_args!(
                "{} is {what}; unpack it first",
                input.path().display()
            )))
        };
        let packing = match start[..] {
            [0x1f, 0x8b, ..] => Packing::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Packing::Zstd,
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Packing::Utf16,
            [b'P', b'K', 3, 4] => return refuse("a ZIP archive"),
            [0xfd, b'7', b'z', b'X'] => return refuse("compressed with xz"),
            _ => Packing::Plain,
        };
        Ok(Self { input, packing })
    }

    /// The text from `offset` on, which is 0 unless the file is plain.
    pub fn open(&self, offset: u64) -> Result<Box<dyn Read>> {
        let mut file = self.input.open()?;
        let unpacked: Box<dyn Read> = match self.packing {
            Packing::Plain => {
                file.seek(SeekFrom::Start(offset)).map_err(|cause| self.failed(cause))?;
                return Ok(Box::new(file));
            }
            Packing::Utf16 => Box::new(file),
            Packing::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(
                BufReader::with_capacity(64 << 10, file),
            )),
            Packing::Zstd => {
                Box::new(zstd::Decoder::new(file).map_err(|cause| self.failed(cause))?)
            }
        };
        Ok(Box::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).build(unpacked)))
    }

    pub fn failed(&self, cause: io::Error) -> Error {
        match cause.raw_os_error() {
            Some(_) => Error::io("read", self.input.path(), cause),
            None => Error::format(format_args!(
                "{} is truncated or damaged: {cause}",
                self.input.path().display()
            )),
        }
    }

    /// The error for the line that has the byte at `offset` of the text. Lines are counted only now,
    /// since a task starts in the middle of a file.
    #[cold]
    pub fn bad_line(&self, offset: u64, why: impl std::fmt::Display) -> Error {
        let count = || {
            let (mut text, mut block) = (self.open(0)?.take(offset), vec![0; 64 << 10]);
            let (mut line, mut previous) = (1u64, 0);
            while let len @ 1.. = text.read(&mut block).map_err(|cause| self.failed(cause))? {
                for &byte in &block[..len] {
                    line += u64::from(byte == b'\r' || (byte == b'\n' && previous != b'\r'));
                    previous = byte;
                }
            }
            Ok(Error::format(format_args!("{}, line {line}: {why}", self.input.path().display())))
        };
        count().unwrap_or_else(|error: Error| error)
    }
}
