//! Cuts sorted runs into ranges of keys, and merges each range by itself.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;

use super::{Order, Sorter};
use crate::exec::store::{self, Piece, Span};
use crate::exec::{Cx, Out, Sizes, Source, batch};
use crate::fault::Res;

pub struct Slice {
    pub first_key: Vec<u8>,
    pub piece: Piece,
}

pub type Run = Vec<Slice>;

/// The first row of a slice: its run, and its place in that. Rows with equal keys are in the order of
/// their runs, so a border can lie among them.
type Border = (usize, usize);

pub struct Merge {
    order: Arc<Order>,
    schema: SchemaRef,
    runs: Vec<Run>,
    /// Where each range starts, and about what merging it takes.
    ranges: Vec<(Border, u64)>,
}

fn cost(slice: &Slice) -> u64 {
    slice.piece.bytes + slice.piece.rows * (40 + 2 * slice.first_key.len() as u64)
}

impl Merge {
    pub fn new(order: Arc<Order>, schema: SchemaRef, runs: Vec<Run>, sizes: Sizes) -> Self {
        let all = runs
            .iter()
            .enumerate()
            .flat_map(|(run, slices)| (0..slices.len()).map(move |at| (run, at)));
        let mut borders: Vec<Border> = all.collect();
        borders.sort_by_key(|&(run, at)| &runs[run][at].first_key);
        let total: u64 = runs.iter().flatten().map(cost).sum();
        let most =
            (total / (2 * sizes.threads as u64)).max(1 << 20).min(sizes.sort() as u64 / 3 * 2);
        let mut ranges: Vec<(Border, u64)> = Vec::new();
        for border in borders {
            match (ranges.last_mut(), cost(&runs[border.0][border.1])) {
                (Some((_, sum)), cost) if *sum + cost <= most => *sum += cost,
                (_, cost) => ranges.push((border, cost)),
            }
        }
        Self { order, schema, runs, ranges }
    }

    pub fn reads(&self, input: u64) -> bool {
        self.runs.iter().flatten().any(|slice| slice.piece.input == input)
    }

    /// Whether a row of `run` with this key comes before a border in another run.
    fn precedes(&self, key: &[u8], run: usize, (other, at): Border) -> bool {
        (key, run) < (&self.runs[other][at].first_key, other)
    }

    /// How many slices of a run start before a border.
    fn slices_before(&self, run: usize, border: Option<Border>) -> usize {
        match border {
            None => self.runs[run].len(),
            Some((other, at)) if other == run => at,
            Some(border) => {
                self.runs[run].partition_point(|s| self.precedes(&s.first_key, run, border))
            }
        }
    }

    /// How many rows of a batch of `run` come before a border in another run.
    fn rows_before(&self, batch: &RecordBatch, run: usize, border: Border) -> Res<usize> {
        let (keys, mut rows) = (self.order.rows(batch)?, 0..batch.num_rows());
        while !rows.is_empty() {
            let middle = rows.start.midpoint(rows.end);
            if self.precedes(keys.row(middle).data(), run, border) {
                rows.start = middle + 1;
            } else {
                rows.end = middle;
            }
        }
        Ok(rows.start)
    }
}

/// Slices that lie together in a chunk, as one piece.
fn joined(slices: &[Slice]) -> impl Iterator<Item = Piece> {
    let together =
        |a: &Slice, b: &Slice| (a.piece.input, &a.piece.chunks) == (b.piece.input, &b.piece.chunks);
    slices.chunk_by(together).map(|slices| {
        match (&slices[0].piece, &slices[slices.len() - 1].piece.span) {
            (first @ Piece { span: Span::Bytes(start), .. }, Span::Bytes(end)) => {
                let rows = slices.iter().map(|slice| slice.piece.rows).sum();
                Piece { span: Span::Bytes(start.start..end.end), rows, ..first.clone() }
            }
            _ => unreachable!("a slice is a range of bytes"),
        }
    })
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
        let largest = self.ranges.iter().map(|range| range.1).max().unwrap_or(0) as usize;
        (largest + self.runs.len() * super::slice_bytes(sizes)) * 2
    }

    fn read(&self, cx: Cx<'_>, partition: usize, out: Out<'_>) -> Res {
        let (start, end) =
            (self.ranges[partition].0, self.ranges.get(partition + 1).map(|range| range.0));
        let (mut sorter, mut lease) =
            (Sorter::new(&self.order, self.schema.clone()), cx.lease("rows to merge", 0)?);
        let mut reader = store::Reader::new(cx, &self.schema)?;
        for (run, slices) in self.runs.iter().enumerate() {
            let (before, last) =
                (self.slices_before(run, Some(start)), self.slices_before(run, end));
            let first = if run == start.0 { before } else { before.saturating_sub(1) };
            let (slices, mut seen) = (&slices[first.min(last)..last], 0);
            let Some((head, tail)) = slices.first().zip(slices.last()) else { continue };
            let tail_start =
                slices.iter().map(|slice| slice.piece.rows).sum::<u64>() - tail.piece.rows;
            for piece in joined(slices) {
                for batch in reader.chunk(&piece, piece.chunks.start)? {
                    let mut rows = 0..batch.num_rows();
                    if first < before && seen < head.piece.rows {
                        rows.start = self.rows_before(&batch, run, start)?;
                    }
                    if let Some(end) = end.filter(|end| end.0 != run && seen >= tail_start) {
                        rows.end = self.rows_before(&batch, run, end)?;
                    }
                    seen += batch.num_rows() as u64;
                    if !rows.is_empty() {
                        sorter.push(&batch.slice(rows.start, rows.len()))?;
                    }
                }
            }
            cx.cover(&mut lease, sorter.bytes() / 4 * 5)?;
        }
        let rows = cx.sizes.rows(sorter.bytes() / sorter.rows().max(1));
        batch::slices(sorter.take(usize::MAX)?, rows).try_for_each(out)
    }
}
