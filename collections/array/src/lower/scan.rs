//! The scan: each task evaluates its box tile by tile, and hands each tile to every
//! consumer. Reading, arithmetic and partial reductions so need no temporary the size of a chunk.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::ChunkRef;
use tidemill_runtime::{
    Demand, Erase, Kernel, Plan, Port, Portable, Result, Saving, Stage, Task, Wiring, fingerprint,
};

use super::feed::{Wired, window_bytes};
use super::relay::Relay;
use super::{CHUNK_BYTES_MAX, Feed, Lowered, by_file};
use crate::expr::{Identities, Stored};
use crate::layout::{Layout, Wishes};
use crate::region::{Span, volume};
use crate::{Array, Cuts, Grid};

/// A task that holds no chunk reads this much at most: more would only balance the threads worse.
pub(super) const STREAMED_BYTES_MAX: usize = 32 << 20;
/// Less than this is not worth a task of its own.
const TASK_BYTES_MIN: usize = 256 << 10;
const TASKS_FOR_EACH_THREAD: usize = 4;
/// An automatic chunk takes at most this part of a thread's share of the limit.
const CHUNKS_IN_A_SHARE: u64 = 16;

pub(crate) const HALOS_IN_A_BOX: usize = 16;

/// An operation that takes an array in tiles, in any order.
pub(crate) trait Consumer: Send + Sync {
    fn name(&self) -> String;

    fn needs(&self) -> Needs {
        Needs::default()
    }

    /// Whether its sink has to run in this process, although the scan does not.
    fn stays_here(&self, _plan: &Plan) -> bool {
        false
    }

    /// Adds any stage that must run first.
    fn prepare(
        &self,
        plan: &mut Plan,
        input: &Array,
        grid: &Grid,
        tile_elements: usize,
    ) -> Result<Prepared>;

    /// Adds the stages that follow, given what the scan's tasks sent.
    fn complete(&self, _plan: &mut Plan, sent: Stored) -> Result<Stored> {
        Ok(sent)
    }
}

#[derive(Default)]
pub(crate) struct Needs {
    /// The axes that it folds; empty if none.
    pub folded: Vec<bool>,
    /// What it holds for each element of a task's box along the other axes.
    pub held_bytes: usize,
    /// Whether it writes somewhere that is row-major and slow to seek in.
    pub long_rows: bool,
    /// Whether it is the first half of an exchange.
    pub scatters: bool,
}

pub(crate) struct Prepared {
    pub sink: Portable<dyn Sink>,
    /// A stage whose one chunk every task needs.
    pub prelude: Option<Port>,
    pub memory: u64,
    pub replayable: bool,
}

/// A consumer as its tasks see it.
pub(crate) trait Sink: Send + Sync {
    fn open<'a>(
        &'a self,
        task: &'a Task,
        region: &'a [Span],
        prelude: Option<&ChunkRef>,
    ) -> Result<Box<dyn Drain + 'a>>;

    /// A fingerprint of what it makes of the elements of `region`, if that takes less than all of its
    /// own data and the region's place.
    fn fingerprint(&self, _region: &[Span]) -> Option<u128> {
        None
    }
}

impl<S: Sink + 'static> Erase<S> for dyn Sink {
    fn erase(sink: Arc<S>) -> Arc<Self> {
        sink
    }
}

/// A consumer in one task.
pub(crate) trait Drain {
    /// Where to evaluate the tile into, instead of being given it.
    fn place(&mut self, _tile: &[Span]) -> Option<&mut [u8]> {
        None
    }

    fn take(&mut self, tile: &[Span], elements: &[u8]) -> Result<()>;

    fn finish(self: Box<Self>, _task: &Task, _port: u32) -> Result<()> {
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
struct Scan {
    feed: Feed,
    grid: Grid,
    /// Each with the input that brings its prelude's chunk.
    sinks: Vec<(Portable<dyn Sink>, Option<usize>)>,
    is_lasting: bool,
}

impl Kernel for Scan {
    fn fingerprints(&self, tasks: u32) -> Option<Vec<Option<u128>>> {
        let mut identities = Identities::default();
        let of_task = |task: u32| {
            let region = self.grid.region(task as usize);
            let of_sink = |(sink, _): &(Portable<dyn Sink>, _)| {
                sink.fingerprint(&region).or_else(|| fingerprint::of(&(sink, &region)))
            };
            let sinks = self.sinks.iter().map(of_sink).collect::<Option<Vec<_>>>()?;
            fingerprint::of(&(identities.of(&self.feed.expr, &region)?, sinks))
        };
        self.is_lasting.then(|| (0..tasks).map(of_task).collect())
    }

    async fn run(&self, task: &mut Task) -> Result<()> {
        let (task, region) = (&*task, self.grid.region(task.index() as usize));
        let drains = self.sinks.iter().map(|(sink, prelude)| {
            sink.open(task, &region, prelude.map(|input| &task.input(input)[0]))
        });
        let mut drains = drains.collect::<Result<Vec<_>>>()?;
        let size = self.feed.expr.dtype.size();
        let mut buffer = task.buffer("tile", self.feed.tile_elements() * size)?;
        let context = self.feed.hold(task, 0, &region)?;
        self.feed.try_each_tile(&context, &region, &mut None, |tile, reader| {
            let (first, others) = drains.split_first_mut().expect("a scan has a consumer");
            let elements = match first.place(tile) {
                Some(place) => {
                    reader.read(tile, place)?;
                    &*place
                }
                None => {
                    let elements = &mut buffer[..volume(tile) * size];
                    reader.read(tile, elements)?;
                    first.take(tile, elements)?;
                    &*elements
                }
            };
            others.iter_mut().try_for_each(|drain| drain.take(tile, elements))
        })?;
        drop(context);
        drains.into_iter().zip(0..).try_for_each(|(drain, port)| drain.finish(task, port))
    }
}

/// The bytes of an automatic chunk in this plan.
pub(crate) fn chunk_bytes(plan: &Plan) -> usize {
    CHUNK_BYTES_MAX.min((plan.share() / CHUNKS_IN_A_SHARE) as usize).max(1)
}

/// The elements of a box that leaves every thread several.
pub(super) fn spread(plan: &Plan, array: &Array) -> usize {
    (array.size() / (plan.threads() * TASKS_FOR_EACH_THREAD))
        .max(TASK_BYTES_MIN / array.dtype().size())
}

/// The boxes of tasks that hold `held_bytes` for each element.
pub(crate) fn task_grid(plan: &mut Plan, array: &Array, held_bytes: usize) -> Result<Grid> {
    let wishes = Wishes::of(spread(plan, array).min(chunk_bytes(plan) / held_bytes));
    Ok(super::lower(plan, array)?.layout.grid(array.shape(), &wishes))
}

/// Like [`task_grid`], for boxes that are read with a halo. Automatic ones are thick enough for their halos not to be most of the work.
pub(crate) fn stencil_grid(
    plan: &mut Plan,
    array: &Array,
    held_bytes: usize,
    halo: &[(usize, usize)],
) -> Result<Grid> {
    let (stored, wishes) = (
        super::lower(plan, array)?.layout,
        Wishes::of(spread(plan, array).min(chunk_bytes(plan) / held_bytes)),
    );
    let cut = |keeps_grain: bool| {
        let mut layout = stored.clone();
        for ((axis, &len), (depth, _)) in layout.0.iter_mut().zip(array.shape()).zip(halo) {
            let least = depth.saturating_mul(HALOS_IN_A_BOX).max(len.div_ceil(Cuts::CHUNKS_MAX));
            axis.grain = Some(match axis.grain.take().filter(|_| keeps_grain) {
                Some(grain) => grain.merged(least.max(grain.longest())),
                None => Cuts::within(len, least),
            });
        }
        layout.grid(array.shape(), &wishes)
    };
    Ok(Some(cut(true))
        .filter(|grid| grid.most_elements() * held_bytes <= super::lane_bytes_max(plan))
        .unwrap_or_else(|| cut(false)))
}

fn suited(layout: &Layout, input: &Array, needs: &[Needs]) -> Layout {
    let mut layout = layout.clone();
    if let Some(last) = input.shape().iter().rposition(|&len| len > 1) {
        layout.0[last].hot |= needs.iter().any(|needs| needs.long_rows);
    }
    layout
}

pub(super) fn choose_grid(
    plan: &Plan,
    input: &Array,
    fused: &Lowered,
    needs: &[Needs],
) -> (Grid, Vec<bool>) {
    let folded: Vec<bool> = (0..input.ndim())
        .map(|axis| needs.iter().all(|n| n.folded.get(axis) == Some(&true)))
        .collect();
    let held_bytes: usize = needs.iter().map(|needs| needs.held_bytes).sum();
    if let Some(grid) = by_file::grid(plan, fused, &folded, held_bytes) {
        return (grid, folded);
    }
    let mut pinned_bytes = 0;
    fused.expr.each_stored(&mut |stored, dtype| {
        let is_broadcast = stored.grid.shape().iter().product::<usize>() * 16 < input.size();
        pinned_bytes += if is_broadcast { 0 } else { dtype.size() };
    });
    let size = input.dtype().size();
    let spread = spread(plan, input);
    let most =
        (2 * chunk_bytes(plan)).checked_div(pinned_bytes).unwrap_or(STREAMED_BYTES_MAX / size);
    let wishes = Wishes {
        elements: spread.min(most),
        folded,
        unfolded_elements_max: chunk_bytes(plan).checked_div(held_bytes),
    };
    (suited(&fused.layout, input, needs).grid(input.shape(), &wishes), wishes.folded)
}

/// Adds one stage that feeds `input` to all the consumers, and what follows for each.
pub(super) fn scan(
    plan: &mut Plan,
    input: &Array,
    fused: &Lowered,
    consumers: &[&dyn Consumer],
) -> Result<Vec<Stored>> {
    let relays = Vec::from_iter(
        consumers.iter().map(|own| own.stays_here(plan).then(|| Relay::new(*own, input))),
    );
    let consumers = Vec::from_iter(
        relays
            .iter()
            .zip(consumers)
            .map(|(relay, own)| relay.as_ref().map_or(*own, |relay| relay as _)),
    );
    let needs: Vec<Needs> = consumers.iter().map(|consumer| consumer.needs()).collect();
    let (grid, folded) = choose_grid(plan, input, fused, &needs);
    let fused = super::supply::supply(plan, fused, &grid, &[], 1)?;
    scan_by(plan, input, &fused, &consumers, grid, folded)
}

/// Like [`scan`], with the tasks' boxes given and `fused` read as it is.
pub(super) fn scan_by(
    plan: &mut Plan,
    input: &Array,
    fused: &Lowered,
    consumers: &[&dyn Consumer],
    grid: Grid,
    folded: Vec<bool>,
) -> Result<Vec<Stored>> {
    let needs: Vec<Needs> = consumers.iter().map(|consumer| consumer.needs()).collect();
    let layout = suited(&input.0.layout, input, &needs);
    let is_lasting =
        plan.has_checkpoint() && folded.contains(&true) && !fused.expr.cost.stored && {
            let kept = grid.largest().into_iter().zip(&folded).filter(|(_, folded)| !**folded);
            let held: usize = needs.iter().map(|needs| needs.held_bytes).sum();
            let files = by_file::files(&fused.expr).map_or(1, |(_, files)| files.count());
            let states = held * kept.map(|(len, _)| len).product::<usize>();
            by_file::is_lasting(grid.count(), states, input.nbytes(), files)
        };
    let mut feed = Feed::new(fused.expr.clone(), layout, folded, grid.most_elements());
    let wired = feed.wire(plan, grid.tasks()?, window_bytes(plan), |task| grid.region(task));
    let (mut memory, mut replayable) = (feed.scratch_bytes(), !fused.expr.cost.custom);
    let (mut sinks, mut preludes) = (Vec::new(), Vec::new());
    for consumer in consumers {
        let prepared = consumer.prepare(plan, input, &grid, feed.tile_elements())?;
        sinks.push((prepared.sink, prepared.prelude.map(|_| feed.inputs() + preludes.len())));
        preludes.extend(prepared.prelude);
        memory = memory.saturating_add(prepared.memory);
        replayable &= prepared.replayable;
    }

    let names =
        fused.expr.name().into_iter().chain(consumers.iter().map(|consumer| consumer.name()));
    let kernel = Scan { feed: feed.clone(), grid: grid.clone(), sinks, is_lasting };
    let stage = Stage::new(names.collect::<Vec<_>>().join(", "), grid.tasks()?, kernel);
    let stage = Wired::connect(vec![wired], stage, Demand { bytes: memory, ..Demand::default() });
    let stage =
        preludes.into_iter().fold(stage, |stage, prelude| stage.input(prelude, Wiring::All));
    let stage = stage.ports(consumers.len() as u32).replayable(replayable);
    let saving = match needs.iter().any(|needs| needs.scatters) {
        true => Saving::Always,
        false if is_lasting => Saving::Lasting,
        false => Saving::IfWorthIt,
    };
    let stage = plan.add(stage.saving(saving))?;
    let sent = |port| Stored::new(stage.port(port), grid.clone());
    consumers.iter().zip(0..).map(|(consumer, port)| consumer.complete(plan, sent(port))).collect()
}
