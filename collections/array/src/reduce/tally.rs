//! Counts elements by bin. Each task of a scan sends a row of counts, and the rows are summed.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::{Buffer, ChunkRef, Content};
use tidemill_runtime::{Error, Plan, Portable, Result, Task};

use crate::expr::{Stored, kernels};
use crate::layout::Layout;
use crate::lower::{self, Consumer, Drain, Prepared, Sink};
use crate::node::Op;
use crate::region::Span;
use crate::simd::vectorized;
use crate::{Array, Cuts, DType, Grid};

const STRIP: usize = 512;
/// A run of equal elements would wait on one counter, so neighbours count into different tables.
const TABLES: usize = 4;
const TABLED_BINS_MAX: usize = 4 << 10;

#[derive(Clone, Serialize, Deserialize)]
struct Tally {
    dtype: DType,
    bins: usize,
    /// Without these, an element is its own bin.
    edges: Option<Arc<[f64]>>,
}

/// A whole number that fits, as an integer. `as` would saturate, which is not vectorised.
#[inline(always)]
fn whole(x: f64) -> u32 {
    (x + (1u64 << 52) as f64).to_bits() as u32
}

impl Tally {
    fn tables(&self) -> usize {
        if self.bins <= TABLED_BINS_MAX { TABLES } else { 1 }
    }

    /// The bin of each element, or one past the last if it has none.
    fn locate(&self, values: &[f64], places: &mut [u32]) -> Result<()> {
        let (bins, Some(edges)) = (self.bins, &self.edges) else {
            let limit = self.bins as f64;
            let is_outside = |x: f64| (x < 0.0) | (x >= limit);
            let any_outside =
                vectorized!(places.iter_mut().zip(values).fold(false, |any, (place, &x)| {
                    *place = whole(x);
                    any | is_outside(x)
                }));
            if any_outside && let Some(x) = values.iter().find(|&&x| is_outside(x)) {
                return Err(Error::invalid(format_args!(
                    "`bincount` has {} bins, and none for {x}",
                    self.bins
                )));
            }
            return Ok(());
        };
        // The guess is right where the edges are evenly spaced.
        let (least, scale, last) =
            (edges[0], bins as f64 / (edges[bins] - edges[0]), (bins - 1) as f64);
        vectorized!(for (place, &x) in places.iter_mut().zip(values) {
            *place = whole(((x - least) * scale).max(0.0).min(last).floor());
        });
        for (place, &x) in places.iter_mut().zip(values) {
            if !(edges[*place as usize]..edges[*place as usize + 1]).contains(&x) {
                *place = if (least..=edges[bins]).contains(&x) {
                    edges[1..bins].partition_point(|&edge| edge <= x)
                } else {
                    bins
                } as u32;
            }
        }
        Ok(())
    }
}

impl Consumer for Tally {
    fn name(&self) -> String {
        if self.edges.is_some() { "histogram" } else { "bincount" }.into()
    }

    fn prepare(&self, _: &mut Plan, _: &Array, _: &Grid, _: usize) -> Result<Prepared> {
        let memory = Buffer::footprint(8 * (self.bins + 1) * self.tables());
        Ok(Prepared { sink: Portable::new(self.clone()), prelude: None, memory, replayable: true })
    }

    fn complete(&self, _: &mut Plan, sent: Stored) -> Result<Stored> {
        Ok(Stored::new(
            sent.port,
            Grid(vec![Cuts::regular(sent.grid.count(), 1)?, Cuts::whole(self.bins)]),
        ))
    }
}

impl Sink for Tally {
    fn open<'a>(
        &'a self,
        task: &'a Task,
        _: &'a [Span],
        _: Option<&ChunkRef>,
    ) -> Result<Box<dyn Drain + 'a>> {
        let mut counts = task.buffer("counts", 8 * (self.bins + 1) * self.tables())?;
        counts.fill(0);
        Ok(Box::new((self, counts)))
    }
}

impl Drain for (&Tally, Buffer) {
    fn take(&mut self, _: &[Span], elements: &[u8]) -> Result<()> {
        let (tally, counts) = (self.0, self.1.typed_mut::<i64>());
        let (mut values, mut places, widen) =
            ([0f64; STRIP], [0u32; STRIP], kernels::cast(tally.dtype, DType::F64));
        let (stride, mask) = (tally.bins + 1, tally.tables() - 1);
        for strip in elements.chunks(STRIP * tally.dtype.size()) {
            let values = &mut values[..strip.len() / tally.dtype.size()];
            widen(&[strip], bytemuck::cast_slice_mut(values));
            tally.locate(values, &mut places)?;
            places[..values.len()]
                .iter()
                .enumerate()
                .for_each(|(at, &place)| counts[(at & mask) * stride + place as usize] += 1);
        }
        Ok(())
    }

    fn finish(self: Box<Self>, task: &Task, port: u32) -> Result<()> {
        let (tally, mut counts) = *self;
        let (first, others) = counts.typed_mut::<i64>().split_at_mut(tally.bins + 1);
        others
            .chunks_exact(first.len())
            .for_each(|other| first.iter_mut().zip(other).for_each(|(sum, count)| *sum += count));
        counts.truncate(8 * tally.bins);
        task.emit(port, Content::Bytes(counts));
        Ok(())
    }
}

impl Array {
    fn tally(&self, bins: usize, edges: Option<Arc<[f64]>>) -> Result<Self> {
        if bins > Cuts::CHUNKS_MAX << 4 {
            return Err(Error::invalid(format_args!(
                "{bins} bins are more than {}",
                Cuts::CHUNKS_MAX << 4
            )));
        }
        let tally = Op::Consume(Arc::new(Tally { dtype: self.dtype(), bins, edges }));
        let rows = Self::new(&[], DType::I64, Layout::free(0), tally, vec![self.clone()]);
        let sum = |plan: &mut tidemill_runtime::Plan, rows: &[Self]| {
            lower::lower(plan, &rows[0])?.into_array().rechunk([1, -1])?.sum(0)
        };
        // Not `staged`, which would cut the bins as finely as its input, a single value.
        let (layout, op) = (Layout::row_major(&[bins]), Op::Staged(Box::new(sum)));
        Ok(Self::new(&[bins], DType::I64, layout, op, vec![rows]))
    }

    /// How many elements lie between each edge and the next. A bin holds its lower edge, and the last holds
    /// both. NaN and elements outside are not counted.
    ///
    /// # Errors
    /// Unless there are two or more edges, and they ascend.
    pub fn histogram(&self, edges: impl IntoIterator<Item = f64>) -> Result<Self> {
        self.require_real("histogram")?;
        let edges: Arc<[f64]> = edges.into_iter().collect();
        if edges.len() < 2 || !edges.is_sorted() {
            return Err(Error::invalid("a histogram needs two or more edges, in ascending order"));
        }
        self.tally(edges.len() - 1, Some(edges))
    }

    /// How many times each integer from 0 up to `len` occurs. The job fails if any other does.
    ///
    /// # Errors
    /// If the elements are not integers.
    pub fn bincount(&self, len: usize) -> Result<Self> {
        if self.dtype().real().is_float() {
            return Err(Error::invalid(format_args!(
                "`bincount` is not defined for {}",
                self.dtype()
            )));
        }
        self.tally(len, None)
    }
}
