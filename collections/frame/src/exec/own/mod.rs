//! Expressions that are not left to DataFusion alone: some are quicker here, and any float that is
//! computed may be [another NaN](super::nan).

mod blend;
mod compare;

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, FieldRef, Schema};
use datafusion_common::float_semantics::has_float_leaf;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{Result, ScalarValue};
use datafusion_expr::ColumnarValue;
use datafusion_physical_expr::PhysicalExpr;
use datafusion_physical_expr::expressions::{CaseExpr, LambdaExpr, Literal};

use compare::{Comparison, asked_if_true};

use super::{batch, nan};
use crate::fault::Res;

type Physical = Arc<dyn PhysicalExpr>;

/// Holds the expression that it stands for, as a child, so that DataFusion can rewrite its columns.
#[derive(Debug, Eq)]
struct Own(Physical);

/// `expr`, with its outermost operation taken over if there is a reason to.
pub(super) fn own(expr: Physical, schema: &Schema) -> Result<Physical> {
    let has_floats = expr.data_type(schema).is_ok_and(|of| has_float_leaf(&of));
    if has_floats && let Some(constant) = expr.downcast_ref::<Literal>() {
        return Ok(Arc::new(Literal::new(unify(constant.value())?)));
    }
    // DataFusion knows the lambda of a function such as `array_transform` by its type.
    let computes_floats = has_floats && !expr.children().is_empty() && !expr.is::<LambdaExpr>();
    let is_own = expr.is::<CaseExpr>()
        || Comparison::of(&expr).is_some()
        || asked_if_true(&expr).is_some()
        || computes_floats;
    Ok(if is_own { Arc::new(Own(expr)) } else { expr })
}

fn unify(value: &ScalarValue) -> Result<ScalarValue> {
    ScalarValue::try_from_array(&nan::unify(value.to_array()?)?, 0)
}

/// The rows for which a condition is true, and not false or null.
fn holding(condition: &Physical, rows: &RecordBatch) -> Res<BooleanBuffer> {
    let values = condition.evaluate(rows)?.into_array(rows.num_rows())?;
    let values = batch::cast(&values, &DataType::Boolean)?;
    let bits = values.as_boolean().values();
    Ok(values.nulls().map_or_else(|| bits.clone(), |nulls| bits & nulls.inner()))
}

/// `expr` in DataFusion's terms alone.
pub(super) fn plain(expr: Physical) -> Result<Physical> {
    let unwrap = |expr: Physical| match expr.downcast_ref::<Own>() {
        Some(Own(inner)) => Ok(Transformed::yes(inner.clone())),
        None => Ok(Transformed::no(expr)),
    };
    Ok(expr.transform_up(unwrap)?.data)
}

impl PhysicalExpr for Own {
    fn data_type(&self, schema: &Schema) -> Result<DataType> {
        self.0.data_type(schema)
    }

    fn nullable(&self, schema: &Schema) -> Result<bool> {
        self.0.nullable(schema)
    }

    fn return_field(&self, schema: &Schema) -> Result<FieldRef> {
        self.0.return_field(schema)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        let values = match (self.0.downcast_ref::<CaseExpr>(), Comparison::of(&self.0)) {
            (Some(case), _) => blend::values(case, batch)?,
            (_, Some(comparison)) => comparison.values(batch)?,
            _ if let Some(condition) = asked_if_true(&self.0) => {
                Some(Arc::new(BooleanArray::new(holding(condition, batch)?, None)) as _)
            }
            _ => None,
        };
        Ok(match values.map_or_else(|| self.0.evaluate(batch), |values| Ok(values.into()))? {
            ColumnarValue::Array(values) => nan::unify(values)?.into(),
            ColumnarValue::Scalar(value) => unify(&value)?.into(),
        })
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

impl fmt::Display for Own {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl PartialEq for Own {
    fn eq(&self, other: &Self) -> bool {
        self.0.eq(&other.0)
    }
}

impl std::hash::Hash for Own {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}
