//! A worker process: takes an order, runs its tasks as actors, reports, and waits for the next.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tidemill_spill::transfer::{Depot, Inlet, Outlet, Parcel, Unpacked};
use tidemill_spill::{Account, Budget, ChunkId, ChunkRef, Need, Store};

use super::channel::Channel;
use super::message::{
    Ended, Errand, FromWorker, Input, Order, Report, SentRole, Setting, ToWorker, Verdict,
};
use super::shelf::{SharedDir, Unreported};
use super::uplink::{Parent, Uplink};
use super::{cluster, processes};
use crate::engine::batch::{Assignment, OVERDUE};
use crate::engine::{Parts, Seat, actor, os};
use crate::error::{catch_panic, drop_guarded};
use crate::job::JobCell;
use crate::machine::{Admitted, Attempt, Delivery, Outcome, Role, Standing};
use crate::{
    Activity, Error, JobId, LimitScope, Outputs, Result, Runtime, Scheduler, Stage, builder,
};

/// A cluster's worker gives back its memory after the first, and ends after the second.
const IDLE_SECONDS: [i64; 2] = [1, 600];
const STAGES_MAX: usize = 16;
/// What a cluster's worker may keep of stages, as a part of its limit.
const GUEST_KEPT_SHARE: u64 = 8;

struct Worker {
    channel: Rc<Channel>,
    unreported: Unreported,
    /// Made by the first order. Jobs that tasks submit run on it.
    runtime: Option<Runtime>,
    /// The latest come last, each with its key and the length of its encoding.
    stages: VecDeque<(u64, Arc<Stage>, u64)>,
    kept_bytes: u64,
    is_guest: bool,
}

/// Whether `events` come on the channel, or its other end closes, within so many seconds.
fn wait(channel: &Channel, events: PollFlags, seconds: Option<i64>) -> bool {
    let (mut own, time) =
        ([PollFd::new(&channel.0, events)], seconds.map(|tv_sec| Timespec { tv_sec, tv_nsec: 0 }));
    rustix::io::retry_on_intr(|| poll(&mut own, time.as_ref())) != Ok(0)
}

pub(super) fn serve(channel: Channel) -> io::Result<()> {
    let (watched, unreported) = (Channel(channel.0.try_clone()?), Unreported::default());
    let (runtime, stages) = Default::default();
    let mut worker = Worker {
        channel: channel.into(),
        unreported: unreported.clone(),
        runtime,
        stages,
        kept_bytes: 0,
        is_guest: false,
    };
    std::thread::Builder::new().name("tidemill-watcher".into()).spawn(move || {
        wait(&watched, PollFlags::HUP, None);
        unreported.remove();
        os::exit();
    })?;
    let mut talk = || {
        worker.channel.send(&FromWorker::Ready, &[])?;
        while worker.rests_until_order() {
            if let (ToWorker::Order(order), files) = worker.channel.receive()? {
                worker.serve(*order, files)?;
            }
        }
        Ok(())
    };
    match talk() {
        Err::<(), io::Error>(cause) if cause.kind() == io::ErrorKind::Other => Err(cause),
        // Any other error is the parent's end.
        _ => {
            worker.unreported.remove();
            Ok(())
        }
    }
}

fn unpack(inlet: &mut Inlet, parcel: Parcel, account: &Account) -> Result<ChunkRef> {
    Ok(match inlet.unpack(parcel, account, |bytes| account.charge("chunk", bytes))? {
        Unpacked::Content(content) => ChunkRef::new(ChunkId::default(), content),
        Unpacked::Chunk(chunk) => chunk,
    })
}

impl Worker {
    fn rests_until_order(&mut self) -> bool {
        if !self.is_guest || wait(&self.channel, PollFlags::IN, Some(IDLE_SECONDS[0])) {
            return true;
        }
        drop_guarded(std::mem::take(&mut self.stages));
        self.runtime.iter().for_each(|runtime| runtime.engine().give_back_memory());
        wait(&self.channel, PollFlags::IN, Some(IDLE_SECONDS[1]))
    }

    fn start(&mut self, setting: &Setting) -> Result<Runtime> {
        let (limit, (budget, monitor), store) = match setting {
            Setting::Child { kept_bytes, share, loan, .. } => {
                let (dir, limit) = loan.spill();
                self.kept_bytes = *kept_bytes;
                os::bound_heap_slack(*kept_bytes / 2);
                (
                    *share,
                    (Budget::new(*kept_bytes), None),
                    Store::new(Some(dir.into()), Some(limit)),
                )
            }
            Setting::Guest { .. } => {
                // The glue has set these from the Dask worker's own.
                let [limit, dir] =
                    ["TIDEMILL_MEMORY_LIMIT", "TIDEMILL_SPILL_DIR"].map(builder::variable);
                let limit = limit.and_then(|limit| limit.to_str()?.parse().ok());
                let limit: u64 =
                    limit.ok_or_else(|| Error::invalid("the worker was given no memory limit"))?;
                (self.kept_bytes, self.is_guest) = (limit / GUEST_KEPT_SHARE, true);
                (
                    limit,
                    builder::budget(limit, LimitScope::Process, 1)?,
                    Store::new(dir.map(PathBuf::from), None),
                )
            }
        };
        let (run, observers, shared_dir) = Default::default();
        let parts = Parts { budget, store, threads: 1, limit, monitor, run, observers, shared_dir };
        Ok(self.runtime.insert(Runtime::start_with(parts, Scheduler::Sync)?).clone())
    }

    fn role(&mut self, sent: SentRole, inlet: &mut Inlet, account: &Account) -> Result<Arc<Role>> {
        let known = self.stages.iter().position(|(key, ..)| Some(*key) == sent.key);
        let (stage, len) = match known.and_then(|at| self.stages.remove(at)) {
            Some((_, stage, len)) => (stage, len),
            None => {
                let pinned = unpack(inlet, sent.stage, account)?
                    .pin(|bytes| Ok::<_, Error>(account.charge("stage", bytes)))?;
                #[allow(unsafe_code)]
                // SAFETY: only the parent holds the channel's other end. It is this executable, or else the glue,
                // which has picked this executable by the hash of the one that wrote the order.
                let stage: Stage = unsafe { crate::portable::decode(pinned.bytes()) }?;
                (Arc::new(stage), pinned.bytes().len() as u64)
            }
        };
        self.stages.extend(sent.key.map(|key| (key, stage.clone(), len)));
        let (needs, span) = ((0..stage.ports).map(|_| Need::Soon).collect(), Default::default());
        Ok(Arc::new(Role {
            id: sent.id,
            stage,
            inputs: sent.inputs,
            needs,
            span,
            keys: None,
            sending: None,
        }))
    }

    fn shelf(&self, dir: OsString) -> Depot {
        Depot::new(Arc::new(SharedDir::of_worker(dir.into(), self.unreported.clone())))
    }

    fn open(&mut self, order: Order, files: Vec<File>) -> Result<(Rc<Seat>, Vec<Admitted>)> {
        let Order { job, setting, roles, lists, errands, wants_work, keys } = order;
        keys.install();
        let runtime = self.runtime.clone().map_or_else(|| self.start(&setting), Ok)?;
        let standing = Standing { on_caller: true, ..Standing::default() };
        let job = Arc::new(JobCell::new(JobId(job), runtime.engine().clone(), standing));
        let (parent, bytes, mut inlet, outlet) = match setting {
            Setting::Child { bytes, unmetered_bytes, capacity, share, loan, segments, .. } => {
                let mut files = files.into_iter();
                let own = files.next().filter(|_| files.len() == segments.len());
                let own =
                    own.ok_or_else(|| super::cannot_start("it may not open any more files"))?;
                let parent = Parent {
                    channel: self.channel.clone(),
                    capacity,
                    granted: 0.into(),
                    for_jobs: Some((unmetered_bytes, share / 2)).into(),
                    asked: Instant::now().into(),
                };
                let inlet = Inlet::of_files(&loan, segments.into_iter().zip(files));
                (Some(parent), bytes, inlet, Outlet::of_loan(loan, own, processes::INLINING))
            }
            Setting::Guest { shelf, current_dir } => {
                // Users' functions may name files as the program does.
                current_dir.map(std::env::set_current_dir);
                runtime.engine().measure_at_rest();
                let outlet = Outlet::of_depot(&self.shelf(shelf.clone()), cluster::INLINING);
                (None, 0, Inlet::of_depot(&self.shelf(shelf), false), outlet)
            }
        };

        let (account, origins) = (&job.account, roles.iter().map(|role| role.origin).collect());
        let roles = roles
            .into_iter()
            .map(|role| self.role(role, &mut inlet, account))
            .collect::<Result<_>>()?;
        let list = |(tasks, sent): (u32, Vec<(u32, Parcel)>)| {
            let sent = sent
                .into_iter()
                .map(|(task, parcel)| Ok((task, unpack(&mut inlet, parcel, account)?)));
            Ok(Outputs::new(tasks, sent.collect::<Result<_>>()?))
        };
        let lists = lists.into_iter().map(list).collect::<Result<Vec<_>>>()?;
        let admit = |Errand { role, task, attempt, metering, inputs }| {
            let deliver = |(input, what)| match what {
                Input::One(parcel) => {
                    Ok(Delivery::One { input, chunk: unpack(&mut inlet, parcel, account)? })
                }
                Input::All(at) => Ok(Delivery::All { input, outputs: lists[at].clone() }),
            };
            let inputs = inputs.into_iter().map(deliver).collect::<Result<_>>()?;
            Ok(Admitted { role, task, attempt, hiccups: 0, metering, inputs })
        };
        let tasks = errands.into_iter().map(admit).collect::<Result<_>>()?;

        parent.iter().for_each(|parent| parent.grant(account.budget(), bytes));
        let (lease, uplink) =
            (account.charge("task", bytes), Uplink::new(parent, outlet, origins, wants_work));
        let batch = Assignment {
            ticket: 0,
            worker: 0,
            job,
            roles,
            lease,
            unmetered: None,
            first: None,
            rest: None,
        };
        Ok((Rc::new(Seat::new(batch, Some(Box::new(uplink)))), tasks))
    }

    fn serve(&mut self, order: Order, files: Vec<File>) -> io::Result<()> {
        let mut report =
            Report { ended: Vec::new(), stints: Vec::new(), counts: (0, 0), is_last: true };
        match catch_panic(|| self.open(order, files)) {
            Ok((seat, tasks)) => self.run(seat, tasks, &mut report)?,
            Err(error) => report.ended.push(Ended::failed(error)),
        }
        let _ = io::stdout().flush();
        self.channel.send(&FromWorker::Report(report), &[])?;
        self.unreported.forget();
        Ok(())
    }

    /// Leaves the last report to be sent, by which time the batch's memory has been given back.
    fn run(&mut self, seat: Rc<Seat>, tasks: Vec<Admitted>, report: &mut Report) -> io::Result<()> {
        let (uplink, began) = (seat.uplink.as_ref().expect("it is a worker's"), Instant::now());
        let (mut tasks, mut touched) = (tasks.into_iter().peekable(), 0);
        while let Some(task) = tasks.next() {
            let ended = attempt(&seat, task);
            touched = ended.touched.most.max(touched);
            // The parent cannot take tasks back from behind a slow one, so they are left to it.
            let is_late = !self.is_guest && (began.elapsed() > OVERDUE || seat.overdrew.get());
            let goes_on = matches!(ended.verdict, Verdict::Done { .. }) && !is_late;
            report.ended.push(ended);
            let Some(next) = tasks.peek().filter(|_| goes_on) else { break };
            if !self.is_guest {
                // If the process ends, the parent knows in which task.
                let ended = std::mem::take(&mut report.ended);
                let so_far = Report {
                    ended,
                    stints: Vec::new(),
                    counts: seat.tally.counts(),
                    is_last: false,
                };
                self.channel.send(&FromWorker::Report(so_far), &[])?;
            } else if seat.roles[next.role].id != seat.roles[seat.stint.at.get().0].id {
                seat.end_stint();
                seat.begin_stint(0);
            }
        }
        let outlet = uplink.outlet.take().expect("it is taken once");
        if let Err(error) = Activity::Transfer.time(|| outlet.publish()) {
            report.ended = vec![Ended::failed(error.into())];
        }
        outlet.hand_over(report.ended.iter().flat_map(Ended::parcels));
        seat.end_stint();
        (report.stints, report.counts) = (uplink.take_stints(), seat.tally.counts());

        let (engine, granted) =
            (seat.engine().clone(), uplink.parent.as_ref().map_or(0, |own| own.granted.get()));
        drop_guarded((tasks, seat));
        let is_much = |stages: &VecDeque<(_, _, u64)>| {
            stages.iter().map(|own| own.2).sum::<u64>() > self.kept_bytes / 2
        };
        while self.stages.len() > STAGES_MAX || is_much(&self.stages) {
            drop_guarded(self.stages.pop_front());
        }
        engine.budget.resize(-(granted as i64));
        if granted + touched > self.kept_bytes {
            os::trim_heap();
        }
        Ok(())
    }
}

fn attempt(seat: &Rc<Seat>, task: Admitted) -> Ended {
    let (uplink, began) = (seat.uplink.as_ref().expect("it is a worker's"), Instant::now());
    let Attempt { outcome, touched } = seat.occupy(|| actor::run(seat, task));
    let (sent, writes, is_unsaved) =
        (uplink.take_sent(), seat.writes.take(), uplink.is_unsaved.take());
    let verdict = match (outcome, sent) {
        (Outcome::Done { .. }, Ok(sent)) => Verdict::Done { sent, writes, is_unsaved },
        (Outcome::Refused { bytes }, _) if uplink.parent.is_some() => Verdict::Refused { bytes },
        (Outcome::Refused { bytes }, _) => {
            Verdict::Failed(cluster::too_large("it", bytes, seat.job.account.capacity()).into())
        }
        (Outcome::Failed(error) | Outcome::Lost { cause: error, .. }, _) | (_, Err(error)) => {
            Verdict::Failed(error.into())
        }
    };
    Ended { verdict, touched, duration: began.elapsed() }
}
