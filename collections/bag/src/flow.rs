//! A fused chain of operations, and the stage that runs it.
//!
//! Each link is serializable data and a closure that captures nothing, so a chain can travel.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tidemill_runtime::{
    Demand, Erase, Error, Function, Intake, Kernel, Plan, Port, Portable, Result, Saving, Stage,
    Task, Wiring,
};

/// Why items stop flowing before their end: an error, or `None` if enough have come.
pub struct Stop(pub Option<Error>);

pub type Flowing = Result<(), Stop>;
pub(crate) type Sink<'a, T> = &'a mut dyn FnMut(T) -> Flowing;

impl<E: Into<Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self(Some(error.into()))
    }
}

/// Pushes the items of a task's partition into a sink.
pub(crate) trait Pipe<T>: Send + Sync {
    fn run(&self, task: &Task, sink: Sink<'_, T>) -> Flowing;
}

impl<T, P: Pipe<T> + 'static> Erase<P> for dyn Pipe<T> {
    fn erase(pipe: Arc<P>) -> Arc<Self> {
        pipe
    }
}

/// The data of a link.
pub(crate) trait Context: Serialize + DeserializeOwned + Send + Sync + 'static {}

impl<C: Serialize + DeserializeOwned + Send + Sync + 'static> Context for C {}

#[derive(Serialize, Deserialize)]
#[serde(bound = "C: Context")]
struct Link<C, F>(C, Function<F>);

impl<T, C: Context, F: Fn(&C, &Task, Sink<'_, T>) -> Flowing + Send + Sync> Pipe<T> for Link<C, F> {
    fn run(&self, task: &Task, sink: Sink<'_, T>) -> Flowing {
        (self.1)(&self.0, task, sink)
    }
}

impl<C: Context, F: Fn(&C, &mut Task) -> Flowing + Send + Sync + 'static> Kernel for Link<C, F> {
    async fn run(&self, task: &mut Task) -> Result<()> {
        (self.1)(&self.0, task).or_else(|Stop(error)| error.map_or(Ok(()), Err))
    }
}

/// A stage whose tasks run `body`, which captures nothing.
pub(crate) fn stage<C: Context>(
    name: impl Into<std::borrow::Cow<'static, str>>,
    tasks: u32,
    context: C,
    body: impl Fn(&C, &mut Task) -> Flowing + Send + Sync + 'static,
) -> Stage {
    Stage::new(name, tasks, Link(context, Function::new(body)))
}

/// What a part of a chain adds to its stage.
#[derive(Clone, Default)]
pub(crate) struct Needs {
    names: Vec<&'static str>,
    memory: u64,
    /// Stands for all the users' functions together.
    code: Option<u64>,
    reads_files: bool,
}

impl Needs {
    pub fn named(name: &'static str) -> Self {
        Self { names: vec![name], ..Self::default() }
    }

    pub fn reading_files(self) -> Self {
        Self { reads_files: true, ..self }
    }

    pub fn memory(self, bytes: u64) -> Self {
        Self { memory: self.memory + bytes, ..self }
    }

    pub fn calling(self, code: Option<u64>) -> Self {
        let code = self.code.into_iter().chain(code).reduce(|a, b| a.rotate_left(5) ^ b);
        Self { code, ..self }
    }

    fn and(mut self, later: Self) -> Self {
        self.names.extend(later.names);
        self.memory(later.memory).calling(later.code)
    }

    pub fn demand(&self) -> Demand {
        Demand { bytes: self.memory, unmetered: self.code, ..Demand::default() }
    }
}

pub(crate) struct Flow<T> {
    pipe: Portable<dyn Pipe<T>>,
    pub partitions: u32,
    /// Those of the first link, which are the stage's first.
    pub inputs: Vec<(Port, Wiring)>,
    needs: Needs,
}

impl<T: 'static> Flow<T> {
    pub fn source<C: Context>(
        needs: Needs,
        partitions: u32,
        inputs: Vec<(Port, Wiring)>,
        context: C,
        body: impl Fn(&C, &Task, Sink<'_, T>) -> Flowing + Send + Sync + 'static,
    ) -> Self {
        Self { pipe: Portable::new(Link(context, Function::new(body))), partitions, inputs, needs }
    }

    /// How the partial reductions of its partitions are saved.
    pub fn saving(&self) -> Saving {
        if self.needs.reads_files { Saving::Lasting } else { Saving::IfWorthIt }
    }

    /// Adds a link, which runs the chain so far.
    pub fn then<U: 'static, C: Context, F>(self, needs: Needs, context: C, body: F) -> Flow<U>
    where
        F: Fn(&C, &Task, &dyn Pipe<T>, Sink<'_, U>) -> Flowing + Send + Sync + 'static,
    {
        let context = (context, self.pipe, Function::new(body), PhantomData::<fn() -> U>);
        Flow::source(
            self.needs.and(needs),
            self.partitions,
            self.inputs,
            context,
            |(context, pipe, body, _), task, sink| body(context, task, &**pipe, sink),
        )
    }

    /// The stage whose tasks run `body`, which runs the chain and sends chunks.
    pub fn end<C: Context, F>(self, needs: Needs, context: C, body: F) -> Stage
    where
        F: Fn(&C, &Task, &dyn Pipe<T>) -> Flowing + Send + Sync + 'static,
    {
        let needs = self.needs.and(needs);
        let context = (context, self.pipe, Function::new(body));
        let stage = stage(
            needs.names.join(", "),
            self.partitions,
            context,
            |(context, pipe, body), task| body(context, task, &**pipe),
        );
        let stage =
            self.inputs.into_iter().fold(stage, |stage, (port, wiring)| stage.input(port, wiring));
        stage.demand(needs.demand()).intake(Intake::InTurn)
    }
}

/// The sizes of buffers in one plan, from a thread's share of the limit.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Sizes {
    /// A batch of items, a block of text, or a block of sorted records.
    pub block: usize,
    /// A run of an exchange.
    pub run: usize,
    /// The table that combines by key before a shuffle.
    pub table: usize,
    /// What is sorted in memory at once.
    pub sort: usize,
}

impl Sizes {
    pub fn of(plan: &Plan) -> Self {
        let part = |parts: u64, most: usize| {
            ((plan.share() / parts) as usize).clamp(4 << 10, most).next_power_of_two() / 2
        };
        Self {
            block: part(48, 2 << 20),
            run: part(12, 16 << 20),
            table: part(6, 64 << 20),
            sort: part(2, 4 << 30),
        }
    }
}

/// Yields about every millisecond, with few looks at the clock however quick the items are.
pub struct Pace<'a> {
    task: &'a Task,
    left: u32,
    stride: u32,
    since: Instant,
}

impl<'a> Pace<'a> {
    pub fn new(task: &'a Task) -> Self {
        Self { task, left: 1, stride: 1, since: Instant::now() }
    }

    #[inline]
    pub fn tick(&mut self) -> Result<()> {
        self.left -= 1;
        if self.left == 0 { self.look() } else { Ok(()) }
    }

    #[cold]
    fn look(&mut self) -> Result<()> {
        let before = std::mem::replace(&mut self.since, Instant::now());
        self.stride = if self.since - before < Duration::from_micros(500) {
            (self.stride * 2).min(1024)
        } else {
            1
        };
        self.left = self.stride;
        self.task.yield_now()
    }
}

/// Pushes `items` into `sink`, yielding now and then.
pub(crate) fn pour<T>(
    task: &Task,
    items: impl IntoIterator<Item = T>,
    sink: Sink<'_, T>,
) -> Flowing {
    let mut pace = Pace::new(task);
    items.into_iter().try_for_each(|item| {
        pace.tick()?;
        sink(item)
    })
}
