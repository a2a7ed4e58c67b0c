//! Hands out permits and bytes: growth first, then waiting tasks, then new ones by their jobs' rank.

use std::ops::Bound;

use tidemill_spill::Need;

use super::pressure::crowded_out;
use super::walk::Ready;
use super::{Activity, Instruction, Machine, Rank, Reply, Running, Start, too_large};
use crate::{Demand, JobId};

/// How many jobs are searched for a small task while the first in line waits for memory.
const PASSING_JOBS_MAX: usize = 8;
/// Large tasks leave this share of the budget free, so that small jobs never wait for a spill.
const SMALL_SHARE: u64 = 32;

/// A task's actor, and room for a small result.
const ACTOR_BYTES: u64 = 1024;

/// A job's next task, and what it asks for.
struct Bid {
    job: JobId,
    run: Ready,
    demand: Demand,
    /// Without this it cannot start.
    needs: u64,
    /// What it gets unless it is alone and there is less.
    wants: u64,
    unmetered: u64,
}

/// What one round of admission has found so far.
#[derive(Default)]
struct Round {
    /// Someone with a better claim waits for memory, so only small tasks may start.
    short: bool,
    /// The first task that cannot start although nothing runs and nothing more can be freed.
    stuck: Option<Bid>,
}

impl Machine {
    pub(super) fn admit(&mut self, out: &mut Vec<Instruction>) {
        let mut round = Round { short: self.grow(out), stuck: None };
        for at in 0..self.on_callers.len() {
            let job = self.on_callers[at];
            let state = &self.jobs[&job];
            if state.running == 0
                && let Some(bid) = self.bid(job)
            {
                self.consider(bid, &mut round, out);
            }
        }
        self.fill_permits(&mut round, out);
        match round.stuck.filter(|_| self.nothing_runs()) {
            Some(bid) if self.pressure.has_been_stuck() => {
                let task =
                    self.jobs[&bid.job].flow.role(bid.run.id.stage).stage.describe(bid.run.id.task);
                let cause = match self.pressure.disk_failure() {
                    Some(failure) => failure.context(format_args!("cannot make room for {task}")),
                    None if bid.needs > self.reading.capacity.max(1 << 20) => {
                        too_large(&task, bid.needs, self.reading.capacity)
                    }
                    None => crowded_out(&task, bid.needs, self.reading.free.max(0) as u64),
                };
                self.pressure.unstick();
                self.fail(bid.job, cause, out);
            }
            Some(_) => {}
            None => self.pressure.unstick(),
        }
        self.keep_ahead(out);
    }

    /// Answers requests to grow, in order. Returns whether one is left waiting for a spill.
    fn grow(&mut self, out: &mut Vec<Instruction>) -> bool {
        while let Some(&(ticket, bytes)) = self.growing.front() {
            let answer = if self.shortfall(bytes) == 0 {
                self.reading.free -= bytes as i64;
                Instruction::Grant { ticket, job: self.running[ticket].job, bytes }
            } else if bytes <= self.reading.capacity && self.make_room(bytes, Need::Soon, out) {
                return true;
            } else {
                Instruction::Reply(ticket, Reply::Refused(self.pressure.disk_failure()))
            };
            self.growing.pop_front();
            out.push(answer);
        }
        false
    }

    fn fill_permits(&mut self, round: &mut Round, out: &mut Vec<Instruction>) {
        let (mut after, mut passed) = (Bound::<Rank>::Unbounded, 0);
        while self.permits > 0 {
            let searching = passed < PASSING_JOBS_MAX || round.stuck.is_some();
            let next = self.queue.range((after, Bound::Unbounded)).next().copied();
            let next = next.filter(|_| searching);
            if let Some(&(rank, ticket)) = self.resuming.first()
                && next.is_none_or(|next| {
                    rank <= Some(next) || rank.is_some_and(|r| r.job == next.job)
                })
            {
                self.resuming.pop_first();
                self.resume(ticket, out);
                continue;
            }
            let Some(rank) = next else { break };
            let Some(bid) = self.bid(rank.job) else {
                self.queue.remove(&rank);
                self.jobs.get_mut(&rank.job).expect("it was queued").queued = None;
                continue;
            };
            if !self.consider(bid, round, out) {
                (after, passed) = (Bound::Excluded(rank), passed + 1);
            }
        }
    }

    fn bid(&mut self, job: JobId) -> Option<Bid> {
        let state = self.jobs.get_mut(&job).expect("the job is known");
        let (run, load) = loop {
            let run = state.flow.peek(state.running > 0)?;
            match state.flow.load_bytes(run.id) {
                Some(load) => break (run, load),
                None => {
                    state.flow.ready.pop();
                    state.flow.replay_for(run);
                }
            }
        };
        let demand = state.flow.role(run.id.stage).stage.demand_of(run.id.task);
        let needs = demand.bytes.saturating_add(load + ACTOR_BYTES).max(run.bytes_min);
        let unmetered = demand.unmetered.map_or(0, |code| match self.appetites.get(&code) {
            Some(measured) => measured + measured / 16,
            None => self.provisional_bytes(),
        });
        // A task that was refused gets twice what it asked for, so that it is refused few times.
        let wants = needs.saturating_add(run.bytes_min).saturating_add(unmetered);
        Some(Bid { job, run, demand, needs, wants, unmetered })
    }

    /// What is set aside for code that has not been measured yet: a thread's share of a roomy
    /// budget, and so much of a tight one that it runs alone.
    fn provisional_bytes(&self) -> u64 {
        let capacity = self.reading.capacity;
        (capacity / (self.threads as u64 + 1)).max((capacity / 5 * 3).min(512 << 20))
    }

    /// Starts the task if it fits, or else starts making room for it. Returns whether it started.
    fn consider(&mut self, bid: Bid, round: &mut Round, out: &mut Vec<Instruction>) -> bool {
        let slice = self.reading.capacity / SMALL_SHARE;
        let (small, idle) = (bid.wants <= slice, self.nothing_runs());
        let room = if small || idle { bid.wants } else { bid.wants.saturating_add(slice) };
        let stuck = round.stuck.is_some() && idle;
        if self.shortfall(room) == 0 && (small || !round.short || stuck) {
            self.start(bid, false, out);
            return true;
        }
        if round.short && !stuck {
            return false;
        }
        round.short = true;
        // A source waits for the job's running consumers, instead of pushing their inputs to disk.
        let state = &self.jobs[&bid.job];
        let patient = !idle && state.consuming > 0 && state.flow.is_source(bid.run.id);
        if self.make_room(room, if patient { Need::Later } else { Need::Soon }, out) || !idle {
            return false;
        }
        if self.shortfall(bid.needs) == 0 {
            self.start(bid, true, out);
            return true;
        }
        round.stuck.get_or_insert(bid);
        false
    }

    fn start(&mut self, bid: Bid, alone: bool, out: &mut Vec<Instruction>) {
        let Bid { job, run, demand, .. } = bid;
        let bytes = if alone { self.reading.free.max(0) as u64 } else { bid.wants };
        let unmetered = bid.unmetered.min(bytes - bid.needs);
        self.reading.free -= bytes as i64;

        let state = self.jobs.get_mut(&job).expect("the job is known");
        state.flow.ready.pop();
        let inputs = state.flow.deliveries(run.id);
        let owns_inputs = demand.once && demand.retries == 0;
        if owns_inputs {
            // The deliveries hold every chunk that this lets go of, so nothing is freed here.
            state.flow.release_inputs(run.id, &mut super::Garbage::default());
        }
        let (consumes, on_caller) = (!state.flow.is_source(run.id), state.standing.on_caller);
        state.running += 1;
        state.consuming += u32::from(consumes);
        self.permits -= isize::from(!on_caller);
        let ticket = self.running.insert(Running {
            job,
            run,
            demand,
            bytes: bytes - unmetered,
            // A task that shares its bytes with unmetered code has not had them all yet.
            alone: alone && (unmetered == 0 || run.bytes_min > 0),
            consumes,
            owns_inputs,
            on_caller,
            state: Activity::Working,
            since_ns: self.reading.now_ns,
            busy_ns: 0,
        });
        out.push(Instruction::Start(Start {
            ticket,
            job,
            stage: state.flow.role(run.id.stage).clone(),
            task: run.id.task,
            attempt: run.attempt,
            bytes: bytes - unmetered,
            unmetered_bytes: demand.unmetered.map(|_| unmetered),
            first_call: demand.unmetered.is_some_and(|code| !self.appetites.contains_key(&code)),
            inputs,
        }));
    }

    /// Whether no task is on its way to finishing.
    pub(super) fn nothing_runs(&self) -> bool {
        self.running.len() == self.blocked_on_jobs
    }
}
