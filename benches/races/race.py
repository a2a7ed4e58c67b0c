"""Race Tidemill against its peers on the same input, and check that the answers agree.

Usage: race.py DATA_DIR [WORKLOAD...] [--build target/release] [--runs 3] [--peers a,b]
               [--unlimited-peers] [--need RATIO] [--scheduler NAME | --cluster]

Tidemill is timed as a whole process; a peer without its imports and cluster start-up.
The ratio is the fastest finishing peer's median over Tidemill's, whatever memory that peer took.
With --cluster both sides join one running Dask cluster of two workers, on loopback.
Exits 1 on a wrong answer, a broken memory limit, or a ratio under --need.
"""

import argparse
import contextlib
import glob
import itertools
import json
import os
import select
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import xarray as xr

from peers import MEAN_FORMS, query, tables

RUNAWAY_MIB = 16_384
TIMEOUT_S = 300


@dataclass(frozen=True)
class Workload:
    suffix: str
    peers: tuple[str, ...]  # the first gives the expected answer, without a limit if it does not race
    limit_mib: int | None = None
    ties: str | None = None  # the falling column whose equal values may come in any order


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mib: float
    failure: str | None


GRIDDED = ("xarray", "xarray-cluster", "cdo")
TABULAR = ("duckdb", "polars", "datafusion")
WORKLOADS = {
    **{name: Workload(".npy", GRIDDED) for name in (*MEAN_FORMS, "wind")},
    "monthly": Workload(".csv", GRIDDED),
    "taxi": Workload(".csv", (*TABULAR, "dask", "dask-cluster")),
    "beer": Workload(".csv", (*TABULAR, "dask", "dask-cluster")),
    "events": Workload(".csv", ("duckdb", "polars", "dask")),
    "tasks": Workload(".csv", ("dask",)),
    "quantile": Workload(".npy", ("xarray", "xarray-cluster"), 512),
    "anomaly": Workload(".zarr", GRIDDED, 512),
    "sort": Workload(".parquet", TABULAR, 512),
    "groups": Workload(".csv", TABULAR, 512),
    **{f"tpch-{n}": Workload(".csv", TABULAR, 1024, "value" if n == 11 else None) for n in range(1, 23)},
}


def tidemill(work: str, build: Path, data: Path, out: Path) -> list[str]:
    """The command line that each example, or the `tidemill` command, must accept."""
    era5 = data / "era5"
    t2m = era5 / (f"t2m-{work[5:]}.nc" if work in MEAN_FORMS else "t2m-cdo.nc")
    examples: dict[str, list[object]] = {
        **{form: ["era5_mean", t2m, "--var", "var167"] for form in MEAN_FORMS},
        "monthly": ["era5_monthly", f"{era5}/surface/*.nc", "--var", "var167"],
        "wind": ["wind_speed", f"{era5}/surface/var16[56].nc", "--u", "var165", "--v", "var166"],
        "quantile": ["era5_quantile", t2m, "--var", "var167", "--q", "0.95"],
        "anomaly": ["era5_anomaly", t2m, "--var", "var167", "--compression", "none"],
        "taxi": ["taxi", *tables("taxi", data).values()],
        "beer": ["beer", *tables("beer", data).values(), "--style", "American IPA"],
        "events": ["events", *tables("events", data).values()],
        "tasks": ["task_tree", "--leaves", 2**16],
    }
    if work in examples:
        name, *words = examples[work]
        command = [build / "examples" / str(name), *words]
    else:
        command = [build / "tidemill", "sql", query(work, data)]
        command += [f"--table={name}={path}" for name, path in tables(work, data).items()]
    if limit := WORKLOADS[work].limit_mib:
        command += ["--memory-limit", f"{limit}MiB"]
    return [str(word) for word in (*command, "--out", out)]


def status_mib(pid: int, field: str) -> float:
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024
    return 0.0


def resident_mib(root: psutil.Process, whole_tree: bool) -> float:
    """One process's high-water mark, or the present sum over its tree if that is more."""
    tree = []
    with contextlib.suppress(psutil.Error):
        tree = [root, *root.children(recursive=True)] if whole_tree else []
    return max(status_mib(root.pid, "VmHWM"), sum(status_mib(p.pid, "VmRSS") for p in tree))


def measure(command: list[str], out: Path) -> Run:
    shutil.rmtree(out.parent, ignore_errors=True)
    out.parent.mkdir(parents=True)
    os.sync()
    log = out.parent / "log"
    with log.open("w") as sink:
        start = time.perf_counter()
        child = subprocess.Popen(command, stdout=sink, stderr=sink, start_new_session=True)
        root, peak, failure = psutil.Process(child.pid), 0.0, None
        ended = os.pidfd_open(child.pid)
        for tick in itertools.count():
            if select.select([ended], [], [], 0.01)[0]:
                break
            peak = max(peak, resident_mib(root, whole_tree=tick % 20 == 19))
            if peak > RUNAWAY_MIB or time.perf_counter() - start > TIMEOUT_S:
                failure = "stopped: memory" if peak > RUNAWAY_MIB else "stopped: time"
                os.killpg(child.pid, signal.SIGKILL)
                break
        seconds = time.perf_counter() - start
        os.close(ended)
        child.wait()
    lines = log.read_text(errors="replace").splitlines()
    if child.returncode:
        failure = failure or f"failed: {lines[-1][:110] if lines else child.returncode}"
    elif command[0] == sys.executable:
        seconds = next(float(line.split()[1]) for line in lines if line.startswith("seconds "))
    return Run(seconds, peak, failure)


def same_answer(got: Path, want: Path, ties: str | None) -> bool:
    if got.suffix == ".npy":
        a, b = np.load(got), np.load(want)
        return a.shape == b.shape and np.allclose(a, b, rtol=2e-5)
    if got.suffix == ".zarr":
        x, y = (xr.open_zarr(path, consolidated=False).var167 for path in (got, want))
        return x.shape == y.shape and np.array_equal(x.time, y.time) and bool((abs(x - y) < 5e-3).all())
    if got.suffix == ".parquet":
        digest = "select count(*), sum(hash(total_amount, trip_distance, tpep_dropoff_datetime::timestamp)) from '{}'"
        if not pa.types.is_timestamp(duckdb.read_parquet(str(got)).limit(0).to_arrow_table().schema[2].type):
            return False
        keys = pq.read_table(got, columns=["total_amount"])[0].to_numpy()
        same_rows = duckdb.sql(digest.format(got)).fetchall() == duckdb.sql(digest.format(want)).fetchall()
        return same_rows and bool((np.diff(keys) >= 0).all())
    left, right = pd.read_csv(got), pd.read_csv(want)
    if ties and left[ties].is_monotonic_decreasing:
        left, right = (rows.sort_values(list(rows.columns), ignore_index=True) for rows in (left, right))
    return left.shape == right.shape and all(same_column(left[a], right[b]) for a, b in zip(left, right, strict=True))


def same_column(got: pd.Series, want: pd.Series) -> bool:
    if want.dtype.kind == "f" and got.dtype.kind in "fi":
        return np.allclose(got, want, rtol=2e-6, atol=2e-6, equal_nan=True)
    return bool(((got == want) | (got.isna() & want.isna())).all())


def warm_inputs(words: list[str]) -> None:
    """Put the files that a command names in the page cache, so that no one runs first and cold."""
    paths = [path for word in words for path in glob.glob(word.split("=")[-1]) if os.path.isfile(path)]
    for _ in range(2 if paths else 0):
        subprocess.run(["cat", *paths], stdout=subprocess.DEVNULL, check=True)


def race(work: str, args: argparse.Namespace, scratch: Path) -> tuple[bool, str]:
    load = WORKLOADS[work]
    names = [peer for peer in load.peers if not args.peers or peer in args.peers.split(",")]
    names = [peer for peer in names if peer.endswith("-cluster") or not args.cluster]
    outs = {name: scratch / name / f"out{load.suffix}" for name in (*load.peers, "tidemill")}
    script = Path(__file__).with_name("peers.py")
    limit = [str(load.limit_mib)] if load.limit_mib and not args.unlimited_peers else []
    names = [peer for peer in names if peer != "cdo" or shutil.which("cdo")]
    commands = {n: [sys.executable, str(script), work, n, str(args.data), str(outs[n]), *limit] for n in names}
    ours = [*tidemill(work, args.build, args.data, outs["tidemill"]), "--scheduler", args.scheduler]
    ours += ["--shared-dir", str(scratch)]
    if Path(ours[0]).exists():
        commands["tidemill"] = ours
    warm_inputs(ours[1:])
    runs: dict[str, list[Run]] = {name: [] for name in commands}
    for _ in range(args.runs):
        for name, command in commands.items():
            if not any(run.failure for run in runs[name]):
                runs[name].append(measure(command, outs[name]))

    medians, peaks = {}, {name: max(run.peak_mib for run in done) for name, done in runs.items()}
    for name, done in runs.items():
        if not done[-1].failure:
            medians[name] = statistics.median(run.seconds for run in done)
        result = done[-1].failure or f"{medians[name]:8.3f} s"
        print(f"{work:12} {name:15} {peaks[name]:7.0f} MiB  {result}", flush=True)

    finished = [name for name in names if name in medians]
    if "tidemill" not in medians or not finished:
        return False, f"{work}: no result"
    judge = load.peers[0]
    if judge not in finished:
        words = [sys.executable, str(script), work, judge, str(args.data), str(outs[judge])]
        if failure := measure(words, outs[judge]).failure:
            return False, f"{work}: no answer to compare with, since {judge} {failure}"
    if not same_answer(outs["tidemill"], outs[judge], load.ties):
        return False, f"{work}: WRONG ANSWER"
    if load.limit_mib and peaks["tidemill"] > load.limit_mib:
        return False, f"{work}: {peaks['tidemill']:.0f} MiB over its limit"
    best = min(finished, key=medians.__getitem__)
    ratio = medians[best] / medians["tidemill"]
    return ratio >= args.need, f"{work}: {ratio:.2f}x {best}"


@contextlib.contextmanager
def cluster() -> Iterator[str]:
    """Gives the address of a stock scheduler with two workers of one thread."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        file, log = Path(folder, "scheduler.json"), Path(folder, "log")
        place = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", str(file)]
        for role in [["scheduler", "--port", "0"], *2 * [["worker", "--nthreads", "1", "--no-nanny"]]]:
            with log.open("a") as sink:
                process = subprocess.Popen([sys.executable, "-m", "dask", *role, *place], stderr=sink)
            running.enter_context(process)
            running.callback(process.terminate)
        while log.read_text().count("Registered to:") < 2:
            time.sleep(0.1)
        yield json.loads(file.read_text())["address"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--build", type=Path, default=Path("target/release"))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peers", default="")
    parser.add_argument("--unlimited-peers", action="store_true")
    parser.add_argument("--need", type=float, default=0.0)
    parser.add_argument("--scheduler", default="threads")
    parser.add_argument("--cluster", action="store_true")
    args = parser.parse_intermixed_args()
    args.data, verdicts = args.data.absolute(), []
    with contextlib.ExitStack() as running:
        if args.cluster:
            args.scheduler = os.environ["RACE_CLUSTER"] = running.enter_context(cluster())
            os.environ["TIDEMILL_PYTHON"] = sys.executable
        for work in args.workloads or WORKLOADS:
            with tempfile.TemporaryDirectory() as scratch:
                verdicts.append(race(work, args, Path(scratch)))
    print("; ".join(text for _, text in verdicts))
    sys.exit(0 if all(held for held, _ in verdicts) else 1)


if __name__ == "__main__":
    main()
