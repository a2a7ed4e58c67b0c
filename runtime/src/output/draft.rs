//! An output in the making, under a hidden name beside its own.
//!
//! Its writer holds a lock on it, so one that no one has locked was left by a run that died.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64;

use crate::engine::Seat;
use crate::error::{HICCUPS_MAX, pause_after};
use crate::{Activity, Error, Result, Task};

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
fn prefix(output: &Path) -> String {
    format!(
        ".tidemill-{:016x}-",
        xxh3_64(output.file_name().unwrap_or_default().as_encoded_bytes())
    )
}

fn open(path: &Path, is_dir: bool, is_new: bool) -> io::Result<File> {
    if is_dir && is_new {
        std::fs::create_dir(path)?;
    }
    let (mut options, is_file) = (File::options(), !is_dir);
    options.read(true).write(is_file).create_new(is_file && is_new);
    let handle = options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
    match handle.try_lock() {
        Err(TryLockError::WouldBlock) => Err(io::Error::other("another run is writing it")),
        // Some file systems have no locks.
        _ => Ok(handle),
    }
}

fn remove(path: &Path) {
    let _ = std::fs::remove_file(path).or_else(|_| std::fs::remove_dir_all(path));
}

/// Calls `make` with new names for a draft of `output`, until one is free.
pub(super) fn with_new_name<T>(
    output: &Path,
    make: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<(T, PathBuf)> {
    let (prefix, mut names) = (prefix(output), tempfile::Builder::new());
    Ok(names.prefix(&prefix).suffix(".part").make_in(parent(output), make)?.keep()?)
}

impl Draft {
    /// A new draft, or the one that `task` made in an earlier run of its job.
    pub fn create(output: &Path, is_dir: bool, task: Option<&Task>) -> Result<Self> {
        let create = || {
            let Some((task, id)) = task.and_then(|task| Some((task, task.lasting_id()?))) else {
                let (handle, path) = with_new_name(output, |path| open(path, is_dir, true))?;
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
            let handle = open(&path, is_dir, found.is_none())?;
            Ok(Self { path, handle, output: output.into(), is_resumable: true })
        };
        create().map_err(|cause| Error::io("write", output, cause))
    }

    /// What writes to a file of the draft, or to the draft itself, and tells the checkpoint.
    pub fn writer(&self, name: Option<&str>) -> Writer {
        let output = name.map_or(self.output.clone(), |name| self.output.join(name));
        Writer {
            output,
            draft: self.is_resumable.then(|| self.path.clone()),
            name: name.map(Into::into),
        }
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
        for found in parent(&self.output).read_dir().into_iter().flatten().flatten() {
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

#[derive(Debug)]
pub(super) struct Writer {
    pub output: PathBuf,
    draft: Option<PathBuf>,
    name: Option<String>,
}

impl Writer {
    /// The task that appends to an output cannot be run again, so a hiccup is waited out here.
    pub fn write_at(&self, file: &File, bytes: &[u8], offset: u64) -> Result<()> {
        let write = || std::os::unix::fs::FileExt::write_all_at(file, bytes, offset);
        let mut hiccups = 0;
        while let Err(cause) = Activity::Write.time(write) {
            let (error, seat) = (Error::io("write", &self.output, cause), Seat::current());
            hiccups += 1;
            match seat.filter(|_| error.may_pass() && hiccups <= HICCUPS_MAX) {
                Some(seat) => seat.pause(pause_after(hiccups)),
                None => return Err(error),
            }
        }
        if let Some((draft, seat)) =
            self.draft.as_ref().and_then(|draft| Some((draft, Seat::current()?)))
        {
            seat.writes.borrow_mut().add(draft, self.name.as_deref(), offset, bytes);
        }
        Ok(())
    }
}
