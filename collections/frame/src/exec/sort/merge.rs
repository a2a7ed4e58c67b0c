//! Cuts sorted runs into ranges of keys, and merges them as a stream that holds a slice of each run.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::row::Rows;
use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Lease;

use super::order::{Order, positions};
use crate::exec::pile::Pile;
use crate::exec::store::{Decoder, share};
use crate::exec::{Cx, Out, Reader, Sizes, Source, batch};
use crate::fault::Res;

/// The planner knows no more than this of a slice's first key.
pub const MARK_BYTES_MAX: usize = 64;
/// For each row that is being merged, beside its values and its key.
const ROW_BYTES: usize = 40;

#[derive(Serialize, Deserialize)]
pub struct Slice {
    /// The start of its first key. One of the greatest length may have been cut short.
    pub mark: Box<[u8]>,
    pub chunk: u32,
    /// Its place in that chunk.
    pub bytes: std::ops::Range<u64>,
    pub unpacked_bytes: u64,
}

pub struct Run {
    pub input: u64,
    pub slices: Vec<Slice>,
}

/// A place in the merged order: a key, a run and a slice. Equal keys are in the order of their runs,
/// so a border can lie among them.
type Place<'a> = (&'a [u8], usize, usize);

pub struct Merge {
    order: Arc<Order>,
    schema: SchemaRef,
    runs: Vec<Run>,
    /// The run and the slice at which each range starts, and how many bytes it has in chunks.
    ranges: Vec<((u32, u32), u64)>,
    largest_slices: usize,
}

/// A place that no row of a slice comes before. No key is the start of another, so a mark that was
/// cut short comes before every row that starts with it.
fn start_of(runs: &[Run], run: usize, at: usize) -> Place<'_> {
    let mark = &*runs[run].slices[at].mark;
    if mark.len() < MARK_BYTES_MAX { (mark, run, at) } else { (mark, 0, 0) }
}

impl Merge {
    pub fn new(order: Arc<Order>, schema: SchemaRef, runs: Vec<Run>, sizes: Sizes) -> Self {
        let all = (0..)
            .zip(&runs)
            .flat_map(|(run, own)| (0..own.slices.len() as u32).map(move |at| (run, at)));
        let start = |(run, at): (u32, u32)| start_of(&runs, run as usize, at as usize);
        let mut borders = Vec::from_iter(all);
        borders.sort_by_key(|&border| start(border));
        let total: u64 =
            runs.iter().flat_map(|run| &run.slices).map(|slice| slice.unpacked_bytes).sum();
        let most = (total / (2 * sizes.threads as u64)).max(1 << 20).min(sizes.sort() as u64 / 2);
        let (mut ranges, mut sum) = (Vec::<(_, u64)>::new(), 0);
        for border in borders {
            let slice = &runs[border.0 as usize].slices[border.1 as usize];
            if ranges.last().is_none_or(|last| sum >= most && start(last.0) < start(border)) {
                sum = 0;
                ranges.push((border, 0));
            }
            sum += slice.unpacked_bytes;
            ranges.last_mut().expect("there is one").1 += slice.bytes.end - slice.bytes.start;
        }
        let largest =
            |run: &Run| run.slices.iter().map(|slice| slice.unpacked_bytes as usize).max();
        Self { largest_slices: runs.iter().filter_map(largest).sum(), order, schema, runs, ranges }
    }

    pub fn reads(&self, input: u64) -> bool {
        self.runs.iter().any(|run| run.input == input)
    }

    /// Where a range starts, if there is one.
    fn border(&self, range: usize) -> Option<Place<'_>> {
        self.ranges
            .get(range)
            .map(|&((run, at), _)| start_of(&self.runs, run as usize, at as usize))
    }
}

/// A slice that has been read, and not yet sent on whole.
struct Open {
    run: usize,
    at: usize,
    batch: RecordBatch,
    keys: Rows,
    sent: usize,
    bytes: usize,
}

impl Open {
    /// How many of its rows come before a place, or have been sent.
    fn before(&self, place: Option<Place<'_>>) -> usize {
        let mut rows = self.sent..self.batch.num_rows();
        let Some(place) = place else { return rows.end };
        while !rows.is_empty() {
            let middle = rows.start.midpoint(rows.end);
            if (self.keys.row(middle).data(), self.run, self.at) < place {
                rows.start = middle + 1;
            } else {
                rows.end = middle;
            }
        }
        rows.start
    }
}

struct Merging<'a> {
    merge: &'a Merge,
    cx: Cx<'a>,
    decoder: Decoder,
    /// Rows before this are another task's.
    start: Option<Place<'a>>,
    /// For each run, its next slice and the last key before that, if that has been read.
    next: Vec<(usize, Vec<u8>)>,
    open: Vec<Open>,
    pile: Pile,
    lease: Lease,
}

impl Merging<'_> {
    /// A place that no unread row comes before, and the run that may have a row there.
    fn frontier(&self) -> Option<(Place<'_>, usize)> {
        let runs = &self.merge.runs;
        let unread =
            self.next.iter().enumerate().filter(|(run, next)| next.0 < runs[*run].slices.len());
        unread.map(|(run, (at, last))| (start_of(runs, run, *at).max((last, run, *at)), run)).min()
    }

    /// Reads the next slice of a run, and returns its size.
    fn load(&mut self, run: usize) -> Res<usize> {
        let (own, at, task) = (&self.merge.runs[run], self.next[run].0, self.cx.task);
        let slice = &own.slices[at];
        let held: usize = self.open.iter().map(|open| open.bytes).sum();
        self.cx.cover(&mut self.lease, held + 2 * slice.unpacked_bytes as usize)?;
        let chunk = &self.cx.chunks(own.input)[slice.chunk as usize];
        let pinned = task.pin_range(chunk, slice.bytes.start as usize..slice.bytes.end as usize)?;
        let batch = self.decoder.all(share(pinned))?.remove(0);
        let (keys, rows) = (self.merge.order.rows(&batch)?, batch.num_rows());
        self.next[run].0 += 1;
        keys.row(rows - 1).data().clone_into(&mut self.next[run].1);
        let bytes = slice.unpacked_bytes as usize + keys.size();
        let open = Open { run, at, batch, keys, sent: 0, bytes };
        let sent = self.start.map_or(0, |start| open.before(Some(start)));
        self.open.push(Open { sent, ..open });
        Ok(bytes + ROW_BYTES * rows)
    }

    /// Sends the rows of each open slice up to its end among `ends`.
    fn send(&mut self, ends: &[usize], out: Out<'_>) -> Res {
        let (mut keys, mut bytes) = (Vec::new(), 0);
        for (open, &end) in self.open.iter().zip(ends).filter(|(open, end)| open.sent < **end) {
            self.pile.push_rows(&open.batch, open.sent..end);
            keys.extend((open.sent..end).map(|row| open.keys.row(row).data()));
            bytes += open.bytes * (end - open.sent) / open.batch.num_rows();
        }
        let _copies = self.cx.lease("merged rows", bytes / 2 * 3 + ROW_BYTES * keys.len())?;
        let order = positions(keys.len(), |row| keys[row], usize::MAX);
        let rows = self.cx.sizes.rows(bytes / 2 / keys.len().max(1));
        batch::slices(self.pile.take(Some(&order.into()))?, rows).try_for_each(out)?;
        self.open.iter_mut().zip(ends).for_each(|(open, &end)| open.sent = end);
        self.open.retain(|open| open.sent < open.batch.num_rows());
        Ok(())
    }

    /// Sends the rows that come before `end`.
    fn advance(&mut self, end: Option<Place<'_>>, out: Out<'_>) -> Res {
        let is_inside = |(place, _): &(Place<'_>, usize)| end.is_none_or(|end| *place < end);
        loop {
            let mut loaded = 0;
            while loaded < self.cx.sizes.sort() / 16
                && let Some((_, run)) = self.frontier().filter(is_inside)
            {
                loaded += self.load(run)?;
            }
            self.cx.task.yield_now()?;
            self.open.sort_by_key(|open| (open.run, open.at));
            let frontier = self.frontier().filter(is_inside).map(|(place, _)| place);
            let is_last = frontier.is_none();
            self.send(
                &Vec::from_iter(self.open.iter().map(|open| open.before(frontier.or(end)))),
                out,
            )?;
            if is_last {
                return Ok(());
            }
        }
    }
}

impl Source for Merge {
    fn name(&self) -> String {
        "merge runs".into()
    }

    fn partitions(&self) -> usize {
        self.ranges.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        self.ranges[partition].1
    }

    fn memory(&self, sizes: Sizes) -> usize {
        2 * self.largest_slices + sizes.sort() / 4
    }

    fn read(&self, cx: Cx<'_>, partition: usize, out: Out<'_>) -> Res {
        self.reader(Cx { first_partition: partition, ..cx })?(partition, out)
    }

    fn reader<'a>(&'a self, cx: Cx<'a>) -> Res<Reader<'a>> {
        let start = self.border(cx.first_partition);
        let first = |run: usize| {
            let slices = &self.runs[run].slices;
            let is_before = |slice: &Slice| {
                let at = slices.element_offset(slice).expect("it is one of them");
                Some(start_of(&self.runs, run, at)) < start
            };
            (slices.partition_point(is_before).saturating_sub(1), Vec::new())
        };
        let mut merging = Merging {
            merge: self,
            cx,
            decoder: Decoder::new(&self.schema)?,
            start,
            next: (0..self.runs.len()).map(first).collect(),
            open: Vec::new(),
            pile: Pile::refilled(self.schema.clone(), 1),
            lease: cx.lease("rows to merge", 0)?,
        };
        Ok(Box::new(move |range, out| merging.advance(self.border(range + 1), out)))
    }
}
