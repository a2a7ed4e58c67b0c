//! The greatest or least few along an axis. Each block keeps its own best, and those are gone through again
//! until one block is left.

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::{Demand, Plan, Result};

use super::keys::{self, Key, for_key};
use crate::layout::Wishes;
use crate::lower::{self, Block, Blockwise, Body, Reach};
use crate::region::volume;
use crate::{Array, Cuts, DType, Grid, Index};

/// A pass keeps at most one element in this many.
const SHRINKING: usize = 4;

/// Its inputs have their lanes along the last axis: elements, and after the first pass their positions.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Top {
    dtype: DType,
    k: usize,
    greatest: bool,
}

impl Top {
    fn typed<K: Key>(&self, block: &mut Block<'_>) -> Result<()> {
        let (&span, lanes) = block.boxes[0].split_last().expect("it has the axis");
        let (k, kind, flip) =
            (self.k, self.dtype.kind(), if self.greatest { K::MAX.into() } else { 0 });
        let (mut keys, given) =
            (block.read(0)?, (block.boxes.len() > 1).then(|| block.read(1)).transpose()?);
        let (mut values, mut places) = (
            block.task.buffer("chunk", volume(lanes) * k * size_of::<K>())?,
            block.task.buffer("chunk", volume(lanes) * k * 8)?,
        );
        let mut best = block.task.buffer("candidates", 16 * span.len.min(2 * k + 8))?;
        let (best, outs) = (
            best.typed_mut::<[u64; 2]>(),
            values
                .typed_mut::<K>()
                .chunks_exact_mut(k)
                .zip(places.typed_mut::<u64>().chunks_exact_mut(k)),
        );
        K::encode(keys.typed_mut(), kind);
        for (lane, (keys, (values, places))) in
            keys.typed::<K>().chunks_exact(span.len).zip(outs).enumerate()
        {
            // Equal keys come in the order of their positions, so one that only equals the bar has lost.
            let (mut len, mut bar) = (0, None);
            for (at, key) in keys.iter().map(|&key| key.into() ^ flip).enumerate() {
                if bar.is_some_and(|bar| key >= bar) {
                    continue;
                }
                if len == best.len() {
                    (len, bar) = (k, Some(best.select_nth_unstable(k - 1).1[0]));
                }
                best[len] = [
                    key,
                    given.as_ref().map_or((span.start + at) as u64, |given| {
                        given.typed::<u64>()[lane * span.len + at]
                    }),
                ];
                len += 1;
            }
            best[..len].sort_unstable();
            for (&[key, at], (value, place)) in best.iter().zip(values.iter_mut().zip(places)) {
                (*value, *place) = (K::narrow(key ^ flip), at);
            }
        }
        K::decode(values.typed_mut(), kind);
        block.emit(0, values)?;
        block.emit(1, places)
    }

    /// The best elements and their positions.
    fn lower(self, plan: &mut Plan, input: &Array) -> Result<Vec<Array>> {
        let (mut inputs, last) = (vec![input.clone()], input.ndim() - 1);
        loop {
            let (shape, elements) = (
                inputs[0].shape(),
                lower::task_grid(plan, &inputs[0], 16)?
                    .most_elements()
                    .min(lower::chunk_bytes(plan) / 16),
            );
            let fused = lower::lower(plan, &inputs[0])?;
            // Long lanes shrink more, but are not worth an exchange.
            let (mut layout, least) =
                (fused.layout.loose(), if fused.expr.cost.decodes { 32 } else { 1024 });
            let natural = layout.grid(shape, &Wishes::of(elements)).0[last].longest();
            let count = (shape[last] / natural.max(SHRINKING * self.k).max(least)).max(1);
            layout.0[last].fixed = Some(Cuts::even(shape[last], count));
            let mut grid = layout.grid(shape, &Wishes::of(elements));
            if grid.most_elements() * 16 > lower::lane_bytes_max(plan) {
                layout.0.iter_mut().for_each(|axis| axis.grain = None);
                grid = layout.grid(shape, &Wishes::of(elements));
            }
            let blocks = inputs.iter().try_fold(Blockwise::new(&grid), |blocks, input| {
                blocks.input(plan, input, Reach::same(&grid))
            })?;
            let sent = Grid(
                grid.0[..last]
                    .iter()
                    .cloned()
                    .chain([Cuts::regular(count * self.k, self.k)?])
                    .collect(),
            );
            let bytes = 2 * Buffer::footprint(8 * sent.most_elements())
                + Buffer::footprint(16 * grid.0[last].longest().min(2 * self.k + 8));
            let stage = blocks.stage(plan, "topk", self, Demand { bytes, ..Demand::default() })?;
            let stage = plan.add(stage.ports(2))?;
            inputs = vec![
                Array::sent(stage, sent.clone(), self.dtype),
                Array::sent(stage.port(1), sent, DType::I64),
            ];
            if count == 1 {
                return Ok(inputs);
            }
        }
    }
}

impl Body for Top {
    fn run(&self, block: &mut Block<'_>) -> Result<()> {
        for_key!(self.dtype, K => self.typed::<K>(block))
    }
}

impl Array {
    fn top(&self, k: isize, axis: isize, positions: bool) -> Result<Self> {
        self.require_real("topk")?;
        let (axis, input) = (self.axis(axis)?, keys::keyed_by_value(self));
        let top = Top {
            dtype: input.dtype(),
            k: k.unsigned_abs().min(self.shape()[axis]),
            greatest: k > 0,
        };
        let (shape, dtype, last) = (
            self.shape_with(axis, top.k),
            if positions { DType::I64 } else { self.dtype() },
            self.ndim() - 1,
        );
        if shape.contains(&0) {
            return Self::zeros(shape, dtype);
        }
        Self::staged(&shape, dtype, &[axis], vec![input], move |plan, inputs| {
            if !positions && 16 * SHRINKING * top.k > lower::lane_bytes_max(plan) {
                let ordered = inputs[0]
                    .sort(axis as isize)?
                    .slice_axis(axis as isize, Index::from(..).step(-k.signum()))?;
                return Ok(ordered.slice_axis(axis as isize, ..top.k)?.astype(dtype));
            }
            Ok(top.lower(plan, &inputs[0].moved(axis, last))?[usize::from(positions)]
                .moved(last, axis)
                .astype(dtype))
        })
    }

    /// The `k` greatest elements along an axis, greatest first; for a negative `k`, the least, least first.
    /// NaN is greater than any number.
    ///
    /// # Errors
    /// If there is no such axis, or the elements are complex.
    pub fn topk(&self, k: isize, axis: isize) -> Result<Self> {
        self.top(k, axis, false)
    }

    /// The positions of the [`topk`](Self::topk). Of equal elements, the earlier comes first.
    ///
    /// # Errors
    /// As for [`topk`](Self::topk).
    pub fn argtopk(&self, k: isize, axis: isize) -> Result<Self> {
        self.top(k, axis, true)
    }

    /// The positions that would [sort](Self::sort) each lane, stably. A lane must fit in memory.
    ///
    /// # Errors
    /// As for [`topk`](Self::topk).
    pub fn argsort(&self, axis: isize) -> Result<Self> {
        self.top(isize::MIN, axis, true)
    }
}
