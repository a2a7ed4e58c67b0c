//! Reductions along any axes.

mod cumulative;
mod engine;
mod grouped;
mod method;
pub(crate) mod ragged;
mod rolling;
mod rules;
mod stages;
mod tally;

use std::fmt;
use std::ops::RangeFull;
use std::sync::Arc;

use method::Method;
use serde::{Deserialize, Serialize};
use stages::Fold;
use tidemill_runtime::{Error, Result};

use crate::layout::{AxisLayout, Layout};
use crate::node::Op;
use crate::region::Dims;
use crate::{Array, DType};

/// Some axes of an array. It converts from `..` for all of them, from one number, and from a list of
/// numbers. Negative numbers count from the last axis.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Axes(Option<Vec<isize>>);

impl From<RangeFull> for Axes {
    fn from(_: RangeFull) -> Self {
        Self(None)
    }
}

macro_rules! axes_from {
    ($($T:ty),+) => {$(
        impl From<$T> for Axes {
            fn from(axis: $T) -> Self {
                [axis].into()
            }
        }

        impl From<&[$T]> for Axes {
            fn from(axes: &[$T]) -> Self {
                Self(Some(axes.iter().map(|&axis| axis.try_into().unwrap_or(isize::MAX)).collect()))
            }
        }

        impl<const N: usize> From<[$T; N]> for Axes {
            fn from(axes: [$T; N]) -> Self {
                axes[..].into()
            }
        }

        impl From<Vec<$T>> for Axes {
            fn from(axes: Vec<$T>) -> Self {
                axes[..].into()
            }
        }
    )+};
}

axes_from!(i32, isize, usize);

impl Axes {
    /// The axes of `array`, in the order they were given.
    pub(crate) fn of(self, array: &Array) -> Result<Dims> {
        let Some(given) = self.0 else { return Ok((0..array.ndim()).collect()) };
        let axes = given.iter().map(|&axis| array.axis(axis)).collect::<Result<Dims>>()?;
        match (0..axes.len()).find(|&at| axes[..at].contains(&axes[at])) {
            Some(at) => Err(Error::invalid(format_args!("axis {} is given twice", axes[at]))),
            None => Ok(axes),
        }
    }

    /// For each axis of `array`, whether it is one of these.
    pub(crate) fn mask(self, array: &Array) -> Result<Vec<bool>> {
        let axes = self.of(array)?;
        Ok((0..array.ndim()).map(|axis| axes.contains(&axis)).collect())
    }
}

/// What a reduction computes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Statistic {
    /// The sum. Floats are added as `f64`. Integers give an exact 64-bit one, or an error.
    Sum,
    /// The product, in the same types as the sum.
    Prod,
    /// The mean. That of integers is an `f64`.
    Mean,
    /// The variance.
    Var {
        /// Taken off the count before dividing: 0 for a population, 1 for a sample.
        ddof: usize,
    },
    /// The standard deviation.
    Std {
        /// Taken off the count before dividing: 0 for a population, 1 for a sample.
        ddof: usize,
    },
    /// The least element.
    Min,
    /// The greatest element.
    Max,
    /// The position of the first least element, counted row-major over the reduced axes.
    ArgMin,
    /// The position of the first greatest element, counted row-major over the reduced axes.
    ArgMax,
    /// Whether any element is not zero.
    Any,
    /// Whether no element is zero.
    All,
    /// How many elements are not NaN.
    Count,
}

/// A [`Statistic`], and what it does about NaN. A statistic converts to the one that does not skip.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reduction {
    /// What is computed.
    pub statistic: Statistic,
    /// Whether NaN is left out, instead of making the result NaN.
    pub skip_nan: bool,
    /// A float sum or product of fewer elements than this is NaN.
    pub min_count: usize,
}

impl Statistic {
    /// The reduction that leaves NaN out.
    pub fn skip_nan(self) -> Reduction {
        Reduction { skip_nan: true, ..self.into() }
    }
}

impl From<Statistic> for Reduction {
    fn from(statistic: Statistic) -> Self {
        Self { statistic, skip_nan: false, min_count: 0 }
    }
}

impl fmt::Display for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = format!("{:?}", self.statistic).to_lowercase();
        let name = name.split(' ').next().unwrap_or_default();
        write!(f, "{}{name}", if self.skip_nan { "nan" } else { "" })
    }
}

impl Array {
    /// Reduces the array along `axes`, which the result does not have. Reductions of the same array
    /// in one job share one pass over it.
    ///
    /// # Errors
    /// If an axis does not exist, or an extreme is asked of no elements or of complex ones.
    pub fn reduce(&self, reduction: impl Into<Reduction>, axes: impl Into<Axes>) -> Result<Self> {
        use Statistic::*;
        let (reduction, axes) = (reduction.into(), axes.into());
        let folded = axes.clone().mask(self)?;
        let kept = || (0..self.ndim()).filter(|&axis| !folded[axis]);
        let shape: Dims = kept().map(|axis| self.shape()[axis]).collect();
        let count =
            (0..self.ndim()).filter(|&axis| folded[axis]).map(|axis| self.shape()[axis]).product();
        let layout = Layout(
            kept()
                .map(|axis| AxisLayout {
                    fixed: self.0.layout.0[axis].fixed.clone(),
                    ..AxisLayout::default()
                })
                .collect(),
        );
        match reduction.statistic {
            Any if reduction.skip_nan => {
                return (self.not_equal(0)? & (!self.is_nan())?)?.sum(axes)?.greater(0);
            }
            Any => return self.astype(DType::Bool).sum(axes)?.greater(0),
            All => return self.equal(0)?.sum(axes)?.equal(0),
            Count if self.dtype().is_complex() => return (!self.is_nan())?.sum(axes),
            Count if !self.dtype().is_float() => return Self::full(&shape[..], count as i64),
            _ if self.dtype().is_complex() => return self.reduce_complex(reduction, axes),
            Min | Max | ArgMin | ArgMax if count == 0 => {
                return Err(Error::invalid(format_args!(
                    "cannot take the `{reduction}` of no elements"
                )));
            }
            _ => {}
        }
        let method = Method { reduction, input: self.dtype(), folded: Some(count) };
        let fold = Fold { method, shape: self.shape().into(), folded };
        Ok(Self::new(
            &shape,
            method.output(),
            layout,
            Op::Consume(Arc::new(fold)),
            vec![self.clone()],
        ))
    }

    /// For each pair of a factor and an offset, the sum over `axes` of `x * factor + offset`, in `f64`, leaving out
    /// terms that are NaN. The sums lie along a new first axis, and take one pass over the array together.
    ///
    /// # Errors
    /// If an axis does not exist, or a pair cannot be broadcast to the array's shape.
    pub fn weighted_sums(&self, terms: &[[Self; 2]], axes: impl Into<Axes>) -> Result<Self> {
        let shapes: Vec<&[usize]> = terms.as_flattened().iter().map(Self::shape).collect();
        let mut shape =
            crate::ops::broadcast_shape(&[&shapes[..], &[&vec![1; self.ndim()]]].concat())?;
        let stacked = |side: usize| {
            Self::stack(
                terms
                    .iter()
                    .map(|pair| pair[side].astype(DType::F64).broadcast_to(&shape))
                    .collect::<Result<Vec<_>>>()?,
                0,
            )
        };
        let (factors, offsets) = (stacked(0)?, stacked(1)?);
        // A grain that spans the terms keeps them in one tile, which reads the array once.
        shape.fill(1);
        shape.insert(0, terms.len());
        let mut layout = Layout::free(shape.len());
        layout.0[0].grain = Some(crate::Cuts::whole(terms.len()));
        let together =
            Self::new(&shape, DType::F64, layout, Op::Fill(Default::default()), Vec::new());
        let all = (self.astype(DType::F64) * factors + (offsets + together)?)?;
        all.broadcast_to([&[terms.len()], self.shape()].concat())?
            .nansum(axes.into().of(self)?.iter().map(|axis| axis + 1).collect::<Vec<_>>())
    }

    fn reduce_complex(&self, reduction: Reduction, axes: Axes) -> Result<Self> {
        let whole = if reduction.skip_nan {
            self.is_nan().r#where(num_complex::Complex64::new(f64::NAN, f64::NAN), self)?
        } else {
            self.clone()
        };
        let parts = |reduction: Reduction| {
            Result::Ok((
                whole.real().reduce(reduction, axes.clone())?,
                whole.imag().reduce(reduction, axes.clone())?,
            ))
        };
        match reduction.statistic {
            Statistic::Sum | Statistic::Mean => {
                let (re, im) = parts(reduction)?;
                re.complex(&im)
            }
            Statistic::Var { .. } => parts(reduction).and_then(|(re, im)| re + im),
            Statistic::Std { ddof } => Ok(self
                .reduce_complex(
                    Reduction { statistic: Statistic::Var { ddof }, ..reduction },
                    axes.clone(),
                )?
                .sqrt()),
            _ => Err(Error::invalid(format_args!(
                "cannot take the `{reduction}` of complex numbers"
            ))),
        }
    }
}

macro_rules! reductions {
    ($($name:ident $skipping:ident $statistic:ident $({ $ddof:ident })?;)+) => {
        impl Array {$(
            #[doc = concat!("[Reduces](Self::reduce) `axes` to their [`", stringify!($statistic), "`](Statistic::", stringify!($statistic), ").")]
            ///
            /// # Errors
            /// As for [`reduce`](Self::reduce).
            pub fn $name(&self, axes: impl Into<Axes> $(, $ddof: usize)?) -> Result<Self> {
                self.reduce(Statistic::$statistic $({ $ddof })?, axes)
            }

            #[doc = concat!("Like [`", stringify!($name), "`](Self::", stringify!($name), "), leaving NaN out.")]
            ///
            /// # Errors
            /// As for [`reduce`](Self::reduce).
            pub fn $skipping(&self, axes: impl Into<Axes> $(, $ddof: usize)?) -> Result<Self> {
                self.reduce(Statistic::$statistic $({ $ddof })?.skip_nan(), axes)
            }
        )+}
    };
}

reductions! {
    sum nansum Sum;
    prod nanprod Prod;
    mean nanmean Mean;
    var nanvar Var { ddof };
    std nanstd Std { ddof };
    min nanmin Min;
    max nanmax Max;
    argmin nanargmin ArgMin;
    argmax nanargmax ArgMax;
    any nanany Any;
    all nanall All;
}

impl Array {
    /// How many elements along `axes` are not NaN.
    ///
    /// # Errors
    /// As for [`reduce`](Self::reduce).
    pub fn count(&self, axes: impl Into<Axes>) -> Result<Self> {
        self.reduce(Statistic::Count, axes)
    }
}
