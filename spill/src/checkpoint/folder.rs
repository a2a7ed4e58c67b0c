//! One job's part of a checkpoint: saving its tasks, and finding those that were saved before.

use std::collections::{HashMap, hash_map};
use std::fs::File;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use super::manifest::{Item, Manifest};
use super::{Checkpoint, Entry, MANIFEST, Name, Restored, SavedChunk};
use crate::record::Record;
use crate::segment::Segment;
use crate::{Account, ChunkRef, Result};

type Numbered = (u32, Arc<Segment>);

/// Where one job saves its tasks. Nothing is created until it does.
#[derive(Debug)]
pub struct Folder {
    pub(super) checkpoint: Checkpoint,
    pub(super) name: Name,
    manifest: Mutex<Option<Manifest>>,
    /// The segments that no one is writing to. Lasting chunks have their own, which outlive the rest.
    idle: Mutex<[Vec<Numbered>; 2]>,
    read: Mutex<HashMap<(Name, u32), Arc<Segment>>>,
}

impl Checkpoint {
    pub(super) fn create_segment(&self, name: Name) -> io::Result<(u32, File)> {
        std::fs::create_dir_all(self.path(name))?;
        let last = self.segments(name)?.into_iter().map(|(number, _)| number).max();
        for number in last.map_or(0, |last| last + 1).. {
            let mut options = File::options();
            match options
                .read(true)
                .write(true)
                .create_new(true)
                .open(self.segment_path(name, number))
            {
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {}
                opened => return Ok((number, opened?)),
            }
        }
        unreachable!("some number is free")
    }

    /// The number and the length of each segment in a folder.
    pub(super) fn segments(&self, name: Name) -> io::Result<Vec<(u32, u64)>> {
        let segment = |found: std::fs::DirEntry| {
            let number = found.file_name().to_str()?.strip_suffix(".segment")?.parse().ok()?;
            Some((number, found.metadata().ok()?.len()))
        };
        Ok(self.path(name).read_dir()?.flatten().filter_map(segment).collect())
    }
}

impl Folder {
    pub(super) fn new(checkpoint: Checkpoint, name: Name) -> Self {
        let (manifest, idle, read) = Default::default();
        Self { checkpoint, name, manifest, idle, read }
    }

    /// Its name in the directory.
    pub fn name(&self) -> String {
        self.name.to_string()
    }

    /// Writes a chunk that was sent to `port`. From now on, spilling it costs nothing.
    ///
    /// # Errors
    /// If the disk fails, or with [`Encode`](crate::Error::Encode) if the chunk cannot leave memory.
    pub fn write(&self, port: u32, chunk: &ChunkRef, lasting: bool) -> Result<SavedChunk> {
        let (checkpoint, idle) = (&self.checkpoint, self.idle.lock()[usize::from(lasting)].pop());
        let create = || {
            let (number, file) =
                checkpoint.create_segment(self.name).map_err(|cause| checkpoint.error(cause))?;
            Ok((number, Arc::new(Segment::new(file, checkpoint.0.disk.clone()))))
        };
        let (number, segment) = idle.map_or_else(create, Ok)?;
        let record = Record::write(&segment, chunk.id(), None, |out| chunk.write(out))?;
        self.idle.lock()[usize::from(lasting)].push((number, segment));
        let saved = SavedChunk {
            id: chunk.id(),
            segment: number,
            offset: record.offset(),
            len: record.len() as u64,
            value_bytes: chunk.raw_len().is_none().then(|| chunk.bytes()),
            port,
            digest: record.digest(),
        };
        chunk.set_copy(record);
        Ok(saved)
    }

    /// Lists a task whose chunks have all been [written](Self::write).
    ///
    /// # Errors
    /// If the disk fails.
    pub fn enter(&self, entry: Entry) -> Result<()> {
        self.append(Item::Task(Arc::new(entry)))
    }

    /// What was noted under `key` since the job first started. If nothing was, `first` is.
    ///
    /// # Errors
    /// If the disk fails.
    pub fn note(&self, key: u128, first: Vec<u8>) -> Result<Vec<u8>> {
        let index = self.checkpoint.0.index.lock();
        if let Some(known) = index.folders.get(&self.name).and_then(|own| own.notes.get(&key)) {
            return Ok(known.clone());
        }
        drop(index);
        self.append(Item::Note(key, first.clone())).map(|()| first)
    }

    fn append(&self, item: Item) -> Result<()> {
        let (mut manifest, path) = (self.manifest.lock(), self.checkpoint.path(self.name));
        let mut append = || {
            if manifest.is_none() {
                std::fs::create_dir_all(&path)?;
                *manifest = Some(Manifest::reopen(&path.join(MANIFEST))?);
            }
            manifest.as_mut().expect("it is open").append(&item)
        };
        append().map_err(|cause| self.checkpoint.error(cause))?;
        self.checkpoint.0.index.lock().add(self.name, item);
        Ok(())
    }

    fn find(&self, key: u128) -> Option<(Name, Arc<Entry>)> {
        let index = self.checkpoint.0.index.lock();
        let holder = *index.holders.get(&key).unwrap_or(&self.name);
        [self.name, holder].into_iter().find_map(|name| {
            let contents = index.folders.get(&name)?;
            let (_, entry) = contents.entries.get(&key)?;
            // Another job's draft is not the one that this job will finish.
            let is_shared = entry.written.parts.is_empty() && (entry.lasting || !contents.is_spent);
            (name == self.name || is_shared).then(|| (name, entry.clone()))
        })
    }

    /// Whether any job has saved the task with this key.
    pub fn has(&self, key: u128) -> bool {
        self.find(key).is_some()
    }

    /// That task's chunks, which are on disk and still have to be [verified](Restored::verify).
    pub fn restore(&self, key: u128, account: &Account) -> Option<Restored> {
        let ((name, entry), disk) = (self.find(key)?, &self.checkpoint.0.disk);
        let chunk = |saved: &SavedChunk| {
            let segment = match self.read.lock().entry((name, saved.segment)) {
                hash_map::Entry::Occupied(open) => open.get().clone(),
                hash_map::Entry::Vacant(place) => {
                    let file =
                        File::open(self.checkpoint.segment_path(name, saved.segment)).ok()?;
                    place.insert(Arc::new(Segment::new(file, disk.clone()))).clone()
                }
            };
            let record =
                Record::at(segment, saved.offset, saved.id, saved.len as usize, saved.digest);
            Some(ChunkRef::on_disk(record, saved.value_bytes, account))
        };
        let chunks = entry.chunks.iter().map(chunk).collect::<Option<_>>()?;
        Some(Restored { entry, chunks })
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let mut index = self.checkpoint.0.index.lock();
        if !index.folders.get(&self.name).is_some_and(|own| own.is_spent) {
            index.taken.remove(&self.name);
        }
    }
}
