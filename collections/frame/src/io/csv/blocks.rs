//! Reads a split in blocks of whole rows.
//!
//! A split starts at the first end of a row in its range. In the middle of a file that can only be
//! guessed, since the range may start inside quotes. The guess is checked afterwards, against where
//! the split before it really ended.

use std::io::Read;

use tidemill_bag::plumbing::Packing;

use super::head::content_end;
use super::tokens::Tokens;
use super::{CsvFile, CsvOptions, Malformed};
use crate::exec::Cx;
use crate::fault::Res;
use crate::io::text::{BLOCK_BYTES, sample, unpacker_bytes};

/// A word can be loaded from any field, and a last row can be given its line break.
pub const SLACK: usize = 32;

pub struct Block<'a> {
    /// Where it starts in the file's text.
    pub offset: u64,
    /// Its rows, and at least [`SLACK`] bytes more.
    pub text: &'a [u8],
    pub tokens: &'a Tokens,
}

pub fn block_bytes(cx: Cx<'_>) -> usize {
    BLOCK_BYTES.min(cx.sizes.batch())
}

/// What reading takes beside the text: bits, ends of rows, and spans of fields.
pub const OVERHEAD: usize = 8;

impl CsvFile {
    /// The likeliest place for the first row to end at or after `from`.
    pub fn guess_start(&self, from: u64, options: &CsvOptions) -> Res<u64> {
        const ROWS: usize = 16;
        let (mut len, mut tokens, syntax) = (4 << 10, Tokens::default(), self.head.syntax);
        loop {
            let text = sample(
                &self.text,
                from - 1,
                len.min((self.head.rows.end.saturating_sub(from - 1)) as usize),
            )?;
            let mut reading = |inside| {
                tokens.scan(&text, syntax, inside);
                let rows = tokens.rows(&text).skip(1).take(ROWS);
                let is_sound = |row| tokens.junk_in(row, &text, syntax).is_none();
                let sound = rows
                    .take_while(|row| row.fields == self.head.names.len() && is_sound(*row))
                    .count();
                (
                    (sound, std::cmp::Reverse(tokens.strays + tokens.junk.len())),
                    tokens.ends().next(),
                )
            };
            let (outside, inside) = (reading(false), reading(true));
            let ((sound, _), end) =
                if inside.0 > outside.0 && inside.1.is_some() { inside } else { outside };
            if sound >= 3
                || text.len() < len
                || len > (1 << 20).min(options.row_bytes_max) && end.is_some()
                || len > options.row_bytes_max
            {
                return Ok(from - 1 + end.unwrap_or(text.len()) as u64);
            }
            len *= 4;
        }
    }

    /// Calls `visit` with the rows that follow an end at `start`, up to the first that ends at or past
    /// `stop`. Returns that end.
    pub fn each_block(
        &self,
        cx: Cx<'_>,
        options: &CsvOptions,
        std::ops::Range { start, end: stop }: std::ops::Range<u64>,
        visit: &mut dyn FnMut(Block<'_>) -> Res,
    ) -> Res<Result<u64, Malformed>> {
        let (is_plain, syntax, rows_end) =
            (self.text.packing == Packing::Plain, self.head.syntax, self.head.rows.end);
        if start >= stop.min(rows_end) {
            return Ok(Ok(start));
        }
        let _unpacker = cx.lease("unpacking", unpacker_bytes(&self.text, cx.sizes))?;
        let mut text = self.text.open(if is_plain { start } else { 0 })?;
        let failed = |cause| self.text.failed(cause);
        std::io::copy(
            &mut text.by_ref().take(if is_plain { 0 } else { start }),
            &mut std::io::sink(),
        )
        .map_err(failed)?;
        let mut text = text.take(rows_end - start);
        let mut buffer = cx.task.buffer("text", block_bytes(cx) + SLACK)?;
        let mut scratch = cx.lease("fields", OVERHEAD * block_bytes(cx))?;
        let (mut tokens, mut offset, mut filled, mut ended) = (Tokens::default(), start, 0, false);
        loop {
            cx.task.yield_now()?;
            let room = buffer.len() - SLACK;
            let goal = room.min((stop - offset).min(room as u64) as usize + 2 * filled + 4096);
            while filled < goal && !ended {
                let read = tidemill_runtime::Activity::Read
                    .time(|| text.read(&mut buffer[filled..goal]))
                    .map_err(failed)?;
                (filled, ended) = (filled + read, read == 0);
            }
            let mut len = filled;
            if !is_plain && self.head.names.len() > 1 {
                // Rows of nothing but delimiters wait, to see whether they are the last.
                let content = content_end(&buffer[..filled], syntax.delimiter);
                len = content.map_or(if ended { 0 } else { filled }, |end| {
                    filled.min(end + usize::from(!ended))
                });
            }
            if ended {
                buffer[len] = b'\n';
            }
            tokens.scan(&buffer[..len + usize::from(ended)], syntax, false);
            tokens.stop_at(stop - offset);
            let used = tokens.ends().next_back().unwrap_or(0);
            if tokens.rows > 0 {
                visit(Block { offset, text: &buffer, tokens: &tokens })?;
            }
            offset += used as u64;
            if offset >= stop || (ended && !tokens.is_open) {
                return Ok(Ok(offset));
            }
            if ended || (used == 0 && filled > options.row_bytes_max) {
                let breaks = buffer[used..filled]
                    .iter()
                    .take_while(|&&byte| super::tokens::is_break(byte))
                    .count();
                return Ok(Err(Malformed::endless(
                    offset + breaks as u64,
                    tokens.is_open,
                    options,
                )));
            }
            if used == 0 && filled == room {
                let len = (2 * room).min(options.row_bytes_max + 2);
                let mut larger = cx.task.buffer("a long row", len + SLACK)?;
                cx.cover(&mut scratch, 2 * len)?;
                larger[..filled].copy_from_slice(&buffer[..filled]);
                buffer = larger;
            }
            buffer.copy_within(used..filled, 0);
            filled -= used;
        }
    }
}
