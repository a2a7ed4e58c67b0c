//! The fold: each task of a scan makes partial states, and a tree of fixed order merges them.

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::{Buffer, ChunkRef, Content};
use tidemill_runtime::{
    GridAxis, Intake, Kernel, Link, Plan, Portable, Result, Stage, Task, Wiring, fingerprint,
};

use super::engine::{Engine, Tile, TileAxis};
use super::method::Method;
use crate::expr::{Stored, kernels};
use crate::lower::{Consumer, Drain, Needs, Prepared, Sink};
use crate::region::{Dims, Span, volume};
use crate::{Array, Grid};

/// How many partial states one task merges. It never depends on the limit, and nor does rounding.
const FAN_IN: u32 = 16;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Fold {
    pub method: Method,
    pub shape: Dims,
    pub folded: Vec<bool>,
}

#[derive(Serialize, Deserialize)]
struct Partial {
    fold: Fold,
    tile_elements: usize,
    /// Whether each task sees all that is folded into its results.
    last: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Merge {
    pub method: Method,
    pub last: bool,
}

struct Folding<'a> {
    partial: &'a Partial,
    region: &'a [Span],
    engine: Box<dyn Engine>,
    states: Buffer,
    widened: Option<Buffer>,
}

impl Fold {
    fn kept<'a, T: 'a>(
        &'a self,
        axes: impl IntoIterator<Item = T> + 'a,
    ) -> impl Iterator<Item = T> + 'a {
        axes.into_iter().zip(&self.folded).filter(|(_, folded)| !**folded).map(|(axis, _)| axis)
    }

    /// The first folded axis that still has several partial states along it.
    fn unmerged(&self, counts: &[usize]) -> Option<usize> {
        (0..counts.len()).rfind(|&axis| self.folded[axis] && counts[axis] > 1)
    }

    /// The bytes of the states, and of the results, of the largest chunk.
    fn bytes(&self, grid: &Grid) -> (u64, u64) {
        let results: usize = self.kept(grid.largest()).product();
        let (state, result) =
            (self.method.engine().words() * size_of::<f64>(), self.method.output().size());
        (Buffer::footprint(results.saturating_mul(state)), Buffer::footprint(results * result))
    }
}

impl Consumer for Fold {
    fn name(&self) -> String {
        self.method.reduction.to_string()
    }

    fn needs(&self) -> Needs {
        let held_bytes = (self.method.engine().words() + 1) * size_of::<f64>();
        Needs { folded: self.folded.clone(), held_bytes, ..Needs::default() }
    }

    fn prepare(
        &self,
        _: &mut Plan,
        _: &Array,
        grid: &Grid,
        tile_elements: usize,
    ) -> Result<Prepared> {
        let (states, results) = self.bytes(grid);
        let last = self.unmerged(&grid.counts()).is_none();
        let widens = self.method.wide() != self.method.input;
        let widened = if widens { Buffer::footprint(tile_elements * size_of::<f64>()) } else { 0 };
        let memory = states.saturating_add(widened + if last { results } else { 0 });
        let sink = Portable::new(Partial { fold: self.clone(), tile_elements, last });
        Ok(Prepared { sink, prelude: None, memory, replayable: true })
    }

    fn complete(&self, plan: &mut Plan, Stored { mut port, grid, .. }: Stored) -> Result<Stored> {
        let (states, results) = self.bytes(&grid);
        let mut counts = grid.counts();
        while let Some(merged) = self.unmerged(&counts) {
            let producers = counts.iter().enumerate().map(|(axis, &count)| GridAxis {
                len: count as u32,
                follows: Some((
                    axis,
                    if axis == merged { Link::Groups(FAN_IN) } else { Link::Same },
                )),
            });
            let producers = producers.collect();
            counts[merged] = counts[merged].div_ceil(FAN_IN as usize);
            let consumers: Vec<u32> = counts.iter().map(|&count| count as u32).collect();
            let kernel = Merge { method: self.method, last: self.unmerged(&counts).is_none() };
            let stage =
                Stage::new(format!("merge {}", self.name()), consumers.iter().product(), kernel)
                    .input(port, Wiring::Grid { consumers, producers })
                    .intake(Intake::InTurn)
                    .memory(states.saturating_add(results))
                    .input_bytes(states);
            port = plan.add(stage)?.into();
        }
        Ok(Stored::new(port, Grid(self.kept(grid.0).collect())))
    }
}

impl Sink for Partial {
    fn fingerprint(&self, region: &[Span]) -> Option<u128> {
        let Fold { method, shape, folded } = &self.fold;
        let place = method.has_positions().then(|| (region, shape.get(1..)));
        let count = method.folded.map(|count| if self.last { count } else { 0 });
        let method = Method { folded: count, ..*method };
        fingerprint::of(&("fold", method, folded, self.last, place))
    }

    fn open<'a>(
        &'a self,
        task: &'a Task,
        region: &'a [Span],
        _: Option<&ChunkRef>,
    ) -> Result<Box<dyn Drain + 'a>> {
        let method = self.fold.method;
        let (engine, results) =
            (method.engine(), self.fold.kept(region).map(|span| span.len).product::<usize>());
        let mut states = task.buffer("states", results * engine.words() * size_of::<f64>())?;
        engine.clear(states.typed_mut());
        let widened = (method.wide() != method.input)
            .then(|| task.buffer("tile", self.tile_elements * size_of::<f64>()));
        Ok(Box::new(Folding {
            partial: self,
            region,
            engine,
            states,
            widened: widened.transpose()?,
        }))
    }
}

impl Drain for Folding<'_> {
    fn take(&mut self, spans: &[Span], elements: &[u8]) -> Result<()> {
        let mut elements = elements;
        let Fold { method, shape, folded } = &self.partial.fold;
        if let Some(widened) = &mut self.widened {
            let widened = &mut widened[..volume(spans) * size_of::<f64>()];
            kernels::cast(method.input, method.wide())(&[elements], widened);
            elements = widened;
        }
        let mut tile = Tile { elements, axes: Dims::new(), state: 0, position: 0 };
        let (mut states, mut positions) = (1, u64::from(method.has_positions()));
        for (axis, span) in spans.iter().enumerate().rev() {
            if folded[axis] {
                tile.axes.push(TileAxis { len: span.len, state: 0, position: positions });
                tile.position += span.start as u64 * positions;
                positions *= shape[axis] as u64;
            } else {
                tile.axes.push(TileAxis { len: span.len, state: states, position: 0 });
                tile.state += (span.start - self.region[axis].start) * states;
                states *= self.region[axis].len;
            }
        }
        tile.axes.reverse();
        self.engine.fold(self.states.typed_mut(), tile);
        Ok(())
    }

    fn finish(self: Box<Self>, task: &Task, port: u32) -> Result<()> {
        send(task, port, self.partial.fold.method, self.states, self.partial.last)
    }
}

impl Kernel for Merge {
    async fn run(&self, task: &mut Task) -> Result<()> {
        let Some((first, later)) = task.input(0).split_first() else { return Ok(()) };
        let mut states = task.buffer("states", first.raw_len().expect("states are bytes"))?;
        states.copy_from_slice(task.pin(first)?.bytes());
        let engine = self.method.engine();
        for chunk in later {
            task.yield_now()?;
            engine.merge(states.typed_mut(), bytemuck::cast_slice(task.pin(chunk)?.bytes()));
        }
        send(task, 0, self.method, states, self.last)
    }
}

/// Sends states on, or their results if nothing is left to merge.
pub(super) fn send(
    task: &Task,
    port: u32,
    method: Method,
    mut chunk: Buffer,
    last: bool,
) -> Result<()> {
    if last {
        let len = chunk.len() / size_of::<f64>() / method.engine().words();
        let mut results = task.buffer("results", len * method.output().size())?;
        method.finish(chunk.typed_mut(), &mut results)?;
        chunk = results;
    }
    task.emit(port, Content::Bytes(chunk));
    Ok(())
}
