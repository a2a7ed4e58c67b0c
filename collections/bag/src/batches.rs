//! Items that are held between stages, as batches: `Vec`s that spill like any other value.

use std::sync::Arc;

use tidemill_delayed::Delayed;
use tidemill_runtime::spill::codec::Codec;
use tidemill_runtime::spill::{Bytes, ChunkRef, Lease};
use tidemill_runtime::{
    Collection, Data, Error, ErrorKind, Finish, Intake, Lazy, Link, Plan, Port, Result, Task,
    Wiring,
};

use crate::Bag;
use crate::bag::Facts;
use crate::flow::{Flow, Flowing, Needs, Sink, Sizes, pour, stage};

/// A `Vec` whose lease grows with it.
pub(crate) struct Gathering<'a, T> {
    task: &'a Task,
    codec: Codec<T>,
    pub items: Vec<T>,
    pub bytes: u64,
    lease: Lease,
}

impl<'a, T: Data> Gathering<'a, T> {
    pub fn new(task: &'a Task) -> Self {
        Self {
            task,
            codec: Codec::default(),
            items: Vec::new(),
            bytes: 0,
            lease: task.charge("items", 0),
        }
    }

    #[inline]
    pub fn push(&mut self, item: T) -> Result<()> {
        self.bytes += self.codec.bytes_of(&item).max(1);
        self.items.push(item);
        if self.bytes > self.lease.bytes() {
            let more = self.bytes - self.lease.bytes() + (self.bytes / 8).max(16 << 10);
            self.lease.absorb(self.task.lease("items", more)?);
        }
        Ok(())
    }

    /// Sends the items as one value, and starts anew.
    pub fn send(&mut self, port: u32) {
        let mut items = std::mem::take(&mut self.items);
        items.shrink_to_fit();
        self.bytes = 0;
        self.lease.shrink_to(0);
        self.task.emit_value(port, items);
    }
}

/// Runs `fill`, and sends what it gives to the first port in batches. Returns their lengths.
pub(crate) fn send_batches<T: Data>(
    task: &Task,
    batch_bytes: usize,
    fill: impl FnOnce(Sink<'_, T>) -> Flowing,
) -> Result<Vec<u64>, crate::flow::Stop> {
    let (mut batch, mut lens) = (Gathering::new(task), Vec::new());
    let mut send = |batch: &mut Gathering<'_, T>| {
        lens.push(batch.items.len() as u64);
        batch.send(0);
    };
    fill(&mut |item| {
        batch.push(item)?;
        if batch.bytes >= batch_bytes as u64 {
            send(&mut batch);
        }
        Ok(())
    })?;
    if !batch.items.is_empty() {
        send(&mut batch);
    }
    Ok(lens)
}

/// Adds the stage that sends a flow's batches to its first port, and their lengths to its second.
pub(crate) fn store<T: Data>(plan: &mut Plan, flow: Flow<T>) -> Result<Port> {
    let block = Sizes::of(plan).block;
    let stage =
        flow.end(Needs::named("store").memory(2 * block as u64), block, |&block, task, pipe| {
            task.emit_value(1, send_batches(task, block, |sink| pipe.run(task, sink))?);
            Ok(())
        });
    Ok(plan.add(stage.ports(2))?.into())
}

pub(crate) fn pour_batches<T: Data>(
    task: &Task,
    batches: &[ChunkRef],
    sink: Sink<'_, T>,
) -> Flowing {
    batches.iter().try_for_each(|batch| {
        let (items, _lease) = task.value::<Vec<T>>(batch.clone())?;
        pour(task, items, sink)
    })
}

/// The flow whose partitions are the batches that each task of a stage sends.
pub(crate) fn read<T: Data>(plan: &Plan, port: Port) -> Flow<T> {
    let (needs, partitions) =
        (Needs::default().memory(2 * Sizes::of(plan).block as u64), plan.stage(port.stage).tasks());
    Flow::source(needs, partitions, vec![(port, Wiring::SAME)], (), |(), task, sink| {
        pour_batches(task, task.input(0), sink)
    })
}

/// Adds a stage each of whose tasks joins its batches into one `Vec`, of at most `limit` items.
pub(crate) fn join<T: Data>(
    plan: &mut Plan,
    batches: Port,
    tasks: u32,
    wiring: Wiring,
    limit: usize,
) -> Result<Port> {
    let stage = stage("collect", tasks, limit, |&limit, task| {
        let bytes: u64 = task.input(0).iter().map(ChunkRef::bytes).sum();
        if limit == usize::MAX && bytes > task.capacity() {
            let (bytes, capacity) = (Bytes(bytes), Bytes(task.capacity()));
            let message = format_args!(
                "the result needs {bytes} of memory but the limit leaves {capacity}; \
                 reduce it, write it to a file, persist it, or raise the limit"
            );
            return Err(Error::new(ErrorKind::Memory, message).into());
        }
        let (mut all, mut lease) = (Vec::<T>::new(), task.charge("result", 0));
        for batch in task.take_input(0) {
            if all.len() >= limit {
                break;
            }
            task.yield_now()?;
            // Room is asked for, since a task that owns its inputs would otherwise just take it.
            drop(task.lease("result", batch.load_bytes())?);
            let (items, held) = task.value::<Vec<T>>(batch)?;
            all.extend(items.into_iter().take(limit - all.len()));
            lease.absorb(held);
        }
        drop(lease);
        task.emit_value(0, all);
        Ok(())
    });
    let demand = tidemill_runtime::Demand { once: true, ..Default::default() };
    Ok(plan.add(stage.input(batches, wiring).intake(Intake::Handles).demand(demand))?.into())
}

/// The wiring by which one task gets the chunks of all of `port`'s, each to keep.
pub(crate) fn from_all(plan: &Plan, port: Port) -> Wiring {
    Wiring::Row(Link::Groups(plan.stage(port.stage).tasks()))
}

impl<T: Data> Bag<T> {
    /// All the items, as one delayed value.
    pub fn collect(&self) -> Delayed<Vec<T>> {
        self.values("collect", 1, |plan, bag| bag.lower_collected(plan)).remove(0)
    }

    fn lower_collected(&self, plan: &mut Plan) -> Result<Port> {
        let batches = self.stored(plan)?;
        join::<T>(plan, batches, 1, from_all(plan, batches), usize::MAX)
    }

    /// The items of each partition, as a delayed value.
    pub fn to_delayed(&self) -> Vec<Delayed<Vec<T>>> {
        self.values("partition", self.facts().partitions, |plan, bag| {
            let batches = bag.stored(plan)?;
            join::<T>(plan, batches, bag.facts().partitions, Wiring::SAME, usize::MAX)
        })
    }

    /// The same items in the same order, spread evenly over `partitions`.
    pub fn repartition(&self, partitions: usize) -> Self {
        let facts = match crate::create::partition_count(partitions) {
            Ok(partitions) => Facts { partitions, ..self.facts().then("repartition") },
            Err(error) => return Self::invalid(self.facts(), error),
        };
        let (declared, bag) = (self.clone(), self.clone());
        Self::new(
            facts,
            move |plan| declared.add_reader(plan),
            move |plan| {
                let batches = bag.stored(plan)?;
                let ends = stage("count batches", 1, (), |(), task| {
                    let mut ends = vec![0u64];
                    for lens in task.input(0) {
                        task.value::<Vec<u64>>(lens.clone())?
                            .0
                            .into_iter()
                            .for_each(|len| ends.push(ends[ends.len() - 1] + len));
                    }
                    task.emit_value(0, ends);
                    Ok(())
                });
                let ends = plan.add(ends.input(batches.stage.port(1), Wiring::All))?;
                let needs = Needs::named("repartition").memory(2 * Sizes::of(plan).block as u64);
                let inputs = vec![(batches, Wiring::All), (ends.into(), Wiring::All)];
                Ok(Flow::source(
                    needs,
                    facts.partitions,
                    inputs,
                    facts.partitions,
                    |&partitions, task, sink| {
                        let (ends, _lease) = task.value::<Vec<u64>>(task.input(1)[0].clone())?;
                        let share =
                            crate::create::share(ends[ends.len() - 1], task.index(), partitions);
                        let first = ends.partition_point(|&end| end <= share.start) - 1;
                        for (batch, &start) in task
                            .input(0)
                            .iter()
                            .zip(&ends)
                            .skip(first)
                            .take_while(|(_, start)| **start < share.end)
                        {
                            let (items, _lease) = task.value::<Vec<T>>(batch.clone())?;
                            let wanted = items
                                .into_iter()
                                .take((share.end - start) as usize)
                                .skip(share.start.saturating_sub(start) as usize);
                            pour(task, wanted, sink)?;
                        }
                        Ok(())
                    },
                ))
            },
        )
    }
}

impl<T: Data> Lazy for Bag<T> {
    type Output = Vec<T>;

    const IS_VALUE: bool = true;

    fn declare(&self, plan: &mut Plan) {
        self.add_reader(plan);
    }

    fn lower(&self, plan: &mut Plan) -> Result<Finish<Vec<T>>> {
        let port = self.lower_collected(plan)?;
        let output = plan.keep(port);
        Ok(Arc::new(move |results| {
            let chunk = results.take_chunk(output, 0);
            results.value(chunk)
        }))
    }
}

impl<T: Data> Collection for Bag<T> {
    fn lower_persisted(&self, plan: &mut Plan) -> Result<Finish<Self>> {
        let port = self.stored(plan)?;
        let output = plan.keep(port);
        Ok(Arc::new(move |results| {
            let batches = results.take(output);
            let facts = Facts::source(
                "persisted",
                batches.tasks(),
                Some(batches.chunks().iter().map(ChunkRef::bytes).sum()),
            );
            Ok(Self::new(
                facts,
                |_| {},
                move |plan| {
                    let port = plan.given("persisted", batches.clone());
                    Ok(read(plan, port))
                },
            ))
        }))
    }
}

/// What dataframes are converted through. It is not part of the API.
#[doc(hidden)]
impl<T: Data> Bag<T> {
    pub fn declare_batches(&self, plan: &mut Plan) {
        self.add_reader(plan);
    }

    /// The stage whose tasks send the items of each partition, as values of `Vec<T>`.
    pub fn lower_batches(&self, plan: &mut Plan) -> Result<Port> {
        self.stored(plan)
    }

    /// The bag of such a stage, of so many tasks.
    pub fn from_batches(origin: impl tidemill_delayed::Origin, partitions: u32) -> Self {
        let declared = std::sync::Arc::new(origin);
        let lowered = declared.clone();
        let lower = move |plan: &mut Plan| lowered.lower(plan).map(|port| read(plan, port));
        Self::new(
            crate::bag::Facts::source("from_frame", partitions, None),
            move |plan| declared.declare(plan),
            lower,
        )
    }
}
