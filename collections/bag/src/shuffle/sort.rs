//! Sorting: records are stored and sampled, sent to ranges of keys, and sorted range by range.

use std::sync::Arc;

use tidemill_runtime::exchange::Scatter;
use tidemill_runtime::{Data, Function, Intake, Wiring};

use super::record::{self, Writer};
use super::sorter::{RunWriter, Sorter};
use crate::Bag;
use crate::flow::{Flow, Needs, Sizes, stage};
use crate::order::Ascending;

/// About how many keys are sampled from the whole bag.
const SAMPLES: usize = 1 << 14;

/// Evenly spaced keys of one partition, and how many items each stands for.
type Sample<K> = (Vec<Ascending<K>>, u64);

/// The keys at which each range but the first starts.
fn borders<K: Data + PartialOrd>(samples: Vec<Sample<K>>, ranges: u32) -> Vec<Ascending<K>> {
    let weighted = samples
        .into_iter()
        .flat_map(|(keys, weight)| keys.into_iter().map(move |key| (key, weight)));
    let mut weighted: Vec<_> = weighted.collect();
    weighted.sort_unstable();
    let total: u64 = weighted.iter().map(|(_, weight)| weight).sum();
    let (mut borders, mut passed) = (Vec::new(), 0);
    for (key, weight) in weighted {
        if u128::from(passed) * u128::from(ranges)
            >= u128::from(total) * (borders.len() as u128 + 1)
        {
            borders.push(key);
        }
        passed += weight;
    }
    borders
}

impl<T: Data> Bag<T> {
    /// The items in ascending order of their keys, with NaN last. Equal ones keep their order.
    #[track_caller]
    pub fn sort_by_key<K: Data + PartialOrd>(
        &self,
        key: impl Fn(&T) -> K + Send + Sync + 'static,
    ) -> Self {
        let (facts, key) = (self.facts().shuffled("sort_by_key"), Arc::new(Function::new(key)));
        self.derive(facts, move |plan, flow| {
            let (sizes, ranges, partitions) = (Sizes::of(plan), facts.partitions, flow.partitions);
            let needs =
                Needs::named("sample keys").memory(2 * sizes.block as u64).calling(Some(key.id()));
            let context = (key.clone(), (SAMPLES / partitions as usize).max(4), sizes);
            let sampling = flow.end(needs, context, |(key, samples, sizes), task, pipe| {
                let (mut writer, mut blocks) = (Writer::new(), RunWriter::new(task, sizes.block));
                let (mut keys, mut spacing, mut position) = (Vec::new(), 1, 0u64);
                pipe.run(task, &mut |item| {
                    let key = Ascending(key(&item));
                    blocks.push(writer.write(&key, &item)?)?;
                    keys.extend(position.is_multiple_of(spacing).then_some(key));
                    position += 1;
                    if keys.len() == 2 * samples {
                        (keys, spacing) = (keys.drain(..).step_by(2).collect(), 2 * spacing);
                    }
                    Ok(())
                })?;
                blocks.finish()?.into_iter().for_each(|block| task.forward(0, block));
                task.emit_value::<Sample<K>>(1, (keys, spacing));
                Ok(())
            });
            let sampled = plan.add(sampling.ports(2))?;

            let choosing = stage("choose ranges", 1, ranges, |&ranges, task| {
                let samples =
                    task.input(0).iter().map(|chunk| task.value::<Sample<K>>(chunk.clone()));
                let (samples, _leases): (Vec<_>, Vec<_>) = samples.collect::<Result<_, _>>()?;
                task.emit_value(0, borders(samples, ranges));
                Ok(())
            });
            let chosen = plan.add(choosing.input(sampled.port(1), Wiring::All))?;

            let scattering =
                stage("shuffle", partitions, (ranges, sizes), |&(ranges, sizes), task| {
                    let (borders, _lease) =
                        task.value::<Vec<Ascending<K>>>(task.input(1)[0].clone())?;
                    let mut scatter = Scatter::new(task, 0, ranges, sizes.run)?;
                    for block in task.input(0) {
                        task.yield_now()?;
                        for record in record::each(task.pin(block)?.bytes()) {
                            let (key, _) = record::key::<Ascending<K>>(record)?;
                            scatter
                                .push(borders.partition_point(|border| *border <= key), record)?;
                        }
                    }
                    Ok(scatter.flush()?)
                });
            let scattering = scattering
                .input(sampled, Wiring::SAME)
                .input(chosen, Wiring::All)
                .intake(Intake::InTurn);
            let runs = plan.add(scattering.memory(Scatter::memory(ranges, sizes.run)))?;

            Ok(Flow::source(
                sizes.sorter_needs("sort"),
                ranges,
                vec![(runs.into(), Wiring::All)],
                sizes,
                |&sizes, task, sink| {
                    let mut sorted = Sorter::<Ascending<K>>::of_inputs(task, 1, sizes)?;
                    while let Some((_, item)) = sorted.next()? {
                        sink(item)?;
                    }
                    Ok(())
                },
            ))
        })
    }
}
