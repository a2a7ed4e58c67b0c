//! Runtimes, processes and data for the tests.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use tidemill::prelude::*;
use tidemill::runtime::{Builder, LimitScope};

/// Tests share a process, so their limits cover only their own ledgers.
pub fn limited(limit: &str) -> Builder {
    Runtime::builder().limit_scope(LimitScope::Ledger).memory_limit(limit).threads(2)
}

pub fn roomy() -> Runtime {
    limited("2GiB").build().unwrap()
}

/// Each scheduler, with ample and with scarce memory.
pub fn every_runtime(scarce: &str) -> [Runtime; 4] {
    let (roomy, tight) = (roomy(), limited(scarce).threads(3).build().unwrap());
    [roomy.with_scheduler(Scheduler::Sync), tight.with_scheduler(Scheduler::Sync), roomy, tight]
}

#[track_caller]
pub fn assert_mentions(error: &tidemill::Error, words: &[&str]) {
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in: {error}");
    }
}

/// Says so past the test harness, which would swallow `eprintln!`.
fn skipped<T>(why: &str) -> Option<T> {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    std::io::stderr().write_all(format!("skipped {test}: {why}\n").as_bytes()).unwrap();
    None
}

/// The folder of real files beside the checkout.
pub fn shared_data() -> Option<PathBuf> {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/data");
    if dir.is_dir() { Some(dir) } else { skipped("there is no ../shared/data") }
}

/// Runs a script of `tests/python` in `dir`, with the Python that `tests/run` sets up.
pub fn python(script: &str, dir: &Path) -> Option<()> {
    let Some(python) = std::env::var_os("TIDEMILL_TEST_PYTHON") else {
        return skipped("it needs the Python that tests/run sets up");
    };
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/python").join(script);
    let output = Command::new(python).arg(script).current_dir(dir).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Some(())
}

const CHILD: &str = "TIDEMILL_TEST_CHILD";

/// What [`child`] was given, if this process is that child.
pub fn child_argument() -> Option<String> {
    std::env::var(CHILD).ok()
}

/// The command that runs the present test again, in a process of its own.
pub fn child(argument: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let test = std::thread::current().name().unwrap().to_owned();
    command.args(["--exact", &test, "--nocapture", "--test-threads=2"]).env(CHILD, argument);
    command
}

#[track_caller]
pub fn assert_passes(mut child: Command) {
    let output = child.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

/// The kernel's record of this process's peak resident memory.
pub fn peak_resident_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kibibytes = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    kibibytes.parse::<u64>().unwrap() << 10
}

/// Runs `test` in a process of its own, whose peak resident memory must stay under the limit.
pub fn within_limit(builder: Builder, test: impl FnOnce(&Runtime)) {
    if child_argument().is_none() {
        return assert_passes(child(""));
    }
    let runtime = builder.limit_scope(LimitScope::Process).build().unwrap();
    runtime.scope(|| test(&runtime));
    let (peak, limit) = (peak_resident_bytes(), runtime.memory_limit());
    assert!(peak <= limit, "the peak was {} MiB of {}", peak >> 20, limit >> 20);
}

/// The paths of the descriptors by which this process holds files in `dir`.
pub fn open_files_in(dir: &Path) -> Vec<PathBuf> {
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten().map(|fd| fd.path());
    descriptors.filter(|fd| fd.read_link().is_ok_and(|file| file.starts_with(dir))).collect()
}
