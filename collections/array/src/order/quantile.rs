//! Exact quantiles: by selection within lanes that fit in memory, and else by counting.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::{Demand, Error, Result, Task};

use super::keys::{self, Key, for_key};
use crate::expr::kernels;
use crate::lower::{Lanes, along_lanes, lane_bytes_max};
use crate::region::Dims;
use crate::simd::vectorized;
use crate::{Array, Axes, DType};

/// Shorter lanes are not worth sampling.
const SAMPLED_LEN_MIN: usize = 256;
/// Lanes longer than this are shared among threads, if there are too few to give each its own.
const SHARED_LANE_BYTES: usize = 16 << 20;
/// For more quantiles than this, a lane is sorted.
const SELECTED_MAX: usize = 6;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Quantiles {
    pub shares: Arc<[f64]>,
    pub skip_nan: bool,
    pub dtype: DType,
    /// The elements of a lane.
    pub len: usize,
}

impl Quantiles {
    fn new(keyed: &Array, shares: &[f64], axes: &[usize], skip_nan: bool) -> Result<Self> {
        keyed.require_real("quantile")?;
        if let Some(share) = shares.iter().find(|share| !(0.0..=1.0).contains(*share)) {
            return Err(Error::invalid(format_args!("a quantile is from 0 to 1, not {share}")));
        }
        Ok(Self {
            shares: shares.into(),
            skip_nan,
            dtype: keyed.dtype(),
            len: axes.iter().map(|&axis| keyed.shape()[axis]).product(),
        })
    }

    pub fn result(&self) -> DType {
        self.dtype.float_result()
    }

    /// How many of a lane's keys take part, given how many are the greatest key. `None` if it has no quantiles.
    pub fn counted(&self, greatest: usize) -> Option<usize> {
        let nans = if self.dtype.is_float() { greatest } else { 0 };
        (nans < self.len && (self.skip_nan || nans == 0)).then(|| self.len - nans)
    }

    /// The ranks on both sides of a quantile, and how far it is from the first to the second.
    pub fn ranks(share: f64, count: usize) -> ([usize; 2], f64) {
        let place = share * (count - 1) as f64;
        ([place.floor(), place.ceil()].map(|rank| (rank as usize).min(count - 1)), place.fract())
    }

    pub fn between<K: Key>(&self, keys: [K; 2], fraction: f64) -> f64 {
        match keys.map(|key| key.value(self.dtype.kind())) {
            [low, high] if low == high => low,
            [low, high] if !(high - low).is_finite() => low * (1.0 - fraction) + high * fraction,
            [low, high] if fraction < 0.5 => low + (high - low) * fraction,
            [low, high] => high - (high - low) * (1.0 - fraction),
        }
    }

    pub fn of_lane<K: Key>(&self, lane: &mut [K], spare: &mut [K], out: &mut [f64]) {
        K::encode(lane, self.dtype.kind());
        let Some(count) = self.counted(vectorized!(count(lane, |key| key == K::MAX))) else {
            return out.fill(f64::NAN);
        };
        let sorts = self.shares.len() > SELECTED_MAX;
        if sorts {
            lane.sort_unstable();
        }
        for (out, &share) in out.iter_mut().zip(&*self.shares) {
            let (ranks, fraction) = Self::ranks(share, count);
            *out = self.between(
                if sorts { ranks.map(|rank| lane[rank]) } else { select(lane, spare, ranks) },
                fraction,
            );
        }
    }
}

#[inline(always)]
fn count<K: Key>(keys: &[K], test: impl Fn(K) -> bool) -> usize {
    let mut total = 0;
    for strip in keys.chunks(1 << 30) {
        let mut count = 0u32;
        for &key in strip {
            count += u32::from(test(key));
        }
        total += count as usize;
    }
    total
}

/// The keys of two ranks that are equal or adjacent. A sample brackets them, and one pass without branches
/// finds the few keys in the bracket.
fn select<K: Key>(lane: &mut [K], spare: &mut [K], [low, high]: [usize; 2]) -> [K; 2] {
    let (mut keys, mut skipped) = (lane, 0);
    if keys.len() >= SAMPLED_LEN_MIN {
        let (len, share) = (keys.len(), low as f64 / keys.len() as f64);
        let sample = &mut spare[..((len as f64).powf(2.0 / 3.0) * 0.7) as usize];
        // Steps of the golden ratio fall in with no period of the data.
        for (n, slot) in (1u64..).zip(sample.iter_mut()) {
            *slot = keys[((u128::from(n.wrapping_mul(0x9e37_79b9_7f4a_7c15)) * len as u128) >> 64)
                as usize];
        }
        let (middle, margin) = (
            share * sample.len() as f64,
            2.2 * (sample.len() as f64 * share * (1.0 - share)).sqrt() + 1.5,
        );
        let (first, last) = ((middle - margin).floor(), (middle + margin) as usize);
        let (most, lower) = if last < sample.len() {
            let (lower, most, _) = sample.select_nth_unstable(last);
            (*most, lower)
        } else {
            (K::MAX, sample)
        };
        let least =
            if first < 0.0 { K::zeroed() } else { *lower.select_nth_unstable(first as usize).1 };
        let below = vectorized!(count(keys, |key| key < least));
        let within = between(keys, spare, least, most);
        if below <= low && high < below + within {
            (keys, skipped) = (&mut spare[..within], below);
        }
    }
    let (_, &mut found, above) = keys.select_nth_unstable(low - skipped);
    [
        found,
        if high > low {
            vectorized!(above.iter().fold(K::MAX, |least, &key| least.min(key)))
        } else {
            found
        },
    ]
}

/// Copies the keys from `least` to `most` into `kept`, and returns how many there are.
pub(super) fn between<K: Key>(keys: &[K], kept: &mut [K], least: K, most: K) -> usize {
    let (strips, rest) = keys.as_chunks::<64>();
    let (mut count, wanted) = (0, |key: K| (least <= key) & (key <= most));
    vectorized!(for strip in strips {
        let mut bits = 0u64;
        for (at, &key) in strip.iter().enumerate() {
            bits |= u64::from(wanted(key)) << at;
        }
        while bits != 0 {
            kept[count] = strip[bits.trailing_zeros() as usize % 64];
            (count, bits) = (count + 1, bits & (bits - 1));
        }
    });
    rest.iter().fold(count, |count, &key| {
        kept[count] = key;
        count + usize::from(wanted(key))
    })
}

/// The quantiles of each of some sets of a lane's positions.
#[derive(Clone, Serialize, Deserialize)]
struct OfSets(Quantiles, Arc<[Vec<usize>]>);

impl OfSets {
    fn longest(&self) -> usize {
        self.1.iter().map(Vec::len).max().unwrap_or(0)
    }
}

impl Lanes for OfSets {
    fn name(&self) -> String {
        self.0.name()
    }

    fn output(&self) -> (DType, usize) {
        (DType::F64, self.1.len() * self.0.shares.len())
    }

    fn demand(&self) -> Demand {
        Demand {
            bytes: Buffer::footprint(2 * self.longest() * self.0.dtype.size()),
            ..Demand::default()
        }
    }

    fn run(&self, task: &Task, inputs: Vec<Buffer>, count: usize) -> Result<Buffer> {
        let (mut of_set, mut out) =
            (self.0.clone(), task.buffer("chunk", 8 * count * self.output().1)?);
        let (mut scratch, mut outs) = (
            task.buffer("lane", 2 * self.longest() * of_set.dtype.size())?,
            out.typed_mut().chunks_exact_mut(self.0.shares.len()),
        );
        for_key!(of_set.dtype, K => {
            let (keys, spare) = scratch.typed_mut::<K>().split_at_mut(self.longest());
            for lane in inputs[0].typed::<K>().chunks_exact(self.0.len) {
                task.yield_now()?;
                for (set, out) in self.1.iter().zip(&mut outs) {
                    keys.iter_mut().zip(set).for_each(|(key, &at)| *key = lane[at]);
                    of_set.len = set.len();
                    of_set.of_lane(&mut keys[..set.len()], spare, out);
                }
            }
        });
        Ok(out)
    }
}

impl Lanes for Quantiles {
    fn name(&self) -> String {
        "quantile".into()
    }

    fn output(&self) -> (DType, usize) {
        (self.result(), self.shares.len())
    }

    fn demand(&self) -> Demand {
        Demand { bytes: Buffer::footprint(self.len * self.dtype.size()), ..Demand::default() }
    }

    fn run(&self, task: &Task, mut inputs: Vec<Buffer>, count: usize) -> Result<Buffer> {
        let (mut spare, bytes) = (
            task.buffer("lane", self.len * self.dtype.size())?,
            self.shares.len() * self.result().size(),
        );
        let (mut out, mut found, narrow) = (
            task.buffer("chunk", count * bytes)?,
            vec![0.0; self.shares.len()],
            kernels::cast(DType::F64, self.result()),
        );
        for_key!(self.dtype, K => for (at, (lane, out)) in inputs[0].typed_mut::<K>().chunks_exact_mut(self.len).zip(out.chunks_exact_mut(bytes)).enumerate() {
            if at % (1 + (16 << 10) / self.len) == 0 { task.yield_now()?; }
            self.of_lane(lane, spare.typed_mut(), &mut found);
            narrow(&[bytemuck::cast_slice(&found)], out);
        });
        Ok(out)
    }
}

impl Array {
    /// Exact quantiles over `axes`, one for each share from 0 to 1, along a new first axis. Between two
    /// elements they are linear, as NumPy's are by default. What is reduced may be larger than memory.
    /// Those of no elements are NaN.
    ///
    /// # Errors
    /// If an axis does not exist, a share is out of range, or the elements are complex.
    pub fn quantiles(&self, shares: &[f64], axes: impl Into<Axes>, skip_nan: bool) -> Result<Self> {
        let (mut axes, input) = (axes.into().of(self)?, keys::keyed(self));
        axes.sort_unstable();
        let quantiles = Quantiles::new(&input, shares, &axes, skip_nan)?;
        let kept =
            (0..self.ndim()).filter(|axis| !axes.contains(axis)).map(|axis| self.shape()[axis]);
        let (shape, dtype): (Dims, _) = (kept.chain([shares.len()]).collect(), quantiles.result());
        let last = shape.len() - 1;
        if self.size() == 0 || shares.is_empty() {
            return Ok(Self::full(&shape, f64::NAN)?.astype(dtype).moved(last, 0));
        }
        let found = Self::staged(&shape.clone(), dtype, &[], vec![input], move |plan, inputs| {
            let (bytes, few) = (
                quantiles.len * quantiles.dtype.size(),
                inputs[0].size() / quantiles.len < plan.threads(),
            );
            if let [axis] = axes[..]
                && let Some(found) = super::bracket::select(plan, &inputs[0], axis, &quantiles)?
            {
                return found.astype(dtype).reshaped(&shape);
            }
            if bytes > lane_bytes_max(plan) || (few && bytes > SHARED_LANE_BYTES) {
                return super::radix::select(plan, &inputs[0], &axes, &quantiles)?
                    .astype(dtype)
                    .reshaped(&shape);
            }
            along_lanes(plan, inputs, &axes, quantiles.clone())
        });
        Ok(found?.moved(last, 0))
    }

    /// Like [`quantiles`](Self::quantiles) along one axis, for each of some sets of its positions, which may
    /// overlap. The axis then runs along the sets. A lane must fit in memory.
    ///
    /// # Errors
    /// As for [`quantiles`](Self::quantiles), and if a position is out of range.
    pub fn quantiles_of_groups(
        &self,
        shares: &[f64],
        axis: isize,
        groups: &[Vec<usize>],
        skip_nan: bool,
    ) -> Result<Self> {
        let (axis, input, last) =
            (self.axis(axis)?, keys::keyed(self), self.ndim().saturating_sub(1));
        self.check_groups(axis, groups)?;
        let sets = OfSets(Quantiles::new(&input, shares, &[axis], skip_nan)?, groups.into());
        let (dtype, mut shape) =
            (sets.0.result(), self.moved(axis, last).shape_with(last, groups.len()));
        shape.push(shares.len());
        let found = if self.size() == 0 || shape.contains(&0) {
            Self::full(&shape, f64::NAN)?
        } else {
            Self::staged(&shape.clone(), DType::F64, &[], vec![input], move |plan, inputs| {
                along_lanes(plan, inputs, &[axis], sets.clone())?.reshaped(&shape)
            })?
        };
        Ok(found.astype(dtype).moved(last, axis).moved(last + 1, 0))
    }

    /// One of the [`quantiles`](Self::quantiles), which is NaN where any element is.
    ///
    /// # Errors
    /// As for [`quantiles`](Self::quantiles).
    pub fn quantile(&self, share: f64, axes: impl Into<Axes>) -> Result<Self> {
        self.quantiles(&[share], axes, false)?.slice_axis(0, 0)
    }

    /// Like [`quantile`](Self::quantile), leaving NaN out.
    ///
    /// # Errors
    /// As for [`quantiles`](Self::quantiles).
    pub fn nanquantile(&self, share: f64, axes: impl Into<Axes>) -> Result<Self> {
        self.quantiles(&[share], axes, true)?.slice_axis(0, 0)
    }

    /// The [`quantile`](Self::quantile) at a half.
    ///
    /// # Errors
    /// As for [`quantiles`](Self::quantiles).
    pub fn median(&self, axes: impl Into<Axes>) -> Result<Self> {
        self.quantile(0.5, axes)
    }

    /// Like [`median`](Self::median), leaving NaN out.
    ///
    /// # Errors
    /// As for [`quantiles`](Self::quantiles).
    pub fn nanmedian(&self, axes: impl Into<Axes>) -> Result<Self> {
        self.nanquantile(0.5, axes)
    }
}
