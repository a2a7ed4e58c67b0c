//! Lengthens the arrays of a group. The new store is put together beside the old one, with hard links to the
//! files that stay, and then takes its place: so a reader sees all of the change or none of it.

use std::path::Path;

use serde_json::{Value, json};
use tidemill_runtime::{Error, Result};

use super::codec::Step;
use super::node::read_json;
use super::write::Contents;
use super::{Compression, Encoding, Entry, MARKS, Node, Version};
use crate::io::save::Kept;
use crate::{Array, Save};

/// Adds the chunks of `more`, and the last of the stored array's if they are not full.
fn lengthen(
    contents: &mut Contents,
    node: &Node,
    name: &str,
    axis: usize,
    more: &Array,
) -> Result<()> {
    let (format, old) = (node.format(node.metadata())?, node.array()?);
    let compression = match format.steps[..] {
        [] => Some(Compression::None),
        [Step::Zstd] => Some(Compression::Zstd(1)),
        [Step::Blosc] => Some(Compression::Blosc(5)),
        _ => None,
    };
    let plain_shards = format.shards.as_ref().is_none_or(|shards| {
        !shards.index_first && shards.index_steps == [Step::Crc32c] && shards.order.is_sorted()
    });
    let compression =
        compression.filter(|_| plain_shards && format.order.is_sorted()).ok_or_else(|| {
            Error::invalid(
                "its codecs can be read but not written; convert the store to zstd or blosc first",
            )
        })?;
    if old.dtype().promote(more.dtype()) != old.dtype()
        && !(old.dtype().is_float() && more.dtype().is_float())
    {
        return Err(Error::invalid(format_args!(
            "it is stored as {}, which cannot hold {}",
            old.dtype(),
            more.dtype()
        )));
    }
    let whole = Array::concatenate([&old, &more.astype(old.dtype())], axis as isize)?;
    let shard = format.shards.map(|shards| {
        shards.counts.iter().zip(&format.chunk).map(|(count, len)| count * len).collect()
    });
    let mut encoding = Encoding {
        folder: format!("{name}/"),
        keys: format.keys,
        first: vec![0; old.ndim()],
        chunk: format.chunk,
        shard,
        size: old.dtype().size(),
        compression,
    };
    let step = encoding.file_lens()[axis];
    encoding.first[axis] = old.shape()[axis] / step;
    let tail = whole.slice_axis(axis as isize, encoding.first[axis] * step..)?;
    contents.arrays.push(encoding.writing(&tail)?);
    let (file, mut metadata) = read_json(node.file.path())?;
    metadata["shape"] = json!(whole.shape());
    contents.metadata.insert(
        format!("{name}/{}", file.path().file_name().unwrap_or_default().display()),
        metadata,
    );
    Ok(())
}

/// The lazy appending to a group. Each of `longer` is the name of an array, an axis, and what follows along that.
/// Each of `replaced` takes the place of the array of its name. Everything else stays.
///
/// # Errors
/// If an array is missing, does not fit, or uses a codec other than zstd or blosc.
pub fn append_to_group(
    path: impl AsRef<Path>,
    longer: &[(&str, usize, Array)],
    replaced: Vec<Entry>,
) -> Result<Save> {
    let (path, mut contents) = (path.as_ref(), Contents::default());
    let group = Node::open(path)?;
    let (members, mut kept) =
        (group.members()?, Kept { read: vec![group.file.clone()], replaced: Vec::new() });
    let mut open = |name: &str| {
        let known = members
            .iter()
            .find(|known| *known == name)
            .ok_or_else(|| Error::invalid("the store does not have it"))?;
        Node::open(path.join(known)).inspect(|node| kept.read.push(node.file.clone()))
    };
    let failed = |name: &str, error: Error| {
        error.context(format_args!("cannot append to `{name}` in {}", path.display()))
    };
    for (name, axis, more) in longer {
        open(name)
            .and_then(|node| lengthen(&mut contents, &node, name, *axis, more))
            .map_err(|error| failed(name, error))?;
    }
    for mut entry in replaced {
        entry.options.version = group.version();
        open(&entry.name)
            .and_then(|_| contents.add(&entry))
            .map_err(|error| failed(&entry.name, error))?;
        kept.replaced.push(entry.name);
    }
    let (name, pointer) = if group.version() == Version::V2 {
        (".zmetadata", "/metadata")
    } else {
        (MARKS[0], "/consolidated_metadata/metadata")
    };
    if tidemill_runtime::storage::is_file(&path.join(name))? {
        let (_, mut all) = read_json(&path.join(name))?;
        if let Some(Value::Object(copies)) = all.pointer_mut(pointer) {
            copies.extend(
                contents.metadata.iter().map(|(name, value)| {
                    (name.trim_end_matches("/zarr.json").into(), value.clone())
                }),
            );
        }
        contents.metadata.insert(name.into(), all);
    }
    Ok(contents.save(path, Some(kept)))
}
