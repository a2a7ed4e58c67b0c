//! Output files and directories that appear whole or not at all.

mod dir;
mod draft;
mod parts;
mod prefix;

use std::path::Path;

pub use dir::OutputDir;
use draft::Draft;
pub use draft::parent;
pub use parts::{DraftFile, DraftMember, DraftRef};

use crate::storage::{self, objects};
use crate::{Activity, Error, Result, Task};

/// A file that is being written under a hidden name beside its own. Dropping it removes it.
#[derive(Debug)]
pub struct OutputFile {
    draft: Draft,
    writer: DraftFile,
    overwrite: bool,
}

impl OutputFile {
    /// Starts writing the file at `path`.
    ///
    /// # Errors
    /// If it exists and `overwrite` is not set, or its directory cannot be written to.
    pub fn create(path: &Path, overwrite: bool) -> Result<Self> {
        Self::open(path, overwrite, None)
    }

    /// Like [`create`](Self::create), for a file that later tasks each write their own parts of. If the
    /// job has a checkpoint the draft outlives it, and the same task of the next run gets it again with
    /// those parts. The task's fingerprint must cover the file's layout and its [place](Self::place).
    ///
    /// # Errors
    /// As for [`create`](Self::create).
    pub fn resume(task: &Task, path: &Path, overwrite: bool) -> Result<Self> {
        Self::open(path, overwrite, Some(task))
    }

    fn open(path: &Path, overwrite: bool, task: Option<&Task>) -> Result<Self> {
        Self::check(path, overwrite)?;
        let draft = Draft::create(path, false, task)?;
        let file = draft.handle.try_clone().map_err(|cause| Error::io("write", path, cause))?;
        Ok(Self { writer: draft.reference().writing(file, None), draft, overwrite })
    }

    /// What other tasks write to it by.
    pub fn draft(&self) -> DraftRef {
        self.draft.reference()
    }

    /// Where an output at `path` really is, whatever the current directory and the links on the way.
    /// `None` for a URL, whose draft no later run goes on with.
    pub fn place(path: &Path) -> Option<[std::ffi::OsString; 2]> {
        let folder = parent(path).canonicalize().ok().filter(|_| !storage::is_url(path))?;
        let own = path
            .canonicalize()
            .unwrap_or_else(|_| folder.join(path.file_name().unwrap_or_default()));
        Some([folder.into(), own.into()])
    }

    /// Checks that nothing is in the way of an output at `path`.
    ///
    /// # Errors
    /// If something is.
    pub fn check(path: &Path, overwrite: bool) -> Result<()> {
        check_url(path)?;
        if storage::is_url(path) {
            return if storage::is_file(path)? && !overwrite { Err(exists(path)) } else { Ok(()) };
        }
        match path.metadata() {
            Ok(found) if !found.is_file() => {
                Err(Error::invalid(format_args!("{} exists and is not a file", path.display())))
            }
            Ok(_) if !overwrite => Err(exists(path)),
            _ => Ok(()),
        }
    }

    /// Writes a whole file at once.
    ///
    /// # Errors
    /// As for [`create`](Self::create), [`write_at`](Self::write_at) and [`commit`](Self::commit).
    pub fn write(path: &Path, overwrite: bool, bytes: &[u8]) -> Result<()> {
        let output = Self::create(path, overwrite)?;
        output.write_at(bytes, 0)?;
        output.commit()
    }

    /// Writes `bytes` at `offset`. Several threads may write different parts at once.
    ///
    /// # Errors
    /// If the disk is full or fails.
    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.writer.write_at(bytes, offset)
    }

    /// Gives the file its name, and the permissions of any that it replaces.
    ///
    /// # Errors
    /// If it cannot be renamed or uploaded.
    pub fn commit(self) -> Result<()> {
        let Self { mut draft, overwrite, .. } = self;
        let mut commit = || {
            if storage::is_url(&draft.output) {
                return Activity::Write
                    .time(|| objects::upload(&draft.output, &draft.handle, overwrite));
            }
            if let Ok(old) = draft.output.metadata() {
                draft.handle.set_permissions(old.permissions())?;
            }
            draft.retire()?;
            let (named, output) = (tempfile::TempPath::try_from_path(&draft.path)?, &draft.output);
            Ok(if overwrite { named.persist(output) } else { named.persist_noclobber(output) }?)
        };
        commit().map_err(|cause| Error::io("write", &draft.output, cause))?;
        draft.remove_others();
        Ok(())
    }
}

fn exists(path: &Path) -> Error {
    Error::invalid(format_args!(
        "{} exists already; remove it, or ask to overwrite it",
        path.display()
    ))
}

fn check_url(path: &Path) -> Result<()> {
    let is_bucket = || path.components().count() < 3;
    if storage::is_web(path) || (storage::is_url(path) && is_bucket()) {
        return Err(Error::invalid(format_args!(
            "cannot write {}: an output is a path, or a key in a bucket of s3:// or gs://",
            path.display()
        )));
    }
    Ok(())
}
