"""Lists Zarr arrays in `stores.txt`, and saves the n-th as zarr-python reads it to `n.npy`.

They are those under `real`, if that exists. Otherwise they are written here first.
"""

from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.codecs import (
    BloscCodec,
    BytesCodec,
    Crc32cCodec,
    GzipCodec,
    ShardingCodec,
    TransposeCodec,
)


def write_layouts() -> None:
    turn = TransposeCodec(order=(2, 0, 1))
    inner = [turn, BytesCodec(endian="big"), GzipCodec()]
    layouts: list[dict[str, Any]] = [
        {"filters": [turn]},
        {"shards": (8, 6, 8)},
        {
            "serializer": ShardingCodec(
                chunk_shape=(2, 1, 4), codecs=inner, index_location="start"
            ),
            "compressors": None,
        },
        {
            "filters": [turn],
            "serializer": ShardingCodec(chunk_shape=(2, 1, 1), codecs=inner),
            "compressors": None,
        },
        {"compressors": [BloscCodec(cname="zlib", shuffle="bitshuffle"), Crc32cCodec()]},
        {"compressors": [Crc32cCodec(), GzipCodec()]},
        {"chunk_key_encoding": {"name": "v2", "separator": "."}},
        {"chunk_key_encoding": {"name": "default", "separator": "."}},
        {"dtype": "f2", "fill_value": np.nan},
        {"dtype": "c8", "fill_value": 1 - 2j},
        {"dtype": "u8", "fill_value": 2**64 - 1},
        {"dtype": "f4", "fill_value": -np.inf, "attributes": {"gap": np.nan, 'a"NaN': "NaN"}},
        {"dtype": "?", "fill_value": True},
    ]
    version_2: list[dict[str, Any]] = [
        {"order": "F"},
        {"dtype": ">f8"},
        {"dtype": ">f2"},
        {"dtype": ">c16"},
        {"dtype": "M8[s]", "fill_value": "NaT"},
        {"fill_value": None},
        {"chunk_key_encoding": {"name": "v2", "separator": "/"}},
        {"filters": [numcodecs.Delta("<i4", astype="<i2"), numcodecs.Shuffle(2)]},
        {"dtype": "f8", "filters": [numcodecs.Delta("<f8")]},
        {"dtype": "f4", "filters": [numcodecs.FixedScaleOffset(-3, 7, "<f4", "<u2")]},
        {"dtype": "f8", "filters": [numcodecs.Quantize(1, "<f8", "<f4")]},
        {"filters": [numcodecs.AsType("<i1", "<i4")]},
        *({"compressors": codec} for codec in (None, numcodecs.LZ4(), numcodecs.GZip())),
        *({"compressors": numcodecs.Blosc(name)} for name in ("blosclz", "lz4hc", "zstd")),
    ]
    layouts += [{"zarr_format": 2, **layout} for layout in version_2]
    values = np.random.default_rng(1).integers(0, 100, (9, 7, 5))
    for at, layout in enumerate(layouts):
        settings = {"dtype": "i4", "fill_value": 7, "chunks": (4, 3, 4), **layout}
        array = zarr.create_array(f"made/{at}", shape=(17, 7, 5), **settings)
        array[:9] = values.astype(array.dtype)


def main() -> None:
    top = Path("real")
    if not top.exists():
        top = Path("made")
        write_layouts()
    stores: list[str] = []
    for metadata in sorted([*top.rglob(".zarray"), *top.rglob("zarr.json")]):
        text = metadata.read_text()
        if '"group"' in text or '"|O"' in text:
            continue
        values = np.asarray(zarr.open_array(metadata.parent, mode="r")[...])
        if values.dtype.kind in "biufcMm":
            kind = "i8" if values.dtype.kind in "Mm" else "f4" if values.dtype.char == "e" else None
            np.save(f"{len(stores)}.npy", values.astype(kind or values.dtype))
            stores.append(f"{metadata.parent}\n")
    Path("stores.txt").write_text("".join(stores))


main()
