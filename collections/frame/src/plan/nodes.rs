//! The nodes of a logical plan that are Tidemill's own.

use std::any::Any;
use std::cmp::Ordering;
use std::collections::HashSet;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion_common::tree_node::TreeNode;
use datafusion_common::{DFSchema, DFSchemaRef, TableReference};
use datafusion_expr::{
    Expr, Extension, LogicalPlan, LogicalPlanBuilder, TableProviderFilterPushDown, TableScan,
    TableSource, UserDefinedLogicalNodeCore,
};

use super::Guess;
use crate::exec::{Mapper, Rel};
use crate::fault::Res;
use crate::io::Scan;

/// A table, with the schema that it had when the plan was made.
struct Table(Arc<dyn Scan>, SchemaRef);

impl TableSource for Table {
    fn schema(&self) -> SchemaRef {
        self.1.clone()
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> datafusion_common::Result<Vec<TableProviderFilterPushDown>> {
        let has_query = |part: &Expr| {
            Ok(matches!(
                part,
                Expr::ScalarSubquery(_)
                    | Expr::InSubquery(_)
                    | Expr::Exists(_)
                    | Expr::SetComparison(_)
                    | Expr::OuterReferenceColumn(..)
            ))
        };
        let support = |filter: &&Expr| match filter.exists(has_query)? || filter.is_volatile() {
            true => Ok(TableProviderFilterPushDown::Unsupported),
            false => Ok(TableProviderFilterPushDown::Exact),
        };
        filters.iter().map(support).collect()
    }
}

pub fn scan(scan: &Arc<dyn Scan>) -> Res<LogicalPlan> {
    // Plans tell tables apart by name alone.
    let name = TableReference::bare(format!("{}_{:x}", scan.name(), Arc::as_ptr(scan).addr()));
    Ok(LogicalPlanBuilder::scan(name, Arc::new(Table(scan.clone(), scan.schema())), None)?
        .build()?)
}

pub fn scan_of(node: &TableScan) -> &Arc<dyn Scan> {
    &(&*node.source as &dyn Any).downcast_ref::<Table>().expect("every table is ours").0
}

pub enum Op {
    Map(Mapper),
    Repartition(usize),
    /// Appends a column that rises from row to row.
    Position,
    /// A relation that has been lowered already.
    StandIn(Rel, Guess),
}

pub struct Custom {
    pub op: Arc<Op>,
    pub input: Option<LogicalPlan>,
    pub schema: DFSchemaRef,
}

impl Custom {
    pub const POSITION: &str = "__position";

    /// How far positions rise from one partition to the next.
    pub const PARTITION_STRIDE: u64 = 1 << 40;

    pub fn plan(op: Arc<Op>, input: LogicalPlan) -> Res<LogicalPlan> {
        Ok(Self::new(op, input)?.into())
    }

    fn new(op: Arc<Op>, input: LogicalPlan) -> datafusion_common::Result<Self> {
        let schema = match &*op {
            Op::Map(mapper) => Arc::new(DFSchema::try_from(mapper.to.clone())?),
            Op::Position => {
                let position =
                    Schema::new(vec![Field::new(Self::POSITION, DataType::UInt64, false)]);
                Arc::new(input.schema().join(&DFSchema::try_from(position)?)?)
            }
            Op::Repartition(_) | Op::StandIn(..) => input.schema().clone(),
        };
        Ok(Self { op, input: Some(input), schema })
    }

    fn key(&self) -> (usize, &Option<LogicalPlan>) {
        (Arc::as_ptr(&self.op).addr(), &self.input)
    }
}

impl From<Custom> for LogicalPlan {
    fn from(node: Custom) -> Self {
        Self::Extension(Extension { node: Arc::new(node) })
    }
}

pub fn custom(plan: &LogicalPlan) -> Option<&Custom> {
    let LogicalPlan::Extension(extension) = plan else { return None };
    extension.node.as_any().downcast_ref()
}

pub fn stand_in(rel: Rel, schema: DFSchemaRef, guess: Guess) -> LogicalPlan {
    Custom { op: Arc::new(Op::StandIn(rel, guess)), input: None, schema }.into()
}

impl PartialEq for Custom {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Custom {}

impl PartialOrd for Custom {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        self.key().partial_cmp(&other.key())
    }
}

impl Hash for Custom {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

impl fmt::Debug for Custom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl UserDefinedLogicalNodeCore for Custom {
    fn name(&self) -> &str {
        match *self.op {
            Op::Map(_) => "MapPartitions",
            Op::Repartition(_) => "Repartition",
            Op::Position => "Position",
            Op::StandIn(..) => "Lowered",
        }
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        self.input.iter().collect()
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn prevent_predicate_push_down_columns(&self) -> HashSet<String> {
        self.schema.fields().iter().map(|field| field.name().clone()).collect()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }

    fn with_exprs_and_inputs(
        &self,
        _: Vec<Expr>,
        mut inputs: Vec<LogicalPlan>,
    ) -> datafusion_common::Result<Self> {
        match inputs.pop() {
            Some(input) => Self::new(self.op.clone(), input),
            None => Ok(Self { op: self.op.clone(), input: None, schema: self.schema.clone() }),
        }
    }

    fn necessary_children_exprs(&self, output: &[usize]) -> Option<Vec<Vec<usize>>> {
        let width = self.input.as_ref()?.schema().fields().len();
        let own = || vec![output.iter().copied().filter(|&at| at < width).collect()];
        matches!(*self.op, Op::Repartition(_) | Op::Position).then(own)
    }
}
