//! Encodes rows as CSV or JSON Lines.

use std::path::Path;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{
    DataType, Float32Type, Float64Type, Int32Type, Int64Type, SchemaRef, TimeUnit,
    TimestampMicrosecondType,
};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use chrono::{Datelike, Timelike};
use serde::{Deserialize, Serialize};
use tidemill_bag::plumbing::Packing;
use tidemill_runtime::spill::Lease;

use super::Format;
use crate::exec::{Cx, Operator, Out, Sizes, Step, batch};
use crate::fault::{Res, refuse};

/// Appends a field of CSV, in quotes if it would otherwise be read as something else.
pub fn push_field(text: &mut Vec<u8>, field: &str, delimiter: u8) {
    let is_special =
        |&byte: &u8| (byte == delimiter) | (byte == b'"') | (byte == b'\n') | (byte == b'\r');
    if !field.is_empty() && !field.as_bytes().iter().fold(false, |any, byte| any | is_special(byte))
    {
        return text.extend_from_slice(field.as_bytes());
    }
    text.push(b'"');
    for part in field.split_inclusive('"') {
        text.extend_from_slice(part.as_bytes());
        text.extend(part.ends_with('"').then_some(b'"'));
    }
    text.push(b'"');
}

type Print<'a> = Box<dyn FnMut(usize, &mut Vec<u8>) -> Res + 'a>;

fn printer(column: &ArrayRef, delimiter: u8) -> Res<Print<'_>> {
    macro_rules! numbers {
        ($T:ty, $buffer:expr) => {{
            let (values, mut buffer) = (column.as_primitive::<$T>(), $buffer);
            Box::new(move |row, text| {
                text.extend_from_slice(buffer.format(values.value(row)).as_bytes());
                Ok(())
            })
        }};
    }
    let (any, mut field) = (ArrayFormatter::try_new(column, &FormatOptions::new())?, String::new());
    let mut any = move |row, text: &mut Vec<u8>| {
        field.clear();
        any.value(row).write(&mut field)?;
        push_field(text, &field, delimiter);
        Ok(())
    };
    Ok(match column.data_type() {
        DataType::Int64 => numbers!(Int64Type, itoa::Buffer::new()),
        DataType::Int32 => numbers!(Int32Type, itoa::Buffer::new()),
        DataType::Float64 => numbers!(Float64Type, ryu::Buffer::new()),
        DataType::Float32 => numbers!(Float32Type, ryu::Buffer::new()),
        DataType::Utf8View => Box::new(move |row, text| {
            push_field(text, column.as_string_view().value(row), delimiter);
            Ok(())
        }),
        DataType::Timestamp(TimeUnit::Microsecond, None) => Box::new(move |row, text| {
            let time = chrono::DateTime::from_timestamp_micros(
                column.as_primitive::<TimestampMicrosecondType>().value(row),
            );
            let Some(time) = time
                .map(|time| time.naive_utc())
                .filter(|time| time.nanosecond() == 0 && (0..10_000).contains(&time.year()))
            else {
                return any(row, text);
            };
            let (mut own, year) = (*b"0000-00-00T00:00:00", time.year() as u32);
            for (at, pair) in [
                (0, year / 100),
                (2, year % 100),
                (5, time.month()),
                (8, time.day()),
                (11, time.hour()),
                (14, time.minute()),
                (17, time.second()),
            ] {
                (own[at], own[at + 1]) = (b'0' + pair as u8 / 10, b'0' + pair as u8 % 10);
            }
            text.extend_from_slice(&own);
            Ok(())
        }),
        _ => Box::new(any),
    })
}

fn print_csv(batch: &RecordBatch, delimiter: u8, text: &mut Vec<u8>) -> Res {
    let column = |column| Ok((printer(column, delimiter)?, Array::logical_nulls(column)));
    let mut columns = batch.columns().iter().map(column).collect::<Res<Vec<_>>>()?;
    let quoted =
        batch.columns().iter().position(|column| !column.data_type().is_string()).unwrap_or(0);
    for row in 0..batch.num_rows() {
        let start = text.len();
        for (print, nulls) in &mut columns {
            if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
                print(row, text)?;
            }
            text.push(delimiter);
        }
        // A row of nothing but nulls would be taken for a blank line.
        if text.len() == start + columns.len() {
            text.splice(start + quoted..start + quoted, *b"\"\"");
        }
        text.pop();
        text.push(b'\n');
    }
    Ok(())
}

#[derive(Serialize, Deserialize)]
pub struct Encode {
    format: Format,
    schema: SchemaRef,
    packing: Packing,
}

struct Encoding<'a>(&'a Encode, Cx<'a>, Vec<u8>, Lease);

impl Encode {
    pub fn new(format: Format, schema: SchemaRef, path: &Path) -> Res<Self> {
        if let Some(field) = schema
            .fields()
            .iter()
            .find(|field| format != Format::Json && field.data_type().is_nested())
        {
            refuse!(
                "CSV cannot hold `{}`, which is {}; drop it, or write JSON Lines or Parquet",
                field.name(),
                field.data_type()
            );
        }
        Ok(Self { format, schema, packing: Packing::of_name(path) })
    }

    pub fn header(&self) -> Res<Vec<u8>> {
        let mut text = Vec::new();
        if let Format::Csv(delimiter) = self.format {
            for field in self.schema.fields() {
                push_field(&mut text, field.name(), delimiter);
                text.push(delimiter);
            }
            text.pop();
            text.push(b'\n');
        }
        Ok(self.packing.pack(&text)?.into())
    }
}

impl Step for Encode {
    fn name(&self) -> &str {
        if self.format == Format::Json { "to_json" } else { "to_csv" }
    }

    fn memory(&self, sizes: Sizes) -> usize {
        4 * sizes.chunk() + self.packing.packer_bytes()
    }

    fn start<'a>(&'a self, cx: Cx<'a>) -> Res<Box<dyn Operator + 'a>> {
        let lease = cx.lease("text", self.memory(cx.sizes) - 2 * cx.sizes.chunk())?;
        Ok(Box::new(Encoding(self, cx, Vec::new(), lease)))
    }
}

impl Operator for Encoding<'_> {
    fn push(&mut self, batch: RecordBatch, out: Out<'_>) -> Res {
        let (encode, chunk) = (self.0, self.1.sizes.chunk());
        batch::each_slice(batch, chunk / 8, &mut |slice, _| {
            if let Format::Csv(delimiter) = encode.format {
                print_csv(&slice, delimiter, &mut self.2)?;
            } else {
                let builder = arrow::json::WriterBuilder::new().with_explicit_nulls(true);
                let named =
                    batch::make(&encode.schema, slice.columns().to_vec(), slice.num_rows())?;
                builder
                    .build::<_, arrow::json::writer::LineDelimited>(&mut self.2)
                    .write(&named)?;
            }
            self.1.cover(&mut self.3, self.2.capacity())?;
            if self.2.len() >= chunk / 2 { self.finish(out) } else { Ok(()) }
        })
    }

    fn finish(&mut self, _: Out<'_>) -> Res {
        if !self.2.is_empty() {
            self.1.send(&self.0.packing.pack(&self.2)?)?;
        }
        self.2.clear();
        Ok(())
    }
}
