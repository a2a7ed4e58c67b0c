//! A runtime's settings: from code, then from `TIDEMILL_*` variables, then by default.

use std::env;
use std::path::PathBuf;

use tidemill_spill::checkpoint::Checkpoint;
use tidemill_spill::{Budget, Bytes, Store};

use crate::checkpoint::Run;
use crate::engine::{Monitor, Parts, default_limit};
use crate::{Error, ErrorKind, Observer, ProgressBar, Result, Runtime, Scheduler};

/// Below this there is no room for even small chunks.
const CAPACITY_MIN: u64 = 64 << 10;
const THREADS_MAX: usize = 4096;

/// What a memory limit covers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum LimitScope {
    /// The resident memory of the whole process: what the rest of the program holds is taken off.
    #[default]
    Process,
    /// Only what Tidemill leases, for a service that has memory of its own.
    Ledger,
}

/// A number of bytes, or text such as `"512MiB"` or `"2 GB"`.
pub trait IntoBytes {
    /// The number of bytes.
    ///
    /// # Errors
    /// If text is not a size.
    fn into_bytes(self) -> Result<u64>;
}

impl IntoBytes for u64 {
    fn into_bytes(self) -> Result<u64> {
        Ok(self)
    }
}

impl IntoBytes for &str {
    fn into_bytes(self) -> Result<u64> {
        let size = self.trim().parse::<bytesize::ByteSize>().map(|size| size.0);
        size.map_err(|_| {
            Error::invalid(format_args!("`{self}` is not a size such as 512MiB or 2GB"))
        })
    }
}

impl IntoBytes for &String {
    fn into_bytes(self) -> Result<u64> {
        IntoBytes::into_bytes(self.as_str())
    }
}

/// Sets up a [`Runtime`]. What is not set here is read from the variable named beside each setting.
#[derive(Default)]
#[must_use]
pub struct Builder {
    memory_limit: Option<Result<u64>>,
    limit_scope: LimitScope,
    threads: Option<usize>,
    scheduler: Option<Scheduler>,
    spill_dir: Option<PathBuf>,
    spill_limit: Option<Result<u64>>,
    shared_dir: Option<PathBuf>,
    checkpoint: Option<Option<PathBuf>>,
    progress: Option<bool>,
    observers: Vec<Box<dyn Observer>>,
}

impl Builder {
    /// The most memory to use (`TIDEMILL_MEMORY_LIMIT`). The default is two thirds of the tightest
    /// of the host's memory, the cgroup's limit and the Slurm job's.
    pub fn memory_limit(mut self, size: impl IntoBytes) -> Self {
        self.memory_limit = Some(size.into_bytes());
        self
    }

    /// What the limit covers. The default is the whole process.
    pub fn limit_scope(mut self, scope: LimitScope) -> Self {
        self.limit_scope = scope;
        self
    }

    /// How many tasks run at once (`TIDEMILL_THREADS`). The default is one for each core.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Where tasks run (`TIDEMILL_SCHEDULER`).
    pub fn scheduler(mut self, scheduler: Scheduler) -> Self {
        self.scheduler = Some(scheduler);
        self
    }

    /// Where chunks are spilled (`TIDEMILL_SPILL_DIR`). The default is the first of the temporary
    /// directory, `/var/tmp` and `~/.cache` that is on real disk.
    pub fn spill_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.spill_dir = Some(dir.into());
        self
    }

    /// The most disk to spill to (`TIDEMILL_SPILL_LIMIT`). The default is nine tenths of what is free.
    pub fn spill_limit(mut self, size: impl IntoBytes) -> Self {
        self.spill_limit = Some(size.into_bytes());
        self
    }

    /// A directory or a prefix in object storage that the program and all of a cluster's workers see
    /// under this name (`TIDEMILL_SHARED_DIR`). Chunks pass between them through a hidden folder in it.
    /// The default is the current directory, or the spill directory for a local cluster.
    pub fn shared_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.shared_dir = Some(dir.into());
        self
    }

    /// Where finished work is saved, so that a job which is killed and started again does only what is
    /// missing (`TIDEMILL_CHECKPOINT`). By default nothing is saved. One runtime at a time can use a directory.
    pub fn checkpoint(mut self, dir: impl Into<PathBuf>) -> Self {
        self.checkpoint = Some(Some(dir.into()));
        self
    }

    pub(crate) fn no_checkpoint(mut self) -> Self {
        self.checkpoint = Some(None);
        self
    }

    /// Whether to draw a [`ProgressBar`] (`TIDEMILL_PROGRESS`, `true` or `false`).
    pub fn progress(mut self, progress: bool) -> Self {
        self.progress = Some(progress);
        self
    }

    /// Sends the runtime's events to `observer` too.
    pub fn observer(mut self, observer: impl Observer) -> Self {
        self.observers.push(Box::new(observer));
        self
    }

    /// Starts the runtime.
    ///
    /// # Errors
    /// If a setting is not valid, the checkpoint directory or the scheduler cannot be used, or the
    /// process already holds nearly all of the limit.
    pub fn build(mut self) -> Result<Runtime> {
        let size = |text: &str| IntoBytes::into_bytes(text);
        let count = |text: &str| text.trim().parse().map_err(Error::invalid);
        let switch = |text: &str| match text.trim() {
            "1" | "true" => Ok(true),
            "0" | "false" => Ok(false),
            _ => Err(Error::invalid(format_args!("`{text}` is not true or false"))),
        };
        let limit = setting(self.memory_limit.transpose()?, "TIDEMILL_MEMORY_LIMIT", size)?
            .or_else(default_limit)
            .ok_or_else(|| Error::invalid("cannot tell how much memory there is; set a limit"))?;
        let threads = setting(self.threads, "TIDEMILL_THREADS", count)?
            .unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
        if !(1..=THREADS_MAX).contains(&threads) {
            return Err(Error::invalid(format_args!(
                "threads must be 1 to {THREADS_MAX}, not {threads}"
            )));
        }
        let scheduler = setting(self.scheduler, "TIDEMILL_SCHEDULER", str::parse)?;
        let spill_dir =
            self.spill_dir.or_else(|| variable("TIDEMILL_SPILL_DIR").map(PathBuf::from));
        let spill_limit = setting(self.spill_limit.transpose()?, "TIDEMILL_SPILL_LIMIT", size)?;
        if setting(self.progress, "TIDEMILL_PROGRESS", switch)? == Some(true) {
            self.observers.push(Box::new(ProgressBar::new()));
        }

        let checkpoint =
            self.checkpoint.unwrap_or_else(|| variable("TIDEMILL_CHECKPOINT").map(PathBuf::from));
        let run = checkpoint.map(|dir| Checkpoint::open(&dir).map(Run::new)).transpose()?;

        let (budget, monitor) = budget(limit, self.limit_scope, threads)?;
        let store = Store::new(spill_dir, spill_limit);
        let shared_dir =
            self.shared_dir.or_else(|| variable("TIDEMILL_SHARED_DIR").map(PathBuf::from));
        let observers = self.observers;
        let parts = Parts { budget, store, threads, limit, monitor, run, observers, shared_dir };
        let runtime = Runtime::start_with(parts, scheduler.unwrap_or_default())?;
        runtime.post()?;
        Ok(runtime)
    }
}

pub(crate) fn budget(
    limit: u64,
    scope: LimitScope,
    threads: usize,
) -> Result<(Budget, Option<Monitor>)> {
    let whole = scope == LimitScope::Process;
    let headroom = if whole { Monitor::headroom(limit, threads) } else { 0 };
    let budget = Budget::new(limit.saturating_sub(headroom));
    let monitor = whole.then(|| Monitor::new(limit, &budget)).transpose()?;
    if budget.capacity() < CAPACITY_MIN {
        let message = format_args!(
            "a memory limit of {} leaves nothing to work with: {} is taken before any job starts",
            Bytes(limit),
            Bytes(headroom + budget.outside() + CAPACITY_MIN)
        );
        return Err(Error::new(ErrorKind::Memory, message));
    }
    Ok((budget, monitor))
}

pub(crate) fn variable(name: &str) -> Option<std::ffi::OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

fn setting<T>(set: Option<T>, name: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
    match (set, variable(name)) {
        (None, Some(text)) => parse(&text.to_string_lossy()).map(Some).map_err(|e| e.context(name)),
        (set, _) => Ok(set),
    }
}
