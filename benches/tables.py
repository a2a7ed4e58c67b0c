"""Tables larger than memory, through the `tidemill` command: `tables.py DIR [CASE ...]`.

It writes its inputs to DIR once (10 GB), checks every answer against NumPy's, and prints each run's
time and its peak memory as the kernel counted it.
The cases are `joins`, `sweep`, `growth` and `shapes`.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

COMMAND = Path(__file__).parent.parent / "target/release/tidemill"
ROWS = 48_000_000  # of 64 bytes each
PRIME = 1_000_003

JOIN = """select count(*), sum(a.v % 1000 + b.v % 1000), sum(length(a.s) + length(b.s)),
    max(a.x + b.x) < 2 from a join b on a.k = b.k"""
GROUP = """select count(*), sum(n * n), sum(most % 1000), sum(length(s))
    from (select s, count(*) n, max(v) most from a group by s)"""
SORT = "select * from a order by v"


def noise(keys: Any) -> Any:
    """A large number for each key, and a different one for each."""
    return (keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) & np.uint64(2**63 - 1)).astype(
        np.int64
    )


def keys(rows: int, kind: str) -> Iterator[Any]:
    """Each of 0..rows once, in a scattered order. `hot` has 0 in place of the odd ones."""
    for start in range(0, rows, 1_000_000):
        own = (
            np.arange(start, min(rows, start + 1_000_000))
            * (7_919 if kind == "other" else PRIME)
            % rows
        )
        yield np.where(own % 2 == 1, 0, own) if kind == "hot" else own


def table(folder: Path, rows: int, kind: str) -> Path:
    def batch(k: Any) -> Any:
        text = np.stack([noise(k), noise(k + 1), noise(k + 2)], axis=1).view(np.uint8) % 26 + 97
        strings = pa.array(text.view("S24").ravel()).cast(pa.string())
        return pa.table(
            {"k": noise(k) ^ 12345, "v": noise(k), "x": noise(k) / 2.0**64, "s": strings}
        )

    return written(folder / f"{kind}-{rows}.parquet", lambda: map(batch, keys(rows, kind)))


def written(path: Path, groups: Callable[[], Iterator[Any]]) -> Path:
    if not path.exists():
        draft, writer = path.with_suffix(".part"), None
        for group in groups():
            writer = writer or pq.ParquetWriter(draft, group.schema)
            writer.write_table(group, row_group_size=len(group))
        assert writer
        writer.close()
        draft.rename(path)
    return path


def run(name: str, query: str, tables: dict[str, Path], limit_mib: int, out: Path) -> None:
    for path in tables.values():
        subprocess.run(["cat", path], stdout=subprocess.DEVNULL, check=True)
    options = [f"--memory-limit={limit_mib}MiB", f"--out={out}", "--overwrite"]
    command = [
        str(COMMAND),
        "sql",
        query,
        *options,
        *(f"--table={key}={path}" for key, path in tables.items()),
    ]
    began = time.perf_counter()
    done = subprocess.run(
        ["/usr/bin/time", "-f", "%U %M", "timeout", "600", *command],
        stderr=subprocess.PIPE,
        text=True,
    )
    seconds, (user, peak_kib) = time.perf_counter() - began, done.stderr.split()[-2:]
    peak = int(peak_kib) / 1024
    print(
        f"{name:32} {seconds:7.2f} s, {user:>6} s of user time, {peak:5.0f} of {limit_mib} MiB",
        flush=True,
    )
    if done.returncode or peak > limit_mib:
        sys.exit(done.stderr)


def answer(
    name: str, query: str, tables: dict[str, Path], limit_mib: int, expected: list[Any]
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out.csv")
        run(name, query, tables, limit_mib, out)
        found = list(csv.reader(out.read_text().splitlines()))[1]
    assert found == [str(value) for value in expected], (found, expected)


def residues(rows: int, kind: str) -> int:
    return sum(int((noise(k) % 1000).sum()) for k in keys(rows, kind))


def join(folder: Path, rows: int, kind: str, limit_mib: int, mirrored: bool = False) -> None:
    sides = [table(folder, rows, kind), table(folder, rows, "other")]
    tables = dict(zip("ba" if mirrored else "ab", sides, strict=True))
    name = f"join {rows:,} {kind}" + (" on the right" if mirrored else "")
    answer(name, JOIN, tables, limit_mib, [rows, 2 * residues(rows, kind), 48 * rows, "true"])


def group(folder: Path, rows: int, limit_mib: int) -> None:
    expected = [rows, rows, residues(rows, "even"), 24 * rows]
    answer(f"group {rows:,}", GROUP, {"a": table(folder, rows, "even")}, limit_mib, expected)


def sort(folder: Path, rows: int, limit_mib: int) -> None:
    out = folder / "out.parquet"
    run(f"sort {rows:,}", SORT, {"a": table(folder, rows, "even")}, limit_mib, out)
    found = pq.read_table(out, columns=["v", "k"])
    assert np.array_equal(found["v"], np.sort(noise(np.arange(rows))))
    assert np.array_equal(found["k"], found["v"].to_numpy() ^ 12345)
    out.unlink()


def all_three(folder: Path, rows: int, limit_mib: int) -> None:
    sort(folder, rows, limit_mib)
    group(folder, rows, limit_mib)
    join(folder, rows, "even", limit_mib)


def shapes(folder: Path) -> None:
    """Each file is copied, and the copy is compared with it."""

    def columns(count: int, rows: int) -> Any:
        return pa.table({f"c{at}": noise(np.arange(rows) + at) for at in range(count)})

    def strings() -> Iterator[Any]:
        yield pa.table(
            {"c0": pa.array((f"{row:07} " * 25_000 for row in range(4_000)), pa.large_string())}
        )

    makers: dict[str, Callable[[], Iterator[Any]]] = {
        "one row group of 1 GB": lambda: iter([columns(4, 32_000_000)]),
        "1,500 columns": lambda: iter([columns(1_500, 80_000)]),
        "2,000 row groups of 300 columns": lambda: iter([columns(300, 100)] * 2_000),
        "strings of 200 kB": strings,
    }
    for at, (name, groups) in enumerate(makers.items()):
        path, out = written(folder / f"shape-{at}.parquet", groups), folder / "out.parquet"
        for limit_mib in (128, 512):
            run(name, "select * from a", {"a": path}, limit_mib, out)
            original = pq.read_table(path)
            assert pq.read_table(out).cast(original.schema).equals(original)
        out.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=["joins", "sweep", "growth", "shapes"])
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if "joins" in args.cases:
        for kind, mirrored in (("even", False), ("hot", False), ("hot", True)):
            join(args.folder, ROWS, kind, 512, mirrored)
    if "sweep" in args.cases:
        for limit_mib in (128, 256, 512, 1024, 2048):
            all_three(args.folder, ROWS, limit_mib)
    if "growth" in args.cases:
        for rows in (ROWS // 10, ROWS // 3, ROWS):
            all_three(args.folder, rows, 256)
    if "shapes" in args.cases:
        shapes(args.folder)


if __name__ == "__main__":
    main()
