//! The cases of `on_arrays.py`.

use std::path::Path;

use tidemill::Result;
use tidemill::prelude::*;

use crate::{Case, Sweep};

pub fn sum(values: Values) -> Result<f64> {
    Ok(values.cast::<f64>().iter().filter(|value| !value.is_nan()).sum())
}

pub fn run(sweep: &Sweep, dir: &Path) -> Result<()> {
    let load = |name| sweep.runtime.persist(&Array::from_npy(dir.join(name))?);
    let (x, y, n) = (&load("x.npy")?, load("y.npy")?, load("n.npy")?);
    let (rows, columns) = (x.shape()[0], x.shape()[1]);
    let cases: &[Case<Array>] = &[
        ("add", &|| x + &y),
        ("scale", &|| Ok(x * 2.0 + 1.0)),
        ("broadcast", &|| Ok((x - x.mean(0)?)?.abs())),
        ("sqrt", &|| Ok(x.sqrt())),
        ("exp", &|| Ok(x.exp())),
        ("log", &|| Ok(x.log())),
        ("sin", &|| Ok(x.sin())),
        ("tanh", &|| Ok(x.tanh())),
        ("pow", &|| x.pow(1.7)),
        ("greater", &|| x.greater(&y)),
        ("where", &|| x.greater(0.5)?.r#where(x, &y)),
        ("clip", &|| x.clip(0.2, 0.8)),
        ("astype", &|| Ok(x.astype(DType::F32))),
        ("remainder", &|| &n % 7),
        ("sum", &|| x.sum(..)),
        ("sum-first", &|| x.sum(0)),
        ("sum-last", &|| x.sum(1)),
        ("sum-short-lanes", &|| x.reshape([-1, 4])?.sum(1)),
        ("sum-tiny-chunks", &|| x.rechunk([50, 50])?.sum(..)),
        ("sum-integers", &|| n.sum(..)),
        ("nanmean", &|| x.nanmean(0)),
        ("std", &|| x.std(1, 0)),
        ("max", &|| x.max(0)),
        ("argmax-first", &|| x.argmax(0)),
        ("argmax-last", &|| x.argmax(1)),
        ("any", &|| x.greater(2)?.any(0)),
        ("median-first", &|| x.median(0)),
        ("median-last", &|| x.median(1)),
        ("quantile-all", &|| x.quantile(0.9, ..)),
        ("cumsum-first", &|| x.cumsum(0)),
        ("cumsum-last", &|| x.cumsum(1)),
        ("cumsum-flat", &|| x.ravel().cumsum(0)),
        ("diff", &|| x.diff(1, 1)),
        ("sort-first", &|| x.sort(0)),
        ("sort-last", &|| x.sort(1)),
        ("sort-flat", &|| x.ravel().sort(0)),
        ("argsort", &|| x.argsort(1)),
        ("topk-first", &|| x.topk(5, 0)),
        ("topk-last", &|| x.topk(5, 1)),
        ("histogram", &|| x.histogram((0..=100).map(|at| f64::from(at) / 100.0))),
        ("bincount", &|| n.ravel().bincount(1000)),
        ("slice", &|| x.slice(s![..;2, ..;3])),
        ("take-rows", &|| x.take((0..rows).map(|at| at * 7 % rows), 0)),
        ("take-columns", &|| x.take((0..columns).map(|at| at * 7 % columns), 1)),
        ("transpose", &|| Ok(x.t())),
        ("concatenate", &|| Array::concatenate([x, &y], 1)),
        ("stack", &|| Array::stack([x, &y], 2)),
        ("pad", &|| x.pad([(2, 2), (2, 2)], Boundary::Edge)),
        ("roll", &|| x.roll(3, 1)),
        ("repeat", &|| x.repeat(2, 1)),
        ("coarsen", &|| x.coarsen(Statistic::Mean, [4, 4], false)),
        ("matmul", &|| x.t().matmul(&y.slice(s![.., ..100])?)),
        ("svd", &|| Ok(x.slice(s![.., ..100])?.svd()?.s)),
        ("rfft-first", &|| Ok(x.rfft(0)?.abs())),
        ("rfft-last", &|| Ok(x.rfft(1)?.abs())),
        ("read-npy", &|| Array::from_npy(dir.join("x.npy"))),
        ("read-zarr", &|| Array::from_zarr(dir.join("x.zarr"))),
    ];
    sweep.time(cases, sum)?;
    sweep.time(&[("mask", &|| x.mask(&x.greater(0.5)?)), ("unique", &|| n.unique())], sum)
}
