//! The places where tasks can run, and their names.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

/// Where tasks run. Each gives the same results.
///
/// The last three run copies of the program, which must call [`worker_entry`](crate::worker_entry),
/// and whose functions must capture nothing.
///
/// ```
/// use tidemill_runtime::Scheduler;
///
/// assert_eq!("processes".parse::<Scheduler>()?, Scheduler::Processes);
/// assert_eq!("tls://head:8786".parse::<Scheduler>()?, Scheduler::Cluster("tls://head:8786".into()));
/// # Ok::<(), tidemill_runtime::Error>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scheduler {
    /// One at a time on the thread that submits the job, for debugging and profiling.
    Sync,
    /// On the runtime's worker threads.
    #[default]
    Threads,
    /// In worker processes on this machine, all under the one memory limit. A task that crashes takes
    /// only its worker with it.
    Processes,
    /// On the dask.distributed cluster whose scheduler has this address. It needs the feature `cluster`.
    Cluster(String),
    /// On such a cluster on this machine, which starts and stops with the runtime.
    LocalCluster,
}

impl Scheduler {
    /// Whether its tasks run in other processes.
    pub fn is_remote(&self) -> bool {
        !matches!(self, Self::Sync | Self::Threads)
    }
}

impl FromStr for Scheduler {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let name = name.trim();
        match name.to_ascii_lowercase().as_str() {
            "sync" | "synchronous" | "single-threaded" => Ok(Self::Sync),
            "threads" => Ok(Self::Threads),
            "processes" => Ok(Self::Processes),
            "local-cluster" => Ok(Self::LocalCluster),
            _ if matches!(name.split_once("://"), Some(("tcp" | "tls", place)) if place.contains(':')) => {
                Ok(Self::Cluster(name.into()))
            }
            _ => Err(Error::invalid(format_args!(
                "no scheduler `{name}`; there are sync, threads, processes, local-cluster, \
                 tcp://HOST:PORT and tls://HOST:PORT"
            ))),
        }
    }
}

impl fmt::Display for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sync => "sync",
            Self::Threads => "threads",
            Self::Processes => "processes",
            Self::Cluster(address) => address,
            Self::LocalCluster => "local-cluster",
        })
    }
}
