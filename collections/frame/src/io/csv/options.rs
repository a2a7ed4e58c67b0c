//! The options of the CSV reader.

use std::path::PathBuf;

use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

use crate::io::FileOptions;

/// How CSV files are read. What is not set is worked out from each file.
///
/// ```
/// use tidemill_frame::{CsvOptions, DataType};
///
/// let options = CsvOptions::new().dtype("zip", DataType::Utf8View).null_values(["-200"]).day_first(true);
/// ```
#[derive(Debug, Clone, Serialize, Deserialize)]
#[must_use]
pub struct CsvOptions {
    pub(crate) files: FileOptions,
    pub(super) delimiter: Option<u8>,
    pub(super) quote: Option<u8>,
    pub(super) header: Option<bool>,
    pub(super) skip_lines: Option<usize>,
    pub(super) encoding: Option<String>,
    pub(super) decimal_comma: Option<bool>,
    pub(super) day_first: Option<bool>,
    pub(super) dtypes: Vec<(String, DataType)>,
    pub(super) date_formats: Vec<(String, String)>,
    pub(super) null_values: Vec<String>,
    pub(super) rejects: Option<(PathBuf, bool)>,
    pub(super) partition_bytes: Option<u64>,
    pub(super) row_bytes_max: usize,
}

impl Default for CsvOptions {
    fn default() -> Self {
        Self {
            files: FileOptions::default(),
            delimiter: None,
            quote: Some(b'"'),
            header: None,
            skip_lines: None,
            encoding: None,
            decimal_comma: None,
            day_first: None,
            dtypes: Vec::new(),
            date_formats: Vec::new(),
            null_values: Vec::new(),
            rejects: None,
            partition_bytes: None,
            row_bytes_max: 8 << 20,
        }
    }
}

impl From<FileOptions> for CsvOptions {
    fn from(files: FileOptions) -> Self {
        Self { files, ..Self::default() }
    }
}

impl CsvOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The byte between fields. By default it is found among comma, semicolon, tab and bar.
    pub fn delimiter(self, delimiter: u8) -> Self {
        Self { delimiter: Some(delimiter), ..self }
    }

    /// The byte that quotes a field, or `None` if fields are never quoted.
    pub fn quote(self, quote: Option<u8>) -> Self {
        Self { quote, ..self }
    }

    /// Whether the first row holds names. Without, columns are `column_1`, `column_2` and so on.
    pub fn header(self, header: bool) -> Self {
        Self { header: Some(header), ..self }
    }

    /// How many lines come before the header. By default a title and blank lines are passed over.
    pub fn skip_lines(self, lines: usize) -> Self {
        Self { skip_lines: Some(lines), ..self }
    }

    /// The encoding of files without a byte-order mark, such as `windows-1252`. The default is UTF-8.
    pub fn encoding(self, label: impl Into<String>) -> Self {
        Self { encoding: Some(label.into()), ..self }
    }

    /// Whether `1,234` is a little more than one, or a thousand and more.
    pub fn decimal_comma(self, comma: bool) -> Self {
        Self { decimal_comma: Some(comma), ..self }
    }

    /// Whether `03/04/2020` is in April, or in March.
    pub fn day_first(self, day_first: bool) -> Self {
        Self { day_first: Some(day_first), ..self }
    }

    /// Declares a column's type. A value that is not of it is then an error, and widens nothing.
    pub fn dtype(mut self, column: impl Into<String>, of: DataType) -> Self {
        self.dtypes.push((column.into(), of));
        self
    }

    /// Declares a column to be dates or times in a `strftime` format, such as `%Y%m%d`.
    pub fn date_format(mut self, column: impl Into<String>, format: impl Into<String>) -> Self {
        self.date_formats.push((column.into(), format.into()));
        self
    }

    /// More values that mean null, in columns of any type.
    pub fn null_values(mut self, values: impl IntoIterator<Item: Into<String>>) -> Self {
        self.null_values.extend(values.into_iter().map(Into::into));
        self
    }

    /// Leaves malformed rows out, and lists them in a CSV file, with the file, line and reason of each.
    /// One that exists already is an error, unless `overwrite` is set.
    pub fn rejects(self, path: impl Into<PathBuf>, overwrite: bool) -> Self {
        Self { rejects: Some((path.into(), overwrite)), ..self }
    }

    /// About how much of a file makes a partition. By default it is between 1 and 32 MiB.
    pub fn partition_bytes(self, bytes: u64) -> Self {
        Self { partition_bytes: Some(bytes), ..self }
    }

    /// The longest row, and so the longest field: 8 MiB by default, and 1 GiB at most.
    pub fn row_bytes_max(self, bytes: usize) -> Self {
        Self { row_bytes_max: bytes.min(1 << 30), ..self }
    }

    /// As for [`FileOptions::alias`].
    pub fn alias(self, other: impl Into<String>, name: impl Into<String>) -> Self {
        Self { files: self.files.alias(other, name), ..self }
    }

    /// As for [`FileOptions::fill_missing`].
    pub fn fill_missing(self, fill_missing: bool) -> Self {
        Self { files: self.files.fill_missing(fill_missing), ..self }
    }

    /// As for [`FileOptions::source_column`].
    pub fn source_column(self, name: impl Into<String>) -> Self {
        Self { files: self.files.source_column(name), ..self }
    }
}
