//! What clients can ask, as lazy tables.

use std::ops::Bound;
use std::path::Path;

use serde::Deserialize;
use tidemill::Result;
use tidemill::prelude::*;

/// Lazy values, which hold little more than the names of their files.
pub struct Data {
    grid: Dataset,
    table: DataFrame,
}

impl Data {
    pub fn open(grid: &Path, table: &Path) -> Result<Self> {
        let grid = Dataset::open(grid)?;
        // Labels are read now, so that no request waits for them on one of the server's threads.
        for name in grid.coords() {
            let coord = grid.var(name)?;
            if coord.dims() == [name] {
                grid.labels(name)?;
            }
        }
        let table = DataFrame::read(table, CsvOptions::new())?;
        // A first query shows that the table can be read, and loads the code that no client should wait for.
        let first = table.head(1000)?;
        sql("select count(*) from t group by random() < 0.5 order by 1", [("t", &first)])?
            .compute()?;
        Ok(Self { grid, table })
    }
}

/// `/grid?var=t2m&op=mean&over=time&from=1990&to=1999`
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grid {
    var: String,
    op: Operation,
    /// Dimensions, with commas between them; by default all.
    over: Option<String>,
    from: Option<String>,
    to: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Operation {
    Mean,
    Min,
    Max,
    Median,
}

impl Grid {
    pub fn frame(&self, data: &Data) -> Result<DataFrame> {
        let mut variable = data.grid.var(&self.var)?;
        if self.from.is_some() || self.to.is_some() {
            let (from, to) =
                (self.from.as_deref().map(Into::into), self.to.as_deref().map(Into::into));
            variable = variable.sel(
                variable.time_dim()?,
                Select::Range(from, to.map_or(Bound::Unbounded, Bound::Included)),
            )?;
        }
        let over = match &self.over {
            Some(names) => names.split(',').map(String::from).collect(),
            None => variable.dims().to_vec(),
        };
        let result = match self.op {
            Operation::Mean => variable.mean(&over[..]),
            Operation::Min => variable.min(&over[..]),
            Operation::Max => variable.max(&over[..]),
            Operation::Median => variable.quantile(0.5, &over[..]),
        };
        DataFrame::from_dataset(&result?.into())
    }
}

/// `/sql?q=select count(*) from t`. The query sees that table, and no file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sql {
    q: String,
}

impl Sql {
    pub fn frame(&self, data: &Data) -> Result<DataFrame> {
        sql(&self.q, [("t", &data.table)])
    }
}
