//! A user's file, which each task opens for itself.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A file as it was when its metadata was read. It holds no descriptor, so a graph may have any
/// number of them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputFile {
    path: PathBuf,
    len: u64,
    modified: Option<SystemTime>,
}

impl InputFile {
    /// Opens the file at `path` for the first time.
    ///
    /// # Errors
    /// If it cannot be opened, or is not a file.
    pub fn new(path: &Path) -> Result<(Self, File)> {
        let open = || {
            // Looked at before it is opened, since opening a pipe would wait for its writer.
            if !path.metadata()?.is_file() {
                return Err(std::io::Error::other("it is not a file"));
            }
            let file = File::open(path)?;
            let found = file.metadata()?;
            Ok((
                Self {
                    path: std::path::absolute(path)?,
                    len: found.len(),
                    modified: found.modified().ok(),
                },
                file,
            ))
        };
        open().map_err(|cause| Error::io("open", path, cause))
    }

    /// The file at `pattern`, or else the files that it matches as a glob, by name. Wildcards do not
    /// match hidden files.
    ///
    /// # Errors
    /// If there is none, or one cannot be opened.
    pub fn glob(pattern: &Path) -> Result<Vec<Self>> {
        Self::matching(pattern, |path| !path.is_dir())?
            .iter()
            .map(|path| Ok(Self::new(path)?.0))
            .collect()
    }

    /// Like [`glob`](Self::glob), for the paths alone, and with a choice among the matches.
    ///
    /// # Errors
    /// If there is none.
    pub fn matching(pattern: &Path, wanted: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
        let text =
            pattern.to_str().filter(|text| text.contains(['*', '?', '[']) && !pattern.exists());
        let Some(text) = text else { return Ok(vec![pattern.into()]) };
        let options =
            glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        let matches = glob::glob_with(text, options)
            .map_err(|why| Error::invalid(format_args!("`{text}` is not a glob: {why}")))?;
        let mut paths = matches
            .collect::<Result<Vec<_>, _>>()
            .map_err(|error| Error::wrap(crate::ErrorKind::Io, error))?;
        paths.retain(|path| wanted(path));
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
    pub fn open(&self) -> Result<File> {
        match Self::new(&self.path)? {
            (now, file) if now == *self => Ok(file),
            _ => Err(Error::new(
                crate::ErrorKind::Io,
                format_args!(
                    "{} has changed since it was opened; open it again",
                    self.path.display()
                ),
            )),
        }
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its size in bytes.
    pub fn size(&self) -> u64 {
        self.len
    }

    /// Checks that the file has its first `bytes`.
    ///
    /// # Errors
    /// If it is shorter.
    pub fn require(&self, bytes: u64) -> Result<()> {
        if bytes <= self.len {
            return Ok(());
        }
        let (path, len) = (self.path.display(), self.len);
        Err(Error::format(format_args!(
            "{path} is truncated: it has {len} bytes of at least {bytes}"
        )))
    }

    /// Fills `bytes` from `offset` of the opened `file`. Files are read and not mapped: that is as
    /// fast, adds nothing to resident memory, and a file that shrinks is an error and not a signal.
    ///
    /// # Errors
    /// If the file ends too soon, or cannot be read.
    pub fn read_at(&self, file: &File, bytes: &mut [u8], offset: u64) -> Result<()> {
        file.read_exact_at(bytes, offset).map_err(|cause| match cause.kind() {
            ErrorKind::UnexpectedEof => {
                let (path, end) = (self.path.display(), offset + bytes.len() as u64);
                Error::format(format_args!("{path} is truncated: it ends before byte {end}"))
            }
            _ => Error::io("read", &self.path, cause),
        })
    }
}
