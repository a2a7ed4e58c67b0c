//! The typed handle on a lazy value that is being computed.

use std::fmt;
use std::future::{IntoFuture, poll_fn};
use std::pin::Pin;
use std::time::Duration;

use crate::error::catch_panic;
use crate::{Finish, Job, Progress, Result, Status, block_on};

/// A value that is being computed in the background.
///
/// [Wait](Self::wait) for it, or `.await` it on any executor. Clones share the job: when the last one
/// drops, the job is cancelled, or its result is released.
#[must_use = "a job is cancelled when its last handle is dropped; `detach` lets it run on"]
pub struct Future<T> {
    job: Job,
    /// `None` if the value could not even be lowered, and the job has that error.
    finish: Option<Finish<T>>,
    is_value: bool,
}

impl<T> Future<T> {
    pub(crate) fn new(job: Job, finish: Option<Finish<T>>, is_value: bool) -> Self {
        Self { job, finish, is_value }
    }

    /// Waits for the value. The last handle takes it without a copy.
    ///
    /// # Errors
    /// The job's error.
    pub fn wait(self) -> Result<T> {
        block_on(self.ended(), None)?;
        self.into_value()
    }

    /// Waits for the value for at most `timeout`.
    ///
    /// # Errors
    /// The job's error, or [`Timeout`](crate::ErrorKind::Timeout), after which the job goes on.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<T> {
        block_on(self.ended(), Some(timeout))?;
        self.clone().into_value()
    }

    /// Resolves when the job has ended, well or badly.
    pub async fn ended(&self) {
        poll_fn(|context| self.job.poll_ended(context)).await;
    }

    /// Where the job is in its life.
    pub fn status(&self) -> Status {
        self.job.status()
    }

    /// How far the job has come.
    pub fn progress(&self) -> Progress {
        self.job.progress()
    }

    /// [Stops](Job::cancel) the job, and fails those that wait for it.
    pub fn cancel(&self) {
        self.job.cancel();
    }

    /// Lets the job run to its end without any handle, for as long as its runtime lives.
    pub fn detach(self) {
        self.job.detach();
    }

    /// The job that computes the value.
    pub fn job(&self) -> &Job {
        &self.job
    }

    /// Whether the job's first result is [the value itself](crate::Lazy::IS_VALUE).
    pub fn is_value(&self) -> bool {
        self.is_value
    }

    fn into_value(self) -> Result<T> {
        let mut results = self.job.into_results().expect("the job has ended")?;
        let finish = self.finish.expect("a job without a graph has failed");
        catch_panic(move || finish(&mut results))
    }
}

impl<T> Clone for Future<T> {
    fn clone(&self) -> Self {
        Self { job: self.job.clone(), finish: self.finish.clone(), ..*self }
    }
}

impl<T: Send + 'static> IntoFuture for Future<T> {
    type Output = Result<T>;
    type IntoFuture = Pin<Box<dyn std::future::Future<Output = Result<T>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            self.ended().await;
            self.into_value()
        })
    }
}

impl<T> fmt::Display for Future<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Progress { tasks_done, tasks_total, .. } = self.progress();
        let status = format!("{:?}", self.status()).to_lowercase();
        write!(
            f,
            "Future(job {}, {status}, {tasks_done} of {tasks_total} tasks done)",
            self.job.id()
        )
    }
}

impl<T> fmt::Debug for Future<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
