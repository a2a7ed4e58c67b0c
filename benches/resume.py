"""What checkpoints save and cost, and the dashboard: `resume.py GRID VAR TRIPS DIR [CASE ...]`.

GRID is a NetCDF file with the variable VAR, TRIPS a glob of taxi trips, and DIR a place for
outputs. The cases are `anomaly`, `quantile`, `sort`, `cost` and `dashboard`.
"""

import argparse
import contextlib
import http.client
import random
import shutil
import signal
import statistics
import subprocess
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pyarrow.parquet as pq

RELEASE = Path(__file__).parent.parent / "target/release"
TOUCHED_BYTES = 5 << 30
POLL_SECONDS = 0.25  # twice as often as the page
SORT = "select * from t order by total_amount, tpep_pickup_datetime"


def is_same(a: Path, b: Path) -> bool:
    """Whether they have the same bytes or, since row groups depend on memory, the same rows."""
    if a.is_dir():
        names = sorted(path.name for path in a.iterdir())
        is_alike = names == sorted(path.name for path in b.iterdir())
        return is_alike and all(is_same(a / name, b / name) for name in names)
    if a.suffix == ".parquet":
        return all(
            pq.read_table(a, columns=[name]).equals(pq.read_table(b, columns=[name]))
            for name in pq.read_schema(a).names
        )
    return a.read_bytes() == b.read_bytes()


def moved(process: subprocess.Popen[bytes]) -> int:
    """The bytes that it has read and written."""
    return sum(map(int, Path(f"/proc/{process.pid}/io").read_text().split()[1:4:2]))


def touch_pages() -> None:
    """A virtual machine gives free pages back to its host, and writing to those takes three times
    as long. Without this, some runs would get the pages of the last output, and others not."""
    np.ones(TOUCHED_BYTES, np.uint8)


class Job:
    def __init__(self, folder: Path, out: str, *words: object) -> None:
        self.folder, self.out = folder / "run", folder / "run" / out
        self.plain = [*map(str, words), "--out", str(self.out), "--memory-limit", "512MiB"]
        self.saving = [*self.plain, "--checkpoint", str(self.folder / "saved")]

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)

    def time(self, words: list[str]) -> float:
        began = time.perf_counter()
        subprocess.run(words, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began

    def fresh(self, words: list[str], *, touched: bool = False) -> float:
        self.clear()
        if touched:
            touch_pages()
        return self.time(words)

    def stop(self, after: float, how: int) -> float | None:
        """Starts afresh. How long it takes to die of the signal, unless it has finished."""
        self.clear()
        process = subprocess.Popen(self.saving, stdout=subprocess.DEVNULL)
        time.sleep(after)
        began = time.perf_counter()
        process.send_signal(how)
        process.wait()
        return None if self.out.exists() else time.perf_counter() - began

    def watch(self, until: float) -> list[tuple[float, int]]:
        """Starts afresh, and kills it when it has moved so many bytes. Gives times and bytes."""
        self.clear()
        touch_pages()
        began, course = time.perf_counter(), [(0.0, 0)]
        process = subprocess.Popen(self.saving, stdout=subprocess.DEVNULL)
        while process.poll() is None and course[-1][1] < until:
            course.append((time.perf_counter() - began, moved(process)))
            time.sleep(0.005)
        process.kill()
        process.wait()
        return course


def resume(name: str, job: Job, args: argparse.Namespace) -> None:
    pairs = [
        [job.fresh(words, touched=True) for words in (job.saving, job.plain)] for _ in range(3)
    ]
    full, plain = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"{name}: {plain:.2f} s, and {full:.2f} s with a checkpoint", flush=True)
    unbroken = job.out.rename(job.folder.parent / job.out.name)

    def rerun() -> float:
        took = job.time(job.saving)
        assert is_same(unbroken, job.out), f"{name} differs"
        return took

    def share() -> str:
        """Kills a run where a whole one had got to after 80% of its time."""
        course = job.watch(float("inf"))
        whole = course[-1][0]
        job.watch(max(done for at, done in course if at <= 0.8 * whole))
        if job.out.exists():
            return "finished before the kill"
        touch_pages()
        return f"{rerun() / whole:.0%}"

    print("  reruns after 80%:", ", ".join(share() for _ in range(args.reruns)), flush=True)
    stops = [job.stop(share * full, signal.SIGINT) for share in (0.1, 0.3, 0.5, 0.7, 0.9)]
    print("  Ctrl-C:", ", ".join(f"{took * 1000:.0f} ms" for took in stops if took), flush=True)
    moments, kills = random.Random(1), 0
    while kills < args.kills:
        if job.stop(moments.random() * full, signal.SIGKILL):
            kills += bool(rerun())
    print(f"  the same result after each of {args.kills} kills", flush=True)
    shutil.rmtree(unbroken) if unbroken.is_dir() else unbroken.unlink()


def cost(job: Job) -> None:
    pairs = [(job.fresh(job.plain), job.fresh(job.saving)) for _ in range(21)]
    plain, saving = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"mean: {plain:.3f} s, and {saving:.3f} s with a checkpoint ({saving / plain - 1:+.1%})")


def watched(job: Job) -> float:
    """The time of a run whose dashboard is asked for its view as by an open page."""

    def poll(url: str) -> None:
        address = urlsplit(url)
        server = http.client.HTTPConnection(address.netloc)
        with contextlib.suppress(OSError, http.client.HTTPException):
            while True:
                server.request("GET", f"{address.path}?{address.query}&window=60&job=0")
                assert server.getresponse().read().startswith(b"{")
                time.sleep(POLL_SECONDS)

    job.clear()
    began, words = time.perf_counter(), [*job.plain, "--dashboard"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        assert process.stderr
        url = process.stderr.readline().split()[1].decode()
        threading.Thread(target=poll, args=[url], daemon=True).start()
    return time.perf_counter() - began


def dashboard(job: Job) -> None:
    pairs = [(job.fresh(job.plain), watched(job)) for _ in range(21)]
    plain, shown = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"quantile: {plain:.3f} s, and {shown:.3f} s with a dashboard ({shown / plain - 1:+.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("grid", "var", "trips"):
        parser.add_argument(name)
    parser.add_argument("dir", type=Path)
    parser.add_argument(
        "cases", nargs="*", default=["cost", "dashboard", "quantile", "anomaly", "sort"]
    )
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--reruns", type=int, default=5)
    args = parser.parse_intermixed_args()

    def example(name: str, out: str, *more: str) -> Job:
        return Job(args.dir, out, RELEASE / "examples" / name, args.grid, "--var", args.var, *more)

    table = f"--table=t={args.trips}"
    jobs = {
        "cost": example("era5_mean", "mean.npy"),
        "quantile": example("era5_quantile", "quantile.npy", "--q", "0.95"),
        "anomaly": example("era5_anomaly", "anomaly.zarr", "--compression", "none"),
        "sort": Job(args.dir, "sorted.parquet", RELEASE / "tidemill", "sql", SORT, table),
    }
    for case in args.cases:
        if case == "cost":
            cost(jobs[case])
        elif case == "dashboard":
            case = "quantile"
            dashboard(jobs[case])
        else:
            resume(case, jobs[case], args)
        jobs[case].clear()


if __name__ == "__main__":
    main()
