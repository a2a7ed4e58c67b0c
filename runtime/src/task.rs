//! What a kernel is given: its inputs, its memory and its output ports.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use smallvec::SmallVec;
use tidemill_spill::{Buffer, Bytes, ChunkId, ChunkRef, Content, Lease, Need, Pinned};

use crate::checkpoint::{self, Saver};
use crate::engine::Seat;
use crate::job::JobCell;
use crate::machine::{Delivery, Flow, Outcome, Role, Sent};
use crate::{Activity, Error, ErrorKind, Graph, JobId, Outputs, Result};

/// One attempt at one task.
///
/// Memory comes from what the task was admitted with. Asking for more waits for spilling at most,
/// never for another task. If it is refused, pass the error on: the task is run again with more.
pub struct Task {
    seat: Rc<Seat>,
    index: u32,
    attempt: u8,
    inputs: SmallVec<[Received; 2]>,
    /// Its stage's place among the seat's roles.
    role: usize,
    /// The allowance's size, drawn or not.
    allowed: Cell<u64>,
    /// The size that the allowance was last refused.
    refused: Cell<Option<u64>>,
    outbox: RefCell<Outbox>,
}

enum Received {
    Each(SmallVec<[ChunkRef; 2]>),
    All(Outputs),
}

#[derive(Default)]
struct Outbox {
    sent: Sent,
    /// Outputs that come after those, and whose memory is still the task's own. If the task is
    /// refused more, it writes these to disk and uses their memory again.
    held: SmallVec<[(ChunkId, Content); 1]>,
    sequences: SmallVec<[u32; 4]>,
    continuation: Option<Box<Flow>>,
    saver: Option<Box<Saver>>,
}

fn fetching<T>(chunk: &ChunkRef, pin: impl FnOnce() -> T) -> T {
    if chunk.is_resident() { pin() } else { Activity::Transfer.time(pin) }
}

impl Task {
    pub(crate) fn new(seat: Rc<Seat>, role: usize, index: u32, attempt: u8) -> Self {
        let saver = seat.roles[role].keys.as_ref().and_then(|keys| {
            seat.writes.take();
            Saver::new(seat.job.journal()?, keys, index)
        });
        Self {
            inputs: (0..seat.roles[role].inputs).map(|_| Received::Each(SmallVec::new())).collect(),
            allowed: seat.allowance.spare().into(),
            seat,
            role,
            index,
            attempt,
            refused: None.into(),
            outbox: RefCell::new(Outbox { saver, ..Outbox::default() }),
        }
    }

    /// The task's place in its stage.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// How many attempts came before this one.
    pub fn attempt(&self) -> u8 {
        self.attempt
    }

    /// The job that the task belongs to.
    pub fn job(&self) -> JobId {
        self.seat.job.id
    }

    /// How many output ports the stage has.
    pub fn ports(&self) -> u32 {
        self.role().stage.ports
    }

    /// The chunks of one input: by producer, in the wiring's order, and then as each sent them.
    pub fn input(&self, input: usize) -> &[ChunkRef] {
        match &self.inputs[input] {
            Received::Each(chunks) => chunks,
            Received::All(outputs) => outputs.chunks(),
        }
    }

    /// Takes the handles of one input out of the task.
    pub fn take_input(&mut self, input: usize) -> impl Iterator<Item = ChunkRef> + use<> {
        match std::mem::replace(&mut self.inputs[input], Received::Each(SmallVec::new())) {
            Received::Each(chunks) => chunks.into_iter(),
            Received::All(outputs) => SmallVec::from_vec(outputs.into_chunks()).into_iter(),
        }
    }

    /// An input that is wired to [all](crate::Wiring::All) of a stage.
    ///
    /// # Panics
    /// If it is wired otherwise.
    pub fn whole_input(&self, input: usize) -> &Outputs {
        match &self.inputs[input] {
            Received::All(outputs) => outputs,
            Received::Each(_) => panic!("input {input} is not wired to a whole stage"),
        }
    }

    /// Stops the task if its job was cancelled, and lets jobs with a better claim go first. It costs
    /// a look at the clock, so call it at least every few milliseconds.
    ///
    /// # Errors
    /// [`ErrorKind::Cancelled`], which the kernel should pass on.
    pub fn yield_now(&self) -> Result<()> {
        self.seat.take_turns()
    }

    /// The most that any task could lease.
    pub fn capacity(&self) -> u64 {
        let own = || self.seat.job.account.capacity();
        self.seat.uplink.as_ref().and_then(|uplink| uplink.capacity()).unwrap_or_else(own)
    }

    /// Leases memory for the kernel's own use.
    ///
    /// # Errors
    /// [`ErrorKind::Memory`] if it is refused, and [`ErrorKind::Spill`] if the disk is why.
    pub fn lease(&self, name: &'static str, bytes: u64) -> Result<Lease> {
        self.try_lease(name, bytes)?.ok_or_else(|| {
            self.refused.set(Some(self.drawn().saturating_add(bytes)));
            Error::new(ErrorKind::Memory, format_args!("`{name}` was refused {}", Bytes(bytes)))
        })
    }

    /// Like [`lease`](Self::lease), for a kernel that can do without: a refusal is `None`.
    ///
    /// # Errors
    /// [`ErrorKind::Spill`] if room could be made but for the disk.
    pub fn try_lease(&self, name: &'static str, bytes: u64) -> Result<Option<Lease>> {
        loop {
            let lacking = match self.seat.allowance.draw(name, bytes) {
                Ok(lease) => {
                    self.seat.metered_bytes.update(|most| most.max(self.drawn()));
                    return Ok(Some(lease));
                }
                Err(lacking) => lacking,
            };
            match self.seat.grow(lacking) {
                Ok(lease) => {
                    self.allowed.update(|allowed| allowed + lacking);
                    self.seat.allowance.add(lease);
                    self.publish();
                }
                Err(Some(cause)) if cause.kind() == ErrorKind::Spill => return Err(cause),
                Err(_) if self.spill_held()? => {}
                Err(_) => return Ok(None),
            }
        }
    }

    /// Leases memory that exists already, such as a value that a function has returned. It is never
    /// refused: if it overdraws the budget, no task starts until spilling has made up for it.
    pub fn charge(&self, name: &'static str, bytes: u64) -> Lease {
        self.seat.allowance.draw(name, bytes).unwrap_or_else(|lacking| {
            self.seat.overdrew.set(true);
            self.seat.charged_bytes.update(|most| most.max(lacking));
            self.allowed.update(|allowed| allowed + lacking);
            self.seat.allowance.add(self.seat.allowance.account().charge(name, lacking));
            self.seat.allowance.draw(name, bytes).expect("what was lacking has been added")
        })
    }

    /// A buffer of `len` bytes, which may hold old data.
    ///
    /// # Errors
    /// As for [`lease`](Self::lease).
    pub fn buffer(&self, name: &'static str, len: usize) -> Result<Buffer> {
        Ok(Buffer::new(self.lease(name, Buffer::footprint(len))?, len)?)
    }

    /// Holds a chunk still for reading, and maps it if it is on disk.
    ///
    /// # Errors
    /// As for [`lease`](Self::lease), and [`ErrorKind::Spill`] if the chunk is damaged.
    pub fn pin(&self, chunk: &ChunkRef) -> Result<Pinned> {
        fetching(chunk, || chunk.pin(|bytes| self.lease("mapped chunk", bytes)))
    }

    /// Like [`pin`](Self::pin), for a part of a chunk of raw bytes.
    ///
    /// # Errors
    /// As for [`pin`](Self::pin).
    pub fn pin_range(&self, chunk: &ChunkRef, range: Range<usize>) -> Result<Pinned> {
        fetching(chunk, || chunk.pin_range(range, |bytes| self.lease("mapped chunk", bytes)))
    }

    /// Sends a chunk to a port. Its readers see it once this attempt has succeeded.
    ///
    /// # Panics
    /// If the stage has no such port.
    pub fn emit(&self, port: u32, content: Content) {
        let id = self.next_id(port);
        match &self.seat.uplink {
            Some(uplink) => uplink.send(port, &ChunkRef::new(id, content)),
            None => self.outbox.borrow_mut().held.push((id, content)),
        }
    }

    /// Makes a chunk for the task's own later use, which may be spilled meanwhile.
    ///
    /// # Errors
    /// [`ErrorKind::Spill`] if it has to go to disk at once, and cannot.
    pub fn stash(&self, content: Content) -> Result<ChunkRef> {
        let id = ChunkId { stage: self.role().id.0, task: self.index, port: u32::MAX, sequence: 0 };
        let store = &self.seat.engine().store;
        // The chunk takes its memory with it, so the task has to get as much again.
        // No one would spill it in a worker process.
        let is_watched = self.seat.uplink.is_none();
        Ok(match is_watched.then(|| self.seat.grow(content.lease().bytes())) {
            Some(Ok(lease)) => {
                self.seat.allowance.add(lease);
                store.insert(id, content, Need::Later)
            }
            _ => {
                let chunk = ChunkRef::new(id, content);
                Activity::Spill.time(|| store.spill(&chunk))?;
                chunk
            }
        })
    }

    /// Sends a chunk that exists already to a port.
    ///
    /// # Panics
    /// If the stage has no such port.
    pub fn forward(&self, port: u32, chunk: ChunkRef) {
        self.next_id(port);
        if let Some(uplink) = &self.seat.uplink {
            return uplink.send(port, &chunk);
        }
        self.publish();
        self.outbox.borrow_mut().sent.push((port, chunk));
    }

    /// Keeps this attempt out of the checkpoint, since its result depends on more than its fingerprint says.
    pub fn leave_unsaved(&self) {
        self.seat.uplink.iter().for_each(|uplink| uplink.is_unsaved.set(true));
        self.outbox.borrow_mut().saver = None;
    }

    /// Gives the graph that a [continuation](Graph::continuation) goes on with. Chunks of this
    /// task's inputs enter it as [given](Graph::given) stages.
    ///
    /// # Errors
    /// If the graph waits for another job, or has a task that cannot fit in memory.
    pub fn continue_with(&self, mut graph: Graph) -> Result<()> {
        if graph.awaited().next().is_some() {
            return Err(Error::invalid("a continuation cannot wait for another job"));
        }
        self.cell().post.address(&mut graph, self.cell())?;
        checkpoint::resume(&mut graph, self)?;
        self.outbox.borrow_mut().continuation =
            Some(Flow::prepare(graph, self.seat.allowance.account())?);
        Ok(())
    }

    pub(crate) fn cell(&self) -> &JobCell {
        &self.seat.job
    }

    /// A number that this task has in every run of its job, if a checkpoint knows it.
    pub(crate) fn lasting_id(&self) -> Option<u128> {
        let saver = &self.outbox.borrow().saver;
        saver.as_ref().and_then(|saver| crate::fingerprint::of(&(saver.folder().name(), saver.key)))
    }

    pub(crate) fn is_once(&self) -> bool {
        self.role().stage.demand_of(self.index).once
    }

    fn drawn(&self) -> u64 {
        self.allowed.get().saturating_sub(self.seat.allowance.spare())
    }

    fn next_id(&self, port: u32) -> ChunkId {
        assert!(port < self.ports(), "the stage has no port {port}");
        let sequences = &mut self.outbox.borrow_mut().sequences;
        sequences.resize(sequences.len().max(port as usize + 1), 0);
        sequences[port as usize] += 1;
        let sequence = sequences[port as usize] - 1;
        ChunkId { stage: self.role().id.0, task: self.index, port, sequence }
    }

    /// Hands the held outputs, and their memory, to the store.
    fn publish(&self) {
        let Outbox { sent, held, saver, .. } = &mut *self.outbox.borrow_mut();
        for (id, content) in held.drain(..) {
            self.allowed.update(|allowed| allowed.saturating_sub(content.lease().bytes()));
            let need = self.role().needs[id.port as usize];
            sent.push((id.port, self.seat.engine().store.insert(id, content, need)));
        }
        saver.iter_mut().for_each(|saver| saver.sent(sent));
    }

    /// Writes the held outputs to disk. Returns whether there were any.
    fn spill_held(&self) -> Result<bool> {
        let held = std::mem::take(&mut self.outbox.borrow_mut().held);
        let any = !held.is_empty();
        for (id, content) in held {
            if content.can_spill() {
                let (chunk, Outbox { sent, saver, .. }) =
                    (ChunkRef::new(id, content), &mut *self.outbox.borrow_mut());
                sent.push((id.port, chunk.clone()));
                saver.iter_mut().for_each(|saver| saver.sent(sent));
                Activity::Spill.time(|| self.seat.engine().store.spill(&chunk))?;
            } else {
                self.outbox.borrow_mut().held.push((id, content));
                self.publish();
            }
        }
        Ok(any)
    }

    fn role(&self) -> &Role {
        &self.seat.roles[self.role]
    }

    pub(crate) fn receive(&mut self, delivery: Delivery) {
        match delivery {
            Delivery::All { input, outputs } => self.inputs[input] = Received::All(outputs),
            Delivery::One { input, chunk } => match &mut self.inputs[input] {
                Received::Each(chunks) => chunks.push(chunk),
                Received::All(_) => unreachable!("an input is wired one way"),
            },
        }
    }

    /// Ends the attempt. Its outputs are dropped unless it succeeded.
    pub(crate) fn conclude(self, result: Result<()>) -> Outcome {
        match (result, self.refused.get()) {
            (Ok(()), _) => {
                self.publish();
                let Outbox { sent, continuation, saver, .. } = self.outbox.take();
                match saver.map_or(Ok(()), |saver| saver.finish(&sent, self.seat.writes.take())) {
                    Ok(()) => Outcome::Done { sent, continuation },
                    Err(error) => Outcome::Failed(error),
                }
            }
            (Err(error), Some(bytes)) if error.kind() == ErrorKind::Memory => {
                Outcome::Refused { bytes }
            }
            (Err(error), _) => Outcome::Failed(error),
        }
    }
}
