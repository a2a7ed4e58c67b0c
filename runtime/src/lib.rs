//! Tidemill's actor runtime: stages of tasks, admitted by bytes under a memory limit.
//!
//! A [`Graph`] is a list of [`Stage`]s. A stage says how many tasks it has, which chunks each one
//! reads (its [`Wiring`]), what it runs (its [`Kernel`]) and how much memory that takes. A
//! [`Runtime`] runs each task as an actix actor, depth-first, and spills chunks when its budget
//! binds. Collections implement [`Lazy`] to lower themselves onto stages; this crate knows nothing
//! of arrays or tables.
//!
//! ```
//! use serde::{Deserialize, Serialize};
//! use tidemill_runtime::spill::Content;
//! use tidemill_runtime::{Graph, Kernel, Link, Result, Runtime, Stage, Task, Wiring};
//!
//! /// Adds its task's number to the numbers in its inputs.
//! #[derive(Serialize, Deserialize)]
//! struct Add { inputs: usize }
//!
//! impl Kernel for Add {
//!     async fn run(&self, task: &mut Task) -> Result<()> {
//!         let mut sum = task.index() as u8;
//!         for chunk in (0..self.inputs).flat_map(|input| task.input(input)) {
//!             sum += task.pin(chunk)?.bytes()[0];
//!         }
//!         let mut buffer = task.buffer("sum", 1)?;
//!         buffer[0] = sum;
//!         task.emit(0, Content::Bytes(buffer));
//!         Ok(())
//!     }
//! }
//!
//! let mut graph = Graph::new();
//! let numbers = graph.add(Stage::new("numbers", 10, Add { inputs: 0 }))?;
//! let sum = Stage::new("sum", 1, Add { inputs: 1 }).input(numbers, Wiring::Row(Link::Groups(10)));
//! let sum = graph.add(sum)?;
//! let output = graph.keep(sum);
//!
//! let results = Runtime::builder().build()?.start(graph).wait()?;
//! assert_eq!(results.pin(&results.get(output).chunks()[0])?.bytes(), [45]);
//! # Ok::<(), tidemill_runtime::Error>(())
//! ```

mod activity;
mod builder;
mod checkpoint;
mod engine;
mod error;
mod event;
pub mod exchange;
pub mod fingerprint;
mod future;
mod graph;
mod group;
mod input;
mod job;
mod lazy;
mod machine;
mod output;
mod plan;
mod portable;
mod progress;
mod runtime;
mod scheduler;
pub mod storage;
mod task;
mod value;
mod waiting;

pub use activity::{Activities, Activity};
pub use builder::{Builder, IntoBytes, LimitScope};
pub use engine::{block_on, worker_entry, yield_now};
pub use error::{Error, ErrorKind, Result};
pub use event::{Event, Observer, Progress, StageProgress, Stats, Work};
pub use future::Future;
pub use graph::{
    Demand, Forward, Graph, GridAxis, Intake, Kernel, Link, Lists, OutputId, Outputs, Port,
    Results, Saving, Stage, StageId, TaskInfo, TaskKey, Wiring,
};
pub use group::{GroupBuilder, GroupUsage};
pub use input::{InputDir, InputFile};
pub use job::{Job, JobId, Status};
pub use lazy::{Collection, Finish, Lazy, Persisted};
pub use output::{DraftFile, DraftMember, DraftRef, OutputDir, OutputFile, parent};
pub use plan::Plan;
pub use portable::{Erase, Function, Local, Portable};
pub use progress::ProgressBar;
pub use runtime::Runtime;
pub use scheduler::Scheduler;
pub use task::Task;
pub use tidemill_spill as spill;
pub use value::{Data, short_type_name};
pub use waiting::{AsCompleted, as_completed, gather, gather_async, progress, wait};
