//! Numbers and times compared with constants. Arrow's loops are compiled for the oldest processors.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch};
use arrow::buffer::{BooleanBuffer, Buffer};
use arrow::datatypes::{ArrowNativeType, DataType};
use datafusion_common::ScalarValue;
use datafusion_expr::Operator;
use datafusion_physical_expr::expressions::{BinaryExpr, InListExpr, Literal};
use fearless_simd::{Level, dispatch};

use super::Physical;
use crate::exec::batch;
use crate::fault::Res;

/// With more constants than this, a lookup beats a pass for each.
const CONSTANTS_MAX: usize = 8;

#[derive(Clone, Copy)]
enum Relation {
    Equal,
    Less,
    Greater,
}

/// Whether a value stands in a relation to any of some constants, or if that is `negated`, to none.
pub(super) struct Comparison<'a> {
    value: &'a Physical,
    relation: Relation,
    constants: &'a [Physical],
    negated: bool,
}

/// The bits of a constant that is not null, and whose type has loops here.
fn bits(constant: &Physical) -> Option<i64> {
    use ScalarValue::*;
    match *constant.downcast_ref::<Literal>()?.value() {
        Int32(value) | Date32(value) => value.map(i64::from),
        Int64(value)
        | TimestampSecond(value, _)
        | TimestampMillisecond(value, _)
        | TimestampMicrosecond(value, _)
        | TimestampNanosecond(value, _) => value,
        Float64(value) => value.map(|value| value.to_bits() as i64),
        _ => None,
    }
}

/// An integer with a float's place in SQL's order: the total order, but that the two zeroes are equal.
#[inline(always)]
fn float_key(bits: i64) -> i64 {
    if bits < 0 { i64::MIN - bits } else { bits }
}

#[inline(always)]
fn mark<T: Copy>(words: &mut [u64], values: &[T], holds: impl Fn(T) -> bool) {
    let (whole, rest) = values.as_chunks::<64>();
    for (word, values) in words.iter_mut().zip(whole) {
        for (at, &value) in values.iter().enumerate() {
            *word |= u64::from(holds(value)) << at;
        }
    }
    for (at, &value) in rest.iter().enumerate() {
        words[whole.len()] |= u64::from(holds(value)) << at;
    }
}

/// What an expression asks of, if that is whether it `IS TRUE`.
pub(super) fn asked_if_true(expr: &Physical) -> Option<&Physical> {
    let binary = expr.downcast_ref::<BinaryExpr>()?;
    let constant = binary.right().downcast_ref::<Literal>()?.value();
    (*binary.op() == Operator::IsNotDistinctFrom && *constant == ScalarValue::Boolean(Some(true)))
        .then(|| binary.left())
}

impl<'a> Comparison<'a> {
    pub fn of(expr: &'a Physical) -> Option<Self> {
        let own = if let Some(list) = expr.downcast_ref::<InListExpr>() {
            let (value, constants, negated) = (list.expr(), list.list(), list.negated());
            Self { value, relation: Relation::Equal, constants, negated }
        } else {
            let binary = expr.downcast_ref::<BinaryExpr>()?;
            let (relation, negated) = match binary.op() {
                Operator::Eq => (Relation::Equal, false),
                Operator::NotEq => (Relation::Equal, true),
                Operator::Lt => (Relation::Less, false),
                Operator::GtEq => (Relation::Less, true),
                Operator::Gt => (Relation::Greater, false),
                Operator::LtEq => (Relation::Greater, true),
                _ => return None,
            };
            let constants = std::slice::from_ref(binary.right());
            Self { value: binary.left(), relation, constants, negated }
        };
        let is_short = (1..=CONSTANTS_MAX).contains(&own.constants.len());
        (is_short && own.constants.iter().all(|constant| bits(constant).is_some())).then_some(own)
    }

    /// `None` if the constants are of another type than the values.
    pub fn values(&self, batch: &RecordBatch) -> Res<Option<ArrayRef>> {
        let (schema, rows) = (batch.schema_ref(), batch.num_rows());
        let of = self.value.data_type(schema)?;
        if !self.constants.iter().all(|own| own.data_type(schema).is_ok_and(|own| own == of)) {
            return Ok(None);
        }
        let values = batch::cast(&self.value.evaluate(batch)?.into_array(rows)?, &of)?;
        let mut words = vec![0; rows.div_ceil(64)];
        for constant in self.constants.iter().filter_map(bits) {
            match of {
                DataType::Float64 => self.mark(&mut words, &values, constant, float_key),
                DataType::Int32 | DataType::Date32 => {
                    self.mark(&mut words, &values, constant as i32, |x| x)
                }
                _ => self.mark(&mut words, &values, constant, |x| x),
            }
        }
        if self.negated {
            words.iter_mut().for_each(|word| *word = !*word);
        }
        let mask = BooleanBuffer::new(Buffer::from_vec(words), 0, rows);
        Ok(Some(Arc::new(BooleanArray::new(mask, values.nulls().cloned()))))
    }

    fn mark<T: ArrowNativeType>(
        &self,
        words: &mut [u64],
        values: &dyn Array,
        constant: T,
        key: impl Fn(T) -> T,
    ) {
        let (values, constant) = (batch::fixed_bytes(values).typed_data::<T>(), key(constant));
        dispatch!(Level::new(), _simd => match self.relation {
            Relation::Equal => mark(words, values, |x| key(x) == constant),
            Relation::Less => mark(words, values, |x| key(x) < constant),
            Relation::Greater => mark(words, values, |x| key(x) > constant),
        });
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{Float64Array, Int64Array};
    use datafusion_physical_expr::expressions::{Column, in_list};

    use super::*;

    #[test]
    fn every_comparison_is_datafusions() {
        use Operator::*;
        let floats = [0.0, -0.0, 1.5, -1.5, 5e-324, -5e-324, f64::INFINITY, f64::NAN, -f64::NAN];
        let integers = [0, 1, -1, i32::MIN.into(), i32::MAX.into(), i64::MIN, i64::MAX];
        let mut random = fastrand::Rng::with_seed(1);
        let floats: ArrayRef = Arc::new(Float64Array::from_iter(
            (0..203).map(|_| random.choice(floats).filter(|_| random.u8(..9) > 0)),
        ));
        let integers: ArrayRef =
            Arc::new(Int64Array::from_iter((0..203).map(|_| random.choice(integers))));
        let narrow = arrow::compute::cast(&integers, &DataType::Int32).unwrap();
        for all in [floats, integers, narrow] {
            let rows = batch::lone(all.slice(3, 200)).unwrap();
            let value: Physical = Arc::new(Column::new("c0", 0));
            let constant = |at| -> Physical {
                Arc::new(Literal::new(ScalarValue::try_from_array(&all, at).unwrap()))
            };
            for at in (0..60).filter(|&at| all.is_valid(at) && all.is_valid(at + 1)) {
                let binary = |op| Arc::new(BinaryExpr::new(value.clone(), op, constant(at))) as _;
                let list = |negated| {
                    let list = vec![constant(at), constant(at + 1)];
                    in_list(value.clone(), list, &negated, rows.schema_ref()).unwrap()
                };
                let binaries: [Physical; 6] = [Eq, NotEq, Lt, LtEq, Gt, GtEq].map(binary);
                for expr in binaries.into_iter().chain([false, true].map(list)) {
                    let ours = Comparison::of(&expr).unwrap().values(&rows).unwrap().unwrap();
                    let theirs = expr.evaluate(&rows).unwrap().into_array(200).unwrap();
                    assert_eq!(&ours, &theirs, "{expr}");
                }
            }
        }
    }
}
