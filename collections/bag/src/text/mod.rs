//! Text files and JSON Lines.

mod file;
mod json;
mod lines;
mod read;
mod write;

pub use write::WriteLines;
