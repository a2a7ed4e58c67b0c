//! Sends rows to buckets by the hash of their keys, through the runtime's exchange.

use arrow::array::{RecordBatch, UInt32Array};
use datafusion_common::hash_utils::{RandomState, create_hashes};
use serde::{Deserialize, Serialize};
use tidemill_runtime::exchange::{BUCKETS_MAX, Run};
use tidemill_runtime::spill::{Lease, codec};

use super::eval::{Eval, evaluate};
use super::pile::Pile;
use super::store::{self, ALIGNMENT, Piece, Stored};
use super::{Cx, Engine, Input, Operator, Out, Rel, Sizes, Step, batch};
use crate::fault::Res;

/// A table of a bucket this large stays in the cache.
const BUCKET_BYTES: f64 = (2 << 20) as f64;
/// A shorter part of a run costs more to find than to read.
const PART_BYTES_MIN: usize = 24 << 10;
/// Each pass has a hash of its own. A bucket that is still too large after these has a hot key.
pub const PASSES_MAX: u64 = 6;

/// How many buckets suit about so many bytes.
pub fn fan_out(bytes: f64, sizes: Sizes) -> usize {
    let wanted = bytes / BUCKET_BYTES.min(sizes.bucket() as f64 / 4.0);
    let most = (sizes.run() / PART_BYTES_MIN).clamp(16, BUCKETS_MAX as usize);
    // An odd number leaves the parts aligned behind the run's index.
    ((wanted as usize).clamp(2 * sizes.threads.min(8), most) - 1) | 1
}

#[derive(Serialize, Deserialize)]
struct Scatter {
    keys: Vec<Eval>,
    buckets: usize,
    pass: u64,
}

/// The rows and the bytes that a task sent to each bucket.
#[derive(Serialize, Deserialize)]
struct Note(Vec<(u64, u64)>);

struct Scattering<'a> {
    scatter: &'a Scatter,
    cx: Cx<'a>,
    pile: Option<Pile>,
    /// Of each row of the pile.
    buckets: Vec<u8>,
    hashes: Vec<u64>,
    sent: Note,
    _lease: Lease,
}

impl Step for Scatter {
    fn name(&self) -> &str {
        "exchange"
    }

    fn memory(&self, sizes: Sizes) -> usize {
        sizes.run() / 2 * 7
    }

    fn start<'a>(&'a self, cx: Cx<'a>) -> Res<Box<dyn Operator + 'a>> {
        Ok(Box::new(Scattering {
            scatter: self,
            cx,
            pile: None,
            buckets: Vec::new(),
            hashes: Vec::new(),
            sent: Note(vec![(0, 0); self.buckets]),
            _lease: cx.lease("rows to exchange", cx.sizes.run() / 4 * 9)?,
        }))
    }
}

impl Scattering<'_> {
    fn flush(&mut self) -> Res {
        let Some(pile) = self.pile.as_mut().filter(|pile| pile.rows() > 0) else { return Ok(()) };
        let mut next = [0u32; 257];
        self.buckets.iter().for_each(|&bucket| next[bucket as usize + 1] += 1);
        (0..256).for_each(|bucket| next[bucket + 1] += next[bucket]);
        let (starts, mut order) = (next, vec![0; self.buckets.len()]);
        for (row, bucket) in (0..).zip(self.buckets.drain(..)) {
            order[next[bucket as usize] as usize] = row;
            next[bucket as usize] += 1;
        }
        let (order, count) = (UInt32Array::from(order), self.scatter.buckets);
        let filled = || (0..count).filter(|&bucket| starts[bucket + 1] > starts[bucket]);
        let hand =
            |at: usize| order.slice(starts[at] as usize, (starts[at + 1] - starts[at]) as usize);
        let (parts, mut lens) = (pile.deal(&Vec::from_iter(filled().map(hand)))?, vec![0; count]);
        filled().zip(&parts).for_each(|(bucket, part)| lens[bucket] = part.len());
        debug_assert!(Run::len(lens.len(), 0).is_multiple_of(ALIGNMENT));
        // Runs of nearly one size share their recycled buffers.
        let step = self.cx.sizes.run() / 64;
        let total: usize = lens.iter().sum();
        let capacity = if total > 8 * step { total.next_multiple_of(step) } else { 0 };
        let mut run = Run::new(self.cx.task, &lens, capacity)?;
        for (bucket, part) in filled().zip(&parts) {
            part.write(run.part(bucket));
            self.sent.0[bucket].0 += u64::from(starts[bucket + 1] - starts[bucket]);
            self.sent.0[bucket].1 += part.bytes as u64;
        }
        run.send(self.cx.task, self.cx.data_port());
        Ok(())
    }
}

impl Operator for Scattering<'_> {
    fn push(&mut self, batch: RecordBatch, _: Out<'_>) -> Res {
        let (Scatter { keys, buckets, pass }, run_bytes) = (self.scatter, self.cx.sizes.run());
        batch::each_slice(batch, run_bytes / 4, &mut |batch, bytes| {
            let cost = |pile: &Pile| pile.bytes() + 5 * pile.rows();
            if self.pile.as_ref().is_some_and(|pile| cost(pile) + bytes > run_bytes) {
                self.flush()?;
            }
            self.hashes.clear();
            self.hashes.resize(batch.num_rows(), 0);
            let state = RandomState::with_seed(0x7469_6465 + pass);
            create_hashes(&evaluate(keys, &batch)?, &state, &mut self.hashes)?;
            let spread = |hash: u64| (hash ^ hash >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
            let bucket = |&hash: &u64| ((spread(hash) * *buckets as u64) >> 32) as u8;
            self.buckets.extend(self.hashes.iter().map(bucket));
            let rows = run_bytes / (bytes / batch.num_rows() + 5);
            self.pile
                .get_or_insert_with(|| Pile::refilled(batch.schema(), rows))
                .push(&batch, bytes);
            Ok(())
        })
    }

    fn finish(&mut self, _: Out<'_>) -> Res {
        self.flush()?;
        self.cx.note(&self.sent)
    }
}

impl Engine {
    /// A partition for each of `buckets`, in which rows keep their order.
    pub(super) async fn exchange(
        &self,
        rel: Rel,
        keys: &[Eval],
        buckets: usize,
        pass: u64,
    ) -> Res<Stored> {
        let (schema, mut inputs) = (rel.schema.clone(), Vec::new());
        let mut partitions = vec![Vec::new(); buckets];
        for ran in self.run(rel.end(Scatter { keys: keys.to_vec(), buckets, pass })).await? {
            let (input, mut sums) = (Input::new(ran.data), vec![(0, 0); buckets]);
            for note in &ran.notes {
                for (sum, sent) in sums.iter_mut().zip(codec::decode::<Note>(note)?.0) {
                    *sum = (sum.0 + sent.0, sum.1 + sent.1);
                }
            }
            let chunks = 0..input.outputs.chunks().len();
            for (at, (rows, bytes)) in sums.into_iter().enumerate().filter(|(_, sum)| sum.0 > 0) {
                let (chunks, bucket) = (chunks.clone(), Some(at));
                partitions[at].push(Piece {
                    input: input.id,
                    chunks,
                    bucket,
                    skip: 0,
                    rows,
                    bytes,
                });
            }
            inputs.push(input);
        }
        Ok(Stored::new(schema, partitions, inputs))
    }

    /// Exchanges about `bytes`, and again each bucket that turns out to `cost` too much for a task.
    /// One that does even so has a key with that many rows.
    pub(super) async fn exchange_to_fit(
        &self,
        rel: Rel,
        keys: &[Eval],
        bytes: f64,
        cost: fn(&[Piece]) -> u64,
    ) -> Res<Stored> {
        let mut all = self.exchange(rel, keys, fan_out(bytes, self.sizes), 0).await?;
        let (mut fitting, mut open) = (Vec::new(), all.layout.partitions.to_vec());
        for pass in 1.. {
            let fits = |pieces: &Vec<Piece>| cost(pieces) <= self.sizes.bucket() as u64;
            let (small, large): (Vec<_>, Vec<_>) =
                open.drain(..).partition(|pieces| pass == PASSES_MAX || fits(pieces));
            fitting.extend(small);
            if large.is_empty() {
                break;
            }
            let again = large.iter().map(|pieces| {
                let buckets = fan_out(cost(pieces) as f64, self.sizes);
                self.exchange(all.rearranged(by_runs(pieces)).rel(), keys, buckets, pass)
            });
            for (before, split) in large.iter().zip(futures::future::try_join_all(again).await?) {
                for pieces in split.layout.partitions.iter().cloned() {
                    let is_hot = store::rows(&pieces) > store::rows(before) / 8 * 7;
                    if is_hot { &mut fitting } else { &mut open }.push(pieces);
                }
                all.inputs.extend(split.inputs);
            }
            let read =
                |input: &Input| fitting.iter().chain(&open).flatten().any(|p| p.input == input.id);
            all.inputs.retain(read);
        }
        fitting.retain(|pieces| !pieces.is_empty());
        Ok(all.rearranged(fitting))
    }
}

/// A bucket as several partitions of a few runs each, so that several tasks can read it.
pub fn by_runs(pieces: &[Piece]) -> Vec<Vec<Piece>> {
    const PARTS: usize = 16;
    let parts = |piece: &Piece| {
        let (Piece { chunks, bytes, .. }, piece) = (piece.clone(), piece.clone());
        let step = chunks.len().div_ceil(PARTS).max(1);
        chunks.clone().step_by(step).map(move |start| {
            let own = start..chunks.end.min(start + step);
            let share = |all: u64| all * own.len() as u64 / chunks.len() as u64;
            vec![Piece {
                chunks: own.clone(),
                rows: share(piece.rows),
                bytes: share(bytes),
                ..piece.clone()
            }]
        })
    };
    pieces.iter().flat_map(parts).collect()
}
