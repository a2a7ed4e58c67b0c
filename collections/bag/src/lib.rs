//! Tidemill's bags: lazy collections of any Rust values, in partitions.
//!
//! A chain of operations on a [`Bag`] fuses into one task for each partition, which streams its items
//! through them. Keyed operations combine what they can, shuffle the rest through the runtime's
//! exchange, and sort it on disk if it does not fit.
//!
//! ```
//! use tidemill_bag::Bag;
//! use tidemill_runtime::Lazy;
//!
//! let lines = Bag::from_sequence(["the tide turns", "the mill turns the stone"].map(String::from));
//! let words = lines.flat_map(|line| line.split(' ').map(String::from).collect::<Vec<_>>());
//! let commonest = words.frequencies().top_k(1, |(_, count)| *count);
//! assert_eq!(commonest.compute()?, [("the".to_owned(), 3)]);
//! # Ok::<(), tidemill_runtime::Error>(())
//! ```
#![forbid(unsafe_code)]

mod bag;
mod batches;
mod create;
#[allow(missing_docs, reason = "it is public only as plumbing")]
mod flow;
mod fold;
mod order;
mod shuffle;
mod take;
#[allow(missing_docs, reason = "it is public only as plumbing")]
mod text;
mod transform;

pub use bag::Bag;
pub use fold::Summable;
pub use shuffle::{Grouped, Key};
pub use text::WriteLines;

/// What dataframes share with bags. It is not part of the API.
#[doc(hidden)]
pub mod plumbing {
    pub use crate::flow::{Flowing, Pace, Stop};
    pub use crate::text::file::{LineCount, Packing, TextFile};
    pub use crate::text::json::{Keys, parse_line, parse_seeded};
    pub use crate::text::lines::{each_block, each_line};
}
