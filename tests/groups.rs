//! One runtime that serves many: groups with their caps, deadlines, and spans.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tidemill::ErrorKind;
use tidemill::prelude::*;
use tidemill::runtime::Future;

use crate::support::{assert_mentions, limited, roomy};

const MIB: u64 = 1 << 20;

/// 64 MB that cannot be made again.
fn large() -> Bag<Vec<u8>> {
    Bag::range(0..640u64).repartition(64).map(|n| vec![n as u8; 100_000])
}

fn total(bag: &Bag<Vec<u8>>) -> Delayed<u64> {
    bag.map(|bytes| bytes.len() as u64).sum()
}

/// A job that runs until the sender is dropped.
fn held(runtime: &Runtime) -> (mpsc::Sender<()>, Future<bool>) {
    let (release, released) = mpsc::channel::<()>();
    let released = Mutex::new(released);
    (release, runtime.submit(delayed(move || released.lock().recv().is_err()).call(())))
}

#[test]
fn a_group_spills_at_its_own_limit_and_others_do_not() {
    let runtime = roomy();
    let tenant = runtime.group("small").memory_limit("16MiB").build().unwrap();
    let theirs = runtime.persist(&large()).unwrap();
    let ours = tenant.persist(&large()).unwrap();
    let usage = tenant.group_usage().unwrap();
    assert!(usage.leased_bytes <= 16 * MIB && usage.spilled_bytes > 44 * MIB, "{usage:?}");
    assert!(runtime.stats().leased_bytes > 60 * MIB && runtime.stats().spill.bytes < 64 * MIB);
    assert_eq!(tenant.compute(total(&ours)).unwrap(), 64_000_000);
    drop((ours, theirs));
    assert_eq!(tenant.group_usage(), Some(Default::default()));
}

#[test]
fn a_group_past_its_spill_limit_fails_alone() {
    let runtime = limited("32MiB").build().unwrap();
    for memory in ["16MiB", "1GiB"] {
        let tenant =
            runtime.group("thrifty").memory_limit(memory).spill_limit("8MiB").build().unwrap();
        let (ours, theirs) =
            (tenant.submit(large().persisted()), runtime.submit(large().persisted()));
        let error = ours.wait().map(drop).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Spill);
        assert_mentions(&error, &["`thrifty`", "spill limit of 8 MiB"]);
        assert_eq!(runtime.compute(total(&theirs.wait().unwrap())).unwrap(), 64_000_000);
        assert_eq!(tenant.group_usage(), Some(Default::default()));
    }
}

#[test]
fn a_task_too_large_for_its_group_harms_no_other() {
    let runtime = roomy();
    let tenant = runtime.group("small").memory_limit("4MiB").build().unwrap();
    let sum =
        Array::arange(0, 4_000_000i64, 1).unwrap().rechunk([Chunk::Whole]).unwrap().persisted();
    assert_eq!(tenant.compute(&sum).map(drop).unwrap_err().kind(), ErrorKind::Memory);
    assert_eq!(tenant.compute(Bag::range(0..5u64).sum()).unwrap(), 10);
    runtime.compute(&sum).unwrap();
}

#[test]
fn a_full_group_is_busy_until_a_job_ends() {
    let runtime = limited("1GiB").threads(4).build().unwrap();
    let tenant = runtime.group("queue").jobs_max(2).build().unwrap();
    let ((first, a), (second, b)) = (held(&tenant), held(&tenant));
    let error = tenant.compute(Bag::range(0..5u64).sum()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Busy);
    assert_mentions(&error, &["`queue`", "2 jobs"]);
    drop((first, second));
    assert!(a.wait().unwrap() && b.wait().unwrap());

    // What a task submits is in its group, and takes no place of its own.
    let nested = |last: u64| {
        let runtime = Runtime::current().unwrap();
        let squares: u64 = gather(runtime.map(|n: u64| n * n, 1..=last)).unwrap().iter().sum();
        (squares, runtime.group_usage().unwrap().jobs)
    };
    assert_eq!(tenant.compute(delayed(nested).call((4,))).unwrap(), (30, 1));
}

#[test]
fn a_job_is_stopped_at_its_deadline_whether_it_runs_or_waits() {
    let (runtime, other) = (roomy(), roomy());
    let soon = || runtime.with_timeout(Duration::from_millis(30));
    let endless = Bag::range(0..u64::MAX / 2).filter(|&n| std::hint::black_box(n) == 0).count();
    for runtime in
        [soon(), soon().with_scheduler(Scheduler::Sync), runtime.with_deadline(Instant::now())]
    {
        assert_eq!(runtime.compute(&endless).unwrap_err().kind(), ErrorKind::Deadline);
    }
    let (release, slow) = held(&other);
    let waiting = soon().submit(delayed(|done: bool| done).call((&slow,)));
    assert_eq!(waiting.wait().unwrap_err().kind(), ErrorKind::Deadline);
    drop(release);
    assert!(slow.wait().unwrap());
    assert_eq!(runtime.with_timeout(Duration::MAX).compute(Bag::range(0..5u64).sum()).unwrap(), 10);
    assert_eq!(runtime.stats().leased_bytes, 0);
}

#[test]
fn a_function_runs_in_its_stage_s_span_within_its_job_s_and_its_caller_s() {
    #[derive(Clone, Default)]
    struct Log(Arc<Mutex<Vec<u8>>>);
    impl std::io::Write for Log {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0.lock().write(bytes)
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    if crate::support::child_argument().is_none() {
        return crate::support::assert_passes(crate::support::child(""));
    }
    let log = Log::default();
    let writer = log.clone();
    tracing_subscriber::fmt()
        .with_ansi(false)
        .with_max_level(tracing::Level::DEBUG)
        .with_writer(move || writer.clone())
        .init();
    let tenant = roomy().group("acme").build().unwrap();
    let call = delayed(|| tracing::info!("inside")).name("greet").call(());
    tracing::info_span!("request").in_scope(|| tenant.compute(call)).unwrap();
    let log = String::from_utf8(log.0.lock().clone()).unwrap();
    assert!(log.contains(r#"request:job{id=1 group="acme"}:stage{name="greet"}"#), "{log}");
}
