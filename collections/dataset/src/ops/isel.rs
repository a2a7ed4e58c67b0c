//! Selection by position, and the order of dimensions.

use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use tidemill_array::{Index, Values};
use tidemill_runtime::{Error, Result};

use crate::variable::Variable;
use crate::{Dataset, DimNames};

/// Positions along a dimension. It converts from a number, any range, an [`Index`] and a list of numbers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Pick {
    /// One position, which takes the dimension away, or evenly spaced ones.
    Index(Index),
    /// Any positions. Negative ones count from the end.
    List(Vec<isize>),
}

macro_rules! picks_from {
    (@index $($From:ty),+) => {$(impl From<$From> for Pick { fn from(index: $From) -> Self { Self::Index(index.into()) } })+};
    ($($T:ty),+) => {$(
        picks_from!(@index $T, Range<$T>, RangeFrom<$T>, RangeTo<$T>, RangeInclusive<$T>, RangeToInclusive<$T>);

        impl From<Vec<$T>> for Pick {
            fn from(list: Vec<$T>) -> Self {
                Self::List(list.into_iter().map(|at| at.try_into().unwrap_or(isize::MAX)).collect())
            }
        }

        impl<const N: usize> From<[$T; N]> for Pick {
            fn from(list: [$T; N]) -> Self { Vec::from(list).into() }
        }
    )+};
}

picks_from!(i32, isize, usize);
picks_from!(@index Index, RangeFull);

impl Variable {
    /// Selects along `dim`, if the variable has it.
    pub(crate) fn isel(&self, dim: &str, pick: &Pick) -> Result<Self> {
        let Some(axis) = self.axis(dim) else { return Ok(self.clone()) };
        let data = match pick {
            Pick::Index(Index::NewAxis) => Err(Error::invalid("a new dimension needs a name")),
            Pick::Index(index) => self.data().slice_axis(axis as isize, *index),
            Pick::List(list) => self.data().take(list.iter().copied(), axis as isize),
        };
        let data =
            data.map_err(|error| error.context(format_args!("cannot select along `{dim}`")))?;
        let picked = self.with_dims(
            self.dims
                .iter()
                .filter(|own| *own != dim || data.ndim() == self.dims.len())
                .cloned()
                .collect(),
            data,
        );
        let Some(known) = self.known().filter(|_| self.dims.len() == 1) else { return Ok(picked) };
        // Labels that have been read stay so.
        let (bytes, size, len) = (known.bytes(), known.dtype().size(), known.shape()[0]);
        let positions = match pick {
            Pick::Index(index) => index.positions(len),
            Pick::List(list) => {
                list.iter().map(|at| at.rem_euclid(len as isize) as usize).collect()
            }
        };
        let bytes: Vec<u8> =
            positions.into_iter().flat_map(|at| &bytes[at * size..][..size]).copied().collect();
        Ok(picked.with_values(Values::from_bytes(known.dtype(), picked.data().shape(), &bytes)?))
    }
}

impl Dataset {
    fn each(&self, change: impl Fn(&Variable) -> Result<Variable>) -> Result<Self> {
        let change = |variables: &[Variable]| variables.iter().map(&change).collect::<Result<_>>();
        Ok(Self {
            variables: change(&self.variables)?,
            coords: change(&self.coords)?,
            ..self.clone()
        })
    }

    /// Selects by position along one dimension. Only what is selected is read.
    ///
    /// # Errors
    /// If there is no such dimension or position.
    pub fn isel(&self, dim: &str, pick: impl Into<Pick>) -> Result<Self> {
        let pick = pick.into();
        self.len(dim).and_then(|_| self.each(|variable| variable.isel(dim, &pick)))
    }

    /// Puts a dimension in the ascending order of a coordinate along it. Labels that are NaN come last.
    ///
    /// # Errors
    /// If there is no such coordinate.
    pub fn sort_by(&self, name: &str) -> Result<Self> {
        let (dim, labels) =
            self.row(name).and_then(|coord| Ok((&coord.dims[0], coord.labels()?)))?;
        let nans = labels
            .numbers()
            .into_iter()
            .flatten()
            .enumerate()
            .filter(|(_, x)| x.is_nan())
            .map(|(at, _)| at);
        self.isel(dim, labels.order().into_iter().chain(nans).collect::<Vec<_>>())
    }

    /// Takes away the dimensions of length one.
    ///
    /// # Errors
    /// Never.
    pub fn squeeze(&self) -> Result<Self> {
        self.sizes()
            .into_iter()
            .filter(|(_, len)| *len == 1)
            .try_fold(self.clone(), |rest, (dim, _)| rest.isel(dim, 0))
    }

    /// Puts these dimensions first, in this order. `..` reverses them all.
    ///
    /// # Errors
    /// If one does not exist.
    pub fn transpose(&self, dims: impl Into<DimNames>) -> Result<Self> {
        let first = match dims.into() {
            DimNames(None) => self.sizes().into_iter().rev().map(|(dim, _)| dim.into()).collect(),
            dims => dims.of(self)?,
        };
        self.each(|variable| {
            let mut dims = variable.dims.clone();
            dims.sort_by_key(|dim| {
                first.iter().position(|known| known == dim).unwrap_or(usize::MAX)
            });
            Ok(if dims == variable.dims {
                variable.clone()
            } else {
                variable.with_dims(dims.clone(), variable.spread_over(&dims)?)
            })
        })
    }
}
