//! The integration tests, linked as one binary.

mod actors;
mod array;
mod bag;
mod dataset;
mod delayed;
mod faults;
#[cfg(feature = "frame")]
mod frame;
mod futures;
mod inspect;
mod limits;
mod stages;
mod support;
mod text;
