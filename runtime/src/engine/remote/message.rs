//! What a runtime and a worker process say to each other. Both are the same executable, so it has no version.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidemill_spill::transfer::{Parcel, Terms};

use crate::StageId;
use crate::checkpoint::Writes;
use crate::engine::stint::Stretch;
use crate::error::SentError;
use crate::machine::{Appetite, Metering};
use crate::storage::Keys;

#[derive(Serialize, Deserialize)]
pub(super) enum ToWorker {
    Order(Box<Order>),
    /// Answers [`FromWorker::Grow`]. A refusal comes with the disk's failure, if that is its cause.
    Growth(Result<(), Option<SentError>>),
    /// Answers [`FromWorker::Turn`].
    Turn {
        is_aborted: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum FromWorker {
    /// It has reached its entry.
    Ready,
    Report(Report),
    Grow(u64),
    Turn(Stints),
}

/// A batch.
#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub job: u64,
    pub setting: Setting,
    pub roles: Vec<SentRole>,
    /// The inputs that are whole stages: how many tasks each had, and its chunks with their senders.
    pub lists: Vec<(u32, Vec<(u32, Parcel)>)>,
    pub errands: Vec<Errand>,
    pub wants_work: bool,
    pub keys: Keys,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Setting {
    /// For a worker of this machine, which asks for all its memory.
    Child {
        bytes: u64,
        unmetered_bytes: u64,
        /// What it may keep between batches.
        kept_bytes: u64,
        /// The most that any task could lease, and a thread's share of the limit.
        capacity: u64,
        share: u64,
        loan: Terms,
        /// The segments whose descriptors come with the order, after that of the loan.
        segments: Vec<u64>,
    },
    /// For a worker of a cluster, which has memory of its own and reports only once.
    Guest { shelf: OsString, current_dir: Option<OsString> },
}

#[derive(Serialize, Deserialize)]
pub(super) struct SentRole {
    pub id: StageId,
    pub inputs: usize,
    /// Its place among the roles of the sender's batch.
    pub origin: usize,
    /// What the stage may be remembered by, unless it is an excerpt.
    pub key: Option<u64>,
    pub stage: Parcel,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Errand {
    pub role: usize,
    pub task: u32,
    pub attempt: u8,
    pub metering: Metering,
    pub inputs: Vec<(usize, Input)>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Input {
    One(Parcel),
    /// One of the order's lists.
    All(usize),
}

/// Stints, each with how long before the message it ended.
pub(super) type Stints = Vec<(Stretch, Duration)>;

#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    /// The next of the order's errands.
    pub ended: Vec<Ended>,
    pub stints: Stints,
    /// The actors and chunk messages of the batch so far.
    pub counts: (u64, u64),
    /// Whether the batch is over. Any other errands were not started.
    pub is_last: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Ended {
    pub verdict: Verdict,
    pub touched: Appetite,
    pub duration: Duration,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Verdict {
    Done { sent: Vec<(u32, Parcel)>, writes: Writes, is_unsaved: bool },
    Refused { bytes: u64 },
    Failed(SentError),
}

impl Ended {
    pub fn failed(error: crate::Error) -> Self {
        let verdict = Verdict::Failed(error.into());
        Self { verdict, touched: Appetite::default(), duration: Duration::ZERO }
    }

    pub fn parcels(&self) -> impl Iterator<Item = &Parcel> {
        let sent = if let Verdict::Done { sent, .. } = &self.verdict { &sent[..] } else { &[] };
        sent.iter().map(|(_, parcel)| parcel)
    }
}
