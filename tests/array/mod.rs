//! Arrays against plain `ndarray`, and cases that similar systems got wrong.

mod cases;
mod linalg;
mod memory;
mod operations;
mod properties;
mod zarr;
