//! Cuts sorted runs into ranges of keys, and merges them as a stream that holds a slice of each run.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::row::Rows;
use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Lease;

use super::order::{Order, positions};
use super::run::{Cursor, Place, Run, Spot, start_of};
use crate::exec::pile::Pile;
use crate::exec::store::Decoder;
use crate::exec::{Cx, Out, Reader, Sizes, Source, batch};
use crate::fault::Res;

/// For each row that is being merged, beside its values and its key.
const ROW_BYTES: usize = 40;

#[derive(Serialize, Deserialize)]
pub struct Merge {
    order: Arc<Order>,
    #[serde(with = "crate::travel::types")]
    schema: SchemaRef,
    runs: Vec<Run>,
    /// The run and the sample at which each range starts, and about how many bytes it has in chunks.
    ranges: Vec<((usize, usize), u64)>,
}

fn sampled(runs: &[Run], (run, at): (usize, usize)) -> Place<'_> {
    let sample = &runs[run].samples[at];
    start_of(&sample.mark, run, sample.spot)
}

impl Merge {
    pub fn new(order: Arc<Order>, schema: SchemaRef, runs: Vec<Run>, sizes: Sizes) -> Self {
        let all = runs
            .iter()
            .enumerate()
            .flat_map(|(run, own)| (0..own.samples.len()).map(move |at| (run, at)));
        let mut borders = Vec::from_iter(all);
        borders.sort_by_key(|&border| sampled(&runs, border));
        let total: u64 =
            runs.iter().flat_map(|run| &run.samples).map(|sample| sample.unpacked_bytes).sum();
        let most = (total / (2 * sizes.threads as u64)).max(1 << 20).min(sizes.sort() as u64 / 3);
        let (mut ranges, mut sum) = (Vec::<(_, u64)>::new(), 0);
        for border in borders {
            if ranges
                .last()
                .is_none_or(|last| sum >= most && sampled(&runs, last.0) < sampled(&runs, border))
            {
                sum = 0;
                ranges.push((border, 0));
            }
            let sample = &runs[border.0].samples[border.1];
            sum += sample.unpacked_bytes;
            ranges.last_mut().expect("there is one").1 += sample.bytes;
        }
        Self { order, schema, runs, ranges }
    }

    pub fn reads(&self, input: u64) -> bool {
        self.runs.iter().any(|run| run.input == input)
    }

    /// Where a range starts, if there is one.
    fn border(&self, range: usize) -> Option<Place<'_>> {
        self.ranges.get(range).map(|range| sampled(&self.runs, range.0))
    }
}

/// A slice that has been read, and not yet sent on whole.
struct Open {
    run: usize,
    at: Spot,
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
    next: Vec<(Cursor<'a>, Vec<u8>)>,
    open: Vec<Open>,
    pile: Pile,
    lease: Lease,
}

impl Merging<'_> {
    /// A place that no unread row comes before, and the run that may have a row there.
    fn frontier(&self) -> Option<(Place<'_>, usize)> {
        let bounds = self.next.iter().enumerate().filter_map(|(run, (cursor, last))| {
            Some((
                start_of(&cursor.slice()?.mark, run, cursor.spot).max((last, run, cursor.spot)),
                run,
            ))
        });
        bounds.min()
    }

    /// Reads the next slice of a run, and returns its size.
    fn load(&mut self, run: usize) -> Res<usize> {
        let lists = self.next.iter().map(|next| next.0.memory());
        let held: usize = lists.chain(self.open.iter().map(|open| open.bytes)).sum();
        let (cursor, last) = &mut self.next[run];
        let (at, unpacked) = (cursor.spot, cursor.slice().expect("it is unread").unpacked_bytes);
        self.cx.cover(&mut self.lease, held + 3 * unpacked)?;
        let packed = cursor.read(self.cx)?;
        // Some columns show the packed bytes, and others have copies.
        let (beside, batch) = (packed.len() / 2, self.decoder.all(packed)?.remove(0));
        let (keys, rows) = (self.merge.order.rows(&batch)?, batch.num_rows());
        cursor.advance(self.cx)?;
        keys.row(rows - 1).data().clone_into(last);
        let bytes = unpacked + beside + keys.size();
        let open = Open { run, at, batch, keys, sent: 0, bytes };
        let sent = self.start.map_or(0, |start| open.before(Some(start)));
        self.open.push(Open { sent, ..open });
        Ok(bytes + ROW_BYTES * rows)
    }

    /// How far each open slice has rows before `bound`, or before a nearer place if those are too many
    /// to merge at once. Also whether it is all of them.
    fn ends(&self, bound: Option<Place<'_>>) -> (Vec<usize>, bool) {
        let before = |bound| Vec::from_iter(self.open.iter().map(|open| open.before(bound)));
        let (mut ends, mut are_all) = (before(bound), true);
        loop {
            let both = || self.open.iter().zip(&ends);
            let bytes = both().map(|(open, end)| {
                (end - open.sent) * (open.bytes / open.batch.num_rows() + ROW_BYTES)
            });
            match both().max_by_key(|(open, end)| *end - open.sent) {
                Some((open, end))
                    if end - open.sent > 1 && bytes.sum::<usize>() > self.cx.sizes.sort() / 8 =>
                {
                    let middle = open.keys.row(open.sent.midpoint(*end)).data();
                    let nearer = before(Some((middle, open.run, open.at)));
                    if both().zip(&nearer).all(|((open, _), &end)| end == open.sent) {
                        return (ends, are_all);
                    }
                    (ends, are_all) = (nearer, false);
                }
                _ => return (ends, are_all),
            }
        }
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
        let order = positions(keys.len(), |row| keys[row], usize::MAX)?;
        let rows = self.cx.sizes.rows(bytes / 2 / keys.len().max(1));
        batch::slices(self.pile.take(Some(&order.into()))?, rows).try_for_each(out)?;
        self.open.iter_mut().zip(ends).for_each(|(open, &end)| open.sent = end);
        self.open.retain(|open| open.sent < open.batch.num_rows());
        Ok(())
    }

    /// Sends the rows that come before `end`.
    fn advance(&mut self, end: Option<Place<'_>>, out: Out<'_>) -> Res {
        let is_inside = |(place, _): &(Place<'_>, usize)| end.is_none_or(|end| *place < end);
        let mut has_backlog = false;
        loop {
            let mut loaded = 0;
            while !has_backlog
                && loaded < self.cx.sizes.sort() / 16
                && let Some((_, run)) = self.frontier().filter(is_inside)
            {
                loaded += self.load(run)?;
            }
            self.cx.task.yield_now()?;
            self.open.sort_by_key(|open| (open.run, open.at));
            let frontier = self.frontier().filter(is_inside).map(|(place, _)| place);
            let (ends, are_all) = self.ends(frontier.or(end));
            let is_last = are_all && frontier.is_none();
            has_backlog = !are_all;
            self.send(&ends, out)?;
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
        2 * self.runs.iter().map(|run| run.slice_bytes_max).sum::<usize>() + sizes.sort() / 4
    }

    fn read(&self, cx: Cx<'_>, partition: usize, out: Out<'_>) -> Res {
        self.reader(Cx { first_partition: partition, ..cx })?(partition, out)
    }

    fn reader<'a>(&'a self, cx: Cx<'a>) -> Res<Reader<'a>> {
        let start = self.border(cx.first_partition);
        let first = |(number, run)| Ok((Cursor::new(cx, run, number, start)?, Vec::new()));
        let mut merging = Merging {
            merge: self,
            cx,
            decoder: Decoder::new(&self.schema)?,
            start,
            next: self.runs.iter().enumerate().map(first).collect::<Res<_>>()?,
            open: Vec::new(),
            pile: Pile::refilled(self.schema.clone(), 1),
            lease: cx.lease("rows to merge", 0)?,
        };
        Ok(Box::new(move |range, out| merging.advance(self.border(range + 1), out)))
    }
}
