//! The first items of a bag, for as little work as gives them.

use std::sync::Arc;

use tidemill_delayed::Delayed;
use tidemill_runtime::{Data, Link, Wiring};

use crate::Bag;
use crate::batches::{from_all, join, send_batches};
use crate::flow::{Needs, Sizes, Stop};

/// A task waits for the partitions before this one, and knows how many items those gave. It falls
/// behind the task as partitions turn out not to be enough, until all the threads have work.
fn horizon(task: u32, threads: u32) -> u32 {
    task - (task / 2).min(threads - 1)
}

/// The tasks whose counts a task needs: those that the last one before its horizon did not know of.
fn heard(task: u32, threads: u32) -> std::ops::Range<u32> {
    let end = horizon(task, threads);
    end.checked_sub(1).map_or(0, |last| horizon(last, threads))..end
}

impl<T: Data> Bag<T> {
    /// The first `count` items, or all if there are fewer. Reading stops when there are enough.
    pub fn take(&self, count: usize) -> Delayed<Vec<T>> {
        let lower = move |plan: &mut tidemill_runtime::Plan, bag: &Self| {
            let (flow, threads, block) =
                (bag.flow(plan)?, plan.threads() as u32, Sizes::of(plan).block);
            let lists = (0..flow.partitions).map(|task| heard(task, threads)).collect();
            let context = (count, block, flow.inputs.len());
            let stage = flow.end(
                Needs::named("take").memory(2 * block as u64),
                context,
                |&(count, block, counts), task, pipe| {
                    // Each task sends how many items lie before its horizon, and how many it took itself.
                    let (mut before, mut taken) = (0, 0);
                    for chunk in task.input(counts) {
                        let ((known, own), _) = task.value::<(usize, usize)>(chunk.clone())?;
                        (before, taken) = (known, taken + own);
                    }
                    let before = before + std::mem::take(&mut taken);
                    if before < count {
                        send_batches(task, block, |sink| {
                            let poured = pipe.run(task, &mut |item| {
                                taken += 1;
                                sink(item).and(if before + taken < count {
                                    Ok(())
                                } else {
                                    Err(Stop(None))
                                })
                            });
                            poured.or_else(|stop| if stop.0.is_none() { Ok(()) } else { Err(stop) })
                        })?;
                    }
                    task.emit_value(1, (before, taken));
                    Ok(())
                },
            );
            let counts = plan.next_id().port(1);
            let batches = plan
                .add(stage.ports(2).input(counts, Wiring::Row(Link::Lists(Arc::new(lists)))))?
                .into();
            join::<T>(plan, batches, 1, from_all(plan, batches), count)
        };
        self.values("take", 1, lower).remove(0)
    }
}
