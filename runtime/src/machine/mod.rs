//! The supervisor's decisions, as a state machine: events in, instructions out.
//!
//! Nothing in here does I/O, reads a clock, waits or drops a chunk. Time and the state of the budget
//! arrive with each event. This file follows jobs and tasks through their lives; [`admit`] decides
//! what runs next, [`pressure`] what to do when it does not fit, [`groups`] whose turn it is,
//! and [`outcome`] what follows its end.

mod admit;
mod flow;
mod groups;
mod outcome;
mod pressure;
mod progress;
mod protocol;
#[cfg(test)]
mod simulator;
mod walk;

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};

pub(crate) use flow::Flow;
use foldhash::HashMap;
use groups::Groups;
use pressure::Pressure;
pub(crate) use pressure::largest_task;
pub(crate) use protocol::*;
use slab::Slab;
use smallvec::SmallVec;
use walk::Ready;

use crate::{Demand, Error, JobId};

/// A job ranks this much better until it has had this much work, so that a small one passes others.
const HEAD_START_NS: u64 = 10_000_000;
/// Jobs whose service differs by less than this are in the order they came.
const QUANTUM_NS: u64 = 4_000_000;

pub(crate) struct Machine {
    threads: usize,
    lanes: SmallVec<[Lane; 1]>,
    /// The numbers of the workers that are at work. A task has one while it has a permit.
    workers: Slab<()>,
    /// With a fixed seed, so that the same events give the same instructions.
    jobs: std::collections::HashMap<JobId, JobState, foldhash::fast::FixedState>,
    groups: Groups,
    /// Jobs that run on their callers' threads.
    on_callers: Vec<JobId>,
    running: Slab<Running>,
    /// How many of those wait for another job, and so will not free memory by themselves.
    blocked_on_jobs: usize,
    /// Tasks that want a permit back: those that were blocked, then those that gave way.
    resuming: BTreeSet<(Option<Rank>, Ticket)>,
    growing: VecDeque<(Ticket, u64)>,
    pressure: Pressure,
    /// The most that each piece of unmetered code was measured to take.
    appetites: HashMap<u64, Appetite>,
    reading: Reading,
    garbage: Garbage,
    pub counts: Counts,
}

/// The permits of this machine, or of one cluster.
#[derive(Clone, Copy, Default)]
struct Lane {
    permits: usize,
    /// Those that no task holds. Tasks that are stopping may overdraw it.
    free: isize,
}

/// Totals since the machine was made.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Counts {
    pub tasks_done: u64,
    pub retries: u64,
    pub replays: u64,
    pub restored: u64,
}

/// A job's place within its group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    lane: usize,
    priority: Reverse<i32>,
    depth: Reverse<u32>,
    quanta: u64,
    job: JobId,
    group: GroupId,
}

struct JobState {
    flow: Box<Flow>,
    standing: Standing,
    /// Its group's fair clock when it came.
    joined_ns: u64,
    worked_ns: u64,
    /// How long its latest tasks took, each.
    task_ns: u64,
    queued: Option<Rank>,
    running: u32,
    /// How many of the running batches read chunks, and so may release some.
    consuming: u32,
    failure: Option<Error>,
}

/// A batch that has been started.
struct Running {
    job: JobId,
    group: GroupId,
    /// Its tasks whose end has not been reported.
    runs: SmallVec<[(Ready, Demand); 1]>,
    /// All that it was admitted with.
    bytes: u64,
    /// That, and what was set aside for its unmetered code.
    admitted: u64,
    /// It was given all the memory there was to give.
    alone: bool,
    consumes: bool,
    owns_inputs: bool,
    on_caller: bool,
    lane: usize,
    state: Activity,
    /// `None` on a cluster, which has numbers of its own.
    worker: Option<usize>,
    since_ns: u64,
    busy_ns: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Activity {
    Working,
    Blocked { on_job: bool },
    Resuming,
}

impl Rank {
    /// It comes before every job of this lane.
    fn first(lane: usize) -> Self {
        let (priority, depth) = (Reverse(i32::MAX), Reverse(u32::MAX));
        Self { lane, priority, depth, quanta: 0, job: JobId(0), group: 0 }
    }
}

impl JobState {
    fn rank(&self, job: JobId) -> Rank {
        let Standing { priority, depth, lane, .. } = self.standing;
        let settled_ns = if self.worked_ns > HEAD_START_NS { HEAD_START_NS } else { 0 };
        let quanta = (self.joined_ns + self.worked_ns + settled_ns) / QUANTUM_NS;
        Rank {
            lane,
            priority: Reverse(priority),
            depth: Reverse(depth),
            quanta,
            job,
            group: self.standing.group_id(),
        }
    }
}

impl Machine {
    pub fn new(threads: usize) -> Self {
        Self {
            threads,
            lanes: [Lane { permits: threads, free: threads as isize }].into(),
            workers: Slab::new(),
            jobs: Default::default(),
            groups: Groups::default(),
            on_callers: Vec::new(),
            running: Slab::new(),
            blocked_on_jobs: 0,
            resuming: BTreeSet::new(),
            growing: VecDeque::new(),
            pressure: Pressure::default(),
            appetites: HashMap::default(),
            reading: Reading { now_ns: 0, capacity: 0, free: 0 },
            garbage: Garbage::default(),
            counts: Counts::default(),
        }
    }

    pub fn step(&mut self, reading: Reading, event: Event, out: &mut Vec<Instruction>) {
        self.reading = reading;
        self.groups.read();
        match event {
            Event::Submitted { job, flow, standing } => self.submit(job, flow, standing, out),
            Event::Cancelled { job, cause } => self.fail(job, cause, out),
            Event::Finished { ticket, attempts } => self.finish(ticket, attempts, out),
            Event::Recalled { ticket, attempts } => self.recall(ticket, attempts, out),
            Event::Grow { ticket, bytes } => {
                self.pressure.may_have_victims();
                self.groups.get(self.running[ticket].group).may_have_victims();
                self.growing.push_back((ticket, bytes));
            }
            Event::Yielded { ticket } => self.suspend(ticket, Activity::Resuming, out),
            Event::Blocked { ticket, on_job } => {
                self.suspend(ticket, Activity::Blocked { on_job }, out);
            }
            Event::Unblocked { ticket } => self.suspend(ticket, Activity::Resuming, out),
            Event::Released => self.pressure.released(),
            Event::Freed => {}
            Event::SpillEnded { dry, failure, group: None } => {
                self.pressure.spill_ended(dry, failure)
            }
            Event::SpillEnded { dry, failure, group: Some(id) } => {
                self.groups.spill_ended(id, dry, failure)
            }
            Event::Resized { lane, permits } => {
                self.lanes.resize(self.lanes.len().max(lane + 1), Lane::default());
                let lane = &mut self.lanes[lane];
                *lane =
                    Lane { permits, free: lane.free + permits as isize - lane.permits as isize };
            }
            Event::Tick => {
                self.pressure.tick();
                self.groups.tick();
            }
        }
        self.admit(out);
    }

    fn submit(
        &mut self,
        job: JobId,
        flow: Box<Flow>,
        standing: Standing,
        out: &mut Vec<Instruction>,
    ) {
        if self.jobs.is_empty() {
            self.pressure.relax();
        }
        self.pressure.may_have_victims();
        self.on_callers.extend(standing.on_caller.then_some(job));
        let state = JobState {
            flow,
            joined_ns: self.groups.enter(&standing).fair_ns,
            standing,
            worked_ns: 0,
            task_ns: u64::MAX,
            queued: None,
            running: 0,
            consuming: 0,
            failure: None,
        };
        self.jobs.insert(job, state);
        self.review(job, out);
    }

    /// Ends a job that has nothing left to do, or else gives it its place in the queue.
    fn review(&mut self, job: JobId, out: &mut Vec<Instruction>) {
        let state = self.jobs.get_mut(&job).expect("the job is known");
        let over = state.failure.is_some() || state.flow.is_finished();
        let rank = (!over && !state.standing.on_caller).then(|| state.rank(job));
        if rank != state.queued {
            let queue = &mut self.groups.get(state.standing.group_id()).queue;
            state.queued.inspect(|old| _ = queue.remove(old));
            queue.extend(rank);
            state.queued = rank;
        }
        if over && state.running == 0 {
            let JobState { flow, failure, standing, .. } =
                self.jobs.remove(&job).expect("just seen");
            self.groups.leave(standing.group_id());
            self.on_callers.retain(|&other| other != job);
            self.pressure.expect_release();
            out.push(Instruction::Ended { job, flow, failure });
        }
    }

    fn fail(&mut self, job: JobId, cause: Error, out: &mut Vec<Instruction>) {
        let Some(state) = self.jobs.get_mut(&job).filter(|state| state.failure.is_none()) else {
            return;
        };
        state.failure = Some(cause);
        out.push(Instruction::Abort(job));
        let stopping = self.resuming.extract_if(.., |&(_, ticket)| self.running[ticket].job == job);
        for (_, ticket) in stopping.collect::<Vec<_>>() {
            self.resume(ticket, out);
        }
        self.review(job, out);
    }

    /// Takes a task out of its present activity, and charges its job for the time it worked.
    fn pause(&mut self, ticket: Ticket) {
        let running = &mut self.running[ticket];
        match running.state {
            Activity::Working => {
                let worked_ns = self.reading.now_ns.saturating_sub(running.since_ns);
                running.busy_ns += worked_ns;
                running.worker.inspect(|&worker| self.workers.remove(worker));
                if !running.on_caller {
                    self.lanes[running.lane].free += 1;
                    self.groups.charge(running.group, worked_ns);
                    self.jobs.get_mut(&running.job).expect("it has a task").worked_ns += worked_ns;
                }
            }
            Activity::Blocked { on_job } => {
                self.blocked_on_jobs -= usize::from(on_job);
                self.groups.get(running.group).working += u32::from(on_job);
            }
            Activity::Resuming => unreachable!("a task that waits for a permit says nothing"),
        }
    }

    fn suspend(&mut self, ticket: Ticket, next: Activity, out: &mut Vec<Instruction>) {
        self.pause(ticket);
        let running = &mut self.running[ticket];
        let (job, gave_way) = (running.job, running.state == Activity::Working);
        running.state = next;
        let state = &self.jobs[&job];
        match next {
            Activity::Blocked { on_job } => {
                self.blocked_on_jobs += usize::from(on_job);
                self.groups.get(running.group).working -= u32::from(on_job);
            }
            // A cluster's job has only a few light tasks here, and none has to wait for its turn.
            _ if running.on_caller || running.lane > 0 || state.failure.is_some() => {
                self.resume(ticket, out)
            }
            _ => _ = self.resuming.insert((gave_way.then(|| state.rank(job)), ticket)),
        }
        self.review(job, out);
    }

    fn resume(&mut self, ticket: Ticket, out: &mut Vec<Instruction>) {
        let running = &mut self.running[ticket];
        (running.state, running.since_ns) = (Activity::Working, self.reading.now_ns);
        self.lanes[running.lane].free -= isize::from(!running.on_caller);
        self.groups.give_permit(running.group);
        running.worker = running.worker.map(|_| self.workers.insert(()));
        out.push(Instruction::Reply(ticket, Reply::Resume { worker: running.worker.unwrap_or(0) }));
    }
}
