//! The key of each task: a hash of the executable, the task's own work and the keys of all that it reads.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tidemill_spill::checkpoint::Folder;
use tidemill_spill::{ChunkRef, codec};
use xxhash_rust::xxh3::xxh3_128;

use crate::fingerprint::{self, Met};
use crate::graph::{Edges, Given, Node};
use crate::input::State;
use crate::{Graph, Result, Saving, Stage, Task};

/// Stands for a task that has no key, and so is never saved.
const NONE: u128 = 0;

/// Nothing is saved of a function whose arguments name a directory with more than this below it.
const NAMED_ENTRIES_MAX: usize = 100_000;

pub(crate) struct Keys(Vec<Column>);

struct Column {
    keys: Vec<u128>,
    /// For each finished task, the nanoseconds of work behind it that nothing saved covers yet.
    unsaved_ns: Vec<AtomicU64>,
    /// The stages that it reads task by task.
    producers: Vec<(usize, Edges)>,
    saving: Saving,
}

/// One stage's keys.
#[derive(Clone)]
pub(crate) struct StageKeys(pub Arc<Keys>, pub usize);

/// The hash of some keys, unless one is missing.
pub(super) fn combine(keys: &[u128]) -> u128 {
    if keys.contains(&NONE) { NONE } else { xxh3_128(bytemuck::cast_slice(keys)) }
}

/// A small number as a part of a key.
pub(super) fn number(number: impl Into<u128>) -> u128 {
    number.into() + 1
}

fn own_fingerprints(stage: &Stage) -> Vec<u128> {
    if let Some(own) = stage.kernel.fingerprints(stage.tasks) {
        assert_eq!(own.len(), stage.tasks as usize, "a kernel gives a fingerprint for each task");
        return own.into_iter().map(|own| own.unwrap_or(NONE)).collect();
    }
    let (whole, mut shares) = (fingerprint::of(&stage.kernel).unwrap_or(NONE), Vec::new());
    Met::update(|met| shares = std::mem::take(&mut met.by_task));
    let own = |task: u32| {
        let shares = shares.iter().map(|shares| *shares.get(task as usize).unwrap_or(&NONE));
        shares.fold(combine(&[whole, number(task)]), |own, share| combine(&[own, share]))
    };
    (0..stage.tasks).map(own).collect()
}

/// The state of the files that a stage's functions may read, since its data names them. One that was
/// not there when the job first started is taken for an output of theirs.
fn named_files(stage: &Stage, own: &[u128], folder: &Folder) -> Result<u128> {
    let looking = Met { paths: Some(Default::default()), ..Met::default() };
    let found = looking.during(|| own_fingerprints(stage)).1.paths.unwrap_or_default();
    let noted = folder.note(xxh3_128(bytemuck::cast_slice(own)), codec::encode(&found)?)?;
    let state = |path: &PathBuf| State::of_all(path, NAMED_ENTRIES_MAX).unwrap_or(NONE);
    Ok(combine(&Vec::from_iter(codec::decode::<Vec<PathBuf>>(&noted)?.iter().map(state))))
}

fn of_chunks(chunks: &[ChunkRef]) -> u128 {
    combine(&Vec::from_iter(chunks.iter().map(|chunk| chunk.key().unwrap_or(NONE))))
}

impl Keys {
    /// What they take for each task.
    pub const TASK_BYTES: u64 = 24;

    pub(super) fn of(graph: &Graph, folder: &Folder, task: &Task) -> Result<Self> {
        let (executable, mut all) = (crate::portable::executable_hash()?, Self(Vec::new()));
        for (id, node) in graph.nodes.iter().enumerate() {
            task.yield_now()?;
            let stage = &node.stage;
            let keys = match &node.given {
                Some(Given::Now(outputs)) => {
                    (0..stage.tasks).map(|task| of_chunks(outputs.of_task(task))).collect()
                }
                _ => {
                    let (own, met) = Met::default().during(|| own_fingerprints(stage));
                    let is_keyed = met.calls_function && own.iter().any(|&own| own != NONE);
                    let files =
                        if is_keyed { named_files(stage, &own, folder)? } else { number(0u8) };
                    let code = number(stage.kernel.code() as u64);
                    all.with_inputs(node, own, [executable, code, files, number(stage.ports)])
                }
            };
            let mut producers = Vec::new();
            for ((port, _), edges) in stage.inputs.iter().zip(&node.edges) {
                match (edges, all.0.get_mut(port.stage.index())) {
                    (Some(edges), _) => producers.push((port.stage.index(), edges.clone())),
                    // Its chunks are all held at once in any case, so they may as well be held on disk.
                    (None, Some(Column { saving: saving @ Saving::IfWorthIt, .. })) => {
                        *saving = Saving::Always
                    }
                    (None, _) => {}
                }
            }
            let is_run = node.given.is_none() && stage.continues.is_none();
            let saving = if is_run { stage.saving } else { Saving::Never };
            let unsaved_ns = keys.iter().map(|_| AtomicU64::new(0)).collect();
            all.0.insert(id, Column { keys, unsaved_ns, producers, saving });
        }
        Ok(all)
    }

    fn with_inputs(&self, node: &Node, mut keys: Vec<u128>, common: [u128; 4]) -> Vec<u128> {
        let (mut parts, inputs) = (Vec::from(common), node.stage.inputs.iter().zip(&node.edges));
        for ((port, _), edges) in inputs.clone() {
            let whole = edges.is_none().then(|| combine(&self.0[port.stage.index()].keys));
            parts.extend([number(port.index), whole.unwrap_or(number(0u8))]);
        }
        let common = combine(&parts);
        for task in 0..keys.len() {
            parts.clear();
            parts.extend([common, keys[task]]);
            for ((port, _), edges) in inputs.clone() {
                let Some(edges) = edges else { continue };
                // A stage that reads itself reads only earlier tasks, whose keys are complete.
                let read = self.0.get(port.stage.index()).map_or(&keys, |column| &column.keys);
                parts.push(number(edges.producers.count(task as u32)));
                parts.extend(edges.producers.of(task as u32).map(|task| read[task as usize]));
            }
            keys[task] = combine(&parts);
        }
        keys
    }

    pub(super) fn all(&self) -> impl Iterator<Item = u128> {
        self.0.iter().flat_map(|column| column.keys.iter().copied())
    }
}

impl StageKeys {
    fn column(&self) -> &Column {
        &self.0.0[self.1]
    }

    pub fn key(&self, task: u32) -> Option<u128> {
        Some(self.column().keys[task as usize]).filter(|&key| key != NONE)
    }

    pub fn saving(&self) -> Saving {
        self.column().saving
    }

    /// Takes over the unsaved work behind a task's inputs.
    pub fn take_unsaved_ns(&self, task: u32) -> u64 {
        let of_input = |(stage, edges): &(usize, Edges)| {
            let unsaved = &self.0.0[*stage].unsaved_ns;
            edges
                .producers
                .of(task)
                .map(|task| unsaved[task as usize].swap(0, Relaxed))
                .sum::<u64>()
        };
        self.column().producers.iter().map(of_input).sum()
    }

    pub fn set_unsaved_ns(&self, task: u32, ns: u64) {
        self.column().unsaved_ns[task as usize].store(ns, Relaxed);
    }

    /// Gives a task's chunks their keys, for the graphs that are given them later. A task that is
    /// always saved need not send the same chunks each time it runs, so their `digests` count too.
    pub fn mark<'a>(
        &self,
        task: u32,
        chunks: impl Iterator<Item = &'a ChunkRef>,
        mut digests: impl Iterator<Item = u32>,
    ) {
        let Some(key) = self.key(task) else { return };
        for (at, chunk) in (0u32..).zip(chunks) {
            let digest = digests.next().filter(|_| self.saving() != Saving::IfWorthIt);
            chunk.set_key(combine(&[key, number(at), number(digest.unwrap_or(0))]));
        }
    }
}
