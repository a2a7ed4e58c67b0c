//! Hash tables of ids, whose keys are kept beside them. A slot holds an id plus one, or 0 if it is empty.

use std::hash::BuildHasher;

use arrow::array::{ArrayRef, AsArray};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{DataType, Int64Type};

use super::batch;
use crate::fault::Res;

/// Whether keys of this type can be [`integers`].
pub fn is_integer(of: &DataType) -> bool {
    of.is_integer() && *of != DataType::UInt64
        || matches!(of, DataType::Date32 | DataType::Date64 | DataType::Timestamp(..))
}

pub fn integers(column: &ArrayRef) -> Res<ScalarBuffer<i64>> {
    Ok(batch::cast(column, &DataType::Int64)?.as_primitive::<Int64Type>().values().clone())
}

/// The least and the greatest of some values, and whether they are in rising order.
pub fn survey(values: &[i64]) -> (i64, i64, bool) {
    tidemill_array::simd::run(
        #[inline(always)]
        || {
            let (mut least, mut greatest) =
                values.first().map_or((i64::MAX, i64::MIN), |&first| (first, first));
            let mut falls = 0;
            for (&before, &value) in values.iter().zip(values.get(1..).unwrap_or_default()) {
                (least, greatest, falls) =
                    (least.min(value), greatest.max(value), falls | u64::from(value < before));
            }
            (least, greatest, falls == 0)
        },
    )
}

#[inline(always)]
pub fn hash_word(key: u64) -> u64 {
    let mixed = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

pub fn hash_text(key: &[u8]) -> u64 {
    foldhash::quality::FixedState::default().hash_one(key)
}

/// A place among `len`, by the high bits of a hash.
#[inline(always)]
pub fn place(hash: u64, len: usize) -> usize {
    (((hash >> 32) * len as u64) >> 32) as usize
}

/// The id of a key, or else the empty slot where it belongs.
#[inline(always)]
pub fn search(slots: &[u32], hash: u64, is_it: impl Fn(usize) -> bool) -> Result<u32, usize> {
    let mut at = place(hash, slots.len());
    while let Some(id) = slots[at].checked_sub(1) {
        if is_it(id as usize) {
            return Ok(id);
        }
        at = if at + 1 == slots.len() { 0 } else { at + 1 };
    }
    Err(at)
}

/// What is in the first slot that each key could be in, if it is that key's id, and else 0.
///
/// No step waits for a branch, so in a table that has left the cache the loads overlap.
pub fn glance(slots: &[u32], known: &[u64], keys: impl Iterator<Item = u64> + Clone) -> Vec<u32> {
    let mut found =
        Vec::from_iter(keys.clone().map(|key| slots[place(hash_word(key), slots.len())]));
    for (slot, key) in found.iter_mut().zip(keys).filter(|_| !known.is_empty()) {
        *slot *= u32::from(known[slot.saturating_sub(1) as usize] == key);
    }
    found
}
