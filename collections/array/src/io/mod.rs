//! Arrays in files.

mod flat;
mod input;
mod npy;
mod save;

pub use flat::{Flat, Placement};
pub use input::InputFile;
pub use save::Save;
