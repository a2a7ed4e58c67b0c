//! Runs the machine against a seeded world: random graphs, and every order of events.
//!
//! Tasks and the spill thread are played here, one small step at a time. The budget and the store
//! are the real ones, but a chunk only claims to be large.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;
use tidemill_spill::{
    Account, Budget, ChunkId, ChunkRef, Content, Lease, Need, Quota, Store, Value,
};

use super::*;
use crate::group::Group;
use crate::{ErrorKind, Forward, Graph, Intake, Link, Stage, StageId, Wiring};

const MIB: u64 = 1 << 20;
/// Graphs and chunk handles are charged without asking.
const OVERDRAFT_MAX: u64 = MIB / 2;

/// Something that the world may do next.
enum Actor {
    Task(Box<Playing>),
    Spiller { victims: Vec<ChunkRef>, bytes: u64, group: Option<GroupId> },
    Release(Option<Garbage>, Option<Box<Flow>>),
}

struct Playing {
    start: Start,
    lease: Lease,
    ended: Attempts,
    blocked: bool,
    refused: bool,
}

struct World {
    random: Rng,
    machine: Machine,
    budget: Budget,
    store: Store,
    now_ns: u64,
    step_ns_max: u64,
    accounts: BTreeMap<JobId, Account>,
    graphs: BTreeMap<JobId, Graph>,
    actors: Vec<Actor>,
    asking: BTreeMap<Ticket, Box<Playing>>,
    /// Tasks whose outputs were committed.
    done: BTreeSet<(JobId, u32, u32)>,
    ended: BTreeMap<JobId, Option<ErrorKind>>,
    /// Whether tasks fail, grow, block and are cancelled.
    unruly: bool,
    peak: u64,
    recalls: u64,
    starts: Vec<(JobId, u32, u32)>,
}

fn stage(tasks: u32, output_bytes: u64) -> Stage {
    Stage::new("stage", tasks, Forward).memory(output_bytes)
}

fn random_graph(random: &mut Rng) -> Graph {
    let mut graph = Graph::new();
    for id in 0..random.u32(1..7) {
        let earlier = (id > 0 && random.u8(..4) > 0).then(|| StageId(random.u32(..id)));
        let read = earlier.map_or(0, |id| graph.stage(id).tasks);
        let (tasks, wiring) = match random.u8(..3) {
            0 if earlier.is_some() => (read, Wiring::SAME),
            1 if earlier.is_some() => (read.div_ceil(3), Wiring::Row(Link::Groups(3))),
            _ => (random.u32(..25), Wiring::All),
        };
        let output_bytes_max = if random.u8(..3) == 0 { 2048 } else { 4 * MIB };
        let mut next = stage(tasks, random.u64(..output_bytes_max))
            .replayable(random.bool())
            .intake(if random.bool() { Intake::Together } else { Intake::InTurn });
        next.demand.retries = 3;
        next.inputs.extend(earlier.map(|id| (id.into(), wiring)));
        if random.bool() {
            let other = random.u32(..=id);
            let lists = (0..tasks).map(|task| {
                let among = if other == id { task } else { graph.stage(StageId(other)).tasks };
                (0..random.u32(..3).min(among)).map(|_| random.u32(..among)).collect::<Vec<_>>()
            });
            next = next.input(StageId(other), Wiring::Row(Link::Lists(Arc::new(lists.collect()))));
        }
        let id = graph.add(next).unwrap();
        if random.u8(..4) == 0 {
            graph.keep(id);
        }
    }
    graph
}

impl World {
    fn new(seed: u64, threads: usize, capacity: u64) -> Self {
        Self {
            random: Rng::with_seed(seed),
            machine: Machine::new(threads),
            budget: Budget::new(capacity),
            store: Store::new(None, None),
            now_ns: 0,
            step_ns_max: if seed.is_multiple_of(2) { 2_000 } else { 500_000 },
            recalls: 0,
            accounts: BTreeMap::new(),
            graphs: BTreeMap::new(),
            actors: Vec::new(),
            asking: BTreeMap::new(),
            done: BTreeSet::new(),
            ended: BTreeMap::new(),
            unruly: false,
            peak: 0,
            starts: Vec::new(),
        }
    }

    fn submit(&mut self, graph: Graph, standing: Standing) -> JobId {
        let job = JobId(self.accounts.len() as u64);
        let account = self
            .budget
            .account_under(job.0, standing.group.as_ref().map(|group| group.quota.clone()));
        let flow = Flow::prepare(graph.clone(), &account).unwrap();
        self.accounts.insert(job, account);
        self.graphs.insert(job, graph);
        self.step(Event::Submitted { job, flow, standing });
        job
    }

    fn step(&mut self, event: Event) {
        self.now_ns += self.random.u64(..self.step_ns_max);
        let (capacity, free) = (self.budget.capacity(), self.budget.free());
        let mut out = Vec::new();
        self.machine.step(Reading { now_ns: self.now_ns, capacity, free }, event, &mut out);
        out.into_iter().for_each(|instruction| self.obey(instruction));
        self.peak = self.peak.max(self.budget.leased());
        assert!(self.peak <= capacity + OVERDRAFT_MAX, "over the budget");
        for quota in self.accounts.values().filter_map(Account::quota) {
            assert!(quota.free() >= -(OVERDRAFT_MAX as i64), "over a group's limit");
        }
        let working = |(_, task): &(_, &Running)| {
            let stopping = self.machine.jobs[&task.job].failure.is_some();
            task.state == Activity::Working && !task.on_caller && !stopping
        };
        assert!(self.machine.running.iter().filter(working).count() <= self.machine.threads);
    }

    fn obey(&mut self, instruction: Instruction) {
        match instruction {
            Instruction::Start(start) => {
                for task in &start.tasks {
                    let stage = start.roles[task.role].id;
                    self.check_inputs(start.job, stage, task);
                    self.starts.push((start.job, stage.0, task.task));
                }
                let lease = self.accounts[&start.job].charge("task", start.bytes);
                let task = Playing {
                    start,
                    lease,
                    ended: Attempts::new(),
                    blocked: false,
                    refused: false,
                };
                self.actors.push(Actor::Task(Box::new(task)));
            }
            Instruction::Grant { ticket, job, bytes } => {
                let mut task = self.asking.remove(&ticket).unwrap();
                task.lease.absorb(self.accounts[&job].charge("task", bytes));
                self.actors.push(Actor::Task(task));
            }
            Instruction::Reply(ticket, reply) => {
                let mut task = self.asking.remove(&ticket).unwrap();
                task.refused = matches!(reply, Reply::Refused(_));
                self.actors.push(Actor::Task(task));
            }
            Instruction::Spill { bytes, need, group } => {
                let name = |quota: Option<&Arc<Quota>>| quota.map(|quota| quota.name().to_owned());
                let own = name(group.as_ref().map(|group| &group.quota));
                let is_meant =
                    |chunk: &ChunkRef| own.is_none() || name(chunk.account().quota()) == own;
                let mut victims: Vec<_> = self.store.victims(need).filter(is_meant).collect();
                victims.reverse();
                self.actors.push(Actor::Spiller {
                    victims,
                    bytes,
                    group: group.map(|group| group.id),
                });
            }
            Instruction::Release { garbage, report: true, .. } => {
                self.actors.push(Actor::Release(Some(garbage), None));
            }
            Instruction::Release { .. } | Instruction::Abort(_) => {}
            Instruction::Ended { job, flow, failure } => {
                if failure.is_none() {
                    for (port, outputs) in self.graphs[&job].kept.iter().zip(flow.results()) {
                        let senders = outputs.chunks().iter().map(|chunk| chunk.id().task);
                        assert!(senders.eq(0..self.graphs[&job].stage(port.stage).tasks));
                    }
                }
                assert!(self.ended.insert(job, failure.map(|e| e.kind())).is_none());
                self.actors.push(Actor::Release(None, Some(flow)));
            }
        }
    }

    /// A task gets exactly the chunks that its wiring names, in order, and all are committed ones.
    fn check_inputs(&self, job: JobId, stage: StageId, task: &Admitted) {
        let graph = &self.graphs[&job];
        let node = &graph.nodes[stage.index()];
        for (at, ((port, _), edges)) in node.stage.inputs.iter().zip(&node.edges).enumerate() {
            let expected: Vec<u32> = match edges {
                Some(edges) => edges.producers.of(task.task).collect(),
                None => (0..graph.stage(port.stage).tasks).collect(),
            };
            let chunks = task.inputs.iter().flat_map(|delivery| match delivery {
                Delivery::One { input, chunk } if *input == at => std::slice::from_ref(chunk),
                Delivery::All { input, outputs } if *input == at => outputs.chunks(),
                _ => &[],
            });
            let got: Vec<_> = chunks.map(|chunk| (chunk.id().stage, chunk.id().task)).collect();
            assert!(got.iter().all(|&(stage, task)| self.done.contains(&(job, stage, task))));
            assert!(got.into_iter().eq(expected.into_iter().map(|task| (port.stage.0, task))));
        }
    }

    /// Lets the first task of a batch do one thing.
    fn play(&mut self, mut batch: Box<Playing>) {
        let (ticket, task) = (batch.start.ticket, &batch.start.tasks[0]);
        let roll = if self.unruly { self.random.u8(..20) } else { u8::MAX };
        let need = if self.unruly && task.task % 7 == 3 { self.budget.capacity() / 2 } else { 0 };
        let event = if std::mem::take(&mut batch.blocked) {
            Event::Unblocked { ticket }
        } else if batch.refused {
            return self.end_task(batch, Outcome::Refused { bytes: need });
        } else if batch.lease.bytes() < need {
            Event::Grow { ticket, bytes: need - batch.lease.bytes() }
        } else if roll < 3 {
            Event::Yielded { ticket }
        } else if roll == 3 {
            batch.blocked = true;
            self.actors.push(Actor::Task(batch));
            return self.step(Event::Blocked { ticket, on_job: false });
        } else if roll == 4 && task.attempt < 2 {
            return self.end_task(batch, Outcome::Failed(Error::invalid("flaky")));
        } else if roll == 5 && batch.start.tasks.len() > 1 {
            self.recalls += 1;
            batch.start.tasks.truncate(1);
            let attempts = std::mem::take(&mut batch.ended);
            self.actors.push(Actor::Task(batch));
            return self.step(Event::Recalled { ticket, attempts });
        } else {
            let (job, role) = (batch.start.job, &batch.start.roles[task.role]);
            let id = ChunkId { stage: role.id.0, task: task.task, ..ChunkId::default() };
            let bytes = role.stage.demand.bytes;
            batch.lease.shrink_to(batch.lease.bytes() - bytes);
            let lease = self.accounts[&job].charge("output", bytes);
            let value = Value { value: Box::new(()), encoder: Some(|_, _| Ok(())), lease };
            let need: Need = role.needs[0];
            let sent = smallvec::smallvec![(0, self.store.insert(id, Content::Value(value), need))];
            let first = self.done.insert((job, id.stage, id.task));
            assert!(first || role.stage.replayable, "a task was committed twice");
            return self.end_task(batch, Outcome::Done { sent, continuation: None });
        };
        self.asking.insert(ticket, batch);
        self.step(event);
    }

    fn end_task(&mut self, mut batch: Box<Playing>, outcome: Outcome) {
        batch.start.tasks.remove(0);
        let goes_on = matches!(outcome, Outcome::Done { .. }) && !batch.start.tasks.is_empty();
        batch.ended.push(Attempt { outcome, touched: Default::default() });
        if goes_on {
            return self.actors.push(Actor::Task(batch));
        }
        let (ticket, attempts) = (batch.start.ticket, std::mem::take(&mut batch.ended));
        drop(batch);
        self.step(Event::Finished { ticket, attempts });
    }

    /// Lets one actor take one step, or time pass if there is none.
    fn advance(&mut self) {
        if self.actors.is_empty() || self.random.u8(..30) == 0 {
            return self.step(Event::Tick);
        }
        let at = self.random.usize(..self.actors.len());
        match self.actors.swap_remove(at) {
            Actor::Task(task) => self.play(task),
            Actor::Release(garbage, flow) => {
                drop((garbage, flow));
                self.step(Event::Released);
            }
            Actor::Spiller { mut victims, bytes, group } => {
                match victims.pop().filter(|_| bytes > 0) {
                    Some(chunk) => {
                        let bytes = bytes.saturating_sub(self.store.spill(&chunk).unwrap());
                        self.actors.push(Actor::Spiller { victims, bytes, group });
                        self.step(Event::Freed);
                    }
                    None => {
                        drop(victims);
                        self.step(Event::SpillEnded { dry: bytes > 0, failure: None, group });
                    }
                }
            }
        }
    }

    fn run(&mut self) {
        for _ in 0..1_000_000 {
            if self.ended.len() == self.accounts.len() && self.actors.is_empty() {
                assert_eq!((self.budget.leased(), self.store.usage().bytes), (0, 0), "a leak");
                return;
            }
            self.advance();
        }
        panic!("the machine hangs");
    }
}

fn group(id: GroupId, weight: u32, memory_limit: u64) -> Arc<Group> {
    Arc::new(Group::new(id, weight, Quota::new(id.to_string(), memory_limit, u64::MAX), usize::MAX))
}

fn unruly_world(seed: u64) -> World {
    let mut random = Rng::with_seed(seed);
    let mut world = World::new(seed, random.usize(1..5), random.u64(26..80) * MIB);
    world.unruly = true;
    let mut cancelled = None;
    // A task may grow to half of the budget, and still has to fit beside its inputs.
    let groups = [
        None,
        Some(group(1, 1, u64::MAX)),
        Some(group(2, 3, (world.budget.capacity() / 2 + MIB).max(26 * MIB))),
    ];
    for _ in 0..random.u8(1..5) {
        let group = groups[random.usize(..3)].clone();
        let standing = Standing {
            lane: 0,
            priority: random.i32(0..2),
            depth: 0,
            on_caller: random.u8(..5) == 0,
            group,
        };
        let job = world.submit(random_graph(&mut random), standing);
        (0..random.u8(..40)).for_each(|_| world.advance());
        if cancelled.is_none() && random.u8(..5) == 0 {
            world.step(Event::Cancelled { job, cause: Error::cancelled() });
            cancelled = Some(job);
        }
    }
    world.run();
    for (&job, failure) in world.ended.iter().filter(|&(&job, _)| Some(job) != cancelled) {
        assert_eq!(*failure, None, "seed {seed}");
        for (stage, needed) in (0..).zip(world.graphs[&job].needed()) {
            for task in 0..world.graphs[&job].stage(StageId(stage)).tasks {
                let needed = needed.as_ref().is_none_or(|set| set.contains(task as usize));
                assert_eq!(world.done.contains(&(job, stage, task)), needed, "seed {seed}");
            }
        }
    }
    world
}

#[test]
fn random_jobs_finish_inside_the_budget_whatever_the_order_of_events() {
    let (mut spilled, mut replays, mut retries, mut recalls) = (0, 0, 0, 0);
    for seed in 0..4000 {
        let world = unruly_world(seed);
        spilled += world.store.usage().written_bytes;
        replays += world.machine.counts.replays;
        retries += world.machine.counts.retries;
        recalls += world.recalls;
    }
    assert!(spilled > 0 && replays > 0 && retries > 0 && recalls > 0);
}

#[test]
fn a_seed_repeats() {
    (0..20).for_each(|seed| assert_eq!(unruly_world(seed).starts, unruly_world(seed).starts));
}

/// Appends a tree that folds the chunks of `input` into one.
fn fold(graph: &mut Graph, mut input: StageId) {
    while let tasks @ 2.. = graph.stage(input).tasks {
        let level = stage(tasks.div_ceil(4), 4096).input(input, Wiring::Row(Link::Groups(4)));
        input = graph.add(level).unwrap();
    }
    graph.keep(input);
}

#[test]
fn two_reductions_of_one_scan_hold_no_more_as_the_scan_grows() {
    let peak = |tasks| {
        let mut graph = Graph::new();
        let [scan, other] = [(); 2].map(|()| graph.add(stage(tasks, MIB)).unwrap());
        let first = graph.add(stage(tasks, 4096).input(scan, Wiring::SAME)).unwrap();
        let second = stage(tasks, 4096).input(scan, Wiring::SAME).input(other, Wiring::SAME);
        let second = graph.add(second).unwrap();
        fold(&mut graph, first);
        fold(&mut graph, second);
        let mut world = World::new(1, 2, 1 << 40);
        world.submit(graph, Standing::default());
        world.run();
        world.peak
    };
    assert!(peak(100) < 16 * MIB && peak(5000) < 16 * MIB);
}

fn graph(tasks: u32) -> Graph {
    let mut graph = Graph::new();
    graph.add(stage(tasks, 0)).unwrap();
    graph
}

#[test]
fn groups_share_the_permits_by_weight_however_many_jobs_they_have() {
    for (weight, expected) in [(1, 45..=55), (3, 70..=80)] {
        let (mut world, many) = (World::new(1, 2, 64 * MIB), group(1, 1, u64::MAX));
        for _ in 0..100 {
            world.submit(graph(500), Standing { group: Some(many.clone()), ..Standing::default() });
        }
        (0..2000).for_each(|_| world.advance());
        let lone = world.submit(
            graph(50_000),
            Standing { group: Some(group(2, weight, u64::MAX)), ..Standing::default() },
        );
        let worked_ns =
            |world: &World| world.machine.jobs.values().map(|job| job.worked_ns).sum::<u64>();
        let before = worked_ns(&world);
        (0..8000).for_each(|_| world.advance());
        let percent = 100 * world.machine.jobs[&lone].worked_ns / (worked_ns(&world) - before);
        assert!(expected.contains(&percent), "{percent}% at a weight of {weight}");
    }
}

#[test]
fn a_new_job_passes_a_long_one() {
    let mut world = World::new(1, 2, 64 * MIB);
    world.submit(graph(2000), Standing::default());
    (0..500).for_each(|_| world.advance());
    let before = world.starts.len();
    let small = world.submit(graph(3), Standing::default());
    world.run();
    assert!(world.starts[before..before + 3].iter().all(|&(job, ..)| job == small));
}
