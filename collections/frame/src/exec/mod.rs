//! Runs a logical plan as rounds of stages.
//!
//! A [`Rel`] is a relation that has not run yet: pipes, each a source and the steps that its batches
//! stream through. An operator that needs all of its input ends the pipes, waits for a round of the
//! job to run them, and starts new ones from what they stored. What it has measured by then decides
//! what comes next.

mod aggregate;
pub mod batch;
mod daily;
mod driver;
mod engine;
pub mod eval;
mod exchange;
pub mod filter;
mod flow;
mod hash;
mod hosted;
mod join;
mod lower;
mod nan;
mod own;
pub mod pile;
mod rel;
mod sizes;
mod sort;
mod steps;
pub mod store;
mod window;

pub use driver::{Computed, Goal, Key, Pour};
pub use engine::Engine;
pub use rel::{Cx, Input, Operator, Out, Reader, Rel, Source, Step, Tail};
pub use sizes::{BATCH_ROWS, Sizes};
pub use steps::{Mapper, OfBatch};
