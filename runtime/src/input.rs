//! A user's file, which each task opens for itself.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize, Serializer};

use crate::storage::{self, Opened, objects};
use crate::{Activity, Error, Result, fingerprint};

/// A file as it was when its metadata was read. It holds no descriptor, so a graph may have any
/// number of them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct InputFile {
    /// Not a `PathBuf`, which serializes only if it is UTF-8.
    path: OsString,
    state: State,
}

/// What tells one content of a file from the next.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct State {
    len: u64,
    modified: (i64, i64),
    /// This shows a change even if the time of modification was put back.
    changed: (i64, i64),
}

impl State {
    fn new(found: &Metadata) -> Self {
        let (modified, changed) =
            ((found.mtime(), found.mtime_nsec()), (found.ctime(), found.ctime_nsec()));
        Self { len: found.len(), modified, changed }
    }

    #[cfg(feature = "cloud")]
    pub fn of_object(len: u64, seconds: i64, tag: u64) -> Self {
        Self { len, modified: (seconds, tag as i64), changed: (0, 0) }
    }

    #[cfg(feature = "cloud")]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Stands for what is at `path`: nothing, a file, or a directory with all its files. `None` if a
    /// directory cannot be read, or has more than `entries_max` entries below it.
    pub fn of_all(path: &Path, entries_max: usize) -> Option<u128> {
        if storage::is_url(path) {
            let is_listed = !storage::is_web(path);
            return fingerprint::of(&(
                path,
                is_listed.then(|| objects::list_all(path, entries_max).ok())??,
            ));
        }
        let (mut paths, mut left, mut sum) = (vec![path.to_owned()], entries_max, 1u128);
        while let Some(path) = paths.pop() {
            match path.metadata() {
                Ok(found) if found.is_dir() => {
                    for entry in path.read_dir().ok()? {
                        left = left.checked_sub(1)?;
                        paths.push(entry.ok()?.path());
                    }
                }
                found => {
                    let file = (path.as_os_str(), found.ok().as_ref().map(Self::new));
                    sum = sum.wrapping_add(fingerprint::of(&file)?);
                }
            }
        }
        Some(sum)
    }
}

/// A new link or new permissions make no other file of it.
impl PartialEq for InputFile {
    fn eq(&self, other: &Self) -> bool {
        let [own, other] =
            [self, other].map(|file| (&file.path, file.state.len, file.state.modified));
        own == other
    }
}

impl Eq for InputFile {}

/// A directory whose files tasks read. Its [fingerprint] takes in the state of every file below it.
#[derive(Debug, Clone, Deserialize)]
pub struct InputDir(OsString);

impl InputDir {
    /// The directory that `file` is in.
    pub fn around(file: &InputFile) -> Self {
        Self(file.path().parent().expect("a file is in a folder").into())
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        self.0.as_ref()
    }
}

impl Serialize for InputDir {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if fingerprint::is_being_taken() {
            let state = State::of_all(self.path(), usize::MAX);
            return state
                .ok_or_else(|| serde::ser::Error::custom("it cannot be listed"))?
                .serialize(serializer);
        }
        serializer.serialize_newtype_struct("InputDir", &self.0)
    }
}

impl InputFile {
    /// Opens the file at `path` for the first time.
    ///
    /// # Errors
    /// If it cannot be opened, or is not a file.
    pub fn new(path: &Path) -> Result<(Self, Opened)> {
        let missing = || Error::io("open", path, std::io::Error::from_raw_os_error(libc::ENOENT));
        Self::find(path)?.ok_or_else(missing)
    }

    /// Like [`new`](Self::new), but `None` if there is nothing of that name.
    ///
    /// # Errors
    /// As for that.
    pub fn find(path: &Path) -> Result<Option<(Self, Opened)>> {
        let open = || {
            if storage::is_url(path) {
                let Some(state) = objects::head(path)? else { return Ok(None) };
                let opened = Opened::of_object(objects::Download::new(path, state)?, state.len);
                return Ok(Some((Self { path: path.into(), state }, opened)));
            }
            // Looked at before it is opened, since opening a pipe would wait for its writer.
            match path.metadata().map(|found| found.is_file()) {
                Err(cause) if cause.kind() == ErrorKind::NotFound && !path.is_symlink() => {
                    return Ok(None);
                }
                Ok(false) => return Err(std::io::Error::other("it is not a file")),
                is_file => is_file?,
            };
            let file = File::open(path)?;
            let state = State::new(&file.metadata()?);
            Ok(Some((
                Self { path: std::path::absolute(path)?.into(), state },
                Opened::of_file(file, state.len),
            )))
        };
        open().map_err(|cause| Error::io("open", path, cause))
    }

    /// The file at `pattern`, or else the files that it matches as a glob, by name. Wildcards do not
    /// match hidden files.
    ///
    /// # Errors
    /// If there is none, or one cannot be opened.
    pub fn glob(pattern: &Path) -> Result<Vec<Self>> {
        Self::matching(pattern, |_, is_dir| !is_dir)?
            .iter()
            .map(|path| Ok(Self::new(path)?.0))
            .collect()
    }

    /// Like [`glob`](Self::glob), for the paths alone, and with a choice among the matches, which is told whether
    /// each is a directory.
    ///
    /// # Errors
    /// If there is none.
    pub fn matching(pattern: &Path, wanted: impl Fn(&Path, bool) -> bool) -> Result<Vec<PathBuf>> {
        let Some(text) = pattern.to_str().filter(|_| storage::is_glob(pattern)) else {
            return Ok(vec![pattern.into()]);
        };
        let found = storage::glob(text)?.into_iter().filter(|(path, is_dir)| wanted(path, *is_dir));
        let paths = Vec::from_iter(found.map(|(path, _)| path));
        if paths.is_empty() {
            return Err(std::io::Error::new(
                ErrorKind::NotFound,
                format!("no file matches `{text}`"),
            )
            .into());
        }
        Ok(paths)
    }

    /// Opens it again.
    ///
    /// # Errors
    /// If it cannot be opened, or has changed.
    pub fn open(&self) -> Result<Opened> {
        if !storage::is_url(self.path()) {
            return self.verify();
        }
        // Each response shows whether it has changed.
        let download = objects::Download::new(self.path(), self.state);
        Ok(Opened::of_object(
            download.map_err(|cause| Error::io("open", self.path(), cause))?,
            self.size(),
        ))
    }

    /// Like [`open`](Self::open), and makes sure now that it has not changed, even if nothing is read.
    ///
    /// # Errors
    /// As for that.
    pub fn verify(&self) -> Result<Opened> {
        match Self::new(self.path())? {
            (now, file) if now == *self => Ok(file),
            _ => Err(Error::new(
                crate::ErrorKind::Io,
                format_args!(
                    "{} has changed since it was opened; open it again",
                    self.path().display()
                ),
            )),
        }
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        self.path.as_ref()
    }

    /// Its size in bytes.
    pub fn size(&self) -> u64 {
        self.state.len
    }

    /// Checks that the file has its first `bytes`.
    ///
    /// # Errors
    /// If it is shorter.
    pub fn require(&self, bytes: u64) -> Result<()> {
        if bytes <= self.state.len {
            return Ok(());
        }
        let (path, len) = (self.path().display(), self.state.len);
        Err(Error::format(format_args!(
            "{path} is truncated: it has {len} bytes of at least {bytes}"
        )))
    }

    /// Fills `bytes` from `offset` of the opened `file`. Files are read and not mapped: that is as
    /// fast, adds nothing to resident memory, and a file that shrinks is an error and not a signal.
    ///
    /// # Errors
    /// If the file ends too soon, or cannot be read.
    pub fn read_at(&self, file: &Opened, bytes: &mut [u8], offset: u64) -> Result<()> {
        Activity::Read.time(|| file.read_exact_at(bytes, offset)).map_err(|cause| {
            match cause.kind() {
                ErrorKind::UnexpectedEof => {
                    let (path, end) = (self.path().display(), offset + bytes.len() as u64);
                    Error::format(format_args!("{path} is truncated: it ends before byte {end}"))
                }
                _ => Error::io("read", self.path(), cause),
            }
        })
    }
}
