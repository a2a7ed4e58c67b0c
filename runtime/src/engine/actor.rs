//! The actor that each attempt at a task is: it takes chunk messages, then runs its kernel.

use std::cell::Cell;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use actix::{
    Actor, ActorContext, ActorFutureExt, AsyncContext, Context, Handler, Message, WrapFuture,
};

use super::Seat;
use crate::error::{catch_panic, drop_guarded, pause_after};
use crate::machine::{Admitted, Attempt, Delivery, Outcome, Role};
use crate::{Error, Task};

/// What an actor leaves for its worker.
#[derive(Default)]
pub(super) struct Tally {
    outcome: Cell<Option<Outcome>>,
    actors: Cell<u64>,
    chunk_messages: Cell<u64>,
}

impl Tally {
    /// How many actors started, and how many chunk messages they handled.
    pub fn counts(&self) -> (u64, u64) {
        (self.actors.get(), self.chunk_messages.get())
    }

    /// Takes those of the process that has run the batch.
    pub fn set(&self, (actors, chunk_messages): (u64, u64)) {
        self.actors.set(actors);
        self.chunk_messages.set(chunk_messages);
    }
}

/// A handle on an input chunk, or on all the chunks of an input stage. It never carries bytes.
struct Chunk(Delivery);

impl Message for Chunk {
    type Result = ();
}

struct TaskActor {
    seat: Rc<Seat>,
    role: usize,
    /// Until the last input has come.
    task: Option<Task>,
    inputs_missing: usize,
}

impl Actor for TaskActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        self.seat.tally.actors.update(|n| n + 1);
        self.run_if_ready(context);
    }
}

impl Handler<Chunk> for TaskActor {
    type Result = ();

    fn handle(&mut self, Chunk(delivery): Chunk, context: &mut Context<Self>) {
        self.seat.tally.chunk_messages.update(|n| n + 1);
        self.task.as_mut().expect("no input comes after the last").receive(delivery);
        self.inputs_missing -= 1;
        self.run_if_ready(context);
    }
}

impl TaskActor {
    fn run_if_ready(&mut self, context: &mut Context<Self>) {
        let Some(mut task) = self.task.take_if(|_| self.inputs_missing == 0) else { return };
        let (seat, role) = (self.seat.clone(), self.role);
        let attempt = async move {
            let result = {
                let mut running = seat.roles[role].stage.kernel.run(&mut task);
                // The one place where a kernel's panic is caught: it must not unwind through actix.
                poll_fn(|waker| {
                    let polled = catch_panic(|| Ok(running.as_mut().poll(waker)));
                    polled.unwrap_or_else(|panic| Poll::Ready(Err(panic)))
                })
                .await
            };
            catch_panic(|| Ok(task.conclude(result))).unwrap_or_else(Outcome::Failed)
        };
        context.wait(attempt.into_actor(self).map(|outcome, actor, context| {
            actor.seat.tally.outcome.set(Some(outcome));
            context.stop();
        }));
    }
}

/// Runs one attempt's actor on this thread, from its start to its stop.
pub(super) fn run(seat: &Rc<Seat>, admitted: Admitted) -> Attempt {
    let Admitted { role, task: index, attempt, hiccups, metering, inputs } = admitted;
    let engine = seat.engine();
    let began = engine.traces_tasks().then(|| engine.epoch.elapsed());
    seat.stint.at.set((role, index));
    if hiccups > 0 {
        seat.pause(pause_after(hiccups));
    }
    seat.start_metering(metering);

    if !seat.job.is_aborted() {
        let task = Some(Task::new(seat.clone(), role, index, attempt));
        let actor = TaskActor { seat: seat.clone(), role, task, inputs_missing: inputs.len() };
        let mut life = Context::new().into_future(actor);
        // Held until the actor stops: without an address it could stop with messages unread.
        let address = (!inputs.is_empty()).then(|| life.address());
        if let Some(address) = &address {
            inputs.into_iter().for_each(|delivery| address.do_send(Chunk(delivery)));
        }
        let Role { span, stage, .. } = &*seat.roles[role];
        span.get_or_init(|| seat.job.stage_span(&stage.name)).in_scope(|| seat.drive(&mut life));
        drop_guarded(life);
    }

    let outcome = seat.tally.outcome.take().unwrap_or_else(|| Outcome::Failed(Error::cancelled()));
    seat.stint.tasks_ended.update(|n| n + 1);
    if let Some(began) = began {
        seat.task_ended((role, index, attempt), engine.epoch.elapsed() - began, &outcome);
    }
    Attempt { outcome, touched: seat.end_metering() }
}
