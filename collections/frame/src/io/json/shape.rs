//! The type that some JSON values have together.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};

/// An inner object with more keys than this is a map, and is kept as its text.
const FIELDS_MAX: usize = 512;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Shape {
    Null,
    Bool,
    /// With whether some are too long for a float.
    Int(bool),
    Float,
    /// Strings, or values of several kinds, of which those that are not strings are kept as JSON.
    Text,
    List(Box<Shape>),
    Object(Vec<(String, Shape)>),
}

impl Shape {
    /// Widens it to hold `other` too.
    pub fn widen(&mut self, other: Self) {
        match (&mut *self, other) {
            (_, Self::Null)
            | (Self::Bool, Self::Bool)
            | (Self::Float, Self::Float | Self::Int(false)) => {}
            (Self::Null, other) | (Self::Int(false), other @ (Self::Int(_) | Self::Float)) => {
                *self = other
            }
            (Self::Int(true), Self::Int(_)) => {}
            (Self::List(own), Self::List(other)) => own.widen(other.inner()),
            (Self::Object(own), Self::Object(others)) => {
                for (at, (name, other)) in others.into_iter().enumerate() {
                    let likely = own.get(at).filter(|own| own.0 == name).map(|_| at);
                    match likely.or_else(|| own.iter().position(|own| own.0 == name)) {
                        Some(at) => own[at].1.widen(other),
                        None => own.push((name, other)),
                    }
                }
                own.iter_mut()
                    .for_each(|(_, own)| *own = std::mem::replace(own, Self::Null).inner());
            }
            _ => *self = Self::Text,
        }
    }

    fn inner(self) -> Self {
        if matches!(&self, Self::Object(fields) if fields.len() > FIELDS_MAX) {
            Self::Text
        } else {
            self
        }
    }

    pub fn fields(&self) -> &[(String, Self)] {
        if let Self::Object(fields) = self { fields } else { &[] }
    }

    pub fn data_type(&self) -> DataType {
        match self {
            Self::Null => DataType::Null,
            Self::Bool => DataType::Boolean,
            Self::Int(_) => DataType::Int64,
            Self::Float => DataType::Float64,
            Self::Text => DataType::Utf8,
            Self::List(items) => {
                DataType::List(Arc::new(Field::new_list_field(items.data_type(), true)))
            }
            Self::Object(fields) if fields.is_empty() => DataType::Utf8,
            Self::Object(fields) => DataType::Struct(
                fields.iter().map(|(name, own)| Field::new(name, own.data_type(), true)).collect(),
            ),
        }
    }
}

/// The shape of one value.
pub struct Seen(pub Shape);

impl<'de> Deserialize<'de> for Seen {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Look).map(Self)
    }
}

struct Look;

pub fn is_exact(value: i64) -> bool {
    value.unsigned_abs() <= 1 << 53
}

impl<'de> Visitor<'de> for Look {
    type Value = Shape;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Shape, E> {
        Ok(Shape::Null)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Shape, E> {
        Ok(Shape::Bool)
    }

    fn visit_i64<E>(self, value: i64) -> Result<Shape, E> {
        Ok(Shape::Int(!is_exact(value)))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Shape, E> {
        Ok(i64::try_from(value).map_or(Shape::Text, |value| Shape::Int(!is_exact(value))))
    }

    fn visit_f64<E>(self, _: f64) -> Result<Shape, E> {
        Ok(Shape::Float)
    }

    fn visit_str<E>(self, _: &str) -> Result<Shape, E> {
        Ok(Shape::Text)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Shape, A::Error> {
        let mut all = Shape::Null;
        while let Some(Seen(item)) = items.next_element()? {
            all.widen(item);
        }
        Ok(Shape::List(Box::new(all.inner())))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Shape, A::Error> {
        let (mut fields, mut names) = (Vec::new(), std::collections::HashSet::new());
        while let Some((name, Seen(value))) = entries.next_entry::<String, _>()? {
            if !names.insert(name.clone()) {
                return Err(serde::de::Error::custom(format_args!(
                    "an object has the key {name:?} twice"
                )));
            }
            fields.push((name, value.inner()));
        }
        Ok(Shape::Object(fields))
    }
}
