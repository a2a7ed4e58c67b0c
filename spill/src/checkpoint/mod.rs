//! A checkpoint directory: the chunks of finished tasks, found again by their keys after a crash.
//!
//! Each job writes to a folder of its own. Nothing waits for the disk: all that is read back is
//! checked first, so whatever a crash has torn is only work to do again.

mod folder;
mod manifest;
mod prune;
mod restored;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::fs::TryLockError;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

pub use folder::Folder;
pub use manifest::{Entry, SavedChunk, Written, WrittenPart};
use manifest::{Item, Manifest};
pub use restored::Restored;

use crate::disk::Disk;
use crate::{Error, Result};

/// Says what the directory is, and is locked by the run that uses it.
const MARK: &str = "tidemill.checkpoint";
const MANIFEST: &str = "manifest";

/// A checkpoint directory, which no other run can open meanwhile. Clones share it.
#[derive(Debug, Clone)]
pub struct Checkpoint(Arc<Directory>);

#[derive(Debug)]
struct Directory {
    disk: Arc<Disk>,
    index: Mutex<Index>,
}

/// The kind of a job, and its place among a run's jobs of that kind. A job supersedes what earlier
/// runs saved under its name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Name(u64, u32);

#[derive(Debug)]
struct Index {
    mark: Manifest,
    capacities: Vec<u64>,
    folders: BTreeMap<Name, Contents>,
    /// The folder that last saved each key.
    holders: HashMap<u128, Name>,
    /// The names that this run's jobs have now, or had when they finished.
    taken: BTreeSet<Name>,
    /// The finished jobs whose work is kept in case the run is killed later, oldest first.
    finished: VecDeque<Name>,
}

#[derive(Debug, Default)]
struct Contents {
    /// Each with its place in the order of saving.
    entries: HashMap<u128, (usize, Arc<Entry>)>,
    notes: HashMap<u128, Vec<u8>>,
    added: usize,
    /// Its job has finished in this run, so the same job is meant to run again if it is asked for.
    is_spent: bool,
}

impl Name {
    fn parse(text: &str) -> Option<Self> {
        let (kind, place) = text.strip_prefix("job-")?.split_once('-')?;
        let name = Self(u64::from_str_radix(kind, 16).ok()?, place.parse().ok()?);
        (name.to_string() == text).then_some(name)
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "job-{:016x}-{}", self.0, self.1)
    }
}

impl Index {
    fn add(&mut self, name: Name, item: Item) {
        let contents = self.folders.entry(name).or_default();
        match item {
            Item::Note(key, bytes) => _ = contents.notes.insert(key, bytes),
            Item::Task(entry) => {
                self.holders.insert(entry.key, name);
                contents.entries.insert(entry.key, (contents.added, entry));
                contents.added += 1;
            }
        }
    }

    fn read(dir: &Path) -> io::Result<Self> {
        std::fs::create_dir_all(dir)?;
        let file = Manifest::file(&dir.join(MARK))?;
        file.try_lock().map_err(|refusal| match refusal {
            TryLockError::WouldBlock => io::Error::new(
                io::ErrorKind::ResourceBusy,
                "another run is using it; wait for that, or give each run a directory of its own",
            ),
            TryLockError::Error(cause) => cause,
        })?;
        let (mark, items) = Manifest::open(file)?;
        let capacity =
            |item| if let Item::Note(bytes, _) = item { Some(bytes as u64) } else { None };
        let capacities = items.into_iter().filter_map(capacity).collect();
        let (folders, holders, taken, finished) = Default::default();
        let mut index = Self { mark, capacities, folders, holders, taken, finished };
        for found in dir.read_dir()? {
            let found = found?;
            if let Some(name) = found.file_name().to_str().and_then(Name::parse) {
                let (_, items) = Manifest::open(Manifest::file(&found.path().join(MANIFEST))?)?;
                index.folders.entry(name).or_default();
                items.into_iter().for_each(|item| index.add(name, item));
            }
        }
        Ok(index)
    }
}

impl Checkpoint {
    /// Opens the directory, and makes it if need be. Files of other kinds in it are left alone.
    ///
    /// # Errors
    /// If another run has it open, it is of a later format, or it cannot be written to.
    pub fn open(dir: &Path) -> Result<Self> {
        let failed = |cause| Error::Checkpoint { dir: dir.into(), cause };
        let dir = std::path::absolute(dir).map_err(failed)?;
        let index = Mutex::new(Index::read(&dir).map_err(failed)?);
        Ok(Self(Arc::new(Directory { disk: Arc::new(Disk::of_checkpoint(dir)), index })))
    }

    /// A little less than `capacity`, and the same as in earlier runs that measured about as much, so
    /// that they cut their work alike.
    pub fn steady(&self, capacity: u64) -> u64 {
        let mut index = self.0.index.lock();
        let is_near = |known: &&u64| (capacity / 8 * 7..=capacity).contains(known);
        index.capacities.iter().find(is_near).copied().unwrap_or_else(|| {
            let steady = capacity / 32 * 31;
            index.capacities.push(steady);
            // If the disk fails, the first task to be saved says so.
            let _ = index.mark.append(&Item::Note(steady.into(), Vec::new()));
            steady
        })
    }

    /// The folder for the next job of this kind. One that did not finish leaves its folder to the next.
    pub fn folder(&self, kind: u64) -> Folder {
        let mut index = self.0.index.lock();
        let of_kind = index.taken.range(Name(kind, 0)..=Name(kind, u32::MAX));
        let name = match of_kind.clone().next_back() {
            Some(last) if index.finished.len() >= prune::FINISHED_JOBS_MAX => {
                Name(kind, last.1 + 1)
            }
            _ => {
                Name(kind, (0..).zip(of_kind).take_while(|(at, name)| name.1 == *at).count() as u32)
            }
        };
        index.taken.insert(name);
        Folder::new(self.clone(), name)
    }

    fn path(&self, name: Name) -> PathBuf {
        self.0.disk.dir().join(name.to_string())
    }

    fn segment_path(&self, name: Name, segment: u32) -> PathBuf {
        self.path(name).join(format!("{segment}.segment"))
    }

    fn error(&self, cause: io::Error) -> Error {
        self.0.disk.error(cause)
    }
}
