//! A computed variable, and the lowering that gives it.

use std::fmt;
use std::sync::Arc;

use tidemill_array::{Array, Values};
use tidemill_runtime::{Collection, Finish, Lazy, Plan, Result};

use crate::variable::{Variable, sizes_text};
use crate::{Attrs, AxisKind, DataArray, Dataset, Labels};

/// A [`DataArray`] in memory.
#[derive(Debug, Clone, PartialEq)]
pub struct Field {
    /// The variable's name.
    pub name: String,
    /// The name of each axis.
    pub dims: Vec<String>,
    /// The elements.
    pub values: Values,
    /// If it holds text, its elements are positions among these.
    pub text: Option<Arc<[String]>>,
    /// The attributes.
    pub attrs: Attrs,
    /// The coordinates, which have none of their own.
    pub coords: Vec<Field>,
}

impl Field {
    /// The coordinate of this name.
    pub fn coord(&self, name: &str) -> Option<&Self> {
        self.coords.iter().find(|coord| coord.name == name)
    }

    /// Whether its numbers stand for text or for times.
    pub fn holds_labels(&self) -> bool {
        self.text.is_some() || crate::time::is_time(&self.attrs)
    }

    /// Its values as what they stand for: numbers, times or text.
    ///
    /// # Errors
    /// If they are times that cannot be decoded.
    pub fn labels(&self) -> Result<Labels> {
        Labels::decode(&self.values, self.text.as_deref(), &self.attrs)
    }

    /// Whether the dimension `dim` looks like one of this kind, by its coordinate or its name.
    pub fn is_axis(&self, dim: &str, kind: AxisKind) -> bool {
        kind.evidence(dim, self.coord(dim).map_or(&Attrs::new(), |coord| &coord.attrs)).is_some()
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = self.dims.iter().map(String::as_str).zip(self.values.shape().iter().copied());
        writeln!(f, "Field `{}` {} {}", self.name, sizes_text(sizes), self.values.dtype())?;
        self.values.fmt(f)
    }
}

impl Variable {
    /// A field that waits for its values, and keeps no hold on the lazy array.
    fn blank(&self) -> Field {
        let Self { name, dims, attrs, text, .. } = self.clone();
        Field { name, dims, values: Vec::<u8>::new().into(), text, attrs, coords: Vec::new() }
    }
}

impl Dataset {
    fn arrays(&self) -> Vec<&Array> {
        self.variables
            .iter()
            .map(Variable::data)
            .chain(self.coords.iter().map(Variable::cached))
            .collect()
    }

    /// Computes its variables and keeps them, spilled if need be, on the current runtime.
    ///
    /// # Errors
    /// As for [`Lazy::compute`].
    pub fn load(&self) -> Result<Self> {
        self.persist()
    }
}

/// Computing it gives a [`Field`] for each variable.
impl Lazy for Dataset {
    type Output = Vec<Field>;

    fn declare(&self, plan: &mut Plan) {
        self.arrays().declare(plan);
    }

    fn lower(&self, plan: &mut Plan) -> Result<Finish<Vec<Field>>> {
        let (finish, blanks, count) = (
            self.arrays().lower(plan)?,
            Vec::from_iter(self.everything().map(Variable::blank)),
            self.variables.len(),
        );
        Ok(Arc::new(move |results| {
            let mut fields: Vec<Field> = blanks
                .iter()
                .zip(finish(results)?)
                .map(|(blank, values)| Field { values, ..blank.clone() })
                .collect();
            let coords = fields.split_off(count);
            for Field { dims, coords: own, .. } in &mut fields {
                own.extend(
                    coords
                        .iter()
                        .filter(|coord| coord.dims.iter().all(|dim| dims.contains(dim)))
                        .cloned(),
                );
            }
            Ok(fields)
        }))
    }
}

impl Collection for Dataset {
    fn declare_persisted(&self, plan: &mut Plan) {
        self.variables.iter().for_each(|variable| variable.data().declare_persisted(plan));
    }

    fn lower_persisted(&self, plan: &mut Plan) -> Result<Finish<Self>> {
        let each = self
            .variables
            .iter()
            .map(|variable| variable.data().lower_persisted(plan))
            .collect::<Result<Vec<_>>>()?;
        // What was read to make the variables must not be kept alive.
        let nothing = Array::from_ndarray(Vec::<u8>::new());
        let blank = Self {
            variables: self
                .variables
                .iter()
                .map(|variable| variable.with_data(nothing.clone()))
                .collect(),
            ..self.clone()
        };
        Ok(Arc::new(move |results| {
            let variables = blank
                .variables
                .iter()
                .zip(&each)
                .map(|(variable, finish)| Ok(variable.with_data(finish(results)?)));
            Ok(Self { variables: variables.collect::<Result<_>>()?, ..blank.clone() })
        }))
    }
}

impl Lazy for DataArray {
    type Output = Field;

    fn declare(&self, plan: &mut Plan) {
        self.0.declare(plan);
    }

    fn lower(&self, plan: &mut Plan) -> Result<Finish<Field>> {
        let finish = self.0.lower(plan)?;
        Ok(Arc::new(move |results| Ok(finish(results)?.remove(0))))
    }
}

impl Collection for DataArray {
    fn declare_persisted(&self, plan: &mut Plan) {
        self.0.declare_persisted(plan);
    }

    fn lower_persisted(&self, plan: &mut Plan) -> Result<Finish<Self>> {
        let finish = self.0.lower_persisted(plan)?;
        Ok(Arc::new(move |results| finish(results).map(Self)))
    }
}
