//! An aggregate function, and its states for many groups.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::datatypes::DataType;
use datafusion_common::DFSchema;
use datafusion_expr::execution_props::ExecutionProps;
use datafusion_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion_expr::{Accumulator, EmitTo, Expr, GroupsAccumulator};
use datafusion_physical_expr::GroupsAccumulatorAdapter;
use datafusion_physical_expr::aggregate::{AggregateFunctionExpr, LoweredAggregateBuilder};

use super::pick::Pick;
use super::sum::Summing;
use crate::exec::eval::{Eval, checked, evaluate};
use crate::fault::Res;
use crate::travel::{Scoped, Travel, serde_by_travel};

/// The group of each row of a batch.
#[derive(Clone, Copy)]
pub struct Groups<'a> {
    /// Set if all rows are of this group. Then `each` means nothing.
    pub one: Option<usize>,
    each: &'a [usize],
    pub rows: usize,
    /// How many groups there are by now.
    pub total: usize,
    pub sorted: Option<&'a Sorted>,
}

/// The rows of a batch that has few groups, group by group. Each state can then stay in a register,
/// where otherwise each row would wait for the one before it to be stored.
pub struct Sorted {
    rows: Vec<u32>,
    ends: Vec<u32>,
}

impl Sorted {
    /// `None` unless sorting costs less than it saves so many `folds`.
    pub fn new(groups: Groups<'_>, folds: usize) -> Option<Self> {
        const GROUPS_MAX: usize = 32;
        if groups.one.is_some() || folds < 3 || groups.total > GROUPS_MAX.min(groups.rows / 32) {
            return None;
        }
        let (mut next, mut rows, mut sum) = ([0u32; GROUPS_MAX], vec![0; groups.rows], 0);
        groups.each.iter().for_each(|&group| next[group % GROUPS_MAX] += 1);
        next.iter_mut().for_each(|count| (*count, sum) = (sum, sum + *count));
        for (row, &group) in (0..).zip(groups.each) {
            let at = &mut next[group % GROUPS_MAX];
            (rows[*at as usize], *at) = (row, *at + 1);
        }
        Some(Self { rows, ends: next[..groups.total].into() })
    }

    /// The rows of each group in turn, in their own order.
    pub fn groups(&self) -> impl Iterator<Item = &[u32]> {
        let starts = std::iter::once(&0).chain(&self.ends);
        starts.zip(&self.ends).map(|(&start, &end)| &self.rows[start as usize..end as usize])
    }
}

impl<'a> Groups<'a> {
    pub fn new(one: Option<usize>, each: &'a [usize], rows: usize, total: usize) -> Self {
        Self { one, each, rows, total, sorted: None }
    }

    pub fn with(self, sorted: Option<&'a Sorted>) -> Self {
        Self { sorted, ..self }
    }

    pub fn each(&self) -> Cow<'a, [usize]> {
        self.one.map_or(self.each.into(), |one| vec![one; self.rows].into())
    }
}

pub trait Fold {
    fn update(
        &mut self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
        groups: Groups<'_>,
    ) -> Res;

    fn merge(&mut self, states: &[ArrayRef], groups: Groups<'_>) -> Res;

    /// Takes out the states of all groups.
    fn states(&mut self) -> Res<Vec<ArrayRef>>;

    /// Takes out the values of the first so many groups. The rest move up.
    fn values(&mut self, groups: usize) -> Res<ArrayRef>;

    /// The states of rows that are each a group.
    fn states_of(
        &mut self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
        rows: usize,
    ) -> Res<Vec<ArrayRef>> {
        self.update(values, filter, Groups::new(None, &Vec::from_iter(0..rows), rows, rows))?;
        self.states()
    }

    fn bytes(&self) -> usize;
}

enum Kind {
    Sum(Summing),
    Pick { last: bool, skips_nulls: bool },
    Other,
}

pub struct Function {
    expr: Arc<AggregateFunctionExpr>,
    kind: Kind,
    arguments: Vec<Eval>,
    filter: Option<Eval>,
    pub state: Vec<DataType>,
    origin: Arc<Scoped>,
}

impl Travel for Function {
    type Form = Arc<Scoped>;

    fn pack(&self) -> Res<Self::Form> {
        Ok(self.origin.clone())
    }

    fn unpack(origin: Self::Form) -> Res<Self> {
        Self::new(&origin.expr, &origin.schema()?)
    }
}

serde_by_travel!(Function);

impl Function {
    pub fn new(expr: &Expr, schema: &DFSchema) -> Res<Self> {
        let (props, context) = (ExecutionProps::new(), PhysicalPlanningContext::default());
        let origin = Scoped::new(expr, schema)?;
        let lowered =
            LoweredAggregateBuilder::new(expr, schema, schema.as_arrow(), &props, &context)
                .build()?;
        let (expr, eval) = (lowered.aggregate, |expr| Eval::of(checked(expr, schema)?, schema));
        let order = expr.order_bys().iter().map(|key| key.expr.clone());
        let mut arguments =
            expr.expressions().into_iter().chain(order).map(eval).collect::<Res<Vec<_>>>()?;
        let (name, of) = (expr.fun().name(), expr.field().data_type().clone());
        let kind = match (name, &arguments[..]) {
            _ if expr.is_distinct() => Kind::Other,
            ("first_value" | "last_value", [_]) => {
                Kind::Pick { last: name == "last_value", skips_nulls: expr.ignore_nulls() }
            }
            (_, [only]) => Summing::new(name, only.data_type(), &of).map_or(Kind::Other, Kind::Sum),
            _ => Kind::Other,
        };
        let is_constant = |expr: &Arc<dyn datafusion_physical_expr::PhysicalExpr>| {
            let literal = expr.downcast_ref::<datafusion_physical_expr::expressions::Literal>();
            literal.is_some_and(|literal| !literal.value().is_null())
        };
        if name == "count" && matches!(kind, Kind::Sum(_)) && is_constant(&expr.expressions()[0]) {
            arguments.clear();
        }
        let state = match &kind {
            Kind::Sum(summing) => summing.state(),
            Kind::Pick { .. } => vec![of, DataType::Boolean],
            Kind::Other => expr.state_fields()?.iter().map(|f| f.data_type().clone()).collect(),
        };
        Ok(Self {
            expr,
            kind,
            arguments,
            filter: lowered.filter.map(eval).transpose()?,
            state,
            origin,
        })
    }

    pub fn needs_order(&self) -> bool {
        !self.expr.order_bys().is_empty() && self.expr.order_sensitivity().hard_requires()
    }

    /// The function's arguments for a batch, and which of its rows count.
    pub fn arguments(&self, batch: &RecordBatch) -> Res<(Vec<ArrayRef>, Option<BooleanArray>)> {
        let Some(filter) = &self.filter else {
            return Ok((evaluate(&self.arguments, batch)?, None));
        };
        let mask = filter.mask(batch)?;
        let mask = BooleanArray::new(
            super::sum::counted(&[], Some(&mask)).expect("it has a filter"),
            None,
        );
        let values = evaluate(&self.arguments, batch).or_else(|_| {
            // The filter may be there to keep rows from an expression that fails on them.
            let kept =
                evaluate(&self.arguments, &arrow::compute::filter_record_batch(batch, &mask)?)?;
            let spread = |values: &ArrayRef| {
                let mut next = 0..;
                let places =
                    mask.values().iter().map(|kept| next.by_ref().take(kept.into()).next());
                crate::exec::batch::take(values, &places.collect())
            };
            kept.iter().map(spread).collect()
        })?;
        Ok((values, Some(mask)))
    }

    pub fn fold(&self, has_groups: bool) -> Res<Box<dyn Fold>> {
        let expr = self.expr.clone();
        Ok(match &self.kind {
            Kind::Sum(summing) => summing.fold(),
            &Kind::Pick { last, skips_nulls } => {
                Box::new(Pick::new(self.state[0].clone(), last, skips_nulls))
            }
            Kind::Other if !has_groups => Box::new(expr.create_accumulator()?),
            Kind::Other if expr.groups_accumulator_supported() => {
                Box::new(expr.create_groups_accumulator()?)
            }
            Kind::Other => {
                let adapter = GroupsAccumulatorAdapter::new(move || expr.create_accumulator());
                Box::new(Box::new(adapter) as Box<dyn GroupsAccumulator>)
            }
        })
    }
}

impl Fold for Box<dyn GroupsAccumulator> {
    fn update(
        &mut self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
        groups: Groups<'_>,
    ) -> Res {
        Ok(self.update_batch(values, &groups.each(), filter, groups.total)?)
    }

    fn merge(&mut self, states: &[ArrayRef], groups: Groups<'_>) -> Res {
        Ok(self.merge_batch(states, &groups.each(), groups.total)?)
    }

    fn states(&mut self) -> Res<Vec<ArrayRef>> {
        Ok(self.state(EmitTo::All)?)
    }

    fn values(&mut self, groups: usize) -> Res<ArrayRef> {
        Ok(self.evaluate(EmitTo::First(groups))?)
    }

    fn states_of(
        &mut self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
        _: usize,
    ) -> Res<Vec<ArrayRef>> {
        Ok(self.convert_to_state(values, filter)?)
    }

    fn bytes(&self) -> usize {
        self.size()
    }
}

impl Fold for Box<dyn Accumulator> {
    fn update(&mut self, values: &[ArrayRef], filter: Option<&BooleanArray>, _: Groups<'_>) -> Res {
        let Some(filter) = filter else { return Ok(self.update_batch(values)?) };
        let kept = values.iter().map(|values| arrow::compute::filter(values, filter));
        Ok(self.update_batch(&kept.collect::<Result<Vec<_>, _>>()?)?)
    }

    fn merge(&mut self, states: &[ArrayRef], _: Groups<'_>) -> Res {
        Ok(self.merge_batch(states)?)
    }

    fn states(&mut self) -> Res<Vec<ArrayRef>> {
        self.state()?.iter().map(|value| Ok(value.to_array()?)).collect()
    }

    fn values(&mut self, _: usize) -> Res<ArrayRef> {
        Ok(self.evaluate()?.to_array()?)
    }

    fn bytes(&self) -> usize {
        self.size()
    }
}
