//! A text file as a stream of UTF-8, whatever it is compressed with.

use std::borrow::Cow;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::{Deserialize, Serialize};
use tidemill_runtime::{Error, InputFile, Result};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Packing {
    /// It can be read from any offset.
    Plain,
    /// It is in another encoding than UTF-8.
    Encoded,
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

    /// What its compressor takes.
    pub fn packer_bytes(self) -> usize {
        if self == Self::Plain { 0 } else { 2 << 20 }
    }

    /// A block of an output. Compressed blocks are whole frames, which make a valid file end to end.
    pub fn pack(self, text: &[u8]) -> io::Result<Cow<'_, [u8]>> {
        Ok(match self {
            Self::Gzip => {
                let mut encoder =
                    flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
                encoder.write_all(text).and_then(|()| encoder.finish())?.into()
            }
            Self::Zstd => zstd::bulk::compress(text, 0)?.into(),
            Self::Plain | Self::Encoded => text.into(),
        })
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TextFile {
    pub input: InputFile,
    pub packing: Packing,
    /// The label of its encoding, if it was given one.
    encoding: Option<String>,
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
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Packing::Encoded,
            [b'P', b'K', 3, 4] => return refuse("a ZIP archive"),
            [0xfd, b'7', b'z', b'X'] => return refuse("compressed with xz"),
            _ => Packing::Plain,
        };
        Ok(Self { input, packing, encoding: None })
    }

    /// Says what the text is encoded in, unless it has a byte-order mark.
    pub fn encoded(self, label: &str) -> Result<Self> {
        if encoding_rs::Encoding::for_label(label.as_bytes()).is_none() {
            return Err(Error::invalid(format_args!(
                "there is no encoding `{label}`; try `windows-1252`"
            )));
        }
        let packing = if self.packing == Packing::Plain { Packing::Encoded } else { self.packing };
        Ok(Self { packing, encoding: Some(label.into()), ..self })
    }

    /// About how long its text is.
    pub fn text_bytes(&self) -> u64 {
        const COMPRESSION_RATIO: u64 = 5;
        let is_compressed = matches!(self.packing, Packing::Gzip | Packing::Zstd);
        self.input.size() * if is_compressed { COMPRESSION_RATIO } else { 1 }
    }

    /// The text from `offset` on, which is 0 unless the file is plain.
    pub fn open(&self, offset: u64) -> Result<Box<dyn Read>> {
        let mut file = self.input.open()?;
        let unpacked: Box<dyn Read> = match self.packing {
            Packing::Plain => {
                file.seek(SeekFrom::Start(offset)).map_err(|cause| self.failed(cause))?;
                return Ok(Box::new(file));
            }
            Packing::Encoded => Box::new(file),
            Packing::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(
                BufReader::with_capacity(64 << 10, file),
            )),
            Packing::Zstd => {
                Box::new(zstd::Decoder::new(file).map_err(|cause| self.failed(cause))?)
            }
        };
        let label = self.encoding.as_ref();
        let encoding = label.and_then(|label| encoding_rs::Encoding::for_label(label.as_bytes()));
        let mut decoder = DecodeReaderBytesBuilder::new();
        Ok(Box::new(
            decoder.encoding(encoding).bom_override(true).utf8_passthru(true).build(unpacked),
        ))
    }

    pub fn failed(&self, cause: io::Error) -> Error {
        let is_ours = cause.get_ref().is_some_and(|inner| inner.is::<Error>());
        match cause.raw_os_error().is_some() || is_ours {
            true => Error::io("read", self.input.path(), cause),
            false => Error::format(format_args!(
                "{} is truncated or damaged: {cause}",
                self.input.path().display()
            )),
        }
    }

    /// Calls `visit` with the text up to `offset`, in blocks.
    pub fn each_before(&self, offset: u64, mut visit: impl FnMut(&[u8])) -> Result<()> {
        let (mut text, mut block) = (self.open(0)?.take(offset), vec![0; 64 << 10]);
        while let len @ 1.. = text.read(&mut block).map_err(|cause| self.failed(cause))? {
            visit(&block[..len]);
        }
        Ok(())
    }

    /// The number of the line that has the byte at `offset` of the text. Lines are counted only for
    /// an error, since a task starts in the middle of a file.
    #[cold]
    pub fn line_at(&self, offset: u64) -> Result<u64> {
        let mut lines = LineCount::default();
        self.each_before(offset, |block| lines.pass(block))?;
        Ok(lines.line())
    }

    #[cold]
    pub fn bad_line(&self, offset: u64, why: impl std::fmt::Display) -> Error {
        let path = self.input.path().display();
        let error = |line| Error::format(format_args!("{path}, line {line}: {why}"));
        self.line_at(offset).map_or_else(|error| error, error)
    }
}

/// Counts line breaks: LF, CRLF and CR.
#[derive(Default)]
pub struct LineCount {
    breaks: u64,
    last: u8,
}

impl LineCount {
    pub fn pass(&mut self, text: &[u8]) {
        for at in memchr::memchr2_iter(b'\n', b'\r', text) {
            let before = at.checked_sub(1).map_or(self.last, |before| text[before]);
            self.breaks += u64::from(text[at] == b'\r' || before != b'\r');
        }
        self.last = text.last().copied().unwrap_or(self.last);
    }

    /// The number of the line that comes next.
    pub fn line(&self) -> u64 {
        self.breaks + 1
    }
}
