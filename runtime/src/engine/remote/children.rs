//! The memory of this machine's worker processes, counting what they share only once.

use std::time::Instant;

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

/// Finding out what is shared takes a walk through all of a process's pages, so one may take only this
/// part of the time.
const WALKING_SHARE: u32 = 100;
/// It is due sooner after this much change, if memory is short, since most of a new worker's growth is code.
const HURRIED_WALKING_SHARE: u32 = 5;
const CHANGE_BYTES: u64 = 2 << 20;

#[derive(Default)]
pub(in crate::engine) struct Children {
    /// Each with the part of its resident memory that other processes answer for.
    known: Vec<(Pid, u64)>,
    system: Option<System>,
    walk: Option<Walk>,
    /// What the budget has set aside for the workers themselves.
    pub set_aside: u64,
    /// Their memory at the last measurement.
    bytes: u64,
}

struct Walk {
    began: Instant,
    ended: Instant,
    /// This process's part that others answer for, and what all were resident with together.
    own_shared: u64,
    resident: u64,
}

impl Children {
    pub fn add(&mut self, id: u32) {
        self.known.push((Pid::from_u32(id), 0));
    }

    pub fn remove(&mut self, id: u32) {
        self.known.retain(|(known, _)| known.as_u32() != id);
        // It holds a descriptor for each process that it has seen.
        (self.system, self.walk, self.bytes) = (None, None, 0);
    }

    /// The part of their memory that the budget has allowed for already.
    pub fn prepaid(&self) -> u64 {
        self.set_aside.min(self.bytes)
    }

    /// The proportional set size of them and of this process, which is resident with `own`. While that is
    /// far below the `limit`, it may be overstated.
    pub fn resident(&mut self, own: u64, limit: u64) -> u64 {
        if self.system.is_none() && !self.known.is_empty() {
            self.system = System::new().ok();
        }
        let Some(system) = &mut self.system else { return own };
        let ids = Vec::from_iter(self.known.iter().map(|(id, _)| *id));
        let memory = ProcessRefreshKind::nothing().without_tasks().with_memory();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&ids), true, memory);
        let each = ids.iter().map(|id| system.process(*id).map_or(0, |process| process.memory()));
        let resident = own + each.clone().sum::<u64>();

        let is_due = |walk: &Walk| {
            let is_hurried =
                resident > limit / 2 && resident.abs_diff(walk.resident) > CHANGE_BYTES;
            let share = if is_hurried { HURRIED_WALKING_SHARE } else { WALKING_SHARE };
            walk.ended.elapsed() > (walk.ended - walk.began) * share
        };
        if resident > limit / 8 && self.walk.as_ref().is_none_or(is_due) {
            let (began, own_shared) = (Instant::now(), shared_bytes("self").unwrap_or(0));
            self.known.iter_mut().for_each(|(id, shared)| *shared = shared_bytes(id).unwrap_or(0));
            self.walk = Some(Walk { began, ended: Instant::now(), own_shared, resident });
        }
        self.bytes =
            each.zip(&self.known).map(|(all, (_, shared))| all.saturating_sub(*shared)).sum();
        own.saturating_sub(self.walk.as_ref().map_or(0, |walk| walk.own_shared)) + self.bytes
    }
}

fn shared_bytes(process: impl std::fmt::Display) -> Option<u64> {
    let text = std::fs::read_to_string(format!("/proc/{process}/smaps_rollup")).ok()?;
    let bytes = |name: &str| {
        let line = text.lines().find_map(|line| line.strip_prefix(name))?;
        Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
    };
    bytes("Rss:")?.checked_sub(bytes("Pss:")?)
}
