//! How far each stage of a job has come.

use super::{Flow, Machine};
use crate::{JobId, StageProgress};

impl Flow {
    pub fn stage_count(&self) -> usize {
        self.stages.len()
    }

    /// How many tasks it has taken from a checkpoint.
    pub fn restored(&self) -> u64 {
        self.stages.iter().map(|stage| u64::from(stage.restored)).sum()
    }

    pub fn stage_progress(&self) -> Vec<StageProgress> {
        let stand_ins = Vec::from_iter(self.stages.iter().filter_map(|stage| stage.continues));
        let progress = |(id, stage): (u32, &super::flow::StageFlow)| {
            let mut reads = Vec::from_iter(stage.inputs.iter().map(|input| input.stage));
            reads.extend(stage.planner.filter(|_| reads.is_empty()));
            reads.sort_unstable();
            reads.dedup();
            reads.retain(|&read| read != id);
            StageProgress {
                name: stage.role.stage.name.clone(),
                tasks: stage.needed,
                done: stage.needed - stage.remaining,
                restored: stage.restored,
                reads,
                is_plumbing: stage.is_given || stage.continues.is_some() || stand_ins.contains(&id),
            }
        };
        (0..).zip(&self.stages).map(progress).collect()
    }
}

impl Machine {
    /// How many of a job's tasks are done, and how many it has.
    pub fn progress(&self, job: JobId) -> Option<(u64, u64)> {
        self.jobs.get(&job).map(|state| (state.flow.tasks_done, state.flow.tasks_total))
    }

    /// How many tasks are left in all jobs.
    pub fn tasks_left(&self) -> u64 {
        self.jobs.values().map(|state| state.flow.tasks_total - state.flow.tasks_done).sum()
    }

    /// The stages of the `count` oldest jobs.
    pub fn stage_progress(&self, count: usize) -> Vec<(JobId, Vec<StageProgress>)> {
        let mut jobs = Vec::from_iter(self.jobs.keys().copied());
        jobs.sort_unstable();
        jobs.into_iter()
            .take(count)
            .map(|job| (job, self.jobs[&job].flow.stage_progress()))
            .collect()
    }
}
