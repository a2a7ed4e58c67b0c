//! Caps on the memory and the disk that some jobs take together.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{Error, Result};

/// What the [accounts](crate::Account) of a group of jobs hold together, and the most that they may.
#[derive(Debug)]
pub struct Quota {
    name: String,
    memory_limit: u64,
    spill_limit: u64,
    pub(crate) leased: AtomicU64,
    spilled: AtomicU64,
}

impl Quota {
    /// A quota of so many bytes of memory and of disk. Errors call it by `name`.
    pub fn new(name: String, memory_limit: u64, spill_limit: u64) -> Self {
        let memory_limit = memory_limit.min(i64::MAX as u64 / 2);
        Self { name, memory_limit, spill_limit, leased: 0.into(), spilled: 0.into() }
    }

    /// The name of its group.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The most that may be leased.
    pub fn memory_limit(&self) -> u64 {
        self.memory_limit
    }

    /// The sum of its accounts' leases.
    pub fn leased(&self) -> u64 {
        self.leased.load(Relaxed)
    }

    /// What is left to lease; negative when it is overdrawn.
    pub fn free(&self) -> i64 {
        self.memory_limit as i64 - self.leased() as i64
    }

    /// The bytes of its chunks that are on disk.
    pub fn spilled(&self) -> u64 {
        self.spilled.load(Relaxed)
    }
}

/// Bytes on disk that count against a quota until this is dropped.
#[derive(Debug)]
pub(crate) struct DiskClaim(Arc<Quota>, u64);

impl DiskClaim {
    pub fn new(quota: Arc<Quota>) -> Self {
        Self(quota, 0)
    }

    pub fn grow(&mut self, bytes: u64) -> Result<()> {
        let Quota { name, spill_limit: limit, spilled, .. } = &*self.0;
        let fits = |used: u64| used.checked_add(bytes).filter(|sum| sum <= limit);
        if spilled.try_update(Relaxed, Relaxed, fits).is_err() {
            return Err(Error::SpillQuota { group: name.clone(), limit: *limit });
        }
        self.1 += bytes;
        Ok(())
    }
}

impl Drop for DiskClaim {
    fn drop(&mut self) {
        self.0.spilled.fetch_sub(self.1, Relaxed);
    }
}
