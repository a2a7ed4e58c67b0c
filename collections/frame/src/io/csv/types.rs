//! The types of a table's columns, from what the cells of each file allow.

use arrow::datatypes::{DataType, SchemaRef};
use serde::{Deserialize, Serialize};
use tidemill_runtime::Error;

use super::kinds::{Kind, Reading, Readings};
use super::{CsvFile, CsvOptions, dates};
use crate::exec::batch;
use crate::fault::{Fault, Res, refuse};
use crate::io::columns::Columns;

/// What the options say of a column.
#[derive(Clone, Serialize, Deserialize)]
pub struct Declared {
    pub kind: Kind,
    pub of: DataType,
    pub format: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Types {
    /// For each file and column. A column that a file lacks allows all.
    pub readings: Vec<Vec<Readings>>,
    /// The files and columns that have been read through, and are in doubt even so.
    pub surveyed: Vec<(usize, usize)>,
    pub declared: Vec<Option<Declared>>,
    /// Whether each column comes last and has no name, as a stray delimiter leaves it.
    is_stray: Vec<bool>,
    has_commas: Vec<bool>,
    pub kinds: Vec<Kind>,
    /// The columns of the schema. Strays are left out while they are blank.
    pub shown: Vec<usize>,
    pub schema: SchemaRef,
}

impl Types {
    pub fn new(files: &[CsvFile], columns: &Columns, options: &CsvOptions) -> Res<Self> {
        let mut declared = vec![None; columns.names.len()];
        for (name, of) in &options.dtypes {
            let of = crate::io::plain_type(of);
            if of.is_nested() || !arrow::compute::can_cast_types(&DataType::Utf8View, &of) {
                refuse!("`{name}` cannot be read from CSV as {of}");
            }
            declared[columns.find(name)?] =
                Some(Declared { kind: Kind::of(&of), of, format: None });
        }
        for (name, format) in &options.date_formats {
            let Some(has) = dates::format_has(format) else {
                refuse!("`{format}` is not a `strftime` format")
            };
            let kind = if has.1 {
                Kind::Zoned
            } else if has.0 {
                Kind::Time
            } else {
                Kind::Date
            };
            let own = &mut declared[columns.find(name)?];
            *own = Some(Declared {
                kind,
                of: own.take().map_or(kind.data_type(), |own| own.of),
                format: Some(format.clone()),
            });
        }
        let sampled = |file: &CsvFile, place: Option<usize>, declared: &Option<Declared>| {
            let all = Readings::allowed(options, declared.as_ref().map(|declared| declared.kind));
            let cells = place
                .into_iter()
                .flat_map(|place| file.head.sample.iter().map(move |row| &row[place]));
            let is_read = |cell: &&String| {
                !options.null_values.contains(cell)
                    && declared.as_ref().is_none_or(|own| own.format.is_none())
            };
            let narrow = |all: Readings, cell: &String| {
                Some(all.reading(cell, declared.is_some()))
                    .filter(|left| !left.is_empty())
                    .unwrap_or(all)
            };
            cells.filter(is_read).fold(all, narrow)
        };
        let both = || files.iter().zip(&columns.places);
        let readings = both().map(|(file, places)| {
            places.iter().zip(&declared).map(|(&place, own)| sampled(file, place, own)).collect()
        });
        let is_stray = |column: usize| {
            let is_last = |(file, places): (&CsvFile, &Vec<Option<usize>>)| {
                places[column].is_none_or(|place| {
                    place > 0 && file.head.names[place..].iter().all(String::is_empty)
                })
            };
            options.header != Some(false) && both().all(is_last)
        };
        let mut types = Self {
            readings: readings.collect(),
            surveyed: Vec::new(),
            is_stray: (0..declared.len()).map(is_stray).collect(),
            has_commas: files.iter().map(|file| file.head.syntax.delimiter == b',').collect(),
            declared,
            kinds: Vec::new(),
            shown: Vec::new(),
            schema: batch::unnamed([]),
        };
        types.settle(columns);
        Ok(types)
    }

    /// The spelling that a file has a column in, or else the two that it might be in.
    fn spelling(&self, file: usize, column: usize, kind: Kind) -> Result<u8, [u8; 2]> {
        let own = self.readings[file][column];
        let Some((dates, both)) = own.doubt().filter(|_| kind != Kind::Text) else {
            return Ok(own.spelling(kind));
        };
        let agreed = |others: &mut dyn Iterator<Item = &Readings>| {
            let mut found = others.filter_map(|other| other.evidence(dates));
            found.next().filter(|&first| found.all(|other| other == first))
        };
        let in_file = agreed(&mut self.readings[file].iter());
        let usual = (!dates && self.has_commas[file]).then_some(false);
        let found = in_file
            .or(usual)
            .or_else(|| agreed(&mut self.readings.iter().map(|other| &other[column])));
        found.map(|is_second| both[usize::from(is_second)]).ok_or(both)
    }

    pub fn is_in_doubt(&self, file: usize, column: usize) -> bool {
        self.spelling(file, column, self.kinds[column]).is_err()
    }

    pub fn reading(
        &self,
        files: &[CsvFile],
        file: usize,
        column: usize,
        name: &str,
    ) -> Res<Reading> {
        let (kind, is_declared) = (self.kinds[column], self.declared[column].is_some());
        let Ok(spelling) = self.spelling(file, column, kind) else {
            let why = match self.readings[file][column].doubt() {
                Some((true, _)) => {
                    "every date can be read with the day first or with the month first; set `day_first`"
                }
                _ => {
                    "every number can be read with a decimal comma or with a decimal point; set `decimal_comma`"
                }
            };
            return Err(Error::format(format_args!(
                "{}, column `{name}`: {why}",
                files[file].text.input.path().display()
            ))
            .into());
        };
        Ok(Reading { kind, spelling, is_declared })
    }

    fn settle(&mut self, columns: &Columns) {
        let kind = |column: usize| {
            let allows = |file: usize, kind| match self.spelling(file, column, kind) {
                Ok(spelling) => self.readings[file][column].has(kind, spelling),
                Err(both) => {
                    both.iter().all(|&spelling| self.readings[file][column].has(kind, spelling))
                }
            };
            let narrowest = || {
                Kind::ALL
                    .into_iter()
                    .find(|&kind| (0..self.readings.len()).all(|file| allows(file, kind)))
            };
            self.declared[column]
                .as_ref()
                .map(|own| own.kind)
                .or_else(narrowest)
                .unwrap_or(Kind::Text)
        };
        self.kinds = (0..columns.names.len()).map(kind).collect();
        self.shown = (0..self.kinds.len())
            .filter(|&column| !self.is_stray[column] || self.kinds[column] != Kind::Blank)
            .collect();
        let field = |&column: &usize| {
            let declared = self.declared[column].as_ref().map(|own| own.of.clone());
            (columns.names[column].clone(), declared.unwrap_or(self.kinds[column].data_type()))
        };
        let source = columns.options.source_column.clone().map(|name| (name, DataType::Utf8View));
        let schema = batch::schema_of(self.shown.iter().map(field).chain(source));
        if schema != self.schema {
            self.schema = schema;
        }
    }

    /// Takes in what the cells of a file's columns have ruled out, each with where the first of them is.
    /// Returns whether the rows that have been read so far may have been read wrong.
    pub fn learn(
        &mut self,
        files: &[CsvFile],
        columns: &Columns,
        found: &[(usize, usize, Readings, u64)],
    ) -> Option<Fault> {
        let &(file, column, _, offset) = found.first()?;
        let before = self.kinds[column];
        for &(file, column, readings, _) in found {
            self.readings[file][column] = self.readings[file][column].and(readings);
        }
        self.settle(columns);
        let why = format_args!(
            "`{}` was taken for {} by its first rows, and some have been delivered, but this row differs; declare it with `dtype`, as {}",
            columns.names[column],
            before.data_type(),
            self.kinds[column].data_type()
        );
        Some(Fault::Replan(Some(files[file].text.bad_line(offset, why))))
    }
}
