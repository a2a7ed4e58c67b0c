//! Hands out permits and bytes: growth first, then waiting tasks, then new ones by their jobs' rank.

use std::ops::Bound;

use smallvec::SmallVec;
use tidemill_spill::Need;

use super::pressure::{STUCK_TICKS_MAX, crowded_out, too_large};
use super::walk::Ready;
use super::{
    Activity, Admitted, Garbage, GroupId, Instruction, Lane, Machine, Metering, Rank, Reply,
    Running, Standing, Start,
};
use crate::{Demand, JobId};

/// How many jobs are searched for a small task while the first in line waits for memory.
const PASSING_JOBS_MAX: usize = 8;
/// Large tasks leave this share of the budget free, so that small jobs never wait for a spill.
const SMALL_SHARE: u64 = 32;

/// A task's actor, and room for a small result.
const ACTOR_BYTES: u64 = 1024;

const BATCH_TASKS_MAX: u64 = 256;
/// A batch's outputs are not read until it is over, so it must not run far ahead of their readers.
const BATCH_BYTES_MAX: u64 = 2 << 20;
/// Tasks quicker than this are not worth waking another thread for.
const WAKE_NS: u64 = 3_000;
/// A task with more input runs by itself, so that it may take that input instead of copying it.
const BATCHED_INPUT_BYTES_MAX: u64 = 16 << 10;

/// How much work a batch should hold. A trip to a cluster takes some milliseconds.
pub(super) fn batch_ns(lane: usize) -> u64 {
    if lane == 0 { 1_000_000 } else { 200_000_000 }
}

/// A job's next task, and what it asks for.
struct Bid {
    job: JobId,
    group: GroupId,
    run: Ready,
    demand: Demand,
    /// Without this it cannot start.
    needs: u64,
    /// The part of that which its unmetered code is sure to take.
    least: u64,
    /// What it gets unless it is alone and there is less.
    wants: u64,
    unmetered: u64,
    input_bytes: u64,
    /// Whether it runs in another process, and whether that is a cluster's.
    is_sent: bool,
    is_away: bool,
}

/// What one round of admission has found so far.
#[derive(Default)]
struct Round {
    /// Someone with a better claim waits for memory, so only small tasks may start.
    short: bool,
    /// The first task that cannot start although nothing runs and nothing more can be freed.
    stuck: Option<Bid>,
    /// Groups whose first in line waits for room under their own limit.
    capped: SmallVec<[GroupId; 2]>,
}

impl Machine {
    pub(super) fn admit(&mut self, out: &mut Vec<Instruction>) {
        let mut round = Round { short: self.grow(out), ..Round::default() };
        for job in SmallVec::<[JobId; 4]>::from_slice(&self.on_callers) {
            let state = &self.jobs[&job];
            if state.running == 0
                && let Some(bid) = self.bid(job)
            {
                self.consider(bid, &mut round, out);
            }
        }
        (0..self.lanes.len()).for_each(|lane| self.fill_permits(lane, &mut round, out));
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
            let group = self.running[ticket].group;
            let answer = if self.groups.get(group).shortfall(bytes) > 0 {
                if self.make_room_in(group, bytes, Need::Soon, out) {
                    return false;
                }
                Instruction::Reply(ticket, Reply::Refused(self.groups.get(group).spill_failure()))
            } else if self.shortfall(bytes) == 0 {
                self.promise(group, bytes);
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

    fn promise(&mut self, group: GroupId, bytes: u64) {
        self.reading.free -= bytes as i64;
        self.groups.get(group).free -= bytes as i64;
    }

    /// The job with the best claim that comes after those that were `passed` over.
    fn next_job(&self, lane: usize, passed: &[Rank], capped: &[GroupId]) -> Option<Rank> {
        let firsts = self.groups.active.iter().filter_map(|group| {
            let id = Some(group.queue.first()?.group).filter(|id| !capped.contains(id))?;
            let after = passed.iter().rfind(|rank| rank.group == id).copied();
            let rest = (Bound::Excluded(after.unwrap_or(Rank::first(lane))), Bound::Unbounded);
            group.queue.range(rest).next().copied().filter(|rank| rank.lane == lane)
        });
        firsts.min_by_key(|&rank| self.groups.claim(rank))
    }

    /// The task that should get its permit back first.
    fn next_resuming(&self) -> Option<(Option<Rank>, super::Ticket)> {
        match self.resuming.first() {
            Some((Some(_), _)) if self.groups.active.len() > 1 => self
                .resuming
                .iter()
                .min_by_key(|(rank, _)| rank.map(|rank| self.groups.claim(rank))),
            first => first,
        }
        .copied()
    }

    fn fill_permits(&mut self, lane: usize, round: &mut Round, out: &mut Vec<Instruction>) {
        let mut passed = SmallVec::<[Rank; PASSING_JOBS_MAX]>::new();
        while self.lanes[lane].free > 0 {
            let searching = passed.len() < PASSING_JOBS_MAX || round.stuck.is_some();
            let next = searching.then(|| self.next_job(lane, &passed, &round.capped)).flatten();
            let goes_first = |rank: Rank, next: Rank| {
                rank.job == next.job || self.groups.claim(rank) <= self.groups.claim(next)
            };
            if lane == 0
                && let Some((rank, ticket)) = self.next_resuming()
                && rank.zip(next).is_none_or(|(rank, next)| goes_first(rank, next))
            {
                self.resuming.remove(&(rank, ticket));
                self.resume(ticket, out);
                continue;
            }
            let Some(rank) = next else { break };
            let Some(bid) = self.bid(rank.job) else {
                self.groups.get(rank.group).queue.remove(&rank);
                self.jobs.get_mut(&rank.job).expect("it was queued").queued = None;
                continue;
            };
            if !self.consider(bid, round, out) && !round.capped.contains(&rank.group) {
                passed.push(rank);
            }
        }
    }

    fn bid(&mut self, job: JobId) -> Option<Bid> {
        let state = self.jobs.get_mut(&job).expect("the job is known");
        let group = state.standing.group_id();
        let (run, mut demand, (mut input_bytes, mut load)) = loop {
            let run = state.flow.peek(state.running > 0)?;
            let role = state.flow.role(run.id.stage);
            let demand = role.stage.demand_of(run.id.task);
            match state.flow.input_bytes(run.id, demand.owns_inputs() && role.sending.is_none()) {
                Some(load) => break (run, demand, load),
                None => {
                    state.flow.ready.pop();
                    state.flow.replay_for(run);
                }
            }
        };
        let role = state.flow.role(run.id.stage);
        let (is_sent, is_away) = (role.sending.is_some(), role.is_away());
        if is_away {
            (demand.bytes, demand.unmetered, input_bytes, load) = (0, None, 0, 0);
        }
        let needs = demand.bytes.saturating_add(load + ACTOR_BYTES).max(run.bytes_min);
        let (least, unmetered) = match demand.unmetered.map(|code| self.appetites.get(&code)) {
            None => (0, 0),
            Some(Some(measured)) => (measured.least, measured.most + measured.most / 16),
            Some(None) => (0, self.provisional_bytes()),
        };
        // A task that was refused gets twice what it asked for, so that it is refused few times.
        let wants = needs.saturating_add(run.bytes_min).saturating_add(unmetered);
        Some(Bid {
            job,
            group,
            run,
            demand,
            needs: needs.saturating_add(least),
            least,
            wants,
            unmetered,
            input_bytes,
            is_sent,
            is_away,
        })
    }

    /// What is set aside for code that has not been measured yet: a thread's share of a roomy
    /// budget, and so much of a tight one that it runs alone.
    fn provisional_bytes(&self) -> u64 {
        let capacity = self.reading.capacity;
        (capacity / (self.threads as u64 + 1)).max((capacity / 5 * 3).min(512 << 20))
    }

    /// The bid as it fits under its group's limit, or else `None`: then its group waits, or its job fails.
    fn within_group(
        &mut self,
        mut bid: Bid,
        round: &mut Round,
        out: &mut Vec<Instruction>,
    ) -> Option<Bid> {
        let group = self.groups.get(bid.group);
        if group.shortfall(bid.wants) == 0 {
            return Some(bid);
        }
        let is_idle = group.working == 0;
        if self.make_room_in(
            bid.group,
            bid.wants,
            if is_idle { Need::Soon } else { Need::Later },
            out,
        ) || !is_idle
        {
            round.capped.push(bid.group);
            return None;
        }
        let group = self.groups.get(bid.group);
        if group.shortfall(bid.needs) == 0 {
            bid.wants = group.free as u64;
            return Some(bid);
        }
        if *group.stuck_ticks.get_or_insert(0) < STUCK_TICKS_MAX {
            round.capped.push(bid.group);
            return None;
        }
        group.stuck_ticks = None;
        let task = self.jobs[&bid.job].flow.role(bid.run.id.stage).stage.describe(bid.run.id.task);
        let cause = group.refusal(&task, bid.needs);
        self.fail(bid.job, cause, out);
        None
    }

    /// Starts the task if it fits, or else starts making room for it. Returns whether it started.
    fn consider(&mut self, bid: Bid, round: &mut Round, out: &mut Vec<Instruction>) -> bool {
        let Some(bid) = self.within_group(bid, round, out) else { return false };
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

    fn start(&mut self, first: Bid, alone: bool, out: &mut Vec<Instruction>) {
        let (job, group) = (first.job, self.groups.get(first.group));
        let bytes =
            if alone { self.reading.free.min(group.free).max(0) as u64 } else { first.wants };
        (group.working, group.stuck_ticks) = (group.working + 1, None);
        self.groups.give_permit(first.group);
        let unmetered_bytes = first.unmetered.min(bytes - (first.needs - first.least));
        let state = self.jobs.get_mut(&job).expect("the job is known");
        state.running += 1;
        let Standing { on_caller, lane, .. } = state.standing;
        let Lane { permits, free } = &mut self.lanes[lane];
        *free -= isize::from(!on_caller);
        let spreads = *free > 0 && !on_caller && state.task_ns > WAKE_NS;
        let batch_len = match batch_ns(lane) / state.task_ns.max(1) {
            _ if alone => 1,
            // No one can take a part of it back, so the last ones get shorter.
            len if first.is_away => {
                len.min((state.flow.tasks_total - state.flow.tasks_done) / (*permits).max(1) as u64)
            }
            _ if spreads || lane > 0 => 1,
            len => len,
        };
        let worker = (!first.is_away).then(|| self.workers.insert(()));

        let mut start = Start {
            ticket: self.running.vacant_key(),
            worker: worker.unwrap_or(0),
            job,
            roles: SmallVec::new(),
            tasks: SmallVec::new(),
            bytes: bytes - unmetered_bytes,
            unmetered_bytes,
        };
        let mut running = Running {
            job,
            group: first.group,
            runs: SmallVec::new(),
            bytes: start.bytes,
            admitted: bytes,
            // A task that shares its bytes with unmetered code has not had them all yet.
            alone: alone && (unmetered_bytes == 0 || first.run.bytes_min > 0),
            consumes: false,
            owns_inputs: false,
            on_caller,
            lane,
            state: Activity::Working,
            worker,
            since_ns: self.reading.now_ns,
            busy_ns: 0,
        };
        self.promise(first.group, bytes);
        self.enlist(&first, &mut start, &mut running);

        let slice = self.reading.capacity / SMALL_SHARE;
        let is_light = |bid: &Bid| {
            bid.input_bytes <= BATCHED_INPUT_BYTES_MAX
                && bid.run.attempt == 0
                && bid.is_sent == first.is_sent
        };
        for _ in 1..if is_light(&first) { batch_len.min(BATCH_TASKS_MAX) } else { 1 } {
            let Some(bid) = self.bid(job).filter(is_light) else { break };
            // The tasks run one after the other, so their unmetered code shares one lease.
            let (own, more) =
                (bid.wants - bid.unmetered, bid.unmetered.saturating_sub(start.unmetered_bytes));
            let fits = start.bytes.saturating_add(own) <= slice.min(BATCH_BYTES_MAX)
                && bid.unmetered <= slice;
            if !fits
                || self.shortfall(own + more + slice) > 0
                || self.groups.get(bid.group).shortfall(own + more) > 0
            {
                break;
            }
            self.promise(bid.group, own + more);
            start.bytes += own;
            start.unmetered_bytes += more;
            self.enlist(&bid, &mut start, &mut running);
        }

        let state = self.jobs.get_mut(&job).expect("the job is known");
        state.consuming += u32::from(running.consumes);
        // A worker process may be lost, and the task's inputs are needed again then.
        running.owns_inputs =
            start.tasks.len() == 1 && first.demand.owns_inputs() && !first.is_sent;
        if running.owns_inputs {
            // The deliveries hold every chunk that this lets go of, so nothing is freed here.
            state.flow.release_inputs(first.run.id, &mut Garbage::default());
        }
        self.running.insert(running);
        out.push(Instruction::Start(start));
    }

    /// Moves the task of `bid` from the ready ones into a batch.
    fn enlist(&mut self, bid: &Bid, start: &mut Start, running: &mut Running) {
        let (flow, id) =
            (&mut self.jobs.get_mut(&bid.job).expect("the job is known").flow, bid.run.id);
        flow.ready.pop();
        let role = start.roles.iter().position(|role| role.id.0 == id.stage).unwrap_or_else(|| {
            start.roles.push(flow.role(id.stage).clone());
            start.roles.len() - 1
        });
        let metering = match bid.demand.unmetered {
            None => Metering::None,
            Some(code) if self.appetites.contains_key(&code) => Metering::LaterCall,
            Some(_) => Metering::FirstCall,
        };
        let inputs = flow.deliveries(id);
        running.consumes |= inputs.iter().any(|input| matches!(input, super::Delivery::One { .. }));
        running.runs.push((bid.run, bid.demand));
        start.tasks.push(Admitted {
            role,
            task: id.task,
            attempt: bid.run.attempt,
            hiccups: bid.run.hiccups,
            metering,
            inputs,
        });
    }

    /// What the running tasks were admitted with, and may not have touched yet.
    pub fn admitted_bytes(&self) -> u64 {
        self.running.iter().map(|(_, running)| running.admitted).sum()
    }

    /// Whether no task is on its way to finishing.
    pub(super) fn nothing_runs(&self) -> bool {
        self.running.len() == self.blocked_on_jobs
    }
}
