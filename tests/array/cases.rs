//! Small cases, each at several chunkings, on every scheduler, with ample and with scarce memory.

use tidemill::Result;
use tidemill::array::ndarray::{Array2, ArrayView1, array};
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
fn a_marker_is_skipped_in_any_of_many_columns() {
    for marked in [0, 15, 16, 31, 33, 36] {
        let cell = |(row, column)| match (row, column) {
            (1, _) if column == marked => -99.0,
            (_, 20) if row < 2 => [f32::INFINITY, f32::NEG_INFINITY][row],
            _ => [0.0, 1.0, 5.0][row],
        };
        let mut expected = [2.0; 37];
        (expected[20], expected[marked]) = (f64::NAN, 2.5);
        check(Array2::from_shape_fn((3, 37), cell), |x| x.nan_if(-99)?.nanmean(0), &expected);
    }
    check(vec![1, -99], |x| x.nan_if(-99), &[1.0, f64::NAN]);
}

#[test]
fn a_marker_among_wide_integers_spares_its_neighbours() {
    let (low, high) = (i64::MIN as f64, u64::MAX as f64);
    check(vec![i64::MIN + 1, i64::MIN + 2], |x| x.nan_if(i64::MIN + 2), &[low, f64::NAN]);
    check(vec![u64::MAX - 1, u64::MAX], |x| x.nan_if(u64::MAX - 1), &[f64::NAN, high]);
}

#[test]
fn a_mask_that_empties_a_chunk() {
    let positives = |x: &Array| x.mask(&x.greater(0)?);
    let five = || vec![-5, -1, 2, 4, 6];
    check(five(), |x| positives(x)?.min(), &[2.0]);
    check(five(), |x| positives(x)?.max(), &[6.0]);
    check(five(), |x| positives(x)?.std(1), &[2.0]);
    check(five(), |x| positives(x)?.persist()?.std(.., 1), &[2.0]);
    let none = Array::from_ndarray(vec![-1]);
    assert_mentions(
        &positives(&none).unwrap().min().unwrap().compute().unwrap_err(),
        &["`min` of no elements"],
    );
}

#[test]
fn padding_is_as_in_numpy() {
    let pad = |boundary| move |x: &Array| x.pad([(4, 3)], boundary);
    let expect =
        |digits: &str| digits.bytes().map(|digit| f64::from(digit - b'0')).collect::<Vec<_>>();
    check(vec![1, 2, 3], pad(Boundary::Edge), &expect("1111123333"));
    check(vec![1, 2, 3], pad(Boundary::Reflect), &expect("1232123212"));
    check(vec![1, 2, 3], pad(Boundary::Symmetric), &expect("3321123321"));
    check(vec![1, 2, 3], pad(Boundary::Wrap), &expect("3123123123"));
    check(vec![1u8], |x| x.pad([(1, 0)], Boundary::Constant(-0.5)), &[-0.5, 1.0]);
    check(vec![1, 2], |x| x.repeat(2, 0), &expect("1122"));
    check(vec![1, 2, 3], |x| x.compress(&[true, false, true], 0), &expect("13"));
    check(vec![1, 2], |x| Array::stack([x, &(x * 3)], 1), &expect("1326"));
}

#[test]
fn order_holds_at_the_ends_of_each_type() {
    let (inf, nan) = (f64::INFINITY, f64::NAN);
    check(vec![i64::MAX, -1, i64::MIN], |x| x.argsort(0), &[2.0, 1.0, 0.0]);
    check(vec![u64::MAX, 0, u64::MAX], |x| x.median(0), &[u64::MAX as f64]);
    check(vec![true, false, true], |x| x.sort(0), &[0.0, 1.0, 1.0]);
    check(vec![-nan, inf, -inf, 0.0], |x| x.argsort(0), &[2.0, 3.0, 1.0, 0.0]);
    check(vec![1.0, nan, 4.0], |x| x.nanmedian(0), &[2.5]);
    check(vec![1.0, inf, inf, nan], |x| x.nanquantile(0.75, 0)?.equal(inf), &[1.0]);
    check(vec![0.0f32, -0.0, f32::NAN, -f32::NAN], |x| x.unique()?.persist(), &[0.0, nan]);
    check(vec![3i8, -3, 3], |x| x.unique()?.persist(), &[-3.0, 3.0]);
}

#[test]
fn running_totals_and_counts() {
    check(vec![100i8; 3], |x| x.cumsum(0), &[100.0, 200.0, 300.0]);
    check(vec![16_777_216f32, 1.0, 1.0], |x| x.cumsum(0)?.slice(s![-1]), &[16_777_218.0]);
    check(vec![2.0, f64::NAN, 3.0], |x| x.nancumprod(0), &[2.0, 2.0, 6.0]);
    check(vec![0u8, 2, 2], |x| x.bincount(4), &[1.0, 0.0, 2.0, 0.0]);
    let counts = Array::from_ndarray(vec![0u8, 2, 2]).bincount(1000).unwrap();
    assert!(counts.graph().unwrap().tasks().count() < 10, "no task for each bin");
    let fails = |lazy: Result<Array>| roomy().compute(lazy.unwrap()).unwrap_err();
    assert_mentions(
        &fails(Array::from_ndarray(vec![i64::MAX, 1]).cumsum(0)),
        &["`cumsum` is too large"],
    );
    assert_mentions(
        &fails(Array::from_ndarray(vec![0, 4]).bincount(4)),
        &["4 bins, and none for 4"],
    );
}

#[test]
fn random_elements_depend_only_on_the_seed_and_their_place() {
    let mut random = Random::new(3);
    let [x, y] = [(); 2].map(|()| random.normal([300, 400]).unwrap());
    let whole = x.compute().unwrap().cast::<f64>();
    let again = Random::new(3).normal([300, 400]).unwrap().rechunk([7, 11]).unwrap();
    let picked = again.slice(s![5..;3, ..;-2]).unwrap().compute().unwrap().cast::<f64>();
    assert_eq!(picked, whole.slice(tidemill::array::ndarray::s![5..;3, ..;-2]).into_dyn());
    let mean = |lazy: Result<Array>| {
        lazy.unwrap().mean(..).unwrap().compute().unwrap().item::<f64>().unwrap()
    };
    assert!(mean(&x * &y).abs() < 0.01 && mean(&x * x.roll(1, 1)).abs() < 0.01);
    assert!((mean(x.pow(2)) - 1.0).abs() < 0.02 && (mean(x.pow(4)) - 3.0).abs() < 0.1);
    let dice =
        (random.integers(-2..4, [60_000]).unwrap() + 2).bincount(6).unwrap().compute().unwrap();
    assert!(dice.cast::<i64>().iter().all(|count| (9_600..10_400).contains(count)), "{dice}");
}

#[test]
fn functions_of_elements_and_of_blocks() {
    let table = Array::from_fn([2, 3], |at| (10 * at[0] + at[1]) as u8).unwrap();
    assert_eq!(table.t().compute().unwrap(), array![[0u8, 10], [1, 11], [2, 12]].into());
    check(
        vec![1, 2, 3],
        |x| x.zip_map(&x.sum(0)?, |x: i64, all: f32| 2 * x == all as i64),
        &[0.0, 0.0, 1.0],
    );
    check(vec![1, 2, 3], |x| x.map_blocks(|block: ArrayView1<f32>| &block * 0.5), &[0.5, 1.0, 1.5]);
    let x = Array::arange(0, 5, 1).unwrap().rechunk(2).unwrap();
    let sums = Array::map_blocks_of(&[&x, &(&x * 10)], 1, |start, blocks: &[ArrayView1<i32>]| {
        array![100 * start[0] as i32 + blocks[1].sum()]
    });
    assert_eq!(sums.unwrap().compute().unwrap(), vec![10, 250, 440].into());
    let shrunk = x.map_blocks(|_: ArrayView1<i32>| array![0, 0, 0]).unwrap().compute();
    assert_mentions(&shrunk.unwrap_err(), &["returned shape [3] for a chunk of"]);
    assert_mentions(
        &table.map_blocks(|block: ArrayView1<u8>| block.to_owned()).unwrap_err(),
        &["takes 1 axes"],
    );
}

#[test]
fn arrays_from_and_to_delayed_values() {
    let row =
        delayed(
            |at: i32| if at < 2 { array![[at, at + 10]] } else { panic!("row {at} is not wanted") },
        );
    let x = Array::from_delayed_chunks(
        (0..3).map(|at| row.call((at,))).collect(),
        [3, 2],
        [1, -1],
        DType::I32,
    )
    .unwrap();
    assert_eq!(x.slice(s![..2]).unwrap().sum(0).unwrap().compute().unwrap(), vec![1i64, 21].into());
    let back = Array::from_delayed(&(&x + 1).to_delayed().unwrap()[1], [1, 2], DType::I32).unwrap();
    assert_eq!(back.compute().unwrap(), array![[2, 12]].into());
    let wrong = Array::from_delayed(&row.call((0,)), [2], DType::F64).unwrap().compute();
    assert_mentions(&wrong.unwrap_err(), &["[1, 2] of i32", "declared as [2] of f64"]);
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
