"""Writes one dataset in several calendars and formats, as xarray does."""

import netCDF4
import numpy as np
import xarray as xr

random = np.random.default_rng(1)


def made_up(calendar: str) -> xr.Dataset:
    time = xr.date_range("2000-01-01", periods=4500, freq="6h", calendar=calendar, use_cftime=True)
    t2m = 280 + random.normal(size=(len(time), 4, 5)) + np.linspace(0, 3, len(time))[:, None, None]
    t2m[random.random(t2m.shape) < 0.1] = np.nan
    t2m[:, 0, 0] = np.nan
    region = np.where(random.random((4, 5)) < 0.2, np.nan, random.integers(1, 4, (4, 5)))
    variables = {
        "t2m": (("time", "lat", "lon"), t2m, {"units": "K", "levels": [1.5, 2.5]}),
        "wind": (("station", "time"), random.normal(size=(3, len(time)))),
        "region": (("lat", "lon"), region),
    }
    coords = {
        "time": time,
        "lat": [56.0, 54, 52, 50],
        "lon": np.arange(5, dtype="f4"),
        "station": ["Oslo", "Bern", "Köln"],
        "height": 2.0,
    }
    return xr.Dataset(variables, coords, {"title": "made up"})


made_up("standard").to_netcdf(
    "standard.nc", encoding={"t2m": {"zlib": True, "chunksizes": (500, 2, 5)}}
)
made_up("360_day").to_netcdf("360_day.nc", format="NETCDF3_64BIT")
for name, version in (("noleap", 3), ("julian", 2)):
    dataset = made_up(name)
    dataset.to_zarr(f"{name}.zarr", zarr_format=version, encoding={"t2m": {"_FillValue": -9.0}})
    shards = {"shards": (600, 4, 6)} if version == 3 else {}
    encoding = {"t2m": {"chunks": (300, 4, 3), **shards}}
    dataset.isel(time=slice(1001)).to_zarr(
        f"start-{name}.zarr", zarr_format=version, encoding=encoding
    )

days = xr.date_range("2000-01-01", "2015-12-31 12:00", freq="12h")
heat = xr.DataArray(random.normal(size=(len(days), 3)), {"time": days}, ("time", "cell"))
heat = heat.rolling(time=9, min_periods=1).sum()
heat[:, 0] = heat[9000:9010, 1] = np.nan
heat.to_dataset(name="t2m").to_netcdf("climate.nc")

with netCDF4.Dataset("groups.nc", "w") as file:
    file.createDimension("letter", 2)
    group = file.createGroup("a/b")
    group.createDimension("len", 2)
    group.createVariable("letter", "S1", ("letter", "len"))[:] = [[b"a", b"b"], [b"c", b""]]
    group.createVariable("x", "i4", ("letter",))[:] = [1, 2]
    pair = group.createCompoundType(np.dtype([("a", "i4"), ("b", "f8")]), "pair")
    group.createVariable("records", pair, ("letter",))
