//! A lazy value, and the node of the graph behind it.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use smallvec::SmallVec;
use tidemill_runtime::{Data, Error, Future, Job, Plan, Port, Result, Stage};

use crate::delayed;
use crate::kernel::{Calls, Work};

/// A value that a job will compute. Clones share the work: within one job it is done once.
#[must_use = "a delayed value does nothing until it is computed"]
pub struct Delayed<T> {
    pub(crate) handle: Handle,
    _of: PhantomData<fn() -> T>,
}

/// One output of one node. The type is public only to appear in sealed traits.
#[derive(Clone)]
pub struct Handle {
    pub(crate) node: Arc<Node>,
    /// A call's output port, or a stage's task.
    pub(crate) part: u32,
}

pub(crate) struct Node {
    pub kind: Kind,
    pub inputs: SmallVec<[Handle; 2]>,
    /// Whether it or anything that it reads comes from a stage of another collection.
    pub has_origin: bool,
}

pub(crate) enum Kind {
    Call(Work),
    Future(Job),
    Stage(Box<dyn Origin>),
    /// A call whose options were not valid.
    Invalid(Error),
}

/// A stage of another collection, each of whose tasks sends one value.
pub trait Origin: Send + Sync + 'static {
    /// What it computes, in a word or two.
    fn name(&self) -> String;

    /// As for [`Lazy::declare`](tidemill_runtime::Lazy::declare).
    fn declare(&self, plan: &mut Plan);

    /// Appends the stage, and returns the port that its tasks [send](tidemill_runtime::Task::emit_value) to.
    ///
    /// # Errors
    /// If it cannot be computed as it stands.
    fn lower(&self, plan: &mut Plan) -> Result<Port>;
}

impl Node {
    pub fn new(kind: Kind, inputs: SmallVec<[Handle; 2]>) -> Arc<Self> {
        let has_origin =
            matches!(kind, Kind::Stage(_)) || inputs.iter().any(|input| input.node.has_origin);
        Arc::new(Self { kind, inputs, has_origin })
    }
}

/// Unlinks a long chain one node at a time, instead of by recursion.
impl Drop for Node {
    fn drop(&mut self) {
        let mut orphans = std::mem::take(&mut self.inputs);
        while let Some(handle) = orphans.pop() {
            if let Some(mut node) = Arc::into_inner(handle.node) {
                orphans.append(&mut node.inputs);
            }
        }
    }
}

impl Handle {
    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.node) as usize
    }
}

impl<T> Delayed<T> {
    pub(crate) fn of(node: Arc<Node>, part: u32) -> Self {
        Self { handle: Handle { node, part }, _of: PhantomData }
    }

    /// The values of the first `tasks` tasks of another collection's stage, which must be `T`s.
    pub fn from_origin(origin: impl Origin, tasks: u32) -> Vec<Self> {
        let node = Node::new(Kind::Stage(Box::new(origin)), SmallVec::new());
        (0..tasks).map(|task| Self::of(node.clone(), task)).collect()
    }
}

impl<T: Data> Delayed<T> {
    /// A value that is known already.
    #[track_caller]
    pub fn value(value: T) -> Self {
        delayed(|value: T| value).name("value").call((value,))
    }

    /// The lazy result of a function of this value.
    #[track_caller]
    pub fn map<U: Data>(&self, function: impl Fn(T) -> U + Send + Sync + 'static) -> Delayed<U> {
        delayed(function).call((self,))
    }
}

/// A job that reads this starts when the future has finished, and fails if that fails.
impl<T: Data> From<Future<T>> for Delayed<T> {
    #[track_caller]
    fn from(future: Future<T>) -> Self {
        if future.is_value() {
            return Self::of(Node::new(Kind::Future(future.job().clone()), SmallVec::new()), 0);
        }
        let waiting: Self = delayed(move || future.clone().wait()).name("future").try_call(());
        Self::from_origin(Here(waiting.handle), 1).remove(0)
    }
}

/// A call without inputs that runs in this process, whatever the scheduler.
struct Here(Handle);

impl Origin for Here {
    fn name(&self) -> String {
        "future".into()
    }

    fn declare(&self, _: &mut Plan) {}

    fn lower(&self, plan: &mut Plan) -> Result<Port> {
        let Kind::Call(work) = &self.0.node.kind else { unreachable!("it was made by a call") };
        let calls =
            Calls { first: 0, work: vec![work.clone()], inputs: [[]].into_iter().collect() };
        Ok(plan.add(Stage::new(self.name(), 1, calls).here())?.into())
    }
}

impl<T> Clone for Delayed<T> {
    fn clone(&self) -> Self {
        Self { handle: self.handle.clone(), _of: PhantomData }
    }
}

impl<T> fmt::Display for Delayed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Delayed<{}>(", tidemill_runtime::short_type_name::<T>())?;
        match &self.handle.node.kind {
            Kind::Call(work) => write!(f, "{})", work.describe()),
            Kind::Future(job) => write!(f, "the result of job {})", job.id()),
            Kind::Stage(origin) => write!(f, "`{}`)", origin.name()),
            Kind::Invalid(error) => write!(f, "{error})"),
        }
    }
}

impl<T> fmt::Debug for Delayed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
