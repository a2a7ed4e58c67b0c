//! The one stream of events, which feeds `tracing`, progress bars and any observer of your own.

use std::time::Duration;

use tidemill_spill::{Bytes, DiskUsage};

use crate::{Error, JobId};

/// Something that happened in a runtime.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are what their names say")]
pub enum Event<'a> {
    /// A job has all its inputs, and its tasks may start.
    JobStarted { job: JobId, stages: usize, tasks: u64 },
    /// An attempt at a task has ended. `start` counts from the making of the runtime.
    TaskEnded {
        job: JobId,
        stage: &'a str,
        task: u32,
        attempt: u8,
        start: Duration,
        duration: Duration,
        succeeded: bool,
    },
    /// Chunks went to disk, which freed `bytes` of memory.
    Spilled { bytes: u64, duration: Duration },
    /// Sent ten times a second while jobs run, and once when the last has ended.
    Progress(&'a Progress),
    /// A job has ended, and none of its tasks runs any more.
    JobEnded { job: JobId, failure: Option<&'a Error> },
}

/// Receives a runtime's events, on the thread where each happens. It should return quickly.
pub trait Observer: Send + Sync + 'static {
    /// Takes one event.
    fn observe(&self, event: &Event<'_>);

    /// Whether to send [`Event::TaskEnded`], of which there can be millions a second.
    fn wants_tasks(&self) -> bool {
        true
    }
}

impl<F: Fn(&Event<'_>) + Send + Sync + 'static> Observer for F {
    fn observe(&self, event: &Event<'_>) {
        self(event);
    }
}

/// How far some work has come.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Progress {
    /// Tasks that have finished.
    pub tasks_done: u64,
    /// All tasks known so far. It rises when a graph grows or a job is added.
    pub tasks_total: u64,
    /// Whether the work has ended, well or badly.
    pub ended: bool,
    /// Memory that the runtime holds, or the process if the limit covers that.
    pub memory_bytes: u64,
    /// The memory limit.
    pub limit_bytes: u64,
    /// What is on disk now.
    pub spilled_bytes: u64,
}

/// A runtime's totals since it was made.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Tasks that finished.
    pub tasks: u64,
    /// Task actors that started: one for each attempt.
    pub actors: u64,
    /// Chunk messages that those actors handled.
    pub chunk_messages: u64,
    /// Attempts that were repeated, after an error or for more memory.
    pub retries: u64,
    /// Tasks that ran again because their chunks were dropped instead of spilled.
    pub replays: u64,
    /// Bytes leased now.
    pub leased_bytes: u64,
    /// The most bytes that were leased at once.
    pub peak_leased_bytes: u64,
    /// The use of the spill directory.
    pub spill: DiskUsage,
}

impl Event<'_> {
    pub(crate) fn trace(&self) {
        match *self {
            Self::JobStarted { job, stages, tasks } => {
                tracing::debug!(%job, stages, tasks, "job started");
            }
            Self::TaskEnded { job, stage, task, attempt, duration, succeeded, .. } => {
                tracing::trace!(%job, stage, task, attempt, ?duration, succeeded, "task ended");
            }
            Self::Spilled { bytes, duration } => {
                tracing::debug!(freed = %Bytes(bytes), ?duration, "spilled");
            }
            Self::Progress(progress) => tracing::trace!(?progress),
            Self::JobEnded { job, failure: None } => tracing::debug!(%job, "job finished"),
            Self::JobEnded { job, failure: Some(error) } => {
                tracing::debug!(%job, %error, "job failed");
            }
        }
    }
}
