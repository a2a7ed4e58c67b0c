//! Tasks that run in other processes: copies of this executable, on this machine or on a cluster.
//!
//! The machine admits such a batch like any other, and a thread here stands in for it: it sends an
//! [order](message), and makes attempts of the reports that come back. So retries, checkpoints, groups and
//! events are the same on every scheduler. A worker [serves](serve) one batch at a time, whoever started it.

mod channel;
mod children;
mod cluster;
mod entry;
mod glue;
mod message;
mod processes;
mod proxy;
mod serve;
mod shelf;
mod uplink;

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

pub(super) use children::Children;
use cluster::Cluster;
pub use entry::worker_entry;
use parking_lot::Mutex;
use processes::Pool;
use proxy::Proxy;
use tidemill_spill::{Buffer, ChunkId, ChunkRef, Content, Need, codec};
pub(crate) use uplink::Uplink;

use super::{Engine, Seat};
use crate::error::{catch_panic, pause_after};
use crate::job::JobCell;
use crate::machine::{Admitted, Attempts, Sending, largest_task};
use crate::plan::Means;
use crate::{Error, ErrorKind, Graph, Result, Scheduler, Stage};

/// A runtime's workers in other processes.
pub(super) struct Workers {
    pool: Pool,
    /// The first is in lane 1.
    clusters: Mutex<Vec<Arc<Cluster>>>,
    shared_dir: Option<PathBuf>,
}

impl Workers {
    pub fn new(shared_dir: Option<PathBuf>) -> Self {
        Self { pool: Pool::default(), clusters: Mutex::default(), shared_dir }
    }

    pub fn rest(&self, engine: &Engine) {
        if engine.jobs_running() == 0 {
            self.pool.stop(engine);
        }
    }

    pub fn close(&self, engine: &Engine) {
        self.pool.stop(engine);
        std::mem::take(&mut *self.clusters.lock()).iter().for_each(|cluster| cluster.close(engine));
    }

    /// The connection to a cluster, which is made anew if it has been lost.
    fn cluster(&self, engine: &Arc<Engine>, scheduler: &Scheduler) -> Result<Arc<Cluster>> {
        let mut all = self.clusters.lock();
        let at = all.iter().position(|known| known.scheduler == *scheduler).unwrap_or(all.len());
        match all.get(at) {
            Some(known) if known.is_up() => return Ok(known.clone()),
            lost => lost.iter().for_each(|lost| lost.close(engine)),
        }
        let joined = Arc::new(Cluster::join(engine, scheduler, at + 1)?);
        match all.get_mut(at) {
            Some(lost) => *lost = joined.clone(),
            None => all.push(joined.clone()),
        }
        Ok(joined)
    }
}

/// The way that one job's tasks go.
#[derive(Clone, Default)]
pub(crate) enum Post {
    #[default]
    Here,
    Processes,
    Cluster(Arc<Cluster>),
}

impl Post {
    pub fn open(engine: &Arc<Engine>, scheduler: &Scheduler) -> Result<Self> {
        match scheduler {
            Scheduler::Sync | Scheduler::Threads => Ok(Self::Here),
            Scheduler::Processes => {
                entry::arguments()?;
                engine.remote.pool.set_aside(engine)?;
                Ok(Self::Processes)
            }
            _ if cfg!(feature = "cluster") => {
                engine.remote.cluster(engine, scheduler).map(Self::Cluster)
            }
            _ => Err(Error::invalid(format_args!(
                "the scheduler `{scheduler}` needs Tidemill's feature `cluster`"
            ))),
        }
    }

    pub fn scheduler(&self) -> Scheduler {
        match self {
            Self::Here => Scheduler::Threads,
            Self::Processes => Scheduler::Processes,
            Self::Cluster(cluster) => cluster.scheduler.clone(),
        }
    }

    pub fn lane(&self) -> usize {
        if let Self::Cluster(cluster) = self { cluster.lane } else { 0 }
    }

    /// What a job has to work with, given what it would have `here`.
    pub fn means(&self, here: Means) -> Means {
        let Self::Cluster(cluster) = self else { return here };
        let (threads, capacity) = cluster.size();
        // The chunks of results and of outputs pass through this process too.
        let share = capacity.min(here.share.saturating_mul(here.threads as u64));
        Means { capacity, share, threads, is_distributed: true, ..here }
    }

    /// Encodes the stages that other processes will run, so that one which cannot go is refused before any work.
    pub fn address(&self, graph: &mut Graph, job: &JobCell) -> Result<()> {
        if matches!(self, Self::Here) {
            return Ok(());
        }
        let goes = |stage: &Stage| !stage.stays_here && stage.tasks > 0;
        for node in
            graph.nodes.iter_mut().filter(|node| goes(&node.stage) && node.sending.is_none())
        {
            let stage = &*node.stage;
            let whole = if stage.kernel.excerpt(0).is_some() {
                for task in 0..stage.tasks {
                    let encode =
                        || Ok(codec::encode_into(&stage.kernel.excerpt(task), std::io::sink())?);
                    catch_panic(encode).map_err(|why| cannot_send(&stage.describe(task), why))?;
                }
                None
            } else {
                let encoded = encode(&stage.unwired(stage.kernel.clone()), job)?;
                Some((
                    crate::storage::random(),
                    job.engine.store.insert(ChunkId::default(), encoded, Need::Soon),
                ))
            };
            node.sending = Some(Sending { whole, is_away: self.lane() > 0 });
        }
        if let Self::Cluster(cluster) = self
            && let Some((what, bytes)) =
                largest_task(graph.nodes.iter().filter(|node| goes(&node.stage)))
            && bytes > cluster.size().1
        {
            return Err(cluster::too_large(&what(), bytes, cluster.size().1));
        }
        Ok(())
    }

    /// Has a batch run, and waits for it.
    pub(super) fn run(&self, seat: &Rc<Seat>, tasks: Vec<Admitted>) -> Attempts {
        if let hiccups @ 1.. = tasks[0].hiccups {
            seat.pause(pause_after(hiccups));
        }
        let mut proxy = Proxy::new(seat.clone(), tasks);
        let ran = catch_panic(|| match self {
            _ if seat.job.is_aborted() => Err(Error::cancelled()),
            Self::Here => unreachable!("its stages are not sent"),
            Self::Processes => seat.engine().remote.pool.run(&mut proxy),
            Self::Cluster(cluster) => cluster.run(&mut proxy),
        });
        proxy.finish(ran)
    }
}

fn cannot_send(what: &str, why: Error) -> Error {
    why.context(format_args!("cannot send {what} to a worker"))
}

fn cannot_start(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Scheduler, format_args!("cannot start a worker process: {why}"))
}

fn encode(stage: &Stage, job: &JobCell) -> Result<Content> {
    let bytes = catch_panic(|| Ok(codec::encode(stage)?))
        .map_err(|why| cannot_send(&format!("`{}`", stage.name), why))?;
    let mut buffer =
        Buffer::new(job.account.charge("stage", Buffer::footprint(bytes.len())), bytes.len())?;
    buffer.copy_from_slice(&bytes);
    Ok(Content::Bytes(buffer))
}

/// The encoding of a stage that can run just this task.
fn excerpt(stage: &Stage, task: u32, job: &JobCell) -> Result<ChunkRef> {
    let kernel = stage.kernel.excerpt(task).expect("every task has an excerpt, or none");
    Ok(ChunkRef::new(ChunkId::default(), encode(&stage.unwired(kernel), job)?))
}
