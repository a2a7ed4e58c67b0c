//! A computed variable, and the lowering that gives it.

use std::fmt;
use std::sync::Arc;

use tidemill_array::{Array, Values};
use tidemill_runtime::{Collection, Finish, Lazy, Plan, Result};

use crate::variable::{Variable, sizes_text};
use crate::{Attrs, AxisKind, DataArray};

/// A [`DataArray`] in memory.
#[derive(Debug, Clone, PartialEq)]
pub struct Field {
    /// The variable's name.
    pub name: String,
    /// The name of each axis.
    pub dims: Vec<String>,
    /// The elements.
    pub values: Values,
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
    fn labels(&self) -> Field {
        let Self { name, dims, attrs, .. } = self.clone();
        Field { name, dims, values: Vec::<u8>::new().into(), attrs, coords: Vec::new() }
    }
}

impl DataArray {
    fn arrays(&self) -> (&Array, Vec<&Array>) {
        (self.data(), self.coords.iter().map(|coord| &coord.data).collect())
    }
}

impl Lazy for DataArray {
    type Output = Field;

    fn declare(&self, plan: &mut Plan) {
        self.arrays().declare(plan);
    }

    fn lower(&self, plan: &mut Plan) -> Result<Finish<Field>> {
        let finish = self.arrays().lower(plan)?;
        let labels = Field {
            coords: self.coords.iter().map(Variable::labels).collect(),
            ..self.variable.labels()
        };
        Ok(Arc::new(move |results| {
            let (values, coords) = finish(results)?;
            let mut field = Field { values, ..labels.clone() };
            field.coords.iter_mut().zip(coords).for_each(|(coord, values)| coord.values = values);
            Ok(field)
        }))
    }
}

impl Collection for DataArray {
    fn declare_persisted(&self, plan: &mut Plan) {
        self.data().declare_persisted(plan);
    }

    fn lower_persisted(&self, plan: &mut Plan) -> Result<Finish<Self>> {
        let finish = self.data().lower_persisted(plan)?;
        let (Field { name, dims, attrs, .. }, coords) =
            (self.variable.labels(), self.coords.clone());
        Ok(Arc::new(move |results| {
            let variable = Variable {
                name: name.clone(),
                dims: dims.clone(),
                data: finish(results)?,
                attrs: attrs.clone(),
            };
            Ok(Self { variable, coords: coords.clone() })
        }))
    }
}
