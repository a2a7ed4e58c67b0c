//! Aggregates of whole partitions, as a grouping that each row looks its value up in. The rows are read
//! twice, and neither moved nor sorted.

use arrow::datatypes::{DataType, SchemaRef};
use datafusion_common::DFSchema;
use datafusion_expr::expr::WindowFunction;
use datafusion_expr::{Aggregate, Expr, ExprSchemable, LogicalPlan, Window};

use super::function::as_aggregate;
use crate::exec::aggregate::named;
use crate::exec::eval::Eval;
use crate::exec::{Engine, Rel, batch};
use crate::fault::Res;
use crate::plan::{self, guess};

/// The aggregates to which the order of the rows makes no difference.
const UNORDERED: [&str; 13] = [
    "avg",
    "bool_and",
    "bool_or",
    "count",
    "max",
    "median",
    "min",
    "percentile_cont",
    "stddev",
    "stddev_pop",
    "sum",
    "var",
    "var_pop",
];

/// Whether a grouping and a join are sure to agree on which values are the same.
fn is_exact(of: &DataType) -> bool {
    of.is_integer() || of.is_string() || of.is_temporal() || *of == DataType::Boolean
}

impl Engine {
    /// `rows` with a column for each of `calls`, which share their keys, if that can be done in this way.
    pub(super) async fn join_windows(
        &self,
        node: &Window,
        rows: &mut Rel,
        calls: &[WindowFunction],
        schema: &SchemaRef,
    ) -> Res<Option<Rel>> {
        let (from, keys) = (node.input.schema(), &calls[0].params.partition_by);
        let unordered = |call: &WindowFunction| {
            as_aggregate(call).filter(|_| UNORDERED.contains(&call.fun.name()))
        };
        let is_key =
            |key: &Expr| !key.is_volatile() && key.get_type(from).is_ok_and(|of| is_exact(&of));
        let aggregates = calls.iter().map(unordered).collect::<Option<Vec<_>>>();
        let Some(aggregates) = aggregates.filter(|_| keys.iter().all(is_key)) else {
            return Ok(None);
        };
        let ((aliased, names), values) = (named("__k", keys), named("__v", &aggregates).0);
        let grouping = |input: LogicalPlan| {
            Aggregate::try_new(input.into(), aliased.clone(), values.clone())
                .map(LogicalPlan::Aggregate)
        };
        if guess(&grouping((*node.input).clone())?).bytes() > self.sizes.broadcast() as f64 {
            return Ok(None);
        }
        if rows.once {
            *rows = Rel { rising: rows.rising, ..self.store(rows.clone()).await?.rel() };
        }
        let columns = (0..from.fields().len()).map(|at| Eval::column(at, &rows.schema));
        let input = rows.clone().project(batch::loose(from.as_arrow()), columns.collect());
        let input = plan::stand_in(input, from.clone(), guess(&node.input));
        let grouping = plan::analyze(grouping(input)?)?;
        let groups = self.hold(self.lower(&grouping, Vec::new()).await?).await?;
        if !self.fits(&groups) {
            return Ok(None);
        }
        let width = rows.schema.fields().len();
        let fields = node.schema.iter().take(width).map(|(of, field)| (of.cloned(), field.clone()));
        let own = DFSchema::new_with_metadata(fields.collect(), std::collections::HashMap::new())?;
        let on = keys.iter().cloned().zip(names);
        let sides = [&own, &**grouping.schema()];
        let both = self.look_up(rows.clone(), &groups, sides, &Vec::from_iter(on)).await?;
        let kept = (0..width).chain(width + keys.len()..both.schema.fields().len());
        let columns = kept.map(|at| Eval::column(at, &both.schema)).collect();
        Ok(Some(both.project(schema.clone(), columns)))
    }
}
