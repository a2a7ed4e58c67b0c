//! The lazy bag, and the sharing of one that several operations read.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use foldhash::HashMap;
use tidemill_delayed::{Delayed, Origin};
use tidemill_runtime::spill::Bytes;
use tidemill_runtime::{Data, Error, Plan, Port, Result, short_type_name};

use crate::batches;
use crate::flow::Flow;

/// Chains are built, run and dropped by recursion.
const OPERATIONS_MAX: u32 = 400;

/// A lazy sequence of values, in partitions. Clones share the work: within one job it is done once.
///
/// Items keep their order, except where an operation says that they do not. Computing a bag gives
/// all of them in a `Vec`.
#[must_use = "a bag does nothing until it is computed"]
pub struct Bag<T>(Arc<Node<T>>);

type Declare = dyn Fn(&mut Plan) + Send + Sync;
type Lower<R> = dyn Fn(&mut Plan) -> Result<R> + Send + Sync;

struct Node<T> {
    facts: Facts,
    declare: Box<Declare>,
    lower: Box<Lower<Flow<T>>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Facts {
    pub name: &'static str,
    pub partitions: u32,
    /// About how large its source is, if that is known.
    pub source_bytes: Option<u64>,
    /// How many operations lie between it and its source.
    pub depth: u32,
}

impl Facts {
    pub fn source(name: &'static str, partitions: u32, source_bytes: Option<u64>) -> Self {
        Self { name, partitions, source_bytes, depth: 0 }
    }

    pub fn then(self, name: &'static str) -> Self {
        Self { name, depth: self.depth + 1, ..self }
    }
}

/// What a plan knows of each bag, by its address.
#[derive(Default)]
struct Notes(HashMap<usize, Note>);

struct Note {
    _alive: Box<dyn Any>,
    readers: u32,
    stored: Option<Port>,
}

fn note<'a, N: ?Sized + 'static>(plan: &'a mut Plan, node: &Arc<N>) -> &'a mut Note {
    let note = plan.notes::<Notes>().0.entry(Arc::as_ptr(node).cast::<()>() as usize);
    note.or_insert_with(|| Note { _alive: Box::new(node.clone()), readers: 0, stored: None })
}

#[derive(Clone)]
pub(crate) struct SharedStage(Arc<dyn Origin>);

impl SharedStage {
    pub fn declare(&self, plan: &mut Plan) {
        note(plan, &self.0).readers += 1;
        if note(plan, &self.0).readers == 1 {
            self.0.declare(plan);
        }
    }

    pub fn port(&self, plan: &mut Plan) -> Result<Port> {
        let port = note(plan, &self.0).stored.map_or_else(|| self.0.lower(plan), Ok)?;
        note(plan, &self.0).stored = Some(port);
        Ok(port)
    }
}

impl<T: Data> Bag<T> {
    pub(crate) fn new(
        facts: Facts,
        declare: impl Fn(&mut Plan) + Send + Sync + 'static,
        lower: impl Fn(&mut Plan) -> Result<Flow<T>> + Send + Sync + 'static,
    ) -> Self {
        if facts.depth > OPERATIONS_MAX {
            let message = format!(
                "a bag can have {OPERATIONS_MAX} operations in a row; persist it now and then"
            );
            return Self::invalid(facts, Error::invalid(message));
        }
        Self(Arc::new(Node { facts, declare: Box::new(declare), lower: Box::new(lower) }))
    }

    /// A bag that gives `error` when it is lowered, before any task starts.
    pub(crate) fn invalid(facts: Facts, error: Error) -> Self {
        Self::new(Facts { depth: 0, ..facts }, |_| {}, move |_| Err(error.clone()))
    }

    /// A bag that is made of this one's flow.
    pub(crate) fn derive<U: Data>(
        &self,
        facts: Facts,
        lower: impl Fn(&mut Plan, Flow<T>) -> Result<Flow<U>> + Send + Sync + 'static,
    ) -> Bag<U> {
        let (declared, lowered) = (self.clone(), self.clone());
        Bag::new(
            facts,
            move |plan| declared.add_reader(plan),
            move |plan| {
                let flow = lowered.flow(plan)?;
                lower(plan, flow)
            },
        )
    }

    /// The values of the first `tasks` tasks of the stage that `lower` makes of this bag.
    pub(crate) fn values<R>(
        &self,
        name: &'static str,
        tasks: u32,
        lower: impl Fn(&mut Plan, &Self) -> Result<Port> + Send + Sync + 'static,
    ) -> Vec<Delayed<R>> {
        Delayed::from_origin(Reading { name, bag: self.clone(), lower: Box::new(lower) }, tasks)
    }

    /// The stage that `lower` makes of this bag, once for each plan however many read it.
    pub(crate) fn shared_stage(
        &self,
        lower: impl Fn(&mut Plan, &Self) -> Result<Port> + Send + Sync + 'static,
    ) -> SharedStage {
        SharedStage(Arc::new(Reading { name: "", bag: self.clone(), lower: Box::new(lower) }))
    }

    /// How many partitions it has. Each is one task.
    pub fn partitions(&self) -> usize {
        self.0.facts.partitions as usize
    }

    pub(crate) fn facts(&self) -> Facts {
        self.0.facts
    }

    fn note<'a>(&self, plan: &'a mut Plan) -> &'a mut Note {
        note(plan, &self.0)
    }

    pub(crate) fn add_reader(&self, plan: &mut Plan) {
        self.note(plan).readers += 1;
        if self.note(plan).readers == 1 {
            (self.0.declare)(plan);
        }
    }

    /// The chain that gives the items. If several read them, it runs once and they read its batches;
    /// but a source is simply read again.
    pub(crate) fn flow(&self, plan: &mut Plan) -> Result<Flow<T>> {
        if self.note(plan).readers > 1 && self.0.facts.depth > 0 {
            let port = self.stored(plan)?;
            return Ok(batches::read(plan, port));
        }
        (self.0.lower)(plan)
    }

    /// The stage whose tasks send the items in batches.
    pub(crate) fn stored(&self, plan: &mut Plan) -> Result<Port> {
        if let Some(port) = self.note(plan).stored {
            return Ok(port);
        }
        let flow = (self.0.lower)(plan)?;
        let port = batches::store(plan, flow)?;
        self.note(plan).stored = Some(port);
        Ok(port)
    }
}

type LowerReading<T> = dyn Fn(&mut Plan, &Bag<T>) -> Result<Port> + Send + Sync;

/// A stage that turns a bag into delayed values.
struct Reading<T> {
    name: &'static str,
    bag: Bag<T>,
    lower: Box<LowerReading<T>>,
}

impl<T: Data> Origin for Reading<T> {
    fn name(&self) -> String {
        self.name.into()
    }

    fn declare(&self, plan: &mut Plan) {
        self.bag.add_reader(plan);
    }

    fn lower(&self, plan: &mut Plan) -> Result<Port> {
        (self.lower)(plan, &self.bag)
    }
}

impl<T> Clone for Bag<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> fmt::Display for Bag<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Facts { name, partitions, source_bytes, .. } = self.0.facts;
        let plural = if partitions == 1 { "" } else { "s" };
        write!(f, "Bag<{}>(`{name}`, {partitions} partition{plural}", short_type_name::<T>())?;
        source_bytes.map_or(Ok(()), |bytes| write!(f, ", from about {}", Bytes(bytes)))?;
        f.write_str(")")
    }
}

impl<T> fmt::Debug for Bag<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
