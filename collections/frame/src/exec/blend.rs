//! `CASE` of numbers and times without a branch for each row.
//!
//! DataFusion evaluates each arm on its own rows and merges them run by run, which is slow when the
//! condition changes from row to row. Arms that cannot fail are evaluated on all rows instead.

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, new_null_array};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow::datatypes::{ArrowNativeType, DataType, Schema};
use datafusion_common::Result;
use datafusion_expr::{ColumnarValue, Operator};
use datafusion_physical_expr::PhysicalExpr;
use datafusion_physical_expr::expressions::{
    BinaryExpr, CaseExpr, Column, IsNotNullExpr, IsNullExpr, Literal,
};

use super::batch;
use crate::fault::Res;

/// Beyond this many, evaluating every arm on every row costs more than it saves.
const ARMS_MAX: usize = 8;

type Physical = Arc<dyn PhysicalExpr>;

/// Holds the `CASE` that it stands for.
#[derive(Debug, Eq)]
pub(super) struct Blend(pub Physical);

/// Whether it is cheap, and no row can make it fail.
fn is_harmless(expr: &Physical, schema: &Schema) -> bool {
    use Operator::*;
    let is_itself = match expr.downcast_ref::<BinaryExpr>().map(BinaryExpr::op) {
        Some(Eq | NotEq | Lt | LtEq | Gt | GtEq | And | Or) => true,
        Some(Plus | Minus | Multiply) => expr.data_type(schema).is_ok_and(|of| of.is_floating()),
        _ => {
            expr.is::<Column>()
                || expr.is::<Literal>()
                || expr.is::<IsNullExpr>()
                || expr.is::<IsNotNullExpr>()
        }
    };
    is_itself && expr.children().into_iter().all(|child| is_harmless(child, schema))
}

fn select<T: ArrowNativeType>(mask: &BooleanBuffer, yes: &dyn Array, no: &dyn Array) -> Buffer {
    let [yes, no] = [yes, no].map(|array| batch::fixed_bytes(array).typed_data::<T>());
    let mut values = Vec::with_capacity(yes.len());
    for (bits, (yes, no)) in mask.bit_chunks().iter_padded().zip(yes.chunks(64).zip(no.chunks(64)))
    {
        values.extend((0..).zip(yes.iter().zip(no)).map(|(at, (&yes, &no)): (u32, _)| {
            std::hint::select_unpredictable(bits >> at & 1 == 1, yes, no)
        }));
    }
    Buffer::from_vec(values)
}

fn blend(mask: &BooleanBuffer, yes: &dyn Array, no: &dyn Array) -> Res<ArrayRef> {
    let (of, rows) = (yes.data_type(), mask.len());
    let values = match of.primitive_width() {
        Some(4) => select::<u32>(mask, yes, no),
        _ => select::<u64>(mask, yes, no),
    };
    let valid = |array: &dyn Array, rows: BooleanBuffer| match array.nulls() {
        Some(nulls) => &rows & nulls.inner(),
        None => rows,
    };
    let nulls = NullBuffer::new(&valid(yes, mask.clone()) | &valid(no, !mask));
    batch::fixed(of, rows, values, (nulls.null_count() > 0).then_some(nulls))
}

impl Blend {
    fn values(&self, batch: &RecordBatch) -> Res<Option<ArrayRef>> {
        let (schema, rows) = (batch.schema_ref(), batch.num_rows());
        let Some(case) = self.0.downcast_ref::<CaseExpr>() else { return Ok(None) };
        let (of, arms) = (case.data_type(schema)?, case.when_then_expr());
        // The first condition sees every row either way.
        let mut later =
            arms.iter().flat_map(|(when, then)| [when, then]).skip(1).chain(case.else_expr());
        if case.expr().is_some()
            || !(of.is_numeric() || matches!(of, DataType::Timestamp(..) | DataType::Date32))
            || !matches!(of.primitive_width(), Some(4 | 8))
            || arms.len() > ARMS_MAX
            || !later.all(|expr| is_harmless(expr, schema))
        {
            return Ok(None);
        }
        let all = |expr: &Physical, of| batch::cast(&expr.evaluate(batch)?.into_array(rows)?, of);
        let mut values =
            case.else_expr().map_or_else(|| Ok(new_null_array(&of, rows)), |no| all(no, &of))?;
        for (when, then) in arms.iter().rev() {
            let when = all(when, &DataType::Boolean)?;
            let bits = when.as_boolean().values();
            let mask = when.nulls().map_or_else(|| bits.clone(), |nulls| bits & nulls.inner());
            values = blend(&mask, &all(then, &of)?, &values)?;
        }
        Ok(Some(values))
    }
}

impl PhysicalExpr for Blend {
    fn data_type(&self, schema: &Schema) -> Result<DataType> {
        self.0.data_type(schema)
    }

    fn nullable(&self, schema: &Schema) -> Result<bool> {
        self.0.nullable(schema)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        self.values(batch)?.map_or_else(|| self.0.evaluate(batch), |values| Ok(values.into()))
    }

    fn children(&self) -> Vec<&Physical> {
        vec![&self.0]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Physical>) -> Result<Physical> {
        Ok(Arc::new(Self(children.remove(0))))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt_sql(f)
    }
}

impl fmt::Display for Blend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl PartialEq for Blend {
    fn eq(&self, other: &Self) -> bool {
        self.0.eq(&other.0)
    }
}

impl std::hash::Hash for Blend {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}
