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
