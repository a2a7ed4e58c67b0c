//! Tells observers of each task's end, and of each stretch of time for which a seat has held a permit.

use std::cell::Cell;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{Engine, Seat};
use crate::machine::Outcome;
use crate::{Activities, Event, Work};

#[derive(Default)]
pub(super) struct Stint {
    /// The number that goes with the permit.
    pub worker: Cell<usize>,
    /// `None` if no one wants to know.
    began: Cell<Option<Instant>>,
    /// The role and the number of the present task.
    pub at: Cell<(usize, u32)>,
    pub tasks_ended: Cell<u32>,
}

/// A stint that is over.
#[derive(Serialize, Deserialize)]
pub(super) struct Stretch {
    pub at: (usize, u32),
    tasks_ended: u32,
    duration: Duration,
    activities: Activities,
}

impl Engine {
    pub(super) fn traces_tasks(&self) -> bool {
        self.wants_tasks || tracing::enabled!(tracing::Level::TRACE)
    }
}

impl Seat {
    pub(super) fn begin_stint(&self, worker: usize) {
        self.stint.worker.set(worker);
        let is_wanted = match &self.uplink {
            Some(uplink) => uplink.wants_work,
            // A seat that stands in for another process hears of its stints from there.
            None => self.engine().wants_work && self.roles[0].sending.is_none(),
        };
        if is_wanted {
            self.stint.began.set(Some(Instant::now()));
            Activities::start();
        }
    }

    pub(super) fn end_stint(&self) {
        let Some(began) = self.stint.began.take() else { return };
        let stretch = Stretch {
            at: self.stint.at.get(),
            tasks_ended: self.stint.tasks_ended.take(),
            duration: began.elapsed(),
            activities: Activities::take(),
        };
        match &self.uplink {
            Some(uplink) => uplink.note(stretch),
            None => self.worked(None, self.stint.worker.get(), &stretch, Duration::ZERO),
        }
    }

    /// Tells of a stint that ended so long `ago`.
    pub(super) fn worked(
        &self,
        host: Option<&str>,
        worker: usize,
        stretch: &Stretch,
        ago: Duration,
    ) {
        let Stretch { at: (role, task), tasks_ended, duration, activities } = *stretch;
        let (stage, engine) = (&self.roles[role].stage, self.engine());
        engine.emit(&Event::Worked(&Work {
            host,
            worker,
            job: self.job.id,
            name: stage.kernel.label(task).unwrap_or(&stage.name),
            task,
            tasks_ended,
            start: engine.epoch.elapsed().saturating_sub(ago + duration),
            duration,
            age: ago,
            activities,
        }));
    }

    pub(super) fn task_ended(
        &self,
        (role, task, attempt): (usize, u32, u8),
        duration: Duration,
        outcome: &Outcome,
    ) {
        self.engine().emit(&Event::TaskEnded {
            job: self.job.id,
            stage: &self.roles[role].stage.name,
            task,
            attempt,
            start: self.engine().epoch.elapsed().saturating_sub(duration),
            duration,
            succeeded: matches!(outcome, Outcome::Done { .. }),
        });
    }
}
