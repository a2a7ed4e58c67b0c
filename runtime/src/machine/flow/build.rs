//! Makes a flow of a graph, and splices in the graphs that its planners continue with.

use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use foldhash::HashMap;
use smallvec::SmallVec;
use tidemill_spill::{Account, Need};

use super::{Flow, Input, PortFlow, Slot, StageFlow};
use crate::graph::{Edges, Given, Node};
use crate::machine::pressure::{largest_task, too_large};
use crate::machine::protocol::{Garbage, Role};
use crate::machine::walk::TaskId;
use crate::{Error, Graph, Outputs, Port, Result, StageId, Wiring};

impl Flow {
    /// Prepares a graph all of whose given stages have their chunks, and leases its memory.
    ///
    /// Fails if some task is sure not to fit in the budget.
    pub fn prepare(graph: Graph, account: &Account) -> Result<Box<Self>> {
        Self::check(&graph, account)?;
        let lease = account.charge("graph", graph.footprint());
        let mut flow = Self::new(graph);
        flow.leases.push(lease);
        Ok(flow)
    }

    pub fn check(graph: &Graph, account: &Account) -> Result<()> {
        let (capacity, footprint) = (account.capacity(), graph.footprint());
        let is_here = |node: &&Node| node.sending.as_ref().is_none_or(|own| !own.is_away);
        if let Some((what, bytes)) = largest_task(graph.nodes.iter().filter(is_here))
            && bytes > capacity
        {
            return Err(too_large(&what(), bytes, capacity));
        }
        if footprint > capacity {
            return Err(too_large("the graph itself", footprint, capacity));
        }
        Ok(())
    }

    fn new(graph: Graph) -> Box<Self> {
        let (ends, needed) = (graph.ends(), graph.needed());
        let mut stages: Vec<StageFlow> = Vec::with_capacity(graph.nodes.len());
        let (mut given, mut restored) = (Vec::new(), Vec::new());
        for ((id, node), needed) in (0..).zip(graph.nodes).zip(needed) {
            let (stage, is_given) = (node.stage, node.given.is_some());
            let mut done = FixedBitSet::with_capacity(stage.tasks as usize);
            match (node.given, needed) {
                (Some(Given::Now(outputs)), _) => {
                    done.insert_range(..);
                    given.push((id, outputs));
                }
                (Some(Given::Later(..)), _) => unreachable!("awaited jobs have finished"),
                (None, Some(needed)) => done.extend(needed.zeroes()),
                (None, None) => {}
            }
            let needed = done.count_zeroes(..) as u32;
            done.extend(node.restored.iter().map(|(task, _)| *task as usize));
            let ports = stage.inputs.iter().map(|(port, _)| port);
            let inputs = ports.zip(node.edges).map(|(port, edges)| Input {
                stage: port.stage.0,
                port: port.index as usize,
                edges,
            });
            stages.push(StageFlow {
                inputs: inputs.collect(),
                readers: SmallVec::new(),
                ports: (0..stage.ports).map(|_| PortFlow::default()).collect(),
                continues: stage.continues.map(|stage| stage.0),
                planner: None,
                is_given,
                needed,
                restored: node.restored.len() as u32,
                remaining: done.count_zeroes(..) as u32,
                swept: false,
                walked: done.clone(),
                entered: done.clone(),
                done,
                role: Arc::new(Role {
                    id: StageId(id),
                    stage,
                    inputs: 0,
                    needs: SmallVec::new(),
                    span: Default::default(),
                    keys: node.keys,
                    sending: node.sending,
                }),
            });
            restored.extend(
                node.restored.into_iter().map(|(task, sent)| (TaskId { stage: id, task }, sent)),
            );
        }
        let mut flow = Box::new(Self {
            tasks_total: stages.iter().map(|stage| u64::from(stage.remaining)).sum(),
            stages,
            kept: graph.kept,
            stack: Vec::new(),
            ready: BinaryHeap::new(),
            waiting: HashMap::default(),
            next_order: 0,
            cheap: VecDeque::new(),
            replays: HashMap::default(),
            tasks_done: 0,
            is_prelude: graph.is_prelude,
            leases: SmallVec::new(),
        });
        flow.connect();
        for (stage, outputs) in given {
            flow.give(stage, outputs);
        }
        for (id, sent) in restored {
            flow.hold(id, &sent);
            flow.stages[id.stage as usize].gather(id.task, sent, &mut Garbage::default());
        }
        for stage in flow.stages.iter_mut().filter(|stage| stage.remaining == 0) {
            stage.close_ports();
        }
        flow.start_walk(&ends);
        flow
    }

    /// Tells each stage who reads it.
    fn connect(&mut self) {
        for reader in 0..self.stages.len() {
            for at in 0..self.stages[reader].inputs.len() {
                let Input { stage, port, ref edges } = self.stages[reader].inputs[at];
                if edges.is_some() {
                    self.stages[stage as usize].readers.push((reader as u32, at));
                } else if self.stages[reader].remaining > 0 {
                    self.stages[stage as usize].ports[port].takers += 1;
                }
            }
        }
        for port in &self.kept {
            self.stages[port.stage.index()].ports[port.index as usize].takers += 1;
        }
        for (id, stage) in (0..).zip(&mut self.stages) {
            stage.cast(id);
        }
    }

    fn give(&mut self, stage: u32, outputs: Outputs) {
        if !self.stages[stage as usize].readers.is_empty() {
            for task in 0..outputs.tasks() {
                let sent = outputs.of_task(task).iter().map(|chunk| (0, chunk.clone())).collect();
                self.hold(TaskId { stage, task }, &sent);
            }
        }
        let port = &mut self.stages[stage as usize].ports[0];
        port.whole = (port.takers > 0).then_some(outputs);
    }

    /// Checks that `more` is what the stage `planner` has to continue with, if anything.
    pub fn check_continuation(&self, planner: u32, more: Option<&Flow>) -> Result<()> {
        let (stand_in, more) = match (self.stages[planner as usize].continues, more) {
            (None, None) => return Ok(()),
            (Some(stand_in), Some(more)) => (&self.role(stand_in).stage, more),
            (Some(_), None) => return Err(Error::invalid("it did not continue with a graph")),
            (None, Some(_)) => return Err(Error::invalid("it is not a continuation")),
        };
        let fits = |port: &Port| more.role(port.stage.0).stage.tasks == stand_in.tasks;
        if more.kept.len() == stand_in.ports as usize && more.kept.iter().all(fits) {
            return Ok(());
        }
        Err(Error::invalid(format_args!(
            "its graph must keep {} results of {} tasks each",
            stand_in.ports, stand_in.tasks
        )))
    }

    /// Appends the stages of `more`, and feeds its results to the stand-in of `planner`.
    pub fn splice(&mut self, planner: u32, mut more: Flow) {
        let offset = self.stages.len() as u32;
        let stand_in = self.stages[planner as usize].continues.expect("checked") as usize;
        self.tasks_total += more.tasks_total;
        self.leases.append(&mut more.leases);
        self.stack.splice(..0, more.stack.into_iter().map(|frame| frame.shifted(offset)));
        for mut stage in more.stages {
            stage.inputs.iter_mut().for_each(|input| input.stage += offset);
            stage.readers.iter_mut().for_each(|(reader, _)| *reader += offset);
            stage.continues = stage.continues.map(|stage| stage + offset);
            stage.planner = Some(planner);
            self.stages.push(stage);
        }

        let tasks = self.role(stand_in as u32).stage.tasks;
        let edges = Edges::resolve(&Wiring::SAME, tasks, tasks).expect("equal sizes");
        for (at, kept) in more.kept.into_iter().enumerate() {
            let (stage, port) = (kept.stage.0 + offset, kept.index as usize);
            self.stages[stand_in].inputs.insert(at, Input { stage, port, edges: edges.clone() });
            let unread = self.stages[stand_in].done.clone();
            let producer = &mut self.stages[stage as usize];
            producer.readers.push((stand_in as u32, at));
            let port = &mut producer.ports[port];
            port.takers -= 1;
            // Tasks that were given or restored have their chunks already.
            let sent =
                port.whole.clone().unwrap_or_else(|| Outputs::new(tasks, port.gathering.clone()));
            for task in unread.zeroes().filter(|&task| producer.done[task]) {
                let chunks = Some(sent.of_task(task as u32).into());
                port.slots.entry(task as u32).or_insert(Slot { chunks, readers: 0 }).readers += 1;
            }
            port.gathering.retain(|_| port.takers > 0);
            port.whole.take_if(|_| port.takers == 0);
        }
        for id in (offset..self.stages.len() as u32).chain([stand_in as u32]) {
            self.stages[id as usize].cast(id);
        }
    }
}

impl StageFlow {
    /// Works out the stage's role from who reads it.
    fn cast(&mut self, id: u32) {
        let need = |port: &PortFlow| if port.takers > 0 { Need::Later } else { Need::Soon };
        let needs = self.ports.iter().map(need).collect();
        let (id, inputs) = (StageId(id), self.inputs.len());
        let role = Arc::get_mut(&mut self.role).expect("no task of the stage has started");
        (role.id, role.inputs, role.needs) = (id, inputs, needs);
    }
}
