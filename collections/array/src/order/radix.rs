//! Quantiles of lanes that are larger than memory, with nothing spilled.
//!
//! The keys of the wanted ranks are found a digit at a time. Each pass over the array counts the next digit
//! of the keys that begin as one of them does.

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::{Demand, Plan, Result};

use super::keys::{Key, for_key};
use super::quantile::{Quantiles, between};
use crate::layout::Wishes;
use crate::lower::{self, Block, Blockwise, Body, Reach};
use crate::region::Dims;
use crate::{Array, Cuts, DType, Grid};

const STRIP_ELEMENTS: usize = 32 << 10;
const TASK_BYTES: usize = 64 << 20;
const COUNTS_BYTES_MAX: usize = 2 << 20;

/// A lane's state is how many of its keys take part, and for each wanted rank the digits so far and the
/// rank among the keys that begin with them.
#[derive(Clone, Serialize, Deserialize)]
struct Pass {
    quantiles: Quantiles,
    /// The bits of a key that are not known before and after the pass.
    unknown: [u32; 2],
}

/// Its inputs are a box of one lane, and that lane's state.
#[derive(Serialize, Deserialize)]
struct Count(Pass);

/// Its inputs are a lane's counts and its state.
#[derive(Serialize, Deserialize)]
struct Narrow(Pass);

impl Pass {
    fn is_first(&self) -> bool {
        self.unknown[0] == 8 * self.quantiles.dtype.size() as u32
    }

    fn digits(&self) -> usize {
        1 << (self.unknown[0] - self.unknown[1])
    }

    /// A table for each distinct beginning, and a last word for the greatest keys.
    fn counts_len(&self) -> usize {
        self.digits() * if self.is_first() { 1 } else { 2 * self.quantiles.shares.len() } + 1
    }

    fn beginnings(state: &[u64]) -> Vec<u64> {
        let mut all: Vec<u64> = state[1..].iter().step_by(2).copied().collect();
        all.sort_unstable();
        all.dedup();
        all
    }

    fn count<K: Key>(&self, keys: &mut [K], beginnings: &[u64], counts: &mut [u64]) {
        let ([before, after], digits) = (self.unknown, self.digits());
        K::encode(keys, self.quantiles.dtype.kind());
        if self.is_first() {
            counts[digits] += keys.iter().filter(|&&key| key == K::MAX).count() as u64;
            return keys.iter().for_each(|&key| counts[(key.into() >> after) as usize] += 1);
        }
        let (least, most) = (
            K::narrow(beginnings[0] << before),
            K::narrow(beginnings[beginnings.len() - 1] << before | ((1 << before) - 1)),
        );
        let mut near = [least; 1024];
        for strip in keys.chunks(near.len()) {
            let count = between(strip, &mut near, least, most);
            for key in near[..count].iter().map(|&key| key.into()) {
                if let Ok(table) = beginnings.binary_search(&(key >> before)) {
                    counts[table * digits + ((key >> after) as usize & (digits - 1))] += 1;
                }
            }
        }
    }
}

impl Body for Count {
    fn run(&self, block: &mut Block<'_>) -> Result<()> {
        let (pass, dtype) = (&self.0, self.0.quantiles.dtype);
        let (beginnings, mut counts) = (
            Pass::beginnings(block.read(1)?.typed()),
            block.task.buffer("counts", 8 * pass.counts_len())?,
        );
        counts.fill(0);
        block.each_tile(0, |_, keys| for_key!(dtype, K => pass.count::<K>(bytemuck::cast_slice_mut(keys), &beginnings, counts.typed_mut())))?;
        block.emit(0, counts)
    }
}

impl Body for Narrow {
    fn run(&self, block: &mut Block<'_>) -> Result<()> {
        let (Pass { quantiles, unknown }, digits) = (&self.0, self.0.digits());
        let (counts, mut sent) = (block.read(0)?, block.read(1)?);
        let (counts, beginnings) = (counts.typed::<u64>(), Pass::beginnings(sent.typed()));
        let (count, ranks) = sent.typed_mut::<u64>().split_first_mut().expect("a count");
        let pairs = ranks.as_chunks_mut::<2>().0.as_chunks_mut::<2>().0;
        if self.0.is_first() {
            *count = quantiles.counted(counts[digits] as usize).unwrap_or(0) as u64;
            for (pair, &share) in pairs.iter_mut().zip(&*quantiles.shares) {
                *pair = Quantiles::ranks(share, (*count as usize).max(1))
                    .0
                    .map(|rank| [0, rank as u64]);
            }
        }
        for [known, rank] in pairs.as_flattened_mut() {
            let table =
                &counts[beginnings.partition_point(|other| other < known) * digits..][..digits];
            let digit = table.iter().position(|&count| {
                let found = *rank < count;
                *rank -= if found { 0 } else { count };
                found
            });
            *known = *known * digits as u64
                + digit.ok_or_else(|| {
                    tidemill_runtime::Error::invalid("the array changed between two passes over it")
                })? as u64;
        }
        if unknown[1] > 0 {
            return block.emit(0, sent);
        }
        let mut out = block.task.buffer("chunk", 8 * pairs.len())?;
        for ((out, pair), &share) in
            out.typed_mut::<f64>().iter_mut().zip(&*pairs).zip(&*quantiles.shares)
        {
            let fraction = Quantiles::ranks(share, (*count as usize).max(1)).1;
            *out = if *count == 0 {
                f64::NAN
            } else {
                for_key!(quantiles.dtype, K => quantiles.between(pair.map(|[key, _]| K::narrow(key)), fraction))
            };
        }
        block.emit(0, out)
    }
}

/// The quantiles of each lane along `axes`, as `f64`: the other axes, and then one for the shares.
pub(super) fn select(
    plan: &mut Plan,
    input: &Array,
    axes: &[usize],
    quantiles: &Quantiles,
) -> Result<Array> {
    lower::settle(plan, input)?;
    let (size, wanted) = (input.dtype().size(), 2 * quantiles.shares.len());
    let kept: Dims = (0..input.ndim()).filter(|axis| !axes.contains(axis)).collect();
    let input = input.permuted(&[&kept[..], axes].concat());
    let lanes: Vec<Cuts> = input.shape()[..kept.len()]
        .iter()
        .map(|&len| Cuts::regular(len, 1))
        .collect::<Result<_>>()?;
    let rows = |len: usize| Grid(lanes.iter().cloned().chain([Cuts::whole(len)]).collect());
    let of_lane = |len: usize| {
        let mut reach = Reach::same(&rows(len));
        reach[lanes.len()].follows = None;
        reach
    };

    let room = COUNTS_BYTES_MAX.min(lower::chunk_bytes(plan) / 8) / 8;
    let (first, later) = (room.max(16).ilog2().min(16), (room / wanted).max(16).ilog2().min(16));
    let layout = lower::lower(plan, &input)?.layout.loose().fixing(lanes.iter().cloned().map(Some));
    let grid = layout.grid(
        input.shape(),
        &Wishes::of(
            TASK_BYTES
                .min(lower::lane_bytes_max(plan))
                .min(input.nbytes() as usize / (2 * plan.threads()))
                / size,
        ),
    );
    let mut unknown = 8 * size as u32;
    let input =
        lower::supplied(plan, &input, &grid, &[], 1 + (unknown - first).div_ceil(later) as usize)?;
    let mut state = Array::zeros(rows(1 + 2 * wanted).shape(), DType::U64)?;
    while unknown > 0 {
        let left = unknown.saturating_sub(if unknown == 8 * size as u32 { first } else { later });
        let pass = Pass {
            quantiles: quantiles.clone(),
            unknown: [std::mem::replace(&mut unknown, left), left],
        };
        let (len, mut sent) = (pass.counts_len(), rows(pass.counts_len()));
        let blocks = Blockwise::new(&grid).input_as_it_is(
            plan,
            &input,
            Reach::same(&grid),
            Some(STRIP_ELEMENTS),
        )?;
        let blocks = blocks.input_as_it_is(plan, &state, of_lane(1 + 2 * wanted), None)?;
        let stage = blocks.stage(
            plan,
            "count digits",
            Count(pass.clone()),
            Demand { bytes: Buffer::footprint(8 * len), ..Demand::default() },
        )?;
        sent.0.insert(lanes.len(), Cuts::regular(grid.count() / rows(1).count(), 1)?);
        let counts = Array::sent(plan.add(stage)?, sent.clone(), DType::U64)
            .rechunk(sent)?
            .sum(lanes.len())?;
        let blocks = Blockwise::new(&rows(1)).input(plan, &counts, of_lane(len))?.input(
            plan,
            &state,
            of_lane(1 + 2 * wanted),
        )?;
        let port = blocks.add(plan, "narrow the quantiles", Narrow(pass), 8 * wanted)?;
        state = if left > 0 {
            Array::sent(port, rows(1 + 2 * wanted), DType::U64)
        } else {
            Array::sent(port, rows(wanted / 2), DType::F64)
        };
    }
    Ok(state)
}
