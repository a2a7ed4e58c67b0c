//! Joins the datasets of many files: along time by their coordinates, and across variables.

use std::collections::BTreeMap;
use std::path::PathBuf;

use tidemill_runtime::{Error, Result};

use super::Keep;
use crate::variable::Variable;
use crate::{Calendar, Dataset, Labels, time};

struct File<'a> {
    dataset: Dataset,
    path: &'a PathBuf,
    /// Its times, if it has any.
    times: Option<(Calendar, Vec<i64>)>,
}

/// The files that have some variable, and where each of its times is among theirs.
struct Series {
    files: Vec<usize>,
    ticks: Vec<i64>,
    /// `None` if the files' times ascend as they come.
    positions: Option<Vec<usize>>,
}

fn clash(a: &File<'_>, b: &File<'_>, why: impl std::fmt::Display) -> Error {
    Error::invalid(format_args!("cannot join {} and {}: {why}", a.path.display(), b.path.display()))
}

/// The name of the coordinate that holds a file's times: along a dimension, or else a single one.
fn time_name(dataset: &Dataset) -> Option<String> {
    let holds_times = |name: &&str| {
        dataset.coordinate(name).is_ok_and(|coord| {
            time::is_time(&coord.attrs) && (coord.is_index() || coord.dims.is_empty())
        })
    };
    dataset.time_dim().into_iter().chain(["valid_time", "time"]).find(holds_times).map(String::from)
}

impl<'a> File<'a> {
    fn new(dataset: Dataset, path: &'a PathBuf, dim: &str) -> Result<Self> {
        let mut dataset = dataset.merge_expver()?;
        let Some(name) = time_name(&dataset) else {
            return Ok(Self { dataset, path, times: None });
        };
        if name != dim {
            dataset = dataset.drop(dim).unwrap_or(dataset).rename(&name, dim)?;
        }
        if dataset.len(dim).is_err() {
            dataset = Dataset::concat([dataset], dim)?;
        }
        let times =
            dataset.labels(dim)?.ticks().map(|(calendar, ticks)| (calendar, ticks.to_vec()))?;
        Ok(Self { dataset, path, times: Some(times) })
    }

    fn ticks(&self) -> &[i64] {
        self.times.as_ref().map_or(&[], |(_, ticks)| ticks)
    }

    fn get(&self, name: &str) -> &Variable {
        self.dataset
            .everything()
            .find(|variable| variable.name == name)
            .expect("the file was listed for it")
    }
}

impl Series {
    fn new(
        all: &[File<'_>],
        mut files: Vec<usize>,
        name: &str,
        keep: Option<Keep>,
    ) -> Result<Self> {
        files.sort_by_key(|&file| all[file].ticks().iter().min());
        let ticks: Vec<i64> =
            files.iter().map(|&file| all[file].ticks()).collect::<Vec<_>>().concat();
        if ticks.is_sorted_by(|a, b| a < b) {
            return Ok(Self { files, ticks, positions: None });
        }
        let steps = files
            .iter()
            .flat_map(|&file| all[file].ticks().iter().map(move |&ticks| (ticks, file)));
        let mut steps: Vec<((i64, usize), usize)> = steps.zip(0..).collect();
        steps.sort();
        let kept = steps.chunk_by(|a, b| a.0.0 == b.0.0).map(|same| match (same, keep) {
            ([only], _) | ([only, ..], Some(Keep::First)) | ([.., only], Some(Keep::Last)) => {
                Ok((only.0.0, only.1))
            }
            _ => {
                let (a, b) = (&all[same[0].0.1], &all[same[1].0.1]);
                let time = a
                    .times
                    .as_ref()
                    .map_or(Calendar::Standard, |(calendar, _)| *calendar)
                    .time(same[0].0.0);
                Err(clash(
                    a,
                    b,
                    format_args!(
                        "both have `{name}` at {time}; say which to keep, the first or the last"
                    ),
                ))
            }
        });
        let (ticks, positions) = kept.collect::<Result<_>>()?;
        Ok(Self { files, ticks, positions: Some(positions) })
    }

    /// The file that gives one of its times.
    fn file_at(&self, all: &[File<'_>], at: usize) -> usize {
        let mut ends = self.files.iter().scan(0, |end, &file| {
            *end += all[file].ticks().len();
            Some((*end, file))
        });
        ends.find(|&(end, _)| self.positions.as_ref().map_or(at, |all| all[at]) < end)
            .map_or(self.files[0], |(_, file)| file)
    }

    fn join(&self, all: &[File<'_>], name: &str, dim: &str) -> Result<Variable> {
        let parts: Vec<(&Variable, usize)> =
            self.files.iter().map(|&file| (all[file].get(name), all[file].ticks().len())).collect();
        let joined = Variable::concat(&parts, dim).map_err(|error| {
            // The two files are looked for only now, which keeps the usual case quick.
            let culprit = (1..parts.len())
                .find(|&at| Variable::concat(&[parts[0], parts[at]], dim).is_err())
                .unwrap_or(0);
            clash(
                &all[self.files[0]],
                &all[self.files[culprit]],
                error.context(format_args!("`{name}`")),
            )
        })?;
        match &self.positions {
            None => Ok(joined),
            Some(positions) => joined.isel(dim, &positions.clone().into()),
        }
    }
}

/// Checks each file's grid against the first that has each dimension or coordinate. Returns the single values that
/// differ between files with different variables.
fn check_grids(files: &[File<'_>], dim: &str) -> Result<Vec<String>> {
    let (mut firsts, mut differing) = (BTreeMap::new(), Vec::new());
    for (at, file) in files.iter().enumerate() {
        let names = file
            .dataset
            .everything()
            .flat_map(|variable| variable.dims.iter().chain([&variable.name]));
        let mut others: Vec<usize> = names
            .map(|name| *firsts.entry(name).or_insert(at))
            .filter(|&first| first != at)
            .collect();
        others.sort_unstable();
        others.dedup();
        for other in others.into_iter().map(|other| &files[other]) {
            if let Some(((ours, _), (theirs, _))) = other
                .times
                .as_ref()
                .zip(file.times.as_ref())
                .filter(|((a, _), (b, _))| !a.agrees(*b))
            {
                return Err(clash(
                    other,
                    file,
                    format_args!("their calendars are {ours} and {theirs}"),
                ));
            }
            for name in other
                .dataset
                .align(&file.dataset, Some(dim))
                .map_err(|why| clash(other, file, format_args!("their grids differ, as {why}")))?
            {
                let is_level = |file: &File<'_>| {
                    file.get(&name).dims.is_empty()
                        && !time::is_time(&file.get(&name).attrs)
                        && !["expver", "step"].contains(&&*name)
                };
                if is_level(other)
                    && is_level(file)
                    && file
                        .dataset
                        .data_vars()
                        .any(|name| other.dataset.data_vars().any(|known| known == name))
                {
                    let how = other.get(&name).difference(file.get(&name))?.unwrap_or_default();
                    return Err(clash(
                        other,
                        file,
                        format_args!("they disagree on `{name}`: {how}"),
                    ));
                }
                differing.push(name);
            }
        }
    }
    Ok(differing)
}

pub(super) fn join(
    datasets: Vec<Dataset>,
    paths: &[PathBuf],
    keep: Option<Keep>,
) -> Result<Dataset> {
    let mut names: Vec<String> = datasets.iter().filter_map(time_name).collect();
    names.dedup();
    let dim = if let [only] = &names[..] { only } else { "time" };
    let file = |(dataset, path): (Dataset, _)| {
        File::new(dataset, path, dim)
            .map_err(|error| error.context(format_args!("cannot join {}", path.display())))
    };
    let files = datasets.into_iter().zip(paths).map(file).collect::<Result<Vec<_>>>()?;
    let first = files.first().ok_or_else(|| Error::invalid("there are no files to open"))?;
    let (differing, mut joined) = (
        check_grids(&files, dim)?,
        Dataset { attrs: first.dataset.attrs.clone(), ..Dataset::default() },
    );

    // Each name in the order it first comes, with whether it is a coordinate's, and the files that have it.
    let (mut holders, mut places): (Vec<(&str, bool, Vec<usize>)>, _) =
        (Vec::new(), BTreeMap::new());
    for (at, File { dataset, .. }) in files.iter().enumerate() {
        for (name, is_coord) in dataset
            .data_vars()
            .map(|name| (name, false))
            .chain(dataset.coords().map(|name| (name, true)))
        {
            let place = *places.entry(name).or_insert_with(|| {
                holders.push((name, is_coord, Vec::new()));
                holders.len() - 1
            });
            holders[place].2.push(at);
        }
        joined.unreadable.extend(
            dataset
                .unreadable
                .iter()
                .map(|(name, why)| (name.clone(), why.clone().context(files[at].path.display()))),
        );
    }
    joined.unreadable.sort_by(|a, b| a.0.cmp(&b.0));
    joined.unreadable.dedup_by(|a, b| a.0 == b.0);
    holders.retain(|(name, ..)| joined.unreadable.iter().all(|(other, _)| other != name));
    holders.sort_by_key(|&(_, is_coord, _)| is_coord);

    let mut axis: Option<(&str, Vec<usize>, Series)> = None;
    for (name, is_coord, holding) in holders {
        let timed: Vec<usize> = holding
            .iter()
            .copied()
            .filter(|&file| files[file].get(name).axis(dim).is_some())
            .collect();
        let variable = if timed.is_empty() {
            if let ([a, b, ..], None, false) = (&holding[..], keep, is_coord)
                && files[*a].times.is_none()
                && files[*b].times.is_none()
            {
                return Err(clash(
                    &files[*a],
                    &files[*b],
                    format_args!("both have `{name}`, and no times to put them in order by"),
                ));
            }
            (!differing.iter().any(|other| other == name)).then(|| {
                files[holding[if keep == Some(Keep::Last) { holding.len() - 1 } else { 0 }]]
                    .get(name)
                    .clone()
            })
        } else if is_coord && let Some((_, _, series)) = &axis {
            // A coordinate along time is kept if the files of the first variable all have it.
            match series.files.iter().all(|file| timed.binary_search(file).is_ok()) {
                true if name == dim => {
                    let File { dataset, times, .. } = &files[series.files[0]];
                    let calendar =
                        times.as_ref().map_or(Calendar::Standard, |(calendar, _)| *calendar);
                    Some(Variable::index(
                        dim,
                        Labels::Times(calendar, series.ticks.clone()),
                        dataset.coordinate(dim)?.attrs.clone(),
                    ))
                }
                true => Some(series.join(&files, name, dim)?),
                false => None,
            }
        } else {
            let series = if axis.as_ref().is_some_and(|(_, known, _)| *known == timed) {
                None
            } else {
                Some(Series::new(&files, timed.clone(), name, keep)?)
            };
            if let Some(((known_name, _, known), series)) = axis
                .as_ref()
                .zip(series.as_ref())
                .filter(|((.., known), series)| known.ticks != series.ticks)
            {
                let at = known.ticks.iter().zip(&series.ticks).take_while(|(a, b)| a == b).count();
                let [a, b] = [known, series].map(|series| {
                    &files[series.file_at(&files, at.min(series.ticks.len().saturating_sub(1)))]
                });
                return Err(clash(
                    a,
                    b,
                    format_args!(
                        "`{known_name}` and `{name}` have different times from step {at} on; open them apart"
                    ),
                ));
            }
            let variable = series
                .as_ref()
                .or(axis.as_ref().map(|(.., known)| known))
                .expect("one or the other")
                .join(&files, name, dim)?;
            axis = axis.or(series.map(|series| (name, timed, series)));
            Some(variable)
        };
        if is_coord { &mut joined.coords } else { &mut joined.variables }.extend(variable);
    }
    if let Some((_, _, series)) = axis
        && let gaps @ [at, ..] = &time::gaps(&series.ticks)[..]
    {
        let (labels, [a, b]) = (
            joined.labels(dim)?,
            [*at, at + 1].map(|at| files[series.file_at(&files, at)].path.display()),
        );
        let (more, [before, after]) = (
            if gaps.len() > 1 {
                format!(", and {} more later", gaps.len() - 1)
            } else {
                String::new()
            },
            [*at, at + 1].map(|at| labels.text(at)),
        );
        joined
            .warnings
            .push(format!("`{dim}` has a gap from {before} in {a} to {after} in {b}{more}"));
        tracing::warn!("{}", joined.warnings[0]);
    }
    Ok(joined)
}
