//! Futures: waiting, cancelling, priorities, and tasks that submit tasks.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures_core::Stream;
use parking_lot::Mutex;
use tidemill::ErrorKind;
use tidemill::prelude::*;
use tidemill::runtime::{Future, Status};

use crate::support::*;

/// A running future that gives what is sent to it.
fn gate(runtime: &Runtime) -> (mpsc::Sender<u64>, Future<u64>) {
    let ((open, opened), (start, started)) = (mpsc::channel(), mpsc::channel());
    let opened = Mutex::new(opened);
    let waits =
        delayed(move || start.send(()).ok().and_then(|()| opened.lock().recv().ok()).unwrap_or(0));
    let future = runtime.submit(waits.memory(0).call(()));
    started.recv().unwrap();
    (open, future)
}

#[test]
fn futures_are_arguments_whatever_collection_they_are_of() {
    for runtime in every_runtime("8MiB") {
        let squares = runtime.map(|n: u64| n * n, 1..=4);
        let doubled = runtime.map(|n: u64| 2 * n, &squares);
        let (offset, bag) = (runtime.scatter(100u64), runtime.submit(Bag::range(0..3)));
        let array = runtime.submit(Array::full([2], 5u64).unwrap().sum(..).unwrap());
        let total = delayed(|all: Vec<u64>, offset: u64, bag: Vec<u64>, array: Values| {
            array.item::<u64>().map(|item| all.iter().chain(&bag).sum::<u64>() + offset + item)
        });
        assert_eq!(
            runtime.submit(total.try_call((doubled, &offset, bag, array))).wait().unwrap(),
            60 + 100 + 3 + 10
        );
        assert_eq!((gather(squares).unwrap(), offset.wait().unwrap()), (vec![1, 4, 9, 16], 100));
    }
}

#[test]
fn a_task_on_the_only_thread_waits_for_tasks_that_it_submits() {
    fn fibonacci(n: u64) -> tidemill::Result<u64> {
        if n < 2 {
            return Ok(n);
        }
        let runtime = Runtime::current()?;
        Ok(gather([n - 1, n - 2].map(|n| runtime.submit(delayed(fibonacci).try_call((n,)))))?
            .iter()
            .sum())
    }
    let squares = delayed(|| {
        gather(Runtime::current()?.map(|n: u64| n * n, 1..=4)).map(|all| all.iter().sum::<u64>())
    });
    for limit in ["2GiB", "16MiB"] {
        let runtime = limited(limit).threads(1).build().unwrap();
        for runtime in [runtime.with_scheduler(Scheduler::Sync), runtime] {
            assert_eq!(runtime.compute(squares.try_call(())).unwrap(), 30);
            assert_eq!(runtime.compute(delayed(fibonacci).try_call((12,))).unwrap(), 144);
        }
    }
}

#[test]
fn a_future_is_awaited_on_any_executor_even_inside_a_task() {
    fn on_tokio(runtime: Runtime) -> tidemill::Result<u64> {
        tokio::runtime::Builder::new_current_thread().build()?.block_on(async move {
            let one =
                tokio::spawn(runtime.submit(Delayed::value(1)).into_future()).await.unwrap()?;
            let mut rest = as_completed(runtime.map(|n: u64| n, [2, 2]));
            let (_, two) = std::future::poll_fn(|cx| std::pin::Pin::new(&mut rest).poll_next(cx))
                .await
                .unwrap();
            Ok(one + two? + runtime.submit(Bag::range(0..3).sum()).await?)
        })
    }
    let runtime = limited("64MiB").threads(1).build().unwrap();
    assert_eq!(on_tokio(runtime.clone()).unwrap(), 6);
    assert_eq!(runtime.compute(delayed(|| on_tokio(Runtime::current()?)).try_call(())).unwrap(), 6);
}

#[test]
fn results_come_as_they_complete_and_a_wait_can_time_out() {
    let runtime = roomy();
    let ((open_first, first), (open_second, second)) = (gate(&runtime), gate(&runtime));
    assert_eq!(
        first.wait_timeout(Duration::from_millis(1)).unwrap_err().kind(),
        ErrorKind::Timeout
    );
    assert_eq!(
        wait([&first, &second], Some(Duration::ZERO)).unwrap_err().kind(),
        ErrorKind::Timeout
    );
    assert_eq!(
        first.to_string(),
        format!("Future(job {}, running, 0 of 1 tasks done)", first.job().id())
    );

    let mut results =
        as_completed([first.clone(), second]).map(|(at, result)| (at, result.unwrap()));
    open_second.send(20).unwrap();
    assert_eq!(results.next(), Some((1, 20)));
    open_first.send(10).unwrap();
    assert_eq!((results.next(), results.next()), (Some((0, 10)), None));
    progress(&first);
    assert_eq!((first.status(), first.progress().tasks_done), (Status::Finished, 1));
}

#[test]
fn cancelling_or_failing_reaches_all_that_waits_however_long_the_chain() {
    let (runtime, next) = (roomy(), delayed(|n: u64| n + 1));
    let chain = |from: Future<u64>| (0..30_000).fold(from, |n, _| runtime.submit(next.call((n,))));

    let (open, first) = gate(&runtime);
    let (finished, dropped) = (chain(first.clone()), chain(first.clone()));
    assert_eq!(finished.status(), Status::Pending);
    drop(dropped);
    open.send(1).unwrap();
    assert_eq!(finished.wait().unwrap(), 30_001);

    let (open, first) = gate(&runtime);
    let cancelled = chain(first.clone());
    first.cancel();
    assert_eq!(first.status(), Status::Cancelled);
    drop(open);
    assert_eq!(cancelled.wait().unwrap_err().kind(), ErrorKind::Cancelled);

    let failed = runtime.submit(delayed(|| Err::<u64, _>("no luck")).try_call(()));
    assert_mentions(&gather([chain(failed)]).unwrap_err(), &["no luck"]);
}

#[test]
fn higher_priorities_go_first_and_only_a_detached_job_outlives_its_handle() {
    let runtime = limited("64MiB").threads(1).build().unwrap();
    let ((open, _blocker), (ran, order)) = (gate(&runtime), mpsc::channel());
    let note = delayed(move |name: String| ran.send(name).unwrap()).memory(0);
    runtime.with_priority(-1).submit(note.call(("low",))).detach();
    drop(runtime.submit(note.call(("dropped",))));
    runtime.submit(note.call(("plain",))).detach();
    runtime.with_priority(5).submit(note.call(("high",))).detach();
    drop(open);
    assert_eq!(Vec::from_iter(order.iter().take(3)), ["high", "plain", "low"]);
}

#[test]
fn a_result_is_released_with_its_last_handle() {
    let (runtime, token) = (roomy(), Arc::new(()));
    let first = runtime.scatter((Local(token.clone()), 0u8));
    let (large, second) = (runtime.scatter(vec![0u8; 1 << 20]), first.clone());
    assert!(runtime.stats().leased_bytes >= 1 << 20);
    drop((first, large));
    assert_eq!(Arc::strong_count(&token), 2);
    drop(second);
    assert_eq!((Arc::strong_count(&token), runtime.stats().leased_bytes), (1, 0));
}
