//! A task's place on its thread: how it waits, lends its permit, and gets one back.

use std::cell::{Cell, RefCell};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use tidemill_spill::{Allowance, Lease};

use super::actor::Tally;
use super::memory::Meter;
use super::remote::Uplink;
use super::stint::Stint;
use super::{Assignment, Engine};
use crate::checkpoint::Writes;
use crate::job::JobCell;
use crate::machine::{Appetite, Event, Metering, Reply, Role, Ticket};
use crate::{Activity, Error, ErrorKind, Result};

/// How long a task works before it asks whether another job has a better claim.
const TURN: Duration = Duration::from_millis(2);
/// For each permit, how many tasks may wait for I/O without one.
const WAITING_FOR_IO_MAX: usize = 8;

/// What the tasks of one batch share.
pub(crate) struct Seat {
    ticket: Ticket,
    pub roles: SmallVec<[Arc<Role>; 2]>,
    pub job: Arc<JobCell>,
    pub allowance: Allowance,
    /// In a worker process, the way to the machine that has admitted the batch.
    pub uplink: Option<Box<Uplink>>,
    pub(super) tally: Tally,
    pub(super) stint: Stint,
    pub writes: RefCell<Writes>,
    /// Whether other tasks may be waiting behind the present one.
    shared: Cell<bool>,
    blocked: Cell<bool>,
    turn_began: Cell<Option<Instant>>,
    /// How much was set aside for code that takes no leases, and what is left of that.
    unmetered: RefCell<Option<(u64, Lease)>>,
    meter: Cell<Option<Meter>>,
    /// The most that the present task has drawn through leases, which the meter sees too.
    pub metered_bytes: Cell<u64>,
    /// The largest value that the present task has made without room for it. Its pages may have been
    /// recycled or left untouched, which the meter does not see.
    pub charged_bytes: Cell<u64>,
    /// Whether a task has taken memory without asking, so that the machine has to be heard first.
    pub overdrew: Cell<bool>,
}

thread_local! {
    static CURRENT: RefCell<Option<Rc<Seat>>> = const { RefCell::new(None) };
    static BELL: (Arc<Bell>, Waker) = Bell::new();
}

/// Wakes a thread. Waits on one thread nest, so it counts its rings instead of being reset.
struct Bell {
    thread: Thread,
    rings: std::sync::atomic::AtomicU64,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.rings.fetch_add(1, Release);
        self.thread.unpark();
    }
}

impl Bell {
    fn new() -> (Arc<Self>, Waker) {
        let bell = Arc::new(Self { thread: thread::current(), rings: Default::default() });
        (bell.clone(), bell.into())
    }

    /// Sleeps until it has rung more than `rings` times, or `stop` is set, or the deadline is past.
    fn wait(&self, rings: u64, stop: Option<&AtomicBool>, deadline: Option<Instant>) -> Result<()> {
        while self.rings.load(Acquire) == rings {
            if stop.is_some_and(|stop| stop.load(Acquire)) {
                return Err(Error::cancelled());
            }
            match deadline.map(|deadline| deadline.checked_duration_since(Instant::now())) {
                None => thread::park(),
                Some(Some(left)) => thread::park_timeout(left),
                Some(None) => return Err(Error::new(ErrorKind::Timeout, "the wait timed out")),
            }
        }
        Ok(())
    }
}

/// Waits for `future` on this thread, for at most `timeout`. Inside a task, the task's permit goes
/// to other tasks meanwhile, so that it may wait for work that it has submitted.
///
/// # Errors
/// [`ErrorKind::Timeout`] when the time is up, and [`ErrorKind::Cancelled`] if the job of the
/// waiting task is cancelled.
pub fn block_on<F: Future>(future: F, timeout: Option<Duration>) -> Result<F::Output> {
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let seat = Seat::current();
    let output = poll_until_ready(future, |bell, rings| match &seat {
        Some(seat) => {
            seat.block(true);
            seat.sleep(bell, rings, deadline)
        }
        None => bell.wait(rings, None, deadline),
    });
    seat.inspect(|seat| seat.unblock());
    output
}

/// Waits for a request to storage. A task lends its permit meanwhile, and stops if its job is aborted.
#[cfg(feature = "cloud")]
pub(crate) fn wait_for_io<F: Future>(request: F) -> Result<F::Output> {
    // One that stays here may hold a lock that the next holder of its permit would wait for.
    let lends = |seat: &Seat| !seat.roles[seat.stint.at.get().0].stage.stays_here;
    let Some(seat) = Seat::current() else { return Ok(wait_to_the_end(request)) };
    let waited = poll_until_ready(request, |bell, rings| match lends(&seat) {
        true => seat.wait_for_io(bell, rings),
        false => seat.sleep(bell, rings, None),
    });
    seat.unblock();
    waited
}

/// Waits for `future`, whatever becomes of this thread's task.
#[cfg(feature = "cloud")]
pub(crate) fn wait_to_the_end<F: Future>(future: F) -> F::Output {
    poll_until_ready(future, |bell, rings| bell.wait(rings, None, None)).expect("nothing stops it")
}

fn poll_until_ready<F: Future>(
    future: F,
    sleep: impl Fn(&Bell, u64) -> Result<()>,
) -> Result<F::Output> {
    let (mut future, (bell, waker)) =
        (pin!(future), BELL.try_with(Clone::clone).unwrap_or_else(|_| Bell::new()));
    loop {
        let rings = bell.rings.load(Acquire);
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return Ok(output),
            Poll::Pending => sleep(&bell, rings)?,
        }
    }
}

/// [`Task::yield_now`](crate::Task::yield_now) for the task on this thread, if there is one. A long
/// function that calls this every few milliseconds can be cancelled, and holds up no small job.
///
/// # Errors
/// [`ErrorKind::Cancelled`], which the caller should pass on.
pub fn yield_now() -> Result<()> {
    Seat::current().map_or(Ok(()), |seat| seat.take_turns())
}

impl Seat {
    pub(super) fn new(assignment: Assignment, uplink: Option<Box<Uplink>>) -> Self {
        let Assignment { ticket, worker, job, roles, lease, unmetered, rest, .. } = assignment;
        job.mark_started();
        let seat = Self {
            ticket,
            roles,
            job,
            allowance: Allowance::new(lease),
            uplink,
            tally: Tally::default(),
            stint: Stint::default(),
            writes: RefCell::default(),
            shared: rest.is_some().into(),
            blocked: false.into(),
            turn_began: None.into(),
            unmetered: unmetered.map(|lease| (lease.bytes(), lease)).into(),
            meter: None.into(),
            metered_bytes: 0.into(),
            charged_bytes: 0.into(),
            overdrew: false.into(),
        };
        seat.begin_stint(worker);
        seat
    }

    /// Makes this the [current](Self::current) seat while `work` runs.
    pub(super) fn occupy<T>(self: &Rc<Self>, work: impl FnOnce() -> T) -> T {
        let outer = CURRENT.replace(Some(self.clone()));
        let done = work();
        CURRENT.set(outer);
        done
    }

    /// The task that this thread is running.
    pub fn current() -> Option<Rc<Self>> {
        CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
    }

    /// Says whether the task on this thread, if there is one, now waits for a job. Whatever executor
    /// it waits with, the work that it waits for needs its permit.
    pub fn wait_for_job(waits: bool) {
        match Self::current() {
            Some(seat) if waits => seat.block(true),
            Some(seat) => seat.unblock(),
            None => {}
        }
    }

    pub fn engine(&self) -> &Arc<Engine> {
        &self.job.engine
    }

    /// Polls an actor until it stops, or until its job is aborted while it waits.
    pub(super) fn drive(&self, actor: &mut (impl Future<Output = ()> + Unpin)) {
        BELL.with(|(bell, waker)| {
            loop {
                let rings = bell.rings.load(Acquire);
                if Pin::new(&mut *actor).poll(&mut Context::from_waker(waker)).is_ready() {
                    return;
                }
                let woke_itself = bell.rings.load(Acquire) != rings;
                let went_on =
                    if woke_itself { self.take_turns() } else { self.wait_for_io(bell, rings) };
                if went_on.is_err() {
                    return;
                }
                self.unblock();
            }
        });
    }

    fn wait_for_io(&self, bell: &Bell, rings: u64) -> Result<()> {
        let Engine { waiting_for_io, threads, .. } = &**self.engine();
        if waiting_for_io.fetch_add(1, Relaxed) < WAITING_FOR_IO_MAX * threads {
            self.block(false);
        }
        let woken = self.sleep(bell, rings, None);
        waiting_for_io.fetch_sub(1, Relaxed);
        woken
    }

    fn sleep(&self, bell: &Bell, rings: u64, deadline: Option<Instant>) -> Result<()> {
        self.job.with_sleeper(|aborted| bell.wait(rings, Some(aborted), deadline))
    }

    /// Stops if the job was aborted, and now and then lets a job with a better claim go first.
    pub fn take_turns(&self) -> Result<()> {
        let now = Instant::now();
        match self.turn_began.get() {
            Some(began) if now - began < TURN => {}
            Some(_) => {
                match &self.uplink {
                    Some(uplink) => uplink.take_turns(self),
                    None => self.give_way(),
                }
                self.turn_began.set(Some(Instant::now()));
            }
            None => self.turn_began.set(Some(now)),
        }
        if self.job.is_aborted() { Err(Error::cancelled()) } else { Ok(()) }
    }

    pub(super) fn give_way(&self) {
        self.unblock();
        self.end_stint();
        self.resume_after(Event::Yielded { ticket: self.ticket });
    }

    /// What is set aside for code that takes no leases.
    pub(super) fn unmetered_bytes(&self) -> u64 {
        self.unmetered.borrow().as_ref().map_or(0, |(all, _)| *all)
    }

    fn resume_after(&self, event: Event) {
        if let Reply::Resume { worker } = self.engine().ask(self.ticket, event) {
            self.begin_stint(worker);
        }
    }

    /// Sleeps without a permit, unless the job is aborted.
    pub fn pause(&self, time: Duration) {
        self.block(false);
        let deadline = Some(Instant::now() + time);
        BELL.with(
            |(bell, _)| while self.sleep(bell, bell.rings.load(Acquire), deadline).is_ok() {},
        );
        self.unblock();
    }

    /// Gives up the permit, and what is set aside for the task's code beyond what it has taken.
    pub fn block(&self, on_job: bool) {
        // What a worker process waits for runs in that process, on the same permit.
        if self.uplink.is_none() && !self.blocked.replace(true) {
            self.end_stint();
            if self.shared.take() {
                self.engine().recall(Some(self.ticket));
            }
            if let Some((_, lease)) = &mut *self.unmetered.borrow_mut() {
                lease.shrink_to(self.meter.get().map_or(0, |meter| meter.touched(|| 0).most));
            }
            self.engine().step(Event::Blocked { ticket: self.ticket, on_job });
        }
    }

    /// Waits for a permit, if the task has given its own up.
    pub fn unblock(&self) {
        if self.blocked.replace(false) {
            self.resume_after(Event::Unblocked { ticket: self.ticket });
            let lent = self.unmetered.borrow().as_ref().map_or(0, |(all, left)| all - left.bytes());
            if lent > 0
                && let Ok(lease) = self.grow(lent)
                && let Some((_, left)) = &mut *self.unmetered.borrow_mut()
            {
                left.absorb(lease);
            }
        }
    }

    /// Asks for more memory, and waits only for spilling. A refusal comes with the disk's failure,
    /// if that is its cause.
    pub fn grow(&self, bytes: u64) -> Result<Lease, Option<Error>> {
        if let Some(uplink) = &self.uplink {
            return uplink.grow(self, bytes);
        }
        self.unblock();
        let ask = || self.engine().ask(self.ticket, Event::Grow { ticket: self.ticket, bytes });
        match Activity::Spill.time(ask) {
            Reply::Granted(lease) => Ok(lease),
            Reply::Refused(cause) => Err(cause),
            Reply::Resume { .. } => unreachable!("growth is granted or refused"),
        }
    }

    pub(super) fn start_metering(&self, metering: Metering) {
        self.metered_bytes.set(0);
        if let (Metering::FirstCall, Some(monitor)) = (metering, &self.engine().monitor) {
            monitor.lock().start_first_call();
        }
        self.meter.set(
            (metering != Metering::None).then(|| Meter::start(metering == Metering::FirstCall)),
        );
    }

    /// What the present task's unmetered code took.
    pub(super) fn end_metering(&self) -> Appetite {
        let seen = || self.engine().monitor.as_ref().map_or(0, |monitor| monitor.lock().rise());
        let touched = self.meter.take().map(|meter| meter.touched(seen)).unwrap_or_default();
        let charged = self.charged_bytes.take();
        super::memory::settle_heap(self.engine(), touched.most, charged);
        let unleased = |bytes: u64| bytes.saturating_sub(self.metered_bytes.get()).max(charged);
        Appetite { least: unleased(touched.least), most: unleased(touched.most) }
    }
}
