//! Removes what a finished job, or a finished run, no longer needs.
//!
//! Segments are only ever unlinked and never changed, since chunks that are in use may lie in them.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Arc;

use super::manifest::{Item, Manifest};
use super::{Checkpoint, Contents, Entry, Folder, MANIFEST, Name, SavedChunk};
use crate::Result;
use crate::record::Record;

pub(super) const FINISHED_JOBS_MAX: usize = 1024;
/// A finished job keeps so much of its last work, beside twice the size of its results.
const KEPT_BYTES: u64 = 64 << 20;
/// Of more segments than this, the short ones are joined: each takes a descriptor.
const SEGMENTS_MAX: usize = 8;
const SHORT_BYTES: u64 = 64 << 20;

fn extent(chunk: &SavedChunk) -> u64 {
    Record::extent_bytes(chunk.len as usize)
}

impl Folder {
    /// Ends a job that has succeeded. Of the tasks whose keys are `current`, the lasting ones stay.
    /// If there is a size of `results`, so do the last others, until the [run ends](Checkpoint::end_run).
    ///
    /// # Errors
    /// If the disk fails.
    pub fn finish(&self, current: impl Iterator<Item = u128>, results: Option<u64>) -> Result<()> {
        let (checkpoint, mut index) = (&self.checkpoint, self.checkpoint.0.index.lock());
        let contents = index.folders.entry(self.name).or_default();
        let current: HashSet<u128> =
            current.filter(|key| contents.entries.contains_key(key)).collect();
        drop(index);
        let mut room = results.map(|bytes| KEPT_BYTES + 2 * bytes);
        checkpoint.retain(self.name, |entry| {
            let is_useful = current.contains(&entry.key) && entry.written.parts.is_empty();
            if is_useful && !entry.lasting {
                room =
                    room.and_then(|room| room.checked_sub(entry.chunks.iter().map(extent).sum()));
            }
            is_useful && (entry.lasting || room.is_some())
        })?;
        checkpoint.list_finished(self.name)
    }
}

impl Checkpoint {
    /// Ends a run that has gone well: of its finished jobs, only the lasting tasks stay.
    ///
    /// # Errors
    /// If the disk fails.
    pub fn end_run(&self) -> Result<()> {
        let finished = std::mem::take(&mut self.0.index.lock().finished);
        finished.into_iter().try_for_each(|name| self.retain(name, |entry| entry.lasting))
    }

    fn list_finished(&self, name: Name) -> Result<()> {
        let mut index = self.0.index.lock();
        index.finished.push_back(name);
        let is_full = index.finished.len() > FINISHED_JOBS_MAX;
        let Some(oldest) = index.finished.pop_front_if(|_| is_full) else { return Ok(()) };
        drop(index);
        self.retain(oldest, |_| false)?;
        let mut index = self.0.index.lock();
        index.folders.remove(&oldest);
        index.taken.remove(&oldest);
        Ok(())
    }

    /// Keeps the entries of a folder that `keeps` wants, which sees the newest first.
    fn retain(&self, name: Name, mut keeps: impl FnMut(&Entry) -> bool) -> Result<()> {
        let mut index = self.0.index.lock();
        let spent = Contents { is_spent: true, ..Contents::default() };
        let Contents { entries, notes, added, .. } =
            index.folders.insert(name, spent).unwrap_or_default();
        for key in entries.keys() {
            if index.holders.get(key) == Some(&name) {
                index.holders.remove(key);
            }
        }
        drop(index);
        let mut entries = Vec::from_iter(entries.into_values());
        entries.sort_unstable_by_key(|(place, _)| std::cmp::Reverse(*place));
        let mut kept =
            Vec::from_iter(entries.into_iter().map(|e| e.1).filter(|entry| keeps(entry)));
        kept.reverse();
        // Notes tell how the keys of tasks that are not lasting came about.
        let has_notes = kept.iter().any(|entry| !entry.lasting);
        let is_same = kept.len() == added && (has_notes || notes.is_empty());
        let notes = Vec::from_iter(notes.into_iter().filter(|_| has_notes));
        let items = |kept: &[Arc<Entry>]| {
            let notes = notes.iter().cloned().map(|(key, bytes)| Item::Note(key, bytes));
            Vec::from_iter(notes.chain(kept.iter().cloned().map(Item::Task)))
        };
        let mut rewrite = || {
            if kept.is_empty() {
                return std::fs::remove_dir_all(self.path(name));
            }
            let unused = self.compact(name, &mut kept)?;
            if !is_same || !unused.is_empty() {
                Manifest::replace(&self.path(name).join(MANIFEST), items(&kept))?;
            }
            unused
                .into_iter()
                .try_for_each(|number| std::fs::remove_file(self.segment_path(name, number)))
        };
        match rewrite() {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(self.error(cause)),
            _ => {}
        }
        let mut index = self.0.index.lock();
        items(&kept).into_iter().for_each(|item| index.add(name, item));
        Ok(())
    }

    /// Moves the chunks out of segments that are mostly dead or too many. Returns those left unused.
    fn compact(&self, name: Name, kept: &mut Vec<Arc<Entry>>) -> io::Result<Vec<u32>> {
        let mut live = BTreeMap::<u32, u64>::new();
        for chunk in kept.iter().flat_map(|entry| &entry.chunks) {
            *live.entry(chunk.segment).or_default() += extent(chunk);
        }
        let is_poor = |(number, len): &(u32, u64)| {
            live.get(number).is_none_or(|&bytes| bytes < len / 2)
                || (live.len() > SEGMENTS_MAX && *len < SHORT_BYTES)
        };
        let unused = Vec::from_iter(self.segments(name)?.into_iter().filter(is_poor).map(|s| s.0));
        if !unused.iter().any(|number| live.contains_key(number)) {
            return Ok(unused);
        }
        let (number, mut file) = self.create_segment(name)?;
        let mut moves_lasting = false;
        for entry in kept {
            let mut chunks = entry.chunks.clone();
            for chunk in chunks.iter_mut().filter(|chunk| unused.contains(&chunk.segment)) {
                moves_lasting |= entry.lasting;
                let mut from = File::open(self.segment_path(name, chunk.segment))?;
                from.seek(SeekFrom::Start(chunk.offset))?;
                (chunk.segment, chunk.offset) = (number, file.stream_position()?);
                io::copy(&mut from.take(extent(chunk)), &mut file)?;
                // What was cut short stays damaged, and must not move those after it.
                file.seek(SeekFrom::Start(chunk.offset + extent(chunk)))?;
            }
            *entry = Arc::new(Entry { chunks, written: Default::default(), ..**entry });
        }
        // Lasting chunks may be years of work, whose only other copy is about to go. The others are
        // not worth a sync, which waits for seconds behind a large output.
        if moves_lasting {
            file.sync_data()?;
        }
        Ok(unused)
    }
}
