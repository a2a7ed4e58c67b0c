//! A frame that has been computed.

use std::fmt;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::SchemaRef;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use serde::de::DeserializeOwned;
use serde_arrow::utils::Item;
use tidemill_runtime::Result;

use crate::exec::batch;
use crate::fault::{Res, outward};

/// How many rows are printed, and how many characters of a value, unless all are asked for.
const SHOWN: (usize, usize) = (20, 60);

/// Rows in the program's own memory, as Arrow batches.
///
/// It prints as a table of its first and last rows. `{:.100}` prints up to a hundred, and `{:#}` all
/// of them in full.
#[derive(Clone)]
pub struct Table {
    pub(super) schema: SchemaRef,
    pub(super) batches: Vec<RecordBatch>,
}

pub(super) fn rows_of<T: DeserializeOwned>(batch: &RecordBatch) -> Res<Vec<T>> {
    Ok(serde_arrow::from_record_batch(batch)?)
}

impl Table {
    /// The columns and their types.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// The rows, in order.
    pub fn batches(&self) -> &[RecordBatch] {
        &self.batches
    }

    /// How many rows it has.
    pub fn len(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }

    /// Whether it has no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// All the rows as one batch.
    ///
    /// # Errors
    /// If a column is too long for one array.
    pub fn to_batch(&self) -> Result<RecordBatch> {
        outward(|| Ok(arrow::compute::concat_batches(&self.schema, &self.batches)?))
    }

    /// One column as one array.
    ///
    /// # Errors
    /// If there is none of that name.
    pub fn column(&self, name: &str) -> Result<ArrayRef> {
        outward(|| {
            let at = super::find_column(&self.schema, name)?;
            batch::concat(
                &Vec::from_iter(self.batches.iter().map(|batch| batch.column(at).clone())),
                self.schema.field(at).data_type(),
            )
        })
    }

    /// One column as Rust values. Use an `Option` if it may have nulls.
    ///
    /// # Errors
    /// If there is none of that name, or a value is not a `T`.
    pub fn values<T: DeserializeOwned>(&self, name: &str) -> Result<Vec<T>> {
        let column = self.column(name)?;
        outward(|| {
            let (schema, rows) =
                (batch::schema_of([("item", column.data_type().clone())]), column.len());
            let items = rows_of::<Item<T>>(&batch::make(&schema, vec![column], rows)?);
            Ok(items
                .map_err(|fault| fault.context(format_args!("cannot read `{name}`")))?
                .into_iter()
                .map(|item| item.0)
                .collect())
        })
    }

    /// The rows as structs, whose fields are matched by name, or as tuples.
    ///
    /// # Errors
    /// If a row is not a `T`.
    pub fn rows<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        let mut rows = Vec::with_capacity(self.len());
        outward(|| {
            self.batches.iter().try_for_each(|batch| rows_of(batch).map(|more| rows.extend(more)))
        })?;
        Ok(rows)
    }
}

/// Text that cannot steer a terminal, of at most `most` characters.
fn printable(text: &str, most: usize) -> String {
    let mut shown = String::new();
    for c in text.chars().take(most) {
        if c.is_control() { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown.extend(text.chars().nth(most).map(|_| '…'));
    shown
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rows, chars) = if f.alternate() {
            (usize::MAX, usize::MAX)
        } else {
            (f.precision().unwrap_or(SHOWN.0), SHOWN.1)
        };
        let (len, fields, options) =
            (self.len(), self.schema.fields(), FormatOptions::new().with_null("null"));
        let hidden = rows.div_ceil(2).min(len)..len.saturating_sub(rows / 2);
        let (mut lines, mut at) =
            (vec![Vec::from_iter(fields.iter().map(|field| printable(field.name(), chars)))], 0);
        for batch in &self.batches {
            let formatters =
                batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options).ok());
            let formatters = Vec::from_iter(formatters);
            for row in 0..batch.num_rows() {
                let cell = |own: &Option<ArrayFormatter<'_>>| {
                    own.as_ref()
                        .map_or("?".into(), |own| printable(&own.value(row).to_string(), chars))
                };
                match hidden.contains(&at) {
                    true if at == hidden.start => lines.push(vec!["…".into(); fields.len()]),
                    true => {}
                    false => lines.push(formatters.iter().map(cell).collect()),
                }
                at += 1;
            }
        }
        let widths = Vec::from_iter(
            (0..fields.len())
                .map(|at| lines.iter().map(|line| line[at].chars().count()).max().unwrap_or(0)),
        );
        lines.insert(1, widths.iter().map(|&width| "─".repeat(width)).collect());
        for line in lines {
            let cells = line.iter().zip(&widths).zip(fields).map(|((cell, width), field)| {
                let gap = " ".repeat(width - cell.chars().count());
                if field.data_type().is_numeric() { gap + cell } else { cell.clone() + &gap }
            });
            writeln!(f, "{}", Vec::from_iter(cells).join("  ").trim_end())?;
        }
        write!(f, "({len} row{})", if len == 1 { "" } else { "s" })
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
