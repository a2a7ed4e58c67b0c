//! Expressions, compiled for the batches of one schema.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array};
use arrow::datatypes::{DataType, SchemaRef};
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{DFSchema, ScalarValue};
use datafusion_expr::Expr;
use datafusion_expr::execution_props::ExecutionProps;
use datafusion_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion_physical_expr::expressions::{BinaryExpr, Column};
use datafusion_physical_expr::{PhysicalExpr, create_physical_expr};
use serde::{Deserialize, Serialize};

use super::own::{own, plain};
use super::{batch, daily};
use crate::fault::Res;
use crate::travel::{Scoped, Travel, serde_by_travel};

/// Runs shorter than this on average are not worth finding.
const RUN_ROWS_MIN: usize = 16;

#[derive(Clone)]
pub struct Eval {
    expr: Arc<dyn PhysicalExpr>,
    of: DataType,
    /// For a function of one column: that column, and the schema of it alone that `expr` is for.
    lone: Option<(usize, SchemaRef)>,
    /// What it was compiled from, unless that is a mere column, or a part of an aggregate.
    origin: Option<Arc<Scoped>>,
}

#[derive(Serialize, Deserialize)]
pub enum Origin {
    Column(usize, DataType),
    Expr(Arc<Scoped>),
}

impl Travel for Eval {
    type Form = Origin;

    fn pack(&self) -> Res<Origin> {
        let column =
            || Origin::Column(self.as_column().expect("it has an origin"), self.of.clone());
        Ok(self.origin.clone().map_or_else(column, Origin::Expr))
    }

    fn unpack(origin: Origin) -> Res<Self> {
        match origin {
            Origin::Column(at, of) => {
                Ok(Self { expr: Arc::new(Column::new("", at)), of, lone: None, origin: None })
            }
            Origin::Expr(scoped) => Self::new(&scoped.expr, &scoped.schema()?),
        }
    }
}

serde_by_travel!(Eval);

/// Compiles `expr` so that integers which overflow are an error.
pub fn physical(expr: &Expr, schema: &DFSchema) -> Res<Arc<dyn PhysicalExpr>> {
    let context = PhysicalPlanningContext::default();
    checked(create_physical_expr(expr, schema, &ExecutionProps::new(), &context)?, schema)
}

pub fn checked(expr: Arc<dyn PhysicalExpr>, schema: &DFSchema) -> Res<Arc<dyn PhysicalExpr>> {
    let checked = expr.transform_up(|expr| {
        let expr = match expr.downcast_ref::<BinaryExpr>() {
            Some(binary) => Arc::new(binary.clone().with_fail_on_overflow(true)),
            None => expr,
        };
        own(expr, schema.as_arrow()).map(Transformed::yes)
    });
    Ok(checked?.data)
}

/// The columns of `schema` that `exprs` read, in order, and the schema of those alone.
pub fn narrowed<'a>(
    exprs: impl IntoIterator<Item = &'a Expr>,
    schema: &DFSchema,
) -> Res<(Vec<usize>, DFSchema)> {
    let columns =
        exprs.into_iter().flat_map(Expr::column_refs).map(|column| schema.index_of_column(column));
    let mut columns = columns.collect::<Result<Vec<_>, _>>()?;
    columns.sort_unstable();
    columns.dedup();
    let fields = columns.iter().map(|&at| schema.qualified_field(at));
    let fields = fields.map(|(table, field)| (table.cloned(), field.clone())).collect();
    Ok((columns, DFSchema::new_with_metadata(fields, std::collections::HashMap::new())?))
}

impl Eval {
    pub fn new(expr: &Expr, schema: &DFSchema) -> Res<Self> {
        let is_column = crate::plan::column_of(expr, schema).is_some();
        let origin = (!is_column).then(|| Scoped::new(expr, schema)).transpose()?;
        let calls = expr.exists(|part| Ok(matches!(part, Expr::ScalarFunction(_))))?;
        if calls
            && !expr.is_volatile()
            && let (columns, alone) = narrowed([expr], schema)?
            && let [column] = columns[..]
        {
            let lone = Some((column, batch::loose(alone.as_arrow())));
            return Ok(Self { lone, origin, ..Self::of(physical(expr, &alone)?, &alone)? });
        }
        Ok(Self { origin, ..Self::of(physical(expr, schema)?, schema)? })
    }

    pub fn of(expr: Arc<dyn PhysicalExpr>, schema: &DFSchema) -> Res<Self> {
        Ok(Self { of: expr.data_type(schema.as_arrow())?, expr, lone: None, origin: None })
    }

    pub fn all<'a>(exprs: impl IntoIterator<Item = &'a Expr>, of: &DFSchema) -> Res<Vec<Self>> {
        exprs.into_iter().map(|expr| Self::new(expr, of)).collect()
    }

    pub fn column(at: usize, schema: &SchemaRef) -> Self {
        let field = schema.field(at);
        let expr = Arc::new(Column::new(field.name(), at));
        Self { expr, of: field.data_type().clone(), lone: None, origin: None }
    }

    /// The column that it is, if it is no more than that.
    pub fn as_column(&self) -> Option<usize> {
        self.expr.downcast_ref::<Column>().map(Column::index)
    }

    /// For the columns that it reads alone, if it reads only one.
    pub fn physical(&self) -> Arc<dyn PhysicalExpr> {
        plain(self.expr.clone()).expect("each part is put back as it was")
    }

    pub fn data_type(&self) -> &DataType {
        &self.of
    }

    pub fn values(&self, batch: &RecordBatch) -> Res<ArrayRef> {
        let evaluate = |batch: &RecordBatch| -> Res<ArrayRef> {
            batch::cast(&self.expr.evaluate(batch)?.into_array(batch.num_rows())?, &self.of)
        };
        let Some((column, schema)) = &self.lone else { return evaluate(batch) };
        let (column, rows) = (batch.column(*column), batch.num_rows());
        let Some(starts) = long_runs(column) else {
            if daily::is_of_day(&self.expr)
                && let Some((days, places)) = daily::days(column)?
            {
                let values = evaluate(&batch::make(schema, vec![days.clone()], days.len())?)?;
                return batch::take(&values, &places);
            }
            return evaluate(&batch::make(schema, vec![column.clone()], rows)?);
        };
        // Times often repeat from row to row, and a function of them costs far more than a copy.
        let heads = batch::take(column, &UInt32Array::from(starts.clone()))?;
        let values = evaluate(&batch::make(schema, vec![heads], starts.len())?)?;
        if batch::is_constant(&values) {
            return Ok(ScalarValue::try_from_array(&values, 0)?.to_array_of_size(rows)?);
        }
        let mut runs = Vec::with_capacity(rows);
        for (run, &end) in (0..).zip(starts[1..].iter().chain([&(rows as u32)])) {
            runs.resize(end as usize, run);
        }
        batch::take(&values, &runs.into())
    }

    pub fn mask(&self, batch: &RecordBatch) -> Res<BooleanArray> {
        Ok(batch::cast(&self.values(batch)?, &DataType::Boolean)?.as_boolean().clone())
    }
}

pub fn evaluate(exprs: &[Eval], batch: &RecordBatch) -> Res<Vec<ArrayRef>> {
    exprs.iter().map(|expr| expr.values(batch)).collect()
}

/// Where each run of equal values starts, if the runs are long.
fn long_runs(column: &ArrayRef) -> Option<Vec<u32>> {
    let (width, bytes) = batch::plain(column)?;
    let (rows, mut starts, mut at) = (column.len(), Vec::new(), 0);
    while at < rows {
        if starts.len() > 2 + at / RUN_ROWS_MIN {
            return None;
        }
        starts.push(at as u32);
        at += 1;
        for stride in [256, 16, 1] {
            let repeats = |at: usize| {
                bytes[at * width..][..stride * width] == bytes[(at - 1) * width..][..stride * width]
            };
            while at + stride <= rows && repeats(at) {
                at += stride;
            }
        }
    }
    (rows > RUN_ROWS_MIN).then_some(starts)
}
