//! A directory in the making in object storage, which can rename nothing.
//!
//! Its files go below a hidden prefix, and are copied to their places by the store. The files that mark it
//! as an output come last, so a reader who goes by those sees it whole or not at all.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use super::{DraftRef, draft};
use crate::storage::{self, objects};

#[derive(Debug)]
pub(super) struct Prefix {
    path: PathBuf,
    pub output: PathBuf,
    marks: Vec<String>,
    /// If the output's other files stay, the folders whose files do not.
    pub replaced: Option<Vec<String>>,
    /// Whether it holds the only whole copy of the output.
    is_precious: bool,
}

fn names(dir: &Path) -> io::Result<Vec<String>> {
    Ok(objects::list_all(dir, usize::MAX)?.into_iter().map(|(name, _)| name).collect())
}

impl Prefix {
    pub fn new(output: &Path, marks: &[&str]) -> Self {
        let name = format!("{}{:016x}.part", draft::prefix(output), storage::random());
        let (path, marks) =
            (draft::parent(output).join(name), marks.iter().map(|&mark| mark.into()).collect());
        Self { path, output: output.into(), marks, replaced: None, is_precious: false }
    }

    pub fn reference(&self) -> DraftRef {
        DraftRef::new(&self.path, &self.output, false)
    }

    /// Data comes first, then metadata from the deepest up, and of each folder's the mark last.
    fn turn(&self, name: &str) -> (bool, std::cmp::Reverse<usize>, bool) {
        let own = name.rsplit('/').next().unwrap_or(name);
        let is_mark = self.marks.iter().any(|mark| mark == own);
        let is_metadata = is_mark || own.starts_with('.');
        (
            is_metadata,
            std::cmp::Reverse(if is_metadata { name.matches('/').count() } else { 0 }),
            is_mark,
        )
    }

    pub fn commit(&mut self, overwrite: bool) -> io::Result<()> {
        let (mut new, old) = (names(&self.path)?, names(&self.output)?);
        if !overwrite && !old.is_empty() {
            return Err(io::Error::new(io::ErrorKind::AlreadyExists, "it has appeared meanwhile"));
        }
        let written: HashSet<&String> = new.iter().collect();
        let goes = |name: &String| match &self.replaced {
            Some(folders) => {
                !written.contains(name)
                    && folders.iter().any(|own| Path::new(name).starts_with(own))
            }
            None => !written.contains(name) || self.turn(name).0,
        };
        let mut stale = Vec::from_iter(old.iter().filter(|name| goes(name)).cloned());
        stale.sort_by_key(|name| std::cmp::Reverse(self.turn(name)));
        new.sort_by_key(|name| self.turn(name));

        let same_turn = |a: &String, b: &String| self.turn(a) == self.turn(b);
        let moved = stale
            .chunk_by(same_turn)
            .try_for_each(|names| objects::remove_below(&self.output, names));
        let moved = moved.and_then(|()| {
            new.chunk_by(same_turn)
                .try_for_each(|names| objects::copy_below(&self.path, &self.output, names))
        });
        self.is_precious = moved.is_err();
        moved.map_err(|cause| {
            io::Error::other(format!("{cause}; the new files are kept in {}", self.path.display()))
        })
    }
}

impl Drop for Prefix {
    fn drop(&mut self) {
        if !self.is_precious {
            storage::remove_all(&self.path);
        }
    }
}
