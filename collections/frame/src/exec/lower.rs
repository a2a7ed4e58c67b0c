//! Turns each node of a logical plan into pipes, and runs what has to come first.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_common::{DFSchema, ScalarValue};
use datafusion_expr::{Expr, FetchType, LogicalPlan, SkipType, TableScan, lit};
use futures::future::{BoxFuture, try_join_all};

use super::eval::Eval;
use super::filter::{Filter, Test, TestKind};
use super::hosted::Unnesting;
use super::join::{self, Hint};
use super::rel::{Origin, Pipe, Reading};
use super::steps::Number;
use super::{Engine, Rel, batch};
use crate::fault::{Res, refuse};
use crate::io::{Batches, Scan};
use crate::plan::{self, Op, column_of};

impl Rel {
    fn table(
        scan: Arc<dyn Scan>,
        schema: arrow::datatypes::SchemaRef,
        columns: Vec<usize>,
        tests: Vec<Test>,
    ) -> Res<Self> {
        let (partitions, inputs, own) =
            (0..scan.partitions(), scan.inputs(), batch::loose(&schema.project(&columns)?));
        let origin = Origin::Table(Reading { scan, schema, columns, tests });
        Ok(Self::of(own, vec![Pipe { origin, partitions, steps: Vec::new(), inputs }]))
    }

    fn of_batch(batch: RecordBatch) -> Res<Self> {
        let (schema, columns) = (batch.schema(), (0..batch.num_columns()).collect());
        Self::table(
            Arc::new(Batches::new(schema.clone(), vec![batch])),
            schema,
            columns,
            Vec::new(),
        )
    }

    pub(super) fn filter(self, tests: Vec<Test>, columns: Vec<usize>) -> Self {
        let schema =
            batch::unnamed(columns.iter().map(|&at| self.schema.field(at).data_type().clone()));
        let rising = columns.iter().position(|&at| Some(at) == self.rising);
        Self { rising, ..self.then(schema, Filter::new(tests, columns)) }
    }

    /// Drops the rows that the hints rule out, while scanning if it does nothing else.
    pub(super) fn hinted(mut self, hints: Vec<Hint>) -> Self {
        for Hint { columns, index, input } in hints {
            let test = Test { columns, kind: TestKind::Keys(index) };
            for pipe in &mut self.pipes {
                if let (Origin::Table(reading), []) = (&mut pipe.origin, &pipe.steps[..]) {
                    reading.tests.push(test.moved(|&at| reading.columns[at]));
                    pipe.inputs.push(input.clone());
                }
            }
        }
        self
    }

    /// Whether it is all the rows of a table, so that what is known of its size can be trusted.
    pub(super) fn is_whole_table(&self) -> bool {
        let is_whole = |pipe: &Pipe| matches!(&pipe.origin, Origin::Table(reading) if reading.tests.is_empty());
        self.stored.is_some() || self.broadcast == 0 && self.pipes.iter().all(is_whole)
    }
}

impl Engine {
    /// Lowers an optimised plan, once its subqueries of one value have run.
    pub(super) fn query(&self, plan: LogicalPlan) -> BoxFuture<'_, Res<Rel>> {
        Box::pin(async move {
            let mut found = Vec::new();
            plan.apply(|node| {
                node.apply_expressions(|expr| {
                    expr.apply(|part| {
                        if let Expr::ScalarSubquery(own) = part {
                            found.extend((!found.contains(own)).then(|| own.clone()));
                        }
                        Ok(TreeNodeRecursion::Continue)
                    })
                })
            })?;
            let mut values = Vec::new();
            for own in &found {
                if !own.outer_ref_columns.is_empty() {
                    refuse!(
                        "this subquery's use of the outer query is not supported; write it as a join"
                    );
                }
                let rows = self.fetch(self.query((*own.subquery).clone()).await?, 2).await?;
                values.push(match rows.num_rows() {
                    0 => ScalarValue::try_new_null(rows.column(0).data_type())?,
                    1 => ScalarValue::try_from_array(rows.column(0), 0)?,
                    _ => refuse!("a subquery that stands for one value gave several rows"),
                });
            }
            let fill = |part| match &part {
                Expr::ScalarSubquery(own) => {
                    let at = found.iter().position(|other| other == own).expect("it was found");
                    Ok(Transformed::yes(lit(values[at].clone())))
                }
                _ => Ok(Transformed::no(part)),
            };
            let plan = match found.is_empty() {
                true => plan,
                false => {
                    plan.transform_up(|node| node.map_expressions(|expr| expr.transform_up(fill)))?
                        .data
                }
            };
            self.lower(&plan, Vec::new()).await
        })
    }

    /// Lowers a plan that an operator has made in place of itself.
    pub(super) async fn derived(&self, plan: LogicalPlan) -> Res<Rel> {
        self.lower(&plan::analyze(plan)?, Vec::new()).await
    }

    pub(super) fn lower<'a>(
        &'a self,
        plan: &'a LogicalPlan,
        hints: Vec<Hint>,
    ) -> BoxFuture<'a, Res<Rel>> {
        Box::pin(async move {
            let rel = match self.shared(plan) {
                None => self.lower_node(plan, hints).await?,
                Some(shared) => match &mut *shared.lock().await {
                    Some(stored) => stored.rel(),
                    slot => slot
                        .insert(self.store(self.lower_node(plan, Vec::new()).await?).await?)
                        .rel(),
                },
            };
            let columns =
                (0..rel.schema.fields().len()).map(|at| Eval::column(at, &rel.schema)).collect();
            Ok(rel.project(batch::loose(plan.schema().as_arrow()), columns))
        })
    }

    fn lower_node<'a>(
        &'a self,
        plan: &'a LogicalPlan,
        hints: Vec<Hint>,
    ) -> BoxFuture<'a, Res<Rel>> {
        let schema = batch::loose(plan.schema().as_arrow());
        match plan {
            LogicalPlan::TableScan(node) => {
                Box::pin(async move { Ok(self.scan(node)?.hinted(hints)) })
            }
            LogicalPlan::SubqueryAlias(node) => self.lower(&node.input, hints),
            LogicalPlan::Subquery(node) => self.lower(&node.subquery, hints),
            LogicalPlan::Repartition(node) => self.lower(&node.input, hints),
            LogicalPlan::Projection(node) => Box::pin(self.project(node, hints)),
            LogicalPlan::Filter(node) => {
                Box::pin(self.filter(node, (0..schema.fields().len()).collect(), hints))
            }
            LogicalPlan::Aggregate(node) => Box::pin(self.aggregate(node, hints)),
            LogicalPlan::Join(node) => Box::pin(self.join(node, hints)),
            LogicalPlan::Window(node) => Box::pin(self.window(node)),
            LogicalPlan::Sort(node) => Box::pin(async move {
                let input = self
                    .lower(&node.input, if node.fetch.is_some() { Vec::new() } else { hints })
                    .await?;
                let sorted = self.sort(input, &node.expr, node.input.schema(), node.fetch).await?;
                let Some(rows) = node.fetch else { return Ok(sorted) };
                Ok(self.head(sorted, rows as u64).await?.rel())
            }),
            LogicalPlan::Limit(node) => Box::pin(async move {
                let (SkipType::Literal(skip), FetchType::Literal(fetch)) =
                    (node.get_skip_type()?, node.get_fetch_type()?)
                else {
                    refuse!("LIMIT and OFFSET take constants");
                };
                let (input, skip) = (self.lower(&node.input, Vec::new()).await?, skip as u64);
                let stored = match fetch {
                    Some(rows) => self.head(input, skip.saturating_add(rows as u64)).await?,
                    None => self.store(input).await?,
                };
                Ok(stored.slice(skip, u64::MAX).rel())
            }),
            LogicalPlan::Union(node) => Box::pin(async move {
                let parts =
                    try_join_all(node.inputs.iter().map(|input| self.lower(input, hints.clone())))
                        .await?;
                let alike = |part: Rel| {
                    let columns = (0..schema.fields().len())
                        .map(|at| Eval::column(at, &part.schema))
                        .collect();
                    part.project(schema.clone(), columns)
                };
                Ok(Rel::union(schema.clone(), parts.into_iter().map(alike)))
            }),
            LogicalPlan::Unnest(node) => Box::pin(async move {
                Ok(self.lower(&node.input, Vec::new()).await?.then(schema, Unnesting::new(node)))
            }),
            LogicalPlan::Extension(_) => {
                Box::pin(self.custom(plan::custom(plan).expect("it is ours")))
            }
            _ => Box::pin(async move { self.constant(plan) }),
        }
    }

    fn constant(&self, plan: &LogicalPlan) -> Res<Rel> {
        let schema = batch::loose(plan.schema().as_arrow());
        match plan {
            LogicalPlan::EmptyRelation(node) => {
                let rows = usize::from(node.produce_one_row);
                let nulls = schema
                    .fields()
                    .iter()
                    .map(|field| arrow::array::new_null_array(field.data_type(), rows));
                Rel::of_batch(batch::make(&schema, nulls.collect(), rows)?)
            }
            LogicalPlan::Values(node) => {
                let one = batch::make(&batch::unnamed([]), Vec::new(), 1)?;
                let column = |(at, field): (usize, &arrow::datatypes::FieldRef)| {
                    let cell = |row: &Vec<Expr>| {
                        batch::cast(
                            &Eval::new(&row[at], &DFSchema::empty())?.values(&one)?,
                            field.data_type(),
                        )
                    };
                    batch::concat(
                        &node.values.iter().map(cell).collect::<Res<Vec<_>>>()?,
                        field.data_type(),
                    )
                };
                let columns = schema.fields().iter().enumerate().map(column).collect::<Res<_>>()?;
                Rel::of_batch(batch::make(&schema, columns, node.values.len())?)
            }
            other => refuse!("this is not supported: {}", other.display()),
        }
    }

    fn scan(&self, node: &TableScan) -> Res<Rel> {
        let (scan, schema) = (plan::scan_of(node), node.source.schema());
        let columns =
            node.projection.clone().unwrap_or_else(|| (0..schema.fields().len()).collect());
        let whole = DFSchema::try_from_qualified_schema(node.table_name.clone(), &schema)?;
        let tests = node
            .filters
            .iter()
            .map(|filter| Test::all(filter, &whole))
            .collect::<Res<Vec<_>>>()?
            .concat();
        match self.poured_table(scan) {
            Some(stored) => Ok(stored.rel().filter(tests, columns)),
            None => Rel::table(scan.clone(), schema, columns, tests),
        }
    }

    async fn filter(
        &self,
        node: &datafusion_expr::Filter,
        columns: Vec<usize>,
        hints: Vec<Hint>,
    ) -> Res<Rel> {
        let input = self.lower(&node.input, hints).await?;
        let once = input.once || node.predicate.is_volatile();
        Ok(Rel { once, ..input.filter(Test::all(&node.predicate, node.input.schema())?, columns) })
    }

    async fn project(&self, node: &datafusion_expr::Projection, hints: Vec<Hint>) -> Res<Rel> {
        let from = node.input.schema();
        let hints = Hint::moved(&hints, |at| column_of(&node.expr[at], from));
        // A filter or a join need not copy the columns that only it reads.
        let (columns, narrow) = super::eval::narrowed(&node.expr, from)?;
        let (input, from) = match (&*node.input, join::inner(&node.input)) {
            (LogicalPlan::Filter(filter), _) => {
                (self.filter(filter, columns, hints).await?, &narrow)
            }
            (_, Some(join)) => (self.inner_joins(join, hints, Some(columns)).await?, &narrow),
            _ => (self.lower(&node.input, hints).await?, &**from),
        };
        let once = input.once || node.expr.iter().any(Expr::is_volatile);
        Ok(Rel {
            once,
            ..input.project(batch::loose(node.schema.as_arrow()), Eval::all(&node.expr, from)?)
        })
    }

    async fn custom(&self, node: &plan::Custom) -> Res<Rel> {
        let input = match (&*node.op, &node.input) {
            (Op::StandIn(rel, _), _) => return Ok(rel.clone()),
            (_, input) => self.lower(input.as_ref().expect("it has an input"), Vec::new()).await?,
        };
        let schema = batch::loose(node.schema.as_arrow());
        Ok(match &*node.op {
            Op::Map(mapper) => Rel { once: true, ..input.then(schema, mapper.clone()) },
            Op::Repartition(count) => self.store(input).await?.repartition(*count).rel(),
            Op::Position | Op::StandIn(..) => {
                let (mut input, mut starts) =
                    (input, (0..).map(|partition: u64| partition * plan::Custom::PARTITION_STRIDE));
                for pipe in &mut input.pipes {
                    let starts = starts.by_ref().take(pipe.partitions.len()).collect();
                    pipe.steps.push(tidemill_runtime::Portable::new(Number {
                        schema: schema.clone(),
                        first_partition: pipe.partitions.start,
                        starts,
                    }));
                }
                Rel { rising: Some(schema.fields().len() - 1), schema, stored: None, ..input }
            }
        })
    }
}
