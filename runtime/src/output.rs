//! Output files that appear whole or not at all.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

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
        let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let create =
            |path: &Path| File::options().read(true).write(true).create_new(true).open(path);
        let draft =
            tempfile::Builder::new().prefix(".tidemill-").suffix(".part").make_in(dir, create);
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
            Ok(_) if !overwrite => Err(Error::invalid(format_args!(
                "{} exists already; remove it, or ask to overwrite it",
                path.display()
            ))),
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
