//! Selections along an axis that are not evenly spaced: lists of positions, padding and rolling.

use tidemill_runtime::{Error, Result};

use crate::expr::{Gather, Stretch};
use crate::node::{Op, position};
use crate::{Array, DType, Index, Scalar};

/// The most times that padding repeats an array.
const REPEATS_MAX: usize = 1 << 20;

/// What lies beyond the ends of an axis. The pictures show `a b c` with two more on each side.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Boundary {
    /// One number: `0 0 a b c 0 0`. The result takes a type that holds it.
    Constant(f64),
    /// The nearest element: `a a a b c c c`.
    Edge,
    /// A mirror image about the last element: `c b a b c b a`.
    Reflect,
    /// A mirror image that repeats the last element: `b a a b c c b`. Dask's `map_overlap` calls this `reflect`.
    Symmetric,
    /// The other end: `b c a b c a b`.
    Wrap,
    /// Nothing: `a b c`.
    None,
}

impl Boundary {
    /// The positions for `width` more before an axis of `len`, if it is `before`, and else after it.
    fn stretches(self, len: usize, width: usize, before: bool) -> Vec<Stretch> {
        let (near, far, inwards) =
            if before { (0, len.saturating_sub(1), 1) } else { (len.saturating_sub(1), 0, -1) };
        // Going outwards, these two alternate.
        let pattern = match self {
            Self::None => return Vec::new(),
            Self::Constant(_) => return vec![Stretch { first: None, step: 0, len: width }],
            _ if self == Self::Edge || len == 1 => return vec![Stretch::new(near, 0, width)],
            Self::Reflect if len > 1 => [
                Stretch::new(near.wrapping_add_signed(inwards), inwards, len - 1),
                Stretch::new(far.wrapping_add_signed(-inwards), -inwards, len - 1),
            ],
            Self::Wrap => [Stretch::new(far, -inwards, len); 2],
            _ => [Stretch::new(near, inwards, len), Stretch::new(far, -inwards, len)],
        };
        let mut left = width;
        let outwards = pattern.into_iter().cycle().map_while(|stretch| {
            let len = stretch.len.min(left);
            left -= len;
            (len > 0).then_some(Stretch { len, ..stretch })
        });
        let outwards: Vec<Stretch> = outwards.collect();
        if before { outwards.into_iter().rev().map(Stretch::reversed).collect() } else { outwards }
    }
}

impl Array {
    fn gather(&self, axis: usize, stretches: Vec<Stretch>, constant: Scalar) -> Result<Self> {
        let len = stretches.iter().fold(0usize, |len, stretch| len.saturating_add(stretch.len));
        let shape = self.shape_with(axis, len);
        Self::check_shape(&shape)?;
        if self.size() == 0 || len == 0 {
            return Ok(Self::filled(&shape, constant, self.dtype()));
        }
        if let [Stretch { first: Some(first), step: step @ 1.., len }] = stretches[..] {
            return self.slice_axis(
                axis as isize,
                Index::from(first..=first + (len - 1) * step as usize).step(step),
            );
        }
        let row_bytes = self.shape()[axis + 1..].iter().product::<usize>() * self.dtype().size();
        let gather = Gather::new(axis, stretches, constant.to_cell(self.dtype()), row_bytes);
        Ok(Self::fused(&shape, self.dtype(), Op::Gather(gather), vec![self.clone()]))
    }

    /// The first axis at positions that are read in ascending runs, each by tasks of its own, so that there is
    /// no call to store them first.
    pub(crate) fn take_in_runs(&self, positions: impl IntoIterator<Item = usize>) -> Self {
        let mut gather =
            Gather::new(0, Stretch::compress(positions), Default::default(), usize::MAX);
        gather.scattered = false;
        Self::fused(
            &self.shape_with(0, gather.len()),
            self.dtype(),
            Op::Gather(gather),
            vec![self.clone()],
        )
    }

    /// The elements at a list of positions along an axis, which may repeat and come in any order.
    /// Negative positions count from the end.
    ///
    /// # Errors
    /// If a position is out of range.
    pub fn take<I: TryInto<isize> + Copy + std::fmt::Display>(
        &self,
        positions: impl IntoIterator<Item = I>,
        axis: isize,
    ) -> Result<Self> {
        let axis = self.axis(axis)?;
        let len = self.shape()[axis];
        let checked = |at: I| {
            at.try_into().ok().and_then(|at| position(at, len)).ok_or_else(|| {
                Error::invalid(format_args!(
                    "index {at} is outside axis {axis}, which has {len} positions"
                ))
            })
        };
        let positions = positions.into_iter().map(checked).collect::<Result<Vec<usize>>>()?;
        if positions.is_sorted() {
            return self.gather(axis, Stretch::compress(positions), 0.into());
        }
        // Each that is wanted is read once and in order, and put in its places afterwards.
        let mut distinct = positions.clone();
        distinct.sort_unstable();
        distinct.dedup();
        if 2 * distinct.len() > len {
            return self.gather(axis, Stretch::compress(positions), 0.into());
        }
        let places = Stretch::compress(
            positions.into_iter().map(|at| distinct.partition_point(|&other| other < at)),
        );
        self.gather(axis, Stretch::compress(distinct), 0.into())?.gather(axis, places, 0.into())
    }

    /// Like [`take`](Self::take), with `fill` where there is no position. The result takes a type that holds it.
    ///
    /// # Errors
    /// If a position is out of range.
    pub fn take_or(
        &self,
        positions: impl IntoIterator<Item = Option<usize>>,
        axis: isize,
        fill: f64,
    ) -> Result<Self> {
        let (axis, positions, fill) =
            (self.axis(axis)?, Vec::from_iter(positions), self.constant(fill));
        self.check_groups(axis, &[positions.iter().flatten().copied().collect()])?;
        let stretches =
            positions.chunk_by(|a, b| a.is_some() == b.is_some()).flat_map(|run| match run[0] {
                Some(_) => Stretch::compress(run.iter().flatten().copied()),
                None => vec![Stretch { first: None, step: 0, len: run.len() }],
            });
        self.astype(fill.beside(self.dtype())).gather(axis, stretches.collect(), fill)
    }

    /// A number that changes the array's type only if that cannot hold it.
    fn constant(&self, value: f64) -> Scalar {
        match self.dtype().kind() {
            'b' if [0.0, 1.0].contains(&value) => Scalar::Bool(value == 1.0),
            'i' | 'u' if value as i64 as f64 == value => Scalar::Int(value as i128),
            _ => Scalar::Float(value),
        }
    }

    /// The positions along an axis where `keep` is true. For a mask that is itself lazy, see [`mask`](Self::mask).
    ///
    /// # Errors
    /// If `keep` has another length than the axis.
    pub fn compress(&self, keep: &[bool], axis: isize) -> Result<Self> {
        let len = self.shape()[self.axis(axis)?];
        if keep.len() != len {
            return Err(Error::invalid(format_args!(
                "a mask of {} does not fit an axis of {len}",
                keep.len()
            )));
        }
        self.take((0..len).filter(|&at| keep[at]), axis)
    }

    /// Each position along an axis so many times in a row.
    ///
    /// # Errors
    /// If the result would be too large.
    pub fn repeat(&self, times: usize, axis: isize) -> Result<Self> {
        let axis = self.axis(axis)?;
        let each = self.expand_dims(axis as isize + 1)?;
        each.broadcast_to(each.shape_with(axis + 1, times))?
            .reshaped(&self.shape_with(axis, self.shape()[axis] * times))
    }

    /// The array with so many more positions before and after each axis.
    ///
    /// # Errors
    /// Unless there is a pair for each axis, or if an empty axis is to be repeated.
    pub fn pad(&self, widths: impl AsRef<[(usize, usize)]>, boundary: Boundary) -> Result<Self> {
        let widths = widths.as_ref();
        if widths.len() != self.ndim() {
            return Err(Error::invalid(format_args!(
                "widths for {} axes do not fit shape {:?}",
                widths.len(),
                self.shape()
            )));
        }
        (0..)
            .zip(widths)
            .try_fold(self.clone(), |array, (axis, &width)| array.pad_axis(axis, width, boundary))
    }

    /// Like [`pad`](Self::pad), along one axis.
    ///
    /// # Errors
    /// If an empty axis is to be repeated, or any is to be more than a million times.
    pub fn pad_axis(
        &self,
        axis: isize,
        (before, after): (usize, usize),
        boundary: Boundary,
    ) -> Result<Self> {
        let axis = self.axis(axis)?;
        let (len, width) = (self.shape()[axis], before.max(after));
        let constant = match boundary {
            _ if width == 0 || boundary == Boundary::None => return Ok(self.clone()),
            Boundary::Constant(value) => self.constant(value),
            _ if len == 0 || (boundary != Boundary::Edge && width / len > REPEATS_MAX) => {
                return Err(Error::invalid(format_args!(
                    "an axis of {len} cannot be padded by {width} of its own elements"
                )));
            }
            _ => Scalar::Bool(false),
        };
        let stretches = [
            boundary.stretches(len, before, true),
            vec![Stretch::new(0, 1, len)],
            boundary.stretches(len, after, false),
        ];
        self.astype(constant.beside(self.dtype())).gather(axis, stretches.concat(), constant)
    }

    /// The elements moved `shift` places along an axis. Those that leave one end enter the other.
    ///
    /// # Errors
    /// If there is no such axis.
    pub fn roll(&self, shift: isize, axis: isize) -> Result<Self> {
        let axis = self.axis(axis)?;
        match (self.shape()[axis], shift.rem_euclid(self.shape()[axis].max(1) as isize) as usize) {
            (_, 0) => Ok(self.clone()),
            (len, shift) => self.gather(
                axis,
                vec![Stretch::new(len - shift, 1, shift), Stretch::new(0, 1, len - shift)],
                0.into(),
            ),
        }
    }

    /// The differences between neighbours along an axis, taken `n` times over. For `bool`, whether they differ.
    ///
    /// # Errors
    /// If there is no such axis.
    pub fn diff(&self, n: usize, axis: isize) -> Result<Self> {
        (0..n.min(self.shape()[self.axis(axis)?])).try_fold(self.clone(), |array, _| {
            let (later, earlier) = (array.slice_axis(axis, 1..)?, array.slice_axis(axis, ..-1)?);
            if array.dtype() == DType::Bool { later ^ earlier } else { later - earlier }
        })
    }
}
