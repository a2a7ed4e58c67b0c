//! Functions along the rows give what a loop gives, row for row, however the rows are cut.

use std::sync::Arc;

use fastrand::Rng;
use tidemill::frame::Expr;
use tidemill::frame::arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch};
use tidemill::prelude::*;

use crate::support::every_runtime;

type Values = Vec<Option<f64>>;

fn sum_of(values: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    values.flatten().reduce(|a, b| a + b)
}

fn cases(k: &[Option<i64>], x: &[Option<f64>], reach: usize) -> Vec<(Expr, Values)> {
    let each = |value: &dyn Fn(usize) -> Option<f64>| Values::from_iter((0..x.len()).map(value));
    let group = |at: usize| (0..x.len()).filter(move |&other| k[other] == k[at]);
    let frame = |at: usize| x[(at + 1).saturating_sub(reach)..=at].iter().copied();
    let rolling = || col("x").rolling(reach as u64).min_periods(1);
    let total = sum_of(x.iter().copied());
    vec![
        (col("x").shift(reach as i64), each(&|at| x[at.checked_sub(reach)?])),
        (col("x").shift(-(reach as i64)), each(&|at| *x.get(at + reach)?)),
        (rolling().sum(), each(&|at| sum_of(frame(at)))),
        (rolling().max(), each(&|at| frame(at).flatten().reduce(f64::max))),
        (rolling().min(), each(&|at| frame(at).flatten().reduce(f64::min))),
        (col("x").cum_sum(), each(&|at| x[at].and(sum_of(x[..=at].iter().copied())))),
        (col("x").fill_forward(), each(&|at| x[..=at].iter().rev().find_map(|x| *x))),
        (col("x") - sum("x"), each(&|at| Some(x[at]? - total?))),
        (sum("x").over(["k"]), each(&|at| sum_of(group(at).map(|other| x[other])))),
        (
            col("x").cum_sum().over(["k"]),
            each(&|at| x[at].and(sum_of(group(at).filter(|&own| own <= at).map(|own| x[own])))),
        ),
    ]
}

#[test]
fn any_two_together_give_what_loops_give() {
    for runtime in every_runtime("16MiB") {
        for seed in 0..25 {
            let mut rng = Rng::with_seed(seed);
            let rows = [1, 7, 200, 900][rng.usize(..4)];
            let mut column = |values: std::ops::Range<i64>| {
                Vec::from_iter(
                    (0..rows).map(|_| (rng.u8(..4) > 0).then(|| rng.i64(values.clone()))),
                )
            };
            let (k, x) = (column(0..4), column(-99..99));
            let x = Values::from_iter(x.iter().map(|x| x.map(|x| x as f64 / 4.0)));
            let columns: [(_, ArrayRef, _); 2] = [
                ("k", Arc::new(Int64Array::from(k.clone())), true),
                ("x", Arc::new(Float64Array::from(x.clone())), true),
            ];
            let all = RecordBatch::try_from_iter_with_nullable(columns).unwrap();
            let mut cuts =
                Vec::from_iter((0..rng.usize(..9)).map(|_| rng.usize(..=rows)).chain([0, rows]));
            cuts.sort_unstable();
            let batches = cuts.windows(2).map(|cut| all.slice(cut[0], cut[1] - cut[0]));
            let frame = DataFrame::from_batches(batches).unwrap();
            let cases = cases(&k, &x, [1, 2, 5, 40, 1000][rng.usize(..5)]);
            for (first, a) in cases.iter().enumerate() {
                let b = &cases[rng.usize(..cases.len())];
                let both = [a.0.clone().alias("a"), b.0.clone().alias("b")];
                let got = runtime.compute(frame.select(both).unwrap()).unwrap();
                let got: (Values, Values) =
                    got.rows::<(Option<f64>, Option<f64>)>().unwrap().into_iter().unzip();
                assert_eq!((&got.0, &got.1), (&a.1, &b.1), "seed {seed}, case {first}");
            }
        }
    }
}
