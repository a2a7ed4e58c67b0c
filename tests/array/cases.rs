//! Small cases, each at several chunkings, on every scheduler, with ample and with scarce memory.

use tidemill::Result;
use tidemill::array::ndarray::array;
use tidemill::prelude::*;

use crate::support::*;

/// Checks `operation` on `input` in one chunk, in chunks of 1, 2 and 5, and with empty chunks.
#[track_caller]
fn check(input: impl Into<Values>, operation: impl Fn(&Array) -> Result<Array>, expected: &[f64]) {
    let input = Array::from_ndarray(input);
    let ragged: Vec<_> = input
        .shape()
        .iter()
        .map(|&len| Chunk::Sizes(vec![0, len / 2, 0, len - len / 2, 0]))
        .collect();
    let chunked = [
        input.rechunk(Chunk::Auto),
        input.rechunk(1),
        input.rechunk(2),
        input.rechunk(5),
        input.rechunk(&ragged[..]),
    ];
    for runtime in every_runtime("2MiB") {
        for input in chunked.iter().map(|input| input.as_ref().unwrap()) {
            for input in [input, &runtime.persist(input).unwrap()] {
                let got = runtime.compute(operation(input).unwrap()).unwrap().cast::<f64>();
                let same = |(a, b): (&f64, &f64)| {
                    (a.is_nan() && b.is_nan()) || (a - b).abs() <= 1e-15 * b.abs()
                };
                assert!(
                    got.len() == expected.len() && got.iter().zip(expected).all(same),
                    "{got} from {input}"
                );
            }
        }
    }
}

#[test]
fn slices_at_the_edges() {
    let twelve = || Vec::from_iter(0..12);
    check(twelve(), |x| x.slice(s![0..;-1]), &[0.0]);
    check(twelve(), |x| x.slice(s![-13..-8;-2]), &[]);
    check(twelve(), |x| x.slice(s![8..2]), &[]);
    check(twelve(), |x| x.slice(s![9..=-1]), &[9.0, 10.0, 11.0]);
    check(twelve(), |x| x.slice(s![4..=0;-2]), &[4.0, 2.0, 0.0]);
    check(twelve(), |x| x.slice(s![..;isize::MIN])?.slice(s![..;isize::MAX]), &[11.0]);
}

#[test]
fn a_chunk_of_only_nan_does_not_spoil_a_skipping_reduction() {
    let nan = f64::NAN;
    let rows = || array![[nan, nan, 7.0, 3.0], [9.0, 4.0, nan, nan]];
    check(rows(), |x| x.nanmax(1), &[7.0, 9.0]);
    check(rows(), |x| x.nanargmax(1), &[2.0, 0.0]);
    check(rows(), |x| x.max(1), &[nan, nan]);
    check(rows(), |x| x.argmax(1), &[0.0, 2.0]);
    check(rows(), |x| x.slice(s![..1])?.nanmean(0), &[nan, nan, 7.0, 3.0]);
}

#[test]
fn sums_accumulate_wide() {
    let floats = || [vec![16_777_216f32], vec![1.0; 8]].concat();
    check(floats(), |x| x.sum(..), &[16_777_224.0]);
    check(floats(), |x| x.expand_dims(1)?.broadcast_to([9, 2])?.sum(0), &[16_777_224.0; 2]);
    check(vec![100i8; 3], |x| x.sum(..), &[300.0]);
    check(vec![1i64 << 62; 4], |x| x.mean(..), &[2f64.powi(62)]);
    check(vec![i64::MAX, i64::MAX, i64::MIN, -i64::MAX], |x| x.sum(..), &[-1.0]);

    let mean = Array::ones([40_000_000], DType::F32).unwrap().mean(..).unwrap();
    assert_eq!(roomy().compute(mean).unwrap().item::<f32>().unwrap(), 1.0);
    assert_eq!(Array::zeros([70_000, 70_000], DType::F64).unwrap().size(), 4_900_000_000);
}

#[test]
fn variance_is_stable() {
    check(vec![0.3; 12], |x| x.var(.., 1), &[0.0]);
    check(vec![1e9 + 1.0, 1e9 + 2.0, 1e9 + 3.0, 1e9 + 4.0], |x| x.var(.., 1), &[5.0 / 3.0]);
}

#[test]
fn a_wrong_shape_or_type_is_an_error_when_it_is_written() {
    let x = Array::zeros([3, 4], DType::F32).unwrap();
    assert_mentions(&(&x + x.t()).unwrap_err(), &["[3, 4], [4, 3]", "cannot be broadcast"]);
    assert_mentions(&(&x & &x).unwrap_err(), &["`and` is not defined for f32"]);
    assert_mentions(&x.sum(2).unwrap_err(), &["has no axis 2"]);
    assert_mentions(&x.slice(s![3]).unwrap_err(), &["index 3 is outside axis 0"]);
    assert_mentions(&x.slice(s![..0]).unwrap().min(0).unwrap_err(), &["`min` of no elements"]);
    assert_mentions(&x.rechunk([vec![1, 1], vec![4]]).unwrap_err(), &["do not add up to 3"]);
    assert_mentions(&Array::zeros([1 << 40, 1 << 40], DType::U8).unwrap_err(), &["too large"]);
    assert_eq!(
        x.rechunk([2, -1]).unwrap().to_string(),
        "Array([3, 4] of f32, 48 B, 2 chunks of [2, 4])"
    );
}

#[test]
fn a_long_chain_of_operations_does_not_overflow_the_stack() {
    let chain =
        (0..20_000).fold(Array::arange(0, 4, 1).unwrap(), |x, _| (x + 1).slice(s![..;-1]).unwrap());
    assert_eq!(roomy().compute(chain).unwrap(), vec![20_000, 20_001, 20_002, 20_003].into());
}
