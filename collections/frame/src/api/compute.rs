//! Computing and persisting a frame.

use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::future::BoxFuture;
use tidemill_runtime::{Collection, Finish, Lazy, Outputs, Plan, Result, Results};

use crate::exec::store::{self, Layout, Piece, Stored};
use crate::exec::{Computed, Engine, Goal};
use crate::fault::{Res, outward};
use crate::io::Persisted;
use crate::{DataFrame, Table, plan};

struct Rows(DataFrame);

impl Goal for Rows {
    fn frame(&self) -> Option<&DataFrame> {
        Some(&self.0)
    }

    fn reach<'a>(&'a self, engine: &'a Engine) -> BoxFuture<'a, Res<Stored>> {
        Box::pin(async { engine.store(engine.rel(&self.0).await?).await })
    }
}

/// The rows of a job that has finished, in memory or spilled.
pub(super) struct Finished {
    pub layout: Layout,
    pub chunks: Outputs,
    results: Results,
}

impl Finished {
    /// What makes a value of a goal's rows.
    pub fn finish<T>(
        plan: &mut Plan,
        computed: Computed,
        make: impl Fn(Self) -> Res<T> + Send + Sync + 'static,
    ) -> Finish<T> {
        let output = plan.keep(computed.port);
        Arc::new(move |results| {
            Ok(make(Self {
                layout: computed.layout(),
                chunks: results.take(output),
                results: results.clone(),
            })?)
        })
    }

    /// Copies a piece into the program's own memory.
    pub fn batches(&self, piece: &Piece) -> Res<Vec<RecordBatch>> {
        let pinned = self.results.pin(&self.chunks.chunks()[piece.chunks.start])?;
        let lease = self.results.lease(pinned.bytes().len() as u64)?;
        let bytes = arrow::buffer::Buffer::from_slice_ref(pinned.bytes());
        self.results.hand_over(lease);
        piece.decode(&self.layout.schema, bytes)
    }

    pub fn table(self) -> Res<Table> {
        let batches =
            self.layout.pieces().map(|piece| self.batches(piece)).collect::<Res<Vec<_>>>();
        let batches = batches.map_err(|fault| {
            fault.context("cannot collect the table; reduce it, `stream` it, or write it to a file")
        })?;
        Ok(Table { schema: self.layout.schema, batches: batches.concat() })
    }

    pub fn stored(self) -> Stored {
        self.layout.with(self.chunks)
    }
}

impl DataFrame {
    pub(super) fn declare_rows(&self, plan: &mut Plan) {
        Computed::declare(plan, (self.id(), "rows"), Arc::new(Rows(self.clone())));
    }

    pub(super) fn lower_rows(&self, plan: &mut Plan) -> Result<Computed> {
        Computed::lower(plan, (self.id(), "rows"), Arc::new(Rows(self.clone())))
    }

    /// The lazy value that `make` makes of the frame's rows.
    pub(super) fn reading<T: Send + 'static>(
        &self,
        make: fn(Finished) -> Res<T>,
    ) -> impl Lazy<Output = T> + use<T> {
        Reading(self.clone(), make)
    }

    /// The number of rows in each partition.
    ///
    /// # Errors
    /// As for [`Lazy::compute`].
    pub fn partition_lengths(&self) -> Result<Vec<u64>> {
        let lengths = |rows: Finished| {
            Ok(rows.layout.partitions.iter().map(|pieces| store::rows(pieces)).collect())
        };
        self.select([crate::lit(true)])?.reading(lengths).compute()
    }
}

struct Reading<T>(DataFrame, fn(Finished) -> Res<T>);

impl<T: Send + 'static> Lazy for Reading<T> {
    type Output = T;

    fn declare(&self, plan: &mut Plan) {
        self.0.declare_rows(plan);
    }

    fn lower(&self, plan: &mut Plan) -> Result<Finish<T>> {
        let computed = self.0.lower_rows(plan)?;
        Ok(Finished::finish(plan, computed, self.1))
    }
}

impl Lazy for DataFrame {
    type Output = Table;

    fn declare(&self, plan: &mut Plan) {
        self.declare_rows(plan);
    }

    fn lower(&self, plan: &mut Plan) -> Result<Finish<Table>> {
        self.reading(Finished::table).lower(plan)
    }

    /// The optimised plan, and the stages that it starts with. Later ones depend on what those measure.
    fn explain(&self) -> Result<String> {
        outward(|| {
            Ok(format!("{}\n\n{}", plan::optimize(self.plan()?)?.display_indent(), self.graph()?))
        })
    }
}

impl Collection for DataFrame {
    fn lower_persisted(&self, plan: &mut Plan) -> Result<Finish<Self>> {
        self.reading(|rows| Self::scan(Persisted { stored: rows.stored(), divisions: None }))
            .lower(plan)
    }
}
