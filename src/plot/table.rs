//! Pictures of tables: each column of numbers is a line along another column.

use std::path::Path;

use tidemill_array::Array;
use tidemill_array::ndarray::Array2;
use tidemill_dataset::{Calendar, DataArray, Field, Labels};
use tidemill_frame::arrow::array::{ArrayRef, AsArray};
use tidemill_frame::arrow::compute::cast;
use tidemill_frame::arrow::datatypes::{Float64Type, TimestampMicrosecondType};
use tidemill_frame::{DataType, Table, TimeUnit};
use tidemill_runtime::{Error, Lazy, Result};

use super::lines::Lines;
use super::{Figure, Format, Plot, render, save};

const SERIES: &str = "column of the table";

fn floats(column: &ArrayRef) -> Result<Vec<f64>> {
    let floats = cast(column, &DataType::Float64).map_err(Error::invalid)?;
    Ok(floats.as_primitive::<Float64Type>().iter().map(|x| x.unwrap_or(f64::NAN)).collect())
}

fn labels(column: &ArrayRef) -> Result<Labels> {
    let to = |of| cast(column, &of).map_err(Error::invalid);
    Ok(match column.data_type() {
        of if of.is_numeric() && column.null_count() == 0 => Labels::Floats(floats(column)?, 0.0),
        DataType::Timestamp(..) | DataType::Date32 if column.null_count() == 0 => {
            let times = to(DataType::Timestamp(TimeUnit::Microsecond, None))?;
            Labels::Times(
                Calendar::ProlepticGregorian,
                times.as_primitive::<TimestampMicrosecondType>().values().to_vec(),
            )
        }
        _ => Labels::Text(
            to(DataType::Utf8)?
                .as_string::<i32>()
                .iter()
                .map(|text| text.unwrap_or("null").into())
                .collect(),
        ),
    })
}

/// The columns of numbers, but for the one that they are drawn `along`.
fn field(table: &Table, along: Option<&str>) -> Result<Field> {
    let drawn = table
        .schema()
        .fields()
        .iter()
        .filter(|field| field.data_type().is_numeric() && Some(&**field.name()) != along);
    let names = Vec::from_iter(drawn.map(|field| field.name().clone()));
    if names.is_empty() {
        return Err(Error::invalid("the table has no column of numbers to draw"));
    }
    let values =
        names.iter().map(|name| floats(&table.column(name)?)).collect::<Result<Vec<_>>>()?.concat();
    let values = Array::from_ndarray(
        Array2::from_shape_vec((names.len(), table.len()), values).expect("it has every value"),
    );
    let mut lines = DataArray::new(names.join(", "), [SERIES, along.unwrap_or("row")], values)?;
    if let Some(along) = along {
        lines = lines.with_coord(DataArray::from_labels(along, labels(&table.column(along)?)?))?;
    }
    lines.with_coord(DataArray::from_labels(SERIES, Labels::Text(names)))?.compute()
}

fn render_table(table: &Table, format: Format) -> Result<Vec<u8>> {
    let along = if let [first, _, ..] = &table.schema().fields()[..] {
        Some(&**first.name())
    } else {
        None
    };
    render(&Lines::of(&field(table, along)?, along.unwrap_or("row"))?, format)
}

/// A table's `plot` is its lines along its first column, and its histogram is of all its numbers.
impl Plot for Table {
    fn plot(&self, path: impl AsRef<Path>) -> Result<()> {
        save(path.as_ref(), |format| render_table(self, format))
    }

    fn figure(&self) -> Result<Figure> {
        render_table(self, Format::Png).map(Figure)
    }

    fn plot_lines(&self, along: &str, path: impl AsRef<Path>) -> Result<()> {
        field(self, Some(along))?.plot_lines(along, path)
    }

    fn plot_histogram(&self, bins: usize, path: impl AsRef<Path>) -> Result<()> {
        field(self, None)?.plot_histogram(bins, path)
    }
}
