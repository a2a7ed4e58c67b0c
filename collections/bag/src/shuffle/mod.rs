//! Operations that bring items together by key. Records go through the runtime's exchange, and each
//! bucket is then sorted: by the key's hash to group, and by the key itself to sort.

mod combine;
mod groups;
mod join;
mod record;
mod sort;
mod sorter;

use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

use groups::{Groups, HashScatter};
use tidemill_runtime::exchange::{BUCKETS_MAX, Scatter};
use tidemill_runtime::{Data, Function, Plan, Port, Result, Wiring};

use crate::Bag;
use crate::bag::{Facts, SharedStage};
use crate::batches::Gathering;
use crate::flow::{Flow, Needs, Sizes};

/// A value that items can be grouped and joined by.
pub trait Key: Data + Hash + Eq {}

impl<K: Data + Hash + Eq> Key for K {}

/// About how much of a source goes into one bucket.
const BUCKET_BYTES: u64 = 16 << 20;

impl Facts {
    /// The facts of a bag that has a partition for each bucket of a shuffle of this one.
    fn shuffled(self, name: &'static str) -> Self {
        let buckets =
            self.source_bytes.map_or(self.partitions.into(), |bytes| bytes / BUCKET_BYTES);
        let least = self.partitions.clamp(4, 32);
        Self {
            partitions: buckets.clamp(least.into(), BUCKETS_MAX.into()) as u32,
            ..self.then(name)
        }
    }
}

impl Sizes {
    fn scatter_needs(self, name: &'static str, buckets: u32) -> Needs {
        Needs::named(name).memory(Scatter::memory(buckets, self.run))
    }

    fn sorter_needs(self, name: &'static str) -> Needs {
        Needs::named(name).memory(sorter::memory(self))
    }
}

/// Adds the stage that sends each item to the bucket of its key, as the value that `wrap` makes of it.
fn scatter_by<T: Data, K: Key, V: Data, F: Fn(&T) -> K + Send + Sync + 'static>(
    plan: &mut Plan,
    flow: Flow<T>,
    buckets: u32,
    key: &Arc<Function<F>>,
    wrap: impl Fn(T) -> V + Send + Sync + 'static,
) -> Result<Port> {
    let sizes = Sizes::of(plan);
    let (needs, context) = (
        sizes.scatter_needs("shuffle", buckets).calling(Some(key.id())),
        (key.clone(), Function::new(wrap), buckets, sizes),
    );
    let stage = flow.end(needs, context, |(key, wrap, buckets, sizes), task, pipe| {
        let mut scatter = HashScatter::new(task, *buckets, *sizes)?;
        pipe.run(task, &mut |item| {
            let key = key(&item);
            Ok(scatter.push(groups::hash(&key), &(key, wrap(item)))?)
        })?;
        Ok(scatter.finish()?)
    });
    Ok(plan.add(stage)?.into())
}

/// A bag's items, grouped by key. Groups come in no particular order; the items of each keep theirs.
#[derive(Clone)]
#[must_use]
pub struct Grouped<K, T> {
    runs: SharedStage,
    facts: Facts,
    _of: PhantomData<fn() -> (K, T)>,
}

impl<T: Data> Bag<T> {
    /// Groups the items by key. If each group is only to be reduced, [`fold_by`](Self::fold_by) moves
    /// far less.
    #[track_caller]
    pub fn group_by<K: Key>(&self, key: impl Fn(&T) -> K + Send + Sync + 'static) -> Grouped<K, T> {
        let (facts, key) = (self.facts().shuffled("group_by"), Arc::new(Function::new(key)));
        let runs = self.shared_stage(move |plan, bag| {
            let flow = bag.flow(plan)?;
            scatter_by(plan, flow, facts.partitions, &key, |item| item)
        });
        Grouped { runs, facts, _of: PhantomData }
    }
}

impl<K: Key, T: Data> Grouped<K, T> {
    fn with_groups<R: Data, C: crate::flow::Context>(
        &self,
        name: &'static str,
        code: Option<u64>,
        context: C,
        body: impl Fn(&C, &tidemill_runtime::Task, &K, &mut dyn Iterator<Item = T>) -> Result<R>
        + Copy
        + Send
        + Sync
        + 'static,
    ) -> Bag<(K, R)> {
        let buckets = self.facts.partitions;
        let (declared, runs, context) = (self.runs.clone(), self.runs.clone(), Arc::new(context));
        Bag::new(
            self.facts.then(name),
            move |plan| declared.declare(plan),
            move |plan| {
                let (sizes, inputs) = (Sizes::of(plan), vec![(runs.port(plan)?, Wiring::All)]);
                let context = (context.clone(), Function::new(body), sizes);
                Ok(Flow::source(
                    sizes.sorter_needs(name).calling(code),
                    buckets,
                    inputs,
                    context,
                    |(context, body, sizes), task, sink| {
                        let mut groups = Groups::<K, T>::of_inputs(task, 1, *sizes)?;
                        while let Some(group) =
                            groups.next(|key, items| Ok(body(context, task, key, items)?))?
                        {
                            sink(group)?;
                        }
                        Ok(())
                    },
                ))
            },
        )
    }

    /// Each key with the result of `function` for its group. The items are streamed to it, so a group
    /// may be larger than memory.
    #[track_caller]
    pub fn map_groups<R: Data>(
        &self,
        function: impl Fn(&K, &mut dyn Iterator<Item = T>) -> R + Send + Sync + 'static,
    ) -> Bag<(K, R)> {
        let function = Function::new(function);
        self.with_groups("map_groups", Some(function.id()), function, |function, _, key, items| {
            Ok(function(key, items))
        })
    }

    /// Each key with its group, which has to fit in memory.
    pub fn to_bag(&self) -> Bag<(K, Vec<T>)> {
        self.with_groups("group", None, (), |(), task, _, items| {
            // Most groups are too small to be worth measuring.
            let few: Vec<T> = items.take(64).collect();
            let Some(next) = items.next() else { return Ok(few) };
            let mut all = Gathering::new(task);
            few.into_iter().chain([next]).chain(items).try_for_each(|item| all.push(item))?;
            Ok(all.items)
        })
    }
}

impl<K, T> fmt::Display for Grouped<K, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (key, item) =
            (tidemill_runtime::short_type_name::<K>(), tidemill_runtime::short_type_name::<T>());
        write!(f, "Grouped<{key}, {item}>({} partitions)", self.facts.partitions)
    }
}

impl<K, T> fmt::Debug for Grouped<K, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
