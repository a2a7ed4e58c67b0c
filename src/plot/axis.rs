//! Axes: where labels lie along one, and which ticks it gets.

use std::ops::Range;

use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, ValueFormatter};
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use tidemill_dataset::{Calendar, DateTime, Field, Labels};

use super::{printable, title, with_units};

const TICKS_MAX: usize = 8;
const SECOND: i64 = 1_000_000;

/// A stretch of numbers with its ticks.
#[derive(Clone)]
pub(super) struct Scale {
    pub range: Range<f64>,
    ticks: Vec<(f64, String)>,
}

/// A dimension of a field.
pub(super) struct Axis {
    pub label: String,
    labels: Labels,
    /// Each label's place, with its position in the data, ascending.
    pub centres: Vec<(f64, usize)>,
}

impl Scale {
    /// `range`, widened if it is too narrow to put ticks on.
    pub fn new(range: Range<f64>) -> Self {
        let (start, end) = (range.start.clamp(-1e300, 1e300), range.end.clamp(-1e300, 1e300));
        let range = match end - start {
            width if width > 1e-9 * start.abs() && width > 1e-300 => start..end,
            width if width >= 0.0 => {
                let margin = if start.abs() > 1e-290 { start.abs() * 0.01 } else { 1.0 };
                start - margin..end + margin
            }
            _ => 0.0..1.0,
        };
        Self {
            ticks: RangedCoordf64::from(range.clone())
                .key_points(TICKS_MAX + 4)
                .into_iter()
                .map(|at| (at, number(at)))
                .collect(),
            range,
        }
    }

    /// The scale that holds all the finite values, with a share of that more at each end.
    pub fn around(values: impl Iterator<Item = f64>, margin: f64) -> Self {
        let (least, most) = values
            .filter(|x| x.is_finite())
            .fold((f64::INFINITY, f64::NEG_INFINITY), |(least, most), x| {
                (least.min(x), most.max(x))
            });
        let margin = if most > least { most * margin - least * margin } else { 0.0 };
        Self::new(least - margin..most + margin)
    }
}

impl Ranged for Scale {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, limit: (i32, i32)) -> i32 {
        RangedCoordf64::from(self.range.clone()).map(value, limit)
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        self.ticks
            .iter()
            .map(|(at, _)| *at)
            .filter(|_| !hint.weight().allow_light_points())
            .collect()
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}

impl ValueFormatter<f64> for Scale {
    fn format_ext(&self, value: &f64) -> String {
        self.ticks
            .iter()
            .find(|(at, _)| at == value)
            .map(|(_, text)| text.clone())
            .unwrap_or_default()
    }
}

/// A tick's label, without the noise of binary fractions.
fn number(value: f64) -> String {
    let rounded: f64 = format!("{value:.9e}").parse().unwrap_or(value);
    if rounded == 0.0 || (1e-3..1e7).contains(&rounded.abs()) {
        format!("{}", rounded + 0.0)
    } else {
        format!("{rounded:e}")
    }
}

/// Ticks at round times, each with as much of its date as tells them apart.
fn dates(calendar: Calendar, range: &Range<f64>) -> Vec<(f64, String)> {
    let (start, step) =
        (range.start as i64, (range.end - range.start) / (TICKS_MAX - 2) as f64 / SECOND as f64);
    let clock = [
        1,
        5,
        15,
        60,
        300,
        900,
        3600,
        3 * 3600,
        6 * 3600,
        12 * 3600,
        86_400,
        2 * 86_400,
        5 * 86_400,
        10 * 86_400,
    ]
    .into_iter()
    .find(|&seconds| seconds as f64 >= step);
    let mut months = [1, 2, 3, 6]
        .into_iter()
        .chain((0..6).flat_map(|power| [12, 24, 60].map(|months| months * 10i32.pow(power))));
    let (months, first) = (
        months.find(|&months| f64::from(months) * 2.63e6 >= step).unwrap_or(12_000_000),
        calendar.time(start),
    );
    let tick = |n: i32| match clock {
        Some(seconds) => {
            Some((start.div_euclid(seconds * SECOND) + i64::from(n)) * seconds * SECOND)
        }
        None => {
            let month =
                ((first.year * 12 + i32::from(first.month) - 1).div_euclid(months) + n) * months;
            calendar
                .ticks(DateTime::date(month.div_euclid(12), month.rem_euclid(12) as u8 + 1, 1))
                .ok()
        }
    };
    let unsaid = match clock {
        Some(..60) => 0,
        Some(..86_400) => 3,
        Some(_) => 9,
        None if months < 12 => 12,
        None => 15,
    };
    let text = |ticks: i64| {
        let text = calendar.time(ticks).to_string();
        text[..text.len() - unsaid].into()
    };
    (0..2 * TICKS_MAX as i32)
        .filter_map(tick)
        .map(|ticks| (ticks as f64, text(ticks)))
        .filter(|(at, _)| range.contains(at))
        .collect()
}

impl Axis {
    pub fn new(field: &Field, dim: &str, len: usize) -> Self {
        let coord = field
            .coord(dim)
            .filter(|coord| coord.values.shape() == [len])
            .and_then(|coord| Some((coord, coord.labels().ok()?)));
        let (label, labels) = match coord.filter(|(_, labels)| {
            labels.numbers().is_none_or(|all| all.iter().all(|at| at.is_finite()))
        }) {
            Some((coord, labels)) => (with_units(title(coord), coord), labels),
            None => (printable(dim), Labels::Integers((0..len as i64).collect())),
        };
        let mut centres: Vec<_> = labels
            .numbers()
            .unwrap_or_else(|| (0..len).map(|at| at as f64).collect())
            .into_iter()
            .zip(0..)
            .collect();
        centres.sort_by(|a, b| a.0.total_cmp(&b.0));
        Self { label, labels, centres }
    }

    pub fn text(&self, position: usize) -> String {
        printable(self.labels.text(position).trim_end_matches(" 00:00:00"))
    }

    /// The scale that gives each of two or more labels a cell.
    pub fn scale(&self) -> Scale {
        let (centre, last) = (|at: usize| self.centres[at].0, self.centres.len() - 1);
        let mut scale = Scale::new(
            1.5 * centre(0) - 0.5 * centre(1)..1.5 * centre(last) - 0.5 * centre(last - 1),
        );
        match self.labels {
            Labels::Times(calendar, _) => scale.ticks = dates(calendar, &scale.range),
            Labels::Text(_) => {
                scale.ticks = (0..=last)
                    .step_by(last / TICKS_MAX + 1)
                    .map(|at| (at as f64, self.text(at).chars().take(14).collect()))
                    .collect()
            }
            Labels::Integers(_) => scale.ticks.retain(|(at, _)| at.fract() == 0.0),
            Labels::Floats(..) => {}
        }
        scale
    }

    /// The room that its ticks' labels need beside a chart.
    pub fn width(&self) -> u32 {
        40 + 8 * self
            .scale()
            .ticks
            .iter()
            .map(|(_, text)| text.chars().count() as u32)
            .max()
            .unwrap_or(0)
            .max(4)
    }

    /// For each of `pixels` along the axis, the position of the nearest cell.
    pub fn cells(&self, pixels: u32) -> Vec<usize> {
        let range = self.scale().range;
        let nearest = |pixel| {
            let at = range.start
                + (range.end - range.start) * (f64::from(pixel) + 0.5) / f64::from(pixels);
            let above = self
                .centres
                .partition_point(|(centre, _)| *centre < at)
                .clamp(1, self.centres.len() - 1);
            let (low, high) = (self.centres[above - 1], self.centres[above]);
            if at - low.0 < high.0 - at { low.1 } else { high.1 }
        };
        (0..pixels).map(nearest).collect()
    }
}
