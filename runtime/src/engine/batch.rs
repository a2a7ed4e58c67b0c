//! A batch of tasks on its way through one worker, and its recall when one of them is slow.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tidemill_spill::Lease;

use super::{Chores, Engine, Seat, State, actor};
use crate::job::JobCell;
use crate::machine::{Admitted, Attempts, Event, Outcome, Role, Start, Ticket};

/// A batch that has taken this long is held up by a slow task.
pub(super) const OVERDUE: Duration = Duration::from_millis(3);

/// A started batch, with its memory.
pub(super) struct Assignment {
    pub ticket: Ticket,
    pub worker: usize,
    pub job: Arc<JobCell>,
    pub roles: SmallVec<[Arc<Role>; 2]>,
    pub lease: Lease,
    pub unmetered: Option<Lease>,
    pub first: Option<Admitted>,
    pub rest: Option<Arc<Batch>>,
}

/// The part of a batch that its worker shares with whoever may recall it.
pub(super) struct Batch {
    made: Instant,
    tasks: Mutex<(smallvec::IntoIter<[Admitted; 1]>, Attempts)>,
}

/// What a worker tells the machine when its batch is over.
pub(super) struct Report {
    ticket: Ticket,
    /// The last attempts, which come after those in the batch.
    last: Attempts,
    batch: Option<Arc<Batch>>,
    actors: u64,
    chunk_messages: u64,
}

impl Assignment {
    pub fn new(start: Start, job: Arc<JobCell>) -> Self {
        let Start { ticket, worker, roles, tasks, bytes, unmetered_bytes, .. } = start;
        let mut tasks = tasks.into_iter();
        let first = tasks.next();
        let rest = (tasks.len() > 0).then(|| {
            let ended = Attempts::with_capacity(tasks.len() + 1);
            Arc::new(Batch { made: Instant::now(), tasks: Mutex::new((tasks, ended)) })
        });
        let lease = job.account.charge("task", bytes);
        let unmetered =
            (unmetered_bytes > 0).then(|| job.account.charge("function", unmetered_bytes));
        Self { ticket, worker, job, roles, lease, unmetered, first, rest }
    }

    pub fn is_sent(&self) -> bool {
        self.roles[0].sending.is_some()
    }

    /// Has the tasks run in another process, while this thread stands in for it.
    fn send(mut self) -> Report {
        let (ticket, mut tasks) = (self.ticket, Vec::from_iter(self.first.take()));
        self.rest.take().iter().for_each(|batch| tasks.extend(&mut batch.tasks.lock().0));
        let seat = Rc::new(Seat::new(self, None));
        let last = seat.job.post.run(&seat, tasks);
        let (actors, chunk_messages) = seat.tally.counts();
        Report { ticket, last, batch: None, actors, chunk_messages }
    }

    /// Runs the tasks on this thread, until one fails or overdraws, or the rest are recalled.
    pub fn run(mut self) -> Report {
        if self.is_sent() {
            return self.send();
        }
        let (ticket, batch) = (self.ticket, self.rest.clone());
        let mut next = self.first.take().expect("a batch has a task");
        let seat = Rc::new(Seat::new(self, None));
        let last = seat.occupy(|| {
            loop {
                let attempt = actor::run(&seat, next);
                let goes_on =
                    matches!(attempt.outcome, Outcome::Done { .. }) && !seat.overdrew.get();
                let Some(batch) = batch.as_ref().filter(|_| goes_on) else { break attempt };
                let (waiting, ended) = &mut *batch.tasks.lock();
                let Some(task) = waiting.next() else { break attempt };
                ended.push(attempt);
                next = task;
            }
        });
        seat.end_stint();
        let (actors, chunk_messages) = seat.tally.counts();
        Report { ticket, last: Attempts::from_buf([last]), batch, actors, chunk_messages }
    }
}

impl Batch {
    /// Empties the batch. The machine still holds the inputs of the tasks that are dropped here.
    fn take_attempts(&self) -> Attempts {
        let (waiting, ended) = &mut *self.tasks.lock();
        waiting.for_each(drop);
        std::mem::take(ended)
    }
}

impl Engine {
    pub(super) fn report(&self, state: &mut State, report: Report, chores: &mut Chores) {
        let Report { ticket, last: mut attempts, batch, actors, chunk_messages } = report;
        if let Some(batch) = batch {
            state.batches.remove(&ticket);
            let last = std::mem::replace(&mut attempts, batch.take_attempts());
            attempts.extend(last);
        }
        state.stats.actors += actors;
        state.stats.chunk_messages += chunk_messages;
        self.step_locked(state, Event::Finished { ticket, attempts }, chores);
    }

    /// Reports the finished tasks of one batch, or of all that are overdue, and frees those that
    /// have not started for other workers.
    pub(super) fn recall(self: &Arc<Self>, only: Option<Ticket>) {
        let mut chores = Chores::new();
        let mut state = self.state.lock();
        let is_due = |ticket: &Ticket, batch: &mut Arc<Batch>| {
            only.map_or_else(|| batch.made.elapsed() > OVERDUE, |only| only == *ticket)
        };
        for (ticket, batch) in state.batches.extract_if(is_due).collect::<Vec<_>>() {
            let attempts = batch.take_attempts();
            self.step_locked(&mut state, Event::Recalled { ticket, attempts }, &mut chores);
        }
        self.unlock(state, chores);
    }
}
