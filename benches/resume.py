"""What checkpoints save and cost: `resume.py GRID VAR TRIPS DIR [CASE ...]`.

GRID is a NetCDF file with the variable VAR, TRIPS a glob of taxi trips, and DIR a place for
outputs. The cases are `anomaly`, `quantile`, `sort` and `cost`.
"""

import argparse
import random
import shutil
import signal
import statistics
import subprocess
import time
import zlib
from pathlib import Path

RELEASE = Path(__file__).parent.parent / "target/release"
KILLS = 20
SORT = "select * from t order by total_amount, tpep_pickup_datetime"


def digest(out: Path) -> int:
    """Of the names and the bytes of a file, or of a folder's files."""
    total = 0
    for path in sorted(out.rglob("*")) if out.is_dir() else [out]:
        if path.is_file():
            total = zlib.crc32(bytes(path.relative_to(out)), total)
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    total = zlib.crc32(block, total)
    return total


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

    def fresh(self, words: list[str]) -> float:
        self.clear()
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


def resume(name: str, job: Job) -> None:
    plain = statistics.median(job.fresh(job.plain) for _ in range(3))
    wanted = digest(job.out)
    full = statistics.median(job.fresh(job.saving) for _ in range(3))
    print(f"{name}: {plain:.2f} s, and {full:.2f} s with a checkpoint", flush=True)

    def rerun(share: float) -> float | None:
        if job.stop(share * full, signal.SIGKILL) is None:
            return None
        took = job.time(job.saving)
        assert digest(job.out) == wanted, f"{name} differs after a kill at {share:.0%}"
        return took

    late = [took for _ in range(5) if (took := rerun(0.8))]
    print("  reruns after 80%:", ", ".join(f"{took / full:.0%}" for took in late), flush=True)
    stops = [job.stop(share * full, signal.SIGINT) for share in (0.1, 0.3, 0.5, 0.7, 0.9)]
    print("  Ctrl-C:", ", ".join(f"{took * 1000:.0f} ms" for took in stops if took), flush=True)
    moments, kills = random.Random(1), 0
    while kills < KILLS:
        kills += rerun(moments.random()) is not None
    print(f"  the same bytes after each of {KILLS} kills", flush=True)


def cost(job: Job) -> None:
    pairs = [(job.fresh(job.plain), job.fresh(job.saving)) for _ in range(21)]
    plain, saving = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"mean: {plain:.3f} s, and {saving:.3f} s with a checkpoint ({saving / plain - 1:+.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("grid", "var", "trips"):
        parser.add_argument(name)
    parser.add_argument("dir", type=Path)
    parser.add_argument("cases", nargs="*", default=["cost", "quantile", "anomaly", "sort"])
    args = parser.parse_args()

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
        else:
            resume(case, jobs[case])
        jobs[case].clear()


if __name__ == "__main__":
    main()
