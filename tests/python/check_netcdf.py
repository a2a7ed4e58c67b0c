"""Check that libnetcdf reads each sample file in this folder as it was meant."""

from pathlib import Path

import netCDF4
import numpy as np

paths = list(Path().glob("*.nc"))
assert paths
for path in paths:
    with netCDF4.Dataset(path) as nc:
        assert nc["t2m"].dimensions == ("step", "lat")
        assert nc["t2m"].units == "K"
        assert np.array_equal(nc["t2m"][:], np.arange(24).reshape(6, 4)), path
        assert np.array_equal(nc["step"][:], np.arange(6)), path
