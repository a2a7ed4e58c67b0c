//! A stage: many tasks that run one kernel.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::kernel::DynKernel;
use crate::{Demand, Kernel, Portable, Result, Wiring, portable};

/// A stage's place in its graph.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StageId(pub(crate) u32);

impl StageId {
    /// One of the stage's output ports.
    pub fn port(self, index: u32) -> Port {
        Port { stage: self, index }
    }

    /// The stage's position in [`Graph::stages`](crate::Graph::stages).
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One output port of one stage. A [`StageId`] converts to its first port.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Port {
    /// The stage.
    pub stage: StageId,
    /// Which of its ports.
    pub index: u32,
}

impl From<StageId> for Port {
    fn from(stage: StageId) -> Self {
        stage.port(0)
    }
}

/// How a task reads its input chunks, which decides how many must fit in memory at once.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intake {
    /// It pins them all.
    #[default]
    Together,
    /// It takes them all as values of its own, and so copies those that others still read.
    Copies,
    /// It pins one at a time, as a fold does.
    InTurn,
    /// It pins none, or only parts that the stage's own memory covers.
    Handles,
}

/// When a job with a checkpoint saves a stage's tasks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Saving {
    /// If that secures twenty times the work that it costs, or another stage takes [all](Wiring::All) of this one.
    #[default]
    IfWorthIt,
    /// Each, as the producers of an exchange are.
    Always,
    /// Each, and it is kept for later runs, as the partial reductions of a file are.
    Lasting,
    /// None, since they have effects that a later run must repeat.
    Never,
}

/// A number of tasks, the chunks that each reads, and the kernel that they run.
#[derive(Clone, Serialize, Deserialize)]
#[must_use]
pub struct Stage {
    pub(crate) name: Cow<'static, str>,
    pub(crate) tasks: u32,
    pub(crate) ports: u32,
    pub(crate) inputs: Vec<(Port, Wiring)>,
    pub(crate) kernel: Portable<dyn DynKernel>,
    pub(crate) demand: Demand,
    pub(crate) input_bytes: u64,
    pub(crate) intake: Intake,
    pub(crate) replayable: bool,
    pub(crate) saving: Saving,
    pub(crate) stays_here: bool,
    /// The stage that gets the outputs of the graph which this one's task continues with.
    pub(crate) continues: Option<StageId>,
}

impl Stage {
    /// A stage of `tasks` tasks with one output port and no inputs.
    pub fn new(name: impl Into<Cow<'static, str>>, tasks: u32, kernel: impl Kernel) -> Self {
        Self {
            name: name.into(),
            tasks,
            ports: 1,
            inputs: Vec::new(),
            kernel: Portable::new(kernel),
            demand: Demand::default(),
            input_bytes: 0,
            intake: Intake::default(),
            replayable: false,
            saving: Saving::default(),
            stays_here: false,
            continues: None,
        }
    }

    /// Adds an input. Inputs are numbered in the order they are added.
    pub fn input(mut self, port: impl Into<Port>, wiring: Wiring) -> Self {
        self.inputs.push((port.into(), wiring));
        self
    }

    /// Sets the number of output ports.
    pub fn ports(mut self, ports: u32) -> Self {
        self.ports = ports;
        self
    }

    /// Says that a task needs `bytes` for its working set and one output buffer.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.demand.bytes = bytes;
        self
    }

    /// Sets all that a task needs.
    pub fn demand(mut self, demand: Demand) -> Self {
        self.demand = demand;
        self
    }

    /// Says how many bytes of input a task pins at once, so that a job which cannot fit is refused
    /// before it starts.
    pub fn input_bytes(mut self, bytes: u64) -> Self {
        self.input_bytes = bytes;
        self
    }

    /// Says how a task reads its inputs.
    pub fn intake(mut self, intake: Intake) -> Self {
        self.intake = intake;
        self
    }

    /// Says whether a task gives the same chunks every time and does nothing else. If so, its chunks
    /// may be dropped and made again, when that is cheaper than spilling them.
    pub fn replayable(mut self, replayable: bool) -> Self {
        self.replayable = replayable;
        self
    }

    /// Says when a checkpoint saves its tasks.
    pub fn saving(mut self, saving: Saving) -> Self {
        self.saving = saving;
        self
    }

    /// Keeps its tasks in the process that submits the job, whatever the scheduler. Its kernel then
    /// need not serialize.
    pub fn here(mut self) -> Self {
        self.stays_here = true;
        self
    }

    /// What a worker needs of it, to run `kernel`.
    pub(crate) fn unwired(&self, kernel: Portable<dyn DynKernel>) -> Self {
        Self { name: self.name.clone(), inputs: Vec::new(), kernel, ..*self }
    }

    /// The stage's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How many tasks it has.
    pub fn tasks(&self) -> u32 {
        self.tasks
    }

    /// The memory that one task is expected to need, with its inputs.
    pub fn projected_bytes(&self) -> u64 {
        self.demand.bytes.saturating_add(self.input_bytes)
    }

    /// The stage as bytes, for another process of the same executable.
    ///
    /// # Errors
    /// If its kernel holds something that cannot be serialized.
    pub fn encode(&self) -> Result<Vec<u8>> {
        portable::seal(self).map_err(|e| e.context(format_args!("cannot send `{}`", self.name)))
    }

    /// Rebuilds a stage from [`encode`](Self::encode)'s bytes.
    ///
    /// # Errors
    /// If the bytes are damaged, or another executable wrote them.
    ///
    /// # Safety
    /// The bytes name code to run. They must come from `encode`, and not from anyone who could have
    /// forged them.
    #[allow(unsafe_code)]
    pub unsafe fn decode(bytes: &[u8]) -> Result<Self> {
        // SAFETY: the caller makes the same promise.
        unsafe { portable::open(bytes) }
    }

    pub(crate) fn demand_of(&self, task: u32) -> Demand {
        self.kernel.demand(task).unwrap_or(self.demand)
    }

    /// How errors name one of the stage's tasks.
    pub(crate) fn describe(&self, task: u32) -> String {
        self.kernel.describe(task).unwrap_or_else(|| match self.tasks {
            1 => format!("`{}`", self.name),
            _ => format!("task {task} of `{}`", self.name),
        })
    }
}

impl fmt::Debug for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stage(`{}`, {} tasks)", self.name, self.tasks)
    }
}
