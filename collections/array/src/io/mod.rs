//! Arrays in files.

mod flat;
mod npy;
mod save;
pub mod zarr;

pub use flat::{Flat, Placement};
pub use save::Save;
