//! Other shapes for the same elements, and reductions over windows of them.

use tidemill_runtime::{Error, Result};

use crate::expr::{Reshape, Seen};
use crate::node::Op;
use crate::region::Dims;
use crate::{Array, Index, Reduction};

impl Array {
    /// The elements, in row-major order, in another shape. One length may be -1, for what is left.
    ///
    /// # Errors
    /// If the shape has another number of elements.
    pub fn reshape<I: TryInto<isize> + Copy + std::fmt::Debug>(
        &self,
        shape: impl AsRef<[I]>,
    ) -> Result<Self> {
        let fit = || {
            let lens = shape
                .as_ref()
                .iter()
                .map(|&len| len.try_into().ok())
                .collect::<Option<Vec<isize>>>()?;
            let known = lens
                .iter()
                .filter(|&&len| len != -1)
                .try_fold(1usize, |size, &len| size.checked_mul(len.try_into().ok()?))?;
            let rest = match lens.iter().filter(|&&len| len == -1).count() {
                0 => 1,
                1 => self.size().checked_div(known)?,
                _ => return None,
            };
            (known * rest == self.size())
                .then(|| lens.iter().map(|&len| len.try_into().unwrap_or(rest)).collect::<Dims>())
        };
        self.reshaped(&fit().ok_or_else(|| {
            Error::invalid(format_args!(
                "shape {:?} cannot become {:?}",
                self.shape(),
                shape.as_ref()
            ))
        })?)
    }

    /// The elements in one row.
    #[must_use]
    pub fn ravel(&self) -> Self {
        self.reshaped(&[self.size()]).expect("the size is the same")
    }

    pub(crate) fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        Self::check_shape(shape)?;
        if shape == self.shape() {
            return Ok(self.clone());
        }
        if self.size() == 0 {
            return Self::zeros(shape, self.dtype());
        }
        let long: Dims = (0..shape.len()).filter(|&axis| shape[axis] > 1).collect();
        let (mut array, lens) =
            (self.squeeze(..)?, long.iter().map(|&axis| shape[axis]).collect::<Dims>());
        if *array.shape() != *lens {
            array = Self::fused(
                &lens,
                self.dtype(),
                Op::Reshape(Reshape::new(array.shape(), &lens)),
                vec![array],
            );
        }
        array.view(shape, long.iter().map(|&axis| Seen::whole(shape[axis], axis)).collect())
    }

    /// Reduces each window of so many positions along each axis to one element. Positions at the end of an
    /// axis that do not fill a window are left out if `trim` is set.
    ///
    /// # Errors
    /// If some are left over without `trim`, and as for [`reduce`](Self::reduce).
    pub fn coarsen(
        &self,
        reduction: impl Into<Reduction>,
        window: impl AsRef<[usize]>,
        trim: bool,
    ) -> Result<Self> {
        let (window, shape) = (window.as_ref(), self.shape());
        let pairs = || shape.iter().zip(window);
        if window.len() != shape.len()
            || pairs().any(|(len, &step)| step == 0 || !(trim || len.is_multiple_of(step)))
        {
            return Err(Error::invalid(format_args!(
                "windows of {window:?} do not fill shape {shape:?}"
            )));
        }
        let trimmed = self.slice(
            pairs().map(|(len, step)| Index::from(..len / step * step)).collect::<Vec<_>>(),
        )?;
        let split: Dims = pairs().flat_map(|(len, &step)| [len / step, step]).collect();
        trimmed
            .reshaped(&split)?
            .reduce(reduction, (0..shape.len()).map(|axis| 2 * axis + 1).collect::<Vec<_>>())
    }
}
