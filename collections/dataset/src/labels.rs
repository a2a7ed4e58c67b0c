//! A coordinate's values as what they stand for, and how those of two coordinates are matched.

use std::cmp::Ordering;
use std::fmt;

use tidemill_array::{DType, Values};
use tidemill_runtime::{Error, Result};

use crate::{Attrs, Calendar, DateTime, time};

/// The values of a coordinate, in row-major order.
#[derive(Debug, Clone, PartialEq)]
pub enum Labels {
    /// Whole numbers.
    Integers(Vec<i64>),
    /// Floats. Those within the tolerance are taken as equal, so that a grid is the same in `f32` and in `f64`.
    Floats(Vec<f64>, f64),
    /// Instants, as a calendar's [ticks](Calendar::ticks).
    Times(Calendar, Vec<i64>),
    /// Strings.
    Text(Vec<String>),
}

/// One label, as a program or a command line gives it. It converts from a number, from text and from a
/// [`DateTime`]. Text is read as whatever the coordinate holds.
#[derive(Debug, Clone, PartialEq)]
pub struct Label(pub(crate) String);

macro_rules! labels_from {
    ($($T:ty),+) => {$(impl From<$T> for Label { fn from(label: $T) -> Self { Self(label.to_string()) } })+};
}

labels_from!(&str, &String, String, i32, i64, usize, f32, f64, DateTime);

impl Labels {
    pub(crate) fn decode(values: &Values, text: Option<&[String]>, attrs: &Attrs) -> Result<Self> {
        Ok(match (text, values.dtype()) {
            (Some(text), _) => Self::Text(
                values.cast::<u64>().iter().map(|&code| text[code as usize].clone()).collect(),
            ),
            _ if time::is_time(attrs) => {
                time::decode(values, attrs).map(|(calendar, ticks)| Self::Times(calendar, ticks))?
            }
            (_, dtype) if dtype.real().is_float() => {
                let floats: Vec<f64> = values.cast().into_iter().collect();
                let largest = floats
                    .iter()
                    .filter(|x| x.is_finite())
                    .fold(0.0, |largest, x| x.abs().max(largest));
                let closest = floats
                    .windows(2)
                    .map(|pair| (pair[1] - pair[0]).abs())
                    .filter(|&apart| apart > 0.0)
                    .fold(f64::MAX, f64::min);
                Self::Floats(
                    floats,
                    (largest * if dtype == DType::F32 { 2.5e-7 } else { 1e-11 })
                        .min(closest / 16.0),
                )
            }
            _ => Self::Integers(values.cast().into_iter().collect()),
        })
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        match self {
            Self::Integers(all) | Self::Times(_, all) => all.len(),
            Self::Floats(all, _) => all.len(),
            Self::Text(all) => all.len(),
        }
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// One of them, as text.
    pub fn text(&self, at: usize) -> String {
        match self {
            Self::Integers(all) => all[at].to_string(),
            Self::Floats(all, tolerance)
                if (all[at] - f64::from(all[at] as f32)).abs() <= *tolerance =>
            {
                (all[at] as f32).to_string()
            }
            Self::Floats(all, _) => all[at].to_string(),
            Self::Times(calendar, all) => calendar.time(all[at]).to_string(),
            Self::Text(all) => all[at].clone(),
        }
    }

    /// The dates and times.
    ///
    /// # Errors
    /// If they are something else.
    pub fn times(&self) -> Result<Vec<DateTime>> {
        self.ticks()
            .map(|(calendar, ticks)| ticks.iter().map(|&ticks| calendar.time(ticks)).collect())
    }

    pub(crate) fn ticks(&self) -> Result<(Calendar, &[i64])> {
        if let Self::Times(calendar, ticks) = self {
            return Ok((*calendar, ticks));
        }
        Err(Error::invalid(format_args!(
            "the labels {self} are not times; those have units such as `hours since 1900-01-01`"
        )))
    }

    /// Their places along a line, where times are ticks. Text has none.
    pub fn numbers(&self) -> Option<Vec<f64>> {
        match self {
            Self::Integers(all) | Self::Times(_, all) => {
                Some(all.iter().map(|&x| x as f64).collect())
            }
            Self::Floats(all, _) => Some(all.clone()),
            Self::Text(_) => None,
        }
    }

    pub(crate) fn tolerance(&self) -> f64 {
        if let Self::Floats(_, tolerance) = self { *tolerance } else { 0.0 }
    }

    /// The order of one of these and one of `other`, if they have one.
    pub(crate) fn compare(&self, at: usize, other: &Self, other_at: usize) -> Option<Ordering> {
        let number = |labels: &Self, at: usize| match labels {
            Self::Integers(all) => Some(all[at] as f64),
            Self::Floats(all, _) => Some(all[at]),
            _ => None,
        };
        match (self, other) {
            (Self::Integers(a), Self::Integers(b)) => Some(a[at].cmp(&b[other_at])),
            (Self::Times(ours, a), Self::Times(theirs, b)) => {
                ours.agrees(*theirs).then(|| a[at].cmp(&b[other_at]))
            }
            (Self::Text(a), Self::Text(b)) => Some(a[at].cmp(&b[other_at])),
            _ => match (number(self, at)?, number(other, other_at)?) {
                (a, b)
                    if (a - b).abs() <= self.tolerance().max(other.tolerance())
                        || (a.is_nan() && b.is_nan()) =>
                {
                    Some(Ordering::Equal)
                }
                (a, b) => a.partial_cmp(&b),
            },
        }
    }

    /// How they differ from `other`, in words.
    pub(crate) fn difference(&self, other: &Self) -> Option<String> {
        match (self, other) {
            (Self::Times(ours, _), Self::Times(theirs, _)) if !ours.agrees(*theirs) => {
                Some(format!("the calendars are {ours} and {theirs}"))
            }
            _ if self.len() != other.len() => Some(format!(
                "one has {} labels ({self}) and the other {} ({other})",
                self.len(),
                other.len()
            )),
            _ => (0..self.len())
                .find(|&at| self.compare(at, other, at) != Some(Ordering::Equal))
                .map(|at| {
                    format!(
                        "label {at} is {} in one and {} in the other",
                        self.text(at),
                        other.text(at)
                    )
                }),
        }
    }

    /// The positions of all but NaN, by ascending label and then by position.
    pub(crate) fn order(&self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.len()).collect();
        if let Self::Floats(all, _) = self {
            order.retain(|&at| !all[at].is_nan());
            order.sort_by(|&a, &b| (all[a] + 0.0).total_cmp(&(all[b] + 0.0)));
        } else {
            order.sort_by(|&a, &b| self.compare(a, self, b).expect("they are of one kind"));
        }
        order
    }

    /// The positions of each distinct label, by ascending label.
    pub(crate) fn groups(&self) -> Vec<Vec<usize>> {
        if let Self::Integers(all) | Self::Times(_, all) = self {
            let (mut groups, mut start) = (std::collections::BTreeMap::<_, Vec<_>>::new(), 0);
            for run in all.chunk_by(PartialEq::eq) {
                groups.entry(run[0]).or_default().extend(start..start + run.len());
                start += run.len();
            }
            return groups.into_values().collect();
        }
        let same = |&a: &usize, &b: &usize| {
            if let Self::Floats(all, _) = self {
                all[a] == all[b]
            } else {
                self.compare(a, self, b) == Some(Ordering::Equal)
            }
        };
        self.order().chunk_by(same).map(Vec::from).collect()
    }

    /// For each of `wanted`, its position among these.
    pub(crate) fn find(&self, wanted: &Self) -> Vec<Option<usize>> {
        let order = self.order();
        let find = |at: usize| {
            let first =
                order.partition_point(|&own| self.compare(own, wanted, at) == Some(Ordering::Less));
            order
                .get(first)
                .copied()
                .filter(|&own| self.compare(own, wanted, at) == Some(Ordering::Equal))
        };
        (0..wanted.len()).map(find).collect()
    }

    /// The least and the greatest label of this kind that `label` covers. They differ for a date that stops short.
    pub(crate) fn covered(&self, Label(text): &Label) -> Result<Self> {
        Ok(match (self, text.trim().parse::<i64>(), text.trim().parse::<f64>()) {
            (Self::Text(_), ..) => Self::Text(vec![text.clone(); 2]),
            (Self::Times(calendar, _), ..) => time::period(text, *calendar)
                .map(|period| Self::Times(*calendar, vec![period.start, period.end - 1]))?,
            (_, Ok(whole), _) => Self::Integers(vec![whole; 2]),
            (_, _, Ok(float)) if !float.is_nan() => Self::Floats(vec![float; 2], 0.0),
            _ => {
                return Err(Error::invalid(format_args!(
                    "`{text}` is not a number, as the labels {self} are"
                )));
            }
        })
    }
}

/// The first few and the last.
impl fmt::Display for Labels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (len, is_time) = (self.len(), matches!(self, Self::Times(..)));
        let text = |at: usize| {
            if is_time {
                self.text(at).trim_end_matches(" 00:00:00").into()
            } else {
                self.text(at).escape_debug().to_string()
            }
        };
        let shown = if is_time { 1 } else { 3 };
        if len <= shown + 1 {
            return f.write_str(&(0..len).map(text).collect::<Vec<_>>().join(", "));
        }
        write!(f, "{} ... {}", (0..shown).map(text).collect::<Vec<_>>().join(", "), text(len - 1))
    }
}
