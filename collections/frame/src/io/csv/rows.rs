//! Picks the wanted fields out of a block's rows, and sets the malformed rows apart.

use tidemill_bag::plumbing::LineCount;

use super::blocks::Block;
use super::cells::Span;
use super::head::{Head, is_total};
use super::malformed::Malformed;
use super::tokens::Row;

#[derive(Default)]
pub struct Rows {
    /// For each wanted field, how many come between it and the one before.
    skips: Vec<u32>,
    /// Of each row, and then of each of its wanted fields.
    spans: Vec<Span>,
    pub len: usize,
    /// Each with the number of sound rows before it.
    pub malformed: Vec<(usize, Malformed)>,
}

impl Rows {
    /// For the fields at these places, which rise.
    pub fn new(places: impl Iterator<Item = usize>) -> Self {
        let skips =
            places.scan(0, |next, place| Some((place - std::mem::replace(next, place + 1)) as u32));
        Self { skips: skips.collect(), ..Self::default() }
    }

    fn stride(&self) -> usize {
        self.skips.len() + 1
    }

    /// The `wanted`th field of some rows.
    #[inline(always)]
    pub fn column(
        &self,
        wanted: usize,
        rows: std::ops::Range<usize>,
    ) -> impl ExactSizeIterator<Item = Span> + use<'_> {
        self.spans[rows.start * self.stride()..rows.end * self.stride()]
            .chunks_exact(self.stride())
            .map(move |row| row[wanted + 1])
    }

    pub fn field<'a>(&self, block: &Block<'a>, row: usize, wanted: usize) -> &'a [u8] {
        let (start, end) = self.spans[row * self.stride() + wanted + 1];
        &block.text[start as usize..end as usize]
    }

    pub fn fault(&self, block: &Block<'_>, row: usize, field: usize, why: String) -> Malformed {
        let (start, end) = self.spans[row * self.stride()];
        Malformed {
            offset: block.offset + u64::from(start),
            len: (end - start).max(1) as usize,
            field: Some(field),
            why,
        }
    }

    pub fn cut(&mut self, block: &Block<'_>, head: &Head) {
        let (tokens, text, width, stride) =
            (block.tokens, block.text, head.names.len(), self.stride());
        self.malformed.clear();
        if self.spans.len() < tokens.rows * stride {
            self.spans.resize(tokens.rows * stride, (0, 0));
        }
        let (is_plain, mut len) = (tokens.junk.is_empty() && width > 1, 0);
        let (header, first) = (head.header.len(), head.header.first().copied());
        let units = head
            .units
            .and_then(|at| at.checked_sub(block.offset))
            .map_or(usize::MAX, |at| at as usize);
        tidemill_array::simd::run(
            #[inline(always)]
            || {
                for row in tokens.rows(text) {
                    let may_be_header =
                        (row.end - row.start == header) & (Some(text[row.start]) == first);
                    let may_be_note = (row.start == units)
                        | (head.starts_without_words & (text[row.start] >= b'A'));
                    if (!is_plain | (row.fields != width) | may_be_header | may_be_note)
                        && !self.admit(block, head, row, &mut len)
                    {
                        continue;
                    }
                    let (own, mut at) = (&mut self.spans[len * stride..][..stride], 0);
                    own[0] = (row.start as u32, row.end as u32);
                    tokens.fields(
                        row.start,
                        &self.skips,
                        #[inline(always)]
                        |start, end| {
                            at += 1;
                            own[at] = (start as u32, end as u32);
                        },
                    );
                    len += 1;
                }
            },
        );
        self.len = len;
    }

    /// Looks closely at a row, and says whether it is sound.
    #[inline(never)]
    fn admit(&mut self, block: &Block<'_>, head: &Head, row: Row, len: &mut usize) -> bool {
        let (text, width) = (&block.text[row.start..row.end], head.names.len());
        if width == 1 && row.start > row.after + 1 {
            // With one column, a blank line is a row whose value is missing.
            let mut lines = LineCount::default();
            lines.pass(&block.text[row.after..row.start]);
            let (blank, stride) = (lines.line() as usize - 2, self.stride());
            self.spans
                .resize(self.spans.len().max((*len + blank + block.tokens.rows) * stride), (0, 0));
            self.spans[*len * stride..(*len + blank) * stride]
                .fill((row.start as u32, row.start as u32));
            *len += blank;
        }
        let (field, why) = if let Some(at) = block.tokens.junk_in(row, block.text, head.syntax) {
            let field = block.tokens.all_fields(row).iter().position(|field| at < field.end);
            (field, "text follows a closing quote, so a quote is missing or not doubled".into())
        } else if row.fields != width {
            if text.trim_ascii().is_empty() {
                return false;
            }
            (
                Some(row.fields.min(width)),
                format!("the row has {} fields, but the first has {width}", row.fields),
            )
        } else if width > 1 && text == head.header {
            (Some(0), "the row repeats the header".into())
        } else if head.units == Some(block.offset + row.start as u64) {
            (Some(0), "the row has words above columns of numbers, like a row of units".into())
        } else if head.starts_without_words
            && text
                .split(|&byte| byte == head.syntax.delimiter)
                .next()
                .is_some_and(|cell| is_total(&String::from_utf8_lossy(cell)))
        {
            (Some(0), "the row holds totals of the others".into())
        } else {
            return true;
        };
        self.malformed.push((
            *len,
            Malformed { offset: block.offset + row.start as u64, len: text.len(), field, why },
        ));
        false
    }
}
