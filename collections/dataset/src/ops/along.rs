//! Operations between neighbours along a dimension: windows, differences, interpolation and trends.

use tidemill_array::{Array, Boundary, DType, Reduction, Statistic};
use tidemill_runtime::{Error, Result};

use crate::time::DAY;
use crate::variable::Variable;
use crate::{DataArray, Dataset, Label, Labels};

/// A window that slides along a dimension. By default it ends at each position, and gives a missing value unless it
/// is full.
#[derive(Debug, Clone)]
pub struct Rolling<T> {
    dataset: Dataset,
    dim: String,
    window: usize,
    centred: bool,
    min_periods: usize,
    wrap: fn(Dataset) -> Result<T>,
}

/// The straight line that fits best, by least squares.
#[derive(Debug, Clone)]
pub struct Trend {
    /// Its rise in a year along a time, and else in one unit of the coordinate.
    pub slope: DataArray,
    /// Its value at the first label.
    pub intercept: DataArray,
}

impl<T> Rolling<T> {
    /// Centres the window. One of even length reaches further back than forward.
    #[must_use]
    pub fn centred(self) -> Self {
        Self { centred: true, ..self }
    }

    /// Says how many values a window needs.
    #[must_use]
    pub fn min_periods(self, min_periods: usize) -> Self {
        Self { min_periods, ..self }
    }

    /// Reduces each window, leaving missing values out.
    ///
    /// # Errors
    /// If there is no such dimension or the window is empty, and as for [`Array::rolling`].
    pub fn reduce(&self, statistic: Statistic) -> Result<T> {
        let others = self
            .window
            .checked_sub(1)
            .ok_or_else(|| Error::invalid("a window needs a length of one or more"))?;
        let after = if self.centred { others / 2 } else { 0 };
        let slid = self.dataset.in_place(&self.dim, |variable, axis| {
            Ok(variable.summarised(
                statistic,
                variable.dims.clone(),
                variable.data().rolling(
                    statistic,
                    axis,
                    (others - after, after),
                    self.min_periods,
                )?,
            ))
        });
        (self.wrap)(slid?)
    }
}

impl Dataset {
    /// Like [`along`](Self::along), where the dimension keeps its coordinates.
    fn in_place(
        &self,
        dim: &str,
        change: impl Fn(&Variable, isize) -> Result<Variable>,
    ) -> Result<Self> {
        Ok(Self { coords: self.coords.clone(), ..self.along(dim, None, change)? })
    }

    /// A window of so many positions along a dimension.
    pub fn rolling(&self, dim: &str, window: usize) -> Rolling<Self> {
        Rolling {
            dataset: self.clone(),
            dim: dim.into(),
            window,
            centred: false,
            min_periods: window,
            wrap: Ok,
        }
    }

    /// Reduces windows of so many positions along some dimensions to one, whose label is the mean of theirs.
    /// Positions that do not fill a last window are left out if `trim` is set.
    ///
    /// # Errors
    /// If a dimension does not exist, and as for [`Array::coarsen`].
    pub fn coarsen(
        &self,
        reduction: impl Into<Reduction>,
        windows: &[(&str, usize)],
        trim: bool,
    ) -> Result<Self> {
        let reduction = reduction.into();
        windows.iter().try_for_each(|(dim, _)| self.len(dim).map(drop))?;
        let each = |variable: &Variable, is_coord: bool| {
            let window: Vec<usize> = variable
                .dims
                .iter()
                .map(|dim| {
                    windows.iter().find(|(known, _)| known == dim).map_or(1, |&(_, len)| len)
                })
                .collect();
            if windows.iter().all(|(dim, _)| variable.axis(dim).is_none()) {
                return Some(Ok(variable.clone()));
            }
            let is_bounds = self.coords.iter().any(|coord| {
                coord
                    .attrs
                    .get("bounds")
                    .is_some_and(|bounds| bounds.text() == Some(&variable.name))
            });
            (variable.text.is_none() && !is_bounds).then(|| match is_coord {
                true => variable.encoded()?.mean_label(&window, trim),
                false => Ok(variable.summarised(
                    reduction.statistic,
                    variable.dims.clone(),
                    variable.data().coarsen(reduction, &window, trim)?,
                )),
            })
        };
        let all = |variables: &[Variable], is_coord| {
            variables.iter().filter_map(|variable| each(variable, is_coord)).collect::<Result<_>>()
        };
        Ok(Self {
            variables: all(&self.variables, false)?,
            coords: all(&self.coords, true)?,
            ..self.clone()
        })
    }

    /// Each value less the one before it, under the later one's label.
    ///
    /// # Errors
    /// If there is no such dimension.
    pub fn diff(&self, dim: &str) -> Result<Self> {
        let differences = self.along(dim, None, |variable, axis| {
            Ok(variable.with_data(variable.data().diff(1, axis)?))
        })?;
        Ok(Self { coords: self.isel(dim, 1..)?.coords, ..differences })
    }

    /// The running sum, in which missing values count as 0.
    ///
    /// # Errors
    /// If there is no such dimension.
    pub fn cumsum(&self, dim: &str) -> Result<Self> {
        self.in_place(
            dim,
            |variable, axis| Ok(variable.with_data(variable.data().nancumsum(axis)?)),
        )
    }

    /// Moves the values so many positions on, or back, under labels that stay. What is left open is missing.
    ///
    /// # Errors
    /// If there is no such dimension.
    pub fn shift(&self, dim: &str, by: isize) -> Result<Self> {
        let len = self.len(dim)?;
        let open = by.unsigned_abs().min(len);
        let (kept, widths) =
            if by < 0 { (open..len, (0, open)) } else { (0..len - open, (open, 0)) };
        self.in_place(dim, |variable, axis| {
            Ok(variable.with_data(variable.data().slice_axis(axis, kept.clone())?.pad_axis(
                axis,
                widths,
                Boundary::Constant(f64::NAN),
            )?))
        })
    }

    /// Interpolates linearly to new labels of a coordinate. Outside the old ones, values are missing.
    ///
    /// # Errors
    /// If the coordinate holds text or has a label twice.
    pub fn interp<L: Into<Label>>(
        &self,
        name: &str,
        labels: impl IntoIterator<Item = L>,
    ) -> Result<Self> {
        let (coord, old) = self.row(name).and_then(|coord| Ok((coord, coord.labels()?)))?;
        let each = labels
            .into_iter()
            .map(|label| old.covered(&label.into()))
            .collect::<Result<Vec<_>>>()?;
        let new = match old {
            Labels::Times(calendar, _) => Labels::Times(
                calendar,
                each.iter().filter_map(|label| Some(label.ticks().ok()?.1[0])).collect(),
            ),
            _ => Labels::Floats(
                each.iter().filter_map(|label| Some(label.numbers()?[0])).collect(),
                0.0,
            ),
        };
        self.interpolate(coord, Variable::index(name, new, coord.attrs.clone()))
    }

    /// Like [`interp`](Self::interp), to the labels that another array has for the coordinate.
    ///
    /// # Errors
    /// As for that.
    pub fn interp_like(&self, name: &str, other: &DataArray) -> Result<Self> {
        self.interpolate(self.row(name)?, other.0.row(name)?.clone())
    }

    fn interpolate(&self, coord: &Variable, mut index: Variable) -> Result<Self> {
        let (old, new, dim) = (coord.labels()?, index.labels()?, &coord.dims[0]);
        let (order, comparable) =
            (old.order(), old.is_empty() || new.is_empty() || old.compare(0, &new, 0).is_some());
        let numbers = old
            .numbers()
            .zip(new.numbers())
            .filter(|_| comparable && old.groups().len() == order.len());
        let (places, wanted) = numbers.ok_or_else(|| {
            Error::invalid(format_args!(
                "`{}` needs distinct numbers or times, of one kind with the new labels",
                coord.name
            ))
        })?;
        let (mut lows, mut highs, mut weights) = (Vec::new(), Vec::new(), Vec::new());
        for (x, exact) in wanted.into_iter().zip(old.find(&new)) {
            let above = order.partition_point(|&at| places[at] < x);
            let pair = exact
                .map(|at| (at, at))
                .or_else(|| Some((*order.get(above.checked_sub(1)?)?, *order.get(above)?)));
            lows.push(pair.map(|pair| pair.0));
            highs.push(pair.map(|pair| pair.1));
            weights.push(
                pair.filter(|(low, high)| low != high)
                    .map_or(0.0, |(low, high)| (x - places[low]) / (places[high] - places[low])),
            );
        }
        index.dims = coord.dims.clone();
        let weights =
            Variable::new(String::new(), coord.dims.clone(), Array::from_ndarray(weights))?;
        self.along(dim, Some(index), |variable, axis| {
            let data = variable.data().astype(variable.data().dtype().float_result());
            let (low, high) = (
                data.take_or(lows.iter().copied(), axis, f64::NAN)?,
                data.take_or(highs.iter().copied(), axis, f64::NAN)?,
            );
            let weights = weights.spread_over(&variable.dims)?.astype(data.dtype());
            Ok(variable
                .with_data(weights.equal(0)?.r#where(&low, ((high - &low) * &weights + &low)?)?))
        })
    }
}

impl Variable {
    fn mean_label(&self, window: &[usize], trim: bool) -> Result<Self> {
        let is_time = crate::time::is_time(&self.attrs);
        Ok(self.with_data(
            if is_time { self.cached().astype(DType::F64) } else { self.cached().clone() }
                .coarsen(Statistic::Mean, window, trim)?,
        ))
    }

    /// With times in units that count evenly, and that other programs decode.
    pub(crate) fn encoded(&self) -> Result<Self> {
        if !crate::time::needs_encoding(&self.attrs) {
            return Ok(self.clone());
        }
        Self::of_labels(
            &self.name,
            self.dims.clone(),
            self.data().shape(),
            self.labels()?,
            self.attrs.clone(),
        )
    }
}

impl DataArray {
    /// As [`Dataset::rolling`].
    pub fn rolling(&self, dim: &str, window: usize) -> Rolling<Self> {
        let Rolling { dataset, dim, window, centred, min_periods, .. } =
            self.0.rolling(dim, window);
        Rolling { dataset, dim, window, centred, min_periods, wrap: Self::only }
    }

    /// The linear trend along a coordinate, in one pass, leaving missing values out. It is missing where fewer
    /// than two remain.
    ///
    /// # Errors
    /// If the coordinate holds text.
    pub fn trend(&self, name: &str) -> Result<Trend> {
        let (coord, labels) = self.0.row(name).and_then(|coord| Ok((coord, coord.labels()?)))?;
        let places =
            labels.numbers().ok_or_else(|| Error::invalid(format_args!("`{name}` holds text")))?;
        let unit = labels.ticks().map_or(1.0, |(calendar, _)| calendar.year_days() * DAY as f64);
        // Distances are from the middle, so that their sums do not cancel.
        let middle = places.iter().sum::<f64>() / places.len() as f64;
        let t = Array::from_ndarray(places.iter().map(|x| (x - middle) / unit).collect::<Vec<_>>());
        let t = Variable::new(String::new(), coord.dims.clone(), t)?.spread_over(self.dims())?;
        let [zero, one] = [0.0, 1.0].map(|value| Array::full([], value).expect("one element"));
        let terms = [[&zero, &one], [&zero, &t], [&zero, &t.square()], [&one, &zero], [&t, &zero]]
            .map(|pair| pair.map(Array::clone));
        let sums = self.data().weighted_sums(
            &terms,
            self.variable().axis(&coord.dims[0]).expect("a coordinate lies along its array"),
        )?;
        let [n, t, tt, y, ty] =
            [0, 1, 2, 3, 4].map(|at| sums.slice_axis(0, at).expect("there are five"));
        let slope =
            n.less(2)?.r#where(f64::NAN, (((&n * ty)? - &t * &y)? / ((&n * tt)? - &t * &t)?)?)?;
        let intercept =
            ((y - &slope * t)? / n + &slope * ((places.first().unwrap_or(&0.0) - middle) / unit))?;
        let frame = self.count(&coord.dims[0])?;
        let [slope, intercept] = [slope, intercept]
            .map(|data| frame.with_data(data.astype(self.dtype().float_result())));
        let (mut slope, mut intercept) = (slope?, intercept?);
        if let Some(units) = self.attrs().get("units") {
            let per = if labels.ticks().is_ok() {
                "year".into()
            } else {
                coord.attrs.get("units").map_or(name.into(), ToString::to_string)
            };
            (slope, intercept) = (
                slope.with_attr("units", format!("{units} per {per}")),
                intercept.with_attr("units", units.clone()),
            );
        }
        Ok(Trend { slope, intercept })
    }
}
