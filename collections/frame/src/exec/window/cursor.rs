//! Streams over sorted rows. A function that looks ahead opens a stream of its own instead of holding
//! the rows between.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Int64Type};

use crate::exec::batch;
use crate::exec::eval::Eval;
use crate::exec::sizes::BATCH_ROWS;
use crate::fault::Res;

pub type Cursor<'a> = Box<dyn Iterator<Item = Res<RecordBatch>> + 'a>;
/// Starts again from the first row.
pub type Open<'a> = &'a dyn Fn() -> Res<Cursor<'a>>;

/// A column, from which any number of values can be taken at a time. After its end come nulls.
pub struct Queue<'a> {
    of: DataType,
    arrays: Box<dyn Iterator<Item = Res<ArrayRef>> + 'a>,
    front: Option<ArrayRef>,
}

impl<'a> Queue<'a> {
    pub fn new(of: DataType, arrays: impl Iterator<Item = Res<ArrayRef>> + 'a) -> Self {
        Self { of, arrays: Box::new(arrays.fuse()), front: None }
    }

    /// Of values that each stand for some rows: for one, where the counts have ended.
    pub fn repeating(
        of: DataType,
        runs: impl Iterator<Item = Res<(ArrayRef, Vec<u64>)>> + 'a,
    ) -> Self {
        let expand = |runs: Res<(ArrayRef, Vec<u64>)>| -> Box<dyn Iterator<Item = Res<ArrayRef>>> {
            match runs {
                Err(fault) => Box::new(std::iter::once(Err(fault))),
                Ok((values, counts)) if counts.iter().all(|&count| count == 1) => {
                    Box::new(std::iter::once(Ok(values)))
                }
                Ok((values, counts)) => {
                    let mut places = (0..)
                        .zip(counts.into_iter().chain(std::iter::repeat(1)).take(values.len()))
                        .flat_map(|(at, count)| std::iter::repeat_n(at, count as usize));
                    Box::new(std::iter::from_fn(move || {
                        let next =
                            UInt32Array::from(Vec::from_iter(places.by_ref().take(BATCH_ROWS)));
                        (!next.is_empty()).then(|| batch::take(&values, &next))
                    }))
                }
            }
        };
        Self::new(of, runs.flat_map(expand))
    }

    /// The next values, as many as came together.
    pub fn next(&mut self) -> Res<Option<ArrayRef>> {
        let next = self.front.take().map(Ok).or_else(|| self.arrays.next()).transpose()?;
        next.map(|next| batch::cast(&next, &self.of)).transpose()
    }

    /// Its values at `places`, which never fall. A place that is null gives a null.
    pub fn at(mut self, mut places: Queue<'a>) -> Self {
        let (of, mut start) = (self.of.clone(), 0);
        let mut held = arrow::array::new_empty_array(&of);
        let mut next = move || {
            let Some(all) = places.next()? else { return Ok(None) };
            let own = all.as_primitive::<Int64Type>();
            let Some(first) = own.iter().flatten().next() else {
                return Ok(Some(new_null_array(&self.of, own.len())));
            };
            while first >= start + held.len() as i64 {
                start += held.len() as i64;
                held = self.next()?.expect("each place has a value");
            }
            let (end, nulls) = (start + held.len() as i64, own.nulls());
            let is_beyond = |(row, &place): (usize, &i64)| {
                place >= end && nulls.is_none_or(|nulls| nulls.is_valid(row))
            };
            let len = own.values().iter().enumerate().position(is_beyond).unwrap_or(own.len());
            // What lies under a null may be any number.
            let last = held.len() as u32 - 1;
            let inside: UInt32Array =
                own.slice(0, len).unary(|place| (place.wrapping_sub(start) as u32).min(last));
            places.front = (inside.len() < own.len())
                .then(|| all.slice(inside.len(), own.len() - inside.len()));
            batch::take(&held, &inside).map(|values| Some(batch::compact(&values)))
        };
        Self::new(of, std::iter::from_fn(move || next().transpose()))
    }

    pub fn take(&mut self, mut rows: usize) -> Res<ArrayRef> {
        let mut parts = Vec::new();
        while rows > 0 {
            let next = self.next()?.unwrap_or_else(|| new_null_array(&self.of, rows));
            let len = rows.min(next.len());
            self.front = (len < next.len()).then(|| next.slice(len, next.len() - len));
            parts.push(next.slice(0, len));
            rows -= len;
        }
        batch::concat(&parts, &self.of)
    }

    /// With its values moved so many rows later, or earlier if that is negative.
    pub fn shifted(mut self, rows: i64) -> Res<Self> {
        let (of, mut left) = (self.of.clone(), rows.unsigned_abs());
        if rows >= 0 {
            let nulls = std::iter::from_fn(move || {
                let len = left.min(BATCH_ROWS as u64);
                left -= len;
                (len > 0).then(|| Ok(new_null_array(&of, len as usize)))
            });
            return Ok(Self::new(self.of, nulls.chain(self.front.map(Ok)).chain(self.arrays)));
        }
        while left > 0
            && let Some(next) = self.next()?
        {
            let len = left.min(next.len() as u64) as usize;
            self.front = (len < next.len()).then(|| next.slice(len, next.len() - len));
            left -= len as u64;
        }
        Ok(self)
    }
}

/// Finds the rows whose keys differ from those of the row before.
pub struct Changes<'a> {
    keys: &'a [Eval],
    last: Option<Vec<ArrayRef>>,
}

impl<'a> Changes<'a> {
    pub fn new(keys: &'a [Eval]) -> Self {
        Self { keys, last: None }
    }

    pub fn of(&mut self, batch: &RecordBatch) -> Res<BooleanBuffer> {
        let (rows, mut is_new) = (batch.num_rows(), self.last.is_none());
        let (mut later, mut last) = (BooleanBuffer::new_unset(rows - 1), Vec::new());
        for (at, key) in self.keys.iter().enumerate() {
            let values = datafusion_common::float_semantics::normalize_floats(&key.values(batch)?);
            let compare = |other: &ArrayRef| {
                arrow::array::make_comparator(&values, other, SortOptions::default())
            };
            if let Some(last) = &self.last {
                is_new |= compare(&last[at])?(0, 0).is_ne();
            }
            let differ = if values.data_type().is_nested() {
                let compare = compare(&values)?;
                BooleanBuffer::collect_bool(rows - 1, |row| compare(row, row + 1).is_ne())
            } else {
                arrow::compute::kernels::cmp::distinct(
                    &values.slice(0, rows - 1),
                    &values.slice(1, rows - 1),
                )?
                .into_parts()
                .0
            };
            later = &later | &differ;
            last.push(batch::owned(&values.slice(rows - 1, 1))?);
        }
        self.last = Some(last);
        let mut all = arrow::array::BooleanBufferBuilder::new(rows);
        all.append(is_new);
        all.append_buffer(&later);
        Ok(all.finish())
    }
}
