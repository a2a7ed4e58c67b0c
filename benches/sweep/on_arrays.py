"""Array operations on matrices in memory, by NumPy and by dask.array."""

from collections.abc import Callable, Iterator
from typing import Any

import dask.array as da
import numpy as np
import zarr
from timing import Job

# Dask would hand these to NumPy, or has no exact form of them.
ONLY_NUMPY = {"quantile-all", "sort-first", "sort-last", "sort-flat", "argsort", "svd"}
ONLY_NUMPY |= {"sum-short-lanes", "rfft-first", "read-npy", "read-zarr"}


def write(is_large: bool) -> None:
    noise, shape = np.random.default_rng(1), (6000, 4000) if is_large else (120, 100)
    np.save("x.npy", noise.random(shape))
    np.save("y.npy", noise.random(shape))
    np.save("n.npy", noise.integers(1000, size=shape))
    zarr.create_array("x.zarr", data=np.load("x.npy"), chunks=(500, 500), overwrite=True)


def topk(x: Any, axis: int) -> Any:
    if isinstance(x, da.Array):
        return x.topk(5, axis)
    return np.sort(np.partition(x, -5, axis).take(range(-5, 0), axis), axis)


def cases(x: Any, y: Any, n: Any) -> dict[str, Callable[[], Any]]:
    return {
        "add": lambda: x + y,
        "scale": lambda: x * 2.0 + 1.0,
        "broadcast": lambda: abs(x - x.mean(0)),
        "sqrt": lambda: np.sqrt(x),
        "exp": lambda: np.exp(x),
        "log": lambda: np.log(x),
        "sin": lambda: np.sin(x),
        "tanh": lambda: np.tanh(x),
        "pow": lambda: x**1.7,
        "greater": lambda: x > y,
        "where": lambda: np.where(x > 0.5, x, y),
        "clip": lambda: np.clip(x, 0.2, 0.8),
        "astype": lambda: x.astype("f4"),
        "remainder": lambda: n % 7,
        "sum": lambda: x.sum(),
        "sum-first": lambda: x.sum(0),
        "sum-last": lambda: x.sum(1),
        "sum-short-lanes": lambda: x.reshape(-1, 4).sum(1),
        "sum-tiny-chunks": lambda: x.sum(),
        "sum-integers": lambda: n.sum(),
        "nanmean": lambda: np.nanmean(x, 0),
        "std": lambda: x.std(1),
        "max": lambda: x.max(0),
        "argmax-first": lambda: x.argmax(0),
        "argmax-last": lambda: x.argmax(1),
        "any": lambda: (x > 2).any(0),
        "median-first": lambda: np.median(x, 0),
        "median-last": lambda: np.median(x, 1),
        "quantile-all": lambda: np.quantile(x, 0.9),
        "cumsum-first": lambda: x.cumsum(0),
        "cumsum-last": lambda: x.cumsum(1),
        "cumsum-flat": lambda: x.ravel().cumsum(0),
        "diff": lambda: np.diff(x, axis=1),
        "sort-first": lambda: np.sort(x, 0),
        "sort-last": lambda: np.sort(x, 1),
        "sort-flat": lambda: np.sort(x.ravel()),
        "argsort": lambda: np.argsort(x, 1, kind="stable"),
        "topk-first": lambda: topk(x, 0),
        "topk-last": lambda: topk(x, 1),
        "histogram": lambda: np.histogram(x, 100, (0, 1))[0],
        "bincount": lambda: np.bincount(n.ravel(), minlength=1000),
        "slice": lambda: x[::2, ::3].copy(),
        "take-rows": lambda: x[np.arange(len(x)) * 7 % len(x)],
        "take-columns": lambda: np.take(x, np.arange(x.shape[1]) * 7 % x.shape[1], 1),
        "transpose": lambda: x.T.copy(),
        "concatenate": lambda: np.concatenate([x, y], 1),
        "stack": lambda: np.stack([x, y], 2),
        "pad": lambda: np.pad(x, 2, "edge"),
        "roll": lambda: np.roll(x, 3, 1),
        "repeat": lambda: np.repeat(x, 2, 1),
        "coarsen": lambda: x.reshape(len(x) // 4, 4, -1, 4).mean((1, 3)),
        "matmul": lambda: x.T @ y[:, :100],
        "svd": lambda: np.linalg.svd(x[:, :100], compute_uv=False),
        "rfft-first": lambda: abs(np.fft.rfft(x, axis=0)),
        "rfft-last": lambda: abs(np.fft.rfft(x, axis=1)),
        "read-npy": lambda: np.load("x.npy"),
        "read-zarr": lambda: zarr.open_array("x.zarr")[:],
        "mask": lambda: x[x > 0.5],
        "unique": lambda: np.unique(n),
    }


def computing(build: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: build().compute()


def jobs() -> Iterator[Job]:
    held = [np.load(f"{name}.npy") for name in "xyn"]
    lazy = cases(*(da.from_array(each, chunks=(1500, -1)).persist() for each in held))
    for name, run in cases(*held).items():
        yield name, "NumPy", run
        if name not in ONLY_NUMPY:
            yield name, "Dask", computing(lazy[name])


def total(result: Any) -> float:
    return float(np.nansum(result, dtype=np.float64))
