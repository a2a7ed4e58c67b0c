//! A seat's side of the conversation, in a worker process.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use tidemill_spill::transfer::{Outlet, Parcel};
use tidemill_spill::{ChunkRef, Lease};

use super::channel::Channel;
use super::message::{FromWorker, Stints, ToWorker};
use crate::engine::stint::Stretch;
use crate::engine::{Seat, os};
use crate::error::catch_panic;
use crate::{Activity, Error, Result};

/// How long a task works before it asks whether to go on. That takes a trip to its parent.
const TURN: Duration = Duration::from_millis(10);

pub(crate) struct Uplink {
    /// `None` on a cluster, where a worker has its own budget and is ended if its batch is cancelled.
    pub(super) parent: Option<Parent>,
    pub wants_work: bool,
    pub is_unsaved: Cell<bool>,
    pub(super) outlet: RefCell<Option<Outlet>>,
    /// What the present task has sent, unless something could not be.
    sent: RefCell<Result<Vec<(u32, Parcel)>>>,
    /// For each role, its place in the sender's batch.
    origins: Vec<usize>,
    stints: RefCell<Vec<(Stretch, Instant)>>,
}

/// The runtime whose budget a worker draws on.
pub(super) struct Parent {
    pub channel: Rc<Channel>,
    pub capacity: u64,
    /// What this process's budget has been raised by, for this batch.
    pub granted: Cell<u64>,
    /// Until a task asks for a runtime: what was set aside for its function, and how much its jobs should have.
    pub for_jobs: Cell<Option<(u64, u64)>>,
    pub asked: Cell<Instant>,
}

impl Parent {
    fn ask(&self, question: &FromWorker) -> ToWorker {
        let answer = self.channel.send(question, &[]).and_then(|()| self.channel.receive());
        answer.unwrap_or_else(|_| os::exit()).0
    }

    pub fn grant(&self, budget: &tidemill_spill::Budget, bytes: u64) {
        self.granted.update(|granted| granted + bytes);
        budget.resize(bytes as i64);
    }

    fn grow(&self, seat: &Seat, bytes: u64) -> Result<(), Option<Error>> {
        match Activity::Spill.time(|| self.ask(&FromWorker::Grow(bytes))) {
            ToWorker::Growth(Ok(())) => self.grant(&seat.engine().budget, bytes),
            ToWorker::Growth(Err(cause)) => return Err(cause.map(Into::into)),
            _ => unreachable!("growth is granted or refused"),
        }
        Ok(())
    }
}

impl Uplink {
    pub(super) fn new(
        parent: Option<Parent>,
        outlet: Outlet,
        origins: Vec<usize>,
        wants_work: bool,
    ) -> Self {
        Self {
            parent,
            wants_work,
            is_unsaved: false.into(),
            outlet: Some(outlet).into(),
            sent: Ok(Vec::new()).into(),
            origins,
            stints: RefCell::default(),
        }
    }

    pub fn capacity(&self) -> Option<u64> {
        self.parent.as_ref().map(|parent| parent.capacity)
    }

    pub fn grow(&self, seat: &Seat, bytes: u64) -> Result<Lease, Option<Error>> {
        match &self.parent {
            Some(parent) => {
                parent.grow(seat, bytes).map(|()| seat.job.account.charge("task", bytes))
            }
            None => seat.job.account.lease("task", bytes).map_err(|_| None),
        }
    }

    /// Finds memory for the jobs that a task may submit, which run in this process.
    pub fn make_room_for_jobs(&self, seat: &Seat) {
        let Some(parent) = &self.parent else { return };
        let Some((unmetered, wanted)) = parent.for_jobs.take() else { return };
        parent.grant(&seat.engine().budget, unmetered);
        let mut halves = (0..4).map(|halved| wanted.saturating_sub(unmetered) >> halved);
        halves.find(|&bytes| bytes == 0 || parent.grow(seat, bytes).is_ok());
    }

    pub fn take_turns(&self, seat: &Seat) {
        let Some(parent) = self.parent.as_ref().filter(|own| own.asked.get().elapsed() >= TURN)
        else {
            return;
        };
        seat.end_stint();
        if let ToWorker::Turn { is_aborted: true } =
            parent.ask(&FromWorker::Turn(self.take_stints()))
        {
            seat.job.abort();
        }
        parent.asked.set(Instant::now());
        seat.begin_stint(0);
    }

    /// Packs an output at once, while it is in the cache, so that its memory can be used again.
    pub fn send(&self, port: u32, chunk: &ChunkRef) {
        let (sent, outlet) = (&mut *self.sent.borrow_mut(), &mut *self.outlet.borrow_mut());
        let (Ok(parcels), Some(outlet)) = (&mut *sent, outlet) else { return };
        match Activity::Transfer.time(|| catch_panic(|| Ok(outlet.pack(chunk)?))) {
            Ok(parcel) => parcels.push((port, parcel)),
            Err(error) => *sent = Err(error.context("cannot send its result back")),
        }
    }

    pub(super) fn take_sent(&self) -> Result<Vec<(u32, Parcel)>> {
        self.sent.replace(Ok(Vec::new()))
    }

    pub(in crate::engine) fn note(&self, mut stretch: Stretch) {
        stretch.at.0 = self.origins[stretch.at.0];
        self.stints.borrow_mut().push((stretch, Instant::now()));
    }

    pub(super) fn take_stints(&self) -> Stints {
        self.stints.take().into_iter().map(|(stretch, ended)| (stretch, ended.elapsed())).collect()
    }
}
