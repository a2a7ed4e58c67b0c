//! Rules out partitions by the least and the greatest value of their columns.

use std::collections::HashSet;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use arrow::datatypes::{DataType, Int64Type};
use datafusion_common::pruning::PruningStatistics;
use datafusion_common::{Column, ScalarValue};
use datafusion_pruning::PruningPredicateBuilder;

use crate::exec::batch;
use crate::exec::filter::{Test, TestKind};

/// A value for each partition, or a null where it is not known.
#[derive(Clone)]
pub struct Bounds {
    pub least: ArrayRef,
    pub greatest: ArrayRef,
    pub nulls: Option<ArrayRef>,
}

struct Known<'a> {
    names: Vec<&'a String>,
    bounds: Vec<Option<Bounds>>,
    rows: &'a ArrayRef,
}

impl Known<'_> {
    fn of(&self, column: &Column) -> Option<&Bounds> {
        self.bounds[self.names.iter().position(|name| **name == column.name)?].as_ref()
    }
}

impl PruningStatistics for Known<'_> {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        Some(self.of(column)?.least.clone())
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        Some(self.of(column)?.greatest.clone())
    }

    fn num_containers(&self) -> usize {
        self.rows.len()
    }

    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        self.of(column)?.nulls.clone()
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(self.rows.clone())
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}

/// Which partitions, of so many `rows` each, may have a row that passes the tests.
pub fn prune(
    tests: &[Test],
    rows: &ArrayRef,
    bounds_of: impl Fn(usize) -> Option<Bounds>,
) -> Vec<bool> {
    let mut kept = vec![true; rows.len()];
    let mut keep = |own: &mut dyn Iterator<Item = bool>| {
        kept.iter_mut().zip(own).for_each(|(all, own)| *all &= own)
    };
    for test in tests {
        let bounds = Vec::from_iter(test.columns.iter().map(|&column| bounds_of(column)));
        match &test.kind {
            TestKind::Expr(eval, schema) => {
                let known = Known {
                    names: schema.fields().iter().map(|field| field.name()).collect(),
                    bounds,
                    rows,
                };
                let predicate = PruningPredicateBuilder::new()
                    .with_file_schema(schema.clone())
                    .build(eval.physical());
                keep(
                    &mut predicate
                        .and_then(|predicate| predicate.prune(&known).ok())
                        .into_iter()
                        .flatten(),
                );
            }
            TestKind::Keys(index) if index.header.distinct == 0 => {
                keep(&mut std::iter::repeat(false))
            }
            TestKind::Keys(index) => {
                for (bounds, &(first, span)) in
                    bounds.iter().zip(index.header.ranges.iter().flatten())
                {
                    let wide = |values| batch::cast(values, &DataType::Int64).ok();
                    let Some((least, greatest)) =
                        bounds.as_ref().and_then(|b| wide(&b.least).zip(wide(&b.greatest)))
                    else {
                        continue;
                    };
                    let last = first.saturating_add_unsigned(span - 1);
                    let both = least
                        .as_primitive::<Int64Type>()
                        .iter()
                        .zip(greatest.as_primitive::<Int64Type>());
                    keep(&mut both.map(|(least, greatest)| {
                        least.is_none_or(|x| x <= last) && greatest.is_none_or(|x| x >= first)
                    }));
                }
            }
        }
    }
    kept
}
