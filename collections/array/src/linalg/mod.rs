//! Linear algebra. Each task calls faer on its own thread.

mod dense;
mod matmul;
mod qr;
mod svd;

pub use svd::Svd;
