//! Times as files hold them: numbers, and attributes that say what those count.

use tidemill_array::{DType, Values};
use tidemill_runtime::{Error, Result};

use super::calendar::YEARS_MAX;
use super::{Calendar, DAY, DateTime, HOUR, MINUTE, SECOND, period};
use crate::{Attr, Attrs};

/// Each with its ticks, and with other ways to write it.
const UNITS: [(&str, i64, &[&str]); 6] = [
    ("days", DAY, &["day", "d"]),
    ("hours", HOUR, &["hour", "hr", "hrs", "h"]),
    ("minutes", MINUTE, &["minute", "min", "mins"]),
    ("seconds", SECOND, &["second", "sec", "secs", "s"]),
    ("milliseconds", 1000, &["millisecond", "msec", "ms"]),
    ("microseconds", 1, &["microsecond", "usec", "us"]),
];

fn units(attrs: &Attrs) -> &str {
    attrs.get("units").and_then(Attr::text).unwrap_or_default().trim()
}

pub(crate) fn is_time(attrs: &Attrs) -> bool {
    units(attrs).contains(" since ") || units(attrs).contains(" as %Y")
}

/// Whether they are times in units that xarray does not decode.
pub(crate) fn needs_encoding(attrs: &Attrs) -> bool {
    is_time(attrs)
        && (units(attrs).contains(" as %Y")
            || units(attrs).starts_with("month")
            || units(attrs).starts_with("year"))
}

/// `ticks`, moved to a whole minute, second or millisecond if that is within `error`.
fn rounded(ticks: f64, error: f64) -> i64 {
    let nearest = [MINUTE, SECOND, 1000].map(|unit| (ticks / unit as f64).round() * unit as f64);
    nearest.into_iter().find(|whole| (whole - ticks).abs() <= error).unwrap_or(ticks.round()) as i64
}

pub(crate) fn decode(values: &Values, attrs: &Attrs) -> Result<(Calendar, Vec<i64>)> {
    let (calendar, units) = (
        attrs.get("calendar").and_then(Attr::text).map_or(Ok(Calendar::Standard), str::parse)?,
        units(attrs),
    );
    let epsilon =
        if values.dtype() == DType::F32 { f32::EPSILON.into() } else { f64::EPSILON } / 2.0;
    let floats = |decode: &dyn Fn(f64) -> Option<i64>| {
        values
            .cast::<f64>()
            .iter()
            .map(|&x| decode(x).filter(|_| x.is_finite()))
            .collect::<Option<Vec<i64>>>()
    };
    let within_month = |months: i64, share: f64| {
        let (start, end) = (calendar.month_start(months), calendar.month_start(months + 1));
        (months.abs() <= 12 * YEARS_MAX)
            .then(|| start + rounded(share * (end - start) as f64, SECOND as f64))
    };
    let ticks = match (units.split_once(" since "), units) {
        (Some((unit, reference)), _) => {
            let (unit, origin) = (unit.trim().to_lowercase(), period(reference, calendar)?.start);
            match UNITS.iter().find(|(name, _, others)| *name == unit || others.contains(&&*unit)) {
                Some(&(_, unit, _)) if values.dtype().is_integer() => values
                    .cast::<i64>()
                    .iter()
                    .map(|count| count.checked_mul(unit)?.checked_add(origin))
                    .collect(),
                Some(&(_, unit, _)) => floats(&|x| {
                    (x.floor() as i64)
                        .checked_mul(unit)?
                        .checked_add(rounded(
                            (x - x.floor()) * unit as f64,
                            (x * unit as f64).abs() * epsilon + 1.0,
                        ))?
                        .checked_add(origin)
                }),
                None if ["nanoseconds", "nanosecond", "ns"].contains(&&*unit) => values
                    .cast::<i64>()
                    .iter()
                    .map(|&count| {
                        count.div_euclid(1000).checked_add(origin).filter(|_| count > i64::MIN)
                    })
                    .collect(),
                None if ["month", "year"].contains(&unit.trim_end_matches('s')) => {
                    let (first, factor) = (
                        calendar.time(origin).months(),
                        if unit.starts_with('y') { 12.0 } else { 1.0 },
                    );
                    floats(&|x| {
                        Some(
                            within_month(
                                first + i64::from((x * factor).floor() as i32),
                                (x * factor).rem_euclid(1.0),
                            )? + origin
                                - calendar.month_start(first),
                        )
                    })
                }
                None => return Err(Error::format(format_args!("`{unit}` is not a unit of time"))),
            }
        }
        (_, "day as %Y%m%d.%f") => floats(&|x| {
            let digits = x.abs() as i32;
            let day = DateTime::date(
                digits / 10_000 * x.signum() as i32,
                (digits / 100 % 100) as u8,
                (digits % 100) as u8,
            );
            Some(
                calendar.ticks(day).ok()?
                    + rounded(x.abs().fract() * DAY as f64, SECOND as f64 / 2.0),
            )
        }),
        (_, "month as %Y%m.%f") => floats(&|x| {
            within_month(i64::from(x as i32 / 100) * 12 + i64::from(x as i32 % 100) - 1, x.fract())
        }),
        (_, "year as %Y.%f") => floats(&|x| {
            within_month(i64::from((x * 12.0).floor() as i32), (x * 12.0).rem_euclid(1.0))
        }),
        _ => return Err(Error::format(format_args!("`{units}` are not units of time"))),
    };
    let ticks = ticks.filter(|ticks: &Vec<i64>| {
        ticks.iter().all(|ticks| ticks.unsigned_abs() < (YEARS_MAX * 366 * DAY) as u64)
    });
    Ok((
        calendar,
        ticks.ok_or_else(|| {
            Error::format(format_args!("some are missing, or are no dates in `{units}`"))
        })?,
    ))
}

/// The times as whole numbers of the longest unit that makes them so. `attrs` gets their units and calendar.
pub(crate) fn encode(calendar: Calendar, ticks: &[i64], attrs: &mut Attrs) -> Values {
    let origin = ticks
        .first()
        .map_or(0, |first| first - first.rem_euclid(DAY))
        .max(calendar.month_start(12));
    let &(name, unit, _) = UNITS
        .iter()
        .find(|(_, unit, _)| ticks.iter().all(|ticks| ticks % unit == 0))
        .expect("the last is one tick");
    attrs.insert("units".into(), format!("{name} since {}", calendar.time(origin)).into());
    attrs.insert("calendar".into(), calendar.to_string().into());
    let counts = ticks.iter().map(|ticks| ticks / unit - origin / unit);
    counts
        .clone()
        .map(i32::try_from)
        .collect::<Result<Vec<_>, _>>()
        .map_or_else(|_| Vec::from_iter(counts).into(), Values::from)
}
