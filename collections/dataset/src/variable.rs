//! An array whose axes have names, and lists of such by name.

use std::sync::{Arc, OnceLock};

use tidemill_array::{Array, Values};
use tidemill_runtime::{Error, Result, Runtime};

use crate::{Attrs, Labels, time};

#[derive(Debug, Clone)]
pub(crate) struct Variable {
    pub name: String,
    pub dims: Vec<String>,
    data: Array,
    pub attrs: Attrs,
    /// If it holds text, its elements are positions among these.
    pub text: Option<Arc<[String]>>,
    /// Its elements once they have been read, as a coordinate's are when labels are first needed.
    known: Arc<OnceLock<(Values, Array)>>,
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
        Ok(Self { name, dims, data, attrs: Attrs::new(), text: None, known: Arc::default() })
    }

    /// A variable that holds these labels. Times get units of their own among `attrs`.
    pub fn of_labels(
        name: &str,
        dims: Vec<String>,
        shape: &[usize],
        labels: Labels,
        mut attrs: Attrs,
    ) -> Result<Self> {
        let (values, text): (Values, _) = match labels {
            Labels::Integers(all) => (all.into(), None),
            Labels::Floats(all, _) => (all.into(), None),
            Labels::Times(calendar, ticks) => (time::encode(calendar, &ticks, &mut attrs), None),
            Labels::Text(all) => (Vec::from_iter(0..all.len() as u64).into(), Some(all.into())),
        };
        let values = Values::from_bytes(values.dtype(), shape, &values.bytes())?;
        Ok(Self {
            attrs,
            text,
            ..Self::new(name.into(), dims, Array::zeros(shape, values.dtype())?)?
        }
        .with_values(values))
    }

    /// The labels of a dimension.
    pub fn index(dim: &str, labels: Labels, attrs: Attrs) -> Self {
        Self::of_labels(dim, vec![dim.into()], &[labels.len()], labels, attrs)
            .expect("they are one row")
    }

    pub fn data(&self) -> &Array {
        &self.data
    }

    /// Its elements, without reading them again if they have been read.
    pub fn cached(&self) -> &Array {
        self.known.get().map_or(&self.data, |(_, array)| array)
    }

    pub fn known(&self) -> Option<&Values> {
        self.known.get().map(|(values, _)| values)
    }

    /// Whether both are clones of one variable, and so are equal.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.known, &other.known)
            && self.attrs.get("units") == other.attrs.get("units")
    }

    pub fn with_data(&self, data: Array) -> Self {
        Self { data, known: Arc::default(), ..self.clone() }
    }

    pub fn with_dims(&self, dims: Vec<String>, data: Array) -> Self {
        Self { dims, ..self.with_data(data) }
    }

    pub fn with_attrs(self, attrs: Attrs) -> Self {
        Self { attrs, ..self }
    }

    pub fn with_name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    pub fn with_values(&self, values: Values) -> Self {
        let data = Array::from_ndarray(values.clone());
        Self { known: Arc::new((values, data.clone()).into()), ..self.with_data(data) }
    }

    /// Reads those that have not been read, in one job.
    pub fn load<'a>(variables: impl IntoIterator<Item = &'a Self>) -> Result<()> {
        let unread: Vec<&Self> =
            variables.into_iter().filter(|variable| variable.known().is_none()).collect();
        if unread.is_empty() {
            return Ok(());
        }
        let all = Runtime::current_or_new()?
            .compute(unread.iter().map(|variable| &variable.data).collect::<Vec<_>>())?;
        for (variable, values) in unread.into_iter().zip(all) {
            variable.known.get_or_init(|| (values.clone(), Array::from_ndarray(values)));
        }
        Ok(())
    }

    pub fn labels(&self) -> Result<Labels> {
        let labels = Self::load([self]).and_then(|()| {
            Labels::decode(self.known().expect("just read"), self.text.as_deref(), &self.attrs)
        });
        labels.map_err(|error| {
            error.context(format_args!("cannot read the labels of `{}`", self.name))
        })
    }

    /// How it differs from another coordinate, in words.
    pub fn difference(&self, other: &Self) -> Result<Option<String>> {
        if !self.sizes().eq(other.sizes()) && (self.dims != other.dims || self.dims.len() > 1) {
            return Ok(Some(format!(
                "one has {} and the other {}",
                sizes_text(self.sizes()),
                sizes_text(other.sizes())
            )));
        }
        Ok(if self.is_same(other) { None } else { self.labels()?.difference(&other.labels()?) })
    }

    /// Its elements with an axis for each of `dims`, of length one where it lacks that dimension.
    pub fn spread_over(&self, dims: &[String]) -> Result<Array> {
        let ordered = self
            .cached()
            .transpose(dims.iter().filter_map(|dim| self.axis(dim)).collect::<Vec<_>>())?;
        ordered.reshape(
            dims.iter()
                .map(|dim| self.axis(dim).map_or(1, |axis| self.data.shape()[axis]))
                .collect::<Vec<_>>(),
        )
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

    /// Renames the variable, or one of its dimensions, or both.
    pub fn rename(&mut self, old: &str, new: &str) {
        let names = self.dims.iter_mut().chain([&mut self.name]);
        names.filter(|name| *name == old).for_each(|name| *name = new.into());
    }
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
