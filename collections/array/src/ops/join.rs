//! Several arrays as one.

use std::borrow::Borrow;

use tidemill_runtime::{Error, Result};

use crate::expr::Concat;
use crate::node::Op;
use crate::{Array, Cuts, DType};

impl Array {
    /// The arrays end to end along an axis that they have, in a type that holds them all.
    ///
    /// # Errors
    /// If there are none, or their lengths differ along another axis.
    pub fn concatenate(
        arrays: impl IntoIterator<Item = impl Borrow<Self>>,
        axis: isize,
    ) -> Result<Self> {
        let arrays: Vec<Self> = arrays.into_iter().map(|array| array.borrow().clone()).collect();
        let first = arrays.first().ok_or_else(|| Error::invalid("there are no arrays to join"))?;
        let (axis, mut dtype, mut len) = (first.axis(axis)?, DType::Bool, 0usize);
        for (at, array) in arrays.iter().enumerate() {
            if array.ndim() != first.ndim()
                || array.shape_with(axis, 0) != first.shape_with(axis, 0)
            {
                let (shape, first) = (array.shape(), first.shape());
                return Err(Error::invalid(format_args!(
                    "array {at} has shape {shape:?}, which cannot be joined to {first:?} along axis {axis}"
                )));
            }
            (dtype, len) = (dtype.promote(array.dtype()), len.saturating_add(array.shape()[axis]));
        }
        let shape = first.shape_with(axis, len);
        Self::check_shape(&shape)?;
        let mut inputs = Vec::new();
        for array in arrays.iter().filter(|array| array.size() > 0).map(|array| array.astype(dtype))
        {
            match &array.0.op {
                // An array that grows in a loop stays one level deep.
                Op::Concat(inner) if inner.axis == axis => {
                    inputs.extend_from_slice(&array.0.inputs)
                }
                _ => inputs.push(array),
            }
        }
        match &inputs[..] {
            [] => Self::zeros(shape, dtype),
            [only] => Ok(only.clone()),
            _ => {
                let cuts = Cuts::from_lens(inputs.iter().map(|input| input.shape()[axis]));
                Ok(Self::fused(&shape, dtype, Op::Concat(Concat { axis, cuts }), inputs))
            }
        }
    }

    /// The arrays one after another along a new axis, which is `axis` of the result.
    ///
    /// # Errors
    /// If there are none, or their shapes differ.
    pub fn stack(arrays: impl IntoIterator<Item = impl Borrow<Self>>, axis: isize) -> Result<Self> {
        let each = arrays.into_iter().map(|array| array.borrow().expand_dims(axis));
        Self::concatenate(each.collect::<Result<Vec<_>>>()?, axis)
    }
}
