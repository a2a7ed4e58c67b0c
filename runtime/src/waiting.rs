//! Waiting for several futures.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_core::Stream;
use parking_lot::Mutex;

use crate::engine::Seat;
use crate::{ErrorKind, Future, ProgressBar, Result, block_on};

/// Futures in the order they end, as an [`Iterator`] that waits or as an async `Stream`. Each comes
/// with its position among those that were given.
#[must_use = "dropping it drops the futures, which cancels them"]
pub struct AsCompleted<T> {
    futures: Vec<Option<Future<T>>>,
    left: usize,
    inbox: Arc<Mutex<Inbox>>,
}

#[derive(Default)]
struct Inbox {
    ended: VecDeque<usize>,
    reader: Option<Waker>,
}

/// Tells an inbox that the future at this position has ended.
struct Notice(Arc<Mutex<Inbox>>, usize);

impl Wake for Notice {
    fn wake(self: Arc<Self>) {
        let mut inbox = self.0.lock();
        inbox.ended.push_back(self.1);
        let reader = inbox.reader.take();
        drop(inbox);
        reader.into_iter().for_each(Waker::wake);
    }
}

/// Yields the result of each future as soon as it has one.
pub fn as_completed<T>(futures: impl IntoIterator<Item = Future<T>>) -> AsCompleted<T> {
    let mut all = AsCompleted { futures: Vec::new(), left: 0, inbox: Arc::default() };
    futures.into_iter().for_each(|future| all.push(future));
    all
}

impl<T> AsCompleted<T> {
    /// Adds one more future, at the next position.
    pub fn push(&mut self, future: Future<T>) {
        let notice = Waker::from(Arc::new(Notice(self.inbox.clone(), self.futures.len())));
        if future.job().wake_at_end(&notice) {
            notice.wake();
        }
        self.futures.push(Some(future));
        self.left += 1;
    }

    fn poll_ended(&mut self, context: &mut Context<'_>) -> Poll<Option<(usize, Future<T>)>> {
        let mut inbox = self.inbox.lock();
        let next = inbox.ended.pop_front();
        let waits = next.is_none() && self.left > 0;
        inbox.reader = waits.then(|| context.waker().clone());
        drop(inbox);
        Seat::wait_for_job(waits);
        if waits {
            return Poll::Pending;
        }
        self.left -= usize::from(next.is_some());
        Poll::Ready(next.map(|at| (at, self.futures[at].take().expect("it ends once"))))
    }
}

impl<T> Iterator for AsCompleted<T> {
    type Item = (usize, Result<T>);

    fn next(&mut self) -> Option<Self::Item> {
        match block_on(poll_fn(|context| self.poll_ended(context)), None) {
            Ok(next) => next.map(|(at, future)| (at, future.wait())),
            // The waiting task's own job was cancelled: one future reports it, and all are given up.
            Err(error) => {
                let at = self.futures.iter().position(Option::is_some)?;
                *self = as_completed([]);
                Some((at, Err(error)))
            }
        }
    }
}

impl<T> Unpin for AsCompleted<T> {}

impl<T> Stream for AsCompleted<T> {
    type Item = (usize, Result<T>);

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.poll_ended(context).map(|next| next.map(|(at, future)| (at, future.wait())))
    }
}

/// Waits for the values of all the futures, in their order.
///
/// # Errors
/// The first error that comes. The other futures are dropped then, which cancels those that have no
/// other handle.
pub fn gather<T>(futures: impl IntoIterator<Item = Future<T>>) -> Result<Vec<T>> {
    block_on(gather_async(futures), None)?
}

/// Like [`gather`], to be awaited.
///
/// # Errors
/// As for [`gather`].
pub async fn gather_async<T>(futures: impl IntoIterator<Item = Future<T>>) -> Result<Vec<T>> {
    let mut all = as_completed(futures);
    let mut values: Vec<Option<T>> = all.futures.iter().map(|_| None).collect();
    while let Some((at, future)) = poll_fn(|context| all.poll_ended(context)).await {
        values[at] = Some(future.wait()?);
    }
    Ok(values.into_iter().flatten().collect())
}

/// Waits until all the futures have ended, well or badly. Their results stay where they are.
///
/// # Errors
/// [`ErrorKind::Timeout`] if `timeout` passes first. The jobs go on.
pub fn wait<'a, T: 'a>(
    futures: impl IntoIterator<Item = &'a Future<T>>,
    timeout: Option<Duration>,
) -> Result<()> {
    let all = async {
        for future in futures {
            future.ended().await;
        }
    };
    block_on(all, timeout)
}

/// Draws a [`ProgressBar`] for a future until it has ended.
pub fn progress<T>(future: &Future<T>) {
    let bar = ProgressBar::new();
    loop {
        let waited = block_on(future.ended(), Some(Duration::from_millis(100)));
        let ended = !waited.is_err_and(|error| error.kind() == ErrorKind::Timeout);
        bar.update(&crate::Progress { ended, ..future.progress() });
        if ended {
            return;
        }
    }
}
