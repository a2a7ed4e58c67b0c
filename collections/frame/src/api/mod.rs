//! What programs use: frames, expressions and results.

mod along;
mod column;
mod combine;
mod compute;
mod convert;
mod expr;
mod frame;
mod functions;
mod group;
mod index;
mod period;
mod reshape;
mod select;
mod sql;
mod stream;
mod table;
mod write;

pub use along::Rolling;
pub use column::{Column, Scalar};
pub use combine::JoinType;
pub use expr::{Expr, Operand, SortKey, When, call, coalesce, col, lit, when};
pub use frame::DataFrame;
pub use functions::{count, max, mean, min, sum};
pub use group::GroupBy;
pub use sql::sql;
pub use stream::Stream;
pub use table::Table;
pub use write::WriteTable;

use crate::fault::{Res, refuse};

/// At most this many names are listed in a message.
const LISTED_MAX: usize = 40;

fn list(names: impl Iterator<Item = String>) -> String {
    let mut names = Vec::from_iter(names);
    let more = names.len().saturating_sub(LISTED_MAX);
    names.truncate(LISTED_MAX);
    names.extend((more > 0).then(|| format!("and {more} more")));
    names.join(", ")
}

pub(crate) fn list_columns(schema: &arrow::datatypes::Schema) -> String {
    list(
        schema
            .fields()
            .iter()
            .map(|field| format!("{}: {}", field.name().escape_debug(), field.data_type())),
    )
}

pub(crate) fn unknown<'a>(what: &str, name: &str, known: impl Iterator<Item = &'a str>) -> String {
    match list(known.map(|name| format!("`{name}`"))) {
        known if known.is_empty() => format!("there is no {what} `{name}`"),
        known => format!("there is no {what} `{name}`, only {known}"),
    }
}

/// The place of a name, or else of the only one that differs from it in nothing but case and spaces.
pub(crate) fn find_name<'a>(
    what: &str,
    name: &str,
    known: impl Iterator<Item = &'a str> + Clone,
) -> Res<usize> {
    if let Some(at) = known.clone().position(|known| known == name) {
        return Ok(at);
    }
    let folded = crate::io::fold(name);
    let mut alike = known.clone().enumerate().filter(|(_, known)| crate::io::fold(known) == folded);
    match (alike.next(), alike.next()) {
        (Some((at, _)), None) => Ok(at),
        _ => refuse!("{}", unknown(what, name, known)),
    }
}

fn find_column(schema: &arrow::datatypes::Schema, name: &str) -> Res<usize> {
    find_name("column", name, schema.fields().iter().map(|field| &**field.name()))
}
