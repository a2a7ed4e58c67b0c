//! A frame's rows as they are computed. Each few partitions are a job, which starts when the one
//! before it is taken, so a slow reader holds the work back.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use arrow::array::RecordBatch;
use futures::StreamExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tidemill_runtime::{Error, Finish, Future, Lazy, Plan, Progress, Result, Runtime, block_on};

use super::compute::Finished;
use crate::DataFrame;
use crate::exec::store::Stored;
use crate::exec::{Computed, Engine, Goal, Rel};
use crate::fault::Res;

/// What each thread reads in one job, if memory allows.
const WEIGHT_PER_THREAD: usize = 32 << 20;

/// The next rows of a frame: its first, or else those of `rest`.
struct Window {
    frame: DataFrame,
    rest: Option<Rel>,
    /// What is left after it.
    later: Mutex<Option<Rel>>,
}

impl Goal for Window {
    fn frame(&self) -> Option<&DataFrame> {
        self.rest.is_none().then_some(&self.frame)
    }

    fn reach<'a>(&'a self, engine: &'a Engine) -> BoxFuture<'a, Res<Stored>> {
        Box::pin(async {
            let mut rest = match &self.rest {
                Some(rest) => rest.clone(),
                None => engine.rel(&self.frame).await?,
            };
            let (mut rows, weight) = (
                Stored::empty(rest.schema.clone()),
                WEIGHT_PER_THREAD.min(engine.sizes.work / 4) * engine.sizes.threads,
            );
            while rows.rows() == 0
                && let Some(front) = rest.take_front(weight as u64)
            {
                rows = engine.store(front).await?;
            }
            *self.later.lock() =
                rest.pipes.iter().any(|pipe| !pipe.partitions.is_empty()).then_some(rest);
            Ok(rows)
        })
    }

    fn replan(&self, why: Option<&Error>) -> Result<()> {
        why.filter(|_| self.rest.is_some()).map_or(Ok(()), |why| Err(why.clone()))
    }
}

struct Next(Arc<Window>);

impl Lazy for Next {
    type Output = (Finished, Option<Rel>);

    fn lower(&self, plan: &mut Plan) -> Result<Finish<Self::Output>> {
        let (window, computed) =
            (self.0.clone(), Computed::lower(plan, (0, "stream"), self.0.clone())?);
        Ok(Finished::finish(plan, computed, move |rows| Ok((rows, window.later.lock().take()))))
    }
}

/// The batches of a frame, in order: an `Iterator`, and an async `Stream`. It ends after an error.
/// Dropping it cancels the work.
#[must_use = "dropping a stream cancels it"]
pub struct Stream {
    frame: DataFrame,
    runtime: Runtime,
    job: Option<Future<<Next as Lazy>::Output>>,
    /// Of the jobs that have ended.
    done: Progress,
    finished: Option<Box<dyn Iterator<Item = Res<Vec<RecordBatch>>> + Send + Sync>>,
    batches: std::vec::IntoIter<RecordBatch>,
}

impl DataFrame {
    /// Starts computing the frame on the current runtime, a few partitions ahead of the reader.
    ///
    /// Once a batch has been delivered, a later row that would widen a column's type is an error.
    ///
    /// # Errors
    /// If there is no runtime, and none can be built.
    pub fn stream(&self) -> Result<Stream> {
        let mut stream = Stream {
            frame: self.clone(),
            runtime: Runtime::current()?,
            job: None,
            done: Progress::default(),
            finished: None,
            batches: Default::default(),
        };
        stream.start(None);
        Ok(stream)
    }
}

impl Stream {
    /// How far the work has come. More tasks become known as the reader goes on.
    pub fn progress(&self) -> Progress {
        let Some(mut now) = self.job.as_ref().map(Future::progress) else { return self.done };
        now.tasks_done += self.done.tasks_done;
        now.tasks_total += self.done.tasks_total;
        now
    }

    fn start(&mut self, rest: Option<Rel>) {
        // What a later job reads is known only to this process.
        let runtime =
            if rest.is_some() { &self.runtime.with_checkpoint(false) } else { &self.runtime };
        let window = Window { frame: self.frame.clone(), rest, later: Mutex::default() };
        self.job = Some(runtime.submit(Next(Arc::new(window))));
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<RecordBatch>>> {
        loop {
            if let Some(batch) = self.batches.find(|batch| batch.num_rows() > 0) {
                return Poll::Ready(Ok(Some(batch)));
            }
            if let Some(batches) = self.finished.as_mut().and_then(Iterator::next) {
                self.batches = batches.map_err(Error::from)?.into_iter();
                continue;
            }
            self.finished = None;
            let Some(job) = &self.job else { return Poll::Ready(Ok(None)) };
            ready!(job.job().poll_ended(context));
            self.done = self.progress();
            let (finished, rest) = self.job.take().expect("just seen").wait()?;
            self.finished = Some(Box::new(finished.into_batches()));
            if rest.is_some() {
                self.start(rest);
            }
        }
    }
}

impl futures::Stream for Stream {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next = ready!(self.poll(context));
        if next.is_err() {
            (self.job, self.finished) = (None, None);
        }
        Poll::Ready(next.transpose())
    }
}

impl Iterator for Stream {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        block_on(StreamExt::next(self), None).unwrap_or_else(|error| Some(Err(error)))
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Stream({})", self.frame)
    }
}
