//! Computing and persisting a frame.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use futures::future::BoxFuture;
use tidemill_runtime::spill::{ChunkRef, Content};
use tidemill_runtime::{Collection, Finish, Lazy, Outputs, Plan, Result, Results};

use crate::exec::store::{self, Layout, Stored};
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
    layout: Layout,
    chunks: Outputs,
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

    fn copy(&self, bytes: &[u8]) -> Res<Buffer> {
        let lease = self.results.lease(bytes.len() as u64)?;
        let copy = Buffer::from_slice_ref(bytes);
        self.results.hand_over(lease);
        Ok(copy)
    }

    /// Gives the program a chunk's own memory, unless that is shared, spilled or much too large for it.
    fn take(&self, chunk: ChunkRef) -> Res<Buffer> {
        match chunk.into_content() {
            Ok(Content::Bytes(own)) if own.lease().bytes() > own.len() as u64 / 4 * 5 => {
                self.copy(&own)
            }
            Ok(Content::Bytes(own)) => {
                let (bytes, lease) = own.detach();
                self.results.hand_over(lease);
                Ok(bytes::Bytes::from_owner(bytes).into())
            }
            Ok(Content::Value(_)) => unreachable!("rows are stored as bytes"),
            Err(chunk) => self.copy(self.results.pin(&chunk)?.bytes()),
        }
    }

    /// The batches of each piece in turn, as the program's own.
    pub fn into_batches(mut self) -> impl Iterator<Item = Res<Vec<RecordBatch>>> {
        let chunks = std::mem::replace(&mut self.chunks, Outputs::new(0, Vec::new()));
        let mut chunks = Vec::from_iter(chunks.into_chunks().into_iter().map(Some));
        Vec::from_iter(self.layout.pieces().cloned()).into_iter().map(move |piece| {
            let chunk = chunks[piece.chunks.start].take().expect("each piece has a handle");
            piece.decode(&self.layout.schema, self.take(chunk)?)
        })
    }

    pub fn table(self) -> Res<Table> {
        let schema = self.layout.schema.clone();
        let batches = self.into_batches().collect::<Res<Vec<_>>>();
        let batches = batches.map_err(|fault| {
            fault.context("cannot collect the table; reduce it, `stream` it, or write it to a file")
        })?;
        Ok(Table { schema, batches: batches.concat() })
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
