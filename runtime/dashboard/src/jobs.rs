//! The jobs that the page lists: some that run, the last that have ended, and the last that failed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use serde::Serialize;
use tidemill_runtime::{ErrorKind, Event, StageProgress};

const RUNNING_MAX: usize = 32;
const ENDED_MAX: usize = 20;
const FAILED_MAX: usize = 20;
/// Of a job with more stages, the last are shown.
const STAGES_MAX: usize = 200;
const TEXT_BYTES_MAX: usize = 2000;

pub fn clipped(text: &str) -> &str {
    &text[..text.floor_char_boundary(TEXT_BYTES_MAX)]
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Running,
    Finished,
    Failed,
    Cancelled,
}

#[derive(Serialize)]
struct Stage {
    name: String,
    tasks: u32,
    done: u32,
    restored: u32,
    /// By their places among those that are shown.
    reads: Vec<usize>,
}

#[derive(Clone, Serialize)]
pub struct Job {
    id: u64,
    group: Option<String>,
    /// That of its stage with the most tasks.
    name: String,
    state: State,
    start: u64,
    end: Option<u64>,
    tasks: u64,
    done: u64,
    error: Option<String>,
    stages: Arc<[Stage]>,
}

#[derive(Default)]
pub struct Jobs {
    running: BTreeMap<u64, Job>,
    ended: VecDeque<Job>,
    failed: VecDeque<Job>,
    /// Of all jobs, by their state.
    pub counts: [u64; 4],
    /// Those that run and are not listed, by their numbers alone.
    unlisted: std::collections::BTreeSet<u64>,
}

/// The stages that do the work, each following those that reach it through the others.
fn working(all: &[StageProgress]) -> Arc<[Stage]> {
    let works = |stage: &StageProgress| !stage.is_plumbing && stage.tasks > 0;
    let mut hidden = all.iter().filter(|stage| works(stage)).count().saturating_sub(STAGES_MAX);
    let (mut shown, mut behind) = (Vec::new(), Vec::<Vec<usize>>::new());
    for stage in all {
        let known = stage.reads.iter().filter_map(|&read| behind.get(read as usize));
        let mut reads = Vec::from_iter(known.flatten().copied());
        reads.sort_unstable();
        reads.dedup();
        if !works(stage) || hidden > 0 {
            hidden -= usize::from(works(stage));
            behind.push(reads);
            continue;
        }
        behind.push(vec![shown.len()]);
        let (name, &StageProgress { tasks, done, restored, .. }) =
            (clipped(&stage.name).into(), stage);
        shown.push(Stage { name, tasks, done, restored, reads });
    }
    shown.into()
}

impl Job {
    fn new(id: u64, group: Option<&str>, start: u64) -> Self {
        let (name, end, tasks, done, error, stages) = Default::default();
        let group = group.map(|group| clipped(group).into());
        Self { id, group, name, state: State::Running, start, end, tasks, done, error, stages }
    }
}

impl Jobs {
    pub fn observe(&mut self, event: &Event<'_>, now: u64) {
        match *event {
            Event::JobStarted { job, group, .. } if self.running.len() < RUNNING_MAX => {
                self.running.insert(job.into(), Job::new(job.into(), group, now));
            }
            Event::JobStarted { job, .. } => _ = self.unlisted.insert(job.into()),
            Event::Stages { job, stages } => {
                let Some(job) = self.running.get_mut(&job.into()) else { return };
                job.stages = working(stages);
                let sum =
                    |of: fn(&Stage) -> u32| job.stages.iter().map(|own| u64::from(of(own))).sum();
                (job.tasks, job.done) = (sum(|stage| stage.tasks), sum(|stage| stage.done));
                let largest = job.stages.iter().rev().max_by_key(|stage| stage.tasks);
                job.name = largest.map(|stage| stage.name.clone()).unwrap_or_default();
            }
            Event::JobEnded { job, group, duration, failure } => {
                let (id, start) = (job.into(), now.saturating_sub(duration.as_micros() as u64));
                self.unlisted.remove(&id);
                let mut job =
                    self.running.remove(&id).unwrap_or_else(|| Job::new(id, group, start));
                job.state = match failure.map(|error| error.kind()) {
                    None => State::Finished,
                    Some(ErrorKind::Cancelled) => State::Cancelled,
                    Some(_) => State::Failed,
                };
                job.end = Some(now);
                self.counts[job.state as usize] += 1;
                let (list, len_max) = match failure.filter(|_| job.state == State::Failed) {
                    Some(error) => {
                        job.error = Some(clipped(&error.to_string()).into());
                        (&mut self.failed, FAILED_MAX)
                    }
                    None => (&mut self.ended, ENDED_MAX),
                };
                list.truncate(len_max - 1);
                list.push_front(job);
            }
            _ => {}
        }
        self.counts[State::Running as usize] = (self.running.len() + self.unlisted.len()) as u64;
    }

    /// With a `focus`, only one job has its stages: that one, or else the oldest that runs, or else the
    /// one that took longest.
    pub fn view(&self, focus: Option<u64>) -> Vec<Job> {
        let mut jobs =
            Vec::from_iter(self.running.values().chain(&self.failed).chain(&self.ended).cloned());
        jobs.sort_by_key(|job| (job.end.is_some(), job.end.map(std::cmp::Reverse), job.id));
        let interest = |job: &&Job| {
            (Some(job.id) == focus, job.end.is_none(), job.end.unwrap_or(u64::MAX) - job.start)
        };
        let chosen =
            jobs.iter().filter(|job| !job.stages.is_empty()).max_by_key(interest).map(|job| job.id);
        for job in jobs.iter_mut().filter(|job| focus.is_some() && Some(job.id) != chosen) {
            job.stages = Arc::default();
        }
        jobs
    }
}
