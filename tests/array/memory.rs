//! Operations that cut across how an array is stored, on several times the limit.

use tidemill::array::ndarray::ArrayView3;
use tidemill::array::zarr::{Compression, Options};
use tidemill::prelude::*;

use super::operations::quantile;
use crate::support::*;

fn is_true(runtime: &Runtime, each: tidemill::Result<Array>) -> bool {
    runtime.compute(each.unwrap().all(..).unwrap()).unwrap().item().unwrap()
}

/// An array whose elements are all different, and a store that holds it map by map.
fn maps(runtime: &Runtime, dir: &std::path::Path, shape: [usize; 3]) -> (Array, Array) {
    let right = Array::arange(0, shape.iter().product::<usize>() as u32, 1)
        .unwrap()
        .reshape(shape)
        .unwrap();
    let options = Options {
        chunks: [1, -1, -1].into(),
        compression: Compression::None,
        ..Options::default()
    };
    runtime.compute(right.to_zarr_with(dir.join("maps"), options).unwrap()).unwrap();
    (right, Array::from_zarr(dir.join("maps")).unwrap())
}

fn tasks(lazy: &Array) -> usize {
    lazy.sum(..).unwrap().graph().unwrap().tasks().count()
}

#[test]
fn maps_become_time_series_with_one_trip_to_disk() {
    within_limit(limited("64MiB"), |runtime| {
        let dir = tempfile::tempdir().unwrap();
        let (right, maps) = maps(runtime, dir.path(), [500, 300, 400]);
        let series = maps.rechunk([-1, 10, 10]).unwrap();
        let whole = series
            .map_blocks(|block: ArrayView3<u32>| {
                assert_eq!(block.dim(), (500, 10, 10));
                block.to_owned()
            })
            .unwrap();
        assert!(tasks(&whole) < 4 * 1200, "{}", whole.explain().unwrap());
        assert!(is_true(runtime, whole.equal(&right)));
        let kept = runtime.persist(&series).unwrap();
        assert_eq!(kept.chunks(), series.chunks());
        assert!(is_true(runtime, kept.equal(&right)));
        let spill = runtime.stats().spill;
        assert!(
            (right.nbytes() / 2..right.nbytes() * 6 / 5).contains(&spill.peak_bytes),
            "{spill:?}"
        );
    });
}

#[test]
fn a_tiny_limit_adds_passes() {
    let (runtime, dir) = (limited("4MiB").build().unwrap(), tempfile::tempdir().unwrap());
    let (right, maps) = maps(&runtime, dir.path(), [2000, 64, 100]);
    let same = maps.rechunk([-1, 4, 5]).unwrap().equal(&right).unwrap();
    assert!(
        runtime.scope(|| same.all(..).unwrap().explain()).unwrap().matches("rechunk").count() > 1
    );
    assert!(is_true(&runtime, Ok(same)));
    assert!(runtime.stats().spill.peak_bytes < right.nbytes() * 6 / 5);
}

#[test]
fn a_spilled_matrix_meets_its_transpose() {
    within_limit(limited("64MiB"), |runtime| {
        let x = Array::from_fn([5000, 5000], |at| (3 * at[0] + at[1]) as f64).unwrap();
        let right = Array::from_fn([5000, 5000], |at| 4.0 * (at[0] + at[1]) as f64).unwrap();
        let x = runtime.persist(&x).unwrap();
        assert!(is_true(runtime, (&x + x.t()).unwrap().equal(&right)));
        let positions = (0..300).map(|at| at * 1237 % 5000);
        assert!(is_true(
            runtime,
            (x.take(positions.clone(), 0).unwrap() + x.take(positions.clone(), 1).unwrap().t())
                .unwrap()
                .equal(right.take(positions, 0).unwrap())
        ));
    });
}

#[test]
fn a_lane_larger_than_memory_is_sorted_and_ranked() {
    within_limit(limited("64MiB"), |runtime| {
        const LEN: usize = 20_000_003;
        let shuffled = Array::from_fn([LEN], |at| (at[0] * 7_654_321 % LEN) as f64 - 1e7).unwrap();
        let (median, top) = runtime
            .compute((
                shuffled.quantiles(&[0.5, 0.25], .., false).unwrap(),
                shuffled.topk(2, 0).unwrap(),
            ))
            .unwrap();
        assert_eq!(
            (median, top),
            (vec![1.0, -4_999_999.5].into(), vec![10_000_002.0, 10_000_001.0].into())
        );
        assert_eq!(runtime.stats().spill.written_bytes, 0);
        assert!(is_true(
            runtime,
            shuffled.sort(0).unwrap().equal(Array::arange(-1e7, 10_000_003.0, 1.0).unwrap())
        ));
        let distinct = (shuffled / 4.0).floor().unique().unwrap();
        assert_eq!(
            runtime.compute(distinct.count().unwrap()).unwrap().item::<i64>().unwrap(),
            5_000_001
        );
    });
}

#[test]
fn several_long_lanes_with_ties_and_nan() {
    let runtime = limited("4MiB").build().unwrap();
    for (dtype, distinct) in
        [(DType::F32, 3), (DType::F64, 1 << 40), (DType::I64, 1), (DType::I16, 900)]
    {
        let x =
            Random::new(distinct as u64).integers(0..distinct, [150_000, 3]).unwrap().astype(dtype)
                - 1;
        let x = if dtype.is_float() {
            x.less(distinct / 8).unwrap().r#where(f64::NAN, &x).unwrap()
        } else {
            x
        };
        let [plain, sorted, found] =
            [Ok(x.clone()), x.sort(0), x.nanquantile(0.3, 0)].map(|lazy| {
                roomy().compute(runtime.persist(&lazy.unwrap()).unwrap()).unwrap().cast::<f64>()
            });
        for (at, (lane, sorted)) in plain.columns().into_iter().zip(sorted.columns()).enumerate() {
            let mut lane = lane.to_vec();
            lane.sort_by(f64::total_cmp);
            assert!(lane.iter().zip(sorted).all(|(a, b)| a == b || (a.is_nan() && b.is_nan())));
            assert!((found[at] - quantile(lane, 0.3, true)).abs() <= 1e-14 * found[at].abs());
        }
    }
}

#[test]
fn a_quantile_over_time_needs_no_rechunk() {
    let (runtime, dir) = (limited("32MiB").build().unwrap(), tempfile::tempdir().unwrap());
    for (dtype, distinct, share) in
        [(DType::F32, 1 << 20, 0.95), (DType::F64, 5, 0.5), (DType::I16, 3000, 1.0)]
    {
        let x = Random::new(1).integers(0..distinct, [40_000, 7, 30]).unwrap().astype(dtype);
        let gaps = Array::linspace(0.0, distinct as f64, 30).unwrap();
        let x =
            if dtype.is_float() { x.less(gaps).unwrap().r#where(f64::NAN, &x).unwrap() } else { x };
        let (path, options) = (
            dir.path().join(dtype.to_string()),
            Options { chunks: [900, 4, 11].into(), ..Options::default() },
        );
        runtime.compute(x.to_zarr_with(&path, options).unwrap()).unwrap();
        let right = x.quantiles(&[share; 7], 0, true).unwrap().slice(s![0]).unwrap();
        let (got, right) = (
            runtime.compute(Array::from_zarr(path).unwrap().nanquantile(share, 0).unwrap()),
            roomy().compute(right),
        );
        assert_eq!(got.unwrap().bytes(), right.unwrap().bytes());
    }
    assert_eq!(runtime.stats().spill.written_bytes, 0);
}
