//! Drives the queries of one job. They are one future, which a planner task polls between rounds:
//! whatever it waits for becomes the stages of the next.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures::channel::oneshot;
use futures::future::{BoxFuture, FutureExt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidemill_runtime::{
    Demand, Error, Intake, Kernel, Local, Outputs, Plan, Port, Result, Stage, Task, Wiring,
};

use super::flow::{self, Flow};
use super::store::{Layout, Stored};
use super::{Engine, Sizes};
use crate::DataFrame;
use crate::fault::{Fault, Res};

/// What the tasks of one flow sent.
pub struct Ran {
    pub notes: Vec<Vec<u8>>,
    pub data: Outputs,
    pub marks: Outputs,
}

type Ask = (Flow, oneshot::Sender<Res<Ran>>);

/// The flows that wait for the next round.
#[derive(Default)]
pub struct Rounds(Mutex<Vec<Ask>>);

impl Rounds {
    pub fn run(&self, flow: Flow) -> impl Future<Output = Res<Ran>> + use<> {
        let (reply, answer) = oneshot::channel();
        self.0.lock().push((flow, reply));
        answer.map(|answer| answer.expect("every flow is answered"))
    }
}

/// What is done with a frame.
pub trait Goal: Send + Sync + 'static {
    /// The frame, if it has to be planned.
    fn frame(&self) -> Option<&DataFrame>;

    /// Checks what can be checked before the job starts.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Does the work. If any goal of the job has to be planned again, this is dropped and called again.
    fn reach<'a>(&'a self, engine: &'a Engine) -> BoxFuture<'a, Res<Stored>>;

    /// Hears that the job is about to be planned again, and may fail it instead.
    fn replan(&self, _why: Option<&Error>) -> Result<()> {
        Ok(())
    }

    /// Makes its work last, once every goal has been reached.
    fn commit(&self) -> Result<()> {
        Ok(())
    }
}

/// Another collection's stage that sends a table's partitions. It runs once for a job, in the
/// graph that the job starts with, so that it shares its work with the job's other values.
pub trait Pour: Send + Sync {
    fn declare(&self, plan: &mut Plan);

    fn lower(&self, plan: &mut Plan) -> Result<Port>;
}

/// Where a goal's rows will be.
#[derive(Clone)]
pub struct Computed {
    pub port: Port,
    layout: Arc<Mutex<Option<Layout>>>,
}

/// The same for the same work.
pub type Key = (usize, &'static str);

/// The goals of a plan.
#[derive(Default)]
struct Notes {
    pending: Vec<(Key, Arc<dyn Goal>)>,
    lowered: Vec<(Key, Arc<dyn Goal>, Computed)>,
}

fn pours(goal: &dyn Goal) -> impl Iterator<Item = &Arc<dyn crate::io::Scan>> {
    goal.frame().into_iter().flat_map(DataFrame::scans).filter(|scan| scan.pour().is_some())
}

impl Computed {
    pub fn declare(plan: &mut Plan, key: Key, goal: Arc<dyn Goal>) {
        let Notes { pending, lowered } = plan.notes();
        if pending.iter().all(|(k, _)| *k != key) && lowered.iter().all(|(k, ..)| *k != key) {
            pours(&*goal).filter_map(|scan| scan.pour()).for_each(|pour| pour.declare(plan));
            plan.notes::<Notes>().pending.push((key, goal));
        }
    }

    /// Lowers this goal, and with it all that have been declared.
    pub fn lower(plan: &mut Plan, key: Key, goal: Arc<dyn Goal>) -> Result<Self> {
        Self::declare(plan, key, goal.clone());
        // A frame may be made of a bag that is made of another frame, which has to come first.
        let mut poured = Vec::new();
        let is_lowered =
            |plan: &mut Plan| plan.notes::<Notes>().lowered.iter().any(|(k, ..)| *k == key);
        if !is_lowered(plan) {
            for scan in pours(&*goal) {
                poured.push((scan.clone(), scan.pour().expect("it has one").lower(plan)?));
            }
            let is_poured =
                |scan: &Arc<_>| poured.iter().any(|(known, _)| Arc::ptr_eq(known, scan));
            let pending = std::mem::take(&mut plan.notes::<Notes>().pending);
            let (now, later): (Vec<_>, _) =
                pending.into_iter().partition(|(_, goal)| pours(&**goal).all(is_poured));
            plan.notes::<Notes>().pending = later;
            let goals: Vec<_> = now.iter().map(|(_, goal)| goal.clone()).collect();
            goals.iter().try_for_each(|goal| goal.check())?;
            if plan.is_remote() {
                goals
                    .iter()
                    .filter_map(|goal| goal.frame())
                    .try_for_each(DataFrame::check_sendable)?;
            }
            let computed = Driver::start(plan, goals, poured)?;
            let lowered = now.into_iter().zip(computed).map(|((key, goal), at)| (key, goal, at));
            plan.notes::<Notes>().lowered.extend(lowered);
        }
        let found = plan.notes::<Notes>().lowered.iter().find(|(k, ..)| *k == key);
        Ok(found.expect("it was just lowered").2.clone())
    }

    /// How the port's chunks make a table. It is known once they exist.
    pub fn layout(&self) -> Layout {
        self.layout.lock().clone().expect("the goal has been reached")
    }
}

/// Hands a round's outputs to the queries that wait for them.
type Deliver = Box<dyn FnOnce(&Task, &mut dyn Iterator<Item = Outputs>) -> Result<()> + Send>;

struct Driver {
    work: BoxFuture<'static, Result<Vec<Outputs>>>,
    rounds: Arc<Rounds>,
    deliveries: Vec<Deliver>,
    successor: Box<dyn Fn() -> Plan + Send>,
    sizes: Sizes,
    goals: u32,
}

async fn reach(engine: &Engine, goals: &[Arc<dyn Goal>]) -> Result<Vec<Stored>> {
    loop {
        engine.plan(goals.iter().filter_map(|goal| goal.frame()))?;
        match futures::future::try_join_all(goals.iter().map(|goal| goal.reach(engine))).await {
            Err(Fault::Replan(why)) => {
                tracing::debug!(?why, "planning again");
                goals.iter().try_for_each(|goal| goal.replan(why.as_ref()))?;
            }
            reached => {
                let stored = reached?;
                return goals.iter().try_for_each(|goal| goal.commit()).map(|()| stored);
            }
        }
    }
}

fn read_notes(task: &Task, notes: Outputs) -> Result<Vec<Vec<u8>>> {
    let pin = |chunk: &tidemill_runtime::spill::ChunkRef| {
        Ok(chunk.pin(|bytes| Ok::<_, Error>(task.charge("notes", bytes)))?.bytes().to_vec())
    };
    notes.chunks().iter().map(pin).collect()
}

impl Driver {
    fn start(
        plan: &mut Plan,
        goals: Vec<Arc<dyn Goal>>,
        poured: Vec<(Arc<dyn crate::io::Scan>, Port)>,
    ) -> Result<Vec<Computed>> {
        let (sizes, rounds) = (Sizes::of(plan), Arc::<Rounds>::default());
        let layouts: Vec<Arc<Mutex<_>>> = goals.iter().map(|_| Arc::default()).collect();
        let (engine, count) = (Arc::new(Engine::new(rounds.clone(), sizes)), goals.len() as u32);
        let work = {
            let (engine, layouts) = (engine.clone(), layouts.clone());
            async move {
                let keep = |(stored, slot): (Stored, Arc<Mutex<_>>)| {
                    let (layout, outputs) = stored.gathered();
                    *slot.lock() = Some(layout);
                    outputs
                };
                Ok(reach(&engine, &goals).await?.into_iter().zip(layouts).map(keep).collect())
            }
        };
        let successor = Box::new(plan.successor());
        let mut driver = Self {
            work: work.boxed(),
            rounds,
            deliveries: Vec::new(),
            successor,
            sizes,
            goals: count,
        };
        let ports = if poured.is_empty() {
            driver.advance(plan)?
        } else {
            let (scans, ports): (Vec<_>, _) = poured.into_iter().unzip();
            driver.deliveries.push(Box::new(move |_, outputs| {
                scans.into_iter().zip(outputs).for_each(|(scan, sent)| engine.poured(scan, sent));
                Ok(())
            }));
            driver.resume_after(plan, ports)?
        };
        Ok(ports.into_iter().zip(layouts).map(|(port, layout)| Computed { port, layout }).collect())
    }

    /// Adds the next round to `plan`, or else the results. Returns a port for each goal.
    fn advance(mut self, plan: &mut Plan) -> Result<Vec<Port>> {
        let mut ports = Vec::new();
        while ports.is_empty() {
            if let Poll::Ready(done) = crate::plan::with_stack(|| {
                self.work.poll_unpin(&mut Context::from_waker(Waker::noop()))
            }) {
                return Ok(done?.into_iter().map(|sent| plan.given("result", sent)).collect());
            }
            let mut groups: Vec<Vec<Ask>> = Vec::new();
            let asked = std::mem::take(&mut *self.rounds.0.lock());
            for ask in asked.into_iter().filter(|(_, reply)| !reply.is_canceled()) {
                let fits = |group: &&mut Vec<Ask>| {
                    ask.0.can_join(group.iter().map(|(flow, _)| flow), self.sizes)
                };
                match groups.iter_mut().find(fits) {
                    Some(group) => group.push(ask),
                    None => groups.push(vec![ask]),
                }
            }
            groups.into_iter().for_each(|group| ports.extend(self.add(plan, group)));
        }
        self.resume_after(plan, ports)
    }

    fn add(&mut self, plan: &mut Plan, group: Vec<Ask>) -> Vec<Port> {
        let (flows, replies): (Vec<_>, Vec<_>) = group.into_iter().unzip();
        let flow::Added { source, ports } = match flow::add(plan, flows, self.sizes) {
            Ok(added) => added,
            Err(fault) => {
                replies.into_iter().for_each(|reply| drop(reply.send(Err(fault.clone()))));
                return Vec::new();
            }
        };
        let (began, name) =
            (std::time::Instant::now(), plan.stage(ports[0].stage).name().to_owned());
        self.deliveries.push(Box::new(move |task, outputs| {
            tracing::debug!(stage = name, elapsed = ?began.elapsed(), "round ended");
            let mut next = || outputs.next().expect("each port is an input");
            let review = source.review(read_notes(task, next())?);
            for reply in replies {
                let ran = Ran { notes: read_notes(task, next())?, data: next(), marks: next() };
                drop(reply.send(review.clone().map(|()| ran)));
            }
            Ok(())
        }));
        ports
    }

    fn resume_after(self, plan: &mut Plan, ports: Vec<Port>) -> Result<Vec<Port>> {
        let (goals, inputs) = (self.goals, ports.len());
        let stage = Stage::new("plan the rest", 1, Planner(Local(Mutex::new(Some(self))), inputs));
        let stage = ports.into_iter().fold(stage, |stage, port| stage.input(port, Wiring::All));
        let demand = Demand { once: true, ..Demand::default() };
        let rest = plan.continuation(stage.intake(Intake::Handles).demand(demand), 1, goals)?;
        Ok((0..goals).map(|goal| rest.port(goal)).collect())
    }
}

#[derive(Serialize, Deserialize)]
struct Planner(Local<Mutex<Option<Driver>>>, usize);

impl Kernel for Planner {
    async fn run(&self, task: &mut Task) -> Result<()> {
        let driver = self.0.lock().take();
        let mut driver = driver.ok_or_else(|| Error::invalid("a query's graph runs only once"))?;
        let mut outputs = (0..self.1).map(|input| task.whole_input(input).clone());
        for deliver in std::mem::take(&mut driver.deliveries) {
            deliver(task, &mut outputs)?;
        }
        let mut plan = (driver.successor)();
        for port in driver.advance(&mut plan)? {
            plan.keep(port);
        }
        task.continue_with(plan.into_graph())
    }

    fn describe(&self, _: u32) -> Option<String> {
        Some("the query".into())
    }
}
