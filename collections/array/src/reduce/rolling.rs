//! Reductions over a window that slides along an axis.
//!
//! The axis is cut into stretches as long as the window, so a window is the end of one and the start of the
//! next. Two states are merged for each result, whatever the window's length, and nothing is ever subtracted: a
//! huge or infinite element leaves no trace once it is out of the window.

use serde::{Deserialize, Serialize};
use tidemill_runtime::{Error, Result};

use super::Statistic;
use super::method::variance;
use super::rules::{Counted, Extreme, Moments, Rule};
use crate::layout::Layout;
use crate::lower::{self, Block, Blockwise, Body, Reach};
use crate::node::Op;
use crate::region::volume;
use crate::simd::vectorized;
use crate::{Array, Boundary, DType};

const LANES: usize = 16;

/// Its input is `f64`, padded with NaN, and has the axis first.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Sliding {
    statistic: Statistic,
    window: usize,
    min_count: usize,
}

/// The states of `L` neighbouring lanes, and how many elements each has seen.
#[derive(Clone, Copy)]
struct States<const N: usize, const L: usize> {
    words: [[f64; L]; N],
    counts: [f64; L],
}

impl<const N: usize, const L: usize> States<N, L> {
    #[inline(always)]
    fn lane(&self, lane: usize) -> [f64; N] {
        let mut state = [0.0; N];
        for (word, words) in state.iter_mut().zip(&self.words) {
            *word = words[lane];
        }
        state
    }

    #[inline(always)]
    fn step<R: Rule<f64, N>>(&mut self, row: &[f64]) {
        for (lane, &x) in row[..L].iter().enumerate() {
            for (word, words) in R::step(self.lane(lane), x, 0).into_iter().zip(&mut self.words) {
                words[lane] = word;
            }
            self.counts[lane] += if x.is_nan() { 0.0 } else { 1.0 };
        }
    }
}

impl Sliding {
    /// Slides along `L` lanes, whose first elements start both slices. `first` is the first row's position.
    #[inline(always)]
    fn lanes<R: Rule<f64, N>, const N: usize, const L: usize>(
        &self,
        input: &[f64],
        out: &mut [f64],
        [first, width]: [usize; 2],
        ends: &mut Vec<States<N, L>>,
        finish: impl Fn([f64; N], f64) -> f64,
    ) {
        let (empty, rows, mut start) = (
            States { words: R::EMPTY.map(|word| [word; L]), counts: [0.0; L] },
            out.len().div_ceil(width),
            0,
        );
        while start < rows {
            let (border, mut states) = (start + self.window - (first + start) % self.window, empty);
            ends.clear();
            for row in (start..border).rev() {
                states.step::<R>(&input[row * width..]);
                ends.push(states);
            }
            states = empty;
            for row in border..start + self.window {
                states.step::<R>(&input[row * width..]);
            }
            for (row, end) in (start..rows).zip(ends.iter().rev()) {
                if row > start {
                    states.step::<R>(&input[(row + self.window - 1) * width..]);
                }
                for (lane, out) in out[row * width..][..L].iter_mut().enumerate() {
                    let count = end.counts[lane] + states.counts[lane];
                    let value = finish(R::merge(end.lane(lane), states.lane(lane)), count);
                    *out = if count < self.min_count as f64 { f64::NAN } else { value };
                }
            }
            start = border;
        }
    }

    #[inline(never)]
    fn slide<R: Rule<f64, N>, const N: usize>(
        &self,
        input: &[f64],
        out: &mut [f64],
        place: [usize; 2],
        finish: impl Fn([f64; N], f64) -> f64 + Copy,
    ) {
        let (wide, mut ends) = (
            place[1] / LANES * LANES,
            Vec::with_capacity(if place[1] < LANES { 0 } else { self.window }),
        );
        vectorized!(for column in (0..wide).step_by(LANES) {
            self.lanes::<R, N, LANES>(
                &input[column..],
                &mut out[column..],
                place,
                &mut ends,
                finish,
            );
        });
        let mut ends = Vec::with_capacity(self.window);
        (wide..place[1]).for_each(|column| {
            self.lanes::<R, N, 1>(&input[column..], &mut out[column..], place, &mut ends, finish)
        });
    }

    fn scratch_bytes(&self, width: usize) -> usize {
        40 * self.window * if width < LANES { 1 } else { LANES + 1 }
    }
}

impl Body for Sliding {
    fn run(&self, block: &mut Block<'_>) -> Result<()> {
        let (place, mut chunk) = (
            [block.region[0].start, volume(&block.region[1..])],
            block.task.buffer("chunk", 8 * volume(&block.region))?,
        );
        let (input, _scratch) =
            (block.read(0)?, block.task.lease("window", self.scratch_bytes(place[1]) as u64)?);
        let (input, out) = (input.typed(), chunk.typed_mut());
        match self.statistic {
            Statistic::Min => {
                self.slide::<Extreme<false, true>, 1>(input, out, place, |[least], _| least)
            }
            Statistic::Max => {
                self.slide::<Extreme<true, true>, 1>(input, out, place, |[most], _| most)
            }
            Statistic::Prod => {
                self.slide::<Counted<true, true>, 2>(input, out, place, |[product, _], _| product)
            }
            Statistic::Var { ddof } => {
                self.slide::<Moments<true>, 4>(input, out, place, |state, _| variance(state, ddof))
            }
            statistic => {
                let (is_mean, is_count) =
                    (statistic == Statistic::Mean, statistic == Statistic::Count);
                self.slide::<Counted<false, true>, 2>(input, out, place, |[sum, _], count| {
                    if is_count { count } else { sum / if is_mean { count } else { 1.0 } }
                });
            }
        }
        block.emit(0, chunk)
    }
}

impl Array {
    /// For each position along an axis, a statistic of itself and of so many positions before and after it. NaN and
    /// what is beyond the ends are left out, and the result is NaN where fewer than `min_count` elements remain.
    /// It is `f32` for `f32`, and else `f64`.
    ///
    /// # Errors
    /// If there is no such axis, the elements are complex, or the statistic is one of positions or of truth.
    pub fn rolling(
        &self,
        statistic: Statistic,
        axis: isize,
        (before, after): (usize, usize),
        min_count: usize,
    ) -> Result<Self> {
        self.require_real("rolling")?;
        match statistic {
            Statistic::Std { ddof } => {
                return Ok(self
                    .rolling(Statistic::Var { ddof }, axis, (before, after), min_count)?
                    .sqrt());
            }
            Statistic::ArgMin | Statistic::ArgMax | Statistic::Any | Statistic::All => {
                return Err(Error::invalid(format_args!(
                    "`{}` cannot be taken over a rolling window",
                    super::Reduction::from(statistic)
                )));
            }
            _ => {}
        }
        let axis = self.axis(axis)?;
        let (input, reach) = (
            self.moved(axis, 0).astype(DType::F64),
            (before.min(self.shape()[axis]), after.min(self.shape()[axis])),
        );
        let sliding = Sliding { statistic, window: reach.0 + 1 + reach.1, min_count };
        let lower = move |plan: &mut tidemill_runtime::Plan, inputs: &[Self]| {
            let mut halo = vec![(0, 0); inputs[0].ndim()];
            halo[0] = (sliding.window.div_ceil(4), 0);
            let grid = lower::stencil_grid(plan, &inputs[0], 8, &halo)?;
            let mut reaches = Reach::same(&grid);
            reaches[0].halo = (0, sliding.window - 1);
            let blocks = Blockwise::new(&grid).input(
                plan,
                &inputs[0].pad_axis(0, reach, Boundary::Constant(f64::NAN))?,
                reaches,
            )?;
            Ok(Self::sent(
                blocks.add(
                    plan,
                    "rolling",
                    sliding,
                    8 * grid.most_elements()
                        + sliding.scratch_bytes(grid.largest()[1..].iter().product()),
                )?,
                grid,
                DType::F64,
            ))
        };
        let (shape, layout) = (
            input.0.shape.clone(),
            Layout::row_major(input.shape()).fixing(input.0.layout.fixed()),
        );
        let slid = Self::new(&shape, DType::F64, layout, Op::Staged(Box::new(lower)), vec![input]);
        Ok(slid.moved(0, axis).astype(self.dtype().float_result()))
    }
}
