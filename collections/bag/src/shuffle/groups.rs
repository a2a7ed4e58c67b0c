//! Sends pairs to buckets by the hash of their keys, and reads a bucket back group by group.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use tidemill_runtime::exchange::Scatter;
use tidemill_runtime::{Data, Error, Result, Task};

use super::Key;
use super::record::Writer;
use super::sorter::{Sorted, Sorter};
use crate::flow::{Sizes, Stop};

/// The same in every task and process of one executable.
#[inline]
pub(super) fn hash<K: Key>(key: &K) -> u64 {
    foldhash::quality::FixedState::default().hash_one(key)
}

pub(super) struct HashScatter<'a, K, V> {
    scatter: Scatter<'a>,
    writer: Writer<u64, (K, V)>,
    buckets: u32,
}

impl<'a, K: Key, V: Data> HashScatter<'a, K, V> {
    pub fn new(task: &'a Task, buckets: u32, sizes: Sizes) -> Result<Self> {
        Ok(Self {
            scatter: Scatter::new(task, 0, buckets, sizes.run)?,
            writer: Writer::new(),
            buckets,
        })
    }

    #[inline]
    pub fn push(&mut self, hash: u64, pair: &(K, V)) -> Result<()> {
        // By the middle bits: hash tables use those at both ends, and one may follow in this bucket.
        let bucket = (((hash >> 24) & 0xffff_ffff) * u64::from(self.buckets)) >> 32;
        self.scatter.push(bucket as usize, self.writer.write(&hash, pair)?)
    }

    pub fn finish(mut self) -> Result<()> {
        self.scatter.flush()
    }
}

pub(super) struct Groups<'a, K, V> {
    sorted: Sorted<'a, u64>,
    /// The first pair of the next hash.
    ahead: Option<(u64, (K, V))>,
    /// Pairs whose keys differ from that of their hash's first.
    aside: VecDeque<(K, V)>,
}

impl<'a, K: Key, V: Data> Groups<'a, K, V> {
    /// The task's own bucket of its first `inputs` inputs. A group's values come input by input, and
    /// then in the order they were sent.
    pub fn of_inputs(task: &'a Task, inputs: usize, sizes: Sizes) -> Result<Self> {
        let mut sorted = Sorter::of_inputs(task, inputs, sizes)?;
        Ok(Self { ahead: sorted.next()?, sorted, aside: VecDeque::new() })
    }

    /// Streams the next group's values to `reduce`, and returns its key with the result.
    pub fn next<R>(
        &mut self,
        reduce: impl FnOnce(&K, &mut dyn Iterator<Item = V>) -> Result<R, Stop>,
    ) -> Result<Option<(K, R)>, Stop> {
        if let Some((key, first)) = self.aside.pop_front() {
            let (same, others): (VecDeque<_>, _) =
                self.aside.drain(..).partition(|(other, _)| *other == key);
            self.aside = others;
            let result = reduce(
                &key,
                &mut [first].into_iter().chain(same.into_iter().map(|(_, value)| value)),
            )?;
            return Ok(Some((key, result)));
        }
        let Some((hash, (key, first))) = self.ahead.take() else { return Ok(None) };
        let mut failure: Option<Error> = None;
        let rest = std::iter::from_fn(|| {
            loop {
                match self.sorted.next::<(K, V)>().map_err(|error| failure = Some(error)).ok()?? {
                    (same, (other, value)) if same == hash && other == key => return Some(value),
                    (same, pair) if same == hash => self.aside.push_back(pair),
                    next => {
                        self.ahead = Some(next);
                        return None;
                    }
                }
            }
        });
        let mut values = [first].into_iter().chain(rest.fuse());
        let result = reduce(&key, &mut values)?;
        values.for_each(drop);
        failure.map_or(Ok(Some((key, result))), |error| Err(error.into()))
    }
}
