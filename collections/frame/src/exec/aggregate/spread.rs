//! Variances and standard deviations.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Float64Array};
use arrow::datatypes::Float64Type;

use super::sum::{counted, each, take_front};
use super::{Fold, Groups};
use crate::fault::Res;

/// A count, a mean and a sum of squared distances from it, which merge without cancellation.
#[derive(Clone, Copy, Default)]
pub struct Spread([f64; 3]);

impl Spread {
    pub fn of(value: f64) -> Self {
        // An infinity has no distance from the mean.
        Self([1.0, value, value * 0.0])
    }

    /// In two passes, with no division for each value. Distances are from the first value, so that
    /// equal values have no spread whatever the rounding of their sum.
    fn of_all(values: &[f64]) -> Self {
        fn sum(values: &[f64], term: impl Fn(f64) -> f64) -> f64 {
            let ((whole, rest), mut lanes) = (values.as_chunks::<16>(), [0.0; 16]);
            for values in whole {
                lanes.iter_mut().zip(values).for_each(|(lane, &value)| *lane += term(value));
            }
            rest.iter().map(|&value| term(value)).chain(lanes).sum()
        }
        let (Some(&first), count) = (values.first(), values.len() as f64) else {
            return Self::default();
        };
        let apart = sum(values, |value| value - first) / count;
        Self([count, first + apart, sum(values, |value| (value - first - apart).powi(2))])
    }

    #[inline(always)]
    pub fn and(self, other: Self) -> Self {
        let (Self([a, mean, squares]), Self([b, other_mean, other_squares])) = (self, other);
        if a == 0.0 || b == 0.0 {
            return if a == 0.0 { other } else { self };
        }
        let (apart, weight) = (other_mean - mean, b / (a + b));
        Self([a + b, mean + apart * weight, squares + other_squares + apart * apart * a * weight])
    }

    pub fn value(&self, sample: bool, root: bool) -> Option<f64> {
        let freedom = self.0[0] - f64::from(sample);
        let variance = (freedom > 0.0).then(|| self.0[2].abs() / freedom)?;
        Some(if root { variance.sqrt() } else { variance })
    }
}

pub(super) struct Spreads {
    states: Vec<Spread>,
    sample: bool,
    root: bool,
}

impl Spreads {
    pub fn new(sample: bool, root: bool) -> Self {
        Self { states: Vec::new(), sample, root }
    }

    fn add(&mut self, others: &[Spread], groups: Groups<'_>) -> Res {
        each(&mut self.states, others, None, groups, |state, other| *state = state.and(other));
        Ok(())
    }
}

impl Fold for Spreads {
    fn update(
        &mut self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
        groups: Groups<'_>,
    ) -> Res {
        let (mask, floats) =
            (counted(values, filter), values[0].as_primitive::<Float64Type>().values());
        if groups.one.is_some() && mask.is_none() {
            return self.add(&[Spread::of_all(floats)], groups);
        }
        each(&mut self.states, floats, mask, groups, |state, x| *state = state.and(Spread::of(x)));
        Ok(())
    }

    fn merge(&mut self, states: &[ArrayRef], groups: Groups<'_>) -> Res {
        let parts = [0, 1, 2].map(|at| states[at].as_primitive::<Float64Type>().values());
        let others =
            Vec::from_iter((0..groups.rows).map(|row| Spread(parts.map(|part| part[row]))));
        self.add(&others, groups)
    }

    fn states(&mut self) -> Res<Vec<ArrayRef>> {
        let states = std::mem::take(&mut self.states);
        let part = |at: usize| {
            Arc::new(Float64Array::from_iter_values(states.iter().map(|s| s.0[at]))) as _
        };
        Ok((0..3).map(part).collect())
    }

    fn values(&mut self, groups: usize) -> Res<ArrayRef> {
        let states = take_front(&mut self.states, groups).into_iter();
        Ok(Arc::new(Float64Array::from_iter(states.map(|s| s.value(self.sample, self.root)))))
    }

    fn bytes(&self) -> usize {
        self.states.capacity() * size_of::<Spread>()
    }
}
