//! What the footers say of the values in each part, for pruning and for guessing.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, new_null_array};
use arrow::compute::{SortOptions, sort_limit};
use arrow::datatypes::DataType;
use datafusion_common::ScalarValue;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::file::metadata::RowGroupMetaData;

use super::{ParquetFiles, Part};
use crate::exec::batch;
use crate::fault::Res;
use crate::io::prune::Bounds;
use crate::plan::{ColumnGuess, Guess};

/// How much of a footer is parsed at once.
const PARSED_BYTES_MAX: u64 = 256 << 10;
/// More parts or columns than these are not worth reading for a guess.
const SAMPLED_PARTS_MAX: usize = 32;
const STUDIED_COLUMNS_MAX: usize = 100;

/// The least value, the greatest value and the count of nulls.
type Ends = [ArrayRef; 3];

impl ParquetFiles {
    fn ends(&self, parts: &[&Part], groups: &[RowGroupMetaData], column: usize) -> Res<Ends> {
        let (at, of) = (parts[0].file, self.typed.schema.field(column).data_type());
        let (shape, unknown) = (&self.files[at].shape, |of| new_null_array(of, parts.len()));
        let Some(place) = self.typed.place(at, column) else {
            let constant = self.typed.constant(at, column);
            let value =
                constant.map_or(Ok(unknown(of)), |value| value.to_array_of_size(parts.len()))?;
            return Ok([value.clone(), value, unknown(&DataType::UInt64)]);
        };
        let converter = StatisticsConverter::try_new(
            shape.arrow.field(place).name(),
            &shape.arrow,
            &shape.parquet,
        )?
        .with_missing_null_counts_as_zero(false)
        .with_column_orders(shape.orders.as_deref());
        let mut greatest = batch::cast(&converter.row_group_maxes(groups)?, of)?;
        if of.is_floating() {
            // NaN sorts after every number, and statistics leave it out.
            let counts = converter.row_group_nan_counts(groups)?;
            greatest = arrow::compute::nullif(
                &greatest,
                &counts.iter().map(|count| count != Some(0)).collect(),
            )?;
        }
        let nulls = match parts
            .iter()
            .zip(groups)
            .all(|(part, group)| part.rows.len() as i64 == group.num_rows())
        {
            true => Arc::new(converter.row_group_null_counts(groups)?),
            false => unknown(&DataType::UInt64),
        };
        Ok([batch::cast(&converter.row_group_mins(groups)?, of)?, greatest, nulls])
    }

    /// The bounds of each of some columns in some parts.
    pub(super) fn bounds(&self, parts: &[&Part], columns: &[usize]) -> Res<Vec<Bounds>> {
        let types = |column: usize| {
            let of = self.typed.schema.field(column).data_type();
            [of, of, &DataType::UInt64]
        };
        let mut found = vec![[const { Vec::new() }; 3]; columns.len()];
        for own in parts.chunk_by(|a, b| a.file == b.file).filter(|_| !columns.is_empty()) {
            let (file, stored) =
                (&self.files[own[0].file], self.typed.stored(own[0].file, columns));
            let pages = (!stored.is_empty()).then(|| file.pages()).transpose()?;
            let first = &file.groups[own[0].group].place;
            for parts in own.chunks((PARSED_BYTES_MAX / (first.end - first.start)).max(1) as usize)
            {
                let groups = Vec::from_iter(parts.iter().map(|part| part.group));
                let metadata = pages.as_ref().map(|pages| file.describe(pages, &groups, &stored));
                let metadata =
                    metadata.transpose().map_err(|fault| fault.in_file(file.input.path()))?;
                let groups = metadata.as_ref().map_or(&[][..], |metadata| metadata.row_groups());
                for (found, &column) in found.iter_mut().zip(columns) {
                    let unknown = |_| types(column).map(|of| new_null_array(of, parts.len()));
                    let ends = self.ends(parts, groups, column).unwrap_or_else(unknown);
                    found
                        .iter_mut()
                        .zip(ends)
                        .for_each(|(all, own)| all.push(batch::compact(&own)));
                }
            }
        }
        let whole = |(found, &column): ([Vec<ArrayRef>; 3], &usize)| {
            let all = |at: usize| batch::concat(&found[at], types(column)[at]);
            Ok(Bounds { least: all(0)?, greatest: all(1)?, nulls: Some(all(2)?) })
        };
        found.into_iter().zip(columns).map(whole).collect()
    }

    /// Mends a guess that rests on types alone.
    pub(super) fn study(&self, guess: &mut Guess) -> Res {
        let Some(first) = self.parts.first() else { return Ok(()) };
        let of = |column: usize| self.typed.schema.field(column).data_type();
        let (numbers, others): (Vec<_>, Vec<_>) = (0..guess.columns.len().min(STUDIED_COLUMNS_MAX))
            .partition(|&at| of(at).is_primitive());
        let file = &self.files[first.file];
        let metadata = file.describe(&file.pages()?, &[first.group], &[])?;
        for column in others {
            if let Some(place) = self.typed.place(first.file, column) {
                guess.columns[column].width = file.shape.width(metadata.row_group(0), place) as f64;
            }
        }
        let step = self.parts.len().div_ceil(SAMPLED_PARTS_MAX);
        let sample = Vec::from_iter(self.parts.iter().step_by(step).chain(self.parts.last()));
        for (bounds, column) in self.bounds(&sample, &numbers)?.into_iter().zip(numbers) {
            let end = |values: &ArrayRef, descending| {
                let end = sort_limit(values, Some(SortOptions::new(descending, false)), Some(1));
                ColumnGuess::point(
                    &ScalarValue::try_from_array(&end.ok().filter(|end| !end.is_empty())?, 0)
                        .ok()?,
                )
            };
            let own = &mut guess.columns[column];
            own.range = end(&bounds.least, false).zip(end(&bounds.greatest, true));
            if let Some((least, greatest)) =
                own.range.filter(|_| of(column).is_integer() || *of(column) == DataType::Date32)
            {
                own.distinct = guess.rows.min(greatest - least + 1.0);
            }
        }
        Ok(())
    }
}
