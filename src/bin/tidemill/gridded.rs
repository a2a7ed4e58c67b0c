//! The commands for NetCDF files and Zarr stores.

use std::ops::Bound;
use std::path::PathBuf;

use tidemill::dataset::Keep;
use tidemill::prelude::*;
use tidemill::{Error, Result};

#[derive(clap::Args)]
pub struct Input {
    /// Files or Zarr stores, or a glob in quotes
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// A group to open instead of the root
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    group: String,
    /// Which file gives a time that several have
    #[arg(long, value_parser = ["first", "last"])]
    keep: Option<String>,
    /// Selects labels: DIM=A..B with both ends included, either of which may be left out; DIM=A; or DIM=A,B,C
    #[arg(long, value_name = "DIM=A..B", value_parser = selection)]
    sel: Vec<(String, Select)>,
}

#[derive(clap::Args)]
pub struct Reduce {
    #[command(flatten)]
    input: Input,
    /// The variable; needed if there are several
    #[arg(long, value_name = "NAME")]
    var: Option<String>,
    /// mean, sum, min, max, std, var, count, median, or a percentile such as p95; missing values are left out
    #[arg(long, value_parser = operation)]
    op: Operation,
    /// A dimension to reduce; by default all, or with groups only the one that is grouped
    #[arg(long, value_name = "NAME")]
    dim: Vec<String>,
    /// Reduces each group, such as time.month or time.season
    #[arg(long, value_name = "KEY")]
    group_by: Option<String>,
    /// Where the result goes: .nc, .zarr, .npy, .csv, .png or .svg
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Replaces the output if it exists
    #[arg(long)]
    overwrite: bool,
}

#[derive(clap::Args)]
pub struct Convert {
    #[command(flatten)]
    pub input: Input,
    /// Where it goes: .nc, .zarr, .npy, .csv, .png or .svg, or as a table .tsv, .jsonl, .parquet or .arrow
    pub out: PathBuf,
    /// A variable or a column to keep; by default all
    #[arg(long, value_name = "NAME")]
    pub var: Vec<String>,
    /// The chunks of a .zarr output, such as time=-1,lat=10, where -1 is the whole dimension
    #[arg(long, value_name = "DIM=LEN", value_delimiter = ',', value_parser = chunk)]
    chunks: Vec<(String, i32)>,
    /// Replaces the output if it exists
    #[arg(long)]
    pub overwrite: bool,
}

#[derive(Clone, Copy)]
enum Operation {
    Fold(Statistic),
    Quantile(f64),
}

fn operation(name: &str) -> Result<Operation, &'static str> {
    let percentile = name
        .strip_prefix('p')
        .and_then(|number| number.parse::<f64>().ok())
        .filter(|number| (0.0..=100.0).contains(number));
    Ok(Operation::Fold(match name {
        "mean" => Statistic::Mean,
        "sum" => Statistic::Sum,
        "min" => Statistic::Min,
        "max" => Statistic::Max,
        "std" => Statistic::Std { ddof: 0 },
        "var" => Statistic::Var { ddof: 0 },
        "count" => Statistic::Count,
        "median" => return Ok(Operation::Quantile(0.5)),
        _ => {
            return percentile.map(|number| Operation::Quantile(number / 100.0)).ok_or(
                "it is none of mean, sum, min, max, std, var, count, median and p0 to p100",
            );
        }
    }))
}

fn selection(text: &str) -> Result<(String, Select), &'static str> {
    let (name, labels) = text.split_once('=').ok_or("it is not DIM=A..B")?;
    let end = |label: &str| (!label.is_empty()).then(|| label.into());
    Ok((
        name.into(),
        match labels.split_once("..") {
            Some((first, last)) => {
                Select::Range(end(first), end(last).map_or(Bound::Unbounded, Bound::Included))
            }
            None if labels.contains(',') => Vec::from_iter(labels.split(',')).into(),
            None => labels.into(),
        },
    ))
}

fn chunk(text: &str) -> Result<(String, i32), &'static str> {
    let pair = text.split_once('=').and_then(|(dim, len)| {
        Some((dim.trim().into(), len.trim().parse().ok().filter(|&len| len == -1 || len > 0)?))
    });
    pair.ok_or("it is not DIM=LEN, with a length that is positive or -1")
}

impl Input {
    fn open(&self) -> Result<Dataset> {
        let mut options = Dataset::options().group(&self.group);
        if let Some(keep) = &self.keep {
            options = options.keep(if keep == "first" { Keep::First } else { Keep::Last });
        }
        let dataset = match &self.paths[..] {
            [pattern] => options.open(pattern),
            paths => options.open_all(paths),
        };
        self.sel
            .iter()
            .try_fold(dataset?, |dataset, (name, select)| dataset.sel(name, select.clone()))
    }

    fn open_and_warn(&self) -> Result<Dataset> {
        self.open().inspect(|dataset| {
            dataset.warnings().iter().for_each(|warning| eprintln!("warning: {warning}"))
        })
    }

    pub fn info(&self) -> Result<()> {
        crate::print(self.open()?)
    }

    /// The path or the glob, if it names a table.
    #[cfg(feature = "frame")]
    pub fn table(&self) -> Result<Option<&std::path::Path>> {
        match &self.paths[..] {
            [first, ..] if !crate::tables::is_table(first) => Ok(None),
            [only] if self.sel.is_empty() => Ok(Some(only)),
            [_] => Err(Error::invalid(
                "--sel is for datasets; select a table's rows with `tidemill sql`",
            )),
            _ => Err(Error::invalid("give the files of a table as one glob, in quotes")),
        }
    }
}

impl Reduce {
    pub fn run(&self) -> Result<()> {
        let dataset = self.input.open_and_warn()?;
        let variable = match (&self.var, &Vec::from_iter(dataset.data_vars())[..]) {
            (Some(name), _) => dataset.var(name)?,
            (None, [only]) => dataset.var(only)?,
            (None, names) => {
                return Err(Error::invalid(format_args!("choose one of {names:?} with --var")));
            }
        };
        let result = match (&self.group_by, self.op) {
            (Some(key), op) => {
                let groups = variable.group_by(key)?.pooling(&self.dim[..])?;
                match op {
                    Operation::Fold(statistic) => groups.reduce(statistic.skip_nan()),
                    Operation::Quantile(share) => groups.quantile(share),
                }
            }
            (None, op) => {
                let dims = if self.dim.is_empty() { variable.dims() } else { &self.dim };
                match op {
                    Operation::Fold(statistic) => variable.reduce(statistic.skip_nan(), dims),
                    Operation::Quantile(share) => variable.quantile(share, dims),
                }
            }
        };
        result?.export(&self.out, self.overwrite)
    }
}

impl Convert {
    pub fn run(&self) -> Result<()> {
        self.dataset()?.export(&self.out, self.overwrite)
    }

    pub fn dataset(&self) -> Result<Dataset> {
        let mut dataset = self.input.open_and_warn()?;
        self.var.iter().try_for_each(|name| dataset.var(name).map(drop))?;
        if !self.var.is_empty() {
            dataset = dataset.drop(Vec::from_iter(
                dataset.data_vars().filter(|name| self.var.iter().all(|kept| kept != name)),
            ))?;
        } else {
            dataset
                .unreadable()
                .for_each(|(name, why)| eprintln!("warning: `{name}` is left out, since {why}"));
        }
        if self.chunks.is_empty() {
            Ok(dataset)
        } else {
            dataset.chunk(self.chunks.iter().cloned())
        }
    }
}
