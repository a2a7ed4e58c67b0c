//! Grouping, and what is built on it: distinct rows, counts and summaries.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_expr as df;
use datafusion_expr::{LogicalPlan, LogicalPlanBuilder, ident};
use tidemill_runtime::{Error, Result};

use super::select::{all_columns, build_all, check, names, project};
use crate::fault::{Res, refuse};
use crate::plan::{self, Custom, Op};
use crate::{DataFrame, Expr, col, count};

/// Whether an expression has a value for each row of its own, and whether it has an aggregate.
fn reads(expr: &df::Expr) -> (bool, bool) {
    let (mut rows, mut aggregates) = (false, false);
    let _ = expr.apply(|part| {
        rows |= matches!(part, df::Expr::Column(_) | df::Expr::WindowFunction(_));
        let is_aggregate = matches!(part, df::Expr::AggregateFunction(_));
        aggregates |= is_aggregate;
        Ok(if is_aggregate { TreeNodeRecursion::Jump } else { TreeNodeRecursion::Continue })
    });
    (rows, aggregates)
}

/// Whether some expressions make one row of a whole frame.
pub(super) fn is_summary(exprs: &[df::Expr]) -> bool {
    exprs.iter().any(|expr| reads(expr).1) && !exprs.iter().any(|expr| reads(expr).0)
}

/// A row for each group: its keys, and then some expressions of aggregates.
pub(super) fn summarise(
    plan: LogicalPlan,
    keys: Vec<df::Expr>,
    values: Vec<df::Expr>,
    names: Vec<String>,
) -> Res<LogicalPlan> {
    if let Some(at) = values.iter().position(|value| reads(value).0) {
        refuse!(
            "`{}` has a value for each row; give it an aggregate, such as `first` or `mean`",
            names[keys.len() + at]
        );
    }
    let mut calls = Vec::<df::Expr>::new();
    let mut lift = |part: df::Expr| {
        if !matches!(part, df::Expr::AggregateFunction(_)) {
            return Ok(Transformed::no(part));
        }
        let at = calls.iter().position(|call| *call == part).unwrap_or(calls.len());
        calls.extend((at == calls.len()).then_some(part));
        Ok(Transformed::new(ident(format!("__value{at}")), true, TreeNodeRecursion::Jump))
    };
    let values = values
        .into_iter()
        .map(|value| Ok(value.transform_down(&mut lift)?.data))
        .collect::<Res<Vec<_>>>()?;
    let is_nested = |part: &df::Expr| {
        Ok(matches!(part, df::Expr::AggregateFunction(_) | df::Expr::WindowFunction(_)))
    };
    let arguments = calls.iter().flat_map(|call| {
        if let df::Expr::AggregateFunction(call) = call { &call.params.args[..] } else { &[] }
    });
    let read = Vec::from_iter(keys.iter().chain(arguments).cloned());
    if read.iter().any(|expr| expr.exists(is_nested).unwrap_or(false)) {
        refuse!(
            "a key or an aggregate cannot have an aggregate or a window in it; compute that with `with_column` first"
        );
    }
    check(&read, plan.schema())?;
    let numbered = |exprs: Vec<df::Expr>, name: &str| {
        Vec::from_iter(
            exprs.into_iter().enumerate().map(|(at, expr)| expr.alias(format!("{name}{at}"))),
        )
    };
    let shown = (0..keys.len()).map(|at| ident(format!("__key{at}"))).chain(values).collect();
    let grouped = df::Aggregate::try_new(
        Arc::new(plan),
        numbered(keys, "__key"),
        numbered(calls, "__value"),
    )?;
    project(LogicalPlan::Aggregate(grouped), shown, names)
}

/// A frame with keys, which has yet to get its aggregates.
#[derive(Debug, Clone)]
#[must_use]
pub struct GroupBy {
    frame: DataFrame,
    keys: Vec<Expr>,
    is_sorted: bool,
}

impl GroupBy {
    /// A row for each group, with its keys and then these aggregates. Rows whose keys are null are a group too.
    ///
    /// # Errors
    /// If a name or a type is wrong, or an expression is not an aggregate.
    pub fn agg(&self, aggregates: impl IntoIterator<Item = Expr>) -> Result<DataFrame> {
        let (width, all) =
            (self.keys.len(), Vec::from_iter(self.keys.iter().cloned().chain(aggregates)));
        let grouped = self.frame.derive("group_by", &all.clone(), move |plan| {
            let (mut keys, names) = (build_all(&all, plan.schema())?, names(&all, plan.schema())?);
            let values = keys.split_off(width);
            summarise(plan, keys, values, names)
        })?;
        if self.is_sorted { grouped.sort(&grouped.columns()[..width]) } else { Ok(grouped) }
    }

    /// The number of rows in each group, in a column `count`.
    ///
    /// # Errors
    /// As for [`agg`](Self::agg).
    pub fn count(&self) -> Result<DataFrame> {
        self.agg([count()])
    }
}

impl DataFrame {
    /// Groups the rows by columns or expressions. The groups come in no particular order.
    pub fn group_by(&self, keys: impl IntoIterator<Item: Into<Expr>>) -> GroupBy {
        GroupBy {
            frame: self.clone(),
            keys: keys.into_iter().map(Into::into).collect(),
            is_sorted: false,
        }
    }

    /// Groups the rows by the [period](Expr::floor_time) that a time lies in. The periods come in order, and
    /// those without rows are left out.
    pub fn resample(&self, time: impl Into<String>, period: impl Into<String>) -> GroupBy {
        let time = time.into();
        GroupBy { is_sorted: true, ..self.group_by([col(&time).floor_time(period).alias(time)]) }
    }

    /// Each different row once, in no particular order.
    ///
    /// # Errors
    /// If a column cannot be compared.
    pub fn unique(&self) -> Result<Self> {
        self.derive("unique", [], |plan| Ok(LogicalPlanBuilder::from(plan).distinct()?.build()?))
    }

    /// The first of the rows that are equal in these columns, or if none are named, in all. They stay in order.
    ///
    /// # Errors
    /// If a name is wrong.
    pub fn drop_duplicates(&self, columns: impl IntoIterator<Item: Into<Expr>>) -> Result<Self> {
        let keys = Vec::from_iter(columns.into_iter().map(Into::into));
        self.derive("drop_duplicates", &keys.clone(), move |plan| {
            let (all, fields) = (all_columns(plan.schema()), plan.schema().fields().clone());
            let keys = if keys.is_empty() { all.clone() } else { build_all(&keys, plan.schema())? };
            let firsts = all
                .into_iter()
                .chain([ident(Custom::POSITION)])
                .map(|column| plan::aggregate_call("first_value", vec![column]));
            let names = (0..keys.len())
                .map(|at| format!("__group{at}"))
                .chain(fields.iter().map(|field| field.name().clone()));
            let (names, shown) = (
                names.chain([Custom::POSITION.into()]).collect(),
                keys.len()..keys.len() + fields.len(),
            );
            let kept = summarise(
                Custom::plan(Arc::new(Op::Position), plan)?,
                keys,
                firsts.collect(),
                names,
            )?;
            Ok(LogicalPlanBuilder::from(kept)
                .sort_by([ident(Custom::POSITION)])?
                .select(shown)?
                .build()?)
        })
    }

    /// Each value of a column with its `count`, commonest first, and then by value.
    ///
    /// # Errors
    /// If the name is wrong.
    pub fn value_counts(&self, column: impl Into<Expr>) -> Result<Self> {
        let counts = self.group_by([column]).count()?;
        let names = counts.columns();
        counts.sort([col(&names[1]).desc(), col(&names[0]).asc()])
    }

    /// The count, mean, standard deviation, least value, quartiles and greatest value of each column of
    /// numbers, with a row for each of those.
    ///
    /// # Errors
    /// If it has no such column.
    pub fn describe(&self) -> Result<Self> {
        const STATISTICS: [&str; 8] = ["count", "mean", "std", "min", "25%", "50%", "75%", "max"];
        if !self.dtypes().iter().any(|(_, of)| of.is_numeric()) {
            return Err(Error::invalid("there is no column of numbers to describe"));
        }
        self.derive("describe", [], |plan| {
            let numeric =
                plan.schema().fields().iter().filter(|field| field.data_type().is_numeric());
            let mut names = Vec::from_iter(numeric.map(|field| field.name().clone()));
            let list = |name: &String| {
                let x = || col(name).cast(DataType::Float64);
                let all = [
                    x().count().cast(DataType::Float64),
                    x().mean(),
                    x().std(),
                    x().min(),
                    x().quantile(0.25),
                    x().quantile(0.5),
                    x().quantile(0.75),
                    x().max(),
                ];
                crate::call("make_array", all).build(plan.schema())
            };
            let mut lists = names.iter().map(list).collect::<Res<Vec<_>>>()?;
            lists.insert(0, plan::call("make_array", STATISTICS.map(df::lit).into())?);
            let mut own = String::from("statistic");
            while names.contains(&own) {
                own.push('_');
            }
            names.insert(0, own);
            let row = summarise(plan, Vec::new(), lists, names)?;
            let columns = row.schema().columns();
            Ok(LogicalPlanBuilder::from(row)
                .unnest_columns_with_options(columns, Default::default())?
                .build()?)
        })
    }
}
