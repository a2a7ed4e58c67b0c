//! Parquet files as a table, with a partition for each row group or each part of a large one.

mod hive;
mod read;

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, ArrayRef, UInt64Array, new_null_array};
use arrow::datatypes::{DataType, Schema, SchemaRef, TimeUnit};
use datafusion_common::ScalarValue;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::Type;
use parquet::file::metadata::RowGroupMetaData;
use tidemill_runtime::InputFile;

pub use hive::folder_name;

use super::columns::Typed;
use super::prune::{Bounds, prune};
use super::{FileOptions, Request, Scan, plain_type};
use crate::exec::{Source, batch};
use crate::fault::{Fault, Res};
use crate::plan::{ColumnGuess, Guess};

/// A row group with more rows is shared among tasks.
const PARTITION_ROWS_MAX: usize = 2 << 20;
/// Skipping to a part costs a look at every page before it.
const PARTS_MAX: usize = 64;

struct File {
    input: InputFile,
    metadata: ArrowReaderMetadata,
}

struct Part {
    file: usize,
    group: usize,
    rows: Range<usize>,
}

pub struct ParquetFiles {
    files: Vec<File>,
    typed: Typed,
    parts: Vec<Part>,
    guess: OnceLock<Guess>,
}

impl File {
    fn open(path: &Path) -> Res<Self> {
        let (input, file) = InputFile::new(path)?;
        let load = || {
            let found = ArrowReaderMetadata::load(&file, ArrowReaderOptions::new())?;
            let roots = found.parquet_schema().root_schema().get_fields();
            // Nanoseconds would overflow for the dates that Spark writes as INT96.
            let field =
                |(field, root): (&arrow::datatypes::FieldRef, &parquet::schema::types::TypePtr)| {
                    let of = match (
                        field.data_type(),
                        root.is_primitive().then(|| root.get_physical_type()),
                    ) {
                        (DataType::Timestamp(_, zone), Some(Type::INT96)) => {
                            DataType::Timestamp(TimeUnit::Microsecond, zone.clone())
                        }
                        (of, Some(Type::BYTE_ARRAY)) => plain_type(of),
                        (of, _) => of.clone(),
                    };
                    (**field).clone().with_data_type(of)
                };
            let schema =
                Schema::new(Vec::from_iter(found.schema().fields().iter().zip(roots).map(field)));
            let options = ArrowReaderOptions::new().with_schema(Arc::new(schema));
            Res::Ok(
                ArrowReaderMetadata::try_new(found.metadata().clone(), options)
                    .unwrap_or(found.clone()),
            )
        };
        Ok(Self { metadata: load().map_err(|fault: Fault| fault.in_file(path))?, input })
    }

    fn groups(&self) -> &[RowGroupMetaData] {
        self.metadata.metadata().row_groups()
    }

    /// The chunks of a row group that hold some of the file's columns.
    fn chunks<'a>(
        &'a self,
        group: usize,
        places: &'a [usize],
    ) -> impl Iterator<Item = &'a parquet::file::metadata::ColumnChunkMetaData> {
        let is_read = |leaf: usize| {
            places.binary_search(&self.metadata.parquet_schema().get_column_root_idx(leaf)).is_ok()
        };
        self.groups()[group]
            .columns()
            .iter()
            .enumerate()
            .filter(move |(leaf, _)| is_read(*leaf))
            .map(|(_, chunk)| chunk)
    }

    /// About the size of a row of some columns, once it is decoded.
    fn width(&self, group: usize, places: &[usize]) -> usize {
        let bytes = |chunk: &parquet::file::metadata::ColumnChunkMetaData| match chunk.column_type()
        {
            Type::BYTE_ARRAY => {
                16 * chunk.num_values()
                    + chunk
                        .unencoded_byte_array_data_bytes()
                        .unwrap_or(0)
                        .max(chunk.uncompressed_size())
            }
            _ => (8 * chunk.num_values()).max(chunk.uncompressed_size()),
        };
        (self.chunks(group, places).map(bytes).sum::<i64>()
            / self.groups()[group].num_rows().max(1)) as usize
    }
}

impl ParquetFiles {
    pub fn open(pattern: &Path, options: &FileOptions) -> Res<Self> {
        let (paths, constants) = hive::list(pattern)?;
        let files = paths.iter().map(|path| File::open(path)).collect::<Res<Vec<_>>>()?;
        let schemas =
            Vec::from_iter(files.iter().map(|file| (file.input.path(), &**file.metadata.schema())));
        let (typed, mut parts) = (Typed::new(&schemas, constants, options)?, Vec::new());
        for (at, file) in files.iter().enumerate() {
            for (group, rows) in
                file.groups().iter().map(|group| group.num_rows().max(0) as usize).enumerate()
            {
                let count = rows.div_ceil(PARTITION_ROWS_MAX).min(PARTS_MAX);
                parts.extend((0..count).map(|part| Part {
                    file: at,
                    group,
                    rows: rows * part / count..rows * (part + 1) / count,
                }));
            }
        }
        Ok(Self { files, typed, parts, guess: OnceLock::new() })
    }

    fn bounds(&self, column: usize) -> Option<Bounds> {
        let (of, mut all) =
            (self.typed.schema.field(column).data_type(), [const { Vec::new() }; 3]);
        if of.is_nested() {
            return None;
        }
        for parts in self.parts.chunk_by(|a, b| a.file == b.file) {
            let (at, unknown) = (parts[0].file, |of| new_null_array(of, parts.len()));
            let (file, groups) =
                (&self.files[at], || parts.iter().map(|part| &self.files[at].groups()[part.group]));
            let known = || -> Res<[ArrayRef; 3]> {
                let Some(place) = self.typed.place(at, column) else {
                    let value = self
                        .typed
                        .constant(at, column)
                        .map_or(Ok(unknown(of)), |value| value.to_array_of_size(parts.len()))?;
                    return Ok([value.clone(), value, unknown(&DataType::UInt64)]);
                };
                let (schema, metadata) =
                    (file.metadata.schema(), file.metadata.metadata().file_metadata());
                let converter = StatisticsConverter::try_new(
                    schema.field(place).name(),
                    schema,
                    file.metadata.parquet_schema(),
                )?
                .with_missing_null_counts_as_zero(false)
                .with_column_orders(metadata.column_orders().map(|orders| &orders[..]));
                let mut greatest = batch::cast(&converter.row_group_maxes(groups())?, of)?;
                if of.is_floating() {
                    // NaN sorts after every number, and statistics leave it out.
                    let may_have = converter
                        .row_group_nan_counts(groups())?
                        .iter()
                        .map(|count| count != Some(0))
                        .collect();
                    greatest = arrow::compute::nullif(&greatest, &may_have)?;
                }
                let is_whole = parts
                    .iter()
                    .all(|part| part.rows.len() as i64 == file.groups()[part.group].num_rows());
                let nulls = if is_whole {
                    Arc::new(converter.row_group_null_counts(groups())?)
                } else {
                    unknown(&DataType::UInt64)
                };
                Ok([batch::cast(&converter.row_group_mins(groups())?, of)?, greatest, nulls])
            };
            let own =
                known().unwrap_or_else(|_| [unknown(of), unknown(of), unknown(&DataType::UInt64)]);
            all.iter_mut().zip(own).for_each(|(all, own)| all.push(own));
        }
        let nulls = batch::concat(&all[2], &DataType::UInt64).ok();
        Some(Bounds {
            least: batch::concat(&all[0], of).ok()?,
            greatest: batch::concat(&all[1], of).ok()?,
            nulls,
        })
    }

    fn kept(&self, request: &Request<'_>) -> Res<Vec<bool>> {
        self.typed.require(request.columns, |file| self.files[file].input.path())?;
        let rows: ArrayRef = Arc::new(UInt64Array::from_iter_values(
            self.parts.iter().map(|part| part.rows.len() as u64),
        ));
        Ok(prune(request.tests, &rows, |column| self.bounds(column)))
    }

    fn column_guess(&self, column: usize, rows: f64) -> ColumnGuess {
        let of = self.typed.schema.field(column).data_type();
        let mut guess = ColumnGuess::of(of, rows);
        if let Some(part) = self.parts.first().filter(|_| !of.is_primitive()) {
            guess.width = self.files[part.file]
                .width(part.group, &self.typed.stored(part.file, &[column]))
                as f64;
        }
        let points = |values: &ArrayRef| -> Option<Vec<f64>> {
            let ends = [false, true].map(|descending| {
                arrow::compute::sort_limit(
                    values,
                    Some(arrow::compute::SortOptions::new(descending, false)),
                    Some(1),
                )
            });
            ends.into_iter()
                .map(|end| {
                    ColumnGuess::point(
                        &ScalarValue::try_from_array(&end.ok().filter(|end| !end.is_empty())?, 0)
                            .ok()?,
                    )
                })
                .collect()
        };
        let bounds = of.is_primitive().then(|| self.bounds(column)).flatten();
        guess.range = bounds
            .and_then(|bounds| Some((points(&bounds.least)?[0], points(&bounds.greatest)?[1])));
        if let Some((least, greatest)) =
            guess.range.filter(|_| of.is_integer() || *of == DataType::Date32)
        {
            guess.distinct = rows.min(greatest - least + 1.0);
        }
        guess
    }
}

impl Scan for ParquetFiles {
    fn name(&self) -> &'static str {
        "parquet"
    }

    fn schema(&self) -> SchemaRef {
        self.typed.schema.clone()
    }

    fn partitions(&self) -> usize {
        self.parts.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        8 * (self.parts[partition].rows.len() * self.typed.schema.fields().len()) as u64
    }

    fn guess(&self) -> Guess {
        /// The statistics of more columns than this are not worth reading for a guess.
        const STUDIED_MAX: usize = 100;
        let guess = || {
            let mut guess = Guess::of(
                &self.typed.schema,
                self.parts.iter().map(|part| part.rows.len() as f64).sum(),
            );
            let studied = 0..guess.columns.len().min(STUDIED_MAX);
            studied
                .for_each(|column| guess.columns[column] = self.column_guess(column, guess.rows));
            Guess { is_measured: true, ..guess }
        };
        self.guess.get_or_init(guess).clone()
    }

    fn source(self: Arc<Self>, request: &Request<'_>) -> Res<Arc<dyn Source>> {
        Ok(Arc::new(read::Read::new(self, request, false)?))
    }

    fn filtered_source(self: Arc<Self>, request: &Request<'_>) -> Res<Option<Arc<dyn Source>>> {
        Ok(Some(Arc::new(read::Read::new(self, request, true)?)))
    }
}
