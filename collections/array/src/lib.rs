//! Tidemill's lazy, chunked n-dimensional arrays.
//!
//! An [`Array`] is an expression. Computing it fuses reading, slicing, elementwise arithmetic and
//! partial reductions into tasks that work through cache-sized tiles, and stores chunks only where
//! one stage has to wait for another. The result is [`Values`], which holds an `ndarray`.
//!
//! To read a format of your own, implement [`Source`]; [`region`] and [`copy`] have what it takes.

pub mod copy;
mod dtype;
mod expr;
#[cfg(feature = "linalg")]
mod fft;
mod grid;
mod io;
mod layout;
#[cfg(feature = "linalg")]
mod linalg;
mod lower;
mod node;
mod number;
mod ops;
mod order;
mod ragged;
mod reduce;
pub mod region;
#[doc(hidden)]
pub mod simd;
mod source;
mod values;

pub use dtype::{DType, Scalar};
pub use grid::{Cuts, Grid};
pub use io::{Flat, Placement, Save, zarr};
pub use layout::{Chunk, Chunks};
#[cfg(feature = "linalg")]
pub use linalg::Svd;
pub use node::Array;
pub use ops::{Boundary, Index, Operand, Random};
pub use ragged::{Measured, Ragged};
pub use reduce::{Axes, Reduction, Statistic};
pub use source::{Reader, Source, reader};
pub use values::{Element, Values};
pub use {ndarray, num_complex};
