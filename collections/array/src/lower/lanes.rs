//! Operations that need whole lanes: all the elements along some axes, at one position of the others.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::{Demand, Plan, Result, Task};

use super::{Block, Blockwise, Body, Reach, scan, supply};
use crate::layout::Wishes;
use crate::region::{Dims, volume};
use crate::{Array, Cuts, DType, Grid};

/// Turns lanes into lanes.
pub(crate) trait Lanes: Serialize + DeserializeOwned + Send + Sync + 'static {
    fn name(&self) -> String;

    /// The type and the length of a lane of the result.
    fn output(&self) -> (DType, usize);

    /// What it needs beside its inputs and its result.
    fn demand(&self) -> Demand {
        Demand::default()
    }

    /// The results of `count` lanes, which lie end to end in each input.
    fn run(&self, task: &Task, inputs: Vec<Buffer>, count: usize) -> Result<Buffer>;
}

#[derive(Serialize, Deserialize)]
struct Each<L>(L);

impl<L: Lanes> Body for Each<L> {
    fn run(&self, block: &mut Block<'_>) -> Result<()> {
        let inputs =
            (0..block.boxes.len()).map(|input| block.read(input)).collect::<Result<_>>()?;
        block.emit(0, self.0.run(block.task, inputs, volume(&block.region))?)
    }
}

/// The longest lane that leaves room for every thread to work on one.
pub(crate) fn lane_bytes_max(plan: &Plan) -> usize {
    (plan.share() / 6) as usize
}

/// Applies `lanes` along `axes` of `inputs`, which have one shape. The result has the other axes, and
/// then one along its lanes.
pub(crate) fn along_lanes<L: Lanes>(
    plan: &mut Plan,
    inputs: &[Array],
    axes: &[usize],
    lanes: L,
) -> Result<Array> {
    let ((dtype, len), name, mut demand) = (lanes.output(), lanes.name(), lanes.demand());
    let (blocks, mut grid) = blocks(plan, inputs, axes, len * dtype.size())?;
    demand.bytes += Buffer::footprint(grid.most_elements() * len * dtype.size());
    let stage = blocks.stage(plan, &name, Each(lanes), demand)?;
    grid.0.push(Cuts::whole(len));
    Ok(Array::sent(plan.add(stage)?, grid, dtype))
}

fn blocks(
    plan: &mut Plan,
    inputs: &[Array],
    axes: &[usize],
    result_bytes: usize,
) -> Result<(Blockwise, Grid)> {
    let (shape, fused) = (inputs[0].shape(), super::lower(plan, &inputs[0])?);
    let kept: Dims = (0..shape.len()).filter(|axis| !axes.contains(axis)).collect();
    let lane: usize = axes.iter().map(|&axis| shape[axis]).product();
    let size = inputs
        .iter()
        .map(|input| input.dtype().size())
        .sum::<usize>()
        .max(result_bytes.div_ceil(lane.max(1)));
    let mut layout = fused.layout.clone().fixing(
        (0..shape.len()).map(|axis| axes.contains(&axis).then(|| Cuts::whole(shape[axis]))),
    );
    let wishes = Wishes::of(scan::spread(plan, &inputs[0]).min(scan::chunk_bytes(plan) / size));
    let mut grid = layout.grid(shape, &wishes);
    if grid.most_elements() * size > lane_bytes_max(plan) {
        layout.0.iter_mut().for_each(|axis| axis.grain = None);
        grid = layout.grid(shape, &wishes);
    }
    // Boxes that come out of an exchange are taken as large as they come.
    if !supply::is_direct(plan, &fused, &grid) {
        let room = supply::block_bytes(plan, (inputs[0].size() * size) as u64) / size;
        grid = layout.grid(shape, &Wishes::of(room.max(wishes.elements)));
    }
    let tasks = Grid(kept.iter().map(|&axis| grid.0[axis].clone()).collect());
    let order: Dims = kept.iter().chain(axes).copied().collect();
    let reach =
        Reach::same(&tasks).into_iter().chain(axes.iter().map(|&axis| Reach::whole(shape[axis])));
    let blocks = inputs.iter().try_fold(Blockwise::new(&tasks), |blocks, input| {
        let input = supply::supplied(plan, input, &grid, &[], 1)?.permuted(&order);
        blocks.input_as_it_is(plan, &input, reach.clone().collect(), None)
    });
    Ok((blocks?, tasks))
}
