//! Rows that cannot be read: the error for one, and the file that lists them instead.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tidemill_bag::plumbing::{LineCount, TextFile};
use tidemill_runtime::{Error, InputFile, OutputFile};

use super::{CsvFile, CsvOptions};
use crate::fault::{Res, refuse};
use crate::io::write::{Draft, push_field};

pub const NOT_UTF8: &str = "it is not UTF-8; set `encoding`, to `windows-1252` for example";
/// More than this say that the options are wrong, and would take memory without end.
pub const REJECTS_MAX: usize = 100_000;

#[derive(Clone, Serialize, Deserialize)]
pub struct Malformed {
    /// Where the row is in its file's text.
    pub offset: u64,
    pub len: usize,
    pub field: Option<usize>,
    pub why: String,
}

impl Malformed {
    /// A row that does not end. Nothing after it can be trusted, so it is never only rejected.
    pub fn endless(offset: u64, is_open: bool, options: &CsvOptions) -> Self {
        let most = tidemill_runtime::spill::Bytes(options.row_bytes_max as u64);
        let why = match is_open {
            true => format!(
                "a quote in this row is not closed, by the end of the file or within {most}; mend it, or set `quote` or `row_bytes_max`"
            ),
            false => format!("the row is longer than {most}; set `row_bytes_max` if that is right"),
        };
        Self { offset, len: 0, field: None, why }
    }

    pub fn error(&self, file: &TextFile, names: &[String]) -> Error {
        let name = |field: usize| {
            names.get(field).filter(|name| !name.is_empty()).map(|name| format!(" (`{name}`)"))
        };
        let column = self
            .field
            .map(|field| format!(", column {}{}", field + 1, name(field).unwrap_or_default()));
        let hint = if self.len > 0 { "; set `rejects` to leave such rows out" } else { "" };
        let path = file.input.path().display();
        let error = |line| {
            Error::format(format_args!(
                "{path}, line {line}{}: {}{hint}",
                column.unwrap_or_default(),
                self.why
            ))
        };
        file.line_at(self.offset).map_or_else(|error| error, error)
    }
}

pub struct Rejects {
    path: PathBuf,
    overwrite: bool,
    /// By file and offset.
    rows: BTreeMap<(usize, u64), Malformed>,
    /// How many the file lists.
    written: Option<usize>,
}

impl Rejects {
    pub fn new(path: &Path, overwrite: bool, inputs: &[InputFile]) -> Res<Self> {
        OutputFile::check(path, overwrite)?;
        if path.canonicalize().is_ok_and(|own| {
            inputs.iter().any(|input| input.path().canonicalize().is_ok_and(|input| input == own))
        }) {
            refuse!("the rejects file {} is one of the inputs", path.display());
        }
        Ok(Self { path: path.into(), overwrite, rows: BTreeMap::new(), written: None })
    }

    pub fn add(&mut self, file: usize, rows: Vec<Malformed>) -> Res {
        self.rows.extend(rows.into_iter().map(|row| ((file, row.offset), row)));
        if self.rows.len() > REJECTS_MAX {
            let why = self.rows.values().next().map_or("", |row| &row.why);
            return Err(Error::format(format_args!(
                "more than {REJECTS_MAX} rows are malformed; in the first, {why}"
            ))
            .into());
        }
        Ok(())
    }

    /// Lists all that have been found so far.
    pub fn write(&mut self, files: &[CsvFile]) -> Res {
        if self.written == Some(self.rows.len()) {
            return Ok(());
        }
        let mut draft = Draft::create(&self.path, self.overwrite || self.written.is_some())?;
        draft.append(b"file,line,column,reason,text\n")?;
        for (at, file) in files.iter().enumerate() {
            let mut rows = self.rows.range((at, 0)..(at + 1, 0)).map(|(_, row)| row).peekable();
            if rows.peek().is_none() {
                continue;
            }
            let (mut text, mut offset, mut lines, mut bytes) =
                (file.text.open(0)?, 0, LineCount::default(), Vec::new());
            let mut read = |len: u64, lines: &mut LineCount, bytes: &mut Vec<u8>| {
                bytes.clear();
                text.by_ref()
                    .take(len)
                    .read_to_end(bytes)
                    .map(|_| lines.pass(bytes))
                    .map_err(|cause| file.text.failed(cause))
            };
            for row in rows {
                while let len @ 1.. = (row.offset - offset).min(64 << 10) {
                    read(len, &mut lines, &mut bytes)?;
                    offset += len;
                }
                let (line, mut entry) = (lines.line().to_string(), Vec::new());
                read(row.len as u64, &mut lines, &mut bytes)?;
                offset += row.len as u64;
                let column = row.field.map(|field| (field + 1).to_string()).unwrap_or_default();
                for field in [
                    &*file.text.input.path().to_string_lossy(),
                    &line,
                    &column,
                    &row.why,
                    &String::from_utf8_lossy(&bytes),
                ] {
                    push_field(&mut entry, field, b',');
                    entry.push(b',');
                }
                entry.pop();
                entry.push(b'\n');
                draft.append(&entry)?;
            }
        }
        self.written = Some(self.rows.len());
        draft.commit()
    }
}
