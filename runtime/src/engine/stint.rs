//! Tells observers of each stretch of time for which a seat has held a permit.

use std::cell::Cell;
use std::time::Instant;

use super::Seat;
use crate::{Activities, Event, Work};

#[derive(Default)]
pub(super) struct Stint {
    /// The worker's number, and since when. `None` if no one wants to know.
    began: Cell<Option<(usize, Instant)>>,
    /// The role and the number of the present task.
    pub at: Cell<(usize, u32)>,
    pub tasks_ended: Cell<u32>,
}

impl Seat {
    pub(super) fn begin_stint(&self, worker: usize) {
        if self.engine().wants_work {
            self.stint.began.set(Some((worker, Instant::now())));
            Activities::start();
        }
    }

    pub(super) fn end_stint(&self) {
        let Some((worker, began)) = self.stint.began.take() else { return };
        let ((role, task), engine) = (self.stint.at.get(), self.engine());
        let stage = &self.roles[role].stage;
        engine.emit(&Event::Worked(&Work {
            worker,
            job: self.job.id,
            name: stage.kernel.label(task).unwrap_or(&stage.name),
            task,
            tasks_ended: self.stint.tasks_ended.take(),
            start: began - engine.epoch,
            duration: began.elapsed(),
            activities: Activities::take(),
        }));
    }
}
