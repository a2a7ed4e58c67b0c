"""Times Tidemill's operations one by one, beside the fastest peer, and compares their sums.

Usage: sweep.py DIR [FAMILY[:CASE,...] ...] [--size small|large]

It prints a row for each case, the worst ratio first, and exits with 1 if two sums differ.
"""

import argparse
import importlib
import json
import math
import os
import statistics
import subprocess
import sys
import warnings
from collections import defaultdict
from pathlib import Path

from timing import best

FAMILIES = ["arrays", "datasets", "frames", "bags", "command"]
Results = dict[str, dict[str, tuple[float, float]]]
"""For each case and whoever ran it, the seconds and the sum of the result."""


def build() -> str:
    words = ["cargo", "bench", "--bench=sweep", "--features=full", "--no-run", "--locked"]
    lines = subprocess.check_output([*words, "--message-format=json"]).splitlines()
    built = [json.loads(line).get("executable") or "" for line in lines]
    return next(path for path in built if Path(path).name.startswith("sweep-"))


def measure(program: str, family: str, wanted: list[str], size: str) -> Results:
    module, written = importlib.import_module(f"on_{family}"), Path(f"{family}.written")
    if not written.exists():
        module.write(size == "large")
        written.touch()
        os.sync()
    results: Results = defaultdict(dict)
    if family != "command":
        for line in subprocess.check_output([program, family, ".", *wanted]).splitlines():
            name, seconds, total = line.decode().split()
            results[name]["Tidemill"] = (float(seconds), float(total))
    for name, who, run in module.jobs():
        if name in wanted or not wanted:
            took, result = best(run)
            results[name][who] = (took, module.total(result))
    return results


def report(title: str, results: Results) -> bool:
    """Prints them, and says whether they agree."""
    rows, do_agree = [], True
    for name, runs in results.items():
        ours, total = runs.pop("Tidemill")
        for who, (_, other) in runs.items():
            # Sums of `f32` differ by the order of their terms.
            if not math.isclose(total, other, rel_tol=1e-5):
                print(f"{title}, {name}: {total}, but {other} by {who}", file=sys.stderr)
                do_agree = False
        theirs, who = min((seconds, who) for who, (seconds, _) in runs.items())
        rows.append((theirs / ours, f"{name} | {ours * 1e3:.2f} ms | {who} {theirs * 1e3:.2f} ms"))
    ratios = [ratio for ratio, _ in rows]
    slower, mean = sum(ratio < 1 for ratio in ratios), statistics.geometric_mean(ratios)
    print(f"\n{title}: {len(rows)} cases, {slower} slower; the geometric mean is {mean:.2f}\n")
    print("| case | Tidemill | fastest peer | ratio |\n|---|---|---|---|")
    for ratio, row in sorted(rows):
        print(f"| {row} | {ratio:.2f} |", flush=True)
    return do_agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path)
    parser.add_argument("families", nargs="*", default=FAMILIES)
    parser.add_argument("--size", choices=["small", "large"])
    args = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    program, root, do_agree = build(), args.dir.resolve(), True
    for size in [args.size] if args.size else ["small", "large"]:
        (root / size).mkdir(parents=True, exist_ok=True)
        os.chdir(root / size)
        for choice in args.families:
            family, *wanted = choice.replace(":", ",").split(",")
            if family not in FAMILIES:
                parser.error(f"there is no family `{family}`")
            do_agree &= report(f"{family}, {size}", measure(program, family, wanted, size))
    sys.exit(not do_agree)


if __name__ == "__main__":
    main()
