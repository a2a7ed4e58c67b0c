//! Starting functions at once, as futures.

use parking_lot::Mutex;
use tidemill_runtime::{Data, Future, Runtime, block_on};

use crate::{Arg, delayed};

/// What a [`Runtime`] can do with plain functions and values, besides [`submit`](Runtime::submit).
pub trait Client {
    /// Starts `function` on each item, as a job of its own. An item may be a future.
    fn map<T: 'static, Via, R: Data>(
        &self,
        function: impl Fn(T) -> R + Send + Sync + 'static,
        items: impl IntoIterator<Item: Arg<T, Via>>,
    ) -> Vec<Future<R>>;

    /// Hands a value to the runtime, which counts it, may spill it, and passes it to any number of
    /// calls. It waits while the budget is overdrawn, so a loop of these stays under the limit.
    fn scatter<T: Data>(&self, value: T) -> Future<T>;
}

impl Client for Runtime {
    #[track_caller]
    fn map<T: 'static, Via, R: Data>(
        &self,
        function: impl Fn(T) -> R + Send + Sync + 'static,
        items: impl IntoIterator<Item: Arg<T, Via>>,
    ) -> Vec<Future<R>> {
        let (function, mut futures) = (delayed(function), Vec::new());
        for item in items {
            futures.push(self.submit(function.call((item,))));
        }
        futures
    }

    #[track_caller]
    fn scatter<T: Data>(&self, value: T) -> Future<T> {
        let bytes = tidemill_runtime::spill::codec::size(&value).bytes;
        let value = Mutex::new(Some(value));
        let take = delayed(move || value.lock().take().expect("it is not retried")).name("scatter");
        // Asking for its size makes room for the next one, which the caller may be about to build.
        let future = self
            .here()
            .with_priority(i32::MAX)
            .submit(take.memory(bytes.min(self.memory_limit() / 4)).call(()));
        // An error here is the cancellation of the task that scatters, which will hear of it again.
        let _ = block_on(future.ended(), None);
        future
    }
}
