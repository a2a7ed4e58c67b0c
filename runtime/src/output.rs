//! Output files and directories that appear whole or not at all.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use tempfile::{NamedTempFile, TempDir};

use crate::{Error, Result};

/// A file that is being written under a hidden name beside its own. Dropping it removes it.
#[derive(Debug)]
pub struct OutputFile {
    draft: NamedTempFile,
    path: PathBuf,
    overwrite: bool,
}

impl OutputFile {
    /// Starts writing the file at `path`.
    ///
    /// # Errors
    /// If it exists and `overwrite` is not set, or its directory cannot be written to.
    pub fn create(path: &Path, overwrite: bool) -> Result<Self> {
        Self::check(path, overwrite)?;

        let create =
            |path: &Path| File::options().read(true).write(true).create_new(true).open(path);
        let draft = drafts().make_in(parent(path), create);
        let draft = draft.map_err(|cause| Error::io("write", path, cause))?;
        Ok(Self { draft, path: path.into(), overwrite })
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
        std::os::unix::fs::FileExt::write_all_at(self.draft.as_file(), bytes, offset)
            .map_err(|cause| Error::io("write", &self.path, cause))
    }

    /// Gives the file its name, and the permissions of any that it replaces.
    ///
    /// # Errors
    /// If it cannot be renamed.
    pub fn commit(self) -> Result<()> {
        let Self { draft, path, overwrite } = self;
        let failed = |cause| Error::io("write", &path, cause);
        if let Ok(old) = path.metadata() {
            let permissions = Permissions::from_mode(old.permissions().mode());
            draft.as_file().set_permissions(permissions).map_err(failed)?;
        }
        let named = if overwrite { draft.persist(&path) } else { draft.persist_noclobber(&path) };
        named.map(drop).map_err(|error| failed(error.error))
    }
}

/// A directory that is being written under a hidden name beside its own. Dropping it removes it.
#[derive(Debug)]
pub struct OutputDir {
    draft: TempDir,
    path: PathBuf,
    overwrite: bool,
}

impl OutputDir {
    /// Starts writing the directory at `path`. See [`check`](Self::check) for `marks`.
    ///
    /// # Errors
    /// If something is in the way, or its parent cannot be written to.
    pub fn create(path: &Path, overwrite: bool, marks: &[&str]) -> Result<Self> {
        Self::check(path, overwrite, marks)?;
        // A link keeps pointing at the output.
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        let draft =
            drafts().tempdir_in(parent(&path)).map_err(|cause| Error::io("write", &path, cause))?;
        Ok(Self { draft, path, overwrite })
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
        let (draft, path) = (self.draft.path().join(name), self.path.join(name));
        let failed = move |cause| Error::io("write", &path, cause);
        let nested =
            |_| std::fs::create_dir_all(parent(&draft)).and_then(|()| File::create(&draft));
        let mut file = File::create(&draft).or_else(nested).map_err(&failed)?;
        Ok(move |bytes: &[u8]| std::io::Write::write_all(&mut file, bytes).map_err(&failed))
    }

    /// Takes over, by hard links, what the directory that it replaces has and it has not, except for these of its
    /// entries.
    ///
    /// # Errors
    /// If they can be neither linked nor copied.
    pub fn keep_others(&self, except: &[String]) -> Result<()> {
        let mut folders = vec![PathBuf::new()];
        let mut keep = || {
            while let Some(folder) = folders.pop() {
                std::fs::create_dir_all(self.draft.path().join(&folder))?;
                for entry in self.path.join(&folder).read_dir()? {
                    let entry = entry?;
                    let name = folder.join(entry.file_name());
                    let new = self.draft.path().join(&name);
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
        keep().map_err(|cause| Error::io("write", &self.path, cause))
    }

    /// Gives the directory its name, and the permissions of any that it replaces.
    ///
    /// # Errors
    /// If it cannot be renamed.
    pub fn commit(self) -> Result<()> {
        let (draft, path) = (self.draft.path(), &self.path);
        let commit = || match path.metadata() {
            Ok(old) if self.overwrite => {
                std::fs::set_permissions(draft, old.permissions())?;
                // The old one takes the draft's name, and is removed with it.
                renameat_with(CWD, draft, CWD, path, RenameFlags::EXCHANGE).or_else(|_| {
                    // Network file systems cannot swap two names.
                    let aside = drafts().tempdir_in(parent(path))?;
                    std::fs::rename(path, aside.path())?;
                    std::fs::rename(draft, path)
                        .inspect_err(|_| _ = std::fs::rename(aside.keep(), path))
                })
            }
            _ => std::fs::rename(draft, path),
        };
        commit().map_err(|cause| Error::io("write", path, cause))
    }
}

fn drafts() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".tidemill-").suffix(".part");
    builder
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn exists(path: &Path) -> Error {
    Error::invalid(format_args!(
        "{} exists already; remove it, or ask to overwrite it",
        path.display()
    ))
}
