//! A graph that has been submitted, and the handle by which it is awaited and cancelled.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::task::{Context, Poll, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tidemill_spill::Account;

use crate::checkpoint::{self, Journal};
use crate::engine::{Engine, Post, Seat, TaskCounts};
use crate::error::drop_guarded;
use crate::graph::Given;
use crate::group::Place;
use crate::machine::{Event, Flow, Standing};
use crate::{
    Error, ErrorKind, Graph, OutputId, Outputs, Progress, Result, Results, Runtime, block_on,
};

/// A job's number within its runtime.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub(crate) u64);

impl From<JobId> for u64 {
    fn from(job: JobId) -> Self {
        job.0
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Where a job is in its life.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    /// None of its tasks has started.
    Pending,
    /// Its tasks have started.
    Running,
    /// It has its results.
    Finished,
    /// It has an error.
    Failed,
    /// It was cancelled, or a job that it waited for was.
    Cancelled,
}

/// A handle on a submitted graph. Clones share it. When the last one drops, a job that is not
/// [detached](Self::detach) is cancelled, and the results of one that has finished are released.
#[derive(Clone)]
#[must_use = "a job is cancelled when its last handle is dropped"]
pub struct Job(Arc<Handle>);

struct Handle {
    cell: Arc<JobCell>,
    detached: AtomicBool,
    _runtime: Runtime,
}

/// What a job's handles, its tasks and the engine share.
pub(crate) struct JobCell {
    pub id: JobId,
    pub engine: Arc<Engine>,
    pub account: Account,
    pub standing: Standing,
    pub post: Post,
    pub deadline: Option<Instant>,
    submitted: Instant,
    /// If it has a checkpoint, until it ends.
    journal: Mutex<Option<Arc<Journal>>>,
    started: AtomicBool,
    aborted: AtomicBool,
    life: Mutex<Life>,
}

#[derive(Default)]
struct Life {
    /// The graph, until the jobs that it awaits have finished.
    held: Option<Graph>,
    awaited: usize,
    /// Why it was stopped from outside.
    stopped: Option<Error>,
    /// These two last until it ends.
    place: Option<Place>,
    span: Option<tracing::Span>,
    /// Whether a handle is left to read the result.
    abandoned: bool,
    result: Option<Result<Results>>,
    tasks: TaskCounts,
    wakers: SmallVec<[Waker; 1]>,
    dependents: SmallVec<[Arc<JobCell>; 1]>,
    /// The job's tasks that are asleep, and have to hear of an abort.
    sleepers: Vec<Thread>,
}

impl Life {
    /// Takes the result of a job that was stopped or abandoned, and leaves the reason.
    fn overrule(&self, result: &mut Result<Results>) -> Option<Result<Results>> {
        let cause = self.stopped.clone().or_else(|| self.abandoned.then(Error::cancelled));
        cause.map(|cause| std::mem::replace(result, Err(cause)))
    }
}

impl Job {
    pub(crate) fn start(
        runtime: &Runtime,
        graph: Result<Graph>,
        standing: Standing,
        post: Post,
        deadline: Option<Instant>,
    ) -> Self {
        let (engine, group) = (runtime.engine().clone(), standing.group.as_ref());
        let (id, on_caller) = (engine.next_job(), standing.on_caller);
        // What a task submits is part of a job that has its place.
        let (graph, place) =
            match group.filter(|_| standing.depth == 0).map(|group| group.enter()).transpose() {
                Ok(place) => (graph, place),
                Err(busy) => (Err(busy), None),
            };
        let span = tracing::debug_span!("job", %id, group = group.map(|group| group.quota.name()));
        let cell = Arc::new(JobCell {
            post,
            deadline,
            journal: Mutex::new(runtime.run().map(|_| Arc::default())),
            life: Mutex::new(Life { place, span: Some(span), ..Life::default() }),
            ..JobCell::new(id, engine, standing)
        });
        let ready = |mut graph| {
            cell.post.address(&mut graph, &cell)?;
            cell.engine.keep_deadline(&cell).map(|()| graph)
        };
        match graph.and_then(ready) {
            Err(error) => cell.settle(Err(error), (0, 0)),
            Ok(graph) if on_caller => cell.run_here(graph),
            Ok(graph) => cell.hold(graph),
        }
        Self(Arc::new(Handle { cell, detached: false.into(), _runtime: runtime.clone() }))
    }

    /// The job's number.
    pub fn id(&self) -> JobId {
        self.0.cell.id
    }

    /// Where the job is in its life.
    pub fn status(&self) -> Status {
        let life = self.0.cell.life.lock();
        match &life.result {
            Some(Ok(_)) => Status::Finished,
            Some(Err(error)) if error.kind() == ErrorKind::Cancelled => Status::Cancelled,
            Some(Err(_)) => Status::Failed,
            None if life
                .stopped
                .as_ref()
                .is_some_and(|cause| cause.kind() == ErrorKind::Cancelled) =>
            {
                Status::Cancelled
            }
            None if self.0.cell.started.load(Relaxed) => Status::Running,
            None => Status::Pending,
        }
    }

    /// How far the job has come.
    pub fn progress(&self) -> Progress {
        let cell = &self.0.cell;
        let running = cell.engine.tasks_of(cell.id);
        let (tasks, ended) = {
            let mut life = cell.life.lock();
            life.tasks = running.filter(|_| life.result.is_none()).unwrap_or(life.tasks);
            (life.tasks, life.result.is_some())
        };
        cell.engine.progress(tasks, ended)
    }

    /// Stops the job unless it has ended. Kernels stop at their next yield; a function of yours that
    /// is running is not interrupted, and waiting for the job waits for it.
    pub fn cancel(&self) {
        self.0.cell.cancel();
    }

    /// Lets the job run to its end without any handle, for as long as its runtime lives.
    pub fn detach(self) {
        self.0.detached.store(true, Relaxed);
    }

    /// Whether the job has ended. If not, the context is woken when it does.
    pub fn poll_ended(&self, context: &mut Context<'_>) -> Poll<()> {
        let ended = self.wake_at_end(context.waker());
        Seat::wait_for_job(!ended);
        if ended { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Has `waker` woken when the job ends, or returns `true` if it has ended.
    pub fn wake_at_end(&self, waker: &Waker) -> bool {
        let mut life = self.0.cell.life.lock();
        let ended = life.result.is_some();
        if !ended && !life.wakers.iter().any(|known| known.will_wake(waker)) {
            life.wakers.push(waker.clone());
        }
        ended
    }

    /// The results, if the job has ended. The last handle takes them, and others get clones.
    pub fn into_results(self) -> Option<Result<Results>> {
        match Arc::try_unwrap(self.0) {
            Ok(handle) => {
                let mut life = handle.cell.life.lock();
                let taken = Err(Error::cancelled());
                life.result.as_mut().map(|result| std::mem::replace(result, taken))
            }
            Err(handle) => handle.cell.life.lock().result.clone(),
        }
    }

    /// Waits for the job to end.
    ///
    /// # Errors
    /// The first error of any of its tasks.
    pub fn wait(self) -> Result<Results> {
        block_on(poll_fn(|context| self.poll_ended(context)), None)?;
        self.into_results().expect("the job has ended")
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job({}, {:?})", self.id(), self.status())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let mut life = self.cell.life.lock();
        life.abandoned = true;
        let Some(result) = life.result.as_mut() else {
            drop(life);
            if !*self.detached.get_mut() {
                self.cell.cancel();
            }
            return;
        };
        let released = result.as_mut().map(|results| std::mem::take(&mut results.outputs)).ok();
        drop(life);
        drop(released);
    }
}

impl JobCell {
    pub fn new(id: JobId, engine: Arc<Engine>, standing: Standing) -> Self {
        let quota = standing.group.as_ref().map(|group| group.quota.clone());
        Self {
            id,
            account: engine.budget.account_under(id.0, quota),
            engine,
            standing,
            post: Post::Here,
            deadline: None,
            submitted: Instant::now(),
            journal: Mutex::default(),
            started: false.into(),
            aborted: false.into(),
            life: Mutex::default(),
        }
    }

    /// Launches the graph as soon as the jobs that it awaits have finished, or one has failed.
    fn hold(self: &Arc<Self>, graph: Graph) {
        let awaited: SmallVec<[_; 2]> = graph.awaited().map(|job| job.0.cell.clone()).collect();
        if awaited.is_empty() {
            return self.launch(graph);
        }
        {
            let mut life = self.life.lock();
            (life.held, life.awaited) = (Some(graph), awaited.len());
        }
        for cell in awaited {
            let mut life = cell.life.lock();
            match life.result.as_ref().map(Result::is_ok) {
                None => life.dependents.push(self.clone()),
                Some(succeeded) => {
                    drop(life);
                    self.awaited_ended(succeeded);
                }
            }
        }
    }

    fn awaited_ended(self: &Arc<Self>, succeeded: bool) {
        let mut life = self.life.lock();
        life.awaited -= 1;
        let ready = !succeeded || life.awaited == 0;
        let graph = life.held.take_if(|_| ready);
        drop(life);
        if let Some(graph) = graph {
            self.launch(graph);
        }
    }

    fn run_here(self: &Arc<Self>, graph: Graph) {
        let ended = |job: &Job| block_on(poll_fn(|context| job.poll_ended(context)), None);
        let awaited = graph.awaited().try_for_each(ended);
        if let Err(error) = awaited {
            return self.settle(Err(error), (0, 0));
        }
        let parent = Seat::current();
        parent.iter().for_each(|seat| seat.block(true));
        self.launch(graph);
        parent.iter().for_each(|seat| seat.unblock());
    }

    fn launch(self: &Arc<Self>, mut graph: Graph) {
        let failure = graph
            .awaited()
            .find_map(|job| job.0.cell.life.lock().result.as_ref()?.as_ref().err().cloned());
        if let Some(error) = failure {
            self.settle(Err(error), (0, 0));
            return in_turn(move || drop(graph));
        }
        for node in &mut graph.nodes {
            node.given = node.given.take().map(|given| match given {
                Given::Later(jobs) => {
                    let chunks_of = |(task, job): (u32, Job)| {
                        let mut results =
                            job.into_results().and_then(Result::ok).expect("the job has finished");
                        results
                            .take(OutputId(0))
                            .into_chunks()
                            .into_iter()
                            .map(move |chunk| (task, chunk))
                    };
                    Given::Now(Outputs::new(
                        jobs.len() as u32,
                        (0..).zip(jobs).flat_map(chunks_of).collect(),
                    ))
                }
                now => now,
            });
        }
        let graph = match self.journal() {
            Some(_) => Flow::check(&graph, &self.account).map(|()| checkpoint::resuming(graph)),
            None => Ok(graph),
        };
        match graph.and_then(|graph| Flow::prepare(graph, &self.account)) {
            Ok(flow) => self.engine.submit(self, flow),
            Err(error) => self.settle(Err(error), (0, 0)),
        }
    }

    fn cancel(self: &Arc<Self>) {
        self.stop(Error::cancelled());
    }

    /// Makes the job fail with `cause`, unless it has ended or been stopped already.
    pub fn stop(self: &Arc<Self>, cause: Error) {
        let mut life = self.life.lock();
        if life.result.is_some() {
            return;
        }
        let cause = life.stopped.get_or_insert(cause).clone();
        self.aborted.store(true, Release);
        let held = life.held.take();
        drop(life);
        match held {
            Some(graph) => {
                self.settle(Err(cause), (0, 0));
                in_turn(move || drop(graph));
            }
            None => self.engine.step(Event::Cancelled { job: self.id, cause }),
        }
    }

    pub fn journal(&self) -> Option<Arc<Journal>> {
        self.journal.lock().clone()
    }

    pub fn group_name(&self) -> Option<&str> {
        self.standing.group.as_ref().map(|group| group.quota.name())
    }

    /// A span for one of its stages, in the subscriber that has the job's.
    pub fn stage_span(&self, stage: &str) -> tracing::Span {
        let job = self.life.lock().span.clone().unwrap_or_else(tracing::Span::none);
        let own = job.with_subscriber(|(id, subscriber)| {
            tracing::dispatcher::with_default(
                subscriber,
                || tracing::debug_span!(parent: id, "stage", name = stage),
            )
        });
        own.unwrap_or_else(tracing::Span::none)
    }

    pub fn settle(&self, mut result: Result<Results>, tasks: TaskCounts) {
        self.engine.forget_deadline(self);
        let unread = self.life.lock().overrule(&mut result);
        let journal = self.journal.lock().take();
        match (&self.engine.run, journal, &result) {
            (Some(run), Some(journal), Ok(results)) => run.job_finished(&journal, results),
            (Some(run), Some(_), Err(_)) => run.job_failed(),
            _ => {}
        }
        self.engine.emit(&crate::Event::JobEnded {
            job: self.id,
            group: self.group_name(),
            duration: self.submitted.elapsed(),
            failure: result.as_ref().err(),
        });
        let mut life = self.life.lock();
        let late = life.overrule(&mut result);
        let span = life.span.take();
        life.place = None;
        let succeeded = result.is_ok();
        (life.result, life.tasks) = (Some(result), tasks);
        let (wakers, dependents) =
            (std::mem::take(&mut life.wakers), std::mem::take(&mut life.dependents));
        drop(life);
        drop_guarded((unread, late, span));
        wakers.into_iter().for_each(Waker::wake);
        if !dependents.is_empty() {
            in_turn(move || dependents.iter().for_each(|cell| cell.awaited_ended(succeeded)));
        }
    }

    pub fn mark_started(&self) {
        if !self.started.load(Relaxed) {
            self.started.store(true, Relaxed);
        }
    }

    pub fn is_aborted(&self) -> bool {
        self.aborted.load(Acquire)
    }

    pub fn abort(&self) {
        self.aborted.store(true, Release);
        self.life.lock().sleepers.iter().for_each(Thread::unpark);
    }

    /// Runs `sleep`, whose thread is unparked if the flag that it is given gets set.
    pub fn with_sleeper<T>(&self, sleep: impl FnOnce(&AtomicBool) -> T) -> T {
        let me = thread::current();
        self.life.lock().sleepers.push(me.clone());
        let woken = sleep(&self.aborted);
        self.life.lock().sleepers.retain(|sleeper| sleeper.id() != me.id());
        woken
    }
}

/// Runs `work` now, or after the work that this thread is already doing through this function. A
/// failure or a drop so goes down a chain of any length without deepening the stack.
fn in_turn(work: impl FnOnce() + 'static) {
    type Queue = RefCell<Option<VecDeque<Box<dyn FnOnce()>>>>;
    thread_local! {
        static QUEUE: Queue = const { RefCell::new(None) };
    }
    let _ = QUEUE.try_with(|queue| {
        if let Some(queue) = &mut *queue.borrow_mut() {
            return queue.push_back(Box::new(work));
        }
        queue.replace(Some(VecDeque::from([Box::new(work) as Box<dyn FnOnce()>])));
        let next = || queue.borrow_mut().as_mut()?.pop_front();
        while let Some(work) = next() {
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        }
        queue.take();
    });
}
