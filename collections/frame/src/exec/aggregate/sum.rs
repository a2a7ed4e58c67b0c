//! Counts, sums, means and variances. Integers are summed wide, so that none wraps around, and a
//! batch of one group is summed with vector instructions.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, PrimitiveArray,
};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Decimal128Type, Float64Type, Int64Type, UInt64Type,
};

use super::{Fold, Groups};
use crate::exec::batch;
use crate::fault::{Res, refuse};

const WIDE: DataType = DataType::Decimal128(38, 0);

/// The rows that have values and pass the filter, unless all do.
pub fn counted(values: &[ArrayRef], filter: Option<&BooleanArray>) -> Option<BooleanBuffer> {
    let nulls = values.iter().filter_map(|values| values.logical_nulls());
    let nulls = nulls.chain(filter.and_then(|filter| filter.nulls().cloned()));
    let masks = nulls.filter(|nulls| nulls.null_count() > 0).map(NullBuffer::into_inner);
    masks.chain(filter.map(|filter| filter.values().clone())).reduce(|a, b| &a & &b)
}

/// Calls `add` with the state and the value of each row that counts.
#[inline(always)]
fn each<S: Default + Clone, V: Copy>(
    states: &mut Vec<S>,
    values: &[V],
    mask: Option<BooleanBuffer>,
    groups: Groups<'_>,
    mut add: impl FnMut(&mut S, V),
) {
    states.resize(groups.total, S::default());
    match (groups.one, mask) {
        (Some(one), mask) => {
            let mut state = states[one].clone();
            match mask {
                None => values.iter().for_each(|&value| add(&mut state, value)),
                Some(mask) => mask.set_indices().for_each(|row| add(&mut state, values[row])),
            }
            states[one] = state;
        }
        (None, None) => {
            groups
                .each()
                .iter()
                .zip(values)
                .for_each(|(&group, &value)| add(&mut states[group], value));
        }
        (None, Some(mask)) => {
            let groups = groups.each();
            mask.set_indices().for_each(|row| add(&mut states[groups[row]], values[row]));
        }
    }
}

fn take_front<S: Default + Clone>(states: &mut Vec<S>, count: usize) -> Vec<S> {
    states.resize(states.len().max(count), S::default());
    let rest = states.split_off(count);
    std::mem::replace(states, rest)
}

#[derive(Clone)]
pub enum Summing {
    Count,
    /// Of floats, with the count if it is for a mean.
    Floats {
        mean: bool,
    },
    /// Of integers or decimals, to this type.
    Exact(DataType),
    Spread {
        sample: bool,
        root: bool,
    },
}

impl Summing {
    pub fn new(name: &str, from: &DataType, to: &DataType) -> Option<Self> {
        use DataType::{Decimal128, Float64, Int64, UInt64};
        Some(match (name, from) {
            ("count", _) => Self::Count,
            ("sum" | "avg", Float64) => Self::Floats { mean: name == "avg" },
            ("sum", Int64 | UInt64 | Decimal128(..)) => Self::Exact(to.clone()),
            ("var" | "var_pop" | "stddev" | "stddev_pop", Float64) => {
                Self::Spread { sample: !name.ends_with("pop"), root: name.starts_with("std") }
            }
            _ => return None,
        })
    }

    pub fn state(&self) -> Vec<DataType> {
        match self {
            Self::Count => vec![DataType::Int64],
            Self::Floats { mean: false } => vec![DataType::Float64],
            Self::Floats { mean: true } => vec![DataType::Float64, DataType::Int64],
            Self::Exact(_) => vec![WIDE],
            Self::Spread { .. } => vec![DataType::Float64; 3],
        }
    }

    pub fn fold(&self) -> Box<dyn Fold> {
        match self.clone() {
            Self::Count => Box::new(Count(Vec::new())),
            Self::Floats { mean } => Box::new(Floats(Vec::new(), mean)),
            Self::Exact(to) => Box::new(Exact(Vec::new(), to)),
            Self::Spread { sample, root } => Box::new(Spreads { states: Vec::new(), sample, root }),
        }
    }
}

struct Count(Vec<i64>);

impl Fold for Count {
    fn update(
        &mut self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
        groups: Groups<'_>,
    ) -> Res {
        let mask = counted(values, filter);
        if let Some(one) = groups.one {
            self.0.resize(groups.total, 0);
            self.0[one] += mask.map_or(groups.rows, |mask| mask.count_set_bits()) as i64;
        } else {
            each(&mut self.0, &vec![(); groups.rows], mask, groups, |count, ()| *count += 1);
        }
        Ok(())
    }

    fn merge(&mut self, states: &[ArrayRef], groups: Groups<'_>) -> Res {
        let counts = states[0].as_primitive::<Int64Type>().values();
        each(&mut self.0, counts, None, groups, |count, more| *count += more);
        Ok(())
    }

    fn states(&mut self) -> Res<Vec<ArrayRef>> {
        Ok(vec![self.values(self.0.len())?])
    }

    fn values(&mut self, groups: usize) -> Res<ArrayRef> {
        Ok(Arc::new(Int64Array::from(take_front(&mut self.0, groups))))
    }

    fn bytes(&self) -> usize {
        self.0.capacity() * 8
    }
}

/// The value of each state, or a null where there is none.
fn column<T: ArrowPrimitiveType, S>(
    states: &[S],
    is_valid: impl Fn(&S) -> bool,
    value: impl Fn(&S) -> T::Native,
) -> PrimitiveArray<T> {
    let valid =
        NullBuffer::new(BooleanBuffer::collect_bool(states.len(), |at| is_valid(&states[at])));
    PrimitiveArray::new(
        states.iter().map(value).collect(),
        (valid.null_count() > 0).then_some(valid),
    )
}

/// Sums and counts, and whether the result is their ratio.
struct Floats(Vec<(f64, i64)>, bool);

impl Fold for Floats {
    fn update(
        &mut self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
        groups: Groups<'_>,
    ) -> Res {
        let (mask, floats) =
            (counted(values, filter), values[0].as_primitive::<Float64Type>().values());
        if let Some(one) = groups.one {
            let floats = Float64Array::new(floats.clone(), mask.map(NullBuffer::new));
            self.0.resize(groups.total, (0.0, 0));
            self.0[one].0 += arrow::compute::sum(&floats).unwrap_or(0.0);
            self.0[one].1 += (floats.len() - floats.null_count()) as i64;
        } else {
            each(&mut self.0, floats, mask, groups, |(sum, count), value| {
                (*sum, *count) = (*sum + value, *count + 1);
            });
        }
        Ok(())
    }

    fn merge(&mut self, states: &[ArrayRef], groups: Groups<'_>) -> Res {
        let [sums, counts] = states else { return self.update(states, None, groups) };
        let mask = counted(&states[..1], None);
        each(&mut self.0, sums.as_primitive::<Float64Type>().values(), mask, groups, |s, v| {
            s.0 += v
        });
        each(&mut self.0, counts.as_primitive::<Int64Type>().values(), None, groups, |s, v| {
            s.1 += v
        });
        Ok(())
    }

    fn states(&mut self) -> Res<Vec<ArrayRef>> {
        let states = std::mem::take(&mut self.0);
        let sums: ArrayRef = Arc::new(column::<Float64Type, _>(&states, |s| s.1 > 0, |s| s.0));
        let counts = || Arc::new(Int64Array::from_iter_values(states.iter().map(|s| s.1))) as _;
        Ok([sums].into_iter().chain(self.1.then(counts)).collect())
    }

    fn values(&mut self, groups: usize) -> Res<ArrayRef> {
        let value = |&(sum, count): &(f64, i64)| if self.1 { sum / count as f64 } else { sum };
        Ok(Arc::new(column::<Float64Type, _>(&take_front(&mut self.0, groups), |s| s.1 > 0, value)))
    }

    fn bytes(&self) -> usize {
        self.0.capacity() * 16
    }
}

/// A sum, or the one value that no sum of 38 digits has, for a group without values.
#[derive(Clone, Copy)]
struct Wide(i128);

impl Default for Wide {
    fn default() -> Self {
        Self(i128::MIN)
    }
}

struct Exact(Vec<Wide>, DataType);

impl Exact {
    fn add<T: ArrowPrimitiveType<Native: Into<i128>>>(
        &mut self,
        values: &ArrayRef,
        mask: Option<BooleanBuffer>,
        groups: Groups<'_>,
    ) -> Res {
        let mut overflowed = false;
        each(&mut self.0, values.as_primitive::<T>().values(), mask, groups, |Wide(sum), value| {
            let (next, over) =
                if *sum == i128::MIN { 0 } else { *sum }.overflowing_add(value.into());
            (*sum, overflowed) = (next, overflowed | over);
        });
        if overflowed {
            refuse!("a sum has more than 38 digits; cast its column to a float");
        }
        Ok(())
    }

    fn take(&mut self, groups: usize) -> PrimitiveArray<Decimal128Type> {
        let is_valid = |sum: &Wide| sum.0 != i128::MIN;
        column(
            &take_front(&mut self.0, groups),
            is_valid,
            |sum| if is_valid(sum) { sum.0 } else { 0 },
        )
    }
}

impl Fold for Exact {
    fn update(
        &mut self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
        groups: Groups<'_>,
    ) -> Res {
        let mask = counted(values, filter);
        match values[0].data_type() {
            DataType::Int64 => self.add::<Int64Type>(&values[0], mask, groups),
            DataType::UInt64 => self.add::<UInt64Type>(&values[0], mask, groups),
            _ => self.add::<Decimal128Type>(&values[0], mask, groups),
        }
    }

    fn merge(&mut self, states: &[ArrayRef], groups: Groups<'_>) -> Res {
        self.update(states, None, groups)
    }

    fn states(&mut self) -> Res<Vec<ArrayRef>> {
        Ok(vec![Arc::new(self.take(self.0.len()).with_data_type(WIDE))])
    }

    fn values(&mut self, groups: usize) -> Res<ArrayRef> {
        narrow(self.take(groups), &self.1)
    }

    fn bytes(&self) -> usize {
        self.0.capacity() * 16
    }
}

/// Wide sums as the type that they should have.
pub fn narrow(sums: PrimitiveArray<Decimal128Type>, to: &DataType) -> Res<ArrayRef> {
    let narrowed = match *to {
        DataType::Decimal128(digits, _) => {
            let sums = sums.with_data_type(to.clone());
            sums.validate_decimal_precision(digits).ok().map(|()| Arc::new(sums) as _)
        }
        DataType::Int64 => {
            sums.try_unary::<_, Int64Type, _>(i64::try_from).ok().map(|s| Arc::new(s) as _)
        }
        _ => batch::cast(&(Arc::new(sums.with_data_type(WIDE)) as _), to).ok(),
    };
    let Some(narrowed) = narrowed else {
        refuse!("a sum does not fit in {to}; cast its column to a decimal or a float");
    };
    Ok(narrowed)
}

/// A count, a mean and a sum of squared distances from it, which merge without cancellation.
#[derive(Clone, Copy, Default)]
pub struct Spread([f64; 3]);

impl Spread {
    pub fn of(value: f64) -> Self {
        // An infinity has no distance from the mean.
        Self([1.0, value, value * 0.0])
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

struct Spreads {
    states: Vec<Spread>,
    sample: bool,
    root: bool,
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
        each(&mut self.states, floats, mask, groups, |state, x| *state = state.and(Spread::of(x)));
        Ok(())
    }

    fn merge(&mut self, states: &[ArrayRef], groups: Groups<'_>) -> Res {
        let parts = [0, 1, 2].map(|at| states[at].as_primitive::<Float64Type>().values());
        let others =
            Vec::from_iter((0..groups.rows).map(|row| Spread(parts.map(|part| part[row]))));
        each(&mut self.states, &others, None, groups, |state, other| *state = state.and(other));
        Ok(())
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
