//! The inner join of two bags.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::codec::Codec;
use tidemill_runtime::{Data, Function, Task, Wiring};

use super::groups::Groups;
use super::record::{self, Writer};
use super::sorter::RunWriter;
use super::{Key, scatter_by};
use crate::Bag;
use crate::bag::Facts;
use crate::flow::{Flow, Flowing, Pace, Sink, Sizes};

#[derive(Clone, Serialize, Deserialize)]
enum Side<T, U> {
    Left(T),
    Right(U),
}

struct Joiner<'a, U> {
    task: &'a Task,
    sizes: Sizes,
    codec: Codec<U>,
    writer: Writer<(), U>,
    pace: Pace<'a>,
}

impl<U: Data> Joiner<'_, U> {
    /// Pairs up one key's items, of which the right ones come first. Those that exceed a block go to
    /// chunks, so that either side may be larger than memory.
    fn join<T: Data>(
        &mut self,
        items: &mut dyn Iterator<Item = Side<T, U>>,
        sink: Sink<'_, (T, U)>,
    ) -> Flowing {
        let mut items = items.peekable();
        let (mut first, mut bytes, mut rest) =
            (Vec::new(), 0, RunWriter::new(self.task, self.sizes.block));
        while let Some(Side::Right(right)) = items.next_if(|item| matches!(item, Side::Right(_))) {
            if bytes < self.sizes.block as u64 {
                bytes += self.codec.bytes_of(&right).max(1);
                first.push(right);
            } else {
                rest.push(self.writer.write(&(), &right)?)?;
            }
        }
        let rest = if bytes < self.sizes.block as u64 { Vec::new() } else { rest.finish()? };
        while let Some(Side::Left(left)) = items.next() {
            let mut pair = |right| {
                self.pace.tick()?;
                sink((left.clone(), right))
            };
            first.iter().cloned().try_for_each(&mut pair)?;
            for block in &rest {
                for record in record::each(self.task.pin(block)?.bytes()) {
                    pair(Codec::decode(&mut &record[record::key::<()>(record)?.1..])?)?;
                }
            }
        }
        Ok(())
    }
}

impl<T: Data> Bag<T> {
    /// Every pair of an item of this bag and one of `other` whose keys are equal, in no particular
    /// order. Neither bag, nor the items of any one key, have to fit in memory.
    #[track_caller]
    pub fn join<U: Data, K: Key>(
        &self,
        other: &Bag<U>,
        key: impl Fn(&T) -> K + Send + Sync + 'static,
        other_key: impl Fn(&U) -> K + Send + Sync + 'static,
    ) -> Bag<(T, U)> {
        let (ours, theirs) = (self.facts(), other.facts());
        let both = Facts {
            partitions: ours.partitions.max(theirs.partitions),
            source_bytes: ours.source_bytes.zip(theirs.source_bytes).map(|(a, b)| a + b),
            depth: ours.depth.max(theirs.depth),
            ..ours
        };
        let (facts, keys) = (
            both.shuffled("join"),
            (Arc::new(Function::new(key)), Arc::new(Function::new(other_key))),
        );
        let (declared, bags) = ((self.clone(), other.clone()), (self.clone(), other.clone()));
        let declare = move |plan: &mut _| {
            declared.0.add_reader(plan);
            declared.1.add_reader(plan);
        };
        Bag::new(facts, declare, move |plan| {
            let (left, right) = (bags.0.flow(plan)?, bags.1.flow(plan)?);
            let right = scatter_by(plan, right, facts.partitions, &keys.1, Side::<T, U>::Right)?;
            let left = scatter_by(plan, left, facts.partitions, &keys.0, Side::<T, U>::Left)?;
            let (sizes, inputs) =
                (Sizes::of(plan), vec![(right, Wiring::All), (left, Wiring::All)]);
            let needs = sizes.sorter_needs("join").memory(3 * sizes.block as u64);
            Ok(Flow::source(needs, facts.partitions, inputs, sizes, |&sizes, task, sink| {
                let _first = task.lease("join", 2 * sizes.block as u64)?;
                let mut groups = Groups::<K, Side<T, U>>::of_inputs(task, 2, sizes)?;
                let mut joiner = Joiner {
                    task,
                    sizes,
                    codec: Codec::default(),
                    writer: Writer::new(),
                    pace: Pace::new(task),
                };
                while groups.next(|_, items| joiner.join(items, sink))?.is_some() {}
                Ok(())
            }))
        })
    }
}
