//! The one error type of Tidemill.

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// A result with Tidemill's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// How often work is repeated after an I/O error that [may pass](Error::may_pass).
pub(crate) const HICCUPS_MAX: u8 = 6;

/// How long to wait after so many of those: from 20 ms, and about 7 s in all.
pub(crate) fn pause_after(hiccups: u8) -> std::time::Duration {
    std::time::Duration::from_millis(20) * 3u32.pow(u32::from(hiccups) - 1)
}

/// What kind of thing went wrong.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A wrong name, shape, type or setting.
    Invalid,
    /// A file cannot be opened, read or written.
    Io,
    /// A file's content is not what its format allows, or is beyond what Tidemill reads.
    Format,
    /// The work does not fit in the memory limit.
    Memory,
    /// The spill disk is full or failing, or gave back damaged data.
    Spill,
    /// The checkpoint directory is in use, of a later format, or cannot be written to.
    Checkpoint,
    /// A value or a function cannot be serialized.
    Serialize,
    /// A function returned an error.
    Function,
    /// A function or a kernel panicked.
    Panic,
    /// The job was cancelled.
    Cancelled,
    /// A wait ran out of time. The job goes on.
    Timeout,
    /// The job was stopped at its deadline.
    Deadline,
    /// The job's group has as many jobs as it may. Try again later.
    Busy,
    /// A task's worker process ended, again and again.
    Crash,
    /// Worker processes cannot be started, or their cluster cannot be reached.
    Scheduler,
}

/// An error that is cheap to clone. It prints as its chain of causes, outermost first.
#[derive(Clone)]
pub struct Error(Arc<Link>);

struct Link {
    kind: ErrorKind,
    message: String,
    cause: Cause,
}

enum Cause {
    None,
    Ours(Error),
    /// The error that the message was printed from.
    Theirs(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// An error with no cause behind it.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new(Link { kind, message: message.to_string(), cause: Cause::None }))
    }

    /// An error of kind [`Invalid`](ErrorKind::Invalid).
    pub fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// An error of kind [`Format`](ErrorKind::Format).
    pub fn format(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Format, message)
    }

    /// A failure to `verb` the file at `path`.
    pub fn io(verb: &str, path: &Path, cause: io::Error) -> Self {
        Self::from(cause).context(format_args!("cannot {verb} {}", path.display()))
    }

    /// Wraps another library's error, which [`downcast_ref`](Self::downcast_ref) finds again. One
    /// of Tidemill's own is returned as it is.
    pub fn wrap(
        kind: ErrorKind,
        error: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        match error.into().downcast::<Self>() {
            Ok(ours) => *ours,
            Err(error) => {
                let mut message = error.to_string();
                for cause in std::iter::successors(error.source(), |cause| cause.source()) {
                    let cause = cause.to_string();
                    if !message.contains(&cause) {
                        message = format!("{message}: {cause}");
                    }
                }
                Self(Arc::new(Link { kind, message, cause: Cause::Theirs(error) }))
            }
        }
    }

    /// Says what was being done when this error happened. The kind stays.
    #[must_use]
    pub fn context(self, message: impl fmt::Display) -> Self {
        let (kind, message) = (self.kind(), message.to_string());
        Self(Arc::new(Link { kind, message, cause: Cause::Ours(self) }))
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The error at the root of the chain, if it is an `E`: an [`io::Error`], say, or the one that
    /// your own function returned. Of an error in another process, only an `io::Error` comes along.
    pub fn downcast_ref<E: std::error::Error + 'static>(&self) -> Option<&E> {
        match &self.chain().last()?.cause {
            Cause::Theirs(error) => error.downcast_ref(),
            _ => None,
        }
    }

    /// Whether it comes from an I/O error that may be gone in a moment, as those of network file systems are.
    pub fn may_pass(&self) -> bool {
        use io::ErrorKind::*;
        let Some(Link { cause: Cause::Theirs(root), .. }) = self.chain().last() else {
            return false;
        };
        let causes = std::iter::successors(Some(&**root as &dyn std::error::Error), |e| e.source());
        causes.filter_map(|cause| cause.downcast_ref::<io::Error>()).any(|cause| {
            let inner = cause.get_ref().and_then(|inner| inner.downcast_ref::<Self>());
            inner.is_some_and(Self::may_pass)
                || cause.raw_os_error() == Some(libc::EIO)
                || matches!(
                    cause.kind(),
                    Interrupted
                        | TimedOut
                        | WouldBlock
                        | StaleNetworkFileHandle
                        | ConnectionReset
                        | ConnectionAborted
                        | NotConnected
                        | NetworkDown
                        | NetworkUnreachable
                        | HostUnreachable
                )
        })
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "the job was cancelled")
    }

    pub(crate) fn panicked(payload: &(dyn std::any::Any + Send)) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
        Self::new(ErrorKind::Panic, format_args!("panicked: {}", text.unwrap_or("no message")))
    }

    fn chain(&self) -> impl Iterator<Item = &Link> {
        std::iter::successors(Some(&*self.0), |link| match &link.cause {
            Cause::Ours(cause) => Some(&*cause.0),
            _ => None,
        })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (depth, link) in self.chain().enumerate() {
            write!(f, "{}{}", if depth == 0 { "" } else { ": " }, link.message)?;
        }
        Ok(())
    }
}

/// The same as `Display`, since this is what `unwrap` and a failing `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::wrap(ErrorKind::Io, error))
    }
}

impl From<tidemill_spill::Error> for Error {
    fn from(error: tidemill_spill::Error) -> Self {
        use tidemill_spill::Error::*;
        let kind = match error {
            OverBudget { .. } | Allocation { .. } => ErrorKind::Memory,
            DiskLimit { .. } | SpillQuota { .. } | Disk { .. } | Shelf { .. } | Damaged { .. } => {
                ErrorKind::Spill
            }
            Checkpoint { .. } => ErrorKind::Checkpoint,
            Encode(_) | Decode(_) => ErrorKind::Serialize,
        };
        Self::wrap(kind, error)
    }
}

/// An error on its way to another process.
#[derive(Serialize, Deserialize)]
pub(crate) struct SentError {
    kind: ErrorKind,
    message: String,
    os_error: Option<i32>,
    may_pass: bool,
}

impl From<Error> for SentError {
    fn from(error: Error) -> Self {
        let os_error = error.downcast_ref().and_then(io::Error::raw_os_error);
        Self {
            kind: error.kind(),
            message: error.to_string(),
            os_error,
            may_pass: error.may_pass(),
        }
    }
}

impl From<SentError> for Error {
    fn from(SentError { kind, message, os_error, may_pass }: SentError) -> Self {
        let root = os_error.map(io::Error::from_raw_os_error);
        let root = root.or_else(|| may_pass.then(|| io::ErrorKind::Interrupted.into()));
        let cause = root.map_or(Cause::None, |root| Cause::Theirs(Box::new(root)));
        Self(Arc::new(Link { kind, message, cause }))
    }
}

/// Runs code that may be a user's, and turns its panic into an error.
pub(crate) fn catch_panic<T>(code: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(code))
        .unwrap_or_else(|payload| Err(Error::panicked(&*payload)))
}

/// Drops what may hold a user's values. The panic hook has already reported a panic in their `Drop`.
pub(crate) fn drop_guarded<T>(value: T) {
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(value)));
}
