//! Cuts text into blocks of whole lines, and those into lines. A line ends at LF, CRLF or CR.

use std::io::Read;
use std::ops::Range;

use memchr::{memchr2, memchr2_iter, memrchr2};
use tidemill_runtime::Task;

use super::file::TextFile;
use crate::flow::{Flowing, Pace};

/// A file with no line breaks must not swallow memory.
const LINE_BYTES_MAX: usize = 256 << 20;

/// The length of the whole lines that `text` starts with. A last CR may be half of a CRLF.
fn whole_lines(text: &[u8]) -> usize {
    memrchr2(b'\n', b'\r', text.strip_suffix(b"\r").unwrap_or(text)).map_or(0, |end| end + 1)
}

/// Where the line after the one that has the byte at `at` starts. `text` is whole lines.
fn next_line(text: &[u8], at: usize) -> usize {
    memchr2(b'\n', b'\r', &text[at..])
        .map_or(text.len(), |end| at + end + 1 + usize::from(text[at + end..].starts_with(b"\r\n")))
}

/// Calls `visit` with the lines that start within `range` of a file's text, in blocks, each with its
/// offset.
pub fn each_block(
    task: &Task,
    file: &TextFile,
    range: Range<u64>,
    block_bytes: usize,
    mut visit: impl FnMut(u64, &[u8]) -> Flowing,
) -> Flowing {
    // The byte before the range belongs to a line that is another task's.
    let (mut offset, mut foreign) = (range.start.saturating_sub(1), range.start > 0);
    let (mut text, mut buffer, mut filled) =
        (file.open(offset)?, task.buffer("text", block_bytes)?, 0);
    loop {
        task.yield_now()?;
        let read = tidemill_runtime::Activity::Read
            .time(|| text.read(&mut buffer[filled..]))
            .map_err(|cause| file.failed(cause))?;
        filled += read;
        if read > 0 && filled < buffer.len() {
            continue;
        }
        let mut whole = if read == 0 { filled } else { whole_lines(&buffer[..filled]) };
        let start = if foreign && whole > 0 { next_line(&buffer[..whole], 0) } else { 0 };
        foreign &= whole == 0;
        if foreign {
            whole = filled.saturating_sub(1);
        }
        let left = usize::try_from(range.end - offset).unwrap_or(usize::MAX);
        if !foreign {
            let end = if left < whole { next_line(&buffer[..whole], left - 1) } else { whole };
            if start < end {
                visit(offset + start as u64, &buffer[start..end])?;
            }
        }
        if read == 0 || left <= whole {
            return Ok(());
        }
        if whole == 0 {
            if filled > LINE_BYTES_MAX {
                return Err(file.bad_line(offset, "it is longer than 256 MiB").into());
            }
            let mut larger = task.buffer("a long line", (2 * filled).min(LINE_BYTES_MAX + 2))?;
            larger[..filled].copy_from_slice(&buffer);
            buffer = larger;
        }
        buffer.copy_within(whole..filled, 0);
        (filled, offset) = (filled - whole, offset + whole as u64);
    }
}

/// Calls `visit` with each line of a block that is at `offset` of a file's text, and the line's offset.
#[inline]
pub fn each_line(
    pace: &mut Pace<'_>,
    file: &TextFile,
    offset: u64,
    block: &[u8],
    mut visit: impl FnMut(u64, &str) -> Flowing,
) -> Flowing {
    // The lines before a fault are good, and may be all that is wanted.
    let (text, fault) = match simdutf8::compat::from_utf8(block) {
        Ok(text) => (text, None),
        Err(error) => (
            block.utf8_chunks().next().map_or("", |chunk| chunk.valid()),
            Some(error.valid_up_to()),
        ),
    };
    let mut start = 0;
    // Files that were joined end to end have a byte-order mark in the middle.
    let mut line = |start: usize, end: usize| {
        visit(offset + start as u64, {
            let line = &text[start..end];
            line.strip_prefix('\u{feff}').unwrap_or(line)
        })
    };
    for end in memchr2_iter(b'\n', b'\r', text.as_bytes()) {
        if end >= start {
            pace.tick()?;
            line(start, end)?;
            start = end + 1 + usize::from(block[end..].starts_with(b"\r\n"));
        }
    }
    match fault {
        Some(at) => Err(file
            .bad_line(
                offset + at as u64,
                "it is not UTF-8; convert the file, with `iconv` for example",
            )
            .into()),
        None if !matches!(&text[start..], "" | "\u{feff}") => line(start, text.len()),
        None => Ok(()),
    }
}
