//! Reads a column that is not nested. Pages are decoded only if some of their rows are asked for, and
//! values are copied only for the rows that are kept.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use bytes::Bytes;
use parquet::basic::{Compression, Encoding, Type};
use parquet::column::page::{Page, PageReader};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;

use super::large::{Header, Stashed, Stream, unreadable};
use super::pages::Pages;
use super::runs::{Runs, SLACK, push_varint};
use super::snappy;
use super::values::{Cells, Kind, NULL, Values};
use crate::exec::Cx;
use crate::fault::{Fault, Res, refuse};

/// The values of a page.
enum Body {
    Coded(Runs),
    /// With how many have been read.
    Plain(Rc<Values>, usize),
    Streamed(Stream),
}

pub struct Column<'a> {
    cx: Cx<'a>,
    file: Arc<Pages>,
    chunk: ColumnChunkMetaData,
    /// Where the next page starts. `pages` keeps step with it.
    next: u64,
    pages: SerializedPageReader<Pages>,
    kind: Kind,
    of: DataType,
    /// Whether the pages come still compressed with Snappy, and whether they are of 64-bit integers.
    snappy: Option<bool>,
    is_nullable: bool,
    dictionary: Option<Rc<Values>>,
    stashed: Option<Stashed>,
    /// The rows of the present page that have not been read.
    ahead: Range<usize>,
    marks: Option<Runs>,
    body: Body,
    /// The rows that `cells` has.
    held: Range<usize>,
    cells: Cells,
    scratch: [Vec<u32>; 2],
}

fn damaged() -> Fault {
    tidemill_runtime::Error::invalid("a page does not hold the values that it says").into()
}

impl<'a> Column<'a> {
    /// `None` if the column is left to the library.
    pub fn open(
        cx: Cx<'a>,
        pages: &Arc<Pages>,
        chunk: &ColumnChunkMetaData,
        of: &DataType,
    ) -> Res<Option<Self>> {
        let Some(kind) = Kind::of(chunk, of) else { return Ok(None) };
        let snappy = (chunk.compression() == Compression::SNAPPY)
            .then(|| chunk.column_type() == Type::INT64);
        let codec = if snappy.is_some() { Compression::UNCOMPRESSED } else { chunk.compression() };
        let raw = chunk.clone().into_builder().set_compression(codec).build()?;
        Ok(Some(Self {
            cx,
            file: pages.clone(),
            chunk: chunk.clone(),
            next: chunk.byte_range().0,
            stashed: None,
            pages: SerializedPageReader::new(
                pages.clone(),
                &raw,
                chunk.num_values() as usize,
                None,
            )?,
            kind,
            of: of.clone(),
            snappy,
            is_nullable: chunk.column_descr().max_def_level() > 0,
            dictionary: None,
            ahead: 0..0,
            marks: None,
            body: Body::Coded(Runs::default()),
            held: 0..0,
            cells: Cells::default(),
            scratch: Default::default(),
        }))
    }

    fn unpacked(&self, bytes: Bytes, encoding: Encoding) -> Res<Bytes> {
        let Some(has_words) = self.snappy.filter(|_| !bytes.is_empty()) else { return Ok(bytes) };
        let is_plain = encoding == Encoding::PLAIN;
        Ok(snappy::decompress(&bytes, has_words && is_plain)?.into())
    }

    /// Takes the null marks off the front of a page of the first version.
    fn split_marks(bytes: &mut Bytes, encoding: Encoding, rows: usize) -> Option<Bytes> {
        if encoding == Encoding::RLE {
            let end = 4 + u32::from_le_bytes(*bytes.first_chunk()?) as usize;
            return (end <= bytes.len()).then(|| bytes.split_to(end).slice(4..));
        }
        // The oldest files have one packed run, with no header and the first row in the highest bit.
        let (len, mut run) = (rows.div_ceil(8), Vec::new());
        push_varint(&mut run, 2 * len as u64 + 1);
        run.extend(
            (len <= bytes.len())
                .then(|| bytes.split_to(len))?
                .iter()
                .map(|byte| byte.reverse_bits()),
        );
        Some(run.into())
    }

    /// Moves on by a page, which it decodes unless it ends before the row `wanted`.
    fn turn_page(&mut self, wanted: usize) -> Res {
        let start = self.ahead.end;
        let (first, len) = self.chunk.byte_range();
        let header =
            Header::read(&self.file, self.next).filter(|header| header.stored.end <= first + len);
        let header = header.ok_or_else(damaged)?;
        self.next = header.stored.end;
        if let rows = header.values()
            && !header.is_dictionary()
            && start + rows <= wanted
        {
            self.ahead = start + rows..start + rows;
            return Ok(self.pages.skip_next_page()?);
        }
        self.ahead.start = start;
        if header.is_streamed(&self.chunk, self.cx.sizes.page()) {
            let (marks, stream) = header.open(&self.file, &self.chunk).map_err(unreadable)?;
            if header.is_dictionary() {
                self.stashed = Some(stream.stash(self.cx, header.values())?);
            } else {
                self.marks = marks.and_then(|marks| Runs::new(marks.into(), 1));
                (self.ahead.end, self.body) = (start + header.values(), Body::Streamed(stream));
            }
            return Ok(self.pages.skip_next_page()?);
        }
        let (rows, encoding, marks, bytes) = match self
            .pages
            .get_next_page()?
            .ok_or_else(damaged)?
        {
            Page::DictionaryPage { buf, num_values, .. } => {
                let bytes = self.unpacked(buf, Encoding::PLAIN)?;
                self.dictionary =
                    Some(Rc::new(Values::new(self.kind, bytes, num_values as usize)?));
                return Ok(());
            }
            Page::DataPage { buf, num_values, encoding, def_level_encoding, .. } => {
                let (mut bytes, rows) = (self.unpacked(buf, encoding)?, num_values as usize);
                let marks = self
                    .is_nullable
                    .then(|| Self::split_marks(&mut bytes, def_level_encoding, rows));
                (rows, encoding, marks.map(|marks| marks.ok_or_else(damaged)).transpose()?, bytes)
            }
            Page::DataPageV2 {
                mut buf,
                num_values,
                encoding,
                def_levels_byte_len,
                rep_levels_byte_len,
                is_compressed,
                ..
            } => {
                let start = rep_levels_byte_len as usize;
                let end =
                    Some(start + def_levels_byte_len as usize).filter(|&end| end <= buf.len());
                let marks = buf.split_to(end.ok_or_else(damaged)?).slice(start..);
                let bytes = if is_compressed { self.unpacked(buf, encoding)? } else { buf };
                (num_values as usize, encoding, self.is_nullable.then_some(marks), bytes)
            }
        };
        (self.ahead.end, self.marks) = (start + rows, marks.and_then(|marks| Runs::new(marks, 1)));
        self.body = match encoding {
            Encoding::PLAIN => Body::Plain(Rc::new(Values::new(self.kind, bytes, rows)?), 0),
            Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY => {
                Body::Coded(match bytes.first() {
                    Some(&width) => Runs::new(bytes.slice(1..), width).ok_or_else(damaged)?,
                    None => Runs::default(),
                })
            }
            other => refuse!("a page is in {other}, which its column does not list"),
        };
        Ok(())
    }

    /// Puts so many rows of the page into the cells, from the place `at`.
    fn decode(&mut self, at: usize, rows: usize) -> Res {
        let ([marks, dense], codes) = (&mut self.scratch, &mut self.cells.codes);
        codes.resize(codes.len().max(at + rows + SLACK), 0);
        let mut count = rows;
        if let Some(runs) = &mut self.marks
            && !runs.skip_if_all(1, rows).ok_or_else(damaged)?
        {
            marks.resize(rows + SLACK, 0);
            runs.read(marks).ok_or_else(damaged)?;
            count = marks[..rows].iter().filter(|&&mark| mark == 1).count();
            dense.resize(count + SLACK, 0);
        }
        let own = if count < rows { &mut dense[..] } else { &mut codes[at..at + rows + SLACK] };
        let number = |own: &mut [u32], first: usize| {
            own.iter_mut().enumerate().for_each(|(at, code)| *code = (first + at) as u32)
        };
        let values = match &mut self.body {
            Body::Coded(runs) => {
                runs.read(own).ok_or_else(damaged)?;
                let greatest = tidemill_array::simd::run(
                    #[inline(always)]
                    || own[..count].iter().fold(0, |most, &code| most.max(code)),
                );
                match &self.stashed {
                    Some(stashed) => {
                        Rc::new(stashed.values(self.cx, self.kind, &mut own[..count])?)
                    }
                    None => self
                        .dictionary
                        .clone()
                        .filter(|all| count == 0 || (greatest as usize) < all.len)
                        .ok_or_else(damaged)?,
                }
            }
            Body::Plain(values, read) if *read + count > values.len => return Err(damaged()),
            Body::Plain(values, read) => {
                number(own, std::mem::replace(read, *read + count));
                values.clone()
            }
            Body::Streamed(stream) => {
                number(own, 0);
                Rc::new(stream.values(self.kind, count)?)
            }
        };
        if count < rows {
            let mut next = 0;
            for (code, &mark) in codes[at..at + rows].iter_mut().zip(&*marks) {
                *code = std::hint::select_unpredictable(mark == 1, dense[next], NULL);
                next += usize::from(mark == 1);
            }
            self.cells.has_nulls = true;
        }
        match self.cells.parts.last_mut() {
            Some((last, end)) if Rc::ptr_eq(last, &values) => *end = at + rows,
            _ => self.cells.parts.push((values, at + rows)),
        }
        self.ahead.start += rows;
        Ok(())
    }

    /// Holds `rows`, which are those that it holds or come after them.
    fn hold(&mut self, rows: &Range<usize>) -> Res {
        if self.held == *rows {
            return Ok(());
        }
        while self.ahead.start < rows.start {
            match (rows.start - self.ahead.start).min(rows.len()) {
                _ if self.ahead.end <= rows.start => self.turn_page(rows.start)?,
                skipped => self.decode(0, skipped)?,
            }
            self.cells.parts.clear();
            self.cx.task.yield_now()?;
        }
        self.cells.parts.clear();
        self.cells.has_nulls = false;
        while self.ahead.start < rows.end {
            match self.ahead.end.min(rows.end) - self.ahead.start {
                0 => self.turn_page(self.ahead.start)?,
                len => self.decode(self.ahead.start - rows.start, len)?,
            }
        }
        self.cells.codes.truncate(rows.len());
        self.held = rows.clone();
        Ok(())
    }

    /// All of `rows`, or those `picked` from among them.
    pub fn array(&mut self, rows: &Range<usize>, picked: Option<&[u32]>) -> Res<ArrayRef> {
        self.hold(rows)?;
        self.cells.array(self.kind, &self.of, picked)
    }

    /// The places of `rows` in the dictionary, if all are in it and it has at most `most` values.
    pub fn codes(&mut self, rows: &Range<usize>, most: usize) -> Res<Option<&[u32]>> {
        self.hold(rows)?;
        Ok(match (&self.cells.parts[..], &self.dictionary) {
            ([(only, _)], Some(all)) if Rc::ptr_eq(only, all) && all.len <= most => {
                Some(&self.cells.codes)
            }
            _ => None,
        })
    }

    /// The dictionary that [`codes`](Self::codes) are for, and then a null.
    pub fn dictionary(&self) -> Res<ArrayRef> {
        let all = self.dictionary.clone().expect("there are codes");
        let codes = Vec::from_iter((0..all.len as u32).chain([NULL]));
        Cells { parts: vec![(all, codes.len())], codes, has_nulls: true }
            .array(self.kind, &self.of, None)
    }

    /// About what it holds now.
    pub fn memory(&self) -> usize {
        let page = if let Body::Plain(values, _) = &self.body { values.memory() } else { 0 };
        page + self.dictionary.as_ref().map_or(0, |values| values.memory())
    }
}
