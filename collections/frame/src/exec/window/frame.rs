//! Merges the states of the rows in each row's frame. Nothing is ever subtracted, so a large value
//! leaves no rounding error behind it.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::datatypes::DataType;
use datafusion_common::ScalarValue;
use datafusion_expr::{WindowFrame, WindowFrameBound, WindowFrameUnits};

use super::cursor::{Changes, Open, Queue};
use crate::exec::Cx;
use crate::exec::eval::Eval;
use crate::fault::Res;

/// Sorted rows, with their partition keys and their order keys.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub cx: Cx<'a>,
    pub open: Open<'a>,
    pub keys: [&'a [Eval]; 2],
}

#[derive(Clone, Copy, PartialEq)]
pub struct Frame {
    /// `None` reaches back to the start of the partition.
    before: Option<u64>,
    /// `None` reaches on to its end.
    after: Option<u64>,
    /// Whether the current row stands for all that have the same order keys.
    peers: bool,
}

/// An aggregate, as states that merge in order.
pub struct Merging<Of, And, Finish> {
    /// The state of each row of a batch that comes after so many rows.
    pub states_of: Of,
    pub and: And,
    pub finish: Finish,
    pub of: DataType,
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
            self.older.extend(self.newer.iter().rev());
            for state in &mut self.older {
                merged = and(*state, merged);
                *state = merged;
            }
            self.newer.clear();
            self.total = S::default();
        }
        self.older.pop();
    }

    /// Adds each state, keeps at most `width`, and appends their value then to `values`.
    fn glide(
        &mut self,
        mut states: &[S],
        width: Option<usize>,
        and: impl Fn(S, S) -> S + Copy,
        values: &mut Vec<S>,
    ) {
        while !states.is_empty() {
            let room = width.map_or(usize::MAX, |most| most - self.older.len() - self.newer.len());
            if room == 0 {
                self.drop_oldest(and);
                continue;
            }
            // Once the frame is full, each state takes the place of one of the older ones.
            let (now, later) =
                states.split_at(states.len().min(room.saturating_add(self.older.len())));
            let (mut total, older, start) = (self.total, &self.older[..], values.len());
            values.extend_from_slice(now);
            for (at, value) in values[start..].iter_mut().enumerate() {
                total = and(total, *value);
                let oldest = older.len().wrapping_sub(1 + (at + 1).saturating_sub(room));
                *value = older.get(oldest).map_or(total, |&older| and(older, total));
            }
            self.older.truncate(self.older.len() - now.len().saturating_sub(room));
            if width.is_some() {
                self.newer.extend_from_slice(now);
            }
            (self.total, states) = (total, later);
        }
    }
}

impl Frame {
    pub const UP_TO_PEERS: Self = Self { before: None, after: Some(0), peers: true };

    pub fn new(frame: &WindowFrame) -> Option<Self> {
        use WindowFrameBound::{CurrentRow, Following, Preceding};
        let peers = frame.units != WindowFrameUnits::Rows;
        let reach = |bound: &WindowFrameBound, is_start: bool| match *bound {
            _ if bound.is_unbounded() => Some(None),
            CurrentRow => Some(Some(0)),
            Preceding(ScalarValue::UInt64(Some(rows))) if is_start && !peers => Some(Some(rows)),
            Following(ScalarValue::UInt64(Some(rows))) if !is_start && !peers => Some(Some(rows)),
            _ => None,
        };
        let (before, after) = (reach(&frame.start_bound, true)?, reach(&frame.end_bound, false)?);
        (!peers || before.and(after).is_none()).then_some(Self { before, after, peers })
    }

    /// How many rows it has before and after the current one, if there is a bound on both.
    pub fn reach(self) -> Option<[u64; 2]> {
        Some([self.before?, self.after?])
    }

    /// The place of the last row that ties with each row.
    pub fn last_peers(input: Input<'_>) -> Res<Queue<'_>> {
        let states_of = |batch: &RecordBatch, seen: i64| {
            Ok(Vec::from_iter(seen..seen + batch.num_rows() as i64))
        };
        let finish = |places: Vec<i64>| Ok(Arc::new(Int64Array::from(places)) as _);
        Merging { states_of, and: i64::max, finish, of: DataType::Int64 }
            .over(Self::UP_TO_PEERS, input)
    }

    /// The place of the row at which each row's frame starts.
    fn starts(self, Input { open, keys, .. }: Input<'_>) -> Res<Queue<'_>> {
        let ([mut partitions, mut peers], mut place, mut least) = (keys.map(Changes::new), -1, 0);
        let (is_tied, before) =
            (self.peers && self.before.is_some(), self.before.filter(|_| !self.peers));
        let starts = open()?.map(move |batch| {
            let (batch, before) =
                (batch?, before.map_or(i64::MAX, |rows| rows.try_into().unwrap_or(i64::MAX)));
            let starts = partitions.of(&batch)?;
            let starts = if is_tied { &starts | &peers.of(&batch)? } else { starts };
            let start = |starts: bool| {
                place += 1;
                least = if starts { place } else { least };
                least.max(place - before)
            };
            Ok(Arc::new(Int64Array::from_iter_values(starts.iter().map(start))) as _)
        });
        Ok(Queue::new(DataType::Int64, starts))
    }
}

impl<'a, S, Of, And, Finish> Merging<Of, And, Finish>
where
    S: Copy + Default + 'a,
    Of: Fn(&RecordBatch, i64) -> Res<Vec<S>> + 'a,
    And: Fn(S, S) -> S + Copy + 'a,
    Finish: Fn(Vec<S>) -> Res<ArrayRef> + 'a,
{
    pub fn over(self, frame: Frame, input: Input<'a>) -> Res<Queue<'a>> {
        match frame.after {
            Some(after) => self.slide(frame, after, input),
            None => Ok(self.rests(input)?.at(frame.starts(input)?)),
        }
    }

    /// For each row, the value of it and the rest of its partition. A first pass keeps one state for
    /// each batch.
    fn rests(self, Input { cx, open, keys }: Input<'a>) -> Res<Queue<'a>> {
        let Self { states_of, and, finish, of } = self;
        let (mut partitions, mut seen, mut lease) =
            (Changes::new(keys[0]), 0, cx.lease("window frame", 0)?);
        // What each batch adds to the partition that the one before it ends with, and whether that goes on.
        let mut heads = Vec::new();
        for batch in open()? {
            let batch = batch?;
            let end = partitions.of(&batch)?.set_indices().next();
            let head = states_of(&batch, seen)?.into_iter().take(end.unwrap_or(usize::MAX));
            heads.push((head.fold(S::default(), and), end.is_none()));
            seen += batch.num_rows() as i64;
            cx.cover(&mut lease, heads.capacity() * size_of::<(S, bool)>())?;
        }
        let mut later = S::default();
        for (head, goes_on) in heads.iter_mut().rev() {
            (*head, later) = (later, if *goes_on { and(*head, later) } else { *head });
        }
        let (mut partitions, mut seen) = (Changes::new(keys[0]), 0);
        let rests = open()?.zip(heads).map(move |(batch, (mut later, _))| {
            let (batch, _held) = (batch?, &lease);
            let (starts, mut states) = (partitions.of(&batch)?, states_of(&batch, seen)?);
            for (row, state) in states.iter_mut().enumerate().rev() {
                *state = and(*state, later);
                later = if starts.value(row) { S::default() } else { *state };
            }
            seen += batch.num_rows() as i64;
            finish(states)
        });
        Ok(Queue::new(of, rests))
    }

    fn slide(
        self,
        frame: Frame,
        after: u64,
        Input { cx, open, keys }: Input<'a>,
    ) -> Res<Queue<'a>> {
        let Self { states_of, and, finish, of } = self;
        let ([mut partitions, mut peers], mut seen, mut lease) =
            (keys.map(Changes::new), 0, cx.lease("window frame", 0)?);
        let mut stacks = Stacks { older: Vec::new(), newer: Vec::new(), total: S::default() };
        // Rows that wait for the end of their frame.
        let mut waiting = 0u64;
        let width = frame.before.map(|rows| rows.saturating_add(after).saturating_add(1) as usize);
        let values = open()?.map(Some).chain([None]).map(move |batch| {
            let mut runs = (Vec::new(), Vec::new());
            // Gives the oldest waiting row its value, or all of them if they have the same.
            let settle = |stacks: &mut Stacks<S>,
                          waiting: &mut u64,
                          (states, counts): &mut (Vec<S>, Vec<u64>)| {
                let count = frame
                    .before
                    .map_or(if *waiting > after && !frame.peers { 1 } else { *waiting }, |_| 1);
                while frame.before.is_some_and(|before| {
                    (stacks.older.len() + stacks.newer.len()) as u64
                        > before.saturating_add(*waiting)
                }) {
                    stacks.drop_oldest(and);
                }
                states.push(
                    stacks.older.last().map_or(stacks.total, |&older| and(older, stacks.total)),
                );
                if count > 1 {
                    counts.resize(states.len() - 1, 1);
                    counts.push(count);
                }
                *waiting -= count;
            };
            let Some(batch) = batch.transpose()? else {
                while waiting > 0 {
                    settle(&mut stacks, &mut waiting, &mut runs);
                }
                return Ok((finish(runs.0)?, runs.1));
            };
            let starts = partitions.of(&batch)?;
            let ends = if frame.peers { &peers.of(&batch)? | &starts } else { starts.clone() };
            let (states, mut row) = (states_of(&batch, seen)?, 0);
            let mut borders = starts.set_indices().peekable();
            runs.0.reserve(states.len());
            while let Some(&state) = states.get(row) {
                while waiting > 0 && ends.value(row) {
                    settle(&mut stacks, &mut waiting, &mut runs);
                }
                if starts.value(row) {
                    stacks.older.clear();
                    stacks.newer.clear();
                    stacks.total = S::default();
                }
                stacks.total = and(stacks.total, state);
                stacks.newer.extend(frame.before.map(|_| state));
                waiting += 1;
                if waiting > after && !frame.peers {
                    settle(&mut stacks, &mut waiting, &mut runs);
                }
                row += 1;
                // From here to the end of the partition, each row that comes settles one.
                if waiting == after && !frame.peers {
                    while borders.next_if(|&border| border < row).is_some() {}
                    let end = borders.peek().copied().unwrap_or(states.len());
                    stacks.glide(&states[row..end], width, and, &mut runs.0);
                    row = end;
                }
            }
            seen += batch.num_rows() as i64;
            cx.cover(
                &mut lease,
                (stacks.older.capacity() + stacks.newer.capacity()) * size_of::<S>(),
            )?;
            Ok((finish(runs.0)?, runs.1))
        });
        Ok(Queue::repeating(of, values))
    }
}
