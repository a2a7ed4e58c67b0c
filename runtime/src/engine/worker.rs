//! The threads that run task actors.
//!
//! A thread hosts one task at a time. When that task gives up its permit, the next admitted task
//! goes to a spare thread, so a task may block without holding up any other.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::{Assignment, Chore, Chores, Engine, State};
use crate::machine::{Attempt, Event, Outcome};
use crate::{Error, JobId};

/// As much as a main thread has, since users' functions were written for one.
pub(super) const STACK_BYTES: usize = 8 << 20;
/// About what it costs to sleep and be woken.
const SPIN: Duration = Duration::from_micros(40);
/// Idle threads kept beyond one for each permit.
const SPARES_MAX: usize = 4;

#[derive(Default)]
pub(super) struct Crew {
    handles: Vec<JoinHandle<()>>,
    /// Workers without a task that will look at the queue without being woken.
    looking: usize,
    sleeping: usize,
    spinning: bool,
    /// Threads that are being started, whose handles are still to come.
    hiring: usize,
    /// How many threads there are, and the most that there have been since the runtime last rested.
    alive: usize,
    pub most: usize,
    /// Whether workers without a task end, until the next job comes.
    pub rests: bool,
    pub dismissed: bool,
}

impl Engine {
    /// Wakes or hires a worker for each queued task that none is about to take.
    pub(super) fn call_workers(&self, state: &mut State, chores: &mut Chores) {
        if self.queued.load(Relaxed) != state.queue.len() {
            self.queued.store(state.queue.len(), Relaxed);
        }
        while state.crew.looking < state.queue.len() {
            state.crew.looking += 1;
            if state.crew.sleeping > 0 {
                state.crew.sleeping -= 1;
                self.work_queued.notify_one();
            } else {
                state.crew.hiring += 1;
                state.crew.alive += 1;
                state.crew.most = state.crew.most.max(state.crew.alive);
                chores.push(Chore::Hire);
            }
        }
    }

    pub(super) fn hire(self: &Arc<Self>) {
        let engine = self.clone();
        let builder = thread::Builder::new().name("tidemill-worker".into()).stack_size(STACK_BYTES);
        let spawned = builder.spawn(move || engine.work());
        let mut state = self.state.lock();
        state.crew.hiring -= 1;
        match spawned {
            Ok(handle) => {
                let handles = &mut state.crew.handles;
                if handles.len() == handles.capacity() {
                    handles.retain(|handle| !handle.is_finished());
                }
                handles.push(handle);
            }
            Err(cause) => {
                state.crew.alive -= 1;
                state.crew.looking -= 1;
                let Some(assignment) = state.queue.pop_back() else { return };
                let ticket = assignment.ticket;
                state.batches.remove(&ticket);
                drop(state);
                drop(assignment);
                let cause = Error::from(cause).context("cannot start a worker thread");
                let attempts =
                    [Attempt { outcome: Outcome::Failed(cause), touched: Default::default() }]
                        .into();
                self.step(Event::Finished { ticket, attempts });
            }
        }
    }

    fn wake_all(&self, state: &mut State) {
        state.crew.looking += std::mem::take(&mut state.crew.sleeping);
        self.work_queued.notify_all();
    }

    pub(super) fn retire_workers(&self) {
        let mut state = self.state.lock();
        if state.jobs.is_empty() {
            state.crew.rests = true;
            self.wake_all(&mut state);
        }
    }

    pub(super) fn join_workers(&self) {
        loop {
            let mut state = self.state.lock();
            self.wake_all(&mut state);
            let (handle, hiring) = (state.crew.handles.pop(), state.crew.hiring);
            drop(state);
            match handle {
                Some(handle) => drop(handle.join()),
                None if hiring > 0 => thread::yield_now(),
                None => return,
            }
        }
    }

    fn work(self: Arc<Self>) {
        let mut next = None;
        while let Some(assignment) = next.take().or_else(|| self.wait_for_work()) {
            let report = assignment.run();
            let mut chores = Chores::new();
            let mut state = self.state.lock();
            self.report(&mut state, report, &mut chores);
            next = state.queue.pop_front();
            state.crew.looking += usize::from(next.is_none());
            self.unlock(state, chores);
        }
    }

    fn wait_for_work(&self) -> Option<Assignment> {
        let mut state = self.state.lock();
        if state.queue.is_empty() && !std::mem::replace(&mut state.crew.spinning, true) {
            drop(state);
            let since = Instant::now();
            while self.queued.load(Relaxed) == 0 && since.elapsed() < SPIN {
                thread::yield_now();
            }
            state = self.state.lock();
            state.crew.spinning = false;
        }
        loop {
            state.crew.looking -= 1;
            if let Some(assignment) = state.queue.pop_front() {
                self.queued.store(state.queue.len(), Relaxed);
                return Some(assignment);
            }
            let Crew { dismissed, rests, sleeping, .. } = state.crew;
            if dismissed || rests || sleeping >= self.threads + SPARES_MAX {
                state.crew.alive -= 1;
                return None;
            }
            state.crew.sleeping += 1;
            // `parking_lot` has no spurious wake-ups, so whoever woke us has counted us as looking.
            self.work_queued.wait(&mut state);
        }
    }

    /// Runs a job's tasks on this thread until the job ends.
    pub(super) fn work_for(self: &Arc<Self>, job: JobId) {
        loop {
            let mut state = self.state.lock();
            let Some((_, next)) = state.jobs.get_mut(&job).and_then(|entry| entry.caller.as_mut())
            else {
                return;
            };
            let next = next.take();
            drop(state);
            let Some(assignment) = next else {
                thread::park();
                continue;
            };
            let report = assignment.run();
            let mut chores = Chores::new();
            let mut state = self.state.lock();
            self.report(&mut state, report, &mut chores);
            self.unlock(state, chores);
        }
    }
}
