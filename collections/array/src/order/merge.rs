//! Sorts lanes that are larger than memory.
//!
//! Blocks are sorted into runs, and every so many keys of a run are a sample. A planner sorts the samples,
//! which tells it a short window of each run that is sure to hold a given range of ranks, and exactly how
//! many keys come before those windows. Each chunk of the result sorts its windows and cuts its ranks out
//! of them, so equal keys and sorted input unbalance nothing.

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::{Buffer, Content};
use tidemill_runtime::{
    Demand, GridAxis, Intake, Kernel, Link, Plan, Port, Result, Stage, Task, Wiring,
};

use super::keys::{Key, for_key};
use crate::expr::kernels;
use crate::lower::{self, Block, Blockwise, Body, Reach};
use crate::{Array, Cuts, DType, Grid};

/// Keys that were seen lately, by a hash. It weeds out most repeats before they are sorted.
const RECENT_KEYS: usize = 1 << 12;

#[derive(Clone, Serialize, Deserialize)]
struct Settings {
    dtype: DType,
    /// The ranks of each chunk of a lane's result.
    ranks: Cuts,
    /// The keys from one sample to the next.
    spacing: usize,
    /// If repeats are dropped, the type that the rest are sent in.
    distinct: Option<DType>,
}

#[derive(Serialize, Deserialize)]
struct Runs(Settings);

#[derive(Serialize, Deserialize)]
struct Planner(Settings);

#[derive(Serialize, Deserialize)]
struct Merge(Settings);

fn dedup<K: Key>(keys: &mut [K]) -> usize {
    (1..keys.len()).fold(keys.len().min(1), |kept, at| {
        keys[kept] = keys[at];
        kept + usize::from(keys[at] != keys[kept - 1])
    })
}

fn weed<K: Key>(keys: &mut [K]) -> usize {
    let Some(&first) = keys.first() else { return 0 };
    let mut recent = [first; RECENT_KEYS];
    (1..keys.len()).fold(1, |kept, at| {
        let key = keys[at];
        keys[kept] = key;
        let slot = &mut recent[(key.into().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 52) as usize];
        kept + usize::from(std::mem::replace(slot, key) != key)
    })
}

impl Body for Runs {
    fn run(&self, block: &mut Block<'_>) -> Result<()> {
        let (Settings { dtype, spacing, distinct, .. }, mut run) = (&self.0, block.read(0)?);
        for_key!(dtype, K => {
            let mut keys = run.typed_mut::<K>();
            K::encode(keys, dtype.kind());
            let len = if distinct.is_some() { weed(keys) } else { keys.len() };
            keys = &mut keys[..len];
            keys.sort_unstable();
            let len = if distinct.is_some() { dedup(keys) } else { len };
            // The run's length comes first.
            let mut samples = block.task.buffer("samples", 8 * (1 + len.div_ceil(*spacing)))?;
            let words = [len as u64].into_iter().chain(keys[..len].iter().step_by(*spacing).map(|&key| Into::<u64>::into(key)));
            samples.typed_mut().iter_mut().zip(words).for_each(|(slot, word): (&mut u64, _)| *slot = word);
            block.emit(1, samples)?;
            let bytes = len * size_of::<K>();
            if bytes < run.len() / 8 * 7 {
                let mut short = block.task.buffer("run", bytes)?;
                short.copy_from_slice(&run[..bytes]);
                run = short;
            }
            run.truncate(bytes);
        });
        block.emit(0, run)
    }
}

impl Settings {
    /// The ranks that a chunk is made from. To drop repeats it needs the one before its own too.
    fn wanted(&self, chunk: usize) -> std::ops::Range<usize> {
        let ranks = self.ranks.range(chunk);
        ranks.start.saturating_sub(self.distinct.is_some().into())..ranks.end
    }
}

/// Sends a table with a row for each chunk of the result, of the start and the end of its window in each run.
impl Kernel for Planner {
    async fn run(&self, task: &mut Task) -> Result<()> {
        let (sent, spacing, chunks) = (task.input(0), self.0.spacing, self.0.ranks.count());
        let count: usize = sent.iter().map(|samples| samples.raw_len().unwrap_or(8) / 8 - 1).sum();
        let (mut samples, mut lens) = (task.buffer("samples", 16 * count)?, Vec::new());
        let mut slots = samples.typed_mut::<[u64; 2]>().iter_mut();
        for (run, chunk) in sent.iter().enumerate() {
            let pinned = task.pin(chunk)?;
            let (len, keys) =
                bytemuck::cast_slice::<u8, u64>(pinned.bytes()).split_first().expect("a length");
            keys.iter().zip(&mut slots).for_each(|(&key, slot)| *slot = [key, run as u64]);
            lens.push(*len as usize);
        }
        samples.typed_mut::<[u64; 2]>().sort_unstable();
        let mut table = task.buffer("windows", 16 * chunks * lens.len())?;
        for side in 0..2 {
            // Of the keys before the next sample, `begun` is the most there can be and `sure` the least.
            let (mut passed, mut begun, mut sure) = (vec![0usize; lens.len()], 0, 0);
            let mut runs =
                samples.typed::<[u64; 2]>().iter().map(|[_, run]| *run as usize).peekable();
            for (chunk, row) in
                table.typed_mut::<[u64; 2]>().chunks_exact_mut(lens.len()).enumerate()
            {
                let (ranks, stretch) = (self.0.wanted(chunk), |run: usize, passed: usize| {
                    spacing.min(lens[run] - passed * spacing)
                });
                while let Some(run) = runs.next_if(|&run| {
                    if side == 0 {
                        begun + stretch(run, passed[run]) <= ranks.start
                    } else {
                        sure < ranks.end
                    }
                }) {
                    begun += stretch(run, passed[run]);
                    sure += if passed[run] > 0 { spacing } else { 0 };
                    passed[run] += 1;
                }
                for ((window, &passed), &len) in row.iter_mut().zip(&passed).zip(&lens) {
                    window[side] = len.min((passed + side).saturating_sub(1) * spacing) as u64;
                }
            }
        }
        task.emit(0, Content::Bytes(table));
        Ok(())
    }
}

impl Kernel for Merge {
    async fn run(&self, task: &mut Task) -> Result<()> {
        let (Settings { dtype, distinct, ranks, .. }, runs) = (&self.0, task.input(0));
        let (chunk, size) = (task.index() as usize % ranks.count(), dtype.size());
        let row = task
            .pin_range(&task.input(1)[0], 16 * runs.len() * chunk..16 * runs.len() * (chunk + 1))?;
        let windows = bytemuck::cast_slice::<u8, [u64; 2]>(row.bytes())
            .iter()
            .map(|&[start, end]| start as usize..end as usize);
        let (before, len) = windows
            .clone()
            .fold((0, 0), |(before, len), window| (before + window.start, len + window.len()));
        let wanted = self.0.wanted(chunk);
        let wanted = (wanted.start - before).min(len)..(wanted.end - before).min(len);
        let mut keys = task.buffer("windows", if wanted.is_empty() { 0 } else { len * size })?;
        let mut rest = &mut keys[..];
        for (run, window) in
            runs.iter().zip(windows).filter(|(_, window)| !wanted.is_empty() && !window.is_empty())
        {
            task.yield_now()?;
            let part = task.pin_range(run, window.start * size..window.end * size)?;
            rest.split_off_mut(..part.bytes().len())
                .expect("they were counted")
                .copy_from_slice(part.bytes());
        }
        let kept: &[u8] = for_key!(dtype, K => {
            keys.typed_mut::<K>().sort_unstable();
            let mut keys = keys.typed_mut::<K>().get_mut(wanted).unwrap_or_default();
            if distinct.is_some() {
                let len = dedup(keys);
                keys = &mut keys[len.min(chunk).min(1)..len];
            }
            K::decode(keys, dtype.kind());
            bytemuck::cast_slice(keys)
        });
        let sent = distinct.unwrap_or(*dtype);
        let mut out = task.buffer("chunk", kept.len() / size * sent.size())?;
        kernels::cast(*dtype, sent)(&[kept], &mut out);
        task.emit(0, Content::Bytes(out));
        Ok(())
    }
}

/// `grid` has a run for each of its chunks, those of one lane in a row.
fn stages(
    plan: &mut Plan,
    input: &Array,
    grid: &Grid,
    lanes: usize,
    distinct: Option<DType>,
) -> Result<(Port, Cuts)> {
    let (runs, len, dtype) = (grid.count() / lanes, input.size() / lanes, input.dtype());
    let ranks = Cuts::within(len, grid.most_elements());
    let settings = Settings {
        dtype,
        spacing: (ranks.longest() / (4 * runs)).max(1),
        ranks: ranks.clone(),
        distinct,
    };
    let (samples, block) =
        (len / settings.spacing + runs, Buffer::footprint(grid.most_elements() * dtype.size()));
    let demand = Demand {
        bytes: if distinct.is_some() { block } else { 0 } + 8 * (samples / runs) as u64,
        ..Demand::default()
    };
    let stage = Blockwise::new(grid).input(plan, input, Reach::same(grid))?.stage(
        plan,
        "sort runs",
        Runs(settings.clone()),
        demand,
    )?;
    let sorted = plan.add(stage.ports(2))?;
    let of_lane = |consumers: usize, producers: usize| match lanes {
        1 => Wiring::All,
        _ => Wiring::Grid {
            consumers: vec![lanes as u32, consumers as u32],
            producers: vec![
                GridAxis { len: lanes as u32, follows: Some((0, Link::Same)) },
                GridAxis { len: producers as u32, follows: None },
            ],
        },
    };
    let planner = Stage::new("plan the merge", lanes as u32, Planner(settings.clone()))
        .input(sorted.port(1), of_lane(1, runs));
    let table = plan
        .add(planner.intake(Intake::InTurn).memory(16 * (samples + ranks.count() * runs) as u64))?;
    let merge = Stage::new("merge runs", (lanes * ranks.count()) as u32, Merge(settings))
        .intake(Intake::Handles)
        .memory(3 * block);
    Ok((
        plan.add(
            merge
                .input(sorted, of_lane(ranks.count(), runs))
                .input(table, of_lane(ranks.count(), 1)),
        )?
        .into(),
        ranks,
    ))
}

fn block_elements(plan: &Plan, input: &Array) -> usize {
    (lower::lane_bytes_max(plan) / input.dtype().size())
        .min((input.size() / (2 * plan.threads())).max(64 << 10))
}

/// Sorts each row of a matrix.
pub(super) fn sort(plan: &mut Plan, lanes: &Array) -> Result<(Port, Grid)> {
    let rows = Cuts::regular(lanes.shape()[0], 1)?;
    let grid =
        Grid(vec![rows.clone(), Cuts::within(lanes.shape()[1], block_elements(plan, lanes))]);
    let (port, ranks) = stages(plan, lanes, &grid, rows.count(), None)?;
    Ok((port, Grid(vec![rows, ranks])))
}

/// The distinct elements of an array, sent as `dtype` in chunks of any length.
pub(super) fn distinct(plan: &mut Plan, input: &Array, dtype: DType) -> Result<Port> {
    let wishes = crate::layout::Wishes::of(block_elements(plan, input));
    let grid = lower::lower(plan, input)?.layout.loose().grid(input.shape(), &wishes);
    Ok(stages(plan, input, &grid, 1, Some(dtype))?.0)
}
