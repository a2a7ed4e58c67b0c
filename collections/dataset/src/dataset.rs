//! Variables that share dimensions and coordinates.

use std::path::Path;

use tidemill_array::{Chunk, Save};
use tidemill_runtime::{Error, Result};

use crate::variable::{Variable, sizes_text, unknown};
use crate::{Attr, Attrs, AxisKind, DataArray, DimNames, Labels, netcdf};

/// Lazy variables that share dimensions and coordinates, as in a NetCDF file.
#[derive(Clone, Default)]
pub struct Dataset {
    pub(crate) variables: Vec<Variable>,
    pub(crate) coords: Vec<Variable>,
    /// Variables that cannot be read, and why. They do not stop the rest of their file.
    pub(crate) unreadable: Vec<(String, Error)>,
    pub(crate) attrs: Attrs,
    pub(crate) warnings: Vec<String>,
    pub(crate) groups: Vec<String>,
}

impl Dataset {
    /// A variable or a coordinate, with the coordinates that lie along its dimensions.
    ///
    /// # Errors
    /// If there is none of that name; the error lists those there are. Also if it cannot be read.
    pub fn var(&self, name: &str) -> Result<DataArray> {
        if let Some(found) = self.everything().find(|variable| variable.name == name) {
            return Ok(DataArray::among(found.clone(), &self.coords));
        }
        Err(match self.unreadable.iter().find(|(other, _)| other == name) {
            Some((_, why)) => why.clone().context(format_args!("cannot read `{name}`")),
            None => unknown("variable", name, self.everything().map(|variable| &*variable.name)),
        })
    }

    /// The names of the variables that are not coordinates.
    pub fn data_vars(&self) -> impl Iterator<Item = &str> {
        self.variables.iter().map(|variable| &*variable.name)
    }

    /// Each dimension with its length.
    pub fn sizes(&self) -> Vec<(&str, usize)> {
        let mut sizes = Vec::new();
        for size in self.everything().flat_map(Variable::sizes) {
            sizes.extend((!sizes.contains(&size)).then_some(size));
        }
        sizes
    }

    /// The names of the coordinates.
    pub fn coords(&self) -> impl Iterator<Item = &str> {
        self.coords.iter().map(|coord| &*coord.name)
    }

    /// The names of the groups inside the one that was [opened](crate::OpenOptions::group).
    pub fn groups(&self) -> &[String] {
        &self.groups
    }

    /// The variables that cannot be read, and why.
    pub fn unreadable(&self) -> impl Iterator<Item = (&str, &Error)> {
        self.unreadable.iter().map(|(name, why)| (&**name, why))
    }

    /// What was odd about its files, such as a gap in their times.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Sets one of the dataset's own attributes.
    #[must_use]
    pub fn with_attr(mut self, name: impl Into<String>, value: impl Into<Attr>) -> Self {
        self.attrs.insert(name.into(), value.into());
        self
    }

    /// The dataset's own attributes.
    pub fn attrs(&self) -> &Attrs {
        &self.attrs
    }

    /// Renames a variable, a coordinate or a dimension.
    ///
    /// # Errors
    /// If nothing has the old name, or something has the new one.
    pub fn rename(&self, old: &str, new: &str) -> Result<Self> {
        let dims = self
            .sizes()
            .into_iter()
            .map(|(dim, _)| dim)
            .filter(|dim| self.everything().all(|v| v.name != *dim));
        let names: Vec<&str> =
            self.everything().map(|variable| &*variable.name).chain(dims).collect();
        if !names.contains(&old) {
            return Err(unknown("variable or dimension", old, names));
        }
        if old != new && names.contains(&new) {
            return Err(Error::invalid(format_args!(
                "cannot rename `{old}` to `{new}`, which exists already"
            )));
        }
        let mut renamed = self.clone();
        renamed
            .variables
            .iter_mut()
            .chain(&mut renamed.coords)
            .for_each(|variable| variable.rename(old, new));
        Ok(renamed)
    }

    /// Leaves out variables or coordinates.
    ///
    /// # Errors
    /// If one does not exist.
    pub fn drop(&self, names: impl Into<DimNames>) -> Result<Self> {
        let (names, mut rest) = (names.into().0.unwrap_or_default(), self.clone());
        let known = || {
            self.everything()
                .map(|variable| &*variable.name)
                .chain(self.unreadable.iter().map(|(name, _)| &**name))
        };
        if let Some(name) = names.iter().find(|name| !known().any(|known| known == *name)) {
            return Err(unknown("variable", name, known()));
        }
        [&mut rest.variables, &mut rest.coords]
            .into_iter()
            .for_each(|all| all.retain(|variable| !names.contains(&variable.name)));
        rest.unreadable.retain(|(name, _)| !names.contains(name));
        Ok(rest)
    }

    /// Adds a variable with its coordinates, or replaces the variable or the coordinate of that name.
    ///
    /// # Errors
    /// If its lengths or its labels differ from the dataset's.
    pub fn assign(&self, name: &str, array: &DataArray) -> Result<Self> {
        let (variable, mut rest) = (
            array.variable().clone().with_name(name),
            self.drop(name).unwrap_or_else(|_| self.clone()),
        );
        let mut new = Self {
            coords: array.0.coords.iter().filter(|coord| coord.name != name).cloned().collect(),
            ..Self::default()
        };
        let is_coord = variable.is_index() || self.coords().any(|coord| coord == name);
        if is_coord { &mut new.coords } else { &mut new.variables }.push(variable);
        rest.absorb(&new).map_err(|error| error.context(format_args!("cannot assign `{name}`")))?;
        Ok(rest)
    }

    /// The dataset with a function of each variable in its place.
    ///
    /// # Errors
    /// What the function returns, and if its results do not fit together.
    pub fn map(&self, function: impl Fn(&DataArray) -> Result<DataArray>) -> Result<Self> {
        let empty = Self { attrs: self.attrs.clone(), ..Self::default() };
        self.data_vars().try_fold(empty, |all, name| all.assign(name, &function(&self.var(name)?)?))
    }

    /// The values of a coordinate. They are read now, and once, on the current runtime if there is one.
    ///
    /// # Errors
    /// If there is no such coordinate, or its times cannot be decoded.
    pub fn labels(&self, name: &str) -> Result<Labels> {
        self.coordinate(name)?.labels()
    }

    /// Fixes the chunks along some dimensions: a length, or -1 for the whole. The others become automatic.
    ///
    /// # Errors
    /// If a dimension does not exist, or its chunks do not fit it.
    pub fn chunk<S: AsRef<str>, C: Into<Chunk>>(
        &self,
        chunks: impl IntoIterator<Item = (S, C)>,
    ) -> Result<Self> {
        let chunks: Vec<(S, Chunk)> =
            chunks.into_iter().map(|(dim, chunk)| (dim, chunk.into())).collect();
        chunks.iter().try_for_each(|(dim, _)| self.len(dim.as_ref()).map(drop))?;
        let of = |dim: &String| {
            chunks
                .iter()
                .find(|(known, _)| known.as_ref() == dim)
                .map_or(Chunk::Auto, |(_, chunk)| chunk.clone())
        };
        let cut = |variable: &Variable| {
            Ok(variable.with_data(
                variable.data().rechunk(&variable.dims.iter().map(of).collect::<Vec<_>>()[..])?,
            ))
        };
        Ok(Self {
            variables: self.variables.iter().map(cut).collect::<Result<_>>()?,
            ..self.clone()
        })
    }

    /// The dimension that is time, found by its coordinate's CF attributes, and else by its name.
    ///
    /// # Errors
    /// If no dimension is time, or two are equally likely to be.
    pub fn time_dim(&self) -> Result<&str> {
        let evidence = |dim: &str| {
            let along = self.coords.iter().filter(|coord| coord.dims == [dim]);
            let each = along.map(|coord| {
                (AxisKind::Time.evidence(&coord.name, &coord.attrs), coord.is_index())
            });
            each.chain([(AxisKind::Time.evidence(dim, &Attrs::new()), false)])
                .max()
                .filter(|(rank, _)| rank.is_some())
        };
        let (sizes, dims) = (self.sizes(), sizes_text(self.sizes()));
        let best = sizes.iter().filter_map(|(dim, _)| evidence(dim)).max();
        match sizes
            .into_iter()
            .filter(|(dim, _)| best.is_some() && evidence(dim) == best)
            .collect::<Vec<_>>()[..]
        {
            [(dim, _)] => Ok(dim),
            [] => Err(Error::invalid(format_args!("there is no time axis among {dims}"))),
            _ => Err(Error::invalid(format_args!(
                "there are several time axes among {dims}; name the one you mean"
            ))),
        }
    }

    /// The length of a dimension.
    pub(crate) fn len(&self, dim: &str) -> Result<usize> {
        let found = self.everything().flat_map(Variable::sizes).find(|(known, _)| *known == dim);
        found
            .map(|(_, len)| len)
            .ok_or_else(|| unknown("dimension", dim, self.sizes().into_iter().map(|(dim, _)| dim)))
    }

    pub(crate) fn coordinate(&self, name: &str) -> Result<&Variable> {
        self.coords
            .iter()
            .find(|coord| coord.name == name)
            .ok_or_else(|| unknown("coordinate", name, self.coords()))
    }

    /// A coordinate that lies along one dimension.
    pub(crate) fn row(&self, name: &str) -> Result<&Variable> {
        let coord = self.coordinate(name)?;
        if coord.dims.len() == 1 {
            Ok(coord)
        } else {
            Err(Error::invalid(format_args!(
                "`{name}` has {}, and not one dimension",
                sizes_text(coord.sizes())
            )))
        }
    }

    /// Changes the numbers along `dim`. Text and coordinates that lie along it are left out, and `index` is added.
    pub(crate) fn along(
        &self,
        dim: &str,
        index: Option<Variable>,
        change: impl Fn(&Variable, isize) -> Result<Variable>,
    ) -> Result<Self> {
        self.len(dim)?;
        let each = |variable: &Variable| match variable.axis(dim) {
            None => Some(Ok(variable.clone())),
            Some(axis) => variable.text.is_none().then(|| change(variable, axis as isize)),
        };
        let is_kept = |coord: &&Variable| {
            coord.axis(dim).is_none() && index.as_ref().is_none_or(|index| index.name != coord.name)
        };
        let coords = self.coords.iter().filter(is_kept).chain(&index).cloned().collect();
        Ok(Self {
            variables: self.variables.iter().filter_map(each).collect::<Result<_>>()?,
            coords,
            ..self.clone()
        })
    }

    /// The lazy writing of the dataset to an uncompressed NetCDF file, in bounded memory. The form
    /// is 64-bit offset, or CDF-5 if types or sizes call for it.
    ///
    /// # Errors
    /// If a name, a type or an empty dimension cannot be written in those forms.
    pub fn to_netcdf(&self, path: impl AsRef<Path>) -> Result<Save> {
        netcdf::save(self, path.as_ref())
    }

    pub(crate) fn everything(&self) -> impl Iterator<Item = &Variable> {
        self.variables.iter().chain(&self.coords)
    }
}

impl From<DataArray> for Dataset {
    fn from(DataArray(mut dataset): DataArray) -> Self {
        dataset
            .variables
            .retain(|variable| dataset.coords.iter().all(|coord| coord.name != variable.name));
        dataset
    }
}
