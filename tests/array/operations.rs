//! What the operations that rearrange, order and count must give, in plain `ndarray`.

use fastrand::Rng;
use tidemill::array::ndarray::{Array1, ArrayD, ArrayViewD, Axis, IxDyn, Slice, concatenate};
use tidemill::prelude::*;

use super::properties::{Pair, assert_same, leaf, statistic};

fn along(
    x: &ArrayD<f64>,
    axis: usize,
    len: usize,
    change: impl Fn(Vec<f64>) -> Vec<f64>,
) -> ArrayD<f64> {
    let mut shape = x.shape().to_vec();
    shape[axis] = len;
    let mut out = ArrayD::zeros(shape);
    for (mut out, lane) in out.lanes_mut(Axis(axis)).into_iter().zip(x.lanes(Axis(axis))) {
        out.assign(&Array1::from(change(lane.to_vec())));
    }
    out
}

fn order(a: &f64, b: &f64) -> std::cmp::Ordering {
    a.partial_cmp(b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
}

fn sorted(mut lane: Vec<f64>) -> Vec<f64> {
    lane.sort_by(order);
    lane
}

fn beyond(lane: &[f64], at: isize, boundary: Boundary) -> f64 {
    let len = lane.len() as isize;
    let mirrored = |period: isize, turn: isize| {
        let at = at.rem_euclid(period.max(1));
        if at < len { at } else { turn - at }
    };
    lane[match boundary {
        _ if (0..len).contains(&at) => at,
        Boundary::Constant(value) => return value,
        Boundary::None => return 0.0,
        Boundary::Edge => at.clamp(0, len - 1),
        Boundary::Wrap => at.rem_euclid(len),
        Boundary::Reflect => mirrored(2 * len - 2, 2 * len - 2),
        Boundary::Symmetric => mirrored(2 * len, 2 * len - 1),
    } as usize]
}

fn random_shape(random: &mut Rng, mut size: usize) -> Vec<usize> {
    let mut shape = vec![1; random.usize(1..5)];
    let most = size;
    for factor in 2..=most {
        while size.is_multiple_of(factor) {
            size /= factor;
            let axis = random.usize(..shape.len());
            shape[axis] *= factor;
        }
    }
    shape[0] *= size;
    shape
}

/// One more operation, whose result is exact.
pub fn extend(random: &mut Rng, runtime: &Runtime, x: &Pair) -> Option<Pair> {
    let (shape, plain, floats) = (x.plain.shape(), &x.plain, x.lazy.astype(DType::F64));
    let axis = random.choice(0..shape.len())?;
    let (len, along_it) = (shape[axis], axis as isize);
    let boundary = random.choice([
        Boundary::Constant(-3.0),
        Boundary::Edge,
        Boundary::Reflect,
        Boundary::Symmetric,
        Boundary::Wrap,
        Boundary::None,
    ])?;
    let fits = len * 8 * 40 < runtime.memory_limit() as usize;
    let (lazy, plain) = match random.u8(..14) {
        0 if len > 0 => {
            let mut positions = Vec::new();
            for _ in 0..random.choice([0, 1, 3, len / 4, len / 2])? {
                let (first, step) =
                    (random.usize(..len), random.choice([0, 1, 1, 2, len - 1, len / 3])?);
                positions
                    .extend((0..random.choice([1, 1, 1, 4])?).map(|n| (first + n * step) % len));
            }
            if random.bool() {
                positions.sort();
            }
            (x.lazy.take(positions.iter().copied(), along_it), plain.select(Axis(axis), &positions))
        }
        1 if len > 0 && boundary != Boundary::None => {
            let [before, after] = [(); 2].map(|()| random.usize(..=(3 * len).min(20)));
            let padded = |lane: Vec<f64>| {
                (-(before as isize)..(len + after) as isize)
                    .map(|at| beyond(&lane, at, boundary))
                    .collect()
            };
            (
                x.lazy.pad_axis(along_it, (before, after), boundary),
                along(plain, axis, before + len + after, padded),
            )
        }
        2 => {
            let shift = random.isize(-50..50);
            (
                x.lazy.roll(shift, along_it),
                along(plain, axis, len, |lane| {
                    (0..len as isize).map(|at| beyond(&lane, at - shift, Boundary::Wrap)).collect()
                }),
            )
        }
        3 => {
            let other = |random: &mut Rng| {
                let mut shape = shape.to_vec();
                shape[axis] = random.usize(..=len / 4 + 1);
                leaf(random, &shape)
            };
            let mut all: Vec<Pair> = (0..random.usize(..7)).map(|_| other(random)).collect();
            all.insert(random.usize(..=all.len()), Pair { lazy: floats, plain: plain.clone() });
            let views: Vec<_> = all.iter().map(|pair| pair.plain.view()).collect();
            (
                Array::concatenate(all.iter().map(|pair| &pair.lazy), along_it),
                concatenate(Axis(axis), &views).unwrap(),
            )
        }
        4 | 5 => {
            let shape = random_shape(random, plain.len());
            (x.lazy.reshape(&shape), plain.to_shape(shape).unwrap().to_owned())
        }
        6 => (
            floats.cumsum(along_it),
            along(plain, axis, len, |lane| {
                lane.iter()
                    .scan(0.0, |sum, x| {
                        *sum += x;
                        Some(*sum)
                    })
                    .collect()
            }),
        ),
        7 => (x.lazy.sort(along_it), along(plain, axis, len, sorted)),
        8 => {
            let (k, places) = (random.isize(-7..8), random.bool());
            let best = |lane: Vec<f64>| {
                let mut all: Vec<usize> = (0..len).collect();
                all.sort_by(|&a, &b| {
                    if k > 0 { order(&lane[b], &lane[a]) } else { order(&lane[a], &lane[b]) }
                });
                all.into_iter()
                    .take(k.unsigned_abs())
                    .map(|at| if places { at as f64 } else { lane[at] })
                    .collect()
            };
            (
                if places { x.lazy.argtopk(k, along_it) } else { x.lazy.topk(k, along_it) },
                along(plain, axis, len.min(k.unsigned_abs()), best),
            )
        }
        9 => (
            floats.diff(1, along_it),
            along(plain, axis, len.max(1) - 1, |lane| {
                lane.windows(2).map(|pair| pair[1] - pair[0]).collect()
            }),
        ),
        10 => (Ok(x.lazy.map(|x: f64| (x / 2.0).floor())), plain.mapv(|x| (x / 2.0).floor())),
        11 if len > 0 => {
            let mut depth = vec![0; shape.len()];
            depth[axis] = random.usize(..6);
            let reach = depth[axis] as isize;
            let stencil = move |block: ArrayViewD<f64>, boundary| {
                along(&block.to_owned(), axis, block.shape()[axis], |lane| {
                    (0..lane.len() as isize)
                        .map(|at| {
                            beyond(&lane, at - reach, boundary)
                                - beyond(&lane, at + reach, boundary)
                        })
                        .collect()
                })
            };
            (
                x.lazy.map_overlap(depth, boundary, move |block| stencil(block, Boundary::None)),
                stencil(plain.view(), boundary),
            )
        }
        12 if fits => {
            let ends = |lane: &[f64]| vec![lane.first().copied().unwrap_or(1.0), lane.iter().sum()];
            (
                x.lazy.apply_along_axis(along_it, 2, move |lane, out| {
                    out.copy_from_slice(&ends(lane))
                }),
                along(plain, axis, 2, |lane| ends(&lane)),
            )
        }
        13 if !plain.is_empty() && shape.iter().all(|&len| len > 1) => {
            let window: Vec<usize> = shape.iter().map(|_| random.usize(1..4)).collect();
            let plain = plain.as_standard_layout();
            let windows = plain.exact_chunks(IxDyn(&window)).into_iter().map(|window| window.sum());
            let coarse: Vec<usize> =
                shape.iter().zip(&window).map(|(len, step)| len / step).collect();
            (
                floats.coarsen(Statistic::Sum, &window, true),
                ArrayD::from_shape_vec(coarse, windows.collect()).unwrap(),
            )
        }
        _ => return None,
    };
    Some(Pair { lazy: lazy.unwrap(), plain })
}

pub fn quantile(lane: Vec<f64>, share: f64, skip_nan: bool) -> f64 {
    let lane = sorted(lane.into_iter().filter(|x| !(skip_nan && x.is_nan())).collect());
    if lane.last().is_none_or(|x| x.is_nan()) {
        return f64::NAN;
    }
    let place = share * (lane.len() - 1) as f64;
    lane[place as usize] + (lane[place.ceil() as usize] - lane[place as usize]) * place.fract()
}

/// A last operation, whose result may be rounded.
pub fn finish(random: &mut Rng, x: &Pair) -> Option<Pair> {
    let (shape, plain, floats) = (x.plain.shape(), &x.plain, x.lazy.astype(DType::F64));
    let (axis, share, skip_nan) = (random.choice(0..shape.len())?, random.f64(), random.bool());
    let (lazy, plain) = match random.u8(..8) {
        4 | 5 if shape[axis] > 0 => {
            use Statistic::*;
            let (count, len) = (random.usize(1..30), shape[axis]);
            let (mut groups, stretch) =
                (vec![Vec::new(); count], random.choice([1, 3, len.div_ceil(count)])?);
            (0..len)
                .filter(|_| random.u8(..9) > 0)
                .for_each(|at| groups[at / stretch % count].push(at));
            let chosen = random.choice([Sum, Mean, Var { ddof: 1 }, Min, Any, All, Count, Prod])?;
            let reduction = if skip_nan { chosen.skip_nan() } else { chosen.into() };
            let of_group = |group: Vec<f64>| match chosen {
                Prod => quantile(group, share, skip_nan),
                Sum if group.is_empty() => f64::NAN,
                _ => statistic(reduction, group.into_iter()),
            };
            // The product's turn goes to quantiles.
            let lazy = match chosen {
                Prod => floats
                    .quantiles_of_groups(&[share], axis as isize, &groups, skip_nan)
                    .unwrap()
                    .squeeze(0),
                _ => floats.reduce_groups(reduction, axis as isize, &groups),
            };
            (
                lazy,
                along(plain, axis, count, |lane| {
                    groups
                        .iter()
                        .map(|group| of_group(group.iter().map(|&at| lane[at]).collect()))
                        .collect()
                }),
            )
        }
        6 => {
            use Statistic::*;
            let (before, after, least) = (random.usize(..9), random.usize(..3), random.usize(..5));
            let chosen = random.choice([Sum, Mean, Var { ddof: 1 }, Min, Max, Count])?;
            let slid = |lane: Vec<f64>| {
                (0..lane.len())
                    .map(|at| {
                        let window = || {
                            lane[at.saturating_sub(before)..lane.len().min(at + after + 1)]
                                .iter()
                                .copied()
                        };
                        if window().filter(|x| !x.is_nan()).count() < least {
                            f64::NAN
                        } else {
                            statistic(chosen.skip_nan(), window())
                        }
                    })
                    .collect()
            };
            (
                floats.rolling(chosen, axis as isize, (before, after), least),
                along(plain, axis, shape[axis], slid),
            )
        }
        0 => {
            let plain = along(plain, axis, 1, |lane| vec![quantile(lane, share, skip_nan)]);
            (floats.quantiles(&[share], axis, skip_nan).unwrap().moveaxis(0, axis as isize), plain)
        }
        1 => {
            let shares: Vec<f64> = (0..random.usize(1..9))
                .map(|_| (random.f64() * 1.2 - 0.1).clamp(0.0, 1.0))
                .collect();
            let all = sorted(plain.iter().copied().collect());
            (
                floats.quantiles(&shares, .., skip_nan),
                Array1::from_iter(
                    shares.iter().map(|&share| quantile(all.clone(), share, skip_nan)),
                )
                .into_dyn(),
            )
        }
        2 => {
            let edges = if random.bool() { [-6.0, -2.0, 2.0, 6.0] } else { [-9.0, 0.5, 1.0, 4.0] };
            let count = |bin: usize| {
                plain
                    .iter()
                    .filter(|&&x| {
                        edges[bin] <= x && (x < edges[bin + 1] || (bin == 2 && x == edges[3]))
                    })
                    .count() as f64
            };
            (x.lazy.histogram(edges), Array1::from_iter((0..3).map(count)).into_dyn())
        }
        _ => {
            let columns = random.usize(1..4);
            let other = leaf(random, &[shape[axis], columns]);
            let product = along(plain, axis, columns, |lane| {
                other
                    .plain
                    .columns()
                    .into_iter()
                    .map(|column| column.iter().zip(&lane).map(|(a, b)| a * b).sum())
                    .collect()
            });
            (floats.tensordot(&other.lazy, axis, 0).unwrap().moveaxis(-1, axis as isize), product)
        }
    };
    Some(Pair { lazy: lazy.unwrap(), plain })
}

/// Checks a mask or the distinct elements: computed, persisted and reduced.
pub fn check_ragged(random: &mut Rng, runtime: &Runtime, x: &Pair, seed: u64) {
    use Statistic::*;
    let (ragged, plain) = match random.u8(..6) {
        0 => {
            let mut all = sorted(x.plain.iter().copied().collect());
            all.dedup_by(|a, b| order(a, b).is_eq());
            (x.lazy.astype(DType::F64).unique(), Array1::from(all).into_dyn())
        }
        1 if !x.plain.is_empty() => {
            let (leading, row) =
                x.plain.shape().split_at(random.usize(x.plain.ndim().min(1)..=x.plain.ndim()));
            let mask = leaf(random, leading);
            let kept: Vec<usize> = mask
                .plain
                .iter()
                .enumerate()
                .filter(|(_, x)| **x > 2.0)
                .map(|(at, _)| at)
                .collect();
            let rows = x.plain.to_shape([&[mask.plain.len()], row].concat()).unwrap();
            (
                x.lazy.astype(DType::F64).mask(&mask.lazy.greater(2).unwrap()),
                rows.select(Axis(0), &kept),
            )
        }
        _ => return,
    };
    let (ragged, chosen) = (
        ragged.unwrap(),
        random.choice([Sum, Mean, Var { ddof: 1 }, Max, ArgMin, Any, All, Count]).unwrap(),
    );
    if plain.len() as u64 * 8 < runtime.memory_limit() / 8 {
        let (values, persisted) = runtime.compute((&ragged, ragged.persisted())).unwrap();
        assert_same(&values, &plain, seed);
        let reversed = plain.slice_axis(Axis(0), Slice::from(..).step_by(-1)).to_owned();
        assert_same(
            &runtime.compute(persisted.slice(s![..;-1]).unwrap()).unwrap(),
            &reversed,
            seed,
        );
    }
    let reduction =
        if chosen != ArgMin && random.bool() { chosen.skip_nan() } else { chosen.into() };
    match runtime.compute(ragged.reduce(reduction).unwrap()) {
        Ok(got) => assert_same(
            &got,
            &ArrayD::from_elem(IxDyn(&[]), statistic(reduction, plain.iter().copied())),
            (seed, reduction),
        ),
        Err(error) => {
            assert!(plain.is_empty() && matches!(chosen, Max | ArgMin), "{seed}: {error}")
        }
    }
}
