//! Makes one stage of the pipes that read the same source, and runs its tasks.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};
use tidemill_runtime::{
    Demand, Intake, Kernel, Plan, Port, Portable, Result, Saving, Stage, StageId, Task, Wiring,
    fingerprint,
};

use super::filter::Filter;
use super::rel::{Origin, Pipe};
use super::{Cx, Input, Operator, Sizes, Source, Step, Tail};
use crate::fault::{Fault, Res, or_enough};
use crate::io::Request;

/// For notes, for data and for marks.
const PORTS: u32 = 3;
/// More pipes than this that need much memory do not share a scan.
const HEAVY_PIPES_MAX: usize = 6;
const TASK_WEIGHT_MIN: u64 = 256 << 10;
const TASK_WEIGHT_MAX: u64 = 512 << 20;
const LASTING_WEIGHT: u64 = 48 << 20;
/// What a task sends to a tail waits in memory until the task ends.
const TAILED_WEIGHT_MAX: u64 = 32 << 20;

/// A pipe that has its last step.
pub struct Flow {
    pub pipe: Pipe,
    pub tail: Option<Arc<dyn Tail>>,
}

impl Flow {
    fn is_heavy(&self, sizes: Sizes) -> bool {
        self.pipe.steps.iter().map(|step| step.memory(sizes)).sum::<usize>() > sizes.work / 6
    }

    /// Whether it can be in one stage with `others`.
    pub fn can_join<'a>(&self, others: impl Iterator<Item = &'a Self> + Clone, of: Sizes) -> bool {
        let first = &others.clone().next().expect("a group has a flow").pipe;
        let same = match (&self.pipe.origin, &first.origin) {
            (Origin::Table(a), Origin::Table(b)) => {
                Arc::ptr_eq(&a.scan, &b.scan) && a.schema == b.schema
            }
            (Origin::Source(a), Origin::Source(b)) => std::ptr::addr_eq(&**a, &**b),
            _ => false,
        };
        same && self.pipe.partitions == first.partitions
            && (!self.is_heavy(of) || others.filter(|f| f.is_heavy(of)).count() < HEAVY_PIPES_MAX)
    }
}

/// A stage that has been added.
pub struct Added {
    pub source: Portable<dyn Source>,
    /// The source's notes, and then each flow's notes, data and marks.
    pub ports: Vec<Port>,
}

#[derive(Serialize, Deserialize)]
struct Work {
    source: Portable<dyn Source>,
    chains: Vec<Vec<Portable<dyn Step>>>,
    tasks: Vec<Range<usize>>,
    inputs: Vec<u64>,
    sizes: Sizes,
    chain_sizes: Sizes,
    /// For the batches on their way through.
    transit: usize,
}

/// The step that gives a flow its own rows and columns of a source, if it needs one.
type First = Option<Portable<dyn Step>>;

fn open(flows: &[Flow], sizes: Sizes) -> Res<(Portable<dyn Source>, Vec<First>)> {
    let readings = flows.iter().filter_map(|flow| match &flow.pipe.origin {
        Origin::Table(reading) => Some(reading),
        Origin::Source(_) => None,
    });
    let first = match &flows[0].pipe.origin {
        Origin::Table(reading) => reading,
        Origin::Source(source) => return Ok((source.clone(), vec![None; flows.len()])),
    };
    if first.scan.schema() != first.schema {
        let why = "another query has widened the types of this table; read it again";
        return Err(Fault::Replan(Some(tidemill_runtime::Error::format(why))));
    }
    let tests = if flows.len() == 1 { &first.tests[..] } else { &[] };
    let tested = readings.clone().flat_map(|reading| &reading.tests).flat_map(|test| &test.columns);
    let mut columns: Vec<usize> =
        readings.clone().flat_map(|reading| &reading.columns).chain(tested).copied().collect();
    columns.sort_unstable();
    columns.dedup();
    let request = Request { columns: &columns, wanted: &first.columns, tests, sizes };
    if flows.len() == 1
        && let Some(source) = first.scan.clone().filtered_source(&request)?
    {
        return Ok((source, vec![None]));
    }
    let place = |column: &usize| columns.binary_search(column).expect("it is read");
    let step = |reading: &super::rel::Reading| {
        let tests = reading.tests.iter().map(|test| test.moved(place)).collect();
        let filter = Filter::new(tests, reading.columns.iter().map(place).collect());
        let needed = !reading.tests.is_empty() || reading.columns != columns;
        needed.then(|| Portable::new(filter))
    };
    Ok((first.scan.clone().source(&request)?, readings.map(step).collect()))
}

/// Cuts partitions into tasks that get shorter towards the end, so that the threads finish together.
fn tasks(source: &dyn Source, partitions: Range<usize>, most: u64, of: Sizes) -> Vec<Range<usize>> {
    let mut left: u64 = partitions.clone().map(|partition| source.weight(partition)).sum();
    let (mut tasks, mut start, mut sum) = (Vec::new(), partitions.start, 0);
    for partition in partitions.clone() {
        sum += source.weight(partition);
        let enough = (left / (2 * of.threads as u64)).max(TASK_WEIGHT_MIN).min(most);
        let next = || source.weight(partition + 1);
        if partition + 1 == partitions.end || sum + next() / 2 >= enough {
            tasks.push(start..partition + 1);
            (left, start, sum) = (left - sum, partition + 1, 0);
        }
    }
    tasks
}

/// Cuts partitions into tasks that each read one file, and are the same whatever files follow.
fn tasks_by_file(source: &dyn Source, partitions: Range<usize>, most: u64) -> Vec<Range<usize>> {
    let (mut tasks, mut sum) = (Vec::<Range<usize>>::new(), 0);
    for partition in partitions {
        let has_room = sum < most.min(LASTING_WEIGHT);
        match tasks
            .last_mut()
            .filter(|last| has_room && source.file(last.start) == source.file(partition))
        {
            Some(last) => last.end += 1,
            None => {
                tasks.push(partition..partition + 1);
                sum = 0;
            }
        }
        sum += source.weight(partition);
    }
    tasks
}

pub fn add(plan: &mut Plan, flows: Vec<Flow>, sizes: Sizes) -> Res<Added> {
    let (source, firsts) = open(&flows, sizes)?;
    let (feeds, partitions) = (source.feeds(plan)?, flows[0].pipe.partitions.clone());
    let most = match flows.iter().any(|flow| flow.tail.is_some()) {
        _ if !feeds.is_empty() => 0,
        true => TAILED_WEIGHT_MAX.min(sizes.work as u64 / 4),
        false => TASK_WEIGHT_MAX,
    };
    let reduces = flows.iter().all(|flow| flow.pipe.steps.iter().any(|step| step.reduces()));
    let has_files = partitions.clone().next().is_some_and(|first| source.file(first).is_some());
    let (tasks, saving) = match sizes.is_saved && reduces && has_files {
        true => (tasks_by_file(&*source, partitions.clone(), most), Saving::Lasting),
        false => (tasks(&*source, partitions.clone(), most, sizes), Saving::Always),
    };
    let mut inputs: Vec<&Input> = flows.iter().flat_map(|flow| &flow.pipe.inputs).collect();
    inputs.sort_unstable_by_key(|input| input.id);
    inputs.dedup_by_key(|input| input.id);

    let chain = |(first, flow): (Option<_>, &Flow)| {
        first.into_iter().chain(flow.pipe.steps.iter().cloned()).collect::<Vec<_>>()
    };
    let chains: Vec<_> = firsts.into_iter().zip(&flows).map(chain).collect();
    let chain_sizes = sizes.shared(flows.iter().filter(|flow| flow.is_heavy(sizes)).count());
    let steps = || chains.iter().flatten();
    let transit = sizes.batch() * (3 + chains.iter().map(Vec::len).max().unwrap_or(0).min(8));
    let held = source.memory(sizes) + steps().map(|step| step.memory(chain_sizes)).sum::<usize>();
    let demand = Demand {
        bytes: (transit + held).min(sizes.room / 8 * 7) as u64,
        unmetered: steps().filter_map(|step| step.unmetered()).reduce(|a, b| a.rotate_left(5) ^ b),
        ..Demand::default()
    };
    let mut names = vec![source.name()];
    names.extend(steps().map(|step| step.name().to_owned()));
    names.dedup();
    names.truncate(12);

    let (count, ids) = (tasks.len() as u32, inputs.iter().map(|input| input.id).collect());
    let work =
        Work { source: source.clone(), chains, tasks, inputs: ids, sizes, chain_sizes, transit };
    let mut stage = Stage::new(names.join(", "), count, work).saving(saving);
    for input in inputs {
        stage = stage.input(plan.given("stored", input.outputs.clone()), Wiring::All);
    }
    let own: Arc<tidemill_runtime::Lists> = Arc::new(match feeds.is_empty() {
        true => Default::default(),
        false => partitions.map(|partition| [partition as u32]).collect(),
    });
    for feed in feeds {
        stage = stage.input(feed, Wiring::Row(tidemill_runtime::Link::Lists(own.clone())));
    }
    let stage = stage.ports(1 + PORTS * flows.len() as u32).demand(demand).intake(Intake::Handles);
    let stage: StageId = plan.add(stage)?;

    let mut ports = vec![stage.port(0)];
    for (flow, first) in flows.iter().zip((1..).step_by(PORTS as usize)) {
        let data = stage.port(first + 1);
        let data = flow.tail.as_ref().map_or(Ok(data), |tail| tail.add(plan, data))?;
        ports.extend([stage.port(first), data, stage.port(first + 2)]);
    }
    Ok(Added { source, ports })
}

type Chain<'a> = [Box<dyn Operator + 'a>];

fn push(task: &Task, chain: &mut Chain<'_>, batch: RecordBatch) -> Res {
    match chain.split_first_mut() {
        Some((first, rest)) if batch.num_rows() > 0 => {
            task.yield_now()?;
            first.push(batch, &mut |batch| push(task, rest, batch))
        }
        _ => Ok(()),
    }
}

/// Tells each operator in turn of an end, and returns whether more rows are wanted.
fn signal(
    task: &Task,
    mut chain: &mut Chain<'_>,
    tell: impl Fn(&mut dyn Operator, super::Out<'_>) -> Res,
) -> Res<bool> {
    let mut wanted = true;
    while let Some((first, rest)) = chain.split_first_mut() {
        let told = tell(&mut **first, &mut |batch| push(task, rest, batch));
        wanted &= told.is_ok();
        or_enough(told)?;
        chain = rest;
    }
    Ok(wanted)
}

impl Work {
    fn run(&self, task: &Task) -> Res {
        let partitions = self.tasks[task.index() as usize].clone();
        let first_partition = partitions.start;
        let cx = Cx { task, sizes: self.sizes, first_partition, inputs: &self.inputs, port: 0 };
        let _transit = cx.lease("batches", self.transit)?;
        let reading = if self.source.sends() { Cx { port: 1, ..cx } } else { cx };
        let mut chains = Vec::new();
        for (steps, port) in self.chains.iter().zip((1..).step_by(PORTS as usize)) {
            let cx = Cx { port, sizes: self.chain_sizes, ..cx };
            chains.push((steps.iter().map(|step| step.start(cx)).collect::<Res<Vec<_>>>()?, true));
        }
        let mut read = self.source.reader(reading)?;
        for partition in partitions.clone() {
            or_enough(read(partition, &mut |batch| {
                let batch = super::nan::unify_all(batch)?;
                for (chain, wanted) in chains.iter_mut().filter(|(_, wanted)| *wanted) {
                    let pushed = push(task, chain, batch.clone());
                    *wanted = pushed.is_ok();
                    or_enough(pushed)?;
                }
                if chains.iter().any(|(_, wanted)| *wanted) { Ok(()) } else { Err(Fault::Enough) }
            }))?;
            for (chain, wanted) in &mut chains {
                *wanted &= signal(task, chain, |step, out| step.end_partition(partition, out))?;
            }
            if !chains.iter().any(|(_, wanted)| *wanted) {
                break;
            }
        }
        drop(read);
        if self.source.was_abandoned(partitions.end - 1) {
            task.leave_unsaved();
        }
        for (mut chain, _) in chains {
            signal(task, &mut chain, |step, out| step.finish(out))?;
        }
        Ok(())
    }
}

impl Kernel for Work {
    async fn run(&self, task: &mut Task) -> Result<()> {
        Ok(self.run(task)?)
    }

    fn fingerprints(&self, _: u32) -> Option<Vec<Option<u128>>> {
        let Self { source, chains, tasks, inputs, sizes, chain_sizes, .. } = self;
        crate::plan::with_stack(|| {
            let common = fingerprint::of(&(chains, inputs, sizes, chain_sizes));
            let whole = std::cell::LazyCell::new(|| fingerprint::of(source));
            let of_task = |partitions: &Range<usize>| {
                let own =
                    |at| if source.file(at).is_some() { source.fingerprint(at) } else { *whole };
                let each = partitions.clone().map(own).collect::<Option<Vec<_>>>()?;
                fingerprint::of(&(common?, partitions, each))
            };
            Some(tasks.iter().map(of_task).collect())
        })
    }
}
