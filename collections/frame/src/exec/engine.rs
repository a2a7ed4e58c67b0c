//! What the queries of one job share, and the ways in which they wait for a round.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion_common::tree_node::TreeNodeRecursion;
use datafusion_expr::LogicalPlan;
use futures::future::try_join_all;
use parking_lot::Mutex;
use tidemill_runtime::{Outputs, Result};

use super::driver::{Ran, Rounds};
use super::flow::Flow;
use super::rel::{Origin, Pipe};
use super::steps::Take;
use super::store::{self, Inline, Store, Stored};
use super::{Rel, Sizes, Tail};
use crate::DataFrame;
use crate::fault::Res;
use crate::io::Scan;
use crate::plan;

type Shared = Arc<futures::lock::Mutex<Option<Stored>>>;

pub struct Engine {
    rounds: Arc<Rounds>,
    pub sizes: Sizes,
    plans: Mutex<HashMap<usize, LogicalPlan>>,
    /// The parts that occur several times in those plans, and run once.
    shared: Mutex<HashMap<LogicalPlan, Shared>>,
    poured: Mutex<Vec<(Arc<dyn Scan>, Stored)>>,
}

impl Engine {
    pub(super) fn new(rounds: Arc<Rounds>, sizes: Sizes) -> Self {
        let (plans, shared, poured) = Default::default();
        Self { rounds, sizes, plans, shared, poured }
    }

    /// Plans the job's frames, by what is known of their files now.
    pub(super) fn plan<'a>(&self, frames: impl Iterator<Item = &'a DataFrame>) -> Result<()> {
        let (mut plans, mut counts) = (HashMap::new(), HashMap::<LogicalPlan, u32>::new());
        for frame in frames {
            let plan = plan::optimize(frame.plan()?)?;
            let count = |part: &LogicalPlan| {
                if !plan::is_worth_sharing(part) {
                    return Ok(TreeNodeRecursion::Continue);
                }
                let count = counts.entry(part.clone()).or_default();
                *count += 1;
                Ok(if *count == 1 { TreeNodeRecursion::Continue } else { TreeNodeRecursion::Jump })
            };
            plan.apply_with_subqueries(count).map_err(crate::fault::Fault::from)?;
            plans.insert(frame.id(), plan);
        }
        let repeated = counts.into_iter().filter(|(_, count)| *count > 1);
        *self.shared.lock() = repeated.map(|(part, _)| (part, Arc::default())).collect();
        *self.plans.lock() = plans;
        Ok(())
    }

    /// Runs all of a goal's frame that cannot stream.
    pub async fn rel(&self, frame: &DataFrame) -> Res<Rel> {
        let plan = self.plans.lock()[&frame.id()].clone();
        self.query(plan).await
    }

    pub(super) fn shared(&self, part: &LogicalPlan) -> Option<Shared> {
        let shared = self.shared.lock();
        if shared.is_empty() || !plan::is_worth_sharing(part) {
            None
        } else {
            shared.get(part).cloned()
        }
    }

    pub(super) fn poured(&self, scan: Arc<dyn Scan>, sent: Outputs) {
        let stored = Stored::of_tasks(scan.schema(), sent);
        self.poured.lock().push((scan, stored));
    }

    pub(super) fn poured_table(&self, scan: &Arc<dyn Scan>) -> Option<Stored> {
        let poured = self.poured.lock();
        poured.iter().find(|(known, _)| Arc::ptr_eq(known, scan)).map(|(_, stored)| stored.clone())
    }

    pub(super) async fn run_pipe(&self, pipe: Pipe, tail: Option<Arc<dyn Tail>>) -> Res<Ran> {
        if let Origin::Table(reading) = &pipe.origin {
            let tested = reading.tests.iter().flat_map(|test| &test.columns);
            let columns: Vec<usize> = reading.columns.iter().chain(tested).copied().collect();
            while let Some(survey) = reading.scan.clone().survey(&columns)? {
                let (partitions, origin) = (0..survey.partitions(), Origin::Source(survey));
                let pipe = Pipe { origin, partitions, steps: Vec::new(), inputs: Vec::new() };
                self.rounds.run(Flow { pipe, tail: None }).await?;
            }
        }
        self.rounds.run(Flow { pipe, tail }).await
    }

    /// Runs a relation whose last step sends chunks.
    pub(super) async fn run(&self, rel: Rel) -> Res<Vec<Ran>> {
        try_join_all(rel.pipes.into_iter().map(|pipe| self.run_pipe(pipe, None))).await
    }

    /// Runs a source that sends chunks itself.
    pub(super) async fn run_direct(&self, mut rel: Rel) -> Res<Ran> {
        self.run_pipe(rel.pipes.remove(0), None).await
    }

    /// Like [`run`](Self::run), for one whose chunks go to `tail`, in order.
    pub async fn drain(&self, rel: Rel, tail: Option<Arc<dyn Tail>>) -> Res {
        for pipe in rel.pipes {
            self.run_pipe(pipe, tail.clone()).await?;
        }
        Ok(())
    }

    pub async fn store(&self, rel: Rel) -> Res<Stored> {
        self.store_as(rel, Store::Plain).await
    }

    /// Stores rows that only tasks of this query will read.
    pub(super) async fn hold(&self, rel: Rel) -> Res<Stored> {
        self.store_as(rel, Store::Packed).await
    }

    async fn store_as(&self, rel: Rel, form: Store) -> Res<Stored> {
        match rel.stored {
            Some(stored) => Ok(stored.named(rel.schema)),
            None => Ok(self.store_marking(rel, form).await?.0),
        }
    }

    /// Stores rows, and returns the marks that a join among its steps sent too.
    pub(super) async fn store_marking(&self, rel: Rel, form: Store) -> Res<(Stored, Vec<Outputs>)> {
        let (mut stored, mut marks) = (Stored::empty(rel.schema.clone()), Vec::new());
        for ran in self.run(rel.end(form)).await? {
            stored.append_sent(ran.data, &ran.notes)?;
            marks.push(ran.marks);
        }
        Ok((stored, marks))
    }

    /// The first `rows`, for which it reads little more than it has to.
    pub(super) async fn head(&self, mut rel: Rel, rows: u64) -> Res<Stored> {
        if let Some(stored) = rel.stored {
            return Ok(stored.slice(0, rows));
        }
        let (mut head, mut weight) = (Stored::empty(rel.schema.clone()), 1);
        while head.rows() < rows
            && let Some(front) = rel.take_front(weight)
        {
            weight = (4 * weight).max(self.sizes.threads as u64 * (8 << 20));
            head.append(self.store(front.end(Take(rows - head.rows()))).await?);
        }
        Ok(head.slice(0, rows))
    }

    /// Brings a few rows to the planner itself.
    pub(super) async fn fetch(&self, rel: Rel, rows: u64) -> Res<RecordBatch> {
        let schema = rel.schema.clone();
        let ran = self.run(self.head(rel, rows).await?.rel().end(Inline)).await?;
        let mut batches = Vec::new();
        for bytes in ran.into_iter().flat_map(|ran| ran.notes) {
            batches.extend(store::decode_all(&schema, bytes.as_slice().into())?);
        }
        Ok(arrow::compute::concat_batches(&schema, &batches)?)
    }
}
