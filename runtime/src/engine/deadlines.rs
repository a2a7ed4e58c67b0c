//! Stops jobs at their deadlines. The supervisor's tick looks, so a deadline needs no timer of its own.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use super::Engine;
use crate::job::JobCell;
use crate::{Error, ErrorKind, JobId, Result};

#[derive(Default)]
pub(super) struct Deadlines(Mutex<BTreeMap<(Instant, JobId), Weak<JobCell>>>);

impl Deadlines {
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }
}

fn missed() -> Error {
    Error::new(ErrorKind::Deadline, "the job did not end by its deadline")
}

impl Engine {
    /// Watches a new job's deadline, if it has one. Fails if that has passed.
    pub fn keep_deadline(&self, job: &Arc<JobCell>) -> Result<()> {
        let Some(deadline) = job.deadline else { return Ok(()) };
        if deadline <= Instant::now() {
            return Err(missed());
        }
        self.deadlines.0.lock().insert((deadline, job.id), Arc::downgrade(job));
        // It may wait for a job of another runtime, while this one has none.
        if !std::mem::replace(&mut self.state.lock().watching, true) {
            self.supervisor.do_send(super::supervisor::Watch);
        }
        Ok(())
    }

    pub fn forget_deadline(&self, job: &JobCell) {
        if let Some(deadline) = job.deadline {
            self.deadlines.0.lock().remove(&(deadline, job.id));
        }
    }

    pub(super) fn stop_late_jobs(&self) {
        let now = (Instant::now(), JobId(u64::MAX));
        let late = Vec::from_iter(self.deadlines.0.lock().extract_if(..=now, |_, _| true));
        late.iter().filter_map(|(_, job)| job.upgrade()).for_each(|job| job.stop(missed()));
    }
}
