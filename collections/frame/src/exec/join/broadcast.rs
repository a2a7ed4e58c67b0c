//! A join whose built side fits in memory: it is built once, and every task probes it.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::BooleanBuffer;
use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::codec;

use super::build::{self, Build, column_bytes};
use super::index::Header;
use super::probe::{Prober, send_alone, unset};
use super::spec::{Alone, Spec};
use super::{Hint, Index, SharedIndex};
use crate::exec::sizes::BATCH_ROWS;
use crate::exec::store::{self, Stored};
use crate::exec::{Cx, Engine, Input, Operator, Out, Rel, Sizes, Source, Step};
use crate::fault::Res;

/// The chunks of a built side, by the ids of their inputs.
#[derive(Clone, Serialize, Deserialize)]
struct Table {
    spec: Arc<Spec>,
    side: usize,
    index: Arc<SharedIndex>,
    columns: u64,
    carried: Vec<usize>,
}

impl Table {
    fn columns(&self, cx: Cx<'_>) -> Res<Vec<Option<ArrayRef>>> {
        let schema = &self.spec.sides[self.side];
        let mut columns = vec![None; schema.fields().len()];
        for (&at, chunks) in self.carried.iter().zip(cx.chunks(self.columns).as_chunks().0) {
            columns[at] = Some(build::open_column(
                cx,
                schema.field(at).data_type(),
                self.index.header.rows,
                chunks,
            )?);
        }
        Ok(columns)
    }
}

struct Probing<'a>(Prober<'a>, Cx<'a>, #[expect(dead_code)] tidemill_runtime::spill::Lease);

impl Step for Table {
    fn name(&self) -> &str {
        "join"
    }

    fn memory(&self, _: Sizes) -> usize {
        if self.spec.alone[self.side] == Alone::None { 0 } else { self.index.header.rows / 4 }
    }

    fn start<'a>(&'a self, cx: Cx<'a>) -> Res<Box<dyn Operator + 'a>> {
        let prober =
            Prober::new(&self.spec, cx, self.side, self.index.open(cx)?, self.columns(cx)?);
        Ok(Box::new(Probing(prober, cx, cx.lease("matches", self.memory(cx.sizes) / 2)?)))
    }
}

impl Operator for Probing<'_> {
    fn push(&mut self, batch: RecordBatch, out: Out<'_>) -> Res {
        self.0.probe(&batch, &mut unset(batch.num_rows()), true, out)
    }

    fn finish(&mut self, _: Out<'_>) -> Res {
        self.0.marks.take().map_or(Ok(()), |marks| self.1.send_marks(marks.as_slice()))
    }
}

/// The built rows that come out alone, by the marks that all the probing tasks sent.
#[derive(Serialize, Deserialize)]
struct Rest(Table, Vec<u64>);

impl Rest {
    const PARTITION_ROWS: usize = 32 * BATCH_ROWS;
}

impl Source for Rest {
    fn name(&self) -> String {
        "rest of join".into()
    }

    fn partitions(&self) -> usize {
        self.0.index.header.rows.div_ceil(Self::PARTITION_ROWS)
    }

    fn weight(&self, _: usize) -> u64 {
        16 * Self::PARTITION_ROWS as u64
    }

    fn memory(&self, _: Sizes) -> usize {
        Self::PARTITION_ROWS
    }

    fn read(&self, cx: Cx<'_>, partition: usize, out: Out<'_>) -> Res {
        let (Self(table, inputs), start) = (self, partition * Self::PARTITION_ROWS);
        let len = Self::PARTITION_ROWS.min(table.index.header.rows - start);
        let mut marks = vec![0u8; len.div_ceil(8)];
        for chunk in inputs.iter().flat_map(|&input| cx.chunks(input)) {
            let more = cx.task.pin_range(chunk, start / 8..start / 8 + marks.len())?;
            marks.iter_mut().zip(more.bytes()).for_each(|(all, more)| *all |= more);
        }
        let (marks, columns) = (BooleanBuffer::new(marks.into(), 0, len), table.columns(cx)?);
        (0..len).step_by(BATCH_ROWS).try_for_each(|at| {
            let rows = BATCH_ROWS.min(len - at);
            let column = |column: usize| {
                columns[column].as_ref().expect("it is carried").slice(start + at, rows)
            };
            send_alone(&table.spec, table.side, column, marks.slice(at, rows), out)
        })
    }
}

/// A side of a join that has been built.
pub struct Built {
    table: Table,
    /// The index and the columns.
    inputs: [Input; 2],
    pub bytes: usize,
}

impl Built {
    /// What the other side's scan can drop rows by, given which of its columns the keys are.
    pub fn hint(&self, columns: Vec<usize>) -> Option<Hint> {
        let Table { spec, side, index, .. } = &self.table;
        let helps = spec.drops_unmatched(1 - side) && !columns.is_empty();
        helps.then(|| Hint { columns, index: index.clone(), input: self.inputs[0].clone() })
    }

    pub fn header(&self) -> &Header {
        &self.table.index.header
    }

    /// The same table, for a join that reads no more of it.
    pub fn for_spec(mut self, spec: Spec) -> Self {
        self.table.spec = Arc::new(spec);
        self
    }
}

impl Engine {
    /// Whether a side can be built.
    pub(in crate::exec) fn fits(&self, side: &Stored) -> bool {
        let (rows, bytes) = (side.rows() as usize, side.bytes() as usize);
        let widest = column_bytes(side).into_iter().max().unwrap_or(0);
        bytes + 12 * rows <= self.sizes.broadcast()
            && Index::memory(rows, 8 * rows).max(widest / 2 * 5) <= self.sizes.room
            && rows < 1 << 31
    }

    pub(super) async fn build(&self, spec: Spec, side: usize, stored: &Stored) -> Res<Built> {
        let spec = Arc::new(spec);
        let build = Build::new(spec.clone(), side, stored);
        let ran =
            self.run_direct(Rel::new(spec.schema.clone(), build, stored.inputs.clone())).await?;
        let inputs = [Input::new(ran.marks), Input::new(ran.data)];
        let (header, types) = (codec::decode(&ran.notes[0])?, spec.key_types(side));
        let index = Arc::new(SharedIndex { header, types, input: inputs[0].id });
        let bytes = inputs
            .iter()
            .flat_map(|input| input.outputs.chunks())
            .map(|chunk| chunk.bytes() as usize)
            .sum();
        Ok(Built {
            table: Table { carried: spec.carried(side), spec, side, index, columns: inputs[1].id },
            inputs,
            bytes,
        })
    }

    pub(super) async fn probe(&self, built: Built, mut other: Rel) -> Res<Rel> {
        let Built { table, inputs, bytes } = built;
        if other.broadcast > 0 && other.broadcast + bytes > self.sizes.broadcast() {
            other = self.hold(other).await?.rel();
        }
        let schema = table.spec.schema.clone();
        let mut probed = other.then(schema.clone(), table.clone()).reading(&inputs);
        probed.broadcast += bytes;
        if table.spec.alone[table.side] == Alone::None {
            return Ok(probed);
        }
        let (pairs, marks) = self.store_marking(probed, store::Store::Packed).await?;
        let mut marks: Vec<Input> = marks.into_iter().map(Input::new).collect();
        let (has_pairs, rest) =
            (table.spec.pairs, Rest(table, marks.iter().map(|input| input.id).collect()));
        marks.push(inputs[1].clone());
        let rest = Rel { broadcast: bytes, ..Rel::new(schema.clone(), rest, marks) };
        Ok(Rel::union(schema, has_pairs.then(|| pairs.rel()).into_iter().chain([rest])))
    }
}
