//! Tidemill's delayed functions and futures: any Rust function, in parallel, under the memory limit.
//!
//! [`delayed`] makes calls of a function lazy. Their arguments are plain values or other
//! [`Delayed`] values, so ordinary `if` and `for` build a graph.
//!
//! ```
//! use tidemill_delayed::delayed;
//! use tidemill_runtime::Lazy;
//!
//! let square = delayed(|x: u64| x * x);
//! let squares: Vec<_> = (1..=4).map(|x| square.call((x,))).collect();
//! let total = delayed(|all: Vec<u64>| all.iter().sum::<u64>()).call((squares,));
//! assert_eq!(total.compute()?, 30);
//! # Ok::<(), tidemill_runtime::Error>(())
//! ```
#![forbid(unsafe_code)]

mod arg;
mod call;
mod client;
mod kernel;
mod lower;
mod value;

pub use arg::{Arg, Args};
pub use call::{Callable, DelayedFn, Fallible, delayed};
pub use client::Client;
pub use lower::lower_values;
pub use value::{Delayed, Origin};
