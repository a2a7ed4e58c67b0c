//! One suite, which every scheduler must give the same answers to.

use std::path::{Path, PathBuf};

use tidemill::array::ndarray::ArrayView2;
use tidemill::frame::arrow::array::RecordBatch;
use tidemill::prelude::*;
use tidemill::{ErrorKind, Result, worker_entry};

use crate::servers::Dask;
use crate::support::*;
use crate::text;

#[delayed]
fn sum_of_squares(last: u64) -> Result<u64> {
    Ok(gather(Runtime::current()?.map(|n: u64| n * n, 1..=last))?.iter().sum())
}

fn delayed_calls() -> Result<()> {
    let (leaf, add) =
        (delayed(|n: u64| vec![n; 1 + (n as usize % 7) * 9000]), delayed(|a: u64, b: u64| a + b));
    let mut sums = Vec::from_iter((0..256).map(|n| leaf.call((n,)).map(|all| all[all.len() - 1])));
    while sums.len() > 1 {
        sums = sums.chunks(2).map(|pair| add.call((&pair[0], &pair[1]))).collect();
    }
    assert_eq!((&sums[0], sum_of_squares(4)).compute()?, (255 * 128, 30));

    let read = delayed(|path: PathBuf| std::fs::read(path))
        .name("read")
        .try_call((PathBuf::from("/no/such/file"),));
    let missing = read.compute().unwrap_err();
    assert_mentions(&missing, &["`read`", "schedulers.rs"]);
    assert_eq!(
        missing.downcast_ref::<std::io::Error>().unwrap().kind(),
        std::io::ErrorKind::NotFound
    );
    let panic =
        delayed(|n: u32| assert!(n > 9, "{n} is too few")).call((1,)).compute().unwrap_err();
    assert!(
        panic.kind() == ErrorKind::Panic && panic.to_string().contains("1 is too few"),
        "{panic}"
    );
    Ok(())
}

fn futures(runtime: &Runtime) -> Result<()> {
    let (squares, table) =
        (runtime.map(|n: usize| n * n, 1..=40), runtime.scatter(Vec::from_iter(0..200_000u64)));
    let pick = delayed(|places: Vec<usize>, table: Vec<u64>| {
        places.iter().map(|&at| table[at]).sum::<u64>()
    });
    let total = runtime.submit(pick.call((&squares, &table)));
    assert_eq!(total.clone().wait()?, 22_140);
    assert!(total.progress().ended && total.progress().tasks_done == total.progress().tasks_total);
    let pair = Delayed::from(runtime.submit((Bag::range(0..5).sum(), Bag::range(0..5).count())));
    assert_eq!(pair.map(|(sum, count)| sum / count).compute()?, 2);
    assert_eq!(as_completed(squares).map(|(_, square)| square.unwrap()).max(), Some(1600));
    Ok(())
}

fn bags(dir: &Path) -> Result<String> {
    let words = Bag::range(0..400_000).map(|n| format!("word {}", n * n % 10_007)).persist()?;
    let groups = words
        .group_by(Clone::clone)
        .map_groups(|_, all| all.count())
        .sort_by_key(|(word, _)| word.clone());
    groups.to_json_lines(dir.join("groups.jsonl")).compute()?;
    let groups = Bag::<(String, usize)>::read_json_lines(dir.join("groups.jsonl"))?.compute()?;
    assert_eq!((groups.len(), groups.iter().map(|group| group.1).sum::<usize>()), (5004, 400_000));
    Ok(format!("{groups:?}"))
}

fn rechunk(dir: &Path) -> Result<()> {
    let whole = Array::arange(0, 6_000_000, 1)?.reshape([2000, 3000])?;
    let columns = whole.rechunk([20, 3000])?.persist()?.rechunk([2000, 30])?;
    let columns = columns.map_blocks(|block: ArrayView2<i32>| block.to_owned())?;
    (columns.to_npy(dir.join("columns.npy")), columns.to_zarr(dir.join("columns.zarr"))?)
        .compute()?;
    let expected = roomy().compute(whole)?;
    for got in [
        columns,
        Array::from_npy(dir.join("columns.npy"))?,
        Array::from_zarr(dir.join("columns.zarr"))?,
    ] {
        assert!(got.compute()? == expected);
    }
    Ok(())
}

/// Four years of days, whose anomalies are -1.5, -0.5, 0.5 and 1.5 by the year.
pub fn weather() -> Result<DataArray> {
    let days = Array::arange(0.0, 4.0 * 365.0, 1.0)?;
    let time = DataArray::new("time", ["time"], days)?
        .with_attr("units", "days since 2001-01-01")
        .with_attr("calendar", "noleap");
    let values =
        Array::from_fn([4 * 365, 30, 40], |at| (at[0] / 365 + at[0] % 365 + at[1] * at[2]) as f32)?;
    DataArray::new("t2m", ["time", "y", "x"], values)?.with_coord(time)
}

fn anomaly(dir: &Path) -> Result<()> {
    weather()?.to_netcdf(dir.join("t2m.nc"))?.compute()?;
    let days = Dataset::open(dir.join("t2m.nc"))?.var("t2m")?.group_by("time.dayofyear")?;
    (&days - days.mean()?)?.to_zarr(dir.join("anomaly.zarr"))?.compute()?;
    let expected = Array::from_fn([4 * 365, 30, 40], |at| (at[0] / 365) as f32 - 1.5)?;
    assert!(
        Dataset::open(dir.join("anomaly.zarr"))?.var("t2m")?.data().compute()?
            == roomy().compute(expected)?
    );
    Ok(())
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Trip {
    id: i64,
    zone: i64,
    miles: i64,
    note: String,
}

pub fn trips(count: u64) -> Result<DataFrame> {
    let trip = |n: u64| {
        let id = n as i64;
        Trip {
            id,
            zone: id % 7,
            miles: id * 7919 % 1000,
            note: format!("trip {}", n.wrapping_mul(0x9e37_79b9_7f4a_7c15)),
        }
    };
    DataFrame::from_bag(&Bag::range(0..count).map(trip))
}

fn join_and_sort(dir: &Path) -> Result<String> {
    trips(300_000)?.to_csv(dir.join("trips.csv")).compute()?;
    let trips = DataFrame::read_csv(dir.join("trips.csv"))?;
    let next =
        trips.select([(col("id") - 1).alias("id"), col("miles").alias("next")])?.persist()?;
    let joined = trips.join(&next, ["id"], JoinType::Inner)?;
    let by_zone = joined
        .group_by(["zone"])
        .agg([count(), (col("miles") * col("next")).sum().alias("both")])?
        .sort(["zone"])?;
    let sorted = trips.sort(["miles", "note"])?;
    let writes = (
        sorted.to_parquet(dir.join("sorted.parquet")),
        trips.to_parquet(dir.join("zones")).partition_by(["zone"])?,
    );
    let (by_zone, joined, _) = (by_zone, joined.len(), writes).compute()?;
    assert_eq!(
        (joined, DataFrame::read_parquet(dir.join("zones"))?.len().compute()?),
        (299_999, 300_000)
    );

    let sorted = DataFrame::read_parquet(dir.join("sorted.parquet"))?.to_bag::<Trip>().compute()?;
    assert!(
        sorted.len() == 300_000 && sorted.is_sorted_by_key(|trip| (trip.miles, trip.note.clone()))
    );
    let first = trips.map_partitions_with(1, |&rows, batch: RecordBatch| {
        Ok::<_, tidemill::Error>(batch.slice(0, rows.min(batch.num_rows())))
    })?;
    assert_eq!(first.to_bag::<Trip>().take(1).compute()?[0].id, 0);
    assert_eq!(
        trips.sample(0.1, 7)?.len().compute()?,
        roomy().compute(trips.sample(0.1, 7)?.len())?
    );
    let matrix = trips.select(["zone", "miles"])?.to_array(DType::I64)?.sum(0)?.compute()?;
    Ok(format!(
        "{} {matrix:?} {:?}",
        text(&by_zone),
        Vec::from_iter(sorted.iter().map(|trip| trip.id))
    ))
}

fn suite(runtime: &Runtime) -> Vec<String> {
    let dir = tempfile::tempdir().unwrap();
    let all = || {
        delayed_calls()?;
        futures(runtime)?;
        rechunk(dir.path())?;
        anomaly(dir.path())?;
        Ok::<_, tidemill::Error>(vec![bags(dir.path())?, join_and_sort(dir.path())?])
    };
    let answers =
        runtime.scope(all).unwrap_or_else(|error| panic!("on {}: {error}", runtime.scheduler()));
    assert!(!files_in(dir.path()).iter().any(|file| file.to_string_lossy().contains(".tidemill")));
    answers
}

#[test]
fn all_four_give_the_same_answers() {
    worker_entry();
    let runtime = limited("192MiB").build().unwrap();
    let expected = suite(&runtime.with_scheduler(Scheduler::Sync));
    assert!(suite(&runtime) == expected);
    assert!(suite(&runtime.with_scheduler(Scheduler::Processes)) == expected);

    let Some(dask) = Dask::start(&[]) else { return };
    let runtime = dask.client().build().unwrap();
    assert!(suite(&runtime) == expected);
    assert_eq!(files_in(&dask.shared_dir()), [] as [PathBuf; 0]);
    drop(runtime);
    assert_eq!(dask.shared_dir().read_dir().unwrap().count(), 0);
}

#[test]
fn a_query_whose_later_part_captures_is_refused_before_its_first() {
    worker_entry();
    let (runtime, rows) = (limited("256MiB").scheduler(Scheduler::Processes).build().unwrap(), 1);
    let sorted = trips(1000).unwrap().sort(["miles"]).unwrap();
    let first = sorted.map_partitions(move |batch| {
        Ok::<_, tidemill::Error>(batch.slice(0, rows.min(batch.num_rows())))
    });
    assert_mentions(
        &runtime.compute(first.unwrap().len()).unwrap_err(),
        &["schedulers.rs", "captures values"],
    );
    assert_eq!(runtime.stats().actors, 0);
}

#[test]
fn types_that_only_a_worker_finds_to_be_wider_are_widened() {
    worker_entry();
    let dir = tempfile::tempdir().unwrap();
    let rows = String::from_iter(
        (0..2_000_000).map(|n| if n == 1_500_000 { "0.5,\"a\nb\"\n" } else { "1,text\n" }),
    );
    std::fs::write(dir.path().join("t.csv"), format!("x,y\n{rows}")).unwrap();
    let total =
        DataFrame::read_csv(dir.path().join("t.csv")).unwrap().select([sum("x"), count()]).unwrap();
    let runtime = limited("256MiB").scheduler(Scheduler::Processes).build().unwrap();
    assert_eq!(text(&runtime.compute(total).unwrap()), "1999999.5,2000000");
}
