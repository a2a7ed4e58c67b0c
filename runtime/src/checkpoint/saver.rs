//! Saves one task: the chunks that it sends, and a record of what it writes to outputs.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tidemill_spill::ChunkRef;
use tidemill_spill::checkpoint::{Entry, Folder, SavedChunk, Written, WrittenPart};

use super::{Journal, StageKeys};
use crate::{Activity, Error, ErrorKind, Result, Saving};

/// About what saving a task costs, and each of its bytes beside.
const ENTRY_NS: u64 = 20_000;
const BYTES_PER_NS: u64 = 2;
/// A task is worth saving if that secures this many times as much work as it costs.
const WORTH: u64 = 20;
/// A task that writes to more places than this is not saved.
const RANGES_MAX: usize = 1 << 14;

/// What the present task has written to drafts that outlive its run.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Writes {
    parts: Vec<WrittenPart>,
    checksum: u32,
    ranges: usize,
}

impl Writes {
    pub fn add(&mut self, draft: &Path, file: Option<&str>, offset: u64, bytes: &[u8]) {
        if self.ranges > RANGES_MAX {
            return;
        }
        let mut checksum = crc32fast::Hasher::new_with_initial(self.checksum);
        checksum.update(bytes);
        self.checksum = checksum.finalize();
        let is_same = |last: &WrittenPart| {
            last.draft.as_os_str() == draft.as_os_str() && last.file.as_deref() == file
        };
        if !self.parts.last().is_some_and(is_same) {
            let (draft, file) = (draft.into(), file.map(Into::into));
            self.parts.push(WrittenPart { draft, file, ranges: Vec::new() });
        }
        let ranges = &mut self.parts.last_mut().expect("there is one").ranges;
        match ranges.last_mut() {
            Some(last) if last.end == offset => last.end += bytes.len() as u64,
            _ => {
                ranges.push(offset..offset + bytes.len() as u64);
                self.ranges += 1;
            }
        }
    }
}

pub(crate) struct Saver {
    journal: Arc<Journal>,
    keys: StageKeys,
    task: u32,
    pub key: u128,
    began: Instant,
    /// The first of the chunks that the task has sent, or why one of them could not be written.
    saved: Result<Vec<SavedChunk>>,
}

impl Saver {
    /// `None` if the task has no key.
    pub fn new(journal: Arc<Journal>, keys: &StageKeys, task: u32) -> Option<Box<Self>> {
        let (key, keys, began) = (keys.key(task)?, keys.clone(), Instant::now());
        Some(Box::new(Self { journal, keys, task, key, began, saved: Ok(Vec::new()) }))
    }

    pub fn folder(&self) -> &Folder {
        self.journal.folder.get().expect("keys are made with it")
    }

    /// Writes the chunks at once if it is sure to, which spares them a trip to the spill directory.
    pub fn sent(&mut self, sent: &[(u32, ChunkRef)]) {
        if matches!(self.keys.saving(), Saving::Always | Saving::Lasting) {
            self.write(sent);
        }
    }

    fn write(&mut self, sent: &[(u32, ChunkRef)]) {
        let (folder, lasting) = (self.journal.folder.get(), self.keys.saving() == Saving::Lasting);
        while let (Ok(saved), Some(folder)) = (&mut self.saved, folder)
            && let Some((port, chunk)) = sent.get(saved.len())
        {
            match Activity::Spill.time(|| folder.write(*port, chunk, lasting)) {
                Ok(chunk) => saved.push(chunk),
                Err(error) => self.saved = Err(Error::from(error)),
            }
        }
    }

    /// Ends a task that has succeeded.
    pub fn finish(mut self, sent: &[(u32, ChunkRef)], writes: Writes) -> Result<()> {
        let (saving, task) = (self.keys.saving(), self.task);
        let unsaved_ns = self.began.elapsed().as_nanos() as u64 + self.keys.take_unsaved_ns(task);
        let bytes: u64 = sent.iter().map(|(_, chunk)| chunk.bytes()).sum();
        let is_wanted = match saving {
            Saving::IfWorthIt => unsaved_ns >= WORTH * (ENTRY_NS + bytes / BYTES_PER_NS),
            saving => saving != Saving::Never,
        };
        let is_wanted = is_wanted && writes.ranges <= RANGES_MAX;
        if is_wanted {
            self.write(sent);
        }
        let chunks = match std::mem::replace(&mut self.saved, Ok(Vec::new())) {
            // A value that cannot be serialized is made again.
            Err(error) if error.kind() != ErrorKind::Serialize => return Err(error),
            saved => saved.ok().filter(|_| is_wanted),
        };
        let digests = chunks.iter().flatten().map(|chunk| chunk.digest);
        self.keys.mark(task, sent.iter().map(|(_, chunk)| chunk), digests);
        let Some(chunks) = chunks else {
            self.keys.set_unsaved_ns(task, unsaved_ns);
            return Ok(());
        };
        let written = Written { parts: writes.parts, checksum: writes.checksum };
        let lasting = saving == Saving::Lasting;
        Ok(self.folder().enter(Entry { key: self.key, lasting, chunks, written })?)
    }
}
