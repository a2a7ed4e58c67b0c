//! The actors that watch memory and spill chunks, and the actix `System` they live in.

use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use actix::{Actor, Addr, Arbiter, AsyncContext, Context, Handler, Message, SpawnHandle};
use tidemill_spill::{ChunkRef, Need};

use super::{Engine, Parts};

use crate::group::Group;
use crate::runtime::Owner;
use crate::{Error, ErrorKind, Event, JobId, Result, machine};

const TICK: Duration = Duration::from_millis(5);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
/// A runtime that has had no job for this long gives back its threads and its idle memory.
const REST_AFTER: Duration = Duration::from_secs(1);
/// The stages of so many running jobs are reported.
const WATCHED_JOBS_MAX: usize = 32;

/// Start measuring memory, until no job is left.
pub(super) struct Watch;

/// Free `bytes`, at the cost of chunks that are needed no sooner than `need`.
pub(super) struct Spill {
    pub bytes: u64,
    pub need: Need,
    /// Only its chunks, if it is given.
    pub group: Option<Arc<Group>>,
}

struct Stop;

impl Message for Watch {
    type Result = ();
}

impl Message for Spill {
    type Result = ();
}

impl Message for Stop {
    type Result = ();
}

/// The thread that runs the supervisor. It is never the host's, which may have a runtime of its own.
pub(crate) struct System {
    pub engine: Arc<Engine>,
    thread: Result<JoinHandle<()>>,
}

impl System {
    const THREAD: &str = "tidemill-supervisor";
    const SPILL_THREAD: &str = "tidemill-spill";

    pub fn start(parts: Parts, owner: Weak<Owner>) -> Self {
        // The mailbox is made here, so that no one has to wait for the thread to come up.
        let (sender, mailbox) = actix::dev::channel::channel(0);
        let engine = Arc::new(Engine::new(parts, owner, Addr::new(sender)));
        let (spiller, rest, reported) = (None, None, Instant::now());
        let supervisor = Supervisor { engine: engine.clone(), spiller, rest, reported };
        let thread = thread::Builder::new().name(Self::THREAD.into()).spawn(move || {
            let system = actix::System::new();
            system.block_on(async { Context::with_receiver(mailbox).run(supervisor) });
            let _ = system.run();
        });
        let thread = thread.map_err(|e| Error::from(e).context("cannot start the supervisor"));
        Self { engine, thread }
    }

    pub fn check(&self) -> Result<()> {
        self.thread.as_ref().map(drop).map_err(Error::clone)
    }
}

impl Drop for System {
    fn drop(&mut self) {
        let engine = self.engine.clone();
        let supervisor = std::mem::replace(&mut self.thread, Err(Error::cancelled()));
        let stop = move || {
            engine.shut_down();
            engine.supervisor.do_send(Stop);
            supervisor.map(JoinHandle::join).ok();
            engine.budget.release_idle();
        };
        // A value that one of the runtime's own threads drops may hold the last handle on it, and
        // the other threads may be waiting for that one.
        if thread::current().name().is_some_and(|name| name.starts_with("tidemill-")) {
            let _ = thread::Builder::new().spawn(stop);
        } else {
            stop();
        }
    }
}

/// Measures resident memory while jobs run, reports progress, and orders spills.
pub(super) struct Supervisor {
    engine: Arc<Engine>,
    /// Started by the first spill.
    spiller: Option<(Arbiter, Addr<Spiller>)>,
    /// The timer that leads to rest.
    rest: Option<SpawnHandle>,
    reported: Instant,
}

impl Actor for Supervisor {
    type Context = Context<Self>;
}

impl Supervisor {
    fn tick(&mut self, context: &mut Context<Self>) {
        let engine = &self.engine;
        if let Some(monitor) = &engine.monitor {
            monitor.lock().measure_beside(&engine.budget, || engine.untouched_bytes());
        }
        engine.stop_late_jobs();
        engine.recall(None);
        engine.step(machine::Event::Tick);

        let mut state = engine.state.lock();
        let idle = state.jobs.is_empty();
        state.watching = !idle || !engine.deadlines.is_empty();
        let goes_on = state.watching;
        if !goes_on || self.reported.elapsed() >= PROGRESS_INTERVAL {
            let done = state.machine.counts.tasks_done - state.tasks_before;
            let total = done + state.machine.tasks_left();
            let jobs =
                state.machine.stage_progress(if engine.wants_work { WATCHED_JOBS_MAX } else { 0 });
            drop(state);
            jobs.iter().for_each(|(job, stages)| engine.emit(&Event::Stages { job: *job, stages }));
            engine.emit(&Event::Progress(&engine.progress((done, total), idle)));
            self.reported = Instant::now();
        }
        if goes_on {
            context.run_later(TICK, Self::tick);
        } else {
            self.rest = Some(context.run_later(REST_AFTER, Self::rest));
        }
    }

    fn rest(&mut self, context: &mut Context<Self>) {
        self.stop_spiller();
        self.engine.retire_workers();
        self.engine.remote.rest(&self.engine);
        // The workers free their own buffers as they go.
        self.rest = Some(context.run_later(4 * TICK, |this, _| this.engine.give_back_memory()));
    }

    /// The message comes after any spill that was ordered, so each is still answered.
    fn stop_spiller(&mut self) {
        if let Some((arbiter, spiller)) = self.spiller.take() {
            spiller.do_send(Stop);
            let _ = arbiter.join();
        }
    }

    fn spiller(&mut self) -> Result<&Addr<Spiller>> {
        if self.spiller.is_none() {
            let arbiter = Arbiter::builder().name(|_, _| System::SPILL_THREAD.into()).try_build();
            let arbiter = arbiter.map_err(|e| Error::from(e).context("cannot start spilling"))?;
            let engine = self.engine.clone();
            let address = Spiller::start_in_arbiter(&arbiter.handle(), |_| Spiller { engine });
            self.spiller = Some((arbiter, address));
        }
        Ok(&self.spiller.as_ref().expect("just started").1)
    }
}

impl Handler<Watch> for Supervisor {
    type Result = ();

    fn handle(&mut self, _: Watch, context: &mut Context<Self>) {
        self.rest.take().map(|timer| context.cancel_future(timer));
        self.reported = Instant::now();
        context.run_later(TICK, Self::tick);
    }
}

impl Handler<Spill> for Supervisor {
    type Result = ();

    fn handle(&mut self, spill: Spill, _: &mut Context<Self>) {
        let group = spill.group.as_ref().map(|group| group.id);
        if let Err(failure) = self.spiller().map(|spiller| spiller.do_send(spill)) {
            self.engine.step(machine::Event::SpillEnded {
                dry: true,
                failure: Some(failure),
                group,
            });
        }
    }
}

impl Handler<Stop> for Supervisor {
    type Result = ();

    fn handle(&mut self, _: Stop, _: &mut Context<Self>) {
        self.stop_spiller();
        actix::System::current().stop();
    }
}

/// Writes chunks to disk, on a thread of its own.
struct Spiller {
    engine: Arc<Engine>,
}

impl Actor for Spiller {
    type Context = Context<Self>;
}

impl Handler<Stop> for Spiller {
    type Result = ();

    fn handle(&mut self, _: Stop, _: &mut Context<Self>) {
        Arbiter::current().stop();
    }
}

impl Handler<Spill> for Spiller {
    type Result = ();

    fn handle(&mut self, Spill { bytes, need, group }: Spill, _: &mut Context<Self>) {
        /// Waiting tasks are looked at again whenever this much has been freed.
        const REPORTED_BYTES: u64 = 256 << 10;
        let (engine, began) = (&self.engine, Instant::now());
        let (mut freed, mut reported, mut failure) = (0, 0, None);
        let is_meant = |chunk: &ChunkRef| {
            group.as_ref().is_none_or(|group| {
                chunk.account().quota().is_some_and(|own| Arc::ptr_eq(own, &group.quota))
            })
        };
        let mut victims = engine.store.victims(need).filter(is_meant);
        while freed < bytes
            && let Some(chunk) = victims.next()
        {
            let ending =
                engine.state.lock().jobs.get(&JobId(chunk.job())).map(|job| job.ending.clone());
            let spilled = engine.spill(chunk);
            let is_capped = |error: &Error| {
                matches!(error.downcast_ref(), Some(tidemill_spill::Error::SpillQuota { .. }))
            };
            if let (Some(ending), Err(error)) = (ending, &spilled)
                && is_capped(error)
            {
                ending.cell.stop(error.clone());
            }
            match spilled {
                Ok(bytes) => freed += bytes,
                // That is no trouble of other groups'.
                Err(error) if is_capped(&error) => {
                    failure = group.as_ref().map(|_| error).or(failure)
                }
                // A value that cannot be serialized does not keep the others from spilling.
                Err(error) if error.kind() != ErrorKind::Spill => failure = Some(error),
                Err(error) => {
                    failure = Some(error);
                    break;
                }
            }
            if freed - reported >= REPORTED_BYTES {
                reported = freed;
                engine.step(machine::Event::Freed);
            }
        }
        if freed > 0 {
            engine.emit(&Event::Spilled {
                bytes: freed,
                start: began - engine.epoch,
                duration: began.elapsed(),
            });
        }
        engine.step(machine::Event::SpillEnded {
            dry: freed < bytes,
            failure,
            group: group.as_ref().map(|group| group.id),
        });
    }
}
