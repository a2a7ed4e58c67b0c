//! The graph that lazy values are lowered into, with what they need to know and remember meanwhile.

use std::any::Any;
use std::ops::{Deref, DerefMut};

use crate::Graph;

/// A [`Graph`] in the making, to which it dereferences.
pub struct Plan {
    graph: Graph,
    capacity: u64,
    limit: u64,
    threads: usize,
    has_checkpoint: bool,
    notes: Vec<Box<dyn Any>>,
}

impl Plan {
    pub(crate) fn new(capacity: u64, limit: u64, threads: usize, has_checkpoint: bool) -> Self {
        Self { graph: Graph::new(), capacity, limit, threads, has_checkpoint, notes: Vec::new() }
    }

    /// An empty plan for the same runtime, which a [continuation](Graph::continuation) can make later.
    pub fn successor(&self) -> impl Fn() -> Self + Send + Sync + use<> {
        let Self { capacity, limit, threads, has_checkpoint, .. } = *self;
        move || Self::new(capacity, limit, threads, has_checkpoint)
    }

    /// The most memory that the job can lease just now.
    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// How many tasks run at once.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Whether the job's work is saved. If so, tasks are best cut at the borders of input files, and
    /// the same way whatever other files there are.
    pub fn has_checkpoint(&self) -> bool {
        self.has_checkpoint
    }

    /// One thread's share of the limit. Unlike the capacity it is the same on every run, so it is
    /// what chunk sizes are chosen by.
    pub fn share(&self) -> u64 {
        self.limit / self.threads as u64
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
