//! Room for results that are copied or read back on their way out to the program.

use std::time::{Duration, Instant};

use tidemill_spill::{Bytes, Lease, Need};

use super::{Engine, Seat};

use crate::{Error, ErrorKind, Result};

/// Running tasks may be waiting for the thread that takes a result, so it waits only this long.
const WAIT_MAX: Duration = Duration::from_secs(1);

impl Engine {
    /// Leases `bytes` outside any task, and spills to make room for them.
    pub fn room_for_result(&self, bytes: u64) -> Result<Lease> {
        let account = &self.handing;
        let Some(monitor) = &self.monitor else { return Ok(account.charge("result", bytes)) };
        // The machine promises what it has just seen to be free, so this waits for its step to end.
        let charge = || {
            let _state = self.state.lock();
            (account.charge("result", bytes), self.budget.free())
        };
        if self.budget.free() >= bytes as i64
            && let (lease, 0..) = charge()
        {
            return Ok(lease);
        }
        let is_small = bytes < self.limit / 64;
        if !is_small || bytes > self.budget.capacity() {
            let at_rest = self.jobs_running() == 0;
            let mut monitor = monitor.lock();
            monitor.measure_trimmed(&self.budget, || self.untouched_bytes());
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
            let (lease, free) = charge();
            match free {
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

    /// The leases that may not have been touched yet, and so hide other memory from a measurement.
    pub(super) fn untouched_bytes(&self) -> u64 {
        self.state.lock().machine.admitted_bytes() + self.handing.held()
    }

    /// Counts what was leased as the program's own, until a measurement says how much it has kept.
    pub fn hand_over(&self, lease: Lease) {
        if let Some(monitor) = &self.monitor {
            // A measurement between the two steps would find the program to hold none of it.
            let mut monitor = monitor.lock();
            monitor.expect_outside(&self.budget, lease.bytes());
            drop(lease);
        }
    }
}
