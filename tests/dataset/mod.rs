//! Datasets against xarray and libnetcdf, and cases that similar systems got wrong.

mod cases;
#[cfg(feature = "cli")]
mod command;
mod files;
mod netcdf;
mod plots;
mod xarray;

use tidemill::prelude::*;

fn row(name: &str, dim: &str, values: impl Into<Values>) -> DataArray {
    DataArray::new(name, [dim], Array::from_ndarray(values)).unwrap()
}

fn series(units: &str, times: impl Into<Values>, values: impl Into<Values>) -> DataArray {
    row("t2m", "time", values)
        .with_coord(row("time", "time", times).with_attr("units", units))
        .unwrap()
}

#[track_caller]
fn numbers(array: tidemill::Result<DataArray>) -> Vec<f64> {
    array.unwrap().compute().unwrap().values.cast().into_iter().collect()
}

#[track_caller]
fn texts(array: &DataArray, coord: &str) -> Vec<String> {
    let labels = array.coord(coord).unwrap().labels().unwrap();
    (0..labels.len()).map(|at| labels.text(at)).collect()
}

#[track_caller]
fn write(array: impl Into<Dataset>, path: impl AsRef<std::path::Path>) {
    array.into().export(path, true).unwrap();
}
