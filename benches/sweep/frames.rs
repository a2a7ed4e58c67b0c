//! The cases of `on_frames.py`.

use std::path::Path;

use tidemill::Result;
use tidemill::frame::Expr;
use tidemill::prelude::*;

use crate::{Case, Sweep};

/// The sum of the column `v`, or of the lengths of its text.
fn total(table: Table) -> Result<f64> {
    let is_text = table.column("v")?.data_type().is_string();
    let number = if is_text { "length(v)" } else { "v::double" };
    let frame = DataFrame::from_batches(table.batches().to_vec())?;
    let sums = sql(&format!("select sum({number})::double s from t"), [("t", &frame)])?;
    Ok(sums.compute()?.values("s")?[0])
}

pub fn run(sweep: &Sweep, dir: &Path) -> Result<()> {
    let load = |name| sweep.runtime.persist(&DataFrame::read_parquet(dir.join(name))?);
    let (t, u) = (load("t.parquet")?, load("u.parquet")?);
    let v = |value: Expr| t.select([value.alias("v")]);
    let cases: &[Case<DataFrame>] = &[
        ("arithmetic", &|| v(col("v") * 2.0 + col("w"))),
        ("when", &|| v(when(col("v").gt(0.5), col("w")).otherwise(0.0))),
        ("round", &|| v(col("v").round(2))),
        ("pow", &|| v(col("v").pow(1.7))),
        ("fill-null", &|| v(col("w").fill_null(1.0))),
        ("is-in", &|| v(col("few").is_in([1, 5, 9, 33]))),
        ("to-text", &|| v(col("many").cast(DataType::Utf8View))),
        ("upper", &|| v(col("text").upper())),
        ("contains", &|| v(col("text").contains("77"))),
        ("matches", &|| v(col("text").matches("7.7"))),
        ("replace", &|| v(col("text").replace("of", "from"))),
        ("substring", &|| v(col("text").substring(3, 6))),
        ("split", &|| v(col("text").split_part(" ", 1))),
        ("month", &|| v(col("time").month())),
        ("floor-time", &|| v(col("time").floor_time("1h").hour())),
        ("strftime", &|| v(col("time").strftime("%Y-%m-%d"))),
        ("sum", &|| v(sum("v"))),
        ("std", &|| v(col("v").std())),
        ("median", &|| v(col("v").median())),
        ("count-distinct", &|| v(col("many").count_distinct())),
        ("cum-sum", &|| v(col("v").cum_sum())),
        ("shift", &|| v(col("v").shift(1))),
        ("fill-forward", &|| v(col("w").fill_forward())),
        ("rolling", &|| v(col("v").rolling(24).max())),
        ("sum-over", &|| v(sum("v").over(["few"]))),
        ("cum-sum-over", &|| v(col("v").cum_sum().over(["few"]))),
        ("filter", &|| t.filter(col("v").gt(0.5))),
        ("drop-nulls", &|| t.drop_nulls(["w"])),
        ("nlargest", &|| t.nlargest(100, "v")),
        ("sort", &|| t.sort(["v"])),
        ("sort-two", &|| t.sort(["few", "time"])),
        ("sort-text", &|| t.sort(["text"])),
        ("unique", &|| v(col("many"))?.unique()),
        ("drop-duplicates", &|| t.drop_duplicates(["many"])),
        ("group-few", &|| t.group_by(["few"]).agg([mean("v").alias("v")])),
        ("group-many", &|| t.group_by(["many"]).agg([mean("v").alias("v")])),
        ("group-two", &|| t.group_by(["few", "word"]).agg([max("v").alias("v")])),
        ("group-word", &|| t.group_by(["word"]).agg([sum("v").alias("v")])),
        ("group-text", &|| t.group_by(["text"]).agg([sum("v").alias("v")])),
        ("group-std", &|| t.group_by(["few"]).agg([col("v").std().alias("v")])),
        ("group-median", &|| t.group_by(["few"]).agg([col("v").median().alias("v")])),
        ("group-distinct", &|| t.group_by(["few"]).agg([col("many").count_distinct().alias("v")])),
        ("resample", &|| t.resample("time", "1h").agg([mean("v").alias("v")])),
        ("melt", &|| t.melt(["few"], ["v", "w"])?.rename("value", "v")),
        ("join", &|| t.join(&u, ["many"], JoinType::Inner)),
        ("join-left", &|| t.join(&u, ["many"], JoinType::Left)),
        ("join-semi", &|| t.join(&u, ["many"], JoinType::Semi)),
        ("read-csv", &|| DataFrame::read_csv(dir.join("t.csv"))),
        ("read-parquet", &|| DataFrame::read_parquet(dir.join("t.parquet"))),
        ("read-json", &|| DataFrame::read_json_lines(dir.join("t.jsonl"))),
        ("read-ipc", &|| DataFrame::read_ipc(dir.join("t.arrow"))),
    ];
    sweep.time(cases, total)
}
