//! Logical plans: DataFusion's functions and optimiser, and the nodes that are Tidemill's own.

mod blank;
mod context;
mod formats;
mod guess;
mod nodes;
mod sample;

use datafusion_common::DFSchema;
use datafusion_expr::{Expr, LogicalPlan};

pub use context::{
    Context, aggregate, aggregate_call, analyze, call, higher_order, optimize, scalar, union,
    window, window_call,
};
pub use guess::{ColumnGuess, Guess, guess};
pub use nodes::{Custom, Op, custom, scan, scan_of, stand_in};
pub use sample::NAME as SAMPLE;

/// The column that an expression is, if it is no more than that.
pub fn column_of(expr: &Expr, schema: &DFSchema) -> Option<usize> {
    match expr {
        Expr::Alias(alias) => column_of(&alias.expr, schema),
        Expr::Column(column) => schema.maybe_index_of_column(column),
        _ => None,
    }
}

/// Whether it is better stored than computed twice.
pub fn is_worth_sharing(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Aggregate(_) | LogicalPlan::Sort(_) | LogicalPlan::Window(_) => true,
        LogicalPlan::Projection(node) => node.expr.iter().any(Expr::is_volatile),
        _ => custom(plan).is_some_and(|node| matches!(*node.op, Op::Map(_))),
    }
}

/// Runs code that recurses through a plan, on a stack that is deep enough for the largest allowed.
pub fn with_stack<T>(work: impl FnOnce() -> T) -> T {
    const BYTES: usize = if cfg!(debug_assertions) { 48 << 20 } else { 6 << 20 };
    stacker::maybe_grow(BYTES, 2 * BYTES, work)
}
