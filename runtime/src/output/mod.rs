//! Output files and directories that appear whole or not at all.

mod draft;

use std::fs::File;
use std::path::{Path, PathBuf};

pub use draft::parent;
use draft::{Draft, Writer};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::{Error, Result, Task};

/// A file that is being written under a hidden name beside its own. Dropping it removes it.
#[derive(Debug)]
pub struct OutputFile {
    draft: Draft,
    writer: Writer,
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
        Ok(Self { writer: draft.writer(None), draft, overwrite })
    }

    /// Where an output at `path` really is, whatever the current directory and the links on the way.
    pub fn place(path: &Path) -> Option<[std::ffi::OsString; 2]> {
        let folder = parent(path).canonicalize().ok()?;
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
        self.writer.write_at(&self.draft.handle, bytes, offset)
    }

    /// Gives the file its name, and the permissions of any that it replaces.
    ///
    /// # Errors
    /// If it cannot be renamed.
    pub fn commit(self) -> Result<()> {
        let Self { mut draft, overwrite, .. } = self;
        let mut commit = || {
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

/// A directory that is being written under a hidden name beside its own. Dropping it removes it.
#[derive(Debug)]
pub struct OutputDir {
    draft: Draft,
    overwrite: bool,
}

impl OutputDir {
    /// Starts writing the directory at `path`. See [`check`](Self::check) for `marks`.
    ///
    /// # Errors
    /// If something is in the way, or its parent cannot be written to.
    pub fn create(path: &Path, overwrite: bool, marks: &[&str]) -> Result<Self> {
        Self::open(path, overwrite, marks, None)
    }

    /// Like [`OutputFile::resume`], for a directory whose files are each written by one task.
    ///
    /// # Errors
    /// As for [`create`](Self::create).
    pub fn resume(task: &Task, path: &Path, overwrite: bool, marks: &[&str]) -> Result<Self> {
        Self::open(path, overwrite, marks, Some(task))
    }

    fn open(path: &Path, overwrite: bool, marks: &[&str], task: Option<&Task>) -> Result<Self> {
        Self::check(path, overwrite, marks)?;
        // A link keeps pointing at the output.
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        Ok(Self { draft: Draft::create(&path, true, task)?, overwrite })
    }

    /// Checks that nothing is in the way of an output at `path`. Even with `overwrite`, a directory is
    /// replaced only if it is empty or holds a file named in `marks`, which shows it to be of this kind.
    ///
    /// # Errors
    /// If something is.
    pub fn check(path: &Path, overwrite: bool, marks: &[&str]) -> Result<()> {
        if !path.exists() {
            return Ok(());
        }
        let is_empty = path.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        if !is_empty && !marks.iter().any(|mark| path.join(mark).is_file()) {
            let path = path.display();
            return Err(Error::invalid(format_args!(
                "{path} exists and holds something else, so it is never replaced"
            )));
        }
        if overwrite { Ok(()) } else { Err(exists(path)) }
    }

    /// Creates the file at a relative path, with the directories that lead to it. Each call of what this
    /// returns appends to the file.
    ///
    /// # Errors
    /// If the disk is full or fails.
    pub fn file(&self, name: &str) -> Result<impl FnMut(&[u8]) -> Result<()> + use<>> {
        let (draft, writer) = (self.draft.path.join(name), self.draft.writer(Some(name)));
        let nested =
            |_| std::fs::create_dir_all(parent(&draft)).and_then(|()| File::create(&draft));
        let file = File::create(&draft).or_else(nested);
        let (file, mut len) = (file.map_err(|cause| Error::io("write", &writer.output, cause))?, 0);
        Ok(move |bytes: &[u8]| {
            writer.write_at(&file, bytes, len).map(|()| len += bytes.len() as u64)
        })
    }

    /// Takes over, by hard links, what the directory that it replaces has and it has not, except for these of its
    /// entries.
    ///
    /// # Errors
    /// If they can be neither linked nor copied.
    pub fn keep_others(&mut self, except: &[String]) -> Result<()> {
        let mut folders = vec![PathBuf::new()];
        let mut keep = || {
            self.draft.retire()?;
            while let Some(folder) = folders.pop() {
                std::fs::create_dir_all(self.draft.path.join(&folder))?;
                for entry in self.draft.output.join(&folder).read_dir()? {
                    let entry = entry?;
                    let name = folder.join(entry.file_name());
                    let new = self.draft.path.join(&name);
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
        keep().map_err(|cause| Error::io("write", &self.draft.output, cause))
    }

    /// Gives the directory its name, and the permissions of any that it replaces.
    ///
    /// # Errors
    /// If it cannot be renamed.
    pub fn commit(mut self) -> Result<()> {
        let retired = self.draft.retire();
        let (draft, path) = (&self.draft.path, &self.draft.output);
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
        self.draft.remove_others();
        Ok(())
    }
}

fn exists(path: &Path) -> Error {
    Error::invalid(format_args!(
        "{} exists already; remove it, or ask to overwrite it",
        path.display()
    ))
}
