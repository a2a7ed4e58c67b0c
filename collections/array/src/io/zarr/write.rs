//! Lays out a new store: its options, its metadata, and the arrays that fill it.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tidemill_runtime::{Error, Result};

use super::Attributes;
use super::encode::Encoding;
use super::metadata::{Keys, TYPE_NAMES};
use crate::io::save::{Kept, Target};
use crate::region::Dims;
use crate::{Array, Chunk, Chunks, Cuts, DType, Save};

/// Blosc counts in 32 bits.
const CHUNK_BYTES_MAX: usize = (1 << 31) - 1024;

/// A version of the Zarr format.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is what its name says")]
pub enum Version {
    V2,
    #[default]
    V3,
}

/// How chunks are compressed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Compression {
    /// Not at all.
    None,
    /// With Zstandard, at a level up to 19.
    Zstd(u8),
    /// With Blosc's byte shuffle and LZ4, at a level up to 9. It is the faster, and often the better on floats.
    Blosc(u8),
}

/// How an array is stored.
#[derive(Debug, Clone)]
pub struct Options {
    /// By default 3.
    pub version: Version,
    /// By default `Zstd(1)`.
    pub compression: Compression,
    /// What is compressed as one, and so is the least that can be read. Along an automatic axis it is the
    /// longest of the array's own [chunks](Array::chunks).
    pub chunks: Chunks,
    /// The lengths of a file that holds several chunks, in version 3. A task holds one in memory.
    pub shards: Option<Vec<usize>>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            version: Version::V3,
            compression: Compression::Zstd(1),
            chunks: Chunk::Auto.into(),
            shards: None,
        }
    }
}

/// An array of a group.
#[derive(Debug, Clone)]
#[allow(missing_docs, reason = "each is what its name says")]
pub struct Entry {
    pub name: String,
    pub array: Array,
    pub options: Options,
    pub attributes: Attributes,
    /// The names of its axes, as xarray looks for them.
    pub dimensions: Option<Vec<String>>,
    /// Strings to store in the place of the elements, one for each.
    pub text: Option<Vec<String>>,
}

type Files = Vec<(String, Vec<u8>)>;

impl Entry {
    /// An entry with default options, and no attributes.
    pub fn new(name: impl Into<String>, array: Array) -> Self {
        Self {
            name: name.into(),
            array,
            options: Options::default(),
            attributes: Attributes::new(),
            dimensions: None,
            text: None,
        }
    }

    fn encoding(&self) -> Result<Encoding> {
        let (Options { version, compression, chunks, shards }, array) =
            (&self.options, &self.array);
        let (own, size) = (array.chunks(), array.dtype().size());
        let mut chunk = Dims::new();
        for (axis, cuts) in chunks.clone().resolve(array.shape())?.into_iter().enumerate() {
            let len = cuts.as_ref().unwrap_or(&own.0[axis]).longest().max(1);
            if cuts
                .as_ref()
                .is_some_and(|cuts| Cuts::regular(cuts.total(), len).ok().as_ref() != Some(cuts))
            {
                return Err(Error::invalid(format_args!(
                    "Zarr needs chunks of one length, and axis {axis} has several"
                )));
            }
            // A chunk that was cut short by the array, or is automatic, is the longest that fills a shard.
            let shard = shards
                .as_ref()
                .and_then(|shard| shard.get(axis))
                .filter(|_| cuts.is_none_or(|cuts| cuts.count() == 1));
            chunk.push(
                shard
                    .and_then(|shard| (1..=len).rfind(|len| shard.is_multiple_of(*len)))
                    .unwrap_or(len),
            );
        }
        let misfit = |shard: &&Vec<usize>| {
            shard.len() != chunk.len()
                || Array::check_shape(shard).is_err()
                || shard
                    .iter()
                    .zip(&chunk)
                    .any(|(&shard, &len)| shard == 0 || !shard.is_multiple_of(len))
        };
        let why = match (shards.as_ref().filter(misfit), compression) {
            (Some(shard), _) => format!("chunks of {chunk:?} do not fill shards of {shard:?}"),
            _ if shards.is_some() && *version == Version::V2 => {
                "shards need version 3 of Zarr".into()
            }
            _ if chunk.iter().product::<usize>() * size > CHUNK_BYTES_MAX => {
                format!("a chunk of {chunk:?} has more than 2 GiB")
            }
            (_, Compression::Zstd(20..) | Compression::Blosc(10..)) => {
                format!("{compression:?} is past the highest level")
            }
            _ => {
                let keys = Keys {
                    prefixed: *version == Version::V3,
                    separator: if *version == Version::V3 { '/' } else { '.' },
                };
                let folder =
                    if self.name.is_empty() { String::new() } else { format!("{}/", self.name) };
                return Ok(Encoding {
                    first: vec![0; chunk.len()],
                    folder,
                    keys,
                    chunk,
                    shard: shards.as_deref().map(Dims::from_slice),
                    size,
                    compression: *compression,
                });
            }
        };
        Err(Error::invalid(why))
    }

    fn metadata(
        &self,
        Encoding { chunk, shard, size, compression, .. }: &Encoding,
    ) -> Vec<(&'static str, Value)> {
        let (shape, dtype, big) =
            (self.array.shape(), self.array.dtype(), cfg!(target_endian = "big"));
        // xarray takes a fill value of version 2 for missing.
        let fill = match (dtype.kind(), self.options.version) {
            ('f', _) => json!("NaN"),
            ('c', _) => json!(["NaN", "NaN"]),
            (_, Version::V2) => Value::Null,
            ('b', _) => json!(false),
            _ => json!(0),
        };
        if self.options.version == Version::V2 {
            let compressor = match compression {
                Compression::None => Value::Null,
                Compression::Zstd(level) => json!({"id": "zstd", "level": level}),
                Compression::Blosc(level) => {
                    json!({"id": "blosc", "cname": "lz4", "clevel": level, "shuffle": 1, "blocksize": 0})
                }
            };
            let code = format!(
                "{}{}{size}",
                if *size == 1 {
                    '|'
                } else if big {
                    '>'
                } else {
                    '<'
                },
                dtype.kind()
            );
            let mut attributes = self.attributes.clone();
            attributes.extend(
                self.dimensions.as_ref().map(|names| ("_ARRAY_DIMENSIONS".into(), json!(names))),
            );
            let array = json!({
                "zarr_format": 2, "shape": shape, "chunks": chunk, "dtype": code, "fill_value": fill,
                "order": "C", "filters": null, "compressor": compressor,
            });
            return vec![(".zarray", array), (".zattrs", attributes.into())];
        }
        let named = |name: &str, settings: Value| json!({"name": name, "configuration": settings});
        let mut codecs =
            vec![named("bytes", json!({"endian": if big { "big" } else { "little" }}))];
        codecs.extend(match compression {
            Compression::None => None,
            Compression::Zstd(level) => Some(named("zstd", json!({"level": level, "checksum": true}))),
            Compression::Blosc(level) => Some(named("blosc", json!({"cname": "lz4", "clevel": level, "shuffle": "shuffle", "typesize": size, "blocksize": 0}))),
        });
        if shard.is_some() {
            let index = [named("bytes", json!({"endian": "little"})), json!({"name": "crc32c"})];
            let settings = json!({
                "chunk_shape": chunk, "codecs": codecs, "index_codecs": index, "index_location": "end",
            });
            codecs = vec![named("sharding_indexed", settings)];
        }
        let name = TYPE_NAMES
            .iter()
            .find(|(_, kind)| *kind == dtype.kind())
            .map_or(DType::Bool.to_string(), |(name, _)| format!("{name}{}", 8 * size));
        let mut array = json!({
            "zarr_format": 3, "node_type": "array", "shape": shape, "data_type": name,
            "chunk_grid": named("regular", json!({"chunk_shape": shard.as_ref().unwrap_or(chunk)})),
            "chunk_key_encoding": named("default", json!({"separator": "/"})),
            "fill_value": fill, "codecs": codecs, "attributes": self.attributes,
        });
        self.dimensions.as_ref().inspect(|names| array["dimension_names"] = json!(names));
        vec![("zarr.json", array)]
    }
}

/// What goes into a store.
#[derive(Default)]
pub(super) struct Contents {
    /// By the names of their files.
    pub metadata: Attributes,
    chunks: Files,
    pub arrays: Vec<(Array, Target)>,
}

impl Contents {
    pub fn add(&mut self, entry: &Entry) -> Result<()> {
        let whole = Options {
            compression: Compression::None,
            chunks: Chunk::Whole.into(),
            shards: None,
            ..entry.options
        };
        let encoding = if entry.text.is_some() {
            Entry { options: whole, ..entry.clone() }.encoding()?
        } else {
            entry.encoding()?
        };
        let mut metadata = entry.metadata(&encoding);
        if let Some(strings) = &entry.text {
            if strings.len() != entry.array.size() {
                return Err(Error::invalid(format_args!(
                    "{} strings do not fill shape {:?}",
                    strings.len(),
                    entry.array.shape()
                )));
            }
            let changes = match entry.options.version {
                Version::V2 => [
                    ("dtype", json!("|O")),
                    ("filters", json!([{"id": "vlen-utf8"}])),
                    ("fill_value", Value::Null),
                ],
                Version::V3 => [
                    ("data_type", json!("string")),
                    ("codecs", json!([{"name": "vlen-utf8", "configuration": {}}])),
                    ("fill_value", json!("")),
                ],
            };
            changes.into_iter().for_each(|(key, value)| metadata[0].1[key] = value);
            self.chunks.push((
                encoding.file_name(&vec![0; entry.array.ndim()]),
                super::text::pack(strings),
            ));
        } else {
            self.arrays.push(encoding.clone().writing(&entry.array)?);
        }
        self.metadata.extend(
            metadata.into_iter().map(|(name, value)| (format!("{}{name}", encoding.folder), value)),
        );
        Ok(())
    }

    pub fn save(self, path: &Path, kept: Option<Kept>) -> Save {
        let metadata = self
            .metadata
            .into_iter()
            .map(|(name, value)| (name, format!("{value:#}\n").into_bytes()));
        Save::of_store(path, metadata.chain(self.chunks).collect(), kept, self.arrays)
    }
}

pub(super) fn save_array(path: &Path, entry: &Entry) -> Result<Save> {
    let mut contents = Contents::default();
    contents.add(entry)?;
    Ok(contents.save(path, None))
}

/// The lazy writing of a store that is a group of arrays, with its metadata consolidated. `version` takes the place
/// of the entries' own.
///
/// # Errors
/// If a name cannot be a folder's or is used twice, or options do not fit their array.
pub fn save_group(
    path: impl AsRef<Path>,
    version: Version,
    attributes: Attributes,
    entries: Vec<Entry>,
) -> Result<Save> {
    let (mut contents, mut names) = (Contents::default(), std::collections::BTreeSet::new());
    for mut entry in entries {
        if entry.name.is_empty()
            || entry.name.starts_with('.')
            || entry.name.contains(['/', '\\', '\0'])
            || entry.name == "zarr.json"
            || !names.insert(entry.name.clone())
        {
            return Err(Error::invalid(format_args!(
                "{:?} cannot be the name of an array in this group",
                entry.name
            )));
        }
        entry.options.version = version;
        contents
            .add(&entry)
            .map_err(|error| error.context(format_args!("cannot write `{}`", entry.name)))?;
    }
    let metadata = &mut contents.metadata;
    if version == Version::V2 {
        metadata.extend([
            (".zgroup".into(), json!({"zarr_format": 2})),
            (".zattrs".into(), attributes.into()),
        ]);
        metadata.insert(
            ".zmetadata".into(),
            json!({"zarr_consolidated_format": 1, "metadata": metadata}),
        );
    } else {
        let members: Attributes = metadata
            .iter()
            .map(|(name, value)| (name.trim_end_matches("/zarr.json").into(), value.clone()))
            .collect();
        let all = json!({"kind": "inline", "must_understand": false, "metadata": members});
        metadata.insert("zarr.json".into(), json!({"zarr_format": 3, "node_type": "group", "attributes": attributes, "consolidated_metadata": all}));
    }
    Ok(contents.save(path.as_ref(), None))
}
