//! Delayed functions: their arguments, their sharing, and their failures.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Barrier, mpsc};

use parking_lot::Mutex;
use tidemill::ErrorKind;
use tidemill::prelude::*;

use crate::support::*;

#[delayed]
fn add(a: i64, b: i64) -> i64 {
    a + b
}

#[delayed]
fn longest<T: tidemill::runtime::Data + AsRef<str>>(words: Vec<T>) -> Option<T> {
    words.into_iter().max_by_key(|word| word.as_ref().len())
}

#[delayed(name = "parse a number", retries = 1, memory = "1MiB")]
fn parse(text: String) -> Result<i64, std::num::ParseIntError> {
    text.parse()
}

#[test]
fn arguments_may_be_plain_delayed_or_tuples_and_vecs_of_them() {
    let (three, word) = (add(1, 2), Delayed::value("tidemill".to_owned()));
    let mixed = delayed(|(a, (b, c)): (i64, (String, i64)), all: Vec<i64>, plain: Vec<u8>| {
        format!("{a} {b} {c} {all:?} {plain:?}")
    });
    let all = vec![add(&three, 1), three.clone(), parse("5")];
    let text = mixed.call(((7, (&word, &three)), &all, vec![9]));
    let (quotient, rest) = delayed(|a: i64, b: i64| (a / b, a % b)).call((17, &three)).split();
    for runtime in every_runtime("2MiB") {
        assert_eq!(runtime.compute(&text).unwrap(), "7 tidemill 3 [4, 3, 5] [9]");
        assert_eq!(runtime.compute((&rest, add(&quotient, &rest), &rest)).unwrap(), (2, 7, 2));
        let words = vec![word.clone(), word.map(|word| word.repeat(2))];
        assert_eq!(
            runtime.compute(longest::<String, _>(words)).unwrap().unwrap(),
            "tidemilltidemill"
        );
    }
}

#[test]
fn a_shared_handle_runs_once_across_collections_and_two_calls_run_twice() {
    for runtime in every_runtime("8MiB") {
        let calls = Arc::new(AtomicU32::new(0));
        let counter = calls.clone();
        let next = delayed(move || vec![counter.fetch_add(1, SeqCst) + 1]);
        let (shared, other) = (next.call(()), next.call(()));
        let through_a_bag = Bag::from_delayed([shared.clone(), other]).sum();
        let both = delayed(|sum: u64, first: Vec<u32>| (sum, first)).call((through_a_bag, &shared));
        let ones = Array::ones([3], DType::U8).unwrap();
        let (first, (sum, again), ones) = runtime.compute((&shared, both, ones)).unwrap();
        assert_eq!((calls.load(SeqCst), sum, first, ones), (2, 3, again, vec![1u8; 3].into()));

        let kept = runtime.persist(&shared).unwrap();
        assert_eq!(
            (runtime.compute(&kept).unwrap(), runtime.compute(&kept).unwrap()),
            (vec![3], vec![3])
        );
    }
}

#[test]
fn closures_of_one_type_that_capture_different_values_are_different_tasks() {
    let constant = |value: i64| delayed(move || value).call(());
    let difference = delayed(|a: i64, b: i64| a - b).call((constant(8), constant(3)));
    for runtime in every_runtime("1MiB") {
        assert_eq!(runtime.compute(&difference).unwrap(), 5);
    }
    let encoded =
        |lazy: Delayed<i64>| roomy().scope(|| lazy.graph()?.stages().next().unwrap().encode());
    assert_mentions(
        &encoded(difference).unwrap_err(),
        &["the closure at tests/delayed.rs:", "captures"],
    );
    assert!(encoded(add(1, add(2, 3))).is_ok());
}

#[test]
fn a_chain_of_a_million_calls_needs_no_deep_stack() {
    let chain = (0..1_000_000).fold(Delayed::value(0), |sum, _| add(sum, 1));
    assert_eq!(roomy().compute(chain).unwrap(), 1_000_000);
}

#[test]
fn a_failure_names_the_call_and_its_place_and_the_runtime_goes_on() {
    for runtime in every_runtime("2MiB") {
        let (bad, line) = (parse("many"), line!());
        let error = runtime.compute(add(bad, 1)).unwrap_err();
        assert_mentions(
            &error,
            &[
                &format!("`parse a number` (created at tests/delayed.rs:{line}:"),
                "failed 2 times: invalid digit",
            ],
        );
        assert!(
            error.kind() == ErrorKind::Function
                && error.downcast_ref::<std::num::ParseIntError>().is_some()
        );

        let fails = delayed(|n: u32| -> u32 { panic!("task {n} broke") });
        let error =
            runtime.compute((0..50).map(|n| fails.call((n,))).collect::<Vec<_>>()).unwrap_err();
        assert_mentions(
            &error,
            &["`closure` (created at tests/delayed.rs:", "panicked: task 0 broke"],
        );
        assert_eq!(runtime.compute(add(20, 22)).unwrap(), 42);

        let hinted = |size| runtime.compute(delayed(|| 1).memory(size).call(()));
        assert_mentions(&hinted("plenty").unwrap_err(), &["`plenty` is not a size"]);
        assert_mentions(&hinted("8GiB").unwrap_err(), &["needs 8 GiB of memory"]);
    }
}

#[test]
fn a_retry_gets_its_arguments_again() {
    let attempts = AtomicU32::new(0);
    let flaky = delayed(
        move |word: String| {
            if attempts.fetch_add(1, SeqCst) < 2 { Err("not yet") } else { Ok(word) }
        },
    );
    assert_eq!(
        roomy().compute(flaky.retries(2).try_call((Delayed::value("kept".to_owned()),))).unwrap(),
        "kept"
    );
}

#[test]
fn the_last_reader_takes_a_value_without_a_copy() {
    let made = delayed(|| {
        let bytes = vec![1u8; 1 << 20];
        (bytes.as_ptr() as usize, bytes)
    });
    let (address, bytes) = made.call(()).split();
    let (address, bytes) = roomy().compute((address, bytes.map(|bytes| bytes))).unwrap();
    assert_eq!(address, bytes.as_ptr() as usize);
}

#[test]
fn a_value_that_cannot_be_serialized_passes_as_local() {
    let runtime = limited("1MiB").build().unwrap();
    let model =
        delayed(|| Local(Arc::new(Mutex::new(std::io::Cursor::new(vec![3u8; 4 << 20]))))).call(());
    let len = model.map(|model| model.lock().get_ref().len());
    assert_eq!((runtime.compute(len).unwrap(), runtime.stats().spill.written_bytes), (4 << 20, 0));
}

#[test]
fn seven_calls_run_at_once_on_seven_threads() {
    let all_here = Barrier::new(7);
    let meet = delayed(move |day: i64| (all_here.wait(), day).1).memory("1MiB");
    let total = delayed(|days: Vec<i64>| days.iter().sum::<i64>())
        .call((Vec::from_iter((0..7).map(|day| meet.call((day,)))),));
    assert_eq!(limited("64MiB").threads(7).build().unwrap().compute(total).unwrap(), 21);
}

#[test]
fn a_slow_call_among_quick_ones_holds_none_of_them_up() {
    // The slow one ends only when every other has, wherever in a batch it is.
    const CALLS: u32 = 5000;
    let ((done, all_done), finished) = (mpsc::channel(), AtomicU32::new(0));
    let all_done = Mutex::new(all_done);
    let work = delayed(move |n: u32| {
        if n == 2345 {
            all_done.lock().recv().unwrap();
        } else if finished.fetch_add(1, SeqCst) == 2 * (CALLS - 1) - 1 {
            done.send(()).unwrap();
        }
        n + CALLS
    });
    let twice: Vec<_> = (0..CALLS)
        .map(|n| if n == 2345 { work.call((n,)) } else { work.call((work.call((n,)),)) })
        .collect();
    assert_eq!(roomy().compute(twice).unwrap().len(), CALLS as usize);
}
