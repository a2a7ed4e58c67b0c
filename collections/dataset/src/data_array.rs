//! One lazy variable, with its coordinates.

use std::borrow::Borrow;
use std::path::Path;

use tidemill_array::{Array, Chunk, DType, Element, Reduction, Save, zarr};
use tidemill_runtime::{Error, Result};

use crate::variable::{Variable, sizes_text};
use crate::{Attr, Attrs, Dataset, DimNames, Labels, Pick, Select};

/// A lazy array whose axes have names, with coordinates along them and attributes. Missing values are
/// NaN, and reductions leave them out. Computing it gives a [`Field`](crate::Field).
#[derive(Clone)]
pub struct DataArray(
    /// It has just one variable.
    pub(crate) Dataset,
);

/// Methods that do what the dataset's of the same name do.
macro_rules! like_dataset {
    ($(fn $name:ident $(<$($T:ident: $bound:path),+>)? ($($argument:ident: $Type:ty),*);)+) => {$(
        #[doc = concat!("As [`Dataset::", stringify!($name), "`].")]
        ///
        /// # Errors
        /// As for that.
        pub fn $name $(<$($T: $bound),+>)? (&self, $($argument: $Type),*) -> Result<Self> {
            self.0.$name($($argument),*).and_then(Self::only)
        }
    )+};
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
        Ok(Self::among(
            Variable::new(name.into(), dims.into_iter().map(Into::into).collect(), data)?,
            &[],
        ))
    }

    /// The coordinate that gives a dimension these labels.
    pub fn from_labels(dim: &str, labels: Labels) -> Self {
        Self::among(Variable::index(dim, labels, Attrs::new()), &[])
    }

    /// Adds a coordinate, or replaces the one of its name.
    ///
    /// # Errors
    /// If it has a dimension that this array lacks, or has another length along it.
    pub fn with_coord(mut self, coord: Self) -> Result<Self> {
        let coord = coord.variable();
        if !coord.sizes().all(|size| self.variable().sizes().any(|own| own == size)) {
            let (theirs, ours) = (sizes_text(coord.sizes()), sizes_text(self.variable().sizes()));
            return Err(Error::invalid(format_args!(
                "the coordinate `{}` {theirs} does not fit {ours}",
                coord.name
            )));
        }
        self.0.coords.retain(|own| own.name != coord.name);
        self.0.coords.push(coord.clone());
        Ok(self)
    }

    /// Sets an attribute.
    #[must_use]
    pub fn with_attr(mut self, name: impl Into<String>, value: impl Into<Attr>) -> Self {
        self.0.variables[0].attrs.insert(name.into(), value.into());
        self
    }

    /// Gives the variable another name.
    #[must_use]
    pub fn with_name(mut self, name: impl Into<String>) -> Self {
        self.0.variables[0].name = name.into();
        self
    }

    /// Other elements, under the same name, coordinates and attributes.
    ///
    /// # Errors
    /// If they have another shape.
    pub fn with_data(&self, data: Array) -> Result<Self> {
        if data.shape() != self.shape() {
            return Err(Error::invalid(format_args!(
                "shape {:?} is not {}",
                data.shape(),
                sizes_text(self.variable().sizes())
            )));
        }
        let mut variable = self.variable().with_data(data);
        variable.text = None;
        Ok(Self::among(variable, &self.0.coords))
    }

    /// The variable's name.
    pub fn name(&self) -> &str {
        &self.variable().name
    }

    /// The name of each axis.
    pub fn dims(&self) -> &[String] {
        &self.variable().dims
    }

    /// The length along each axis.
    pub fn shape(&self) -> &[usize] {
        self.data().shape()
    }

    /// The element type, after decoding.
    pub fn dtype(&self) -> DType {
        self.data().dtype()
    }

    /// The attributes, less those that decoding has used up.
    pub fn attrs(&self) -> &Attrs {
        &self.variable().attrs
    }

    /// The array without its names. For text, it numbers the strings that [`labels`](Self::labels) gives.
    pub fn data(&self) -> &Array {
        self.variable().data()
    }

    /// One of the coordinates, or a part of a time such as `time.month`; [`Dataset::group_by`] lists those.
    ///
    /// # Errors
    /// If there is none of that name.
    pub fn coord(&self, name: &str) -> Result<Self> {
        Ok(Self::among(self.0.key(name)?, &self.0.coords))
    }

    /// Whether its numbers stand for text or for times.
    pub fn holds_labels(&self) -> bool {
        self.variable().text.is_some() || crate::time::is_time(self.attrs())
    }

    /// Its own values as labels, read now. See [`Dataset::labels`].
    ///
    /// # Errors
    /// If they do not fit in memory, or are times that cannot be decoded.
    pub fn labels(&self) -> Result<Labels> {
        self.variable().labels()
    }

    /// As [`Dataset::time_dim`].
    ///
    /// # Errors
    /// As for that.
    pub fn time_dim(&self) -> Result<&str> {
        self.0.time_dim()
    }

    /// As [`Dataset::concat`].
    ///
    /// # Errors
    /// As for that.
    pub fn concat(arrays: impl IntoIterator<Item = impl Borrow<Self>>, dim: &str) -> Result<Self> {
        let arrays: Vec<Self> = arrays.into_iter().map(|array| array.borrow().clone()).collect();
        let renamed = arrays.iter().map(|array| array.clone().with_name(arrays[0].name()).0);
        Dataset::concat(renamed, dim).and_then(Self::only)
    }

    /// As [`Dataset::to_netcdf`].
    ///
    /// # Errors
    /// As for that.
    pub fn to_netcdf(&self, path: impl AsRef<Path>) -> Result<Save> {
        Dataset::from(self.clone()).to_netcdf(path)
    }

    /// As [`Dataset::to_zarr`].
    ///
    /// # Errors
    /// As for that.
    pub fn to_zarr(&self, path: impl AsRef<Path>) -> Result<Save> {
        self.to_zarr_with(path, zarr::Version::V3, zarr::Options::default().compression)
    }

    /// As [`Dataset::to_zarr_with`].
    ///
    /// # Errors
    /// As for that.
    pub fn to_zarr_with(
        &self,
        path: impl AsRef<Path>,
        version: zarr::Version,
        compression: zarr::Compression,
    ) -> Result<Save> {
        Dataset::from(self.clone()).to_zarr_with(path, version, compression)
    }

    /// Applies a function to the lanes of several arrays along a dimension, after broadcasting them by name. It
    /// fills `len` elements, which lie along `new_dim`; with a length of one, the result has no such dimension.
    ///
    /// # Errors
    /// If the arrays do not fit together, or lack the dimension.
    #[track_caller]
    pub fn apply_along<T: Element, U: Element>(
        arrays: &[&Self],
        dim: &str,
        (new_dim, len): (&str, usize),
        function: impl Fn(&[&[T]], &mut [U]) + Send + Sync + 'static,
    ) -> Result<Self> {
        let (mut frame, data) = Self::broadcast(arrays)?;
        let (length, axis) = (frame.0.len(dim)?, frame.variable().axis(dim).unwrap_or_default());
        let (mut made, mut dims) = (
            Array::apply_along_axis_of(&Vec::from_iter(&data), axis as isize, len, function)?,
            frame.dims().to_vec(),
        );
        dims[axis] = new_dim.into();
        if (new_dim, len) != (dim, length) {
            frame.0.coords.retain(|coord| coord.axis(dim).is_none());
            if len == 1 {
                (made, _) = (made.squeeze(axis)?, dims.remove(axis));
            }
        }
        Ok(Self::among(Variable::new(frame.name().into(), dims, made)?, &frame.0.coords))
    }

    like_dataset! {
        fn rename(old: &str, new: &str);
        fn drop(names: impl Into<DimNames>);
        fn chunk<S: AsRef<str>, C: Into<Chunk>>(chunks: impl IntoIterator<Item = (S, C)>);
        fn load();
        fn isel(dim: &str, pick: impl Into<Pick>);
        fn sel(name: &str, select: impl Into<Select>);
        fn sort_by(name: &str);
        fn squeeze();
        fn transpose(dims: impl Into<DimNames>);
        fn merge_expver();
        fn reduce(reduction: impl Into<Reduction>, dims: impl Into<DimNames>);
        fn quantile(share: f64, dims: impl Into<DimNames>);
        fn quantiles(shares: &[f64], dims: impl Into<DimNames>, skip_nan: bool);
        fn median(dims: impl Into<DimNames>);
        fn weighted_mean(weights: &Self, dims: impl Into<DimNames>);
        fn coarsen(reduction: impl Into<Reduction>, windows: &[(&str, usize)], trim: bool);
        fn diff(dim: &str);
        fn cumsum(dim: &str);
        fn shift(dim: &str, by: isize);
        fn interp<L: Into<crate::Label>>(name: &str, labels: impl IntoIterator<Item = L>);
        fn interp_like(name: &str, other: &Self);
    }

    pub(crate) fn dataset(&self) -> &Dataset {
        &self.0
    }

    pub(crate) fn variable(&self) -> &Variable {
        &self.0.variables[0]
    }

    /// `variable`, with those of `coords` that lie along its dimensions.
    pub(crate) fn among(variable: Variable, coords: &[Variable]) -> Self {
        let fits = |coord: &&Variable| coord.dims.iter().all(|dim| variable.dims.contains(dim));
        Self(Dataset {
            coords: coords.iter().filter(fits).cloned().collect(),
            variables: vec![variable],
            ..Dataset::default()
        })
    }

    /// What an operation has left of an array's dataset.
    pub(crate) fn only(mut dataset: Dataset) -> Result<Self> {
        let variable = dataset.variables.pop().ok_or_else(|| {
            Error::invalid("that leaves nothing of the array, which holds text or was dropped")
        })?;
        Ok(Self::among(variable, &dataset.coords))
    }
}
