"""The example `service` under load: `service.py DIR [--seconds 600] [CASE ...]`.

It writes its inputs to DIR once (1.3 GB), and checks every answer against NumPy's.
The cases are `crowd` and `latency`.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import subprocess
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import netCDF4
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SERVICE = Path(__file__).parent.parent / "target/release/examples/service"
DAYS, GRID, ROWS, KEYS = 3650, (45, 61), 30_000_000, 1000
CLIENTS, LIMIT_MIB = 64, 512


@dataclass
class Query:
    kind: str
    path: str
    column: str
    wanted: Any


class Data:
    def __init__(self, folder: Path) -> None:
        self.grid, self.table = folder / "grid.nc", folder / "table.parquet"
        noise = np.random.default_rng(1)
        self.hours = noise.random((DAYS, 24, *GRID), np.float32)
        self.k, self.v = noise.integers(KEYS, size=ROWS), noise.integers(1 << 26, size=ROWS)
        if not self.table.exists():
            folder.mkdir(parents=True, exist_ok=True)
            self.write()
        self.sums = self.hours.sum(axis=1, dtype=np.float64).cumsum(axis=0)
        self.peaks = self.hours.max(axis=(1, 2, 3))
        self.by_key = np.sort(self.k << 26 | self.v)
        self.starts = np.searchsorted(self.by_key, np.arange(KEYS + 1) << 26)
        self.totals = np.add.reduceat(self.by_key % (1 << 26), self.starts[:-1])
        self.sorted = np.sort(self.v)
        self.distinct = 1 + np.count_nonzero(np.diff(self.sorted))

    def write(self) -> None:
        with netCDF4.Dataset(self.grid, "w", format="NETCDF3_64BIT_OFFSET") as file:
            for name, length in zip(("time", "lat", "lon"), (DAYS * 24, *GRID), strict=True):
                file.createDimension(name, length)
                file.createVariable(name, "f8", (name,))[:] = np.arange(length)
            file["time"].units = "hours since 2000-01-01"
            file.createVariable("x", "f4", ("time", "lat", "lon"))[:] = self.hours.reshape(
                -1, *GRID
            )
        pq.write_table(pa.table({"k": self.k, "v": self.v}), self.table)

    def on_grid(self, op: str, first: int, days: int) -> Query:
        last = first + days - 1
        dates = np.datetime64("2000-01-01") + np.array([first, last])
        asked = {"var": "x", "op": op, "from": dates[0], "to": dates[1]}
        if op == "max":
            wanted = self.peaks[first : last + 1].max(keepdims=True)
        elif op == "mean":
            wanted = (self.sums[last] - self.sums[first - 1]) / (24 * days)
        else:
            wanted = np.median(self.hours[first : last + 1].reshape(-1, *GRID), axis=0)
        over = {} if op == "max" else {"over": "time"}
        return Query(op, f"/grid?{urlencode(asked | over)}", "x", wanted.ravel())

    def on_table(self, kind: str, key: int) -> Query:
        own, far = self.by_key[self.starts[key] : self.starts[key + 1]], ROWS // 2 + key
        text, wanted = {
            "group": (
                f"select sum(v) a from t where k <= {key} group by k order by k",
                self.totals[: key + 1],
            ),
            "rows": (f"select v a from t where k = {key} order by v", own % (1 << 26)),
            "distinct": ("select count(distinct v) a from t", np.array([self.distinct])),
            "sort": (
                f"select v a, k from t order by v limit 9 offset {far}",
                self.sorted[far : far + 9],
            ),
        }[kind]
        return Query(kind, f"/sql?{urlencode({'q': text})}", "a", wanted)

    def pick(self, dice: random.Random) -> Query:
        weights = {
            "max": 30,
            "mean": 30,
            "median": 10,
            "group": 14,
            "rows": 14,
            "distinct": 1,
            "sort": 1,
        }
        [kind] = dice.choices(list(weights), list(weights.values()))
        if kind not in ("max", "mean", "median"):
            return self.on_table(kind, dice.randrange(KEYS))
        days = dice.randint(1, 10 if kind == "median" else DAYS - 1)
        return self.on_grid(kind, dice.randint(1, DAYS - days), days)


class Service:
    def __init__(self, data: Data) -> None:
        words = [SERVICE, data.grid, data.table, f"--memory-limit={LIMIT_MIB}MiB"]
        self.process = subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, text=True)
        assert self.process.stdout
        self.port = int(self.process.stdout.readline().rsplit(":", 1)[1])

    async def get(self, path: str, tenant: str = "public") -> str:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            headers = f"host: localhost\r\nconnection: close\r\nx-tenant: {tenant}\r\n"
            writer.write(f"GET {path} HTTP/1.1\r\n{headers}\r\n".encode())
            head, *parts = (await reader.read()).decode().split("\r\n\r\n", 1)
            # No body has a carriage return of its own, so lengths and chunks take turns.
            return "".join(parts[0].split("\r\n")[1::2] if "chunked" in head else parts)
        finally:
            writer.transport.abort()

    async def ask(self, query: Query, tenant: str = "public") -> float:
        began = time.perf_counter()
        body = await self.get(query.path, tenant)
        took = time.perf_counter() - began
        lines = json.loads(f"[{','.join(body.splitlines())}]")
        assert lines[-1] == ["rows", len(query.wanted)], (query.path, lines[-1])
        got = np.array([line[query.column] for line in lines if isinstance(line, dict)])
        is_near = query.column == "x" and np.allclose(got, query.wanted, rtol=1e-6, atol=0)
        assert is_near or np.array_equal(got, query.wanted), query.path
        return took

    async def state(self) -> dict[str, int]:
        await asyncio.sleep(2)
        metrics = dict(re.findall(r"^tidemill_(\w+) (\d+)$", await self.get("/metrics"), re.M))
        await asyncio.sleep(0.2)
        own = Path(f"/proc/{self.process.pid}")
        status = dict(re.findall(r"(\w+):\s+(\d+)", (own / "status").read_text()))
        return {
            "threads": int(status["Threads"]),
            "descriptors": len(list((own / "fd").iterdir())),
            "MiB": int(status["VmRSS"]) >> 10,
            "peak MiB": int(status["VmHWM"]) >> 10,
            "jobs": int(metrics["jobs_running"]),
            "leased": int(metrics["leased_bytes"]),
            "spilled": int(metrics["spilled_bytes"]),
            "MiB spilled in all": int(metrics["spill_written_bytes_total"]) >> 20,
        }


async def crowd(service: Service, data: Data, seconds: float) -> None:
    print("before:", await service.state(), flush=True)
    end, counts = time.monotonic() + seconds, Counter[str]()

    async def client(number: int) -> None:
        dice, tenant = random.Random(number), ("public", "batch")[number % 2]
        while time.monotonic() < end:
            query = data.pick(dice)
            # A tenth of the clients go away, mostly before their answer has come.
            patience = dice.expovariate(2) if number % 10 == 0 else None
            try:
                await asyncio.wait_for(service.ask(query, tenant), patience)
                counts[query.kind] += 1
            except TimeoutError:
                counts["went away"] += 1

    await asyncio.gather(*map(client, range(CLIENTS)))
    print("right answers:", dict(counts))
    print("after:", await service.state(), flush=True)


async def latency(service: Service, data: Data) -> None:
    async def times(count: int) -> str:
        took = []
        for at in range(count):
            took.append(await service.ask(data.on_grid("max", 1 + at, 100)) * 1000)
            await asyncio.sleep(0.01)
        cuts = statistics.quantiles(took, n=100)
        return f"median {cuts[49]:.1f} ms, 99th percentile {cuts[98]:.1f} ms"

    async def large(tenant: str, kind: str) -> None:
        while True:
            await service.ask(data.on_table(kind, 0), tenant)

    print("alone:", await times(200), flush=True)
    for tenant, kind in [("batch", "sort"), ("batch", "distinct"), ("public", "sort")]:
        beside = asyncio.create_task(large(tenant, kind))
        print(f"beside a {kind} of `{tenant}`:", await times(1000), flush=True)
        assert beside.cancel(), beside.result()
    print("after:", await service.state())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path)
    parser.add_argument("cases", nargs="*", default=["latency", "crowd"])
    parser.add_argument("--seconds", type=float, default=600)
    args = parser.parse_intermixed_args()
    data = Data(args.dir)
    for case in args.cases:
        service = Service(data)
        try:
            work = crowd(service, data, args.seconds) if case == "crowd" else latency(service, data)
            asyncio.run(work)
        finally:
            service.process.terminate()
            service.process.wait()


if __name__ == "__main__":
    main()
