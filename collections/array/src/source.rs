//! Where an array's elements come from, when they are not computed from another array's.

use std::sync::Arc;

use serde::{Serialize, de::DeserializeOwned};
use tidemill_runtime::{Erase, Result, Task};

use crate::region::Span;

/// Data of which any box can be read, the same every time. Give it to
/// [`Array::from_source`](crate::Array::from_source).
pub trait Source: Send + Sync {
    /// A word or two for the names of stages, such as `read t2m`.
    fn name(&self) -> String;

    /// The memory that a reader takes, for boxes of up to `elements`.
    fn scratch_bytes(&self, _elements: usize) -> u64 {
        0
    }

    /// How many system calls reading `region` takes, if that depends on its shape. Where boxes would
    /// take many, the source is read in its own order and rechunked.
    fn seeks(&self, _region: &[Span]) -> usize {
        0
    }

    /// Opens a reader for one task, which pays for its buffers.
    ///
    /// # Errors
    /// If the data cannot be opened.
    fn open<'a>(&'a self, task: &'a Task, elements: usize) -> Result<Box<dyn Reader + 'a>>;
}

/// Reads boxes of an array, one after another.
pub trait Reader {
    /// Fills `out` with the elements of `region`, in row-major order. The region is never empty, and a
    /// `bool` is written as 0 or 1.
    ///
    /// # Errors
    /// If the data cannot be read.
    fn read(&mut self, region: &[Span], out: &mut [u8]) -> Result<()>;
}

impl<F: FnMut(&[Span], &mut [u8]) -> Result<()>> Reader for F {
    fn read(&mut self, region: &[Span], out: &mut [u8]) -> Result<()> {
        self(region, out)
    }
}

/// A reader from a closure.
///
/// # Errors
/// Never; it returns what [`Source::open`] does.
pub fn reader<'a>(
    read: impl FnMut(&[Span], &mut [u8]) -> Result<()> + 'a,
) -> Result<Box<dyn Reader + 'a>> {
    Ok(Box::new(read))
}

impl<S: Source + Serialize + DeserializeOwned + 'static> Erase<S> for dyn Source {
    fn erase(source: Arc<S>) -> Arc<Self> {
        source
    }
}
