//! The commands for tables.

use std::path::{Path, PathBuf};

use tidemill::frame::{CsvOptions, DataFrame, DataType, TimeUnit, sql};
use tidemill::{Lazy, Plot, Result};

use crate::print;

/// Each is the option of `CsvOptions` that errors name.
#[derive(clap::Args)]
#[command(next_help_heading = "Tables")]
pub struct Reading {
    /// The character between fields, or "tab"; by default it is found
    #[arg(long, value_name = "CHAR", value_parser = character)]
    delimiter: Option<u8>,
    /// The character that quotes fields, or "none"
    #[arg(long, value_name = "CHAR", value_parser = character)]
    quote: Option<u8>,
    /// Whether the first row holds names
    #[arg(long, value_name = "BOOL")]
    header: Option<bool>,
    /// How many lines come before the header
    #[arg(long, value_name = "N")]
    skip_lines: Option<usize>,
    /// The encoding of text that is not UTF-8, such as windows-1252
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// Whether 1,234 is a little more than one
    #[arg(long, value_name = "BOOL")]
    decimal_comma: Option<bool>,
    /// Whether 03/04/2020 is in April
    #[arg(long, value_name = "BOOL")]
    day_first: Option<bool>,
    /// Declares a type: text, int, float, bool, date, time, or Arrow's name for one
    #[arg(long, value_name = "[TABLE.]COLUMN=TYPE", value_parser = dtype)]
    dtype: Vec<(String, DataType)>,
    /// Declares dates in a strftime format
    #[arg(long, value_name = "[TABLE.]COLUMN=FORMAT", value_parser = pair)]
    date_format: Vec<(String, String)>,
    /// One more value that means null
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    null_value: Vec<String>,
    /// Reads the column that some files call OTHER as NAME
    #[arg(long, value_name = "OTHER=NAME", value_parser = pair)]
    alias: Vec<(String, String)>,
    /// Gives nulls for a column that a file lacks
    #[arg(long)]
    fill_missing: bool,
    /// Adds a column with the path of each row's file
    #[arg(long, value_name = "NAME")]
    source_column: Option<String>,
    /// Lists malformed rows in this file, and leaves them out; with several tables, each has its name added
    #[arg(long, value_name = "FILE")]
    rejects: Option<PathBuf>,
    /// The longest row, in bytes
    #[arg(long, value_name = "N")]
    row_bytes_max: Option<usize>,
}

/// "none" is 0.
fn character(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        b"none" => Ok(0),
        &[byte] => Ok(byte),
        _ => Err("it is not one ASCII character"),
    }
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("it has no `=`")
}

fn dtype(text: &str) -> Result<(String, DataType), &'static str> {
    let (column, name) = text.rsplit_once('=').ok_or("it has no `=`")?;
    let of = match name {
        "text" => DataType::Utf8View,
        "int" => DataType::Int64,
        "float" => DataType::Float64,
        "bool" => DataType::Boolean,
        "date" => DataType::Date32,
        "time" => DataType::Timestamp(TimeUnit::Microsecond, None),
        _ => name.parse().map_err(|_| "it is not a type")?,
    };
    Ok((column.into(), of))
}

impl Reading {
    /// Opens the table `name`, which is one of `all`.
    pub fn open(
        &self,
        pattern: &Path,
        name: &str,
        all: &[&str],
        overwrite: bool,
    ) -> Result<DataFrame> {
        let own =
            |column: &String| match column.split_once('.').filter(|(table, _)| all.contains(table))
            {
                Some((table, column)) => (table == name).then(|| column.to_owned()),
                None => Some(column.clone()),
            };
        let mut options =
            CsvOptions::new().null_values(&self.null_value).fill_missing(self.fill_missing);
        options = self.delimiter.into_iter().fold(options, CsvOptions::delimiter);
        options = self
            .quote
            .into_iter()
            .fold(options, |all, quote| all.quote((quote != 0).then_some(quote)));
        options = self.header.into_iter().fold(options, CsvOptions::header);
        options = self.skip_lines.into_iter().fold(options, CsvOptions::skip_lines);
        options = self.encoding.iter().fold(options, CsvOptions::encoding);
        options = self.decimal_comma.into_iter().fold(options, CsvOptions::decimal_comma);
        options = self.day_first.into_iter().fold(options, CsvOptions::day_first);
        options = self.source_column.iter().fold(options, CsvOptions::source_column);
        options = self.row_bytes_max.into_iter().fold(options, CsvOptions::row_bytes_max);
        options = self.alias.iter().fold(options, |all, (other, name)| all.alias(other, name));
        for (column, of) in &self.dtype {
            options =
                own(column).into_iter().fold(options, |all, column| all.dtype(column, of.clone()));
        }
        for (column, format) in &self.date_format {
            options = own(column)
                .into_iter()
                .fold(options, |all, column| all.date_format(column, format));
        }
        if let Some(path) = &self.rejects {
            options = options.rejects(
                if all.len() > 1 {
                    path.with_extension(format!("{name}.csv"))
                } else {
                    path.clone()
                },
                overwrite,
            );
        }
        DataFrame::read(pattern, options)
    }
}

/// Whether a path or a glob names a table, and not a dataset.
pub fn is_table(pattern: &Path) -> bool {
    let has = |mark: &&str| tidemill::storage::is_file(&pattern.join(mark)).unwrap_or(false);
    let is_zarr = || ["zarr.json", ".zgroup", ".zarray"].iter().any(has);
    if tidemill::storage::is_dir(pattern) { !is_zarr() } else { DataFrame::is_table(pattern) }
}

pub fn info(frame: &DataFrame) -> Result<()> {
    let columns =
        frame.dtypes().into_iter().map(|(name, of)| (name.escape_debug().to_string(), of));
    let columns = Vec::from_iter(columns);
    let width = columns.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
    columns.iter().try_for_each(|(name, of)| print(format_args!("{name:width$}  {of}")))?;
    // Files that lack some columns are still worth describing.
    match frame.head(5)?.compute() {
        Ok(rows) => print(format_args!("\n{rows}")),
        Err(error) => print(format_args!("\nThe first rows cannot be read: {error}")),
    }
}

pub fn export(
    frame: &DataFrame,
    out: &Path,
    partition_by: &[String],
    overwrite: bool,
) -> Result<()> {
    if !partition_by.is_empty() {
        return frame.to_parquet(out).partition_by(partition_by)?.overwrite(overwrite).compute();
    }
    if out.extension().is_some_and(|ending| ending == "png" || ending == "svg") {
        tidemill::runtime::OutputFile::check(out, overwrite)?;
        return frame.compute()?.plot(out);
    }
    frame.write(out)?.overwrite(overwrite).compute()
}

#[derive(clap::Args)]
pub struct Sql {
    /// One SELECT
    query: String,
    /// A table: a file, a glob in quotes, or a folder of Parquet files
    #[arg(long, value_name = "NAME=GLOB", value_parser = pair, num_args = 1..)]
    table: Vec<(String, String)>,
    /// Where the result goes: .csv, .tsv, .jsonl, .parquet, .arrow, .png or .svg; by default it is printed
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Writes a folder of Parquet files, with a folder for each value of this column
    #[arg(long, value_name = "COLUMN", requires = "out")]
    partition_by: Vec<String>,
    /// Replaces the output if it exists
    #[arg(long)]
    overwrite: bool,
    /// The most rows to print
    #[arg(long, value_name = "N", default_value_t = 100)]
    rows: usize,
    /// Prints the plan instead of running it
    #[arg(long)]
    explain: bool,
    #[command(flatten)]
    reading: Reading,
}

impl Sql {
    pub fn run(&self) -> Result<()> {
        let names = Vec::from_iter(self.table.iter().map(|(name, _)| &**name));
        let open = |(name, pattern): &(String, String)| {
            self.reading.open(pattern.as_ref(), name, &names, self.overwrite)
        };
        let tables = self.table.iter().map(open).collect::<Result<Vec<_>>>()?;
        let result = sql(&self.query, names.iter().copied().zip(&tables))?;
        match &self.out {
            _ if self.explain => print(result.explain()?),
            Some(out) => export(&result, out, &self.partition_by, self.overwrite),
            None => match result.head(self.rows.saturating_add(1))?.compute()? {
                all if all.len() <= self.rows => print(format_args!("{all:#}")),
                more => {
                    let first = DataFrame::from_batches([more.to_batch()?.slice(0, self.rows)])?
                        .compute()?;
                    print(format_args!("{first:#}, and there are more; use --rows or --out"))
                }
            },
        }
    }
}
