"""Checks that zarr-python reads each store here as NumPy reads the `.npy` of the same name."""

from pathlib import Path

import numpy as np
import zarr

stores = sorted(Path().glob("*.zarr"))
assert stores
for store in stores:
    got = np.asarray(zarr.open_array(store, mode="r")[...])
    np.testing.assert_array_equal(got, np.load(store.with_suffix(".npy")), str(store), strict=True)

for name in ("v2.group", "v3.group"):
    for consolidated in (True, False):
        group = zarr.open_group(name, mode="r", use_consolidated=consolidated)
        assert group.attrs["title"] == 'Größe "1"'
        assert group["a b"][...].shape == (23, 40, 7)
