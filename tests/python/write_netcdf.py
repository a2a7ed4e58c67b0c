"""Write NetCDF files that store variables in every way, each with its decoded values as .npy."""

from typing import Any

import h5py
import netCDF4
import numpy as np

SHAPE = (23, 7, 11)
DIMS = ("time", "lat", "lon")
CLASSIC_TYPES = ("i1", "i2", "i4", "f4", "f8")
RANDOM = np.random.default_rng(1)


def add(nc: netCDF4.Dataset, name: str, dtype: str, attrs: Any = None, **options: Any) -> None:
    variable = nc.createVariable(name, dtype, DIMS, **options)
    variable.setncatts(attrs or {})
    variable.set_auto_maskandscale(False)
    low = 0 if "u" in dtype else -100
    variable[: SHAPE[0]] = RANDOM.integers(low, 100, SHAPE).astype(dtype)


def add_chunked(nc: netCDF4.Dataset) -> None:
    ragged = (5, 3, 4)
    add(nc, "chunked", "f4", chunksizes=ragged)
    add(nc, "deflated", "f8", chunksizes=ragged, zlib=True, shuffle=False)
    add(nc, "shuffled", "f4", chunksizes=(4, 7, 11), zlib=True)
    add(nc, "checksummed", "i2", chunksizes=ragged, zlib=True, fletcher32=True)
    add(nc, "tiny_chunks", "i4", chunksizes=(1, 1, 1))
    add(nc, "big_endian", ">f4", chunksizes=ragged, zlib=True, endian="big")
    if nc.has_zstd_filter():
        add(nc, "zstd", "f4", chunksizes=ragged, compression="zstd")
    nc.createVariable("partly_written", "f4", DIMS, chunksizes=ragged)[2:9, :3] = 1.5
    nc.createVariable("never_written", "i2", DIMS, fill_value=-1)


def write(form: str, unlimited: bool) -> None:
    stem = f"{form}-{unlimited}"
    with netCDF4.Dataset(f"{stem}.nc", "w", format=form) as nc:
        for dim, size in zip(DIMS, SHAPE, strict=True):
            nc.createDimension(dim, None if unlimited and dim == "time" else size)
        wide = ("u1", "u2", "u4", "i8", "u8") if form in ("NETCDF4", "NETCDF3_64BIT_DATA") else ()
        for dtype in (*CLASSIC_TYPES, *wide):
            add(nc, dtype, dtype)
        add(nc, "packed", "i2", {"scale_factor": 0.25, "add_offset": 270.0}, fill_value=7)
        add(nc, "missing", "f4", {"missing_value": np.array([3, 4], "f4")})
        add(nc, "bounded", "i4", {"valid_range": np.array([-50, 50], "i4")})
        add(nc, "unsigned", "i1", {"_Unsigned": "true", "scale_factor": 2.0}, fill_value=-2)
        nc.createVariable("scalar", "f8")[...] = 2.5
        if form.startswith("NETCDF4"):
            add_chunked(nc)
    with netCDF4.Dataset(f"{stem}.nc") as nc:
        for name, variable in nc.variables.items():
            np.save(f"{stem}.{name}.npy", np.ma.filled(variable[...].astype("f8"), np.nan))


def write_newest_hdf5() -> None:
    """Each of the chunk indexes of HDF5 1.10, after a block of something else."""
    values = RANDOM.random(SHAPE)
    limits = {
        "fixed_array": SHAPE,
        "fixed_array_with_room": (30, 20, 20),
        "extensible_array": (None, 7, 11),
        "extensible_along_last": (23, 7, None),
        "btree_v2": (None, None, 11),
    }
    with h5py.File("newest.nc", "w", libver="latest", userblock_size=1024) as file:
        for name, most in limits.items():
            file.create_dataset(name, data=values, chunks=(2, 3, 2), maxshape=most, compression=1)
        file.create_dataset("single", data=values, chunks=SHAPE, compression=1)
        file.create_dataset("contiguous", data=values)
        for name in file:
            np.save(f"newest.{name}.npy", values)


for classic in ("NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"):
    write(classic, unlimited=False)
    write(classic, unlimited=True)
write("NETCDF4", unlimited=False)
write("NETCDF4", unlimited=True)
write("NETCDF4_CLASSIC", unlimited=True)
write_newest_hdf5()
