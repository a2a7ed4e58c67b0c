//! Room for results that are copied or read back on their way out to the program.

use std::time::{Duration, Instant};

use tidemill_spill::{Account, Bytes, Lease, Need};

use super::{Engine, Seat};

use crate::{Error, ErrorKind, Result};

/// Running tasks may be waiting for the thread that takes a result, so it waits only this long.
const WAIT_MAX: Duration = Duration::from_secs(1);

impl Engine {
    /// Leases `bytes` outside any task, and spills to make room for them.
    pub fn room_for_result(&self, account: &Account, bytes: u64) -> Result<Lease> {
        let Some(monitor) = &self.monitor else { return Ok(account.charge("result", bytes)) };
        if let Ok(lease) = account.lease("result", bytes) {
            return Ok(lease);
        }
        let is_small = bytes < self.limit / 64;
        if !is_small || bytes > self.budget.capacity() {
            let at_rest = self.jobs_running() == 0;
            let mut monitor = monitor.lock();
            monitor.measure_trimmed(&self.budget);
            if at_rest {
                monitor.measure_at_rest(&self.budget);
            }
        }
        let refusal = |left: u64| {
            let message = format_args!(
                "the next result needs {} of memory but the limit leaves {} beside what the \
                 program holds; take fewer results at once, or raise the limit",
                Bytes(bytes),
                Bytes(left)
            );
            Error::new(ErrorKind::Memory, message)
        };
        if bytes > self.budget.capacity() {
            return Err(refusal(self.budget.capacity()));
        }
        let began = Instant::now();
        loop {
            let lacks = |_: &_| self.budget.free() < bytes as i64;
            for chunk in self.store.victims(Need::Soon).take_while(lacks) {
                match self.spill(chunk) {
                    Err(error) if error.kind() == ErrorKind::Spill => return Err(error),
                    _ => {}
                }
            }
            let lease = account.charge("result", bytes);
            match self.budget.free() {
                0.. => return Ok(lease),
                _ if is_small || Seat::current().is_some() => return Ok(lease),
                free if self.jobs_running() == 0 => {
                    return Err(refusal(bytes.saturating_add_signed(free)));
                }
                _ if began.elapsed() > WAIT_MAX => return Ok(lease),
                // An overdrawn budget admits no task, so what is freed meanwhile stays free.
                _ => std::thread::sleep(Duration::from_millis(2)),
            }
        }
    }

    /// Counts `bytes` as the program's own, until the next measurement says how much it has kept.
    pub fn hand_over(&self, bytes: u64) {
        if let Some(monitor) = &self.monitor {
            monitor.lock().expect_outside(&self.budget, bytes);
        }
    }
}
