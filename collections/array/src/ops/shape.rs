//! Rearranging axes and chunks.

use tidemill_runtime::{Error, Result};

use crate::expr::{Seen, View};
use crate::node::{Op, position};
use crate::region::Dims;
use crate::{Array, Axes, Chunks, Index};

impl Array {
    pub(crate) fn view(&self, shape: &[usize], seen: Vec<Seen>) -> Result<Self> {
        Self::check_shape(shape)?;
        let is_same = |(axis, seen): (usize, &Seen)| *seen == Seen::whole(shape[axis], axis);
        if shape == self.shape() && seen.iter().enumerate().all(is_same) {
            return Ok(self.clone());
        }
        Ok(Self::fused(shape, self.dtype(), Op::View(View(seen)), vec![self.clone()]))
    }

    /// The same elements, cut into other chunks. With every axis given, results repeat to the bit
    /// under any limit and scheduler.
    ///
    /// # Errors
    /// If the chunks do not fit the shape.
    pub fn rechunk(&self, chunks: impl Into<Chunks>) -> Result<Self> {
        let layout = self.0.layout.clone().fixing(chunks.into().resolve(self.shape())?);
        Ok(Self::new(self.shape(), self.dtype(), layout, Op::Rechunk, vec![self.clone()]))
    }

    /// The array repeated along new leading axes, and along its own of length one.
    ///
    /// # Errors
    /// If `shape` differs from the array's along another axis.
    pub fn broadcast_to(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape.as_ref();
        let stretch = |(&len, along): (&usize, usize)| match len {
            _ if len == shape[along] => Some(Seen::whole(len, along)),
            1 => Some(Seen::only(0)),
            _ => None,
        };
        let seen = shape
            .len()
            .checked_sub(self.ndim())
            .and_then(|new| self.shape().iter().zip(new..).map(stretch).collect());
        self.view(
            shape,
            seen.ok_or_else(|| {
                Error::invalid(format_args!(
                    "shape {:?} cannot be broadcast to {shape:?}",
                    self.shape()
                ))
            })?,
        )
    }

    /// The array with its axes in the given order; `..` reverses them.
    ///
    /// # Errors
    /// Unless each axis is given once.
    pub fn transpose(&self, axes: impl Into<Axes>) -> Result<Self> {
        let axes = axes.into();
        if axes == (..).into() {
            return Ok(self.t());
        }
        let order = axes.of(self)?;
        if order.len() != self.ndim() {
            return Err(Error::invalid(format_args!(
                "{order:?} is not an order of {} axes",
                self.ndim()
            )));
        }
        Ok(self.permuted(&order))
    }

    /// The array with its axes reversed.
    #[must_use]
    pub fn t(&self) -> Self {
        self.permuted(&(0..self.ndim()).rev().collect::<Dims>())
    }

    pub(crate) fn permuted(&self, order: &[usize]) -> Self {
        let mut seen = vec![Seen::only(0); order.len()];
        order
            .iter()
            .enumerate()
            .for_each(|(along, &axis)| seen[axis] = Seen::whole(self.shape()[axis], along));
        let shape: Dims = order.iter().map(|&axis| self.shape()[axis]).collect();
        self.view(&shape, seen).expect("the size is the same")
    }

    /// The array with one axis moved to another place.
    ///
    /// # Errors
    /// If there is no such axis.
    pub fn moveaxis(&self, from: isize, to: isize) -> Result<Self> {
        Ok(self.moved(self.axis(from)?, self.axis(to)?))
    }

    pub(crate) fn moved(&self, from: usize, to: usize) -> Self {
        let mut order: Dims = (0..self.ndim()).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.permuted(&order)
    }

    /// The shape, with another length along one axis.
    pub(crate) fn shape_with(&self, axis: usize, len: usize) -> Dims {
        let mut shape = self.0.shape.clone();
        shape[axis] = len;
        shape
    }

    /// The array with a new axis of length one, which is `axis` of the result.
    ///
    /// # Errors
    /// If the result has no such axis.
    pub fn expand_dims(&self, axis: isize) -> Result<Self> {
        let before = position(axis, self.ndim() + 1).ok_or_else(|| {
            Error::invalid(format_args!("cannot add axis {axis} to shape {:?}", self.shape()))
        })?;
        self.slice(
            std::iter::repeat_n((..).into(), before).chain([Index::NewAxis]).collect::<Vec<_>>(),
        )
    }

    /// The array without the given axes of length one; `..` drops all such.
    ///
    /// # Errors
    /// If a given axis has another length.
    pub fn squeeze(&self, axes: impl Into<Axes>) -> Result<Self> {
        let axes = axes.into();
        let all = axes == (..).into();
        let index = |(axis, dropped): (usize, bool)| match self.shape()[axis] {
            1 if dropped => Ok(Index::At(0)),
            len if dropped && !all => {
                Err(Error::invalid(format_args!("axis {axis} has length {len}, not 1")))
            }
            _ => Ok((..).into()),
        };
        self.slice(axes.mask(self)?.into_iter().enumerate().map(index).collect::<Result<Vec<_>>>()?)
    }
}
