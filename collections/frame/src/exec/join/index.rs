//! Finds the rows of a join's build side by key. It is plain arrays, so that one task can build it
//! and all can read it from chunks.
//!
//! Each distinct key gets an id. Integer keys are packed into one word; if those lie close together
//! a bitmap says which exist and a count of the bits before one is its id, and else they are hashed.
//! Other keys are hashed as Arrow's row format has them.

use std::hash::BuildHasher;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer, ScalarBuffer};
use arrow::datatypes::{DataType, Int64Type};
use arrow::row::{RowConverter, Rows, SortField};
use serde::{Deserialize, Serialize};

use crate::exec::store::share;
use crate::exec::{Cx, batch};
use crate::fault::Res;

/// No key is packed to this.
const ABSENT: u64 = u64::MAX;
/// A bitmap may have this many bits for each row.
const DENSE_BITS_PER_ROW: u64 = 128;
const DENSE_BITS_FREE: u64 = 1 << 22;

/// What is known of an index beside its arrays.
#[derive(Clone, Serialize, Deserialize)]
pub struct Header {
    /// The least value of each integer key, and how many values it spans.
    pub ranges: Option<Vec<(i64, u64)>>,
    is_dense: bool,
    nulls_match: bool,
    pub distinct: usize,
    pub rows: usize,
}

pub struct Index {
    pub header: Header,
    converter: Option<RowConverter>,
    /// The bitmap, or a Bloom filter of the hashes.
    bits: ScalarBuffer<u64>,
    /// The bits before each word of the bitmap, or the hash table of ids, in which 0 is empty.
    slots: ScalarBuffer<u32>,
    /// By id: the packed key, or where the key ends in `text`.
    keys: ScalarBuffer<u64>,
    text: ScalarBuffer<u8>,
    /// Where each id's rows start in `rows`. Empty if each has one.
    starts: ScalarBuffer<u32>,
    /// Empty if they are in order.
    rows: ScalarBuffer<u32>,
}

/// An index in chunks.
pub struct SharedIndex {
    pub header: Header,
    pub types: Vec<DataType>,
    pub input: u64,
}

impl SharedIndex {
    pub fn open(&self, cx: Cx<'_>) -> Res<Index> {
        let part = |at: usize| -> Res<Buffer> {
            let chunk = &cx.chunks(self.input)[at];
            Ok(if chunk.raw_len() == Some(0) {
                Vec::<u64>::new().into()
            } else {
                share(cx.task.pin(chunk)?)
            })
        };
        Ok(Index {
            converter: self
                .header
                .ranges
                .is_none()
                .then(|| converter(self.types.iter()))
                .transpose()?,
            header: self.header.clone(),
            bits: part(0)?.into(),
            slots: part(1)?.into(),
            keys: part(2)?.into(),
            text: part(3)?.into(),
            starts: part(4)?.into(),
            rows: part(5)?.into(),
        })
    }
}

fn converter<'a>(types: impl Iterator<Item = &'a DataType>) -> Res<RowConverter> {
    Ok(RowConverter::new(types.map(|of| SortField::new(of.clone())).collect())?)
}

fn is_integer(of: &DataType) -> bool {
    of.is_integer() && *of != DataType::UInt64
        || matches!(of, DataType::Date32 | DataType::Date64 | DataType::Timestamp(..))
}

fn integers(column: &ArrayRef) -> Res<ScalarBuffer<i64>> {
    Ok(batch::cast(column, &DataType::Int64)?.as_primitive::<Int64Type>().values().clone())
}

fn nulls(columns: &[ArrayRef]) -> Option<NullBuffer> {
    let each = columns.iter().map(|column| column.logical_nulls());
    each.fold(None, |all, next| NullBuffer::union(all.as_ref(), next.as_ref()))
        .filter(|n| n.null_count() > 0)
}

fn ranges(columns: &[ArrayRef], nulls_match: bool) -> Res<Option<Vec<(i64, u64)>>> {
    if !columns.iter().all(|c| is_integer(c.data_type()))
        || (nulls_match && nulls(columns).is_some())
    {
        return Ok(None);
    }
    let (mut ranges, mut product) = (Vec::new(), 1u128);
    for column in columns {
        let wide = batch::cast(column, &DataType::Int64)?;
        let wide = wide.as_primitive::<Int64Type>();
        let (least, most) =
            arrow::compute::min(wide).zip(arrow::compute::max(wide)).unwrap_or((0, 0));
        let span = u128::from(most.abs_diff(least)) + 1;
        product *= span;
        if product >= u128::from(ABSENT) {
            return Ok(None);
        }
        ranges.push((least, span as u64));
    }
    Ok(Some(ranges))
}

fn pack(ranges: &[(i64, u64)], columns: &[ArrayRef], rows: usize) -> Res<Vec<u64>> {
    let mut packed = if columns.is_empty() { vec![0; rows] } else { Vec::new() };
    for (at, (column, &(least, span))) in columns.iter().zip(ranges).enumerate() {
        let values = integers(column)?;
        let offsets = values.iter().map(|value| value.wrapping_sub(least) as u64);
        if at == 0 {
            packed.extend(offsets.map(|offset| if offset < span { offset } else { ABSENT }));
            continue;
        }
        for (key, offset) in packed.iter_mut().zip(offsets) {
            let next = key.wrapping_mul(span).wrapping_add(offset);
            *key = if offset < span && *key != ABSENT { next } else { ABSENT };
        }
    }
    if let Some(nulls) = nulls(columns) {
        (!nulls.inner()).set_indices().for_each(|row| packed[row] = ABSENT);
    }
    Ok(packed)
}

fn encode(converter: &RowConverter, columns: &[ArrayRef]) -> Res<Rows> {
    let columns =
        Vec::from_iter(columns.iter().map(datafusion_common::float_semantics::normalize_floats));
    Ok(converter.convert_columns(&columns)?)
}

#[inline(always)]
fn hash_word(key: u64) -> u64 {
    let product = u128::from(key ^ 0x2545_f491_4f6c_dd1d) * 0x9e37_79b9_7f4a_7c15;
    (product as u64 ^ (product >> 64) as u64).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

fn hash_text(key: &[u8]) -> u64 {
    foldhash::quality::FixedState::default().hash_one(key)
}

/// A place among `len`, by the high bits of a hash.
#[inline(always)]
fn place(hash: u64, len: usize) -> usize {
    (((hash >> 32) * len as u64) >> 32) as usize
}

/// The three bits that a hash sets in its word of a Bloom filter.
#[inline(always)]
fn bloom(hash: u64) -> u64 {
    1 << (hash >> 26 & 63) | 1 << (hash >> 20 & 63) | 1 << (hash >> 14 & 63)
}

/// The id of a key, or else the empty slot where it belongs.
#[inline(always)]
fn search(slots: &[u32], hash: u64, is_it: impl Fn(usize) -> bool) -> Result<u32, usize> {
    let mut at = place(hash, slots.len());
    while let Some(id) = slots[at].checked_sub(1) {
        if is_it(id as usize) {
            return Ok(id);
        }
        at = if at + 1 == slots.len() { 0 } else { at + 1 };
    }
    Err(at)
}

#[inline(always)]
fn rank(bits: &[u64], before: &[u32], key: u64) -> u32 {
    let word = (key / 64) as usize;
    before[word] + (bits[word] & ((1 << (key % 64)) - 1)).count_ones()
}

fn text_of<'a>(text: &'a [u8], ends: &[u64], id: usize) -> &'a [u8] {
    &text[id.checked_sub(1).map_or(0, |before| ends[before] as usize)..ends[id] as usize]
}

enum Keys {
    Packed(Vec<u64>),
    Encoded(Rows, Option<NullBuffer>),
}

impl Index {
    /// The most that building one takes.
    pub fn memory(rows: usize, key_bytes: usize) -> usize {
        44 * rows + 3 * key_bytes
    }

    pub fn build(columns: &[ArrayRef], rows: usize, nulls_match: bool) -> Res<Self> {
        const NONE: u32 = u32::MAX;
        let ranges = ranges(columns, nulls_match)?;
        let span =
            ranges.as_ref().map(|ranges| ranges.iter().map(|range| range.1).product::<u64>());
        let is_dense = span.is_some_and(|span| {
            span <= DENSE_BITS_FREE.min(4096 * rows as u64).max(DENSE_BITS_PER_ROW * rows as u64)
        });
        let converter = ranges
            .is_none()
            .then(|| converter(columns.iter().map(|c| c.data_type())))
            .transpose()?;
        let (mut bits, mut slots, mut keys, mut text) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        if !is_dense {
            (bits, slots) = (vec![0u64; rows / 4 + 1], vec![0u32; 2 * rows + 1]);
        }
        let mut ids = Vec::with_capacity(rows);
        let distinct = match (&ranges, &converter) {
            (Some(ranges), _) if is_dense => {
                let packed = pack(ranges, columns, rows)?;
                // The word after the last stays empty, for the keys that lie outside.
                bits = vec![0; span.unwrap_or(0).div_ceil(64) as usize + 1];
                let present = || packed.iter().filter(|&&key| key != ABSENT);
                present().for_each(|key| bits[(key / 64) as usize] |= 1 << (key % 64));
                let mut count = 0;
                slots.extend(bits.iter().map(|word| {
                    count += word.count_ones();
                    count - word.count_ones()
                }));
                ids.extend(
                    packed
                        .iter()
                        .map(|&key| if key == ABSENT { NONE } else { rank(&bits, &slots, key) }),
                );
                count as usize
            }
            (Some(ranges), _) => {
                for key in pack(ranges, columns, rows)? {
                    let hash = hash_word(key);
                    ids.push(match search(&slots, hash, |id| keys[id] == key) {
                        _ if key == ABSENT => NONE,
                        Ok(id) => id,
                        Err(at) => {
                            keys.push(key);
                            let word = place(hash, bits.len());
                            (slots[at], bits[word]) = (keys.len() as u32, bits[word] | bloom(hash));
                            slots[at] - 1
                        }
                    });
                }
                keys.len()
            }
            (None, converter) => {
                let encoded =
                    encode(converter.as_ref().expect("keys are packed or encoded"), columns)?;
                let nulls = nulls(columns).filter(|_| !nulls_match);
                for (row, key) in encoded.iter().map(|key| key.data()).enumerate() {
                    let hash = hash_text(key);
                    ids.push(match search(&slots, hash, |id| text_of(&text, &keys, id) == key) {
                        _ if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) => NONE,
                        Ok(id) => id,
                        Err(at) => {
                            text.extend_from_slice(key);
                            keys.push(text.len() as u64);
                            let word = place(hash, bits.len());
                            (slots[at], bits[word]) = (keys.len() as u32, bits[word] | bloom(hash));
                            slots[at] - 1
                        }
                    });
                }
                keys.len()
            }
        };
        let (starts, order) = arrange(&ids, distinct);
        Ok(Self {
            header: Header { ranges, is_dense, nulls_match, distinct, rows },
            converter,
            bits: bits.into(),
            slots: slots.into(),
            keys: keys.into(),
            text: text.into(),
            starts: starts.into(),
            rows: order.into(),
        })
    }

    /// Its arrays, in the order that [`SharedIndex`] reads them.
    pub fn parts(&self) -> [&[u8]; 6] {
        let Self { bits, slots, keys, text, starts, rows, .. } = self;
        [bits.inner(), slots.inner(), keys.inner(), text.inner(), starts.inner(), rows.inner()]
            .map(|part| part.as_slice())
    }

    pub fn shared(header: Header, columns: &[DataType], input: u64) -> Arc<SharedIndex> {
        Arc::new(SharedIndex { header, types: columns.to_vec(), input })
    }

    fn keys(&self, columns: &[ArrayRef], rows: usize) -> Res<Keys> {
        Ok(match (&self.header.ranges, &self.converter) {
            (_, Some(converter)) => Keys::Encoded(
                encode(converter, columns)?,
                nulls(columns).filter(|_| !self.header.nulls_match),
            ),
            (ranges, None) => {
                Keys::Packed(pack(ranges.as_deref().unwrap_or_default(), columns, rows)?)
            }
        })
    }

    #[inline(always)]
    fn may_have(&self, hash: u64) -> bool {
        self.bits[place(hash, self.bits.len())] & bloom(hash) == bloom(hash)
    }

    fn candidates(&self, keys: &Keys) -> BooleanBuffer {
        let (bits, last) = (&self.bits[..], self.bits.len() as u64 - 1);
        match keys {
            Keys::Packed(keys) if self.header.is_dense => {
                mask(keys, |key| bits[(key / 64).min(last) as usize] >> (key % 64) & 1 == 1)
            }
            Keys::Packed(keys) => mask(keys, |key| (key != ABSENT) & self.may_have(hash_word(key))),
            Keys::Encoded(keys, nulls) => BooleanBuffer::collect_bool(keys.num_rows(), |row| {
                nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row))
                    && self.may_have(hash_text(keys.row(row).data()))
            }),
        }
    }

    /// The rows whose key may be there.
    pub fn may_hold(&self, columns: &[ArrayRef], rows: usize) -> Res<BooleanBuffer> {
        Ok(self.candidates(&self.keys(columns, rows)?))
    }

    /// The rows whose key is there, and the id of each.
    pub fn find(&self, columns: &[ArrayRef], rows: usize) -> Res<(Vec<u32>, Vec<u32>)> {
        let keys = self.keys(columns, rows)?;
        let candidates = self.candidates(&keys);
        let mut rows = Vec::with_capacity(candidates.count_set_bits());
        rows.extend(candidates.set_indices_u32());
        let (bits, slots, known) = (&self.bits[..], &self.slots[..], &self.keys[..]);
        let mut ids = Vec::with_capacity(rows.len());
        match &keys {
            Keys::Packed(keys) if self.header.is_dense => {
                tidemill_array::simd::run(
                    #[inline(always)]
                    || {
                        for &row in &rows {
                            ids.push(rank(bits, slots, keys[row as usize]));
                        }
                    },
                );
            }
            Keys::Packed(keys) => rows.retain(|&row| {
                let key = keys[row as usize];
                search(slots, hash_word(key), |id| known[id] == key).map(|id| ids.push(id)).is_ok()
            }),
            Keys::Encoded(keys, _) => rows.retain(|&row| {
                let key = keys.row(row as usize).data();
                let is_it = |id| text_of(&self.text, known, id) == key;
                search(slots, hash_text(key), is_it).map(|id| ids.push(id)).is_ok()
            }),
        }
        Ok((rows, ids))
    }

    pub fn is_unique(&self) -> bool {
        self.starts.is_empty()
    }

    /// The places of the rows that have an id.
    #[inline(always)]
    pub fn places(&self, id: u32) -> std::ops::Range<u32> {
        if self.is_unique() {
            id..id + 1
        } else {
            self.starts[id as usize]..self.starts[id as usize + 1]
        }
    }

    #[inline(always)]
    pub fn row(&self, place: u32) -> u32 {
        if self.rows.is_empty() { place } else { self.rows[place as usize] }
    }
}

fn mask(keys: &[u64], test: impl Fn(u64) -> bool) -> BooleanBuffer {
    let mut words = Vec::with_capacity(keys.len().div_ceil(64));
    tidemill_array::simd::run(
        #[inline(always)]
        || {
            for keys in keys.chunks(64) {
                let mut word = 0;
                for (bit, &key) in keys.iter().enumerate() {
                    word |= u64::from(test(key)) << bit;
                }
                words.push(word.to_le());
            }
        },
    );
    BooleanBuffer::new(words.into(), 0, keys.len())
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
