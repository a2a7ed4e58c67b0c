//! The operations that build arrays from arrays.

mod create;
mod elementwise;
mod operators;
mod shape;
mod slice;

pub use elementwise::Operand;
pub use slice::Index;
