//! What the supervisor's machine is told, and what it answers.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tidemill_spill::{ChunkRef, Lease, Need};

use super::Flow;
use crate::group::Group;
use crate::{Error, JobId, Outputs, Stage, StageId};

/// Names a batch from its start to its end. A ticket is reused afterwards.
pub(crate) type Ticket = usize;

pub(crate) type GroupId = u64;

/// The world as it is when an event arrives.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Reading {
    pub now_ns: u64,
    pub capacity: u64,
    pub free: i64,
}

/// How a job competes with others.
#[derive(Debug, Clone, Default)]
pub(crate) struct Standing {
    pub priority: i32,
    /// How many tasks' submissions deep it is. Deeper jobs go first, so that few parents wait.
    pub depth: u32,
    /// Whether it runs on its caller's thread, with a permit of its own.
    pub on_caller: bool,
    /// Whose permits its tasks take: this machine's, which are lane 0, or a cluster's.
    pub lane: usize,
    pub group: Option<Arc<Group>>,
}

pub(crate) enum Event {
    Submitted {
        job: JobId,
        flow: Box<Flow>,
        standing: Standing,
    },
    Cancelled {
        job: JobId,
        cause: Error,
    },
    /// A batch is over. Its first tasks ended like this, and any others were not started.
    Finished {
        ticket: Ticket,
        attempts: Attempts,
    },
    /// A batch is slow. Its first tasks ended like this, the next goes on, and the rest are taken back.
    Recalled {
        ticket: Ticket,
        attempts: Attempts,
    },
    /// Answered by [`Reply::Granted`] or [`Reply::Refused`].
    Grow {
        ticket: Ticket,
        bytes: u64,
    },
    /// The task offers its permit to any job with a better claim. Answered by [`Reply::Resume`].
    Yielded {
        ticket: Ticket,
    },
    /// The task waits, for another job or for I/O, and gives up its permit.
    Blocked {
        ticket: Ticket,
        on_job: bool,
    },
    /// Answered by [`Reply::Resume`].
    Unblocked {
        ticket: Ticket,
    },
    /// The chunks of a [`Instruction::Release`] that asked for a report have been dropped.
    Released,
    /// A spill under way has freed some memory.
    Freed,
    /// `dry` says that it ran out of chunks before it had freed enough.
    SpillEnded {
        dry: bool,
        failure: Option<Error>,
        group: Option<GroupId>,
    },
    /// A cluster's lane has so many permits from now on.
    Resized {
        lane: usize,
        permits: usize,
    },
    /// Resident memory has just been measured.
    Tick,
}

pub(crate) type Sent = SmallVec<[(u32, ChunkRef); 2]>;

pub(crate) type Attempts = SmallVec<[Attempt; 1]>;

pub(crate) struct Attempt {
    pub outcome: Outcome,
    /// What its unmetered code was measured to take.
    pub touched: Appetite,
}

pub(crate) enum Outcome {
    /// The chunks sent to each port, and the graph that a planner continues with.
    Done {
        sent: Sent,
        continuation: Option<Box<Flow>>,
    },
    /// It could not grow to `bytes`.
    Refused {
        bytes: u64,
    },
    Failed(Error),
    /// Its worker process ended: while this task ran, or else at some point of its batch.
    Lost {
        cause: Error,
        was_running: bool,
    },
}

pub(crate) enum Instruction {
    Start(Start),
    Reply(Ticket, Reply),
    /// Lease this much more for the task, and reply with the lease.
    Grant {
        ticket: Ticket,
        job: JobId,
        bytes: u64,
    },
    /// Spill at least `bytes` of chunks that are needed no sooner than `need`, of one group or of any.
    Spill {
        bytes: u64,
        need: Need,
        group: Option<Arc<Group>>,
    },
    /// Drop these, which may take time and run users' code. Their job has not ended yet.
    Release {
        job: JobId,
        garbage: Garbage,
        report: bool,
    },
    /// Tell the job's running tasks to stop.
    Abort(JobId),
    /// No task of the job runs any more. Drop `flow` and announce the end, then report `Released`.
    Ended {
        job: JobId,
        flow: Box<Flow>,
        failure: Option<Error>,
    },
}

#[derive(Debug)]
pub(crate) enum Reply {
    Resume {
        worker: usize,
    },
    Granted(Lease),
    /// With the failure of the disk, if that is why.
    Refused(Option<Error>),
}

/// Handles that the machine is done with.
#[derive(Default)]
pub(crate) struct Garbage {
    pub chunks: SmallVec<[ChunkRef; 2]>,
    pub lists: Vec<Outputs>,
    pub flows: Vec<Flow>,
}

/// A batch: tasks of one job that run one after the other, on one permit and one lease. It has more
/// than one only when they are so quick that a step of the machine for each would be most of the cost.
pub(crate) struct Start {
    pub ticket: Ticket,
    /// It means nothing for a batch that runs on a cluster.
    pub worker: usize,
    pub job: JobId,
    pub roles: SmallVec<[Arc<Role>; 2]>,
    pub tasks: SmallVec<[Admitted; 1]>,
    pub bytes: u64,
    /// Set aside besides, for code that takes no leases.
    pub unmetered_bytes: u64,
}

pub(crate) struct Admitted {
    /// Its stage's place in the batch's roles.
    pub role: usize,
    pub task: u32,
    pub attempt: u8,
    pub hiccups: u8,
    pub metering: Metering,
    pub inputs: SmallVec<[Delivery; 2]>,
}

/// Whether a task calls code that takes no leases.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Metering {
    None,
    /// No call of that code has been measured yet.
    FirstCall,
    LaterCall,
}

/// A stage in its job.
pub(crate) struct Role {
    pub id: StageId,
    pub stage: Arc<Stage>,
    pub inputs: usize,
    /// When the chunks of each port will be read.
    pub needs: SmallVec<[Need; 4]>,
    /// Opened by its first task.
    pub span: std::sync::OnceLock<tracing::Span>,
    pub keys: Option<crate::checkpoint::StageKeys>,
    pub sending: Option<Sending>,
}

/// How a stage gets to the processes that run it.
#[derive(Clone)]
pub(crate) struct Sending {
    /// Its encoding, and a number that workers remember it by; `None` if each task has an excerpt.
    pub whole: Option<(u64, ChunkRef)>,
    /// Whether they are a cluster's, whose memory is not this budget's.
    pub is_away: bool,
}

impl Role {
    pub fn is_away(&self) -> bool {
        self.sending.as_ref().is_some_and(|sending| sending.is_away)
    }
}

pub(crate) enum Delivery {
    One { input: usize, chunk: ChunkRef },
    All { input: usize, outputs: Outputs },
}

/// Bounds on the memory that some code takes without leases.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Appetite {
    /// With less than this free it would break the limit, so it does not start.
    pub least: u64,
    /// It gets this unless it is alone and there is less.
    pub most: u64,
}
