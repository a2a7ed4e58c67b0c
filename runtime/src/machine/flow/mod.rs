//! One job's data flow: which tasks are done, and which chunks are held for which readers.

mod build;

use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use foldhash::HashMap;
use smallvec::SmallVec;
use tidemill_spill::{ChunkRef, Lease};

use super::protocol::{Delivery, Garbage, Role, Sent};
use super::walk::{Frame, Ready, TaskId, Waiting};
use crate::graph::Edges;
use crate::{Intake, Outputs, Port};

/// Dropping smaller chunks frees too little to be worth a second run.
const REPLAY_BYTES_MIN: u64 = 64 << 10;
/// About what it costs to write a byte to the page cache and map it again.
const SPILL_NS_PER_BYTE: u64 = 1;

pub(crate) struct Flow {
    pub(super) stages: Vec<StageFlow>,
    kept: Vec<Port>,
    pub(super) stack: Vec<Frame>,
    pub(super) ready: BinaryHeap<Ready>,
    pub(super) waiting: HashMap<TaskId, Waiting>,
    pub(super) next_order: u64,
    /// Finished tasks that are cheaper to run again than their chunks are to spill, oldest first.
    cheap: VecDeque<TaskId>,
    /// Tasks that are being run again, with the readers that wait for them.
    replays: HashMap<TaskId, Vec<Ready>>,
    pub tasks_total: u64,
    pub tasks_done: u64,
    pub is_prelude: bool,
    leases: SmallVec<[Lease; 1]>,
}

pub(super) struct StageFlow {
    pub role: Arc<Role>,
    pub inputs: SmallVec<[Input; 1]>,
    /// The stages that read this one task by task, and by which of their inputs.
    pub readers: SmallVec<[(u32, usize); 1]>,
    ports: SmallVec<[PortFlow; 1]>,
    /// The stage that gets the results of the graph that this one continues with.
    pub continues: Option<u32>,
    /// The planner whose graph it came with.
    pub planner: Option<u32>,
    pub is_given: bool,
    /// How many of its tasks are needed, and how many of those an earlier run has finished.
    pub needed: u32,
    pub restored: u32,
    /// Tasks that have not finished.
    pub remaining: u32,
    /// Whether the walk has been sent through all of its tasks.
    pub swept: bool,
    pub walked: FixedBitSet,
    pub entered: FixedBitSet,
    pub done: FixedBitSet,
}

pub(super) struct Input {
    pub stage: u32,
    port: usize,
    /// `None` for a gate: an input that takes a whole stage.
    pub edges: Option<Edges>,
}

#[derive(Default)]
struct PortFlow {
    /// Chunks that wait for readers who take them task by task.
    slots: HashMap<u32, Slot>,
    /// How many gates and results take the port whole, and have not finished with it.
    takers: u32,
    gathering: Vec<(u32, ChunkRef)>,
    whole: Option<Outputs>,
}

struct Slot {
    /// `None` if they were dropped, to be made again.
    chunks: Option<SmallVec<[ChunkRef; 1]>>,
    readers: u32,
}

impl Flow {
    pub fn is_finished(&self) -> bool {
        self.tasks_done == self.tasks_total
    }

    pub fn role(&self, stage: u32) -> &Arc<Role> {
        &self.stages[stage as usize].role
    }

    /// The results of a flow that has finished.
    pub fn results(&self) -> Vec<Outputs> {
        let whole = |port: &Port| self.whole(port.stage.0, port.index as usize).clone();
        self.kept.iter().map(whole).collect()
    }

    fn whole(&self, stage: u32, port: usize) -> &Outputs {
        self.stages[stage as usize].ports[port].whole.as_ref().expect("the stage has finished")
    }

    /// The slots that a task reads, each with its input's number and its producer.
    fn slots(&self, id: TaskId) -> impl Iterator<Item = (usize, TaskId, &Slot)> {
        let inputs = self.stages[id.stage as usize].inputs.iter().enumerate();
        inputs.filter_map(|(at, input)| Some((at, input, input.edges.as_ref()?))).flat_map(
            move |(at, input, edges)| {
                let slots = &self.stages[input.stage as usize].ports[input.port].slots;
                edges.producers.of(id.task).filter_map(move |task| {
                    Some((at, TaskId { stage: input.stage, task }, slots.get(&task)?))
                })
            },
        )
    }

    /// The size of a task's inputs and the memory that reading them would add, or `None` if one has
    /// to be made again first.
    pub fn input_bytes(&self, id: TaskId, owns_inputs: bool) -> Option<(u64, u64)> {
        let intake = self.role(id.stage).stage.intake;
        let (mut size, mut sum, mut max) = (0, 0, 0);
        for (_, _, slot) in self.slots(id) {
            for chunk in slot.chunks.as_ref()? {
                let copied = intake == Intake::Copies && (slot.readers > 1 || !owns_inputs);
                let load = chunk.load_bytes().max(if copied { chunk.bytes() } else { 0 });
                (size, sum, max) = (size + chunk.bytes(), sum + load, max.max(load));
            }
        }
        let load = match intake {
            Intake::Together | Intake::Copies => sum,
            Intake::InTurn => max,
            Intake::Handles => 0,
        };
        Some((size, load))
    }

    pub fn deliveries(&self, id: TaskId) -> SmallVec<[Delivery; 2]> {
        let mut deliveries = SmallVec::new();
        for (input, _, slot) in self.slots(id) {
            let chunks = slot.chunks.iter().flatten().cloned();
            deliveries.extend(chunks.map(|chunk| Delivery::One { input, chunk }));
        }
        for (input, gate) in self.stages[id.stage as usize].inputs.iter().enumerate() {
            if gate.edges.is_none() {
                let outputs = self.whole(gate.stage, gate.port).clone();
                deliveries.push(Delivery::All { input, outputs });
            }
        }
        deliveries
    }

    /// Counts a task out of the slots it reads, and empties those that it was the last reader of.
    pub fn release_inputs(&mut self, id: TaskId, garbage: &mut Garbage) {
        let inputs = std::mem::take(&mut self.stages[id.stage as usize].inputs);
        for input in &inputs {
            let slots = &mut self.stages[input.stage as usize].ports[input.port].slots;
            for task in input.edges.iter().flat_map(|edges| edges.producers.of(id.task)) {
                if let std::collections::hash_map::Entry::Occupied(mut slot) = slots.entry(task) {
                    slot.get_mut().readers -= 1;
                    if slot.get().readers == 0 {
                        garbage.chunks.extend(slot.remove().chunks.into_iter().flatten());
                    }
                }
            }
        }
        self.stages[id.stage as usize].inputs = inputs;
    }

    /// Keeps a task's chunks for those that read them task by task.
    fn hold(&mut self, id: TaskId, sent: &Sent) {
        for (port, chunk) in sent {
            let port = *port as usize;
            let slots = &mut self.stages[id.stage as usize].ports[port].slots;
            if let Some(slot) = slots.get_mut(&id.task) {
                slot.chunks.get_or_insert_default().push(chunk.clone());
                continue;
            }
            let mut readers = 0;
            for &(reader, at) in &self.stages[id.stage as usize].readers {
                let reader = &self.stages[reader as usize];
                let input = &reader.inputs[at];
                if let Some(edges) = input.edges.as_ref().filter(|_| input.port == port) {
                    let consumers = edges.consumers.of(id.task);
                    readers += consumers.filter(|&task| !reader.done[task as usize]).count() as u32;
                }
            }
            if readers > 0 {
                let slot = Slot { chunks: Some(smallvec::smallvec![chunk.clone()]), readers };
                self.stages[id.stage as usize].ports[port].slots.insert(id.task, slot);
            }
        }
    }

    /// Takes the outputs of an attempt that succeeded, after `busy_ns` of work.
    pub fn commit(&mut self, run: &Ready, sent: Sent, busy_ns: u64, garbage: &mut Garbage) {
        let id = run.id;
        if run.replay {
            return self.commit_replay(id, sent, garbage);
        }
        self.hold(id, &sent);
        let stage = &mut self.stages[id.stage as usize];
        let bytes: u64 = sent.iter().map(|(_, chunk)| chunk.bytes()).sum();
        if bytes >= REPLAY_BYTES_MIN.max(busy_ns / SPILL_NS_PER_BYTE) && stage.can_replay() {
            while self.cheap.front().is_some_and(|&old| !self.holds(old)) {
                self.cheap.pop_front();
            }
            self.cheap.push_back(id);
        }

        let stage = &mut self.stages[id.stage as usize];
        stage.gather(id.task, sent, garbage);
        stage.done.insert(id.task as usize);
        stage.remaining -= 1;
        self.tasks_done += 1;
        if stage.remaining == 0 {
            stage.close_ports();
            self.release_gates(id.stage, garbage);
        }
        self.wake_readers(run);
    }

    fn release_gates(&mut self, stage: u32, garbage: &mut Garbage) {
        for at in 0..self.stages[stage as usize].inputs.len() {
            if let Input { stage, port, edges: None } = self.stages[stage as usize].inputs[at] {
                let port = &mut self.stages[stage as usize].ports[port];
                port.takers -= 1;
                garbage.lists.extend(port.whole.take_if(|_| port.takers == 0));
            }
        }
    }

    fn holds(&self, id: TaskId) -> bool {
        self.stages[id.stage as usize].ports.iter().any(|port| port.slots.contains_key(&id.task))
    }

    /// Drops about `bytes` of resident chunks that are cheap to make again, each at most once.
    pub fn drop_cheap(&mut self, bytes: u64, garbage: &mut Garbage) {
        let mut dropped = 0;
        while dropped < bytes
            && let Some(id) = self.cheap.pop_front()
        {
            for port in &mut self.stages[id.stage as usize].ports {
                let Some(slot) = port.slots.get_mut(&id.task) else { continue };
                let chunks = slot.chunks.take_if(|chunks| chunks.iter().all(ChunkRef::is_resident));
                for chunk in chunks.into_iter().flatten() {
                    dropped += chunk.bytes();
                    garbage.chunks.push(chunk);
                }
            }
        }
    }

    /// Sets `reader` aside until the first of its dropped inputs has been made again.
    pub fn replay_for(&mut self, reader: Ready) {
        let dropped = self.slots(reader.id).find(|(_, _, slot)| slot.chunks.is_none());
        let (_, id, _) = dropped.expect("an input was dropped");
        let readers = self.replays.entry(id).or_insert_with(|| {
            self.ready.push(Ready { replay: true, ..Ready::new(id, reader.order) });
            Vec::new()
        });
        readers.push(reader);
    }

    fn commit_replay(&mut self, id: TaskId, sent: Sent, garbage: &mut Garbage) {
        for (at, port) in (0..).zip(&mut self.stages[id.stage as usize].ports) {
            if let Some(Slot { chunks: chunks @ None, .. }) = port.slots.get_mut(&id.task) {
                let again = sent.iter().filter(|(port, _)| *port == at);
                *chunks = Some(again.map(|(_, chunk)| chunk.clone()).collect());
            }
        }
        garbage.chunks.extend(sent.into_iter().map(|(_, chunk)| chunk));
        self.ready.extend(self.replays.remove(&id).unwrap_or_default());
    }
}

impl StageFlow {
    /// Keeps a task's chunks for those that take their ports whole.
    fn gather(&mut self, task: u32, sent: Sent, garbage: &mut Garbage) {
        for (port, chunk) in sent {
            let port = &mut self.ports[port as usize];
            if port.takers > 0 {
                port.gathering.push((task, chunk));
            } else if !port.slots.contains_key(&task) {
                garbage.chunks.push(chunk);
            }
        }
    }

    fn close_ports(&mut self) {
        let tasks = self.role.stage.tasks;
        for port in self.ports.iter_mut().filter(|port| port.takers > 0) {
            port.whole
                .get_or_insert_with(|| Outputs::new(tasks, std::mem::take(&mut port.gathering)));
        }
    }

    fn can_replay(&self) -> bool {
        self.role.stage.replayable
            && self.inputs.is_empty()
            && self.ports.iter().all(|port| port.takers == 0)
    }
}
