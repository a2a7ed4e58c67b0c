//! What follows when attempts end: their outputs are kept, or they are queued again, or the job fails.

use super::admit::batch_ns;
use super::pressure::{crowded_out, too_large};
use super::walk::Ready;
use super::{Attempt, Attempts, Flow, Instruction, Machine, Outcome, Running, Ticket};
use crate::error::HICCUPS_MAX;
use crate::{Demand, Error};

const CROWDED_ATTEMPTS_MAX: u8 = 8;
/// A task whose worker has ended so many times is taken for the cause.
const CRASHES_MAX: u8 = 3;

/// What the attempts of one batch have in common.
#[derive(Clone, Copy)]
struct Terms {
    job: crate::JobId,
    /// All the memory there was, if it was given that.
    alone_with: Option<u64>,
    owned_inputs: bool,
    task_ns: u64,
}

impl Running {
    fn terms(&self, task_ns: u64) -> Terms {
        let alone_with = self.alone.then_some(self.bytes);
        Terms { job: self.job, alone_with, owned_inputs: self.owns_inputs, task_ns }
    }
}

impl Machine {
    pub(super) fn finish(
        &mut self,
        ticket: Ticket,
        attempts: Attempts,
        out: &mut Vec<Instruction>,
    ) {
        self.pause(ticket);
        let running = self.running.remove(ticket);
        let terms = running.terms(running.busy_ns / attempts.len().max(1) as u64);
        let state = self.jobs.get_mut(&running.job).expect("it has a task");
        state.running -= 1;
        self.groups.get(running.group).working -= 1;
        state.consuming -= u32::from(running.consumes);
        self.conclude_all(terms, running.runs, attempts, out);
    }

    pub(super) fn recall(
        &mut self,
        ticket: Ticket,
        attempts: Attempts,
        out: &mut Vec<Instruction>,
    ) {
        let running = &mut self.running[ticket];
        let mut runs = std::mem::take(&mut running.runs);
        running.runs.extend((attempts.len() < runs.len()).then(|| runs.remove(attempts.len())));
        let terms = running.terms(self.reading.now_ns.saturating_sub(running.since_ns));
        self.conclude_all(terms, runs, attempts, out);
    }

    /// Concludes the first of `runs`, and makes the rest ready again.
    fn conclude_all(
        &mut self,
        terms: Terms,
        runs: impl IntoIterator<Item = (Ready, Demand)>,
        attempts: Attempts,
        out: &mut Vec<Instruction>,
    ) {
        self.pressure.may_have_victims();
        let (mut runs, mut failure) = (runs.into_iter(), None);
        for (Attempt { outcome, touched }, (run, demand)) in attempts.into_iter().zip(&mut runs) {
            // A call that failed may have stopped before it allocated anything.
            if let (Some(code), Outcome::Done { .. }) = (demand.unmetered, &outcome) {
                let appetite = self.appetites.entry(code).or_default();
                appetite.least = appetite.least.max(touched.least);
                appetite.most = appetite.most.max(touched.most);
            }
            failure = failure.or(self.conclude(terms, run, demand, outcome).err());
        }
        let state = self.jobs.get_mut(&terms.job).expect("it has a task");
        self.groups.get(state.standing.group_id()).may_have_victims();
        state.flow.ready.extend(runs.map(|(run, _)| run));
        // It rises at once and falls by halves, so that batches grow only while tasks stay quick.
        state.task_ns = terms.task_ns.max(state.task_ns.min(batch_ns(state.standing.lane)) / 2);
        let failure = failure.filter(|_| state.failure.is_none());
        self.release_garbage(terms.job, out);
        match failure {
            Some(cause) => self.fail(terms.job, cause, out),
            None => self.review(terms.job, out),
        }
    }

    /// Keeps an attempt's outputs, or queues another attempt, or says why the job must fail.
    fn conclude(
        &mut self,
        terms: Terms,
        run: Ready,
        demand: Demand,
        outcome: Outcome,
    ) -> Result<(), Error> {
        let flow = &mut self.jobs.get_mut(&terms.job).expect("it has a task").flow;
        let id = run.id;
        let name = |flow: &Flow| flow.role(id.stage).stage.describe(id.task);
        let again = match outcome {
            Outcome::Done { continuation: Some(graph), .. } if flow.is_prelude => {
                self.counts.restored += graph.restored();
                self.garbage.flows.push(*std::mem::replace(flow, graph));
                return Ok(());
            }
            Outcome::Done { sent, continuation } => {
                if let Err(cause) = flow.check_continuation(id.stage, continuation.as_deref()) {
                    self.garbage.chunks.extend(sent.into_iter().map(|(_, chunk)| chunk));
                    self.garbage.flows.extend(continuation.map(|flow| *flow));
                    return Err(cause.context(format_args!("{} failed", name(flow))));
                }
                if let Some(more) = continuation {
                    self.counts.restored += more.restored();
                    flow.splice(id.stage, *more);
                }
                if !terms.owned_inputs {
                    flow.release_inputs(id, &mut self.garbage);
                }
                flow.commit(&run, sent, terms.task_ns, &mut self.garbage);
                self.counts.tasks_done += u64::from(!run.replay);
                self.counts.replays += u64::from(run.replay);
                return Ok(());
            }
            Outcome::Refused { bytes } => {
                let offered = terms.alone_with.unwrap_or(u64::MAX).min(self.reading.capacity);
                if bytes > offered {
                    return Err(too_large(&name(flow), bytes, offered));
                }
                // One that was alone lost memory that it had been given, which may come back.
                if demand.once
                    || (terms.alone_with.is_some() && run.attempt >= CROWDED_ATTEMPTS_MAX)
                {
                    let free = (self.reading.free.max(0) as u64).min(bytes.saturating_sub(1));
                    return Err(crowded_out(&name(flow), bytes, free));
                }
                Ready { bytes_min: bytes.max(run.bytes_min + 1), ..run }
            }
            Outcome::Lost { was_running: false, .. } => run,
            Outcome::Lost { .. } if run.crashes + 1 < CRASHES_MAX => {
                Ready { crashes: run.crashes + 1, ..run }
            }
            Outcome::Lost { cause, .. } => {
                let name = name(flow);
                return Err(
                    cause.context(format_args!("{name} lost its worker {CRASHES_MAX} times"))
                );
            }
            Outcome::Failed(cause) if flow.is_prelude => return Err(cause),
            Outcome::Failed(cause)
                if !demand.once && run.hiccups < HICCUPS_MAX && cause.may_pass() =>
            {
                Ready { hiccups: run.hiccups + 1, ..run }
            }
            Outcome::Failed(_) if run.failures < demand.retries => {
                Ready { failures: run.failures + 1, ..run }
            }
            Outcome::Failed(cause) => {
                return Err(cause.context(match run.failures.saturating_add(run.hiccups) {
                    0 => format!("{} failed", name(flow)),
                    n => format!("{} failed {} times", name(flow), u32::from(n) + 1),
                }));
            }
        };
        self.counts.retries += 1;
        flow.ready.push(Ready { attempt: run.attempt.saturating_add(1), ..again });
        Ok(())
    }
}
