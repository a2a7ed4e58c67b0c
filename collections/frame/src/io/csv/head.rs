//! What the start and the end of a file show: its delimiter, its header, and where its rows are.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use tidemill_bag::plumbing::{LineCount, Packing, TextFile};
use tidemill_runtime::Error;

use super::kinds::{Kind, Reading, Readings, is_missing};
use super::tokens::{Row, Syntax, Tokens, is_break};
use super::{CsvOptions, Malformed};
use crate::fault::Res;
use crate::io::COLUMNS_MAX;
use crate::io::text::sample;

const SAMPLE_BYTES: usize = 32 << 10;
/// How many rows decide on the delimiter, and how many a title may have.
const OPENING_ROWS: usize = 48;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

#[derive(Serialize, Deserialize)]
pub struct Head {
    pub syntax: Syntax,
    /// Empty where the header has none. A file without any rows has no columns.
    pub names: Vec<String>,
    /// The header as it is written.
    pub header: Vec<u8>,
    /// Where the header ends, and where the last row that says anything does.
    pub rows: std::ops::Range<u64>,
    /// The cells of the first rows.
    pub sample: Vec<Vec<String>>,
    pub row_bytes: f64,
    /// Where the row under the header starts, if it has words above columns of numbers, as units are.
    pub units: Option<u64>,
    /// Whether the first column has no words, so that `Total` in it is no value.
    pub starts_without_words: bool,
}

/// Whether a first cell says that its row sums up the others.
pub fn is_total(cell: &str) -> bool {
    let cell = cell.trim_end_matches(':').trim();
    ["total", "totals", "subtotal", "grand total", "sum"]
        .iter()
        .any(|word| word.eq_ignore_ascii_case(cell))
}

struct Opening {
    syntax: Syntax,
    tokens: Tokens,
    rows: Vec<Row>,
    /// The commonest number of fields, and how many rows have it.
    usual: (usize, usize),
}

impl Opening {
    fn new(text: &[u8], syntax: Syntax) -> Self {
        let mut tokens = Tokens::default();
        tokens.scan(text, syntax, false);
        let rows = Vec::from_iter(
            tokens.rows(text).filter(|row| !text[row.start..row.end].trim_ascii().is_empty()),
        );
        let mut counts = HashMap::<usize, usize>::new();
        let clean = rows
            .iter()
            .take(OPENING_ROWS)
            .filter(|row| tokens.junk_in(**row, text, syntax).is_none());
        clean.for_each(|row| *counts.entry(row.fields).or_default() += 1);
        let usual =
            counts.into_iter().max_by_key(|&(fields, rows)| (rows, fields)).unwrap_or((0, 0));
        Self { syntax, tokens, rows, usual }
    }

    fn cells(&self, text: &[u8], row: Row) -> Vec<String> {
        let cell = |field: std::ops::Range<usize>| {
            String::from_utf8_lossy(&self.syntax.unquote(&text[field]).0).trim().to_owned()
        };
        self.tokens.all_fields(row).into_iter().map(cell).collect()
    }

    /// The first row that is not a title: one that fills few of the columns, above a row of names.
    fn header(&self, text: &[u8]) -> usize {
        let width = self.usual.0;
        let filled =
            |row: &Row| self.cells(text, *row).iter().filter(|cell| !cell.is_empty()).count();
        let fullest = self.rows.iter().take(OPENING_ROWS).map(filled).max().unwrap_or(0);
        let is_title = |row: &&Row| match row.fields == width {
            // One name of two may be a header that leaves its index unnamed.
            true => {
                filled(row) == 0
                    || (filled(row) == 1 && fullest > 1 && !self.cells(text, **row)[0].is_empty())
            }
            false => {
                row.fields < width && (filled(row) <= (width / 2).max(1) || text[row.start] == b'#')
            }
        };
        let at = self.rows.iter().take(OPENING_ROWS).take_while(is_title).count();
        let has_names = |row: &Row| {
            row.fields == width
                && self.cells(text, *row).iter().all(|cell| !is_fractional(cell))
                && self.cells(text, *row).iter().any(|cell| is_word(cell))
        };
        let is_data = at == 1
            && self.rows[0].fields == width
            && width == 2
            && self
                .rows
                .get(1)
                .is_some_and(|row| !self.cells(text, *row).iter().all(|cell| is_word(cell)));
        if let [groups, names, values, ..] = &self.rows[at.min(self.rows.len())..]
            && groups.fields == width
            && filled(groups) <= width / 2
            && self.cells(text, *names).iter().filter(|cell| is_word(cell)).count() == width
            && self.cells(text, *values).iter().any(|cell| !is_missing(cell) && !is_word(cell))
        {
            // A row that names groups of columns, above their own names.
            return at + 1;
        }
        if self.rows.get(at).is_some_and(has_names) && !is_data { at } else { 0 }
    }

    /// Larger for a likelier delimiter.
    fn merit(&self, text: &[u8]) -> (bool, usize, usize) {
        let (width, rows) = self.usual;
        let Some(header) = self.rows.get(self.header(text)).filter(|_| width > 1) else {
            return (false, 0, 0);
        };
        // A header that this splits and the rows do not agree with is still a sign of the delimiter.
        (
            header.fields == width,
            if header.fields > 1 { rows * 8 / self.rows.len().min(OPENING_ROWS) } else { 0 },
            header.fields,
        )
    }
}

fn readings(cell: &str) -> Readings {
    Readings::ALL.reading(cell, false)
}

fn is_word(cell: &str) -> bool {
    let is_read = |kind| {
        (0..3).any(|spelling| Reading { kind, spelling, is_declared: false }.parse(cell).is_some())
    };
    !is_missing(cell)
        && ![Kind::Float, Kind::Wide, Kind::Time, Kind::Zoned, Kind::Bool].into_iter().any(is_read)
}

/// Whether the first row has only words, and several of them above columns that have none.
fn has_units(rows: &[Vec<String>]) -> bool {
    let [first, rest @ ..] = rows else { return false };
    let is_unit = |&column: &usize| {
        let below = || rest.iter().map(|row| &row[column]).filter(|cell| !is_missing(cell));
        !first[column].is_empty() && below().count() >= 3 && !below().any(|cell| is_word(cell))
    };
    first.iter().all(|cell| cell.is_empty() || is_word(cell))
        && (0..first.len()).filter(is_unit).count() >= 2
}

fn is_fractional(cell: &str) -> bool {
    let own = readings(cell);
    cell.contains(['.', ',']) && (0..3).any(|spelling| own.has(Kind::Float, spelling))
}

/// Where the last line of `text` that has more than delimiters and spaces ends.
pub fn content_end(text: &[u8], delimiter: u8) -> Option<usize> {
    const END_OF_FILE: u8 = 0x1a;
    let last = text.iter().rposition(|&byte| {
        !(is_break(byte) || byte == delimiter || byte == b' ' || byte == END_OF_FILE)
    })?;
    Some(
        text[last..]
            .iter()
            .position(|&byte| is_break(byte) || byte == END_OF_FILE)
            .map_or(text.len(), |end| last + end),
    )
}

fn rows_end(file: &TextFile, delimiter: u8) -> Res<u64> {
    let mut len = 4 << 10;
    while file.packing == Packing::Plain && len <= 64 << 20 {
        let start = file.input.size().saturating_sub(len as u64);
        match content_end(&sample(file, start, len)?, delimiter) {
            Some(end) => return Ok(start + end as u64),
            None if start == 0 => return Ok(0),
            None => len *= 8,
        }
    }
    Ok(u64::MAX)
}

/// How much of `text` comes before the table for certain, and the delimiter that it names.
fn preamble(text: &[u8], skip_lines: usize) -> (usize, Option<u8>) {
    let mut start = if text.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
    let mut lines = LineCount::default();
    while lines.line() <= skip_lines as u64 && start < text.len() {
        lines.pass(&text[start..=start]);
        start += 1;
    }
    match text[start..] {
        [b's', b'e', b'p', b'=', delimiter, end, ..] if is_break(end) => {
            (start + 5, Some(delimiter))
        }
        _ => (start, None),
    }
}

impl Head {
    pub fn read(file: &TextFile, options: &CsvOptions, sample_rows: usize) -> Res<Self> {
        let mut len = SAMPLE_BYTES;
        loop {
            let mut text = sample(file, 0, len)?;
            let (is_whole, is_last) =
                (text.len() < len, text.len() < len || len > 2 * options.row_bytes_max);
            if text.starts_with(b"PAR1")
                || text.starts_with(b"\xd0\xcf\x11\xe0")
                || text.iter().take(256).any(|&byte| byte == 0)
            {
                let path = file.input.path().display();
                return Err(Error::format(format_args!("{path} is not CSV text; if it is UTF-16 without a byte-order mark, set `encoding` to `utf-16le`")).into());
            }
            text.extend(is_whole.then_some(b'\n'));
            let (skipped, named) = preamble(&text, options.skip_lines.unwrap_or(0));
            let text = &text[skipped..];
            let delimiters =
                options.delimiter.or(named).map_or(b",;\t|".to_vec(), |delimiter| vec![delimiter]);
            let opening = |&delimiter: &u8| {
                let plain =
                    Opening::new(text, Syntax { delimiter, quote: options.quote, padded: false });
                let is_padded = |row: &Row| {
                    row.fields > 1
                        && plain.tokens.all_fields(*row)[1..]
                            .iter()
                            .all(|field| text[field.clone()].starts_with(b" "))
                };
                match plain.rows.get(plain.header(text)).is_some_and(is_padded) {
                    true => Opening::new(text, Syntax { padded: true, ..plain.syntax }),
                    false => plain,
                }
            };
            let present = delimiters
                .iter()
                .enumerate()
                .filter(|(at, delimiter)| *at == 0 || memchr::memchr(**delimiter, text).is_some());
            // Of two that do equally well, the rarer in running text is the delimiter.
            let best = present.map(|(_, delimiter)| opening(delimiter)).max_by_key(|opening| {
                let merit = opening.merit(text);
                (merit, (merit.2 > 1) == (opening.syntax.delimiter != b','))
            });
            let best = best.expect("there is a delimiter");
            if best.rows.len() > 2 || is_last || best.usual.0 > COLUMNS_MAX {
                return Self::of(file, options, &best, text, skipped as u64, sample_rows);
            }
            len *= 8;
        }
    }

    fn of(
        file: &TextFile,
        options: &CsvOptions,
        opening: &Opening,
        text: &[u8],
        offset: u64,
        sample_rows: usize,
    ) -> Res<Self> {
        let (syntax, has_header) = (opening.syntax, options.header != Some(false));
        let rows = &opening.rows
            [if has_header && options.skip_lines.is_none() { opening.header(text) } else { 0 }..];
        let Some(&first) = rows.first() else {
            if text.trim_ascii().is_empty() {
                return Ok(Self {
                    syntax,
                    names: Vec::new(),
                    header: Vec::new(),
                    rows: 0..0,
                    sample: Vec::new(),
                    row_bytes: 1.0,
                    units: None,
                    starts_without_words: false,
                });
            }
            return Err(Malformed::endless(offset, opening.tokens.is_open, options)
                .error(file, &[])
                .into());
        };
        let at = |place: usize| offset + place as u64;
        if first.fields > COLUMNS_MAX {
            return Err(file
                .bad_line(at(first.start), format_args!("it has more than {COLUMNS_MAX} columns"))
                .into());
        }
        let header = if has_header { &text[first.start..first.end] } else { &[] };
        if std::str::from_utf8(header).is_err() {
            return Err(file.bad_line(at(first.start), super::NOT_UTF8).into());
        }
        let names =
            if has_header { opening.cells(text, first) } else { vec![String::new(); first.fields] };
        let is_sound = |row: &&Row| {
            row.fields == first.fields
                && opening.tokens.junk_in(**row, text, syntax).is_none()
                && text[row.start..row.end] != *header
        };
        let body = rows[usize::from(has_header)..].iter().filter(is_sound).take(sample_rows);
        let mut sample = Vec::from_iter(body.clone().map(|row| opening.cells(text, *row)));
        let units = body
            .clone()
            .next()
            .filter(|_| has_header && has_units(&sample))
            .map(|row| at(row.start));
        sample.drain(..usize::from(units.is_some()));
        let is_sum = |row: &Vec<String>| is_total(&row[0]);
        let starts_without_words = first.fields > 1
            && sample.iter().any(|row| !is_sum(row) && !row[0].is_empty())
            && sample.iter().all(|row| is_sum(row) || !is_word(&row[0]));
        sample.retain(|row| !(starts_without_words && is_sum(row)));
        // A name that is a fraction or a date, above others of its kind, is no name.
        let is_value = |(column, name): (usize, &String)| {
            let below =
                sample.iter().fold(readings(name), |all, row| all.reading(&row[column], false));
            let both = |kind| {
                (0..3).any(|spelling| below.has(kind, spelling)) && !below.has(Kind::Blank, 0)
            };
            !is_missing(name)
                && !sample.is_empty()
                && ((is_fractional(name) && both(Kind::Float)) || both(Kind::Time))
        };
        let has_words = |(column, name): (usize, &String)| {
            is_word(name) && sample.iter().all(|row| !is_word(&row[column]))
        };
        if options.header.is_none()
            && names.iter().enumerate().any(is_value)
            && !names.iter().enumerate().any(has_words)
        {
            return Err(file
                .bad_line(
                    at(first.start),
                    "it looks like a row of values, not of names; set `header` to say which it is",
                )
                .into());
        }
        let start = at(if has_header { first.end } else { first.start });
        let end =
            if first.fields > 1 { rows_end(file, syntax.delimiter)?.max(start) } else { u64::MAX };
        let row_bytes = rows
            .last()
            .map_or(1.0, |last| (last.end - first.start) as f64 / rows.len() as f64 + 1.0);
        Ok(Self {
            syntax,
            names,
            header: header.into(),
            rows: start..end,
            sample,
            row_bytes,
            units,
            starts_without_words,
        })
    }
}
