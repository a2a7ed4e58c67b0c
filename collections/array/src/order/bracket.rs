//! A quantile of many long lanes that lie across the way an array is stored, such as time series in a file of maps,
//! without rechunking it.
//!
//! A random sample of each lane gives two keys that all but surely bracket its quantile. One pass counts the keys
//! outside each bracket and sends on the few inside, among which the wanted ranks are selected. A lane whose bracket
//! turns out to miss is read again whole, so the result is always exact.

use serde::{Deserialize, Serialize};
use tidemill_runtime::exchange::{BUCKETS_MAX, Scatter, each_part, locate};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::{Demand, Plan, Result, Task, Wiring};

use super::keys::{Key, for_key};
use super::quantile::Quantiles;
use crate::copy::{Strided, each_offset, simplify};
use crate::layout::Wishes;
use crate::lower::{self, Block, Blockwise, Body, Lanes, Reach, along_lanes};
use crate::region::{Dims, Region, each_index, lens, volume};
use crate::simd::vectorized;
use crate::{Array, Cuts, DType, Grid, Random};

/// Of shorter lanes, a bracket holds too much.
const LEN_MIN: usize = 1 << 15;
const LANES_MIN: usize = 16;
const SAMPLED_ONE_IN: usize = 32;
/// How many standard deviations a bracket reaches to each side. About one lane in a million is missed.
const DEVIATIONS: f64 = 5.0;
/// For each lane: the keys below its bracket, those up to each end of it, and the greatest keys.
const COUNTS: usize = 4;
const TASK_BYTES: usize = 32 << 20;

#[derive(Clone, Serialize, Deserialize)]
struct Bracket {
    quantiles: Quantiles,
    sampled: usize,
    /// The shape of the lanes' own axes, and how many of them in a row share a bucket.
    shape: Dims,
    bucket_lanes: usize,
    run_bytes: usize,
}

/// Its inputs are a box of the array, with the lanes along its first axis, and the brackets.
#[derive(Serialize, Deserialize)]
struct Sieve(Bracket);

/// Its inputs are the brackets and the counts of a bucket's lanes, the whole array, and then the runs.
#[derive(Serialize, Deserialize)]
struct Pick(Bracket);

fn margin(share: f64, count: usize) -> f64 {
    DEVIATIONS * (count as f64 * share * (1.0 - share)).sqrt() + 2.0 * DEVIATIONS
}

impl Bracket {
    fn buckets(&self) -> usize {
        self.shape.iter().product::<usize>().div_ceil(self.bucket_lanes)
    }

    fn of_sample<K: Key>(&self, sample: &mut [K]) -> [K; 2] {
        let Quantiles { dtype, shares, .. } = &self.quantiles;
        K::encode(sample, dtype.kind());
        let count = if dtype.is_float() {
            sample.iter().filter(|&&key| key != K::MAX).count()
        } else {
            sample.len()
        };
        let (middle, margin) = (shares[0] * count as f64, margin(shares[0], count));
        let mut at = |rank: f64, beyond: K| {
            if (0.0..count as f64).contains(&rank) {
                *sample.select_nth_unstable(rank as usize).1
            } else {
                beyond
            }
        };
        [at(middle - margin, K::zeroed()), at(middle + margin, K::MAX)]
    }
}

impl Lanes for Bracket {
    fn name(&self) -> String {
        "bracket the quantile".into()
    }

    fn output(&self) -> (DType, usize) {
        (if self.quantiles.dtype.size() == 4 { DType::U32 } else { DType::U64 }, 2)
    }

    fn run(&self, task: &Task, mut inputs: Vec<Buffer>, count: usize) -> Result<Buffer> {
        let mut out = task.buffer("chunk", 2 * count * self.quantiles.dtype.size())?;
        for_key!(self.quantiles.dtype, K => for (sample, out) in inputs[0].typed_mut::<K>().chunks_exact_mut(self.sampled).zip(out.typed_mut::<[K; 2]>()) {
            task.yield_now()?;
            *out = self.of_sample(sample);
        });
        Ok(out)
    }
}

/// Counts one key of each of up to 64 lanes, and returns a bit for each that is strictly inside its bracket.
#[inline(always)]
fn sift<K: Key>(
    keys: &[K],
    [lows, highs]: [&[K]; 2],
    [below, to_low, to_high, greatest]: [&mut [u32]; COUNTS],
) -> u64 {
    let (len, mut inside) = (keys.len(), 0);
    let (lows, highs, below, to_low, to_high, greatest) = (
        &lows[..len],
        &highs[..len],
        &mut below[..len],
        &mut to_low[..len],
        &mut to_high[..len],
        &mut greatest[..len],
    );
    for (at, &key) in keys.iter().enumerate() {
        below[at] += u32::from(key < lows[at]);
        to_low[at] += u32::from(key <= lows[at]);
        to_high[at] += u32::from(key <= highs[at]);
        greatest[at] += u32::from(key == K::MAX);
        inside |= u64::from((lows[at] < key) & (key < highs[at])) << (at % 64);
    }
    inside
}

impl Sieve {
    fn typed<K: Key>(&self, block: &mut Block<'_>) -> Result<()> {
        let (this, task, region) = (&self.0, block.task, block.region.clone());
        let (width, brackets) = (volume(&region[1..]), block.read(1)?);
        let (mut counts, mut lanes) =
            (task.buffer("counts", 4 * COUNTS * width)?, task.buffer("lanes", 4 * width)?);
        let (mut scatter, mut sent) =
            (Scatter::new(task, 1, this.buckets() as u32, this.run_bytes)?, Ok(()));
        let (whole, mut slots) = (
            Strided::dense(&this.shape, 1).part(region[1..].iter().copied()),
            lanes.typed_mut::<u32>().iter_mut(),
        );
        each_index(&lens(&region[1..]), |index| {
            *slots.next().expect("one for each") = (whole.offset
                + index
                    .iter()
                    .zip(&whole.strides)
                    .map(|(at, &stride)| at * stride as usize)
                    .sum::<usize>()) as u32;
        });
        counts.fill(0);
        let ((lows, highs), lanes, planes) = (
            brackets.typed::<K>().split_at(width),
            lanes.typed::<u32>(),
            counts.typed_mut::<u32>(),
        );
        block.each_tile(0, |tile, keys| {
            let (keys, shape, place) = (
                bytemuck::cast_slice_mut::<u8, K>(keys),
                lens(tile),
                Strided::within(&region[1..], &tile[1..], 1),
            );
            K::encode(keys, this.quantiles.dtype.kind());
            let mut axes = simplify(
                &shape,
                &Strided::dense(&shape, 1).strides,
                &[&[0], &place.strides[..]].concat(),
            );
            let len = if axes.last().is_some_and(|axis| axis.to == 1) {
                axes.pop().map_or(1, |axis| axis.len)
            } else {
                1
            };
            each_offset(&axes, 0, place.offset, |from, to| {
                vectorized!(for (keys, first) in
                    keys[from..from + len].chunks(64).zip((to..).step_by(64))
                {
                    let counts = planes
                        .get_disjoint_mut(
                            [0, 1, 2, 3].map(|plane| plane * width + first..(plane + 1) * width),
                        )
                        .expect("planes are apart");
                    let mut inside = match <&[K; 64]>::try_from(keys) {
                        Ok(full) => sift(full, [&lows[first..], &highs[first..]], counts),
                        Err(_) => sift(keys, [&lows[first..], &highs[first..]], counts),
                    };
                    while inside != 0 && sent.is_ok() {
                        let at = inside.trailing_zeros() as usize;
                        let lane = lanes[first + at];
                        sent = scatter.push(
                            lane as usize / this.bucket_lanes,
                            bytemuck::bytes_of(&[K::narrow(lane.into()), keys[at]]),
                        );
                        inside &= inside - 1;
                    }
                })
            });
        })?;
        sent.and_then(|()| scatter.flush())?;
        block.emit(0, counts)
    }
}

impl Pick {
    fn typed<K: Key>(&self, block: &mut Block<'_>) -> Result<()> {
        let (Bracket { quantiles, shape, .. }, task, lanes) =
            (&self.0, block.task, block.region[0]);
        let (brackets, counts, runs, bucket) =
            (block.read(0)?, block.read(1)?, task.input(block.other_input), block.index[0]);
        let bytes = runs
            .iter()
            .try_fold(0, |bytes, run| locate(task, run, bucket).map(|part| bytes + part.len()))?;
        let (mut keys, mut ends) =
            (task.buffer("candidates", bytes / 2)?, task.buffer("lanes", 8 * (lanes.len + 1))?);
        ends.fill(0);
        // The first pass counts each lane's keys, and the second puts them in their places.
        let (keys, ends) = (keys.typed_mut::<K>(), ends.typed_mut::<usize>());
        for placing in [false, true] {
            each_part(task, runs, bucket, |_, part| {
                for [lane, key] in part
                    .chunks_exact(2 * size_of::<K>())
                    .map(bytemuck::pod_read_unaligned::<[K; 2]>)
                {
                    let end = &mut ends[lane.into() as usize - lanes.start + 1];
                    if placing {
                        keys[*end] = key;
                    }
                    *end += 1;
                }
                Ok::<_, tidemill_runtime::Error>(())
            })?;
            if !placing {
                ends.iter_mut().fold(0, |start, end| start + std::mem::replace(end, start));
            }
        }
        let mut out = task.buffer("chunk", 8 * lanes.len)?;
        for (at, out) in out.typed_mut::<f64>().iter_mut().enumerate() {
            let [below, to_low, to_high, greatest] =
                [0, 1, 2, 3].map(|plane| counts.typed::<u64>()[plane * lanes.len + at] as usize);
            let Some(count) = quantiles.counted(greatest) else {
                *out = f64::NAN;
                continue;
            };
            let ((ranks, fraction), inside) =
                (Quantiles::ranks(quantiles.shares[0], count), &mut keys[ends[at]..ends[at + 1]]);
            if below <= ranks[0] && ranks[1] < to_high {
                let found = ranks.map(|rank| match rank.checked_sub(to_low) {
                    Some(rank) if rank < inside.len() => *inside.select_nth_unstable(rank).1,
                    beyond => brackets.typed::<K>()[usize::from(beyond.is_some()) * lanes.len + at],
                });
                *out = quantiles.between(found, fraction);
                continue;
            }
            let (mut lane, mut region, mut rest) = (
                task.buffer("lane", 2 * quantiles.len * size_of::<K>())?,
                Region::new(),
                lanes.start + at,
            );
            for len in shape.iter().rev() {
                region.insert(0, (rest % len..rest % len + 1).into());
                rest /= len;
            }
            region.insert(0, (0..quantiles.len).into());
            block.read_part(2, &region, &mut lane)?;
            let (lane, spare) = lane.typed_mut::<K>().split_at_mut(quantiles.len);
            quantiles.of_lane(lane, spare, std::slice::from_mut(out));
        }
        block.emit(0, out)
    }
}

impl Body for Sieve {
    fn run(&self, block: &mut Block<'_>) -> Result<()> {
        for_key!(self.0.quantiles.dtype, K => self.typed::<K>(block))
    }
}

impl Body for Pick {
    fn run(&self, block: &mut Block<'_>) -> Result<()> {
        for_key!(self.0.quantiles.dtype, K => self.typed::<K>(block))
    }
}

/// The positions of a sample, ascending. They are random, so that no period of the data falls in with them.
fn sample(len: usize) -> Vec<usize> {
    (0..len / SAMPLED_ONE_IN)
        .map(|n| n * SAMPLED_ONE_IN + Random::nth(n as u64) as usize % SAMPLED_ONE_IN)
        .collect()
}

/// The quantile of each lane along `axis` as `f64`, in one row; or `None` if this is not the way to find it.
pub(super) fn select(
    plan: &mut Plan,
    input: &Array,
    axis: usize,
    quantiles: &Quantiles,
) -> Result<Option<Array>> {
    let (fused, size, lanes) =
        (lower::lower(plan, input)?, input.dtype().size(), input.size() / quantiles.len);
    let (share, positions) = (
        quantiles.shares[0],
        if quantiles.len < LEN_MIN { return Ok(None) } else { sample(quantiles.len) },
    );
    let lane_bytes = (2.0 * margin(share, positions.len())) as usize * SAMPLED_ONE_IN * size;
    let bucket_lanes = (lower::lane_bytes_max(plan) / 4 / lane_bytes)
        .min(lanes / (2 * plan.threads()))
        .max(lanes.div_ceil(BUCKETS_MAX as usize));
    let is_free = !(fused.expr.cost.stored || fused.expr.cost.custom || fused.layout.0[axis].hot)
        && fused.layout.0[axis].grain.as_ref().is_none_or(|grain| grain.count() > 1);
    if !is_free
        || quantiles.shares.len() > 1
        || !(LANES_MIN..=u32::MAX as usize).contains(&lanes)
        || bucket_lanes * lane_bytes > lower::lane_bytes_max(plan)
    {
        return Ok(None);
    }

    let input = input.moved(axis, 0);
    let (shape, last) = (Dims::from_slice(&input.shape()[1..]), input.ndim() - 1);
    let this = Bracket {
        quantiles: quantiles.clone(),
        sampled: positions.len(),
        shape,
        bucket_lanes,
        run_bytes: lower::chunk_bytes(plan) / 2,
    };
    let brackets =
        along_lanes(plan, &[input.take_in_runs(positions)], &[0], this.clone())?.moved(last, 0);

    let elements = (TASK_BYTES / size).min(input.size() / (4 * plan.threads()));
    let wishes = Wishes {
        elements,
        folded: vec![true],
        unfolded_elements_max: Some(lower::chunk_bytes(plan) / 64),
    };
    let grid = lower::lower(plan, &input)?.layout.loose().grid(input.shape(), &wishes);
    let (mut of_box, width) = (Reach::same(&grid), grid.most_elements() / grid.0[0].longest());
    let sieve = Blockwise::new(&grid).input_as_it_is(
        plan,
        &input,
        of_box.clone(),
        Some(grid.most_elements().min(64 << 10)),
    )?;
    of_box[0] = Reach::whole(2);
    let bytes = Scatter::memory(this.buckets() as u32, this.run_bytes)
        + 2 * Buffer::footprint(4 * COUNTS * width);
    let sieve = sieve.input_as_it_is(plan, &brackets, of_box, None)?.stage(
        plan,
        "sieve",
        Sieve(this.clone()),
        Demand { bytes, ..Demand::default() },
    )?;
    let (sieve, mut sent) = (plan.add(sieve.ports(2))?, grid.clone());
    sent.0.splice(..1, [Cuts::regular(grid.0[0].count(), 1)?, Cuts::whole(COUNTS)]);
    let counts = Array::sent(sieve, sent.clone(), DType::U32).rechunk(sent)?.sum(0)?;

    let buckets = Grid(vec![Cuts::regular(lanes, bucket_lanes)?]);
    let pick = [(brackets, 2), (counts, COUNTS)].into_iter().try_fold(
        Blockwise::new(&buckets),
        |pick, (rows, count)| {
            pick.input_as_it_is(
                plan,
                &rows.reshaped(&[count, lanes])?,
                vec![Reach::whole(count), Reach::along(0, &buckets.0[0])],
                None,
            )
        },
    )?;
    let pick = pick.input_as_it_is(
        plan,
        &input,
        input.shape().iter().map(|&len| Reach::whole(len)).collect(),
        Some(LEN_MIN),
    )?;
    let bytes =
        Buffer::footprint(bucket_lanes * (lane_bytes + 16)) + Buffer::footprint(this.run_bytes);
    let pick = pick.stage(plan, "quantile", Pick(this), Demand { bytes, ..Demand::default() })?;
    Ok(Some(Array::sent(plan.add(pick.input(sieve.port(1), Wiring::All))?, buckets, DType::F64)))
}

#[cfg(test)]
mod tests {
    use tidemill_runtime::Lazy;

    use super::*;

    #[test]
    fn lanes_that_fool_the_sample_are_still_exact() {
        let sampled = sample(LEN_MIN);
        let x = Array::from_fn([LEN_MIN, 3, 6], move |at| {
            match (at[1], sampled.binary_search(&at[0]).is_ok()) {
                (0, true) => -1.0,
                (1, true) => f32::NAN,
                _ => (at[0] * 7919 % LEN_MIN / (1 + 900 * at[2])) as f32,
            }
        });
        let x = x.unwrap();
        let (ours, sorted) = (
            x.nanquantile(0.3, 0).unwrap(),
            x.quantiles(&[0.3; 7], 0, true).unwrap().slice_axis(0, 0).unwrap(),
        );
        assert!(
            ours.explain().unwrap().contains("sieve")
                && !sorted.explain().unwrap().contains("sieve")
        );
        assert_eq!(ours.compute().unwrap(), sorted.compute().unwrap());
    }
}
