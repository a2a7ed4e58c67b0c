"""The `tidemill` command as a whole process, on files of awkward shapes, from file to file.

The peers run in this process, so their start costs them nothing.
"""

import os
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import on_datasets
import on_frames
import polars as pl
import xarray as xr
from timing import Job

TIDEMILL = Path(__file__).resolve().parents[2] / "target/release/tidemill"
GROUP = "select few, sum(v) v from t group by few"
COPY = "select * from t"
# The input, the query and the output.
TABLES = {
    "one-csv": ("one.csv", GROUP, "out.csv"),
    "cold-csv": ("one.csv", GROUP, "out.csv"),
    "gzip-csv": ("one.csv.gz", GROUP, "out.csv"),
    "many-csv": ("many/*.csv", GROUP, "out.csv"),
    "many-parquet": ("many/*.parquet", GROUP, "out.csv"),
    "cold-parquet": ("one.parquet", GROUP, "out.csv"),
    "tiny-row-groups": ("tiny.parquet", GROUP, "out.csv"),
    "wide-csv": ("wide.csv", COPY, "out.parquet"),
    "wide-parquet": ("wide.parquet", COPY, "out.parquet"),
    "long-strings": ("long.csv", "select count(*) v from t where text like '%77 of%'", "out.csv"),
    "csv-to-parquet": ("one.csv", COPY, "out.parquet"),
    "parquet-to-csv": ("one.parquet", COPY, "out.csv"),
    "parquet-to-json": ("one.parquet", COPY, "out.jsonl"),
}
# The input, and the dimension whose mean is taken.
GRIDS = {
    "one-netcdf": ("one.nc", "time"),
    "cold-netcdf": ("one.nc", "time"),
    "last-axis": ("one.nc", "lon"),
    "many-netcdf": ("many/*.nc", "time"),
    "tiny-chunks": ("tiny.zarr", "time"),
}


def write(is_large: bool) -> None:
    t, parts = on_frames.table(5_000_000 if is_large else 1000), 1000 if is_large else 10
    x = on_datasets.grid(24 * parts, 40, 60)
    Path("many").mkdir(exist_ok=True)
    for at, rows in enumerate(t.iter_slices(len(t) // parts)):
        rows.write_csv(f"many/{at:04}.csv")
        rows.write_parquet(f"many/{at:04}.parquet")
        x[24 * at : 24 * (at + 1)].to_netcdf(f"many/{at:04}.nc")
    t.write_csv("one.csv")
    subprocess.run(["gzip", "--fast", "--keep", "--force", "one.csv"], check=True)
    t.write_parquet("one.parquet")
    t.write_parquet("tiny.parquet", row_group_size=500)
    wide = pl.DataFrame(np.random.default_rng(1).random((10 * parts, 1000)).round(4))
    wide = wide.rename({"column_0": "v"})
    wide.write_csv("wide.csv")
    wide.write_parquet("wide.parquet")
    long = t.head(10 * parts).select(pl.col.text.repeat_by(1000).list.join(", "))
    long.write_csv("long.csv")
    x.to_netcdf("one.nc")
    x.to_zarr("tiny.zarr", mode="w", encoding={"x": {"chunks": (24, 20, 20)}})


def tidemill(*words: str) -> None:
    subprocess.run([TIDEMILL, *words, "--overwrite"], check=True, stdout=subprocess.DEVNULL)


def by_duckdb(source: str, query: str, out: str) -> None:
    db = duckdb.connect()
    db.sql("set enable_progress_bar = false")
    db.sql(f"copy (with t as (from '{source}') {query}) to '{out}'")


def by_polars(source: str, query: str, out: str) -> None:
    t = pl.scan_csv(source, try_parse_dates=True) if ".csv" in source else pl.scan_parquet(source)
    result = pl.SQLContext(t=t).execute(query)
    getattr(result, f"sink_{out.split('.')[1].replace('jsonl', 'ndjson')}")(out)


def by_xarray(source: str, dim: str) -> None:
    opened = xr.open_zarr(source) if ".zarr" in source else xr.open_mfdataset(source)
    with opened:
        np.save("out.npy", opened.x.mean(dim).values)


def jobs() -> Iterator[Job]:
    def job(name: str, who: str, source: str, out: str, run: Callable[[], None]) -> Job:
        def timed() -> str:
            if name.startswith("cold"):
                with open(source) as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            run()
            return out

        return name, who, timed

    for name, (source, query, out) in TABLES.items():
        ours = partial(tidemill, "sql", query, f"--table=t={source}", f"--out={out}")
        yield job(name, "Tidemill", source, out, ours)
        yield job(name, "DuckDB", source, out, partial(by_duckdb, source, query, out))
        yield job(name, "Polars", source, out, partial(by_polars, source, query, out))
    for name, (source, dim) in GRIDS.items():
        ours = partial(tidemill, "reduce", source, "--op=mean", f"--dim={dim}", "--out=out.npy")
        yield job(name, "Tidemill", source, "out.npy", ours)
        yield job(name, "xarray", source, "out.npy", partial(by_xarray, source, dim))


def total(out: Any) -> float:
    if out.endswith(".npy"):
        return float(np.load(out).sum(dtype=np.float64))
    return float(duckdb.sql(f"select sum(v) from '{out}'").fetchall()[0][0] or 0)
