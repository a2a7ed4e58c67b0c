"""Operations on a variable of a NetCDF file, by xarray without Dask and with it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from on_arrays import total
from timing import Job

__all__ = ["jobs", "total", "write"]


def grid(hours: int, lats: int, lons: int) -> Any:
    values = np.random.default_rng(1).random((hours, lats, lons), np.float32)
    time = pd.date_range("2000-01-01", periods=hours, freq="h")
    coords = {"time": time, "lat": np.arange(float(lats)), "lon": np.arange(float(lons))}
    return xr.DataArray(values, coords, name="x")


def write(is_large: bool) -> None:
    x = grid(17_544, 40, 60) if is_large else grid(1440, 12, 8)
    x.to_netcdf("grid.nc", format="NETCDF3_64BIT")


CASES: dict[str, Callable[[Any], Any]] = {
    "mean-time": lambda x: x.mean("time"),
    "mean-space": lambda x: x.mean(["lat", "lon"]),
    "std": lambda x: x.std("time"),
    "argmax": lambda x: x.argmax("time"),
    "quantile": lambda x: x.quantile(0.9, "time"),
    "weighted": lambda x: x.weighted(np.cos(np.radians(x.lat))).mean(["lat", "lon"]),
    "point": lambda x: x.isel(lat=3, lon=5),
    "month": lambda x: x.sel(time="2000-02"),
    "season": lambda x: x.sel(time=x.time.dt.season == "DJF"),
    "where": lambda x: x.where(x > 0.5).fillna(1.0),
    "group": lambda x: x.groupby("time.month").mean(),
    "group-median": lambda x: x.groupby("time.hour").median(),
    "anomaly": lambda x: abs(x.groupby("time.hour") - x.groupby("time.hour").mean()),
    "bins": lambda x: x.groupby_bins("lat", [-1, 10, 50]).mean(),
    "resample": lambda x: x.resample(time="1D").max(),
    "rolling-mean": lambda x: x.rolling(time=24).mean(),
    "rolling-max": lambda x: x.rolling(time=24).max(),
    "rolling-last": lambda x: x.rolling(lon=5).mean(),
    "coarsen": lambda x: x.coarsen(lat=2, lon=2).mean(),
    "diff": lambda x: abs(x.diff("time")),
    "cumsum": lambda x: x.cumsum("time"),
    "shift": lambda x: x.shift(time=3),
    "interp": lambda x: x.interp(lat=[0.5, 7.25, 9.5]),
    "trend": lambda x: abs(x.polyfit("lon", 1).polyfit_coefficients[0]),
}


def jobs() -> Iterator[Job]:
    for peer, chunks in {"xarray": None, "xarray on Dask": {"time": 2200}}.items():
        x = xr.open_dataarray("grid.nc", chunks=chunks, cache=False)
        for name, case in CASES.items():
            # Dask takes a median only within a chunk.
            if not (chunks and name == "group-median"):
                yield name, peer, partial(lambda case, x: case(x).values, case, x)
