//! CSV files as a table, and what its scans have learned of them.

mod blocks;
mod cells;
mod dates;
#[cfg(test)]
mod fuzz;
mod head;
mod kinds;
mod malformed;
mod numbers;
mod options;
mod read;
mod rows;
mod survey;
mod tokens;
mod types;

use std::path::Path;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidemill_bag::plumbing::TextFile;
use tidemill_runtime::{Error, InputFile, Portable};

use head::Head;
use malformed::{Malformed, NOT_UTF8, Rejects};
pub use options::CsvOptions;
use types::Types;

use super::columns::Columns;
use super::text::{Split, splits};
use super::{Request, Scan};
use crate::exec::Source;
use crate::fault::{Res, refuse};
use crate::plan::Guess;

/// The nth file has an nth of these sampled for their types, whatever files follow.
const SAMPLE_ROWS: usize = 400;

#[derive(Serialize, Deserialize)]
struct CsvFile {
    text: TextFile,
    head: Head,
}

#[derive(Serialize, Deserialize)]
pub struct CsvFiles {
    options: CsvOptions,
    files: Vec<CsvFile>,
    columns: Columns,
    splits: Vec<Split>,
    #[serde(with = "crate::travel::locked")]
    known: Mutex<Known>,
}

#[derive(Serialize, Deserialize)]
struct Known {
    types: Types,
    /// Where each split starts, once that is certain.
    starts: Vec<Option<u64>>,
    /// The files in which a start was guessed wrong.
    misleading: Vec<usize>,
    restarts: usize,
    #[serde(skip)]
    rejects: Option<Rejects>,
}

impl CsvFiles {
    pub fn open(pattern: &Path, options: CsvOptions) -> Res<Self> {
        let marks = [options.delimiter, options.quote];
        if marks.iter().flatten().any(|&byte| !byte.is_ascii() || tokens::is_break(byte))
            || (marks[0].is_some() && marks[0] == marks[1])
        {
            refuse!(
                "the delimiter and the quote must be different ASCII characters, and not line breaks"
            );
        }
        let inputs = InputFile::glob(pattern)?;
        let rejects = options
            .rejects
            .as_ref()
            .map(|(path, overwrite)| Rejects::new(path, *overwrite, &inputs))
            .transpose()?;
        let open = |(count, input): (usize, _)| {
            let sample_rows = (SAMPLE_ROWS / count).clamp(10, 200);
            let text = TextFile::new(input)?;
            let text = options.encoding.iter().try_fold(text, |text, label| text.encoded(label))?;
            Ok(CsvFile { head: Head::read(&text, &options, sample_rows)?, text })
        };
        let mut files = (1..).zip(inputs).map(open).collect::<Res<Vec<_>>>()?;
        files.retain(|file| !file.head.names.is_empty());
        if files.is_empty() {
            return Err(Error::format(format_args!("{} is empty", pattern.display())).into());
        }
        let name = |(at, name): (usize, &String)| {
            if name.is_empty() { format!("column_{}", at + 1) } else { name.clone() }
        };
        let names = Vec::from_iter(
            files.iter().map(|file| file.head.names.iter().enumerate().map(name).collect()),
        );
        let columns = Columns::new(&names, &options.files)?;
        let types = Types::new(&files, &columns, &options)?;
        files.iter_mut().for_each(|file| file.head.sample = Vec::new());
        let splits = splits(
            &Vec::from_iter(files.iter().map(|file| (&file.text, file.head.rows.start))),
            options.partition_bytes,
        );
        let start = |split: &Split| {
            Some(split.bytes.start).filter(|&start| start == files[split.file].head.rows.start)
        };
        let known = Known {
            types,
            starts: splits.iter().map(start).collect(),
            misleading: Vec::new(),
            restarts: 0,
            rejects,
        };
        Ok(Self { options, files, columns, splits, known: Mutex::new(known) })
    }
}

impl Scan for CsvFiles {
    fn name(&self) -> &'static str {
        "csv"
    }

    fn schema(&self) -> SchemaRef {
        self.known.lock().types.schema.clone()
    }

    fn partitions(&self) -> usize {
        self.splits.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        self.splits[partition].weight
    }

    fn guess(&self) -> Guess {
        Guess::of(
            &self.schema(),
            self.files.iter().map(|file| file.text.text_bytes() as f64 / file.head.row_bytes).sum(),
        )
    }

    fn survey(self: Arc<Self>, columns: &[usize]) -> Res<Option<Portable<dyn Source>>> {
        Ok(survey::Survey::new(self, columns).map(Portable::new))
    }

    fn source(self: Arc<Self>, request: &Request<'_>) -> Res<Portable<dyn Source>> {
        Ok(Portable::new(read::Read::new(self, request.columns)?))
    }
}
