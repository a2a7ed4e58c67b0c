//! Random expressions, shapes and chunkings against plain `ndarray` in `f64`.

use fastrand::Rng;
use tidemill::array::ndarray::{ArrayD, Axis, IxDyn, Slice, Zip};
use tidemill::array::{Reader, Reduction, Source, reader};
use tidemill::prelude::*;
use tidemill::runtime::Task;

use crate::support::*;

/// A lazy array, and what it must compute to.
#[derive(Clone)]
pub struct Pair {
    pub lazy: Array,
    pub plain: ArrayD<f64>,
}

/// A source that claims to decode whole chunks, so that reading across them takes an exchange.
#[derive(serde::Serialize, serde::Deserialize)]
struct Decoded(ArrayD<f64>);

impl Source for Decoded {
    fn name(&self) -> String {
        "decoded".into()
    }

    fn open<'a>(&'a self, _: &'a Task, _: usize) -> tidemill::Result<Box<dyn Reader + 'a>> {
        reader(|region, out| {
            let part = self.0.slice_each_axis(|axis| {
                let span = region[axis.axis.0];
                Slice::from(span.start..span.end()).step_by(span.step as isize)
            });
            bytemuck::cast_slice_mut::<u8, f64>(out)
                .iter_mut()
                .zip(&part)
                .for_each(|(out, x)| *out = *x);
            Ok(())
        })
    }
}

pub fn random_chunks(random: &mut Rng, shape: &[usize]) -> Vec<Chunk> {
    let chunk = |&len: &usize| match random.u8(..4) {
        0 => Chunk::Auto,
        1 => Chunk::Whole,
        2 => Chunk::Size(random.usize(len / 6 + 1..len + 2)),
        _ => {
            let mut cuts =
                [0, random.usize(..=len), random.usize(..=len), random.usize(..=len), len];
            cuts.sort();
            Chunk::Sizes(cuts.windows(2).map(|pair| pair[1] - pair[0]).collect())
        }
    };
    shape.iter().map(chunk).collect()
}

/// Small whole numbers and NaN, so that ties are common and most arithmetic is exact.
pub fn leaf(random: &mut Rng, shape: &[usize]) -> Pair {
    let dtype =
        random.choice([DType::F64, DType::F64, DType::F32, DType::I16, DType::I64]).unwrap();
    let nans = dtype.is_float() && random.u8(..3) == 0;
    let element = || if nans && random.u8(..9) == 0 { f64::NAN } else { random.i8(-9..10).into() };
    let plain = ArrayD::from_shape_simple_fn(IxDyn(shape), element);
    let stored = Array::zeros(shape, dtype)
        .unwrap()
        .rechunk(&random_chunks(random, shape)[..])
        .unwrap()
        .chunks();
    let source = match random.bool() {
        true => Array::from_ndarray(plain.clone()),
        false => {
            Array::from_source(Decoded(plain.clone()), shape, DType::F64, Some(&stored)).unwrap()
        }
    };
    let lazy = source.astype(dtype).rechunk(&random_chunks(random, shape)[..]);
    Pair { lazy: lazy.unwrap(), plain }
}

pub fn statistic(reduction: Reduction, lane: impl Iterator<Item = f64>) -> f64 {
    let kept: Vec<(usize, f64)> =
        lane.enumerate().filter(|(_, x)| !(reduction.skip_nan && x.is_nan())).collect();
    let (values, count) = (|| kept.iter().map(|(_, x)| *x), kept.len() as f64);
    let mean = values().sum::<f64>() / count;
    let best = |sign: f64| {
        let better = |a: (usize, f64), b: (usize, f64)| {
            if !a.1.is_nan() && (b.1.is_nan() || b.1 * sign > a.1 * sign) { b } else { a }
        };
        kept.iter().copied().reduce(better).unwrap_or((0, f64::NAN))
    };
    match reduction.statistic {
        Statistic::Sum => values().sum(),
        Statistic::Mean => mean,
        Statistic::Var { ddof } if count <= ddof as f64 => f64::NAN,
        Statistic::Var { ddof } => {
            values().map(|x| (x - mean).powi(2)).sum::<f64>() / (count - ddof as f64)
        }
        Statistic::Min => best(-1.0).1,
        Statistic::Max => best(1.0).1,
        Statistic::ArgMin => best(-1.0).0 as f64,
        Statistic::ArgMax => best(1.0).0 as f64,
        Statistic::Any => values().any(|x| x != 0.0).into(),
        Statistic::All => values().all(|x| x != 0.0).into(),
        Statistic::Count => values().filter(|x| !x.is_nan()).count() as f64,
        other => unreachable!("{other:?}"),
    }
}

fn reduce(random: &mut Rng, x: &Pair, statistics: &[Statistic]) -> Option<Pair> {
    let (folded, kept): (Vec<usize>, Vec<usize>) = (0..x.plain.ndim()).partition(|_| random.bool());
    let chosen = *random.choice(statistics).unwrap();
    let skips = random.bool() && !matches!(chosen, Statistic::ArgMin | Statistic::ArgMax);
    let reduction = if skips { chosen.skip_nan() } else { chosen.into() };
    let shape: Vec<usize> = kept.iter().map(|&axis| x.plain.shape()[axis]).collect();
    let len: usize = folded.iter().map(|&axis| x.plain.shape()[axis]).product();
    let lanes = x.plain.view().permuted_axes([kept, folded.clone()].concat());
    let mut elements = lanes.iter().copied();
    let plain = ArrayD::from_shape_simple_fn(IxDyn(&shape), || {
        statistic(reduction, elements.by_ref().take(len))
    });
    let lazy = x.lazy.astype(if chosen == Statistic::Count { x.lazy.dtype() } else { DType::F64 });
    Some(Pair { lazy: lazy.reduce(reduction, folded).ok()?, plain })
}

/// One more operation, whose result is exact. `None` if the one that came up does not apply.
fn extend(random: &mut Rng, runtime: &Runtime, x: &Pair) -> Option<Pair> {
    let (shape, ndim) = (x.plain.shape(), x.plain.ndim());
    let axis = random.choice(0..ndim);
    let (lazy, plain) = match random.u8(..22) {
        9.. => return super::operations::extend(random, runtime, x),
        0 => {
            let (axis, step) = (axis?, random.choice([1, 1, 2, 3, 17]).unwrap());
            let start = random.usize(..=shape[axis] / 3);
            let end = random.usize((shape[axis] / 2).max(start)..=shape[axis]);
            let index = tidemill::array::Index::from(start..end).step(step);
            (
                x.lazy.slice_axis(axis as isize, index),
                x.plain.slice_axis(Axis(axis), Slice::from(start..end).step_by(step)).to_owned(),
            )
        }
        1 => (
            x.lazy.slice_axis(axis? as isize, s![..;-1][0]),
            x.plain.slice_axis(Axis(axis?), Slice::from(..).step_by(-1)).to_owned(),
        ),
        2 => {
            let mut order: Vec<usize> = (0..ndim).collect();
            random.shuffle(&mut order);
            (x.lazy.transpose(&order[..]), x.plain.clone().permuted_axes(order))
        }
        3 => {
            let other: Vec<usize> = shape[random.usize(..=ndim)..]
                .iter()
                .map(|&len| if random.u8(..4) == 0 { 1 } else { len })
                .collect();
            let other = leaf(random, &other);
            (x.lazy.astype(DType::F64) - &other.lazy * 2, &x.plain - &other.plain * 2.0)
        }
        4 => {
            let other = leaf(random, shape);
            let plain = Zip::from(&x.plain)
                .and(&other.plain)
                .map_collect(|&a, &b| if a > b { a.abs() } else { b });
            (x.lazy.greater(&other.lazy).unwrap().r#where(x.lazy.abs(), &other.lazy), plain)
        }
        5 => (x.lazy.rechunk(&random_chunks(random, shape)[..]), x.plain.clone()),
        6 => (runtime.persist(&x.lazy), x.plain.clone()),
        7 => {
            let most = x.plain.map_axis(Axis(axis?), |lane| {
                statistic(Statistic::Max.skip_nan(), lane.iter().copied())
            });
            let lazy = x.lazy.nanmax(axis?).ok()?.expand_dims(axis? as isize).unwrap();
            (x.lazy.astype(DType::F64) - lazy, &x.plain - &most.insert_axis(Axis(axis?)))
        }
        _ => {
            return reduce(
                random,
                x,
                &[Statistic::Sum, Statistic::Min, Statistic::ArgMax, Statistic::Count],
            );
        }
    };
    Some(Pair { lazy: lazy.unwrap(), plain })
}

#[track_caller]
pub fn assert_same(got: &Values, expected: &ArrayD<f64>, what: impl std::fmt::Debug) {
    let same = |(a, b): (&f64, &f64)| {
        a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= 1e-9 * b.abs().max(1.0)
    };
    assert_eq!(got.shape(), expected.shape(), "{what:?}");
    assert!(
        got.cast().iter().zip(expected).all(same),
        "{what:?}: got\n{got}\ninstead of\n{expected}"
    );
}

fn check_random_expression(runtime: &Runtime, seed: u64, elements: f64) {
    use Statistic::*;
    let random = &mut Rng::with_seed(seed);
    let ndim = random.usize(1..5);
    let side = elements.powf(1.0 / ndim as f64) as usize;
    let shape: Vec<usize> = (0..ndim)
        .map(|_| {
            if random.u8(..8) == 0 {
                random.usize(..3)
            } else {
                random.usize(side / 2..=side + side / 2)
            }
        })
        .collect();
    let mut x = leaf(random, &shape);
    for _ in 0..random.u8(..6) {
        x = extend(random, runtime, &x).unwrap_or(x);
    }
    let last = [Sum, Mean, Var { ddof: 1 }, Min, Max, ArgMin, ArgMax, Any, All, Count];
    let mut results: Vec<Pair> = (0..2).filter_map(|_| reduce(random, &x, &last)).collect();
    results.extend(super::operations::finish(random, &x));
    super::operations::check_ragged(random, runtime, &x, seed);
    results.push(x);
    results.retain(|pair| pair.lazy.nbytes() < runtime.memory_limit() / 8);
    let got = runtime.compute(results.iter().map(|pair| &pair.lazy).collect::<Vec<_>>());
    let got = got.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    got.iter().zip(&results).for_each(|(got, pair)| assert_same(got, &pair.plain, seed));
}

#[test]
fn small_random_expressions() {
    let runtimes = every_runtime("4MiB");
    (0..4000).for_each(|seed| check_random_expression(&runtimes[seed as usize % 4], seed, 400.0));
}

#[test]
fn random_expressions_of_many_tiles() {
    let runtimes = every_runtime("48MiB");
    (0..200).for_each(|seed| check_random_expression(&runtimes[seed as usize % 4], seed, 2e5));
}

#[test]
fn explicit_chunks_repeat_to_the_bit_whether_or_not_they_spill() {
    let x = (Array::linspace(0.0, 1e3, 2000).unwrap().expand_dims(1).unwrap()
        * Array::linspace(1.0, 2.0, 1500).unwrap())
    .unwrap();
    let x = x.sin().rechunk([100, 700]).unwrap();
    let runtimes = every_runtime("12MiB");
    let results = runtimes.each_ref().map(|runtime| {
        let x = runtime.persist(&x).unwrap();
        runtime.compute((x.sum(..).unwrap(), x.std(0, 0).unwrap(), x.mean(1).unwrap())).unwrap()
    });
    assert!(results.iter().all(|result| *result == results[0]));
    assert!(runtimes[3].stats().spill.written_bytes > 0);
}
