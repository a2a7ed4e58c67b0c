//! Zarr stores on a file system, in versions 2 and 3.
//!
//! [`Array::from_zarr`] and [`Array::to_zarr`] serve single arrays. [`Node`] and [`save_group`] are for groups
//! and attributes.

mod append;
mod blosc;
mod codec;
mod encode;
mod metadata;
mod node;
mod read;
mod text;
mod write;

use std::path::Path;

pub use append::append_to_group;
pub(super) use encode::Encoding;
pub use node::{Attributes, Node};
use tidemill_runtime::Result;
pub use write::{Compression, Entry, Options, Version, save_group};

use crate::{Array, Save};

/// The files of which a store has one at its top.
pub(super) const MARKS: [&str; 3] = ["zarr.json", ".zarray", ".zgroup"];

impl Array {
    /// The array in a Zarr store, or in a group's folder for it. Only its metadata is read now. Half-precision
    /// floats become `f32`, and dates and durations their `i64` ticks.
    ///
    /// # Errors
    /// If there is no such array, it does not hold numbers, or it uses a codec that cannot be read.
    pub fn from_zarr(path: impl AsRef<Path>) -> Result<Self> {
        Node::open(path)?.array()
    }

    /// The lazy writing of the array to a Zarr store, with the default [`Options`].
    ///
    /// # Errors
    /// As for [`to_zarr_with`](Self::to_zarr_with).
    pub fn to_zarr(&self, path: impl AsRef<Path>) -> Result<Save> {
        self.to_zarr_with(path, Options::default())
    }

    /// The lazy writing of the array to a Zarr store, in bounded memory.
    ///
    /// # Errors
    /// If the options do not fit the array or each other.
    pub fn to_zarr_with(&self, path: impl AsRef<Path>, options: Options) -> Result<Save> {
        write::save_array(path.as_ref(), &Entry { options, ..Entry::new("", self.clone()) })
    }
}
