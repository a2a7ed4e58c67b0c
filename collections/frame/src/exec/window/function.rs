//! The values of one window function, row by row. The common ones are computed here in bounded
//! memory, and the rest by a [`Fallback`].

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array, UInt64Array};
use arrow::datatypes::{DataType, Int64Type, UInt64Type};
use datafusion_common::{DFSchema, ScalarValue};
use datafusion_expr::expr::{AggregateFunction, NullTreatment, WindowFunction};
use datafusion_expr::{Expr, WindowFrameBound, WindowFrameUnits, WindowFunctionDefinition, lit};

use super::cursor::{Changes, Open, Queue};
use super::fallback::Fallback;
use super::frame::{Frame, Input};
use super::sliding::Sliding;
use crate::exec::aggregate::{self, Groups};
use crate::exec::eval::Eval;
use crate::exec::sizes::BATCH_ROWS;
use crate::exec::{Cx, batch};
use crate::fault::Res;
use crate::travel::{Scoped, Travel, serde_by_travel};

#[derive(Clone, Copy, PartialEq)]
enum Rank {
    Row,
    Least,
    Dense,
}

/// Functions of a row's place and of the size of its partition.
#[derive(Clone, Copy)]
enum Place {
    Percent,
    Cumulative,
    Tile(u64),
}

enum Kind {
    Rank(Rank),
    Place(Place, Box<aggregate::Function>, Sliding),
    Shift {
        value: Eval,
        rows: i64,
        default: ScalarValue,
    },
    Whole(aggregate::Function),
    Sliding(Sliding),
    Fallback(Fallback),
    /// A running aggregate, as it stands at the last row that ties with each.
    AtLastPeer(Box<Function>),
}

pub struct Function {
    partition: Vec<Eval>,
    order: Vec<Eval>,
    kind: Kind,
    pub of: DataType,
    origin: Arc<Scoped>,
}

impl Travel for Function {
    type Form = (Arc<Scoped>, DataType);

    fn pack(&self) -> Res<Self::Form> {
        Ok((self.origin.clone(), self.of.clone()))
    }

    fn unpack((origin, of): Self::Form) -> Res<Self> {
        let Expr::WindowFunction(call) = &origin.expr else { unreachable!("it was one") };
        Self::new(call, &origin.schema()?, of)
    }
}

serde_by_travel!(Function);

pub fn integer(expr: &Expr) -> Option<i64> {
    match expr.as_literal()?.cast_to(&DataType::Int64) {
        Ok(ScalarValue::Int64(value)) => value,
        _ => None,
    }
}

/// The plain aggregate that a call is, if each row's frame is its whole partition.
pub fn as_aggregate(call: &WindowFunction) -> Option<Expr> {
    let (params, frame) = (&call.params, &call.params.window_frame);
    let WindowFunctionDefinition::AggregateUDF(function) = &call.fun else { return None };
    let all_tie = params.order_by.is_empty() && frame.units != WindowFrameUnits::Rows;
    let reaches = |bound: &WindowFrameBound| bound.is_unbounded() || all_tie;
    (reaches(&frame.start_bound) && reaches(&frame.end_bound)).then(|| {
        Expr::AggregateFunction(AggregateFunction::new_udf(
            function.clone(),
            params.args.clone(),
            params.distinct,
            params.filter.clone(),
            Vec::new(),
            params.null_treatment,
        ))
    })
}

impl Kind {
    fn own(call: &WindowFunction, schema: &DFSchema, of: &DataType) -> Res<Option<Self>> {
        let (params, frame) = (&call.params, &call.params.window_frame);
        let place = |place| {
            let count = aggregate::Function::new(
                &crate::plan::aggregate_call("count", vec![lit(1)]),
                schema,
            )?;
            Res::Ok(Self::Place(place, count.into(), Sliding::rows_up_to_peers(schema)?))
        };
        if let Some(plain) = as_aggregate(call) {
            return Ok(Some(Self::Whole(aggregate::Function::new(&plain, schema)?)));
        }
        if let WindowFunctionDefinition::AggregateUDF(function) = &call.fun {
            let own = Sliding::new(call, schema, of)?.map(Self::Sliding);
            // DataFusion would hold all the rows that tie. These cost little to evaluate at each row.
            let is_cheap = ["min", "max", "avg", "bool_and", "bool_or"].contains(&function.name());
            if own.is_none() && is_cheap && Frame::new(frame) == Some(Frame::UP_TO_PEERS) {
                let mut by_rows = call.clone();
                by_rows.params.window_frame = datafusion_expr::WindowFrame::new(Some(true));
                return Ok(Some(Self::AtLastPeer(Box::new(Function::new(
                    &by_rows,
                    schema,
                    of.clone(),
                )?))));
            }
            return Ok(own);
        }
        Ok(Some(match (call.fun.name(), &params.args[..]) {
            ("row_number", _) => Self::Rank(Rank::Row),
            ("rank", _) => Self::Rank(Rank::Least),
            ("dense_rank", _) => Self::Rank(Rank::Dense),
            ("percent_rank", _) => place(Place::Percent)?,
            ("cume_dist", _) => place(Place::Cumulative)?,
            ("ntile", [tiles]) if let Some(tiles @ 1..) = integer(tiles) => {
                place(Place::Tile(tiles as u64))?
            }
            (name @ ("lag" | "lead"), [value, rest @ ..])
                if params.null_treatment != Some(NullTreatment::IgnoreNulls)
                    && let Some(rows) = rest.first().map_or(Some(1), integer)
                    && let Some(default) =
                        rest.get(1).map_or(Some(&ScalarValue::Null), Expr::as_literal) =>
            {
                let rows = if name == "lag" { rows } else { rows.saturating_neg() };
                Self::Shift {
                    value: Eval::new(value, schema)?,
                    rows,
                    default: default.cast_to(of)?,
                }
            }
            _ => return Ok(Sliding::new(call, schema, of)?.map(Self::Sliding)),
        }))
    }
}

impl Function {
    pub fn new(call: &WindowFunction, schema: &DFSchema, of: DataType) -> Res<Self> {
        Ok(Self {
            partition: Eval::all(&call.params.partition_by, schema)?,
            order: Eval::all(call.params.order_by.iter().map(|key| &key.expr), schema)?,
            kind: match Kind::own(call, schema, &of)? {
                Some(own) => own,
                None => Kind::Fallback(Fallback::new(call, schema)?),
            },
            of,
            origin: Scoped::whole(call.clone().into(), schema),
        })
    }

    pub fn is_row_number(&self) -> bool {
        matches!(self.kind, Kind::Rank(Rank::Row))
    }

    /// How many rows before and after each row decide its value, if there is a bound on both.
    pub fn reach(&self) -> Option<[u64; 2]> {
        match &self.kind {
            Kind::Shift { rows, .. } => Some([*rows.max(&0), *rows.min(&0)].map(i64::unsigned_abs)),
            Kind::Sliding(sliding) => sliding.frame.reach(),
            _ => None,
        }
    }

    pub fn values<'a>(&'a self, cx: Cx<'a>, open: Open<'a>) -> Res<Queue<'a>> {
        let (of, keys) = (self.of.clone(), [&self.partition[..], &self.order]);
        Ok(match &self.kind {
            Kind::Rank(rank) => self.ranks(*rank, open)?,
            Kind::Whole(function) => self.whole(function, of, cx, open)?,
            Kind::Sliding(sliding) => sliding.values(Input { cx, open, keys })?,
            Kind::Shift { value, rows, default } => self.shift(value, *rows, default, open)?,
            Kind::Fallback(fallback) => fallback.values(of, cx, open)?,
            Kind::AtLastPeer(running) => {
                running.values(cx, open)?.at(Frame::last_peers(Input { cx, open, keys })?)
            }
            Kind::Place(place, count, up_to_peers) => {
                let mut sizes = self.whole(count, DataType::Int64, cx, open)?;
                let mut places = match place {
                    Place::Percent => self.ranks(Rank::Least, open)?,
                    Place::Tile(_) => self.ranks(Rank::Row, open)?,
                    Place::Cumulative => up_to_peers.values(Input { cx, open, keys })?,
                };
                let next = move || -> Res<ArrayRef> {
                    let (sizes, places) = (
                        sizes.take(BATCH_ROWS)?,
                        batch::cast(&places.take(BATCH_ROWS)?, &DataType::UInt64)?,
                    );
                    let sizes = sizes
                        .as_primitive::<Int64Type>()
                        .values()
                        .iter()
                        .map(|&size| size.max(1) as u64);
                    let both = places
                        .as_primitive::<UInt64Type>()
                        .values()
                        .iter()
                        .map(|&at| at.max(1))
                        .zip(sizes);
                    Ok(match *place {
                        Place::Percent => Arc::new(Float64Array::from_iter_values(
                            both.map(|(at, size)| (at - 1) as f64 / (size - 1).max(1) as f64),
                        )),
                        Place::Cumulative => Arc::new(Float64Array::from_iter_values(
                            both.map(|(at, size)| at as f64 / size as f64),
                        )),
                        Place::Tile(tiles) => Arc::new(UInt64Array::from_iter_values(
                            both.map(|(at, size)| tile(at - 1, size, tiles)),
                        )),
                    })
                };
                Queue::new(of, std::iter::repeat_with(next))
            }
        })
    }

    fn ranks<'a>(&'a self, rank: Rank, open: Open<'a>) -> Res<Queue<'a>> {
        let (mut partitions, mut peers) =
            (Changes::new(&self.partition), Changes::new(&self.order));
        let (mut row, mut value) = (0, 0);
        let ranks = open()?.map(move |batch| {
            let batch = batch?;
            let starts = partitions.of(&batch)?;
            let changes = if rank == Rank::Row { starts.clone() } else { peers.of(&batch)? };
            let ranks = starts.iter().zip(&changes).map(|(starts, changes)| {
                (row, value) = if starts { (1, 0) } else { (row + 1, value) };
                value = match rank {
                    Rank::Dense => value + u64::from(starts || changes),
                    Rank::Least if !starts && !changes => value,
                    _ => row,
                };
                value
            });
            Ok(Arc::new(UInt64Array::from(Vec::from_iter(ranks))) as _)
        });
        Ok(Queue::new(DataType::UInt64, ranks))
    }

    fn shift<'a>(
        &'a self,
        value: &'a Eval,
        rows: i64,
        default: &'a ScalarValue,
        open: Open<'a>,
    ) -> Res<Queue<'a>> {
        let mut values = Queue::new(self.of.clone(), open()?.map(|batch| value.values(&batch?)))
            .shifted(rows)?;
        if self.partition.is_empty() && default.is_null() {
            return Ok(values);
        }
        // A shifted row is of the same partition if its number has moved by as much.
        let (mut own, mut moved) =
            (self.ranks(Rank::Row, open)?, self.ranks(Rank::Row, open)?.shifted(rows)?);
        let mut next = move || {
            let Some(own) = own.next()? else { return Ok(None) };
            let (len, moved) = (own.len(), moved.take(own.len())?);
            let (own, moved) =
                (own.as_primitive::<UInt64Type>(), moved.as_primitive::<UInt64Type>());
            let is_inside = |at| {
                moved.is_valid(at) && own.value(at).wrapping_sub(moved.value(at)) as i64 == rows
            };
            let inside =
                BooleanArray::new(arrow::buffer::BooleanBuffer::collect_bool(len, is_inside), None);
            Ok(Some(arrow::compute::kernels::zip::zip(
                &inside,
                &values.take(len)?,
                &default.to_scalar()?,
            )?))
        };
        Ok(Queue::new(self.of.clone(), std::iter::from_fn(move || next().transpose())))
    }

    fn whole<'a>(
        &'a self,
        function: &'a aggregate::Function,
        of: DataType,
        cx: Cx<'a>,
        open: Open<'a>,
    ) -> Res<Queue<'a>> {
        let (mut fold, mut partitions, mut lease) =
            (function.fold(true)?, Changes::new(&self.partition), cx.lease("window state", 0)?);
        // The rows of each partition that has not been given its value. The last may go on.
        let mut counts: Vec<u64> = Vec::new();
        let runs = open()?.map(Some).chain([None]).map(move |batch| {
            let mut ended = counts.len();
            if let Some(batch) = batch.transpose()? {
                let group = |starts: bool| {
                    counts.extend(starts.then_some(0));
                    *counts.last_mut().expect("the first row starts one") += 1;
                    counts.len() - 1
                };
                let each = Vec::from_iter(partitions.of(&batch)?.iter().map(group));
                let (values, filter) = function.arguments(&batch)?;
                fold.update(
                    &values,
                    filter.as_ref(),
                    Groups::new(None, &each, each.len(), counts.len()),
                )?;
                cx.cover(&mut lease, fold.bytes())?;
                ended = counts.len() - 1;
            }
            let values = (ended > 0).then(|| fold.values(ended)).transpose()?;
            Ok(values.map(|values| (values, counts.drain(..ended).collect())))
        });
        Ok(Queue::repeating(of, runs.filter_map(Result::transpose)))
    }
}

/// The tile of the row at `at` among `size`. The first tiles have a row more than the rest.
fn tile(at: u64, size: u64, tiles: u64) -> u64 {
    let (small, larger) = (size / tiles, size % tiles);
    let in_larger = larger * (small + 1);
    1 + if at < in_larger { at / (small + 1) } else { larger + (at - in_larger) / small.max(1) }
}
