//! Writes stores. Each file is one task's chunk of the array, so no two tasks write to one.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::{Error, OutputDir, Result, Task};

use super::metadata::{Keys, TYPE_NAMES};
use super::{Attributes, blosc};
use crate::copy::{Strided, copy};
use crate::io::save::Target;
use crate::region::{Dims, Region, Span, lens, try_each_index};
use crate::{Array, Chunks, Cuts, DType, Grid, Save};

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
            chunks: crate::Chunk::Auto.into(),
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
    /// By default NaN for floats, and for other types none in version 2 and zero in version 3.
    pub fill_value: Option<Value>,
}

/// How a task turns its chunk of an array into a file.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Encoding {
    folder: String,
    keys: Keys,
    chunk: Dims,
    /// The lengths of a file's box, if it is a shard.
    shard: Option<Dims>,
    size: usize,
    compression: Compression,
}

type Files = Vec<(String, Vec<u8>)>;

fn file(name: String, value: &Value) -> (String, Vec<u8>) {
    (name, format!("{value:#}\n").into_bytes())
}

impl Entry {
    /// An entry with default options, and no attributes.
    pub fn new(name: impl Into<String>, array: Array) -> Self {
        Self {
            name: name.into(),
            array,
            options: Options::default(),
            attributes: Attributes::new(),
            dimensions: None,
            fill_value: None,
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
        let fill =
            self.fill_value.clone().unwrap_or_else(|| match (dtype.kind(), self.options.version) {
                ('f', _) => json!("NaN"),
                ('c', _) => json!(["NaN", "NaN"]),
                (_, Version::V2) => Value::Null,
                ('b', _) => json!(false),
                _ => json!(0),
            });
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

    /// Its metadata by file name, and the array in the chunks that become its files.
    fn parts(&self) -> Result<(Vec<(String, Value)>, (Array, Target))> {
        let encoding = self.encoding()?;
        let files = self
            .metadata(&encoding)
            .into_iter()
            .map(|(name, value)| (format!("{}{name}", encoding.folder), value))
            .collect();
        Ok((files, encoding.writing(&self.array)?))
    }
}

pub(super) fn save_array(path: &Path, entry: &Entry) -> Result<Save> {
    let (metadata, part) = entry.parts()?;
    Ok(Save::of_store(
        path,
        metadata.into_iter().map(|(name, value)| file(name, &value)).collect(),
        vec![part],
    ))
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
    let (mut metadata, mut parts, mut names) =
        (Attributes::new(), Vec::new(), std::collections::BTreeSet::new());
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
        let (files, part) = entry
            .parts()
            .map_err(|error| error.context(format_args!("cannot write `{}`", entry.name)))?;
        metadata.extend(files);
        parts.push(part);
    }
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
    let files: Files = metadata.into_iter().map(|(name, value)| file(name, &value)).collect();
    Ok(Save::of_store(path.as_ref(), files, parts))
}

impl Encoding {
    fn file_lens(&self) -> &Dims {
        self.shard.as_ref().unwrap_or(&self.chunk)
    }

    fn writing(self, array: &Array) -> Result<(Array, Target)> {
        let grid = Grid(
            array
                .shape()
                .iter()
                .zip(self.file_lens())
                .map(|(&len, &step)| Cuts::regular(len, step))
                .collect::<Result<_>>()?,
        );
        // An array that has these chunks already shares its scan with its other readers.
        let array = if array.0.layout.explicit().as_ref() == Some(&grid) {
            array.clone()
        } else {
            array.rechunk(grid)?
        };
        Ok((array, Target::Chunks(self)))
    }

    fn chunk_bytes(&self) -> usize {
        self.chunk.iter().product::<usize>() * self.size
    }

    fn encoded_bytes(&self) -> usize {
        if self.compression == Compression::None {
            0
        } else {
            self.chunk_bytes() + self.chunk_bytes() / 128 + 1024
        }
    }

    fn counts(&self) -> Dims {
        self.file_lens().iter().zip(&self.chunk).map(|(file, chunk)| file / chunk).collect()
    }

    /// What the compressor's library allocates.
    fn codec_bytes(&self) -> u64 {
        let most = match self.compression {
            Compression::None => 0,
            Compression::Zstd(0..=3) | Compression::Blosc(_) => 4 << 20,
            Compression::Zstd(4..=9) => 16 << 20,
            Compression::Zstd(_) => 96 << 20,
        };
        most.min(24 * self.chunk_bytes() as u64 + (64 << 10))
    }

    /// The memory that writing takes, beside the task's chunk of the array.
    pub fn memory(&self, shape: &[usize]) -> u64 {
        let copies = self.shard.is_some()
            || shape.iter().zip(&self.chunk).any(|(len, &step)| !len.is_multiple_of(step));
        [
            usize::from(copies) * self.chunk_bytes(),
            self.encoded_bytes(),
            16 * self.counts().iter().product::<usize>(),
        ]
        .map(Buffer::footprint)
        .iter()
        .sum::<u64>()
            + self.codec_bytes()
    }

    fn compress<'a>(&self, chunk: &'a [u8], out: &'a mut [u8]) -> Result<&'a [u8]> {
        let len = match self.compression {
            Compression::None => return Ok(chunk),
            Compression::Zstd(level) => {
                let mut zstd = zstd::bulk::Compressor::new(level.into())?;
                zstd.include_checksum(true)?;
                zstd.compress_to_buffer(chunk, out)?
            }
            Compression::Blosc(level) => blosc::compress(chunk, self.size, level, out)
                .ok_or_else(|| Error::invalid("Blosc could not compress a chunk"))?,
        };
        Ok(&out[..len])
    }

    /// Writes the file that holds `region`, whose elements are given.
    pub fn write(
        &self,
        task: &Task,
        dir: &OutputDir,
        region: &[Span],
        elements: &[u8],
    ) -> Result<()> {
        if elements.is_empty() {
            return Ok(());
        }
        let (shape, counts, _codec) =
            (lens(region), self.counts(), task.lease("codec", self.codec_bytes())?);
        let mut chunk =
            task.buffer("stored chunk", if shape == self.chunk { 0 } else { self.chunk_bytes() })?;
        let (mut encoded, mut index) = (
            task.buffer("stored chunk", self.encoded_bytes())?,
            task.buffer("shard index", 16 * counts.iter().product::<usize>())?,
        );
        let place: Dims =
            region.iter().zip(self.file_lens()).map(|(span, len)| span.start / len).collect();
        let (mut file, mut entries, mut offset) = (
            dir.file(&format!("{}{}", self.folder, self.keys.name(&place)))?,
            index.typed_mut::<[u64; 2]>().iter_mut(),
            0,
        );
        try_each_index(&counts, |at| {
            task.yield_now()?;
            let part: Region = at
                .iter()
                .zip(&self.chunk)
                .zip(&shape)
                .map(|((at, step), &len)| (len.min(at * step)..len.min((at + 1) * step)).into())
                .collect();
            let (entry, lens) = (entries.next().expect("one for each chunk"), lens(&part));
            if lens.contains(&0) {
                *entry = [u64::MAX; 2];
                return Ok(());
            }
            if shape != self.chunk {
                // A chunk at the edge is stored whole.
                if lens != self.chunk {
                    chunk.fill(0);
                }
                copy(
                    &lens,
                    self.size,
                    elements,
                    &Strided::dense(&shape, self.size).part(part),
                    &mut chunk,
                    &Strided::dense(&self.chunk, self.size),
                );
            }
            let bytes =
                self.compress(if shape == self.chunk { elements } else { &chunk }, &mut encoded)?;
            (*entry, offset) =
                ([offset, bytes.len() as u64].map(u64::to_le), offset + bytes.len() as u64);
            file(bytes)
        })?;
        if self.shard.is_some() {
            file(&index)?;
            file(&crc32c::crc32c(&index).to_le_bytes())?;
        }
        Ok(())
    }
}
