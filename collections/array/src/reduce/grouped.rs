//! Reduces groups of positions along an axis.
//!
//! Groups are taken in cohorts. A task holds the states of one cohort, and reads only that cohort's positions,
//! in ascending order. Cohorts are small where any position is as cheap to read as any other. Where whole chunks
//! have to be decoded they are as large as memory allows, so that each chunk is decoded few times.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::{
    Demand, Error, GridAxis, Intake, Link, Plan, Result, Saving, Stage, Wiring, fingerprint,
};

use super::engine::{Tile, TileAxis};
use super::method::Method;
use super::stages::{Merge, send};
use super::{Reduction, Statistic};
use crate::layout::Wishes;
use crate::lower::{self, Block, Blockwise, Body, Lowered, Reach, by_file};
use crate::region::Dims;
use crate::{Array, Axes, Cuts};

const TASK_BYTES: usize = 32 << 20;
const TASK_BYTES_MIN: usize = 256 << 10;
const ROW_ELEMENTS: usize = 32 << 10;
/// What stands in for a thread's share and for the threads where chunks are explicit, so that results repeat.
const EXPLICIT: (usize, usize) = (32 << 20, 4);

#[derive(Serialize, Deserialize)]
struct Cohorts {
    method: Method,
    /// For each position that is read, its group.
    groups: Vec<u32>,
    /// For each axis, whether it is reduced whole. The first is not.
    pooled: Vec<bool>,
    /// The groups of each cohort, and how many tasks share one.
    cohorts: Cuts,
    pieces: usize,
}

impl Body for Cohorts {
    fn fingerprint(&self) -> Option<u128> {
        let own = ("group", self.method, &self.pooled, self.pieces == 1);
        if self.cohorts.longest() == 1 { fingerprint::of(&own) } else { None }
    }

    fn run(&self, block: &mut Block<'_>) -> Result<()> {
        let (region, engine) = (block.region.clone(), self.method.engine());
        // A piece that only fills up the tree of merges sends nothing, so no checkpoint holds its states.
        if region[0].len == 0 {
            return Ok(());
        }
        let cohort = self.cohorts.range(block.index[0] / self.pieces);
        let width: usize = region
            .iter()
            .zip(&self.pooled)
            .skip(1)
            .map(|(span, &pooled)| if pooled { 1 } else { span.len })
            .product();
        let mut states = block.task.buffer("states", 8 * engine.words() * cohort.len() * width)?;
        engine.clear(states.typed_mut());
        block.each_tile(0, |spans, elements| {
            let (mut axes, mut first, mut stride) = (Dims::new(), 0, 1);
            for ((span, all), &pooled) in spans.iter().zip(&region).zip(&self.pooled).skip(1).rev()
            {
                axes.insert(
                    0,
                    TileAxis { len: span.len, state: if pooled { 0 } else { stride }, position: 0 },
                );
                if !pooled {
                    (first, stride) = (first + (span.start - all.start) * stride, stride * all.len);
                }
            }
            let (row_bytes, mut rest) = (elements.len() / spans[0].len, &*elements);
            for run in self.groups[spans[0].start..spans[0].end()].chunk_by(|a, b| a == b) {
                let axes = [TileAxis { len: run.len(), state: 0, position: 0 }]
                    .into_iter()
                    .chain(axes.iter().copied())
                    .collect();
                let elements =
                    rest.split_off(..run.len() * row_bytes).expect("a row for each position");
                engine.fold(
                    states.typed_mut(),
                    Tile {
                        elements,
                        axes,
                        state: first + (run[0] as usize - cohort.start) * width,
                        position: 0,
                    },
                );
            }
        })?;
        send(block.task, 0, self.method, states, self.pieces == 1)
    }
}

/// The lengths of the pieces of each group, when those are cut at the borders of files and are `step` at most.
/// `None` unless that makes few enough tasks, of `boxes` for each piece, for their `states` to be worth keeping.
fn pieces_by_file(
    fused: &Lowered,
    groups: &[Vec<usize>],
    step: usize,
    (boxes, states, bytes): (usize, usize, u64),
) -> Option<Vec<Vec<usize>>> {
    let files = fused.expr.borders(0);
    let of_group = |group: &Vec<usize>| {
        let runs = group.chunk_by(|a, b| files.locate(*a).0 == files.locate(*b).0);
        Vec::from_iter(runs.flat_map(|run| Vec::from_iter(Cuts::within(run.len(), step).lens())))
    };
    let mut pieces = Vec::from_iter(groups.iter().map(of_group));
    let count: usize = pieces.iter().map(Vec::len).sum();
    // Never one, or the first file's piece would be a result and not a state.
    let each = pieces.iter().map(Vec::len).max()?.next_power_of_two().max(2);
    let runs: usize = groups.iter().map(|group| group.chunk_by(|a, b| a + 1 == *b).count()).sum();
    let grain = fused.layout.0[0].grain.as_ref().map_or(1, Cuts::longest);
    let decodes_little = !fused.expr.cost.decodes || runs * grain <= 2 * files.total();
    if !decodes_little
        || each * groups.len() > 4 * count
        || !groups.iter().all(|group| group.is_sorted())
        || !by_file::is_lasting(each * groups.len() * boxes, states, bytes, files.count())
    {
        return None;
    }
    pieces.iter_mut().for_each(|pieces| pieces.resize(each, 0));
    Some(pieces)
}

/// The groups lie along the first axis of `input`, and none is empty. Each position of it is read in rows of
/// at most `row` elements.
fn lower(
    plan: &mut Plan,
    input: &Array,
    groups: &[Vec<usize>],
    pooled: &[bool],
    method: Method,
    row: usize,
) -> Result<Array> {
    let (fused, size, state) =
        (lower::lower(plan, input)?, input.dtype().size(), 8 * (method.engine().words() + 1));
    let (share, threads) = if input.0.layout.explicit().is_some() {
        EXPLICIT
    } else {
        (plan.share() as usize, plan.threads())
    };
    let layout = fused.layout.loose().fixing((0..input.ndim()).map(|axis| {
        (axis == 0 || pooled[axis])
            .then(|| Cuts::whole(if axis == 0 { 1 } else { input.shape()[axis] }))
    }));
    let mut grid = layout.grid(&input.shape_with(0, 1), &Wishes::of(row.min(share / 8 / state)));
    let (width, members) = (grid.most_elements(), groups.iter().map(Vec::len).sum::<usize>());
    let results: usize = grid
        .largest()
        .iter()
        .zip(pooled)
        .map(|(&len, &pooled)| if pooled { 1 } else { len })
        .product();
    let task_bytes = (input.nbytes() as usize / (4 * threads)).clamp(TASK_BYTES_MIN, TASK_BYTES);
    let mingled =
        (fused.expr.cost.decodes || fused.expr.cost.stored) && !groups.iter().flatten().is_sorted();
    let most =
        if mingled { groups.len() } else { task_bytes * groups.len() / (members * width * size) };
    let may_last =
        plan.has_checkpoint() && !fused.expr.cost.stored && input.0.layout.explicit().is_none();
    let sizes = (grid.count(), results * state, input.nbytes());
    let by_file = may_last
        .then(|| pieces_by_file(&fused, groups, TASK_BYTES / (width * size), sizes))
        .flatten();
    let most = if by_file.is_some() { 1 } else { most };
    let cohorts = Cuts::within(groups.len(), most.min(share / 8 / (results * state)));
    let cohort_bytes = members / cohorts.count() * width * size;
    let pieces = cohort_bytes
        .div_ceil(task_bytes.max(16 * cohorts.longest() * results * state))
        .next_power_of_two();
    let pieces = by_file.as_ref().map_or(pieces, |lens| lens[0].len());

    let (mut order, mut lens) = (Vec::with_capacity(members), Vec::new());
    for cohort in (0..cohorts.count()).map(|at| cohorts.range(at)) {
        let start = order.len();
        order.extend(
            cohort.flat_map(|group| groups[group].iter().map(move |&at| (at, group as u32))),
        );
        order[start..].sort();
        let len = order.len() - start;
        lens.extend((0..pieces).map(|piece| len * (piece + 1) / pieces - len * piece / pieces));
    }
    let saving = if by_file.is_some() { Saving::Lasting } else { Saving::IfWorthIt };
    grid.0[0] = Cuts::from_lens(by_file.map_or(lens, |lens| lens.concat()));
    if cohorts.count() > 1 && mingled {
        lower::settle(plan, input)?;
    }
    let ordered = input.take_in_runs(order.iter().map(|&(at, _)| at)).astype(method.wide());
    let (ordered, states) =
        (lower::supplied(plan, &ordered, &grid, &[], 1)?, cohorts.longest() * results * state);
    let body = Cohorts {
        method,
        groups: order.iter().map(|&(_, group)| group).collect(),
        pooled: pooled.into(),
        cohorts: cohorts.clone(),
        pieces,
    };
    plan.charge(4 * members as u64);
    let blocks = Blockwise::new(&grid).input_as_it_is(
        plan,
        &ordered,
        Reach::same(&grid),
        Some(grid.most_elements().min(2 * ROW_ELEMENTS)),
    )?;
    let name = format!("{} by group", method.reduction);
    let demand = Demand { bytes: Buffer::footprint(states), ..Demand::default() };
    let partial = blocks.stage(plan, &name, body, demand)?.saving(saving);
    let (mut stage, mut counts) =
        (plan.add(partial)?, grid.counts().iter().map(|&count| count as u32).collect::<Vec<_>>());
    while counts[0] as usize > cohorts.count() {
        let link = |(axis, &len): (usize, &u32)| GridAxis {
            len,
            follows: Some((axis, if axis == 0 { Link::Groups(2) } else { Link::Same })),
        };
        let producers = counts.iter().enumerate().map(link).collect();
        counts[0] /= 2;
        let merge = Stage::new(
            format!("merge {name}"),
            counts.iter().product(),
            Merge { method, last: counts[0] as usize == cohorts.count() },
        );
        let merge = merge
            .input(stage, Wiring::Grid { consumers: counts.clone(), producers })
            .intake(Intake::InTurn);
        stage = plan.add(merge.memory(Buffer::footprint(states)).input_bytes(states as u64))?;
    }
    grid.0[0] = cohorts;
    let grid = crate::Grid(
        grid.0
            .into_iter()
            .zip(pooled)
            .map(|(cuts, &pooled)| if pooled { Cuts::whole(1) } else { cuts })
            .collect(),
    );
    Ok(Array::sent(stage, grid, method.output()))
}

impl Array {
    pub(crate) fn check_groups(&self, axis: usize, groups: &[Vec<usize>]) -> Result<()> {
        let len = self.shape()[axis];
        groups.iter().flatten().find(|&&at| at >= len).map_or(Ok(()), |at| {
            Err(Error::invalid(format_args!(
                "index {at} is outside axis {axis}, which has {len} positions"
            )))
        })
    }

    /// Reduces each of some sets of positions along an axis, which then runs along the sets. They may overlap.
    /// An empty one gives NaN, or what an empty count, `any` or `all` is.
    ///
    /// # Errors
    /// If a position is out of range, the elements are complex, or the reduction is of positions.
    pub fn reduce_groups(
        &self,
        reduction: impl Into<Reduction>,
        axis: isize,
        groups: &[Vec<usize>],
    ) -> Result<Self> {
        self.reduce_groups_over(reduction, axis, groups, [0usize; 0])
    }

    /// Like [`reduce_groups`](Self::reduce_groups), where each group takes in some other axes whole. The result does not
    /// have those.
    ///
    /// # Errors
    /// As for that.
    pub fn reduce_groups_over(
        &self,
        reduction: impl Into<Reduction>,
        axis: isize,
        groups: &[Vec<usize>],
        others: impl Into<Axes>,
    ) -> Result<Self> {
        let (reduction, along, others): (Reduction, _, Axes) =
            (reduction.into(), self.axis(axis)?, others.into());
        let mut pooled = others.clone().mask(self)?;
        if pooled.remove(along) {
            return Err(Error::invalid(format_args!("axis {along} is given twice")));
        }
        pooled.insert(0, false);
        self.require_real(&reduction.to_string())?;
        self.check_groups(along, groups)?;
        let count = |truth: Result<Self>| {
            truth?
                .reduce_groups_over(Statistic::Sum, axis, groups, others.clone())
                .and_then(|sums| sums.fmax(0))
        };
        let input = match reduction.statistic {
            Statistic::ArgMin | Statistic::ArgMax => {
                return Err(Error::invalid(format_args!("`{reduction}` cannot be taken by group")));
            }
            Statistic::Any if reduction.skip_nan => {
                return count(self.not_equal(0)? & (!self.is_nan())?)?.greater(0);
            }
            Statistic::Any => return count(self.not_equal(0))?.greater(0),
            Statistic::All => return count(self.equal(0))?.equal(0),
            Statistic::Count => self.astype(self.dtype().to_float()),
            _ => self.clone(),
        };
        let method = Method { reduction, input: input.dtype(), folded: None };
        let (input, gone): (_, Vec<usize>) =
            (input.moved(along, 0), (0..self.ndim()).filter(|&axis| pooled[axis]).collect());
        let is_empty = |group: &Vec<usize>| {
            group.is_empty() || gone.iter().any(|&axis| input.shape()[axis] == 0)
        };
        let filled: Arc<[Vec<usize>]> =
            groups.iter().filter(|group| !is_empty(group)).cloned().collect();
        let (count, mut shape) = (filled.len(), input.shape_with(0, filled.len()));
        gone.iter().for_each(|&axis| shape[axis] = 1);
        // Along a middle axis, what lies together in storage is the short rows of many positions.
        let row = match self.shape()[along + 1..].iter().product::<usize>() {
            inner if along == 0 || inner <= 1 => ROW_ELEMENTS,
            inner => {
                inner.max(2 * ROW_ELEMENTS / self.shape()[along].clamp(1, 128)).min(ROW_ELEMENTS)
            }
        };
        let mut reduced = if shape.contains(&0) {
            Self::zeros(shape, method.output())?
        } else {
            Self::staged(&shape, method.output(), &[], vec![input.clone()], move |plan, inputs| {
                lower(plan, &inputs[0], &filled, &pooled, method, row)
            })?
        };
        if count < groups.len() {
            let places = groups.iter().scan(0, |next, group| {
                *next += usize::from(!is_empty(group));
                Some((!is_empty(group)).then(|| *next - 1))
            });
            reduced = reduced.take_or(
                places,
                0,
                if reduction.statistic == Statistic::Count { 0.0 } else { f64::NAN },
            )?;
        }
        reduced.moved(0, along).squeeze(others)
    }
}
