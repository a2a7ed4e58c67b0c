//! Numbers the groups of one integer key. Keys that come in order need no table, and keys that lie
//! close together need no hash.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int64Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::DataType;

use crate::exec::batch;
use crate::exec::hash::{glance, hash_word, integers, search, survey};
use crate::fault::Res;

enum Way {
    InOrder,
    /// There is a slot for each value from this one on.
    Dense(i64),
    Hashed,
}

pub struct Words {
    of: DataType,
    /// By group. That of the nulls means nothing.
    keys: Vec<u64>,
    nulls: Option<usize>,
    /// The least and the greatest key.
    range: (i64, i64),
    way: Way,
    slots: Vec<u32>,
    dense_slots_max: usize,
}

impl Words {
    pub fn new(of: DataType, dense_slots_max: usize) -> Self {
        let (keys, slots, range) = (Vec::new(), Vec::new(), (i64::MAX, i64::MIN));
        Self { of, keys, nulls: None, range, way: Way::InOrder, slots, dense_slots_max }
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn bytes(&self) -> usize {
        8 * self.keys.capacity() + 4 * self.slots.len()
    }

    /// Whether the keys are few enough to be worth combining, however seldom they have repeated.
    pub fn is_dense(&self) -> bool {
        matches!(self.way, Way::Dense(_))
    }

    /// Makes slots for keys in `range`, of which so many may be new.
    fn prepare(&mut self, (least, greatest): (i64, i64), more: usize) {
        let (span, most) = (greatest.abs_diff(least), self.keys.len() + more);
        let is_ready = match self.way {
            Way::InOrder => false,
            Way::Dense(first) => {
                least >= first && greatest.abs_diff(first) < self.slots.len() as u64
            }
            Way::Hashed => 2 * most <= self.slots.len(),
        };
        if is_ready {
            return;
        }
        let known =
            (1..).zip(&self.keys).filter(|&(slot, _)| Some(slot as usize - 1) != self.nulls);
        self.slots = Vec::new();
        if span < self.dense_slots_max.max(4 * most) as u64 {
            // With a margin, so that a range that creeps does not cost a rebuilding for each batch.
            let margin = span / 4 + 64;
            let first = least.saturating_sub_unsigned(margin);
            (self.way, self.slots) = (Way::Dense(first), vec![0; (span + 2 * margin) as usize]);
            known.for_each(|(slot, &key)| {
                self.slots[key.wrapping_sub(first as u64) as usize] = slot
            });
            return;
        }
        (self.way, self.slots) = (Way::Hashed, vec![0; 5 * most]);
        for (slot, &key) in known {
            let at =
                search(&self.slots, hash_word(key), |_| false).expect_err("no key is there twice");
            self.slots[at] = slot;
        }
    }

    fn intern_valid(&mut self, values: &[i64], groups: &mut Vec<usize>) {
        groups.resize(values.len(), 0);
        let ((least, greatest, rises), before) = (survey(values), self.range.1);
        let Some(&first) = values.first() else { return };
        self.range = (self.range.0.min(least), before.max(greatest));
        if matches!(self.way, Way::InOrder) && rises && first >= before {
            let newest = (0..self.keys.len()).rfind(|&group| Some(group) != self.nulls);
            let continued = newest.map_or(0, |_| values.partition_point(|&value| value == before));
            groups[..continued].fill(newest.unwrap_or(0));
            let (mut count, mut last) =
                (self.keys.len(), values.get(continued).map_or(0, |next| !next));
            self.keys.resize(count + values.len() - continued, 0);
            let keys = &mut self.keys[..];
            for (group, &value) in groups.iter_mut().zip(values).skip(continued) {
                (count, last) = (count + usize::from(value != last), value);
                (*group, keys[count - 1]) = (count - 1, value as u64);
            }
            return self.keys.truncate(count);
        }
        self.prepare(self.range, values.len());
        let (slots, keys, words) =
            (&mut self.slots[..], &mut self.keys, bytemuck::cast_slice::<_, u64>(values));
        let add = |keys: &mut Vec<u64>, slot: &mut u32, key: u64| {
            keys.push(key);
            *slot = keys.len() as u32;
            *slot
        };
        if let Way::Dense(first) = self.way {
            for (group, &key) in groups.iter_mut().zip(words) {
                let slot = &mut slots[key.wrapping_sub(first as u64) as usize];
                *group = if *slot == 0 { add(keys, slot, key) } else { *slot } as usize - 1;
            }
            return;
        }
        for ((group, &key), seen) in
            groups.iter_mut().zip(words).zip(glance(slots, keys, words.iter().copied()))
        {
            let id = seen
                .checked_sub(1)
                .map_or_else(|| search(slots, hash_word(key), |id| keys[id] == key), Ok);
            *group = id.unwrap_or_else(|at| add(keys, &mut slots[at], key) - 1) as usize;
        }
    }

    /// Finds the group of each row.
    pub fn intern(&mut self, column: &ArrayRef, groups: &mut Vec<usize>) -> Res {
        let values = integers(column)?;
        let Some(nulls) = column.nulls().filter(|nulls| nulls.null_count() > 0) else {
            self.intern_valid(&values, groups);
            return Ok(());
        };
        let mut own = Vec::new();
        self.intern_valid(&Vec::from_iter(nulls.valid_indices().map(|row| values[row])), &mut own);
        let group = *self.nulls.get_or_insert_with(|| {
            self.keys.push(0);
            self.keys.len() - 1
        });
        *groups = vec![group; values.len()];
        nulls.valid_indices().zip(own).for_each(|(row, group)| groups[row] = group);
        Ok(())
    }

    pub fn into_keys(self) -> Res<ArrayRef> {
        let valid = |nulls: usize| {
            NullBuffer::new(BooleanBuffer::collect_bool(self.keys.len(), |at| at != nulls))
        };
        let nulls = self.nulls.map(valid);
        let keys = Int64Array::new(bytemuck::cast_vec::<_, i64>(self.keys).into(), nulls);
        batch::cast(&(Arc::new(keys) as _), &self.of)
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::AsArray;
    use arrow::datatypes::Int64Type;

    use super::*;

    #[test]
    fn each_key_has_one_group_however_the_keys_come() {
        let mut rng = fastrand::Rng::with_seed(11);
        for _ in 0..1500 {
            let mut words = Words::new(DataType::Int64, rng.usize(..3000));
            let (mut next, mut seen) =
                ([i64::MIN, -5, 0, i64::MAX - 40][rng.usize(..4)], Vec::new());
            for _ in 0..rng.usize(1..8) {
                let (way, gaps, mut groups) =
                    (rng.u8(..12), rng.u8(..12).saturating_sub(7), Vec::new());
                let len = rng.usize(..40);
                let key = |_| {
                    next = match way {
                        0 => rng.i64(..),
                        1..4 => next.saturating_add(rng.i64(-200..200)),
                        _ => next.saturating_add(rng.i64(0..2)),
                    };
                    (rng.u8(..4) >= gaps).then_some(next)
                };
                let keys = Vec::from_iter((0..len).map(key));
                words
                    .intern(&(Arc::new(Int64Array::from(keys.clone())) as _), &mut groups)
                    .unwrap();
                seen.extend(keys.into_iter().zip(groups));
            }
            let all = Vec::from_iter(words.into_keys().unwrap().as_primitive::<Int64Type>());
            assert!(seen.iter().all(|&(key, group)| all[group] == key));
            assert_eq!(
                all.len(),
                std::collections::HashSet::<_>::from_iter(seen.iter().map(|row| row.0)).len()
            );
        }
    }
}
