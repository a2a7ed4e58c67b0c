//! Builds an array straight from the JSON values of a known shape. One of another shape is refused.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Float64Array, Int64Array, ListArray, NullArray, StringArray,
    StructArray,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::DataType;
use serde::Deserialize;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::shape::{Shape, is_exact};
use crate::fault::Res;

enum Values {
    Null,
    Bool(Vec<bool>),
    Int(Vec<i64>),
    Float(Vec<f64>),
    Text(Vec<u8>, Vec<i32>),
    List(Box<Column>, Vec<i32>),
    Object(Object),
}

struct Object {
    /// Those that are not wanted have no column.
    fields: Vec<(String, Option<Column>)>,
    places: HashMap<String, usize>,
    /// Whether a key that it does not know is passed over.
    is_open: bool,
}

pub struct Column {
    of: DataType,
    values: Values,
    valid: Vec<bool>,
}

fn refuse<T, E: Error>() -> Result<T, E> {
    Err(E::custom("it has another shape"))
}

impl Column {
    fn new(shape: &Shape) -> Self {
        let values = match shape {
            Shape::Null => Values::Null,
            Shape::Bool => Values::Bool(Vec::new()),
            Shape::Int(_) => Values::Int(Vec::new()),
            Shape::Float => Values::Float(Vec::new()),
            Shape::List(items) => Values::List(Box::new(Self::new(items)), vec![0]),
            Shape::Object(fields) if !fields.is_empty() => return Self::object(shape, |_| true),
            Shape::Text | Shape::Object(_) => Values::Text(Vec::new(), vec![0]),
        };
        Self { of: shape.data_type(), values, valid: Vec::new() }
    }

    /// For some fields of an object.
    pub fn object(shape: &Shape, is_wanted: impl Fn(usize) -> bool) -> Self {
        let all = shape.fields().iter().enumerate();
        let fields = Vec::from_iter(
            all.clone()
                .map(|(at, (name, own))| (name.clone(), is_wanted(at).then(|| Self::new(own)))),
        );
        let (places, is_open) = (
            all.map(|(at, field)| (field.0.clone(), at)).collect(),
            fields.iter().any(|field| field.1.is_none()),
        );
        Self {
            of: shape.data_type(),
            values: Values::Object(Object { fields, places, is_open }),
            valid: Vec::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.valid.len()
    }

    /// Drops values, or appends nulls.
    pub fn resize(&mut self, len: usize) {
        self.valid.resize(len, false);
        let ends = |ends: &mut Vec<i32>| {
            ends.resize(len + 1, ends[ends.len() - 1]);
            ends[len] as usize
        };
        match &mut self.values {
            Values::Null => {}
            Values::Bool(values) => values.resize(len, false),
            Values::Int(values) => values.resize(len, 0),
            Values::Float(values) => values.resize(len, 0.0),
            Values::Text(bytes, own) => bytes.truncate(ends(own)),
            Values::List(items, own) => items.resize(ends(own)),
            Values::Object(object) => object.columns().for_each(|column| column.resize(len)),
        }
    }

    /// Takes out the arrays of an object's fields.
    pub fn finish_fields(&mut self) -> Res<Vec<ArrayRef>> {
        self.valid.clear();
        let Values::Object(object) = &mut self.values else { return Ok(Vec::new()) };
        object.columns().map(Self::finish).collect()
    }

    fn finish(&mut self) -> Res<ArrayRef> {
        use std::mem::{replace, take};
        let (len, valid) = (self.len(), take(&mut self.valid));
        let nulls = valid.contains(&false).then(|| NullBuffer::from(valid));
        let offsets = |ends: &mut Vec<i32>| OffsetBuffer::new(replace(ends, vec![0]).into());
        Ok(match (&mut self.values, self.of.clone()) {
            (Values::Bool(values), _) => Arc::new(BooleanArray::new(take(values).into(), nulls)),
            (Values::Int(values), _) => Arc::new(Int64Array::new(take(values).into(), nulls)),
            (Values::Float(values), _) => Arc::new(Float64Array::new(take(values).into(), nulls)),
            (Values::Text(bytes, ends), _) => {
                Arc::new(StringArray::try_new(offsets(ends), take(bytes).into(), nulls)?)
            }
            (Values::List(items, ends), DataType::List(field)) => {
                Arc::new(ListArray::try_new(field, offsets(ends), items.finish()?, nulls)?)
            }
            (_, DataType::Struct(fields)) => {
                Arc::new(StructArray::try_new(fields, self.finish_fields()?, nulls)?)
            }
            _ => Arc::new(NullArray::new(len)),
        })
    }

    #[inline]
    fn push_text<E: Error>(&mut self, text: &str) -> Result<(), E> {
        let Values::Text(bytes, ends) = &mut self.values else { return refuse() };
        bytes.extend_from_slice(text.as_bytes());
        ends.push(bytes.len() as i32);
        self.valid.push(true);
        Ok(())
    }

    #[cold]
    fn push_json<E: Error>(&mut self, value: impl Into<serde_json::Value>) -> Result<(), E> {
        self.push_text(&value.into().to_string())
    }
}

impl Object {
    fn columns(&mut self) -> impl Iterator<Item = &mut Column> {
        self.fields.iter_mut().filter_map(|field| field.1.as_mut())
    }
}

/// Finds a key's place, given the likeliest.
struct Key<'a>(&'a Object, usize);

impl<'de> DeserializeSeed<'de> for Key<'_> {
    type Value = Option<usize>;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_identifier(self)
    }
}

impl Visitor<'_> for Key<'_> {
    type Value = Option<usize>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    #[inline]
    fn visit_str<E>(self, name: &str) -> Result<Self::Value, E> {
        let is_next = self.0.fields.get(self.1).is_some_and(|field| field.0 == name);
        Ok(if is_next { Some(self.1) } else { self.0.places.get(name).copied() })
    }
}

impl<'de> DeserializeSeed<'de> for &mut Column {
    type Value = ();

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Column {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.of)
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        self.resize(self.len() + 1);
        Ok(())
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<(), E> {
        let Values::Bool(values) = &mut self.values else { return self.push_json(value) };
        values.push(value);
        self.valid.push(true);
        Ok(())
    }

    #[inline]
    fn visit_i64<E: Error>(self, value: i64) -> Result<(), E> {
        match &mut self.values {
            Values::Int(values) => values.push(value),
            Values::Float(values) if is_exact(value) => values.push(value as f64),
            _ => return self.push_json(value),
        }
        self.valid.push(true);
        Ok(())
    }

    #[inline]
    fn visit_u64<E: Error>(self, value: u64) -> Result<(), E> {
        match i64::try_from(value) {
            Ok(value) => self.visit_i64(value),
            Err(_) => self.push_json(value),
        }
    }

    #[inline]
    fn visit_f64<E: Error>(self, value: f64) -> Result<(), E> {
        match &mut self.values {
            Values::Float(values) => values.push(value),
            _ if value.is_finite() => return self.push_json(value),
            _ => return self.push_text(&value.to_string()),
        }
        self.valid.push(true);
        Ok(())
    }

    #[inline]
    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        self.push_text(text)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut all: A) -> Result<(), A::Error> {
        let Values::List(items, ends) = &mut self.values else {
            return self
                .push_json(serde_json::Value::deserialize(SeqAccessDeserializer::new(all))?);
        };
        while all.next_element_seed(&mut **items)?.is_some() {}
        ends.push(items.len() as i32);
        self.valid.push(true);
        Ok(())
    }

    #[inline]
    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let Values::Object(object) = &mut self.values else {
            return self
                .push_json(serde_json::Value::deserialize(MapAccessDeserializer::new(entries))?);
        };
        let (row, mut next) = (self.valid.len(), 0);
        while let Some(place) = entries.next_key_seed(Key(object, next))? {
            next = place.map_or(next, |place| place + 1);
            match place.and_then(|place| object.fields[place].1.as_mut()) {
                Some(column) if column.len() == row => entries.next_value_seed(column)?,
                None if object.is_open => drop(entries.next_value::<IgnoredAny>()?),
                _ => return refuse(),
            }
        }
        object
            .columns()
            .filter(|column| column.len() == row)
            .for_each(|column| column.resize(row + 1));
        self.valid.push(true);
        Ok(())
    }
}
