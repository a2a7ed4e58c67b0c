//! Opens one file or many, and decodes what they hold.

mod join;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tidemill_array::Chunk;
use tidemill_runtime::{Error, InputFile, Result, Runtime};

use crate::variable::Variable;
use crate::{Attr, Dataset, cf, netcdf, time, zarr};

/// Each has a few files open.
const THREADS_MAX: usize = 16;

/// Which file gives a time that several have, by the order of their paths.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is what its name says")]
pub enum Keep {
    First,
    Last,
}

type Preprocess = dyn Fn(Dataset, &Path) -> Result<Dataset> + Send + Sync;

/// How to open a dataset; see [`Dataset::options`].
#[derive(Clone, Default)]
#[must_use]
pub struct OpenOptions {
    group: String,
    chunks: Vec<(String, Chunk)>,
    keep: Option<Keep>,
    preprocess: Option<Arc<Preprocess>>,
}

impl OpenOptions {
    /// Opens a group, such as `forecast/surface`, instead of the root.
    pub fn group(self, path: &str) -> Self {
        Self { group: path.trim_matches('/').into(), ..self }
    }

    /// Fixes chunks, as [`Dataset::chunk`] does.
    pub fn chunks<S: Into<String>, C: Into<Chunk>>(
        self,
        chunks: impl IntoIterator<Item = (S, C)>,
    ) -> Self {
        Self {
            chunks: chunks.into_iter().map(|(dim, chunk)| (dim.into(), chunk.into())).collect(),
            ..self
        }
    }

    /// Allows files to share times, which is otherwise an error.
    pub fn keep(self, keep: Keep) -> Self {
        Self { keep: Some(keep), ..self }
    }

    /// Changes each file's dataset, given with its path, before they are joined.
    pub fn preprocess(
        self,
        change: impl Fn(Dataset, &Path) -> Result<Dataset> + Send + Sync + 'static,
    ) -> Self {
        Self { preprocess: Some(Arc::new(change)), ..self }
    }

    /// Opens what is at a path, or all that matches a glob.
    ///
    /// # Errors
    /// As for [`Dataset::open`].
    pub fn open(&self, pattern: impl AsRef<Path>) -> Result<Dataset> {
        self.open_all(InputFile::matching(pattern.as_ref(), |path, is_dir| {
            !is_dir || tidemill_array::zarr::Node::open(path).is_ok()
        })?)
    }

    /// Opens these files or stores as one dataset.
    ///
    /// # Errors
    /// As for [`Dataset::open`].
    pub fn open_all(&self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Dataset> {
        let paths: Vec<PathBuf> = paths.into_iter().map(|path| path.as_ref().into()).collect();
        let mut files = in_parallel(&paths, |path| {
            Ok(if tidemill_array::zarr::Node::is_folder(path) {
                zarr::open(path, &self.group)?
            } else {
                netcdf::open(path, &self.group)?
            }
            .decoded())
        })?;
        let dataset = if let ([_], None) = (&files[..], &self.preprocess) {
            files.remove(0)
        } else {
            Runtime::current_or_new()?.scope(|| {
                Variable::load(
                    files
                        .iter()
                        .flat_map(|file| &file.coords)
                        .filter(|coord| coord.is_index() || coord.dims.is_empty()),
                )?;
                let prepare = |(file, path): (Dataset, &PathBuf)| match &self.preprocess {
                    Some(change) => change(file, path).map_err(|error| {
                        error.context(format_args!("cannot preprocess {}", path.display()))
                    }),
                    None => Ok(file),
                };
                join::join(
                    files.into_iter().zip(&paths).map(prepare).collect::<Result<_>>()?,
                    &paths,
                    self.keep,
                )
            })?
        };
        if self.chunks.is_empty() {
            Ok(dataset)
        } else {
            dataset.chunk(self.chunks.iter().cloned())
        }
    }
}

/// The results in order, or the error of the first path that has one.
fn in_parallel(
    paths: &[PathBuf],
    open: impl Fn(&Path) -> Result<Dataset> + Sync,
) -> Result<Vec<Dataset>> {
    let (next, threads) = (
        AtomicUsize::new(0),
        if paths.len() > 1 {
            std::thread::available_parallelism().map_or(1, usize::from)
        } else {
            1
        },
    );
    let work = || {
        Vec::from_iter(std::iter::from_fn(|| {
            let at = next.fetch_add(1, Relaxed);
            paths.get(at).map(|path| (at, open(path)))
        }))
    };
    let mut all = std::thread::scope(|scope| {
        let helpers: Vec<_> = (1..threads.min(THREADS_MAX).min(paths.len()))
            .filter_map(|_| std::thread::Builder::new().spawn_scoped(scope, work).ok())
            .collect();
        let mut all = work();
        for helper in helpers {
            all.extend(
                helper.join().map_err(|_| Error::format("a file's metadata makes no sense"))?,
            );
        }
        Ok::<_, Error>(all)
    })?;
    all.sort_by_key(|(at, _)| *at);
    all.into_iter().map(|(_, opened)| opened).collect()
}

impl Dataset {
    /// Opens a NetCDF file, a Zarr store, or all that match a glob. Packed numbers are unpacked, and missing ones
    /// become NaN.
    ///
    /// Of one file only the metadata is read. Of several the coordinates are read too: they are put in the order of
    /// their times, whatever their names, and files with different variables are merged. A gap in regular times is
    /// logged, and is among the [`warnings`](Self::warnings).
    ///
    /// # Errors
    /// If a file is missing, damaged or of another format; or if two differ in their grids or share a time.
    pub fn open(pattern: impl AsRef<Path>) -> Result<Self> {
        Self::options().open(pattern)
    }

    /// Settings to open a dataset with.
    pub fn options() -> OpenOptions {
        OpenOptions::default()
    }

    /// Decodes the variables as they were stored, and finds the coordinates among them.
    fn decoded(mut self) -> Self {
        let mut lists: Vec<Attr> = self
            .variables
            .iter_mut()
            .filter_map(|variable| variable.attrs.remove("coordinates"))
            .chain(self.attrs.remove("coordinates"))
            .collect();
        for at in 0..self.variables.len() {
            let attrs = self.variables[at].attrs.clone();
            lists.extend(
                attrs
                    .get("grid_mapping")
                    .filter(|names| names.text().is_some_and(|name| !name.contains(':')))
                    .cloned(),
            );
            let Some(bounds) = attrs.get("bounds") else { continue };
            lists.push(bounds.clone());
            // The bounds of times are in those times' units.
            if let Some(bounds) = self
                .variables
                .iter_mut()
                .find(|variable| bounds.text() == Some(&variable.name) && time::is_time(&attrs))
            {
                for (key, attr) in
                    attrs.iter().filter(|(key, _)| ["units", "calendar"].contains(&key.as_str()))
                {
                    bounds.attrs.entry(key.clone()).or_insert_with(|| attr.clone());
                }
            }
        }
        let auxiliary: Vec<&str> =
            lists.iter().filter_map(Attr::text).flat_map(str::split_whitespace).collect();
        for mut variable in std::mem::take(&mut self.variables) {
            let is_index = variable.is_index();
            if variable.text.is_none() {
                match cf::decode(variable.data().clone(), &mut variable.attrs, is_index) {
                    Ok(data) => variable = variable.with_data(data),
                    Err(error) => {
                        self.unreadable.push((variable.name, error));
                        continue;
                    }
                }
            }
            if is_index || auxiliary.contains(&&*variable.name) {
                &mut self.coords
            } else {
                &mut self.variables
            }
            .push(variable);
        }
        self
    }

    /// The variables as they are written: coordinates first, with the attributes that tie them together.
    pub(crate) fn encoded(&self) -> Result<Vec<Variable>> {
        let mut all = self
            .coords
            .iter()
            .chain(&self.variables)
            .map(Variable::encoded)
            .collect::<Result<Vec<_>>>()?;
        for (at, variable) in all.iter_mut().enumerate() {
            variable.attrs.retain(|key, attr| {
                !["bounds", "grid_mapping"].contains(&key.as_str())
                    || self.coords().any(|name| attr.text() == Some(name))
            });
            let is_mapping = |name: &str| {
                variable
                    .attrs
                    .get("grid_mapping")
                    .is_some_and(|mapping| mapping.text() == Some(name))
            };
            let labels = |coord: &&Variable| {
                !coord.is_index()
                    && !is_mapping(&coord.name)
                    && coord.dims.iter().all(|dim| variable.dims.contains(dim))
            };
            let auxiliary: Vec<&str> =
                self.coords.iter().filter(labels).map(|coord| &*coord.name).collect();
            variable.attrs.extend(
                (at >= self.coords.len() && !auxiliary.is_empty())
                    .then(|| ("coordinates".into(), auxiliary.join(" ").into())),
            );
        }
        Ok(all)
    }
}
