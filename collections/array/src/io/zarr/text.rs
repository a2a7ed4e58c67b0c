//! Rows of strings, as datasets have for labels. They are read and written whole.

use serde_json::{Value, json};
use tidemill_runtime::{Error, InputFile, Result};

use super::{Node, Version};

const TEXT_BYTES_MAX: usize = 64 << 20;

/// How the strings of a chunk follow one another.
#[derive(Clone, Copy)]
enum Packing {
    /// A count, and then each after its length.
    Counted,
    /// Each in so many bytes.
    Bytes(usize),
    Utf32 {
        bytes: usize,
        big_endian: bool,
    },
}

impl Packing {
    fn unpack(self, mut bytes: &[u8]) -> Option<Vec<String>> {
        let word = |bytes: &mut &[u8]| {
            Some(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?) as usize)
        };
        let trimmed = |text: String| text.trim_end_matches('\0').to_owned();
        match self {
            Self::Counted => (0..word(&mut bytes)?)
                .map(|_| {
                    let len = word(&mut bytes)?;
                    String::from_utf8(bytes.split_off(..len)?.into()).ok()
                })
                .collect(),
            Self::Bytes(len) => bytes
                .chunks(len.max(1))
                .map(|text| String::from_utf8(text.into()).ok().map(trimmed))
                .collect(),
            Self::Utf32 { bytes: len, big_endian } => {
                let letter = |&code: &[u8; 4]| {
                    char::from_u32(if big_endian {
                        u32::from_be_bytes(code)
                    } else {
                        u32::from_le_bytes(code)
                    })
                };
                bytes
                    .chunks(len.max(1))
                    .map(|text| {
                        text.as_chunks()
                            .0
                            .iter()
                            .map(letter)
                            .collect::<Option<String>>()
                            .map(trimmed)
                    })
                    .collect()
            }
        }
    }
}

/// The one chunk of an array that holds these strings.
pub(super) fn pack(strings: &[String]) -> Vec<u8> {
    let each = strings
        .iter()
        .flat_map(|text| (text.len() as u32).to_le_bytes().into_iter().chain(text.bytes()));
    (strings.len() as u32).to_le_bytes().into_iter().chain(each).collect()
}

impl Node {
    /// How it packs strings, and its metadata as if it held bytes.
    fn packing(&self) -> Option<(Packing, Value)> {
        let (mut metadata, is_counting) = (self.metadata().clone(), |codec: &Value| {
            codec["id"] == "vlen-utf8" || codec["name"] == "vlen-utf8"
        });
        let (dtype, codecs, plain) = if self.version() == Version::V2 {
            ("dtype", "filters", "|u1")
        } else {
            ("data_type", "codecs", "uint8")
        };
        let (stored, big_endian) = (
            std::mem::replace(metadata.get_mut(dtype)?, json!(plain)),
            metadata[codecs][0]["configuration"]["endian"] == "big",
        );
        let fixed = stored["configuration"]["length_bytes"].as_u64().map(|len| len as usize);
        let packing = match stored.as_str().or(stored["name"].as_str())? {
            "|O" | "string" => {
                let codecs = metadata[codecs]
                    .as_array_mut()
                    .filter(|codecs| codecs.first().is_some_and(is_counting))?;
                codecs.remove(0);
                Packing::Counted
            }
            "null_terminated_bytes" => Packing::Bytes(fixed?),
            "fixed_length_utf32" => Packing::Utf32 { bytes: fixed?, big_endian },
            code => match (code.get(1..2)?, code.get(2..)?.parse::<u32>().ok()? as usize) {
                ("S", len) => Packing::Bytes(len),
                ("U", len) => Packing::Utf32 { bytes: 4 * len, big_endian: code.starts_with('>') },
                _ => return None,
            },
        };
        metadata["fill_value"] = json!(0);
        Some((packing, metadata))
    }

    /// The shape and the strings of an array of text, or `None` if it is anything else.
    ///
    /// # Errors
    /// If it is damaged, has several axes or shards, or is larger than 64 MiB.
    pub fn text(&self) -> Result<Option<(Vec<usize>, Vec<String>)>> {
        let Some((packing, metadata)) = self.packing() else { return Ok(None) };
        let (format, too_large) = (self.format(&metadata)?, || {
            self.refusal("text is read only from one row of up to 64 MiB, without shards")
        });
        let (len, step) = (
            format.shape.first().map_or(1, |&len| len),
            format.chunk.first().map_or(1, |&len| len),
        );
        if format.shape.len() > 1
            || format.shards.is_some()
            || len > TEXT_BYTES_MAX / size_of::<String>()
        {
            return Err(too_large());
        }
        let (mut strings, mut room) = (Vec::new(), TEXT_BYTES_MAX);
        for chunk in 0..len.div_ceil(step) {
            let (path, end) = (
                self.path.join(format.keys.name(&[chunk][..format.shape.len()])),
                len.min((chunk + 1) * step),
            );
            let damaged =
                |why: &str| Error::format(format_args!("{} is damaged: {why}", path.display()));
            if let Some((file, opened)) = InputFile::find(&path)? {
                let mut bytes = vec![
                    0;
                    usize::try_from(file.size())
                        .ok()
                        .filter(|&len| len <= room)
                        .ok_or_else(too_large)?
                ];
                file.read_at(&opened, &mut bytes, 0)?;
                for step in &format.steps {
                    // Pages of this that are not written to take no memory.
                    let mut out = vec![0; if step.is_in_place() { 0 } else { room }];
                    let len = if step.is_in_place() {
                        step.in_place(&mut bytes)
                    } else {
                        step.apply(&std::mem::take(&mut bytes), &mut out)
                    };
                    bytes = if step.is_in_place() { bytes } else { out };
                    bytes.truncate(len.map_err(|why| damaged(&why))?);
                }
                room -= bytes.len();
                strings.extend(
                    packing
                        .unpack(&bytes)
                        .filter(|found| found.len() == step)
                        .ok_or_else(|| damaged("it is not a chunk of text"))?,
                );
            }
            strings.resize(end, String::new());
        }
        Ok(Some((format.shape.to_vec(), strings)))
    }
}
