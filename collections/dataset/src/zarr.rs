//! Datasets in Zarr groups, by xarray's conventions.

use std::path::Path;

use base64::Engine;
use serde_json::{Value, json};
use tidemill_array::zarr::{
    Attributes, Compression, Entry, Node, Options, Version, append_to_group, save_group,
};
use tidemill_array::{Array, Chunk, Save, Scalar};
use tidemill_runtime::{Error, Result};

use crate::variable::Variable;
use crate::{Attr, Attrs, Dataset, Labels, time};

const PACKING: [&str; 3] = ["scale_factor", "add_offset", "_Unsigned"];

fn attr(value: &Value) -> Attr {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let float = |item: &Value| {
        item.as_f64().or_else(|| {
            item.as_str()
                .filter(|text| ["NaN", "Infinity", "-Infinity"].contains(text))?
                .parse()
                .ok()
        })
    };
    let integers = items.iter().map(Value::as_i64).collect::<Option<Vec<_>>>().map(Attr::from);
    let texts = || {
        items
            .iter()
            .map(Value::as_str)
            .collect::<Option<Vec<_>>>()
            .map(|texts| texts.join("\n").into())
    };
    integers
        .or_else(|| items.iter().map(float).collect::<Option<Vec<_>>>().map(Attr::from))
        .or_else(texts)
        .unwrap_or_else(|| value.to_string().into())
}

fn attributes(attrs: &Attrs) -> Attributes {
    let number = |scalar: Scalar| match scalar {
        Scalar::Int(whole) => {
            i64::try_from(whole).map_or(json!(whole as u64), |whole| json!(whole))
        }
        Scalar::Float(x) if x.is_finite() => json!(x),
        Scalar::Float(x) => json!(x.to_string().replace("inf", "Infinity")),
        _ => Value::Null,
    };
    let value = |attr: &Attr| match (attr.text(), attr.scalars()) {
        (Some(text), _) => json!(text),
        (_, one) if one.len() == 1 => number(one[0]),
        (_, all) => all.into_iter().map(number).collect(),
    };
    attrs.iter().map(|(name, attr)| (name.clone(), value(attr))).collect()
}

fn variable(name: &str, node: &Node) -> Result<Variable> {
    let (metadata, mut attrs): (_, Attrs) = (
        node.metadata(),
        node.attributes().iter().map(|(name, value)| (name.clone(), attr(value))).collect(),
    );
    attrs.remove("_ARRAY_DIMENSIONS");
    let named = node.attributes().get("_ARRAY_DIMENSIONS").unwrap_or(&metadata["dimension_names"]);
    let dim = |axis: usize| {
        named[axis].as_str().map_or_else(|| format!("{name}_dim_{axis}"), String::from)
    };
    if let Some((shape, strings)) = node.text()? {
        return Variable::of_labels(
            name,
            (0..shape.len()).map(dim).collect(),
            &shape,
            Labels::Text(strings),
            attrs,
        );
    }
    let data = node.array()?;
    if node.version() == Version::V2
        && !metadata["fill_value"].is_null()
        && data.dtype().kind() != 'b'
    {
        attrs.insert("_FillValue".into(), attr(&metadata["fill_value"]));
    }
    // In version 3, xarray writes a float's bytes in base 64.
    let bytes = attrs
        .get("_FillValue")
        .and_then(Attr::text)
        .and_then(|text| base64::prelude::BASE64_STANDARD.decode(text).ok());
    attrs.extend(
        bytes
            .and_then(|bytes| bytes.try_into().ok())
            .map(|bytes| ("_FillValue".into(), f64::from_le_bytes(bytes).into())),
    );
    let unit =
        metadata["dtype"].as_str().and_then(|code| code.split_once("M8[")?.1.strip_suffix(']'));
    let unit = unit.or(metadata["data_type"]["configuration"]["unit"]
        .as_str()
        .filter(|_| metadata["data_type"]["name"] == "numpy.datetime64"));
    if let Some(unit) = unit {
        let unit = match unit {
            "m" => "minutes",
            "M" => "months",
            "Y" => "years",
            other => other,
        };
        attrs.extend([
            ("units".into(), format!("{unit} since 1970-01-01").into()),
            ("calendar".into(), "proleptic_gregorian".into()),
        ]);
        attrs.remove("_FillValue");
    }
    Ok(Variable::new(name.into(), (0..data.ndim()).map(dim).collect(), data)?.with_attrs(attrs))
}

/// A group as it is stored. A lone array is a group of one.
pub(crate) fn open(path: &Path, group: &str) -> Result<Dataset> {
    let path = if group.is_empty() { path.into() } else { path.join(group) };
    let (top, mut dataset) = (Node::open(&path)?, Dataset::default());
    if top.is_array() {
        dataset
            .variables
            .push(variable(&path.file_stem().unwrap_or_default().to_string_lossy(), &top)?);
        return Ok(dataset);
    }
    dataset.attrs =
        top.attributes().iter().map(|(name, value)| (name.clone(), attr(value))).collect();
    for name in top.members()? {
        let found = Node::open(path.join(&name))
            .and_then(|node| node.is_array().then(|| variable(&name, &node)).transpose());
        let clash = |found: &Variable| {
            found
                .sizes()
                .find(|&(dim, len)| dataset.len(dim).is_ok_and(|known| known != len))
                .map(|(dim, _)| dim.to_owned())
        };
        match found {
            Ok(Some(found)) => match clash(&found) {
                Some(dim) => {
                    return Err(Error::format(format_args!(
                        "the arrays of {} differ in the length of `{dim}`",
                        path.display()
                    )));
                }
                None => dataset.variables.push(found),
            },
            Ok(None) => dataset.groups.push(name),
            Err(why) => dataset.unreadable.push((name, why)),
        }
    }
    Ok(dataset)
}

fn entry(variable: &Variable, is_coord: bool, compression: Compression) -> Result<Entry> {
    let text = variable
        .text
        .as_ref()
        .map(|_| variable.labels())
        .transpose()?
        .map(|labels| (0..labels.len()).map(|at| labels.text(at)).collect());
    let chunks = if variable.is_index() { Chunk::Size(1 << 20) } else { Chunk::Auto }.into();
    let (options, array) = (
        Options { compression, chunks, ..Options::default() },
        if is_coord { variable.cached() } else { variable.data() }.clone(),
    );
    Ok(Entry {
        options,
        attributes: attributes(&variable.attrs),
        dimensions: Some(variable.dims.clone()),
        text,
        ..Entry::new(&variable.name, array)
    })
}

impl Dataset {
    /// The lazy writing of the dataset to a Zarr store, in version 3 with zstd, in bounded memory. A variable is
    /// stored in its [chunks](Self::chunk), with its values decoded.
    ///
    /// # Errors
    /// If a name cannot be a folder's.
    pub fn to_zarr(&self, path: impl AsRef<Path>) -> Result<Save> {
        self.to_zarr_with(path, Version::V3, Options::default().compression)
    }

    /// Like [`to_zarr`](Self::to_zarr), in any version and with any compression.
    ///
    /// # Errors
    /// As for that.
    pub fn to_zarr_with(
        &self,
        path: impl AsRef<Path>,
        version: Version,
        compression: Compression,
    ) -> Result<Save> {
        let entries = self
            .encoded()?
            .iter()
            .enumerate()
            .map(|(at, variable)| entry(variable, at < self.coords.len(), compression))
            .collect::<Result<_>>()?;
        save_group(path, version, attributes(&self.attrs), entries)
    }

    /// The lazy appending of the dataset's times to a store. A reader sees all of it or none.
    ///
    /// # Errors
    /// Unless the store has the same variables, units and grid, and only earlier times; or if a variable is stored
    /// packed, or in a type that cannot hold the new values.
    pub fn append_to_zarr(&self, path: impl AsRef<Path>) -> Result<Save> {
        let path = path.as_ref();
        self.appending(path)
            .map_err(|error| error.context(format_args!("cannot append to {}", path.display())))
    }

    fn appending(&self, path: &Path) -> Result<Save> {
        let (old, stored, dim) = (Self::open(path)?, open(path, "")?, self.time_dim()?);
        if let Some((name, why)) = old.unreadable.first() {
            return Err(why.clone().context(format_args!("cannot read `{name}`")));
        }
        let (before, after) = (old.labels(dim)?, self.labels(dim)?);
        let (ends, ticks) = (before.ticks()?.1.iter().max(), after.ticks()?.1);
        if !ends.into_iter().chain(ticks).is_sorted_by(|a, b| a < b) {
            return Err(Error::invalid(format_args!(
                "it has the times {before}, and {after} do not ascend from there"
            )));
        }
        let (whole, mut longer, mut replaced) =
            (Self::concat([&old, self], dim)?, Vec::<(&str, usize, Array)>::new(), Vec::new());
        for (raw, axis) in stored.variables.iter().filter_map(|raw| Some((raw, raw.axis(dim)?))) {
            let joined = whole
                .everything()
                .find(|variable| variable.name == raw.name)
                .ok_or_else(|| Error::invalid(format_args!("only the store has `{}`", raw.name)))?;
            if joined.text.is_some() || time::is_time(&joined.attrs) {
                // These are written anew, in units that hold them all.
                replaced.push(entry(joined, true, Compression::Zstd(1))?);
            } else if PACKING.iter().any(|key| raw.attrs.contains_key(*key)) {
                return Err(Error::invalid(format_args!(
                    "`{}` is stored packed, which new values might overflow; convert the store first",
                    raw.name
                )));
            } else {
                let new = self
                    .everything()
                    .find(|variable| variable.name == raw.name)
                    .expect("they were joined");
                longer.push((&raw.name, axis, new.spread_over(&raw.dims)?));
            }
        }
        append_to_group(path, &longer, replaced)
    }
}
