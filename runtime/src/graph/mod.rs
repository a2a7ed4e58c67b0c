//! A graph: a list of stages, and the ports whose chunks are its results.

mod cull;
mod draw;
mod inspect;
mod kernel;
mod outputs;
mod stage;
mod wiring;

use std::borrow::Cow;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
pub use inspect::{TaskInfo, TaskKey};
pub use kernel::{Demand, Forward, Kernel};
pub use outputs::{OutputId, Outputs, Results};
pub use stage::{Intake, Port, Saving, Stage, StageId};
pub(crate) use wiring::Edges;
pub use wiring::{GridAxis, Link, Lists, Wiring};

use crate::checkpoint::StageKeys;
use crate::machine::{Sending, Sent};
use crate::{Error, Job, Result};

/// A list of stages. Its tasks come into being only as they are admitted, so its size does not
/// depend on how many there are.
///
/// A task runs if its stage is [kept](Self::keep), if no other stage reads its stage, or if a task
/// that runs reads it.
#[derive(Debug, Default, Clone)]
pub struct Graph {
    pub(crate) nodes: Vec<Node>,
    pub(crate) kept: Vec<Port>,
    /// Memory that the stages' kernels hold.
    pub(crate) bytes: u64,
    /// Whether its one task continues with the graph that takes its place.
    pub(crate) is_prelude: bool,
}

/// A stage, with what the graph knows of it.
#[derive(Clone)]
pub(crate) struct Node {
    pub stage: Arc<Stage>,
    /// For each input, its edges; `None` for [`Wiring::All`].
    pub edges: Vec<Option<Edges>>,
    pub given: Option<Given>,
    pub keys: Option<StageKeys>,
    /// Present if its tasks run in other processes.
    pub sending: Option<Sending>,
    /// The tasks that an earlier run has finished, and so need no inputs.
    pub saved: FixedBitSet,
    /// What those sent, if it is needed.
    pub restored: Vec<(u32, Sent)>,
}

impl Node {
    fn new(stage: Stage, edges: Vec<Option<Edges>>, given: Option<Given>) -> Self {
        let (keys, sending, saved, restored) = Default::default();
        Self { stage: Arc::new(stage), edges, given, keys, sending, saved, restored }
    }
}

impl std::fmt::Debug for Node {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.stage.fmt(f)
    }
}

/// The chunks of a stage that does not run.
#[derive(Debug, Clone)]
pub(crate) enum Given {
    Now(Outputs),
    /// For each task, the job whose first result it stands for.
    Later(Vec<Job>),
}

impl Graph {
    /// A graph without stages.
    pub fn new() -> Self {
        Self::default()
    }

    /// The id that the next stage will get. A stage may read itself, if each task reads only
    /// earlier ones.
    pub fn next_id(&self) -> StageId {
        StageId(self.nodes.len() as u32)
    }

    /// Appends a stage.
    ///
    /// # Errors
    /// If it reads a port that does not exist, or a wiring does not fit the stages it joins.
    pub fn add(&mut self, stage: Stage) -> Result<StageId> {
        let id = self.next_id();
        let resolve = |(port, wiring): &(Port, Wiring)| {
            let earlier = self.nodes.get(port.stage.index()).map(|node| &*node.stage);
            let producer = earlier
                .or((port.stage == id).then_some(&stage))
                .filter(|producer| port.index < producer.ports)
                .ok_or_else(|| Error::invalid("it reads a port that is not in the graph"))?;
            let edges = Edges::resolve(wiring, stage.tasks, producer.tasks)?;
            let backwards = |edges: &Edges| {
                (0..stage.tasks).all(|task| edges.producers.of(task).all(|read| read < task))
            };
            if port.stage == id && !edges.as_ref().is_some_and(backwards) {
                return Err(Error::invalid("a task may read only earlier tasks of its own stage"));
            }
            Ok(edges)
        };
        let edges = stage.inputs.iter().map(resolve).collect::<Result<_>>();
        let edges = edges.map_err(|e| e.context(format_args!("cannot add `{}`", stage.name)))?;
        self.nodes.push(Node::new(stage, edges, None));
        Ok(id)
    }

    /// Appends a stage that has run already.
    pub fn given(&mut self, name: impl Into<Cow<'static, str>>, outputs: Outputs) -> Port {
        self.add_given(name.into(), outputs.tasks(), Given::Now(outputs))
    }

    /// Appends a stage with a task for each of `jobs`, whose chunks are that job's first result. This
    /// graph starts when they have all finished, and fails if one fails.
    pub fn results_of(&mut self, name: impl Into<Cow<'static, str>>, jobs: Vec<Job>) -> Port {
        self.add_given(name.into(), jobs.len() as u32, Given::Later(jobs))
    }

    /// Lets the graph grow by what the data turns out to be. `planner` is a stage of one task that
    /// reads finished stages and [continues](crate::Task::continue_with) with a graph of its own.
    /// The returned stage, of `tasks` tasks, has a port for each of the `ports` results that this
    /// graph keeps, and later stages read it like any other.
    ///
    /// # Errors
    /// As for [`add`](Self::add), and if `planner` has more or less than one task.
    pub fn continuation(&mut self, mut planner: Stage, tasks: u32, ports: u32) -> Result<StageId> {
        if planner.tasks != 1 {
            return Err(Error::invalid(format_args!("`{}` must have one task", planner.name)));
        }
        planner.continues = Some(StageId(self.next_id().0 + 1));
        let name = format!("{} (continued)", planner.name);
        let planner = self.add(planner.here())?;
        let stand_in = Stage::new(name, tasks, Forward).ports(ports).intake(Intake::Handles).here();
        self.add(stand_in.input(planner, Wiring::All))
    }

    /// Makes the chunks of `port` one of the job's results.
    ///
    /// # Panics
    /// If the port is not in this graph.
    pub fn keep(&mut self, port: impl Into<Port>) -> OutputId {
        let port = port.into();
        assert!(port.index < self.stage(port.stage).ports, "no such port");
        self.kept.push(port);
        OutputId(self.kept.len() - 1)
    }

    /// Says that the stages' kernels hold `bytes`, which the job then leases.
    pub fn charge(&mut self, bytes: u64) {
        self.bytes += bytes;
    }

    /// One stage.
    ///
    /// # Panics
    /// If it is not in this graph.
    pub fn stage(&self, id: StageId) -> &Stage {
        &self.nodes[id.index()].stage
    }

    /// The stages, each after those it reads.
    pub fn stages(&self) -> impl ExactSizeIterator<Item = &Stage> {
        self.nodes.iter().map(|node| &*node.stage)
    }

    fn add_given(&mut self, name: Cow<'static, str>, tasks: u32, given: Given) -> Port {
        let id = self.next_id();
        self.nodes.push(Node::new(
            Stage::new(name, tasks, Forward).here(),
            Vec::new(),
            Some(given),
        ));
        id.into()
    }

    /// The jobs whose results this graph reads.
    pub(crate) fn awaited(&self) -> impl Iterator<Item = &Job> {
        self.nodes.iter().flat_map(|node| match &node.given {
            Some(Given::Later(jobs)) => &jobs[..],
            _ => &[],
        })
    }

    /// The memory that running the graph takes before any chunk exists.
    pub(crate) fn footprint(&self) -> u64 {
        const STAGE_BYTES: u64 = 1024;
        let node_bytes = |node: &Node| {
            let edges = node.edges.iter().flatten();
            let lists: u64 = edges.map(|e| e.producers.bytes() + e.consumers.bytes()).sum();
            STAGE_BYTES + u64::from(node.stage.tasks) / 2 + lists
        };
        self.bytes + self.nodes.iter().map(node_bytes).sum::<u64>()
    }
}
