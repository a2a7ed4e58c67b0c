//! Matches batches of one side against the index of the other. Rows come out in the order they were
//! probed, in batches of a bounded size however many match.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, BooleanBufferBuilder, RecordBatch, UInt32Array, new_null_array,
};
use arrow::buffer::{BooleanBuffer, NullBuffer};

use super::Index;
use super::spec::{Alone, Spec};
use crate::exec::eval::evaluate;
use crate::exec::{Cx, Out, batch};
use crate::fault::Res;

const NO_ROW: u32 = u32::MAX;

pub fn unset(len: usize) -> BooleanBufferBuilder {
    let mut bits = BooleanBufferBuilder::new(len);
    bits.append_n(len, false);
    bits
}

/// Sends the rows of one side that come out by themselves, given which of them have a match.
pub fn send_alone(
    spec: &Spec,
    side: usize,
    column: impl Fn(usize) -> ArrayRef,
    matched: BooleanBuffer,
    out: Out<'_>,
) -> Res {
    let kept = match spec.alone[side] {
        Alone::None => return Ok(()),
        Alone::Unmatched => !&matched,
        Alone::Matched => matched.clone(),
        Alone::Marked => BooleanBuffer::new_set(matched.len()),
    };
    let filter =
        arrow::compute::FilterBuilder::new(&BooleanArray::new(kept, None)).optimize().build();
    let columns = spec.output.iter().zip(spec.schema.fields()).map(|(place, field)| match *place {
        Some((own, at)) if own == side => Ok(filter.filter(&column(at))?),
        Some(_) => Ok(new_null_array(field.data_type(), filter.count())),
        None => Ok(Arc::new(BooleanArray::new(matched.clone(), None)) as _),
    });
    out(batch::make(&spec.schema, columns.collect::<Res<_>>()?, filter.count())?)
}

pub struct Prober<'a> {
    spec: &'a Spec,
    cx: Cx<'a>,
    /// The side that is built.
    built: usize,
    index: Index,
    /// Those of the built side that are [carried](Spec::carried).
    columns: Vec<Option<ArrayRef>>,
    /// Which of its rows have had a match, if that matters.
    pub marks: Option<BooleanBufferBuilder>,
    width: usize,
}

/// Pairs of rows: of the batch, and of the built side.
#[derive(Default)]
struct Pairs(Vec<u32>, Vec<u32>);

impl<'a> Prober<'a> {
    pub fn new(
        spec: &'a Spec,
        cx: Cx<'a>,
        built: usize,
        index: Index,
        columns: Vec<Option<ArrayRef>>,
    ) -> Self {
        let marks = (spec.alone[built] != Alone::None).then(|| unset(index.header.rows));
        let bytes: usize =
            columns.iter().flatten().map(|column| column.get_buffer_memory_size()).sum();
        Self { spec, cx, built, width: bytes / index.header.rows.max(1), index, columns, marks }
    }

    fn gather(
        &self,
        batch: &RecordBatch,
        rows: &[UInt32Array; 2],
        (side, at): (usize, usize),
    ) -> Res<ArrayRef> {
        let own = &rows[usize::from(side == self.built)];
        if side == self.built {
            let column = self.columns[at].as_ref().expect("it is carried");
            return if column.is_empty() {
                Ok(new_null_array(column.data_type(), own.len()))
            } else {
                batch::take(column, own)
            };
        }
        let is_all = own.len() == batch.num_rows() && self.index.is_unique();
        if is_all { Ok(batch.column(at).clone()) } else { batch::take(batch.column(at), own) }
    }

    fn passing(&self, batch: &RecordBatch, pairs: Pairs) -> Res<Pairs> {
        let Some(residual) = self.spec.residual.as_ref().filter(|_| !pairs.0.is_empty()) else {
            return Ok(pairs);
        };
        let rows = [UInt32Array::from(pairs.0), UInt32Array::from(pairs.1)];
        let columns = residual.columns.iter().map(|&place| self.gather(batch, &rows, place));
        let mask = residual.eval.mask(&batch::make(
            &residual.schema,
            columns.collect::<Res<_>>()?,
            rows[0].len(),
        )?)?;
        let mask = crate::exec::aggregate::counted(&[], Some(&mask)).expect("it has a filter");
        let [own, built] = rows.map(|rows| mask.set_indices().map(|at| rows.value(at)).collect());
        Ok(Pairs(own, built))
    }

    fn send(&self, batch: &RecordBatch, Pairs(own, mut built): Pairs, out: Out<'_>) -> Res {
        let nulls = built.contains(&NO_ROW).then(|| {
            let nulls =
                NullBuffer::new(BooleanBuffer::collect_bool(built.len(), |at| built[at] != NO_ROW));
            built.iter_mut().filter(|row| **row == NO_ROW).for_each(|row| *row = 0);
            nulls
        });
        let rows = [UInt32Array::from(own), UInt32Array::new(built.into(), nulls)];
        let columns =
            self.spec.output.iter().flatten().map(|&place| self.gather(batch, &rows, place));
        out(batch::make(&self.spec.schema, columns.collect::<Res<_>>()?, rows[0].len())?)
    }

    /// Sends the pairs of a batch, and notes which of its rows have `matched`. If this is the last
    /// index that it meets, also sends those that come out alone.
    pub fn probe(
        &mut self,
        batch: &RecordBatch,
        matched: &mut BooleanBufferBuilder,
        is_last: bool,
        out: Out<'_>,
    ) -> Res {
        let (spec, own, len) = (self.spec, 1 - self.built, batch.num_rows());
        let (rows, ids) = self.index.find(&evaluate(&spec.keys[own], batch)?, len)?;
        let tracks = spec.alone[own] != Alone::None;
        if !spec.pairs && spec.residual.is_none() {
            rows.iter().filter(|_| tracks).for_each(|&row| matched.set_bit(row as usize, true));
            for &id in ids.iter().filter(|_| !tracks) {
                let (marks, places) =
                    (self.marks.as_mut().expect("a side is kept"), self.index.places(id));
                if !marks.get_bit(self.index.row(places.start) as usize) {
                    places.for_each(|place| marks.set_bit(self.index.row(place) as usize, true));
                }
            }
        } else {
            let most = match self.index.is_unique() {
                true => len,
                false => self.cx.sizes.rows(self.width + batch::bytes(batch) / len),
            };
            let (mut hits, mut open, mut settled) = (rows.into_iter().zip(ids), (0, 0..0), 0);
            while settled < len as u32 {
                let mut pairs = Pairs(Vec::with_capacity(most), Vec::with_capacity(most));
                if self.index.is_unique() {
                    pairs.extend_from(hits.by_ref().map(|(row, id)| (row, self.index.row(id))));
                }
                // The rows before this one will have met all of their matches.
                let end = loop {
                    if open.1.is_empty()
                        || (!spec.pairs && tracks && matched.get_bit(open.0 as usize))
                    {
                        let Some((row, id)) = hits.next() else { break len as u32 };
                        open = (row, self.index.places(id));
                    }
                    let places = open.1.by_ref().take(most - pairs.0.len());
                    pairs.extend_from(places.map(|place| (open.0, self.index.row(place))));
                    if pairs.0.len() == most {
                        break open.0;
                    }
                };
                self.cx.task.yield_now()?;
                let mut pairs = self.passing(batch, pairs)?;
                if tracks {
                    pairs.0.iter().for_each(|&row| matched.set_bit(row as usize, true));
                }
                if let Some(marks) = &mut self.marks {
                    pairs.1.iter().for_each(|&row| marks.set_bit(row as usize, true));
                }
                if spec.pairs && tracks && is_last {
                    pairs = pairs.with_unmatched(
                        (settled..end).filter(|&row| !matched.get_bit(row as usize)),
                    );
                }
                if spec.pairs && !pairs.0.is_empty() {
                    self.send(batch, pairs, out)?;
                }
                settled = end;
            }
        }
        if spec.pairs || !is_last {
            return Ok(());
        }
        send_alone(spec, own, |at| batch.column(at).clone(), matched.finish_cloned(), out)
    }

    /// Sends the built rows that come out alone, once every batch has been probed.
    pub fn finish(mut self, out: Out<'_>) -> Res {
        let Some(marks) = self.marks.take().map(|mut marks| marks.finish()) else { return Ok(()) };
        let step = self.cx.sizes.rows(self.width);
        (0..marks.len()).step_by(step).try_for_each(|start| {
            let len = step.min(marks.len() - start);
            let column =
                |at: usize| self.columns[at].as_ref().expect("it is carried").slice(start, len);
            send_alone(self.spec, self.built, column, marks.slice(start, len), out)
        })
    }
}

impl Pairs {
    #[inline(always)]
    fn extend_from(&mut self, pairs: impl Iterator<Item = (u32, u32)>) {
        let mut both = (std::mem::take(&mut self.0), std::mem::take(&mut self.1));
        both.extend(pairs);
        *self = Self(both.0, both.1);
    }

    /// With these rows in their places, each paired with none.
    fn with_unmatched(self, rows: impl Iterator<Item = u32>) -> Self {
        let (mut all, mut done) = (Self::default(), 0);
        for row in rows.map(Some).chain([None]) {
            let before =
                self.0[done..].iter().take_while(|&&own| row.is_none_or(|row| own < row)).count();
            all.0.extend(self.0[done..done + before].iter().copied().chain(row));
            all.1.extend(self.1[done..done + before].iter().copied().chain(row.map(|_| NO_ROW)));
            done += before;
        }
        all
    }
}
