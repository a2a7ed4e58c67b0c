"""Times array operations beside dask.array: `python benches/arrays.py DIR`.

It needs `dask[array]`, GNU time, 4 GB in DIR and 16 GB of memory. Each side persists the same
square matrix, and each case is timed from building its graph to having its result. Dask gets the
best of several chunkings. Tidemill runs with ample memory, and then under 256 MiB, where the matrix
is on disk.
"""

import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np

SIDES = {"1 MB": 354, "4 GB": 22360}
LIMIT_MIB = 256


def laplacian(x: Any) -> Any:
    return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4.0 * x[1:-1, 1:-1]


def stencil(x: Any) -> Any:
    return x.map_overlap(
        laplacian, depth=1, boundary="nearest", trim=False, chunks=x.chunks, meta=x._meta
    ).max()


def rechunk(x: Any) -> Any:
    side = len(x)
    columns = x.rechunk((side, math.ceil(side / (256 if side > 1000 else 4))))
    return columns.map_blocks(
        lambda block: block[-1:] - block[:1], chunks=(1, columns.chunks[1]), meta=x._meta
    ).max()


CASES: dict[str, Callable[[Any], Any]] = {
    "chain": lambda x: (np.sqrt(x * 2.0 + 1.0) * np.exp(-x) - x**2).mean(),
    "variance-0": lambda x: x.var(0).mean(),
    "variance-1": lambda x: x.var(1).mean(),
    "transpose": lambda x: (x + x.T).max(),
    "stencil": stencil,
    "rechunk": rechunk,
    "matmul": lambda x: (x @ x[:, :1000]).max(),
}

Results = dict[str, tuple[float, float]]


def time_dask(path: Path, side: int, cases: list[str]) -> Results:
    best: Results = {}
    for chunks in ("auto", 1000, 2000) if side > 1000 else ("auto", side // 2):
        mapped = da.from_array(np.load(path, mmap_mode="r"), chunks=chunks, name=False)
        x = mapped.map_blocks(np.array).persist()
        for name in cases:
            for _ in range(2 if side > 1000 else 20):
                began = time.perf_counter()
                value = float(CASES[name](x).compute())
                result = (time.perf_counter() - began, value)
                best[name] = min(result, best.get(name, result))
        del x
    return best


def time_tidemill(program: str, path: Path, limit: str, cases: list[str]) -> tuple[Results, int]:
    """The results, and the peak resident memory in MiB."""
    command = ["/usr/bin/time", "--format=%M", program, str(path), limit, *cases]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    rows = [line.split() for line in done.stdout.splitlines()]
    return {name: (float(seconds), float(value)) for name, seconds, value in rows}, int(
        done.stderr
    ) // 1024


def main() -> None:
    folder, cases = Path(sys.argv[1]), sys.argv[2:] or list(CASES)
    build = ["cargo", "bench", "--bench=arrays", "--features=linalg", "--no-run"]
    build += ["--message-format=json"]
    messages = subprocess.run(build, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    program = [found for line in messages if (found := json.loads(line).get("executable"))][-1]
    print("| input | case | Dask | Tidemill | ratio | under 256 MiB | slower by |")
    print("|---|---|---|---|---|---|---|")
    for size, side in SIDES.items():
        path = folder / f"square-{side}.npy"
        if not path.exists():
            np.save(path, np.random.default_rng(1).random((side, side)))
            os.sync()
        ample, _ = time_tidemill(program, path, "16GiB", cases)
        tight, peak = time_tidemill(program, path, f"{LIMIT_MIB}MiB", cases)
        assert peak <= LIMIT_MIB, f"the peak was {peak} MiB"
        for name, (theirs, value) in time_dask(path, side, cases).items():
            (ours, got), (limited, again) = ample[name], tight[name]
            assert math.isclose(got, value) and math.isclose(again, value), name
            speeds = f"{theirs:.3g} s | {ours:.3g} s | {theirs / ours:.1f}"
            print(f"| {size} | {name} | {speeds} | {limited:.3g} s | {limited / ours:.1f} |")
        print(f"{size}: the peak under the limit was {peak} MiB", file=sys.stderr)


main()
