//! Reductions by key, which combine within each partition before they shuffle.

use std::sync::Arc;

use hashbrown::HashTable;
use tidemill_runtime::spill::codec::Codec;
use tidemill_runtime::{Data, Function, Result, Wiring};

use super::Key;
use super::groups::{Groups, HashScatter, hash};
use crate::Bag;
use crate::flow::{Flow, Needs, Sizes};
use crate::fold::{Folder, Functions};

/// When nearly every key is new, a table that stays in the cache still catches the few hot ones.
const SMALL_TABLE_BYTES: u64 = 64 << 10;

struct Entry<K, A> {
    hash: u64,
    key: K,
    /// `None` only while it is being folded.
    state: Option<A>,
    items: u32,
    state_bytes: u32,
}

/// States by key, and an estimate of what they take.
struct Table<K, A> {
    entries: HashTable<Entry<K, A>>,
    bytes: u64,
    codecs: (Codec<K>, Codec<A>),
}

impl<K: Key, A: Data> Table<K, A> {
    /// A table may be half empty, and while it doubles there are two.
    const ENTRY_BYTES: u64 = 3 * size_of::<Entry<K, A>>() as u64;

    #[inline]
    fn fold(&mut self, key: K, start: impl FnOnce() -> A, step: impl FnOnce(A) -> A) {
        let hash = hash(&key);
        let found = self.entries.entry(
            hash,
            |entry| entry.hash == hash && entry.key == key,
            |entry| entry.hash,
        );
        let entry = found.or_insert_with(|| {
            self.bytes += Self::ENTRY_BYTES + self.codecs.0.bytes_of(&key) - size_of::<K>() as u64;
            Entry { hash, key, state: Some(start()), items: 0, state_bytes: 0 }
        });
        let entry = entry.into_mut();
        entry.state = entry.state.take().map(step);
        if std::mem::needs_drop::<A>() {
            // Measuring a state takes time in its size. It is measured whenever its items have
            // doubled, and taken to double with them.
            entry.items = entry.items.wrapping_add(1);
            if let Some(state) = entry.state.as_ref().filter(|_| entry.items.is_power_of_two()) {
                let bytes = (2 * self.codecs.1.bytes_of(state)).min(u32::MAX.into());
                self.bytes = self.bytes + bytes
                    - u64::from(std::mem::replace(&mut entry.state_bytes, bytes as u32));
            }
        }
    }

    fn drain_into(&mut self, scatter: &mut HashScatter<'_, K, A>) -> Result<()> {
        self.bytes = 0;
        self.entries.drain().try_for_each(|entry| {
            scatter.push(entry.hash, &(entry.key, entry.state.expect("it was put back")))
        })
    }
}

impl<T: Data> Bag<T> {
    /// `split` gives each item's key, and what is folded under it.
    fn fold_pairs<K: Key, V, C: crate::flow::Context, F: Folder<V>>(
        &self,
        name: &'static str,
        code: Option<u64>,
        (context, folder): (C, F),
        split: impl Fn(&C, T) -> (K, V) + Copy + Send + Sync + 'static,
    ) -> Bag<(K, F::State)> {
        let (facts, context, folder) =
            (self.facts().shuffled(name), Arc::new(context), Arc::new(folder));
        self.derive(facts, move |plan, flow| {
            let (sizes, buckets) = (Sizes::of(plan), facts.partitions);
            let needs = sizes.scatter_needs(name, buckets).memory(sizes.table as u64).calling(code);
            let all = (context.clone(), folder.clone(), Function::new(split), buckets, sizes);
            let combine =
                flow.end(needs, all, |(context, folder, split, buckets, sizes), task, pipe| {
                    let _lease = task.lease("table of keys", sizes.table as u64)?;
                    let mut scatter = HashScatter::new(task, *buckets, *sizes)?;
                    let mut table =
                        Table { entries: HashTable::new(), bytes: 0, codecs: Default::default() };
                    let (mut limit, mut items) = (sizes.table as u64, 0);
                    pipe.run(task, &mut |item| {
                        let (key, value) = split(context, item);
                        items += 1;
                        table.fold(key, || folder.start(), |state| folder.step(state, value));
                        if table.bytes > limit {
                            let hardly_reduces =
                                table.entries.len() > std::mem::take(&mut items) / 16 * 15;
                            table.drain_into(&mut scatter)?;
                            if hardly_reduces && limit > SMALL_TABLE_BYTES {
                                (limit, table.entries) = (SMALL_TABLE_BYTES, HashTable::new());
                            }
                        }
                        Ok(())
                    })?;
                    table.drain_into(&mut scatter)?;
                    Ok(scatter.finish()?)
                });
            let inputs = vec![(plan.add(combine)?.into(), Wiring::All)];
            let needs: Needs = sizes.sorter_needs("merge by key").calling(code);
            Ok(Flow::source(
                needs,
                buckets,
                inputs,
                (folder.clone(), sizes),
                |(folder, sizes), task, sink| {
                    let mut groups = Groups::<K, F::State>::of_inputs(task, 1, *sizes)?;
                    let merge = |_: &K, states: &mut dyn Iterator<Item = F::State>| {
                        Ok(states.reduce(|a, b| folder.merge(a, b)))
                    };
                    while let Some((key, Some(state))) = groups.next(merge)? {
                        sink((key, state))?;
                    }
                    Ok(())
                },
            ))
        })
    }

    /// Each key with the [fold](Self::fold) of its items, in no particular order. There may be more
    /// keys than fit in memory.
    #[track_caller]
    pub fn fold_by<K: Key, A: Data>(
        &self,
        key: impl Fn(&T) -> K + Send + Sync + 'static,
        start: impl Fn() -> A + Send + Sync + 'static,
        step: impl Fn(A, T) -> A + Send + Sync + 'static,
        merge: impl Fn(A, A) -> A + Send + Sync + 'static,
    ) -> Bag<(K, A)> {
        let folder = Functions::new(start, step, merge);
        self.fold_pairs("fold_by", Some(folder.id()), (Function::new(key), folder), |key, item| {
            (key(&item), item)
        })
    }
}

impl<T: Key> Bag<T> {
    /// Each different item with how often it occurs, in no particular order.
    pub fn frequencies(&self) -> Bag<(T, u64)> {
        let folder = Functions::new(|| 0, |count, ()| count + 1, |a, b| a + b);
        self.fold_pairs("frequencies", None, ((), folder), |(), item| (item, ()))
    }

    /// Each different item once, in no particular order.
    pub fn distinct(&self) -> Self {
        let keys = self.fold_pairs(
            "distinct",
            None,
            ((), Functions::new(|| (), |(), ()| (), |(), ()| ())),
            |(), item| (item, ()),
        );
        keys.link("keys", None, (), |_, task, pipe, sink| {
            pipe.run(task, &mut |(key, ())| sink(key))
        })
    }
}
