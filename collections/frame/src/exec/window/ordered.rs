//! Window functions of rows that are stored in their order. Those that look only at nearby rows run on
//! all partitions at once. Any other streams over the rows in a task of its own, and its column is put
//! beside them again.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Windows;
use super::cursor::{Open, Queue};
use super::function::Function;
use crate::exec::steps::Number;
use crate::exec::store::{self, Layout, Stored, Writer};
use crate::exec::{Cx, Engine, Out, Rel, Sizes, Source, batch};
use crate::fault::Res;

/// The number of each partition's first row, counted from `first`.
fn starts(layout: &Layout, first: u64) -> Vec<u64> {
    let each = layout.partitions.iter();
    each.scan(first, |next, own| Some(std::mem::replace(next, *next + store::rows(own)))).collect()
}

/// Reads each partition with as many rows before and after it as its functions reach.
#[derive(Serialize, Deserialize)]
struct Nearby {
    windows: Arc<Windows>,
    layout: Layout,
    starts: Vec<u64>,
    reach: [u64; 2],
}

impl Nearby {
    /// Each function pins chunks of its own.
    const FUNCTIONS_MAX: usize = 4;
}

impl Source for Nearby {
    fn name(&self) -> String {
        "window".into()
    }

    fn partitions(&self) -> usize {
        self.starts.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        self.layout.weight(partition)
    }

    fn memory(&self, sizes: Sizes) -> usize {
        (2 + 3 * self.windows.0.len()) * sizes.chunk()
    }

    fn read(&self, cx: Cx<'_>, partition: usize, out: Out<'_>) -> Res {
        let Self { windows, layout, starts, reach: [before, after] } = self;
        let (own, start) = (&layout.partitions[partition], starts[partition]);
        let (from, to) = (start.saturating_sub(*before), start + store::rows(own) + after);
        let first = starts.partition_point(|&start| start <= from) - 1;
        let last = starts.partition_point(|&start| start < to).max(first);
        let around =
            Stored::new(layout.schema.clone(), layout.partitions[first..last].into(), Vec::new());
        let around = around.slice(from - starts[first], to - from).layout;
        let open: Open<'_> = &|| Ok(Box::new(store::read(cx, &layout.schema, around.pieces())?));
        let columns = windows
            .0
            .iter()
            .map(|function| function.values(cx, open)?.shifted(from as i64 - start as i64));
        windows.zip(store::read(cx, &layout.schema, own)?, columns.collect::<Res<_>>()?, out)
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
    pub(super) async fn stream_windows(
        &self,
        windows: Arc<Windows>,
        rows: Stored,
        is_one: bool,
    ) -> Res<Rel> {
        let (schema, layout) = (windows.1.clone(), rows.layout.clone());
        if is_one && matches!(&windows.0[..], [function] if function.is_row_number()) {
            return Ok(rows.rel().then(
                schema.clone(),
                Number { schema, first_partition: 0, starts: starts(&layout, 1) },
            ));
        }
        let reaches = windows.0.iter().map(Function::reach).collect::<Option<Vec<_>>>();
        if let Some(reaches) = reaches.filter(|all| all.len() <= Nearby::FUNCTIONS_MAX)
            && let reach =
                [0, 1].map(|side| reaches.iter().fold(0, |most, own| own[side].max(most)))
            && reach[0].max(reach[1]) <= rows.rows() / layout.partitions.len().max(1) as u64
        {
            let starts = starts(&layout, 0);
            return Ok(Rel::new(schema, Nearby { windows, layout, starts, reach }, rows.inputs));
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
