//! Guesses how large a plan's result is. They only order the work: what is measured decides.

use std::collections::HashMap;

use arrow::datatypes::DataType;
use datafusion_common::{DFSchema, JoinType, ScalarValue};
use datafusion_expr::utils::split_conjunction;
use datafusion_expr::{BinaryExpr, Expr, FetchType, LogicalPlan, Operator};

use super::{Op, column_of, custom, scan_of};

#[derive(Clone)]
pub struct ColumnGuess {
    /// How many values it may have, in the table that it comes from.
    pub distinct: f64,
    pub range: Option<(f64, f64)>,
    pub width: f64,
}

impl ColumnGuess {
    /// For a column of which only the type is known.
    pub fn of(of: &DataType, rows: f64) -> Self {
        Self { distinct: rows, range: None, width: of.primitive_width().unwrap_or(32) as f64 }
    }

    /// A value as a point of a [range](Self::range).
    pub fn point(value: &ScalarValue) -> Option<f64> {
        let value = if value.data_type().is_temporal() {
            value.cast_to(&DataType::Int64).ok()?
        } else {
            value.clone()
        };
        match value.data_type().is_numeric().then(|| value.cast_to(&DataType::Float64))? {
            Ok(ScalarValue::Float64(point)) => point,
            _ => None,
        }
    }
}

#[derive(Clone)]
pub struct Guess {
    pub rows: f64,
    pub columns: Vec<ColumnGuess>,
    /// What part of its tables' rows is left.
    pub share: f64,
    /// Whether the columns' guesses rest on statistics.
    pub is_measured: bool,
}

impl Guess {
    pub fn of(schema: &arrow::datatypes::Schema, rows: f64) -> Self {
        let columns =
            schema.fields().iter().map(|field| ColumnGuess::of(field.data_type(), rows)).collect();
        Self { rows, columns, share: 1.0, is_measured: false }
    }

    pub fn width(&self) -> f64 {
        self.columns.iter().map(|column| column.width).sum::<f64>().max(1.0)
    }

    pub fn bytes(&self) -> f64 {
        self.rows * self.width()
    }

    /// How many combinations of values some columns may have.
    pub fn domain(&self, columns: &[usize]) -> f64 {
        let each = || columns.iter().map(|&at| self.columns[at].distinct);
        each().product::<f64>().min(each().fold(self.rows / self.share, f64::max)).max(1.0)
    }

    fn keeping(self, share: f64) -> Self {
        let share = share.clamp(1e-9, 1.0);
        Self { rows: self.rows * share, share: self.share * share, ..self }
    }

    fn computed(&self, expr: &Expr, from: &DFSchema, of: &DataType) -> ColumnGuess {
        if let Some(at) = column_of(expr, from) {
            return self.columns[at].clone();
        }
        let read = Vec::from_iter(
            expr.column_refs().into_iter().filter_map(|column| from.maybe_index_of_column(column)),
        );
        ColumnGuess::of(of, self.domain(&read))
    }

    /// What part of the rows meet a condition.
    fn passing(&self, condition: &Expr, schema: &DFSchema) -> f64 {
        let (mut share, mut bounds) = (1.0, HashMap::<usize, (f64, f64)>::new());
        let one_value = |expr: &Expr| {
            let column = column_of(expr, schema)
                .map(|at| &self.columns[at])
                .filter(|column| column.range.is_some());
            column.map_or(0.1, |column| 1.0 / column.distinct.clamp(1.0, 1000.0))
        };
        for part in split_conjunction(condition) {
            share *= match part {
                Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
                    let bounded =
                        column_of(left, schema).and_then(|at| Some((at, self.columns[at].range?)));
                    match (op, bounded.zip(right.as_literal().and_then(ColumnGuess::point))) {
                        (Operator::Or, _) => {
                            (self.passing(left, schema) + self.passing(right, schema)).min(1.0)
                        }
                        (Operator::Eq, _) => one_value(left),
                        (Operator::NotEq, _) => 0.9,
                        (
                            Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq,
                            Some(((at, range), point)),
                        ) => {
                            let (low, high) = bounds.entry(at).or_insert(range);
                            match op {
                                Operator::Lt | Operator::LtEq => *high = high.min(point),
                                _ => *low = low.max(point),
                            }
                            1.0
                        }
                        _ => 0.4,
                    }
                }
                Expr::InList(list) if !list.negated => {
                    (list.list.len() as f64 * one_value(&list.expr)).min(0.8)
                }
                Expr::Like(like) if !like.negated => 0.1,
                Expr::InList(_) | Expr::Like(_) | Expr::IsNotNull(_) | Expr::Not(_) => 0.9,
                _ => 0.3,
            };
        }
        let part = |(at, (low, high)): (usize, (f64, f64))| {
            self.columns[at]
                .range
                .map_or(1.0, |(least, most)| ((high - low) / (most - least)).max(0.001))
        };
        share * bounds.into_iter().map(part).product::<f64>()
    }
}

pub fn guess(plan: &LogicalPlan) -> Guess {
    let schema = plan.schema();
    let of = |at: usize| schema.field(at).data_type();
    match plan {
        LogicalPlan::TableScan(node) => {
            let table = scan_of(node).guess();
            let whole =
                DFSchema::try_from_qualified_schema(node.table_name.clone(), &node.source.schema());
            let condition = datafusion_expr::utils::conjunction(node.filters.iter().cloned());
            let share = condition
                .zip(whole.ok())
                .map_or(1.0, |(condition, whole)| table.passing(&condition, &whole));
            let columns = node
                .projection
                .as_ref()
                .map(|picked| picked.iter().map(|&at| table.columns[at].clone()).collect());
            Guess { columns: columns.unwrap_or_else(|| table.columns.clone()), ..table }
                .keeping(share)
        }
        LogicalPlan::Filter(node) => {
            let input = guess(&node.input);
            let share = input.passing(&node.predicate, schema);
            input.keeping(share)
        }
        LogicalPlan::Projection(node) => {
            let input = guess(&node.input);
            let columns = node
                .expr
                .iter()
                .enumerate()
                .map(|(at, expr)| input.computed(expr, node.input.schema(), of(at)));
            Guess { columns: columns.collect(), ..input }
        }
        LogicalPlan::Aggregate(node) if !matches!(node.group_expr[..], [Expr::GroupingSet(_)]) => {
            let (input, keys) = (guess(&node.input), node.group_expr.iter().enumerate());
            let mut columns = Vec::from_iter(
                keys.map(|(at, key)| input.computed(key, node.input.schema(), of(at))),
            );
            let rows =
                columns.iter().map(|key| key.distinct).product::<f64>().min(input.rows).max(1.0);
            columns.extend(
                (columns.len()..schema.fields().len()).map(|at| ColumnGuess::of(of(at), rows)),
            );
            Guess { rows, columns, share: 1.0, ..input }
        }
        LogicalPlan::Join(node) => {
            let (left, right) = (guess(&node.left), guess(&node.right));
            let domain = |side: &Guess, schema: &DFSchema, keys: Vec<&Expr>| {
                let read = keys
                    .into_iter()
                    .flat_map(Expr::column_refs)
                    .filter_map(|column| schema.maybe_index_of_column(column));
                side.domain(&read.collect::<Vec<_>>())
            };
            let (lefts, rights) = node.on.iter().map(|(a, b)| (a, b)).unzip();
            let domain = domain(&left, node.left.schema(), lefts).min(domain(
                &right,
                node.right.schema(),
                rights,
            ));
            let (pairs, share) = (left.rows * right.rows / domain, left.share * right.share);
            let mut all = match node.join_type {
                JoinType::LeftSemi => left.keeping(right.rows / domain),
                JoinType::RightSemi => right.keeping(left.rows / domain),
                JoinType::LeftAnti | JoinType::LeftMark => left,
                JoinType::RightAnti | JoinType::RightMark => right,
                kind => {
                    let rows = if kind == JoinType::Inner {
                        pairs
                    } else {
                        pairs.max(left.rows).max(right.rows)
                    };
                    Guess {
                        rows,
                        share,
                        columns: [left.columns, right.columns].concat(),
                        is_measured: left.is_measured,
                    }
                }
            };
            all.columns.resize(schema.fields().len(), ColumnGuess::of(&DataType::Boolean, 2.0));
            all
        }
        _ if let Some(Op::StandIn(_, guess)) = custom(plan).map(|node| &*node.op) => guess.clone(),
        _ => {
            let mut inputs = Vec::from_iter(plan.inputs().into_iter().map(guess));
            let most = match plan {
                LogicalPlan::Limit(node)
                    if let Ok(FetchType::Literal(fetch)) = node.get_fetch_type() =>
                {
                    fetch
                }
                LogicalPlan::Sort(node) => node.fetch,
                _ => None,
            };
            let rows = inputs
                .iter()
                .map(|input| input.rows)
                .sum::<f64>()
                .min(most.unwrap_or(usize::MAX) as f64)
                .max(1.0);
            match inputs.pop().filter(|input| input.columns.len() == schema.fields().len()) {
                Some(input) => Guess { rows, ..input },
                None => Guess::of(schema.as_arrow(), rows),
            }
        }
    }
}
