//! `CASE` of numbers and times without a branch for each row.
//!
//! DataFusion evaluates each arm on its own rows and merges them run by run, which is slow when the
//! condition changes from row to row. Arms that cannot fail are evaluated on all rows instead.

use arrow::array::{Array, ArrayRef, RecordBatch, new_null_array};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow::datatypes::{ArrowNativeType, DataType, Schema};
use datafusion_expr::Operator;
use datafusion_physical_expr::PhysicalExpr;
use datafusion_physical_expr::expressions::{
    BinaryExpr, CaseExpr, Column, IsNotNullExpr, IsNullExpr, Literal,
};
use fearless_simd::{Level, dispatch};

use super::{Own, Physical, holding};
use crate::exec::batch;
use crate::fault::Res;

/// Beyond this many, evaluating every arm on every row costs more than it saves.
const ARMS_MAX: usize = 8;

/// Whether it is cheap, and no row can make it fail.
fn is_harmless(expr: &Physical, schema: &Schema) -> bool {
    use Operator::*;
    if let Some(Own(inner)) = expr.downcast_ref() {
        return is_harmless(inner, schema);
    }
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
    let (words, mut values) = (Vec::from_iter(mask.bit_chunks().iter_padded()), no.to_vec());
    dispatch!(Level::new(), _simd => {
        for ((word, values), yes) in words.iter().zip(values.chunks_mut(64)).zip(yes.chunks(64)) {
            for (at, (value, &yes)) in values.iter_mut().zip(yes).enumerate() {
                *value = std::hint::select_unpredictable(word >> at & 1 == 1, yes, *value);
            }
        }
    });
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

/// `None` if it is not such a `CASE`.
pub(super) fn values(case: &CaseExpr, batch: &RecordBatch) -> Res<Option<ArrayRef>> {
    let (schema, rows) = (batch.schema_ref(), batch.num_rows());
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
        let mask = holding(when, batch)?;
        values = match mask.count_set_bits() {
            0 => values,
            some if some < rows => blend(&mask, &all(then, &of)?, &values)?,
            _ => all(then, &of)?,
        };
    }
    Ok(Some(values))
}
