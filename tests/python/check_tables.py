"""Compare Tidemill's copies of some tables with what pyarrow reads of the originals."""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq


def plain(value: Any) -> Any:
    """A value that compares equal whatever its nulls, key order and NaNs."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return "NaN" if isinstance(value, float) and str(value) == "nan" else value


def without_times(kind: pa.DataType) -> pa.DataType:
    """Python has no dates as late as some of these files have."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(without_times(field.type)) for field in kind])
    return pa.int64() if pa.types.is_timestamp(kind) else kind


def rows(table: pa.Table) -> list[Any]:
    def comparable(column: pa.ChunkedArray) -> pa.ChunkedArray:
        if pa.types.is_timestamp(column.type):
            column = column.cast(pa.timestamp("us", column.type.tz))
        kind = without_times(column.type)
        return column if kind == column.type else column.cast(kind)

    return plain(
        pa.table(
            [comparable(column) for column in table.columns], names=table.column_names
        ).to_pylist()
    )


def original(path: Path) -> list[Any]:
    if path.suffix == ".ndjson":
        return plain([json.loads(line) for line in path.read_text().splitlines()])
    if path.suffix == ".csv":
        options = pyarrow.csv.ConvertOptions(strings_can_be_null=True)
        return rows(pyarrow.csv.read_csv(path, convert_options=options))
    return rows(pq.read_table(path, coerce_int96_timestamp_unit="us"))


for at, name in enumerate(json.loads(Path("paths.json").read_text())):
    wanted = original(Path(name))
    if name.endswith("int96_from_spark.parquet"):
        # Its last time is in the year 290000, which pyarrow wraps around.
        wanted[-1] = {"a": 9_089_380_393_200_000_000}
    for copy in (pyarrow.feather.read_table(f"{at}.arrow"), pq.read_table(f"{at}.parquet")):
        pairs = zip(rows(copy), wanted, strict=True)
        assert (odd := next((pair for pair in pairs if pair[0] != pair[1]), None)) is None, (
            name,
            odd,
        )

theirs = pa.table({"n": [1, None], "s": pa.array(["a", "b"]).dictionary_encode()})
pyarrow.feather.write_feather(theirs, "theirs.feather", compression="lz4")
with pa.ipc.new_stream("theirs.arrows", theirs.schema) as stream:
    stream.write_table(theirs)
