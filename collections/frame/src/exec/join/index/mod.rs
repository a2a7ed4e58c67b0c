//! Finds the rows of a join's build side by key. It is plain arrays, so that one task can build it
//! and all can read it from chunks.
//!
//! Each distinct key gets an id. Integer keys are packed into one word; if those lie close together
//! a bitmap says which exist and a count of the bits before one is its id, and else they are hashed.
//! Other keys are hashed as Arrow's row format has them.

mod build;

use arrow::array::{Array, ArrayRef};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer, ScalarBuffer};
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, Rows, SortField};
use serde::{Deserialize, Serialize};

use crate::exec::Cx;
use crate::exec::hash::{glance, hash_text, hash_word, integers, place, search};
use crate::exec::store::share;
use crate::fault::Res;

/// No key is packed to this.
const ABSENT: u64 = u64::MAX;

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
#[derive(Serialize, Deserialize)]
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

fn nulls(columns: &[ArrayRef]) -> Option<NullBuffer> {
    let each = columns.iter().map(|column| column.logical_nulls());
    each.fold(None, |all, next| NullBuffer::union(all.as_ref(), next.as_ref()))
        .filter(|n| n.null_count() > 0)
}

fn pack(ranges: &[(i64, u64)], columns: &[ArrayRef], rows: usize) -> Res<Vec<u64>> {
    let mut packed = vec![0u64; rows];
    for (column, &(least, span)) in columns.iter().zip(ranges) {
        let values = integers(column)?;
        tidemill_array::simd::run(
            #[inline(always)]
            || {
                for (key, value) in packed.iter_mut().zip(&values[..]) {
                    let offset = value.wrapping_sub(least) as u64;
                    let next = key.wrapping_mul(span).wrapping_add(offset);
                    *key = if (offset < span) & (*key != ABSENT) { next } else { ABSENT };
                }
            },
        );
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

/// The three bits that a hash sets in its word of a Bloom filter.
#[inline(always)]
fn bloom(hash: u64) -> u64 {
    1 << (hash >> 26 & 63) | 1 << (hash >> 20 & 63) | 1 << (hash >> 14 & 63)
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
    /// Its arrays, in the order that [`SharedIndex`] reads them.
    pub fn parts(&self) -> [&[u8]; 6] {
        let Self { bits, slots, keys, text, starts, rows, .. } = self;
        [bits.inner(), slots.inner(), keys.inner(), text.inner(), starts.inner(), rows.inner()]
            .map(|part| part.as_slice())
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
            Keys::Packed(keys) => {
                let mut seen =
                    glance(slots, known, rows.iter().map(|&row| keys[row as usize])).into_iter();
                rows.retain(|&row| {
                    let (key, seen) =
                        (keys[row as usize], seen.next().and_then(|slot| slot.checked_sub(1)));
                    let id =
                        seen.or_else(|| search(slots, hash_word(key), |id| known[id] == key).ok());
                    id.map(|id| ids.push(id)).is_some()
                });
            }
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
