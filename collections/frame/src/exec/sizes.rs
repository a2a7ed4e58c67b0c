//! How large buffers and tables may be under a limit.

use serde::{Deserialize, Serialize};
use tidemill_runtime::Plan;

/// Enough to spread the cost of a call, and few enough for a column to stay in the cache.
pub const BATCH_ROWS: usize = 8192;
/// Code that a query has yet to touch, which counts as resident memory.
const CODE_BYTES: u64 = 16 << 20;
/// Rather than less than this for each, fewer tasks run at once.
const WORK_BYTES_MIN: u64 = 24 << 20;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Sizes {
    pub threads: usize,
    /// What the whole query may use.
    pub room: usize,
    /// What one task may use.
    pub work: usize,
    /// Whether a checkpoint saves the tasks, so that they should be cut the same way when more files come.
    pub is_saved: bool,
}

impl Sizes {
    pub fn of(plan: &Plan) -> Self {
        let capacity = plan.capacity();
        let room = capacity.saturating_sub(CODE_BYTES).max(capacity / 2);
        // Rounded, so that the noise of a measurement seldom changes how a query is cut.
        let step = 1 << room.max(64).ilog2().saturating_sub(4);
        let room = room / step * step;
        // On a cluster each task has room of its own, which also holds the tables of its joins.
        let sharers = if plan.is_distributed() { 2 } else { plan.threads() as u64 };
        let work = (room / sharers).max(room.min(WORK_BYTES_MIN));
        Self {
            threads: plan.threads(),
            room: room as usize,
            work: work as usize,
            is_saved: plan.has_checkpoint(),
        }
    }

    /// For each of `count` parts of one task.
    pub fn shared(self, count: usize) -> Self {
        Self { work: self.work / count.max(1), ..self }
    }

    fn part(&self, parts: usize, least: usize, most: usize) -> usize {
        (self.work / parts).clamp(least, most)
    }

    /// A batch that streams.
    pub fn batch(&self) -> usize {
        self.part(96, 16 << 10, 1 << 20)
    }

    /// A chunk of stored batches.
    pub fn chunk(&self) -> usize {
        self.part(32, 32 << 10, 4 << 20)
    }

    /// A run of an exchange.
    pub fn run(&self) -> usize {
        self.part(12, 64 << 10, 16 << 20)
    }

    /// The table that combines groups before an exchange.
    pub fn table(&self) -> usize {
        self.part(10, 64 << 10, 48 << 20)
    }

    /// A bucket of an exchange that one task holds whole, beside what it makes of it.
    pub fn bucket(&self) -> usize {
        self.part(8, 128 << 10, 256 << 20)
    }

    /// What is sorted at once, with its keys.
    pub fn sort(&self) -> usize {
        self.part(4, 128 << 10, 64 << 20)
    }

    /// The pages of the columns that are read side by side.
    pub fn pages(&self) -> usize {
        self.part(3, 1 << 20, 1 << 30)
    }

    /// A larger page than this is read as a stream.
    pub fn page(&self) -> usize {
        (self.pages() / 4).max(2 << 20)
    }

    /// All the tables that the tasks of one stage share for their joins.
    pub fn broadcast(&self) -> usize {
        (self.room / 5 * 2).min(4 << 30)
    }

    /// How many rows of `width` bytes make a batch.
    pub fn rows(&self, width: usize) -> usize {
        (self.batch() / width.max(1)).clamp(1, BATCH_ROWS)
    }
}
