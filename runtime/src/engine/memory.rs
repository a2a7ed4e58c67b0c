//! Memory as the operating system sees it: the default limit, the backstop, and what users' code takes.

use std::cell::Cell;
use std::time::{Duration, Instant};

use sysinfo::{MemoryRefreshKind, Pid, ProcessRefreshKind, ProcessesToUpdate, System};
use tidemill_spill::{Budget, ChunkRef};

use super::remote::Children;
use super::{Engine, os};
use crate::error::{catch_panic, drop_guarded};
use crate::machine::Appetite;
use crate::{Error, ErrorKind, Result};

/// A measurement at rest is good for this long, so that a run of tiny jobs does not pay for one each.
const REST_LASTS: Duration = Duration::from_millis(2);
const TRIM_INTERVAL: Duration = Duration::from_millis(25);

fn own_process(system: &mut System) -> Option<&sysinfo::Process> {
    let pid = Pid::from_u32(std::process::id());
    let memory = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, memory);
    system.process(pid)
}

/// Two thirds of the tightest of the host's memory, the cgroup's limit and the Slurm job's.
pub(crate) fn default_limit() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let host = system.total_memory();
    let cgroup = own_process(&mut system).and_then(|process| process.cgroup_limits());
    let slurm = slurm_limit(|name| std::env::var(name).ok());
    let limits = [Some(host), cgroup.map(|limits| limits.total_memory), slurm];
    Some(limits.into_iter().flatten().filter(|&bytes| bytes > 0).min()? / 3 * 2)
}

fn slurm_limit(variable: impl Fn(&str) -> Option<String>) -> Option<u64> {
    let number = |name| variable(name)?.parse::<u64>().ok();
    let per_cpu =
        || number("SLURM_MEM_PER_CPU")?.checked_mul(number("SLURM_CPUS_ON_NODE").unwrap_or(1));
    number("SLURM_MEM_PER_NODE").or_else(per_cpu)?.checked_mul(1 << 20)
}

/// Watches the process's resident memory, and tells the budget how much of it no lease covers.
pub(crate) struct Monitor {
    system: System,
    /// The worker processes, whose memory counts too.
    pub(super) children: Children,
    limit: u64,
    resident: u64,
    /// The least and the most that was resident since the last first call of a function began.
    range: (u64, u64),
    /// What was outside the budget when no job ran. Running tasks may not have touched all that
    /// they lease, which would hide this from a measurement.
    at_rest: u64,
    /// What has come on top since then, and may still be there: results that the program has taken,
    /// and whatever a measurement has shown.
    grown: u64,
    /// Values whose pages their makers did not touch, such as `vec![0; n]`. They may be leased still.
    hollow: u64,
    rested: Instant,
    trimmed: Instant,
    /// The bytes of values that were spilled since the heap was last trimmed.
    untrimmed: u64,
}

impl Monitor {
    pub fn new(limit: u64, budget: &Budget) -> Result<Self> {
        let system = System::new()
            .map_err(|e| Error::wrap(ErrorKind::Io, e).context("cannot measure memory"))?;
        os::bound_heap_slack(Self::heap_slack(limit));
        let now = Instant::now();
        let mut monitor = Self {
            system,
            children: Children::default(),
            limit,
            resident: 0,
            range: (0, 0),
            at_rest: 0,
            grown: 0,
            hollow: 0,
            rested: now,
            trimmed: now,
            untrimmed: 0,
        };
        monitor.measure_at_rest(budget);
        Ok(monitor)
    }

    fn heap_slack(limit: u64) -> u64 {
        limit / 64
    }

    /// The part of a limit that is left for stacks, code, and the allocator's slack.
    pub fn headroom(limit: u64, threads: usize) -> u64 {
        (6 << 20) + limit / 32 + threads as u64 * (128 << 10)
    }

    /// Resident memory at the last measurement.
    pub fn resident(&self) -> u64 {
        self.resident
    }

    pub fn start_first_call(&mut self) {
        self.range = (self.resident, self.resident);
    }

    /// How far resident memory has been seen to rise since then.
    pub fn rise(&self) -> u64 {
        self.range.1 - self.range.0
    }

    pub fn rest_is_stale(&self) -> bool {
        self.rested.elapsed() > REST_LASTS
    }

    pub fn measure_at_rest(&mut self, budget: &Budget) {
        self.at_rest = self.unleased(budget);
        (self.rested, self.grown, self.untrimmed) = (Instant::now(), 0, 0);
        budget.set_outside(self.at_rest);
    }

    /// Counts `bytes` more as the program's own, even while untouched leases would hide them.
    pub fn expect_outside(&mut self, budget: &Budget, bytes: u64) {
        self.grown += bytes;
        budget.set_outside(budget.outside() + bytes);
    }

    /// Like [`measure_beside`](Self::measure_beside), without what the allocator only keeps for later.
    pub fn measure_trimmed(&mut self, budget: &Budget, untouched: impl Fn() -> u64) {
        let before = self.resident;
        os::trim_heap();
        self.trimmed = Instant::now();
        self.read_resident();
        let fall = before.saturating_sub(self.resident).min(std::mem::take(&mut self.untrimmed));
        self.grown = self.grown.saturating_sub(fall);
        self.measure_beside(budget, untouched);
    }

    /// Measures while so many leased bytes may be `untouched`, which is as much as they can
    /// hide. A lease that is taken meanwhile may hide more.
    pub fn measure_beside(&mut self, budget: &Budget, untouched: impl Fn() -> u64) {
        let before = untouched();
        let unleased = self.unleased(budget);
        self.hollow = self.hollow.min(budget.leased());
        let most = unleased + before.max(untouched()) + self.hollow;
        self.grown = self.grown.min(most.saturating_sub(self.at_rest));

        self.range.1 = self.range.1.max(self.resident);
        self.at_rest = self.at_rest.min(self.resident);
        self.grown = self.grown.max(unleased.saturating_sub(self.at_rest));
        budget.set_outside(self.at_rest + self.grown);
    }

    fn read_resident(&mut self) {
        let own = own_process(&mut self.system).map_or(0, |process| process.memory());
        self.resident = self.children.resident(own, self.limit);
    }

    fn unleased(&mut self, budget: &Budget) -> u64 {
        let counted = || budget.leased() + budget.idle();
        let read = |this: &mut Self| {
            let before = counted();
            this.read_resident();
            this.resident.saturating_sub(before.max(counted()) + this.children.prepaid())
        };
        let unleased = read(self);
        let grew = unleased > self.at_rest + self.limit / 64;
        if grew && self.resident > self.limit / 2 && self.trimmed.elapsed() > TRIM_INTERVAL {
            os::trim_heap();
            self.trimmed = Instant::now();
            return read(self);
        }
        unleased
    }
}

/// After code that took much of the budget from the heap, hands the freed pages back before another
/// task is admitted in their place. `made` is the size of the value that it returned.
pub(super) fn settle_heap(engine: &Engine, touched: u64, made: u64) {
    let Some(monitor) = &engine.monitor else { return };
    if touched > engine.limit / 64 {
        os::trim_heap();
    }
    if made > touched + engine.limit / 64 {
        monitor.lock().hollow += made - touched;
    }
}

impl Engine {
    /// Returns to the operating system what is kept only for the next task.
    pub(super) fn give_back_memory(&self) {
        self.budget.release_idle();
        if self.monitor.is_some() {
            os::trim_heap();
            // The spiller has had one too.
            let heaps = std::mem::take(&mut self.state.lock().crew.most) + 1;
            os::shrink_idle_heaps(heaps, Monitor::heap_slack(self.limit));
            self.measure_at_rest();
        }
    }

    /// Moves a chunk to disk, and returns the bytes freed.
    pub(super) fn spill(&self, chunk: ChunkRef) -> Result<u64> {
        let is_value = chunk.raw_len().is_none();
        let spilled = catch_panic(|| Ok(self.store.spill(&chunk)?));
        drop_guarded(chunk);
        spilled.inspect(|&bytes| _ = is_value.then(|| self.value_left_memory(bytes)))
    }

    /// A value counts against the budget until resident memory is seen to fall: the allocator may keep
    /// its pages, or they may never have been touched, so that its lease was hiding other memory.
    pub(super) fn value_left_memory(&self, bytes: u64) {
        let Some(mut monitor) = self.monitor.as_ref().map(|monitor| monitor.lock()) else { return };
        monitor.untrimmed += bytes;
        monitor.expect_outside(&self.budget, bytes);
        if monitor.untrimmed > self.limit / 32 {
            monitor.measure_trimmed(&self.budget, || self.untouched_bytes());
        }
    }
}

/// Measures the memory that the code on this thread takes, by the fresh pages it touches.
#[derive(Clone, Copy)]
pub(super) struct Meter {
    began: Instant,
    before: os::Usage,
    first_call: bool,
}

impl Meter {
    /// Code cannot touch much in this time, so it is not worth a system call.
    const BLINK: Duration = Duration::from_micros(200);
    /// What earlier tasks touched in this time may be counted against a later one.
    const READING_LASTS: Duration = Duration::from_millis(1);
    const HUGE_PAGE_BYTES: u64 = 2 << 20;

    pub fn start(first_call: bool) -> Self {
        thread_local! {
            static LAST: Cell<Option<(Instant, os::Usage)>> = const { Cell::new(None) };
        }
        let began = Instant::now();
        let recent = LAST.get().filter(|&(read, _)| began - read < Self::READING_LASTS);
        let (read, before) = recent.unwrap_or_else(|| (began, os::usage()));
        LAST.set(Some((read, before)));
        Self { began, before, first_call }
    }

    /// `seen` is how far the monitor has seen resident memory rise meanwhile.
    pub fn touched(&self, seen: impl FnOnce() -> u64) -> Appetite {
        if self.began.elapsed() < Self::BLINK {
            return Appetite::default();
        }
        let now = os::usage();
        let faults = now.faults - self.before.faults;
        // Memory that was freed and taken again faults twice, but no call takes more than the peak.
        let pages = (faults * os::page_bytes()).min(now.peak_bytes);
        if !self.first_call {
            return Appetite { least: 0, most: pages };
        }
        // A fault may be a huge page. A first call has little company, so the peak's rise is its own.
        let rise = (now.peak_bytes - self.before.peak_bytes).min(faults * Self::HUGE_PAGE_BYTES);
        Appetite { least: rise.max(seen()).min(pages), most: pages.max(rise) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurm_gives_mebibytes_by_node_or_by_cpu() {
        let limit = |variables: &[(&str, &str)]| {
            slurm_limit(|name| {
                variables.iter().find(|(key, _)| *key == name).map(|(_, v)| v.to_string())
            })
        };
        assert_eq!(limit(&[("SLURM_MEM_PER_NODE", "2048")]), Some(2 << 30));
        assert_eq!(
            limit(&[("SLURM_MEM_PER_CPU", "512"), ("SLURM_CPUS_ON_NODE", "8")]),
            Some(4 << 30)
        );
        assert_eq!(limit(&[]), None);
    }
}
