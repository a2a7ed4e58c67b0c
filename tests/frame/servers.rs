//! Real servers for the tests, on loopback or in network namespaces that the tests make.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tidemill::prelude::*;
use tidemill::runtime::Builder;

use crate::support::*;

/// A process that is killed on drop, and its log, whose end a test that fails shows.
pub struct Server(pub Child, PathBuf);

impl Server {
    pub fn start(command: &mut Command, log: &Path) -> std::io::Result<Self> {
        command
            .stderr(std::fs::File::options().create(true).append(true).open(log)?)
            .spawn()
            .map(|child| Self(child, log.into()))
    }

    pub fn kill(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking()
            && let Ok(log) = std::fs::read(&self.1)
        {
            eprintln!("{}", String::from_utf8_lossy(&log[log.len().saturating_sub(8000)..]));
        }
    }
}

pub fn test_python() -> Option<PathBuf> {
    std::env::var_os("TIDEMILL_TEST_PYTHON")
        .map(Into::into)
        .or_else(|| skipped("it needs the Python that tests/run sets up"))
}

fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// Runs the present test again in a network namespace of its own. Returns whether this is that run.
pub fn is_in_own_network() -> bool {
    if child_argument().is_some() {
        shell("ip link set lo up; ip address add 10.7.0.1/32 dev lo");
        return true;
    }
    let unshare = || {
        let mut command = Command::new("unshare");
        command.args(if is_root() { &["--net"][..] } else { &["--net", "--map-root-user"] });
        command
    };
    if !unshare().args(["ip", "link"]).output().is_ok_and(|output| output.status.success()) {
        return skipped("it needs `ip`, and the right to make network namespaces").unwrap_or(false);
    }
    let (test, mut inside) = (child(""), unshare());
    inside
        .arg(test.get_program())
        .args(test.get_args())
        .envs(test.get_envs().map(|(name, value)| (name, value.unwrap())));
    assert_passes(inside);
    false
}

/// A stock `dask scheduler` with two `dask worker`s of one thread each.
pub struct Dask {
    pub workers: Vec<Server>,
    pub scheduler: Server,
    pub address: String,
    pub dir: tempfile::TempDir,
}

impl Dask {
    /// On 127.0.0.1. Each process gets these variables.
    pub fn start(variables: &[(String, String)]) -> Option<Self> {
        Self::launch(variables, false)
    }

    /// With each worker in a network namespace of its own, whose link here is `worker1` or `worker2`.
    pub fn apart() -> Option<Self> {
        Self::launch(&[("DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL".into(), "6s".into())], true)
    }

    fn launch(variables: &[(String, String)], is_apart: bool) -> Option<Self> {
        let (python, dir) = (test_python()?, tempfile::tempdir().unwrap());
        let (file, log) = (dir.path().join("scheduler.json"), dir.path().join("log"));
        let protocol =
            if variables.iter().any(|(name, _)| name.contains("TLS")) { "tls" } else { "tcp" };
        let dask = |mut command: Command, role: &str, host: &str| {
            command.args([
                "-m",
                "dask",
                role,
                "--host",
                host,
                "--protocol",
                protocol,
                "--no-dashboard",
            ]);
            command.args(["--dashboard-address", "127.0.0.1:0", "--scheduler-file"]).arg(&file);
            command
                .envs(variables.iter().cloned())
                .env("DASK_TEMPORARY_DIRECTORY", dir.path())
                .current_dir(dir.path());
            command
        };
        let mut scheduler = dask(
            Command::new(&python),
            "scheduler",
            if is_apart { "10.7.0.1" } else { "127.0.0.1" },
        );
        let scheduler = Server::start(scheduler.args(["--port", "0"]), &log).unwrap();
        let worker = |n: u32| {
            let (mut command, mut host) = (Command::new(&python), "127.0.0.1".to_owned());
            if is_apart {
                (command, host) = (Command::new("unshare"), format!("10.7.{n}.2"));
                let setup = format!(
                    "echo; read linked; ip link set lo up; ip address add {host}/24 dev own; ip link set own up; \
                     ip route add 10.7.0.0/16 via 10.7.{n}.1; exec \"$@\""
                );
                command
                    .args(["--net", "sh", "-ec", &setup, "sh"])
                    .arg(&python)
                    .stdin(Stdio::piped())
                    .stdout(Stdio::piped());
            }
            let mut command = dask(command, "worker", &host);
            let mut server = Server::start(
                command.args(["--nthreads", "1", "--no-nanny", "--memory-limit", "400MiB"]),
                &log,
            )
            .unwrap();
            if let (Some(mut go), Some(apart)) = (server.0.stdin.take(), server.0.stdout.take()) {
                BufReader::new(apart).lines().next();
                shell(&format!(
                    "ip link add worker{n} type veth peer name own netns {}; ip address add 10.7.{n}.1/24 dev worker{n}; \
                     ip link set worker{n} up",
                    server.0.id()
                ));
                writeln!(go).unwrap();
            }
            server
        };
        let workers = vec![worker(1), worker(2)];
        eventually("both workers have joined", || {
            (std::fs::read_to_string(&log).ok()?.matches("Registered to:").count() == 2)
                .then_some(())
        });
        let about: serde_json::Value =
            serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
        Some(Self { workers, scheduler, address: about["address"].as_str().unwrap().into(), dir })
    }

    pub fn shared_dir(&self) -> PathBuf {
        self.dir.path().join("shared")
    }

    pub fn client(&self) -> Builder {
        limited("512MiB")
            .scheduler(Scheduler::Cluster(self.address.clone()))
            .shared_dir(self.shared_dir())
    }

    pub fn cut_off(worker: u32) {
        shell(&format!("ip link set worker{worker} down"));
    }
}
