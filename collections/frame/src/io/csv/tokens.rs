//! Finds the fields and the rows of a block of CSV, 64 bytes at a time.
//!
//! Each word of text becomes a word of bits, one for each byte that ends a field. A row's wanted
//! fields are then found by counting bits, and the others are never looked at. A quote means
//! something only at the start of a field; a row ends at LF, CRLF or CR.

use std::borrow::Cow;
use std::ops::Range;

use fearless_simd::{Level, Simd, SimdBase, SimdMask, dispatch, u8x64};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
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

/// So many words are taken through each step together, so that the steps become vector code too.
const STRIP: usize = 32;
const STRIP_BYTES: usize = 64 * STRIP;

/// A bit for each byte of a strip, after the last word of the strip before.
struct Masks {
    delimiters: [u64; STRIP + 1],
    breaks: [u64; STRIP + 1],
    quotes: [u64; STRIP + 1],
    /// From each opening quote up to its closing one.
    inside: [u64; STRIP + 1],
}

/// Each bit of a word moved to the byte after its own.
#[inline(always)]
fn after(word: impl Fn(usize) -> u64, at: usize) -> u64 {
    word(at) << 1 | word(at - 1) >> 63
}

impl Masks {
    /// As if a line break came before the text.
    fn start(inside: bool) -> Self {
        let (none, within) = ([0; STRIP + 1], if inside { !0 } else { 0 });
        Self {
            delimiters: none,
            breaks: [!0; STRIP + 1],
            quotes: none,
            inside: [within; STRIP + 1],
        }
    }

    #[inline(always)]
    fn classify<S: Simd>(&mut self, simd: S, strip: &[u8; STRIP_BYTES], syntax: Syntax) {
        for masks in [&mut self.delimiters, &mut self.breaks, &mut self.quotes, &mut self.inside] {
            masks[0] = masks[STRIP];
        }
        let (delimiter, quote) =
            (u8x64::splat(simd, syntax.delimiter), u8x64::splat(simd, syntax.quote.unwrap_or(0)));
        let (cr, lf) = (u8x64::splat(simd, b'\r'), u8x64::splat(simd, b'\n'));
        for (at, word) in strip.as_chunks::<64>().0.iter().enumerate() {
            let bytes = u8x64::from_slice(simd, word);
            self.delimiters[at + 1] = bytes.simd_eq(delimiter).to_bitmask();
            self.breaks[at + 1] = (bytes.simd_eq(cr) | bytes.simd_eq(lf)).to_bitmask();
            self.quotes[at + 1] = bytes.simd_eq(quote).to_bitmask();
        }
        if syntax.quote.is_none() {
            self.quotes.fill(0);
        }
    }

    /// The quotes of a word that open in the middle of a field, and the bytes that follow a closing
    /// quote and end no field.
    #[inline(always)]
    fn oddities(&self, at: usize) -> (u64, u64) {
        let marks = |at: usize| self.delimiters[at] | self.breaks[at] | self.quotes[at];
        let closing = |at: usize| self.quotes[at] & !self.inside[at];
        (self.quotes[at] & self.inside[at] & !after(marks, at), after(closing, at) & !marks(at))
    }

    /// Takes every quote to open or to close. Returns whether some may not.
    #[inline(always)]
    fn find_quoted(&mut self) -> bool {
        let mut within = ((self.inside[0] as i64) >> 63) as u64;
        if self.quotes.iter().fold(0, |any, quotes| any | quotes) == 0 {
            self.inside.fill(within);
            return false;
        }
        let mut flips = 0u64;
        for at in 0..STRIP {
            self.inside[at + 1] = prefix_xor(self.quotes[at + 1]);
            flips |= (self.inside[at + 1] >> 63) << at;
        }
        within ^= prefix_xor(flips) << 1;
        let mut any = 0;
        for at in 0..STRIP {
            self.inside[at + 1] ^= (within >> at & 1).wrapping_neg();
        }
        for at in 0..STRIP {
            let (strays, junk) = self.oddities(at + 1);
            any |= strays | junk;
        }
        any != 0
    }

    /// Goes through the strip at `base` again, and takes out each quote that is only text.
    #[cold]
    fn mend(&mut self, tokens: &mut Tokens, text: &[u8], base: usize, syntax: Syntax) {
        for at in 1..=STRIP {
            let (base, mut excused) = (base + 64 * (at - 1), 0);
            let mut junk = loop {
                self.inside[at] =
                    prefix_xor(self.quotes[at]) ^ ((self.inside[at - 1] as i64) >> 63) as u64;
                let (strays, junk) = self.oddities(at);
                let Some(first) =
                    (strays & !excused != 0).then(|| (strays & !excused).trailing_zeros())
                else {
                    break junk;
                };
                if syntax.padded && follows_padding(text, base + first as usize, syntax.delimiter) {
                    excused |= 1 << first;
                } else {
                    self.quotes[at] ^= 1 << first;
                    tokens.strays += 1;
                }
            };
            while junk != 0 {
                let place = base + junk.trailing_zeros() as usize;
                tokens.junk.extend((place < text.len()).then_some(place as u32));
                junk &= junk - 1;
            }
        }
    }

    /// Sets a bit for each end of a field, and returns those of the ends of rows.
    #[inline(always)]
    fn finish(&self, bits: &mut [u64; STRIP]) -> [u64; STRIP] {
        let (breaks, mut ends) = (|at: usize| self.breaks[at] & !self.inside[at], [0; STRIP]);
        for at in 0..STRIP {
            ends[at] = breaks(at + 1) & !after(breaks, at + 1);
            bits[at] = self.delimiters[at + 1] & !self.inside[at + 1] | ends[at];
        }
        ends
    }
}

impl Tokens {
    /// Scans text that starts between rows, or else `inside` quotes.
    pub fn scan(&mut self, text: &[u8], syntax: Syntax, inside: bool) {
        dispatch!(Level::new(), simd => self.scan_with(simd, text, syntax, inside));
    }

    #[inline(always)]
    fn scan_with<S: Simd>(&mut self, simd: S, text: &[u8], syntax: Syntax, inside: bool) {
        let (strips, tail) = text.as_chunks::<STRIP_BYTES>();
        // No delimiter or quote is this byte, since those are ASCII.
        let mut last = [0xff; STRIP_BYTES];
        last[..tail.len()].copy_from_slice(tail);
        self.bits.resize((strips.len() + 1) * STRIP + 1, 0);
        self.bits[(strips.len() + 1) * STRIP] = 0;
        self.junk.clear();
        (self.strays, self.rows) = (0, 0);
        let (mut masks, mut fields) = (Masks::start(inside), 0);
        for (at, strip) in strips.iter().chain([&last]).enumerate() {
            let base = at * STRIP_BYTES;
            masks.classify(simd, strip, syntax);
            if masks.find_quoted() {
                masks.mend(self, text, base, syntax);
            }
            let bits = self.bits[at * STRIP..].first_chunk_mut().expect("there is room");
            let ends = masks.finish(bits);
            if self.rows + STRIP_BYTES > self.ends.len() {
                self.ends.resize(2 * self.rows + STRIP_BYTES, (0, 0));
            }
            let (slots, mut rows) = (
                self.ends[self.rows..].first_chunk_mut::<STRIP_BYTES>().expect("there is room"),
                0,
            );
            for (word, (mut ends, &bits)) in ends.into_iter().zip(&*bits).enumerate() {
                // The first is written whether it is there or not, since that cannot be predicted.
                loop {
                    let upto = bits & (ends ^ ends.wrapping_sub(1));
                    slots[rows % STRIP_BYTES] = (
                        (base + 64 * word) as u32 + ends.trailing_zeros(),
                        fields + upto.count_ones(),
                    );
                    rows += usize::from(ends != 0);
                    ends &= ends.wrapping_sub(1);
                    if ends == 0 {
                        break;
                    }
                }
                fields += bits.count_ones();
            }
            self.rows += rows;
        }
        self.is_open = masks.inside[STRIP] >> 63 == 1;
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
