//! Writes parts of a draft, from any task in any process.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::engine::Seat;
use crate::error::{HICCUPS_MAX, pause_after};
use crate::storage::{self, objects};
use crate::{Activity, Error, Result};

/// The folder of a draft in which worker processes write its files, before they give them their names.
pub(super) const ATTEMPTS: &str = ".tidemill-attempts";

/// Names the draft of an [`OutputFile`](crate::OutputFile) or an [`OutputDir`](crate::OutputDir), for the
/// tasks that write to it. It can be sent to another process, and is of use while that output lives.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DraftRef {
    path: OsString,
    output: OsString,
    is_resumable: bool,
}

/// A draft that is a file, open for writing.
#[derive(Debug)]
pub struct DraftFile {
    file: File,
    /// For messages.
    output: PathBuf,
    /// The draft and the file in it, if a checkpoint has to know what is written.
    watched: Option<(PathBuf, Option<String>)>,
}

/// A new file of a draft that is a directory. It is not there for sure until it is [finished](Self::finish).
#[derive(Debug)]
#[must_use]
pub struct DraftMember {
    file: DraftFile,
    len: u64,
    path: PathBuf,
    /// Where it is meanwhile, if that is another place of the draft.
    attempt: Option<PathBuf>,
}

impl DraftRef {
    pub(super) fn new(path: &Path, output: &Path, is_resumable: bool) -> Self {
        Self { path: path.into(), output: output.into(), is_resumable }
    }

    pub(super) fn writing(&self, file: File, name: Option<&str>) -> DraftFile {
        let output = Path::new(&self.output);
        DraftFile {
            file,
            output: name.map_or(output.into(), |name| output.join(name)),
            watched: self.is_resumable.then(|| (self.path.clone().into(), name.map(Into::into))),
        }
    }

    /// Opens the draft of a file. Tasks may write different parts of it at once, on one machine.
    ///
    /// # Errors
    /// If it is gone.
    pub fn open(&self) -> Result<DraftFile> {
        let file = File::options().write(true).custom_flags(libc::O_NOFOLLOW).open(&self.path);
        Ok(self
            .writing(file.map_err(|cause| Error::io("write", self.output.as_ref(), cause))?, None))
    }

    /// Creates the file at a relative path in the draft of a directory, with the folders that lead to it.
    ///
    /// # Errors
    /// If the draft is gone, or the disk is full or fails.
    pub fn create(&self, name: &str) -> Result<DraftMember> {
        let root = Path::new(&self.path);
        // A worker that was given up for lost may still be writing the same file.
        let is_rivalled =
            !storage::is_url(root) && Seat::current().is_some_and(|seat| seat.uplink.is_some());
        let attempt = is_rivalled.then(|| format!("{ATTEMPTS}/{:016x}", storage::random()));
        let create = || {
            if storage::is_url(root) {
                let dir = storage::scratch_dir(root);
                return std::fs::create_dir_all(&dir).and_then(|()| tempfile::tempfile_in(dir));
            }
            let first = attempt.as_deref().unwrap_or(name);
            if is_rivalled {
                create_folders(root, name)?;
            }
            // What a killed run left is written over. Emptying it would wait for the disk, behind all
            // that the run wrote.
            let open =
                || File::options().write(true).create(true).truncate(false).open(root.join(first));
            open().or_else(|_| create_folders(root, first).and_then(|()| open()))
        };
        let file = create()
            .map_err(|cause| Error::io("write", &Path::new(&self.output).join(name), cause))?;
        let (path, attempt) = (root.join(name), attempt.map(|attempt| root.join(attempt)));
        Ok(DraftMember { file: self.writing(file, Some(name)), len: 0, path, attempt })
    }
}

/// Never `root` itself, which is gone if the job is.
fn create_folders(root: &Path, name: &str) -> io::Result<()> {
    name.match_indices('/').try_for_each(|(end, _)| {
        match std::fs::create_dir(root.join(&name[..end])) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            created => created,
        }
    })
}

impl DraftFile {
    /// Writes `bytes` at `offset`.
    ///
    /// # Errors
    /// If the disk is full or fails.
    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        // The task that appends to an output cannot be run again, so a hiccup is waited out here.
        let mut hiccups = 0;
        while let Err(cause) = Activity::Write.time(|| self.file.write_all_at(bytes, offset)) {
            let (error, seat) = (Error::io("write", &self.output, cause), Seat::current());
            hiccups += 1;
            match seat.filter(|_| error.may_pass() && hiccups <= HICCUPS_MAX) {
                Some(seat) => seat.pause(pause_after(hiccups)),
                None => return Err(error),
            }
        }
        if let Some((draft, name)) = &self.watched
            && let Some(seat) = Seat::current()
        {
            seat.writes.borrow_mut().add(draft, name.as_deref(), offset, bytes);
        }
        Ok(())
    }
}

impl DraftMember {
    /// Adds `bytes` at its end.
    ///
    /// # Errors
    /// If the disk is full or fails.
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_at(bytes, self.len).map(|()| self.len += bytes.len() as u64)
    }

    /// Puts it in its place.
    ///
    /// # Errors
    /// If the disk fails, or it cannot be uploaded.
    pub fn finish(self) -> Result<()> {
        let file = &self.file.file;
        let finished = match &self.attempt {
            Some(attempt) => std::fs::rename(attempt, &self.path),
            None if storage::is_url(&self.path) => {
                Activity::Write.time(|| objects::upload(&self.path, file, true))
            }
            None => file.metadata().and_then(|now| match now.len() > self.len {
                true => file.set_len(self.len),
                false => Ok(()),
            }),
        };
        finished.map_err(|cause| Error::io("write", &self.file.output, cause))
    }
}

impl io::Write for DraftMember {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
