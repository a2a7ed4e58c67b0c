//! Lowers a graph of calls onto one stage that reads itself.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tidemill_runtime::{
    Collection, Data, Demand, Error, Finish, Intake, Lazy, Link, Lists, OutputId, Outputs, Plan,
    Port, Result, Stage, Wiring,
};

use crate::kernel::{Calls, Pick, Work};
use crate::value::{Handle, Kind};
use crate::{Delayed, Origin};

#[derive(Default)]
struct Notes {
    /// Nodes are known by their addresses, so everything that was lowered is kept alive.
    alive: Vec<Handle>,
    declared: HashSet<usize>,
    places: HashMap<usize, Place>,
    /// The values that are asked for and not lowered yet.
    wanted: Vec<Handle>,
    /// Where those that have been lowered will be among the results.
    results: VecDeque<((usize, u32), OutputId, usize)>,
}

#[derive(Clone, Copy)]
enum Place {
    /// A task, whose ports are the node's parts.
    Task(Port, u32),
    /// A port, whose tasks are the node's parts.
    Stage(Port),
}

impl Notes {
    fn find(&self, handle: &Handle) -> (Port, u32) {
        match self.places[&handle.id()] {
            Place::Task(port, task) => (port.stage.port(handle.part), task),
            Place::Stage(port) => (port, handle.part),
        }
    }

    fn is_new(&self, handle: &Handle) -> bool {
        !self.places.contains_key(&handle.id())
    }
}

/// The inputs of a stage, as its tasks are added.
#[derive(Default)]
struct Wires {
    ports: Vec<(Port, Lists)>,
    /// For each task, the input that each of its values comes by.
    inputs: Lists,
}

impl Wires {
    fn add_task(&mut self, reads: &[(Port, u32)]) {
        let before = self.inputs.len();
        let ports = &mut self.ports;
        self.inputs.push(reads.iter().map(|(port, _)| {
            ports.iter().position(|(known, _)| known == port).unwrap_or_else(|| {
                ports.push((*port, std::iter::repeat_n([], before).collect()));
                ports.len() - 1
            }) as u32
        }));
        for (port, lists) in ports {
            lists.push(reads.iter().filter(|(read, _)| read == port).map(|&(_, task)| task));
        }
    }

    fn connect(ports: Vec<(Port, Lists)>, stage: Stage) -> Stage {
        ports.into_iter().fold(stage, |stage, (port, lists)| {
            stage.input(port, Wiring::Row(Link::Lists(Arc::new(lists))))
        })
    }
}

/// The stages of other collections that `roots` read, leaving out nodes that are in `seen`.
fn origins<'a>(
    roots: impl IntoIterator<Item = &'a Handle>,
    seen: &mut HashSet<usize>,
) -> Vec<(usize, &'a dyn Origin)> {
    let (mut stack, mut found): (Vec<&Handle>, _) =
        (roots.into_iter().filter(|root| root.node.has_origin).collect(), Vec::new());
    stack.reverse();
    while let Some(handle) = stack.pop() {
        if handle.node.has_origin && seen.insert(handle.id()) {
            stack.extend(handle.node.inputs.iter().rev());
            if let Kind::Stage(origin) = &handle.node.kind {
                found.push((handle.id(), &**origin));
            }
        }
    }
    found
}

/// The calls behind `roots` that are not lowered yet, each after those it reads, and the futures.
/// The calls are given their places in the stage of `port`.
fn new_nodes<'a>(
    notes: &mut Notes,
    roots: &'a [Handle],
    port: Port,
) -> Result<[Vec<&'a Handle>; 2]> {
    let (mut calls, mut futures, mut stack) =
        (Vec::with_capacity(roots.len()), Vec::new(), Vec::new());
    notes.places.reserve(roots.len());
    for root in roots {
        stack.push((root, root.node.inputs.iter()));
        while let Some((handle, inputs)) = stack.last_mut() {
            if let Some(input) = inputs.find(|input| notes.is_new(input)) {
                stack.push((input, input.node.inputs.iter()));
                continue;
            }
            if let Entry::Vacant(place) = notes.places.entry(handle.id()) {
                place.insert(Place::Task(port, calls.len() as u32));
                match &handle.node.kind {
                    Kind::Call(_) => calls.push(*handle),
                    Kind::Invalid(error) => return Err(error.clone()),
                    _ => futures.push(*handle),
                }
            }
            stack.pop();
        }
    }
    Ok([calls, futures])
}

fn lower_calls(plan: &mut Plan, calls: &[&Handle]) -> Result<()> {
    let tasks =
        u32::try_from(calls.len()).map_err(|_| Error::invalid("a job has too many calls"))?;
    let (notes, mut wires, mut work) =
        (plan.notes::<Notes>(), Wires::default(), Vec::<Work>::with_capacity(calls.len()));
    let mut reads = Vec::new();
    for handle in calls {
        reads.clear();
        reads.extend(handle.node.inputs.iter().map(|input| notes.find(input)));
        wires.add_task(&reads);
        if let Kind::Call(call) = &handle.node.kind {
            work.push(call.clone());
        }
    }
    let demand = Demand {
        bytes: work.iter().map(|work| work.demand.bytes).max().unwrap_or(0),
        unmetered: work.iter().find_map(|work| work.demand.unmetered),
        ..Demand::default()
    };
    let ports = work.iter().map(|work| work.ports).max().unwrap_or(1);
    let name = if work.iter().all(|other| other.name == work[0].name) {
        work[0].name.clone()
    } else {
        "delayed calls".into()
    };
    plan.charge((size_of_val(&*work) + 16 * calls.len()) as u64);
    let stage = Stage::new(name, tasks, Calls { first: 0, work, inputs: wires.inputs });
    plan.add(Wires::connect(wires.ports, stage).ports(ports).demand(demand).intake(Intake::Copies))
        .map(drop)
}

fn lower_handles(plan: &mut Plan, roots: Vec<Handle>) -> Result<Port> {
    // These come first, since they may read calls that have to be in a stage before theirs.
    for (id, origin) in origins(&roots, &mut HashSet::default()) {
        if !plan.notes::<Notes>().places.contains_key(&id) {
            let port = origin.lower(plan)?;
            plan.notes::<Notes>().places.insert(id, Place::Stage(port));
        }
    }
    let next = plan.next_id().into();
    let [calls, futures] = new_nodes(plan.notes(), &roots, next)?;
    if !futures.is_empty() {
        let job = |handle: &&Handle| {
            if let Kind::Future(job) = &handle.node.kind { Some(job.clone()) } else { None }
        };
        let port = plan.results_of("future", futures.iter().filter_map(job).collect());
        plan.notes::<Notes>().places.extend(
            (0..).zip(futures).map(|(task, handle)| (handle.id(), Place::Task(port, task))),
        );
    }
    if !calls.is_empty() {
        let port = plan.next_id().into();
        if port != next {
            plan.notes::<Notes>().places.extend(
                (0..).zip(&calls).map(|(task, handle)| (handle.id(), Place::Task(port, task))),
            );
        }
        lower_calls(plan, &calls)?;
    }

    let notes = plan.notes::<Notes>();
    let reads: Vec<(Port, u32)> = roots.iter().map(|root| notes.find(root)).collect();
    notes.alive.extend(roots);
    if let Some(&(port, _)) = reads.first()
        && reads.iter().copied().eq((0..plan.stage(port.stage).tasks()).map(|task| (port, task)))
    {
        return Ok(port);
    }
    let mut wires = Wires::default();
    reads.chunks(1).for_each(|read| wires.add_task(read));
    let stage =
        Stage::new("result", reads.len() as u32, Pick(wires.inputs)).intake(Intake::Handles).here();
    Ok(plan.add(Wires::connect(wires.ports, stage))?.into())
}

/// Appends the stages behind `values`, for another collection. Task `i` of the returned port's stage
/// sends the `i`th value.
///
/// # Errors
/// If one of them cannot be computed as it stands.
pub fn lower_values<T>(plan: &mut Plan, values: &[Delayed<T>]) -> Result<Port> {
    lower_handles(plan, values.iter().map(|value| value.handle.clone()).collect())
}

impl<T> Delayed<T> {
    /// Tells the plan that another collection will [lower](lower_values) this value.
    pub fn declare_input(&self, plan: &mut Plan) {
        if self.handle.node.has_origin {
            plan.notes::<Notes>().alive.push(self.handle.clone());
            let found = origins([&self.handle], &mut plan.notes::<Notes>().declared);
            found.into_iter().for_each(|(_, origin)| origin.declare(plan));
        }
    }

    /// Lowers all the values that were declared, and says where this one will be.
    fn result(&self, plan: &mut Plan) -> Result<(OutputId, usize)> {
        let key = (self.handle.id(), self.handle.part);
        loop {
            let notes = plan.notes::<Notes>();
            // Values are lowered in the order they were declared, so this finds the first.
            let at = notes.results.iter().position(|(known, ..)| *known == key);
            if let Some((_, output, at)) = at.and_then(|at| notes.results.remove(at)) {
                return Ok((output, at));
            }
            let mut wanted = std::mem::take(&mut notes.wanted);
            wanted.extend(wanted.is_empty().then(|| self.handle.clone()));
            let keys: Vec<_> = wanted.iter().map(|handle| (handle.id(), handle.part)).collect();
            let port = lower_handles(plan, wanted)?;
            let output = plan.keep(port);
            plan.notes::<Notes>()
                .results
                .extend((0..).zip(keys).map(|(at, key)| (key, output, at)));
        }
    }
}

impl<T: Data> Lazy for Delayed<T> {
    type Output = T;

    const IS_VALUE: bool = true;

    fn declare(&self, plan: &mut Plan) {
        self.declare_input(plan);
        plan.notes::<Notes>().wanted.push(self.handle.clone());
    }

    fn lower(&self, plan: &mut Plan) -> Result<Finish<T>> {
        let (output, at) = self.result(plan)?;
        Ok(Arc::new(move |results| {
            let chunk = results.take_chunk(output, at);
            results.value(chunk)
        }))
    }
}

struct Kept(Outputs);

impl Origin for Kept {
    fn name(&self) -> String {
        "persisted".into()
    }

    fn declare(&self, _: &mut Plan) {}

    fn lower(&self, plan: &mut Plan) -> Result<Port> {
        Ok(plan.given("persisted", self.0.clone()))
    }
}

impl<T: Data> Collection for Delayed<T> {
    fn lower_persisted(&self, plan: &mut Plan) -> Result<Finish<Self>> {
        let (output, at) = self.result(plan)?;
        Ok(Arc::new(move |results| {
            let kept = Kept(Outputs::new(1, vec![(0, results.take_chunk(output, at))]));
            Ok(Self::from_origin(kept, 1).remove(0))
        }))
    }
}
