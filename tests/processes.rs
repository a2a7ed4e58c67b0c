//! The `Processes` scheduler.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tidemill::prelude::*;
use tidemill::runtime::{Builder, LimitScope, yield_now};
use tidemill::{ErrorKind, worker_entry};

use crate::support::*;

fn processes(limit: &str) -> Builder {
    limited(limit).scheduler(Scheduler::Processes)
}

#[delayed]
fn own_id(_: u32) -> u32 {
    std::process::id()
}

#[test]
fn nine_numbers_make_exactly_two_groups() {
    worker_entry();
    let numbers = Bag::from_sequence_in(1..=9, 3).unwrap();
    let groups = numbers.group_by(|&n: &i32| String::from(if n <= 4 { "low" } else { "high" }));
    let counts = groups.map_groups(|_, numbers| numbers.count()).sort_by_key(|(_, count)| *count);
    let counts = processes("256MiB").build().unwrap().compute(counts).unwrap();
    assert_eq!(counts, [("low".into(), 4), ("high".into(), 5)]);
}

#[test]
fn a_task_that_ends_its_worker_fails_by_its_name_and_no_other() {
    worker_entry();
    let runtime = processes("256MiB").build().unwrap();
    let mut calls = Vec::from_iter((0..2000).map(own_id));
    calls.insert(1500, delayed(|| -> u32 { std::process::exit(7) }).name("quitter").call(()));
    let error = runtime.compute(calls).unwrap_err();
    assert_mentions(&error, &["`quitter`", "processes.rs", "3 times", "exit status: 7"]);
    assert!(error.kind() == ErrorKind::Crash && !error.to_string().contains("own_id"), "{error}");
    assert_ne!(runtime.compute(own_id(0)).unwrap(), std::process::id());
}

#[test]
fn a_worker_that_is_killed_is_replaced_and_only_its_task_runs_again() {
    worker_entry();
    let (dir, runtime) = (tempfile::tempdir().unwrap(), processes("256MiB").build().unwrap());
    let note = delayed(|dir: PathBuf, n: u32, input: Vec<u32>| {
        let is_first = std::fs::File::create_new(dir.join(n.to_string())).is_ok();
        if n == 300 && is_first {
            kill(std::process::id());
        }
        (is_first, input.len())
    });
    let input = delayed(|len| vec![7; len]);
    let calls = Vec::from_iter(
        (0..500).map(|n| note.call((dir.path().to_owned(), n, input.call((n as usize,))))),
    );
    let expected = Vec::from_iter((0..500).map(|n| (n != 300, n)));
    assert_eq!((runtime.compute(calls).unwrap(), runtime.stats().retries), (expected, 1));
}

#[test]
fn workers_end_with_their_runtime_and_with_a_parent_that_is_killed() {
    worker_entry();
    let runtime = processes("256MiB").build().unwrap();
    if child_argument().is_some() {
        let stuck = delayed(|| {
            eprintln!("{}", std::process::id());
            loop {
                std::thread::park();
            }
        });
        return runtime.compute(stuck.call(())).unwrap();
    }
    let workers =
        BTreeSet::from_iter(runtime.compute(Vec::from_iter((0..50).map(own_id))).unwrap());
    drop(runtime);
    assert!(!workers.into_iter().any(is_alive));

    let mut parent = child("").stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let worker = BufReader::new(parent.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    let worker: u32 = worker.parse().unwrap();
    let sockets = |table| std::fs::read_to_string(format!("/proc/{worker}/net/{table}")).unwrap();
    for held in std::fs::read_dir(format!("/proc/{worker}/fd"))
        .unwrap()
        .flat_map(|fd| fd?.path().read_link())
    {
        let Some(inode) = held.to_str().unwrap().strip_prefix("socket:[") else { continue };
        // A socket that has a name, by which others could reach it, has more after its number.
        let unnamed = format!(" {}", inode.trim_end_matches(']'));
        assert!(sockets("unix").lines().any(|line| line.ends_with(&unnamed)), "{held:?}");
    }
    parent.kill().unwrap();
    parent.wait().unwrap();
    eventually("the worker has ended", || (!is_alive(worker)).then_some(()));
}

#[test]
fn a_program_without_the_entry_is_told_so() {
    if child_argument().is_none() {
        return assert_passes(child(""));
    }
    assert_mentions(
        &processes("256MiB").build().unwrap_err(),
        &["`tidemill::worker_entry()`", "first thing in `main`"],
    );
}

#[test]
fn a_closure_that_captures_is_refused_before_any_work_with_its_place() {
    worker_entry();
    let (runtime, offset) = (processes("256MiB").build().unwrap(), 3);
    let (capturing, line) = (Bag::range(0..9).map(move |n| n + offset).sum(), line!());
    let error = runtime.compute((own_id(0), capturing)).unwrap_err();
    assert_mentions(&error, &[&format!("processes.rs:{line}:"), "captures values", "map_with"]);
    let (capturing, line) = (delayed(move |id: u32| u64::from(id) + offset), line!());
    assert_mentions(
        &runtime.compute(capturing.call((own_id(0),))).unwrap_err(),
        &[&format!("processes.rs:{line}:")],
    );
    assert_eq!(runtime.stats().actors, 0);

    let bag = Bag::range(0..9)
        .filter_with(offset, |least, n| n >= least)
        .map_with(offset, |offset, n| n + offset);
    let array = Array::arange(0, 3, 1).unwrap().map_with(offset, |offset, n: u64| n + offset);
    assert_eq!(runtime.compute((bag.sum(), array)).unwrap(), (51, vec![3u64, 4, 5].into()));
    let stuck = runtime.compute(delayed(|| Local(1)).call(())).unwrap_err();
    assert_mentions(&stuck, &["cannot send its result back", "cannot leave this process"]);
}

#[test]
fn a_cancelled_job_stops_in_its_worker_and_leaves_nothing() {
    worker_entry();
    let (dir, runtime) = (tempfile::tempdir().unwrap(), processes("256MiB").build().unwrap());
    let endless = delayed(|began: PathBuf, _: Vec<u8>| {
        std::fs::write(began, "").unwrap();
        while yield_now().is_ok() {}
    });
    let (began, large) = (dir.path().join("began"), delayed(|| vec![1u8; 1 << 20]).call(()));
    let future = runtime.submit(endless.call((began.clone(), large)));
    eventually("it has begun", || began.exists().then_some(()));
    future.cancel();
    assert_eq!(future.wait().unwrap_err().kind(), ErrorKind::Cancelled);
    let stats = runtime.stats();
    assert!(
        stats.spill.written_bytes > 1 << 20
            && stats.spill.bytes < 16 << 10
            && stats.leased_bytes == 0,
        "{stats:?}"
    );
}

#[test]
fn a_job_with_a_checkpoint_goes_on_with_the_files_that_workers_have_written() {
    worker_entry();
    let dir = tempfile::tempdir().unwrap();
    let (store, fault) = (dir.path().join("out.zarr"), dir.path().join("fault"));
    let numbers = Array::arange(0.0, 4e6, 1.0).unwrap().rechunk(250_000).unwrap();
    let faulty = numbers.map_with(fault.clone().into_os_string(), |fault, x: f64| {
        assert!(
            x != 3.9e6 || std::path::Path::new(fault).with_extension("mended").exists(),
            "not yet"
        );
        x.sqrt().sin()
    });
    let saving =
        || processes("256MiB").threads(1).checkpoint(dir.path().join("saved")).build().unwrap();
    assert_eq!(
        saving().compute(faulty.to_zarr(&store).unwrap()).unwrap_err().kind(),
        ErrorKind::Panic
    );
    std::fs::write(fault.with_extension("mended"), "").unwrap();
    let runtime = saving();
    runtime.compute(faulty.to_zarr(&store).unwrap()).unwrap();
    assert!(runtime.stats().restored >= 10, "{:?}", runtime.stats());
    assert_eq!(
        roomy().compute(Array::from_zarr(&store).unwrap()).unwrap(),
        roomy().compute(faulty).unwrap()
    );
}

/// The proportional set sizes of a process and its children.
fn summed_pss(parent: u32) -> u64 {
    let read = |path: String| std::fs::read_to_string(path).unwrap_or_default();
    let tasks = std::fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let children =
        String::from_iter(tasks.map(|task| read(format!("{}/children", task.path().display()))));
    let pss = |id: &str| {
        read(format!("/proc/{id}/smaps_rollup"))
            .split_once("\nPss:")?
            .1
            .split_whitespace()
            .next()?
            .parse::<u64>()
            .ok()
    };
    children.split_whitespace().chain([&*parent.to_string()]).filter_map(pss).sum::<u64>() << 10
}

#[test]
fn one_limit_covers_all_the_workers() {
    worker_entry();
    const LIMIT: u64 = 192 << 20;
    if child_argument().is_some() {
        let runtime =
            processes("192MiB").threads(4).limit_scope(LimitScope::Process).build().unwrap();
        let rows = Array::arange(0.0, 4e7, 1.0)
            .unwrap()
            .reshape([4000, 10_000])
            .unwrap()
            .rechunk([50, 10_000])
            .unwrap();
        let columns = runtime.persist(&rows).unwrap().rechunk([4000, 100]).unwrap();
        let turned = columns
            .map_blocks(|block: tidemill::array::ndarray::ArrayView2<f64>| block.to_owned())
            .unwrap();
        assert_eq!(
            runtime.compute(turned.max(..).unwrap()).unwrap().item::<f64>().unwrap(),
            4e7 - 1.0
        );
        let keys =
            Bag::range(0..3_000_000).map(|n| format!("key {}", n % 1_000_000)).distinct().count();
        assert_eq!(runtime.compute(keys).unwrap(), 1_000_000);
        let hungry = delayed(|fill: u8| std::hint::black_box(vec![fill; 60 << 20]).len());
        assert_eq!(
            runtime.compute(Vec::from_iter((1..9).map(|fill| hungry.call((fill,))))).unwrap(),
            [60 << 20; 8]
        );
        return;
    }
    let (mut program, has_ended) =
        (child("").stdout(Stdio::null()).spawn().unwrap(), AtomicBool::new(false));
    let (id, mut peak) = (program.id(), 0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !has_ended.load(Relaxed) {
                peak = peak.max(summed_pss(id));
            }
        });
        let status = program.wait();
        has_ended.store(true, Relaxed);
        assert!(status.unwrap().success());
    });
    assert!((60 << 20..=LIMIT).contains(&peak), "the peak was {} MiB", peak >> 20);
}
