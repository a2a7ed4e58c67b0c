//! Runs one of DataFusion's own operators inside a task, on batches that are handed to it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion_common::{NullHandling, UnnestOptions};
use datafusion_execution::{SendableRecordBatchStream, TaskContext};
use datafusion_expr::Unnest;
use datafusion_physical_expr::LexOrdering;
use datafusion_physical_plan::ExecutionPlan;
use datafusion_physical_plan::stream::RecordBatchStreamAdapter;
use datafusion_physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion_physical_plan::unnest::{ListUnnest, UnnestExec};
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Cx, Operator, Out, Step, batch};
use crate::fault::Res;

/// Batches that the operator has yet to take. `None` is the end.
#[derive(Debug, Clone)]
struct Feed(SchemaRef, Arc<Mutex<VecDeque<Option<RecordBatch>>>>);

impl PartitionStream for Feed {
    fn schema(&self) -> &SchemaRef {
        &self.0
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let queue = self.1.clone();
        let next = move |_: &mut Context<'_>| {
            let mut queue = queue.lock();
            match queue.front() {
                None => Poll::Pending,
                Some(None) => Poll::Ready(None),
                Some(Some(_)) => Poll::Ready(queue.pop_front().flatten().map(Ok)),
            }
        };
        Box::pin(RecordBatchStreamAdapter::new(self.0.clone(), futures::stream::poll_fn(next)))
    }
}

pub struct Hosted {
    feed: Feed,
    output: SendableRecordBatchStream,
}

impl Hosted {
    pub fn new(
        schema: SchemaRef,
        order: Option<LexOrdering>,
        operator: impl FnOnce(Arc<dyn ExecutionPlan>) -> Res<Arc<dyn ExecutionPlan>>,
    ) -> Res<Self> {
        let feed = Feed(schema.clone(), Arc::default());
        let input = StreamingTableExec::try_new(
            schema,
            vec![Arc::new(feed.clone())],
            None,
            order,
            false,
            None,
        )?;
        Ok(Self { feed, output: operator(Arc::new(input))?.execute(0, Arc::default())? })
    }

    /// Hands it a batch, or the end.
    pub fn feed(&self, batch: Option<RecordBatch>) -> Res {
        let named = |b: RecordBatch| batch::make(&self.feed.0, b.columns().to_vec(), b.num_rows());
        self.feed.1.lock().push_back(batch.map(named).transpose()?);
        Ok(())
    }

    /// The next batch that it can make of what it has been handed.
    pub fn next(&mut self) -> Res<Option<RecordBatch>> {
        loop {
            // No executor is there to come back to an operator that has used up its turn.
            let mut next = tokio::task::unconstrained(self.output.next());
            match next.poll_unpin(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(batch) => return Ok(batch.transpose()?),
                Poll::Pending if self.feed.1.lock().is_empty() => return Ok(None),
                Poll::Pending => {}
            }
        }
    }
}

/// Makes a row of each element of a list, and a column of each field of a struct.
#[derive(Serialize, Deserialize)]
pub struct Unnesting {
    #[serde(with = "crate::travel::types")]
    from: SchemaRef,
    #[serde(with = "crate::travel::types")]
    to: SchemaRef,
    /// The place and the depth of each.
    lists: Vec<(usize, usize)>,
    structs: Vec<usize>,
    /// By its place among [`NULL_HANDLINGS`].
    nulls: usize,
}

const NULL_HANDLINGS: [NullHandling; 3] =
    [NullHandling::Drop, NullHandling::Preserve, NullHandling::PreserveAndExpandEmpty];

impl Unnesting {
    pub fn new(node: &Unnest) -> Self {
        let nulls = NULL_HANDLINGS.iter().position(|way| *way == node.options.null_handling);
        Self {
            from: batch::loose(node.input.schema().as_arrow()),
            to: batch::loose(node.schema.as_arrow()),
            lists: node.list_type_columns.iter().map(|(at, list)| (*at, list.depth)).collect(),
            structs: node.struct_type_columns.clone(),
            nulls: nulls.expect("it is listed"),
        }
    }
}

impl Step for Unnesting {
    fn name(&self) -> &str {
        "unnest"
    }

    fn start<'a>(&'a self, _: Cx<'a>) -> Res<Box<dyn Operator + 'a>> {
        Ok(Box::new(move |batch: RecordBatch, out: Out<'_>| {
            let mut hosted = Hosted::new(self.from.clone(), None, |input| {
                let list = |&(index_in_input_schema, depth): &_| ListUnnest {
                    index_in_input_schema,
                    depth,
                };
                let (lists, structs) =
                    (self.lists.iter().map(list).collect(), self.structs.clone());
                let options = UnnestOptions {
                    null_handling: NULL_HANDLINGS[self.nulls],
                    recursions: Vec::new(),
                };
                Ok(Arc::new(UnnestExec::new(input, lists, structs, self.to.clone(), options)?))
            })?;
            hosted.feed(Some(batch))?;
            hosted.feed(None)?;
            while let Some(batch) = hosted.next()? {
                out(batch)?;
            }
            Ok(())
        }))
    }
}
