//! Arrays from frames.

use arrow::array::{Array as _, ArrayRef};
use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};
use tidemill_array::{Array, Cuts, DType, Grid, Values};
use tidemill_delayed::{Delayed, Origin};
use tidemill_runtime::{Intake, Kernel, Lazy, Plan, Port, Result, Stage, Task, Wiring};

use crate::exec::batch;
use crate::exec::store::{self, Layout, Stored};
use crate::fault::{Res, outward, refuse};
use crate::{Column, DataFrame, col};

const CHUNK_BYTES: u64 = 2 << 20;

struct ToArray(Stored, DType);

/// With the names of the columns, which a layout does not take to another process.
#[derive(Serialize, Deserialize)]
struct Interleave(Layout, DType, Vec<String>);

impl Interleave {
    fn bytes_of(&self, column: &ArrayRef, name: &str) -> Res<arrow::buffer::Buffer> {
        let stored = batch::cast(column, &super::storage_type(self.1)?)?;
        match batch::plain(&stored) {
            Some(_) => Ok(batch::fixed_bytes(&stored).clone()),
            None => refuse!(
                "`{name}` has {} nulls here, which an array of {} cannot hold; fill them, or ask for floats",
                column.null_count(),
                self.1
            ),
        }
    }
}

impl Kernel for Interleave {
    async fn run(&self, task: &mut Task) -> Result<()> {
        let (layout, size) = (&self.0, self.1.size());
        let (pieces, width) =
            (&layout.partitions[task.index() as usize], layout.schema.fields().len());
        let rows = store::rows(pieces) as usize;
        let (mut all, mut start) = (task.buffer("rows", rows * width * size)?, 0);
        for piece in pieces {
            for batch in piece.decode(
                &layout.schema,
                store::share(task.pin(&task.input(0)[piece.chunks.start])?),
            )? {
                for (at, (column, name)) in batch.columns().iter().zip(&self.2).enumerate() {
                    let places =
                        all[start * width * size..].chunks_exact_mut(size).skip(at).step_by(width);
                    places
                        .zip(self.bytes_of(column, name)?.chunks_exact(size))
                        .for_each(|(to, from)| to.copy_from_slice(from));
                }
                start += batch.num_rows();
            }
        }
        task.emit_value(0, Values::from_bytes(self.1, &[rows, width], &all)?);
        Ok(())
    }
}

impl Origin for ToArray {
    fn name(&self) -> String {
        "to_array".into()
    }

    fn declare(&self, _: &mut Plan) {}

    fn lower(&self, plan: &mut Plan) -> Result<Port> {
        let (layout, chunks) = self.0.clone().gathered();
        let names = layout.schema.fields().iter().map(|field| field.name().clone()).collect();
        let (tasks, given) = (layout.partitions.len() as u32, plan.given("rows", chunks));
        let stage = Stage::new("to_array", tasks, Interleave(layout, self.1, names))
            .input(given, Wiring::All);
        Ok(plan.add(stage.intake(Intake::Handles).memory(4 * CHUNK_BYTES))?.into())
    }
}

impl DataFrame {
    /// The frame as a matrix of this type. It is computed and persisted now, since an array knows its shape.
    /// A null becomes NaN, and in an array that is not of floats it is an error.
    ///
    /// # Errors
    /// If a column cannot be cast to that type, and as for [`Lazy::compute`].
    pub fn to_array(&self, dtype: DType) -> Result<Array> {
        let of = if dtype == DType::Bool {
            DataType::Boolean
        } else {
            outward(|| super::storage_type(dtype))?
        };
        let column = |name: String| {
            let cast = col(&name).cast(of.clone());
            if dtype.is_float() { cast.fill_null(f32::NAN).cast(of.clone()) } else { cast }
                .alias(name)
        };
        let stored = self
            .select(self.columns().into_iter().map(column))?
            .reading(|rows| Ok(rows.stored()))
            .compute()?;
        let shape = [stored.rows() as usize, stored.layout.schema.fields().len()];
        if shape[0] == 0 {
            return Array::zeros(shape, dtype);
        }
        let stored = stored.repartition(
            (shape[0] * shape[1] * dtype.size()).div_ceil(CHUNK_BYTES as usize).min(shape[0]),
        );
        let rows = Cuts::from_lens(
            stored.layout.partitions.iter().map(|pieces| store::rows(pieces) as usize),
        );
        let chunks = Delayed::<Values>::from_origin(ToArray(stored, dtype), rows.count() as u32);
        Array::from_delayed_chunks(chunks, shape, Grid(vec![rows, Cuts::whole(shape[1])]), dtype)
    }
}

impl Column {
    /// Like [`DataFrame::to_array`], with one axis.
    ///
    /// # Errors
    /// As for that.
    pub fn to_array(&self, dtype: DType) -> Result<Array> {
        Ok(self.to_frame().to_array(dtype)?.ravel())
    }
}
