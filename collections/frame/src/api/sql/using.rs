//! The shared columns of an outer join with `USING`. DataFusion shows one side's, which is null where
//! that side has no row.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion_common::tree_node::Transformed;
use datafusion_common::{JoinConstraint, JoinType, plan_err};
use datafusion_expr::{Expr, LogicalPlan, Projection};
use datafusion_sql::sqlparser::ast::{self, Statement, Visit, Visitor};

use crate::api::select::all_columns;
use crate::fault::Res;
use crate::plan;

/// The names that a query uses with a table before them, and without. `*` stands for all.
#[derive(Default)]
struct Uses {
    qualified: HashSet<String>,
    bare: HashSet<String>,
}

impl Visitor for Uses {
    type Break = ();

    fn pre_visit_select(&mut self, select: &ast::Select) -> ControlFlow<()> {
        for item in &select.projection {
            self.bare.extend(matches!(item, ast::SelectItem::Wildcard(_)).then(|| "*".into()));
            self.qualified
                .extend(matches!(item, ast::SelectItem::QualifiedWildcard(..)).then(|| "*".into()));
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &ast::Expr) -> ControlFlow<()> {
        match expr {
            ast::Expr::Identifier(name) => self.bare.extend([name.value.clone()]),
            ast::Expr::CompoundIdentifier(names) => {
                self.qualified.extend(names[1..].iter().map(|name| name.value.clone()))
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

/// Gives both sides' columns the value that SQL asks for, unless the query names them by their tables.
pub fn merge_keys(plan: LogicalPlan, query: &Statement) -> Res<LogicalPlan> {
    let mut uses = Uses::default();
    let _ = query.visit(&mut uses);
    let merged = plan.transform_up_with_subqueries(|node| {
        let LogicalPlan::Join(join) = &node else { return Ok(Transformed::no(node)) };
        if join.join_constraint != JoinConstraint::Using || !matches!(join.join_type, JoinType::Left | JoinType::Right | JoinType::Full) {
            return Ok(Transformed::no(node));
        }
        let mut columns = all_columns(&join.schema);
        for (left, right) in &join.on {
            let places = [left, right].map(|key| plan::column_of(key, &join.schema));
            let [Some(first), Some(second)] = places else { continue };
            let name = join.schema.field(first).name();
            let has = |names: &HashSet<String>| names.contains(name) || names.contains("*");
            if has(&uses.qualified) {
                if uses.bare.contains("*") || (has(&uses.bare) && join.join_type != JoinType::Left) {
                    return plan_err!("`{name}` of an outer join is used both with and without its table; join with ON instead of USING");
                }
                continue;
            }
            let value: Expr = match join.join_type {
                JoinType::Left => left.clone(),
                JoinType::Right => right.clone(),
                _ => plan::call("coalesce", vec![left.clone(), right.clone()])?,
            };
            for at in [first, second] {
                columns[at] = value.clone().alias_qualified(join.schema.qualified_field(at).0.cloned(), name);
            }
        }
        Ok(Transformed::yes(LogicalPlan::Projection(Projection::try_new(columns, Arc::new(node))?)))
    });
    Ok(merged?.data)
}
