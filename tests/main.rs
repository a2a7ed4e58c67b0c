//! The integration tests, linked as one binary. Those of dataframes are in `frame`.

mod actors;
mod array;
mod bag;
mod checkpoint;
#[cfg(feature = "dashboard")]
mod dashboard;
mod dataset;
mod delayed;
mod embedding;
mod faults;
mod futures;
mod groups;
mod inspect;
mod limits;
mod processes;
mod stages;
mod support;
mod text;
