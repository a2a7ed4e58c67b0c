//! The operations that build arrays from arrays.

mod blocks;
mod closure;
mod create;
mod delayed;
mod elementwise;
mod join;
mod mask;
mod operators;
mod random;
mod reshape;
mod shape;
mod slice;
mod take;

pub use elementwise::Operand;
pub(crate) use elementwise::broadcast_shape;
pub use random::Random;
pub use slice::Index;
pub use take::Boundary;
