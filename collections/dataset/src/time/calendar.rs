//! Dates, and how each calendar counts them.

use std::fmt;
use std::str::FromStr;

use tidemill_runtime::{Error, Result};

use super::{DAY, HOUR, MINUTE, SECOND};

/// Ticks cover a little more than this many years on each side of year 0.
pub(super) const YEARS_MAX: i64 = 280_000;
/// The days from 1970 back to 15 October 1582, when the Gregorian calendar began.
const REFORM: i64 = -141_427;

/// A calendar of the CF conventions.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Calendar {
    /// Gregorian from October 1582, and Julian before.
    #[default]
    Standard,
    /// Gregorian at all times.
    ProlepticGregorian,
    /// A leap year in every four.
    Julian,
    /// Years of 365 days.
    NoLeap,
    /// Years of 366 days.
    AllLeap,
    /// Months of 30 days.
    Day360,
}

/// A date and a time of day in some calendar. The year before 1 is 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs, reason = "each is what its name says")]
pub struct DateTime {
    pub year: i32,
    pub month: u8,
    pub day: u8,
    pub hour: u8,
    pub minute: u8,
    pub second: u8,
    pub microsecond: u32,
}

impl DateTime {
    /// The start of a day.
    pub fn date(year: i32, month: u8, day: u8) -> Self {
        Self { year, month, day, hour: 0, minute: 0, second: 0, microsecond: 0 }
    }

    /// The months since year 0 began.
    pub(crate) fn months(&self) -> i64 {
        i64::from(self.year) * 12 + i64::from(self.month) - 1
    }
}

impl fmt::Display for DateTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { year, month, day, hour, minute, second, microsecond } = *self;
        write!(
            f,
            "{}{:04}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}",
            if year < 0 { "-" } else { "" },
            year.abs()
        )?;
        if microsecond > 0 {
            write!(f, ".{microsecond:06}")?;
        }
        Ok(())
    }
}

impl Calendar {
    const NAMES: [(&str, Self); 9] = [
        ("standard", Self::Standard),
        ("gregorian", Self::Standard),
        ("proleptic_gregorian", Self::ProlepticGregorian),
        ("julian", Self::Julian),
        ("noleap", Self::NoLeap),
        ("365_day", Self::NoLeap),
        ("all_leap", Self::AllLeap),
        ("366_day", Self::AllLeap),
        ("360_day", Self::Day360),
    ];

    /// Whether the same ticks are the same instant in both.
    pub(crate) fn agrees(self, other: Self) -> bool {
        self == other
            || [self, other]
                .iter()
                .all(|calendar| matches!(calendar, Self::Standard | Self::ProlepticGregorian))
    }

    /// The days of a year, on average.
    pub fn year_days(self) -> f64 {
        match self {
            Self::NoLeap => 365.0,
            Self::AllLeap => 366.0,
            Self::Day360 => 360.0,
            _ => 365.25,
        }
    }

    /// The days from 1970 to the start of a month, in a calendar that has one rule.
    fn days_before(self, months: i64) -> i64 {
        // Years that start in March have their leap day last.
        let (year, month) = ((months - 2).div_euclid(12), (months - 2).rem_euclid(12));
        let plain = 365 * (year - 1970) + (153 * month + 2) / 5 + 59;
        match self {
            Self::Day360 => 30 * (months - 1970 * 12),
            Self::NoLeap => plain,
            Self::AllLeap => plain + year - 1969,
            Self::Julian => plain + year.div_euclid(4) - 479,
            Self::Standard | Self::ProlepticGregorian => {
                plain + year.div_euclid(4) - year.div_euclid(100) + year.div_euclid(400) - 477
            }
        }
    }

    fn rule(self, is_early: bool) -> Self {
        if self == Self::Standard && is_early { Self::Julian } else { self }
    }

    /// The ticks at the start of a month, counted as [`DateTime::months`] counts.
    pub(crate) fn month_start(self, months: i64) -> i64 {
        self.rule(months <= 1582 * 12 + 9)
            .days_before(months.clamp(-12 * YEARS_MAX - 24, 12 * YEARS_MAX + 24))
            * DAY
    }

    /// The microseconds from the start of 1970 to `time`.
    ///
    /// # Errors
    /// If the calendar does not have that date.
    pub fn ticks(self, time: DateTime) -> Result<i64> {
        let days = self.rule(time < DateTime::date(1582, 10, 15)).days_before(time.months())
            + i64::from(time.day)
            - 1;
        let within = i64::from(time.hour) * HOUR
            + i64::from(time.minute) * MINUTE
            + i64::from(time.second) * SECOND
            + i64::from(time.microsecond);
        let ticks = (i64::from(time.year).abs() <= YEARS_MAX)
            .then(|| days * DAY + within)
            .filter(|&ticks| self.time(ticks) == time);
        ticks.ok_or_else(|| Error::invalid(format_args!("the {self} calendar has no {time}")))
    }

    /// Undoes [`ticks`](Self::ticks).
    pub fn time(self, ticks: i64) -> DateTime {
        let (days, rest) = (ticks.div_euclid(DAY), ticks.rem_euclid(DAY));
        let rule = self.rule(days < REFORM);
        let mut months = 1970 * 12 + (days as f64 * (12.0 / self.year_days())) as i64;
        while rule.days_before(months) > days {
            months -= 1;
        }
        while rule.days_before(months + 1) <= days {
            months += 1;
        }
        DateTime {
            year: months.div_euclid(12) as i32,
            month: months.rem_euclid(12) as u8 + 1,
            day: (days - rule.days_before(months)) as u8 + 1,
            hour: (rest / HOUR) as u8,
            minute: (rest / MINUTE % 60) as u8,
            second: (rest / SECOND % 60) as u8,
            microsecond: (rest % SECOND) as u32,
        }
    }
}

impl FromStr for Calendar {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim()));
        found.map(|(_, calendar)| *calendar).ok_or_else(|| {
            crate::variable::unknown("calendar", name, Self::NAMES.map(|(name, _)| name))
        })
    }
}

impl fmt::Display for Calendar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES.iter().find(|(_, known)| known == self).map_or("", |(name, _)| name))
    }
}
