//! An output in the making, under a hidden name beside its own.
//!
//! Its writer holds a lock on it, so one that no one has locked was left by a run that died. The draft of
//! a file in object storage is in the spill directory.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64;

use super::DraftRef;
use crate::engine::Seat;
use crate::{Error, Result, Task, storage};

#[derive(Debug)]
pub(super) struct Draft {
    pub path: PathBuf,
    /// The file or the directory itself.
    pub handle: File,
    pub output: PathBuf,
    /// Whether a later run may go on with it, so that it stays when it is dropped.
    is_resumable: bool,
}

/// The folder that `path` is in, which is `.` for a bare name.
pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The start of the names of an output's drafts.
pub(super) fn prefix(output: &Path) -> String {
    format!(
        ".tidemill-{:016x}-",
        xxh3_64(output.file_name().unwrap_or_default().as_encoded_bytes())
    )
}

fn open(path: &Path, is_dir: bool, is_new: bool, is_private: bool) -> io::Result<File> {
    if is_dir && is_new {
        std::fs::create_dir(path)?;
    }
    let (mut options, is_file) = (File::options(), !is_dir);
    options.read(true).write(is_file).create_new(is_file && is_new);
    options.mode(if is_private { 0o600 } else { 0o666 });
    let handle = options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
    match handle.try_lock() {
        Err(TryLockError::WouldBlock) => Err(io::Error::other("another run is writing it")),
        // Some file systems have no locks.
        _ => Ok(handle),
    }
}

fn remove(path: &Path) {
    if std::fs::remove_file(path).is_err() {
        storage::remove_all(path);
    }
}

/// Calls `make` with new names for a draft of `output`, until one is free.
fn with_new_name<T>(
    output: &Path,
    make: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<(T, PathBuf)> {
    let (prefix, mut names) = (prefix(output), tempfile::Builder::new());
    let dir = std::path::absolute(storage::scratch_dir(output))?;
    if storage::is_url(output) {
        std::fs::create_dir_all(&dir)?;
    }
    Ok(names.prefix(&prefix).suffix(".part").make_in(dir, make)?.keep()?)
}

impl Draft {
    /// A new draft, or the one that `task` made in an earlier run of its job.
    pub fn create(output: &Path, is_dir: bool, task: Option<&Task>) -> Result<Self> {
        let is_url = storage::is_url(output);
        let create = || {
            let lasting =
                task.filter(|_| !is_url).and_then(|task| Some((task, task.lasting_id()?)));
            let Some((task, id)) = lasting else {
                let (handle, path) =
                    with_new_name(output, |path| open(path, is_dir, true, is_url))?;
                return Ok(Self { path, handle, output: output.into(), is_resumable: false });
            };
            let name = format!("{}{id:032x}.part", prefix(output));
            let path = parent(output).canonicalize()?.join(&name);
            let found = path.symlink_metadata().ok();
            let is_lost =
                |draft: &PathBuf| draft.ends_with(&name) && (*draft != path || found.is_none());
            if task.cell().journal().is_some_and(|own| own.drafts.lock().iter().any(is_lost)) {
                return Err(io::Error::other(
                    "its draft was removed just now; start the job again",
                ));
            }
            // Its name can be guessed, and whoever owns it could change the output.
            if let Some(found) = &found
                && found.uid() != tempfile::tempfile_in(parent(output))?.metadata()?.uid()
            {
                return Err(io::Error::other(format!("{} is another user's", path.display())));
            }
            let handle = open(&path, is_dir, found.is_none(), false)?;
            Ok(Self { path, handle, output: output.into(), is_resumable: true })
        };
        create().map_err(|cause| Error::io("write", output, cause))
    }

    pub fn reference(&self) -> DraftRef {
        DraftRef::new(&self.path, &self.output, self.is_resumable)
    }

    /// Renames it so that no later run goes on with it, before it gets anything but its tasks' work.
    pub fn retire(&mut self) -> io::Result<()> {
        if self.is_resumable {
            self.path = with_new_name(&self.output, |name| std::fs::rename(&self.path, name))?.1;
            self.is_resumable = false;
        }
        Ok(())
    }

    /// In a job with a checkpoint, removes the drafts of the same output that earlier runs have left.
    pub fn remove_others(&self) {
        if Seat::current().is_none_or(|seat| seat.job.journal().is_none()) {
            return;
        }
        let prefix = prefix(&self.output);
        for found in parent(&self.path).read_dir().into_iter().flatten().flatten() {
            let is_draft = found.file_name().to_string_lossy().starts_with(&prefix);
            if is_draft && File::open(found.path()).is_ok_and(|file| file.try_lock().is_ok()) {
                remove(&found.path());
            }
        }
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_resumable {
            remove(&self.path);
        }
        // A child that another thread is starting has it open too, until it runs its program.
        let _ = self.handle.unlock();
    }
}
