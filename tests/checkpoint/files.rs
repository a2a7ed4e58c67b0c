//! Checkpoints of reductions over files, and of outputs.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tidemill::prelude::*;

use super::saving;
use crate::support::*;

const STEPS: usize = 120;
const PLACES: usize = 20_000;

fn write_month(dir: &Path, month: usize, seed: u64) {
    let steps = Array::arange((month * STEPS) as i64, ((month + 1) * STEPS) as i64, 1).unwrap();
    let time = DataArray::new("time", ["time"], steps * 6)
        .unwrap()
        .with_attr("units", "hours since 2000-01-01");
    let values = Random::new(seed).normal([STEPS, PLACES]).unwrap();
    let t2m = DataArray::new("t2m", ["time", "place"], values).unwrap().with_coord(time).unwrap();
    roomy().scope(|| t2m.export(dir.join(format!("{month:02}.nc")), true)).unwrap();
}

#[test]
fn one_more_month_reads_only_that_month() {
    if child_argument().is_none() {
        return assert_passes(child(""));
    }
    type Reduce = fn(DataArray) -> tidemill::Result<DataArray>;
    let reductions: [Reduce; 3] = [
        |x| x.mean("time"),
        |x| (&x * &x)?.max(["time", "place"]),
        |x| x.group_by("time.season")?.mean(),
    ];
    for reduce in reductions {
        let dir = tempfile::tempdir().unwrap();
        let (dir, month_bytes) = (dir.path(), (STEPS * PLACES * 8) as f64);
        // How many months a run reads, whose answer must be that of a run without a checkpoint.
        let months_read = || {
            let open = || reduce(Dataset::open(dir.join("*.nc"))?.var("t2m")?);
            let lazy = roomy().scope(open).unwrap();
            let (got, read) = reading(|| saving(dir).compute(&lazy).unwrap().values.cast::<f64>());
            let wanted = roomy().compute(lazy).unwrap().values.cast::<f64>();
            assert!(
                got.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 1e-12)
                    && got.len() == wanted.len()
            );
            (read as f64 / month_bytes).floor()
        };
        (0..5).for_each(|month| write_month(dir, month, month as u64));
        assert!(months_read() >= 5.0);
        assert_eq!(months_read(), 0.0);
        write_month(dir, 5, 5);
        assert_eq!(months_read(), 1.0);
        let saved = bytes_in(&dir.join("saved"));
        for seed in 10..16 {
            write_month(dir, 2, seed);
            assert_eq!(months_read(), 1.0);
        }
        assert!(bytes_in(&dir.join("saved")) <= 2 * saved, "what is superseded is pruned");
    }
}

#[test]
fn a_fold_of_text_files_reads_only_those_that_are_new() {
    static LINES: AtomicU64 = AtomicU64::new(0);
    let dir = tempfile::tempdir().unwrap();
    let write =
        |name: &str, line: &str| std::fs::write(dir.path().join(name), line.repeat(1000)).unwrap();
    let run = || {
        let lines = Bag::read_text(dir.path().join("*.txt")).unwrap();
        let numbers = lines.map(|line| {
            LINES.fetch_add(1, Relaxed);
            line.parse::<u64>().unwrap()
        });
        (saving(dir.path()).compute(numbers.sum()).unwrap(), LINES.swap(0, Relaxed))
    };
    write("a.txt", "1\n");
    write("b.txt", "2\n");
    assert_eq!([run(), run()], [(3000, 2000), (3000, 0)]);
    write("d.txt", "4\n");
    assert_eq!(run(), (7000, 1000));
    write("a.txt", "3\n");
    assert_eq!(run(), (9000, 1000));
    std::fs::remove_file(dir.path().join("d.txt")).unwrap();
    assert_eq!(run(), (5000, 0));
}

#[test]
fn written_chunks_are_kept_unless_they_were_harmed() {
    static LEFT: AtomicU64 = AtomicU64::new(0);
    let doubled = || {
        let numbers = Array::arange(0.0, 1_600_000.0, 1.0).unwrap().rechunk([100_000]).unwrap();
        let double = |x: f64| {
            if x % 100_000.0 == 0.0 {
                assert!(LEFT.fetch_sub(1, Relaxed) > 0, "the run ends here");
            }
            2.0 * x
        };
        numbers.map(double)
    };
    for (name, is_harmed) in [("a.zarr", false), ("a.zarr", true), ("a.nc", false), ("a.nc", true)]
    {
        let dir = tempfile::tempdir().unwrap();
        let out = dir.path().join(name);
        let run = |chunks: u64| {
            LEFT.store(chunks, Relaxed);
            let export = || DataArray::new("x", ["n"], doubled())?.export(&out, false);
            saving(dir.path())
                .with_scheduler(Scheduler::Sync)
                .scope(export)
                .map(|()| chunks - LEFT.load(Relaxed))
        };
        assert!(run(10).is_err() && !out.exists());
        if is_harmed {
            let drafts = files_in(dir.path())
                .into_iter()
                .filter(|file| !file.starts_with(dir.path().join("saved")));
            // A chunk's file must not keep the end of a longer one.
            let more = if name == "a.zarr" { 7 } else { 0 };
            for file in drafts {
                std::fs::write(&file, vec![1; bytes_in(&file) as usize + more]).unwrap();
            }
        }
        assert_eq!(run(99).unwrap(), if is_harmed { 16 } else { 6 }, "{name}");
        let back = roomy()
            .scope(|| Dataset::open(&out)?.var("x")?.compute())
            .unwrap()
            .values
            .cast::<f64>();
        assert!(back.into_iter().eq((0..1_600_000).map(|n| 2.0 * f64::from(n))));
        assert_eq!(dir.path().read_dir().unwrap().count(), 2, "no draft is left");
    }
}
