//! The groups that one task has seen, each with the state of every aggregate.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::SchemaRef;
use datafusion_expr::{Aggregate, EmitTo, Expr, SortExpr};
use datafusion_physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion_physical_plan::aggregates::order::GroupClustering;
use serde::{Deserialize, Serialize};

use super::fold::Sorted;
use super::words::Words;
use super::{Fold, Function, Groups};
use crate::exec::eval::{Eval, evaluate};
use crate::exec::sizes::BATCH_ROWS;
use crate::exec::{Out, batch, hash};
use crate::fault::{Res, refuse};

#[derive(Serialize, Deserialize)]
pub struct Grouping {
    pub keys: Vec<Eval>,
    functions: Vec<Function>,
    /// The keys, and then the columns of each function's state.
    #[serde(with = "crate::travel::types")]
    pub states: SchemaRef,
    /// The keys, and then each function's value.
    #[serde(with = "crate::travel::types")]
    pub values: SchemaRef,
}

impl Grouping {
    pub fn new(node: &Aggregate) -> Res<Self> {
        let keys = Eval::all(&node.group_expr, node.input.schema())?;
        let functions = node.aggr_expr.iter().map(|expr| Function::new(expr, node.input.schema()));
        let functions = functions.collect::<Res<Vec<_>>>()?;
        let states = functions.iter().flat_map(|function| function.state.iter().cloned());
        let states = batch::unnamed(keys.iter().map(|key| key.data_type().clone()).chain(states));
        Ok(Self { keys, functions, states, values: batch::loose(node.schema.as_arrow()) })
    }

    /// Whether its table stays small whatever the rows.
    pub fn is_small(&self) -> bool {
        self.keys.is_empty() && !self.states.fields().iter().any(|f| f.data_type().is_nested())
    }

    /// The order in which some of its functions have to see their rows.
    pub fn required_order(&self, node: &Aggregate) -> Res<Option<Vec<SortExpr>>> {
        let needy = node.aggr_expr.iter().zip(&self.functions).filter(|(_, f)| f.needs_order());
        let mut orders = needy.filter_map(|(expr, _)| match expr.clone().unalias_nested().data {
            Expr::AggregateFunction(function) => Some(function.params.order_by),
            _ => None,
        });
        let first = orders.next();
        if orders.any(|other| Some(other) != first) {
            refuse!("these aggregates need their rows in different orders; compute them apart");
        }
        Ok(first)
    }

    /// The states of a batch, with each row as a group of its own.
    pub fn states_of(&self, batch: &RecordBatch) -> Res<RecordBatch> {
        let mut columns = evaluate(&self.keys, batch)?;
        for function in &self.functions {
            let (values, filter) = function.arguments(batch)?;
            columns.extend(function.fold(true)?.states_of(
                &values,
                filter.as_ref(),
                batch.num_rows(),
            )?);
        }
        batch::make(&self.states, columns, batch.num_rows())
    }
}

enum Keys {
    /// There is one group.
    None,
    Integer(Words),
    Other(Box<dyn GroupValues>),
}

impl Keys {
    fn intern(&mut self, keys: &[ArrayRef], groups: &mut Vec<usize>) -> Res {
        match self {
            Self::None => *groups = vec![0],
            Self::Integer(words) => words.intern(&keys[0], groups)?,
            Self::Other(known) => known.intern(keys, groups)?,
        }
        Ok(())
    }
}

pub struct Table<'a> {
    grouping: &'a Grouping,
    keys: Keys,
    folds: Vec<Box<dyn Fold>>,
    groups: Vec<usize>,
}

impl<'a> Table<'a> {
    /// An integer key that spans fewer than `dense_keys_max` values gets a slot for each.
    pub fn new(grouping: &'a Grouping, dense_keys_max: usize) -> Res<Self> {
        let types = Vec::from_iter(grouping.keys.iter().map(|key| key.data_type().clone()));
        let folds = grouping.functions.iter().map(|function| function.fold(!types.is_empty()));
        let folds = folds.collect::<Res<_>>()?;
        let keys = match &types[..] {
            [] => Keys::None,
            [of] if hash::is_integer(of) => Keys::Integer(Words::new(of.clone(), dense_keys_max)),
            _ => Keys::Other(new_group_values(batch::unnamed(types), &GroupClustering::None)?),
        };
        Ok(Self { grouping, keys, folds, groups: Vec::new() })
    }

    pub fn len(&self) -> usize {
        match &self.keys {
            Keys::None => 1,
            Keys::Integer(words) => words.len(),
            Keys::Other(known) => known.len(),
        }
    }

    pub fn bytes(&self) -> usize {
        let keys = match &self.keys {
            Keys::None => 0,
            Keys::Integer(words) => words.bytes(),
            Keys::Other(known) => known.size(),
        };
        keys + self.folds.iter().map(|fold| fold.bytes()).sum::<usize>()
    }

    pub fn is_dense(&self) -> bool {
        matches!(&self.keys, Keys::Integer(words) if words.is_dense())
    }

    /// Finds the group of each row. Returns it if it is the same for all.
    fn find(&mut self, keys: &[ArrayRef]) -> Res<Option<usize>> {
        if keys.iter().all(|key| batch::is_constant(key)) {
            self.keys.intern(
                &Vec::from_iter(keys.iter().map(|key| key.slice(0, 1))),
                &mut self.groups,
            )?;
            return Ok(Some(self.groups[0]));
        }
        self.keys.intern(keys, &mut self.groups).map(|()| None)
    }

    pub fn update(&mut self, batch: &RecordBatch) -> Res {
        let one = self.find(&evaluate(&self.grouping.keys, batch)?)?;
        let groups = Groups::new(one, &self.groups, batch.num_rows(), self.len());
        let sorted = Sorted::new(groups, self.folds.len());
        for (function, fold) in self.grouping.functions.iter().zip(&mut self.folds) {
            let (values, filter) = function.arguments(batch)?;
            fold.update(&values, filter.as_ref(), groups.with(sorted.as_ref()))?;
        }
        Ok(())
    }

    pub fn merge(&mut self, states: &RecordBatch) -> Res {
        if states.num_rows() == 0 {
            return Ok(());
        }
        let (keys, mut rest) = states.columns().split_at(self.grouping.keys.len());
        let one = self.find(keys)?;
        let groups = Groups::new(one, &self.groups, states.num_rows(), self.len());
        for (function, fold) in self.grouping.functions.iter().zip(&mut self.folds) {
            fold.merge(rest.split_off(..function.state.len()).expect("it has a state"), groups)?;
        }
        Ok(())
    }

    fn send(
        self,
        schema: &SchemaRef,
        columns_of: impl Fn(&mut dyn Fold) -> Res<Vec<ArrayRef>>,
        out: Out<'_>,
    ) -> Res {
        let rows = self.len();
        if rows == 0 {
            return Ok(());
        }
        let mut columns = match self.keys {
            Keys::None => Vec::new(),
            Keys::Integer(words) => vec![words.into_keys()?],
            Keys::Other(mut known) => known.emit(EmitTo::All)?,
        };
        for mut fold in self.folds {
            columns.extend(columns_of(&mut *fold)?);
        }
        batch::slices(batch::make(schema, columns, rows)?, BATCH_ROWS).try_for_each(out)
    }

    pub fn send_states(self, out: Out<'_>) -> Res {
        let schema = &self.grouping.states;
        self.send(schema, |fold| fold.states(), out)
    }

    pub fn send_values(self, out: Out<'_>) -> Res {
        let (schema, groups) = (&self.grouping.values, self.len());
        self.send(schema, |fold| Ok(vec![fold.values(groups)?]), out)
    }
}
