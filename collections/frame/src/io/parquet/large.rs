//! The headers of pages, and the pages that are too large to hold, which are read as streams. Writers make them of long strings, and
//! some of whole chunks.

use std::io::{self, BufReader, Read};
use std::ops::Range;

use parquet::basic::{Compression, Type};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::ChunkReader;
use tidemill_runtime::spill::{ChunkRef, Content};

use super::pages::{At, Pages};
use super::snappy;
use super::thrift::{I32, STRUCT, Walker};
use super::values::{Kind, Values};
use crate::exec::Cx;
use crate::fault::{Res, refuse};

/// A decompressor's window and buffers.
const STREAM_BYTES: usize = 3 << 20;
/// A dictionary of shorter strings than this is too slow to read from disk.
const STASHED_VALUE_BYTES_MIN: usize = 1 << 10;
// Types of pages, and encodings.
const DICTIONARY: i64 = 2;
const SECOND_VERSION: i64 = 3;
const PLAIN: i64 = 0;
const RLE: i64 = 3;

pub struct Header {
    /// The fields of the header and of the struct in it, by their ids.
    outer: [Option<i64>; 5],
    inner: [Option<i64>; 8],
    /// Where the page's bytes are.
    pub stored: Range<u64>,
    size: usize,
}

impl Header {
    pub fn read(pages: &Pages, at: u64) -> Option<Self> {
        let (mut walker, mut outer, mut inner) =
            (Walker::new(pages.get_read(at).ok()?, at), [None; 5], [None; 8]);
        walker.fields(|walker, id, of| match (id, of) {
            (1..=4, I32) => walker.integer().map(|value| outer[id as usize] = Some(value)),
            (5 | 7 | 8, STRUCT) => walker.fields(|walker, id, of| {
                let value = match of {
                    I32 => Some(walker.integer()?),
                    _ => walker.skip(of, 2).map(|()| (of < 3).then_some((of == 1).into()))?,
                };
                inner.get_mut(id as usize).into_iter().for_each(|field| *field = value);
                Some(())
            }),
            _ => walker.skip(of, 1),
        })?;
        let [size, len] = [outer[2], outer[3]].map(|field| u32::try_from(field?).ok());
        Some(Self {
            outer,
            inner,
            stored: walker.place()..walker.place() + u64::from(len?),
            size: size? as usize,
        })
    }

    pub fn is_dictionary(&self) -> bool {
        self.outer[1] == Some(DICTIONARY)
    }

    pub fn values(&self) -> usize {
        self.inner[1].unwrap_or(0).clamp(0, u32::MAX.into()) as usize
    }

    /// Whether it is read as a stream when no page may have more than `most` bytes.
    pub fn is_streamed(&self, chunk: &ColumnChunkMetaData, most: usize) -> bool {
        use Compression::{GZIP, SNAPPY, UNCOMPRESSED, ZSTD};
        let is_plain = match self.outer[1] {
            Some(DICTIONARY) => {
                chunk.column_type() == Type::BYTE_ARRAY
                    && self.size >= STASHED_VALUE_BYTES_MIN * self.values()
            }
            Some(SECOND_VERSION) => self.inner[4] == Some(PLAIN),
            _ => {
                self.inner[2] == Some(PLAIN)
                    && (self.inner[3] == Some(RLE) || chunk.column_descr().max_def_level() == 0)
            }
        };
        self.size > most
            && is_plain
            && matches!(chunk.compression(), UNCOMPRESSED | SNAPPY | GZIP(_) | ZSTD(_))
    }

    /// The page's null marks, if it has any, and its values.
    pub fn open(
        &self,
        pages: &Pages,
        chunk: &ColumnChunkMetaData,
    ) -> io::Result<(Option<Vec<u8>>, Stream)> {
        let raw = || {
            BufReader::with_capacity(
                64 << 10,
                At(pages.0.at(self.stored.start)).take(self.stored.end - self.stored.start),
            )
        };
        if let Some(expected) = self.outer[4] {
            let mut checked = flate2::CrcReader::new(raw());
            io::copy(&mut checked, &mut io::sink())?;
            if checked.crc().sum() != expected as u32 {
                return Err(io::Error::other("a page fails its checksum"));
            }
        }
        let (mut raw, is_second) = (raw(), self.outer[1] == Some(SECOND_VERSION));
        let (has_marks, mut marks) =
            (chunk.column_descr().max_def_level() > 0 && !self.is_dictionary(), Vec::new());
        if is_second {
            append(&mut raw, self.inner[6].unwrap_or(0) as u32 as usize, &mut Vec::new())?;
            append(&mut raw, self.inner[5].unwrap_or(0) as u32 as usize, &mut marks)?;
        }
        let values: Box<dyn Read> = match chunk.compression() {
            _ if is_second && self.inner[7] == Some(0) => Box::new(raw),
            Compression::SNAPPY => Box::new(snappy::Stream::new(raw)?),
            Compression::GZIP(_) => Box::new(flate2::bufread::MultiGzDecoder::new(raw)),
            Compression::ZSTD(_) => Box::new(zstd::Decoder::with_buffer(raw)?),
            _ => Box::new(raw),
        };
        let mut stream = Stream(BufReader::new(values.take(self.size as u64)));
        if has_marks && !is_second {
            stream.string(&mut marks)?;
            marks.drain(..4);
        }
        Ok((has_marks.then_some(marks), stream))
    }
}

/// The most that reading a chunk holds at once: the dictionary, a page, and the next as it is
/// decompressed. A page of more than `most` bytes is streamed if it can be.
pub fn measure(pages: &Pages, chunk: &ColumnChunkMetaData, most: usize) -> Option<usize> {
    let ((mut at, len), mut dictionary, mut last) = (chunk.byte_range(), 0, 0);
    let (end, mut peak) = (at + len, 0);
    while at < end {
        let header = Header::read(pages, at)?;
        let (size, stored) = match header.is_streamed(chunk, most) {
            true => (STREAM_BYTES + header.values() / 4, 0),
            false => (header.size, (header.stored.end - header.stored.start) as usize),
        };
        peak = peak.max(dictionary + last + size + stored);
        (dictionary, last) = if header.is_dictionary() { (size, 0) } else { (dictionary, size) };
        at = header.stored.end;
    }
    Some(peak)
}

pub fn unreadable(cause: io::Error) -> crate::fault::Fault {
    tidemill_runtime::Error::invalid(cause.to_string()).into()
}

fn append(from: &mut impl Read, len: usize, to: &mut Vec<u8>) -> io::Result<()> {
    if from.take(len as u64).read_to_end(to)? < len {
        return Err(io::Error::other("a page ends early"));
    }
    Ok(())
}

/// Plain values that have yet to be read.
pub struct Stream(BufReader<io::Take<Box<dyn Read>>>);

impl Stream {
    /// Appends a string after its length.
    fn string(&mut self, to: &mut Vec<u8>) -> io::Result<()> {
        append(&mut self.0, 4, to)?;
        let len = u32::from_le_bytes(*to.last_chunk().expect("it was read"));
        append(&mut self.0, len as usize, to)
    }

    pub fn values(&mut self, kind: Kind, count: usize) -> Res<Values> {
        let mut bytes = Vec::new();
        match kind.width() {
            Some(width) => append(&mut self.0, width * count, &mut bytes),
            None => (0..count).try_for_each(|_| self.string(&mut bytes)),
        }
        .map_err(unreadable)?;
        Values::new(kind, bytes.into(), count)
    }

    /// Puts aside the strings of a dictionary.
    pub fn stash(mut self, cx: Cx<'_>, count: usize) -> Res<Stashed> {
        let (mut stashed, mut bytes) =
            (Stashed { chunks: Vec::new(), places: Vec::new() }, Vec::new());
        for left in (0..count).rev() {
            let start = bytes.len();
            self.string(&mut bytes).map_err(unreadable)?;
            stashed.places.push((stashed.chunks.len(), start..bytes.len()));
            if left == 0 || bytes.len() >= cx.sizes.batch() {
                cx.task.yield_now()?;
                let mut buffer = cx.task.buffer("dictionary", bytes.len())?;
                buffer.copy_from_slice(&bytes);
                stashed.chunks.push(cx.task.stash(Content::Bytes(buffer))?);
                bytes.clear();
            }
        }
        Ok(stashed)
    }
}

/// A dictionary of long strings, in chunks that may be spilled.
pub struct Stashed {
    chunks: Vec<ChunkRef>,
    places: Vec<(usize, Range<usize>)>,
}

impl Stashed {
    /// The values that `codes` stand for, whose places among those then replace them.
    pub fn values(&self, cx: Cx<'_>, kind: Kind, codes: &mut [u32]) -> Res<Values> {
        let (mut distinct, mut bytes) = (codes.to_vec(), Vec::new());
        distinct.sort_unstable();
        distinct.dedup();
        for &code in &distinct {
            let Some((chunk, place)) = self.places.get(code as usize) else {
                refuse!("a code is not in its dictionary")
            };
            bytes
                .extend_from_slice(cx.task.pin_range(&self.chunks[*chunk], place.clone())?.bytes());
        }
        codes
            .iter_mut()
            .for_each(|code| *code = distinct.partition_point(|other| other < code) as u32);
        Values::new(kind, bytes.into(), distinct.len())
    }
}
