//! Checkpoints of users' functions.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use tidemill::prelude::*;

use super::saving;
use crate::support::*;

thread_local! {
    static CALLS: Cell<u64> = const { Cell::new(0) };
    static CALLS_MAX: Cell<u64> = const { Cell::new(u64::MAX) };
}

/// Counts a call, and takes long enough to be worth saving. Fails when the run has had its share.
fn work() -> Result<(), String> {
    if CALLS.get() == CALLS_MAX.get() {
        return Err("the run ends here".into());
    }
    CALLS.set(CALLS.get() + 1);
    std::thread::sleep(std::time::Duration::from_millis(2));
    Ok(())
}

/// One run, on this thread, that breaks off after so many calls. Gives the value and the calls made.
fn run<L: Lazy>(dir: &Path, calls_max: u64, lazy: L) -> (Option<L::Output>, u64) {
    CALLS.set(0);
    CALLS_MAX.set(calls_max);
    (saving(dir).with_scheduler(Scheduler::Sync).compute(lazy).ok(), CALLS.get())
}

#[delayed]
fn square(x: u64) -> Result<u64, String> {
    work().map(|()| x * x)
}

#[delayed]
fn total(all: Vec<u64>) -> Result<u64, String> {
    work().map(|()| all.iter().sum())
}

fn squares(of: impl Iterator<Item = u64>) -> Delayed<u64> {
    total(of.map(square).collect::<Vec<_>>())
}

#[test]
fn only_the_missing_calls_run_and_a_good_end_prunes() {
    let dir = tempfile::tempdir().unwrap();
    assert_eq!(run(dir.path(), 4, squares(0..10)), (None, 4));
    assert_eq!(run(dir.path(), 3, squares(0..10)), (None, 3));
    assert_eq!(run(dir.path(), 99, squares(0..10)), (Some(285), 4));
    assert_eq!(files_in(&dir.path().join("saved")).len(), 1);
    assert_eq!(run(dir.path(), 99, squares(0..10)), (Some(285), 11));
}

#[test]
fn another_argument_or_function_is_other_work() {
    let dir = tempfile::tempdir().unwrap();
    assert_eq!(run(dir.path(), 10, squares(0..10)), (None, 10));
    assert_eq!(run(dir.path(), 1, squares((0..9).chain([20]))), (None, 1));
    let cube = delayed(|x: u64| work().map(|()| x * x * x)).name("square");
    let cubes = total(Vec::from_iter((0..10).map(|x| cube.try_call((x,)))));
    assert_eq!(run(dir.path(), 99, cubes), (Some(2025), 11));
}

#[test]
fn nothing_after_a_capturing_closure_is_reused() {
    let dir = tempfile::tempdir().unwrap();
    let scaled = |factor: u64| {
        let scale = delayed(move |x: u64| work().map(|()| x * factor));
        total(Vec::from_iter((0..4).map(|x| square(scale.try_call((square(x),))))))
    };
    assert_eq!(run(dir.path(), 12, scaled(1)), (None, 12));
    assert_eq!(run(dir.path(), 99, scaled(2)), (Some(4 * 98), 9));
}

#[test]
fn a_file_or_folder_that_an_argument_names_is_an_input() {
    #[delayed]
    fn read(path: PathBuf) -> Result<u64, String> {
        work().map(|()| std::fs::read_to_string(&files_in(&path)[0]).unwrap().parse().unwrap())
    }
    let (dir, inputs) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let file = inputs.path().join("number.txt");
    for path in [&file, inputs.path()] {
        let run = |calls_max| run(dir.path(), calls_max, square(read(path.to_owned())));
        std::fs::write(&file, "3").unwrap();
        assert_eq!([run(1), run(1)], [(None, 1), (Some(9), 1)]);
        assert_eq!(run(1), (None, 1));
        std::fs::write(&file, "12").unwrap();
        assert_eq!(run(99), (Some(144), 2));
    }
}

#[test]
fn a_run_of_several_jobs_goes_on_in_the_one_that_broke_off() {
    let dir = tempfile::tempdir().unwrap();
    let rounds = |calls_max| {
        CALLS.set(0);
        CALLS_MAX.set(calls_max);
        let runtime = saving(dir.path()).with_scheduler(Scheduler::Sync);
        let end = (0..3).try_fold(1, |start, _| runtime.compute(squares(start..start + 2)));
        (end.ok(), CALLS.get())
    };
    assert_eq!(rounds(7), (None, 7));
    assert_eq!(rounds(99), (Some(61 * 61 + 62 * 62), 2));
}

#[test]
fn damaged_work_is_done_again() {
    let dir = tempfile::tempdir().unwrap();
    assert_eq!(run(dir.path(), 10, squares(0..10)), (None, 10));
    for file in
        files_in(dir.path()).iter().filter(|file| file.extension().is_some_and(|e| e == "segment"))
    {
        let mut bytes = std::fs::read(file).unwrap();
        let half = bytes.len() / 2;
        bytes[half..].iter_mut().for_each(|byte| *byte ^= 1);
        std::fs::write(file, bytes).unwrap();
    }
    let (sum, calls) = run(dir.path(), 99, squares(0..10));
    assert!(sum == Some(285) && (5..=7).contains(&calls), "{sum:?} after {calls}");
}

#[test]
fn a_finished_exchange_is_kept() {
    let dir = tempfile::tempdir().unwrap();
    let sizes = || {
        let items = Bag::range(0..8u64).repartition(8).try_map(|n| work().map(|()| n));
        let groups = items.flat_map(|n| (0..1000).map(move |m| n * m)).group_by(|n| n % 2);
        groups.to_bag().try_map(|(_, all)| work().map(|()| all.len() as u64)).sum()
    };
    assert_eq!(run(dir.path(), 8, sizes()), (None, 8));
    assert_eq!(run(dir.path(), 99, sizes()), (Some(8000), 2));
}

#[test]
#[cfg(target_os = "linux")]
fn another_build_of_the_program_reuses_nothing() {
    if let Some(argument) = child_argument() {
        let (calls, dir) = argument.split_once(' ').unwrap();
        let calls = calls.parse().unwrap();
        return assert_eq!(run(dir.as_ref(), calls, squares(0..10)), (None, calls));
    }
    let dir = tempfile::tempdir().unwrap();
    assert_eq!(run(dir.path(), 10, squares(0..10)), (None, 10));
    assert_passes(child(format!("0 {}", dir.path().display())));

    // Another process writes the copy: a descriptor that a child of this one inherited would keep it from running.
    let (same, other) = (child(format!("10 {}", dir.path().display())), dir.path().join("program"));
    let mut rebuild = std::process::Command::new("sh");
    rebuild
        .args(["-c", r#"cp "$0" "$1" && echo more >> "$1""#])
        .arg(same.get_program())
        .arg(&other);
    assert!(rebuild.status().unwrap().success());
    let mut changed = std::process::Command::new(other);
    changed.args(same.get_args()).envs(same.get_envs().map(|(name, value)| (name, value.unwrap())));
    assert_passes(changed);
}
