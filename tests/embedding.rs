//! A runtime inside another program: beside its memory, on its executor, and gone without a trace.
#![cfg(target_os = "linux")]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tidemill::ErrorKind;
use tidemill::prelude::*;
use tidemill::runtime::{Event, LimitScope};

use crate::support::*;

const MIB: u64 = 1 << 20;

fn count(dir: &str) -> usize {
    std::fs::read_dir(dir).unwrap().count()
}

/// 512 MiB that spill, and their sum.
fn spill_and_sum(runtime: &Runtime) {
    let numbers = runtime.persist(&Array::arange(0, 1i64 << 26, 1).unwrap()).unwrap();
    let sum = runtime.compute(numbers.sum(..).unwrap()).unwrap().item::<i64>().unwrap();
    assert!(sum == (1 << 25) * ((1 << 26) - 1) && runtime.stats().spill.written_bytes > 0);
}

#[test]
fn both_kinds_of_limit_hold_beside_a_host_of_a_gibibyte() {
    if child_argument().is_none() {
        return assert_passes(child(""));
    }
    let host = std::hint::black_box(vec![1u8; 1 << 30]);
    let before = peak_resident_bytes();
    spill_and_sum(&limited("128MiB").build().unwrap());
    let rise = peak_resident_bytes() - before;
    // The program's code and the threads' stacks are not in the ledger.
    assert!(rise <= (128 + 12) * MIB, "{} MiB", rise / MIB);

    spill_and_sum(&limited("1280MiB").limit_scope(LimitScope::Process).build().unwrap());
    assert!(peak_resident_bytes() <= 1280 * MIB);
    let error = limited("128MiB").limit_scope(LimitScope::Process).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Memory);
    drop(host);
}

#[test]
fn runtimes_come_and_go_side_by_side_and_leave_no_thread_or_descriptor() {
    if child_argument().is_none() {
        return assert_passes(child(""));
    }
    // The first runtime makes a pipe for signals that the whole process keeps.
    let (dir, threads) = (tempfile::tempdir().unwrap(), count("/proc/self/task"));
    roomy().compute(Bag::range(0..5u64).sum()).unwrap();
    let descriptors = count("/proc/self/fd");
    for round in 0..20 {
        let runtimes = [
            limited("16MiB").checkpoint(dir.path()).build().unwrap(),
            limited("16MiB").build().unwrap(),
        ];
        let numbers = Array::arange(0, 4_000_000i64 + round, 1).unwrap();
        let timed =
            runtimes.each_ref().map(|runtime| runtime.with_timeout(Duration::from_secs(600)));
        let held = gather(timed.iter().map(|runtime| runtime.submit(numbers.persisted()))).unwrap();
        runtimes[1].submit(endless()).detach();
        drop((held, timed));
    }
    // A thread that has been joined may be listed for a moment longer.
    while count("/proc/self/task") > threads {
        std::thread::yield_now();
    }
    assert_eq!(count("/proc/self/fd"), descriptors);
}

fn endless() -> Delayed<u64> {
    Bag::range(0..u64::MAX / 2).filter(|&n| std::hint::black_box(n) == 0).count()
}

#[test]
fn an_idle_runtime_gives_back_what_it_took_and_never_wakes() {
    if child_argument().is_none() {
        return assert_passes(child(""));
    }
    let own = std::fs::read_link("/proc/thread-self").unwrap();
    let wakings = || {
        let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        let others = threads.filter(|thread| !own.ends_with(thread.file_name()));
        let status = String::from_iter(
            others.flat_map(|thread| std::fs::read_to_string(thread.path().join("status"))),
        );
        String::from_iter(status.lines().filter(|line| line.contains("ctxt_switches")))
    };
    let runtime = limited("128MiB")
        .limit_scope(LimitScope::Process)
        .observer(|_: &Event<'_>| {})
        .build()
        .unwrap();
    roomy().compute(Bag::range(0..5u64).sum()).unwrap();
    let holdings = || {
        let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
        let pages: u64 = pages.split(' ').nth(1).unwrap().parse().unwrap();
        (count("/proc/self/task"), count("/proc/self/fd"), pages * 4096)
    };
    let before = holdings();
    spill_and_sum(&runtime.with_timeout(Duration::from_secs(600)));
    // Only time can show that nothing happens. The first seconds let the threads go to sleep.
    let is_still = |_| {
        let before = wakings();
        std::thread::sleep(Duration::from_millis(1500));
        wakings() == before
    };
    assert!((0..4).any(is_still));
    let after = holdings();
    assert!(after.0 <= before.0 && after.1 <= before.1, "{before:?} {after:?}");
    assert!(after.2 <= before.2 + 16 * MIB, "{before:?} {after:?}");
    spill_and_sum(&runtime);
}

#[test]
fn dropping_a_job_that_has_spilled_frees_all_that_it_held() {
    let runtime = limited("16MiB").build().unwrap();
    let job = runtime.submit(Bag::range(0..u64::MAX / 2).map(|n| vec![n; 1000]).persisted());
    while runtime.stats().spill.bytes == 0 {
        std::thread::yield_now();
    }
    drop(job);
    while (runtime.stats().leased_bytes, runtime.stats().spill.bytes) != (0, 0) {
        std::thread::yield_now();
    }
}

#[test]
fn one_job_s_panic_harms_none_beside_it_on_the_host_s_executor() {
    let (runtime, host) = (roomy(), tokio::runtime::Builder::new_current_thread().build().unwrap());
    let job = |n: u64| {
        let sum =
            Bag::range(0..100_000 + n).map(|n| if n == 100_005 { panic!("no") } else { n }).sum();
        host.spawn(runtime.submit(sum).into_future())
    };
    for (n, job) in (0..).zip(Vec::from_iter((0..12).map(job))) {
        let wanted = if n > 5 { Err(ErrorKind::Panic) } else { Ok((0..100_000 + n).sum()) };
        assert_eq!(host.block_on(job).unwrap().map_err(|error| error.kind()), wanted);
    }
}

#[test]
fn closing_cancels_what_runs_and_what_comes() {
    let runtime = roomy();
    let running = runtime.submit(endless());
    runtime.close();
    for result in [running.wait(), runtime.compute(endless())] {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Cancelled);
    }
}

#[test]
fn an_io_error_is_retried_if_it_may_pass() {
    use std::io::ErrorKind::{NotFound, TimedOut};
    for (kind, wanted) in [(TimedOut, Ok(3)), (NotFound, Err(ErrorKind::Io))] {
        let attempts = std::sync::Arc::new(AtomicU64::new(0));
        let counted = attempts.clone();
        let flaky = crate::stages::stage("read", 1, move |_| match counted.fetch_add(1, Relaxed) {
            0 | 1 => Err(tidemill::Error::io("read", "in.nc".as_ref(), kind.into())),
            _ => Ok(()),
        });
        let result = roomy().start(crate::stages::graph_of(flaky)).wait();
        assert_eq!(result.map(|_| attempts.load(Relaxed)).map_err(|error| error.kind()), wanted);
    }
}

#[test]
#[cfg(feature = "metrics")]
fn metrics_count_jobs_by_group_and_outcome() {
    let metrics = tidemill::Metrics::new();
    let runtime = limited("64MiB").observer(metrics.clone()).build().unwrap();
    let tenant = runtime.group("a\"b\nc").build().unwrap();
    tenant.compute(Bag::range(0..5u64).sum()).unwrap();
    runtime.with_timeout(Duration::ZERO).compute(endless()).unwrap_err();
    let text = metrics.encode(&runtime);
    for line in [
        r#"tidemill_job_duration_seconds_count{group="a\"b\nc",outcome="finished"} 1"#,
        r#"tidemill_job_duration_seconds_count{group="",outcome="deadline"} 1"#,
        "tidemill_jobs_running 0",
        "tidemill_memory_limit_bytes 67108864",
    ] {
        assert!(text.lines().any(|own| own == line), "{line} is not in {text}");
    }
}
