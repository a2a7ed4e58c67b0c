//! Selections of evenly spaced elements, with NumPy's meaning.

use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use tidemill_runtime::{Error, Result};

use crate::Array;
use crate::expr::Seen;
use crate::node::position;
use crate::region::{Dims, Span};

/// What to take along one axis. It converts from a number and from any range; [`s!`](crate::s) writes
/// several. Negative positions count from the end, and a range may reach past either end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Index {
    /// One position. The result does not have the axis.
    At(isize),
    /// From `start` up to but without `stop`; with a negative step, down to but without it.
    Slice {
        /// Where to start; by default at the end that the step leads away from.
        start: Option<isize>,
        /// Where to stop; by default past the other end.
        stop: Option<isize>,
        /// Whether `stop` itself is taken after all.
        inclusive: bool,
        /// The distance from one position to the next.
        step: isize,
    },
    /// A new axis of length one.
    NewAxis,
}

/// A list of [`Index`]es for [`Array::slice`]. A step follows a semicolon: NumPy's `[1, 8:2:-2, ::3]`
/// is `s![1, 8..2;-2, ..;3]`.
#[macro_export]
macro_rules! s {
    ($($index:expr $(; $step:expr)?),* $(,)?) => {{
        #[allow(clippy::reversed_empty_ranges)]
        let indexes = [$($crate::Index::from($index)$(.step($step))?),*];
        indexes
    }};
}

impl Index {
    /// The positions that it takes among `len`, in its order. A new axis, a step of 0 and a position that is out
    /// of range take none.
    pub fn positions(self, len: usize) -> Vec<usize> {
        match self {
            Self::At(at) => Vec::from_iter(position(at, len)),
            Self::Slice { step: 0, .. } | Self::NewAxis => Vec::new(),
            Self::Slice { start, stop, inclusive, step } => {
                let span = positions(len, start, stop, inclusive, step);
                (0..span.len)
                    .map(|n| span.at(if step < 0 { span.len - 1 - n } else { n }))
                    .collect()
            }
        }
    }

    /// The same range, with another step.
    #[must_use]
    pub fn step(self, step: isize) -> Self {
        match self {
            Self::Slice { start, stop, inclusive, .. } => {
                Self::Slice { start, stop, inclusive, step }
            }
            other => other,
        }
    }
}

impl From<RangeFull> for Index {
    fn from(_: RangeFull) -> Self {
        Self::Slice { start: None, stop: None, inclusive: false, step: 1 }
    }
}

macro_rules! indexes {
    ($($T:ty),+) => {$(
        impl From<$T> for Index {
            fn from(at: $T) -> Self {
                Self::At(at.try_into().unwrap_or(isize::MAX))
            }
        }

        indexes!(@range Range<$T>, |range| Some(range.start), Some(range.end), false);
        indexes!(@range RangeFrom<$T>, |range| Some(range.start), None::<$T>, false);
        indexes!(@range RangeTo<$T>, |range| None::<$T>, Some(range.end), false);
        indexes!(@range RangeInclusive<$T>, |range| Some(*range.start()), Some(*range.end()), true);
        indexes!(@range RangeToInclusive<$T>, |range| None::<$T>, Some(range.end), true);
    )+};
    (@range $R:ty, |$range:ident| $start:expr, $stop:expr, $inclusive:literal) => {
        impl From<$R> for Index {
            fn from($range: $R) -> Self {
                let [start, stop] = [$start, $stop].map(|at| at.map(|at| at.try_into().unwrap_or(isize::MAX)));
                Self::Slice { start, stop, inclusive: $inclusive, step: 1 }
            }
        }
    };
}

indexes!(i32, isize, usize);

/// The positions that a slice takes among `len`, ascending.
fn positions(
    len: usize,
    start: Option<isize>,
    stop: Option<isize>,
    inclusive: bool,
    step: isize,
) -> Span {
    let (len, forwards) = (len as i128, step > 0);
    let absolute = |at: isize| at as i128 + if at < 0 { len } else { 0 };
    let (least, most) = if forwards { (0, len) } else { (-1, len - 1) };
    let beyond = if inclusive { step.signum() as i128 } else { 0 };
    let start =
        start.map_or(if forwards { least } else { most }, |at| absolute(at).clamp(least, most));
    let stop = stop.map_or(if forwards { most } else { least }, |at| {
        (absolute(at) + beyond).clamp(least, most)
    });
    let distance = if forwards { stop - start } else { start - stop };
    let (len, step) =
        ((distance.max(0) as usize).div_ceil(step.unsigned_abs()), step.unsigned_abs());
    match len {
        0 => (0..0).into(),
        _ if forwards => Span { start: start as usize, len, step },
        _ => Span { start: start as usize - (len - 1) * step, len, step },
    }
}

impl Array {
    /// Selects along the first axes, and takes the others whole. Only what is selected is read.
    ///
    /// ```
    /// use tidemill_array::{Array, s};
    /// use tidemill_runtime::Lazy;
    ///
    /// let picked = Array::arange(0, 12, 1)?.slice(s![8..2;-2])?;
    /// assert_eq!(picked.compute()?, vec![8, 6, 4].into());
    /// # Ok::<(), tidemill_runtime::Error>(())
    /// ```
    ///
    /// # Errors
    /// If a single position is out of range, a step is zero, or there are more indexes than axes.
    pub fn slice(&self, indexes: impl AsRef<[Index]>) -> Result<Self> {
        let indexes = indexes.as_ref();
        let used = indexes.iter().filter(|index| **index != Index::NewAxis).count();
        let rest = self.ndim().checked_sub(used).ok_or_else(|| {
            Error::invalid(format_args!("{used} indexes are too many for shape {:?}", self.shape()))
        })?;
        let (mut shape, mut seen) = (Dims::new(), Vec::new());
        for index in indexes.iter().copied().chain(std::iter::repeat_n((..).into(), rest)) {
            let axis = seen.len();
            match index {
                Index::NewAxis => shape.push(1),
                Index::At(at) => {
                    seen.push(Seen::only(position(at, self.shape()[axis]).ok_or_else(|| {
                        let len = self.shape()[axis];
                        Error::invalid(format_args!(
                            "index {at} is outside axis {axis}, which has {len} positions"
                        ))
                    })?))
                }
                Index::Slice { step: 0, .. } => {
                    return Err(Error::invalid("a slice's step cannot be 0"));
                }
                Index::Slice { start, stop, inclusive, step } => {
                    let span = positions(self.shape()[axis], start, stop, inclusive, step);
                    seen.push(Seen { span, reversed: step < 0, along: Some(shape.len()) });
                    shape.push(span.len);
                }
            }
        }
        self.view(&shape, seen)
    }

    /// Selects along one axis.
    ///
    /// # Errors
    /// As for [`slice`](Self::slice), and if there is no such axis.
    pub fn slice_axis(&self, axis: isize, index: impl Into<Index>) -> Result<Self> {
        let before = std::iter::repeat_n((..).into(), self.axis(axis)?);
        self.slice(before.chain([index.into()]).collect::<Vec<_>>())
    }
}
