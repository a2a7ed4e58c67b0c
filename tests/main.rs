//! The integration tests, linked as one binary.

mod actors;
mod array;
mod faults;
mod limits;
mod netcdf;
mod stages;
mod support;
