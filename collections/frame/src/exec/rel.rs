//! A relation that has not run yet: sources, and the steps that their batches stream through.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tidemill_runtime::spill::{ChunkRef, Content, Lease, codec};
use tidemill_runtime::{Erase, Outputs, Plan, Port, Portable, Task, fingerprint};

use super::Sizes;
use super::filter::Test;
use super::store::Stored;
use crate::fault::Res;
use crate::io::Scan;

/// Where batches go.
pub type Out<'a> = &'a mut dyn FnMut(RecordBatch) -> Res;

/// Reads a task's partitions, one after the other.
pub type Reader<'a> = Box<dyn FnMut(usize, Out<'_>) -> Res + 'a>;

/// The chunks of an earlier round. Sources and steps know them by their id alone, and get them from
/// their task, so that a finished stage holds on to none.
#[derive(Clone)]
pub struct Input {
    pub id: u64,
    pub outputs: Outputs,
}

impl Input {
    /// Chunks that a checkpoint knows get the same id in every run, since it is part of their readers' keys.
    pub fn new(outputs: Outputs) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let keys = outputs.chunks().iter().map(ChunkRef::key).collect::<Option<Vec<_>>>();
        let id = keys.and_then(|keys| fingerprint::of(&keys));
        Self { id: id.map_or_else(|| NEXT.fetch_add(1, Relaxed), |id| id as u64), outputs }
    }
}

/// What a source or a step has of its task.
#[derive(Clone, Copy)]
pub struct Cx<'a> {
    pub task: &'a Task,
    pub sizes: Sizes,
    /// The first that the task reads.
    pub first_partition: usize,
    pub(super) inputs: &'a [u64],
    /// The first of its ports: for notes, for data and for marks.
    pub(super) port: u32,
}

impl<'a> Cx<'a> {
    pub fn chunks(&self, input: u64) -> &'a [ChunkRef] {
        self.task.input(self.inputs.binary_search(&input).expect("the input was wired"))
    }

    /// The chunks that one of the source's [feeds](Source::feeds) has for this task.
    pub fn fed(&self, feed: usize) -> &'a [ChunkRef] {
        self.task.input(self.inputs.len() + feed)
    }

    /// Tells the planner something.
    pub fn note(&self, note: &impl Serialize) -> Res {
        self.send_to(self.port, &codec::encode(note)?)
    }

    pub fn data_port(&self) -> u32 {
        self.port + 1
    }

    pub fn send(&self, bytes: &[u8]) -> Res {
        self.send_to(self.data_port(), bytes)
    }

    pub fn send_marks(&self, bytes: &[u8]) -> Res {
        self.send_to(self.port + 2, bytes)
    }

    fn send_to(&self, port: u32, bytes: &[u8]) -> Res {
        let mut buffer = self.task.buffer("chunk", bytes.len())?;
        buffer.copy_from_slice(bytes);
        self.task.emit(port, Content::Bytes(buffer));
        Ok(())
    }

    pub fn lease(&self, name: &'static str, bytes: usize) -> Res<Lease> {
        Ok(self.task.lease(name, bytes as u64)?)
    }

    /// Grows `lease` to at least `bytes`.
    pub fn cover(&self, lease: &mut Lease, bytes: usize) -> Res {
        if let lacking @ 1.. = (bytes as u64).saturating_sub(lease.bytes()) {
            lease.absorb(self.task.lease(lease.name(), lacking + lease.bytes() / 16)?);
        }
        Ok(())
    }
}

/// Batches, in partitions that can be read in any order.
pub trait Source: Send + Sync {
    fn name(&self) -> String;

    fn partitions(&self) -> usize;

    /// About how many bytes reading a partition goes through.
    fn weight(&self, partition: usize) -> u64;

    /// What a task leases to read. If it turns out to need more, it asks.
    fn memory(&self, sizes: Sizes) -> usize;

    fn read(&self, cx: Cx<'_>, partition: usize, out: Out<'_>) -> Res;

    /// For a source that can go on from one partition to the next with less work.
    fn reader<'a>(&'a self, cx: Cx<'a>) -> Res<Reader<'a>> {
        Ok(Box::new(move |partition, out| self.read(cx, partition, out)))
    }

    /// Whether it sends chunks itself, as the last step of a pipe does, and so has no steps.
    fn sends(&self) -> bool {
        false
    }

    /// Stages of another collection, whose tasks each make a partition.
    fn feeds(&self, _plan: &mut Plan) -> Res<Vec<Port>> {
        Ok(Vec::new())
    }

    /// The file that a partition is of, if it can [tell](Self::fingerprint) its files apart.
    fn file(&self, _partition: usize) -> Option<usize> {
        None
    }

    /// A fingerprint of all that decides the rows of a partition, and of no other file.
    fn fingerprint(&self, _partition: usize) -> Option<u128> {
        None
    }

    /// Whether what it gave for a partition depended on how other tasks fared.
    fn was_abandoned(&self, _partition: usize) -> bool {
        false
    }

    /// Gets the tasks' notes, in order, before any of their rows are used.
    fn review(&self, _notes: Vec<Vec<u8>>) -> Res {
        Ok(())
    }
}

/// One link of a pipe. The last one sends chunks instead of passing batches on.
pub trait Step: Send + Sync {
    fn name(&self) -> &str;

    /// What its operator leases, beside a batch or two.
    fn memory(&self, _sizes: Sizes) -> usize {
        0
    }

    /// Whether it passes on partial results instead of rows.
    fn reduces(&self) -> bool {
        false
    }

    /// Identifies a function of the user's that it calls.
    fn unmetered(&self) -> Option<u64> {
        None
    }

    fn start<'a>(&'a self, cx: Cx<'a>) -> Res<Box<dyn Operator + 'a>>;
}

impl<S: Step + 'static> Erase<S> for dyn Step {
    fn erase(step: Arc<S>) -> Arc<Self> {
        step
    }
}

impl<S: Source + 'static> Erase<S> for dyn Source {
    fn erase(source: Arc<S>) -> Arc<Self> {
        source
    }
}

/// A step at work in one task.
pub trait Operator {
    fn push(&mut self, batch: RecordBatch, out: Out<'_>) -> Res;

    fn end_partition(&mut self, _partition: usize, _out: Out<'_>) -> Res {
        Ok(())
    }

    fn finish(&mut self, _out: Out<'_>) -> Res {
        Ok(())
    }
}

impl<F: FnMut(RecordBatch, Out<'_>) -> Res> Operator for F {
    fn push(&mut self, batch: RecordBatch, out: Out<'_>) -> Res {
        self(batch, out)
    }
}

/// A stage that takes the data of a pipe's tasks as they come.
pub trait Tail: Send + Sync {
    fn add(&self, plan: &mut Plan, data: Port) -> Res<Port>;
}

/// Some columns of the rows of a table that pass some tests.
#[derive(Clone)]
pub struct Reading {
    pub scan: Arc<dyn Scan>,
    /// The table's schema when the query was planned.
    pub schema: SchemaRef,
    pub columns: Vec<usize>,
    pub tests: Vec<Test>,
}

#[derive(Clone)]
pub enum Origin {
    /// It gets its source late, since the pipes of one round share the scan of a table.
    Table(Reading),
    Source(Portable<dyn Source>),
}

#[derive(Clone)]
pub struct Pipe {
    pub origin: Origin,
    pub partitions: Range<usize>,
    pub steps: Vec<Portable<dyn Step>>,
    pub inputs: Vec<Input>,
}

impl Pipe {
    pub fn weight(&self, partition: usize) -> u64 {
        match &self.origin {
            Origin::Table(reading) => reading.scan.weight(partition),
            Origin::Source(source) => source.weight(partition),
        }
    }
}

#[derive(Clone)]
pub struct Rel {
    pub schema: SchemaRef,
    pub pipes: Vec<Pipe>,
    /// What it reads, if it does nothing else.
    pub stored: Option<Stored>,
    /// Whether it is costly or wrong to run it twice.
    pub once: bool,
    /// The size of the tables that its joins hold.
    pub broadcast: usize,
    /// A column without nulls that is known to rise from row to row.
    pub rising: Option<usize>,
}

impl Rel {
    pub fn new(
        schema: SchemaRef,
        source: impl Source + Serialize + DeserializeOwned + 'static,
        inputs: Vec<Input>,
    ) -> Self {
        let partitions = 0..source.partitions();
        let origin = Origin::Source(Portable::new(source));
        Self::of(schema, vec![Pipe { origin, partitions, steps: Vec::new(), inputs }])
    }

    pub fn of(schema: SchemaRef, pipes: Vec<Pipe>) -> Self {
        Self { schema, pipes, stored: None, once: false, broadcast: 0, rising: None }
    }

    /// The rows of each in turn.
    pub fn union(schema: SchemaRef, parts: impl IntoIterator<Item = Self>) -> Self {
        parts.into_iter().fold(Self::of(schema, Vec::new()), |mut all, part| {
            all.pipes.extend(part.pipes);
            Self { once: all.once || part.once, broadcast: all.broadcast + part.broadcast, ..all }
        })
    }

    pub fn then(
        mut self,
        schema: SchemaRef,
        step: impl Step + Serialize + DeserializeOwned + 'static,
    ) -> Self {
        let step = Portable::<dyn Step>::new(step);
        self.pipes.iter_mut().for_each(|pipe| pipe.steps.push(step.clone()));
        Self { schema, stored: None, rising: None, ..self }
    }

    pub fn end(self, step: impl Step + Serialize + DeserializeOwned + 'static) -> Self {
        let schema = self.schema.clone();
        self.then(schema, step)
    }

    /// Wires chunks that its steps read.
    pub fn reading(mut self, inputs: &[Input]) -> Self {
        self.pipes.iter_mut().for_each(|pipe| pipe.inputs.extend_from_slice(inputs));
        self
    }

    /// Takes off the first partitions: one at least, and more while they weigh under `weight`.
    pub fn take_front(&mut self, weight: u64) -> Option<Self> {
        self.stored = None;
        self.pipes.retain(|pipe| !pipe.partitions.is_empty());
        let pipe = self.pipes.first_mut()?;
        let (mut front, mut sum) = (pipe.clone(), 0);
        front.partitions.end = front.partitions.start;
        while let Some(partition) = pipe.partitions.next() {
            front.partitions.end += 1;
            sum += pipe.weight(partition);
            if sum >= weight {
                break;
            }
        }
        Some(Self { once: self.once, ..Self::of(self.schema.clone(), vec![front]) })
    }
}
