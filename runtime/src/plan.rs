//! The graph that lazy values are lowered into, with what they need to know and remember meanwhile.

use std::any::Any;
use std::ops::{Deref, DerefMut};

use crate::Graph;

/// A [`Graph`] in the making, to which it dereferences.
pub struct Plan {
    graph: Graph,
    means: Means,
    notes: Vec<Box<dyn Any>>,
}

/// What a job has to work with. [`Plan`]'s methods say what each is.
#[derive(Clone, Copy)]
pub(crate) struct Means {
    pub capacity: u64,
    pub capacity_here: u64,
    pub share: u64,
    pub threads: usize,
    pub has_checkpoint: bool,
    pub is_remote: bool,
    pub is_distributed: bool,
}

impl Plan {
    pub(crate) fn new(means: Means) -> Self {
        Self { graph: Graph::new(), means, notes: Vec::new() }
    }

    /// An empty plan for the same runtime, which a [continuation](Graph::continuation) can make later.
    pub fn successor(&self) -> impl Fn() -> Self + Send + Sync + use<> {
        let means = self.means;
        move || Self::new(means)
    }

    /// The most memory that the job can lease just now; on a cluster, that one task can.
    pub fn capacity(&self) -> u64 {
        self.means.capacity
    }

    /// The most that it can lease in this process, where its results end up.
    pub fn capacity_here(&self) -> u64 {
        self.means.capacity_here
    }

    /// How many tasks run at once.
    pub fn threads(&self) -> usize {
        self.means.threads
    }

    /// Whether tasks run in other processes, unless their stage stays [here](crate::Stage::here).
    pub fn is_remote(&self) -> bool {
        self.means.is_remote
    }

    /// Whether those may be on other machines, each with memory of its own.
    pub fn is_distributed(&self) -> bool {
        self.means.is_distributed
    }

    /// Whether the job's work is saved. If so, tasks are best cut at the borders of input files, and
    /// the same way whatever other files there are.
    pub fn has_checkpoint(&self) -> bool {
        self.means.has_checkpoint
    }

    /// One thread's share of the limit. Unlike the capacity it is the same on every run, so it is
    /// what chunk sizes are chosen by.
    pub fn share(&self) -> u64 {
        self.means.share
    }

    /// A collection's own notes on this plan, such as which of its values are lowered already.
    pub fn notes<T: Default + 'static>(&mut self) -> &mut T {
        let at = self.notes.iter().position(|notes| notes.is::<T>()).unwrap_or_else(|| {
            self.notes.push(Box::new(T::default()));
            self.notes.len() - 1
        });
        self.notes[at].downcast_mut().expect("found by its type")
    }

    /// The finished graph.
    pub fn into_graph(self) -> Graph {
        self.graph
    }
}

impl Deref for Plan {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

impl DerefMut for Plan {
    fn deref_mut(&mut self) -> &mut Graph {
        &mut self.graph
    }
}
