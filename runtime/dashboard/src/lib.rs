//! Tidemill's dashboard: a live page of tasks, stages and memory, and the same view as one file.
//!
//! A [`Dashboard`] observes a runtime, and keeps a bounded history. It can be [served](Dashboard::serve)
//! on loopback, [mounted](Dashboard::scope) in an actix-web service, or [saved](Dashboard::report).
//!
//! ```
//! use tidemill_dashboard::Dashboard;
//! use tidemill_runtime::Runtime;
//!
//! let dashboard = Dashboard::new()?;
//! let runtime = Runtime::builder().observer(dashboard.clone()).build()?;
//! let server = dashboard.serve(0)?;
//! assert!(server.url().starts_with("http://127.0.0.1:"));
//! # Ok::<(), tidemill_runtime::Error>(())
//! ```

mod history;
mod jobs;
mod page;
mod server;
mod timeline;

use std::path::Path;
use std::sync::Arc;

pub use actix_web;
use history::History;
use parking_lot::Mutex;
pub use server::Server;
use tidemill_runtime::{Error, ErrorKind, Event, Observer, OutputFile, Result};

/// What a runtime has done lately. Give it to [`Builder::observer`](tidemill_runtime::Builder::observer).
/// Clones share it.
#[derive(Clone)]
pub struct Dashboard {
    history: Arc<Mutex<History>>,
    token: Arc<str>,
}

fn secret() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|cause| Error::new(ErrorKind::Io, cause).context("cannot make a token"))?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}

impl Dashboard {
    /// An empty one, with a new token.
    ///
    /// # Errors
    /// If the operating system gives no random bytes.
    pub fn new() -> Result<Self> {
        Ok(Self { history: Arc::new(Mutex::new(History::new())), token: secret()?.into() })
    }

    /// What each request must give as its parameter `token`.
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Saves the page as it is now, with all of its history, as one file that needs nothing else.
    ///
    /// # Errors
    /// If the file cannot be written, or exists and is not an earlier report.
    pub fn report(&self, path: impl AsRef<Path>) -> Result<()> {
        let (path, view) = (path.as_ref(), self.history.lock().view(None, None));
        OutputFile::write(path, page::is_at(path), page::html(Some(&view))?.as_bytes())
    }

    /// Finds out, before the work, whether a [report](Self::report) could be saved at `path`.
    ///
    /// # Errors
    /// As for `report`.
    pub fn check_report(path: &Path) -> Result<()> {
        OutputFile::create(path, page::is_at(path)).map(drop)
    }
}

impl Observer for Dashboard {
    fn observe(&self, event: &Event<'_>) {
        self.history.lock().observe(event);
    }

    fn wants_tasks(&self) -> bool {
        false
    }

    fn wants_work(&self) -> bool {
        true
    }
}

impl std::fmt::Debug for Dashboard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Dashboard")
    }
}
