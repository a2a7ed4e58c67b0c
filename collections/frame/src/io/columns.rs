//! Matches the columns of several files by name.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, new_null_array};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion_common::ScalarValue;
use serde::{Deserialize, Serialize};
use tidemill_runtime::Error;

use super::{COLUMNS_MAX, plain_type};
use crate::exec::batch;
use crate::fault::{Res, refuse};
use crate::travel::Via;

/// How the columns of several files make one table.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[must_use]
pub struct FileOptions {
    pub(crate) aliases: Vec<(String, String)>,
    pub(crate) fill_missing: bool,
    pub(crate) source_column: Option<String>,
}

impl FileOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads the column that some files call `other` as `name`.
    pub fn alias(mut self, other: impl Into<String>, name: impl Into<String>) -> Self {
        self.aliases.push((other.into(), name.into()));
        self
    }

    /// Gives nulls for a column that a file lacks. By default a query that uses one is an error.
    pub fn fill_missing(self, fill_missing: bool) -> Self {
        Self { fill_missing, ..self }
    }

    /// Adds a column of this name, with the path of each row's file.
    pub fn source_column(self, name: impl Into<String>) -> Self {
        Self { source_column: Some(name.into()), ..self }
    }
}

pub fn fold(name: &str) -> String {
    name.trim().to_lowercase()
}

#[derive(Serialize, Deserialize)]
pub struct Columns {
    pub names: Vec<String>,
    /// For each file, where it has each column.
    pub places: Vec<Vec<Option<usize>>>,
    pub options: FileOptions,
}

impl Columns {
    pub fn new(files: &[Vec<String>], options: &FileOptions) -> Res<Self> {
        let spell = |name: &String| {
            let alias = options.aliases.iter().find(|(other, _)| fold(other) == fold(name));
            alias.map_or(name.trim(), |(_, name)| name).to_owned()
        };
        let distinct = |names: &Vec<String>| {
            let (mut taken, mut counts) = (HashSet::new(), HashMap::<String, usize>::new());
            let unique = |name: String| {
                let count = counts.entry(name.clone()).or_insert(1);
                let mut own = name.clone();
                while !taken.insert(own.clone()) {
                    *count += 1;
                    own = format!("{name}_{count}");
                }
                own
            };
            Vec::from_iter(names.iter().map(spell).map(unique))
        };
        let files = Vec::from_iter(files.iter().map(distinct));
        // Names that differ only in case are different columns once any one file has both.
        let mut exact = HashSet::new();
        for names in &files {
            let mut seen = HashSet::new();
            exact.extend(
                names.iter().map(|name| fold(name)).filter(|key| !seen.insert(key.clone())),
            );
        }
        let (mut known, mut spellings) = (HashMap::new(), Vec::<Vec<(&String, usize)>>::new());
        let mut places = Vec::new();
        for names in &files {
            let mut own = vec![None; spellings.len()];
            for (place, name) in names.iter().enumerate() {
                let key = if exact.contains(&fold(name)) { name.clone() } else { fold(name) };
                let at = *known.entry(key).or_insert(spellings.len());
                spellings.resize(spellings.len().max(at + 1), Vec::new());
                match spellings[at].iter_mut().find(|(known, _)| *known == name) {
                    Some((_, count)) => *count += 1,
                    None => spellings[at].push((name, 1)),
                }
                own.resize(spellings.len(), None);
                own[at] = Some(place);
            }
            if spellings.len() > COLUMNS_MAX {
                refuse!("the files have more than {COLUMNS_MAX} columns");
            }
            places.push(own);
        }
        places.iter_mut().for_each(|own| own.resize(spellings.len(), None));
        let commonest = |all: &Vec<(&String, usize)>| {
            all.iter().rev().max_by_key(|own| own.1).map(|own| own.0.clone())
        };
        let names: Vec<String> = spellings.iter().filter_map(commonest).collect();
        if let Some(name) = options.source_column.as_ref().filter(|name| names.contains(name)) {
            refuse!(
                "the files have a column `{name}` already; give the source column another name"
            );
        }
        Ok(Self { names, places, options: options.clone() })
    }

    pub fn find(&self, name: &str) -> Res<usize> {
        crate::api::find_name("column", name, self.names.iter().map(|name| &**name))
    }

    /// Refuses a column that some files lack.
    pub fn require<'a>(&self, column: usize, path_of: impl Fn(usize) -> Option<&'a Path>) -> Res {
        const NAMED_MAX: usize = 12;
        let lacking = self.places.iter().enumerate().filter(|(_, own)| own[column].is_none());
        let paths = Vec::from_iter(
            lacking.filter_map(|(file, _)| path_of(file)).map(|path| path.display().to_string()),
        );
        if paths.is_empty() || self.options.fill_missing {
            return Ok(());
        }
        let more =
            paths.len().checked_sub(NAMED_MAX + 1).map(|more| format!(" and {} more", more + 1));
        let message = format!(
            "the column `{}` is not in {}{}; if they call it something else give it an `alias`, or else set `fill_missing` to read it as nulls",
            self.names[column],
            paths[..paths.len().min(NAMED_MAX)].join(", "),
            more.unwrap_or_default(),
        );
        Err(Error::format(message).into())
    }
}

pub fn path_column(path: &Path, rows: usize) -> Res<ArrayRef> {
    Ok(ScalarValue::Utf8View(Some(path.to_string_lossy().into())).to_array_of_size(rows)?)
}

/// The columns of files that have types of their own, and after them some that each file has one value of.
#[derive(Serialize, Deserialize)]
pub struct Typed {
    pub columns: Columns,
    pub schema: SchemaRef,
    /// For each file.
    pub constants: Vec<Vec<Via<ScalarValue>>>,
}

impl Typed {
    pub fn new(
        files: &[(&Path, &Schema)],
        mut constants: Vec<(String, Vec<ScalarValue>)>,
        options: &FileOptions,
    ) -> Res<Self> {
        let names = files
            .iter()
            .map(|(_, schema)| schema.fields().iter().map(|field| field.name().clone()).collect());
        let columns = Columns::new(&names.collect::<Vec<_>>(), options)?;
        let mut fields = Vec::new();
        for (at, name) in columns.names.iter().enumerate() {
            let mut all = DataType::Null;
            for ((path, schema), places) in files.iter().zip(&columns.places) {
                let own = places[at]
                    .map_or(DataType::Null, |place| plain_type(schema.field(place).data_type()));
                let Some(both) = common_type(&all, &own) else {
                    return Err(Error::format(format_args!(
                        "`{name}` is {own} in {}, but {all} in the files before it",
                        path.display()
                    ))
                    .into());
                };
                all = both;
            }
            fields.push((name.clone(), all));
        }
        constants.retain(|(name, _)| !columns.names.contains(name));
        let paths = || {
            files
                .iter()
                .map(|(path, _)| ScalarValue::Utf8View(Some(path.to_string_lossy().into())))
                .collect()
        };
        constants.extend(options.source_column.iter().map(|name| (name.clone(), paths())));
        fields.extend(constants.iter().map(|(name, values)| (name.clone(), values[0].data_type())));
        let own =
            |file: usize| constants.iter().map(|(_, values)| Via(values[file].clone())).collect();
        Ok(Self {
            columns,
            schema: batch::schema_of(fields),
            constants: (0..files.len()).map(own).collect(),
        })
    }

    pub fn require<'a>(&self, columns: &[usize], path_of: impl Fn(usize) -> &'a Path) -> Res {
        let mut stored = columns.iter().filter(|&&column| column < self.columns.names.len());
        stored.try_for_each(|&column| self.columns.require(column, |file| Some(path_of(file))))
    }

    pub fn place(&self, file: usize, column: usize) -> Option<usize> {
        *self.columns.places[file].get(column)?
    }

    pub fn constant(&self, file: usize, column: usize) -> Option<&ScalarValue> {
        Some(&self.constants[file].get(column.checked_sub(self.columns.names.len())?)?.0)
    }

    /// The places of those of some columns that a file stores, in rising order.
    pub fn stored(&self, file: usize, columns: &[usize]) -> Vec<usize> {
        let mut places =
            Vec::from_iter(columns.iter().filter_map(|&column| self.place(file, column)));
        places.sort_unstable();
        places.dedup();
        places
    }

    /// Some columns, from a batch of those that the file [stores](Self::stored).
    pub fn complete(
        &self,
        file: usize,
        columns: &[usize],
        stored: &[usize],
        read: &arrow::array::RecordBatch,
    ) -> Res<Vec<ArrayRef>> {
        let column = |&column: &usize| {
            let of = self.schema.field(column).data_type();
            match (self.place(file, column), self.constant(file, column)) {
                (Some(place), _) => {
                    batch::cast(read.column(stored.binary_search(&place).expect("it was read")), of)
                }
                (_, Some(value)) => Ok(value.to_array_of_size(read.num_rows())?),
                _ => Ok(new_null_array(of, read.num_rows())),
            }
        };
        columns.iter().map(column).collect()
    }

    /// All that decides how a file gives these columns.
    pub fn of_file(&self, file: usize, columns: &[usize]) -> impl Serialize {
        let own = |&column: &usize| {
            let constant = self.constant(file, column).cloned().map(Via);
            (self.schema.field(column).data_type().clone(), self.place(file, column), constant)
        };
        Vec::from_iter(columns.iter().map(own))
    }

    pub fn project(&self, columns: &[usize]) -> Res<SchemaRef> {
        Ok(Arc::new(self.schema.project(columns)?))
    }
}

/// A type that holds the values of both, if they are of one kind.
fn common_type(a: &DataType, b: &DataType) -> Option<DataType> {
    match (a, b) {
        _ if a.equals_datatype(b) || *b == DataType::Null => Some(a.clone()),
        (DataType::Null, _) => Some(b.clone()),
        _ if a.is_numeric() && b.is_numeric() && (a.is_floating() || b.is_floating()) => {
            Some(DataType::Float64)
        }
        (DataType::Timestamp(unit, zone), DataType::Timestamp(other, other_zone)) => {
            (zone.is_some() == other_zone.is_some())
                .then(|| DataType::Timestamp(*unit.max(other), zone.clone()))
        }
        _ if (a.is_numeric() && b.is_numeric()) || (a.is_nested() && b.is_nested()) => {
            datafusion_expr::type_coercion::binary::type_union_coercion(a, b)
        }
        _ => None,
    }
}
