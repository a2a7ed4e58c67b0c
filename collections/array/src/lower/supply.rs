//! Decides how a stage gets its boxes of an array: straight from where the array comes from, or by an
//! exchange, where those boxes cut across the way it is stored.
//!
//! Costs are in bytes that could be copied in the same time, and are scaled up from a few boxes.

use std::sync::Arc;

use tidemill_runtime::{Plan, Result};

use super::Lowered;
use super::exchange::{passes, scatter};
use crate::expr::stored::GAP_BYTES_MAX;
use crate::expr::{Expr, Form};
use crate::layout::{Layout, Wishes};
use crate::region::{Region, Span, volume, whole};
use crate::{Array, Cuts, Grid};

/// A system call that reads. It is set high, since a file larger than memory is not in the cache.
const SEEK: f64 = 8192.0;
/// Finding a piece of a chunk in memory, and mapping one that is not.
const PIECE: f64 = 2048.0;
const MAPPING: f64 = 131_072.0;
/// For each byte that is decoded, mapped and verified, or written to a run in memory or on disk.
const DECODED: f64 = 4.0;
const MAPPED: f64 = 1.5;
const HELD: f64 = 3.0;
const SPILLED: f64 = 6.0;

/// The bytes of the boxes that an exchange gathers from an array of `bytes`. Its runs are twice that.
pub(super) fn block_bytes(plan: &Plan, bytes: u64) -> usize {
    ((bytes.saturating_mul(256 << 10)).isqrt().max(256 << 10)).min(plan.share() / 6).max(64)
        as usize
}

fn bytes(expr: &Expr) -> u64 {
    (volume(&whole(&expr.shape)) * expr.dtype.size()) as u64
}

fn spills(plan: &Plan, expr: &Expr) -> bool {
    bytes(expr) > plan.capacity() / 2
}

fn leaf_cost(plan: &Plan, leaf: &Expr, region: &[Span]) -> f64 {
    let size = leaf.dtype.size() as f64;
    let copied = volume(region) as f64 * size;
    // For each axis: the cells that are touched, their length, and the length that is spanned in them.
    let along = |grid: &Grid| -> Vec<[f64; 3]> {
        let axis = |(cuts, span): (&Cuts, &Span)| {
            span.pieces(|position| cuts.locate(position)).fold(
                [0.0; 3],
                |[cells, whole, spanned], piece| {
                    [
                        cells + 1.0,
                        whole + piece.cell_len as f64,
                        spanned + (piece.within.end() - piece.within.start) as f64,
                    ]
                },
            )
        };
        grid.0.iter().zip(region).map(axis).collect()
    };
    let product = |axes: &[[f64; 3]], at: usize| axes.iter().map(|axis| axis[at]).product::<f64>();
    match &leaf.form {
        Form::Source(source, None) => copied + SEEK * source.seeks(region) as f64,
        Form::Source(_, Some(grid)) => {
            let axes = along(grid);
            DECODED * size * product(&axes, 1) + SEEK * product(&axes, 0)
        }
        Form::Stored(stored) => {
            let axes = along(stored.cells());
            let cells = product(&axes, 0);
            if !stored.spilled.unwrap_or_else(|| spills(plan, leaf)) {
                return copied + PIECE * cells;
            }
            let first = axes
                .iter()
                .position(|[cells, _, spanned]| spanned > cells)
                .unwrap_or(axes.len().saturating_sub(1));
            let (outer, inner) = axes.split_at(axes.len().min(first + 1));
            let by_rows =
                copied + product(outer, 2) * product(inner, 0) * (MAPPING + GAP_BYTES_MAX as f64);
            MAPPED * (size * product(outer, 2) * product(inner, 1)).min(by_rows) + MAPPING * cells
        }
        _ => unreachable!("only these are traced"),
    }
}

/// The chunk of a source that decodes them, if `region` lies in just one.
fn only_chunk(leaf: &Expr, region: &[Span]) -> Option<usize> {
    let Form::Source(_, Some(grid)) = &leaf.form else { return None };
    let only = |(cuts, span): (&Cuts, &Span)| {
        Some(cuts.locate(span.start))
            .filter(|(_, extent)| span.end() <= extent.end)
            .map(|(chunk, _)| chunk)
    };
    grid.0.iter().zip(region).map(only).collect::<Option<Vec<_>>>().map(|index| grid.number(index))
}

/// How a stage reads: by which boxes, each how much longer along each axis, and how many times.
#[derive(Clone, Copy)]
struct Reading<'a> {
    grid: &'a Grid,
    halo: &'a [(usize, usize)],
    times: usize,
}

impl<'a> Reading<'a> {
    fn once(grid: &'a Grid) -> Self {
        Self { grid, halo: &[], times: 1 }
    }

    fn region(&self, chunk: usize) -> Region {
        let mut region = self.grid.region(chunk);
        for ((span, &(before, after)), cuts) in region.iter_mut().zip(self.halo).zip(&self.grid.0) {
            *span =
                (span.start.saturating_sub(before)..cuts.total().min(span.end() + after)).into();
        }
        region
    }

    /// What reading all of `expr` costs, for each source and stored array.
    fn costs<'e>(&self, plan: &Plan, expr: &'e Arc<Expr>) -> Vec<(&'e Arc<Expr>, f64)> {
        let (mut costs, mut sampled) = (Vec::<(&Arc<Expr>, f64)>::new(), 0);
        for eighths in [0, 3, 5] {
            let nonempty = |(axis, cuts): (usize, &Cuts)| {
                cuts.locate(
                    (cuts.total() as u128 * ((eighths + 2 * axis as u128) % 8) / 8) as usize,
                )
                .0
            };
            let chunk = self.grid.number(self.grid.0.iter().enumerate().map(nonempty));
            sampled += volume(&self.grid.region(chunk));
            let mut decoded = None;
            expr.trace(&self.region(chunk), |_| true, &mut |leaf, part| {
                // A reader keeps the chunk that it decoded last.
                let held = std::mem::replace(
                    &mut decoded,
                    only_chunk(leaf, part).map(|chunk| (Arc::as_ptr(leaf), chunk)),
                );
                let cost = if held.is_some() && held == decoded {
                    (volume(part) * leaf.dtype.size()) as f64
                } else {
                    leaf_cost(plan, leaf, part)
                };
                match costs.iter_mut().rev().take(16).find(|(known, _)| Arc::ptr_eq(known, leaf)) {
                    Some((_, sum)) => *sum += cost,
                    None => costs.push((leaf, cost)),
                }
            });
        }
        let scale = volume(&whole(&expr.shape)) as f64 / sampled as f64 * self.times as f64;
        costs.iter_mut().for_each(|(_, cost)| *cost *= scale);
        costs
    }

    fn cost(&self, plan: &Plan, expr: &Arc<Expr>) -> f64 {
        self.costs(plan, expr).iter().map(|(_, cost)| cost).sum()
    }
}

/// Neighbouring boxes of `grid` joined into large ones: across whole stored chunks if those fit, and
/// then so that each is read by tasks that follow one another.
pub(super) fn widened(plan: &Plan, fused: &Lowered, grid: &Grid) -> Grid {
    let room = block_bytes(plan, bytes(&fused.expr)) / fused.expr.dtype.size();
    let mut lens = grid.largest();
    let with_grain = lens
        .iter()
        .zip(&fused.layout.0)
        .map(|(&len, axis)| axis.grain.as_ref().map_or(len, |grain| len.max(grain.longest())));
    if with_grain.clone().product::<usize>() <= room {
        lens = with_grain.collect();
    }
    let mut wide = Grid(grid.0.iter().zip(&lens).map(|(cuts, &len)| cuts.merged(len)).collect());
    for axis in (0..lens.len()).rev() {
        let others = wide.most_elements() / wide.0[axis].longest();
        wide.0[axis] = wide.0[axis].merged(room / others);
    }
    wide
}

/// One way to get the boxes of a grid.
enum Route {
    Direct,
    /// Passes from each of these grids to the next.
    Passes(Vec<Grid>),
    /// An exchange of each of these by itself, for an expression that reads them in ways that no one
    /// grid suits, such as `x + x.T`.
    Leaves(Vec<Arc<Expr>>),
}

/// The cheaper of gathering large boxes directly and of an exchange, and its cost.
fn by_passes(plan: &Plan, fused: &Lowered, reading: Reading<'_>) -> (f64, Vec<Grid>) {
    let (expr, wide) = (&fused.expr, widened(plan, fused, reading.grid));
    let (bytes, size) = (bytes(expr), expr.dtype.size());
    let local = reading.times == 1 || !spills(plan, expr);
    let (gathering, read) = (
        bytes as f64 * if local { HELD } else { SPILLED },
        (bytes * (reading.times as u64 - 1)) as f64,
    );
    let last = (wide != *reading.grid).then(|| reading.grid.clone());
    let natural =
        fused.layout.loose().grid(&expr.shape, &Wishes::of(2 * block_bytes(plan, bytes) / size));
    let steps = passes(&natural, &wide, size);
    let moving =
        steps.len() as f64 * bytes as f64 * if spills(plan, expr) { SPILLED } else { HELD };
    let exchanged = Reading::once(&natural).cost(plan, expr)
        + moving
        + if last.is_some() { gathering } else { 0.0 };
    let gathered = Reading::once(&wide).cost(plan, expr) + gathering;
    if gathered <= exchanged {
        return (gathered + read, vec![wide, reading.grid.clone()]);
    }
    (exchanged + read, [natural].into_iter().chain(steps).chain(last).collect())
}

fn route(plan: &Plan, fused: &Lowered, reading: Reading<'_>) -> Route {
    let expr = &fused.expr;
    if reading.grid.count() == 1 || bytes(expr) == 0 {
        return Route::Direct;
    }
    let costs = reading.costs(plan, expr);
    let direct: f64 = costs.iter().map(|(_, cost)| cost).sum();
    if direct <= (bytes(expr) as f64) * (1.0 + HELD) {
        return Route::Direct;
    }
    let (mut by_leaves, mut leaves) = (direct, Vec::new());
    for (leaf, cost) in costs.into_iter().filter(|(leaf, _)| {
        !Arc::ptr_eq(leaf, expr) && 4 * volume(&whole(&leaf.shape)) >= volume(&whole(&expr.shape))
    }) {
        let moving = bytes(leaf) as f64
            * (reading.times as f64 * MAPPED + if spills(plan, leaf) { SPILLED } else { HELD });
        let exchanged = leaf_cost(plan, leaf, &whole(&leaf.shape)) + moving;
        if exchanged < cost {
            by_leaves -= cost - exchanged;
            leaves.push(leaf.clone());
        }
    }
    match by_passes(plan, fused, reading) {
        (cost, grids) if cost < direct.min(1.5 * by_leaves) => Route::Passes(grids),
        _ if leaves.is_empty() => Route::Direct,
        _ => Route::Leaves(leaves),
    }
}

fn go_through(plan: &mut Plan, fused: &Lowered, grids: &[Grid]) -> Result<Lowered> {
    grids
        .windows(2)
        .try_fold(fused.clone(), |fused, pair| scatter(plan, &fused, &pair[0], &pair[1]))
}

/// The grid of `leaf` that has a border wherever a box of `grid` starts to read it.
fn traced(expr: &Arc<Expr>, leaf: &Arc<Expr>, grid: &Grid) -> Grid {
    let mut starts = vec![Vec::new(); leaf.shape.len()];
    for (axis, cuts) in grid.0.iter().enumerate() {
        let mut region: Region = grid.0.iter().map(|cuts| cuts.locate(0).1.into()).collect();
        for range in
            (0..cuts.count()).map(|chunk| cuts.range(chunk)).filter(|range| !range.is_empty())
        {
            region[axis] = range.into();
            expr.trace(&region, |_| true, &mut |found, part| {
                if Arc::ptr_eq(found, leaf) {
                    starts.iter_mut().zip(part).for_each(|(starts, span)| starts.push(span.start));
                }
            });
        }
    }
    Grid(starts.into_iter().zip(&leaf.shape).map(|(starts, &len)| Cuts::at(starts, len)).collect())
}

/// `fused`, made cheap to read `times` times in the boxes of `grid`, each with a `halo`.
pub(super) fn supply(
    plan: &mut Plan,
    fused: &Lowered,
    grid: &Grid,
    halo: &[(usize, usize)],
    times: usize,
) -> Result<Lowered> {
    match route(plan, fused, Reading { grid, halo, times }) {
        Route::Direct => Ok(fused.clone()),
        Route::Passes(grids) => go_through(plan, fused, &grids),
        Route::Leaves(leaves) => leaves.iter().try_fold(fused.clone(), |fused, leaf| {
            let layout = match &leaf.form {
                Form::Source(_, Some(grid)) => Layout::stored(grid),
                Form::Stored(stored) => Layout::stored(stored.grain()),
                _ => Layout::row_major(&leaf.shape),
            };
            let (alone, grid) =
                (Lowered { expr: leaf.clone(), layout }, traced(&fused.expr, leaf, grid));
            let size = leaf.dtype.size();
            let natural = alone
                .layout
                .grid(&leaf.shape, &Wishes::of(2 * block_bytes(plan, bytes(leaf)) / size));
            let grids: Vec<Grid> =
                [natural.clone()].into_iter().chain(passes(&natural, &grid, size)).collect();
            Ok(Lowered {
                expr: fused.expr.replacing(leaf, &go_through(plan, &alone, &grids)?.expr),
                ..fused
            })
        }),
    }
}

/// Like [`supply`], for an array.
pub(crate) fn supplied(
    plan: &mut Plan,
    array: &Array,
    grid: &Grid,
    halo: &[(usize, usize)],
    times: usize,
) -> Result<Array> {
    let fused = super::lower(plan, array)?;
    Ok(supply(plan, &fused, grid, halo, times)?.into_array())
}

/// Whether the boxes of `grid` are read straight from where `fused` comes from.
pub(super) fn is_direct(plan: &Plan, fused: &Lowered, grid: &Grid) -> bool {
    matches!(route(plan, fused, Reading::once(grid)), Route::Direct)
}

/// The runs of the exchange that the boxes of `grid` need, if there is one and it spills.
pub(super) fn spilled_runs(
    plan: &mut Plan,
    fused: &Lowered,
    grid: &Grid,
) -> Result<Option<Lowered>> {
    let Route::Passes(mut grids) = route(plan, fused, Reading::once(grid)) else { return Ok(None) };
    let wide = widened(plan, fused, grid);
    grids.truncate(grids.iter().position(|grid| *grid == wide).map_or(0, |at| at + 1));
    (grids.len() > 1 && spills(plan, &fused.expr))
        .then(|| go_through(plan, fused, &grids))
        .transpose()
}
