//! An array or a group of a store, as its metadata describes it.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;
use tidemill_runtime::{Error, InputFile, Result, storage};
use zarrs_metadata::v2::ArrayMetadataV2;
use zarrs_metadata::v3::ArrayMetadataV3;

use super::metadata::Format;
use super::{MARKS, Version};
use crate::Array;

const METADATA_BYTES_MAX: u64 = 64 << 20;

/// The attributes of an array or a group. Python's bare `NaN` and `Infinity` are read as strings.
pub type Attributes = serde_json::Map<String, Value>;

/// An array or a group of a store.
#[derive(Debug, Clone)]
pub struct Node {
    pub(super) path: PathBuf,
    pub(super) file: InputFile,
    version: Version,
    /// Without the attributes.
    metadata: Value,
    attributes: Attributes,
}

/// Puts quotes around the numbers that Python writes and JSON does not have.
fn quote_bare_words(text: &[u8]) -> Vec<u8> {
    let (mut out, mut rest, mut quoted) = (Vec::with_capacity(text.len()), text, false);
    while let Some(&first) = rest.first() {
        let word = ["NaN", "Infinity", "-Infinity"]
            .into_iter()
            .find(|word| !quoted && rest.starts_with(word.as_bytes()));
        let len =
            word.map_or(if quoted && first == b'\\' { 2 } else { 1 }, str::len).min(rest.len());
        let quote = word.map(|_| b'"');
        out.extend(quote.iter().chain(&rest[..len]).chain(&quote));
        (quoted, rest) = (quoted ^ (first == b'"'), &rest[len..]);
    }
    out
}

pub(super) fn read_json(path: &Path) -> Result<(InputFile, Value)> {
    let (file, opened) = InputFile::new(path)?;
    if file.size() > METADATA_BYTES_MAX {
        return Err(Error::format(format_args!(
            "{} is larger than the 64 MiB that metadata may have",
            path.display()
        )));
    }
    let mut bytes = vec![0; file.size() as usize];
    file.read_at(&opened, &mut bytes, 0)?;
    let text = quote_bare_words(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes));
    let value = serde_json::from_slice::<Attributes>(&text).map_err(|why| {
        Error::format(format_args!("{} is not a JSON object in UTF-8: {why}", path.display()))
    })?;
    Ok((file, value.into()))
}

fn mark_in(dir: &Path) -> Result<Option<&'static str>> {
    // A server may refuse to say of a name that it does not have it.
    let mut refusal = None;
    for mark in MARKS {
        match storage::is_file(&dir.join(mark)) {
            Ok(true) => return Ok(Some(mark)),
            found => refusal = refusal.or(found.err()),
        }
    }
    refusal.map_or(Ok(None), Err)
}

impl Node {
    /// Whether `path` is a folder and not a file, and so can only be a store.
    pub fn is_folder(path: &Path) -> bool {
        if !storage::is_web(path) {
            return storage::is_dir(path);
        }
        // Nothing can be added to a URL that ends in a query.
        !path.to_string_lossy().contains('?') && mark_in(path).is_ok_and(|mark| mark.is_some())
    }

    /// Reads the metadata in a folder.
    ///
    /// # Errors
    /// If it has none, or that is damaged.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if !storage::is_url(path) {
            path.metadata().map_err(|cause| Error::io("open", path, cause))?;
        }
        let mark = mark_in(path)?.ok_or_else(|| {
            Error::format(format_args!(
                "{} is not a Zarr store: that is a folder with one of {}",
                path.display(),
                MARKS.join(", ")
            ))
        })?;
        let ((file, mut metadata), separate) = (read_json(&path.join(mark))?, path.join(".zattrs"));
        let version = if mark == MARKS[0] { Version::V3 } else { Version::V2 };
        let attributes = match version {
            Version::V2 if storage::is_file(&separate)? => Some(read_json(&separate)?.1),
            _ => metadata.as_object_mut().and_then(|all| all.remove("attributes")),
        };
        let attributes = if let Some(Value::Object(attributes)) = attributes {
            attributes
        } else {
            Attributes::new()
        };
        Ok(Self { path: path.into(), file, version, metadata, attributes })
    }

    /// Its version of the format.
    pub fn version(&self) -> Version {
        self.version
    }

    /// Its attributes.
    pub fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    /// Its other metadata, as it is stored.
    pub fn metadata(&self) -> &Value {
        &self.metadata
    }

    /// Whether it is an array, and not a group.
    pub fn is_array(&self) -> bool {
        self.metadata.get("shape").is_some()
    }

    /// The names of a group's arrays and groups, in order.
    ///
    /// # Errors
    /// If its folder cannot be listed.
    pub fn members(&self) -> Result<Vec<String>> {
        if storage::is_web(&self.path) {
            return self.consolidated_members();
        }
        let mut names = Vec::new();
        for (path, is_dir) in storage::list(&self.path)? {
            let name = path
                .file_name()
                .and_then(|name| name.to_str())
                .filter(|name| !name.starts_with(".tidemill-"));
            if let Some(name) = name.filter(|_| is_dir)
                && mark_in(&path)?.is_some()
            {
                names.push(name.into());
            }
        }
        Ok(names)
    }

    /// The members that the copy of all their metadata names.
    fn consolidated_members(&self) -> Result<Vec<String>> {
        let separate = self.path.join(".zmetadata");
        let all = match self.version {
            Version::V2 if storage::is_file(&separate)? => Some(read_json(&separate)?.1),
            _ => self.metadata.get("consolidated_metadata").cloned(),
        };
        let keys = all.as_ref().and_then(|all| all.get("metadata")?.as_object()).ok_or_else(|| {
            self.refusal("a group on the web cannot be listed, and it has no consolidated metadata; name one of its arrays")
        })?;
        let member = |key: &String| match key.split_once('/') {
            Some((name, _)) => Some(name.to_owned()),
            None => (self.version == Version::V3).then(|| key.clone()),
        };
        Ok(std::collections::BTreeSet::from_iter(keys.keys().filter_map(member))
            .into_iter()
            .collect())
    }

    pub(super) fn refusal(&self, why: impl std::fmt::Display) -> Error {
        Error::format(format_args!("cannot read {}: {why}", self.path.display()))
    }

    pub(super) fn format(&self, metadata: &Value) -> Result<Format> {
        if !self.is_array() {
            return Err(self.refusal(format_args!(
                "it is a group; name one of its members: {}",
                self.members()?.join(", ")
            )));
        }
        let format = match self.version {
            Version::V2 => {
                ArrayMetadataV2::deserialize(metadata).map(|metadata| Format::of_v2(&metadata))
            }
            Version::V3 => {
                ArrayMetadataV3::deserialize(metadata).map(|metadata| Format::of_v3(&metadata))
            }
        };
        format.map_err(|why| self.refusal(why))?.map_err(|why| self.refusal(why))
    }

    /// The lazy array that reads it.
    ///
    /// # Errors
    /// As for [`Array::from_zarr`].
    pub fn array(&self) -> Result<Array> {
        super::read::array(self.file.clone(), self.format(&self.metadata)?)
            .map_err(|why| self.refusal(why))
    }
}
