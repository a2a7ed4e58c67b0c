//! The functions of a frame that are computed here: sums, means, extremes, variances, and picking a row.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, PrimitiveArray, RecordBatch};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Decimal128Type, Float64Type, Int64Type};
use datafusion_common::DFSchema;
use datafusion_expr::expr::{NullTreatment, WindowFunction};
use datafusion_expr::lit;

use super::cursor::Queue;
use super::frame::{Frame, Input, Merging};
use super::function::integer;
use crate::exec::aggregate::{Spread, counted, narrow};
use crate::exec::batch;
use crate::exec::eval::Eval;
use crate::fault::Res;

#[derive(Clone, Copy)]
enum Op {
    Count,
    Sum,
    Mean,
    Extreme {
        max: bool,
    },
    Spread {
        sample: bool,
        root: bool,
    },
    /// The value of the row that is so far from the first, or of the last.
    Pick {
        from_first: Option<i64>,
        skips_nulls: bool,
    },
}

pub struct Sliding {
    op: Op,
    value: Eval,
    filter: Option<Eval>,
    pub frame: Frame,
    of: DataType,
}

/// Turns the bits of a float into an integer that has its place in their total order, and back.
fn flip(bits: i64) -> i64 {
    bits ^ (bits >> 63 & i64::MAX)
}

fn column<T: ArrowPrimitiveType, S>(
    states: &[S],
    value: impl Fn(&S) -> Option<T::Native>,
) -> PrimitiveArray<T> {
    let (mut values, mut has_nulls) = (vec![T::Native::default(); states.len()], false);
    for (slot, value) in values.iter_mut().zip(states.iter().map(&value)) {
        has_nulls |= value.is_none();
        *slot = value.unwrap_or_default();
    }
    let valid = || BooleanBuffer::collect_bool(states.len(), |at| value(&states[at]).is_some());
    PrimitiveArray::new(values.into(), has_nulls.then(|| NullBuffer::new(valid())))
}

impl Sliding {
    pub fn new(call: &WindowFunction, schema: &DFSchema, of: &DataType) -> Res<Option<Self>> {
        let (params, name) = (&call.params, call.fun.name());
        let (Some(frame), [value, rest @ ..], false) =
            (Frame::new(&params.window_frame), &params.args[..], params.distinct)
        else {
            return Ok(None);
        };
        let (value, skips_nulls) =
            (Eval::new(value, schema)?, params.null_treatment == Some(NullTreatment::IgnoreNulls));
        let from = value.data_type();
        let is_integer = from.is_integer() && *from != DataType::UInt64;
        let op = match name {
            "nth_value" if !skips_nulls && let Some(nth @ 1..) = rest.first().and_then(integer) => {
                Op::Pick { from_first: Some(nth - 1), skips_nulls }
            }
            _ if !rest.is_empty() => return Ok(None),
            "first_value" | "last_value" => {
                Op::Pick { from_first: (name == "first_value").then_some(0), skips_nulls }
            }
            "count" => Op::Count,
            "sum"
                if from.is_integer()
                    || matches!(from, DataType::Float64 | DataType::Decimal128(..)) =>
            {
                Op::Sum
            }
            "avg" if *from == DataType::Float64 => Op::Mean,
            "min" | "max"
                if is_integer
                    || from.is_floating()
                    || matches!(from, DataType::Timestamp(..) | DataType::Date32) =>
            {
                Op::Extreme { max: name == "max" }
            }
            "var" | "var_pop" | "stddev" | "stddev_pop" if *from == DataType::Float64 => {
                Op::Spread { sample: !name.ends_with("pop"), root: name.starts_with("std") }
            }
            _ => return Ok(None),
        };
        let filter = params.filter.as_ref().map(|filter| Eval::new(filter, schema)).transpose()?;
        Ok(Some(Self { op, value, filter, frame, of: of.clone() }))
    }

    /// How many rows of its partition come before each row or tie with it.
    pub fn rows_up_to_peers(schema: &DFSchema) -> Res<Self> {
        let (value, frame) = (Eval::new(&lit(1i64), schema)?, Frame::UP_TO_PEERS);
        Ok(Self { op: Op::Count, value, filter: None, frame, of: DataType::Int64 })
    }

    pub fn values<'a>(&'a self, input: Input<'a>) -> Res<Queue<'a>> {
        let is_float = self.value.data_type().is_floating();
        match self.op {
            Op::Count => self.slide::<Int64Type, i64>(
                input,
                |_| 1,
                |a, b| a + b,
                |all| Ok(Arc::new(Int64Array::from(all))),
            ),
            op @ (Op::Sum | Op::Mean) if is_float => self.slide::<Float64Type, (f64, f64)>(
                input,
                |x| (x, 1.0),
                |a, b| (a.0 + b.0, a.1 + b.1),
                move |all| {
                    let value = |&(sum, count): &(f64, f64)| {
                        (count > 0.0).then_some(if matches!(op, Op::Mean) {
                            sum / count
                        } else {
                            sum
                        })
                    };
                    Ok(Arc::new(column::<Float64Type, _>(&all, value)))
                },
            ),
            Op::Sum | Op::Mean => self.slide::<Decimal128Type, (i128, bool)>(
                input,
                |x| (x, true),
                |a, b| (a.0.saturating_add(b.0), a.1 | b.1),
                |all| narrow(column(&all, |&(sum, any)| any.then_some(sum)), &self.of),
            ),
            Op::Extreme { max } if is_float => self.extreme::<Float64Type>(
                input,
                max,
                |x| flip(x.to_bits() as i64),
                |key| f64::from_bits(flip(key) as u64),
            ),
            Op::Extreme { max } => self.extreme::<Int64Type>(input, max, |x| x, |key| key),
            Op::Pick { from_first, .. } => {
                // The state is the first row with its bits inverted, and the row after the last.
                let place = move |&(first, end): &(u64, u64)| {
                    let place = from_first
                        .map_or(Some(end as i64 - 1), |rows| rows.checked_add(!first as i64));
                    place.filter(|&place| end > 0 && place < end as i64)
                };
                let places = self.slide::<Int64Type, _>(
                    input,
                    |row| (!row as u64, row as u64 + 1),
                    |a, b| (a.0.max(b.0), a.1.max(b.1)),
                    move |all| Ok(Arc::new(column::<Int64Type, _>(&all, place))),
                )?;
                let values = (input.open)()?.map(|batch| self.value.values(&batch?));
                Ok(Queue::new(self.of.clone(), values).at(places))
            }
            Op::Spread { sample, root } => {
                self.slide::<Float64Type, _>(input, Spread::of, Spread::and, move |all| {
                    Ok(Arc::new(column::<Float64Type, _>(&all, |own| own.value(sample, root))))
                })
            }
        }
    }

    /// Either extreme is the greatest of some unsigned keys, which takes no branch.
    fn extreme<'a, T: ArrowPrimitiveType>(
        &'a self,
        input: Input<'a>,
        max: bool,
        key_of: impl Fn(T::Native) -> i64 + 'a,
        value_of: impl Fn(i64) -> T::Native + 'a,
    ) -> Res<Queue<'a>> {
        let mask = if max { i64::MIN } else { i64::MAX };
        self.slide::<T, (u64, bool)>(
            input,
            move |x| ((key_of(x) ^ mask) as u64, true),
            |a, b| (a.0.max(b.0), a.1 | b.1),
            move |all| {
                let value = |&(key, any): &(u64, bool)| any.then_some(value_of(key as i64 ^ mask));
                Ok(Arc::new(column::<T, _>(&all, value)))
            },
        )
    }

    fn slide<'a, T: ArrowPrimitiveType, S: Copy + Default + 'a>(
        &'a self,
        input: Input<'a>,
        state_of: impl Fn(T::Native) -> S + 'a,
        and: impl Fn(S, S) -> S + Copy + 'a,
        finish: impl Fn(Vec<S>) -> Res<ArrayRef> + 'a,
    ) -> Res<Queue<'a>> {
        let states_of = move |batch: &RecordBatch, seen: i64| {
            let (values, filter) = (
                self.value.values(batch)?,
                self.filter.as_ref().map(|filter| filter.mask(batch)).transpose()?,
            );
            let keeps_nulls = matches!(self.op, Op::Pick { skips_nulls: false, .. });
            let mask = counted(
                if keeps_nulls { &[] } else { std::slice::from_ref(&values) },
                filter.as_ref(),
            );
            let numbers: ArrayRef = match (self.op, values.data_type(), T::DATA_TYPE) {
                (Op::Count | Op::Pick { .. }, ..) => {
                    Arc::new(Int64Array::from(Vec::from_iter(seen..seen + values.len() as i64)))
                }
                (_, DataType::Decimal128(..), _) => values,
                (_, _, DataType::Decimal128(..)) => {
                    batch::cast(&values, &DataType::Decimal128(38, 0))?
                }
                (_, _, to) => batch::cast(&values, &to)?,
            };
            let mut states = Vec::from_iter(
                numbers.as_primitive::<T>().values().iter().map(|&value| state_of(value)),
            );
            mask.iter()
                .for_each(|mask| (!mask).set_indices().for_each(|row| states[row] = S::default()));
            Ok(states)
        };
        let of = if let Op::Pick { .. } = self.op { DataType::Int64 } else { self.of.clone() };
        Merging { states_of, and, finish, of }.over(self.frame, input)
    }
}
