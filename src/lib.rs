//! Dask's way of working, in Rust: lazy collections that run on a network of actors, inside the
//! memory they are given.
//!
//! Build a lazy value, then [compute](Lazy::compute) it. A [`Runtime`] lowers it to stages of tasks,
//! admits those by the bytes they need, and spills chunks to mapped files when its limit binds.
//!
//! ```
//! # #[cfg(feature = "array")] {
//! use tidemill::prelude::*;
//!
//! let runtime = Runtime::builder().memory_limit("128MiB").build()?;
//! let x = Array::linspace(0.0, 1.0, 50_000_000)?; // 400 MB, never all in memory
//! let (mean, max) = runtime.compute((x.mean(..)?, x.max(..)?))?; // one pass serves both
//! assert!((mean.item::<f64>()? - 0.5).abs() < 1e-9 && max.item::<f64>()? == 1.0);
//! # }
//! # Ok::<(), tidemill::Error>(())
//! ```
//!
//! | module | what it holds |
//! |---|---|
//! | [`prelude`] | what most programs need |
//! | `delayed` | lazy calls of any function, and futures of them |
//! | `bag` | sequences of any values; text and JSON Lines |
//! | `array` | n-dimensional arrays |
//! | `dataset` | arrays with named dimensions and labels; NetCDF and Zarr |
//! | `frame` | tables and SQL; CSV, JSON Lines, Parquet and Arrow IPC |
//! | `dashboard` | a live page of tasks, stages and memory |
//! | [`storage`] | paths in object storage, and their credentials |
//! | [`runtime`] | stages, kernels and events, to build a collection of your own |
#![forbid(unsafe_code)]

#[cfg(feature = "dataset")]
mod export;
#[cfg(feature = "metrics")]
mod metrics;
mod notebook;
#[cfg(feature = "dataset")]
mod plot;

#[cfg(feature = "metrics")]
pub use metrics::Metrics;
pub use notebook::Notebook;
#[cfg(feature = "array")]
pub use tidemill_array as array;
#[cfg(feature = "bag")]
pub use tidemill_bag as bag;
#[cfg(feature = "dashboard")]
pub use tidemill_dashboard as dashboard;
#[cfg(feature = "dataset")]
pub use tidemill_dataset as dataset;
#[cfg(feature = "delayed")]
pub use tidemill_delayed as delayed;
#[cfg(feature = "frame")]
pub use tidemill_frame as frame;
pub use tidemill_runtime as runtime;
pub use tidemill_runtime::{
    Collection, Error, ErrorKind, Lazy, Result, Runtime, Scheduler, storage, worker_entry,
};
#[cfg(feature = "dataset")]
pub use {export::Export, plot::Figure, plot::Plot};
#[cfg(feature = "delayed")]
pub use {tidemill_delayed::delayed, tidemill_macros::delayed};

/// What most programs need.
pub mod prelude {
    #[cfg(feature = "array")]
    pub use crate::array::{Array, Boundary, Chunk, DType, Random, Statistic, Values, s};
    #[cfg(feature = "bag")]
    pub use crate::bag::Bag;
    #[cfg(feature = "dataset")]
    pub use crate::dataset::{DataArray, Dataset, Field, Season, Select};
    #[cfg(feature = "delayed")]
    pub use crate::delayed::{Client, Delayed};
    #[cfg(feature = "frame")]
    pub use crate::frame::{
        CsvOptions, DataFrame, DataType, JoinType, Table, col, count, lit, max, mean, min, sql,
        sum, when,
    };
    pub use crate::runtime::{Local, as_completed, gather, progress, wait};
    pub use crate::{Collection, Lazy, Notebook, Runtime, Scheduler};
    #[cfg(feature = "dataset")]
    pub use crate::{Export, Plot};
    #[cfg(feature = "delayed")]
    pub use {tidemill_delayed::delayed, tidemill_macros::delayed};
}

/// Compiles and runs the samples in the README and the book.
#[cfg(all(doctest, feature = "default"))]
mod samples {
    macro_rules! pages {
        ($($name:ident $path:literal)+) => {$(
            #[doc = include_str!($path)]
            mod $name {}
        )+};
    }

    pages! {
        readme "../README.md"
        introduction "../book/src/introduction.md"
        first_array "../book/src/walkthroughs/first-array.md"
        own_functions "../book/src/walkthroughs/delayed.md"
        era5 "../book/src/walkthroughs/era5.md"
        events "../book/src/walkthroughs/events.md"
        own_stage "../book/src/walkthroughs/own-stage.md"
        arrays "../book/src/arrays.md"
        datasets "../book/src/datasets.md"
        delayed "../book/src/delayed.md"
        futures "../book/src/futures.md"
        bags "../book/src/bags.md"
        checkpoints "../book/src/checkpoints.md"
        schedulers "../book/src/schedulers.md"
        cluster "../book/src/cluster.md"
        storage "../book/src/storage.md"
        services "../book/src/services.md"
        configuration "../book/src/configuration.md"
    }

    #[cfg(feature = "frame")]
    pages! {
        taxi "../book/src/walkthroughs/taxi.md"
        beer "../book/src/walkthroughs/beer.md"
        dataframes "../book/src/dataframes.md"
    }

    #[cfg(feature = "dashboard")]
    pages! {
        larger_than_memory "../book/src/walkthroughs/larger-than-memory.md"
        dashboard "../book/src/dashboard.md"
    }
}
