//! The code that a stage's tasks run.

use std::pin::Pin;
use std::sync::Arc;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Erase, Portable, Result, Task};

/// What each task of a stage does: data, which can be serialized, and code that reads it.
///
/// A task has its thread to itself, so a kernel may block. One that runs long calls
/// [`Task::yield_now`] every few milliseconds. A task may be run again, after an error or after
/// being refused memory; only the outputs of the attempt that succeeds are kept.
pub trait Kernel: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// Runs one task.
    fn run(&self, task: &mut Task) -> impl Future<Output = Result<()>>;

    /// What one task needs, if that differs from task to task. The supervisor calls this while it
    /// decides, so it must be quick, and must not panic.
    fn demand(&self, _task: u32) -> Option<Demand> {
        None
    }

    /// The name of what one task does, if the stage's tasks do different things.
    fn label(&self, _task: u32) -> Option<&str> {
        None
    }

    /// How errors name one task, if there is a better way than by its number.
    fn describe(&self, _task: u32) -> Option<String> {
        None
    }

    /// For each of the stage's tasks, a [fingerprint](crate::fingerprint::of) of all that decides what it
    /// makes of its inputs. By default that is the whole kernel and the task's number, so that any change
    /// to the stage loses all of its saved tasks.
    fn fingerprints(&self, _tasks: u32) -> Option<Vec<Option<u128>>> {
        None
    }

    /// A kernel that can run just this task, if the stage's tasks each have data of their own. A worker in
    /// another process is then sent only those that it runs. Either every task has one, or none.
    fn excerpt(&self, _task: u32) -> Option<Self> {
        None
    }
}

/// What a task needs of the supervisor.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Demand {
    /// Its working set and one output buffer, not counting its inputs.
    pub bytes: u64,
    /// Identifies code it calls that allocates without leases. The task gets a provisional lease
    /// for that, until a call of the same code has been measured.
    pub unmetered: Option<u64>,
    /// How many times it is run again after an error.
    pub retries: u8,
    /// Whether it must not be run again for lack of memory. Without retries, it then gets its inputs
    /// to keep, and the last reader of a value can take it without a copy.
    pub once: bool,
}

impl Demand {
    pub(crate) fn owns_inputs(&self) -> bool {
        self.once && self.retries == 0
    }
}

pub(crate) trait DynKernel: Send + Sync {
    fn run<'a>(&'a self, task: &'a mut Task) -> Pin<Box<dyn Future<Output = Result<()>> + 'a>>;
    fn demand(&self, task: u32) -> Option<Demand>;
    fn label(&self, task: u32) -> Option<&str>;
    fn describe(&self, task: u32) -> Option<String>;
    fn fingerprints(&self, tasks: u32) -> Option<Vec<Option<u128>>>;
    fn excerpt(&self, task: u32) -> Option<Portable<dyn DynKernel>>;
}

impl<K: Kernel> DynKernel for K {
    fn run<'a>(&'a self, task: &'a mut Task) -> Pin<Box<dyn Future<Output = Result<()>> + 'a>> {
        Box::pin(Kernel::run(self, task))
    }

    fn demand(&self, task: u32) -> Option<Demand> {
        Kernel::demand(self, task)
    }

    fn label(&self, task: u32) -> Option<&str> {
        Kernel::label(self, task)
    }

    fn describe(&self, task: u32) -> Option<String> {
        Kernel::describe(self, task)
    }

    fn fingerprints(&self, tasks: u32) -> Option<Vec<Option<u128>>> {
        Kernel::fingerprints(self, tasks)
    }

    fn excerpt(&self, task: u32) -> Option<Portable<dyn DynKernel>> {
        Kernel::excerpt(self, task).map(Portable::new)
    }
}

impl<K: Kernel> Erase<K> for dyn DynKernel {
    fn erase(kernel: Arc<K>) -> Arc<Self> {
        kernel
    }
}

/// Sends the chunks of each input to the port of the same number, without reading them.
#[derive(Debug, Serialize, Deserialize)]
pub struct Forward;

impl Kernel for Forward {
    async fn run(&self, task: &mut Task) -> Result<()> {
        for port in 0..task.ports() {
            task.input(port as usize).iter().for_each(|chunk| task.forward(port, chunk.clone()));
        }
        Ok(())
    }
}
