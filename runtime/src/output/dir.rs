//! An output that is a directory.

use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::draft::Draft;
use super::prefix::Prefix;
use super::{DraftRef, check_url, exists, parent, parts};
use crate::{Error, Result, Task, storage};

/// A directory that is being written under a hidden name beside its own. Dropping it removes it.
#[derive(Debug)]
pub struct OutputDir {
    place: Place,
    overwrite: bool,
}

#[derive(Debug)]
enum Place {
    Local(Draft),
    Objects(Prefix),
}

impl OutputDir {
    /// Starts writing the directory at `path`. See [`check`](Self::check) for `marks`.
    ///
    /// # Errors
    /// If something is in the way, or its parent cannot be written to.
    pub fn create(path: &Path, overwrite: bool, marks: &[&str]) -> Result<Self> {
        Self::open(path, overwrite, marks, None)
    }

    /// Like [`OutputFile::resume`](super::OutputFile::resume), for a directory whose files are each
    /// written by one task.
    ///
    /// # Errors
    /// As for [`create`](Self::create).
    pub fn resume(task: &Task, path: &Path, overwrite: bool, marks: &[&str]) -> Result<Self> {
        Self::open(path, overwrite, marks, Some(task))
    }

    fn open(path: &Path, overwrite: bool, marks: &[&str], task: Option<&Task>) -> Result<Self> {
        Self::check(path, overwrite, marks)?;
        if storage::is_url(path) {
            return Ok(Self { place: Place::Objects(Prefix::new(path, marks)), overwrite });
        }
        // A link keeps pointing at the output.
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        Ok(Self { place: Place::Local(Draft::create(&path, true, task)?), overwrite })
    }

    /// Checks that nothing is in the way of an output at `path`. Even with `overwrite`, a directory is
    /// replaced only if it is empty or holds a file named in `marks`, which shows it to be of this kind.
    ///
    /// # Errors
    /// If something is.
    pub fn check(path: &Path, overwrite: bool, marks: &[&str]) -> Result<()> {
        check_url(path)?;
        let (is_there, is_empty) = if storage::is_url(path) {
            let first = storage::objects::list_all(path, 1)
                .map_err(|cause| Error::io("list", path, cause))?;
            (!first.is_empty() || storage::is_file(path)?, false)
        } else {
            (path.exists(), path.read_dir().is_ok_and(|mut entries| entries.next().is_none()))
        };
        if !is_there {
            return Ok(());
        }
        if !is_empty
            && !marks.iter().any(|mark| storage::is_file(&path.join(mark)).unwrap_or(false))
        {
            let path = path.display();
            return Err(Error::invalid(format_args!(
                "{path} exists and holds something else, so it is never replaced"
            )));
        }
        if overwrite { Ok(()) } else { Err(exists(path)) }
    }

    /// What its files are created by, in any task.
    pub fn draft(&self) -> DraftRef {
        match &self.place {
            Place::Local(draft) => draft.reference(),
            Place::Objects(prefix) => prefix.reference(),
        }
    }

    /// Writes a whole file at a relative path.
    ///
    /// # Errors
    /// If the disk is full or fails.
    pub fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let mut file = self.draft().create(name)?;
        file.append(bytes)?;
        file.finish()
    }

    /// Takes over, by hard links, what the directory that it replaces has and it has not, except for these of its
    /// entries.
    ///
    /// # Errors
    /// If they can be neither linked nor copied.
    pub fn keep_others(&mut self, except: &[String]) -> Result<()> {
        let draft = match &mut self.place {
            Place::Local(draft) => draft,
            Place::Objects(prefix) => {
                prefix.replaced = Some(except.into());
                return Ok(());
            }
        };
        let mut folders = vec![PathBuf::new()];
        let mut keep = || {
            draft.retire()?;
            while let Some(folder) = folders.pop() {
                std::fs::create_dir_all(draft.path.join(&folder))?;
                for entry in draft.output.join(&folder).read_dir()? {
                    let entry = entry?;
                    let name = folder.join(entry.file_name());
                    let new = draft.path.join(&name);
                    if except.iter().any(|except| name == Path::new(except)) {
                        continue;
                    }
                    if entry.path().is_dir() {
                        folders.push(name);
                    } else if !new.exists() {
                        std::fs::hard_link(entry.path(), &new)
                            .or_else(|_| std::fs::copy(entry.path(), &new).map(drop))?;
                    }
                }
            }
            Ok(())
        };
        keep().map_err(|cause| Error::io("write", &draft.output, cause))
    }

    /// Gives the directory its name, and the permissions of any that it replaces.
    ///
    /// # Errors
    /// If it cannot be renamed.
    pub fn commit(mut self) -> Result<()> {
        let own = match &mut self.place {
            Place::Local(draft) => draft,
            Place::Objects(prefix) => {
                return prefix
                    .commit(self.overwrite)
                    .map_err(|cause| Error::io("write", &prefix.output, cause));
            }
        };
        let retired = own.retire();
        let (draft, path) = (&own.path, &own.output);
        storage::remove_all(&draft.join(parts::ATTEMPTS));
        let commit = |()| match path.metadata() {
            Ok(old) if self.overwrite => {
                std::fs::set_permissions(draft, old.permissions())?;
                // The old one takes the draft's name, and is removed with it.
                renameat_with(CWD, draft, CWD, path, RenameFlags::EXCHANGE).or_else(|_| {
                    // Network file systems cannot swap two names.
                    let aside =
                        tempfile::Builder::new().prefix(".tidemill-").tempdir_in(parent(path))?;
                    std::fs::rename(path, aside.path())?;
                    std::fs::rename(draft, path)
                        .inspect_err(|_| _ = std::fs::rename(aside.keep(), path))
                })
            }
            _ => std::fs::rename(draft, path),
        };
        retired.and_then(commit).map_err(|cause| Error::io("write", path, cause))?;
        own.remove_others();
        Ok(())
    }
}
