//! Shares the permits among groups of jobs by their weights, and keeps each under its memory limit.

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use tidemill_spill::{Bytes, Need};

use super::{GroupId, HEAD_START_NS, Instruction, Machine, QUANTUM_NS, Rank, Standing};
use crate::group::Group;
use crate::{Error, ErrorKind};

/// So many idle groups are remembered, so that a pause between two jobs does not wipe out their debt.
const RESTING_MAX: usize = 64;

/// A group that has jobs.
#[derive(Default)]
pub(super) struct Active {
    id: GroupId,
    group: Option<Arc<Group>>,
    jobs: u64,
    /// Those that may have a task to run, best claim first.
    pub queue: BTreeSet<Rank>,
    /// The service that one of its jobs would have had by now under perfectly fair sharing.
    pub fair_ns: u64,
    /// Its own service, over its weight.
    served_ns: u64,
    /// What is left under its memory limit, less what this step has promised.
    pub free: i64,
    /// Its batches that are on their way to finishing.
    pub working: u32,
    spilling: Option<Need>,
    /// A spill that went this far found too little, and nothing has changed since.
    dry: Option<Need>,
    /// Chunks may have been made or unpinned since the last spill chose its victims.
    changed: bool,
    /// For how many ticks its first in line has found no room, although nothing of it ran.
    pub stuck_ticks: Option<u8>,
    failure: Option<Error>,
}

#[derive(Default)]
pub(super) struct Groups {
    pub active: Vec<Active>,
    resting: VecDeque<(GroupId, u64)>,
    /// The service of the group that was last given a permit.
    clock_ns: u64,
}

/// A job's rank among those of all groups.
pub(super) type Claim = (Reverse<i32>, Reverse<u32>, u64, GroupId, Rank);

impl Active {
    fn read(&mut self) {
        self.free = self.group.as_ref().map_or(i64::MAX, |group| group.quota.free());
    }

    pub fn may_have_victims(&mut self) {
        (self.dry, self.changed) = (None, true);
    }

    pub fn shortfall(&self, bytes: u64) -> u64 {
        bytes.saturating_add_signed(-self.free)
    }

    pub fn spill_failure(&self) -> Option<Error> {
        self.failure.clone()
    }

    /// The error for `what`, which does not fit under the group's limit.
    pub fn refusal(&self, what: &str, needs: u64) -> Error {
        if let Some(failure) = &self.failure {
            return failure.clone().context(format_args!("cannot make room for {what}"));
        }
        let group = self.group.as_ref().expect("only a group has a limit");
        let message = format_args!(
            "{what} needs {} of memory but the group `{}` has only {} of its {} free",
            Bytes(needs),
            group.quota.name(),
            Bytes(self.free.max(0) as u64),
            Bytes(group.quota.memory_limit())
        );
        Error::new(ErrorKind::Memory, message)
    }
}

impl Standing {
    pub(super) fn group_id(&self) -> GroupId {
        self.group.as_ref().map_or(0, |group| group.id)
    }
}

impl Groups {
    fn place(&self, id: GroupId) -> Option<usize> {
        self.active.iter().position(|group| group.id == id)
    }

    pub fn get(&mut self, id: GroupId) -> &mut Active {
        let at = self.place(id).expect("it has a job");
        &mut self.active[at]
    }

    /// Takes the readings that come with an event.
    pub fn read(&mut self) {
        self.active.iter_mut().for_each(Active::read);
    }

    /// A stuck group is given a few ticks, since no event tells of results that the program lets go of.
    pub fn tick(&mut self) {
        for ticks in self.active.iter_mut().filter_map(|group| group.stuck_ticks.as_mut()) {
            *ticks = ticks.saturating_add(1);
        }
    }

    pub fn enter(&mut self, standing: &Standing) -> &mut Active {
        let id = standing.group_id();
        if self.place(id).is_none() {
            let rested = self.resting.iter().position(|group| group.0 == id);
            let served_ns =
                rested.and_then(|at| self.resting.remove(at)).map_or(0, |group| group.1);
            self.active
                .push_mut(Active {
                    id,
                    group: standing.group.clone(),
                    served_ns,
                    ..Active::default()
                })
                .read();
        }
        let group = self.get(id);
        group.jobs += 1;
        group.may_have_victims();
        group
    }

    pub fn leave(&mut self, id: GroupId) {
        let at = self.place(id).expect("it has a job");
        let group = &mut self.active[at];
        // What stood in the way of the job that has gone is no reason to fail the next.
        (group.jobs, group.stuck_ticks, group.failure) = (group.jobs - 1, None, None);
        group.may_have_victims();
        if self.active[at].jobs == 0 {
            self.resting.truncate(RESTING_MAX - 1);
            self.resting.push_front((id, self.active.swap_remove(at).served_ns));
        }
    }

    /// A group that has had little to do gets a head start, and no more than that.
    fn service_ns(&self, id: GroupId) -> u64 {
        let own = self.active[self.place(id).expect("it has a job")].served_ns;
        own.max(self.clock_ns.saturating_sub(HEAD_START_NS))
    }

    pub fn claim(&self, rank: Rank) -> Claim {
        (rank.priority, rank.depth, self.service_ns(rank.group) / QUANTUM_NS, rank.group, rank)
    }

    pub fn give_permit(&mut self, id: GroupId) {
        let served_ns = self.service_ns(id);
        (self.get(id).served_ns, self.clock_ns) = (served_ns, self.clock_ns.max(served_ns));
    }

    pub fn charge(&mut self, id: GroupId, worked_ns: u64) {
        let group = self.get(id);
        group.served_ns +=
            worked_ns / group.group.as_ref().map_or(1, |group| u64::from(group.weight));
        group.fair_ns += worked_ns / group.jobs;
    }

    pub fn spill_ended(&mut self, id: GroupId, dry: bool, failure: Option<Error>) {
        if let Some(group) = self.place(id).map(|at| &mut self.active[at]) {
            (group.dry, group.failure) =
                (group.spilling.take().filter(|_| dry && !group.changed), failure);
        }
    }
}

impl Machine {
    /// Sees to it that `bytes` become free under a group's limit, at the cost of its own chunks that
    /// are needed no sooner than `need`. Returns whether any memory is on its way.
    pub(super) fn make_room_in(
        &mut self,
        id: GroupId,
        bytes: u64,
        need: Need,
        out: &mut Vec<Instruction>,
    ) -> bool {
        let own = self.groups.get(id);
        if self.pressure.releasing > 0 || own.spilling.is_some() {
            return true;
        }
        if own.dry >= Some(need) {
            return false;
        }
        (own.spilling, own.changed) = (Some(need), false);
        out.push(Instruction::Spill {
            bytes: own.shortfall(bytes),
            need,
            group: own.group.clone(),
        });
        true
    }
}
