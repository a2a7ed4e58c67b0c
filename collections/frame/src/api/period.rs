//! Reads the length of the periods that times are grouped by.

use arrow::compute::kernels::cast_utils::parse_interval_month_day_nano;
use arrow::datatypes::IntervalMonthDayNano as Interval;
use tidemill_dataset::Frequency;

use crate::fault::{Res, refuse};

const DAY_MICROS: i64 = 86_400_000_000;
const DAYS_BEFORE_MONTH: [i64; 12] = [0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334];
const DAYS_BEFORE_MONDAY: i64 = 4;

fn in_words(text: &str) -> Option<Interval> {
    // Arrow would take pandas's months for minutes and milliseconds, and no unit for months.
    let unit = text.trim_start_matches(|letter: char| !letter.is_alphabetic()).trim_end();
    let every = parse_interval_month_day_nano(text).ok()?;
    let is_forward = every.months >= 0 && every.days >= 0 && every.nanoseconds >= 0;
    (is_forward && every != Interval::ZERO && !["", "M", "MS"].contains(&unit)).then_some(every)
}

/// The length, and the start of a period in nanoseconds since 1970.
pub(super) fn parse(text: &str) -> Res<(Interval, i64)> {
    let (every, month) = match (Frequency::parse(text), in_words(text)) {
        (Ok(Frequency::Months { count, anchor, .. }), _) => {
            (Interval::new(count as i32, 0, 0), anchor as usize)
        }
        (Ok(Frequency::Ticks(micros)), _) if micros % DAY_MICROS == 0 => {
            (Interval::new(0, (micros / DAY_MICROS) as i32, 0), 0)
        }
        (Ok(Frequency::Ticks(micros)), _) => (Interval::new(0, 0, micros * 1000), 0),
        (_, Some(every)) => (every, 0),
        _ => refuse!("`{text}` is not a period such as `15 minutes`, `1 week`, `6h` or `MS`"),
    };
    let is_weeks = every.days > 0 && every.days % 7 == 0;
    let days = if is_weeks { DAYS_BEFORE_MONDAY } else { DAYS_BEFORE_MONTH[month] };
    Ok((every, days * DAY_MICROS * 1000))
}
