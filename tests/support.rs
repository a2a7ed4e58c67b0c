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
pub fn skipped<T>(why: &str) -> Option<T> {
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

/// The files at or under `path`, in order.
pub fn files_in(path: &Path) -> Vec<PathBuf> {
    let Ok(found) = path.read_dir() else {
        return Vec::from_iter(path.is_file().then(|| path.into()));
    };
    let mut files = Vec::from_iter(found.flatten().flat_map(|found| files_in(&found.path())));
    files.sort();
    files
}

pub fn bytes_in(path: &Path) -> u64 {
    files_in(path).iter().flat_map(|file| file.metadata()).map(|file| file.len()).sum()
}

#[track_caller]
pub fn assert_same_files(a: &Path, b: &Path) {
    let contents = |top: &Path| {
        let read = |file: PathBuf| {
            (file.strip_prefix(top).unwrap().to_owned(), std::fs::read(file).unwrap())
        };
        Vec::from_iter(files_in(top).into_iter().map(read))
    };
    assert!(a.exists() && contents(a) == contents(b), "{a:?} and {b:?} differ");
}

/// The result of `work`, and the bytes that this process read meanwhile.
pub fn reading<T>(work: impl FnOnce() -> T) -> (T, u64) {
    let read = || {
        let counts = std::fs::read_to_string("/proc/self/io").unwrap();
        counts.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    };
    let (before, result) = (read(), work());
    (result, read() - before)
}

/// Starts a command, and signals it as soon as it has saved some more tasks in a checkpoint.
#[cfg(feature = "cli")]
pub fn stop_after_saving(
    command: &mut Command,
    saved: &Path,
    signal: &str,
) -> std::process::ExitStatus {
    let listed = || {
        files_in(saved)
            .iter()
            .filter(|file| file.ends_with("manifest"))
            .map(|file| bytes_in(file))
            .sum::<u64>()
    };
    let (before, mut process) = (listed(), command.spawn().unwrap());
    while process.try_wait().unwrap().is_none() {
        if listed() > before + 100 {
            let kill = format!("kill -{signal} {}", process.id());
            assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
            break;
        }
        std::thread::yield_now();
    }
    process.wait().unwrap()
}

/// The document at `url` when its scripts have run, in a headless Chromium that can find no host by name.
#[cfg(feature = "dashboard")]
pub fn in_browser(url: &str) -> Option<String> {
    let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --no-proxy-server \
        --disable-background-networking --disable-component-update --virtual-time-budget=2000 --dump-dom";
    let (profile, mut browser) = (tempfile::tempdir().unwrap(), Command::new("chromium"));
    // It does not start as root with its sandbox.
    browser.args(is_root().then_some("--no-sandbox"));
    browser.args(flags.split(' ')).arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    match browser.arg(format!("--user-data-dir={}", profile.path().display())).arg(url).output() {
        Ok(output) => Some(String::from_utf8(output.stdout).unwrap()),
        Err(_) => skipped("it needs chromium"),
    }
}

#[allow(dead_code, reason = "it depends on the features")]
pub fn is_root() -> bool {
    use std::os::unix::fs::MetadataExt;
    std::fs::metadata("/proc/self").is_ok_and(|own| own.uid() == 0)
}

/// Waits for something that no event tells of, such as another process's end.
#[track_caller]
pub fn eventually<T>(what: &str, mut found: impl FnMut() -> Option<T>) -> T {
    let began = std::time::Instant::now();
    loop {
        match found() {
            Some(found) => return found,
            None => assert!(began.elapsed().as_secs() < 120, "gave up waiting until {what}"),
        }
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}

pub fn is_alive(process: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{process}/stat"))
        .is_ok_and(|state| !state.contains(") Z "))
}

pub fn kill(process: u32) {
    assert!(
        Command::new("sh").args(["-c", &format!("kill -9 {process}")]).status().unwrap().success()
    );
}
