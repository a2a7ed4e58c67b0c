//! The small steps: computing columns, stopping early, numbering rows, and users' functions.

use std::sync::Arc;

use arrow::array::{Array, RecordBatch, UInt64Array};
use arrow::datatypes::{FieldRef, SchemaRef};
use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Lease;
use tidemill_runtime::{Erase, Error, ErrorKind, Function, Portable};

use super::eval::{Eval, evaluate};
use super::pile::Pile;
use super::sizes::BATCH_ROWS;
use super::{Cx, Operator, Out, Rel, Step, batch, nan};
use crate::fault::{Fault, Res, refuse};

#[derive(Serialize, Deserialize)]
struct Project(Vec<Eval>, #[serde(with = "crate::travel::types")] SchemaRef);

impl Rel {
    pub fn project(self, schema: SchemaRef, exprs: Vec<Eval>) -> Self {
        let unchanged = |(expr, field): (&Eval, &FieldRef)| {
            expr.as_column().filter(|_| expr.data_type() == field.data_type())
        };
        let kept = Vec::from_iter(exprs.iter().zip(schema.fields()).map(unchanged));
        if kept.iter().copied().eq((0..self.schema.fields().len()).map(Some)) {
            return Self { schema, ..self };
        }
        let rising = self.rising.and_then(|at| kept.iter().position(|&own| own == Some(at)));
        Self { rising, ..self.then(schema.clone(), Project(exprs, schema)) }
    }
}

impl Step for Project {
    fn name(&self) -> &str {
        "select"
    }

    fn start<'a>(&'a self, cx: Cx<'a>) -> Res<Box<dyn Operator + 'a>> {
        let computed =
            Vec::from_iter((0..self.0.len()).filter(|&at| self.0[at].as_column().is_none()));
        let mut stride = batch::Stride::new();
        Ok(Box::new(move |batch: RecordBatch, out: Out<'_>| {
            stride.each(batch, 2 * cx.sizes.batch(), &mut |rows| {
                let columns = evaluate(&self.0, &rows)?;
                let made = computed.iter().map(|&at| batch::array_bytes(&columns[at])).sum();
                out(batch::make(&self.1, columns, rows.num_rows())?).map(|()| made)
            })
        }))
    }
}

/// Stops a task once it has passed so many rows on.
#[derive(Serialize, Deserialize)]
pub struct Take(pub u64);

impl Step for Take {
    fn name(&self) -> &str {
        "head"
    }

    fn start<'a>(&'a self, _: Cx<'a>) -> Res<Box<dyn Operator + 'a>> {
        let mut left = self.0;
        Ok(Box::new(move |batch: RecordBatch, out: Out<'_>| {
            let rows = left.min(batch.num_rows() as u64);
            left -= rows;
            out(batch.slice(0, rows as usize))?;
            if left == 0 { Err(Fault::Enough) } else { Ok(()) }
        }))
    }
}

/// Appends a column that counts up within each partition, from that partition's own start.
#[derive(Serialize, Deserialize)]
pub struct Number {
    #[serde(with = "crate::travel::types")]
    pub schema: SchemaRef,
    pub first_partition: usize,
    pub starts: Vec<u64>,
}

struct Numbering<'a>(&'a Number, u64);

impl Step for Number {
    fn name(&self) -> &str {
        "number"
    }

    fn start<'a>(&'a self, cx: Cx<'a>) -> Res<Box<dyn Operator + 'a>> {
        Ok(Box::new(Numbering(self, self.starts[cx.first_partition - self.first_partition])))
    }
}

impl Operator for Numbering<'_> {
    fn push(&mut self, batch: RecordBatch, out: Out<'_>) -> Res {
        let (_, mut columns, rows) = batch.into_parts();
        columns.push(Arc::new(UInt64Array::from_iter_values(self.1..self.1 + rows as u64)));
        self.1 += rows as u64;
        out(batch::make(&self.0.schema, columns, rows)?)
    }

    fn end_partition(&mut self, partition: usize, _: Out<'_>) -> Res {
        self.1 = self.0.starts.get(partition + 1 - self.0.first_partition).copied().unwrap_or(0);
        Ok(())
    }
}

pub trait OfBatch: Send + Sync {
    fn call(&self, batch: RecordBatch) -> Result<RecordBatch, Error>;
}

impl<A: Send + Sync, F, E> OfBatch for (A, Function<F>)
where
    F: Fn(&A, RecordBatch) -> Result<RecordBatch, E> + Send + Sync,
    E: Into<Box<dyn std::error::Error + Send + Sync>>,
{
    fn call(&self, batch: RecordBatch) -> Result<RecordBatch, Error> {
        (self.1)(&self.0, batch).map_err(|error| Error::wrap(ErrorKind::Function, error))
    }
}

impl<F: OfBatch + 'static> Erase<F> for dyn OfBatch {
    fn erase(function: Arc<F>) -> Arc<Self> {
        function
    }
}

/// A user's function of a whole partition.
#[derive(Clone, Serialize, Deserialize)]
pub struct Mapper {
    pub function: Portable<dyn OfBatch>,
    pub code: u64,
    pub from: SchemaRef,
    pub to: SchemaRef,
}

struct Mapping<'a>(&'a Mapper, Cx<'a>, Pile, Lease);

impl Step for Mapper {
    fn name(&self) -> &str {
        "map_partitions"
    }

    fn unmetered(&self) -> Option<u64> {
        Some(self.code)
    }

    fn start<'a>(&'a self, cx: Cx<'a>) -> Res<Box<dyn Operator + 'a>> {
        Ok(Box::new(Mapping(self, cx, Pile::new(self.from.clone()), cx.lease("partition", 0)?)))
    }
}

impl Operator for Mapping<'_> {
    fn push(&mut self, batch: RecordBatch, _: Out<'_>) -> Res {
        let Self(_, cx, pile, lease) = self;
        pile.push(&batch, batch::bytes(&batch));
        cx.cover(lease, 2 * pile.bytes())
    }

    fn end_partition(&mut self, _: usize, out: Out<'_>) -> Res {
        let Self(mapper, _, pile, _) = self;
        if pile.rows() == 0 {
            return Ok(());
        }
        let (schema, columns, rows) = mapper.function.call(pile.take(None)?)?.into_parts();
        let fits = |(column, field): (&arrow::array::ArrayRef, &FieldRef)| {
            crate::io::plain_type(column.data_type()) == *field.data_type()
        };
        let names = |of: &SchemaRef| Vec::from_iter(of.fields().iter().map(|f| f.name().clone()));
        if names(&schema) != names(&mapper.to) || !columns.iter().zip(mapper.to.fields()).all(fits)
        {
            refuse!(
                "the function returned the columns {}, not {}",
                crate::api::list_columns(&schema),
                crate::api::list_columns(&mapper.to)
            );
        }
        let made = nan::unify_all(batch::make(&mapper.to, columns, rows)?)?;
        batch::slices(made, BATCH_ROWS).try_for_each(out)
    }
}
