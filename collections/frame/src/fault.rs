//! Why work stops, whichever library says so.

use arrow::error::ArrowError;
use datafusion_common::DataFusionError;
use parquet::errors::ParquetError;
use tidemill_bag::plumbing::Stop;
use tidemill_runtime::{Error, ErrorKind};

pub(crate) type Res<T = ()> = Result<T, Fault>;

#[derive(Debug, Clone)]
pub enum Fault {
    /// No more rows are wanted.
    Enough,
    /// A scan has learned something of its files, so the query has to start again. If a type has
    /// changed, this is the error for a caller who has rows of the old one.
    Replan(Option<Error>),
    Failed(Error),
}

/// Returns an error of kind `Invalid`.
macro_rules! refuse {
    ($($message:tt)+) => {
        return Err(tidemill_runtime::Error::invalid(format!($($message)+)).into())
    };
}
pub(crate) use refuse;

impl Fault {
    pub fn context(self, message: impl std::fmt::Display) -> Self {
        match self {
            Self::Failed(error) => Self::Failed(error.context(message)),
            other => other,
        }
    }

    /// A library's complaint about the file at `path`.
    pub fn in_file(self, path: &std::path::Path) -> Self {
        match self {
            Self::Failed(error) if error.kind() == ErrorKind::Invalid => {
                Error::format(format_args!("cannot read {}: {error}", path.display())).into()
            }
            other => other,
        }
    }
}

/// Whether a file could not be read or written, as opposed to a decoder's complaint about its content.
fn is_from_storage(error: &std::io::Error) -> bool {
    error.raw_os_error().is_some() || error.get_ref().is_some_and(|inner| inner.is::<Error>())
}

/// DataFusion complains about each signature of a function that it has tried, and then sums that up.
fn without_attempts(message: &str) -> &str {
    let summary = message.find("No function matches");
    &message[summary.filter(|_| message.contains("failed to match any signature")).unwrap_or(0)..]
}

/// Takes [`Fault::Enough`] for success.
pub(crate) fn or_enough(result: Res) -> Res {
    if matches!(result, Err(Fault::Enough)) { Ok(()) } else { result }
}

/// Runs code of this crate for a caller outside it.
pub(crate) fn outward<T>(work: impl FnOnce() -> Res<T>) -> Result<T, Error> {
    Ok(work()?)
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Failed(error) | Fault::Replan(Some(error)) => error,
            Fault::Enough | Fault::Replan(None) => Self::invalid("the scan was abandoned"),
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Stop> for Fault {
    fn from(Stop(error): Stop) -> Self {
        error.map_or(Self::Enough, Self::Failed)
    }
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(error.into())
    }
}

impl From<tidemill_runtime::spill::Error> for Fault {
    fn from(error: tidemill_runtime::spill::Error) -> Self {
        Self::Failed(error.into())
    }
}

impl From<serde_arrow::Error> for Fault {
    fn from(error: serde_arrow::Error) -> Self {
        Error::new(ErrorKind::Serialize, error).into()
    }
}

impl From<ArrowError> for Fault {
    fn from(error: ArrowError) -> Self {
        match error {
            ArrowError::ExternalError(error) => Error::wrap(ErrorKind::Invalid, error).into(),
            ArrowError::IoError(_, error) if is_from_storage(&error) => error.into(),
            other => Error::invalid(other).into(),
        }
    }
}

impl From<ParquetError> for Fault {
    fn from(error: ParquetError) -> Self {
        match error {
            ParquetError::External(error) => match error.downcast::<std::io::Error>() {
                Ok(error) if is_from_storage(&error) => (*error).into(),
                Ok(error) => Error::wrap(ErrorKind::Invalid, *error).into(),
                Err(error) => Error::wrap(ErrorKind::Invalid, error).into(),
            },
            other => Error::invalid(other).into(),
        }
    }
}

impl From<DataFusionError> for Fault {
    fn from(error: DataFusionError) -> Self {
        match error {
            DataFusionError::Context(_, cause) | DataFusionError::Diagnostic(_, cause) => {
                (*cause).into()
            }
            DataFusionError::ArrowError(error, _) => (*error).into(),
            DataFusionError::External(error) => Error::wrap(ErrorKind::Invalid, error).into(),
            DataFusionError::SQL(error, _) => Error::invalid(error).into(),
            other => {
                let message = other.message();
                let message = message.split(DataFusionError::BACK_TRACE_SEP).next();
                Error::invalid(without_attempts(message.unwrap_or_default().trim_end())).into()
            }
        }
    }
}

impl From<Fault> for DataFusionError {
    fn from(fault: Fault) -> Self {
        Self::External(Box::new(Error::from(fault)))
    }
}
