//! Stretches of time: dates that stop short, the bins of a resampling, and gaps.

use std::ops::Range;

use tidemill_runtime::{Error, Result};

use super::{Calendar, DAY, DateTime, HOUR, MINUTE, SECOND};

/// A date as it was written, with how many of its fields were, and its zone's offset in ticks.
fn parse(text: &str) -> Option<(DateTime, usize, i64)> {
    let text = text
        .trim()
        .trim_end_matches(['Z', 'z'])
        .trim_end_matches("UTC")
        .trim_end_matches("GMT")
        .trim_end();
    let (date, clock) = text.split_once(['T', 't', ' ']).unwrap_or((text, ""));
    let clock = clock.trim();
    let (clock, zone) = clock.split_at(
        clock.find(['+', '-']).or(clock.rfind(' ').map(|at| at + 1)).unwrap_or(clock.len()),
    );
    let (clock, fraction) = clock.trim().split_once('.').unwrap_or((clock.trim(), ""));
    let number = |digits: &str| {
        digits.bytes().all(|digit| digit.is_ascii_digit()).then(|| digits.parse::<u32>().ok())?
    };
    let mut fields: Vec<u32> =
        date.strip_prefix('-').unwrap_or(date).split('-').map(number).collect::<Option<_>>()?;
    if fields.len() > 3 || (fields.len() < 3 && !clock.is_empty()) {
        return None;
    }
    fields.extend(clock.split_terminator(':').map(number).collect::<Option<Vec<_>>>()?);
    let field = |at: usize, unset: u32| u8::try_from(*fields.get(at).unwrap_or(&unset)).ok();
    let microsecond = number(format!("{fraction:0<6}").get(..6)?)
        .filter(|_| fields.len() == 6 || (fields.len() < 6 && fraction.is_empty()))?;
    let year = i32::try_from(fields[0]).ok()? * if date.starts_with('-') { -1 } else { 1 };
    let time = DateTime {
        year,
        month: field(1, 1)?,
        day: field(2, 1)?,
        hour: field(3, 0)?,
        minute: field(4, 0)?,
        second: field(5, 0)?,
        microsecond,
    };
    let digits = zone.trim_start_matches(['+', '-', ' ']);
    let (hours, minutes) = digits.split_once(':').or_else(|| {
        digits.split_at_checked(if digits.len() > 2 { digits.len() - 2 } else { digits.len() })
    })?;
    let part = |digits: &str| {
        if digits.is_empty() { Some(0) } else { number(digits).filter(|&n| n < 60).map(i64::from) }
    };
    let offset = (part(hours)? * HOUR + part(minutes)? * MINUTE)
        * if zone.starts_with('-') { -1 } else { 1 };
    Some((time, fields.len() + usize::from(microsecond > 0), offset))
}

/// The ticks that a date covers: `2009` is all of that year, and `2009-06-01 12` one hour.
pub(crate) fn period(text: &str, calendar: Calendar) -> Result<Range<i64>> {
    let (mut time, fields, offset) = parse(text).ok_or_else(|| {
        Error::invalid(format_args!(
            "`{text}` is not a date such as 2009, 2009-06 or 2009-06-01 12:00"
        ))
    })?;
    // These two calendars are written without a year 0.
    time.year +=
        i32::from(time.year < 0 && matches!(calendar, Calendar::Standard | Calendar::Julian));
    let start = calendar.ticks(time)? - offset;
    Ok(start..match fields {
        1 => calendar.month_start(time.months() + 12),
        2 => calendar.month_start(time.months() + 1),
        _ => start + [DAY, HOUR, MINUTE, SECOND, 1][fields - 3],
    })
}

/// The length of the bins of a resampling.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs, reason = "it is public only as plumbing")]
pub enum Frequency {
    /// So many microseconds.
    Ticks(i64),
    /// So many months, from a month of the year that counts from 0.
    Months { count: i64, anchor: i64, unit: i64 },
}

impl Frequency {
    const BINS_MAX: usize = 1 << 24;

    /// Reads one such as `6h`, `MS` or `QS-DEC`.
    pub fn parse(text: &str) -> Result<Self> {
        const MONTHS: [&str; 12] =
            ["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"];
        let parse = || {
            let (count, name) = text.split_at(text.find(|letter: char| !letter.is_ascii_digit())?);
            let count = if count.is_empty() {
                1
            } else {
                i64::from(count.parse::<u16>().ok().filter(|&count| count > 0)?)
            };
            let (name, month) =
                name.split_once('-').map_or((name, None), |(name, month)| (name, Some(month)));
            let anchor = month.map_or(Some(0), |month| {
                MONTHS.iter().position(|known| known.eq_ignore_ascii_case(month))
            })? as i64;
            let months = |unit: i64| Self::Months { count: count * unit, anchor, unit };
            Some(match (name, month) {
                ("s", None) => Self::Ticks(count * SECOND),
                ("min", None) => Self::Ticks(count * MINUTE),
                ("h" | "H", None) => Self::Ticks(count * HOUR),
                ("D" | "d", None) => Self::Ticks(count * DAY),
                ("MS", None) => months(1),
                ("QS", _) => months(3),
                ("YS", _) => months(12),
                _ => return None,
            })
        };
        parse().ok_or_else(|| {
            Error::invalid(format_args!(
                "`{text}` is not a frequency such as 30min, 6h, D, MS, QS-DEC or YS"
            ))
        })
    }

    /// Where each bin starts, from the one that holds `first` to the one that holds `last`.
    pub(crate) fn starts(self, calendar: Calendar, first: i64, last: i64) -> Result<Vec<i64>> {
        let start = |n: i64| match self {
            Self::Ticks(step) => {
                (first - first.rem_euclid(DAY) % step).saturating_add(n.saturating_mul(step))
            }
            Self::Months { count, anchor, unit } => {
                let months = calendar.time(first).months();
                calendar.month_start(months - (months - anchor).rem_euclid(unit) + n * count)
            }
        };
        if start(Self::BINS_MAX as i64) <= last {
            return Err(Error::invalid(format_args!(
                "that makes more than {} bins",
                Self::BINS_MAX
            )));
        }
        Ok((0..).map(start).take_while(|&start| start <= last).collect())
    }
}

/// The positions after which an ascending axis that is otherwise regular leaves steps out.
pub(crate) fn gaps(ticks: &[i64]) -> Vec<usize> {
    let steps = ticks.windows(2).map(|pair| pair[1].saturating_sub(pair[0]));
    if steps.clone().min() == steps.clone().max() {
        return Vec::new();
    }
    let steps: Vec<i64> = steps.collect();
    let usual = *steps.clone().select_nth_unstable((steps.len() - 1) / 2).1;
    // Months differ by a tenth.
    let regular =
        steps.iter().filter(|step| step.abs_diff(usual) <= usual.unsigned_abs() / 8).count();
    (0..steps.len())
        .filter(|&at| usual > 0 && 2 * regular >= steps.len() && steps[at] / 3 > usual / 2)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reference_dates_as_files_write_them() {
        let start = |text| {
            Calendar::Standard.time(period(text, Calendar::Standard).unwrap().start).to_string()
        };
        for text in [
            "1900-1-1",
            "1900-01-01 00:00:00.0",
            "1900-01-01T00:00:00Z",
            "1900-1-1 0:0:0 UTC",
            "1900-01-01 05:30+05:30",
            "1899-12-31 18:00:00 -6:00",
            "1900-01-01 02:00 +0200",
            "1900-01-01 00:00:0.0 0:00",
        ] {
            assert_eq!(start(text), "1900-01-01 00:00:00", "{text}");
        }
        for text in
            ["", "1900-02-29", "1582-10-10", "2000-01-01 25", "2000-01 3", "1-2-3-4", "99999999"]
        {
            assert!(period(text, Calendar::Standard).is_err(), "{text}");
        }
    }

    #[test]
    fn no_text_makes_a_parser_panic() {
        let (random, letters) =
            (&mut fastrand::Rng::with_seed(1), Vec::from_iter("0011299--:: .TZ+éMSQDh".chars()));
        let parsed = (0..300_000).filter(|_| {
            let text: String =
                (0..random.usize(..24)).filter_map(|_| random.choice(&letters)).collect();
            period(&text, Calendar::Julian).is_ok() | Frequency::parse(&text).is_ok()
        });
        assert!(parsed.count() > 1000);
    }
}
