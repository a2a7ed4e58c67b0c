//! Finds the saved tasks that a graph needs, verifies them, and puts them in it as finished.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fixedbitset::FixedBitSet;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidemill_spill::checkpoint::Restored;

use super::{Keys, StageKeys};
use crate::{Demand, Graph, Kernel, Local, Result, Runtime, Saving, Stage, Task};

/// About how much one task verifies, counting this much for each entry.
const VERIFIED_BYTES: u64 = 32 << 20;
const ENTRY_BYTES: u64 = 16 << 10;

#[derive(Serialize, Deserialize)]
struct Resume(Local<Mutex<Option<Graph>>>);

/// A job with a checkpoint starts with this one task, so that submitting it waits for no disk. The
/// task's continuation takes the place of its graph.
pub(crate) fn resuming(graph: Graph) -> Graph {
    let kernel = Resume(Local(Mutex::new(Some(graph))));
    let stage = Stage::new("open the checkpoint", 1, kernel).here();
    let mut first = Graph::new();
    first.is_prelude = true;
    first.add(stage.demand(Demand { once: true, ..Demand::default() })).expect("it reads nothing");
    first
}

impl Kernel for Resume {
    async fn run(&self, task: &mut Task) -> Result<()> {
        let graph = self.0.lock().take();
        task.continue_with(graph.expect("it runs once"))
    }
}

struct Candidates {
    found: Vec<(Restored, AtomicBool)>,
    tasks: Vec<Range<usize>>,
}

#[derive(Serialize, Deserialize)]
struct Verify(Local<Arc<Candidates>>);

impl Kernel for Verify {
    async fn run(&self, task: &mut Task) -> Result<()> {
        for (restored, is_whole) in &self.0.found[self.0.tasks[task.index() as usize].clone()] {
            let verify = || restored.verify(&|| task.yield_now().is_ok());
            is_whole.store(crate::Activity::Read.time(verify), Relaxed);
            task.yield_now()?;
        }
        Ok(())
    }
}

/// Whether each is whole. That is a job of its own, so that all the threads take part.
fn verify(found: Vec<Restored>, task: &Task) -> Result<Arc<Candidates>> {
    let (mut tasks, mut bytes) = (Vec::<Range<usize>>::new(), VERIFIED_BYTES);
    for (at, restored) in found.iter().enumerate() {
        if bytes >= VERIFIED_BYTES {
            tasks.push(at..at);
            bytes = 0;
        }
        bytes += restored.bytes() + ENTRY_BYTES;
        tasks.last_mut().expect("there is one").end += 1;
    }
    let (count, found) = (tasks.len() as u32, found.into_iter().map(|own| (own, false.into())));
    let (candidates, mut graph) =
        (Arc::new(Candidates { found: found.collect(), tasks }), Graph::new());
    let stage = Stage::new("verify the checkpoint", count, Verify(Local(candidates.clone())));
    graph.add(stage.memory(Restored::VERIFYING_BYTES))?;
    Runtime::of_job(task.cell())?.here().with_checkpoint(false).start(graph).wait()?;
    Ok(candidates)
}

/// Readies a graph that `task` continues with.
pub(crate) fn resume(graph: &mut Graph, task: &Task) -> Result<()> {
    let job = task.cell();
    let (Some(run), Some(journal)) = (&job.engine.run, job.journal()) else { return Ok(()) };
    let folder = journal.open(run, graph);
    graph.charge(graph.stages().map(|stage| u64::from(stage.tasks) * Keys::TASK_BYTES).sum());
    let keys = Arc::new(Keys::of(graph, folder, task)?);
    journal.keys.lock().push(keys.clone());
    for (id, node) in graph.nodes.iter_mut().enumerate() {
        let keys = node.keys.insert(StageKeys(keys.clone(), id));
        let is_saved = |task: &u32| keys.key(*task).is_some_and(|key| folder.has(key));
        let tasks = if keys.saving() == Saving::Never { 0 } else { node.stage.tasks };
        node.saved = FixedBitSet::from_iter((0..tasks).filter(is_saved).map(|task| task as usize));
    }

    // A task that turns out to be damaged has to run, and then needs tasks that were passed over.
    let mut whole = BTreeMap::new();
    loop {
        let (mut places, mut found, mut lost) = (Vec::new(), Vec::new(), Vec::new());
        for ((id, node), needed) in graph.nodes.iter().enumerate().zip(graph.needed()) {
            let is_new = |at: &usize| {
                needed.as_ref().is_none_or(|set| set.contains(*at))
                    && !whole.contains_key(&(id, *at))
            };
            for at in node.saved.ones().filter(is_new) {
                let key = node.keys.as_ref().and_then(|keys| keys.key(at as u32));
                match key.and_then(|key| folder.restore(key, &job.account)) {
                    Some(restored) => {
                        places.push((id, at));
                        found.push(restored);
                    }
                    None => lost.push((id, at)),
                }
            }
        }
        if !found.is_empty() {
            for (place, (restored, is_whole)) in places.into_iter().zip(&verify(found, task)?.found)
            {
                match is_whole.load(Relaxed) {
                    true => {
                        _ = whole.insert(place, (restored.entry.clone(), restored.chunks.clone()))
                    }
                    false => lost.push(place),
                }
            }
        }
        if lost.is_empty() {
            break;
        }
        tracing::warn!(tasks = lost.len(), "saved work is damaged, and is done again");
        lost.into_iter().for_each(|(id, at)| graph.nodes[id].saved.remove(at));
    }

    tracing::debug!(tasks = whole.len(), "restored");
    for ((id, at), (entry, chunks)) in whole {
        let (node, saved) = (&mut graph.nodes[id], entry.chunks.iter());
        let keys = node.keys.as_ref().expect("it was saved");
        keys.mark(at as u32, chunks.iter(), saved.clone().map(|saved| saved.digest));
        journal.drafts.lock().extend(entry.written.parts.iter().map(|part| part.draft.clone()));
        node.restored.push((at as u32, saved.map(|saved| saved.port).zip(chunks).collect()));
    }
    Ok(())
}
