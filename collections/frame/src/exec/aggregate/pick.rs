//! The first or the last value of each group, by position, of any type.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, UInt32Array, new_null_array};
use arrow::datatypes::DataType;

use super::sum::counted;
use super::{Fold, Groups};
use crate::exec::batch;
use crate::fault::Res;

pub struct Pick {
    last: bool,
    skips_nulls: bool,
    /// What has been picked of each batch, after an array of one null.
    arrays: Vec<ArrayRef>,
    /// Where each group's value is among those.
    places: Vec<(usize, usize)>,
    held_rows: usize,
    held_bytes: usize,
}

impl Pick {
    pub fn new(of: DataType, last: bool, skips_nulls: bool) -> Self {
        let (arrays, places) = (vec![new_null_array(&of, 1)], Vec::new());
        Self { last, skips_nulls, arrays, places, held_rows: 0, held_bytes: 0 }
    }

    fn gather(&self, places: &[(usize, usize)]) -> Res<ArrayRef> {
        let arrays = Vec::from_iter(self.arrays.iter().map(|array| &**array));
        Ok(arrow::compute::interleave(&arrays, places)?)
    }

    fn hold(&mut self, array: &ArrayRef) {
        self.held_rows += array.len() + 16;
        self.held_bytes += batch::array_bytes(array) + 256;
        self.arrays.push(batch::compact(array));
    }

    fn pick(
        &mut self,
        values: &ArrayRef,
        rows: impl Iterator<Item = usize>,
        groups: Groups<'_>,
    ) -> Res {
        self.places.resize(groups.total, (0, 0));
        let (array, each, mut picked) = (self.arrays.len(), groups.each(), Vec::new());
        for row in rows {
            match &mut self.places[each[row]] {
                (at, place) if *at == array && self.last => picked[*place] = row as u32,
                place if place.0 == 0 || self.last => {
                    *place = (array, picked.len());
                    picked.push(row as u32);
                }
                _ => {}
            }
        }
        if !picked.is_empty() {
            self.hold(&batch::take(values, &UInt32Array::from(picked))?);
        }
        // Values that later ones have replaced are let go of.
        if self.held_rows > 2 * self.places.len() + 1024 {
            let current = self.gather(&self.places)?;
            self.arrays.truncate(1);
            (self.held_rows, self.held_bytes) = (0, 0);
            self.hold(&current);
            let set = self.places.iter_mut().enumerate().filter(|(_, place)| place.0 > 0);
            set.for_each(|(group, place)| *place = (1, group));
        }
        Ok(())
    }
}

impl Fold for Pick {
    fn update(
        &mut self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
        groups: Groups<'_>,
    ) -> Res {
        match counted(if self.skips_nulls { values } else { &[] }, filter) {
            Some(mask) => self.pick(&values[0], mask.set_indices(), groups),
            None => self.pick(&values[0], 0..groups.rows, groups),
        }
    }

    fn merge(&mut self, states: &[ArrayRef], groups: Groups<'_>) -> Res {
        self.pick(&states[0], states[1].as_boolean().values().set_indices(), groups)
    }

    fn states(&mut self) -> Res<Vec<ArrayRef>> {
        let is_set = BooleanArray::from_iter(self.places.iter().map(|place| place.0 > 0));
        Ok(vec![self.values(is_set.len())?, Arc::new(is_set)])
    }

    fn values(&mut self, groups: usize) -> Res<ArrayRef> {
        self.places.resize(self.places.len().max(groups), (0, 0));
        let places: Vec<_> = self.places.drain(..groups).collect();
        self.gather(&places)
    }

    fn bytes(&self) -> usize {
        self.held_bytes + 16 * self.places.capacity()
    }
}
