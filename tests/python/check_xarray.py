"""Checks the results under `out` against xarray's own, for the inputs of `write_xarray.py`."""

from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr


def load(path: Path | str) -> xr.Dataset:
    return xr.load_dataset(path, decode_times=xr.coders.CFDatetimeCoder(use_cftime=True))


def expected(everything: xr.Dataset) -> dict[str, Any]:
    x, w = everything.t2m, everything.wind
    months, days = x.groupby("time.month"), x.groupby("time.dayofyear")
    date, year = (
        type(x.time.values[0]),
        {"360_day": 360, "noleap": 365}.get(x.time.dt.calendar, 365.25),
    )
    fit = (
        x.assign_coords(time=np.arange(len(x.time)) / 4 / year)
        .polyfit("time", 1)
        .polyfit_coefficients
    )
    bins = x.groupby_bins("lat", [40, 50, 54, 60]).mean().assign_coords(lat_bins=[45.0, 52, 57])
    return {
        "years": x.sel(time=slice("2001", "2002")),
        "day": x.sel(time="2001-03-04"),
        "instant": x.sel(time=date(2001, 3, 4, 12)),
        "nearest": x.sel(time=date(2001, 3, 4, 10), lat=52.4, method="nearest"),
        "summer": x.sel(time=x.time.dt.season == "JJA").isel(lon=[2, 0]),
        "station": w.sel(station=["Köln", "Oslo"]),
        "broadcast": x * w - w.mean("time"),
        "masked": x.where(x > 281).fillna(x.min("time")),
        "deviation": x.std(["time", "lon"], ddof=1),
        "sum": x.sum("lon", min_count=3),
        "argmax": w.argmax("time"),
        "quantiles": x.quantile([0.1, 0.75], "time"),
        "weighted": x.weighted(np.cos(np.radians(x.lat))).mean(["lat", "lon"]),
        "monthly": months.mean(),
        "pooled": months.var(["time", "lon"]),
        "pooled_median": x.groupby("time.year").median(...),
        "seasons": x.groupby("time.season").max().sel(season=["DJF", "MAM", "JJA", "SON"]),
        "hours": w.groupby("time.hour").quantile(0.3).drop_vars("quantile"),
        "anomaly": (days - days.mean()).drop_vars("dayofyear"),
        "above": (months > months.median()).drop_vars("month"),
        "bins": bins,
        "regions": x.groupby(everything.region).mean(),
        "daily": x.resample(time="120h").min(),
        "winters": x.resample(time="QS-DEC").mean(),
        "with_gaps": x.sel(time=x.time.dt.season == "DJF").resample(time="MS").mean(),
        "rolling": x.rolling(time=8, center=True, min_periods=5).mean(),
        "trailing": w.rolling(time=3).std(ddof=1),
        "coarse": x.coarsen(time=7, lon=2, boundary="trim").mean(),
        "diff": x.diff("time"),
        "cumsum": w.cumsum("time"),
        "shift": x.shift(time=-2, lat=1),
        "interp": w.interp(time=[date(1999, 1, 1), date(2001, 2, 3, 1, 30)]),
        "regrid": x.interp(lat=[51.0, 55.5, 70.0]),
        "slope": fit.sel(degree=1, drop=True),
        "intercept": fit.sel(degree=0, drop=True),
        "stacked": xr.concat([x.sel(lat=50), x.sel(lat=56)], "lat"),
        "function": (x * w).sum("time", skipna=False),
        "whole": everything,
        "merged": xr.merge([x, (2 * w).rename("twice")], compat="equals").mean("time"),
    }


def heatwave_days(t2m: xr.DataArray) -> xr.DataArray:
    daily = t2m.resample(time="D").max()
    threshold = daily.sel(time=slice("2000", "2011")).groupby("time.dayofyear").quantile(0.9)
    excess = daily.groupby("time.dayofyear") - threshold
    in_run = np.zeros(excess.shape)
    for day in range(len(excess) - 2):
        in_run[day : day + 3, (excess.values[day : day + 3] > 0).all(0)] = 1
    return (
        daily.copy(data=in_run).where(excess.notnull().values).resample(time="YS").sum(skipna=False)
    )


for folder in Path("out").iterdir():
    everything = load(folder.name)
    for name, right in expected(everything).items():
        got = load(folder / f"{name}{folder.suffix}")
        try:
            if isinstance(right, xr.DataArray):
                # xarray drops or repeats a single coordinate, depending on the operation.
                assert got.height == 2
                ours, right = got.x.drop_vars("height"), right.drop_vars("height", errors="ignore")
                xr.testing.assert_allclose(ours, right, rtol=1e-9, atol=1e-9, check_dim_order=False)
            elif name == "whole":
                xr.testing.assert_identical(got, right)
            else:
                xr.testing.assert_allclose(got, right)
        except AssertionError as error:
            raise AssertionError(f"{folder.name} {name}: {error}") from None
    if folder.suffix == ".zarr":
        xr.testing.assert_identical(load(f"start-{folder.name}"), everything)

counted = load("heatwave.nc").heatwave_days
xr.testing.assert_equal(counted, heatwave_days(load("climate.nc").t2m))
assert counted.max() > 10 and counted[:, 0].isnull().all() and counted[:, 1].isnull().sum() == 1
