//! The kernel of a stage each of whose tasks is a call of its own.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tidemill_runtime::spill::{ChunkRef, Lease};
use tidemill_runtime::{Data, Demand, Erase, Kernel, Lists, Portable, Result, Task, fingerprint};

/// A function with its plain arguments.
pub(crate) trait Call: Send + Sync {
    fn call(&self, inputs: Inputs<'_>) -> Result<()>;
}

impl<C: Call + 'static> Erase<C> for dyn Call {
    fn erase(call: Arc<C>) -> Arc<Self> {
        call
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Work {
    pub call: Portable<dyn Call>,
    pub name: Cow<'static, str>,
    /// The file, line and column where the call was made.
    pub place: (Cow<'static, str>, u32, u32),
    pub demand: Demand,
    pub ports: u32,
}

impl Work {
    pub fn describe(&self) -> String {
        let (file, line, column) = &self.place;
        format!("`{}` (created at {file}:{line}:{column})", self.name)
    }
}

/// The values that a call waited for, in the order of its arguments.
pub struct Inputs<'a> {
    task: &'a Task,
    chunks: smallvec::IntoIter<[ChunkRef; 4]>,
    leases: SmallVec<[Lease; 4]>,
}

impl<'a> Inputs<'a> {
    pub(crate) fn next<T: Data>(&mut self) -> Result<T> {
        let (value, lease) = self.task.value(self.chunks.next().expect("each input was wired"))?;
        self.leases.push(lease);
        Ok(value)
    }

    /// Refunds the arguments, which the function has dropped or made part of its result.
    pub(crate) fn release(self) -> &'a Task {
        self.task
    }
}

/// The chunks that a task was sent, given the input that each comes by.
fn in_order(task: &mut Task, inputs: &[u32]) -> SmallVec<[ChunkRef; 4]> {
    let mut open: SmallVec<[_; 2]> = SmallVec::new();
    let mut next = |&input: &u32| {
        while open.len() <= input as usize {
            open.push(task.take_input(open.len()));
        }
        open[input as usize].next().expect("a value is one chunk")
    };
    inputs.iter().map(&mut next).collect()
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Calls {
    /// The task that the lists begin with.
    pub first: u32,
    pub work: Vec<Work>,
    /// For each task, the input that each of its arguments comes by.
    pub inputs: Lists,
}

impl Kernel for Calls {
    async fn run(&self, task: &mut Task) -> Result<()> {
        let index = (task.index() - self.first) as usize;
        let chunks = in_order(task, self.inputs.get(index)).into_iter();
        self.work[index].call.call(Inputs { task, chunks, leases: SmallVec::new() })
    }

    fn fingerprints(&self, tasks: u32) -> Option<Vec<Option<u128>>> {
        // With its number, since two calls with the same arguments are two calls.
        let of =
            |task: usize| fingerprint::of(&(&self.work[task].call, self.inputs.get(task), task));
        Some((0..tasks as usize).map(of).collect())
    }

    fn excerpt(&self, task: u32) -> Option<Self> {
        let inputs = [self.inputs.get(task as usize).iter().copied()].into_iter().collect();
        Some(Self { first: task, work: vec![self.of(task).clone()], inputs })
    }

    fn demand(&self, task: u32) -> Option<Demand> {
        Some(self.of(task).demand)
    }

    fn label(&self, task: u32) -> Option<&str> {
        Some(&self.of(task).name)
    }

    fn describe(&self, task: u32) -> Option<String> {
        Some(self.of(task).describe())
    }
}

impl Calls {
    fn of(&self, task: u32) -> &Work {
        &self.work[(task - self.first) as usize]
    }
}

/// Each task sends on its one value, which comes by the input that is listed for it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Pick(pub Lists);

impl Kernel for Pick {
    async fn run(&self, task: &mut Task) -> Result<()> {
        in_order(task, self.0.get(task.index() as usize))
            .into_iter()
            .for_each(|chunk| task.forward(0, chunk));
        Ok(())
    }
}
