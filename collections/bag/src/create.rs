//! Bags from values in memory, from ranges and from delayed values.

use std::ops::Range;
use std::sync::Arc;

use tidemill_delayed::{Delayed, lower_values};
use tidemill_runtime::spill::codec;
use tidemill_runtime::{Data, Error, Result};

use crate::bag::Facts;
use crate::flow::{Flow, Needs, pour};
use crate::{Bag, batches};

/// Enough for the cores of one machine. It is the same on all, so that results are too.
const PARTITIONS: u64 = 64;
const PARTITIONS_MAX: usize = 1 << 24;

pub(crate) fn partition_count(partitions: usize) -> Result<u32> {
    match partitions {
        1..=PARTITIONS_MAX => Ok(partitions as u32),
        _ => Err(Error::invalid(format_args!(
            "a bag has 1 to {PARTITIONS_MAX} partitions, not {partitions}"
        ))),
    }
}

/// The positions among `len` that are one partition's even share.
pub(crate) fn share(len: u64, partition: u32, partitions: u32) -> Range<u64> {
    let border =
        |partition: u32| (u128::from(len) * u128::from(partition) / u128::from(partitions)) as u64;
    border(partition)..border(partition + 1)
}

impl Bag<u64> {
    /// The numbers of a range, which are never all in memory.
    pub fn range(range: Range<u64>) -> Self {
        let len = range.end.saturating_sub(range.start);
        let partitions = (len >> 22).clamp(len.clamp(1, PARTITIONS), PARTITIONS_MAX as u64) as u32;
        Self::new(
            Facts::source("range", partitions, None),
            |_| {},
            move |_| {
                Ok(Flow::source(
                    Needs::named("range"),
                    partitions,
                    Vec::new(),
                    (range.start, len, partitions),
                    |&(start, len, partitions), task, sink| {
                        pour(task, share(len, task.index(), partitions).map(|at| start + at), sink)
                    },
                ))
            },
        )
    }
}

impl<T: Data> Bag<T> {
    /// The items of a sequence, in up to 64 partitions. They stay in the program's own memory.
    pub fn from_sequence(items: impl IntoIterator<Item = T>) -> Self {
        let items: Vec<T> = items.into_iter().collect();
        let partitions = (items.len() as u64).clamp(1, PARTITIONS) as u32;
        Self::in_memory(items, partitions)
    }

    /// The items of a sequence, spread evenly over `partitions`.
    ///
    /// # Errors
    /// If that is none, or more than 2²⁴.
    pub fn from_sequence_in(items: impl IntoIterator<Item = T>, partitions: usize) -> Result<Self> {
        Ok(Self::in_memory(items.into_iter().collect(), partition_count(partitions)?))
    }

    fn in_memory(items: Vec<T>, partitions: u32) -> Self {
        let (facts, items) = (
            Facts::source("sequence", partitions, Some(codec::size(&items).bytes)),
            Arc::new(items),
        );
        Self::new(
            facts,
            |_| {},
            move |_| {
                Ok(Flow::source(
                    Needs::named("sequence"),
                    partitions,
                    Vec::new(),
                    (items.clone(), partitions),
                    |(items, partitions), task, sink| {
                        let share = share(items.len() as u64, task.index(), *partitions);
                        pour(
                            task,
                            items[share.start as usize..share.end as usize].iter().cloned(),
                            sink,
                        )
                    },
                ))
            },
        )
    }

    /// The bag that has a partition for each delayed value.
    pub fn from_delayed(partitions: impl IntoIterator<Item = Delayed<Vec<T>>>) -> Self {
        let values: Arc<[_]> = partitions.into_iter().collect();
        let facts = match partition_count(values.len()) {
            _ if values.is_empty() => return Self::from_sequence([]),
            Ok(partitions) => Facts::source("from_delayed", partitions, None),
            Err(error) => return Self::invalid(Facts::source("from_delayed", 1, None), error),
        };
        let declared = values.clone();
        Self::new(
            facts,
            move |plan| declared.iter().for_each(|value| value.declare_input(plan)),
            move |plan| {
                let port = lower_values(plan, &values)?;
                Ok(batches::read(plan, port))
            },
        )
    }
}

impl<T: Data> FromIterator<T> for Bag<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self::from_sequence(items)
    }
}
