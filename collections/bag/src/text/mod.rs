//! Text files and JSON Lines.

pub(crate) mod file;
pub(crate) mod json;
pub(crate) mod lines;
mod read;
mod write;

pub use write::WriteLines;
