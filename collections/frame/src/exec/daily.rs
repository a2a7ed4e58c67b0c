//! Functions of a time that depend only on its date, such as its month. A batch has far fewer days than
//! rows, so they are evaluated once for each day.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, UInt32Array};
use arrow::buffer::Buffer;
use arrow::datatypes::{DataType, TimeUnit};
use datafusion_physical_expr::expressions::{Column, Literal};
use datafusion_physical_expr::{PhysicalExpr, ScalarFunctionExpr};

use super::batch;
use crate::fault::Res;

const PARTS: [&str; 8] = ["year", "quarter", "month", "week", "day", "doy", "dow", "isodow"];
/// The letters after a `%` that show a part of a date.
const DIRECTIVES: &str = "YyCGmbBdejaAuwUWVFD";

/// Whether it is such a function of a column.
pub(super) fn is_of_day(expr: &Arc<dyn PhysicalExpr>) -> bool {
    fn text(expr: &Arc<dyn PhysicalExpr>) -> Option<&str> {
        expr.downcast_ref::<Literal>()?.value().try_as_str()?
    }
    let is_of_date = |format: &str| {
        format.split('%').skip(1).all(|rest| rest.starts_with(|own| DIRECTIVES.contains(own)))
    };
    match expr.downcast_ref::<ScalarFunctionExpr>().map(|call| (call.name(), call.args())) {
        Some(("date_part", [part, time])) if time.is::<Column>() => {
            text(part).is_some_and(|part| PARTS.iter().any(|own| own.eq_ignore_ascii_case(part)))
        }
        Some(("to_char", [time, format])) if time.is::<Column>() => {
            text(format).is_some_and(is_of_date)
        }
        _ => false,
    }
}

/// The start of each day from the first to the last, and the place of each row's among them.
/// `None` if those are too many, or if these are not times without a zone.
pub(super) fn days(times: &ArrayRef) -> Res<Option<(ArrayRef, UInt32Array)>> {
    match times.data_type() {
        DataType::Timestamp(TimeUnit::Second, None) => in_ticks::<86_400>(times),
        DataType::Timestamp(TimeUnit::Millisecond, None) => in_ticks::<86_400_000>(times),
        DataType::Timestamp(TimeUnit::Microsecond, None) => in_ticks::<86_400_000_000>(times),
        DataType::Timestamp(TimeUnit::Nanosecond, None) => in_ticks::<86_400_000_000_000>(times),
        _ => Ok(None),
    }
}

/// The divisor is a constant, so that dividing is a multiplication.
fn in_ticks<const DAY: i64>(times: &ArrayRef) -> Res<Option<(ArrayRef, UInt32Array)>> {
    let ticks = batch::fixed_bytes(times).typed_data::<i64>();
    let widen = |(least, most): (i64, i64), tick: &i64| (least.min(*tick), most.max(*tick));
    let (least, most) = match times.nulls() {
        None => ticks.iter().fold((i64::MAX, i64::MIN), widen),
        Some(nulls) => nulls.valid_indices().map(|at| &ticks[at]).fold((i64::MAX, i64::MIN), widen),
    };
    let (first, last) = (least.div_euclid(DAY), most.div_euclid(DAY));
    // Within this many days, the ticks since the first fit in 64 bits.
    let is_short = (0..(ticks.len() as i64 / 2).min(100_000)).contains(&(last - first));
    let Some(start) = first.checked_mul(DAY).filter(|_| is_short) else { return Ok(None) };
    let starts = Vec::from_iter((first..=last).map(|day| day * DAY));
    // What lies under a null may be any number.
    let place =
        |tick: &i64| (tick.wrapping_sub(start) as u64 / DAY as u64).min((last - first) as u64);
    let places = UInt32Array::new(
        ticks.iter().map(|tick| place(tick) as u32).collect(),
        times.nulls().cloned(),
    );
    Ok(Some((
        batch::fixed(times.data_type(), starts.len(), Buffer::from_vec(starts), None)?,
        places,
    )))
}
