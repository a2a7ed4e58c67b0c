//! One lazy variable, with its coordinates.

use std::fmt;
use std::ops::RangeFull;

use tidemill_array::{Array, DType, Index, Reduction, Statistic};
use tidemill_runtime::{Error, Result};

use crate::variable::{self, Variable, sizes_text, unknown};
use crate::{Attr, Attrs, AxisKind};

/// Some dimensions by name. It converts from one name, a list of names, and `..` for all.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DimNames(Option<Vec<String>>);

impl From<RangeFull> for DimNames {
    fn from(_: RangeFull) -> Self {
        Self(None)
    }
}

impl From<&str> for DimNames {
    fn from(name: &str) -> Self {
        [name].into()
    }
}

impl From<&String> for DimNames {
    fn from(name: &String) -> Self {
        [name].into()
    }
}

impl<S: AsRef<str>> From<&[S]> for DimNames {
    fn from(names: &[S]) -> Self {
        Self(Some(names.iter().map(|name| name.as_ref().into()).collect()))
    }
}

impl<S: AsRef<str>, const N: usize> From<[S; N]> for DimNames {
    fn from(names: [S; N]) -> Self {
        names[..].into()
    }
}

/// A lazy array whose axes have names, with coordinates along them and attributes. Missing values are
/// NaN, and reductions leave them out. Computing it gives a [`Field`](crate::Field).
#[derive(Clone)]
pub struct DataArray {
    pub(crate) variable: Variable,
    pub(crate) coords: Vec<Variable>,
}

impl DataArray {
    /// Names an array and its axes.
    ///
    /// # Errors
    /// Unless there is one different name for each axis.
    pub fn new<S: Into<String>>(
        name: impl Into<String>,
        dims: impl IntoIterator<Item = S>,
        data: Array,
    ) -> Result<Self> {
        let variable =
            Variable::new(name.into(), dims.into_iter().map(Into::into).collect(), data)?;
        Ok(Self { variable, coords: Vec::new() })
    }

    /// Adds a coordinate, or replaces the one of its name.
    ///
    /// # Errors
    /// If it has a dimension that this array lacks, or has another length along it.
    pub fn with_coord(mut self, coord: Self) -> Result<Self> {
        let coord = coord.variable;
        if !coord.sizes().all(|size| self.variable.sizes().any(|own| own == size)) {
            let (theirs, ours) = (sizes_text(coord.sizes()), sizes_text(self.variable.sizes()));
            return Err(Error::invalid(format_args!(
                "the coordinate `{}` {theirs} does not fit {ours}",
                coord.name
            )));
        }
        self.coords.retain(|own| own.name != coord.name);
        self.coords.push(coord);
        Ok(self)
    }

    /// Sets an attribute.
    #[must_use]
    pub fn with_attr(mut self, name: impl Into<String>, value: impl Into<Attr>) -> Self {
        self.variable.attrs.insert(name.into(), value.into());
        self
    }

    /// The variable's name.
    pub fn name(&self) -> &str {
        &self.variable.name
    }

    /// The name of each axis.
    pub fn dims(&self) -> &[String] {
        &self.variable.dims
    }

    /// The length along each axis.
    pub fn shape(&self) -> &[usize] {
        self.variable.data.shape()
    }

    /// The element type, after decoding.
    pub fn dtype(&self) -> DType {
        self.variable.data.dtype()
    }

    /// The attributes, less those that decoding has used up.
    pub fn attrs(&self) -> &Attrs {
        &self.variable.attrs
    }

    /// The array without its names.
    pub fn data(&self) -> &Array {
        &self.variable.data
    }

    /// One of the coordinates.
    ///
    /// # Errors
    /// If there is none of that name.
    pub fn coord(&self, name: &str) -> Result<Self> {
        let found = self.coords.iter().find(|coord| coord.name == name);
        let found = found.ok_or_else(|| {
            unknown("coordinate", name, self.coords.iter().map(|coord| &*coord.name))
        })?;
        Ok(Self::among(found.clone(), &self.coords))
    }

    /// The dimension that is time, found by its coordinate's CF attributes, and else by its name.
    ///
    /// # Errors
    /// If no dimension is time, or two are equally likely to be.
    pub fn time_dim(&self) -> Result<&str> {
        let evidence = |dim: &String| {
            let along = self.coords.iter().filter(|coord| coord.dims == [dim.as_str()]);
            let each = along.map(|coord| {
                (AxisKind::Time.evidence(&coord.name, &coord.attrs), coord.is_index())
            });
            each.chain([(AxisKind::Time.evidence(dim, &Attrs::new()), false)])
                .max()
                .filter(|(rank, _)| rank.is_some())
        };
        let best = self.dims().iter().filter_map(evidence).max();
        let (name, dims) = (self.name(), sizes_text(self.variable.sizes()));
        match self
            .dims()
            .iter()
            .filter(|dim| best.is_some() && evidence(dim) == best)
            .collect::<Vec<_>>()[..]
        {
            [dim] => Ok(dim),
            [] => Err(Error::invalid(format_args!("`{name}` {dims} has no time axis"))),
            _ => Err(Error::invalid(format_args!(
                "`{name}` {dims} has several time axes; name the one you mean"
            ))),
        }
    }

    /// Selects by position along one dimension. Only what is selected is read.
    ///
    /// # Errors
    /// If there is no such dimension or position.
    pub fn isel(&self, dim: &str, index: impl Into<Index>) -> Result<Self> {
        let index = index.into();
        self.axis(dim)?;
        let coords = self.coords.iter().map(|coord| coord.isel(dim, index));
        Ok(Self {
            variable: self.variable.isel(dim, index)?,
            coords: coords.collect::<Result<_>>()?,
        })
    }

    /// Reduces along some dimensions, and drops the coordinates that lie along them.
    ///
    /// # Errors
    /// If a dimension does not exist, and as for [`Array::reduce`].
    pub fn reduce(
        &self,
        reduction: impl Into<Reduction>,
        dims: impl Into<DimNames>,
    ) -> Result<Self> {
        let reduced = dims.into().0.unwrap_or_else(|| self.dims().into());
        let axes = reduced.iter().map(|dim| self.axis(dim)).collect::<Result<Vec<_>>>()?;
        let dims = self.dims().iter().filter(|dim| !reduced.contains(dim)).cloned().collect();
        let variable =
            Variable { dims, data: self.data().reduce(reduction, axes)?, ..self.variable.clone() };
        Ok(Self::among(variable, &self.coords))
    }

    /// `variable`, with those of `coords` that lie along its dimensions.
    pub(crate) fn among(variable: Variable, coords: &[Variable]) -> Self {
        let fits = |coord: &&Variable| coord.dims.iter().all(|dim| variable.dims.contains(dim));
        Self { coords: coords.iter().filter(fits).cloned().collect(), variable }
    }

    fn axis(&self, dim: &str) -> Result<usize> {
        self.variable
            .axis(dim)
            .ok_or_else(|| unknown("dimension", dim, self.dims().iter().map(String::as_str)))
    }
}

macro_rules! reductions {
    ($($name:ident $statistic:ident $doc:literal;)+) => {
        impl DataArray {$(
            #[doc = concat!("The ", $doc, " along `dims`, leaving missing values out.")]
            ///
            /// # Errors
            /// As for [`reduce`](Self::reduce).
            pub fn $name(&self, dims: impl Into<DimNames>) -> Result<Self> {
                self.reduce(Statistic::$statistic.skip_nan(), dims)
            }
        )+}
    };
}

reductions! {
    sum Sum "sum";
    mean Mean "mean";
    min Min "least value";
    max Max "greatest value";
    count Count "number of values";
}

impl fmt::Display for DataArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "DataArray `{}` {}\n{}",
            self.name(),
            sizes_text(self.variable.sizes()),
            self.data()
        )?;
        variable::list(f, "Coordinates", &self.coords)
    }
}

impl fmt::Debug for DataArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
