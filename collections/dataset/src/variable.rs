//! An array whose axes have names, and lists of such by name.

use std::fmt;

use tidemill_array::{Array, Index};
use tidemill_runtime::spill::Bytes;
use tidemill_runtime::{Error, Result};

use crate::Attrs;

#[derive(Debug, Clone)]
pub(crate) struct Variable {
    pub name: String,
    pub dims: Vec<String>,
    pub data: Array,
    pub attrs: Attrs,
}

impl Variable {
    pub fn new(name: String, dims: Vec<String>, data: Array) -> Result<Self> {
        let repeats = (0..dims.len()).any(|at| dims[..at].contains(&dims[at]));
        if dims.len() != data.ndim() || repeats {
            let shape = data.shape();
            return Err(Error::invalid(format_args!(
                "`{name}` has shape {shape:?}, which {dims:?} do not name one by one"
            )));
        }
        Ok(Self { name, dims, data, attrs: Attrs::new() })
    }

    pub fn axis(&self, dim: &str) -> Option<usize> {
        self.dims.iter().position(|own| own == dim)
    }

    pub fn sizes(&self) -> impl Iterator<Item = (&str, usize)> {
        self.dims.iter().map(String::as_str).zip(self.data.shape().iter().copied())
    }

    /// Whether it labels the dimension of its own name.
    pub fn is_index(&self) -> bool {
        self.dims == [self.name.as_str()]
    }

    /// Selects along `dim`, if the variable has it.
    pub fn isel(&self, dim: &str, index: Index) -> Result<Self> {
        let Some(axis) = self.axis(dim) else { return Ok(self.clone()) };
        let data = self.data.slice_axis(axis as isize, index);
        let data =
            data.map_err(|error| error.context(format_args!("cannot select along `{dim}`")))?;
        let mut dims = self.dims.clone();
        match index {
            Index::At(_) => _ = dims.remove(axis),
            Index::Slice { .. } => {}
            Index::NewAxis => return Err(Error::invalid("a new dimension needs a name")),
        }
        Ok(Self { dims, data, ..self.clone() })
    }

    /// Renames the variable, or one of its dimensions, or both.
    pub fn rename(&mut self, old: &str, new: &str) {
        let names = self.dims.iter_mut().chain([&mut self.name]);
        names.filter(|name| *name == old).for_each(|name| *name = new.into());
    }
}

/// Writes a titled table of variables, a line each.
pub(crate) fn list(f: &mut fmt::Formatter<'_>, title: &str, variables: &[Variable]) -> fmt::Result {
    if !variables.is_empty() {
        write!(f, "\n{title}:")?;
    }
    let width = variables.iter().map(|variable| variable.name.chars().count()).max().unwrap_or(0);
    variables.iter().try_for_each(|variable| {
        let Variable { name, dims, data, attrs } = variable;
        let mark = if variable.is_index() { '*' } else { ' ' };
        write!(
            f,
            "\n  {mark} {name:width$}  ({}) {} {}",
            dims.join(", "),
            data.dtype(),
            Bytes(data.nbytes())
        )?;
        attrs.get("units").map_or(Ok(()), |units| write!(f, ", in {units}"))
    })
}

/// Dimensions with their lengths, as `(time: 24, lat: 5)`.
pub(crate) fn sizes_text<'a>(sizes: impl IntoIterator<Item = (&'a str, usize)>) -> String {
    let each: Vec<_> = sizes.into_iter().map(|(dim, len)| format!("{dim}: {len}")).collect();
    format!("({})", each.join(", "))
}

/// The error for a `name` that is not among the `known` ones.
pub(crate) fn unknown<'a>(
    what: &str,
    name: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> Error {
    let known: Vec<_> = known.into_iter().map(|name| format!("`{name}`")).collect();
    let known = if known.is_empty() { "none".into() } else { known.join(", ") };
    Error::invalid(format_args!("there is no {what} `{name}`; there are {known}"))
}
