//! Finds the fields and the rows of a block of CSV, 64 bytes at a time.
//!
//! Each word of text becomes a word of bits, one for each byte that ends a field. A row's wanted
//! fields are then found by counting bits, and the others are never looked at. A quote means
//! something only at the start of a field; a row ends at LF, CRLF or CR.

use std::borrow::Cow;
use std::ops::Range;

use fearless_simd::{Level, Simd, SimdBase, SimdMask, dispatch, u8x64};

#[derive(Debug, Clone, Copy)]
pub struct Syntax {
    pub delimiter: u8,
    pub quote: Option<u8>,
    /// Whether spaces follow each delimiter, and are not part of the field.
    pub padded: bool,
}

#[derive(Default)]
pub struct Tokens {
    /// A bit for each byte that ends a field, and then a word of none.
    bits: Vec<u64>,
    /// Where each row ends, and how many fields there have been by then. Only `rows` of them count.
    ends: Vec<(u32, u32)>,
    pub rows: usize,
    /// Bytes that follow a closing quote and do not end its field.
    pub junk: Vec<u32>,
    /// How many quotes stand in the middle of a field.
    pub strays: usize,
    /// Whether the text ends inside quotes.
    pub is_open: bool,
    /// Whether the last text had so many quotes that asking each word for one would cost more than it saves.
    expects_quotes: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Row {
    /// Where the row before it ended.
    pub after: usize,
    pub start: usize,
    pub end: usize,
    pub fields: usize,
}

#[inline(always)]
pub fn is_break(byte: u8) -> bool {
    byte == b'\n' || byte == b'\r'
}

/// Each bit becomes the parity of the bits up to it.
#[inline(always)]
fn prefix_xor(bits: u64) -> u64 {
    [1, 2, 4, 8, 16, 32].into_iter().fold(bits, |bits, shift| bits ^ bits << shift)
}

/// Whether only spaces lie between the start of a field and `at`.
#[cold]
fn follows_padding(text: &[u8], at: usize, delimiter: u8) -> bool {
    text[..at]
        .iter()
        .rfind(|&&byte| byte != b' ')
        .is_none_or(|&byte| byte == delimiter || is_break(byte))
}

impl Tokens {
    /// Scans text that starts between rows, or else `inside` quotes.
    pub fn scan(&mut self, text: &[u8], syntax: Syntax, inside: bool) {
        dispatch!(Level::new(), simd => self.scan_with(simd, text, syntax, inside));
    }

    #[inline(always)]
    fn scan_with<S: Simd>(&mut self, simd: S, text: &[u8], syntax: Syntax, inside: bool) {
        let (words, tail) = text.as_chunks::<64>();
        let mut last = [b' '; 64];
        last[..tail.len()].copy_from_slice(tail);
        self.bits.resize(words.len() + 2, 0);
        self.bits[words.len() + 1] = 0;
        self.junk.clear();
        self.strays = 0;
        let splat = |byte: u8| u8x64::splat(simd, byte);
        let (delimiter, quote, cr, lf) =
            (splat(syntax.delimiter), splat(syntax.quote.unwrap_or(0)), splat(b'\r'), splat(b'\n'));
        let has_quotes = if syntax.quote.is_some() { !0 } else { 0 };
        // What the last byte of the word before was: the first is all ones or none, and the others one bit.
        let (mut within, mut may_open, mut closed, mut broke) =
            (if inside { !0u64 } else { 0 }, 1, 0, u64::from(!inside));
        let (mut rows, mut fields, mut quoted, always) =
            (0, 0u32, 0, u64::from(self.expects_quotes));
        for (at, bits) in self.bits[..=words.len()].iter_mut().enumerate() {
            let (word, valid) =
                words.get(at).map_or((&last, (1 << tail.len()) - 1), |word| (word, !0u64));
            let (bytes, base) = (u8x64::from_slice(simd, word), at as u32 * 64);
            let mut delimiters = bytes.simd_eq(delimiter).to_bitmask() & valid;
            let mut breaks = (bytes.simd_eq(cr) | bytes.simd_eq(lf)).to_bitmask();
            let mut quotes = bytes.simd_eq(quote).to_bitmask() & has_quotes;
            quoted += usize::from(quotes != 0);
            if quotes | closed | always != 0 {
                let (marks, mut excused) = (delimiters | breaks | quotes, 0);
                let inside = loop {
                    let inside = prefix_xor(quotes) ^ within;
                    let stray = quotes
                        & inside
                        & !((delimiters | breaks | quotes) << 1 | may_open | excused);
                    if stray == 0 {
                        break inside;
                    }
                    let first = stray & stray.wrapping_neg();
                    if syntax.padded
                        && follows_padding(
                            text,
                            (base + stray.trailing_zeros()) as usize,
                            syntax.delimiter,
                        )
                    {
                        excused |= first;
                    } else {
                        (quotes, self.strays) = (quotes ^ first, self.strays + 1);
                    }
                };
                let closing = quotes & !inside;
                let mut junk = (closing << 1 | closed) & !marks & valid;
                while junk != 0 {
                    self.junk.push(base + junk.trailing_zeros());
                    junk &= junk - 1;
                }
                (within, closed) = (((inside as i64) >> 63) as u64, closing >> 63);
                (delimiters, breaks) = (delimiters & !inside, breaks & !inside);
            } else {
                (delimiters, breaks) = (delimiters & !within, breaks & !within);
            }
            may_open = (delimiters | breaks | quotes) >> 63;
            let mut ends = breaks & !(breaks << 1 | broke);
            (broke, *bits) = (breaks >> 63, delimiters | ends);
            if rows + 34 > self.ends.len() {
                self.ends.resize(2 * rows + 1024, (0, 0));
            }
            // Two are written whether they are there or not, since that cannot be predicted.
            loop {
                let slots = self.ends[rows..].first_chunk_mut::<2>().expect("there is room");
                for slot in slots {
                    let upto = *bits & (ends ^ ends.wrapping_sub(1));
                    *slot = (base + ends.trailing_zeros(), fields + upto.count_ones());
                    rows += usize::from(ends != 0);
                    ends &= ends.wrapping_sub(1);
                }
                if ends == 0 {
                    break;
                }
            }
            fields += bits.count_ones();
        }
        (self.rows, self.is_open) = (rows, within != 0);
        self.expects_quotes = quoted > words.len() / 32;
    }

    /// Where each row ends.
    pub fn ends(&self) -> impl DoubleEndedIterator<Item = usize> + ExactSizeIterator + use<'_> {
        self.ends[..self.rows].iter().map(|end| end.0 as usize)
    }

    /// Forgets the rows after the first that ends at or past `stop`.
    pub fn stop_at(&mut self, stop: u64) {
        self.rows = self
            .rows
            .min(self.ends[..self.rows].partition_point(|end| u64::from(end.0) < stop) + 1);
    }

    #[inline(always)]
    pub fn rows<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = Row> + use<'a> {
        let mut before = (0, 0);
        self.ends[..self.rows].iter().map(
            #[inline(always)]
            move |&end| {
                let (after, fields) = std::mem::replace(&mut before, end);
                let mut start = after as usize;
                while is_break(text[start]) {
                    start += 1;
                }
                Row {
                    after: after as usize,
                    start,
                    end: end.0 as usize,
                    fields: (end.1 - fields) as usize,
                }
            },
        )
    }

    /// The bits of the 64 bytes from `at` on.
    #[inline(always)]
    fn window(&self, at: usize) -> u64 {
        let pair = &self.bits[at / 64..at / 64 + 2];
        ((u128::from(pair[1]) << 64 | u128::from(pair[0])) >> (at % 64)) as u64
    }

    /// Calls `visit` with some fields of the row at `start`. Each of `skips` is the number of fields
    /// before the next that is wanted.
    #[inline(always)]
    pub fn fields(&self, mut start: usize, skips: &[u32], mut visit: impl FnMut(usize, usize)) {
        let (mut base, mut bits) = (start, self.window(start));
        for &skip in skips {
            if skip > 0 {
                let mut left = skip;
                while bits.count_ones() < left {
                    left -= bits.count_ones();
                    base += 64;
                    bits = self.window(base);
                }
                for _ in 1..left {
                    bits &= bits - 1;
                }
                start = base + bits.trailing_zeros() as usize + 1;
                bits &= bits - 1;
            }
            while bits == 0 {
                base += 64;
                bits = self.window(base);
            }
            let end = base + bits.trailing_zeros() as usize;
            visit(start, end);
            (start, bits) = (end + 1, bits & (bits - 1));
        }
    }

    pub fn all_fields(&self, row: Row) -> Vec<Range<usize>> {
        let mut all = Vec::with_capacity(row.fields);
        self.fields(row.start, &vec![0; row.fields], |start, end| all.push(start..end));
        all
    }

    /// The first byte of a row that follows a closing quote, unless only spaces do.
    pub fn junk_in(&self, row: Row, text: &[u8], syntax: Syntax) -> Option<usize> {
        let own = self.junk[self.junk.partition_point(|&at| (at as usize) < row.start)..].iter();
        let ends_field = |at: usize| {
            text[at..]
                .iter()
                .find(|&&byte| byte != b' ')
                .is_none_or(|&byte| byte == syntax.delimiter || is_break(byte))
        };
        own.map(|&at| at as usize).take_while(|&at| at < row.end).find(|&at| !ends_field(at))
    }
}

impl Syntax {
    /// What a field says, and whether it was quoted.
    #[inline]
    pub fn unquote<'a>(&self, field: &'a [u8]) -> (Cow<'a, [u8]>, bool) {
        let field = if self.padded {
            &field[field.iter().take_while(|&&byte| byte == b' ').count()..]
        } else {
            field
        };
        let Some((&quote, mut rest)) =
            field.split_first().filter(|(first, _)| Some(**first) == self.quote)
        else {
            return (field.into(), false);
        };
        let mut value = Vec::new();
        loop {
            let end = memchr::memchr(quote, rest).unwrap_or(rest.len());
            match rest.get(end + 1) {
                Some(&next) if next == quote => value.extend_from_slice(&rest[..=end]),
                _ if value.is_empty() => return (rest[..end].into(), true),
                _ => return ([&value[..], &rest[..end]].concat().into(), true),
            }
            rest = &rest[end + 2..];
        }
    }
}
