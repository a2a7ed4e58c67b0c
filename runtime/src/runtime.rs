//! The runtime: what runs jobs, and how a thread finds its current one.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tidemill_spill::Bytes;

use crate::checkpoint::Run;
use crate::engine::{Engine, Parts, Post, Seat, System};
use crate::group::{Group, GroupBuilder, GroupUsage};
use crate::job::JobCell;
use crate::machine::Standing;
use crate::plan::Means;
use crate::{Builder, Collection, Future, Graph, Job, Lazy, Plan, Result, Scheduler, Stats};

/// Runs jobs on one memory budget.
///
/// Clones share the budget and the threads. When the last clone and the last handle on any of its
/// jobs have dropped, detached jobs are cancelled and every thread is joined.
///
/// ```
/// use tidemill_runtime::{Runtime, Scheduler};
///
/// let runtime = Runtime::builder().memory_limit("512MiB").threads(2).build()?;
/// let debugging = runtime.with_scheduler(Scheduler::Sync);
/// assert_eq!(debugging.memory_limit(), 512 << 20);
/// # Ok::<(), tidemill_runtime::Error>(())
/// ```
#[derive(Clone)]
pub struct Runtime {
    owner: Arc<Owner>,
    scheduler: Scheduler,
    priority: i32,
    group: Option<Arc<Group>>,
    deadline: Option<Instant>,
    saves: bool,
}

pub(crate) struct Owner(System);

static DEFAULT: Mutex<Option<Runtime>> = Mutex::new(None);

thread_local! {
    static SCOPED: RefCell<Option<Runtime>> = const { RefCell::new(None) };
}

impl Runtime {
    /// Starts setting one up.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn start_with(parts: Parts, scheduler: Scheduler) -> Result<Self> {
        let owner = Arc::new_cyclic(|owner| Owner(System::start(parts, owner.clone())));
        owner.0.check()?;
        Ok(Self { owner, scheduler, priority: 0, group: None, deadline: None, saves: true })
    }

    /// The runtime that `x.compute()` uses: that of the innermost [`scope`](Self::scope), or of the
    /// task that this thread is running, or else the process's default. Unless one was
    /// [made the default](Self::make_default), that is built from `TIDEMILL_*` variables on first use.
    ///
    /// # Errors
    /// If it has to be built and cannot be.
    pub fn current() -> Result<Self> {
        if let Some(runtime) = SCOPED.with_borrow(Clone::clone) {
            return Ok(runtime);
        }
        if let Some(seat) = Seat::current() {
            seat.uplink.iter().for_each(|uplink| uplink.make_room_for_jobs(&seat));
            return Self::of_job(&seat.job);
        }
        let mut default = DEFAULT.lock();
        if default.is_none() {
            default
                .insert(Self::builder().build()?)
                .engine()
                .run
                .iter()
                .for_each(Run::make_endless);
        }
        Ok(default.clone().expect("just built"))
    }

    /// The handle whose jobs have the same terms as `job`.
    pub(crate) fn of_job(job: &JobCell) -> Result<Self> {
        let Standing { priority, on_caller, group, .. } = job.standing.clone();
        let scheduler = if on_caller { Scheduler::Sync } else { job.post.scheduler() };
        let owner = job.engine.owner.upgrade().ok_or_else(crate::Error::cancelled)?;
        let saves = job.journal().is_some();
        Ok(Self { owner, scheduler, priority, group, deadline: job.deadline, saves })
    }

    /// The [current](Self::current) runtime, or else a new one that is not made the default. It is for small jobs
    /// that a library runs by itself, such as reading a file's labels. They run in this process, and no
    /// checkpoint saves them.
    ///
    /// # Errors
    /// If it has to be built and cannot be.
    pub fn current_or_new() -> Result<Self> {
        let exists = SCOPED.with_borrow(Option::is_some)
            || Seat::current().is_some()
            || DEFAULT.lock().is_some();
        if exists {
            Ok(Self::current()?.here().with_checkpoint(false))
        } else {
            Self::builder()
                .limit_scope(crate::LimitScope::Ledger)
                .scheduler(Scheduler::Threads)
                .progress(false)
                .no_checkpoint()
                .build()
        }
    }

    /// Makes this the [current](Self::current) runtime of this thread while `work` runs.
    pub fn scope<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<Runtime>);
        impl Drop for Restore {
            fn drop(&mut self) {
                drop(SCOPED.replace(self.0.take()));
            }
        }
        let _restore = Restore(SCOPED.replace(Some(self.clone())));
        work()
    }

    /// Makes this the [current](Self::current) runtime of the process, outside any scope.
    pub fn make_default(&self) {
        self.engine().run.iter().for_each(Run::make_endless);
        let previous = DEFAULT.lock().replace(self.clone());
        drop(previous);
    }

    /// The same runtime, whose jobs go to another scheduler.
    #[must_use]
    pub fn with_scheduler(&self, scheduler: Scheduler) -> Self {
        Self { scheduler, ..self.clone() }
    }

    /// The same runtime, whose jobs run in this process.
    #[must_use]
    pub fn here(&self) -> Self {
        if self.scheduler.is_remote() {
            self.with_scheduler(Scheduler::Threads)
        } else {
            self.clone()
        }
    }

    /// The same runtime, whose jobs have another priority. Higher goes first; the default is 0.
    #[must_use]
    pub fn with_priority(&self, priority: i32) -> Self {
        Self { priority, ..self.clone() }
    }

    /// The same runtime, whose jobs fail with [`Deadline`](crate::ErrorKind::Deadline) if they have
    /// not ended by then. An earlier deadline of this handle still holds.
    #[must_use]
    pub fn with_deadline(&self, deadline: Instant) -> Self {
        Self {
            deadline: Some(self.deadline.map_or(deadline, |own| own.min(deadline))),
            ..self.clone()
        }
    }

    /// [`with_deadline`](Self::with_deadline), so long from now.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Instant::now()
            .checked_add(timeout)
            .map_or_else(|| self.clone(), |end| self.with_deadline(end))
    }

    /// The same runtime, whose jobs do or do not use its [checkpoint](Builder::checkpoint), if it has one.
    #[must_use]
    pub fn with_checkpoint(&self, saves: bool) -> Self {
        Self { saves, ..self.clone() }
    }

    /// Cancels every job of the runtime, and each that is submitted from now on. What a checkpoint has saved stays.
    pub fn close(&self) {
        self.engine().close();
    }

    /// Starts setting up a new group of jobs. Busy groups share the threads by their weights, however
    /// many jobs each has.
    ///
    /// ```
    /// # let runtime = tidemill_runtime::Runtime::builder().build()?;
    /// let tenant = runtime.group("acme").weight(2).memory_limit("64MiB").jobs_max(20).build()?;
    /// assert_eq!(tenant.group_usage().map(|usage| usage.jobs), Some(0));
    /// # Ok::<(), tidemill_runtime::Error>(())
    /// ```
    pub fn group(&self, name: impl Into<String>) -> GroupBuilder {
        GroupBuilder::new(self.clone(), name.into())
    }

    pub(crate) fn in_group(self, group: Group) -> Self {
        Self { group: Some(Arc::new(group)), ..self }
    }

    /// What this handle's [group](Self::group) has now, if it is in one.
    pub fn group_usage(&self) -> Option<GroupUsage> {
        self.group.as_ref().map(|group| group.usage())
    }

    /// Computes a lazy value, or a tuple or `Vec` of them as one job in which shared work runs once.
    ///
    /// # Errors
    /// The first error of any task, or why the job cannot start.
    pub fn compute<L: Lazy>(&self, lazy: L) -> Result<L::Output> {
        self.submit(lazy).wait()
    }

    /// Starts computing a lazy value in the background. On the [`Sync`](Scheduler::Sync) scheduler
    /// it is computed before this returns.
    pub fn submit<L: Lazy>(&self, lazy: L) -> Future<L::Output> {
        let post = match self.post() {
            Ok(post) => post,
            Err(error) => return Future::new(self.launch(Err(error)), None, L::IS_VALUE),
        };
        let mut plan = self.plan_for(&post);
        lazy.declare(&mut plan);
        match lazy.lower(&mut plan) {
            Ok(finish) => {
                // It may hold the last handles on futures, whose values can then be moved.
                let graph = plan.into_graph();
                drop(lazy);
                Future::new(self.launch(Ok((graph, post))), Some(finish), L::IS_VALUE)
            }
            Err(error) => Future::new(self.launch(Err(error)), None, L::IS_VALUE),
        }
    }

    /// Computes a collection and keeps its chunks, in memory or spilled, for as long as the returned
    /// collection lives.
    ///
    /// # Errors
    /// As for [`compute`](Self::compute).
    pub fn persist<C: Collection>(&self, collection: &C) -> Result<C> {
        self.compute(collection.persisted())
    }

    /// Starts a graph that was built by hand.
    pub fn start(&self, graph: Graph) -> Job {
        self.engine().measure_at_rest();
        self.launch(self.post().map(|post| (graph, post)))
    }

    /// An empty plan for this runtime's memory and threads.
    pub fn plan(&self) -> Plan {
        // A scheduler that cannot be used says so when the graph is started.
        self.plan_for(&self.post().unwrap_or_default())
    }

    fn plan_for(&self, post: &Post) -> Plan {
        self.engine().measure_at_rest();
        let most = self.group.as_ref().map_or(u64::MAX, |group| group.quota.memory_limit());
        let (engine, run) = (self.engine(), self.run());
        let capacity = engine.budget.capacity().min(most);
        let capacity = run.map_or(capacity, |run| run.checkpoint.steady(capacity));
        let here = Means {
            capacity,
            capacity_here: capacity,
            share: engine.limit.min(most) / engine.threads as u64,
            threads: engine.threads,
            has_checkpoint: run.is_some(),
            is_remote: self.scheduler.is_remote(),
            is_distributed: false,
        };
        Plan::new(post.means(here))
    }

    /// The way to this handle's workers, which are set up if they have not been.
    pub(crate) fn post(&self) -> Result<Post> {
        Post::open(self.engine(), &self.scheduler)
    }

    pub(crate) fn run(&self) -> Option<&Run> {
        self.engine().run.as_ref().filter(|_| self.saves)
    }

    /// The memory limit, in bytes.
    pub fn memory_limit(&self) -> u64 {
        self.engine().limit
    }

    /// How many tasks run at once.
    pub fn threads(&self) -> usize {
        self.engine().threads
    }

    /// Where this handle's jobs run.
    pub fn scheduler(&self) -> Scheduler {
        self.scheduler.clone()
    }

    /// The totals so far.
    pub fn stats(&self) -> Stats {
        self.engine().stats()
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.owner.0.engine
    }

    fn launch(&self, graph: Result<(Graph, Post)>) -> Job {
        let (graph, post) = match graph {
            Ok((graph, post)) => (Ok(graph), post),
            Err(error) => (Err(error), Post::Here),
        };
        let standing = Standing {
            priority: self.priority,
            depth: Seat::current().map_or(0, |seat| seat.job.standing.depth + 1),
            on_caller: self.scheduler == Scheduler::Sync,
            lane: post.lane(),
            group: self.group.clone(),
        };
        Job::start(self, graph, standing, post, self.deadline)
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stats = self.stats();
        write!(
            f,
            "Runtime({} scheduler, {} threads, {} of {} leased, {} spilled, {} jobs running)",
            self.scheduler,
            self.threads(),
            Bytes(stats.leased_bytes),
            Bytes(self.memory_limit()),
            Bytes(stats.spill.bytes),
            self.engine().jobs_running(),
        )
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
