//! What a task's time goes on, beside computing.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Something that a task does beside computing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    /// Reading an input.
    Read,
    /// Writing an output.
    Write,
    /// Writing chunks to disk, or waiting for that.
    Spill,
    /// Fetching other tasks' chunks from where they are kept.
    Transfer,
}

/// The time spent on each [`Activity`].
#[derive(Debug, Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub struct Activities([Duration; 4]);

thread_local! {
    /// Present while an observer wants to know, and no activity is being timed already.
    static SPENT: Cell<Option<Activities>> = const { Cell::new(None) };
}

impl Activity {
    /// Does `work`, and counts its time towards this activity if anyone is watching.
    #[inline]
    pub fn time<T>(self, work: impl FnOnce() -> T) -> T {
        let Some(mut spent) = SPENT.take() else { return work() };
        let (began, done) = (Instant::now(), work());
        match SPENT.get() {
            // The task gave way meanwhile, and a new count has begun.
            Some(_) => {}
            None => {
                spent.0[self as usize] += began.elapsed();
                SPENT.set(Some(spent));
            }
        }
        done
    }
}

impl Activities {
    /// The time spent on one.
    pub fn get(&self, activity: Activity) -> Duration {
        self.0[activity as usize]
    }

    pub(crate) fn start() {
        SPENT.set(Some(Self::default()));
    }

    pub(crate) fn take() -> Self {
        SPENT.take().unwrap_or_default()
    }
}
