//! The chunks of finished stages.

use std::sync::{Arc, Weak};

use tidemill_spill::{Account, ChunkRef, Lease, Pinned};

use crate::Result;
use crate::engine::Engine;

/// All the chunks that a stage sent to one port, by task and then in the order they were sent.
/// Clones share one list.
#[derive(Debug, Clone)]
pub struct Outputs(Arc<List>);

#[derive(Debug, Clone)]
struct List {
    tasks: u32,
    chunks: Vec<ChunkRef>,
    /// The task that sent each chunk.
    senders: Vec<u32>,
}

impl Outputs {
    /// The outputs of `tasks` tasks, from each chunk and the task that sent it.
    pub fn new(tasks: u32, mut sent: Vec<(u32, ChunkRef)>) -> Self {
        sent.sort_by_key(|&(task, _)| task);
        let (senders, chunks) = sent.into_iter().unzip();
        Self(Arc::new(List { tasks, chunks, senders }))
    }

    /// How many tasks the stage had.
    pub fn tasks(&self) -> u32 {
        self.0.tasks
    }

    /// Every chunk.
    pub fn chunks(&self) -> &[ChunkRef] {
        &self.0.chunks
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The task that sent each chunk.
    pub(crate) fn senders(&self) -> &[u32] {
        &self.0.senders
    }

    /// The chunks that one task sent.
    pub fn of_task(&self, task: u32) -> &[ChunkRef] {
        let before = |task: u32| self.0.senders.partition_point(|&sender| sender < task);
        &self.0.chunks[before(task)..before(task + 1)]
    }

    /// Every chunk. If this is the list's last clone, it keeps no handle on them.
    pub fn into_chunks(self) -> Vec<ChunkRef> {
        Arc::unwrap_or_clone(self.0).chunks
    }
}

/// Names one of a graph's results.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct OutputId(pub(crate) usize);

/// What a finished job leaves: the [`Outputs`] of each port that its graph kept.
#[derive(Debug, Clone)]
pub struct Results {
    pub(crate) outputs: Vec<Outputs>,
    pub(crate) account: Account,
    pub(crate) engine: Weak<Engine>,
    /// The chunks of results that are being taken one by one.
    pub(crate) loose: Vec<(OutputId, Vec<Option<ChunkRef>>)>,
}

impl Results {
    /// One result.
    pub fn get(&self, output: OutputId) -> &Outputs {
        &self.outputs[output.0]
    }

    /// Takes one result out, and leaves an empty one.
    pub fn take(&mut self, output: OutputId) -> Outputs {
        std::mem::replace(&mut self.outputs[output.0], Outputs::new(0, Vec::new()))
    }

    /// Takes the `at`th chunk out of a result.
    ///
    /// # Panics
    /// If there is none, or it was taken before.
    pub fn take_chunk(&mut self, output: OutputId, at: usize) -> ChunkRef {
        let known =
            self.loose.iter().position(|(known, _)| *known == output).unwrap_or_else(|| {
                let chunks = self.take(output).into_chunks().into_iter().map(Some).collect();
                self.loose.push((output, chunks));
                self.loose.len() - 1
            });
        self.loose[known].1[at].take().expect("a chunk is taken once")
    }

    /// Pins a chunk for reading outside any task.
    ///
    /// # Errors
    /// If it was spilled and cannot be read back, or there is no room to map it.
    pub fn pin(&self, chunk: &ChunkRef) -> Result<Pinned> {
        chunk.pin(|bytes| self.lease(bytes))
    }

    /// Leases room for a copy of a result.
    ///
    /// # Errors
    /// If the limit leaves none, even after spilling.
    pub fn lease(&self, bytes: u64) -> Result<Lease> {
        match self.engine.upgrade() {
            Some(engine) => engine.room_for_result(bytes),
            None => Ok(self.account.charge("result", bytes)),
        }
    }

    /// Gives memory that is leased to the program, which holds it from now on.
    pub fn hand_over(&self, lease: Lease) {
        if let Some(engine) = self.engine.upgrade() {
            engine.hand_over(lease);
        }
    }
}
