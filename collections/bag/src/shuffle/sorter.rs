//! A stable sort of records by key, in memory while they fit and by merging runs when they do not.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use tidemill_runtime::spill::codec::Codec;
use tidemill_runtime::spill::{Buffer, ChunkRef, Content, Lease, Pinned};
use tidemill_runtime::{Data, Result, Task, exchange};

use super::record;
use crate::flow::{Pace, Sizes};

/// How many runs are merged at once. Each takes a block.
const FAN_IN: usize = 12;
const TOUCHED_AHEAD: usize = 32;

/// The least that sorting takes. It asks for more as records come.
pub(super) fn memory(sizes: Sizes) -> u64 {
    (FAN_IN as u64 + 2) * (sizes.block as u64 + (48 << 10)) + sizes.block as u64
}

/// Records one after another, in blocks that hold only whole ones.
struct Blocks {
    full: Vec<Buffer>,
    /// How much of the last is used.
    used: usize,
}

impl Blocks {
    const EMPTY: Self = Self { full: Vec::new(), used: 0 };

    fn has_room(&self, record: &[u8]) -> bool {
        self.full.last().is_some_and(|last| self.used + record.len() <= last.len())
    }

    fn add(&mut self, block: Buffer) {
        self.close();
        self.full.push(block);
        self.used = 0;
    }

    fn close(&mut self) {
        self.full.last_mut().into_iter().for_each(|last| last.truncate(self.used));
    }

    /// Returns the record's block and its offset in that.
    fn push(&mut self, record: &[u8]) -> (u32, u32) {
        let (block, offset) = (self.full.len() - 1, self.used);
        self.full[block][offset..][..record.len()].copy_from_slice(record);
        self.used += record.len();
        (block as u32, offset as u32)
    }
}

/// A sorted sequence of records, in blocks that may be on disk.
pub(super) struct RunWriter<'a> {
    task: &'a Task,
    block_bytes: usize,
    open: Blocks,
    run: Vec<ChunkRef>,
}

impl<'a> RunWriter<'a> {
    pub fn new(task: &'a Task, block_bytes: usize) -> Self {
        Self { task, block_bytes, open: Blocks::EMPTY, run: Vec::new() }
    }

    pub fn push(&mut self, record: &[u8]) -> Result<()> {
        if !self.open.has_room(record) {
            self.stash()?;
            self.open.add(self.task.buffer("sorted run", self.block_bytes.max(record.len()))?);
        }
        self.open.push(record);
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<ChunkRef>> {
        self.stash().map(|()| self.run)
    }

    fn stash(&mut self) -> Result<()> {
        self.task.yield_now()?;
        self.open.close();
        self.run.extend(
            self.open.full.pop().map(|block| self.task.stash(Content::Bytes(block))).transpose()?,
        );
        Ok(())
    }
}

/// A key, then its record's block and offset, which break ties, then where its value starts.
type Entry<K> = (K, u32, u32, u32);

pub(super) struct Sorter<'a, K> {
    task: &'a Task,
    sizes: Sizes,
    codec: Codec<K>,
    records: Blocks,
    entries: Vec<Entry<K>>,
    entry_bytes: u64,
    entry_lease: Lease,
    runs: Vec<Vec<ChunkRef>>,
    /// Kept back for writing a run, which happens just when no more memory is to be had.
    reserve: Option<Lease>,
}

impl<'a, K: Data + Ord> Sorter<'a, K> {
    /// Sorts the task's own bucket of its first `inputs` inputs, which are exchanges.
    pub fn of_inputs(task: &'a Task, inputs: usize, sizes: Sizes) -> Result<Sorted<'a, K>> {
        let (codec, entry_lease) = (Codec::default(), task.charge("sort keys", 0));
        let mut sorter = Self {
            task,
            sizes,
            codec,
            records: Blocks::EMPTY,
            entries: Vec::new(),
            entry_bytes: 0,
            entry_lease,
            runs: Vec::new(),
            reserve: None,
        };
        sorter.keep_reserve()?;
        for input in 0..inputs {
            exchange::each_part(task, task.input(input), task.index() as usize, |_, part| {
                record::each(part).try_for_each(|record| sorter.push(record))
            })?;
        }
        sorter.finish()
    }

    fn keep_reserve(&mut self) -> Result<()> {
        self.reserve = Some(self.task.lease("sorted run", Buffer::footprint(self.sizes.block))?);
        Ok(())
    }

    /// Leases more, after writing the records out as a run if they are as many as is wise or possible.
    fn more(&mut self, bytes: u64) -> Result<Lease> {
        let held = (self.records.full.len() * self.sizes.block) as u64 + self.entry_lease.bytes();
        if !self.entries.is_empty() {
            if held < self.sizes.sort as u64
                && let Some(lease) = self.task.try_lease("sort buffer", bytes)?
            {
                return Ok(lease);
            }
            self.write_run()?;
            self.keep_reserve()?;
        }
        self.task.lease("sort buffer", bytes)
    }

    #[inline]
    fn push(&mut self, record: &[u8]) -> Result<()> {
        let (key, value_at) = record::key::<K>(record)?;
        // Twice the entry, since the vector doubles.
        let bytes =
            self.codec.bytes_of(&key) + 2 * size_of::<Entry<K>>() as u64 - size_of::<K>() as u64;
        while self.entry_bytes + bytes > self.entry_lease.bytes() || !self.records.has_room(record)
        {
            if self.records.has_room(record) {
                let lease = self.more(bytes + self.sizes.block as u64)?;
                self.entry_lease.absorb(lease);
            } else {
                let len = self.sizes.block.max(record.len());
                let lease = self.more(Buffer::footprint(len))?;
                self.records.add(Buffer::new(lease, len)?);
            }
        }
        self.entry_bytes += bytes;
        let (block, offset) = self.records.push(record);
        self.entries.push((key, block, offset, value_at as u32));
        Ok(())
    }

    fn in_memory(&mut self) -> Sorted<'a, K> {
        let mut entries = std::mem::take(&mut self.entries);
        entries.sort_unstable();
        self.entry_bytes = 0;
        let (blocks, lease) = (
            std::mem::replace(&mut self.records, Blocks::EMPTY).full,
            self.task.charge("sort keys", 0),
        );
        let _lease = std::mem::replace(&mut self.entry_lease, lease);
        Sorted {
            pace: Pace::new(self.task),
            source: Source::Memory { entries: entries.into_iter(), blocks, _lease },
        }
    }

    fn write_run(&mut self) -> Result<()> {
        self.reserve = None;
        let run = self.in_memory().into_run(self.task, self.sizes)?;
        self.runs.push(run);
        Ok(())
    }

    fn finish(mut self) -> Result<Sorted<'a, K>> {
        if self.runs.is_empty() {
            return Ok(self.in_memory());
        }
        self.write_run()?;
        let mut runs = self.runs;
        while runs.len() > FAN_IN {
            let mut left = std::mem::take(&mut runs).into_iter().peekable();
            while left.peek().is_some() {
                runs.push(
                    Sorted::<K>::merging(self.task, left.by_ref().take(FAN_IN))
                        .into_run(self.task, self.sizes)?,
                );
            }
        }
        Ok(Sorted::merging(self.task, runs))
    }
}

/// Records in order.
pub(super) struct Sorted<'a, K> {
    pace: Pace<'a>,
    source: Source<'a, K>,
}

enum Source<'a, K> {
    Memory {
        entries: std::vec::IntoIter<Entry<K>>,
        blocks: Vec<Buffer>,
        _lease: Lease,
    },
    /// The heap has each cursor's present key, but for the cursors in `behind`, which have to move on.
    Merge {
        task: &'a Task,
        cursors: Vec<Cursor>,
        heap: BinaryHeap<Reverse<(K, usize, usize)>>,
        behind: std::ops::Range<usize>,
    },
}

struct Cursor {
    blocks: std::vec::IntoIter<ChunkRef>,
    pinned: Option<Pinned>,
    record: std::ops::Range<usize>,
}

impl Cursor {
    fn bytes(&self) -> &[u8] {
        self.pinned.as_ref().map_or(&[], Pinned::bytes)
    }

    /// Moves to the next record, and says whether there is one.
    fn advance(&mut self, task: &Task) -> Result<bool> {
        loop {
            if let Some(record) = record::first(&self.bytes()[self.record.end..]) {
                self.record = self.record.end..self.record.end + record.len();
                return Ok(true);
            }
            (self.pinned, self.record) = (None, 0..0);
            let Some(block) = self.blocks.next() else { return Ok(false) };
            self.pinned = Some(task.pin(&block)?);
        }
    }
}

impl<'a, K: Data + Ord> Sorted<'a, K> {
    fn merging(task: &'a Task, runs: impl IntoIterator<Item = Vec<ChunkRef>>) -> Self {
        let cursor =
            |run: Vec<ChunkRef>| Cursor { blocks: run.into_iter(), pinned: None, record: 0..0 };
        let cursors: Vec<Cursor> = runs.into_iter().map(cursor).collect();
        Self {
            pace: Pace::new(task),
            source: Source::Merge {
                task,
                behind: 0..cursors.len(),
                cursors,
                heap: BinaryHeap::new(),
            },
        }
    }

    /// The next key, its whole record, and where its value starts in that.
    #[inline]
    fn next_record(&mut self) -> Result<Option<(K, &[u8], usize)>> {
        self.pace.tick()?;
        match &mut self.source {
            Source::Memory { entries, blocks, .. } => {
                let at =
                    |&(_, block, offset, _): &Entry<K>| &blocks[block as usize][offset as usize..];
                // Records lie all over memory. Touching several at once overlaps their cache misses.
                if entries.len().is_multiple_of(TOUCHED_AHEAD) {
                    let ahead = entries.as_slice().iter().take(TOUCHED_AHEAD).map(at);
                    std::hint::black_box(
                        ahead.fold(0, |any, bytes| any | bytes[0] | bytes.get(48).unwrap_or(&0)),
                    );
                }
                Ok(entries.next().and_then(|entry| {
                    let record = record::first(at(&entry))?;
                    Some((entry.0, record, entry.3 as usize))
                }))
            }
            Source::Merge { task, cursors, heap, behind } => {
                for at in std::mem::take(behind) {
                    let cursor = &mut cursors[at];
                    if cursor.advance(task)? {
                        let (key, value_at) = record::key(&cursor.bytes()[cursor.record.clone()])?;
                        heap.push(Reverse((key, at, value_at)));
                    }
                }
                Ok(heap.pop().map(|Reverse((key, at, value_at))| {
                    *behind = at..at + 1;
                    (key, &cursors[at].bytes()[cursors[at].record.clone()], value_at)
                }))
            }
        }
    }

    /// The next key and its value.
    #[inline]
    pub fn next<V: Data>(&mut self) -> Result<Option<(K, V)>> {
        let Some((key, record, value_at)) = self.next_record()? else { return Ok(None) };
        Ok(Some((key, Codec::decode(&mut &record[value_at..])?)))
    }

    fn into_run(mut self, task: &Task, sizes: Sizes) -> Result<Vec<ChunkRef>> {
        let mut run = RunWriter::new(task, sizes.block);
        while let Some((_, record, _)) = self.next_record()? {
            run.push(record)?;
        }
        run.finish()
    }
}
