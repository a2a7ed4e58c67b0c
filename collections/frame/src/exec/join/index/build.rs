//! Builds an index in a few passes over its keys, so that they are never all held as columns.

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::DataType;

use super::{ABSENT, Header, Index, bloom, converter, encode, nulls, pack, rank, text_of};
use crate::exec::hash::{hash_text, hash_word, integers, is_integer, place, search, survey};
use crate::fault::Res;

/// A bitmap may have this many bits for each row.
const DENSE_BITS_PER_ROW: u64 = 128;
const DENSE_BITS_FREE: u64 = 1 << 22;
/// The id of a row that matches nothing.
const NONE: u32 = u32::MAX;

/// Goes through the keys, and calls its argument with the columns and the length of each batch.
type Pass<'a> = &'a dyn Fn(&mut dyn FnMut(&[ArrayRef], usize) -> Res) -> Res;

/// `None` unless the keys can be packed in a word.
fn ranges(types: &[DataType], nulls_match: bool, pass: Pass<'_>) -> Res<Option<Vec<(i64, u64)>>> {
    if !types.iter().all(is_integer) {
        return Ok(None);
    }
    let (mut ends, mut has_nulls) = (vec![(i64::MAX, i64::MIN); types.len()], false);
    pass(&mut |columns, _| {
        for (column, (least, greatest)) in columns.iter().zip(&mut ends) {
            let mut values = integers(column)?;
            if let Some(nulls) = column.nulls().filter(|nulls| nulls.null_count() > 0) {
                (values, has_nulls) =
                    (nulls.valid_indices().map(|row| values[row]).collect(), true);
            }
            let own = survey(&values);
            (*least, *greatest) = (own.0.min(*least), own.1.max(*greatest));
        }
        Ok(())
    })?;
    let mut product = 1u64;
    let range = |(least, greatest): (i64, i64)| {
        let span = greatest.max(least).abs_diff(least).checked_add(1)?;
        product = product.checked_mul(span).filter(|&product| product < ABSENT)?;
        Some((least, span))
    };
    Ok(ends.into_iter().map(range).collect::<Option<_>>().filter(|_| !(nulls_match && has_nulls)))
}

#[derive(Default)]
struct Arrays {
    bits: Vec<u64>,
    slots: Vec<u32>,
    keys: Vec<u64>,
    text: Vec<u8>,
    /// Of each row. Empty if each has its own number.
    ids: Vec<u32>,
    distinct: usize,
}

impl Arrays {
    fn dense(ranges: &[(i64, u64)], span: u64, rows: usize, pass: Pass<'_>) -> Res<Self> {
        // The word after the last stays empty, for the keys that lie outside.
        let (mut bits, mut next, mut rises) = (vec![0u64; span.div_ceil(64) as usize + 1], 0, true);
        pass(&mut |columns, len| {
            for key in pack(ranges, columns, len)? {
                (rises, next) = (rises & (key >= next) & (key != ABSENT), key.wrapping_add(1));
                bits.get_mut((key / 64) as usize)
                    .into_iter()
                    .for_each(|word| *word |= 1 << (key % 64));
            }
            Ok(())
        })?;
        let (mut slots, mut count, mut ids) = (Vec::with_capacity(bits.len()), 0, Vec::new());
        for word in &bits {
            slots.push(count);
            count += word.count_ones();
        }
        if !rises {
            ids.reserve_exact(rows);
            pass(&mut |columns, len| {
                let (keys, id) = (pack(ranges, columns, len)?, |key| {
                    if key == ABSENT { NONE } else { rank(&bits, &slots, key) }
                });
                ids.extend(keys.into_iter().map(id));
                Ok(())
            })?;
        }
        Ok(Self { bits, slots, ids, distinct: count as usize, ..Self::default() })
    }

    fn hashed(rows: usize) -> Self {
        let (keys, ids) = (Vec::with_capacity(rows), Vec::with_capacity(rows));
        Self {
            bits: vec![0; rows / 4 + 1],
            slots: vec![0; 2 * rows + 1],
            keys,
            ids,
            ..Self::default()
        }
    }

    /// Gives the next id to a key that belongs in the slot `at`.
    #[inline(always)]
    fn insert(&mut self, at: usize, hash: u64, key: u64) -> u32 {
        let word = place(hash, self.bits.len());
        self.keys.push(key);
        self.distinct += 1;
        (self.slots[at], self.bits[word]) = (self.distinct as u32, self.bits[word] | bloom(hash));
        self.slots[at] - 1
    }

    fn add_word(&mut self, key: u64) {
        let hash = hash_word(key);
        let id = match search(&self.slots, hash, |id| self.keys[id] == key) {
            _ if key == ABSENT => NONE,
            found => found.unwrap_or_else(|at| self.insert(at, hash, key)),
        };
        self.ids.push(id);
    }

    fn add_text(&mut self, key: Option<&[u8]>) {
        let id = key.map_or(NONE, |key| {
            let hash = hash_text(key);
            search(&self.slots, hash, |id| text_of(&self.text, &self.keys, id) == key)
                .unwrap_or_else(|at| {
                    self.text.extend_from_slice(key);
                    self.insert(at, hash, self.text.len() as u64)
                })
        });
        self.ids.push(id);
    }
}

impl Index {
    /// The most that building one takes, with a copy of it.
    pub fn memory(rows: usize, key_bytes: usize) -> usize {
        44 * rows + 3 * key_bytes
    }

    pub fn build(types: &[DataType], rows: usize, nulls_match: bool, pass: Pass<'_>) -> Res<Self> {
        let ranges = ranges(types, nulls_match, pass)?;
        let dense_bits =
            DENSE_BITS_FREE.min(4096 * rows as u64).max(DENSE_BITS_PER_ROW * rows as u64);
        let span =
            ranges.as_ref().map(|ranges| ranges.iter().map(|range| range.1).product::<u64>());
        let (span, mut rows_of_keys) = (span.filter(|&span| span <= dense_bits), None);
        let arrays = match (&ranges, span) {
            (Some(ranges), Some(span)) => Arrays::dense(ranges, span, rows, pass)?,
            (Some(ranges), None) => {
                let mut arrays = Arrays::hashed(rows);
                pass(&mut |columns, len| {
                    pack(ranges, columns, len)
                        .map(|keys| keys.into_iter().for_each(|key| arrays.add_word(key)))
                })?;
                arrays
            }
            (None, _) => {
                let (mut arrays, converter) =
                    (Arrays::hashed(rows), &*rows_of_keys.insert(converter(types.iter())?));
                pass(&mut |columns, _| {
                    let nulls = nulls(columns).filter(|_| !nulls_match);
                    for (row, key) in encode(converter, columns)?.iter().enumerate() {
                        arrays.add_text(
                            nulls
                                .as_ref()
                                .is_none_or(|nulls| nulls.is_valid(row))
                                .then_some(key.data()),
                        );
                    }
                    Ok(())
                })?;
                arrays
            }
        };
        let Arrays { bits, slots, keys, text, ids, distinct } = arrays;
        let (starts, order) = arrange(&ids, distinct);
        Ok(Self {
            header: Header { ranges, is_dense: span.is_some(), nulls_match, distinct, rows },
            converter: rows_of_keys,
            bits: bits.into(),
            slots: slots.into(),
            keys: keys.into(),
            text: text.into(),
            starts: starts.into(),
            rows: order.into(),
        })
    }
}

/// Where each id's rows start, and the rows by id. Either is left empty where it says nothing.
fn arrange(ids: &[u32], distinct: usize) -> (Vec<u32>, Vec<u32>) {
    let present = || (0u32..).zip(ids).filter(|&(_, &id)| (id as usize) < distinct);
    let (count, in_order) = (present().count(), ids.is_sorted());
    let mut starts = Vec::new();
    if count > distinct {
        starts = vec![0u32; distinct + 1];
        present().for_each(|(_, &id)| starts[id as usize + 1] += 1);
        (0..distinct).for_each(|id| starts[id + 1] += starts[id]);
    }
    let mut rows = vec![0; if in_order { 0 } else { count }];
    if !in_order && starts.is_empty() {
        present().for_each(|(row, &id)| rows[id as usize] = row);
    } else if !in_order {
        let mut next = starts.clone();
        for (row, &id) in present() {
            rows[next[id as usize] as usize] = row;
            next[id as usize] += 1;
        }
    }
    (starts, rows)
}
