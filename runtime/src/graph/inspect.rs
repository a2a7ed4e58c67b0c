//! Looking at a graph: its tasks one by one, and its stages as a table.

use std::fmt;

use tidemill_spill::Bytes;

use super::{Graph, StageId};

/// One task of a graph.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskKey {
    /// Its stage.
    pub stage: StageId,
    /// Its place in that stage.
    pub index: u32,
}

/// A task, as [`Graph::tasks`] shows it.
#[derive(Debug, Clone, Copy)]
pub struct TaskInfo<'a> {
    graph: &'a Graph,
    /// Which task it is.
    pub key: TaskKey,
}

impl<'a> TaskInfo<'a> {
    /// The name of its function, or of its stage.
    pub fn name(&self) -> &'a str {
        let stage = self.graph.stage(self.key.stage);
        stage.kernel.label(self.key.index).unwrap_or(&stage.name)
    }

    /// The tasks whose chunks it reads.
    pub fn dependencies(&self) -> impl Iterator<Item = TaskKey> + use<'a> {
        let Self { graph, key } = *self;
        let node = &graph.nodes[key.stage.index()];
        node.stage.inputs.iter().zip(&node.edges).flat_map(move |((port, _), edges)| {
            let all = if edges.is_none() { graph.stage(port.stage).tasks } else { 0 };
            let some = edges.iter().flat_map(move |edges| edges.producers.of(key.index));
            (0..all).chain(some).map(|index| TaskKey { stage: port.stage, index })
        })
    }
}

impl Graph {
    /// The tasks that its results need, each after those it depends on.
    pub fn tasks(&self) -> impl Iterator<Item = TaskInfo<'_>> {
        (0..).zip(self.needed()).flat_map(move |(stage, needed)| {
            let stage = StageId(stage);
            let is_needed =
                move |index: &u32| needed.as_ref().is_none_or(|set| set.contains(*index as usize));
            (0..self.stage(stage).tasks)
                .filter(is_needed)
                .map(move |index| self.task(TaskKey { stage, index }))
        })
    }

    /// One task.
    pub fn task(&self, key: TaskKey) -> TaskInfo<'_> {
        TaskInfo { graph: self, key }
    }
}

/// A line for each stage, with the memory that one of its tasks is expected to need.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stage     tasks  memory a task  reads   name")?;
        for ((id, stage), needed) in self.stages().enumerate().zip(self.needed()) {
            let tasks = needed.map_or(stage.tasks as usize, |set| set.count_ones(..));
            let mut reads: Vec<u32> = stage.inputs.iter().map(|(port, _)| port.stage.0).collect();
            reads.sort_unstable();
            reads.dedup();
            let reads = reads.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
            let learned = if stage.demand.unmetered.is_some() { "+" } else { " " };
            write!(
                f,
                "\n{id:>5} {tasks:>9}  {:>12}{learned}  {reads:<6}  {}",
                Bytes(stage.projected_bytes()),
                stage.name
            )?;
        }
        if self.stages().any(|stage| stage.demand.unmetered.is_some()) {
            write!(f, "\n+ and what your functions allocate, which is learned as they run")?;
        }
        Ok(())
    }
}
