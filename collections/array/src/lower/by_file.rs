//! Cuts a reduction at the borders of its files, so that a checkpoint's partial results stay good when
//! more files come. No cut depends on the files after it, or on how many there are.

use tidemill_runtime::Plan;

use super::scan::STREAMED_BYTES_MAX;
use super::{Lowered, chunk_bytes};
use crate::expr::Expr;
use crate::layout::{Layout, Wishes};
use crate::region::{Dims, Span};
use crate::{Cuts, Grid};

/// A file gets partial results of its own if it has this many times their size, or they are tiny.
const READ_FOR_EACH_SAVED: usize = 16;
const TINY_BYTES: usize = 256 << 10;

/// What saving a task costs beside its states, in bytes that could be saved in that time.
const ENTRY_BYTES: usize = 16 << 10;

/// Whether to keep the `states` of `tasks` tasks for later runs, when they read so much of so many files.
pub(crate) fn is_lasting(tasks: usize, states: usize, read: u64, files: usize) -> bool {
    let saved = tasks.saturating_mul(states.saturating_add(ENTRY_BYTES));
    saved.saturating_mul(READ_FOR_EACH_SAVED) as u64 <= read || saved <= 2 * TINY_BYTES * files
}

/// Neighbours joined from the start, until each is `least` long.
fn joined(cuts: &Cuts, least: usize) -> Cuts {
    let mut last = 0;
    let is_far = |&start: &usize| {
        let is_far = start - last >= least;
        last = if is_far { start } else { last };
        is_far
    };
    Cuts::at(cuts.starts().filter(is_far), cuts.total())
}

/// The axis along which the most sources lie, and their borders.
pub(super) fn files(expr: &Expr) -> Option<(usize, Cuts)> {
    let borders = (0..expr.shape.len()).rev().map(|axis| (axis, expr.borders(axis)));
    borders.max_by_key(|(_, cuts)| cuts.count())
}

/// The boxes of a scan that folds these axes, and holds `held_bytes` for each result.
pub(super) fn grid(
    plan: &Plan,
    fused: &Lowered,
    folded: &[bool],
    held_bytes: usize,
) -> Option<Grid> {
    let (expr, size) = (&fused.expr, fused.expr.dtype.size());
    if !plan.has_checkpoint()
        || expr.cost.stored
        || !folded.contains(&true)
        || expr.shape.contains(&0)
    {
        return None;
    }
    let (axis, files) = files(expr)?;
    if fused.layout.0[axis].fixed.is_some() {
        return None;
    }
    let across = |is_folded: bool| -> usize {
        let others = (0..folded.len()).filter(|&other| other != axis && folded[other] == is_folded);
        others.map(|other| expr.shape[other]).product()
    };
    let is_tiny = across(false).saturating_mul(held_bytes) <= TINY_BYTES;
    let least =
        if is_tiny { 1 } else { (READ_FOR_EACH_SAVED * held_bytes).div_ceil(size * across(true)) };
    let files = joined(&files, if folded[axis] { least } else { 1 });
    let (first, mut shape) = (Span::from(files.range(0)), Dims::from_slice(&expr.shape));
    let mut layout: Layout = fused.layout.clone();
    (shape[axis], layout.0[axis]) =
        (first.len, layout.0[axis].map(|cuts| cuts.select(first, false)));
    let wishes = Wishes {
        elements: STREAMED_BYTES_MAX / size,
        folded: folded.into(),
        unfolded_elements_max: chunk_bytes(plan).checked_div(held_bytes),
    };
    let mut grid = layout.grid(&shape, &wishes);
    let step = STREAMED_BYTES_MAX / size / (grid.most_elements() / grid.0[axis].longest());
    // Along an axis that is kept, a longer box would hold more.
    let step = if folded[axis] { step } else { grid.0[axis].longest() };
    let pieces = (0..files.count()).flat_map(|file| {
        let span = Span::from(files.range(file));
        let cuts = match &fused.layout.0[axis].grain {
            Some(grain) => grain.select(span, false).merged(step),
            None => Cuts::within(span.len, step),
        };
        Vec::from_iter(cuts.lens())
    });
    grid.0[axis] = Cuts::from_lens(pieces);
    Some(grid)
}
