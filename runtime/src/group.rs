//! Groups of jobs, such as the tenants of a service, that share the threads by weight and have caps.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tidemill_spill::Quota;

use crate::{Error, ErrorKind, IntoBytes, Result, Runtime};

const WEIGHT_MAX: u32 = 1000;

#[derive(Debug)]
pub(crate) struct Group {
    /// Jobs that are in no group share the number 0.
    pub id: u64,
    pub weight: u32,
    pub quota: Arc<Quota>,
    jobs: AtomicUsize,
    jobs_max: usize,
}

/// What a group has now.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupUsage {
    /// Jobs that were submitted from outside any task, and have not ended.
    pub jobs: usize,
    /// The memory that its jobs and their results hold.
    pub leased_bytes: u64,
    /// What they have on disk.
    pub spilled_bytes: u64,
}

/// A job's place among those that its group may have.
pub(crate) struct Place(Arc<Group>);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.jobs.fetch_sub(1, Relaxed);
    }
}

impl Group {
    pub fn new(id: u64, weight: u32, quota: Quota, jobs_max: usize) -> Self {
        Self { id, weight, quota: Arc::new(quota), jobs: 0.into(), jobs_max }
    }

    pub fn enter(self: &Arc<Self>) -> Result<Place> {
        let more = |jobs: usize| (jobs < self.jobs_max).then_some(jobs + 1);
        self.jobs.try_update(Relaxed, Relaxed, more).map(|_| Place(self.clone())).map_err(|jobs| {
            let name = self.quota.name();
            Error::new(
                ErrorKind::Busy,
                format_args!("the group `{name}` has {jobs} jobs, which is its limit"),
            )
        })
    }

    pub fn usage(&self) -> GroupUsage {
        let (leased_bytes, spilled_bytes) = (self.quota.leased(), self.quota.spilled());
        GroupUsage { jobs: self.jobs.load(Relaxed), leased_bytes, spilled_bytes }
    }
}

/// Sets up a group of jobs. See [`Runtime::group`].
#[must_use]
pub struct GroupBuilder {
    runtime: Runtime,
    name: String,
    weight: u32,
    memory_limit: Result<u64>,
    spill_limit: Result<u64>,
    jobs_max: usize,
}

impl GroupBuilder {
    pub(crate) fn new(runtime: Runtime, name: String) -> Self {
        Self {
            runtime,
            name,
            weight: 1,
            memory_limit: Ok(u64::MAX),
            spill_limit: Ok(u64::MAX),
            jobs_max: usize::MAX,
        }
    }

    /// Its share of the threads beside other busy groups, from 1 (the default) to 1,000.
    pub fn weight(self, weight: u32) -> Self {
        Self { weight, ..self }
    }

    /// The most of the runtime's memory that its jobs hold together. Beyond that they spill.
    pub fn memory_limit(self, size: impl IntoBytes) -> Self {
        Self { memory_limit: size.into_bytes(), ..self }
    }

    /// The most that they have on disk. A job that needs more fails with [`ErrorKind::Spill`].
    pub fn spill_limit(self, size: impl IntoBytes) -> Self {
        Self { spill_limit: size.into_bytes(), ..self }
    }

    /// How many jobs may run or wait at once. One more fails with [`ErrorKind::Busy`].
    pub fn jobs_max(self, jobs_max: usize) -> Self {
        Self { jobs_max, ..self }
    }

    /// A handle on the runtime whose jobs are in the new group. Its clones share the group.
    ///
    /// # Errors
    /// If a setting is not valid.
    pub fn build(self) -> Result<Runtime> {
        let Self { runtime, name, weight, .. } = self;
        if !(1..=WEIGHT_MAX).contains(&weight) {
            return Err(Error::invalid(format_args!(
                "a weight must be 1 to {WEIGHT_MAX}, not {weight}"
            )));
        }
        let quota = Quota::new(name, self.memory_limit?, self.spill_limit?);
        let group = Group::new(runtime.engine().next_group(), weight, quota, self.jobs_max);
        Ok(runtime.in_group(group))
    }
}
