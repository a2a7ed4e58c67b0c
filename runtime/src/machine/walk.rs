//! The order of a job's tasks: a lazy depth-first walk from its ends.
//!
//! The walk numbers tasks in the order one thread would run them, so a consumer comes right after
//! its last producer, and it goes only as far as there are permits to fill. A finished task also
//! draws in its own few readers, so that two results of one scan advance together.

use std::cmp::Ordering;

use smallvec::SmallVec;

use super::Flow;

/// How many tasks may wait for inputs before the walk stops looking further ahead.
const WAITING_MAX: usize = 1 << 15;
/// A chunk with more readers in one stage than this is a broadcast; they are left to the walk.
const DRAWN_READERS_MAX: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct TaskId {
    pub stage: u32,
    pub task: u32,
}

/// A task whose inputs all exist. The greatest is the one to run next.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Ready {
    pub id: TaskId,
    pub order: u64,
    pub attempt: u8,
    pub failures: u8,
    /// How many attempts ended in an I/O error that may pass.
    pub hiccups: u8,
    /// How many ended with their worker process.
    pub crashes: u8,
    /// What an earlier attempt turned out to need.
    pub bytes_min: u64,
    pub replay: bool,
}

impl Ready {
    pub fn new(id: TaskId, order: u64) -> Self {
        Self {
            id,
            order,
            attempt: 0,
            failures: 0,
            hiccups: 0,
            crashes: 0,
            bytes_min: 0,
            replay: false,
        }
    }
}

impl Ord for Ready {
    fn cmp(&self, other: &Self) -> Ordering {
        (other.order, self.id.stage, other.id.task).cmp(&(self.order, other.id.stage, self.id.task))
    }
}

impl PartialOrd for Ready {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Ready {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Ready {}

pub(super) struct Waiting {
    missing: u32,
    order: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Frame {
    /// Visit every task of a stage, from `next` on.
    Sweep { stage: u32, next: u32 },
    /// Visit a task's producers, from the `next` of its `input` on, and then enter it.
    Visit { id: TaskId, input: u32, next: u32 },
}

impl Frame {
    pub fn shifted(mut self, offset: u32) -> Self {
        let (Self::Sweep { stage, .. } | Self::Visit { id: TaskId { stage, .. }, .. }) = &mut self;
        *stage += offset;
        self
    }
}

impl Flow {
    pub(super) fn start_walk(&mut self, ends: &[bool]) {
        let sweep = |stage: u32| Frame::Sweep { stage, next: 0 };
        self.stack.extend((0..ends.len() as u32).rev().filter(|&id| ends[id as usize]).map(sweep));
        // A lone task that only opens a gate, such as creating an output, goes before everything:
        // chunks bound for the stage behind it would otherwise pile up.
        let gates =
            self.stages.iter().flat_map(|stage| &stage.inputs).filter(|i| i.edges.is_none());
        let is_prelude = |&id: &u32| {
            let stage = &self.stages[id as usize];
            stage.remaining == 1 && stage.inputs.is_empty()
        };
        self.stack.extend(gates.map(|gate| gate.stage).filter(is_prelude).map(sweep));
    }

    /// The task to run next, if any can run. `busy` says that some task of the job is running.
    pub fn peek(&mut self, busy: bool) -> Option<Ready> {
        while self.ready.is_empty() && !(busy && self.waiting.len() >= WAITING_MAX) {
            if !self.advance() {
                break;
            }
        }
        self.ready.peek().copied()
    }

    /// Takes one step, unless the walk is over or stands at a closed gate.
    fn advance(&mut self) -> bool {
        let Some(frame) = self.stack.last_mut() else { return false };
        match frame {
            Frame::Sweep { stage, next } => {
                let id = TaskId { stage: *stage, task: *next };
                let stage = &self.stages[id.stage as usize];
                if stage.remaining == 0 || id.task as usize == stage.done.len() {
                    self.stack.pop();
                } else {
                    *next += 1;
                    self.visit(id);
                }
            }
            &mut Frame::Visit { id, input, next } => {
                if (input, next) == (0, 0) && self.closed_gates(id.stage).next().is_some() {
                    let unswept = |&gate: &u32| !self.stages[gate as usize].swept;
                    let Some(stage) = self.closed_gates(id.stage).find(unswept) else {
                        return false;
                    };
                    self.stages[stage as usize].swept = true;
                    self.stack.push(Frame::Sweep { stage, next: 0 });
                    return true;
                }
                self.stack.pop();
                self.descend(id, input, next);
            }
        }
        true
    }

    /// Visits the next producer of `id` that the walk has not seen, or enters `id` if none is left.
    fn descend(&mut self, id: TaskId, first_input: u32, mut first: u32) {
        let inputs = (0..).zip(&self.stages[id.stage as usize].inputs).skip(first_input as usize);
        for (at, input) in inputs {
            let walked = &self.stages[input.stage as usize].walked;
            if let Some(edges) = &input.edges {
                for n in first..edges.producers.count(id.task) {
                    let task = edges.producers.nth(id.task, n);
                    if !walked[task as usize] {
                        let producer = TaskId { stage: input.stage, task };
                        self.stack.push(Frame::Visit { id, input: at, next: n + 1 });
                        return self.visit(producer);
                    }
                }
            }
            first = 0;
        }
        self.next_order += 1;
        self.enter(id, self.next_order);
    }

    fn visit(&mut self, id: TaskId) {
        if !self.stages[id.stage as usize].walked.put(id.task as usize) {
            self.stack.push(Frame::Visit { id, input: 0, next: 0 });
        }
    }

    fn closed_gates(&self, stage: u32) -> impl Iterator<Item = u32> {
        let gates = self.stages[stage as usize].inputs.iter().filter(|input| input.edges.is_none());
        gates.map(|gate| gate.stage).filter(|&gate| self.stages[gate as usize].remaining > 0)
    }

    fn unfinished_producers(&self, id: TaskId) -> impl Iterator<Item = TaskId> {
        self.stages[id.stage as usize].inputs.iter().flat_map(move |input| {
            let done = &self.stages[input.stage as usize].done;
            let producers = input.edges.iter().flat_map(move |edges| edges.producers.of(id.task));
            producers
                .filter(|&task| !done[task as usize])
                .map(|task| TaskId { stage: input.stage, task })
        })
    }

    /// Makes a task known: ready, or waiting for its producers. Returns whether it waits.
    fn enter(&mut self, id: TaskId, order: u64) -> bool {
        if self.stages[id.stage as usize].entered.put(id.task as usize) {
            return false;
        }
        let missing = self.unfinished_producers(id).count() as u32;
        if missing == 0 {
            self.ready.push(Ready::new(id, order));
        } else {
            self.waiting.insert(id, Waiting { missing, order });
        }
        missing > 0
    }

    /// Whether a task reads no chunk that its finishing could release.
    pub fn is_source(&self, id: TaskId) -> bool {
        let mut edges = self.stages[id.stage as usize].inputs.iter().flat_map(|i| &i.edges);
        edges.all(|edges| edges.producers.count(id.task) == 0)
    }

    /// Tells the readers of a task that it has finished.
    pub(super) fn wake_readers(&mut self, finished: &Ready) {
        let mut drawn = SmallVec::<[TaskId; DRAWN_READERS_MAX]>::new();
        for &(stage, at) in &self.stages[finished.id.stage as usize].readers {
            let reader = &self.stages[stage as usize];
            let edges = reader.inputs[at].edges.as_ref().expect("a reader is not a gate");
            let consumers = edges.consumers.of(finished.id.task);
            let draws =
                consumers.len() <= DRAWN_READERS_MAX && self.closed_gates(stage).next().is_none();
            for task in consumers {
                let id = TaskId { stage, task };
                if !reader.entered[task as usize] {
                    drawn.extend(draws.then_some(id));
                } else if let Some(waiting) = self.waiting.get_mut(&id) {
                    waiting.missing -= 1;
                    if waiting.missing == 0 {
                        self.ready.push(Ready::new(id, waiting.order));
                        self.waiting.remove(&id);
                    }
                }
            }
        }
        for id in drawn {
            if self.enter(id, finished.order)
                && !self.stages[id.stage as usize].walked[id.task as usize]
            {
                self.draw_sources(id, finished);
            }
        }
    }

    /// Enters the sources in other stages that a drawn task lacks, which the walk may reach late.
    fn draw_sources(&mut self, id: TaskId, finished: &Ready) {
        let is_free = |id: &TaskId| {
            id.stage != finished.id.stage && self.stages[id.stage as usize].inputs.is_empty()
        };
        let lacking = self.unfinished_producers(id).take(DRAWN_READERS_MAX);
        for source in lacking.filter(is_free).collect::<SmallVec<[_; DRAWN_READERS_MAX]>>() {
            self.enter(source, finished.order);
        }
    }
}
