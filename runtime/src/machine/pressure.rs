//! What to give up when the budget binds, and when to stop hoping for room.

use tidemill_spill::{Bytes, Need};

use super::{Instruction, Machine};
use crate::{Error, ErrorKind, JobId};

/// A spill frees this share of the budget beyond what is lacking, so that it runs ahead of the work.
const AHEAD_SHARE: u64 = 8;
/// Smaller releases are not worth waiting for.
const REPORTED_BYTES_MIN: u64 = 16 << 10;
/// A job fails only if it is still stuck after memory has been measured this many times.
pub(super) const STUCK_TICKS_MAX: u8 = 3;

#[derive(Default)]
pub(super) struct Pressure {
    /// Releases that have been ordered and not yet reported.
    pub releasing: u32,
    spilling: Option<Need>,
    /// A spill that went this far found too little, and nothing has changed since.
    dry: Option<Need>,
    /// Chunks may have been made or unpinned since the last spill chose its victims.
    changed: bool,
    /// The budget has bound since the runtime was last idle.
    bound: bool,
    failure: Option<Error>,
    stuck_ticks: u8,
}

impl Pressure {
    pub fn may_have_victims(&mut self) {
        (self.dry, self.changed) = (None, true);
    }

    pub fn relax(&mut self) {
        (self.bound, self.failure) = (false, None);
    }

    pub fn expect_release(&mut self) {
        self.releasing += 1;
    }

    pub fn released(&mut self) {
        self.releasing -= 1;
    }

    pub fn spill_ended(&mut self, dry: bool, failure: Option<Error>) {
        self.dry = self.spilling.take().filter(|_| dry);
        self.bound &= !dry;
        self.failure = failure;
    }

    pub fn tick(&mut self) {
        self.stuck_ticks = self.stuck_ticks.saturating_add(1);
    }

    pub fn has_been_stuck(&self) -> bool {
        self.stuck_ticks >= STUCK_TICKS_MAX
    }

    pub fn unstick(&mut self) {
        self.stuck_ticks = 0;
    }

    pub fn disk_failure(&self) -> Option<Error> {
        self.failure.clone()
    }
}

impl Machine {
    pub(super) fn shortfall(&self, bytes: u64) -> u64 {
        bytes.saturating_add_signed(-self.reading.free)
    }

    /// Sees to it that `bytes` become free, at the cost of chunks needed no sooner than `need`.
    /// Returns whether any memory is on its way.
    pub(super) fn make_room(&mut self, bytes: u64, need: Need, out: &mut Vec<Instruction>) -> bool {
        if self.pressure.releasing > 0 || self.pressure.spilling.is_some() {
            return true;
        }
        let lacking = self.shortfall(bytes);
        if need == Need::Soon {
            let dropping = self.jobs.iter_mut().find_map(|(&job, state)| {
                state.flow.drop_cheap(lacking, &mut self.garbage);
                (!self.garbage.chunks.is_empty()).then_some(job)
            });
            if let Some(job) = dropping {
                self.release_garbage(job, out);
            }
            if self.pressure.releasing > 0 {
                return true;
            }
        }
        if self.pressure.changed && self.nothing_runs() {
            self.pressure.dry = None;
        }
        if self.pressure.dry >= Some(need) {
            return false;
        }
        // Chunks that are needed soon are not spilled ahead of need.
        let (need, bytes) = match self.pressure.dry {
            None => (Need::Later, lacking.saturating_add(self.reading.capacity / AHEAD_SHARE)),
            Some(_) => (Need::Soon, lacking),
        };
        (self.pressure.spilling, self.pressure.bound) = (Some(need), true);
        self.pressure.changed = false;
        out.push(Instruction::Spill { bytes, need, group: None });
        true
    }

    /// Spills when the budget is overdrawn, and once it has bound, before tasks have to wait again.
    pub(super) fn keep_ahead(&mut self, out: &mut Vec<Instruction>) {
        if self.reading.free < 0 {
            self.make_room(1, Need::Soon, out);
        } else if self.pressure.bound && !self.jobs.is_empty() {
            let margin = self.reading.capacity / AHEAD_SHARE;
            if self.shortfall(margin) > 0 {
                self.make_room(0, Need::Later, out);
            }
        }
    }

    pub(super) fn release_garbage(&mut self, job: JobId, out: &mut Vec<Instruction>) {
        let garbage = &self.garbage;
        let several = !garbage.lists.is_empty() || !garbage.flows.is_empty();
        if several || !garbage.chunks.is_empty() {
            let bytes: u64 = garbage.chunks.iter().map(|chunk| chunk.bytes()).sum();
            let report = several || bytes >= REPORTED_BYTES_MIN;
            self.pressure.releasing += u32::from(report);
            out.push(Instruction::Release {
                job,
                garbage: std::mem::take(&mut self.garbage),
                report,
            });
        }
    }
}

/// The error for `what`, which would fit if others let go of their memory.
pub(super) fn crowded_out(what: &str, needs: u64, free: u64) -> Error {
    let message = format_args!(
        "{what} needs {} of memory but only {} of the limit is free; the rest is held by the \
         program itself or by data that cannot be spilled; hold less or raise the limit",
        Bytes(needs),
        Bytes(free)
    );
    Error::new(ErrorKind::Memory, message)
}

/// The error for `what`, which needs more memory than it can ever be given.
/// How to name the task that is expected to need the most, and its bytes.
pub(crate) fn largest_task<'a>(
    nodes: impl Iterator<Item = &'a crate::graph::Node>,
) -> Option<(impl Fn() -> String, u64)> {
    let stages = nodes.map(|node| &node.stage).filter(|stage| stage.tasks > 0);
    let stage = stages.max_by_key(|stage| stage.projected_bytes())?;
    let each = if stage.tasks > 1 { "each task of " } else { "" };
    Some((move || format!("{each}`{}`", stage.name), stage.projected_bytes()))
}

pub(crate) fn too_large(what: &str, needs: u64, available: u64) -> Error {
    let message = format_args!(
        "{what} needs {} of memory but the limit leaves {}; use smaller chunks or raise the limit",
        Bytes(needs),
        Bytes(available)
    );
    Error::new(ErrorKind::Memory, message)
}
