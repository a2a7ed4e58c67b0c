"""Dataframe operations on tables in memory, by Polars and by DuckDB."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import duckdb
import numpy as np
import polars as pl
from polars import col as c
from timing import Job


def table(rows: int) -> pl.DataFrame:
    noise = np.random.default_rng(1)
    columns = {
        "few": noise.integers(100, size=rows),
        "many": noise.integers(rows // 4, size=rows),
        "v": noise.random(rows),
        "w": noise.random(rows),
        "time": np.datetime64("2020-01-01", "us") + noise.integers(10**8, size=rows) * 10**6,
    }
    return pl.DataFrame(columns).with_columns(
        w=pl.when(c.w > 0.1).then(c.w),
        word=pl.format("w{}", c.many % 1000),
        text=pl.format("item {} of the list", c.many),
    )


def write(is_large: bool) -> None:
    t = table(5_000_000 if is_large else 1000)
    t.write_parquet("t.parquet")
    t.write_csv("t.csv")
    t.write_ndjson("t.jsonl")
    t.write_ipc("t.arrow")
    t.filter(c.many % 2 == 0).group_by("many").agg(z=c.v.sum()).write_parquet("u.parquet")


def cases(t: pl.LazyFrame, u: pl.LazyFrame) -> dict[str, tuple[pl.LazyFrame, str | None]]:
    """Each has SQL too, unless that would need an order of the rows."""
    return {
        "arithmetic": (t.select(v=c.v * 2.0 + c.w), "select v * 2.0 + w v from t"),
        "when": (
            t.select(v=pl.when(c.v > 0.5).then(c.w).otherwise(0.0)),
            "select if(v > 0.5, w, 0.0) v from t",
        ),
        "round": (t.select(v=c.v.round(2)), "select round(v, 2) v from t"),
        "pow": (t.select(v=c.v**1.7), "select pow(v, 1.7) v from t"),
        "fill-null": (t.select(v=c.w.fill_null(1.0)), "select coalesce(w, 1.0) v from t"),
        "is-in": (t.select(v=c.few.is_in([1, 5, 9, 33])), "select few in (1, 5, 9, 33) v from t"),
        "to-text": (t.select(v=c.many.cast(pl.String)), "select many::text v from t"),
        "upper": (t.select(v=c.text.str.to_uppercase()), "select upper(text) v from t"),
        "contains": (
            t.select(v=c.text.str.contains("77", literal=True)),
            "select contains(text, '77') v from t",
        ),
        "matches": (
            t.select(v=c.text.str.contains("7.7")),
            "select regexp_matches(text, '7.7') v from t",
        ),
        "replace": (
            t.select(v=c.text.str.replace_all("of", "from", literal=True)),
            "select replace(text, 'of', 'from') v from t",
        ),
        "substring": (t.select(v=c.text.str.slice(3, 6)), "select substring(text, 4, 6) v from t"),
        "split": (
            t.select(v=c.text.str.split(" ").list.get(1)),
            "select split_part(text, ' ', 2) v from t",
        ),
        "month": (t.select(v=c.time.dt.month()), "select month(time) v from t"),
        "floor-time": (
            t.select(v=c.time.dt.truncate("1h").dt.hour()),
            "select hour(date_trunc('hour', time)) v from t",
        ),
        "strftime": (
            t.select(v=c.time.dt.strftime("%Y-%m-%d")),
            "select strftime(time, '%Y-%m-%d') v from t",
        ),
        "sum": (t.select(v=c.v.sum()), "select sum(v) v from t"),
        "std": (t.select(v=c.v.std()), "select stddev(v) v from t"),
        "median": (t.select(v=c.v.median()), "select median(v) v from t"),
        "count-distinct": (t.select(v=c.many.n_unique()), "select count(distinct many) v from t"),
        "cum-sum": (
            t.select(v=c.v.cum_sum()),
            "select sum(v) over (rows unbounded preceding) v from t",
        ),
        "shift": (t.select(v=c.v.shift(1)), "select lag(v) over () v from t"),
        "fill-forward": (
            t.select(v=c.w.forward_fill()),
            "select last(w ignore nulls) over (rows unbounded preceding) v from t",
        ),
        "rolling": (t.select(v=c.v.rolling_max(24)), None),
        "sum-over": (
            t.select(v=c.v.sum().over("few")),
            "select sum(v) over (partition by few) v from t",
        ),
        "cum-sum-over": (t.select(v=c.v.cum_sum().over("few")), None),
        "filter": (t.filter(c.v > 0.5), "from t where v > 0.5"),
        "drop-nulls": (t.drop_nulls("w"), "from t where w is not null"),
        "nlargest": (t.top_k(100, by="v"), "from t order by v desc limit 100"),
        "sort": (t.sort("v", maintain_order=True), "from t order by v"),
        "sort-two": (t.sort("few", "time", maintain_order=True), "from t order by few, time"),
        "sort-text": (t.sort("text", maintain_order=True), "from t order by text"),
        "unique": (t.select(v=c.many).unique(), "select distinct many v from t"),
        "drop-duplicates": (t.unique("many", keep="first"), None),
        "group-few": (
            t.group_by(["few"]).agg(v=c.v.mean()),
            "select few, avg(v) v from t group by all",
        ),
        "group-many": (
            t.group_by(["many"]).agg(v=c.v.mean()),
            "select many, avg(v) v from t group by all",
        ),
        "group-two": (
            t.group_by(["few", "word"]).agg(v=c.v.max()),
            "select few, word, max(v) v from t group by all",
        ),
        "group-word": (
            t.group_by(["word"]).agg(v=c.v.sum()),
            "select word, sum(v) v from t group by all",
        ),
        "group-text": (
            t.group_by(["text"]).agg(v=c.v.sum()),
            "select text, sum(v) v from t group by all",
        ),
        "group-std": (
            t.group_by(["few"]).agg(v=c.v.std()),
            "select few, stddev(v) v from t group by all",
        ),
        "group-median": (
            t.group_by(["few"]).agg(v=c.v.median()),
            "select few, median(v) v from t group by all",
        ),
        "group-distinct": (
            t.group_by(["few"]).agg(v=c.many.n_unique()),
            "select few, count(distinct many) v from t group by all",
        ),
        "resample": (
            t.group_by(c.time.dt.truncate("1h")).agg(c.v.mean()),
            "select date_trunc('hour', time), avg(v) v from t group by 1",
        ),
        "melt": (t.unpivot(["v", "w"], index="few").rename({"value": "v"}), None),
        "join": (t.join(u, "many"), "from t join u using (many)"),
        "join-left": (t.join(u, "many", "left"), "from t left join u using (many)"),
        "join-semi": (t.join(u, "many", "semi"), "from t semi join u using (many)"),
        "read-csv": (pl.scan_csv("t.csv", try_parse_dates=True), "from 't.csv'"),
        "read-parquet": (pl.scan_parquet("t.parquet"), "from 't.parquet'"),
        "read-json": (pl.scan_ndjson("t.jsonl"), "from 't.jsonl'"),
        "read-ipc": (pl.scan_ipc("t.arrow"), None),
    }


def jobs() -> Iterator[Job]:
    db = duckdb.connect()
    db.sql("set enable_progress_bar = false")
    db.sql("create table t as from 't.parquet'; create table u as from 'u.parquet'")
    t, u = (pl.read_parquet(f"{name}.parquet").lazy() for name in "tu")
    for name, (frame, query) in cases(t, u).items():
        yield name, "Polars", frame.collect
        if query:
            yield name, "DuckDB", partial(lambda query: db.sql(query).to_arrow_table(), query)


def total(result: Any) -> float:
    v = pl.DataFrame(result)["v"]
    return float((v.str.len_chars() if v.dtype == pl.String else v).cast(pl.Float64).sum())
