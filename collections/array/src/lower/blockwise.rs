//! The blockwise stage: each task reads whole boxes of some arrays, and does what it likes with them.

use std::sync::Arc;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tidemill_runtime::spill::{Buffer, Content};
use tidemill_runtime::{Demand, Erase, Kernel, Plan, Portable, Result, Stage, Task, fingerprint};

use super::feed::{Wired, window_bytes};
use super::{Feed, Lowered};
use crate::copy::{Strided, read_to};
use crate::expr::{Context, Identities};
use crate::region::{Dims, Region, Span, lens, volume};
use crate::{Array, Cuts, Grid, Reader};

/// What each task does.
pub(crate) trait Body: Send + Sync {
    fn run(&self, block: &mut Block<'_>) -> Result<()>;

    /// A fingerprint of what it does, if that is the same for each task and wherever its boxes lie.
    fn fingerprint(&self) -> Option<u128> {
        None
    }
}

impl<B: Body + 'static> Erase<B> for dyn Body {
    fn erase(body: Arc<B>) -> Arc<Self> {
        body
    }
}

/// The positions that each task reads along one axis of an input.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Reach {
    /// The axis of the tasks' grid that picks among the cuts. Without one, all positions are read.
    pub follows: Option<usize>,
    pub cuts: Cuts,
    /// How many more are read before and after, as far as the array goes.
    pub halo: (usize, usize),
}

impl Reach {
    pub fn along(axis: usize, cuts: &Cuts) -> Self {
        Self { follows: Some(axis), cuts: cuts.clone(), halo: (0, 0) }
    }

    pub fn whole(len: usize) -> Self {
        Self { follows: None, cuts: Cuts::whole(len), halo: (0, 0) }
    }

    /// Task `i` reads chunk `i`.
    pub fn same(grid: &Grid) -> Vec<Self> {
        grid.0.iter().enumerate().map(|(axis, cuts)| Self::along(axis, cuts)).collect()
    }

    fn span(&self, index: &[usize], len: usize) -> Span {
        let range = self.follows.map_or(0..len, |axis| self.cuts.range(index[axis]));
        (range.start.saturating_sub(self.halo.0)..len.min(range.end + self.halo.1)).into()
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Input {
    feed: Feed,
    reach: Vec<Reach>,
}

impl Input {
    fn region(&self, index: &[usize]) -> Region {
        self.reach
            .iter()
            .zip(&self.feed.expr.shape)
            .map(|(reach, &len)| reach.span(index, len))
            .collect()
    }
}

/// A stage in the making, with a task for each chunk of a grid.
pub(crate) struct Blockwise {
    grid: Grid,
    inputs: Vec<Input>,
    bytes: u64,
}

#[derive(Serialize, Deserialize)]
struct Blocks {
    grid: Grid,
    inputs: Vec<Input>,
    body: Portable<dyn Body>,
}

impl Blockwise {
    pub fn new(grid: &Grid) -> Self {
        Self { grid: grid.clone(), inputs: Vec::new(), bytes: 0 }
    }

    /// Adds an input whose box each task reads whole. It is rechunked first where that pays.
    pub fn input(self, plan: &mut Plan, array: &Array, reach: Vec<Reach>) -> Result<Self> {
        let grid = Grid(
            reach
                .iter()
                .zip(array.shape())
                .map(|(reach, &len)| Cuts::at(reach.cuts.starts(), len))
                .collect(),
        );
        let halo: Vec<_> = reach.iter().map(|reach| reach.halo).collect();
        let array =
            super::supplied(plan, array, &grid, &halo, (self.grid.count() / grid.count()).max(1))?;
        self.input_as_it_is(plan, &array, reach, None)
    }

    /// Adds an input of which each task holds its whole box, or else `elements` at a time.
    pub fn input_as_it_is(
        mut self,
        plan: &mut Plan,
        array: &Array,
        reach: Vec<Reach>,
        elements: Option<usize>,
    ) -> Result<Self> {
        let longest = |(reach, &len): (&Reach, &usize)| {
            len.min(
                reach.follows.map_or(len, |_| reach.cuts.longest() + reach.halo.0 + reach.halo.1),
            )
        };
        let elements =
            elements.unwrap_or_else(|| reach.iter().zip(array.shape()).map(longest).product());
        let Lowered { expr, mut layout } = super::lower(plan, array)?;
        // Tiles that are as wide as the box are read straight into it.
        if !expr.cost.decodes {
            layout.0.iter_mut().for_each(|axis| axis.grain = None);
        }
        if let Some(last) = array.shape().iter().rposition(|&len| len > 1) {
            layout.0[last].hot = true;
        }
        let feed = Feed::new(expr, layout, Vec::new(), elements);
        self.bytes += feed.scratch_bytes() + Buffer::footprint(elements * array.dtype().size());
        self.inputs.push(Input { feed, reach });
        Ok(self)
    }

    /// The stage. `demand` is what the body needs beside its inputs. Any input that is added to the
    /// stage is [`Block::other_input`].
    pub fn stage<B: Body + Serialize + DeserializeOwned + 'static>(
        self,
        plan: &Plan,
        name: &str,
        body: B,
        demand: Demand,
    ) -> Result<Stage> {
        self.erased(plan, name, Portable::new(body), demand)
    }

    pub fn erased(
        self,
        plan: &Plan,
        name: &str,
        body: Portable<dyn Body>,
        demand: Demand,
    ) -> Result<Stage> {
        let Self { grid, mut inputs, bytes } = self;
        let (tasks, window_bytes) = (grid.tasks()?, window_bytes(plan) / inputs.len().max(1));
        let wire = |input: &mut Input| {
            let asked = input.clone();
            input.feed.wire(plan, tasks, window_bytes, |task| asked.region(&grid.index(task)))
        };
        let wired = inputs.iter_mut().map(wire).collect();
        let names =
            inputs.iter().find_map(|input| input.feed.expr.name()).into_iter().chain([name.into()]);
        let stage =
            Stage::new(names.collect::<Vec<_>>().join(", "), tasks, Blocks { grid, inputs, body });
        Ok(Wired::connect(
            wired,
            stage,
            Demand { bytes: demand.bytes.saturating_add(bytes), ..demand },
        ))
    }

    /// Adds the stage, whose body needs `bytes` beside its inputs.
    pub fn add<B: Body + Serialize + DeserializeOwned + 'static>(
        self,
        plan: &mut Plan,
        name: &str,
        body: B,
        bytes: usize,
    ) -> Result<tidemill_runtime::StageId> {
        let stage = self.stage(
            plan,
            name,
            body,
            Demand { bytes: Buffer::footprint(bytes), ..Demand::default() },
        )?;
        plan.add(stage)
    }
}

/// One task of a blockwise stage.
pub(crate) struct Block<'a> {
    pub task: &'a Task,
    /// Its place in the stage's grid, and its chunk of that.
    pub index: Dims,
    pub region: Region,
    /// Its box of each input.
    pub boxes: &'a [Region],
    /// The number of the stage's first input that is not an array's.
    pub other_input: usize,
    inputs: &'a [Input],
    contexts: &'a [Context<'a>],
    readers: Vec<Option<Box<dyn Reader + 'a>>>,
}

impl Block<'_> {
    /// The task's box of an input.
    pub fn read(&mut self, input: usize) -> Result<Buffer> {
        let region = &self.boxes[input];
        let mut buffer = self
            .task
            .buffer("block", volume(region) * self.inputs[input].feed.expr.dtype.size())?;
        self.read_part(input, region, &mut buffer)?;
        Ok(buffer)
    }

    /// Whether an input is as cheap to read in many parts as in one.
    pub fn is_divisible(&self, input: usize) -> bool {
        !self.inputs[input].feed.expr.cost.decodes
    }

    /// Fills the start of `out` with a part of the task's box of an input.
    pub fn read_part(&mut self, input: usize, part: &[Span], out: &mut [u8]) -> Result<()> {
        let feed = &self.inputs[input].feed;
        let size = feed.expr.dtype.size();
        let mut spare = self.task.buffer("tile", feed.tile_elements() * size)?;
        feed.try_each_tile(&self.contexts[input], part, &mut self.readers[input], |tile, reader| {
            read_to(&lens(tile), size, &mut spare, out, &Strided::within(part, tile, size), |out| {
                reader.read(tile, out)
            })
        })
    }

    /// Calls `visit` with each tile of the task's box of an input, in any order.
    pub fn each_tile(
        &mut self,
        input: usize,
        mut visit: impl FnMut(&[Span], &mut [u8]),
    ) -> Result<()> {
        let feed = &self.inputs[input].feed;
        let size = feed.expr.dtype.size();
        let mut buffer = self.task.buffer("tile", feed.tile_elements() * size)?;
        feed.try_each_tile(
            &self.contexts[input],
            &self.boxes[input],
            &mut self.readers[input],
            |tile, reader| {
                let elements = &mut buffer[..volume(tile) * size];
                reader.read(tile, elements).map(|()| visit(tile, elements))
            },
        )
    }

    pub fn emit(&self, port: u32, chunk: Buffer) -> Result<()> {
        self.task.emit(port, Content::Bytes(chunk));
        Ok(())
    }
}

impl Kernel for Blocks {
    fn fingerprints(&self, tasks: u32) -> Option<Vec<Option<u128>>> {
        let (body, mut identities) = (self.body.fingerprint()?, Identities::default());
        let of_task = |task: u32| {
            let index = self.grid.index(task as usize);
            let boxes =
                self.inputs.iter().map(|own| identities.of(&own.feed.expr, &own.region(&index)));
            fingerprint::of(&(body, boxes.collect::<Option<Vec<_>>>()?))
        };
        Some((0..tasks).map(of_task).collect())
    }

    async fn run(&self, task: &mut Task) -> Result<()> {
        let (task, number) = (&*task, task.index() as usize);
        let (index, region) = (self.grid.index(number), self.grid.region(number));
        let boxes: Vec<Region> = self.inputs.iter().map(|input| input.region(&index)).collect();
        let (mut contexts, mut other_input) = (Vec::new(), 0);
        for (input, region) in self.inputs.iter().zip(&boxes) {
            contexts.push(input.feed.hold(task, other_input, region)?);
            other_input += input.feed.inputs();
        }
        let readers = self.inputs.iter().map(|_| None).collect();
        self.body.run(&mut Block {
            task,
            index,
            region,
            boxes: &boxes,
            other_input,
            inputs: &self.inputs,
            contexts: &contexts,
            readers,
        })
    }
}
