//! Serializes what DataFusion and Arrow do not, so that a stage of a query can be fingerprinted and sent.

mod expr;

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use datafusion_common::{DFSchema, ScalarValue};
use datafusion_expr::Expr;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tidemill_runtime::Error;

use crate::exec::batch;
use crate::exec::eval::narrowed;
use crate::fault::Res;
use crate::plan::with_stack;

/// A type that is serialized as another.
pub trait Travel: Sized {
    type Form: Serialize + DeserializeOwned;

    fn pack(&self) -> Res<Self::Form>;

    fn unpack(form: Self::Form) -> Res<Self>;
}

/// With [`deserialize`], for `#[serde(with = "travel")]`.
pub fn serialize<T: Travel, S: Serializer>(value: &T, serializer: S) -> Result<S::Ok, S::Error> {
    with_stack(|| {
        let form = value.pack().map_err(|fault| serde::ser::Error::custom(Error::from(fault)))?;
        form.serialize(serializer)
    })
}

pub fn deserialize<'de, T: Travel, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
    with_stack(|| {
        T::unpack(T::Form::deserialize(from)?)
            .map_err(|fault| serde::de::Error::custom(Error::from(fault)))
    })
}

/// Implements `Serialize` and `Deserialize` for a type of this crate, by its [`Travel`].
macro_rules! serde_by_travel {
    ($T:ty) => {
        impl serde::Serialize for $T {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                $crate::travel::serialize(self, serializer)
            }
        }

        impl<'de> serde::Deserialize<'de> for $T {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                $crate::travel::deserialize(from)
            }
        }
    };
}
pub(crate) use serde_by_travel;

/// Makes serde take any [`Travel`].
#[derive(Clone, Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Via<T: Travel>(#[serde(with = "self")] pub T);

impl Travel for RecordBatch {
    type Form = serde_bytes::ByteBuf;

    fn pack(&self) -> Res<Self::Form> {
        // A slice of views would bring all the strings that it was cut from.
        let own = batch::make(
            &self.schema(),
            self.columns().iter().map(batch::compact).collect(),
            self.num_rows(),
        )?;
        let mut writer = StreamWriter::try_new(Vec::new(), own.schema_ref())?;
        writer.write(&own)?;
        Ok(writer.into_inner()?.into())
    }

    fn unpack(form: Self::Form) -> Res<Self> {
        Ok(StreamReader::try_new(&form[..], None)?.next().expect("one was written")?)
    }
}

impl Travel for ArrayRef {
    type Form = serde_bytes::ByteBuf;

    fn pack(&self) -> Res<Self::Form> {
        batch::lone(self.clone())?.pack()
    }

    fn unpack(form: Self::Form) -> Res<Self> {
        Ok(RecordBatch::unpack(form)?.column(0).clone())
    }
}

impl Travel for ScalarValue {
    type Form = serde_bytes::ByteBuf;

    fn pack(&self) -> Res<Self::Form> {
        self.to_array()?.pack()
    }

    fn unpack(form: Self::Form) -> Res<Self> {
        Ok(Self::try_from_array(&ArrayRef::unpack(form)?, 0)?)
    }
}

/// An expression, with the columns that it is for.
pub struct Scoped {
    pub expr: Expr,
    /// Where those of `schema` are in a batch.
    places: Vec<usize>,
    schema: DFSchema,
}

impl Scoped {
    /// With only the columns that it reads.
    pub fn new(expr: &Expr, schema: &DFSchema) -> Res<Arc<Self>> {
        let (places, schema) = narrowed([expr], schema)?;
        Ok(Arc::new(Self { expr: expr.clone(), places, schema }))
    }

    pub fn whole(expr: Expr, schema: &DFSchema) -> Arc<Self> {
        Arc::new(Self {
            expr,
            places: (0..schema.fields().len()).collect(),
            schema: schema.clone(),
        })
    }

    /// A schema that has its columns in their places.
    pub fn schema(&self) -> Res<DFSchema> {
        let filler =
            |at| (None, Arc::new(Field::new(format!("__unread{at}"), DataType::Null, true)));
        let mut fields =
            Vec::from_iter((0..self.places.last().map_or(0, |last| last + 1)).map(filler));
        for (&at, (table, field)) in self.places.iter().zip(self.schema.iter()) {
            fields[at] = (table.cloned(), field.clone());
        }
        Ok(DFSchema::new_with_metadata(fields, std::collections::HashMap::new())?)
    }
}

impl Travel for Scoped {
    /// Columns go by their places alone: a plan names its tables by their addresses, which differ from run
    /// to run, and so do the names that it derives from those.
    type Form = (expr::Node, Vec<usize>, Vec<(DataType, bool)>);

    fn pack(&self) -> Res<Self::Form> {
        let fields =
            self.schema.fields().iter().map(|own| (own.data_type().clone(), own.is_nullable()));
        Ok((expr::Node::of(&self.expr, &self.schema)?, self.places.clone(), fields.collect()))
    }

    fn unpack((node, places, fields): Self::Form) -> Res<Self> {
        let field = |(at, (of, is_nullable))| Field::new(expr::name(at), of, is_nullable);
        let schema = Schema::new(Vec::from_iter(fields.into_iter().enumerate().map(field)));
        Ok(Self { expr: node.into_expr()?, places, schema: schema.try_into()? })
    }
}

serde_by_travel!(Scoped);

/// For `#[serde(with = "travel::types")]`: a schema whose names do not matter, and may not be the same
/// in every run.
pub mod types {
    use super::*;

    pub fn serialize<S: Serializer>(schema: &SchemaRef, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(schema.fields().iter().map(|field| field.data_type()))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<SchemaRef, D::Error> {
        Ok(batch::unnamed(Vec::<DataType>::deserialize(from)?))
    }

    /// The same for two.
    pub mod both {
        use super::super::*;

        #[derive(Serialize, Deserialize)]
        struct Types(#[serde(with = "super")] SchemaRef);

        pub fn serialize<S: Serializer>(both: &[SchemaRef; 2], to: S) -> Result<S::Ok, S::Error> {
            both.clone().map(Types).serialize(to)
        }

        pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<[SchemaRef; 2], D::Error> {
            Ok(<[Types; 2]>::deserialize(from)?.map(|types| types.0))
        }
    }
}

/// For `#[serde(with = "travel::locked")]`.
pub mod locked {
    use parking_lot::Mutex;

    use super::*;

    pub fn serialize<T: Serialize, S: Serializer>(
        value: &Mutex<T>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        value.lock().serialize(to)
    }

    pub fn deserialize<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Mutex<T>, D::Error> {
        T::deserialize(from).map(Mutex::new)
    }
}
