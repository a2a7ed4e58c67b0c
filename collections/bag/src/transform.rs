//! Operations on each item or each partition. They fuse with their neighbours.

use std::hash::BuildHasher;
use std::sync::Arc;

use tidemill_delayed::Fallible;
use tidemill_runtime::{Data, Error, Function, Task};

use crate::Bag;
use crate::batches::Gathering;
use crate::flow::{Context, Flowing, Needs, Pace, Pipe, Sink, pour};

impl<T: Data> Bag<T> {
    /// Adds a link. `code` is the id of any function of the user's in `context`.
    pub(crate) fn link<U: Data, C: Context>(
        &self,
        name: &'static str,
        code: Option<u64>,
        context: C,
        body: impl Fn(&Arc<C>, &Task, &dyn Pipe<T>, Sink<'_, U>) -> Flowing
        + Copy
        + Send
        + Sync
        + 'static,
    ) -> Bag<U> {
        let context = Arc::new(context);
        self.derive(self.facts().then(name), move |_, flow| {
            Ok(flow.then(Needs::named(name).calling(code), context.clone(), body))
        })
    }

    #[track_caller]
    fn calling<U: Data, F: Send + Sync + 'static>(
        &self,
        name: &'static str,
        function: F,
        body: impl Fn(&Arc<Function<F>>, &Task, &dyn Pipe<T>, Sink<'_, U>) -> Flowing
        + Copy
        + Send
        + Sync
        + 'static,
    ) -> Bag<U> {
        let function = Function::new(function);
        self.link(name, Some(function.id()), function, body)
    }

    /// The result of `function` for each item.
    #[track_caller]
    pub fn map<U: Data>(&self, function: impl Fn(T) -> U + Send + Sync + 'static) -> Bag<U> {
        self.calling("map", function, |function, task, pipe, sink| {
            pipe.run(task, &mut |item| sink(function(item)))
        })
    }

    /// Like [`map`](Self::map), for a function that is given `arguments` instead of capturing them. They can
    /// then go to other processes, and a checkpoint knows when they change.
    ///
    /// ```
    /// use tidemill_bag::Bag;
    /// use tidemill_runtime::Lazy;
    ///
    /// let offset = 10;
    /// assert_eq!(Bag::range(0..2).map_with(offset, |offset, n| n + offset).compute()?, [10, 11]);
    /// # Ok::<(), tidemill_runtime::Error>(())
    /// ```
    #[track_caller]
    pub fn map_with<A: Data, U: Data>(
        &self,
        arguments: A,
        function: impl Fn(&A, T) -> U + Send + Sync + 'static,
    ) -> Bag<U> {
        let function = Function::new(function);
        self.link("map", Some(function.id()), (arguments, function), |own, task, pipe, sink| {
            pipe.run(task, &mut |item| sink((own.1)(&own.0, item)))
        })
    }

    /// Like [`filter`](Self::filter), with `arguments` as for [`map_with`](Self::map_with).
    #[track_caller]
    pub fn filter_with<A: Data>(
        &self,
        arguments: A,
        keep: impl Fn(&A, &T) -> bool + Send + Sync + 'static,
    ) -> Self {
        let keep = Function::new(keep);
        self.link("filter", Some(keep.id()), (arguments, keep), |own, task, pipe, sink| {
            pipe.run(task, &mut |item| if (own.1)(&own.0, &item) { sink(item) } else { Ok(()) })
        })
    }

    /// Like [`map`](Self::map), for a function that returns a `Result`. An error fails the job.
    #[track_caller]
    pub fn try_map<R: Fallible<Ok: Data>>(
        &self,
        function: impl Fn(T) -> R + Send + Sync + 'static,
    ) -> Bag<R::Ok> {
        self.calling("try_map", function, |function, task, pipe, sink| {
            pipe.run(task, &mut |item| sink(function(item).into_result()?))
        })
    }

    /// The items for which `keep` is true.
    #[track_caller]
    pub fn filter(&self, keep: impl Fn(&T) -> bool + Send + Sync + 'static) -> Self {
        self.calling("filter", keep, |keep, task, pipe, sink| {
            pipe.run(task, &mut |item| if keep(&item) { sink(item) } else { Ok(()) })
        })
    }

    /// The results of `function` that are `Some`.
    #[track_caller]
    pub fn filter_map<U: Data>(
        &self,
        function: impl Fn(T) -> Option<U> + Send + Sync + 'static,
    ) -> Bag<U> {
        self.calling("filter_map", function, |function, task, pipe, sink| {
            pipe.run(task, &mut |item| function(item).map_or(Ok(()), &mut *sink))
        })
    }

    /// All that `function` yields for each item. It is streamed, so it may be any amount.
    #[track_caller]
    pub fn flat_map<I: IntoIterator<Item: Data>>(
        &self,
        function: impl Fn(T) -> I + Send + Sync + 'static,
    ) -> Bag<I::Item> {
        self.calling("flat_map", function, |function, task, pipe, sink| {
            let mut pace = Pace::new(task);
            pipe.run(task, &mut |item| {
                function(item).into_iter().try_for_each(|item| {
                    pace.tick()?;
                    sink(item)
                })
            })
        })
    }

    /// All that `function` yields for each whole partition, which has to fit in memory.
    #[track_caller]
    pub fn map_partitions<I: IntoIterator<Item: Data>>(
        &self,
        function: impl Fn(Vec<T>) -> I + Send + Sync + 'static,
    ) -> Bag<I::Item> {
        self.calling("map_partitions", function, |function, task, pipe, sink| {
            let mut partition = Gathering::new(task);
            pipe.run(task, &mut |item| Ok(partition.push(item)?))?;
            pour(task, function(std::mem::take(&mut partition.items)), sink)
        })
    }

    /// Each item with probability `fraction`. The same seed picks the same items of the same bag.
    pub fn sample(&self, fraction: f64, seed: u64) -> Self {
        if !(0.0..=1.0).contains(&fraction) {
            return Self::invalid(
                self.facts(),
                Error::invalid(format_args!("cannot sample a fraction of {fraction}")),
            );
        }
        self.link("sample", None, (fraction, seed), |settings, task, pipe, sink| {
            let ((fraction, seed), mut position) = (**settings, 0u64);
            let (random, below) = (
                foldhash::quality::FixedState::with_seed(seed),
                (fraction * (1u64 << 53) as f64) as u64,
            );
            pipe.run(task, &mut |item| {
                position += 1;
                if random.hash_one((task.index(), position)) >> 11 < below {
                    sink(item)
                } else {
                    Ok(())
                }
            })
        })
    }
}
