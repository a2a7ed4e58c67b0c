//! Puts rows in order in memory. Equal rows stay in the order they came.

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::SortOptions;
use arrow::datatypes::SchemaRef;
use arrow::row::{RowConverter, Rows, SortField};
use datafusion_common::DFSchema;
use datafusion_common::float_semantics::normalize_floats;
use datafusion_expr::SortExpr;

use crate::exec::batch;
use crate::exec::eval::Eval;
use crate::exec::pile::Pile;
use crate::fault::Res;

/// What sorting takes for each row, beside its key.
const ROW_BYTES: usize = 28;
/// How far into a key the bytes that tell rows apart are looked for.
const SEARCHED_BYTES: usize = 48;
const PREFIX_BYTES: usize = 12;

pub struct Order {
    pub keys: Vec<(Eval, SortOptions)>,
    converter: RowConverter,
}

impl Order {
    pub fn new(keys: &[SortExpr], schema: &DFSchema) -> Res<Self> {
        let key = |key: &SortExpr| {
            Ok((Eval::new(&key.expr, schema)?, SortOptions::new(!key.asc, key.nulls_first)))
        };
        let keys = keys.iter().map(key).collect::<Res<Vec<_>>>()?;
        let field = |(key, options): &(Eval, _)| {
            SortField::new_with_options(key.data_type().clone(), *options)
        };
        Ok(Self { converter: RowConverter::new(keys.iter().map(field).collect())?, keys })
    }

    fn columns(&self, batch: &RecordBatch) -> Res<Vec<ArrayRef>> {
        self.keys.iter().map(|(key, _)| Ok(normalize_floats(&key.values(batch)?))).collect()
    }

    /// For each row, bytes that compare as it does.
    pub fn rows(&self, batch: &RecordBatch) -> Res<Rows> {
        Ok(self.converter.convert_columns(&self.columns(batch)?)?)
    }

    pub fn key(&self, batch: &RecordBatch, row: usize) -> Res<Vec<u8>> {
        Ok(self.rows(&batch.slice(row, 1))?.row(0).data().to_vec())
    }
}

pub struct Sorter<'a> {
    order: &'a Order,
    pile: Pile,
    keys: Rows,
}

impl<'a> Sorter<'a> {
    pub fn new(order: &'a Order, schema: SchemaRef) -> Self {
        Self { order, pile: Pile::new(schema), keys: order.converter.empty_rows(0, 0) }
    }

    pub fn rows(&self) -> usize {
        self.pile.rows()
    }

    /// What it holds, and will take to sort.
    pub fn bytes(&self) -> usize {
        self.pile.bytes() + self.keys.size() + ROW_BYTES * self.pile.rows()
    }

    pub fn push(&mut self, batch: &RecordBatch) -> Res {
        self.order.converter.append(&mut self.keys, &self.order.columns(batch)?)?;
        self.pile.push(batch, batch::bytes(batch));
        Ok(())
    }

    /// Empties it into a batch of the first `most` rows.
    pub fn take(&mut self, most: usize) -> Res<RecordBatch> {
        let keys = std::mem::replace(&mut self.keys, self.order.converter.empty_rows(0, 0));
        let order = positions(&keys, most);
        drop(keys);
        let is_unchanged = order.len() == self.pile.rows() && order.is_sorted();
        self.pile.take((!is_unchanged).then(|| UInt32Array::from(order)).as_ref())
    }
}

/// Sorts integers that hold a row's position and the first bytes in which keys differ at all. Only
/// rows that tie on those are compared in full.
fn positions(keys: &Rows, most: usize) -> Vec<u32> {
    let (count, key) = (keys.num_rows(), |row: u128| keys.row(row as u32 as usize).data());
    if count == 0 {
        return Vec::new();
    }
    let (first, mut differing, mut longest) = (key(0), [0u8; SEARCHED_BYTES], 0);
    let mut shortest = SEARCHED_BYTES;
    for other in keys.iter().map(|row| row.data()) {
        (shortest, longest) = (shortest.min(other.len()), longest.max(other.len()));
        differing.iter_mut().zip(first).zip(other).for_each(|((bits, a), b)| *bits |= a ^ b);
    }
    let mut telling = Vec::from_iter(
        (0..longest.min(SEARCHED_BYTES)).filter(|&at| at >= shortest || differing[at] != 0),
    );
    let is_whole = telling.len() <= PREFIX_BYTES && longest <= SEARCHED_BYTES;
    telling.truncate(PREFIX_BYTES);
    let pack = |(row, key): (u32, arrow::row::Row<'_>)| {
        let (mut bytes, key) = ([0; 16], key.data());
        bytes
            .iter_mut()
            .zip(&telling)
            .for_each(|(byte, &at)| *byte = key.get(at).copied().unwrap_or(0));
        u128::from_be_bytes(bytes) | u128::from(row)
    };
    let mut packed: Vec<u128> = (0..).zip(keys.iter()).map(pack).collect();
    if most < count / 2 {
        let last = *packed.select_nth_unstable(most).1;
        packed.retain(|&row| row <= last || (!is_whole && row >> 32 == last >> 32));
    }
    packed.sort_unstable();
    if !is_whole {
        for ties in packed.chunk_by_mut(|a, b| a >> 32 == b >> 32).filter(|ties| ties.len() > 1) {
            ties.sort_by(|&a, &b| key(a).cmp(key(b)));
        }
    }
    packed.iter().take(most).map(|&row| row as u32).collect()
}
