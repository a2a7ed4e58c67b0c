//! How a copy of the program comes to be a worker.

use std::io;
use std::os::fd::AsFd;
use std::sync::OnceLock;

use super::channel::Channel;
use crate::engine::os;
use crate::engine::worker::STACK_BYTES;
use crate::{Error, ErrorKind, Result};

/// Holds the parent's process id, so that the programs which a worker starts are not taken for workers.
pub(super) const MARK: &str = "TIDEMILL_WORKER_OF";

/// What the executable has to be started with, to reach the entry.
static ARGUMENTS: OnceLock<Vec<String>> = OnceLock::new();

/// Lets this program be its own worker, as the schedulers that use other processes need.
///
/// Call it first thing in `main`, or in a test. In a worker it serves tasks and never returns; anywhere
/// else it returns at once.
///
/// ```
/// use tidemill_runtime::{Runtime, Scheduler, worker_entry};
///
/// worker_entry();
/// let runtime = Runtime::builder().scheduler(Scheduler::Processes).build()?;
/// # Ok::<(), tidemill_runtime::Error>(())
/// ```
pub fn worker_entry() {
    static SERVES: std::sync::Once = std::sync::Once::new();
    let arguments = ARGUMENTS.get_or_init(|| match std::thread::current().name() {
        None | Some("main") => Vec::new(),
        // The test harness names each test's thread after it.
        Some(test) => {
            ["--exact", test, "--nocapture", "--include-ignored"].map(String::from).into()
        }
    });
    let parent = std::os::unix::process::parent_id().to_string();
    if std::env::var_os(MARK).is_some_and(|mark| mark == *parent) && !SERVES.is_completed() {
        SERVES.call_once(|| {});
        if let Err(error) = become_worker(!arguments.is_empty()) {
            eprintln!("a Tidemill worker cannot go on: {error}");
        }
        os::exit();
    }
}

fn become_worker(is_test: bool) -> io::Result<()> {
    let channel = Channel(io::stdin().as_fd().try_clone_to_owned()?.into());
    os::redirect(libc::STDIN_FILENO, std::fs::File::open("/dev/null")?)?;
    if is_test {
        // The harness's own lines have gone nowhere.
        os::redirect(libc::STDOUT_FILENO, io::stderr())?;
    }
    let thread = std::thread::Builder::new().name("tidemill-worker".into()).stack_size(STACK_BYTES);
    let served = thread.spawn(|| super::serve::serve(channel))?.join();
    served.unwrap_or_else(|_| Err(io::Error::other("it has panicked")))
}

/// None, unless this is a test.
pub(super) fn arguments() -> Result<&'static [String]> {
    let missing = "this scheduler's workers are copies of the program, which has not called \
                   `tidemill::worker_entry()`; call it first thing in `main`, or in the test";
    ARGUMENTS.get().map(Vec::as_slice).ok_or_else(|| Error::new(ErrorKind::Scheduler, missing))
}
