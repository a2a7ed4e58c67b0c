//! Stands in for a batch that another process runs: writes its order, and concludes its tasks.

use std::rc::Rc;

use tidemill_spill::ChunkRef;
use tidemill_spill::transfer::{Inlet, Outlet, Parcel, Unpacked};

use super::message::{Ended, Errand, Input, Order, Report, SentRole, Setting, Stints, Verdict};
use crate::engine::Seat;
use crate::machine::{Admitted, Attempt, Attempts, Delivery, Outcome};
use crate::storage::Keys;
use crate::{Error, Outputs, Result, Task};

pub(super) struct Proxy {
    pub seat: Rc<Seat>,
    tasks: Vec<Admitted>,
    attempts: Attempts,
    /// The first that has not ended. It is made beforehand, since a checkpoint weighs how long it took.
    next: Option<Task>,
}

impl Proxy {
    pub fn new(seat: Rc<Seat>, tasks: Vec<Admitted>) -> Self {
        let mut proxy = Self { seat, tasks, attempts: Attempts::new(), next: None };
        proxy.begin_next();
        proxy
    }

    fn begin_next(&mut self) {
        let begin = |own: &Admitted| Task::new(self.seat.clone(), own.role, own.task, own.attempt);
        self.next = self.tasks.get(self.attempts.len()).map(begin);
    }

    /// The name of the first task's stage.
    pub fn name(&self) -> &str {
        &self.seat.roles[self.tasks[0].role].stage.name
    }

    fn pack(&self, outlet: &mut Outlet, chunk: &ChunkRef) -> Result<Parcel> {
        let held = if chunk.is_resident() && chunk.raw_len().is_none() { chunk.bytes() } else { 0 };
        let parcel =
            outlet.pack(chunk).map_err(|why| super::cannot_send("its input", why.into()))?;
        if held > 0 && !chunk.is_resident() {
            self.seat.engine().value_left_memory(held);
        }
        Ok(parcel)
    }

    /// `setting` is called when the inputs have been packed, with the bytes of the stages that it takes.
    pub fn order(
        &self,
        outlet: &mut Outlet,
        keys: Keys,
        setting: impl FnOnce(&Outlet, u64) -> Result<Setting>,
    ) -> Result<Order> {
        let (mut roles, mut lists, mut errands) = (Vec::<SentRole>::new(), Vec::new(), Vec::new());
        let (mut listed, mut stage_bytes) = (Vec::<&Outputs>::new(), 0);
        for admitted in &self.tasks {
            let own = &self.seat.roles[admitted.role];
            let whole = own.sending.as_ref().and_then(|sending| sending.whole.clone());
            let known = whole
                .as_ref()
                .and_then(|(key, _)| roles.iter().position(|role| role.key == Some(*key)));
            if known.is_none() {
                let (key, chunk) = match whole {
                    Some((key, chunk)) => (Some(key), chunk),
                    None => (None, super::excerpt(&own.stage, admitted.task, &self.seat.job)?),
                };
                stage_bytes += chunk.bytes();
                let stage = outlet.pack(&chunk)?;
                roles.push(SentRole {
                    id: own.id,
                    inputs: own.inputs,
                    origin: admitted.role,
                    key,
                    stage,
                });
            }
            let mut inputs = Vec::with_capacity(admitted.inputs.len());
            for delivery in &admitted.inputs {
                inputs.push(match delivery {
                    Delivery::One { input, chunk } => {
                        (*input, Input::One(self.pack(outlet, chunk)?))
                    }
                    Delivery::All { input, outputs } => {
                        let at = listed
                            .iter()
                            .position(|known| known.is(outputs))
                            .unwrap_or(listed.len());
                        if at == listed.len() {
                            let sent = outputs.senders().iter().zip(outputs.chunks());
                            let sent =
                                sent.map(|(task, chunk)| Ok((*task, self.pack(outlet, chunk)?)));
                            lists.push((outputs.tasks(), sent.collect::<Result<_>>()?));
                            listed.push(outputs);
                        }
                        (*input, Input::All(at))
                    }
                });
            }
            let Admitted { task, attempt, metering, .. } = *admitted;
            errands.push(Errand {
                role: known.unwrap_or(roles.len() - 1),
                task,
                attempt,
                metering,
                inputs,
            });
        }
        let (job, wants_work) = (self.seat.job.id.into(), self.seat.engine().wants_work);
        Ok(Order {
            job,
            setting: setting(outlet, stage_bytes)?,
            roles,
            lists,
            errands,
            wants_work,
            keys,
        })
    }

    /// `place` is a cluster's worker, and the number of its thread.
    pub fn worked(&self, stints: &Stints, place: Option<(&str, usize)>) {
        let (host, worker) =
            (place.map(|own| own.0), place.map_or(self.seat.stint.worker.get(), |own| own.1));
        stints.iter().for_each(|(stretch, ago)| self.seat.worked(host, worker, stretch, *ago));
    }

    pub fn take(&mut self, report: Report, inlet: &mut Inlet, place: Option<(&str, usize)>) {
        self.worked(&report.stints, place);
        self.seat.tally.set(report.counts);
        for Ended { verdict, touched, duration } in report.ended {
            let task = self.next.take().expect("a worker runs only what it was sent");
            let outcome = match verdict {
                Verdict::Done { sent, writes, is_unsaved } => {
                    if is_unsaved {
                        task.leave_unsaved();
                    }
                    self.seat.writes.replace(writes);
                    let adopt = |(port, parcel)| {
                        match inlet.unpack(parcel, &self.seat.job.account, |bytes| {
                            task.charge("chunk", bytes)
                        })? {
                            Unpacked::Content(content) => task.emit(port, content),
                            Unpacked::Chunk(chunk) => task.forward(port, chunk),
                        }
                        Ok(())
                    };
                    let adopted = sent.into_iter().try_for_each(adopt);
                    task.conclude(adopted)
                }
                Verdict::Refused { bytes } => Outcome::Refused { bytes },
                Verdict::Failed(error) => Outcome::Failed(error.into()),
            };
            if self.seat.engine().traces_tasks() {
                let Admitted { role, task, attempt, .. } = self.tasks[self.attempts.len()];
                self.seat.task_ended((role, task, attempt), duration, &outcome);
            }
            self.attempts.push(Attempt { outcome, touched });
            self.begin_next();
        }
    }

    /// Whether every task that has ended has succeeded.
    pub fn is_clean(&self) -> bool {
        self.attempts.iter().all(|attempt| matches!(attempt.outcome, Outcome::Done { .. }))
    }

    /// Ends the next task without a report.
    pub fn end_next(&mut self, outcome: Outcome) {
        if self.attempts.len() < self.tasks.len() {
            self.attempts.push(Attempt { outcome, touched: Default::default() });
        }
    }

    /// The worker has ended, and no one knows how far it had come.
    pub fn lose_all(&mut self, cause: &Error) {
        for _ in 0..self.tasks.len() {
            self.end_next(Outcome::Lost {
                cause: cause.clone(),
                was_running: self.tasks.len() == 1,
            });
        }
    }

    pub fn finish(mut self, ran: Result<()>) -> Attempts {
        if let Err(error) = ran {
            self.end_next(Outcome::Failed(error));
        }
        self.attempts
    }
}
