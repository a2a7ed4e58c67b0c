//! Clusters: what is shipped to them, what is shown of them, and what happens when they break.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use tidemill::prelude::*;
use tidemill::runtime::{Activity, Event, Observer, Status};
use tidemill::{ErrorKind, worker_entry};

use crate::servers::*;
use crate::support::*;

/// A group-by of 200 MB, whose answer is `true`.
fn shuffle() -> Delayed<bool> {
    let groups = Bag::range(0..2_000_000).map(|n| (n, "x".repeat(100))).group_by(|(n, _)| n % 1000);
    let sums = groups.map_groups(|_, all| all.map(|(n, _)| n).sum::<u64>());
    sums.map(|(key, sum)| u64::from(sum == 2000 * key + 1000 * 1999 * 1000))
        .sum()
        .map(|right| right == 1000)
}

/// The hosts that have worked, and whether one has fetched chunks.
#[derive(Clone, Default)]
struct Hosts(Arc<Mutex<(BTreeSet<String>, bool)>>);

impl Observer for Hosts {
    fn observe(&self, event: &Event<'_>) {
        if let Event::Worked(work) = event {
            let (hosts, has_fetched) = &mut *self.0.lock();
            hosts.extend(work.host.map(Into::into));
            *has_fetched |=
                work.host.is_some() && !work.activities.get(Activity::Transfer).is_zero();
        }
    }

    fn wants_work(&self) -> bool {
        true
    }
}

fn executables(dask: &Dask) -> Vec<(PathBuf, u64)> {
    let found = files_in(dask.dir.path())
        .into_iter()
        .filter(|file| file.parent().unwrap().ends_with("tidemill"));
    found.map(|file| (file.clone(), file.metadata().unwrap().ino())).collect()
}

#[test]
fn a_program_is_shipped_once_and_its_tasks_are_watched_cancelled_and_blamed() {
    worker_entry();
    let Some(dask) = Dask::start(&[]) else { return };
    let hosts = Hosts::default();
    assert!(dask.client().observer(hosts.clone()).build().unwrap().compute(shuffle()).unwrap());
    let (shipped, (hosts, has_fetched)) = (executables(&dask), hosts.0.lock().clone());
    assert_eq!((shipped.len(), hosts.len(), has_fetched), (2, 2, true));

    let runtime = dask.client().build().unwrap();
    let endless = delayed(|note: PathBuf| {
        std::fs::write(note, std::process::id().to_string()).unwrap();
        loop {
            std::thread::park();
        }
    });
    let note = dask.dir.path().join("note");
    let future = runtime.submit(endless.call((note.clone(),)));
    let process: u32 =
        eventually("it has begun", || std::fs::read_to_string(&note).ok()?.parse().ok());
    future.cancel();
    assert_eq!(Result::<(), _>::unwrap_err(future.wait()).kind(), ErrorKind::Cancelled);
    eventually("its process has ended", || (!is_alive(process)).then_some(()));

    let mut calls =
        Vec::from_iter((0..300).map(|n| delayed(|n: u32| n).name("harmless").call((n,))));
    calls.insert(200, delayed(|| -> u32 { std::process::exit(7) }).name("quitter").call(()));
    let error = runtime.compute(calls).unwrap_err();
    assert_mentions(&error, &["`quitter`", "exit status: 7"]);
    assert!(!error.to_string().contains("harmless"), "{error}");

    let huge = Array::ones([100_000_000], DType::F64).unwrap().rechunk(100_000_000).unwrap();
    assert_mentions(
        &runtime.persist(&huge).unwrap_err(),
        &["needs 76", "each thread of the cluster has"],
    );
    assert!(runtime.compute(shuffle()).unwrap());
    assert_eq!(executables(&dask), shipped);
}

#[test]
fn a_worker_of_another_platform_says_so() {
    worker_entry();
    let site = tempfile::tempdir().unwrap();
    std::fs::write(
        site.path().join("sitecustomize.py"),
        "import platform\nplatform.machine = lambda: 'sparc64'",
    )
    .unwrap();
    let Some(dask) = Dask::start(&[("PYTHONPATH".into(), site.path().to_str().unwrap().into())])
    else {
        return;
    };
    let error = dask.client().build().unwrap().compute(shuffle()).unwrap_err();
    assert_mentions(
        &error,
        &[
            &format!("the program is for linux on {}", std::env::consts::ARCH),
            "is linux on sparc64",
        ],
    );
}

/// Starts the shuffle on workers that are apart, and does `harm` when it has sent its first chunks.
fn harmed(harm: impl FnOnce(&mut Dask)) -> Option<(tidemill::Result<bool>, Dask)> {
    let mut dask = is_in_own_network().then(Dask::apart)??;
    let ((ended, first), (harmed, goes_on)) = (mpsc::channel(), mpsc::channel::<()>());
    let (hosts, goes_on) = (Hosts::default(), Mutex::new(goes_on));
    let observer = move |event: &Event<'_>| {
        if matches!(event, Event::TaskEnded { task: 2.., .. }) && ended.send(()).is_ok() {
            let _ = goes_on.lock().recv();
        }
    };
    let runtime = dask.client().observer(observer).observer(hosts.clone()).build().unwrap();
    let future = runtime.submit(shuffle());
    first.recv().unwrap();
    assert!(future.status() == Status::Running && !files_in(&dask.shared_dir()).is_empty());
    harm(&mut dask);
    drop((first, harmed));
    let answer = future.wait();
    drop(runtime);
    Some((answer, dask))
}

#[test]
fn a_worker_that_is_killed_in_a_shuffle_changes_no_answer() {
    worker_entry();
    let Some((answer, dask)) = harmed(|dask| dask.workers[0].kill()) else { return };
    assert!(answer.unwrap());
    assert_eq!(dask.shared_dir().read_dir().unwrap().count(), 0);
}

#[test]
fn a_worker_that_is_cut_off_in_a_shuffle_changes_no_answer() {
    worker_entry();
    let Some((answer, _)) = harmed(|_| Dask::cut_off(2)) else { return };
    assert!(answer.unwrap());
}

#[test]
fn losing_the_scheduler_is_an_error() {
    worker_entry();
    let Some((answer, dask)) = harmed(|dask| dask.scheduler.kill()) else { return };
    let error = answer.unwrap_err();
    assert_mentions(&error, &["lost the cluster", &dask.address, "scheduler has gone"]);
    assert_eq!(error.kind(), ErrorKind::Scheduler);
}

/// Dask's settings for a certificate, and for the authority that the other side's must come from.
fn tls(dir: &Path, own: &str, authority: &str) -> Vec<(String, String)> {
    let setting = |name: &str, file: String| {
        (format!("DASK_DISTRIBUTED__COMM__TLS__{name}"), dir.join(file).to_str().unwrap().into())
    };
    let of_role = |role| {
        [
            setting(&format!("{role}__CERT"), format!("{own}.pem")),
            setting(&format!("{role}__KEY"), format!("{own}.key")),
        ]
    };
    let roles = ["SCHEDULER", "WORKER", "CLIENT"].into_iter().flat_map(of_role);
    roles.chain([setting("CA_FILE", format!("{authority}.pem"))]).collect()
}

#[test]
fn only_a_client_with_the_certificate_is_let_in() {
    worker_entry();
    if let Some(argument) = child_argument() {
        let (address, expected) = argument.split_once(' ').unwrap();
        let dir = tempfile::tempdir().unwrap();
        let joined =
            limited("256MiB").scheduler(address.parse().unwrap()).shared_dir(dir.path()).build();
        return match expected {
            "in" => assert_eq!(joined.unwrap().compute(Bag::range(0..100).sum()).unwrap(), 4950),
            _ => assert_mentions(&joined.unwrap_err(), &["cannot join the cluster", address]),
        };
    }
    let dir = tempfile::tempdir().unwrap();
    let Some(dask) = python("certificates.py", dir.path())
        .and_then(|()| Dask::start(&tls(dir.path(), "ours", "ours")))
    else {
        return;
    };
    let plain = dask.address.replace("tls", "tcp");
    for (address, settings, expected) in [
        (&dask.address, tls(dir.path(), "ours", "ours"), "in"),
        (&dask.address, tls(dir.path(), "theirs", "ours"), "out"),
        (&dask.address, Vec::new(), "out"),
        (&plain, Vec::new(), "out"),
    ] {
        let mut client = child(format!("{address} {expected}"));
        client.envs(settings).env(
            "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT",
            if expected == "in" { "30s" } else { "2s" },
        );
        assert_passes(client);
    }
}

#[test]
fn a_local_cluster_ends_with_its_runtime_and_leaves_nothing() {
    worker_entry();
    let (Some(_), dir) = (test_python(), tempfile::tempdir().unwrap()) else { return };
    let runtime =
        limited("1GiB").scheduler(Scheduler::LocalCluster).spill_dir(dir.path()).build().unwrap();
    assert!(runtime.compute(shuffle()).unwrap());
    let ids = runtime
        .compute(delayed(|| [std::process::id(), std::os::unix::process::parent_id()]).call(()))
        .unwrap();
    assert!(ids.into_iter().all(|id| is_alive(id) && id != std::process::id()));
    drop(runtime);
    assert!(!ids.into_iter().any(is_alive));
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_missing_python_is_answered_with_the_one_command() {
    worker_entry();
    if child_argument().is_none() {
        let mut child = child("");
        child.env("TIDEMILL_PYTHON", "/no/such/python");
        return assert_passes(child);
    }
    let error = limited("1GiB").scheduler(Scheduler::LocalCluster).build().unwrap_err();
    assert_mentions(&error, &["/no/such/python", "python3 -m venv", "pip install distributed"]);
}
