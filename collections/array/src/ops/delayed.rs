//! Arrays from delayed values, and delayed values from arrays.

use std::marker::PhantomData;

use serde::{Deserialize, Serialize};
use tidemill_delayed::{Delayed, Origin, lower_values};
use tidemill_runtime::spill::{Buffer, Content};
use tidemill_runtime::{
    Data, Demand, Error, Intake, Kernel, Plan, Port, Result, Stage, Task, Wiring,
};

use crate::layout::Layout;
use crate::lower::{self, Block, Blockwise, Body, Reach};
use crate::node::{Op, Staged};
use crate::region::lens;
use crate::{Array, Chunks, Cuts, DType, Grid, Values};

struct Gathered<V>(Vec<Delayed<V>>, Grid, DType);

#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
struct Unpack<V>(Grid, DType, PhantomData<fn() -> V>);

impl<V: Data + Into<Values>> Staged for Gathered<V> {
    fn declare(&self, plan: &mut Plan) {
        self.0.iter().for_each(|value| value.declare_input(plan));
    }

    fn lower(&self, plan: &mut Plan, _: &[Array]) -> Result<Array> {
        let (Self(_, grid, dtype), values) = (self, lower_values(plan, &self.0)?);
        let stage = Stage::new(
            "from_delayed",
            grid.tasks()?,
            Unpack::<V>(grid.clone(), *dtype, PhantomData),
        );
        let demand = Demand {
            bytes: Buffer::footprint(grid.most_elements() * dtype.size()),
            ..Demand::default()
        };
        Ok(Array::sent(
            plan.add(stage.input(values, Wiring::SAME).intake(Intake::Copies).demand(demand))?,
            grid.clone(),
            *dtype,
        ))
    }
}

impl<V: Data + Into<Values>> Kernel for Unpack<V> {
    async fn run(&self, task: &mut Task) -> Result<()> {
        let chunk = task.take_input(0).next().expect("a call sends a value");
        let (value, _lease) = task.value::<V>(chunk)?;
        let (values, shape): (Values, _) =
            (value.into(), lens(&self.0.region(task.index() as usize)));
        if (values.shape(), values.dtype()) != (&shape[..], self.1) {
            return Err(Error::invalid(format_args!(
                "the value is {:?} of {}, but was declared as {shape:?} of {}",
                values.shape(),
                values.dtype(),
                self.1
            )));
        }
        let bytes = values.bytes();
        let mut chunk = task.buffer("chunk", bytes.len())?;
        chunk.copy_from_slice(&bytes);
        task.emit(0, Content::Bytes(chunk));
        Ok(())
    }
}

struct Chunked(Array, Grid);

#[derive(Serialize, Deserialize)]
struct Pack(DType);

impl Origin for Chunked {
    fn name(&self) -> String {
        "to_delayed".into()
    }

    fn declare(&self, plan: &mut Plan) {
        lower::declare(plan, &self.0);
    }

    fn lower(&self, plan: &mut Plan) -> Result<Port> {
        let Self(array, grid) = self;
        let blocks = Blockwise::new(grid).input(plan, array, Reach::same(grid))?;
        Ok(blocks
            .add(
                plan,
                "to_delayed",
                Pack(array.dtype()),
                grid.most_elements() * array.dtype().size(),
            )?
            .into())
    }
}

impl Body for Pack {
    fn run(&self, block: &mut Block<'_>) -> Result<()> {
        let values = Values::from_bytes(self.0, &lens(&block.region), &block.read(0)?)?;
        block.task.emit_value(0, values);
        Ok(())
    }
}

impl Array {
    /// The array that a delayed call returns as an `ndarray`, a `Vec` or [`Values`]. The job fails if it
    /// has another shape or type.
    ///
    /// # Errors
    /// If the shape is too large.
    pub fn from_delayed<V: Data + Into<Values>>(
        value: &Delayed<V>,
        shape: impl AsRef<[usize]>,
        dtype: DType,
    ) -> Result<Self> {
        Self::from_delayed_chunks(vec![value.clone()], shape, crate::Chunk::Whole, dtype)
    }

    /// Like [`from_delayed`](Self::from_delayed), with a call for each chunk, in row-major order. An axis
    /// that is left automatic is one chunk. Only the calls that a job reads are run.
    ///
    /// # Errors
    /// If the chunks do not fit the shape, or are not as many as the values.
    pub fn from_delayed_chunks<V: Data + Into<Values>>(
        values: Vec<Delayed<V>>,
        shape: impl AsRef<[usize]>,
        chunks: impl Into<Chunks>,
        dtype: DType,
    ) -> Result<Self> {
        let shape = shape.as_ref();
        Self::check_shape(shape)?;
        let cuts = chunks
            .into()
            .resolve(shape)?
            .into_iter()
            .zip(shape)
            .map(|(cuts, &len)| cuts.unwrap_or_else(|| Cuts::whole(len)));
        let grid = Grid(cuts.collect());
        if grid.count() != values.len() {
            return Err(Error::invalid(format_args!("{} values are not {grid}", values.len())));
        }
        let layout = Layout::row_major(shape).fixing(grid.0.iter().cloned().map(Some));
        Ok(Self::new(
            shape,
            dtype,
            layout,
            Op::Staged(Box::new(Gathered(values, grid, dtype))),
            Vec::new(),
        ))
    }

    /// Each of the array's [chunks](Self::chunks) as a delayed value, in row-major order.
    ///
    /// # Errors
    /// If there are too many.
    pub fn to_delayed(&self) -> Result<Vec<Delayed<Values>>> {
        let grid = self.chunks();
        let tasks = grid.tasks()?;
        Ok(Delayed::from_origin(Chunked(self.rechunk(grid.clone())?, grid), tasks))
    }
}

#[derive(Serialize, Deserialize)]
struct Raw(usize);

impl Body for Raw {
    fn run(&self, block: &mut Block<'_>) -> Result<()> {
        (0..self.0).try_for_each(|input| {
            block.read(input).map(|bytes| block.task.emit(0, Content::Bytes(bytes)))
        })
    }
}

impl Array {
    /// The stage whose task `i` sends the elements of chunk `i` of each array. Dataframes are converted
    /// through it, and it is not part of the API.
    #[doc(hidden)]
    pub fn lower_raw(plan: &mut Plan, arrays: &[Self], grid: &Grid) -> Result<Port> {
        arrays.iter().for_each(|array| lower::declare(plan, array));
        let add = |blocks: Blockwise, array| blocks.input(plan, array, Reach::same(grid));
        let blocks = arrays.iter().try_fold(Blockwise::new(grid), add)?;
        Ok(blocks.add(plan, "to_frame", Raw(arrays.len()), 0)?.into())
    }
}
