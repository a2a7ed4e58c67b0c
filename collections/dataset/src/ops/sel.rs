//! Selection by label.

use std::cmp::Ordering::{Equal, Greater, Less};
use std::ops::{Bound, Range, RangeFrom, RangeInclusive, RangeTo, RangeToInclusive};

use tidemill_runtime::{Error, Result};

use crate::time::{DAY, HOUR};
use crate::variable::Variable;
use crate::{Dataset, DateTime, Label, Labels, Pick, cf};

/// Three months, named by their initials.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is what its name says")]
pub enum Season {
    Djf,
    Mam,
    Jja,
    Son,
}

/// What to [select](Dataset::sel). It converts from a label, a list of them, any range of them, and a [`Season`].
#[derive(Debug, Clone, PartialEq)]
pub enum Select {
    /// One label, which takes the dimension away. A date that is coarser than the axis takes all that it covers.
    One(Label),
    /// Each of these, in this order.
    List(Vec<Label>),
    /// From one label to another, whichever way they and the axis run.
    Range(Option<Label>, Bound<Label>),
    /// The label that is nearest to this one, which takes the dimension away.
    Nearest(Label),
    /// The times in these months of any year, from 1 to 12.
    Months(Vec<u8>),
}

impl Select {
    /// [`Nearest`](Self::Nearest), from anything that converts to a label.
    pub fn nearest(label: impl Into<Label>) -> Self {
        Self::Nearest(label.into())
    }
}

macro_rules! selects_from {
    ($($T:ty),+) => {$(impl From<$T> for Select { fn from(label: $T) -> Self { Self::One(label.into()) } })+};
    ($($Range:ident |$range:ident| $start:expr, $end:expr;)+) => {$(
        impl<L: Into<Label> + Clone> From<$Range<L>> for Select {
            fn from($range: $Range<L>) -> Self {
                Self::Range($start.map(L::into), $end.map(L::into))
            }
        }
    )+};
}

selects_from!(&str, &String, String, i32, i64, usize, f32, f64, DateTime, Label);
selects_from! {
    Range |range| Some(range.start), Bound::Excluded(range.end);
    RangeInclusive |range| Some(range.start().clone()), Bound::Included(range.end().clone());
    RangeFrom |range| Some(range.start), Bound::Unbounded;
    RangeTo |range| None, Bound::Excluded(range.end);
    RangeToInclusive |range| None, Bound::Included(range.end);
}

impl<L: Into<Label>> From<Vec<L>> for Select {
    fn from(labels: Vec<L>) -> Self {
        Self::List(labels.into_iter().map(L::into).collect())
    }
}

impl<L: Into<Label>, const N: usize> From<[L; N]> for Select {
    fn from(labels: [L; N]) -> Self {
        Vec::from(labels).into()
    }
}

impl From<Season> for Select {
    fn from(season: Season) -> Self {
        Self::Months((1..=12).filter(|month| month % 12 / 3 == season as u8).collect())
    }
}

/// A coordinate to select by.
struct Axis {
    labels: Labels,
    is_circle: bool,
}

impl Axis {
    fn number(&self, label: &Label) -> Result<f64> {
        Ok(self
            .labels
            .covered(label)?
            .numbers()
            .ok_or_else(|| Error::invalid("text has no distances"))?[0])
    }

    fn distances(&self, label: &Label) -> Result<Vec<f64>> {
        let wanted = self.number(label)?;
        let distance = |x: f64| {
            if self.is_circle {
                180.0 - ((x - wanted).rem_euclid(360.0) - 180.0).abs()
            } else {
                (x - wanted).abs()
            }
        };
        Ok(self.labels.numbers().into_iter().flatten().map(distance).collect())
    }

    fn matches(&self, label: &Label, order: &[usize]) -> Result<Vec<usize>> {
        let covered = self.labels.covered(label)?;
        let start = order.partition_point(|&at| self.labels.compare(at, &covered, 0) == Some(Less));
        let end =
            order.partition_point(|&at| self.labels.compare(at, &covered, 1) != Some(Greater));
        let mut found = order[start..end].to_vec();
        if found.is_empty() && self.is_circle {
            found.extend(
                self.distances(label)?
                    .iter()
                    .position(|&distance| distance <= self.labels.tolerance().max(1e-9)),
            );
        }
        found.sort_unstable();
        if found.is_empty() {
            Err(Error::invalid(format_args!("there is no label {}", label.0)))
        } else {
            Ok(found)
        }
    }

    /// Whether a label can mean only one position.
    fn is_exact(&self, label: &Label) -> Result<bool> {
        let (Labels::Times(_, all), Labels::Times(_, ends)) =
            (&self.labels, self.labels.covered(label)?)
        else {
            return Ok(true);
        };
        Ok(ends[1] - ends[0] < HOUR
            || (ends[1] - ends[0] < DAY && all.iter().all(|ticks| (ticks - all[0]) % DAY == 0)))
    }

    fn between(&self, start: Option<&Label>, end: Bound<&Label>) -> Result<Vec<usize>> {
        let bound = |label: Option<&Label>, open: bool| {
            label.map(|label| self.labels.covered(label).map(|covered| (covered, open))).transpose()
        };
        let (mut low, mut high) = (
            bound(start, false)?,
            match end {
                Bound::Included(end) => bound(Some(end), false)?,
                Bound::Excluded(end) => bound(Some(end), true)?,
                Bound::Unbounded => None,
            },
        );
        if let Some(((a, _), (b, _))) = low.as_ref().zip(high.as_ref())
            && a.compare(0, b, 1) == Some(Greater)
        {
            std::mem::swap(&mut low, &mut high);
        }
        let holds = |at: usize, bound: &Option<(Labels, bool)>, side| {
            bound.as_ref().is_none_or(|(covered, open)| {
                let found = self.labels.compare(at, covered, usize::from((side == Less) != *open));
                found == Some(side) || (found == Some(Equal) && !open)
            })
        };
        Ok((0..self.labels.len())
            .filter(|&at| holds(at, &low, Greater) && holds(at, &high, Less))
            .collect())
    }

    /// The longitudes of a box, each with its position, if it crosses the seam or any has to go round to be in it.
    fn round_the_seam(
        &self,
        west: &Label,
        east: &Label,
        is_open: bool,
    ) -> Result<Option<Vec<(f64, usize)>>> {
        let given = (self.number(west)?, self.number(east)?);
        let (west, east) = match given {
            (west, east) if west - east > 180.0 => {
                if west > 180.0 {
                    (west - 360.0, east)
                } else {
                    (west, east + 360.0)
                }
            }
            (west, east) => (west.min(east), west.max(east)),
        };
        let (all, slack) = (self.labels.numbers().unwrap_or_default(), self.labels.tolerance());
        let inside = |x: f64| {
            x >= west - slack && if is_open { x < east - slack } else { x <= east + slack }
        };
        let turned =
            |x: f64| if inside(x) { x } else { x - 360.0 * ((x - west + slack) / 360.0).floor() };
        let mut found: Vec<(f64, usize)> =
            all.iter().map(|&x| turned(x)).zip(0..).filter(|&(x, _)| inside(x)).collect();
        found.sort_by(|a, b| a.0.total_cmp(&b.0).then((a.0 != all[a.1]).cmp(&(b.0 != all[b.1]))));
        found.dedup_by(|next, known| next.0 - known.0 <= slack && next.0 != all[next.1]);
        Ok(Some(found)
            .filter(|found| given.0 - given.1 > 180.0 || found.iter().any(|&(x, at)| x != all[at])))
    }
}

impl Dataset {
    /// Selects by the labels of a coordinate that lies along one dimension.
    ///
    /// A date covers all that it names, so `"2000"..="2009"` includes the whole of 2009. Longitudes go round:
    /// `-10..=10` and `350..=10` are the same box on any grid, and its labels then ascend across the seam.
    ///
    /// # Errors
    /// If there is no such coordinate, or nothing is selected.
    pub fn sel(&self, name: &str, select: impl Into<Select>) -> Result<Self> {
        let coord = self.row(name)?;
        let labels = coord.labels()?;
        let axis = Axis {
            is_circle: cf::is_longitude(name, &coord.attrs)
                && matches!(labels, Labels::Floats(..) | Labels::Integers(_)),
            labels,
        };
        let chosen = self.choose(coord, &axis, select.into());
        chosen.map_err(|error| {
            error.context(format_args!("cannot select by `{name}`, which has {}", axis.labels))
        })
    }

    fn choose(&self, coord: &Variable, axis: &Axis, select: Select) -> Result<Self> {
        let (dim, order) = (&coord.dims[0], || axis.labels.order());
        let positions = match select {
            Select::One(label) => match axis.matches(&label, &order())? {
                found if found.len() == 1 && axis.is_exact(&label)? => {
                    return self.isel(dim, found[0]);
                }
                found => found,
            },
            Select::List(labels) => {
                let order = order();
                labels
                    .iter()
                    .map(|label| axis.matches(label, &order))
                    .collect::<Result<Vec<_>>>()?
                    .concat()
            }
            Select::Nearest(label) => {
                let nearest = axis
                    .distances(&label)?
                    .into_iter()
                    .zip(0usize..)
                    .filter(|(distance, _)| !distance.is_nan())
                    .min_by(|a, b| a.0.total_cmp(&b.0));
                return self
                    .isel(dim, nearest.ok_or_else(|| Error::invalid("there are no labels"))?.1);
            }
            Select::Months(months) => axis
                .labels
                .times()?
                .iter()
                .enumerate()
                .filter(|(_, time)| months.contains(&time.month))
                .map(|(at, _)| at)
                .collect(),
            Select::Range(start, end) => {
                if let (true, Some(west), Bound::Included(east) | Bound::Excluded(east)) =
                    (axis.is_circle, &start, &end)
                    && let Some(found) =
                        axis.round_the_seam(west, east, matches!(end, Bound::Excluded(_)))?
                {
                    let (labels, positions): (Vec<f64>, Vec<usize>) = found.into_iter().unzip();
                    if labels.is_empty() {
                        return Err(Error::invalid("no label is selected"));
                    }
                    let mut picked = self.isel(dim, positions)?;
                    // Bounds would no longer match their labels.
                    picked.coords.retain(|other| {
                        coord
                            .attrs
                            .get("bounds")
                            .is_none_or(|bounds| bounds.text() != Some(&other.name))
                    });
                    let moved = picked
                        .coords
                        .iter_mut()
                        .find(|other| other.name == coord.name)
                        .expect("it was kept");
                    *moved = moved.with_values(if coord.data().dtype().size() == 4 {
                        labels.iter().map(|&x| x as f32).collect::<Vec<_>>().into()
                    } else {
                        labels.into()
                    });
                    return Ok(picked);
                }
                axis.between(start.as_ref(), end.as_ref())?
            }
        };
        if positions.is_empty() {
            return Err(Error::invalid("no label is selected"));
        }
        self.isel(dim, Pick::from(positions))
    }
}
