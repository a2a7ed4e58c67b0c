//! Groups of positions: by a part of the time, by labels, by bins, or by periods.

use std::ops;
use std::sync::Arc;

use tidemill_array::{Array, Reduction, Statistic};
use tidemill_runtime::{Error, Result};

use super::reduce::shares_index;
use crate::time::{DAY, Frequency, HOUR, MINUTE};
use crate::variable::{Variable, unknown};
use crate::{Attrs, DataArray, Dataset, DimNames, Labels};

const SEASONS: [&str; 4] = ["DJF", "MAM", "JJA", "SON"];
const TIME_PARTS: [&str; 7] = ["year", "season", "month", "dayofyear", "day", "hour", "minute"];

/// A dataset or an array, cut into groups. Reducing it gives a dimension with a label for each group.
///
/// Arithmetic and comparisons with such a result pair each position with its own group's value:
///
/// ```
/// # use tidemill_array::Array;
/// # use tidemill_dataset::DataArray;
/// # use tidemill_runtime::Lazy;
/// let days = DataArray::new("time", ["time"], Array::from_ndarray(vec![0, 31, 366]))?;
/// let t2m = DataArray::new("t2m", ["time"], Array::from_ndarray(vec![270.0, 280.0, 274.0]))?
///     .with_coord(days.with_attr("units", "days since 2000-01-01"))?;
/// let months = t2m.group_by("time.month")?;
/// let anomaly = (&months - &months.mean()?)?;
/// assert_eq!(anomaly.compute()?.values, vec![-2.0, 0.0, 2.0].into());
/// # Ok::<(), tidemill_runtime::Error>(())
/// ```
#[derive(Clone)]
pub struct GroupBy<T> {
    dataset: Dataset,
    /// The dimensions whose positions, counted row-major, are grouped.
    dims: Vec<String>,
    groups: Arc<[Vec<usize>]>,
    /// Other dimensions, all of whose positions are in each group.
    pooled: Vec<String>,
    /// A label for each group.
    index: Variable,
    wrap: fn(Dataset) -> Result<T>,
}

impl Dataset {
    /// A variable, or a part of a time such as `time.month`.
    pub(crate) fn key(&self, name: &str) -> Result<Variable> {
        let split = name
            .rsplit_once('.')
            .and_then(|(time, part)| Some((self.coordinate(time).ok()?, part)));
        let Some((coord, part)) = split.filter(|_| self.coordinate(name).is_err()) else {
            return self.coordinate(name).cloned();
        };
        let (labels, which) = (
            coord.labels()?,
            TIME_PARTS
                .iter()
                .position(|known| *known == part)
                .ok_or_else(|| unknown("part of a time", part, TIME_PARTS))?,
        );
        let (calendar, ticks) = labels.ticks()?;
        // Neighbours are mostly of one day, whose date is then worked out once.
        let parts = ticks.chunk_by(|a, b| a.div_euclid(DAY) == b.div_euclid(DAY)).flat_map(|day| {
            let date = calendar.time(day[0]);
            let days = (day[0] - calendar.month_start(i64::from(date.year) * 12)) / DAY + 1;
            let (year, month) = (date.year.into(), i64::from(date.month));
            day.iter().map(move |ticks| {
                let (hour, minute) =
                    (ticks.rem_euclid(DAY) / HOUR, ticks.rem_euclid(HOUR) / MINUTE);
                [year, month % 12 / 3, month, days, date.day.into(), hour, minute][which]
            })
        });
        let mut key = Variable::of_labels(
            part,
            coord.dims.clone(),
            coord.data().shape(),
            Labels::Integers(parts.collect()),
            Attrs::new(),
        )?;
        key.text = (part == "season").then(|| SEASONS.map(String::from).into());
        Ok(key)
    }

    fn grouped<T>(
        &self,
        key: &Variable,
        groups: Vec<Vec<usize>>,
        index: Variable,
        wrap: fn(Self) -> Result<T>,
    ) -> Result<GroupBy<T>> {
        if let Some((dim, len)) = key.sizes().find(|&(dim, len)| self.len(dim).ok() != Some(len)) {
            return Err(Error::invalid(format_args!(
                "`{}` has `{dim}` of {len}, which what it groups lacks",
                key.name
            )));
        }
        if key.dims.is_empty() || (self.len(&index.name).is_ok() && !key.dims.contains(&index.name))
        {
            return Err(Error::invalid(format_args!(
                "`{}` cannot become a new dimension of groups",
                index.name
            )));
        }
        Ok(GroupBy {
            dataset: self.clone(),
            dims: key.dims.clone(),
            groups: groups.into(),
            pooled: Vec::new(),
            index,
            wrap,
        })
    }

    fn by_labels<T>(&self, key: &Variable, wrap: fn(Self) -> Result<T>) -> Result<GroupBy<T>> {
        let mut groups = key.labels()?.groups();
        if key.text.as_deref().is_some_and(|text| text == SEASONS) {
            let codes =
                key.known().expect("just read").cast::<u64>().into_iter().collect::<Vec<_>>();
            groups.sort_by_key(|group| codes[group[0]]);
        }
        let values = key.known().expect("just read");
        let row = key.with_dims(vec![key.name.clone()], key.data().ravel()).with_values(
            tidemill_array::Values::from_bytes(
                values.dtype(),
                &[key.data().size()],
                &values.bytes(),
            )?,
        );
        let index =
            row.isel(&key.name, &groups.iter().map(|group| group[0]).collect::<Vec<_>>().into())?;
        self.grouped(key, groups, index, wrap)
    }

    fn by_array<T>(&self, labels: &DataArray, wrap: fn(Self) -> Result<T>) -> Result<GroupBy<T>> {
        self.align(&labels.0, None).and_then(|_| self.by_labels(labels.variable(), wrap))
    }

    fn by_bins<T>(
        &self,
        name: &str,
        edges: &[f64],
        wrap: fn(Self) -> Result<T>,
    ) -> Result<GroupBy<T>> {
        let key =
            self.key(name).or_else(|_| self.var(name).map(|array| array.variable().clone()))?;
        let labels = key.labels()?;
        let numbers = labels
            .numbers()
            .filter(|_| edges.len() > 1 && edges.is_sorted() && labels.ticks().is_err());
        let numbers = numbers.ok_or_else(|| {
            Error::invalid("bins need numbers, and two or more edges in ascending order")
        })?;
        let mut groups = vec![Vec::new(); edges.len() - 1];
        for (at, x) in numbers.into_iter().enumerate() {
            groups
                .get_mut(
                    edges.partition_point(|edge| edge + labels.tolerance() < x).wrapping_sub(1),
                )
                .into_iter()
                .for_each(|group| group.push(at));
        }
        let centres = super::reduce::bin_centres(edges);
        self.grouped(
            &key,
            groups,
            Variable::index(&format!("{}_bins", key.name), centres, key.attrs.clone()),
            wrap,
        )
    }

    fn by_periods<T>(
        &self,
        name: &str,
        frequency: &str,
        wrap: fn(Self) -> Result<T>,
    ) -> Result<GroupBy<T>> {
        let (coord, frequency) = (self.row(name)?, Frequency::parse(frequency)?);
        let labels = coord.labels()?;
        let (calendar, ticks) = labels.ticks()?;
        let starts = ticks
            .iter()
            .min()
            .zip(ticks.iter().max())
            .map_or(Ok(Vec::new()), |(&first, &last)| frequency.starts(calendar, first, last))?;
        let mut groups = vec![Vec::new(); starts.len()];
        ticks.iter().enumerate().for_each(|(at, ticks)| {
            groups[starts.partition_point(|start| start <= ticks) - 1].push(at)
        });
        self.grouped(
            coord,
            groups,
            Variable::index(name, Labels::Times(calendar, starts), coord.attrs.clone()),
            wrap,
        )
    }
}

macro_rules! groupings {
    ($($T:ty, $inner:expr, $wrap:expr;)+) => {$( impl $T {
        /// Groups by a coordinate, or by a part of a time: `time.year`, `.season`, `.month`, `.dayofyear`,
        /// `.day`, `.hour` or `.minute`.
        ///
        /// # Errors
        /// If there is no such coordinate or part.
        pub fn group_by(&self, name: &str) -> Result<GroupBy<Self>> {
            let dataset: &Dataset = $inner(self);
            dataset.by_labels(&dataset.key(name)?, $wrap)
        }

        /// Groups by the values of an array, such as a map of regions, which is read now. Where it is missing
        /// there is no group.
        ///
        /// # Errors
        /// If its lengths or labels differ.
        pub fn group_by_labels(&self, labels: &DataArray) -> Result<GroupBy<Self>> {
            $inner(self).by_array(labels, $wrap)
        }

        /// Groups by the bin that a coordinate is in. A bin holds its upper edge and not its lower, and is
        /// labelled by its centre along `NAME_bins`.
        ///
        /// # Errors
        /// If the coordinate does not hold numbers, or the edges do not ascend.
        pub fn group_by_bins(&self, name: &str, edges: &[f64]) -> Result<GroupBy<Self>> {
            $inner(self).by_bins(name, edges, $wrap)
        }

        /// Groups times by period, each labelled by its start: a count and one of `s`, `min`, `h`, `D`, `MS`
        /// (months), `QS` (quarters) and `YS` (years). `QS-DEC` gives seasons, and `YS-OCT` years from October.
        /// A period without times gives missing values.
        ///
        /// # Errors
        /// If the coordinate does not hold times, or the frequency is another.
        pub fn resample(&self, name: &str, frequency: &str) -> Result<GroupBy<Self>> {
            $inner(self).by_periods(name, frequency, $wrap)
        }
    } )+};
}

groupings! {
    Dataset, std::convert::identity, Ok;
    DataArray, DataArray::dataset, DataArray::only;
}

impl<T> GroupBy<T> {
    /// Makes reductions take in these dimensions too, so that a group is all its positions at all places.
    ///
    /// # Errors
    /// If one does not exist.
    pub fn pooling(mut self, dims: impl Into<DimNames>) -> Result<Self> {
        self.pooled = dims
            .into()
            .of(&self.dataset)?
            .into_iter()
            .filter(|dim| !self.dims.contains(dim))
            .collect();
        Ok(self)
    }

    /// Applies `reduce` to each variable that has the grouped dimensions. It is given those joined into one axis,
    /// and the pooled ones as one axis after that.
    fn each(
        &self,
        statistic: Statistic,
        reduce: impl Fn(&Array, isize) -> Result<Array>,
        shares: Option<&[f64]>,
    ) -> Result<T> {
        let (mut result, is_gone) = (self.dataset.clone(), |dim: &String| {
            self.dims.contains(dim) || self.pooled.contains(dim)
        });
        let has_all =
            |variable: &Variable| self.dims.iter().all(|dim| variable.axis(dim).is_some());
        result.variables.retain(|variable| has_all(variable) || !variable.dims.iter().any(is_gone));
        result
            .coords
            .retain(|coord| !coord.dims.iter().any(is_gone) || coord.axis(&self.dims[0]).is_some());
        result = result.along(&self.dims[0], Some(self.index.clone()), |variable, axis| {
            let kept = |dims: &[String]| {
                dims.iter().filter(|dim| !is_gone(dim)).cloned().collect::<Vec<_>>()
            };
            let (before, after) =
                (kept(&variable.dims[..axis as usize]), kept(&variable.dims[axis as usize..]));
            let pooled: Vec<String> =
                variable.dims.iter().filter(|dim| self.pooled.contains(dim)).cloned().collect();
            let lens = |dims: &[String]| {
                dims.iter()
                    .filter_map(|dim| Some(variable.data().shape()[variable.axis(dim)?]))
                    .collect::<Vec<_>>()
            };
            let shape = [
                lens(&before),
                [&self.dims, &pooled].map(|dims| lens(dims).iter().product()).into(),
                lens(&after),
            ]
            .concat();
            let data = reduce(
                &variable
                    .spread_over(&[&before[..], &self.dims, &pooled, &after].concat())?
                    .reshape(shape)?,
                before.len() as isize,
            )?;
            let dims: Vec<String> = shares
                .map(|_| "quantile".into())
                .into_iter()
                .chain(before)
                .chain([self.index.name.clone()])
                .chain(after)
                .collect();
            Variable::new(String::new(), dims.clone(), data.clone())
                .map(|_| variable.summarised(statistic, dims, data))
        })?;
        result.coords.extend(shares.map(shares_index));
        (self.wrap)(result)
    }

    /// Quantiles along a new first axis, of an array as [`each`](Self::each) gives it.
    fn ranked(&self, data: &Array, axis: isize, shares: &[f64], skip_nan: bool) -> Result<Array> {
        if let Ok(data) = data.squeeze(axis + 1) {
            return data.quantiles_of_groups(shares, axis, &self.groups, skip_nan);
        }
        // A pooled group may be larger than memory, so each is a quantile of its own.
        let each = self.groups.iter().map(|group| {
            data.take(group.iter().copied(), axis)?.quantiles(shares, [axis, axis + 1], skip_nan)
        });
        Array::stack(each.collect::<Result<Vec<_>>>()?, axis + 1)
    }

    /// Reduces each group. One that is empty gives a missing value.
    ///
    /// # Errors
    /// As for [`Array::reduce_groups`].
    pub fn reduce(&self, reduction: impl Into<Reduction>) -> Result<T> {
        let reduction = reduction.into();
        self.each(
            reduction.statistic,
            |data, axis| data.reduce_groups_over(reduction, axis, &self.groups, axis + 1),
            None,
        )
    }

    /// Exact quantiles of each group, along a new first dimension `quantile`.
    ///
    /// # Errors
    /// If a share is not from 0 to 1.
    pub fn quantiles(&self, shares: &[f64], skip_nan: bool) -> Result<T> {
        self.each(
            Statistic::Mean,
            |data, axis| self.ranked(data, axis, shares, skip_nan),
            Some(shares),
        )
    }

    /// One of the [`quantiles`](Self::quantiles), leaving missing values out.
    ///
    /// # Errors
    /// As for those.
    pub fn quantile(&self, share: f64) -> Result<T> {
        self.each(
            Statistic::Mean,
            |data, axis| self.ranked(data, axis, &[share], true)?.squeeze(0),
            None,
        )
    }

    /// The [`quantile`](Self::quantile) at a half.
    ///
    /// # Errors
    /// If the values are complex.
    pub fn median(&self) -> Result<T> {
        self.quantile(0.5)
    }

    /// Turns an array with a value for each group, such as a climatology, into one with each position's own
    /// group's value. Positions in no group get missing values.
    ///
    /// # Errors
    /// If it lacks the groups' dimension, or one of their labels.
    pub fn spread(&self, by_group: &DataArray) -> Result<DataArray> {
        let (name, labels) = (&self.index.name, self.index.labels()?);
        let (known, shape) = (
            by_group.0.row(name)?,
            self.dims.iter().map(|dim| self.dataset.len(dim)).collect::<Result<Vec<_>>>()?,
        );
        let mut places = vec![None; shape.iter().product()];
        for (at, (group, found)) in self
            .groups
            .iter()
            .zip(known.labels()?.find(&labels))
            .enumerate()
            .filter(|(_, (group, _))| !group.is_empty())
        {
            let found = found.ok_or_else(|| {
                Error::invalid(format_args!(
                    "`{}` has nothing for {name} {}",
                    by_group.name(),
                    labels.text(at)
                ))
            })?;
            group.iter().for_each(|&position| places[position] = Some(found));
        }
        let mut spread = by_group.0.along(&known.dims[0], None, |variable, axis| {
            let taken = if places.contains(&None) {
                variable.data().take_or(places.iter().copied(), axis, f64::NAN)?
            } else {
                variable.data().take(places.iter().flatten().copied(), axis)?
            };
            let (axis, mut dims, mut lens) =
                (axis as usize, variable.dims.clone(), taken.shape().to_vec());
            dims.splice(axis..=axis, self.dims.clone());
            lens.splice(axis..=axis, shape.clone());
            Ok(Variable::new(variable.name.clone(), dims, taken.reshape(lens)?)?
                .with_attrs(variable.attrs.clone()))
        })?;
        spread.coords.extend(
            self.dataset
                .coords
                .iter()
                .filter(|coord| {
                    !coord.dims.is_empty() && coord.dims.iter().all(|dim| self.dims.contains(dim))
                })
                .cloned(),
        );
        DataArray::only(spread)
    }
}

macro_rules! against_groups {
    ([$($name:ident)+] [$($Trait:ident $method:ident),+]) => {
        impl GroupBy<DataArray> {$(
            #[doc = concat!("[`DataArray::", stringify!($name), "`] against each position's own group's value.")]
            ///
            /// # Errors
            /// As for [`spread`](Self::spread).
            pub fn $name(&self, by_group: &DataArray) -> Result<DataArray> {
                DataArray(self.dataset.clone()).$name(self.spread(by_group)?)
            }
        )+}

        $(impl<D: std::borrow::Borrow<DataArray>> ops::$Trait<D> for &GroupBy<DataArray> {
            type Output = Result<DataArray>;

            fn $method(self, by_group: D) -> Result<DataArray> {
                ops::$Trait::$method(DataArray(self.dataset.clone()), self.spread(by_group.borrow())?)
            }
        }

        impl<D: std::borrow::Borrow<DataArray>> ops::$Trait<D> for GroupBy<DataArray> {
            type Output = Result<DataArray>;

            fn $method(self, by_group: D) -> Result<DataArray> {
                ops::$Trait::$method(&self, by_group)
            }
        })+
    };
}

against_groups!([less less_equal greater greater_equal] [Add add, Sub sub, Mul mul, Div div]);

impl<T> std::fmt::Debug for GroupBy<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "GroupBy({} groups by `{}`)", self.groups.len(), self.index.name)
    }
}
