//! The function that picks the rows of a sample.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray};
use arrow::datatypes::{DataType, UInt64Type};
use datafusion_common::{ScalarValue, exec_err};
use datafusion_expr::{ColumnarValue, ScalarUDF, Volatility, create_udf};

pub const NAME: &str = "__sample";

/// SplitMix64, whose outputs pass for independent whatever the seeds.
fn mix(x: u64) -> u64 {
    [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)]
        .into_iter()
        .fold(x, |x, (shift, odd)| (x ^ x >> shift).wrapping_mul(odd))
}

/// It takes a row's number, the fraction and the seed. A function goes by its name alone, in a
/// checkpoint and to another process, so all that decides its result has to be an argument.
pub fn function() -> Arc<ScalarUDF> {
    let keeps = |arguments: &[ColumnarValue]| {
        use ColumnarValue::Scalar;
        let [
            numbers,
            Scalar(ScalarValue::Float64(Some(fraction))),
            Scalar(ScalarValue::UInt64(Some(seed))),
        ] = arguments
        else {
            return exec_err!("a sample's fraction and seed are constants");
        };
        let (numbers, start) = (numbers.to_array(1)?, mix(*seed));
        let is_kept = |number: u64| {
            let bits = mix(start.wrapping_add(number.wrapping_mul(0x9e37_79b9_7f4a_7c15))) >> 11;
            (bits as f64 / (1u64 << 53) as f64) < *fraction
        };
        Ok(ColumnarValue::Array(Arc::new(BooleanArray::from_unary(
            numbers.as_primitive::<UInt64Type>(),
            is_kept,
        ))))
    };
    let takes = vec![DataType::UInt64, DataType::Float64, DataType::UInt64];
    Arc::new(create_udf(NAME, takes, DataType::Boolean, Volatility::Stable, Arc::new(keeps)))
}
