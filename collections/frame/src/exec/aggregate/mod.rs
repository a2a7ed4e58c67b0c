//! Grouping: each task combines what it can, and the states that it is left with are exchanged by
//! key and merged, in the order of their rows.

mod fold;
mod pick;
mod rewrite;
mod spread;
mod sum;
mod table;
mod words;

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion_expr::{Aggregate, Expr};
use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Lease;

pub use fold::{Fold, Function, Groups};
pub use rewrite::named;
pub use spread::Spread;
pub use sum::{counted, narrow};
use table::{Grouping, Table};

use super::eval::Eval;
use super::join::Hint;
use super::store::{self, Layout, Piece};
use super::{Cx, Engine, Operator, Out, Rel, Sizes, Source, Step};
use crate::fault::Res;
use crate::plan::{self, guess};

/// A table with more groups than this has left the cache, so it has to be earning its keep.
const TRIAL_GROUPS: usize = 96 << 10;
/// After a trial that failed, this many times as many rows are passed on as they are.
const PASSED_PER_TRIED: usize = 64;

/// So many groups fit in a table if their states are small.
fn dense_keys_max(sizes: Sizes) -> usize {
    sizes.table() / 24
}

#[derive(Serialize, Deserialize)]
struct Combine(Arc<Grouping>);

struct Combining<'a> {
    grouping: &'a Grouping,
    cx: Cx<'a>,
    table: Table<'a>,
    rows: usize,
    /// How many rows are still to be passed on without combining.
    passing: usize,
    lease: Lease,
}

impl Step for Combine {
    fn name(&self) -> &str {
        "combine"
    }

    fn reduces(&self) -> bool {
        true
    }

    fn memory(&self, sizes: Sizes) -> usize {
        if self.0.is_small() { 0 } else { 3 * sizes.table() }
    }

    fn start<'a>(&'a self, cx: Cx<'a>) -> Res<Box<dyn Operator + 'a>> {
        let (grouping, lease) = (&*self.0, cx.lease("groups", 0)?);
        Ok(Box::new(Combining {
            grouping,
            cx,
            table: Table::new(grouping, dense_keys_max(cx.sizes))?,
            rows: 0,
            passing: 0,
            lease,
        }))
    }
}

impl Operator for Combining<'_> {
    fn push(&mut self, batch: RecordBatch, out: Out<'_>) -> Res {
        if self.passing > 0 {
            self.passing = self.passing.saturating_sub(batch.num_rows());
            return out(self.grouping.states_of(&batch)?);
        }
        self.table.update(&batch)?;
        self.rows += batch.num_rows();
        let (groups, bytes) = (self.table.len(), self.table.bytes());
        self.cx.cover(&mut self.lease, bytes / 2 * 3)?;
        let (is_full, reduces) = (bytes > self.cx.sizes.table(), groups < self.rows / 16 * 13);
        let is_tried = is_full || (groups > TRIAL_GROUPS && !self.table.is_dense());
        if !reduces && is_tried && !self.grouping.keys.is_empty() {
            self.passing = PASSED_PER_TRIED * self.rows;
        }
        if is_full || self.passing > 0 { self.finish(out) } else { Ok(()) }
    }

    fn finish(&mut self, out: Out<'_>) -> Res {
        if std::mem::take(&mut self.rows) == 0 {
            return Ok(());
        }
        let fresh = Table::new(self.grouping, dense_keys_max(self.cx.sizes))?;
        std::mem::replace(&mut self.table, fresh).send_states(out)
    }
}

/// The groups of each bucket of states.
#[derive(Serialize, Deserialize)]
struct Merge(Arc<Grouping>, Layout);

impl Source for Merge {
    fn name(&self) -> String {
        "merge groups".into()
    }

    fn partitions(&self) -> usize {
        self.1.partitions.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        4 * self.1.weight(partition)
    }

    fn memory(&self, sizes: Sizes) -> usize {
        let largest = self.1.partitions.iter().map(|pieces| cost(pieces)).max().unwrap_or(0);
        3 * (largest as usize).min(sizes.bucket())
    }

    fn read(&self, cx: Cx<'_>, partition: usize, out: Out<'_>) -> Res {
        let (mut table, mut lease) = (Table::new(&self.0, 0)?, cx.lease("groups", 0)?);
        for states in store::read(cx, &self.1.schema, &self.1.partitions[partition])? {
            table.merge(&states?)?;
            cx.cover(&mut lease, table.bytes() / 2 * 3)?;
        }
        table.send_values(out)
    }
}

/// About how large a table of some states gets.
fn cost(states: &[Piece]) -> u64 {
    store::bytes(states) + 24 * store::rows(states)
}

impl Engine {
    pub(super) async fn aggregate(&self, node: &Aggregate, hints: Vec<Hint>) -> Res<Rel> {
        let key = |at: usize| plan::column_of(node.group_expr.get(at)?, node.input.schema());
        let has_sets = matches!(node.group_expr[..], [Expr::GroupingSet(_)]);
        let hints = if has_sets { Vec::new() } else { Hint::moved(&hints, key) };
        let mut input = self.lower(&node.input, hints).await?;
        let reads_again = has_sets || node.aggr_expr.iter().any(rewrite::is_unbounded);
        if reads_again && input.once {
            input = self.store(input).await?.rel();
        }
        let known = guess(&node.input);
        let stand_in =
            |input: &Rel| plan::stand_in(input.clone(), node.input.schema().clone(), known.clone());
        if has_sets {
            return self.derived(rewrite::grouping_sets(node, stand_in(&input))?).await;
        }
        if node.aggr_expr.iter().any(rewrite::is_distinct) {
            return self.derived(rewrite::split(node, stand_in(&input), false)?).await;
        }

        let quantiles = node.aggr_expr.iter().filter(|expr| rewrite::is_quantile(expr)).count();
        if node.group_expr.is_empty()
            && 8.0 * known.rows * quantiles as f64 > self.sizes.bucket() as f64
        {
            return self.derived(rewrite::split(node, stand_in(&input), true)?).await;
        }

        let grouping = Arc::new(Grouping::new(node)?);
        if let Some(order) = grouping.required_order(node)? {
            input = self.sort(input, &order, node.input.schema(), None).await?;
        }
        let combined = input.clone().then(grouping.states.clone(), Combine(grouping.clone()));
        let states = if grouping.keys.is_empty() {
            let states = self.store(combined).await?;
            states.rearranged(vec![states.layout.pieces().cloned().collect()])
        } else {
            let keys = (0..grouping.keys.len()).map(|at| Eval::column(at, &grouping.states));
            let groups = guess(&datafusion_expr::LogicalPlan::Aggregate(node.clone()));
            // The number of buckets must not depend on a guess that the next file would change.
            let bytes = if self.sizes.is_saved {
                f64::INFINITY
            } else {
                groups.bytes() + 32.0 * groups.rows
            };
            self.exchange_to_fit(combined, &keys.collect::<Vec<_>>(), 2.0 * bytes, cost).await?
        };
        let is_large = |pieces: &Vec<Piece>| store::bytes(pieces) > self.sizes.bucket() as u64;
        if quantiles > 0 && states.layout.partitions.iter().any(is_large) {
            drop(states);
            return self.derived(rewrite::split(node, stand_in(&input), true)?).await;
        }
        Ok(Rel::new(grouping.values.clone(), Merge(grouping, states.layout), states.inputs))
    }
}
