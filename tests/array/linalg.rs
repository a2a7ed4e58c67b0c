//! Products, factors and transforms, by the properties that define them.

use tidemill::Result;
use tidemill::array::Svd;
use tidemill::array::ndarray::{Array2, Ix2, array};
use tidemill::array::num_complex::Complex64;
use tidemill::prelude::*;

use crate::support::*;

#[track_caller]
fn assert_near(runtime: &Runtime, got: Result<Array>, right: &Array, tolerance: f64) {
    let got = got.unwrap();
    assert_eq!(got.shape(), right.shape());
    let error = runtime
        .compute((got - right).unwrap().abs().max(..).unwrap())
        .unwrap()
        .item::<f64>()
        .unwrap();
    assert!(error <= tolerance, "off by {error:e}");
}

fn eye(len: usize) -> Array {
    Array::eye(len, DType::F64).unwrap()
}

#[test]
fn products_match_ndarray() {
    let mut random = Random::new(1);
    for (runtime, [m, k, n]) in every_runtime("24MiB").iter().cycle().zip([
        [1, 1, 1],
        [700, 1300, 90],
        [3, 40_000, 5],
        [1100, 7, 1000],
        [50, 9000, 1],
        [33, 600, 520],
    ]) {
        let [a, b] = [[m, k], [k, n]].map(|shape| random.integers(-9..10, shape).unwrap());
        let plain = |x: &Array| -> Array2<f64> {
            x.compute().unwrap().cast().into_dimensionality::<Ix2>().unwrap()
        };
        let right = Array::from_ndarray(plain(&a).dot(&plain(&b)));
        for dtype in [DType::F64, DType::F32, DType::I32, DType::Complex64] {
            assert_near(runtime, a.astype(dtype).matmul(&b.astype(dtype)), &right, 0.0);
        }
        assert_near(
            runtime,
            (&a * 1.0)
                .rechunk([m / 3 + 1, k / 2 + 1])
                .unwrap()
                .matmul(&b.rechunk([k / 5 + 1, 40]).unwrap()),
            &right,
            0.0,
        );
    }
}

#[test]
fn products_broadcast_and_wrap() {
    let (mut random, runtime) = (Random::new(2), roomy());
    let (a, b) = (random.uniform([5, 1, 3, 4]).unwrap(), random.uniform([6, 4, 2]).unwrap());
    let right = (a.expand_dims(-1).unwrap() * b.expand_dims(1).unwrap()).unwrap().sum(-2).unwrap();
    assert_near(&runtime, a.matmul(&b), &right, 1e-14);
    let (large, ones) =
        (Array::full([1 << 21], 1i64 << 62).unwrap(), Array::ones([1 << 21], DType::I64).unwrap());
    assert_eq!(
        runtime.compute((large + 1).matmul(&ones).unwrap()).unwrap().item::<i64>().unwrap(),
        1 << 21
    );
    assert_mentions(&a.matmul(&a).unwrap_err(), &["cannot be multiplied"]);
}

#[test]
fn factors_multiply_back() {
    let mut random = Random::new(3);
    for (runtime, [m, n]) in every_runtime("24MiB").iter().cycle().zip([
        [1, 1],
        [40_000, 12],
        [5, 5],
        [9000, 70],
        [300, 2],
    ]) {
        let full = random.normal([m, n]).unwrap();
        let deficient = full.take((0..n).map(|column| column / 2), 1).unwrap();
        for x in [full, deficient] {
            let (q, r) = x.qr().unwrap();
            assert_near(runtime, q.matmul(&r), &x, 1e-9);
            assert_near(runtime, q.t().matmul(&q), &eye(n), 1e-12);
            assert!(runtime.compute(&r).unwrap().cast::<f64>().indexed_iter().all(|(at, &x)| at
                [0]
                < at[1]
                || x == 0.0
                || (at[0] == at[1] && x > 0.0)));
            let Svd { u, s, vt } = x.t().svd().unwrap();
            assert_near(runtime, (&u * &s).unwrap().matmul(&vt), &x.t(), 1e-9);
            assert_near(runtime, vt.matmul(&vt.t()), &eye(n), 1e-12);
        }
    }
    let spoilt = Array::from_ndarray(array![[1.0], [f64::NAN]]).qr().unwrap().1.compute();
    assert_mentions(&spoilt.unwrap_err(), &["NaN or infinite"]);
}

#[test]
fn a_randomized_svd_finds_a_low_rank() {
    let (mut random, runtime) = (Random::new(4), limited("32MiB").build().unwrap());
    let [left, right] = [3000, 800]
        .map(|len| runtime.persist(&random.normal([len, 3]).unwrap().qr().unwrap().0).unwrap());
    let values = Array::from_ndarray(vec![50.0, 7.0, 0.5]);
    let x = (left * &values).unwrap().matmul(&right.t()).unwrap();
    let Svd { u, s, vt } = x.randomized_svd(3, 1, 0).unwrap();
    assert_near(&runtime, Ok(s.clone()), &values, 1e-9);
    assert_near(&runtime, (u * s).unwrap().matmul(&vt), &x, 1e-9);
}

#[test]
fn least_squares_gives_the_shortest_best_fit() {
    let runtime = roomy();
    let solve = |a: Array2<f64>, b: Vec<f64>| Array::from_ndarray(a).lstsq(&Array::from_ndarray(b));
    let expect = |x: Vec<f64>| Array::from_ndarray(x);
    assert_near(
        &runtime,
        solve(array![[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]], vec![0.0, 0.0, 3.0]),
        &expect(vec![-0.5, 1.5]),
        1e-14,
    );
    assert_near(
        &runtime,
        solve(array![[1.0, 1.0], [2.0, 2.0]], vec![2.0, 4.0]),
        &expect(vec![1.0, 1.0]),
        1e-14,
    );
    assert_near(&runtime, solve(array![[3.0, 4.0]], vec![25.0]), &expect(vec![3.0, 4.0]), 1e-14);
    let mut random = Random::new(5);
    let (a, x) = (random.normal([50_000, 6]).unwrap(), random.normal([6, 2]).unwrap());
    assert_near(&runtime, a.lstsq(&a.matmul(&x).unwrap()), &x, 1e-12);
}

#[test]
fn transforms_match_their_definition() {
    for (runtime, len) in every_runtime("8MiB").iter().zip([1, 16, 101, 90]) {
        let x = Random::new(6).normal([len, 37]).unwrap().rechunk([7, 5]).unwrap();
        let waves = Array::from_fn([len, len], move |at| {
            Complex64::cis(-std::f64::consts::TAU * (at[0] * at[1] % len) as f64 / len as f64)
        });
        let spectrum = waves.unwrap().matmul(&x).unwrap();
        assert_near(runtime, x.fft(0), &spectrum, 1e-12);
        assert_near(runtime, x.rfft(0), &spectrum.slice(s![..=len / 2]).unwrap(), 1e-12);
        assert_near(runtime, spectrum.ifft(0), &x, 1e-12);
        assert_near(runtime, spectrum.irfft(len, 0), &x, 1e-12);
        assert_near(runtime, x.astype(DType::F32).rfft(1).unwrap().irfft(37, 1), &x, 1e-5);
    }
}
