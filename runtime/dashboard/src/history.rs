//! What the page shows, as it is gathered from a runtime's events.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;
use tidemill_runtime::{Activity, Event, Work};

use crate::jobs::{Job, Jobs, clipped};
use crate::timeline::{Entry, Timeline};

/// For all the rows together, and the least for each.
const BARS_MAX: (usize, usize) = (8192, 256);
const SAMPLES_MAX: usize = 2048;
/// Workers past these share rows.
const ROWS_MAX: usize = 128;
/// A live view has about so many bars across all rows, and no more than so many in one.
const SHOWN_MAX: (u64, u64) = (6000, 1000);

/// A task's stretches are one bar across a pause of this long, and so are quick tasks within it.
const GAP_US: u64 = 1000;
/// A long task takes several bars, which show how its activities change.
const BAR_US_MAX: u64 = 50_000;

const ACTIVITIES: [Activity; 4] =
    [Activity::Read, Activity::Write, Activity::Spill, Activity::Transfer];

#[derive(Clone)]
struct Bar {
    start: u64,
    end: u64,
    /// These three are of the part that took longest.
    job: u64,
    name: Arc<str>,
    task: u32,
    tasks_ended: u64,
    /// How long the worker was busy, and then how long with each of the activities.
    spent: [u64; 5],
}

impl Entry for Bar {
    fn start(&self) -> u64 {
        self.start
    }

    fn end(&self) -> u64 {
        self.end
    }

    fn absorb(&mut self, later: &Self) {
        if later.spent[0] > self.spent[0] {
            (self.job, self.name, self.task) = (later.job, later.name.clone(), later.task);
        }
        (self.end, self.tasks_ended) =
            (self.end.max(later.end), self.tasks_ended + later.tasks_ended);
        self.spent.iter_mut().zip(later.spent).for_each(|(own, more)| *own += more);
    }
}

/// From when to when, and the most that was in memory and on disk.
#[derive(Clone, Serialize)]
struct Sample(u64, u64, u64, u64);

impl Entry for Sample {
    fn start(&self) -> u64 {
        self.0
    }

    fn end(&self) -> u64 {
        self.1
    }

    fn absorb(&mut self, later: &Self) {
        *self = Self(self.0, later.1, self.2.max(later.2), self.3.max(later.3));
    }
}

#[derive(Clone, Default, Serialize)]
struct Totals {
    tasks: u64,
    limit: u64,
    memory: u64,
    memory_peak: u64,
    spilled: u64,
    spilled_peak: u64,
}

pub struct History {
    epoch: Instant,
    /// When the first job started, and the last thing happened.
    span: Option<(u64, u64)>,
    workers: Vec<Timeline<Bar>>,
    /// Whose each row is: a cluster's host or none, and the worker's number there.
    owners: Vec<(Option<Arc<str>>, usize)>,
    spills: Timeline<Bar>,
    memory: Timeline<Sample>,
    totals: Totals,
    jobs: Jobs,
}

/// A bar's times, job, name, task, tasks ended, and what it spent.
type Shown = (u64, u64, u64, usize, u32, u64, [u64; 5]);

/// What the page gets. Times are in microseconds.
#[derive(Serialize)]
pub struct View {
    from: u64,
    to: u64,
    now: u64,
    totals: Totals,
    names: Vec<Arc<str>>,
    workers: Vec<Vec<Shown>>,
    owners: Vec<(Option<Arc<str>>, usize)>,
    spills: Vec<Shown>,
    memory: Vec<Sample>,
    jobs: Vec<Job>,
    /// How many jobs run, have finished, have failed, and were cancelled.
    counts: [u64; 4],
}

fn micros(time: Duration) -> u64 {
    time.as_micros() as u64
}

impl History {
    pub fn new() -> Self {
        let (span, workers, owners, spills, memory, totals, jobs) = Default::default();
        Self { epoch: Instant::now(), span, workers, owners, spills, memory, totals, jobs }
    }

    pub fn observe(&mut self, event: &Event<'_>) {
        let now = micros(self.epoch.elapsed());
        self.span.get_or_insert((now, now)).1 = now;
        match *event {
            Event::Worked(work) => self.add_work(work, now),
            Event::Spilled { duration, .. } => {
                let (spent, name) = (micros(duration), "spill".into());
                let (start, spent) = (now.saturating_sub(spent), [spent, 0, 0, spent, 0]);
                let bar = Bar { start, end: now, job: 0, name, task: 0, tasks_ended: 0, spent };
                self.spills.push(bar, BARS_MAX.0 / 4);
            }
            Event::Progress(progress) => {
                let (totals, memory, spilled) =
                    (&mut self.totals, progress.memory_bytes, progress.spilled_bytes);
                (totals.limit, totals.memory, totals.spilled) =
                    (progress.limit_bytes, memory, spilled);
                totals.memory_peak = totals.memory_peak.max(memory);
                totals.spilled_peak = totals.spilled_peak.max(spilled);
                self.memory.push(Sample(now, now, memory, spilled), SAMPLES_MAX);
            }
            _ => self.jobs.observe(event, now),
        }
    }

    fn row(&mut self, work: &Work<'_>) -> usize {
        let host = work.host.map(clipped);
        let is_own = |(own, worker): &(Option<Arc<str>>, usize)| {
            *worker == work.worker && own.as_deref() == host
        };
        match self.owners.iter().position(is_own) {
            Some(row) => row,
            None if self.owners.len() == ROWS_MAX => {
                let name = host.iter().flat_map(|host| host.bytes());
                name.fold(work.worker, |sum, byte| sum.wrapping_mul(31).wrapping_add(byte.into()))
                    % ROWS_MAX
            }
            None => {
                self.owners.push((host.map(Into::into), work.worker));
                self.workers.push(Timeline::default());
                self.owners.len() - 1
            }
        }
    }

    fn add_work(&mut self, work: &Work<'_>, now: u64) {
        let (row, busy) = (self.row(work), micros(work.duration));
        let end = now.saturating_sub(micros(work.age));
        let len_max = (BARS_MAX.0 / self.workers.len()).max(BARS_MAX.1);
        let (timeline, mut spent) = (&mut self.workers[row], [busy; 5]);
        spent[1..]
            .copy_from_slice(&ACTIVITIES.map(|activity| micros(work.activities.get(activity))));
        let (name, last) = (clipped(work.name), timeline.last_mut());
        let last = last.filter(|last| *last.name == *name);
        let bar = Bar {
            start: end.saturating_sub(busy),
            end,
            job: work.job.into(),
            name: last.as_ref().map_or_else(|| name.into(), |last| last.name.clone()),
            task: work.task,
            tasks_ended: work.tasks_ended.into(),
            spent,
        };
        self.totals.tasks += bar.tasks_ended;
        let goes_on = |last: &&mut Bar| {
            let longest = if last.tasks_ended == 0 { BAR_US_MAX } else { GAP_US };
            last.job == bar.job && bar.start < last.end + GAP_US && last.end - last.start < longest
        };
        match last.filter(goes_on) {
            Some(last) => last.absorb(&bar),
            None => timeline.push(bar, len_max),
        }
    }

    /// The last `window` of time, or all of it. A view with a `focus`, which is live, has only as much
    /// detail as a screen can show, and the stages of only that job and those that run.
    pub fn view(&self, window: Option<Duration>, focus: Option<u64>) -> View {
        let now = micros(self.epoch.elapsed());
        let (first, last) = self.span.unwrap_or((now, now));
        // An idle runtime's last work stays in view.
        let to = if self.jobs.counts[0] > 0 { now } else { last };
        let from = window.map_or(first, |window| to.saturating_sub(micros(window)).max(first));
        let across = (SHOWN_MAX.0 / self.workers.len().max(1) as u64).min(SHOWN_MAX.1);
        let finest = if focus.is_some() { (to - from) / across } else { 0 };
        let (mut names, mut places) = (Vec::new(), HashMap::new());
        let mut show = |timeline: &Timeline<Bar>| {
            let shown = |bar: Bar| {
                let name = *places.entry(bar.name.clone()).or_insert_with(|| {
                    names.push(bar.name);
                    names.len() - 1
                });
                (bar.start, bar.end, bar.job, name, bar.task, bar.tasks_ended, bar.spent)
            };
            timeline.since(from, finest).into_iter().map(shown).collect()
        };
        let (workers, spills) = (self.workers.iter().map(&mut show).collect(), show(&self.spills));
        let (memory, jobs) = (self.memory.since(from, finest), self.jobs.view(focus));
        let (totals, counts) = (self.totals.clone(), self.jobs.counts);
        View {
            from,
            to,
            now,
            totals,
            names,
            workers,
            owners: self.owners.clone(),
            spills,
            memory,
            jobs,
            counts,
        }
    }
}
