//! The functions of a frame that are computed here: sums, means, extremes, variances, and picking a row.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Decimal128Array, Float64Array, Int64Array, RecordBatch};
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
    frame: Frame,
    of: DataType,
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
        fn or<T: Copy>(
            pick: impl Fn(T, T) -> T + Copy,
        ) -> impl Fn(Option<T>, Option<T>) -> Option<T> + Copy {
            move |a, b| a.zip(b).map(|(a, b)| pick(a, b)).or(a).or(b)
        }
        let is_float = self.value.data_type().is_floating();
        let floats = |values: &mut dyn Iterator<Item = Option<f64>>| {
            Ok(Arc::new(Float64Array::from_iter(values)) as _)
        };
        match self.op {
            Op::Count => self.slide::<Int64Type, i64>(
                input,
                |_| 1,
                |a, b| a + b,
                |all| Ok(Arc::new(Int64Array::from(all))),
            ),
            Op::Sum | Op::Mean if is_float => self.slide::<Float64Type, (f64, f64)>(
                input,
                |x| (x, 1.0),
                |a, b| (a.0 + b.0, a.1 + b.1),
                move |all| {
                    let value = |(sum, count): (f64, f64)| {
                        (count > 0.0).then_some(if matches!(self.op, Op::Mean) {
                            sum / count
                        } else {
                            sum
                        })
                    };
                    floats(&mut all.into_iter().map(value))
                },
            ),
            Op::Sum | Op::Mean => {
                self.slide::<Decimal128Type, _>(input, Some, or(i128::saturating_add), |all| {
                    narrow(Decimal128Array::from(all), &self.of)
                })
            }
            Op::Extreme { max } if is_float => {
                let pick = move |a: f64, b: f64| if a.total_cmp(&b).is_gt() == max { a } else { b };
                self.slide::<Float64Type, _>(input, Some, or(pick), move |all| {
                    floats(&mut all.into_iter())
                })
            }
            Op::Extreme { max } => {
                let pick = move |a: i64, b: i64| if (a > b) == max { a } else { b };
                self.slide::<Int64Type, _>(input, Some, or(pick), |all| {
                    Ok(Arc::new(Int64Array::from(all)))
                })
            }
            Op::Pick { from_first, .. } => {
                let place = move |ends: Option<(i64, i64)>| {
                    let (first, last) = ends?;
                    from_first
                        .map_or(Some(last), |rows| first.checked_add(rows))
                        .filter(|&place| place <= last)
                };
                let places = self.slide::<Int64Type, _>(
                    input,
                    |row| Some((row, row)),
                    or(|a: (i64, i64), b| (a.0, b.1)),
                    move |all| Ok(Arc::new(Int64Array::from_iter(all.into_iter().map(place)))),
                )?;
                let values = (input.open)()?.map(|batch| self.value.values(&batch?));
                Ok(Queue::new(self.of.clone(), values).at(places))
            }
            Op::Spread { sample, root } => {
                self.slide::<Float64Type, _>(input, Spread::of, Spread::and, move |all| {
                    floats(&mut all.iter().map(|spread| spread.value(sample, root)))
                })
            }
        }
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
                    Arc::new(Int64Array::from_iter_values(seen..seen + values.len() as i64))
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
