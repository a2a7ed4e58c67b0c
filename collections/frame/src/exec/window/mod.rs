//! Window functions. Rows are exchanged by their partition keys and sorted in memory, a bucket at a
//! time. Rows that do not fit that way are sorted on disk, and read in their [order](ordered). An aggregate
//! of whole partitions needs no sort: it is [joined] to the rows.

mod cursor;
mod fallback;
mod frame;
mod function;
mod joined;
mod ordered;
mod sliding;

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion_expr::{Expr, SortExpr, Window};
use serde::{Deserialize, Serialize};

use cursor::{Open, Queue};
use function::Function;

use super::eval::Eval;
use super::pile::Pile;
use super::sort::{Order, Sorter};
use super::store::{self, Layout, Piece};
use super::{Cx, Engine, Out, Rel, Sizes, Source, batch};
use crate::fault::{Res, refuse};
use crate::plan::guess;

/// Functions that see their rows in one order, and the schema with their columns appended.
#[derive(Serialize, Deserialize)]
struct Windows(Vec<Function>, #[serde(with = "crate::travel::types")] SchemaRef);

impl Windows {
    /// Sends each batch of `rows` with the next values of each column.
    fn zip(
        &self,
        rows: impl Iterator<Item = Res<RecordBatch>>,
        mut columns: Vec<Queue<'_>>,
        out: Out<'_>,
    ) -> Res {
        for batch in rows {
            let (_, mut all, rows) = batch?.into_parts();
            for column in &mut columns {
                all.push(column.take(rows)?);
            }
            out(batch::make(&self.1, all, rows)?)?;
        }
        Ok(())
    }
}

fn cost(pieces: &[Piece]) -> u64 {
    store::bytes(pieces) + 64 * store::rows(pieces)
}

#[derive(Serialize, Deserialize)]
struct InMemory(Arc<Windows>, Order, Layout);

impl Source for InMemory {
    fn name(&self) -> String {
        "window".into()
    }

    fn partitions(&self) -> usize {
        self.2.partitions.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        cost(&self.2.partitions[partition])
    }

    fn memory(&self, _: Sizes) -> usize {
        3 * (0..self.partitions()).map(|at| self.weight(at)).max().unwrap_or(0) as usize
    }

    fn read(&self, cx: Cx<'_>, partition: usize, out: Out<'_>) -> Res {
        let Self(windows, order, layout) = self;
        let mut sorter = Sorter::new(order, Pile::new(layout.schema.clone()));
        store::read(cx, &layout.schema, &layout.partitions[partition])?
            .try_for_each(|batch| sorter.push(&batch?))?;
        let (_lease, rows) = (
            cx.lease("window rows", sorter.bytes() / 2 * 3)?,
            cx.sizes.rows(sorter.bytes() / sorter.rows().max(1)),
        );
        let sorted = sorter.take(usize::MAX)?;
        let open: Open<'_> = &|| Ok(Box::new(batch::slices(sorted.clone(), rows).map(Ok)));
        let columns =
            windows.0.iter().map(|function| function.values(cx, open)).collect::<Res<_>>()?;
        windows.zip(open()?, columns, out)
    }
}

impl Engine {
    pub(super) async fn window(&self, node: &Window) -> Res<Rel> {
        let (mut rel, mut known) = (self.lower(&node.input, Vec::new()).await?, 0);
        let (from, bytes) = (node.input.schema(), guess(&node.input).bytes());
        let calls = node.window_expr.iter().map(|expr| match expr.clone().unalias_nested().data {
            Expr::WindowFunction(call) => Ok(*call),
            other => refuse!("{other} is not a window function"),
        });
        let calls = calls.collect::<Res<Vec<_>>>()?;
        let keys = |call: &datafusion_expr::expr::WindowFunction| {
            (call.params.partition_by.clone(), call.params.order_by.clone())
        };
        for calls in calls.chunk_by(|a, b| keys(a) == keys(b)) {
            let fields = &node.schema.fields()[from.fields().len() + known..][..calls.len()];
            known += calls.len();
            let function = |(call, field): (_, &arrow::datatypes::FieldRef)| {
                Function::new(call, from, field.data_type().clone())
            };
            let functions = calls.iter().zip(fields).map(function).collect::<Res<Vec<_>>>()?;
            let types =
                rel.schema.fields().iter().chain(fields).map(|field| field.data_type().clone());
            let (windows, (partition_by, order_by)) =
                (Arc::new(Windows(functions, batch::unnamed(types))), keys(&calls[0]));
            if let Some(joined) = self.join_windows(node, &mut rel, calls, &windows.1).await? {
                rel = joined;
                continue;
            }
            let stays = partition_by.is_empty() && rel.is_sorted_by(&order_by, from);
            let rising = rel.rising.filter(|_| stays);
            let order: Vec<SortExpr> = partition_by
                .iter()
                .map(|key| key.clone().sort(true, false))
                .chain(order_by)
                .collect();
            let mut parts = Vec::new();
            if !partition_by.is_empty() {
                let all = self
                    .exchange_to_fit(rel, &Eval::all(&partition_by, from)?, 2.0 * bytes, cost)
                    .await?;
                let fits = |pieces: &Vec<Piece>| cost(pieces) <= self.sizes.bucket() as u64;
                let (small, large): (_, Vec<_>) =
                    all.layout.partitions.iter().cloned().partition(fits);
                let source = InMemory(
                    windows.clone(),
                    Order::new(&order, from)?,
                    all.rearranged(small).layout,
                );
                parts.push(Rel::new(windows.1.clone(), source, all.inputs.clone()));
                let large =
                    large.iter().flat_map(|pieces| super::exchange::by_runs(pieces)).collect();
                rel = all.rearranged(large).rel();
            }
            if rel.pipes.iter().any(|pipe| !pipe.partitions.is_empty()) {
                let sorted = self.store(self.sort(rel, &order, from, None).await?).await?;
                parts.push(
                    self.stream_windows(windows.clone(), sorted, partition_by.is_empty()).await?,
                );
            }
            rel = Rel { rising, ..Rel::union(windows.1.clone(), parts) };
        }
        Ok(rel)
    }
}
