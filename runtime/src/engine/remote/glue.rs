//! Starts the Python program that stands between a runtime and dask.distributed, and speaks to it.
//!
//! The glue knows nothing of tasks. It is given orders as bytes, has Dask place each on a worker, and
//! returns the bytes of the report. A frame in either direction is a kind, a number of eight bytes, and a body.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use super::channel::Channel;
use super::entry;
use crate::builder::variable;
use crate::portable::{executable, executable_hash};
use crate::{Error, ErrorKind, Result};

const SOURCE: &str = include_str!("glue.py");
/// Where the command in the error puts an environment, below the home directory.
const ENVIRONMENT: &str = ".cache/tidemill/python";

pub(super) enum News {
    /// How many threads the workers have together, and the least memory that one of those has.
    Size {
        threads: usize,
        share: u64,
    },
    /// The Dask worker that has run an order, the number of its process there, and the report.
    Done {
        order: u64,
        host: String,
        slot: usize,
        report: Vec<u8>,
    },
    /// The process that ran it has ended.
    Lost {
        order: u64,
        why: String,
    },
    Failed {
        order: u64,
        why: String,
    },
    /// The glue ends.
    Fatal(String),
}

/// What to connect to.
pub(super) enum Target<'a> {
    Address(&'a str),
    Local { threads: usize, share: u64, spill_dir: &'a Path },
}

pub(super) struct Glue {
    channel: Channel,
    /// Held while a frame is sent.
    sending: parking_lot::Mutex<()>,
    child: parking_lot::Mutex<Child>,
}

fn python() -> OsString {
    let own = std::env::home_dir().map(|home| home.join(ENVIRONMENT).join("bin/python"));
    let own = own.filter(|python| python.exists()).map(PathBuf::into_os_string);
    variable("TIDEMILL_PYTHON").or(own).unwrap_or("python3".into())
}

fn lacks_python(why: impl std::fmt::Display) -> Error {
    let message = format_args!(
        "a cluster needs Python with dask.distributed, but {why}; name another in TIDEMILL_PYTHON, or run: \
         python3 -m venv ~/{ENVIRONMENT} && ~/{ENVIRONMENT}/bin/pip install distributed cryptography"
    );
    Error::new(ErrorKind::Scheduler, message)
}

impl Glue {
    /// If this process dies, the glue removes `shelf`.
    pub fn start(target: Target<'_>, shelf: &Path) -> Result<Self> {
        let (python, arguments) = (python(), entry::arguments()?);
        let mut command = Command::new(&python);
        // It is not to import what happens to lie in the current directory.
        let boot = "import sys; del sys.path[0]; import os; SOURCE = os.environ.pop('TIDEMILL_GLUE'); exec(SOURCE)";
        command.args(["-c", boot]).env("TIDEMILL_GLUE", SOURCE).env_remove("PYTHONSAFEPATH");
        match target {
            Target::Address(address) => command.args([address, "", "", ""]),
            Target::Local { threads, share, spill_dir } => {
                command.args(["", &threads.to_string(), &share.to_string()]).arg(spill_dir)
            }
        };
        command
            .arg(shelf)
            .arg(executable()?)
            .args([std::env::consts::OS, std::env::consts::ARCH])
            .args(arguments);
        let cannot_run =
            |cause| lacks_python(format_args!("`{}` cannot be run: {cause}", python.display()));
        let (channel, child) = Channel::spawn(command).map_err(cannot_run)?;
        let glue = Self { channel, sending: Default::default(), child: child.into() };
        // Taken while Python starts. If that has ended already, the news says why.
        let _ = glue.send(b'H', 0, format!("{:032x}", executable_hash()?).as_bytes());
        Ok(glue)
    }

    fn send(&self, kind: u8, number: u64, body: &[u8]) -> io::Result<()> {
        let _turn = self.sending.lock();
        self.channel.send_bytes(&[&[kind], &number.to_le_bytes(), body], &[])
    }

    /// `name` is what Dask's own dashboard calls it.
    pub fn submit(&self, number: u64, name: &str, order: &[u8]) -> io::Result<()> {
        self.send(b'R', number, &[name.replace('\n', " ").as_bytes(), b"\n", order].concat())
    }

    pub fn cancel(&self, number: u64) {
        let _ = self.send(b'C', number, &[]);
    }

    pub fn next(&self) -> News {
        let frame = self.channel.receive_bytes().unwrap_or_default().0;
        let parse = || {
            let ([kind], rest) = frame.split_first_chunk()?;
            let (number, body) =
                rest.split_first_chunk().map(|(own, body)| (u64::from_le_bytes(*own), body))?;
            let text = || String::from_utf8_lossy(body).into_owned();
            Some(match kind {
                b'S' => News::Size { threads: number as usize, share: text().parse().ok()? },
                b'D' => {
                    let (place, report) =
                        body.split_at(body.iter().position(|&byte| byte == b'\n')?);
                    let (host, slot) = str::from_utf8(place).ok()?.rsplit_once(' ')?;
                    News::Done {
                        order: number,
                        host: host.into(),
                        slot: slot.parse().ok()?,
                        report: report[1..].into(),
                    }
                }
                b'L' => News::Lost { order: number, why: text() },
                b'F' => News::Failed { order: number, why: text() },
                b'P' => News::Fatal(lacks_python(text()).to_string()),
                _ => News::Fatal(text()),
            })
        };
        parse().unwrap_or_else(|| News::Fatal("its Python client has ended".into()))
    }

    /// Has it stop the workers' processes, and a local cluster, and waits for that.
    pub fn close(&self) {
        let _ = self.send(b'Q', 0, &[]);
        let _ = self.child.lock().wait();
    }
}

impl Drop for Glue {
    fn drop(&mut self) {
        self.close();
    }
}
