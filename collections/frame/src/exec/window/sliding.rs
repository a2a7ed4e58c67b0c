//! Sums, means, extremes and variances over a frame that moves forward. Nothing is ever subtracted,
//! so a large value leaves no rounding error behind it.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Decimal128Array, Float64Array, Int64Array};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Decimal128Type, Float64Type, Int64Type};
use datafusion_common::{DFSchema, ScalarValue};
use datafusion_expr::expr::WindowFunction;
use datafusion_expr::{WindowFrameBound, WindowFrameUnits, lit};

use super::cursor::{Changes, Cursor, Queue};
use crate::exec::aggregate::{Spread, counted, narrow};
use crate::exec::eval::Eval;
use crate::exec::{Cx, batch};
use crate::fault::Res;

#[derive(Clone, Copy)]
struct Frame {
    /// `None` reaches back to the start of the partition.
    before: Option<u64>,
    after: u64,
    /// Whether it reaches on to the last row that has the same order keys.
    peers: bool,
}

#[derive(Clone, Copy)]
enum Op {
    Count,
    Sum,
    Mean,
    Extreme { max: bool },
    Spread { sample: bool, root: bool },
}

pub struct Sliding {
    op: Op,
    value: Eval,
    filter: Option<Eval>,
    frame: Frame,
    of: DataType,
}

/// The states of the rows in a frame, as two stacks: each of the older ones merged with all that are
/// newer on its stack, and the newer ones as they are, with their total.
struct Stacks<S> {
    older: Vec<S>,
    newer: Vec<S>,
    total: S,
}

impl<S: Copy + Default> Stacks<S> {
    #[inline(always)]
    fn drop_oldest(&mut self, and: impl Fn(S, S) -> S) {
        if self.older.is_empty() {
            let mut merged = S::default();
            for state in self.newer.drain(..).rev() {
                merged = and(state, merged);
                self.older.push(merged);
            }
            self.total = S::default();
        }
        self.older.pop();
    }
}

impl Sliding {
    pub fn new(call: &WindowFunction, schema: &DFSchema, of: &DataType) -> Res<Option<Self>> {
        use WindowFrameBound::{CurrentRow, Following, Preceding};
        let (params, frame) = (&call.params, &call.params.window_frame);
        let is_rows = frame.units == WindowFrameUnits::Rows;
        let before = match frame.start_bound {
            ref bound if bound.is_unbounded() => None,
            Preceding(ScalarValue::UInt64(Some(rows))) if is_rows => Some(rows),
            CurrentRow if is_rows => Some(0),
            _ => return Ok(None),
        };
        let after = match frame.end_bound {
            CurrentRow => 0,
            Following(ScalarValue::UInt64(Some(rows))) if is_rows => rows,
            _ => return Ok(None),
        };
        let ([value], false) = (&params.args[..], params.distinct) else { return Ok(None) };
        let (value, name) = (Eval::new(value, schema)?, call.fun.name());
        let from = value.data_type();
        let is_integer = from.is_integer() && *from != DataType::UInt64;
        let op = match name {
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
        Ok(Some(Self {
            op,
            value,
            filter,
            frame: Frame { before, after, peers: !is_rows },
            of: of.clone(),
        }))
    }

    /// How many rows of its partition come before each row or tie with it.
    pub fn rows_up_to_peers(schema: &DFSchema) -> Res<Self> {
        let (value, frame) =
            (Eval::new(&lit(1i64), schema)?, Frame { before: None, after: 0, peers: true });
        Ok(Self { op: Op::Count, value, filter: None, frame, of: DataType::Int64 })
    }

    pub fn values<'a>(
        &'a self,
        cx: Cx<'a>,
        rows: Cursor<'a>,
        changes: [Changes<'a>; 2],
    ) -> Res<Queue<'a>> {
        fn or<T: Copy>(
            pick: impl Fn(T, T) -> T + Copy,
        ) -> impl Fn(Option<T>, Option<T>) -> Option<T> + Copy {
            move |a, b| a.zip(b).map(|(a, b)| pick(a, b)).or(a).or(b)
        }
        let (input, is_float) = ((cx, rows, changes), self.value.data_type().is_floating());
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
            Op::Spread { sample, root } => {
                self.slide::<Float64Type, _>(input, Spread::of, Spread::and, move |all| {
                    floats(&mut all.iter().map(|spread| spread.value(sample, root)))
                })
            }
        }
    }

    /// The values of a batch as `T`, and which of them count.
    fn numbers<T: ArrowPrimitiveType>(
        &self,
        batch: &arrow::array::RecordBatch,
    ) -> Res<(Vec<T::Native>, Option<arrow::buffer::BooleanBuffer>)> {
        let (values, filter) = (
            self.value.values(batch)?,
            self.filter.as_ref().map(|filter| filter.mask(batch)).transpose()?,
        );
        let mask = counted(std::slice::from_ref(&values), filter.as_ref());
        let values = match (self.op, values.data_type(), T::DATA_TYPE) {
            (Op::Count, ..) => return Ok((vec![T::Native::default(); values.len()], mask)),
            (_, DataType::Decimal128(..), _) => values,
            (_, _, DataType::Decimal128(..)) => batch::cast(&values, &DataType::Decimal128(38, 0))?,
            (_, _, to) => batch::cast(&values, &to)?,
        };
        Ok((values.as_primitive::<T>().values().to_vec(), mask))
    }

    fn slide<'a, T: ArrowPrimitiveType, S: Copy + Default + 'a>(
        &'a self,
        (cx, rows, [mut partitions, mut peers]): (Cx<'a>, Cursor<'a>, [Changes<'a>; 2]),
        state_of: impl Fn(T::Native) -> S + 'a,
        and: impl Fn(S, S) -> S + Copy + 'a,
        finish: impl Fn(Vec<S>) -> Res<ArrayRef> + 'a,
    ) -> Res<Queue<'a>> {
        let (frame, mut lease) = (self.frame, cx.lease("window frame", 0)?);
        let mut stacks = Stacks { older: Vec::new(), newer: Vec::new(), total: S::default() };
        // Rows that wait for the end of their frame.
        let mut waiting = 0u64;
        let runs = rows.map(Some).chain([None]).map(move |batch| {
            let (mut states, mut counts) = (Vec::new(), Vec::new());
            // Gives the oldest waiting row its value, or all of them if they have the same.
            let mut settle = |stacks: &mut Stacks<S>, waiting: &mut u64| {
                let count = frame.before.map_or(
                    if *waiting > frame.after && !frame.peers { 1 } else { *waiting },
                    |_| 1,
                );
                while frame.before.is_some_and(|before| {
                    (stacks.older.len() + stacks.newer.len()) as u64
                        > before.saturating_add(*waiting)
                }) {
                    stacks.drop_oldest(and);
                }
                states.push(
                    stacks.older.last().map_or(stacks.total, |&older| and(older, stacks.total)),
                );
                counts.push(count);
                *waiting -= count;
            };
            let Some(batch) = batch.transpose()? else {
                while waiting > 0 {
                    settle(&mut stacks, &mut waiting);
                }
                return Ok((finish(states)?, counts));
            };
            let (starts, (values, mask)) = (partitions.of(&batch)?, self.numbers::<T>(&batch)?);
            let ends = if frame.peers { &peers.of(&batch)? | &starts } else { starts.clone() };
            for (row, value) in values.into_iter().enumerate() {
                while waiting > 0 && ends.value(row) {
                    settle(&mut stacks, &mut waiting);
                }
                if starts.value(row) {
                    stacks.older.clear();
                    stacks.newer.clear();
                    stacks.total = S::default();
                }
                let state = if mask.as_ref().is_none_or(|mask| mask.value(row)) {
                    state_of(value)
                } else {
                    S::default()
                };
                stacks.total = and(stacks.total, state);
                stacks.newer.extend(frame.before.map(|_| state));
                waiting += 1;
                if waiting > frame.after && !frame.peers {
                    settle(&mut stacks, &mut waiting);
                }
            }
            cx.cover(
                &mut lease,
                (stacks.older.capacity() + stacks.newer.capacity()) * size_of::<S>(),
            )?;
            Ok((finish(states)?, counts))
        });
        Ok(Queue::repeating(self.of.clone(), runs))
    }
}
