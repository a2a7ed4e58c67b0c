//! The one ledger of memory, and each job's account in it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::pool::Pool;
use crate::{Error, Lease, Quota, Result};

/// The ledger of all the memory that Tidemill holds. Clones share it.
///
/// Idle pooled buffers count against it too, but never stand in a lease's way: they are given back
/// to the operating system as leases need their room.
#[derive(Debug, Clone)]
pub struct Budget(Arc<Ledger>);

#[derive(Debug)]
struct Ledger {
    total: AtomicU64,
    outside: AtomicU64,
    leased: AtomicU64,
    pool: Pool,
}

impl Budget {
    /// A budget of `bytes`.
    pub fn new(bytes: u64) -> Self {
        let total = bytes.min(i64::MAX as u64 / 2).into();
        Self(Arc::new(Ledger { total, outside: 0.into(), leased: 0.into(), pool: Pool::default() }))
    }

    /// Opens an account for the job with this number.
    pub fn account(&self, job: u64) -> Account {
        self.account_under(job, None)
    }

    /// Opens an account whose leases and spilled chunks count against a quota too.
    pub fn account_under(&self, job: u64, quota: Option<Arc<Quota>>) -> Account {
        Account(Arc::new(Holder { budget: self.clone(), job, quota, held: 0.into() }))
    }

    /// The most that can be leased at once: the total, less what is held [outside](Self::outside).
    pub fn capacity(&self) -> u64 {
        self.0.total.load(Relaxed).saturating_sub(self.outside())
    }

    /// Makes the total so much larger or smaller, as when a part of it goes to another process.
    ///
    /// # Panics
    /// If that is more than there is.
    pub fn resize(&self, by: i64) {
        let resized =
            self.0.total.try_update(Relaxed, Relaxed, |total| total.checked_add_signed(by));
        resized.expect("a budget is never negative");
        self.trim();
    }

    /// Memory that the process holds without a lease, as last reported.
    pub fn outside(&self) -> u64 {
        self.0.outside.load(Relaxed)
    }

    /// Reports how much memory the process holds without a lease.
    pub fn set_outside(&self, bytes: u64) {
        self.0.outside.store(bytes, Relaxed);
        self.trim();
    }

    /// The sum of all leases.
    pub fn leased(&self) -> u64 {
        self.0.leased.load(Relaxed)
    }

    /// Bytes in pooled buffers that no one is using.
    pub fn idle(&self) -> u64 {
        self.0.pool.idle()
    }

    /// What is left to lease; negative when the budget is overdrawn.
    pub fn free(&self) -> i64 {
        self.capacity() as i64 - self.leased() as i64
    }

    /// Gives every idle buffer back to the operating system, and keeps none until another is needed.
    pub fn release_idle(&self) {
        self.0.pool.release();
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.0.pool
    }

    pub(crate) fn trim(&self) {
        self.0.pool.trim(self.free().max(0) as u64);
    }
}

/// One job's share of a [`Budget`]. Clones share it.
#[derive(Debug, Clone)]
pub struct Account(Arc<Holder>);

#[derive(Debug)]
struct Holder {
    budget: Budget,
    job: u64,
    quota: Option<Arc<Quota>>,
    held: AtomicU64,
}

impl Account {
    /// Leases `bytes`, if they are free.
    ///
    /// # Errors
    /// [`Error::OverBudget`] if they are not. This never waits.
    pub fn lease(&self, name: &'static str, bytes: u64) -> Result<Lease> {
        let own = self.quota().map_or(u64::MAX, |quota| quota.free().max(0) as u64);
        if bytes > own {
            return Err(Error::OverBudget { name, bytes, free: own });
        }
        let capacity = self.budget().capacity();
        let fits = |leased: u64| leased.checked_add(bytes).filter(|&sum| sum <= capacity);
        match self.budget().0.leased.try_update(Relaxed, Relaxed, fits) {
            Ok(_) => Ok(self.charged(name, bytes)),
            Err(leased) => {
                Err(Error::OverBudget { name, bytes, free: capacity.saturating_sub(leased) })
            }
        }
    }

    /// Leases `bytes` without asking whether they are free: for memory that already exists, and for
    /// a caller that has asked already.
    pub fn charge(&self, name: &'static str, bytes: u64) -> Lease {
        self.budget().0.leased.fetch_add(bytes, Relaxed);
        self.charged(name, bytes)
    }

    /// The job that this account belongs to.
    pub fn job(&self) -> u64 {
        self.0.job
    }

    /// The sum of this account's leases.
    pub fn held(&self) -> u64 {
        self.0.held.load(Relaxed)
    }

    /// The budget that this account is in.
    pub fn budget(&self) -> &Budget {
        &self.0.budget
    }

    /// The quota that this account is under.
    pub fn quota(&self) -> Option<&Arc<Quota>> {
        self.0.quota.as_ref()
    }

    /// The most that it could lease at once.
    pub fn capacity(&self) -> u64 {
        self.budget().capacity().min(self.quota().map_or(u64::MAX, |quota| quota.memory_limit()))
    }

    fn charged(&self, name: &'static str, bytes: u64) -> Lease {
        self.0.held.fetch_add(bytes, Relaxed);
        self.quota().map(|quota| quota.leased.fetch_add(bytes, Relaxed));
        self.budget().trim();
        Lease::new(self.clone(), name, bytes)
    }

    pub(crate) fn refund(&self, bytes: u64) {
        if bytes > 0 {
            self.0.held.fetch_sub(bytes, Relaxed);
            self.quota().map(|quota| quota.leased.fetch_sub(bytes, Relaxed));
            self.budget().0.leased.fetch_sub(bytes, Relaxed);
        }
    }
}
