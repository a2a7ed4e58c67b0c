//! A runtime's connection to a Dask cluster, through which batches go out and their reports come back.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::thread::{self, JoinHandle, Thread};

use foldhash::HashMap;
use parking_lot::Mutex;
use tidemill_spill::transfer::{Depot, Inlet, Inlining, Outlet, Shelf};
use tidemill_spill::{Bytes, codec};

use super::glue::{Glue, News, Target};
use super::message::{FromWorker, Report, Setting, ToWorker, Verdict};
use super::proxy::Proxy;
use super::shelf::SharedDir;
use crate::engine::{Engine, Monitor};
use crate::machine::Event;
use crate::storage::Keys;
use crate::{Error, ErrorKind, Result, Scheduler};

/// Larger chunks go through the shared directory, and not through Dask's scheduler.
pub(super) const INLINING: Inlining = Inlining { chunk_bytes_max: 128 << 10, bytes_max: 1 << 20 };
/// Each thread has a batch waiting behind the one that it runs, so that it never waits for a round trip.
const BATCHES_FOR_EACH_THREAD: usize = 2;
const BATCHES_MAX: usize = 8192;
/// About what a worker holds before its first task, with the code that it will touch.
const WORKER_BYTES: u64 = 16 << 20;
/// What the Python of a local cluster takes, and the least that each of its threads gets.
const PYTHON_BYTES: u64 = 96 << 20;
const SHARE_BYTES_MIN: u64 = 48 << 20;

pub(crate) struct Cluster {
    pub(super) scheduler: Scheduler,
    pub(super) lane: usize,
    link: Arc<Link>,
    listener: Mutex<Option<JoinHandle<()>>>,
    /// What a local cluster has of the runtime's budget.
    set_aside: AtomicU64,
    next_order: AtomicU64,
    shelf: std::path::PathBuf,
}

/// What the thread that hears the glue's news shares with those that wait for them.
struct Link {
    glue: Glue,
    depot: Depot,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    threads: usize,
    share: u64,
    waiting: HashMap<u64, (Thread, Option<News>)>,
    failure: Option<Error>,
}

pub(super) fn too_large(what: &str, needs: u64, available: u64) -> Error {
    let message = format_args!(
        "{what} needs {} of memory but each thread of the cluster has {}; use smaller chunks, or give \
         its workers more memory or fewer threads",
        Bytes(needs),
        Bytes(available)
    );
    Error::new(ErrorKind::Memory, message)
}

/// The share of each thread of a local cluster: together, two thirds of what its Python leaves.
fn local_share(engine: &Engine) -> Result<u64> {
    let (threads, capacity) = (engine.threads as u64, engine.budget.capacity());
    let share = capacity.saturating_sub(PYTHON_BYTES) / 3 * 2 / threads;
    if share < SHARE_BYTES_MIN {
        let message = format_args!(
            "a local cluster of {threads} threads needs {} of memory but the limit leaves {}; use fewer \
             threads or raise the limit",
            Bytes(PYTHON_BYTES + threads * SHARE_BYTES_MIN / 2 * 3),
            Bytes(capacity)
        );
        return Err(Error::new(ErrorKind::Memory, message));
    }
    Ok(share)
}

impl Cluster {
    pub(super) fn join(engine: &Arc<Engine>, scheduler: &Scheduler, lane: usize) -> Result<Self> {
        super::entry::arguments()?;
        let (threads, spill_dir) = (engine.threads, engine.store.dir());
        let (target, dir, set_aside) = match scheduler {
            Scheduler::Cluster(address) => (Target::Address(address), ".".as_ref(), 0),
            _ => {
                let share = local_share(engine)?;
                (
                    Target::Local { threads, share, spill_dir },
                    spill_dir,
                    PYTHON_BYTES + share * threads as u64,
                )
            }
        };
        let shelf = SharedDir::create(engine.remote.shared_dir.as_deref().unwrap_or(dir))?;
        let (glue, path) = (Glue::start(target, shelf.path())?, shelf.path().into());
        let link =
            Arc::new(Link { glue, depot: Depot::new(Arc::new(shelf)), state: Mutex::default() });
        let failed = |what: &'static str| {
            let scheduler = scheduler.clone();
            move |why| Error::new(ErrorKind::Scheduler, format_args!("{what} `{scheduler}`: {why}"))
        };
        link.hear(engine, lane).map_err(failed("cannot join the cluster"))?;

        let (own, owner, lost) = (link.clone(), engine.clone(), failed("lost the cluster"));
        let listener = thread::Builder::new().name("tidemill-cluster".into()).spawn(move || {
            let why = std::iter::repeat_with(|| own.hear(&owner, lane)).find_map(Result::err);
            let mut state = own.state.lock();
            state.failure = why.map(lost);
            state.waiting.values().for_each(|(thread, _)| thread.unpark());
        })?;
        engine.budget.resize(-(set_aside as i64));
        Ok(Self {
            scheduler: scheduler.clone(),
            lane,
            link,
            listener: Some(listener).into(),
            set_aside: set_aside.into(),
            next_order: 1.into(),
            shelf: path,
        })
    }

    pub(super) fn is_up(&self) -> bool {
        self.link.state.lock().failure.is_none()
    }

    pub(super) fn close(&self, engine: &Engine) {
        self.link.glue.close();
        self.listener.lock().take().map(JoinHandle::join);
        engine.budget.resize(self.set_aside.swap(0, Relaxed) as i64);
    }

    /// How many tasks run at once, and the most that each can lease.
    pub(super) fn size(&self) -> (usize, u64) {
        let State { threads, share, .. } = *self.link.state.lock();
        (
            threads.max(1),
            share.saturating_sub(Monitor::headroom(share, 1) + WORKER_BYTES).max(share / 4),
        )
    }

    /// Credentials never cross a network in the clear.
    fn keys(&self) -> Keys {
        let is_safe = |address: &str| {
            let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
            address.starts_with("tls://")
                || ["tcp://127.0.0.1", "tcp://localhost", "tcp://[::1]"].contains(&host)
        };
        match &self.scheduler {
            Scheduler::Cluster(address) if !is_safe(address) => Keys::default(),
            _ => Keys::given(),
        }
    }

    pub(super) fn run(&self, proxy: &mut Proxy) -> Result<()> {
        let Link { glue, depot, state } = &*self.link;
        let mut outlet = Outlet::of_depot(depot, INLINING);
        let current_dir = std::env::current_dir().ok().map(Into::into);
        let setting = Setting::Guest { shelf: self.shelf.clone().into(), current_dir };
        let order = proxy.order(&mut outlet, self.keys(), |_, _| Ok(setting))?;
        outlet.publish()?;
        let (number, order) = (
            self.next_order.fetch_add(1, Relaxed),
            codec::encode(&ToWorker::Order(Box::new(order)))?,
        );

        state.lock().waiting.insert(number, (thread::current(), None));
        // If this fails the glue has ended, and the listener says why.
        let _ = glue.submit(number, proxy.name(), &order);
        drop(order);
        let (news, failure) = proxy.seat.job.with_sleeper(|is_aborted| {
            loop {
                let mut state = state.lock();
                if state.waiting[&number].1.is_some()
                    || state.failure.is_some()
                    || is_aborted.load(Acquire)
                {
                    return (
                        state.waiting.remove(&number).and_then(|(_, news)| news),
                        state.failure.clone(),
                    );
                }
                drop(state);
                thread::park();
            }
        });
        match news {
            Some(News::Done { host, slot, report, .. }) => {
                proxy.take(
                    read_report(&report)?,
                    &mut Inlet::of_depot(depot, true),
                    Some((&host, slot)),
                );
            }
            Some(News::Lost { why, .. }) => proxy.lose_all(&Error::new(ErrorKind::Crash, why)),
            Some(News::Failed { why, .. }) => return Err(Error::new(ErrorKind::Scheduler, why)),
            _ => {
                glue.cancel(number);
                return Err(failure.unwrap_or_else(Error::cancelled));
            }
        }
        Ok(())
    }
}

fn read_report(bytes: &[u8]) -> Result<Report> {
    match codec::decode(bytes)? {
        FromWorker::Report(report) => Ok(report),
        _ => unreachable!("a cluster's worker says nothing else"),
    }
}

impl Link {
    /// Acts on the next news, unless that is the glue's end.
    fn hear(&self, engine: &Arc<Engine>, lane: usize) -> Result<(), String> {
        match self.glue.next() {
            News::Fatal(why) => return Err(why),
            News::Size { threads, share } => {
                let mut state = self.state.lock();
                (state.threads, state.share) = (threads, share);
                drop(state);
                let permits = (threads.max(1) * BATCHES_FOR_EACH_THREAD).min(BATCHES_MAX);
                engine.step(Event::Resized { lane, permits });
            }
            news @ (News::Done { order, .. }
            | News::Lost { order, .. }
            | News::Failed { order, .. }) => {
                if let Some((thread, slot)) = self.state.lock().waiting.get_mut(&order) {
                    *slot = Some(news);
                    thread.unpark();
                    return Ok(());
                }
                if let News::Done { report, .. } = news {
                    self.discard(engine, &report);
                }
            }
        }
        Ok(())
    }

    /// Removes the chunks of a batch that was cancelled too late to stop it.
    fn discard(&self, engine: &Engine, report: &[u8]) {
        let (mut inlet, account) = (Inlet::of_depot(&self.depot, true), engine.budget.account(0));
        for ended in read_report(report).map(|report| report.ended).unwrap_or_default() {
            let Verdict::Done { sent, .. } = ended.verdict else { continue };
            for (_, parcel) in sent {
                drop(inlet.unpack(parcel, &account, |bytes| account.charge("chunk", bytes)));
            }
        }
    }
}
