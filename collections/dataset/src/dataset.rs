//! Variables that share dimensions and coordinates.

use std::fmt;
use std::path::Path;

use tidemill_array::{Index, Save};
use tidemill_runtime::{Error, Result};

use crate::variable::{self, Variable, sizes_text, unknown};
use crate::{Attr, Attrs, DataArray, cf, netcdf};

/// Lazy variables that share dimensions and coordinates, as in a NetCDF file.
#[derive(Clone, Default)]
pub struct Dataset {
    pub(crate) variables: Vec<Variable>,
    pub(crate) coords: Vec<Variable>,
    /// Variables that cannot be read, and why. They do not stop the rest of their file.
    pub(crate) unreadable: Vec<(String, Error)>,
    pub(crate) attrs: Attrs,
}

impl Dataset {
    /// Opens a NetCDF file: classic, 64-bit offset, CDF-5 or NetCDF-4. Only its metadata is read.
    /// Packed numbers are unpacked, and missing ones become NaN.
    ///
    /// # Errors
    /// If the file is missing, truncated, damaged, or of another format.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        netcdf::open(path.as_ref()).map(Self::decoded)
    }

    /// Decodes the variables as they were stored, and finds the coordinates among them.
    fn decoded(mut self) -> Self {
        let named = |variable: &mut Variable| variable.attrs.remove("coordinates");
        let lists: Vec<Attr> = self
            .variables
            .iter_mut()
            .filter_map(named)
            .chain(self.attrs.remove("coordinates"))
            .collect();
        let auxiliary: Vec<&str> =
            lists.iter().filter_map(Attr::text).flat_map(str::split_whitespace).collect();
        for mut variable in std::mem::take(&mut self.variables) {
            let is_index = variable.is_index();
            match cf::decode(variable.data, &mut variable.attrs, is_index) {
                Ok(data) if is_index || auxiliary.contains(&&*variable.name) => {
                    self.coords.push(Variable { data, ..variable })
                }
                Ok(data) => self.variables.push(Variable { data, ..variable }),
                Err(error) => self.unreadable.push((variable.name, error)),
            }
        }
        self
    }

    /// A variable or a coordinate, with the coordinates that lie along its dimensions.
    ///
    /// # Errors
    /// If there is none of that name; the error lists those there are. Also if it cannot be read.
    pub fn var(&self, name: &str) -> Result<DataArray> {
        if let Some(found) = self.all().find(|variable| variable.name == name) {
            return Ok(DataArray::among(found.clone(), &self.coords));
        }
        Err(match self.unreadable.iter().find(|(other, _)| other == name) {
            Some((_, why)) => why.clone().context(format_args!("cannot read `{name}`")),
            None => unknown("variable", name, self.all().map(|variable| &*variable.name)),
        })
    }

    /// The names of the variables that are not coordinates.
    pub fn data_vars(&self) -> impl Iterator<Item = &str> {
        self.variables.iter().map(|variable| &*variable.name)
    }

    /// Each dimension with its length.
    pub fn sizes(&self) -> Vec<(&str, usize)> {
        let mut sizes = Vec::new();
        for size in self.all().flat_map(Variable::sizes) {
            sizes.extend((!sizes.contains(&size)).then_some(size));
        }
        sizes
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
            .filter(|dim| self.all().all(|v| v.name != *dim));
        let names: Vec<&str> = self.all().map(|variable| &*variable.name).chain(dims).collect();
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

    /// Selects by position along one dimension, in every variable that has it.
    ///
    /// # Errors
    /// If there is no such dimension or position.
    pub fn isel(&self, dim: &str, index: impl Into<Index>) -> Result<Self> {
        let (index, sizes) = (index.into(), self.sizes());
        if sizes.iter().all(|(known, _)| *known != dim) {
            return Err(unknown("dimension", dim, sizes.iter().map(|(known, _)| *known)));
        }
        let select = |variables: &[Variable]| {
            variables.iter().map(|variable| variable.isel(dim, index)).collect::<Result<_>>()
        };
        Ok(Self {
            variables: select(&self.variables)?,
            coords: select(&self.coords)?,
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

    pub(crate) fn all(&self) -> impl Iterator<Item = &Variable> {
        self.variables.iter().chain(&self.coords)
    }
}

impl From<DataArray> for Dataset {
    fn from(DataArray { variable, coords }: DataArray) -> Self {
        let is_coord = coords.iter().any(|coord| coord.name == variable.name);
        Self {
            variables: Vec::from_iter((!is_coord).then_some(variable)),
            coords,
            ..Self::default()
        }
    }
}

impl fmt::Display for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Dataset {}", sizes_text(self.sizes()))?;
        variable::list(f, "Coordinates", &self.coords)?;
        variable::list(f, "Data variables", &self.variables)?;
        self.unreadable
            .iter()
            .try_for_each(|(name, why)| write!(f, "\nNot readable: {name}, since {why}"))
    }
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
