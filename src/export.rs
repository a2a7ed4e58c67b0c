//! Writes labelled data in the format that a path's ending names.

use std::path::Path;

use tidemill_dataset::{DataArray, Dataset, Field};
use tidemill_runtime::{Error, Lazy, OutputFile, Result};

use crate::Plot;

/// Labelled data that can be written in several formats.
pub trait Export {
    /// Computes it on the current runtime and writes it. The path's ending picks the format.
    ///
    /// | ending | what is written |
    /// |---|---|
    /// | `.nc`, `.zarr` | everything, in bounded memory |
    /// | `.npy` | one variable's elements, in bounded memory |
    /// | `.csv` | a column for each dimension and variable, and a row for each element; it must fit in memory |
    /// | `.png`, `.svg` | a [plot](Plot::plot) of one variable |
    ///
    /// # Errors
    /// If the ending is another, the data does not suit it, or the output exists and `overwrite` is not set.
    fn export(&self, path: impl AsRef<Path>, overwrite: bool) -> Result<()>;
}

impl Export for DataArray {
    fn export(&self, path: impl AsRef<Path>, overwrite: bool) -> Result<()> {
        Dataset::from(self).export(path, overwrite)
    }
}

impl Export for Dataset {
    fn export(&self, path: impl AsRef<Path>, overwrite: bool) -> Result<()> {
        let (path, names) = (path.as_ref(), Vec::from_iter(self.data_vars()));
        let only = || match names[..] {
            [name] => OutputFile::check(path, overwrite).and_then(|()| self.var(name)),
            _ => Err(Error::invalid(format_args!(
                "{} can hold one variable, not {names:?}",
                path.display()
            ))),
        };
        match &*path.extension().unwrap_or_default().to_string_lossy().to_lowercase() {
            "nc" => self.to_netcdf(path)?.overwrite(overwrite).compute(),
            "zarr" => self.to_zarr(path)?.overwrite(overwrite).compute(),
            "npy" => only()?.data().to_npy(path).overwrite(overwrite).compute(),
            "png" | "svg" => only()?.compute()?.plot(path),
            "csv" => write_csv(OutputFile::create(path, overwrite)?, &self.compute()?),
            _ => Err(Error::invalid(format_args!(
                "cannot write {}: it must end in .nc, .zarr, .npy, .csv, .png or .svg",
                path.display()
            ))),
        }
    }
}

/// Appends to an output.
struct Appender<'a>(&'a OutputFile, u64);

impl std::io::Write for Appender<'_> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.write_at(bytes, self.1).map_err(std::io::Error::other)?;
        self.1 += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// The text of each element of a field, by its row-major position. A missing one is empty.
fn texts(field: &Field) -> Result<Box<dyn Fn(usize) -> String + '_>> {
    macro_rules! numbers {
        ($($variant:ident)+) => {
            match &field.values {
                $(tidemill_array::Values::$variant(all) => Box::new(move |at| {
                    let text = all.as_slice().expect("results are row-major")[at].to_string();
                    if text == "NaN" { String::new() } else { text }
                }),)+
            }
        };
    }
    Ok(match field.holds_labels() {
        true => {
            let labels = field.labels()?;
            Box::new(move |at| labels.text(at))
        }
        false => numbers!(Bool U8 I8 U16 I16 U32 I32 U64 I64 F32 F64 Complex32 Complex64),
    })
}

fn write_csv(file: OutputFile, fields: &[Field]) -> Result<()> {
    let first = fields.first().ok_or_else(|| Error::invalid("there are no variables to write"))?;
    if let Some(other) = fields.iter().find(|other| other.dims != first.dims) {
        return Err(Error::invalid(format_args!(
            "`{}` and `{}` have different dimensions, so they do not make one table",
            first.name, other.name
        )));
    }
    let index = |dim: &String| {
        first.coord(dim).filter(|coord| coord.dims == [dim.as_str()]).map(texts).transpose()
    };
    let (labels, columns) = (
        first.dims.iter().map(index).collect::<Result<Vec<_>>>()?,
        fields.iter().map(texts).collect::<Result<Vec<_>>>()?,
    );
    let (mut table, mut row) =
        (csv::WriterBuilder::new().buffer_capacity(1 << 16).from_writer(Appender(&file, 0)), 0);
    table
        .write_record(first.dims.iter().chain(fields.iter().map(|field| &field.name)))
        .map_err(std::io::Error::from)?;
    tidemill_array::region::try_each_index(first.values.shape(), |index| {
        let keys = labels
            .iter()
            .zip(index)
            .map(|(labels, &at)| labels.as_ref().map_or_else(|| at.to_string(), |text| text(at)));
        row += 1;
        table
            .write_record(keys.chain(columns.iter().map(|text| text(row - 1))))
            .map_err(std::io::Error::from)
    })?;
    table.flush()?;
    drop(table);
    file.commit()
}
