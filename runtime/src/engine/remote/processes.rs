//! The worker processes of this machine, which draw on the runtime's own budget.

use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use tidemill_spill::Bytes;
use tidemill_spill::transfer::{Inlet, Inlining, Loan, Outlet};

use super::channel::Channel;
use super::message::{FromWorker, Setting, ToWorker};
use super::proxy::Proxy;
use super::{cannot_start, entry};
use crate::engine::Engine;
use crate::machine::Outcome;
use crate::storage::Keys;
use crate::{Error, ErrorKind, Result};

/// Chunks go through mapped files, unless they are smaller than the page that would take.
pub(super) const INLINING: Inlining = Inlining { chunk_bytes_max: 2 << 10, bytes_max: 256 << 10 };
/// A worker's own stacks, heap and relocated data.
const PROCESS_BYTES: u64 = 2 << 20;
/// A stage's encoding is mapped, copied, and made into values.
const STAGE_COPIES: u64 = 3;

#[derive(Default)]
pub(super) struct Pool {
    idle: Mutex<Vec<Worker>>,
    alive: AtomicUsize,
    /// What has been taken off the budget for the workers themselves.
    set_aside: Mutex<u64>,
}

struct Worker {
    child: Child,
    channel: Channel,
    loan: Option<Loan>,
    is_ready: bool,
}

/// What a worker may keep between batches: idle buffers, and stages that it has decoded.
fn kept_bytes(engine: &Engine) -> u64 {
    (engine.limit / 64 / engine.threads as u64).max(256 << 10)
}

impl Pool {
    pub fn set_aside(&self, engine: &Engine) -> Result<()> {
        let (mut set_aside, threads) = (self.set_aside.lock(), engine.threads);
        let bytes = threads as u64 * (PROCESS_BYTES + 2 * kept_bytes(engine));
        if *set_aside == 0 {
            if bytes > engine.budget.capacity() / 2 {
                let (bytes, left) = (Bytes(bytes), Bytes(engine.budget.capacity()));
                let message = format_args!(
                    "{threads} worker processes take {bytes} themselves, but the limit leaves only {left}; \
                     use fewer threads or raise the limit"
                );
                return Err(Error::new(ErrorKind::Memory, message));
            }
            engine.budget.resize(-(bytes as i64));
            *set_aside = bytes;
            engine.monitor.iter().for_each(|monitor| monitor.lock().children.set_aside = bytes);
        }
        Ok(())
    }

    /// Ends the idle workers.
    pub fn stop(&self, engine: &Engine) {
        let idle = std::mem::take(&mut *self.idle.lock());
        idle.into_iter().for_each(|worker| drop(self.end(engine, worker)));
        let mut set_aside = self.set_aside.lock();
        if self.alive.load(Relaxed) == 0 {
            engine.budget.resize(std::mem::take(&mut *set_aside) as i64);
        }
    }

    fn take(&self, engine: &Engine) -> Result<Worker> {
        while let Some(mut worker) = { self.idle.lock().pop() } {
            match worker.child.try_wait() {
                Ok(None) => return Ok(worker),
                _ => drop(self.end(engine, worker)),
            }
        }
        self.set_aside(engine)?;
        let (mut command, arguments) =
            (Command::new(crate::portable::executable()?), entry::arguments()?);
        command.args(arguments).env(entry::MARK, std::process::id().to_string());
        std::os::unix::process::CommandExt::arg0(&mut command, "tidemill-worker");
        if !arguments.is_empty() {
            command.stdout(Stdio::null());
        }
        let (channel, child) = Channel::spawn(command).map_err(cannot_start)?;
        self.alive.fetch_add(1, Relaxed);
        engine.monitor.iter().for_each(|monitor| monitor.lock().children.add(child.id()));
        Ok(Worker { child, channel, loan: None, is_ready: false })
    }

    fn put_back(&self, engine: &Engine, worker: Worker) {
        let mut idle = self.idle.lock();
        if idle.len() < engine.threads {
            return idle.push(worker);
        }
        drop(idle);
        self.end(engine, worker);
    }

    /// Says how it ended.
    fn end(&self, engine: &Engine, Worker { mut child, loan, .. }: Worker) -> String {
        let _ = child.kill();
        let status =
            child.wait().map_or_else(|cause| cause.to_string(), |status| status.to_string());
        engine.monitor.iter().for_each(|monitor| monitor.lock().children.remove(child.id()));
        self.alive.fetch_sub(1, Relaxed);
        loan.iter().for_each(Loan::discard_rest);
        status
    }

    pub fn run(&self, proxy: &mut Proxy) -> Result<()> {
        let engine = proxy.seat.engine().clone();
        let mut worker = self.take(&engine)?;
        match crate::error::catch_panic(|| self.converse(&mut worker, proxy)) {
            Ok(Ok(())) => self.put_back(&engine, worker),
            Ok(Err(_)) if !worker.is_ready => {
                let status = self.end(&engine, worker);
                return Err(cannot_start(format_args!(
                    "it ended ({status}) before it reached `worker_entry()`, which has to come first in `main`"
                )));
            }
            Ok(Err(_)) => {
                let message = format_args!("the process ended ({})", self.end(&engine, worker));
                proxy.end_next(Outcome::Lost {
                    cause: Error::new(ErrorKind::Crash, message),
                    was_running: true,
                });
            }
            Err(error) => {
                self.end(&engine, worker);
                return Err(error);
            }
        }
        Ok(())
    }

    /// The inner error is the worker's end.
    fn converse(&self, worker: &mut Worker, proxy: &mut Proxy) -> Result<std::io::Result<()>> {
        let (seat, Worker { channel, loan, is_ready, .. }) = (proxy.seat.clone(), worker);
        let (engine, kept_bytes) = (seat.engine(), kept_bytes(seat.engine()));
        let loan = match loan.take().filter(|loan| !loan.is_full()) {
            Some(own) => loan.insert(own),
            None => loan.insert(Loan::new(&engine.store)?),
        };
        // What the worker takes is paid for here.
        let (mut outlet, mut leases, mut files) =
            (Outlet::of_store(&engine.store, INLINING), Vec::new(), Vec::new());
        let mut lacking = None;
        let order = proxy.order(&mut outlet, Keys::given(), |outlet, stage_bytes| {
            let (bytes, copies) = (seat.allowance.spare(), stage_bytes * STAGE_COPIES);
            // One that is sent again for this reason has been admitted with room for it.
            if copies > kept_bytes {
                match seat.grow(copies) {
                    Ok(lease) => leases.push(lease),
                    Err(_) => lacking = Some(copies).filter(|_| bytes < 2 * copies),
                }
            }
            let ((loan, file), (segments, others)): (_, (_, Vec<_>)) =
                (loan.terms(), outlet.files().into_iter().unzip());
            files.extend([file].into_iter().chain(others));
            Ok(Setting::Child {
                bytes: if leases.is_empty() && copies > kept_bytes {
                    bytes.saturating_sub(copies)
                } else {
                    bytes
                },
                unmetered_bytes: seat.unmetered_bytes(),
                kept_bytes,
                capacity: seat.job.account.capacity(),
                share: engine.limit / engine.threads as u64,
                loan,
                segments,
            })
        })?;
        if let Some(copies) = lacking {
            proxy.end_next(Outcome::Refused { bytes: seat.allowance.spare() + copies });
            return Ok(Ok(()));
        }
        let (mut inlet, mut message) =
            (Inlet::of_loan(loan), Some(ToWorker::Order(Box::new(order))));
        let mut talk = || loop {
            if let Some(message) = message.take() {
                let sent =
                    channel.send(&message, &Vec::from_iter(files.iter().map(|file| file.as_fd())));
                files.clear();
                // One that has ended may have said that it was ready before.
                if *is_ready {
                    sent?;
                }
            }
            match channel.receive()?.0 {
                FromWorker::Ready => *is_ready = true,
                FromWorker::Grow(bytes) => {
                    let grown = seat.grow(bytes).map(|lease| leases.push(lease));
                    message = Some(ToWorker::Growth(grown.map_err(|cause| cause.map(Into::into))));
                }
                FromWorker::Turn(stints) => {
                    proxy.worked(&stints, None);
                    // Whoever is given the permit needs a process of their own.
                    if self.alive.load(Relaxed) < 2 * engine.threads + 2 {
                        seat.give_way();
                    }
                    message = Some(ToWorker::Turn { is_aborted: seat.job.is_aborted() });
                }
                FromWorker::Report(report) => {
                    let is_last = report.is_last;
                    proxy.take(report, &mut inlet, None);
                    if is_last {
                        return Ok(());
                    }
                }
            }
        };
        let talked = talk();
        if talked.is_ok() && !proxy.is_clean() {
            loan.discard_rest();
        }
        Ok(talked)
    }
}
