//! Window functions. Rows are exchanged by their partition keys and sorted in memory, a bucket at a
//! time. Rows that do not fit that way are sorted on disk; then each function streams over them in a
//! task of its own, and its column is put beside them again.

mod cursor;
mod frame;
mod function;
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
use super::steps::Number;
use super::store::{self, Layout, Piece, Stored, Writer};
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

/// Sends the column of each function, in the partitions of the rows.
#[derive(Serialize, Deserialize)]
struct Streaming(Arc<Windows>, Layout);

impl Source for Streaming {
    fn name(&self) -> String {
        "window".into()
    }

    fn partitions(&self) -> usize {
        self.0.0.len()
    }

    fn weight(&self, _: usize) -> u64 {
        self.1.pieces().map(|piece| piece.bytes).sum()
    }

    fn memory(&self, sizes: Sizes) -> usize {
        Writer::memory(sizes) + 4 * sizes.chunk()
    }

    fn sends(&self) -> bool {
        true
    }

    fn read(&self, cx: Cx<'_>, function: usize, _: Out<'_>) -> Res {
        let (Self(windows, layout), _lease) =
            (self, cx.lease("window column", 2 * cx.sizes.chunk())?);
        let open: Open<'_> = &|| Ok(Box::new(store::read(cx, &layout.schema, layout.pieces())?));
        let (function, mut writer) =
            (&windows.0[function], Writer::new(cx.task, cx.data_port(), cx.sizes));
        let (mut values, schema) =
            (function.values(cx, open)?, batch::unnamed([function.of.clone()]));
        for pieces in layout.partitions.iter() {
            let mut left = store::rows(pieces) as usize;
            while let rows @ 1.. = left.min(cx.sizes.rows(64)) {
                writer.write(batch::make(&schema, vec![values.take(rows)?], rows)?)?;
                left -= rows;
            }
            writer.end_partition(cx)?;
        }
        Ok(())
    }
}

/// The rows, and the partitions of each function's column, one function after the other.
#[derive(Serialize, Deserialize)]
struct Zip(Arc<Windows>, Layout, Layout);

impl Source for Zip {
    fn name(&self) -> String {
        "read".into()
    }

    fn partitions(&self) -> usize {
        self.1.partitions.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        self.1.weight(partition)
    }

    fn memory(&self, sizes: Sizes) -> usize {
        (2 + self.0.0.len().min(8)) * sizes.chunk()
    }

    fn read(&self, cx: Cx<'_>, partition: usize, out: Out<'_>) -> Res {
        let Self(windows, rows, columns) = self;
        let column = |(at, function): (usize, &Function)| {
            let pieces = &columns.partitions[at * rows.partitions.len() + partition];
            let batches = store::read(cx, &batch::unnamed([function.of.clone()]), pieces)?;
            Ok(Queue::new(function.of.clone(), batches.map(|batch| Ok(batch?.column(0).clone()))))
        };
        let columns = windows.0.iter().enumerate().map(column).collect::<Res<_>>()?;
        windows.zip(store::read(cx, &rows.schema, &rows.partitions[partition])?, columns, out)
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
            rel = Rel::union(windows.1.clone(), parts);
        }
        Ok(rel)
    }

    async fn stream_windows(&self, windows: Arc<Windows>, rows: Stored, is_one: bool) -> Res<Rel> {
        let (schema, layout) = (windows.1.clone(), rows.layout.clone());
        if is_one && matches!(&windows.0[..], [function] if function.is_row_number()) {
            let starts = layout
                .partitions
                .iter()
                .scan(1, |next, own| Some(std::mem::replace(next, *next + store::rows(own))));
            return Ok(rows.rel().then(
                schema.clone(),
                Number { schema, first_partition: 0, starts: starts.collect() },
            ));
        }
        let ran = self
            .run_direct(Rel::new(
                schema.clone(),
                Streaming(windows.clone(), layout.clone()),
                rows.inputs.clone(),
            ))
            .await?;
        let mut columns = Stored::empty(schema.clone());
        columns.append_sent(ran.data, &ran.notes)?;
        Ok(Rel::new(
            schema,
            Zip(windows, layout, columns.layout),
            [rows.inputs, columns.inputs].concat(),
        ))
    }
}
