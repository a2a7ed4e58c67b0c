//! The one stream of events, which feeds `tracing`, progress bars and any observer of your own.

use std::borrow::Cow;
use std::time::Duration;

use tidemill_spill::{Bytes, DiskUsage};

use crate::{Activities, Error, JobId};

/// Something that happened in a runtime.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are what their names say")]
pub enum Event<'a> {
    /// A job has all its inputs, and its tasks may start.
    JobStarted { job: JobId, group: Option<&'a str>, stages: usize, tasks: u64 },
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
    /// A worker has been busy with one job: for a few milliseconds, or until a task ended.
    Worked(&'a Work<'a>),
    /// The state of a job's stages, in the order of their numbers: with each progress, and at its end.
    Stages { job: JobId, stages: &'a [StageProgress] },
    /// Chunks went to disk, which freed `bytes` of memory.
    Spilled { bytes: u64, start: Duration, duration: Duration },
    /// Sent ten times a second while jobs run, and once when the last has ended.
    Progress(&'a Progress),
    /// A job has ended, and none of its tasks runs any more. One that was refused has never started.
    JobEnded { job: JobId, group: Option<&'a str>, duration: Duration, failure: Option<&'a Error> },
}

/// An unbroken stretch of one worker's time. Quick tasks come many to a stretch.
#[derive(Debug)]
#[non_exhaustive]
pub struct Work<'a> {
    /// The Dask worker that it ran on, if it ran on a cluster.
    pub host: Option<&'a str>,
    /// Each host's workers are numbered from 0. There are about as many as it has threads.
    pub worker: usize,
    /// Whose work it was.
    pub job: JobId,
    /// The name of the last task's function or stage.
    pub name: &'a str,
    /// That task's place in its stage.
    pub task: u32,
    /// How many tasks ended in it.
    pub tasks_ended: u32,
    /// When it began, from the making of the runtime.
    pub start: Duration,
    /// How long it took.
    pub duration: Duration,
    /// How long ago it ended. A cluster tells of its work only when a batch of tasks is over.
    pub age: Duration,
    /// The parts of that which were not computing.
    pub activities: Activities,
}

/// How far one stage has come.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct StageProgress {
    /// Its name.
    pub name: Cow<'static, str>,
    /// The tasks that its job needs.
    pub tasks: u32,
    /// Those that have finished.
    pub done: u32,
    /// Those of them that came from a checkpoint.
    pub restored: u32,
    /// The numbers of the stages that it follows.
    pub reads: Vec<u32>,
    /// Whether it only plans, or passes chunks on.
    pub is_plumbing: bool,
}

/// Receives a runtime's events, on the thread where each happens. It should return quickly.
pub trait Observer: Send + Sync + 'static {
    /// Takes one event.
    fn observe(&self, event: &Event<'_>);

    /// Whether to send [`Event::TaskEnded`], of which there can be millions a second.
    fn wants_tasks(&self) -> bool {
        true
    }

    /// Whether to send [`Event::Worked`] and [`Event::Stages`], which take some timing and copying.
    fn wants_work(&self) -> bool {
        false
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
    /// The age of the runtime.
    pub elapsed: Duration,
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
    /// Tasks whose chunks came from a checkpoint. Those that only they needed do not count.
    pub restored: u64,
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
            Self::JobStarted { job, stages, tasks, .. } => {
                tracing::debug!(%job, stages, tasks, "job started");
            }
            Self::TaskEnded { job, stage, task, attempt, duration, succeeded, .. } => {
                tracing::trace!(%job, stage, task, attempt, ?duration, succeeded, "task ended");
            }
            Self::Worked(_) | Self::Stages { .. } => {}
            Self::Spilled { bytes, duration, .. } => {
                tracing::debug!(freed = %Bytes(bytes), ?duration, "spilled");
            }
            Self::Progress(progress) => tracing::trace!(?progress),
            Self::JobEnded { job, failure: None, .. } => tracing::debug!(%job, "job finished"),
            Self::JobEnded { job, failure: Some(error), .. } => {
                tracing::debug!(%job, %error, "job failed");
            }
        }
    }
}
