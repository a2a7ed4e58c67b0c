//! Sorting: tasks sort runs of their rows and store them in slices, and the first key of each slice
//! then says how to cut all the runs into ranges that one task each can merge. Rows are stored once.

mod merge;
mod order;
mod run;

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, Scalar};
use arrow::compute::kernels::cmp;
use arrow::datatypes::SchemaRef;
use datafusion_common::DFSchema;
use datafusion_expr::SortExpr;
use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::{Lease, codec};

use merge::Merge;
pub use order::{Order, Sorter};
use run::{MARK_BYTES_MAX, Run};

use super::batch::Stride;
use super::pile::Pile;
use super::{BATCH_ROWS, Cx, Engine, Input, Operator, Out, Rel, Sizes, Step, batch};
use crate::fault::Res;
use crate::plan::column_of;

/// How many runs are merged at once, which holds a slice of each.
fn fan_in(sizes: Sizes) -> usize {
    (sizes.sort() / slice_bytes(sizes) / 5 * 3).max(4)
}

fn slice_bytes(sizes: Sizes) -> usize {
    (sizes.sort() / 320).max(12 << 10)
}

/// Ends a pipe by storing sorted runs.
#[derive(Serialize, Deserialize)]
struct MakeRuns {
    order: Arc<Order>,
    #[serde(with = "crate::travel::types")]
    schema: SchemaRef,
    /// How many rows are wanted in the end.
    most: usize,
    /// Whether its rows come in order, so that all of them make one run.
    is_merged: bool,
}

struct Making<'a> {
    step: &'a MakeRuns,
    cx: Cx<'a>,
    sorter: Sorter<'a>,
    /// How many bytes make a run.
    full: usize,
    stride: Stride,
    /// The first key of the last row that is still among the best.
    worst: Option<Scalar<ArrayRef>>,
    lease: Lease,
}

impl Step for MakeRuns {
    fn name(&self) -> &str {
        "sort"
    }

    fn memory(&self, sizes: Sizes) -> usize {
        let held = if self.is_merged { 6 * sizes.chunk() } else { sizes.sort() / 4 * 7 };
        held.min(self.most.saturating_mul(1 << 10).saturating_add(8 * sizes.batch()))
            + 2 * sizes.chunk()
    }

    fn start<'a>(&'a self, cx: Cx<'a>) -> Res<Box<dyn Operator + 'a>> {
        let full = if self.is_merged { 4 * cx.sizes.chunk() } else { cx.sizes.sort() };
        let widths = self
            .schema
            .fields()
            .iter()
            .map(|field| field.data_type().primitive_width().unwrap_or(16));
        let rows = (full / (widths.sum::<usize>() + 32) + BATCH_ROWS)
            .min(self.most.saturating_mul(2).saturating_add(BATCH_ROWS));
        let sorter = Sorter::new(&self.order, Pile::refilled(self.schema.clone(), rows));
        Ok(Box::new(Making {
            step: self,
            cx,
            sorter,
            full,
            stride: Stride::new(),
            worst: None,
            lease: cx.lease("rows to sort", 0)?,
        }))
    }
}

impl Making<'_> {
    /// Drops the rows that are sure not to be among the best.
    fn contenders(&self, batch: RecordBatch) -> Res<RecordBatch> {
        let (Some(worst), (key, options)) = (&self.worst, &self.step.order.keys[0]) else {
            return Ok(batch);
        };
        let values = datafusion_common::float_semantics::normalize_floats(&key.values(&batch)?);
        let good = if options.descending {
            cmp::gt_eq(&values, worst)
        } else {
            cmp::lt_eq(&values, worst)
        };
        let (good, nulls) = good?.into_parts();
        let good = nulls.map_or_else(|| good.clone(), |nulls| &good | &!nulls.inner());
        Ok(arrow::compute::filter_record_batch(&batch, &BooleanArray::new(good, None))?)
    }

    fn keep_best(&mut self) -> Res {
        let best = self.sorter.take(self.step.most)?;
        let last = self.step.order.keys[0].0.values(&best.slice(best.num_rows() - 1, 1))?;
        if last.logical_null_count() == 0 && !last.data_type().is_nested() {
            self.worst = Some(Scalar::new(datafusion_common::float_semantics::normalize_floats(
                &batch::compact(&last),
            )));
        }
        self.sorter.push(&best)
    }
}

impl Operator for Making<'_> {
    fn push(&mut self, batch: RecordBatch, out: Out<'_>) -> Res {
        let (full, mut stride) = (self.full, std::mem::replace(&mut self.stride, Stride::new()));
        stride.each(self.contenders(batch)?, full / 8, &mut |batch| {
            let before = self.sorter.bytes();
            self.sorter.push(&batch)?;
            let made = self.sorter.bytes() - before;
            self.cx.cover(&mut self.lease, self.sorter.bytes() / 2 * 3)?;
            if self.sorter.rows() > self.step.most.saturating_mul(2) {
                self.keep_best()?;
            }
            if self.sorter.bytes() > full {
                self.finish(out)?;
            }
            Ok(made)
        })?;
        self.stride = stride;
        Ok(())
    }

    fn finish(&mut self, _: Out<'_>) -> Res {
        if self.sorter.rows() == 0 {
            return Ok(());
        }
        let mark = |key: &[u8]| key[..key.len().min(MARK_BYTES_MAX)].into();
        Run::send(self.cx, self.sorter.deal(self.step.most, slice_bytes(self.cx.sizes), mark)?)
    }
}

impl Rel {
    /// Whether sorting is known to leave every row in its place.
    pub(super) fn is_sorted_by(&self, keys: &[SortExpr], of: &DFSchema) -> bool {
        let rises =
            |key: &SortExpr| self.rising.is_some() && self.rising == column_of(&key.expr, of);
        keys.first().is_none_or(|key| key.asc && rises(key))
    }
}

impl Engine {
    /// Sorts stably. With `most`, rows after so many may be left out.
    pub(super) async fn sort(
        &self,
        input: Rel,
        keys: &[SortExpr],
        of: &DFSchema,
        most: Option<usize>,
    ) -> Res<Rel> {
        if input.is_sorted_by(keys, of) {
            return Ok(input);
        }
        let (order, schema) = (Arc::new(Order::new(keys, of)?), input.schema.clone());
        let most = most.unwrap_or(usize::MAX).max(1);
        let step =
            |is_merged| MakeRuns { order: order.clone(), schema: schema.clone(), most, is_merged };
        let merged = |runs: Vec<Run>, inputs: &[Input]| {
            let merge = Merge::new(order.clone(), schema.clone(), runs, self.sizes);
            let read = inputs.iter().filter(|input| merge.reads(input.id)).cloned().collect();
            Rel::new(schema.clone(), merge, read)
        };
        let (mut runs, mut inputs) = self.runs(input.end(step(false))).await?;
        while runs.len() > fan_in(self.sizes) {
            // Only as many are merged early as it takes for the rest to be merged at once.
            let fan_in = fan_in(self.sizes);
            let (mut surplus, mut rest, mut longer) =
                (runs.len() - fan_in, runs.into_iter(), Vec::new());
            while surplus > 0 && rest.len() > 1 {
                let group: Vec<Run> = rest.by_ref().take(fan_in.min(surplus + 1)).collect();
                surplus -= group.len() - 1;
                let (parts, more) = self.runs(merged(group, &inputs).end(step(true))).await?;
                longer.extend(parts.into_iter().reduce(Run::and));
                inputs.extend(more);
            }
            runs = longer.into_iter().chain(rest).collect();
            inputs.retain(|input| runs.iter().any(|run| run.input == input.id));
        }
        Ok(merged(runs, &inputs))
    }

    async fn runs(&self, rel: Rel) -> Res<(Vec<Run>, Vec<Input>)> {
        let (mut runs, mut inputs) = (Vec::new(), Vec::new());
        for ran in self.run(rel).await? {
            let (input, mut chunks) = (Input::new(ran.data), 0);
            for note in ran.notes {
                let run = codec::decode::<Run>(&note)?.placed(input.id, chunks);
                chunks = run.chunks.end;
                runs.push(run);
            }
            inputs.push(input);
        }
        Ok((runs, inputs))
    }
}
