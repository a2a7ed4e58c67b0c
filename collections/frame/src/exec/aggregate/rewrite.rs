//! Aggregates whose state would grow with their group, and grouping sets, as plans of plain ones.

use arrow::datatypes::DataType;
use datafusion_common::ScalarValue;
use datafusion_expr::expr::{AggregateFunction, NullTreatment};
use datafusion_expr::utils::grouping_set_to_exprlist;
use datafusion_expr::{
    Aggregate, Expr, ExprSchemable, GroupingSet, LogicalPlan, LogicalPlanBuilder, cast, ident, lit,
    when,
};

use crate::fault::{Res, refuse};
use crate::plan::{aggregate_call, call, union, window_call};

fn function(expr: &Expr) -> Option<&AggregateFunction> {
    match expr {
        Expr::Alias(alias) => function(&alias.expr),
        Expr::AggregateFunction(function) => Some(function),
        _ => None,
    }
}

pub fn is_distinct(expr: &Expr) -> bool {
    function(expr).is_some_and(|f| f.params.distinct && f.params.order_by.is_empty())
}

pub fn is_quantile(expr: &Expr) -> bool {
    let is_exact = |name| matches!(name, "median" | "percentile_cont");
    function(expr).is_some_and(|f| is_exact(f.func.name()) && !f.params.distinct)
}

pub fn is_unbounded(expr: &Expr) -> bool {
    is_distinct(expr) || is_quantile(expr)
}

fn null(of: &DataType) -> Res<Expr> {
    Ok(lit(ScalarValue::try_new_null(of)?))
}

/// The expressions under numbered names, and the columns of those names.
pub fn named(prefix: &str, exprs: &[Expr]) -> (Vec<Expr>, Vec<Expr>) {
    let name = |(at, expr): (usize, &Expr)| {
        (expr.clone().unalias().alias(format!("{prefix}{at}")), ident(format!("{prefix}{at}")))
    };
    exprs.iter().enumerate().map(name).unzip()
}

/// One aggregation for each set, one after the other.
pub fn grouping_sets(node: &Aggregate, input: LogicalPlan) -> Res<LogicalPlan> {
    const CUBE_KEYS_MAX: usize = 12;
    let sets: Vec<Vec<Expr>> = match &node.group_expr[..] {
        [Expr::GroupingSet(GroupingSet::GroupingSets(sets))] => sets.clone(),
        [Expr::GroupingSet(GroupingSet::Rollup(keys))] => {
            (0..=keys.len()).map(|len| keys[..len].to_vec()).collect()
        }
        [Expr::GroupingSet(GroupingSet::Cube(keys))] if keys.len() <= CUBE_KEYS_MAX => {
            let subset = |bits: usize| {
                (0..keys.len())
                    .filter(|at| bits >> at & 1 == 1)
                    .map(|at| keys[at].clone())
                    .collect()
            };
            (0..1 << keys.len()).map(subset).collect()
        }
        _ => refuse!("a CUBE can have {CUBE_KEYS_MAX} keys"),
    };
    let (all, (functions, values)) =
        (grouping_set_to_exprlist(&node.group_expr)?, named("__v", &node.aggr_expr));
    let part = |(at, set): (usize, &Vec<Expr>)| {
        let own: Vec<Expr> = all.iter().copied().filter(|key| set.contains(key)).cloned().collect();
        let (keys, names) = named("__k", &own);
        let (mut columns, mut names) = (Vec::new(), names.into_iter());
        let mut id = sets[..at].iter().filter(|other| *other == set).count() as u64;
        for (key, field) in all.iter().zip(node.schema.fields()) {
            id = id << 1 | u64::from(!set.contains(key));
            columns.push(
                names
                    .by_ref()
                    .take(set.contains(key).into())
                    .next()
                    .map_or_else(|| null(field.data_type()), Ok)?,
            );
        }
        columns.push(cast(lit(id), node.schema.field(all.len()).data_type().clone()));
        columns.extend(values.iter().cloned());
        let some = functions.is_empty().then(|| aggregate_call("count", vec![lit(1)]));
        let grouped = LogicalPlanBuilder::from(input.clone())
            .aggregate(keys, functions.iter().cloned().chain(some))?;
        Ok(grouped.project(named("__c", &columns).0)?.build()?)
    };
    union(sets.iter().enumerate().map(part).collect::<Res<_>>()?)
}

/// The distinct rows of the keys and a function's arguments, and then the function of those.
fn distinct(
    input: LogicalPlan,
    keys: &[Expr],
    function: &AggregateFunction,
) -> Res<LogicalPlanBuilder> {
    let ((mut inner, names), mut function) = (named("__k", keys), function.clone());
    let used = function.params.args.iter_mut().chain(function.params.filter.as_deref_mut());
    for (at, expr) in used.filter(|expr| !matches!(expr, Expr::Literal(..))).enumerate() {
        inner.push(std::mem::replace(expr, ident(format!("__a{at}"))).alias(format!("__a{at}")));
    }
    inner.extend(inner.is_empty().then(|| lit(true).alias("__any")));
    function.params.distinct = false;
    let rows = LogicalPlanBuilder::from(input).aggregate(inner, [] as [Expr; 0])?;
    Ok(rows.aggregate(names, [Expr::AggregateFunction(function).alias("__v0")])?)
}

/// What a quantile is of: its values, which of them count, and whether they rise.
fn subject(function: &AggregateFunction) -> (&Expr, Option<&Expr>, bool) {
    let params = &function.params;
    (&params.args[0], params.filter.as_deref(), params.order_by.first().is_none_or(|key| key.asc))
}

/// Quantiles of one subject: each value is counted, the counts are summed in order, and each quantile
/// lies on the line between the two values about its place.
fn quantiles(
    input: LogicalPlan,
    keys: &[Expr],
    functions: &[&AggregateFunction],
) -> Res<LogicalPlanBuilder> {
    let ((mut columns, names), (value, counts, rises)) =
        (named("__k", keys), subject(functions[0]));
    let float = |expr: Expr| cast(expr, DataType::Float64);
    let value =
        counts.map_or(Ok(value.clone()), |counts| when(counts.clone(), value.clone()).end())?;
    columns.push(value.clone().alias("__x"));
    let order = vec![ident("__x").sort(rises, false)];
    let sum = |frame| window_call("sum", vec![ident("__n")], names.clone(), order.clone(), frame);
    let sums = [
        sum(None)?.alias("__upto"),
        sum(Some(datafusion_expr::WindowFrame::new(None)))?.alias("__all"),
    ];
    let (mut ends, mut values) = (Vec::new(), names.clone());
    for (at, &function) in functions.iter().enumerate() {
        let share = function.params.args.get(1).cloned().unwrap_or(lit(0.5));
        let place = (float(ident("__all")) - lit(1.0)) * float(share);
        let [low, high, part] = ["low", "high", "part"].map(|name| format!("__{name}{at}"));
        for (name, round) in [(&low, "floor"), (&high, "ceil")] {
            let place = call(round, vec![place.clone()])?;
            let is_there = float(ident("__upto") - ident("__n"))
                .lt_eq(place.clone())
                .and(place.lt(float(ident("__upto"))));
            ends.push(
                aggregate_call("max", vec![when(is_there, float(ident("__x"))).end()?]).alias(name),
            );
        }
        ends.push(
            aggregate_call("max", vec![place.clone() - call("floor", vec![place])?]).alias(&part),
        );
        let (low, high) = (ident(low), ident(high));
        let between = when(low.clone().eq(high.clone()), low.clone())
            .otherwise(low.clone() + (high - low) * ident(part))?;
        let of = Expr::AggregateFunction(function.clone()).get_type(input.schema())?;
        values.push(cast(between, of).alias(format!("__v{at}")));
    }
    let counted = LogicalPlanBuilder::from(input)
        .aggregate(columns, [aggregate_call("count", vec![value]).alias("__n")])?;
    Ok(counted.window(sums)?.aggregate(names, ends)?.project(values)?)
}

/// Computes each distinct aggregate, and if it `sorts` each quantile, by itself, and puts the results of
/// each group together again.
pub fn split(node: &Aggregate, input: LogicalPlan, sorts: bool) -> Res<LogicalPlan> {
    let (keys, names) = named("__k", &node.group_expr);
    let (mut parts, mut plain, mut sorted) =
        (Vec::new(), Vec::new(), Vec::<Vec<(usize, &AggregateFunction)>>::new());
    for (at, expr) in node.aggr_expr.iter().enumerate() {
        match function(expr) {
            Some(own) if is_distinct(expr) => {
                parts.push((vec![at], distinct(input.clone(), &node.group_expr, own)?))
            }
            Some(own) if sorts && is_quantile(expr) => {
                match sorted.iter_mut().find(|all| subject(all[0].1) == subject(own)) {
                    Some(all) => all.push((at, own)),
                    None => sorted.push(vec![(at, own)]),
                }
            }
            _ => plain.push(at),
        }
    }
    for all in sorted {
        let (places, functions): (_, Vec<_>) = all.into_iter().unzip();
        parts.push((places, quantiles(input.clone(), &node.group_expr, &functions)?));
    }
    if !plain.is_empty() {
        let functions =
            named("__v", &Vec::from_iter(plain.iter().map(|&at| node.aggr_expr[at].clone()))).0;
        parts.push((plain, LogicalPlanBuilder::from(input).aggregate(keys, functions)?));
    }
    if parts.len() == 1 {
        return Ok(parts.remove(0).1.build()?);
    }
    let types = &node.schema.fields()[names.len()..];
    let padded = |(own, part): (Vec<usize>, LogicalPlanBuilder)| {
        let value = |at: usize| match own.iter().position(|&own| own == at) {
            Some(place) => Ok(ident(format!("__v{place}"))),
            None => null(types[at].data_type()),
        };
        let values = named("__w", &(0..types.len()).map(value).collect::<Res<Vec<_>>>()?).0;
        Ok(part.project(names.iter().cloned().chain(values))?.build()?)
    };
    let all = union(parts.into_iter().map(padded).collect::<Res<_>>()?)?;
    let found = (0..types.len()).map(|at| {
        let mut first = aggregate_call("first_value", vec![ident(format!("__w{at}"))]);
        if let Expr::AggregateFunction(first) = &mut first {
            first.params.null_treatment = Some(NullTreatment::IgnoreNulls);
        }
        first
    });
    Ok(LogicalPlanBuilder::from(all).aggregate(names, found)?.build()?)
}
