//! Carries out the machine's instructions: the locks, threads and actors around it.
//!
//! Whoever has an event steps the machine, under one lock. A worker that finishes a task so gets its
//! next one without a round trip to another thread. What takes time or runs users' code is done
//! after the lock is let go, as a [`Chore`].

mod actor;
mod batch;
mod deadlines;
mod handover;
mod memory;
mod os;
mod remote;
mod seat;
mod stint;
mod supervisor;
mod worker;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::Instant;

use batch::{Assignment, Batch};
use foldhash::HashMap;
pub(crate) use memory::{Monitor, default_limit};
use parking_lot::{Condvar, Mutex, MutexGuard};
pub(crate) use remote::Post;
pub use remote::worker_entry;
pub(crate) use seat::Seat;
pub use seat::{block_on, yield_now};
#[cfg(feature = "cloud")]
pub(crate) use seat::{wait_for_io, wait_to_the_end};
use smallvec::SmallVec;
pub(crate) use supervisor::System;
use tidemill_spill::{Account, Budget, Store};
use worker::Crew;

use crate::checkpoint::Run;
use crate::error::{catch_panic, drop_guarded};
use crate::job::JobCell;
use crate::machine::{self, Flow, Garbage, Instruction, Machine, Reading, Reply, Start, Ticket};
use crate::runtime::Owner;
use crate::{Error, ErrorKind, Event, JobId, Observer, Progress, Result, Results, Stats};

pub(crate) struct Engine {
    pub budget: Budget,
    pub store: Store,
    pub threads: usize,
    pub limit: u64,
    pub owner: Weak<Owner>,
    /// Present if the limit covers the whole process.
    pub monitor: Option<Mutex<Monitor>>,
    pub run: Option<Run>,
    /// Pays for results on their way out to the program.
    handing: Account,
    observers: Vec<Box<dyn Observer>>,
    wants_tasks: bool,
    wants_work: bool,
    epoch: Instant,
    next_job: AtomicU64,
    next_group: AtomicU64,
    deadlines: deadlines::Deadlines,
    remote: remote::Workers,
    supervisor: actix::Addr<supervisor::Supervisor>,
    state: Mutex<State>,
    work_queued: Condvar,
    /// The length of the queue, for a worker that spins without the lock.
    queued: AtomicUsize,
    /// Tasks that have lent their permits while they wait for I/O.
    waiting_for_io: AtomicUsize,
}

struct State {
    machine: Machine,
    instructions: Vec<Instruction>,
    jobs: HashMap<JobId, Entry>,
    /// Batches that no worker has taken yet.
    queue: VecDeque<Assignment>,
    /// The batches of more than one task that have not been recalled.
    batches: HashMap<Ticket, Arc<Batch>>,
    crew: Crew,
    replies: HashMap<Ticket, Reply>,
    askers: HashMap<Ticket, Thread>,
    /// Whether new jobs are cancelled.
    closed: bool,
    /// Whether the supervisor's timer runs.
    watching: bool,
    /// Tasks that were done when the runtime was last idle.
    tasks_before: u64,
    stats: Stats,
}

struct Entry {
    ending: Arc<Ending>,
    /// The thread that runs this job's tasks itself, and the one it is to run next.
    caller: Option<(Thread, Option<Box<Assignment>>)>,
}

/// Announces a job's end when its last holder lets go. Whoever is still dropping or spilling the
/// job's chunks holds it, so that a caller who is woken finds their memory and disk given back.
struct Ending {
    cell: Arc<JobCell>,
    result: Mutex<Option<(Result<Results>, TaskCounts)>>,
}

impl Drop for Ending {
    fn drop(&mut self) {
        if let Some((result, tasks)) = self.result.get_mut().take() {
            self.cell.settle(result, tasks);
        }
    }
}

enum Chore {
    Release { garbage: Garbage, report: bool, ending: Arc<Ending> },
    Spill(supervisor::Spill),
    End { ending: Arc<Ending>, flow: Box<Flow>, failure: Option<Error>, was_last: bool },
    Hire,
    Watch,
}

/// How many of a job's tasks are done, and how many it has.
pub(crate) type TaskCounts = (u64, u64);

type Chores = SmallVec<[Chore; 2]>;

/// What an engine is made from.
pub(crate) struct Parts {
    pub budget: Budget,
    pub store: Store,
    pub threads: usize,
    pub limit: u64,
    pub monitor: Option<Monitor>,
    pub run: Option<Run>,
    pub observers: Vec<Box<dyn Observer>>,
    pub shared_dir: Option<std::path::PathBuf>,
}

impl Engine {
    fn new(
        parts: Parts,
        owner: Weak<Owner>,
        supervisor: actix::Addr<supervisor::Supervisor>,
    ) -> Self {
        let Parts { budget, store, threads, limit, monitor, run, observers, shared_dir } = parts;
        let state = State {
            machine: Machine::new(threads),
            instructions: Vec::new(),
            jobs: HashMap::default(),
            queue: VecDeque::new(),
            batches: HashMap::default(),
            crew: Crew::default(),
            replies: HashMap::default(),
            askers: HashMap::default(),
            closed: false,
            watching: false,
            tasks_before: 0,
            stats: Stats::default(),
        };
        Self {
            handing: budget.account(0),
            budget,
            store,
            threads,
            limit,
            owner,
            monitor: monitor.map(Mutex::new),
            wants_tasks: observers.iter().any(|observer| observer.wants_tasks()),
            wants_work: observers.iter().any(|observer| observer.wants_work()),
            observers,
            run,
            epoch: Instant::now(),
            next_job: 1.into(),
            next_group: 1.into(),
            deadlines: Default::default(),
            remote: remote::Workers::new(shared_dir),
            supervisor,
            state: Mutex::new(state),
            work_queued: Condvar::new(),
            queued: 0.into(),
            waiting_for_io: 0.into(),
        }
    }

    pub fn next_job(&self) -> JobId {
        JobId(self.next_job.fetch_add(1, Relaxed))
    }

    pub fn next_group(&self) -> u64 {
        self.next_group.fetch_add(1, Relaxed)
    }

    /// Hands a job to the machine. One that runs on its caller has ended when this returns.
    pub fn submit(self: &Arc<Self>, cell: &Arc<JobCell>, flow: Box<Flow>) {
        let (job, standing) = (cell.id, &cell.standing);
        let (group, stages, tasks) = (cell.group_name(), flow.stage_count(), flow.tasks_total);
        self.emit(&Event::JobStarted { job, group, stages, tasks });
        let mut chores = Chores::new();
        let mut state = self.state.lock();
        if state.jobs.is_empty() {
            state.tasks_before = state.machine.counts.tasks_done;
            state.crew.rests = false;
        }
        let caller = standing.on_caller.then(|| (thread::current(), None));
        state.jobs.insert(
            job,
            Entry { ending: Arc::new(Ending { cell: cell.clone(), result: None.into() }), caller },
        );
        if !std::mem::replace(&mut state.watching, true) {
            chores.push(Chore::Watch);
        }
        self.step_locked(
            &mut state,
            machine::Event::Submitted { job, flow, standing: standing.clone() },
            &mut chores,
        );
        if cell.is_aborted() || state.closed {
            let cancel = machine::Event::Cancelled { job, cause: Error::cancelled() };
            self.step_locked(&mut state, cancel, &mut chores);
        }
        self.unlock(state, chores);
        if standing.on_caller {
            self.work_for(job);
        }
    }

    pub fn step(self: &Arc<Self>, event: machine::Event) {
        let mut chores = Chores::new();
        let mut state = self.state.lock();
        self.step_locked(&mut state, event, &mut chores);
        self.unlock(state, chores);
    }

    /// Steps with an event that the machine replies to, now or later, and waits for the reply.
    fn ask(self: &Arc<Self>, ticket: Ticket, event: machine::Event) -> Reply {
        let mut chores = Chores::new();
        let mut state = self.state.lock();
        self.step_locked(&mut state, event, &mut chores);
        loop {
            let reply = state.replies.remove(&ticket);
            if reply.is_none() {
                state.askers.insert(ticket, thread::current());
            }
            let had_chores = !chores.is_empty();
            self.unlock(state, std::mem::take(&mut chores));
            match reply {
                Some(reply) => return reply,
                // A chore may have parked this thread, and so used up the wake-up.
                None if had_chores => {}
                None => thread::park(),
            }
            state = self.state.lock();
        }
    }

    fn step_locked(&self, state: &mut State, event: machine::Event, chores: &mut Chores) {
        let reading = Reading {
            now_ns: self.epoch.elapsed().as_nanos() as u64,
            capacity: self.budget.capacity(),
            free: self.budget.free(),
        };
        let mut instructions = std::mem::take(&mut state.instructions);
        state.machine.step(reading, event, &mut instructions);
        for instruction in instructions.drain(..) {
            match instruction {
                Instruction::Start(start) => state.assign(start),
                Instruction::Reply(ticket, reply) => state.reply(ticket, reply),
                Instruction::Grant { ticket, job, bytes } => {
                    let lease = state.jobs[&job].ending.cell.account.charge("task", bytes);
                    state.reply(ticket, Reply::Granted(lease));
                }
                Instruction::Abort(job) => state.jobs[&job].ending.cell.abort(),
                Instruction::Spill { bytes, need, group } => {
                    chores.push(Chore::Spill(supervisor::Spill { bytes, need, group }))
                }
                Instruction::Release { job, garbage, report } => {
                    let ending = state.jobs[&job].ending.clone();
                    chores.push(Chore::Release { garbage, report, ending });
                }
                Instruction::Ended { job, flow, failure } => {
                    let Entry { ending, caller } =
                        state.jobs.remove(&job).expect("it was submitted");
                    caller.inspect(|(thread, _)| thread.unpark());
                    let was_last = state.jobs.is_empty();
                    chores.push(Chore::End { ending, flow, failure, was_last });
                }
            }
        }
        state.instructions = instructions;
        state.stats.peak_leased_bytes = state.stats.peak_leased_bytes.max(self.budget.leased());
    }

    /// Finds workers for what is queued, lets go of the lock, and does the chores.
    fn unlock(self: &Arc<Self>, mut state: MutexGuard<'_, State>, mut chores: Chores) {
        self.call_workers(&mut state, &mut chores);
        drop(state);
        for chore in chores {
            match chore {
                Chore::Release { garbage, report, ending } => {
                    drop_guarded(garbage);
                    drop(ending);
                    if report {
                        self.step(machine::Event::Released);
                    }
                }
                Chore::Spill(spill) => self.supervisor.do_send(spill),
                Chore::End { ending, flow, failure, was_last } => {
                    self.end(&ending, flow, failure, was_last)
                }
                Chore::Hire => self.hire(),
                Chore::Watch => self.supervisor.do_send(supervisor::Watch),
            }
        }
    }

    fn end(
        self: &Arc<Self>,
        ending: &Ending,
        flow: Box<Flow>,
        failure: Option<Error>,
        was_last: bool,
    ) {
        let (job, tasks) = (&ending.cell, (flow.tasks_done, flow.tasks_total));
        let result = match failure {
            None => Ok(Results {
                engine: Arc::downgrade(self),
                outputs: flow.results(),
                account: job.account.clone(),
                loose: Vec::new(),
            }),
            Some(failure) => Err(failure),
        };
        if self.wants_work {
            self.emit(&Event::Stages { job: job.id, stages: &flow.stage_progress() });
        }
        drop_guarded(flow);
        self.step(machine::Event::Released);
        if was_last && !self.observers.is_empty() {
            self.emit(&Event::Progress(&self.progress(tasks, true)));
        }
        *ending.result.lock() = Some((result, tasks));
    }

    /// Cancels every job, now and later.
    pub fn close(self: &Arc<Self>) {
        let jobs = {
            let mut state = self.state.lock();
            state.closed = true;
            Vec::from_iter(state.jobs.keys().copied())
        };
        for job in jobs {
            let cause = Error::new(ErrorKind::Cancelled, "the runtime was closed");
            self.step(machine::Event::Cancelled { job, cause });
        }
    }

    /// Closes, and waits for the workers to stop.
    pub fn shut_down(self: &Arc<Self>) {
        self.state.lock().crew.dismissed = true;
        self.close();
        self.join_workers();
        self.remote.close(self);
        self.run.iter().for_each(Run::end);
    }

    /// Measures the process while no job runs, which is when leases are exact.
    pub fn measure_at_rest(&self) {
        if let Some(mut monitor) = self.monitor.as_ref().and_then(Mutex::try_lock)
            && monitor.rest_is_stale()
            && self.handing.held() == 0
            && self.state.lock().jobs.is_empty()
        {
            monitor.measure_at_rest(&self.budget);
        }
    }

    pub fn stats(&self) -> Stats {
        let state = self.state.lock();
        let machine::Counts { tasks_done, retries, replays, restored } = state.machine.counts;
        let (leased_bytes, spill) = (self.budget.leased(), self.store.usage());
        Stats { tasks: tasks_done, retries, replays, restored, leased_bytes, spill, ..state.stats }
    }

    /// How many of a running job's tasks are done, and how many it has.
    pub fn tasks_of(&self, job: JobId) -> Option<TaskCounts> {
        self.state.lock().machine.progress(job)
    }

    pub fn jobs_running(&self) -> usize {
        self.state.lock().jobs.len()
    }

    pub fn progress(&self, (tasks_done, tasks_total): TaskCounts, ended: bool) -> Progress {
        let resident = self.monitor.as_ref().map(|monitor| monitor.lock().resident());
        Progress {
            tasks_done,
            tasks_total,
            ended,
            memory_bytes: resident.unwrap_or_else(|| self.budget.leased()),
            limit_bytes: self.limit,
            spilled_bytes: self.store.usage().bytes,
            elapsed: self.epoch.elapsed(),
        }
    }

    pub fn emit(&self, event: &Event<'_>) {
        event.trace();
        let is_wanted = |observer: &dyn Observer| match event {
            Event::TaskEnded { .. } => observer.wants_tasks(),
            Event::Worked(_) | Event::Stages { .. } => observer.wants_work(),
            _ => true,
        };
        for observer in self.observers.iter().filter(|observer| is_wanted(&***observer)) {
            // The panic hook has reported it, and an observer's fault is no job's.
            let _ = catch_panic(|| {
                observer.observe(event);
                Ok(())
            });
        }
    }
}

impl State {
    fn assign(&mut self, start: Start) {
        let entry = self.jobs.get_mut(&start.job).expect("it was submitted");
        let assignment = Assignment::new(start, entry.ending.cell.clone());
        let recallable = assignment.rest.clone().filter(|_| !assignment.is_sent());
        self.batches.extend(recallable.map(|batch| (assignment.ticket, batch)));
        match &mut entry.caller {
            Some((thread, next)) => {
                *next = Some(Box::new(assignment));
                thread.unpark();
            }
            None => self.queue.push_back(assignment),
        }
    }

    fn reply(&mut self, ticket: Ticket, reply: Reply) {
        self.replies.insert(ticket, reply);
        self.askers.remove(&ticket).inspect(Thread::unpark);
    }
}
