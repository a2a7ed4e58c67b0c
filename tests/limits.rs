//! The limit holds for the whole process, and spilling leaves nothing behind.
#![cfg(target_os = "linux")]

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use tidemill::prelude::*;

use crate::support::*;

#[test]
fn four_gibibytes_are_persisted_and_reduced_twice_in_256_mebibytes() {
    let dir = tempfile::tempdir().unwrap();
    within_limit(limited("256MiB").spill_dir(dir.path()), |runtime| {
        let len = 1i64 << 29;
        let persisted = Array::arange(0, len, 1).unwrap().persist().unwrap();
        assert!(runtime.stats().spill.bytes > (4 << 30) - (256 << 20));
        let item = |reduced: Array| reduced.compute().unwrap().item::<i64>().unwrap();
        assert_eq!(item(persisted.sum(..).unwrap()), len * (len - 1) / 2);
        assert_eq!(item((&persisted * -3).min(..).unwrap()), -3 * (len - 1));

        assert_eq!(dir.path().read_dir().unwrap().count(), 0);
        drop(persisted);
        assert_eq!((runtime.stats().spill.bytes, open_files_in(dir.path())), (0, vec![]));
    });
}

#[test]
fn a_killed_process_leaves_no_spill_file() {
    if let Some(dir) = child_argument() {
        let runtime = limited("16MiB").spill_dir(&dir).build().unwrap();
        let _held = runtime.persist(&Array::arange(0, 1i64 << 23, 1).unwrap()).unwrap();
        assert!(!open_files_in(dir.as_ref()).is_empty());
        println!("spilled");
        // Until it is killed, or its parent has gone.
        return drop(std::io::stdin().read_line(&mut String::new()));
    }
    let dir = tempfile::tempdir().unwrap();
    let mut process =
        child(dir.path()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().ends_with("spilled")));
    process.kill().unwrap();
    assert!(!process.wait().unwrap().success());
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_streaming_mean_spills_nothing_and_does_not_grow_with_its_input() {
    within_limit(limited("64MiB"), |runtime| {
        let peak_after = |steps| {
            let ramp = Array::linspace(0.0, 2.0, steps).unwrap().expand_dims(1).unwrap();
            let mean = ramp.broadcast_to([steps, 2745]).unwrap().nanmean(0).unwrap();
            assert!(
                mean.compute().unwrap().cast::<f64>().iter().all(|mean| (mean - 1.0).abs() < 1e-9)
            );
            peak_resident_bytes()
        };
        let (tenth, whole) = (peak_after(20_000), peak_after(200_000));
        assert!(whole < tenth + tenth / 5, "{tenth} then {whole}");
        assert_eq!(runtime.stats().spill.written_bytes, 0);
    });
}

#[test]
fn memory_that_the_program_takes_later_comes_off_the_budget() {
    within_limit(limited("192MiB"), |runtime| {
        let ours = std::hint::black_box(vec![1u8; 110 << 20]);
        let persisted = Array::arange(0, 20i64 << 20, 1).unwrap().persist().unwrap();
        assert_eq!(
            persisted.max(..).unwrap().compute().unwrap().item::<i64>().unwrap(),
            (20 << 20) - 1
        );
        assert!(runtime.stats().spill.written_bytes > 80 << 20);
        drop(ours);
    });
}

#[test]
fn functions_that_allocate_without_a_hint_are_learned() {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    static RUNNING: AtomicUsize = AtomicUsize::new(0);
    static MOST: AtomicUsize = AtomicUsize::new(0);
    fn hungry(fill: u8) -> usize {
        MOST.fetch_max(RUNNING.fetch_add(1, SeqCst) + 1, SeqCst);
        let sum = (0..8).fold((vec![fill; 100 << 20], 0), |(bytes, sum), _| {
            let more: usize = std::hint::black_box(&bytes)
                .iter()
                .step_by(64)
                .map(|&byte| usize::from(byte))
                .sum();
            (bytes, sum + more)
        });
        RUNNING.fetch_sub(1, SeqCst);
        sum.1
    }
    within_limit(limited("512MiB").threads(8), |runtime| {
        let sums = gather(runtime.map(hungry, 1..=24)).unwrap();
        assert_eq!(sums[23], 24 * 8 * (100 << 14));
        assert!(MOST.load(SeqCst) >= 3, "only {MOST:?} ran at once");
    });
}

#[test]
fn large_values_spill_even_if_bincode_cannot_read_them() {
    within_limit(limited("96MiB"), |runtime| {
        let document = |n: u64| {
            serde_json::Value::from_iter(
                (0..20_000).map(|at| serde_json::json!({"id": at + n, "tag": "x"})),
            )
        };
        let scattered: Vec<_> = (0..12).map(|n| runtime.scatter(document(n))).collect();
        let numbers = runtime.map(|n: u64| vec![n; 1 << 20], 0..24);
        wait(&numbers, None).unwrap();
        assert!(runtime.stats().spill.written_bytes > 0);

        let last_id = |document: serde_json::Value| document[19_999]["id"].as_u64();
        assert_eq!(
            gather(runtime.map(last_id, &scattered)).unwrap(),
            Vec::from_iter((19_999..20_011).map(Some))
        );
        let sums =
            gather(runtime.map(|all: Vec<u64>| all.iter().sum::<u64>() >> 20, numbers)).unwrap();
        assert_eq!(sums, Vec::from_iter(0..24));
    });
}

#[test]
fn more_keys_and_a_larger_group_than_memory() {
    within_limit(limited("48MiB"), |runtime| {
        let words = Bag::range(0..2_000_000).map(|n| format!("{:040}", n % 1_000_000));
        let pairs = words.frequencies().filter(|(_, count)| *count == 2).count();
        assert_eq!(pairs.compute().unwrap(), 1_000_000);
        let bytes = words
            .group_by(|_| ())
            .map_groups(|(), words| words.map(|word| word.len()).sum::<usize>());
        assert_eq!(bytes.compute().unwrap(), [((), 80_000_000)]);
        assert!(runtime.stats().spill.written_bytes > 100 << 20);
    });
}

#[test]
fn a_function_that_is_known_not_to_fit_beside_the_program_does_not_start() {
    within_limit(limited("128MiB"), |_| {
        let call = |n: u8| delayed(|n: u8| std::hint::black_box(vec![n; 60 << 20])[7]).call((n,));
        assert_eq!(call(1).compute().unwrap(), 1);
        let held = std::hint::black_box(vec![1u8; 80 << 20]);
        assert_mentions(&call(2).compute().unwrap_err(), &["but the limit leaves"]);
        drop(held);
        assert_eq!(call(3).compute().unwrap(), 3);
    });
}

#[test]
fn results_that_do_not_fit_together_are_refused_and_come_one_by_one() {
    within_limit(limited("192MiB"), |runtime| {
        let make = |n: u64| vec![n; 2_000_000];
        let calls: Vec<_> = (0..20).map(|n| delayed(make).call((n,))).collect();
        let refusal = ["the next result needs", "take fewer results at once"];
        assert_mentions(&calls.compute().map(drop).unwrap_err(), &refusal);
        let gathered = gather(runtime.map(make, 0..20)).map(drop);
        assert_eq!(gathered.unwrap_err().kind(), tidemill::ErrorKind::Memory);

        let futures = runtime.map(make, 0..20);
        wait(&futures, None).unwrap();
        let firsts = futures.into_iter().map(|future| future.wait().unwrap()[0]);
        assert_eq!(firsts.sum::<u64>(), 190);
    });
}
