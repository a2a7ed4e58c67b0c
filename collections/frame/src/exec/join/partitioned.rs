//! A join of two sides that are both too large for memory: both are exchanged by key, and each pair
//! of buckets is joined by itself.

use std::sync::Arc;

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};

use super::Index;
use super::probe::{Prober, unset};
use super::spec::{Alone, Spec};
use crate::exec::eval::evaluate;
use crate::exec::exchange::{PASSES_MAX, by_runs, fan_out};
use crate::exec::pile::Pile;
use crate::exec::store::{self, Piece, Stored};
use crate::exec::{BATCH_ROWS, Cx, Engine, Out, Rel, Sizes, Source, batch};
use crate::fault::Res;

/// Reading a bucket this many times costs less than exchanging it and its partner again.
const BLOCKS_MAX: u64 = 4;

type Pair = [Vec<Piece>; 2];

#[derive(Serialize, Deserialize)]
struct Buckets(Arc<Spec>, Vec<Pair>);

/// What building a bucket takes.
fn cost(pieces: &[Piece]) -> u64 {
    store::bytes(pieces) + 20 * store::rows(pieces)
}

/// The most of a bucket that is built at once.
fn block_bytes(sizes: Sizes) -> usize {
    sizes.bucket() / 2 * 3
}

/// The side to build.
fn smaller(pair: &Pair) -> usize {
    usize::from(cost(&pair[1]) <= cost(&pair[0]))
}

impl Source for Buckets {
    fn name(&self) -> String {
        "join buckets".into()
    }

    fn partitions(&self) -> usize {
        self.1.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        self.1[partition].iter().map(|side| cost(side)).sum()
    }

    fn memory(&self, sizes: Sizes) -> usize {
        let largest = self.1.iter().map(|pair| cost(&pair[smaller(pair)])).max().unwrap_or(0);
        (largest as usize).min(block_bytes(sizes)) / 2 * 5 + sizes.run()
    }

    /// If even the smaller side is too large, it is built a block at a time, and the other is read
    /// once for each.
    fn read(&self, cx: Cx<'_>, partition: usize, out: Out<'_>) -> Res {
        let (spec, pair) = (&*self.0, &self.1[partition]);
        let (built, mut lease) = (smaller(pair), cx.lease("join bucket", 0)?);
        let mut rest = store::read(cx, &spec.sides[built], &pair[built])?.peekable();
        let (mut matches, tracks) = (Vec::new(), spec.alone[1 - built] != Alone::None);
        loop {
            let mut pile = Pile::new(spec.sides[built].clone());
            while pile.bytes() + 20 * pile.rows() <= block_bytes(cx.sizes)
                && let Some(batch) = rest.next().transpose()?
            {
                pile.push(&batch, batch::bytes(&batch));
            }
            let remembered = if tracks { store::rows(&pair[1 - built]) as usize / 8 } else { 0 };
            cx.cover(
                &mut lease,
                pile.bytes() + Index::memory(pile.rows(), pile.bytes() / 4) + remembered,
            )?;
            let (block, is_last): (RecordBatch, _) = (pile.take(None)?, rest.peek().is_none());
            let index = Index::build(
                &spec.key_types(built),
                block.num_rows(),
                spec.nulls_match,
                &|visit| {
                    batch::slices(block.clone(), BATCH_ROWS).try_for_each(|rows| {
                        visit(&evaluate(&spec.keys[built], &rows)?, rows.num_rows())
                    })
                },
            )?;
            let mut prober = Prober::new(
                spec,
                cx,
                built,
                index,
                block.columns().iter().cloned().map(Some).collect(),
            );
            for (at, batch) in
                store::read(cx, &spec.sides[1 - built], &pair[1 - built])?.enumerate()
            {
                let batch = batch?;
                if at == matches.len() && tracks && !is_last {
                    matches.push(unset(batch.num_rows()));
                }
                let mut fresh = unset(batch.num_rows());
                prober.probe(&batch, matches.get_mut(at).unwrap_or(&mut fresh), is_last, out)?;
            }
            prober.finish(out)?;
            if is_last {
                return Ok(());
            }
        }
    }
}

impl Engine {
    async fn exchange_both(
        &self,
        spec: &Spec,
        [left, right]: [Rel; 2],
        cost: u64,
        pass: u64,
    ) -> Res<[Stored; 2]> {
        let buckets = fan_out(cost as f64, self.sizes);
        let left = self.exchange(left, &spec.keys[0], buckets, pass).await?;
        Ok([left, self.exchange(right, &spec.keys[1], buckets, pass).await?])
    }

    /// `bytes` is about the size of the smaller side.
    pub(super) async fn join_partitioned(
        &self,
        spec: Spec,
        sides: [Rel; 2],
        bytes: u64,
    ) -> Res<Rel> {
        let pairs_of = |[left, right]: &[Stored; 2]| -> Vec<Pair> {
            let pairs = left.layout.partitions.iter().zip(right.layout.partitions.iter());
            pairs.map(|(left, right)| [left.clone(), right.clone()]).collect()
        };
        let matters = |pair: &Pair| {
            (0..2).any(|side| {
                !pair[side].is_empty()
                    && (!pair[1 - side].is_empty() || !spec.drops_unmatched(side))
            })
        };
        let [left, right] = if spec.keys[0].is_empty() {
            let [left, right] = sides;
            [self.store(left).await?.repartition(1), self.store(right).await?.repartition(1)]
        } else {
            self.exchange_both(&spec, sides, 2 * bytes, 0).await?
        };
        let mut inputs = [&left.inputs[..], &right.inputs].concat();
        let mut open: Vec<(Pair, u64)> =
            pairs_of(&[left, right]).into_iter().map(|pair| (pair, 1)).collect();
        let mut done = Vec::new();
        while let Some((pair, pass)) = open.pop() {
            let least = cost(&pair[smaller(&pair)]);
            if !matters(&pair) {
                continue;
            }
            if least <= BLOCKS_MAX * block_bytes(self.sizes) as u64
                || pass >= PASSES_MAX
                || spec.keys[0].is_empty()
            {
                done.push(pair);
                continue;
            }
            let side = |at: usize| {
                Stored::new(spec.sides[at].clone(), by_runs(&pair[at]), inputs.clone()).rel()
            };
            let split = self.exchange_both(&spec, [side(0), side(1)], least, pass).await?;
            for part in pairs_of(&split) {
                let is_hot = cost(&part[smaller(&part)]) > least / 8 * 7;
                open.push((part, if is_hot { PASSES_MAX } else { pass + 1 }));
            }
            inputs.extend(split.into_iter().flat_map(|side| side.inputs));
        }
        inputs.retain(|input| done.iter().flatten().flatten().any(|piece| piece.input == input.id));
        let shared_out =
            done.into_iter().flat_map(|pair| share_out(&spec, pair, self.sizes)).collect();
        Ok(Rel::new(spec.schema.clone(), Buckets(Arc::new(spec), shared_out), inputs))
    }
}

/// A pair whose larger side is far larger than a bucket should be, as several that share the smaller.
fn share_out(spec: &Spec, pair: Pair, sizes: Sizes) -> Vec<Pair> {
    let built = smaller(&pair);
    let large = &pair[1 - built];
    let (total, least) = (cost(large), cost(&pair[built]).max(sizes.bucket() as u64));
    if spec.alone[built] != Alone::None || total < 32 * least || spec.keys[0].is_empty() {
        return vec![pair];
    }
    let part =
        |own: Vec<Piece>| if built == 0 { [pair[0].clone(), own] } else { [own, pair[1].clone()] };
    by_runs(large).into_iter().map(part).collect()
}
