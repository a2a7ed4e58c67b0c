//! An expression as the input of a stage: its wiring, its memory, and reading it tile by tile.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::{Demand, Intake, Link, Lists, Plan, Port, Result, Stage, Task, Wiring};

use crate::expr::{Context, Delivered, Expr, Form, Held, Stored};
use crate::layout::{Layout, Wishes};
use crate::region::{Region, Span, volume};
use crate::{DType, Reader};

/// All the tiles of an expression together should stay in the second-level cache.
const TILES_BYTES: usize = 512 << 10;
const TILE_ELEMENTS_MIN: usize = 4 << 10;
/// What mapping a part of a spilled chunk may take beyond that part.
const MAPPING_BYTES: usize = 40 << 10;
/// With fewer edges than this, listing them costs nothing.
const LISTED_EDGES_MIN: usize = 1 << 12;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Feed {
    pub expr: Arc<Expr>,
    /// The layout that the array was built with. It does not depend on the limit, so neither does
    /// the order in which floats are added.
    layout: Layout,
    tile: Wishes,
    /// The stored arrays that it reads, in the order of the stage's inputs.
    stored: Vec<Input>,
    /// A task that reads more of them than this pins each piece only while it copies it.
    window_bytes: usize,
}

#[derive(Clone, Serialize, Deserialize)]
struct Input {
    stored: Stored,
    dtype: DType,
    /// Whether each task is sent all of its chunks.
    whole: bool,
}

/// A feed's inputs, for the stage that it belongs to.
pub(super) struct Wired {
    inputs: Vec<(Port, Wiring)>,
    /// The most that a task's chunks have together, if it can be admitted by those.
    chunks_bytes: Option<u64>,
    /// The most that a task maps, if they are all on disk.
    mapped_bytes: u64,
}

/// The most of its inputs that a task keeps pinned.
pub(super) fn window_bytes(plan: &Plan) -> usize {
    (plan.share() / 3) as usize
}

impl Wired {
    pub fn connect(feeds: Vec<Self>, mut stage: Stage, demand: Demand) -> Stage {
        stage = match feeds.iter().map(|feed| feed.chunks_bytes).sum() {
            Some(bytes) => stage.demand(demand).input_bytes(bytes),
            None => {
                let bytes =
                    demand.bytes.saturating_add(feeds.iter().map(|feed| feed.mapped_bytes).sum());
                stage.demand(Demand { bytes, ..demand }).intake(Intake::Handles)
            }
        };
        feeds
            .into_iter()
            .flat_map(|feed| feed.inputs)
            .fold(stage, |stage, (port, wiring)| stage.input(port, wiring))
    }
}

impl Feed {
    /// `largest` is the most elements that a task will read.
    pub fn new(expr: Arc<Expr>, layout: Layout, folded: Vec<bool>, largest: usize) -> Self {
        let mut stored: Vec<Input> = Vec::new();
        expr.each_stored(&mut |found, dtype| {
            if !stored.iter().any(|known| known.stored.port == found.port) {
                stored.push(Input { stored: found.clone(), dtype, whole: false });
            }
        });
        let elements =
            (TILES_BYTES / expr.cost.tile_bytes.max(8)).max(TILE_ELEMENTS_MIN).min(largest);
        Self {
            expr,
            layout,
            tile: Wishes { elements, folded, unfolded_elements_max: None },
            stored,
            window_bytes: 0,
        }
    }

    pub fn tile_elements(&self) -> usize {
        self.tile.elements
    }

    /// How many of the stage's inputs are the feed's.
    pub fn inputs(&self) -> usize {
        self.stored.len()
    }

    /// The memory that reading takes, with one tile of the result.
    pub fn scratch_bytes(&self) -> u64 {
        self.expr.scratch_bytes(self.tile.elements)
            + Buffer::footprint(self.tile.elements * self.expr.dtype.size())
    }

    /// Calls `visit` with each box of a stored array that reading `region` may read, and its input.
    fn trace(&self, region: &[Span], mut visit: impl FnMut(usize, &[Span])) {
        if volume(region) == 0 {
            return;
        }
        self.expr.trace(region, |cost| cost.stored, &mut |leaf, part| {
            let Form::Stored(stored) = &leaf.form else { return };
            visit(
                self.stored
                    .iter()
                    .position(|known| known.stored.port == stored.port)
                    .expect("it was listed"),
                part,
            );
        });
    }

    /// For each stored array that is not sent whole, the chunks that `region` touches, ascending.
    fn touched(&self, region: &[Span]) -> Vec<Vec<u32>> {
        let mut touched = vec![Vec::new(); self.stored.len()];
        self.trace(region, |at, part| {
            let Input { stored: Stored { grid, .. }, whole: false, .. } = &self.stored[at] else {
                return;
            };
            grid.each_cell(part, |pieces| {
                touched[at].push(grid.number(pieces.iter().map(|piece| piece.cell)) as u32)
            });
        });
        for numbers in &mut touched {
            numbers.sort_unstable();
            numbers.dedup();
        }
        touched
    }

    /// The cells that `region` touches, by input and number, each with the bytes that span what is read.
    fn ranges(&self, region: &[Span]) -> Vec<((usize, usize), Range<usize>)> {
        let mut ranges = Vec::new();
        self.trace(region, |at, part| {
            let Input { stored, dtype, .. } = &self.stored[at];
            stored.each_range(part, dtype.size(), |cell, range| ranges.push(((at, cell), range)));
        });
        ranges.sort_unstable_by_key(|(key, range)| (*key, range.start));
        ranges.dedup_by(|(key, range), (known, all)| {
            if key == known {
                all.end = all.end.max(range.end);
            }
            key == known
        });
        ranges
    }

    /// The inputs of a stage whose tasks read these regions.
    pub(super) fn wire(
        &mut self,
        plan: &Plan,
        tasks: u32,
        window_bytes: usize,
        region: impl Fn(usize) -> Region,
    ) -> Wired {
        let tasks = if self.stored.is_empty() { 0 } else { tasks as usize };
        let samples: Vec<Region> = [0, tasks / 2].into_iter().take(tasks).map(&region).collect();
        let touched: Vec<_> = samples.iter().map(|region| self.touched(region)).collect();
        for (at, input) in self.stored.iter_mut().enumerate() {
            let (chunks, least) = (
                input.stored.grid.count(),
                touched.iter().map(|each| each[at].len()).min().unwrap_or(0),
            );
            input.whole = least > (chunks / 2).max(8) && least * tasks > LISTED_EDGES_MIN;
        }
        let (mut lists, mut most) = (vec![Lists::default(); self.stored.len()], 0);
        for task in 0..if self.stored.iter().all(|input| input.whole) { 0 } else { tasks } {
            let mut bytes = 0;
            for ((numbers, list), Input { stored, dtype, .. }) in
                self.touched(&region(task)).into_iter().zip(&mut lists).zip(&self.stored)
            {
                bytes += numbers
                    .iter()
                    .map(|&n| volume(&stored.grid.region(n as usize)) * dtype.size())
                    .sum::<usize>();
                list.push(numbers);
            }
            most = most.max(bytes);
        }
        let wiring = |(input, lists): (&Input, Lists)| {
            let same = lists.len() == plan.stage(input.stored.port.stage).tasks() as usize
                && (0..lists.len()).all(|at| lists.get(at) == [at as u32]);
            (
                input.stored.port,
                if input.whole {
                    Wiring::All
                } else if same {
                    Wiring::SAME
                } else {
                    Wiring::Row(Link::Lists(Arc::new(lists)))
                },
            )
        };
        let mapped =
            samples.iter().map(|region| mapped_bytes(&self.ranges(region))).max().unwrap_or(0);
        let largest = self
            .stored
            .iter()
            .map(|input| input.stored.cells().most_elements() * input.dtype.size() + MAPPING_BYTES);
        self.window_bytes = window_bytes;
        Wired {
            inputs: self.stored.iter().zip(lists).map(wiring).collect(),
            chunks_bytes: (most <= window_bytes && !self.stored.iter().any(|input| input.whole))
                .then_some(most as u64),
            mapped_bytes: if mapped <= window_bytes {
                mapped
            } else {
                largest.max().unwrap_or(0).min(window_bytes)
            } as u64,
        }
    }

    /// Takes hold of what reading `region` needs. The feed's inputs are the task's from `first_input` on.
    pub fn hold<'a>(
        &self,
        task: &'a Task,
        first_input: usize,
        region: &[Span],
    ) -> Result<Context<'a>> {
        let inputs = self.stored.iter().zip(self.touched(region)).zip(first_input..);
        let held = inputs.map(|((input, numbers), at)| Held {
            port: input.stored.port,
            chunks: if input.whole {
                Delivered::All(task.whole_input(at))
            } else {
                Delivered::Listed(numbers, task.input(at))
            },
            pinned: Vec::new(),
        });
        let (mut held, ranges): (Vec<_>, _) = (held.collect(), self.ranges(region));
        if mapped_bytes(&ranges) <= self.window_bytes {
            for ((at, cell), range) in ranges {
                let (chunk, start) = self.stored[at].stored.find(task, &held[at].chunks, cell)?;
                held[at].pinned.push((
                    cell,
                    range.start,
                    task.pin_range(chunk, start + range.start..start + range.end)?,
                ));
            }
        }
        Ok(Context { task, elements: self.tile.elements, held })
    }

    /// Calls `take` with each tile of `region`, and a reader for it, which is opened if need be.
    pub fn try_each_tile<'a>(
        &'a self,
        context: &'a Context<'a>,
        region: &[Span],
        reader: &mut Option<Box<dyn Reader + 'a>>,
        mut take: impl FnMut(&[Span], &mut dyn Reader) -> Result<()>,
    ) -> Result<()> {
        if volume(region) == 0 {
            return Ok(());
        }
        let reader = match reader {
            Some(reader) => reader,
            None => reader.insert(self.expr.open(context)?),
        };
        self.layout.try_each_tile(region, &self.tile, |tile| {
            context.task.yield_now()?;
            take(tile, &mut **reader)
        })
    }
}

fn mapped_bytes<K>(ranges: &[(K, Range<usize>)]) -> usize {
    ranges.iter().map(|(_, range)| range.len() + MAPPING_BYTES).sum()
}
