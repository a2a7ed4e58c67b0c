//! Saves a job's finished tasks, and leaves out those that an earlier run has saved.
//!
//! Each task has a [key](keys) that stands for its code and all that it reads. Before a graph starts,
//! the saved tasks that its results need are [verified and put in it](resume) as finished. Each task
//! that runs then [saves itself](saver), if that is worth its cost.

mod keys;
mod resume;
mod saver;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

pub(crate) use keys::{Keys, StageKeys};
use parking_lot::Mutex;
pub(crate) use resume::{resume, resuming};
pub(crate) use saver::{Saver, Writes};
use tidemill_spill::checkpoint::{Checkpoint, Folder};

use crate::{Graph, Results};

/// A runtime's use of its checkpoint directory.
pub(crate) struct Run {
    pub checkpoint: Checkpoint,
    has_failed: AtomicBool,
    /// A runtime that is the process's default is never dropped, so its run has no end.
    is_endless: AtomicBool,
}

/// A job's use of it.
#[derive(Default)]
pub(crate) struct Journal {
    folder: OnceLock<Folder>,
    /// For the graph that it started with, and each that it went on with.
    keys: Mutex<Vec<Arc<Keys>>>,
    /// The drafts of outputs that hold the work of restored tasks.
    pub drafts: Mutex<BTreeSet<PathBuf>>,
}

impl Run {
    pub fn new(checkpoint: Checkpoint) -> Self {
        Self { checkpoint, has_failed: false.into(), is_endless: false.into() }
    }

    pub fn make_endless(&self) {
        self.is_endless.store(true, Relaxed);
    }

    pub fn job_failed(&self) {
        self.has_failed.store(true, Relaxed);
    }

    /// Prunes after a job that has succeeded. If that fails, the job's results are still good.
    pub fn job_finished(&self, journal: &Journal, results: &Results) {
        let Some(folder) = journal.folder.get() else { return };
        let chunks = results.outputs.iter().flat_map(|outputs| outputs.chunks());
        let bytes = (!self.is_endless.load(Relaxed)).then(|| chunks.map(|c| c.bytes()).sum());
        let keys = journal.keys.lock();
        warn(folder.finish(keys.iter().flat_map(|keys| keys.all()), bytes));
    }

    pub fn end(&self) {
        if !self.has_failed.load(Relaxed) && !std::thread::panicking() {
            warn(self.checkpoint.end_run());
        }
    }
}

fn warn(pruned: tidemill_spill::Result<()>) {
    if let Err(error) = pruned {
        tracing::warn!(%error, "cannot prune");
    }
}

impl Journal {
    /// Jobs are of one kind if their sources and barriers have the same names, whatever their inputs are.
    fn open(&self, run: &Run, graph: &Graph) -> &Folder {
        self.folder.get_or_init(|| {
            let is_first = |stage: &&crate::Stage| {
                stage.inputs.iter().all(|(_, wiring)| matches!(wiring, crate::Wiring::All))
            };
            let names = BTreeSet::from_iter(graph.stages().filter(is_first).map(|s| s.name()));
            run.checkpoint.folder(crate::fingerprint::of(&names).unwrap_or(0) as u64)
        })
    }
}
