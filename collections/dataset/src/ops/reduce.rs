//! Reductions along named dimensions.

use std::ops::RangeFull;

use tidemill_array::{Array, DType, Reduction, Statistic};
use tidemill_runtime::{Error, Result};

use crate::variable::Variable;
use crate::{Attrs, DataArray, Dataset, GroupBy, Labels, Rolling};

/// Some names. It converts from one name, a list of names, and `..` for all dimensions.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DimNames(pub(crate) Option<Vec<String>>);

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

impl<S: AsRef<str>> From<Vec<S>> for DimNames {
    fn from(names: Vec<S>) -> Self {
        names[..].into()
    }
}

impl DimNames {
    pub(crate) fn of(self, dataset: &Dataset) -> Result<Vec<String>> {
        let dims = self
            .0
            .unwrap_or_else(|| dataset.sizes().into_iter().map(|(dim, _)| dim.into()).collect());
        dims.iter().try_for_each(|dim| dataset.len(dim).map(drop)).map(|()| dims)
    }
}

impl Variable {
    /// The variable that holds a statistic of this one, with the attributes that are still true.
    pub(super) fn summarised(&self, statistic: Statistic, dims: Vec<String>, data: Array) -> Self {
        let mut made = self.with_dims(dims, data);
        match statistic {
            Statistic::Sum
            | Statistic::Mean
            | Statistic::Std { .. }
            | Statistic::Min
            | Statistic::Max => _ = made.attrs.remove("actual_range"),
            _ => made.attrs.clear(),
        }
        made
    }
}

pub(super) fn shares_index(shares: &[f64]) -> Variable {
    Variable::index("quantile", Labels::Floats(shares.into(), 0.0), Attrs::new())
}

impl Dataset {
    /// Reduces each variable along those of `dims` that it has, given their axes and the dimensions that are left.
    fn fold(
        &self,
        dims: DimNames,
        fold: impl Fn(&Variable, Vec<usize>, Vec<String>) -> Result<Variable>,
    ) -> Result<Self> {
        let dims = dims.of(self)?;
        let axes = |variable: &Variable| {
            dims.iter().filter_map(|dim| variable.axis(dim)).collect::<Vec<_>>()
        };
        let each = |variable: &Variable| match axes(variable) {
            axes if axes.is_empty() && !dims.is_empty() => Some(Ok(variable.clone())),
            axes => variable.text.is_none().then(|| {
                fold(
                    variable,
                    axes,
                    variable.dims.iter().filter(|dim| !dims.contains(dim)).cloned().collect(),
                )
            }),
        };
        let coords = self.coords.iter().filter(|coord| axes(coord).is_empty()).cloned().collect();
        Ok(Self {
            variables: self.variables.iter().filter_map(each).collect::<Result<_>>()?,
            coords,
            ..self.clone()
        })
    }

    /// Reduces along some dimensions, and drops the coordinates that lie along them. The reduction says whether
    /// missing values are left out, and how many others a sum needs.
    ///
    /// # Errors
    /// If a dimension does not exist, and as for [`Array::reduce`].
    pub fn reduce(
        &self,
        reduction: impl Into<Reduction>,
        dims: impl Into<DimNames>,
    ) -> Result<Self> {
        let reduction = reduction.into();
        self.fold(dims.into(), |variable, axes, left| {
            Ok(variable.summarised(
                reduction.statistic,
                left,
                variable.data().reduce(reduction, axes)?,
            ))
        })
    }

    /// Exact [quantiles](Array::quantiles), along a new first dimension `quantile`.
    ///
    /// # Errors
    /// If a dimension does not exist, or a share is not from 0 to 1.
    pub fn quantiles(
        &self,
        shares: &[f64],
        dims: impl Into<DimNames>,
        skip_nan: bool,
    ) -> Result<Self> {
        let mut found = self.fold(dims.into(), |variable, axes, left| {
            let dims = [vec!["quantile".into()], left].concat();
            Ok(variable.summarised(
                Statistic::Mean,
                dims,
                variable.data().quantiles(shares, axes, skip_nan)?,
            ))
        })?;
        found.coords.retain(|coord| coord.name != "quantile" || !coord.dims.is_empty());
        if found.coordinate("quantile").is_ok() {
            return Err(Error::invalid("there is a dimension `quantile` already; rename it"));
        }
        found.coords.push(shares_index(shares));
        Ok(found)
    }

    /// One of the [`quantiles`](Self::quantiles), leaving missing values out.
    ///
    /// # Errors
    /// As for those.
    pub fn quantile(&self, share: f64, dims: impl Into<DimNames>) -> Result<Self> {
        self.fold(dims.into(), |variable, axes, left| {
            Ok(variable.summarised(
                Statistic::Mean,
                left,
                variable.data().nanquantile(share, axes)?,
            ))
        })
    }

    /// The [`quantile`](Self::quantile) at a half.
    ///
    /// # Errors
    /// If a dimension does not exist.
    pub fn median(&self, dims: impl Into<DimNames>) -> Result<Self> {
        self.quantile(0.5, dims)
    }

    /// The mean with weights, such as the cosine of the latitude. A value that is missing, or whose weight is,
    /// counts in neither sum.
    ///
    /// # Errors
    /// If a dimension does not exist, or the weights do not fit a variable that has one of them.
    pub fn weighted_mean(&self, weights: &DataArray, dims: impl Into<DimNames>) -> Result<Self> {
        self.clone().absorb(&Self { variables: Vec::new(), ..weights.0.clone() })?;
        self.fold(dims.into(), |variable, axes, left| {
            if let Some((dim, len)) =
                weights.variable().sizes().find(|size| !variable.sizes().any(|own| own == *size))
            {
                return Err(Error::invalid(format_args!(
                    "the weights have `{dim}` of {len}, which `{}` lacks",
                    variable.name
                )));
            }
            let (weights, zero) =
                (weights.variable().spread_over(&variable.dims)?, Array::zeros([], DType::F64)?);
            let sums = variable
                .data()
                .weighted_sums(&[[weights.clone(), zero.clone()], [zero, weights]], axes)?;
            let mean = (sums.slice_axis(0, 0)? / sums.slice_axis(0, 1)?)?;
            Ok(variable.summarised(
                Statistic::Mean,
                left,
                mean.astype(variable.data().dtype().float_result()),
            ))
        })
    }
}

/// The labels of the bins between `edges`.
pub(super) fn bin_centres(edges: &[f64]) -> Labels {
    Labels::Floats(edges.windows(2).map(|pair| pair[0].midpoint(pair[1])).collect(), 0.0)
}

impl DataArray {
    /// How many values lie in each [bin](Array::histogram), along a dimension that has this array's name and the
    /// bins' centres as labels. The attribute `bin_edges` keeps the edges.
    ///
    /// # Errors
    /// Unless there are two or more edges, and they ascend.
    pub fn histogram(&self, edges: impl IntoIterator<Item = f64>) -> Result<Self> {
        let edges: Vec<f64> = edges.into_iter().collect();
        let counts = Variable::new(
            "count".into(),
            vec![self.name().into()],
            self.data().histogram(edges.iter().copied())?,
        )?;
        let centres = bin_centres(&edges);
        Ok(Self::among(counts, &[Variable::index(self.name(), centres, self.attrs().clone())])
            .with_attr("bin_edges", edges))
    }
}

macro_rules! reductions {
    (@named $($name:ident $statistic:ident $({ $ddof:ident })? $doc:literal;)+) => {$(
        #[doc = concat!($doc, " along `dims`, leaving missing values out.")]
        ///
        /// # Errors
        /// As for [`reduce`](Self::reduce).
        pub fn $name(&self, dims: impl Into<DimNames> $(, $ddof: usize)?) -> Result<Self> {
            self.reduce(Statistic::$statistic $({ $ddof })?.skip_nan(), dims)
        }
    )+};
    (@each $convert:path; $($name:ident $statistic:ident $({ $ddof:ident })? $doc:literal;)+) => {$(
        #[doc = concat!($doc, " of each, leaving missing values out.")]
        ///
        /// # Errors
        /// As for [`reduce`](Self::reduce).
        pub fn $name(&self $(, $ddof: usize)?) -> Result<T> {
            self.reduce($convert(Statistic::$statistic $({ $ddof })?))
        }
    )+};
    ([$($numbers:tt)+] [$($truths:tt)+] [$($places:tt)+]) => {
        impl Dataset { reductions!(@named $($numbers)+ $($truths)+ $($places)+); }
        impl DataArray { reductions!(@named $($numbers)+ $($truths)+ $($places)+); }
        impl<T> GroupBy<T> { reductions!(@each Statistic::skip_nan; $($numbers)+ $($truths)+); }
        impl<T> Rolling<T> { reductions!(@each std::convert::identity; $($numbers)+); }
    };
}

reductions! {
    [
        sum Sum "The sum";
        prod Prod "The product";
        mean Mean "The mean";
        variance Var { ddof } "The variance";
        std Std { ddof } "The standard deviation";
        min Min "The least value";
        max Max "The greatest value";
        count Count "The number of values";
    ]
    [
        any Any "Whether any value is true";
        all All "Whether every value is true";
    ]
    [
        argmin ArgMin "The position of the least value";
        argmax ArgMax "The position of the greatest value";
    ]
}
