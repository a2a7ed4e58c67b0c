//! Sorting along an axis, and distinct elements.

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::{Result, Task};

use super::keys::{self, Key, for_key};
use super::merge;
use crate::lower::{Lanes, along_lanes, lane_bytes_max};
use crate::{Array, DType, Ragged};

/// Lanes longer than this are sorted by several threads, if there are too few to give each its own.
const SHARED_LANE_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Sort(DType, usize);

impl Lanes for Sort {
    fn name(&self) -> String {
        "sort".into()
    }

    fn output(&self) -> (DType, usize) {
        (self.0, self.1)
    }

    fn run(&self, task: &Task, mut inputs: Vec<Buffer>, _: usize) -> Result<Buffer> {
        let (Self(dtype, len), mut block) = (*self, inputs.remove(0));
        for_key!(dtype, K => {
            for batch in block.typed_mut::<K>().chunks_mut(len * (1 + (16 << 10) / len)) {
                task.yield_now()?;
                K::encode(batch, dtype.kind());
                batch.chunks_exact_mut(len).for_each(<[K]>::sort_unstable);
                K::decode(batch, dtype.kind());
            }
        });
        Ok(block)
    }
}

impl Array {
    /// The elements of each lane along an axis in ascending order, with NaN last. A lane may be larger
    /// than memory.
    ///
    /// # Errors
    /// If there is no such axis, or the elements are complex.
    pub fn sort(&self, axis: isize) -> Result<Self> {
        self.require_real("sort")?;
        let (axis, input) = (self.axis(axis)?, keys::keyed(self));
        if self.size() == 0 {
            return Ok(self.clone());
        }
        let (len, dtype, last) = (self.shape()[axis], input.dtype(), self.ndim() - 1);
        let sorted =
            Self::staged(self.shape(), dtype, &[axis], vec![input], move |plan, inputs| {
                let (bytes, few) =
                    (len * dtype.size(), inputs[0].size() / len * 4 <= plan.threads());
                let sorted = if bytes > lane_bytes_max(plan) || (few && bytes > SHARED_LANE_BYTES) {
                    let (port, grid) = merge::sort(plan, &keys::lanes(&inputs[0], &[axis])?)?;
                    Self::sent(port, grid, dtype).reshaped(inputs[0].moved(axis, last).shape())?
                } else {
                    along_lanes(plan, inputs, &[axis], Sort(dtype, len))?
                };
                Ok(sorted.moved(last, axis))
            });
        Ok(sorted?.astype(self.dtype()))
    }

    /// The distinct elements in ascending order, with one NaN last if there is any.
    ///
    /// # Errors
    /// If the elements are complex.
    pub fn unique(&self) -> Result<Ragged> {
        self.require_real("unique")?;
        let dtype = self.dtype();
        Ok(Ragged::new(dtype, &[], vec![keys::keyed_by_value(self)], move |plan, inputs| {
            merge::distinct(plan, &inputs[0], dtype)
        }))
    }
}
