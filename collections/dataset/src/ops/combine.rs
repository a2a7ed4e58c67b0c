//! Several datasets as one.

use std::borrow::Borrow;

use tidemill_array::Array;
use tidemill_runtime::{Error, Result};

use crate::variable::Variable;
use crate::{Dataset, Labels, time};

impl Variable {
    /// The parts end to end along `dim`. Those that lack it are repeated along it, to the given lengths.
    pub(crate) fn concat(parts: &[(&Self, usize)], dim: &str) -> Result<Self> {
        let (first, _) = parts[0];
        let mut dims = parts
            .iter()
            .find(|(part, _)| part.axis(dim).is_some())
            .map_or(first, |(part, _)| part)
            .dims
            .clone();
        let axis = dims.iter().position(|known| known == dim).unwrap_or_else(|| {
            dims.insert(0, dim.into());
            0
        });
        let spread = |&(part, len): &(&Self, usize)| {
            let others = |dims: &[String]| {
                dims.iter()
                    .filter(|known| *known != dim)
                    .cloned()
                    .collect::<std::collections::BTreeSet<_>>()
            };
            if part.dims != dims && others(&part.dims) != others(&dims) {
                return Err(Error::invalid(format_args!(
                    "it has dimensions {:?} and also {:?}",
                    first.dims, part.dims
                )));
            }
            let data = part.spread_over(&dims)?;
            data.broadcast_to([&data.shape()[..axis], &[len], &data.shape()[axis + 1..]].concat())
        };
        let is_label = |part: &Self| {
            part.text.is_some()
                || time::is_time(&part.attrs)
                || (part.known().is_some() && part.dims.len() <= 1)
        };
        let joined = Array::concatenate(
            parts.iter().map(spread).collect::<Result<Vec<_>>>()?,
            axis as isize,
        )?;
        let units = |part: &Self| part.attrs.get("units").cloned();
        if !time::is_time(&first.attrs)
            && let Some((a, b)) = parts
                .iter()
                .find_map(|(part, _)| units(first).zip(units(part)).filter(|(a, b)| a != b))
        {
            return Err(Error::invalid(format_args!("it is in `{a}` and also in `{b}`")));
        }
        if !parts.iter().any(|(part, _)| is_label(part)) {
            return Ok(first.with_dims(dims, joined));
        }
        // Text and times are joined by what they stand for, since each part has its own numbers for that.
        let lay = |&(part, len): &(&Self, usize)| match part.dims.len() {
            _ if part.dims == dims => part.clone(),
            0 if len == 1 && dims.len() == 1 => part.clone(),
            _ => part.with_dims(dims.clone(), spread(&(part, len)).expect("that was done above")),
        };
        let laid: Vec<Self> = parts
            .iter()
            .map(|part| if axis == 0 { lay(part) } else { lay(part).moved_first(dim) })
            .collect();
        Self::load(&laid)?;
        let all = laid[1..]
            .iter()
            .try_fold(laid[0].labels()?, |all, part| all.followed_by(part.labels()?))?;
        let (front, narrow) = (
            if axis == 0 { dims.clone() } else { laid[0].dims.clone() },
            joined.dtype() == tidemill_array::DType::F32 && matches!(all, Labels::Floats(..)),
        );
        let mut made = Self::of_labels(
            &first.name,
            front,
            joined.moveaxis(axis as isize, 0)?.shape(),
            all,
            first.attrs.clone(),
        )?;
        if narrow {
            made = made.with_values(made.known().expect("it is in memory").cast::<f32>().into());
        }
        Ok(if axis == 0 { made } else { made.with_dims(dims.clone(), made.spread_over(&dims)?) })
    }

    fn moved_first(&self, dim: &str) -> Self {
        let mut dims = self.dims.clone();
        dims.sort_by_key(|own| own != dim);
        self.with_dims(dims.clone(), self.spread_over(&dims).expect("they are its own dimensions"))
    }
}

impl Labels {
    fn followed_by(self, more: Self) -> Result<Self> {
        Ok(match (self, more) {
            (Self::Times(ours, _), Self::Times(theirs, _)) if !ours.agrees(theirs) => {
                return Err(Error::invalid(format_args!(
                    "it has the calendars {ours} and {theirs}"
                )));
            }
            (Self::Times(calendar, mut all), Self::Times(_, more)) => {
                all.extend(more);
                Self::Times(calendar, all)
            }
            (Self::Integers(mut all), Self::Integers(more)) => {
                all.extend(more);
                Self::Integers(all)
            }
            (Self::Text(mut all), Self::Text(more)) => {
                all.extend(more);
                Self::Text(all)
            }
            (Self::Floats(mut all, _), more @ (Self::Floats(..) | Self::Integers(_))) => {
                all.extend(more.numbers().into_iter().flatten());
                Self::Floats(all, 0.0)
            }
            (all @ Self::Integers(_), more @ Self::Floats(..)) => {
                Self::Floats(all.numbers().unwrap_or_default(), 0.0).followed_by(more)?
            }
            (all, more) => {
                return Err(Error::invalid(format_args!("{all} and {more} are not of one kind")));
            }
        })
    }
}

impl Dataset {
    /// Checks that both have the same lengths and labels, except along `free`. Returns the other coordinates that differ.
    pub(crate) fn align(&self, other: &Self, free: Option<&str>) -> Result<Vec<String>> {
        let mut differing = Vec::new();
        for coord in
            other.coords.iter().filter(|coord| free.is_none_or(|dim| coord.axis(dim).is_none()))
        {
            match self
                .coordinate(&coord.name)
                .ok()
                .map(|own| own.difference(coord).map(|how| (own, how)))
                .transpose()?
            {
                Some((own, Some(how))) if !own.dims.is_empty() && !coord.dims.is_empty() => {
                    return Err(Error::invalid(format_args!(
                        "they disagree on `{}`: {how}",
                        coord.name
                    )));
                }
                Some((_, Some(_))) => differing.push(coord.name.clone()),
                _ => {}
            }
        }
        match other.sizes().into_iter().find_map(|(dim, len)| {
            Some((dim, self.len(dim).ok()?, len))
                .filter(|&(_, own, _)| own != len && Some(dim) != free)
        }) {
            Some((dim, own, len)) => Err(Error::invalid(format_args!(
                "`{dim}` has {own} positions in one and {len} in the other"
            ))),
            None => Ok(differing),
        }
    }

    /// Adds the variables and the coordinates of `other`. Single values that the two disagree on are dropped.
    pub(crate) fn absorb(&mut self, other: &Self) -> Result<()> {
        let differing = self.align(other, None)?;
        let has =
            |dataset: &Self, name: &str| dataset.everything().any(|variable| variable.name == name);
        if let Some(twice) = other.variables.iter().find(|variable| has(self, &variable.name)) {
            return Err(Error::invalid(format_args!(
                "both have `{}`; rename or drop one",
                twice.name
            )));
        }
        self.coords.retain(|coord| !(coord.dims.is_empty() && differing.contains(&coord.name)));
        let is_new = |coord: &&Variable| {
            !(has(self, &coord.name) || (coord.dims.is_empty() && differing.contains(&coord.name)))
        };
        let coords: Vec<Variable> = other.coords.iter().filter(is_new).cloned().collect();
        self.coords.extend(coords);
        self.variables.extend_from_slice(&other.variables);
        self.unreadable.extend_from_slice(&other.unreadable);
        Ok(())
    }

    /// The variables of all the datasets together, with the first's attributes.
    ///
    /// # Errors
    /// If two have a variable of one name, or their lengths or labels differ.
    pub fn merge(datasets: impl IntoIterator<Item = impl Into<Self>>) -> Result<Self> {
        let mut datasets = datasets.into_iter().map(Into::into);
        let first = datasets.next().unwrap_or_default();
        datasets.enumerate().try_fold(first, |mut all: Self, (at, next): (_, Self)| {
            all.absorb(&next)
                .map_err(|error| {
                    error.context(format_args!(
                        "cannot merge dataset {} with those before it",
                        at + 1
                    ))
                })
                .map(|()| all)
        })
    }

    /// The datasets end to end along a dimension, in the order given. If it is new it comes first, and a single
    /// value of its name in each becomes its labels. Variables that lack an existing dimension are the first's.
    ///
    /// # Errors
    /// If there are none, they have different variables or units, or they differ along another dimension.
    pub fn concat(
        datasets: impl IntoIterator<Item = impl Borrow<Self>>,
        dim: &str,
    ) -> Result<Self> {
        let parts: Vec<Self> =
            datasets.into_iter().map(|dataset| dataset.borrow().clone()).collect();
        let (first, mut varying) = (
            parts.first().ok_or_else(|| Error::invalid("there is nothing to join"))?,
            vec![dim.to_owned()],
        );
        Variable::load(
            parts
                .iter()
                .flat_map(|part| &part.coords)
                .filter(|coord| coord.dims.is_empty() || coord.is_index()),
        )?;
        for (at, part) in parts.iter().enumerate() {
            let failed = |error: Error| {
                error.context(format_args!("cannot join dataset {at} to the first along `{dim}`"))
            };
            varying.extend(first.align(part, Some(dim)).map_err(failed)?);
            let lacked = |a: &Self, b: &Self| {
                a.data_vars()
                    .chain(a.coords().filter(|name| *name == dim))
                    .find(|name| b.everything().all(|other| other.name != *name))
                    .map(String::from)
            };
            if let Some(name) = lacked(first, part).or_else(|| lacked(part, first)) {
                return Err(failed(Error::invalid(format_args!("only one of them has `{name}`"))));
            }
        }
        let (is_new, lens) = (
            parts.iter().any(|part| part.len(dim).is_err()),
            Vec::from_iter(parts.iter().map(|part| part.len(dim).unwrap_or(1))),
        );
        let join =
            |variable: &Variable, always: bool| {
                let each: Vec<_> = parts
                    .iter()
                    .zip(&lens)
                    .map(|(part, &len)| {
                        Some((part.everything().find(|other| other.name == variable.name)?, len))
                    })
                    .collect::<Option<_>>()?;
                if !always && each.iter().all(|(part, _)| part.axis(dim).is_none()) {
                    return Some(Ok(variable.clone()));
                }
                Some(Variable::concat(&each, dim).map_err(|error| {
                    error.context(format_args!("cannot join `{}`", variable.name))
                }))
            };
        Ok(Self {
            variables: first
                .variables
                .iter()
                .filter_map(|variable| join(variable, is_new))
                .collect::<Result<_>>()?,
            coords: first
                .coords
                .iter()
                .filter_map(|coord| join(coord, varying.contains(&coord.name)))
                .collect::<Result<_>>()?,
            ..first.clone()
        })
    }

    /// Merges the layers of ERA5's `expver` dimension, of which 1 is the final data and 5 the preliminary. The
    /// lowest that has a value wins. Without that dimension, nothing changes.
    ///
    /// # Errors
    /// If its labels cannot be read.
    pub fn merge_expver(&self) -> Result<Self> {
        let Ok(len @ 1..) = self.len("expver") else { return Ok(self.clone()) };
        let ordered =
            if self.row("expver").is_ok() { self.sort_by("expver")? } else { self.clone() };
        ordered.along("expver", None, |variable, axis| {
            let layer = |at: usize| variable.data().slice_axis(axis, at);
            let merged = (1..len)
                .try_fold(layer(0)?, |merged, at| merged.is_nan().r#where(layer(at)?, merged))?;
            Ok(variable.with_dims(
                variable.dims.iter().filter(|dim| *dim != "expver").cloned().collect(),
                merged,
            ))
        })
    }
}

impl From<&Dataset> for Dataset {
    fn from(dataset: &Self) -> Self {
        dataset.clone()
    }
}

impl From<&crate::DataArray> for Dataset {
    fn from(array: &crate::DataArray) -> Self {
        array.clone().into()
    }
}
