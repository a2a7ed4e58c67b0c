//! Each fault gives an error that names its cause, and the runtime then runs the next job.

use std::os::unix::fs::FileExt;

use tidemill::ErrorKind;
use tidemill::prelude::*;

use crate::stages::{graph_of, stage};
use crate::support::*;

#[track_caller]
fn assert_fault(runtime: &Runtime, error: tidemill::Error, kind: ErrorKind, words: &[&str]) {
    assert_mentions(&error, words);
    assert_eq!(error.kind(), kind);
    let sum = runtime.compute(Array::arange(0, 100, 1).unwrap().sum(..).unwrap()).unwrap();
    assert_eq!(sum.item::<i64>().unwrap(), 4950);
}

fn mebibytes(count: usize) -> Array {
    Array::linspace(0.0, 1.0, count << 17).unwrap()
}

#[test]
fn a_full_spill_disk() {
    let dir = tempfile::tempdir().unwrap();
    let runtime = limited("16MiB").spill_dir(dir.path()).spill_limit("8MiB").build().unwrap();
    for runtime in [runtime.with_scheduler(Scheduler::Sync), runtime] {
        let error = runtime.persist(&mebibytes(64)).unwrap_err();
        assert_fault(
            &runtime,
            error,
            ErrorKind::Spill,
            &["is full", "8 MiB", dir.path().to_str().unwrap()],
        );
        assert_eq!((runtime.stats().leased_bytes, runtime.stats().spill.bytes), (0, 0));
    }
}

#[test]
fn a_spill_directory_that_cannot_be_used() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let runtime = limited("16MiB").spill_dir(file.path().join("spill")).build().unwrap();
    let error = runtime.persist(&mebibytes(64)).unwrap_err();
    assert_fault(
        &runtime,
        error,
        ErrorKind::Spill,
        &["cannot use the spill directory", "Not a directory"],
    );
}

#[test]
#[cfg(target_os = "linux")]
fn a_damaged_segment() {
    type Damage = fn(&std::fs::File) -> std::io::Result<()>;
    let damages: [(Damage, _); 3] = [
        (|file| file.write_all_at(b"oops", 100_000), "fails its checksum"),
        (|file| file.write_all_at(b"oops", 20), "has a wrong header"),
        // A spill that is still under way may lengthen the file again, which leaves zeroes.
        (|file| file.set_len(1000), "chunk 0."),
    ];
    for (damage, fault) in damages {
        let dir = tempfile::tempdir().unwrap();
        let runtime = limited("16MiB").spill_dir(dir.path()).build().unwrap();
        let persisted = runtime.persist(&mebibytes(64)).unwrap();
        for segment in open_files_in(dir.path()) {
            damage(&std::fs::File::options().write(true).open(segment).unwrap()).unwrap();
        }
        let error = runtime.compute(persisted.sum(..).unwrap()).unwrap_err();
        assert_fault(&runtime, error, ErrorKind::Spill, &["a segment in", "is damaged", fault]);
    }
}

#[test]
fn a_panicking_kernel() {
    for runtime in every_runtime("16MiB") {
        let panics = stage("fragile", 100, |task| {
            let _held = task.buffer("scratch", 1 << 20)?;
            assert!(task.index() < 7, "too far");
            Ok(())
        });
        let error = runtime.start(graph_of(panics)).wait().unwrap_err();
        assert_fault(
            &runtime,
            error,
            ErrorKind::Panic,
            &["of `fragile` failed: panicked: too far"],
        );
        assert_eq!(runtime.stats().leased_bytes, 0);
    }
}

#[test]
fn a_task_larger_than_the_limit() {
    let runtime = limited("64MiB").build().unwrap();
    let error = runtime.persist(&mebibytes(192).rechunk(96 << 17).unwrap()).unwrap_err();
    assert_eq!(runtime.stats().actors, 0, "it is refused before it starts");
    let words =
        ["each task of `range, store` needs 96.", "the limit leaves 64 MiB", "smaller chunks"];
    assert_fault(&runtime, error, ErrorKind::Memory, &words);

    let grows = stage("grows", 4, |task| task.lease("table", 100 << 20).map(drop));
    let error = runtime.start(graph_of(grows)).wait().unwrap_err();
    assert_fault(&runtime, error, ErrorKind::Memory, &["of `grows` needs 100 MiB"]);
}

#[test]
fn a_result_larger_than_the_limit() {
    let runtime = limited("64MiB").build().unwrap();
    let error = runtime.compute(mebibytes(100)).unwrap_err();
    assert_fault(
        &runtime,
        error,
        ErrorKind::Memory,
        &["the result needs 100 MiB", "write it to a file"],
    );

    let error = runtime.compute((mebibytes(40), mebibytes(41))).unwrap_err();
    assert_fault(
        &runtime,
        error,
        ErrorKind::Memory,
        &["`allocate the result` needs 4", "cannot be spilled"],
    );
}

#[test]
fn an_input_that_changes_after_it_was_opened() {
    let (runtime, dir) = (roomy(), tempfile::tempdir().unwrap());
    let path = dir.path().join("x.npy");
    runtime.compute(mebibytes(1).to_npy(&path)).unwrap();
    let opened = Array::from_npy(&path).unwrap();
    std::fs::File::options().write(true).open(&path).unwrap().set_len(5000).unwrap();
    let error = runtime.compute(opened.sum(..).unwrap()).unwrap_err();
    assert_fault(&runtime, error, ErrorKind::Io, &["x.npy has changed since it was opened"]);
    assert_mentions(&Array::from_npy(&path).unwrap_err(), &["x.npy is truncated"]);
}

#[test]
fn an_output_appears_whole_or_not_at_all() {
    let (runtime, dir) = (roomy(), tempfile::tempdir().unwrap());
    let path = dir.path().join("x.npy");
    runtime.compute(Array::from_ndarray(vec![1, 2]).to_npy(&path)).unwrap();
    let error = runtime.compute(mebibytes(1).to_npy(&path)).unwrap_err();
    assert_fault(&runtime, error, ErrorKind::Invalid, &["x.npy exists already"]);

    let overflows = Array::full([4, 4], i64::MAX).unwrap().sum(0).unwrap();
    let error = runtime.compute(overflows.to_npy(&path).overwrite(true)).unwrap_err();
    assert_fault(&runtime, error, ErrorKind::Invalid, &["the `sum` is too large for i64"]);
    assert_eq!(runtime.compute(Array::from_npy(&path).unwrap()).unwrap(), vec![1, 2].into());
    assert_eq!(dir.path().read_dir().unwrap().count(), 1);
}

#[test]
fn settings_that_make_no_sense() {
    let refused = |builder: tidemill::runtime::Builder| builder.build().unwrap_err();
    assert_mentions(&refused(Runtime::builder().memory_limit("lots")), &["`lots` is not a size"]);
    assert_mentions(&refused(Runtime::builder().memory_limit("512")), &["512 B leaves nothing"]);
    assert_mentions(&refused(Runtime::builder().threads(0)), &["threads must be 1 to"]);
    assert_mentions(&"fibers".parse::<Scheduler>().unwrap_err(), &["`fibers`", "sync, threads"]);
}
