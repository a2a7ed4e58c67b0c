//! Choosing, computing and ordering the rows and the columns of one frame.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use datafusion_common::DFSchema;
use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_expr as df;
use datafusion_expr::expr::WindowFunction;
use datafusion_expr::{ExprSchemable, LogicalPlan, LogicalPlanBuilder, ident};
use tidemill_runtime::{Error, Result};

use super::find_column;
use crate::exec::{Mapper, batch};
use crate::fault::{Res, refuse};
use crate::plan::{self, Custom, Op};
use crate::{DataFrame, Expr, Operand, SortKey, col};

const PARTITIONS_MAX: usize = 1 << 22;

pub(super) fn all_columns(schema: &DFSchema) -> Vec<df::Expr> {
    schema.iter().map(Into::into).collect()
}

/// An aggregate as the window function that gives each row its value.
pub(super) fn as_window(expr: df::Expr) -> df::Expr {
    let df::Expr::AggregateFunction(df::expr::AggregateFunction { func, params }) = expr else {
        return expr;
    };
    let mut call = WindowFunction::new(func, params.args);
    (call.params.distinct, call.params.filter, call.params.null_treatment) =
        (params.distinct, params.filter, params.null_treatment);
    call.into()
}

/// The name of each expression's column. Where two would be the same, each gets that of its function added.
pub(super) fn names(exprs: &[Expr], schema: &DFSchema) -> Res<Vec<String>> {
    let plain = Vec::from_iter(exprs.iter().map(|Expr { name, .. }| {
        let spelled = |root: &String| {
            find_column(schema.as_arrow(), root)
                .map_or(root.clone(), |at| schema.field(at).name().clone())
        };
        name.alias.clone().or(name.root.as_ref().map(spelled)).unwrap_or(name.function.into())
    }));
    let mut counts = std::collections::HashMap::<&String, usize>::new();
    plain.iter().for_each(|name| *counts.entry(name).or_default() += 1);
    let own = |(Expr { name, .. }, plain): (&Expr, &String)| match counts[plain] > 1
        && name.alias.is_none()
        && !name.function.is_empty()
    {
        true => format!("{plain}_{}", name.function),
        false => plain.clone(),
    };
    let (all, mut seen) =
        (Vec::from_iter(exprs.iter().zip(&plain).map(own)), std::collections::HashSet::new());
    if let Some(twice) = all.iter().find(|name| !seen.insert(*name)) {
        refuse!("two columns would be named `{twice}`; give one an `alias`");
    }
    Ok(all)
}

/// Gives up on an expression whose types do not fit.
pub(super) fn check(exprs: &[df::Expr], schema: &DFSchema) -> Res {
    let computed = Vec::from_iter(
        exprs.iter().filter(|expr| plan::column_of(expr, schema).is_none()).cloned(),
    );
    if !computed.is_empty() {
        let empty = LogicalPlan::EmptyRelation(df::EmptyRelation {
            produce_one_row: false,
            schema: Arc::new(schema.clone()),
        });
        let numbered = computed
            .into_iter()
            .enumerate()
            .map(|(at, expr)| expr.unalias().alias(format!("__{at}")));
        plan::optimize(LogicalPlanBuilder::from(empty).project(numbered)?.build()?)?;
    }
    Ok(())
}

pub(super) fn project(
    plan: LogicalPlan,
    exprs: Vec<df::Expr>,
    names: Vec<String>,
) -> Res<LogicalPlan> {
    check(&exprs, plan.schema())?;
    let named = exprs.into_iter().zip(names).map(|(expr, name)| expr.alias(name));
    Ok(LogicalPlan::Projection(df::Projection::try_new(named.collect(), Arc::new(plan))?))
}

/// Computes the windows and the aggregates in some expressions as further columns, and has the
/// expressions read those. The rows stay in their order.
fn with_windows(mut plan: LogicalPlan, exprs: Vec<df::Expr>) -> Res<(LogicalPlan, Vec<df::Expr>)> {
    let lift =
        |expr: df::Expr| Ok(expr.transform_up(|part| Ok(Transformed::yes(as_window(part))))?.data);
    let mut exprs = exprs.into_iter().map(lift).collect::<Res<Vec<_>>>()?;
    let is_grouped = |part: &df::Expr| {
        Ok(matches!(part, df::Expr::WindowFunction(call) if !call.params.partition_by.is_empty()))
    };
    let position = exprs
        .iter()
        .any(|expr| expr.exists(is_grouped).unwrap_or(false))
        .then(|| ident(Custom::POSITION).sort(true, false));
    if position.is_some() {
        plan = Custom::plan(Arc::new(Op::Position), plan)?;
    }
    let is_window = |part: &df::Expr| Ok(matches!(part, df::Expr::WindowFunction(_)));
    loop {
        let (mut calls, first) = (Vec::<df::Expr>::new(), plan.schema().fields().len());
        let mut innermost = |part: df::Expr| {
            let mut is_outer = false;
            part.apply_children(|child| {
                child
                    .exists(is_window)
                    .map(|found| is_outer |= found)
                    .map(|()| TreeNodeRecursion::Continue)
            })?;
            if is_outer || !is_window(&part)? {
                return Ok(Transformed::no(part));
            }
            let at = calls.iter().position(|call| *call == part).unwrap_or(calls.len());
            calls.extend((at == calls.len()).then_some(part));
            Ok(Transformed::new(
                ident(format!("__window{}", first + at)),
                true,
                TreeNodeRecursion::Jump,
            ))
        };
        exprs = exprs
            .into_iter()
            .map(|expr| Ok(expr.transform_down(&mut innermost)?.data))
            .collect::<Res<_>>()?;
        if calls.is_empty() {
            break;
        }
        let named = calls.into_iter().enumerate().map(|(at, mut call)| {
            if let df::Expr::WindowFunction(call) = &mut call {
                call.params.order_by.extend(position.clone());
            }
            call.alias(format!("__window{}", first + at))
        });
        plan = LogicalPlan::Window(df::Window::try_new(named.collect(), Arc::new(plan))?);
    }
    Ok((
        position
            .into_iter()
            .try_fold(plan.into(), |plan: LogicalPlanBuilder, key| plan.sort([key]))?
            .build()?,
        exprs,
    ))
}

/// Keeps only the first `width` columns of a plan.
fn narrowed(plan: LogicalPlan, width: usize) -> Res<LogicalPlan> {
    if plan.schema().fields().len() == width {
        Ok(plan)
    } else {
        Ok(LogicalPlanBuilder::from(plan).select(0..width)?.build()?)
    }
}

pub(super) fn build_all(exprs: &[Expr], schema: &DFSchema) -> Res<Vec<df::Expr>> {
    exprs.iter().map(|expr| expr.build(schema)).collect()
}

impl DataFrame {
    /// A frame whose columns `choose` gives, with their names, for the columns that this one has.
    fn choosing(
        &self,
        name: &'static str,
        exprs: Vec<Expr>,
        choose: impl Fn(&[Expr], &DFSchema) -> Res<(Vec<df::Expr>, Vec<String>)> + Send + Sync + 'static,
    ) -> Result<Self> {
        self.derive(name, &exprs.clone(), move |plan| {
            let (exprs, names) = choose(&exprs, plan.schema())?;
            if exprs.is_empty() {
                refuse!("a frame needs a column");
            }
            if super::group::is_summary(&exprs) {
                return super::group::summarise(plan, Vec::new(), exprs, names);
            }
            let (plan, exprs) = with_windows(plan, exprs)?;
            project(plan, exprs, names)
        })
    }

    /// These columns alone. If all are aggregates, there is one row.
    ///
    /// # Errors
    /// If a name or a type is wrong, or two columns would have the same name. So for all that follow.
    pub fn select(&self, columns: impl IntoIterator<Item: Into<Expr>>) -> Result<Self> {
        let exprs = columns.into_iter().map(Into::into).collect();
        self.choosing("select", exprs, |exprs, schema| {
            Ok((build_all(exprs, schema)?, names(exprs, schema)?))
        })
    }

    /// With one more column, or with another in place of the one of that name.
    pub fn with_column(&self, name: impl Into<String>, value: impl Operand) -> Result<Self> {
        self.with_columns([value.into_expr().alias(name)])
    }

    /// Like [`with_column`](Self::with_column), for several at once. None of them sees another.
    pub fn with_columns(&self, columns: impl IntoIterator<Item = Expr>) -> Result<Self> {
        self.choosing("with_column", columns.into_iter().collect(), |exprs, schema| {
            let (mut all, mut known) = (
                all_columns(schema),
                Vec::from_iter(schema.fields().iter().map(|field| field.name().clone())),
            );
            for (expr, name) in build_all(exprs, schema)?.into_iter().zip(names(exprs, schema)?) {
                let expr = expr.transform_up(|part| Ok(Transformed::yes(as_window(part))))?.data;
                match known.iter().position(|known| *known == name) {
                    Some(at) => all[at] = expr,
                    None => (all.push(expr), known.push(name)).0,
                }
            }
            Ok((all, known))
        })
    }

    /// With a column under another name.
    pub fn rename(&self, old: impl Into<String>, new: impl Into<String>) -> Result<Self> {
        let (old, new) = (old.into(), new.into());
        self.choosing("rename", Vec::new(), move |_, schema| {
            let at = find_column(schema.as_arrow(), &old)?;
            let own = |(place, field): (usize, &arrow::datatypes::FieldRef)| {
                col(field.name()).alias(if place == at { &new } else { field.name() })
            };
            Ok((
                all_columns(schema),
                names(&Vec::from_iter(schema.fields().iter().enumerate().map(own)), schema)?,
            ))
        })
    }

    /// Without these columns.
    pub fn drop(&self, columns: impl IntoIterator<Item: Into<String>>) -> Result<Self> {
        let columns = Vec::from_iter(columns.into_iter().map(Into::into));
        self.choosing("drop", Vec::new(), move |_, schema| {
            let dropped = columns
                .iter()
                .map(|name: &String| find_column(schema.as_arrow(), name))
                .collect::<Res<Vec<_>>>()?;
            let kept = schema.iter().enumerate().filter(|(at, _)| !dropped.contains(at));
            Ok(kept.map(|(_, field)| (field.into(), field.1.name().clone())).unzip())
        })
    }

    /// With a column [cast](Expr::cast) to another type.
    pub fn cast(&self, column: impl Into<String>, to: DataType) -> Result<Self> {
        self.with_columns([col(column).cast(to)])
    }

    /// The rows for which a condition is true, and not false or null.
    pub fn filter(&self, condition: Expr) -> Result<Self> {
        let kept = self.derive("filter", [&condition.clone()], move |plan| {
            let (width, condition) =
                (plan.schema().fields().len(), condition.build(plan.schema())?);
            let (plan, mut condition) = with_windows(plan, vec![condition])?;
            check(&condition, plan.schema())?;
            if !matches!(condition[0].get_type(plan.schema())?, DataType::Boolean | DataType::Null)
            {
                refuse!(
                    "a condition is true or false, but this is {}",
                    condition[0].get_type(plan.schema())?
                );
            }
            narrowed(LogicalPlanBuilder::from(plan).filter(condition.remove(0))?.build()?, width)
        });
        Ok(Self { index: self.index.clone(), ..kept? })
    }

    /// Without the rows that have a null in any of these columns, or if none are named, in any at all.
    pub fn drop_nulls(&self, columns: impl IntoIterator<Item: Into<Expr>>) -> Result<Self> {
        self.filter(Expr::of("", columns.into_iter().map(Into::into), |columns, schema| {
            let columns = if columns.is_empty() { all_columns(schema) } else { columns };
            Ok(df::utils::conjunction(columns.into_iter().map(df::Expr::is_not_null))
                .unwrap_or(df::lit(true)))
        }))
    }

    /// The first rows. Computing them reads little more than it has to.
    pub fn head(&self, rows: usize) -> Result<Self> {
        self.derive("head", [], move |plan| {
            Ok(LogicalPlanBuilder::from(plan)
                .limit(0, Some(rows.min(i64::MAX as usize)))?
                .build()?)
        })
    }

    /// In the order of some keys. Rows that tie stay in the order they had. NaN is greater than any number.
    pub fn sort(&self, keys: impl IntoIterator<Item: Into<SortKey>>) -> Result<Self> {
        let keys: Vec<SortKey> = keys.into_iter().map(Into::into).collect();
        let exprs = Vec::from_iter(keys.iter().map(|key| key.expr.clone()));
        self.derive("sort", &exprs.clone(), move |plan| {
            let (width, exprs) = (plan.schema().fields().len(), build_all(&exprs, plan.schema())?);
            let (plan, exprs) = with_windows(plan, exprs)?;
            check(&exprs, plan.schema())?;
            let expr = Vec::from_iter(
                exprs
                    .into_iter()
                    .zip(&keys)
                    .map(|(expr, key)| expr.sort(key.ascending, key.nulls_first)),
            );
            if expr.is_empty() {
                Ok(plan)
            } else {
                narrowed(
                    LogicalPlan::Sort(df::Sort { expr, input: Arc::new(plan), fetch: None }),
                    width,
                )
            }
        })
    }

    /// The rows with the greatest values of a column, greatest first, without a full sort.
    pub fn nlargest(&self, rows: usize, by: impl Into<Expr>) -> Result<Self> {
        let by = by.into();
        self.drop_nulls([by.clone()])?.sort([by.desc()])?.head(rows)
    }

    /// Like [`nlargest`](Self::nlargest), for the least.
    pub fn nsmallest(&self, rows: usize, by: impl Into<Expr>) -> Result<Self> {
        let by = by.into();
        self.drop_nulls([by.clone()])?.sort([by])?.head(rows)
    }

    /// With a last column that numbers the rows from 0.
    pub fn with_row_number(&self, name: impl Into<String>) -> Result<Self> {
        let number = Expr::of("", [], |_, _| row_number());
        self.with_column(name, number.cast(DataType::Int64) - 1i64)
    }

    /// Each row with this chance. Which are kept depends on the seed and on their positions alone.
    pub fn sample(&self, fraction: f64, seed: u64) -> Result<Self> {
        if !(0.0..=1.0).contains(&fraction) {
            return Err(Error::invalid(format_args!(
                "a fraction is between 0 and 1, not {fraction}"
            )));
        }
        let keeps =
            move || plan::call(plan::SAMPLE, vec![row_number()?, df::lit(fraction), df::lit(seed)]);
        self.filter(Expr::of("", [], move |_, _| keeps()))
    }

    /// The same rows in the same order, spread evenly over so many partitions.
    pub fn repartition(&self, partitions: usize) -> Result<Self> {
        if !(1..=PARTITIONS_MAX).contains(&partitions) {
            return Err(Error::invalid(format_args!(
                "a frame has 1 to {PARTITIONS_MAX} partitions, not {partitions}"
            )));
        }
        self.derive("repartition", [], move |plan| {
            Custom::plan(Arc::new(Op::Repartition(partitions)), plan)
        })
    }

    /// Replaces each partition that has rows by what a function makes of it, as one batch. The function is
    /// first called here with a batch of no rows, to learn the columns that it returns.
    ///
    /// # Errors
    /// Also what that call returns.
    #[track_caller]
    pub fn map_partitions<F, E>(&self, function: F) -> Result<Self>
    where
        F: Fn(RecordBatch) -> Result<RecordBatch, E> + Send + Sync + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        self.map_partitions_with((), move |(), batch| function(batch))
    }

    /// Like [`map_partitions`](Self::map_partitions), for a function that is given `arguments` instead of
    /// capturing them. They can then go to other processes, and a checkpoint knows when they change.
    ///
    /// # Errors
    /// As for that.
    #[track_caller]
    pub fn map_partitions_with<A: tidemill_runtime::Data, F, E>(
        &self,
        arguments: A,
        function: F,
    ) -> Result<Self>
    where
        F: Fn(&A, RecordBatch) -> Result<RecordBatch, E> + Send + Sync + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        let function = tidemill_runtime::Function::new(function);
        let unsendable = tidemill_runtime::spill::codec::encode(&function).err().map(|why| {
            tidemill_runtime::Error::from(why).context("cannot send `map_partitions` to a worker")
        });
        let code = function.id();
        let function =
            tidemill_runtime::Portable::<dyn crate::exec::OfBatch>::new((arguments, function));
        self.derive("map_partitions", [], move |plan| {
            let from = batch::loose(plan::analyze(plan.clone())?.schema().as_arrow());
            let to = crate::io::plain_schema(
                function.call(RecordBatch::new_empty(from.clone()))?.schema_ref(),
            )?;
            Custom::plan(
                Arc::new(Op::Map(Mapper { function: function.clone(), code, from, to })),
                plan,
            )
        })
        .map(|frame| frame.unsendable_if(unsendable))
    }
}

/// Counts the rows from 1, as they come.
fn row_number() -> crate::fault::Res<datafusion_expr::Expr> {
    plan::window_call("row_number", Vec::new(), Vec::new(), Vec::new(), None)
}
