//! Turns an array's metadata, of either version, into one description of how it is stored.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use zarrs_metadata::v2::{ArrayMetadataV2, ArrayMetadataV2Order, DataTypeMetadataV2};
use zarrs_metadata::v3::{ArrayMetadataV3, MetadataV3};
use zarrs_metadata::{Configuration, FillValueMetadata};

use super::codec::Step;
use crate::number::Cell;
use crate::region::Dims;
use crate::{DType, Scalar};

type Result<T> = std::result::Result<T, String>;

/// The names of types in version 3, each before its size in bits.
pub(super) const TYPE_NAMES: [(&str, char); 4] =
    [("uint", 'u'), ("int", 'i'), ("float", 'f'), ("complex", 'c')];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Format {
    pub shape: Dims,
    /// The box that is decoded whole.
    pub chunk: Dims,
    /// The axes in the order that a chunk has them.
    pub order: Dims,
    pub dtype: DType,
    pub fill: Cell,
    /// In the order of decoding.
    pub steps: Vec<Step>,
    pub keys: Keys,
    pub shards: Option<Shards>,
}

/// How a chunk's file is named.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Keys {
    pub prefixed: bool,
    pub separator: char,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Shards {
    /// How many chunks a shard has along each axis.
    pub counts: Dims,
    /// The axes in the order that its index has them.
    pub order: Dims,
    pub index_first: bool,
    pub index_steps: Vec<Step>,
}

impl Keys {
    pub fn name(self, index: &[usize]) -> String {
        let first = if self.prefixed { Some("c") } else { index.is_empty().then_some("0") };
        let parts: Vec<String> =
            first.map(String::from).into_iter().chain(index.iter().map(usize::to_string)).collect();
        parts.join(&self.separator.to_string())
    }
}

/// An element type as it is stored.
#[derive(Clone, Copy)]
struct Type {
    dtype: DType,
    half: bool,
    big_endian: bool,
}

impl Type {
    /// From NumPy's code for it, or from its name.
    fn parse(text: &str) -> Result<Self> {
        let named = TYPE_NAMES.iter().find_map(|&(name, kind)| {
            Some((kind, text.strip_prefix(name)?.parse::<usize>().ok()? / 8))
        });
        let mut code = text
            .trim_start_matches(['<', '>', '|', '='])
            .split('[')
            .next()
            .unwrap_or_default()
            .chars();
        let found = match text {
            "bool" => Some(('b', 1)),
            "numpy.datetime64" | "numpy.timedelta64" => Some(('i', 8)),
            _ => named.or_else(|| Some((code.next()?, code.as_str().parse().ok()?))),
        };
        let dtype = found.and_then(|found| match found {
            ('f', 2) => Some(DType::F32),
            ('M' | 'm', 8) => Some(DType::I64),
            (kind, size) => DType::of_kind(kind, size),
        });
        let dtype =
            dtype.ok_or_else(|| format!("it holds `{text}`, and only numbers can be read"))?;
        Ok(Self { dtype, half: found == Some(('f', 2)), big_endian: text.starts_with('>') })
    }

    fn swap(self) -> Option<Step> {
        (self.big_endian != cfg!(target_endian = "big")).then_some(Step::Swap(if self.half {
            2
        } else {
            self.dtype.real().size()
        }))
    }

    fn fill(self, value: &FillValueMetadata) -> Result<Cell> {
        let float = |value: &FillValueMetadata| {
            value
                .as_f64()
                .or_else(|| value.as_f32().map(f64::from))
                .or_else(|| value.as_f16().map(f64::from))
        };
        let complex = || match value.as_array()? {
            [re, im] => Some(num_complex::Complex64::new(float(re)?, float(im)?).into()),
            _ => None,
        };
        let scalar = match value {
            FillValueMetadata::Null => Some(Scalar::Int(0)),
            FillValueMetadata::String(text) if text == "NaT" => Some(i64::MIN.into()),
            _ if self.half => value.as_f16().map(|half| f64::from(half).into()),
            _ => value
                .as_bool()
                .map(Scalar::from)
                .or(value.as_i64().map(Scalar::from))
                .or(value.as_u64().map(Scalar::from))
                .or(float(value).map(Scalar::from))
                .or_else(complex),
        };
        Ok(scalar
            .ok_or_else(|| format!("its fill value {value} is not a number"))?
            .to_cell(self.dtype))
    }
}

fn setting<T: serde::de::DeserializeOwned>(
    settings: Option<&Configuration>,
    key: &str,
) -> Result<T> {
    let value = settings.and_then(|settings| settings.get(key)).unwrap_or(&Value::Null);
    T::deserialize(value).map_err(|why| format!("its setting `{key}` is wrong: {why}"))
}

/// The steps that undo a codec which is the same in both versions. `elements` becomes the type that it makes.
fn undoing(name: &str, settings: Option<&Configuration>, elements: &mut Type) -> Result<Vec<Step>> {
    let name = name.strip_prefix("numcodecs.").unwrap_or(name);
    let unknown = || {
        format!(
            "it uses the codec `{name}` in a way that cannot be read; write it again with zstd or blosc"
        )
    };
    let mut converting =
        |decoded: &str, encoded: &str, middle: &dyn Fn(DType, DType) -> Result<Vec<Step>>| {
            let decoded = Type::parse(&setting::<String>(settings, decoded)?)?;
            *elements = setting::<Option<String>>(settings, encoded)?
                .map_or(Ok(decoded), |text| Type::parse(&text))?;
            if [decoded, *elements]
                .iter()
                .any(|found| found.half || !(found.dtype.is_integer() || found.dtype.is_float()))
            {
                return Err(unknown());
            }
            let steps = elements
                .swap()
                .into_iter()
                .chain(middle(elements.dtype, decoded.dtype)?)
                .chain(decoded.swap());
            Ok(steps.filter(|step| !matches!(step, Step::Cast(from, to) if from == to)).collect())
        };
    Ok(vec![match name {
        "zlib" => Step::Zlib,
        "gzip" => Step::Gzip,
        "zstd" => Step::Zstd,
        "blosc" => Step::Blosc,
        "lz4" => Step::Lz4,
        "crc32c"
            if setting::<Option<String>>(settings, "location")?
                .is_none_or(|place| place == "end") =>
        {
            Step::Crc32c
        }
        "shuffle" => match setting::<Option<usize>>(settings, "elementsize")?.unwrap_or(4) {
            0 | 1 => return Ok(Vec::new()),
            size @ (2 | 4 | 8 | 16) => Step::Unshuffle(size),
            _ => return Err(unknown()),
        },
        "bitround" => return Ok(Vec::new()),
        "quantize" => {
            return converting("dtype", "astype", &|from, to| Ok(vec![Step::Cast(from, to)]));
        }
        "astype" => {
            return converting("decode_dtype", "encode_dtype", &|from, to| {
                Ok(vec![Step::Cast(from, to)])
            });
        }
        "delta" => {
            return converting("dtype", "astype", &|from, to| {
                Ok(vec![Step::Cast(from, to), Step::Delta(to)])
            });
        }
        "fixedscaleoffset" => {
            return converting("dtype", "astype", &|from, to| {
                let unscale = Step::Unscale {
                    scale: setting(settings, "scale")?,
                    offset: setting(settings, "offset")?,
                };
                Ok(vec![Step::Cast(from, DType::F64), unscale, Step::Cast(DType::F64, to)])
            });
        }
        _ => return Err(unknown()),
    }])
}

impl Format {
    fn new(
        shape: &[u64],
        chunk: Dims,
        elements: Type,
        fill: &FillValueMetadata,
        keys: Keys,
    ) -> Result<Self> {
        let shape: Dims = shape.iter().map(|&len| len as usize).collect();
        if chunk.len() != shape.len()
            || chunk.contains(&0)
            || crate::Array::check_shape(&chunk).is_err()
        {
            return Err(format!("chunks of {chunk:?} do not fit shape {shape:?}"));
        }
        let steps =
            elements.swap().into_iter().chain(elements.half.then_some(Step::Half)).collect();
        Ok(Self {
            order: (0..shape.len()).collect(),
            shape,
            chunk,
            dtype: elements.dtype,
            fill: elements.fill(fill)?,
            steps,
            keys,
            shards: None,
        })
    }

    pub fn of_v2(metadata: &ArrayMetadataV2) -> Result<Self> {
        let DataTypeMetadataV2::Simple(dtype) = &metadata.dtype else {
            return Err("it holds records, and only numbers can be read".into());
        };
        let (mut elements, keys) = (
            Type::parse(dtype)?,
            Keys { prefixed: false, separator: metadata.dimension_separator.into() },
        );
        let chunk = metadata.chunks.iter().map(|len| len.get() as usize).collect();
        let mut format = Self::new(&metadata.shape, chunk, elements, &metadata.fill_value, keys)?;
        if metadata.order == ArrayMetadataV2Order::F {
            format.order.reverse();
        }
        for codec in metadata.filters.iter().flatten().chain(&metadata.compressor) {
            format
                .steps
                .splice(..0, undoing(codec.id(), Some(codec.configuration()), &mut elements)?);
        }
        Ok(format)
    }

    pub fn of_v3(metadata: &ArrayMetadataV3) -> Result<Self> {
        let (grid, naming) = (&metadata.chunk_grid, &metadata.chunk_key_encoding);
        let unknown = metadata
            .additional_fields
            .iter()
            .find(|(_, field)| field.must_understand())
            .map(|(name, _)| name.as_str());
        let unknown = unknown.into_iter().chain(
            metadata.storage_transformers.iter().chain([grid, naming]).map(MetadataV3::name),
        );
        if let Some(name) =
            unknown.into_iter().find(|name| !["regular", "default", "v2"].contains(name))
        {
            return Err(format!("it uses the extension `{name}`, which cannot be read"));
        }
        let prefixed = naming.name() == "default";
        let separator = setting::<Option<zarrs_metadata::ChunkKeySeparator>>(
            naming.configuration(),
            "separator",
        )?;
        let keys = Keys {
            prefixed,
            separator: separator.map_or(if prefixed { '/' } else { '.' }, char::from),
        };
        let elements = Type::parse(metadata.data_type.name())?;
        let mut format = Self::new(
            &metadata.shape,
            setting(grid.configuration(), "chunk_shape")?,
            elements,
            &metadata.fill_value,
            keys,
        )?;
        format.add_codecs(&metadata.codecs, elements)?;
        Ok(format)
    }

    fn add_codecs(&mut self, codecs: &[MetadataV3], mut elements: Type) -> Result<()> {
        for codec in codecs {
            let (settings, is_plain) =
                (codec.configuration(), self.steps.iter().all(|step| *step == Step::Half));
            let steps = match codec.name() {
                "bytes" => Type {
                    big_endian: setting::<Option<String>>(settings, "endian")?
                        .is_some_and(|endian| endian == "big"),
                    ..elements
                }
                .swap()
                .into_iter()
                .collect(),
                "transpose" if is_plain => {
                    let order: Vec<usize> = setting(settings, "order")?;
                    if order.len() != self.order.len()
                        || !(0..order.len()).all(|axis| order.contains(&axis))
                    {
                        return Err(format!("{order:?} is not an order of its axes"));
                    }
                    self.order = order.iter().map(|&axis| self.order[axis]).collect();
                    continue;
                }
                "sharding_indexed"
                    if is_plain
                        && self.shards.is_none()
                        && std::ptr::eq(codec, &codecs[codecs.len() - 1]) =>
                {
                    return self.add_shards(settings, elements);
                }
                name => undoing(name, settings, &mut elements)?,
            };
            self.steps.splice(..0, steps);
        }
        Ok(())
    }

    fn add_shards(&mut self, settings: Option<&Configuration>, elements: Type) -> Result<()> {
        let inner: Vec<usize> = setting(settings, "chunk_shape")?;
        if inner.len() != self.chunk.len()
            || self
                .order
                .iter()
                .zip(&inner)
                .any(|(&axis, &len)| !self.chunk[axis].is_multiple_of(len))
        {
            return Err(format!("chunks of {inner:?} do not fill shards of {:?}", self.chunk));
        }
        let mut index = Self { steps: Vec::new(), ..self.clone() };
        index.add_codecs(&setting::<Vec<_>>(settings, "index_codecs")?, Type::parse("uint64")?)?;
        if index.order != self.order
            || index.shards.is_some()
            || !index.steps.iter().all(|step| matches!(step, Step::Crc32c | Step::Swap(_)))
        {
            return Err("the index of its shards is encoded in a way that cannot be read".into());
        }
        let index_first = setting::<Option<String>>(settings, "index_location")?
            .is_some_and(|place| place == "start");
        let mut counts = self.chunk.clone();
        for (&axis, &len) in self.order.iter().zip(&inner) {
            (counts[axis], self.chunk[axis]) = (counts[axis] / len, len);
        }
        self.shards = Some(Shards {
            counts,
            order: self.order.clone(),
            index_first,
            index_steps: index.steps,
        });
        self.add_codecs(&setting::<Vec<_>>(settings, "codecs")?, elements)
    }
}
