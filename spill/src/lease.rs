//! Guards that stand for memory, and refund it on drop.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Account, Result};

/// The bytes of an allowance. Leases point here instead of at the account, whose reference count
/// every thread would otherwise write to for every task.
#[derive(Debug)]
struct Pot {
    account: Account,
    /// What is not drawn, or `None` once the allowance has ended.
    spare: Mutex<Option<u64>>,
}

#[derive(Debug)]
enum Payer {
    Account(Account),
    /// Refunds go to the pot while it lasts.
    Pot(Arc<Pot>),
    /// Drawn from a pot, but refunds go to its account.
    Detached(Arc<Pot>),
}

/// A named claim on bytes of a [`Budget`](crate::Budget), refunded on drop.
#[derive(Debug)]
#[must_use = "a lease is refunded when it is dropped"]
pub struct Lease {
    payer: Payer,
    name: &'static str,
    bytes: u64,
}

impl Lease {
    pub(crate) fn new(account: Account, name: &'static str, bytes: u64) -> Self {
        Self { payer: Payer::Account(account), name, bytes }
    }

    /// How much this lease holds.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// What the memory is for.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The account that pays for it.
    pub fn account(&self) -> &Account {
        match &self.payer {
            Payer::Account(account) => account,
            Payer::Pot(pot) | Payer::Detached(pot) => &pot.account,
        }
    }

    /// Takes `bytes` more, if they are free.
    ///
    /// # Errors
    /// [`Error::OverBudget`](crate::Error::OverBudget) if they are not. This never waits.
    pub fn try_grow(&mut self, bytes: u64) -> Result<()> {
        self.absorb(self.account().lease(self.name, bytes)?);
        Ok(())
    }

    /// Takes over the bytes of another lease.
    ///
    /// # Panics
    /// If the two belong to different jobs.
    pub fn absorb(&mut self, mut other: Lease) {
        assert_eq!(self.account().job(), other.account().job(), "leases of different jobs");
        self.bytes += std::mem::take(&mut other.bytes);
    }

    /// Refunds all but `bytes`.
    pub fn shrink_to(&mut self, bytes: u64) {
        let surplus = self.bytes.saturating_sub(bytes);
        self.bytes -= surplus;
        if let Payer::Pot(pot) = &self.payer
            && let Some(spare) = pot.spare.lock().as_mut()
        {
            *spare += surplus;
            return;
        }
        self.account().refund(surplus);
    }

    /// Makes the refund go to the budget, even if the bytes came from an [`Allowance`].
    pub(crate) fn detach(&mut self) {
        if let Payer::Pot(pot) = &self.payer {
            self.payer = Payer::Detached(pot.clone());
        }
    }

    /// Leases a few bytes more without asking, from this lease's allowance if that has them.
    pub(crate) fn beside(&self, name: &'static str, bytes: u64) -> Self {
        match &self.payer {
            Payer::Pot(pot) | Payer::Detached(pot) if pot.take(bytes).is_ok() => {
                Self { payer: Payer::Detached(pot.clone()), name, bytes }
            }
            _ => self.account().charge(name, bytes),
        }
    }
}

impl Pot {
    /// Takes `bytes` out, or says how many are lacking.
    fn take(&self, bytes: u64) -> Result<(), u64> {
        let mut guard = self.spare.lock();
        let spare = guard.as_mut().ok_or(bytes)?;
        *spare = spare.checked_sub(bytes).ok_or_else(|| bytes - *spare)?;
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

/// Bytes set aside for one holder, who draws leases from them. Those leases refund the allowance
/// while it lasts, so memory that its holder frees cannot be taken by anyone else.
#[derive(Debug)]
pub struct Allowance(Arc<Pot>);

impl Allowance {
    /// Sets aside the bytes of `lease`.
    pub fn new(mut lease: Lease) -> Self {
        let spare = Mutex::new(Some(std::mem::take(&mut lease.bytes)));
        Self(Arc::new(Pot { account: lease.account().clone(), spare }))
    }

    /// Sets aside the bytes of `lease` too.
    pub fn add(&self, mut lease: Lease) {
        lease.payer = Payer::Pot(self.0.clone());
    }

    /// What has not been drawn.
    pub fn spare(&self) -> u64 {
        self.0.spare.lock().unwrap_or(0)
    }

    /// Draws a lease, or says how many bytes are lacking.
    pub fn draw(&self, name: &'static str, bytes: u64) -> Result<Lease, u64> {
        self.0.take(bytes)?;
        Ok(Lease { payer: Payer::Pot(self.0.clone()), name, bytes })
    }

    /// The account that pays for it.
    pub fn account(&self) -> &Account {
        &self.0.account
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.0.account.refund(self.0.spare.lock().take().unwrap_or(0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Budget;

    #[test]
    fn a_lease_is_refused_past_the_budget_and_refunded_on_drop() {
        let budget = Budget::new(3 << 20);
        let account = budget.account(7);
        let mut lease = account.lease("sort run", 2 << 20).unwrap();
        assert_eq!(
            lease.try_grow(2 << 20).unwrap_err().to_string(),
            "`sort run` needs 2 MiB but only 1 MiB of the budget is free"
        );
        assert!(account.lease("huge", u64::MAX).is_err());
        assert_eq!((account.held(), budget.free()), (2 << 20, 1 << 20));
        drop(lease);
        assert_eq!((account.held(), budget.leased()), (0, 0));
    }

    #[test]
    fn drawn_leases_refund_the_allowance_until_it_ends() {
        let budget = Budget::new(100);
        let allowance = Allowance::new(budget.account(1).lease("task", 60).unwrap());
        drop(allowance.draw("scratch", 50).unwrap());
        assert_eq!((allowance.spare(), budget.leased()), (60, 60));
        let output = allowance.draw("output", 40).unwrap();
        assert_eq!(allowance.draw("more", 25).unwrap_err(), 5);
        drop(allowance);
        assert_eq!(budget.leased(), 40);
        drop(output);
        assert_eq!(budget.leased(), 0);
    }
}
