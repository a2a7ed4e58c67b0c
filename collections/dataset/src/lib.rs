//! Tidemill's labelled datasets: names, coordinates and CF decoding over lazy arrays.
//!
//! A [`Dataset`] is what NetCDF files or Zarr stores hold. One of its variables is a [`DataArray`], which is
//! worked on by the names of its dimensions, and computes to a [`Field`]. All the arithmetic is
//! `tidemill-array`'s.
//!
//! ```
//! use tidemill_array::Array;
//! use tidemill_dataset::DataArray;
//! use tidemill_runtime::Lazy;
//!
//! let readings = Array::from_ndarray(vec![280.0, f64::NAN, 284.0]);
//! let mean = DataArray::new("t2m", ["time"], readings)?.mean("time")?;
//! assert_eq!(mean.compute()?.values.item::<f64>()?, 282.0);
//! # Ok::<(), tidemill_runtime::Error>(())
//! ```
#![forbid(unsafe_code)]

mod attrs;
mod cf;
mod data_array;
mod dataset;
mod display;
mod field;
mod labels;
mod netcdf;
mod open;
mod ops;
mod time;
mod variable;
mod zarr;

pub use attrs::{Attr, Attrs};
pub use cf::AxisKind;
pub use data_array::DataArray;
pub use dataset::Dataset;
pub use field::Field;
pub use labels::{Label, Labels};
pub use open::{Keep, OpenOptions};
pub use ops::{DimNames, GroupBy, Number, Operand, Pick, Rolling, Season, Select, Trend};
#[doc(hidden)]
pub use time::Frequency;
pub use time::{Calendar, DateTime};
