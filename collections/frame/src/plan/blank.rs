//! Sums and means of a column that has been blank so far. It has no type yet, which DataFusion's own
//! functions refuse; but it has to be read, since a later row may give it one.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{Result, internal_err};
use datafusion_expr::expr_rewriter::NamePreserver;
use datafusion_expr::function::AccumulatorArgs;
use datafusion_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Expr, ExprSchemable, LogicalPlan, Signature,
    WindowFunctionDefinition, cast,
};
use datafusion_functions_aggregate::sum::sum_udaf;

/// Stands for `sum` until a plan is [resolved](resolve).
#[derive(Debug, PartialEq, Eq, Hash)]
struct Sum(Arc<AggregateUDF>);

pub fn sum() -> Arc<AggregateUDF> {
    Arc::new(Sum(sum_udaf()).into())
}

impl AggregateUDFImpl for Sum {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        if arguments == [DataType::Null] {
            Ok(DataType::Int64)
        } else {
            self.0.return_type(arguments)
        }
    }

    fn accumulator(&self, _: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        internal_err!("the plan was not resolved")
    }
}

/// Has each sum and mean take a blank column for one of integers.
pub fn resolve(plan: LogicalPlan) -> Result<LogicalPlan> {
    let resolved = plan.transform_up_with_subqueries(|node| {
        let schema = match &node {
            LogicalPlan::Aggregate(node) => node.input.schema().clone(),
            LogicalPlan::Window(node) => node.input.schema().clone(),
            _ => return Ok(Transformed::no(node)),
        };
        let resolve = |mut part: Expr| {
            let (function, arguments) = match &mut part {
                Expr::AggregateFunction(call) => (&mut call.func, &mut call.params.args),
                Expr::WindowFunction(call) => match &mut call.fun {
                    WindowFunctionDefinition::AggregateUDF(function) => {
                        (function, &mut call.params.args)
                    }
                    WindowFunctionDefinition::WindowUDF(_) => return Ok(Transformed::no(part)),
                },
                _ => return Ok(Transformed::no(part)),
            };
            if function.name() == "sum" {
                *function = sum_udaf();
            }
            if let ("sum" | "avg", [value]) = (function.name(), &mut arguments[..])
                && value.get_type(&schema)? == DataType::Null
            {
                *value = cast(value.clone(), DataType::Int64);
            }
            Ok(Transformed::yes(part))
        };
        let names = NamePreserver::new(&node);
        node.map_expressions(|expr| {
            let name = names.save(&expr);
            Ok(expr.transform_up(resolve)?.update_data(|expr| name.restore(expr)))
        })
    });
    Ok(resolved?.data)
}
