//! Time in the CF calendars. An instant is a count of microseconds, its *ticks*, since 1970 began in its calendar.

mod calendar;
mod period;
mod units;

pub use calendar::{Calendar, DateTime};
pub use period::Frequency;
pub(crate) use period::{gaps, period};
pub(crate) use units::{decode, encode, is_time, needs_encoding};

pub(crate) const SECOND: i64 = 1_000_000;
pub(crate) const MINUTE: i64 = 60 * SECOND;
pub(crate) const HOUR: i64 = 60 * MINUTE;
pub(crate) const DAY: i64 = 24 * HOUR;
