"""Operations on the lines of a text file, by plain Python and by dask.bag."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import dask.bag as db
import numpy as np
from timing import Job


def write(is_large: bool) -> None:
    numbers = np.random.default_rng(1).integers(500_000, size=2_000_000 if is_large else 1000)
    Path("lines.txt").write_text("".join(f"item {number} of them\n" for number in numbers))


def grouped(lines: list[str]) -> int:
    groups = defaultdict(list)
    for line in lines:
        groups[len(line)].append(line)
    return len(groups)


def squares(lines: list[str]) -> int:
    return sum(n * n for n in Counter(word for line in lines for word in line.split()).values())


PLAIN: dict[str, Callable[[list[str]], Any]] = {
    "count": len,
    "filter": lambda lines: sum("77" in line for line in lines),
    "sum": lambda lines: sum(map(len, lines)),
    "flat-map": lambda lines: sum(len(line.split()) for line in lines),
    "distinct": lambda lines: len(set(lines)),
    "frequencies": squares,
    "group-by": grouped,
    "join": lambda lines: sum(map(set(range(20)).__contains__, map(len, lines))),
    "top-k": lambda lines: heapq.nlargest(10, lines, len),
    "sort": sorted,
}
DASK: dict[str, Callable[[Any], Any]] = {
    "count": lambda lines: lines.count(),
    "filter": lambda lines: lines.filter(lambda line: "77" in line).count(),
    "sum": lambda lines: lines.map(len).sum(),
    "flat-map": lambda lines: lines.map(str.split).flatten().count(),
    "distinct": lambda lines: lines.distinct().count(),
    "join": lambda lines: lines.join(range(20), len, int).count(),
    "top-k": lambda lines: lines.topk(10, len),
}


def jobs() -> Iterator[Job]:
    def plainly(name: str) -> Any:
        return PLAIN[name](Path("lines.txt").read_text().splitlines())

    def lazily(name: str) -> Any:
        lines = db.read_text("lines.txt", blocksize="20MB").map(str.rstrip)
        return DASK[name](lines).compute(scheduler="threads")

    yield from ((name, "Python", partial(plainly, name)) for name in PLAIN)
    yield from ((name, "Dask", partial(lazily, name)) for name in DASK)


def total(result: Any) -> float:
    return float(sum(map(len, result)) if isinstance(result, list) else result)
