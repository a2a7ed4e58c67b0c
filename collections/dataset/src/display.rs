//! Summaries of datasets and their variables. They read the labels of dimensions, and nothing else.

use std::fmt;

use tidemill_runtime::spill::Bytes;

use crate::variable::{Variable, sizes_text};
use crate::{Attrs, DataArray, Dataset, time};

const ATTRS_MAX: usize = 12;
const WIDTH: usize = 100;

fn clipped(line: String) -> String {
    let line = line.replace(char::is_control, " ");
    if line.chars().count() <= WIDTH {
        line
    } else {
        line.chars().take(WIDTH - 3).chain("...".chars()).collect()
    }
}

fn list(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    variables: &[Variable],
    width: usize,
) -> fmt::Result {
    if !variables.is_empty() {
        write!(f, "\n{title}:")?;
    }
    variables.iter().try_for_each(|variable| {
        let (Variable { name, dims, attrs, text, .. }, data, is_time) =
            (variable, variable.data(), time::is_time(&variable.attrs));
        let kind = if text.is_some() {
            "text".into()
        } else if is_time {
            "time".into()
        } else {
            data.dtype().to_string()
        };
        let mut line = format!(
            "  {} {name:width$}  ({}) {kind} {}",
            if variable.is_index() { '*' } else { ' ' },
            dims.join(", "),
            Bytes(data.nbytes())
        );
        if variable.is_index() || variable.known().is_some() {
            line += &variable
                .labels()
                .map_or_else(|why| format!("  {why}"), |labels| format!("  {labels}"));
        }
        line.extend(
            attrs
                .get(if is_time { "calendar" } else { "units" })
                .map(|units| format!("  [{units}]")),
        );
        write!(f, "\n{}", clipped(line))
    })
}

fn attributes(f: &mut fmt::Formatter<'_>, attrs: &Attrs) -> fmt::Result {
    match attrs.len() {
        0 => {}
        1..=ATTRS_MAX => write!(f, "\nAttributes:")?,
        count => write!(f, "\nAttributes: ({ATTRS_MAX} of {count})")?,
    }
    // What a converter from GRIB has added matters least.
    let (added, own): (Vec<_>, Vec<_>) =
        attrs.iter().partition(|(name, _)| name.starts_with("GRIB_"));
    own.into_iter()
        .chain(added)
        .take(ATTRS_MAX)
        .try_for_each(|(name, attr)| write!(f, "\n{}", clipped(format!("    {name}: {attr}"))))
}

impl Dataset {
    fn name_width(&self) -> usize {
        // An error shows in the line of its coordinate.
        let _ = Variable::load(
            self.coords.iter().filter(|coord| coord.dims.is_empty() || coord.is_index()),
        );
        self.everything().map(|variable| variable.name.chars().count()).max().unwrap_or(0)
    }
}

impl fmt::Display for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (bytes, width) = (
            Bytes(
                self.everything()
                    .map(|variable| variable.data().nbytes())
                    .fold(0, u64::saturating_add),
            ),
            self.name_width(),
        );
        write!(f, "Dataset, {bytes}\nDimensions: {}", sizes_text(self.sizes()))?;
        list(f, "Coordinates", &self.coords, width)?;
        list(f, "Data variables", &self.variables, width)?;
        attributes(f, &self.attrs)?;
        if !self.groups.is_empty() {
            write!(f, "\nGroups: {}", self.groups.join(", "))?;
        }
        self.unreadable
            .iter()
            .try_for_each(|(name, why)| write!(f, "\nNot readable: {name}, since {why}"))?;
        self.warnings.iter().try_for_each(|warning| write!(f, "\nWarning: {warning}"))
    }
}

impl fmt::Display for DataArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "DataArray `{}` {}\n{}",
            self.name(),
            sizes_text(self.variable().sizes()),
            self.data()
        )?;
        list(f, "Coordinates", &self.0.coords, self.0.name_width())?;
        attributes(f, self.attrs())
    }
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Debug for DataArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
