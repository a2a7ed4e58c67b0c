//! `NOT IN` where there may be nulls: a row that has no match is still unknown if a null might be one.

use arrow::datatypes::DataType;
use datafusion_common::{DFSchema, JoinType};
use datafusion_expr::utils::{conjunction, disjunction};
use datafusion_expr::{Expr, Join, ident, lit, when};

use super::{Side, Spec};
use crate::exec::eval::Eval;
use crate::exec::filter::Test;
use crate::exec::{Engine, Rel, batch};
use crate::fault::{Res, refuse};
use crate::plan::guess;

impl Engine {
    pub(super) async fn not_in(&self, node: &Join) -> Res<Rel> {
        if !matches!(node.join_type, JoinType::LeftAnti | JoinType::LeftMark) || node.on.is_empty()
        {
            refuse!("this use of NOT IN is not supported; NOT EXISTS is");
        }
        let (values, scope) = node.on.split_at(node.null_aware_value_keys.max(1));
        let (width, bytes) = (node.left.schema().fields().len(), guess(&node.left).bytes());
        let (mut left, mut schema) =
            (self.lower(&node.left, Vec::new()).await?, (**node.left.schema()).clone());
        let right = self.hold(self.lower(&node.right, Vec::new()).await?).await?;

        // A key that is null matches nothing, so these join only the rows that have a null.
        let if_null = |exprs: Vec<&Expr>| {
            let any = disjunction(exprs.into_iter().map(|value| value.clone().is_null()));
            when(any.expect("there is a value"), lit(1i64)).end()
        };
        let may_equal = values.iter().map(|(a, b)| a.clone().eq(b.clone()).is_not_false());
        let unknown =
            conjunction(may_equal.filter(|_| values.len() > 1).chain(node.filter.clone()));
        let (lefts, rights) = values.iter().map(|(a, b)| (a, b)).unzip();
        let ways = [
            (node.on.clone(), &node.filter),
            ([scope, &[(lit(1i64), if_null(rights)?)]].concat(), &unknown),
            ([scope, &[(if_null(lefts)?, lit(1i64))]].concat(), &unknown),
        ];
        for (at, (on, filter)) in ways.into_iter().enumerate() {
            let spec = Spec::new(
                JoinType::LeftMark,
                [&schema, node.right.schema()],
                &on,
                filter.as_ref(),
            )?;
            left = self
                .join_sides(spec, [Side::ready(left, bytes), Side::ready(right.rel(), 0.0)])
                .await?;
            schema = schema.join(&DFSchema::try_from(batch::schema_of([(
                format!("__m{at}"),
                DataType::Boolean,
            )]))?)?;
        }
        let (found, unsure) = (ident("__m0"), ident("__m1").or(ident("__m2")));
        if node.join_type == JoinType::LeftAnti {
            return Ok(left.filter(Test::all(&!found.or(unsure), &schema)?, (0..width).collect()));
        }
        let mark = when(found, lit(true)).when(!unsure, lit(false)).end()?;
        let columns = (0..width)
            .map(|at| Eval::column(at, &left.schema))
            .chain([Eval::new(&mark, &schema)?])
            .collect();
        Ok(left.project(batch::loose(node.schema.as_arrow()), columns))
    }
}
