//! x
pub use tidemill_runtime as runtime;
