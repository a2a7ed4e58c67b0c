//! The folder that a program and a cluster's workers pass chunks through.

use std::fs::File;
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tidemill_spill::transfer::Shelf;

use crate::storage::{self, objects};
use crate::{Error, ErrorKind, Result};

/// The file that a worker has made and not told anyone of, so that no one else would remove it.
#[derive(Debug, Clone, Default)]
pub(super) struct Unreported(Arc<Mutex<Option<PathBuf>>>);

impl Unreported {
    pub fn forget(&self) {
        self.0.lock().take();
    }

    pub fn remove(&self) {
        self.0.lock().take().inspect(|path| storage::remove(path));
    }
}

#[derive(Debug)]
pub(super) struct SharedDir {
    path: PathBuf,
    /// `None` in the program, which removes the folder when it has done with it.
    unreported: Option<Unreported>,
}

impl SharedDir {
    /// A new hidden folder in `parent`.
    pub fn create(parent: &Path) -> Result<Self> {
        const SET_GROUP: u32 = 0o2000;
        let create = || {
            let path =
                storage::absolute(parent)?.join(format!(".tidemill-{:016x}", storage::random()));
            if !storage::is_url(parent) {
                std::fs::create_dir_all(parent)?;
                // Whoever can write here can make a worker run code. A folder that hands down its group is
                // one that is meant for that group's members.
                let is_for_group = parent.metadata()?.permissions().mode() & SET_GROUP != 0;
                std::fs::DirBuilder::new().mode(0o700).create(&path)?;
                if is_for_group {
                    std::fs::set_permissions(&path, PermissionsExt::from_mode(SET_GROUP | 0o770))?;
                }
            }
            Ok(Self { path, unreported: None })
        };
        create().map_err(|cause: io::Error| {
            let message = format_args!(
                "cannot use the shared directory {}: {cause}; name another in TIDEMILL_SHARED_DIR",
                parent.display()
            );
            Error::new(ErrorKind::Scheduler, message)
        })
    }

    pub fn of_worker(path: PathBuf, unreported: Unreported) -> Self {
        Self { path, unreported: Some(unreported) }
    }

    fn file(&self, segment: u64) -> PathBuf {
        self.path.join(format!("{segment:016x}"))
    }

    fn explain(&self, cause: io::Error) -> io::Error {
        if cause.kind() != io::ErrorKind::NotFound || self.path.exists() {
            return cause;
        }
        io::Error::other(
            "a worker does not see it; set TIDEMILL_SHARED_DIR to a directory that every machine has \
             under that name, or to a prefix in object storage",
        )
    }
}

impl Shelf for SharedDir {
    fn path(&self) -> &Path {
        &self.path
    }

    fn create(&self, segment: u64) -> io::Result<File> {
        let path = self.file(segment);
        self.unreported.iter().for_each(|unreported| *unreported.0.lock() = Some(path.clone()));
        if storage::is_url(&path) {
            return tempfile::tempfile_in(storage::scratch_dir(&path));
        }
        File::create_new(path).map_err(|cause| self.explain(cause))
    }

    fn publish(&self, segment: u64, file: &File) -> io::Result<()> {
        // A network's file system sends a file when it is closed.
        if storage::is_url(&self.path) {
            objects::upload(&self.file(segment), file, true)
        } else {
            Ok(())
        }
    }

    fn read_at(&self, segment: u64, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        let path = self.file(segment);
        if storage::is_url(&path) {
            return objects::read_at(&path, bytes, offset);
        }
        File::open(path).map_err(|cause| self.explain(cause))?.read_exact_at(bytes, offset)
    }

    fn remove(&self, segment: u64) {
        storage::remove(&self.file(segment));
    }
}

impl Drop for SharedDir {
    fn drop(&mut self) {
        if self.unreported.is_none() {
            storage::remove_all(&self.path);
        }
    }
}
