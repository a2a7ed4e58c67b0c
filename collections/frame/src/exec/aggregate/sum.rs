//! Counts, sums and means. Integers are summed wide, so that none wraps around, and a
//! batch of one group is summed with vector instructions.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, PrimitiveArray,
};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type, UInt64Type};

use super::spread::Spreads;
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
pub(super) fn each<S: Default + Clone, V: Copy>(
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
        (None, None) if let Some(sorted) = groups.sorted => {
            for (slot, rows) in states.iter_mut().zip(sorted.groups()) {
                let mut state = slot.clone();
                rows.iter().for_each(|&row| add(&mut state, values[row as usize]));
                *slot = state;
            }
        }
        (None, None) => {
            let states = &mut states[..];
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

pub(super) fn take_front<S: Default + Clone>(states: &mut Vec<S>, count: usize) -> Vec<S> {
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
    /// Of integers or decimals, to this type. A mean has the factor that gives a sum its scale.
    Exact {
        to: DataType,
        mean: Option<i128>,
    },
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
            ("sum", Int64 | UInt64 | Decimal128(..)) => Self::Exact { to: to.clone(), mean: None },
            ("avg", &Decimal128(_, scale)) if let &Decimal128(_, finer) = to => {
                let factor = 10i128.checked_pow(finer.checked_sub(scale)?.try_into().ok()?)?;
                Self::Exact { to: to.clone(), mean: Some(factor) }
            }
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
            Self::Exact { mean: None, .. } => vec![WIDE],
            Self::Exact { .. } => vec![WIDE, DataType::Int64],
            Self::Spread { .. } => vec![DataType::Float64; 3],
        }
    }

    pub fn fold(&self) -> Box<dyn Fold> {
        match self.clone() {
            Self::Count => Box::new(Count(Vec::new())),
            Self::Floats { mean } => Box::new(Floats(Vec::new(), mean)),
            Self::Exact { to, mean } => {
                Box::new(Exact { sums: Vec::new(), counts: Count(Vec::new()), to, mean })
            }
            Self::Spread { sample, root } => Box::new(Spreads::new(sample, root)),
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
        } else if let (Some(sorted), None) = (groups.sorted, &mask) {
            self.0.resize(groups.total, 0);
            self.0
                .iter_mut()
                .zip(sorted.groups())
                .for_each(|(count, rows)| *count += rows.len() as i64);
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

/// Which states have a value, unless all do.
fn valid<S>(states: &[S], is_valid: impl Fn(&S) -> bool) -> Option<NullBuffer> {
    let valid = BooleanBuffer::collect_bool(states.len(), |at| is_valid(&states[at]));
    Some(NullBuffer::new(valid)).filter(|valid| valid.null_count() > 0)
}

/// What each sum and count come to, or a null where the count is 0.
fn floats(states: &[(f64, i64)], value: impl Fn(&(f64, i64)) -> f64) -> ArrayRef {
    Arc::new(Float64Array::new(
        states.iter().map(value).collect(),
        valid(states, |state| state.1 > 0),
    ))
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
        let sums = floats(&states, |state| state.0);
        let counts = || Arc::new(Int64Array::from_iter_values(states.iter().map(|s| s.1))) as _;
        Ok([sums].into_iter().chain(self.1.then(counts)).collect())
    }

    fn values(&mut self, groups: usize) -> Res<ArrayRef> {
        let value = |&(sum, count): &(f64, i64)| if self.1 { sum / count as f64 } else { sum };
        Ok(floats(&take_front(&mut self.0, groups), value))
    }

    fn bytes(&self) -> usize {
        self.0.capacity() * 16
    }
}

struct Exact {
    sums: Vec<i128>,
    /// Of the values, or for a plain sum only whether there were any.
    counts: Count,
    to: DataType,
    mean: Option<i128>,
}

impl Exact {
    fn add(&mut self, values: &ArrayRef, mask: Option<BooleanBuffer>, groups: Groups<'_>) -> Res {
        #[inline(never)]
        fn add<V: Copy + Into<i128>>(
            sums: &mut Vec<i128>,
            values: &[V],
            mask: Option<BooleanBuffer>,
            groups: Groups<'_>,
        ) -> bool {
            let mut overflowed = false;
            each(sums, values, mask, groups, |sum, value| match sum.checked_add(value.into()) {
                Some(next) => *sum = next,
                None => {
                    std::hint::cold_path();
                    overflowed = true;
                }
            });
            overflowed
        }
        let sums = &mut self.sums;
        let overflowed = match values.data_type() {
            DataType::Int64 => add(sums, values.as_primitive::<Int64Type>().values(), mask, groups),
            DataType::UInt64 => {
                add(sums, values.as_primitive::<UInt64Type>().values(), mask, groups)
            }
            _ => add(sums, values.as_primitive::<Decimal128Type>().values(), mask, groups),
        };
        if overflowed {
            refuse!("a sum has more than 38 digits; cast its column to a float");
        }
        Ok(())
    }

    /// The first so many sums, and their counts.
    fn take(&mut self, groups: usize) -> (PrimitiveArray<Decimal128Type>, Vec<i64>) {
        let counts = take_front(&mut self.counts.0, groups);
        (
            PrimitiveArray::new(
                take_front(&mut self.sums, groups).into(),
                valid(&counts, |&count| count > 0),
            ),
            counts,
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
        self.counts.update(values, filter, groups)?;
        self.add(&values[0], counted(values, filter), groups)
    }

    fn merge(&mut self, states: &[ArrayRef], groups: Groups<'_>) -> Res {
        if self.mean.is_none() {
            return self.update(states, None, groups);
        }
        self.counts.merge(&states[1..], groups)?;
        self.add(&states[0], counted(&states[..1], None), groups)
    }

    fn states(&mut self) -> Res<Vec<ArrayRef>> {
        let (sums, counts) = self.take(self.sums.len());
        let counts = self.mean.map(|_| Arc::new(Int64Array::from(counts)) as _);
        Ok([Arc::new(sums.with_data_type(WIDE)) as _].into_iter().chain(counts).collect())
    }

    fn values(&mut self, groups: usize) -> Res<ArrayRef> {
        let (sums, counts) = self.take(groups);
        let Some(factor) = self.mean else { return narrow(sums, &self.to) };
        let mean =
            |(sum, count): (&i128, i64)| Some(sum.checked_mul(factor)? / i128::from(count.max(1)));
        let Some(means) = sums.values().iter().zip(counts).map(mean).collect::<Option<Vec<_>>>()
        else {
            refuse!("a mean does not fit in {}; cast its column to a float", self.to);
        };
        narrow(PrimitiveArray::new(means.into(), sums.nulls().cloned()), &self.to)
    }

    fn bytes(&self) -> usize {
        self.sums.capacity() * 16 + self.counts.bytes()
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
