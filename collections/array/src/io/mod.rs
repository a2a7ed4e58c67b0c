//! Arrays in files.

mod flat;
mod npy;
mod save;

pub use flat::{Flat, Placement};
pub use save::Save;
