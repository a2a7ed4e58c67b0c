//! Puts rows in order in memory. Equal rows stay in the order they came.

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::SortOptions;
use arrow::row::{RowConverter, Rows, SortField};
use datafusion_common::DFSchema;
use datafusion_common::float_semantics::normalize_floats;
use datafusion_expr::SortExpr;
use tidemill_runtime::yield_now;

use crate::exec::batch;
use crate::exec::eval::Eval;
use crate::exec::pile::Pile;
use crate::exec::store::Encoded;
use crate::fault::Res;
use crate::travel::{Travel, serde_by_travel};

/// What sorting takes for each row, beside its key.
const ROW_BYTES: usize = 36;
/// How far into a key the bytes that tell rows apart are looked for.
const SEARCHED_BYTES: usize = 48;
const PREFIX_BYTES: usize = 12;
/// So many rows are sorted in a millisecond or two.
const TURN_ROWS: usize = 1 << 16;
/// Fewer rows do not pay for a count of each pair of bytes.
const DEALT_ROWS_MIN: usize = 1 << 16;

pub struct Order {
    pub keys: Vec<(Eval, SortOptions)>,
    converter: RowConverter,
}

impl Travel for Order {
    type Form = Vec<(Eval, bool, bool)>;

    fn pack(&self) -> Res<Self::Form> {
        Ok(self
            .keys
            .iter()
            .map(|(key, way)| (key.clone(), way.descending, way.nulls_first))
            .collect())
    }

    fn unpack(keys: Self::Form) -> Res<Self> {
        Self::of(
            keys.into_iter()
                .map(|(key, falls, first)| (key, SortOptions::new(falls, first)))
                .collect(),
        )
    }
}

serde_by_travel!(Order);

impl Order {
    pub fn new(keys: &[SortExpr], schema: &DFSchema) -> Res<Self> {
        let key = |key: &SortExpr| {
            Ok((Eval::new(&key.expr, schema)?, SortOptions::new(!key.asc, key.nulls_first)))
        };
        Self::of(keys.iter().map(key).collect::<Res<_>>()?)
    }

    fn of(keys: Vec<(Eval, SortOptions)>) -> Res<Self> {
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
}

pub struct Sorter<'a> {
    order: &'a Order,
    pile: Pile,
    keys: Rows,
    key_bytes: usize,
}

impl<'a> Sorter<'a> {
    pub fn new(order: &'a Order, pile: Pile) -> Self {
        Self { order, pile, keys: order.converter.empty_rows(0, 0), key_bytes: 0 }
    }

    pub fn rows(&self) -> usize {
        self.pile.rows()
    }

    /// What it holds, and will take to sort.
    pub fn bytes(&self) -> usize {
        self.pile.bytes() + self.key_bytes + ROW_BYTES * self.pile.rows()
    }

    pub fn push(&mut self, batch: &RecordBatch) -> Res {
        self.order.converter.append(&mut self.keys, &self.order.columns(batch)?)?;
        self.key_bytes +=
            (self.rows()..self.keys.num_rows()).map(|row| self.keys.row_len(row)).sum::<usize>();
        self.pile.push(batch, batch::bytes(batch));
        Ok(())
    }

    /// The first `most` rows in order.
    fn sort(&self, most: usize) -> Res<UInt32Array> {
        Ok(positions(self.rows(), |row| self.keys.row(row).data(), most)?.into())
    }

    fn clear_keys(&mut self) {
        self.keys.clear();
        self.key_bytes = 0;
    }

    /// Empties it into a batch of the first `most` rows.
    pub fn take(&mut self, most: usize) -> Res<RecordBatch> {
        let order = self.sort(most)?;
        self.clear_keys();
        let is_unchanged = order.len() == self.pile.rows() && order.values().is_sorted();
        self.pile.take((!is_unchanged).then_some(&order))
    }

    /// Empties it into slices of about `slice_bytes`, each with what `mark` makes of its first key.
    pub fn deal<M>(
        &mut self,
        most: usize,
        slice_bytes: usize,
        mark: impl Fn(&[u8]) -> M,
    ) -> Res<Vec<(M, Encoded)>> {
        let (keys, order, sizes) = (&self.keys, self.sort(most)?, self.pile.row_bytes());
        let (mut hands, mut start, mut sum) = (Vec::new(), 0, 0);
        for (end, &row) in (1..).zip(order.values()) {
            sum += sizes[row as usize] as usize + keys.row_len(row as usize) + size_of::<usize>();
            if sum >= slice_bytes || end == order.len() {
                yield_now()?;
                hands.push(order.slice(start, end - start));
                (start, sum) = (end, 0);
            }
        }
        let marks =
            Vec::from_iter(hands.iter().map(|rows| mark(keys.row(rows.value(0) as usize).data())));
        self.clear_keys();
        Ok(marks.into_iter().zip(self.pile.deal(&hands)?).collect())
    }
}

/// The first `most` of `count` rows, by their keys.
///
/// It sorts integers that hold a row's position and the first bytes in which keys differ at all. Only
/// rows that tie on those are compared in full.
pub fn positions<'a>(count: usize, key: impl Fn(usize) -> &'a [u8], most: usize) -> Res<Vec<u32>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    let (first, mut differing, mut longest) = (key(0), [0u8; SEARCHED_BYTES], 0);
    let mut shortest = SEARCHED_BYTES;
    for other in (0..count).map(&key) {
        (shortest, longest) = (shortest.min(other.len()), longest.max(other.len()));
        // In words, the last of which may overlap the one before it.
        let Some(last) = shortest.checked_sub(8) else {
            differing.iter_mut().zip(first).zip(other).for_each(|((bits, a), b)| *bits |= a ^ b);
            continue;
        };
        for at in (0..last).step_by(8).chain([last]) {
            let word = |bytes: &[u8]| {
                u64::from_ne_bytes(bytes[at..at + 8].try_into().expect("it is a word"))
            };
            if let bits @ 1.. = (word(first) ^ word(other)) & !word(&differing) {
                differing[at..]
                    .iter_mut()
                    .zip(bits.to_ne_bytes())
                    .for_each(|(all, own)| *all |= own);
            }
        }
    }
    let mut telling = Vec::from_iter(
        (0..longest.min(SEARCHED_BYTES)).filter(|&at| at >= shortest || differing[at] != 0),
    );
    let is_whole = telling.len() <= PREFIX_BYTES && longest <= SEARCHED_BYTES;
    // The first byte of a key may stand again at the end, where it changes no order.
    telling.resize(PREFIX_BYTES, 0);
    let telling: [usize; PREFIX_BYTES] = telling.try_into().expect("it has so many");
    let word = |key: &[u8], places: &[usize]| {
        places.iter().fold(0, |word, &at| word << 8 | u64::from(*key.get(at).unwrap_or(&0)))
    };
    let pack = |row: usize| {
        let key = key(row);
        let (high, low) = (word(key, &telling[..8]), word(key, &telling[8..]));
        u128::from(high) << 64 | u128::from(low << 32 | row as u64)
    };
    // Many rows are dealt by their first two bytes as they are packed, which saves the first rounds of
    // the sort. They keep their order, so often it has nothing left to do.
    let is_top = most < count / 2;
    let is_dealt = !is_top && count >= DEALT_ROWS_MIN;
    let mut ends = vec![0u32; if is_dealt { 1 << 16 } else { 0 }];
    let mut packed = if is_dealt { vec![0; count] } else { Vec::with_capacity(count) };
    if is_dealt {
        (0..count).for_each(|row| ends[word(key(row), &telling[..2]) as usize] += 1);
        ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
    }
    for start in (0..count).step_by(TURN_ROWS) {
        yield_now()?;
        let rows = (start..count.min(start + TURN_ROWS)).map(pack);
        if !is_dealt {
            packed.extend(rows);
            continue;
        }
        for row in rows {
            let end = &mut ends[(row >> 112) as usize];
            packed[*end as usize] = row;
            *end += 1;
        }
    }
    if is_top {
        let last = *packed.select_nth_unstable(most).1;
        packed.retain(|&row| row <= last || (!is_whole && row >> 32 == last >> 32));
    }
    let mut start = 0;
    for end in ends.into_iter().map(|end| end as usize).chain([packed.len()]) {
        match start / TURN_ROWS == end / TURN_ROWS {
            true => packed[start..end].sort_unstable(),
            false => sort_in_turns(&mut packed[start..end])?,
        }
        start = end;
    }
    if !is_whole {
        let all = packed.chunk_by_mut(|a, b| a >> 32 == b >> 32).filter(|ties| ties.len() > 1);
        for (at, ties) in all.enumerate() {
            if at % 256 == 0 {
                yield_now()?;
            }
            ties.sort_by(|&a, &b| key(a as u32 as usize).cmp(key(b as u32 as usize)));
        }
    }
    Ok(packed.iter().take(most).map(|&row| row as u32).collect())
}

/// Sorts numbers that all differ, in parts between which other jobs get their turn.
fn sort_in_turns(rows: &mut [u128]) -> Res {
    yield_now()?;
    if rows.len() <= TURN_ROWS || rows.is_sorted() {
        rows.sort_unstable();
        return Ok(());
    }
    let mut sample: [u128; 63] = std::array::from_fn(|at| rows[rows.len() / 63 * at]);
    let (pivot, mut low) = (*sample.select_nth_unstable(31).1, 0);
    for at in 0..rows.len() {
        let is_low = rows[at] < pivot;
        rows.swap(low, at);
        low += usize::from(is_low);
    }
    // Rows that defeat the sample must not make it quadratic.
    if low.min(rows.len() - low) < rows.len() / 8 {
        low = rows.len() / 2;
        rows.select_nth_unstable(low);
    }
    let (low, high) = rows.split_at_mut(low);
    sort_in_turns(low).and_then(|()| sort_in_turns(high))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_rows_are_sorted_stably() {
        let mut random = fastrand::Rng::with_seed(1);
        for (len, bytes) in [(0..2, 0..3), (2..3, 0..255), (3..20, 254..255), (9..10, 0..2)] {
            let mut key = |_| {
                let len = random.usize(len.clone());
                Vec::from_iter((0..len).map(|_| random.u8(bytes.start..=bytes.end).max(1)))
            };
            let keys = Vec::from_iter((0..DEALT_ROWS_MIN + 9).map(&mut key));
            let mut expected = Vec::from_iter(0..keys.len() as u32);
            expected.sort_by_key(|&row| &keys[row as usize]);
            for most in [5, keys.len()] {
                assert!(positions(keys.len(), |row| &keys[row], most).unwrap() == expected[..most]);
            }
        }
    }
}
