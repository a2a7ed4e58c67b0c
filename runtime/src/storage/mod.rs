//! Paths that may be URLs.
//!
//! With the feature `cloud`, whatever takes a path also takes `s3://BUCKET/KEY`, `gs://BUCKET/KEY` and, to
//! read, `https://…`. These functions look at both kinds alike.

mod keys;
#[cfg_attr(not(feature = "cloud"), path = "no_objects.rs")]
pub(crate) mod objects;
mod opened;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};

pub(crate) use keys::Keys;
pub use keys::configure;
pub use opened::Opened;
use tidemill_spill::Store;

use crate::engine::Seat;
use crate::{Error, ErrorKind, Result};

fn starts_with(path: &Path, schemes: &[&str]) -> bool {
    schemes.iter().any(|scheme| path.as_os_str().as_encoded_bytes().starts_with(scheme.as_bytes()))
}

/// Whether it is in object storage or on the web.
pub fn is_url(path: &Path) -> bool {
    starts_with(path, &["s3://", "gs://"]) || is_web(path)
}

/// Whether it is on the web, where nothing can be listed or written.
pub fn is_web(path: &Path) -> bool {
    starts_with(path, &["https://", "http://"])
}

/// Whether a file or an object is there.
///
/// # Errors
/// If object storage cannot tell.
pub fn is_file(path: &Path) -> Result<bool> {
    if !is_url(path) {
        return Ok(path.is_file());
    }
    Ok(objects::head(path).map_err(|cause| Error::io("open", path, cause))?.is_some())
}

/// Whether it is a directory, or a prefix that is known to have objects.
pub fn is_dir(path: &Path) -> bool {
    match is_url(path) {
        true => !is_web(path) && objects::list_all(path, 1).is_ok_and(|found| !found.is_empty()),
        false => path.is_dir(),
    }
}

/// The entries of a directory by name, each with whether it is a directory.
///
/// # Errors
/// If it cannot be listed.
pub fn list(dir: &Path) -> Result<Vec<(PathBuf, bool)>> {
    let entries = if is_url(dir) {
        objects::list(dir).map(|names| {
            Vec::from_iter(names.into_iter().map(|(name, is_dir)| (dir.join(name), is_dir)))
        })
    } else {
        let entry = |entry: io::Result<std::fs::DirEntry>| {
            entry.map(|own| (own.path(), own.path().is_dir()))
        };
        dir.read_dir().and_then(|entries| entries.map(entry).collect())
    };
    let mut entries = entries.map_err(|cause| Error::io("list", dir, cause))?;
    entries.sort();
    Ok(entries)
}

/// Whether it has wildcards, and is not the name of something that has those characters in it.
pub fn is_glob(pattern: &Path) -> bool {
    let exists = || {
        if is_url(pattern) {
            is_file(pattern).unwrap_or(false) || is_dir(pattern)
        } else {
            pattern.exists()
        }
    };
    pattern.to_str().is_some_and(|text| text.contains(WILDCARDS)) && !is_web(pattern) && !exists()
}

const WILDCARDS: [char; 3] = ['*', '?', '['];

/// The paths that match, by name, each with whether it is a directory. Wildcards do not match hidden files.
pub(crate) fn glob(pattern: &str) -> Result<Vec<(PathBuf, bool)>> {
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let invalid = |why| Error::invalid(format_args!("`{pattern}` is not a glob: {why}"));
    if !is_url(pattern.as_ref()) {
        let found = glob::glob_with(pattern, options).map_err(invalid)?;
        let found = found.map(|path| path.map(|path| (path.clone(), path.is_dir())));
        return found.collect::<Result<_, _>>().map_err(|error| Error::wrap(ErrorKind::Io, error));
    }
    let fixed = pattern[..pattern.find(WILDCARDS).unwrap_or(0)].rfind('/').unwrap_or(0);
    let mut found = vec![(PathBuf::from(&pattern[..fixed]), true)];
    for part in pattern[fixed..].split('/').filter(|part| !part.is_empty()) {
        let (wanted, mut next) = (glob::Pattern::new(part).map_err(invalid)?, Vec::new());
        while let Some((dir, is_dir)) = found.pop() {
            let is_wanted = |(path, _): &(PathBuf, bool)| {
                path.file_name()
                    .is_some_and(|name| wanted.matches_with(&name.to_string_lossy(), options))
            };
            let entries = if is_dir { list(&dir)? } else { continue };
            if part == "**" {
                found.extend(entries.into_iter().filter(is_wanted));
                next.push((dir, true));
            } else {
                next.extend(entries.into_iter().filter(is_wanted));
            }
        }
        found = next;
    }
    found.sort();
    Ok(found)
}

/// A directory on this machine for the temporary files of an output: its own, or else the spill directory.
pub fn scratch_dir(output: &Path) -> PathBuf {
    match Seat::current() {
        _ if !is_url(output) => crate::parent(output).into(),
        Some(seat) => seat.engine().store.dir().into(),
        None => Store::new(crate::builder::variable("TIDEMILL_SPILL_DIR").map(Into::into), None)
            .dir()
            .into(),
    }
}

pub(crate) fn absolute(path: &Path) -> io::Result<PathBuf> {
    if is_url(path) { Ok(path.into()) } else { std::path::absolute(path) }
}

/// For names that no one else will pick.
pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(())
}

/// Removes a file, if it can.
pub(crate) fn remove(path: &Path) {
    let _ = if is_url(path) { objects::remove(path) } else { std::fs::remove_file(path) };
}

/// Removes a directory with all that is in it, if it can.
pub(crate) fn remove_all(dir: &Path) {
    if is_url(dir) {
        let _ = objects::remove_all(dir);
        return;
    }
    // A worker that has not heard of its job's end may still be adding files.
    let is_refilled = || {
        std::fs::remove_dir_all(dir)
            .is_err_and(|cause| cause.kind() == io::ErrorKind::DirectoryNotEmpty)
    };
    (0..8).find(|_| !is_refilled());
}
