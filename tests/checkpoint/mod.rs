//! A job that is started again does only what is missing, and never gives a stale answer.

#[cfg(feature = "cli")]
mod command;
mod files;
mod functions;

use std::path::Path;

use tidemill::ErrorKind;
use tidemill::prelude::*;

use crate::support::*;

fn saving(dir: &Path) -> Runtime {
    limited("256MiB").checkpoint(dir.join("saved")).build().unwrap()
}

#[test]
fn two_runs_cannot_share_a_directory() {
    let dir = tempfile::tempdir().unwrap();
    let first = saving(dir.path());
    let error = limited("256MiB").checkpoint(dir.path().join("saved")).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Checkpoint);
    assert_mentions(&error, &["saved", "another run is using it"]);
    drop(first);
    assert_eq!(saving(dir.path()).compute(Bag::range(0..5u64).sum()).unwrap(), 10);
}
