//! The exchange: all-to-all, without a task, a file or a handle for each pair.
//!
//! A producer sends *runs*. A run is one chunk that holds a part for every bucket, after an index of
//! where each part ends. A consumer is wired to [all](crate::Wiring::All) of the producers' stage,
//! and [reads](each_part) its own bucket's part of every run. Runs stay in memory while they fit, and
//! of a spilled one only the part that is read is mapped.

use std::ops::Range;

use tidemill_spill::{Buffer, ChunkRef, Content, Lease};

use crate::{Result, Task};

/// The most buckets of one pass. With more, parts get too short to read well from disk.
pub const BUCKETS_MAX: u32 = 256;

const WORD: usize = size_of::<u64>();

/// A run that is being filled.
pub struct Run(Buffer);

impl Run {
    /// The bytes of a run whose parts have `bytes` together.
    pub fn len(buckets: usize, bytes: usize) -> usize {
        (buckets + 1) * WORD + bytes
    }

    /// A run whose parts have these lengths. Its buffer has room for at least `capacity` bytes of
    /// parts, since buffers of one size are recycled.
    ///
    /// # Errors
    /// As for [`Task::buffer`].
    pub fn new(task: &Task, lens: &[usize], capacity: usize) -> Result<Self> {
        let (mut end, total) = (Self::len(lens.len(), 0), lens.iter().sum::<usize>());
        let mut buffer = task.buffer("run", end + total.max(capacity))?;
        buffer.truncate(end + total);
        for (slot, len) in
            buffer.as_chunks_mut::<WORD>().0.iter_mut().zip([&0].into_iter().chain(lens))
        {
            end += len;
            *slot = (end as u64).to_le_bytes();
        }
        Ok(Self(buffer))
    }

    /// One bucket's part, to fill.
    pub fn part(&mut self, bucket: usize) -> &mut [u8] {
        let range = part_range(&self.0[bucket * WORD..]);
        &mut self.0[range]
    }

    /// Sends the run to a port.
    pub fn send(self, task: &Task, port: u32) {
        task.emit(port, Content::Bytes(self.0));
    }
}

fn part_range(index: &[u8]) -> Range<usize> {
    let words = index.as_chunks::<WORD>().0;
    u64::from_le_bytes(words[0]) as usize..u64::from_le_bytes(words[1]) as usize
}

/// Where a bucket's part is in a run.
///
/// # Errors
/// As for [`Task::pin`].
pub fn locate(task: &Task, run: &ChunkRef, bucket: usize) -> Result<Range<usize>> {
    Ok(part_range(task.pin_range(run, bucket * WORD..(bucket + 2) * WORD)?.bytes()))
}

/// Calls `visit` with a bucket's part of each of `runs` that has one, in order.
///
/// # Errors
/// What `visit` returns, and as for [`Task::pin`] and [`Task::yield_now`].
pub fn each_part<E: From<crate::Error>>(
    task: &Task,
    runs: &[ChunkRef],
    bucket: usize,
    mut visit: impl FnMut(usize, &[u8]) -> Result<(), E>,
) -> Result<(), E> {
    for (at, run) in runs.iter().enumerate() {
        task.yield_now()?;
        let range = locate(task, run, bucket)?;
        if !range.is_empty() {
            visit(at, task.pin_range(run, range)?.bytes())?;
        }
    }
    Ok(())
}

/// Sorts records that come in any order into runs, and sends each run when it is full. A bucket's
/// records stay in the order they came.
pub struct Scatter<'a> {
    task: &'a Task,
    port: u32,
    records: Buffer,
    used: usize,
    /// The bucket and the length of each record.
    order: Vec<(u32, u32)>,
    lens: Vec<usize>,
    _order: Lease,
}

impl<'a> Scatter<'a> {
    /// Shorter records than this fill the list of them before they fill the run.
    const RECORD_BYTES_MIN: usize = 24;

    /// The memory that one takes, with its run.
    pub fn memory(buckets: u32, run_bytes: usize) -> u64 {
        let order = run_bytes / Self::RECORD_BYTES_MIN * size_of::<(u32, u32)>();
        2 * Buffer::footprint(Run::len(buckets as usize, run_bytes)) + order as u64
    }

    /// Starts sending runs of up to `run_bytes` to `port`.
    ///
    /// # Errors
    /// As for [`Task::buffer`].
    pub fn new(task: &'a Task, port: u32, buckets: u32, run_bytes: usize) -> Result<Self> {
        let count = (run_bytes / Self::RECORD_BYTES_MIN).max(1);
        let (records, _order) = (
            task.buffer("records", run_bytes)?,
            task.lease("records", (count * size_of::<(u32, u32)>()) as u64)?,
        );
        Ok(Self {
            task,
            port,
            records,
            used: 0,
            order: Vec::with_capacity(count),
            lens: vec![0; buckets as usize],
            _order,
        })
    }

    /// Adds a record to a bucket.
    ///
    /// # Errors
    /// As for [`Task::buffer`].
    #[inline]
    pub fn push(&mut self, bucket: usize, record: &[u8]) -> Result<()> {
        if self.used + record.len() > self.records.len()
            || self.order.len() == self.order.capacity()
        {
            self.flush()?;
            if record.len() > self.records.len() {
                return self.send_alone(bucket, record);
            }
        }
        self.records[self.used..][..record.len()].copy_from_slice(record);
        self.used += record.len();
        self.lens[bucket] += record.len();
        self.order.push((bucket as u32, record.len() as u32));
        Ok(())
    }

    /// Sends what has been added since the last run.
    ///
    /// # Errors
    /// As for [`Task::buffer`].
    pub fn flush(&mut self) -> Result<()> {
        if self.order.is_empty() {
            return Ok(());
        }
        let nearly_full = self.used > self.records.len() / 8 * 7;
        let mut run =
            Run::new(self.task, &self.lens, if nearly_full { self.records.len() } else { 0 })?;
        let mut next: Vec<usize> =
            (0..self.lens.len()).map(|at| part_range(&run.0[at * WORD..]).start).collect();
        let (mut records, bytes) = (&self.records[..], &mut run.0[..]);
        for (bucket, len) in self.order.drain(..) {
            let (record, at) = (
                records.split_off(..len as usize).expect("it was added"),
                &mut next[bucket as usize],
            );
            bytes[*at..][..record.len()].copy_from_slice(record);
            *at += record.len();
        }
        self.lens.fill(0);
        self.used = 0;
        run.send(self.task, self.port);
        Ok(())
    }

    fn send_alone(&mut self, bucket: usize, record: &[u8]) -> Result<()> {
        self.lens[bucket] = record.len();
        let mut run = Run::new(self.task, &self.lens, 0)?;
        self.lens[bucket] = 0;
        run.part(bucket).copy_from_slice(record);
        run.send(self.task, self.port);
        Ok(())
    }
}
