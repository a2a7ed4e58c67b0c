//! Opens NetCDF files. `netcdf-reader` parses their metadata; the elements are read here, straight
//! into leased buffers.

mod chunked;
mod hdf5;
mod index;
mod storage;
mod write;

use std::path::Path;
use std::sync::Arc;

use hdf5_reader::Hdf5File;
use netcdf_reader::classic::data::compute_record_stride;
use netcdf_reader::{NcAttrValue, NcAttribute, NcFile, NcOpenOptions, NcType, NcVariable};
use storage::Ranges;
use tidemill_array::region::Dims;
use tidemill_array::{Array, DType, Flat, Placement};
use tidemill_runtime::{Error, InputFile, Result};
pub(crate) use write::save;

use crate::variable::{Variable, unknown};
use crate::{Attr, Attrs, Dataset, Labels};

const TEXT_ELEMENTS_MAX: usize = 1 << 22;

const HDF5_MAGIC: &[u8] = b"\x89HDF\r\n\x1a\n";

/// A group of a file, as it is stored.
pub(crate) fn open(path: &Path, group: &str) -> Result<Dataset> {
    let (input, file) = InputFile::new(path)?;
    let hdf5_base = recognise(&input, &file)?;
    let ranges = Arc::new(Ranges::new(input, file, hdf5_base.unwrap_or(0)));
    let whole = Arc::new(Ranges::new(ranges.input.clone(), ranges.file.clone(), 0));
    let hdf5 =
        hdf5_base.map(|_| whole.parse(|| Hdf5File::from_storage(whole.clone()))).transpose()?;
    if let Some(hdf5) = &hdf5 {
        ranges.input.require(hdf5.superblock().eof_address)?;
    }
    let options = NcOpenOptions { chunk_cache_bytes: 0, ..NcOpenOptions::default() };
    let parsed = whole.parse(|| NcFile::from_storage_with_options(whole.clone(), options))?;
    let mut found = whole.parse(|| parsed.root_group())?;
    for name in group.split_terminator('/') {
        let missing = || {
            unknown("group", name, found.groups.iter().map(|group| &*group.name))
                .context(path.display())
        };
        found = found.groups.iter().find(|group| group.name == name).ok_or_else(missing)?;
    }
    let (variables, attrs, groups) = (
        &found.variables[..],
        &found.attributes,
        found.groups.iter().map(|group| group.name.clone()).collect(),
    );
    let record_bytes =
        if hdf5.is_some() { 0 } else { whole.parse(|| compute_record_stride(variables))? };

    let mut dataset = Dataset { attrs: convert(attrs), groups, ..Dataset::default() };
    for stored in variables {
        let name = stored.name.strip_prefix("_nc4_non_coord_").unwrap_or(&stored.name).to_owned();
        let dims = stored.dimensions.iter().map(|dim| dim.name.clone()).collect();
        if matches!(stored.dtype, NcType::Char | NcType::String) {
            match text(
                &whole,
                &parsed,
                &format!("{group}/{}", stored.name),
                &name,
                stored,
                record_bytes,
            ) {
                Ok(variable) => dataset.variables.push(variable),
                Err(why) => dataset.unreadable.push((name, why)),
            }
            continue;
        }
        let array = match (dtype(&stored.dtype), &hdf5) {
            (Err(why), _) => Err(why),
            (Ok(dtype), Some(hdf5)) => hdf5::array(hdf5, &ranges, stored, dtype),
            // A classic file that lacks part of any variable was cut short, and is not to be trusted.
            (Ok(dtype), None) => Ok(classic(&ranges.input, stored, dtype, record_bytes)?),
        };
        match array.and_then(|array| Variable::new(name.clone(), dims, array)) {
            Ok(variable) => {
                dataset.variables.push(variable.with_attrs(convert(&stored.attributes)))
            }
            Err(why) => dataset.unreadable.push((name, why)),
        }
    }
    Ok(dataset)
}

/// Where a NetCDF-4 file's HDF5 starts, or `None` for a classic file.
fn recognise(input: &InputFile, file: &tidemill_runtime::storage::Opened) -> Result<Option<u64>> {
    let bytes_at = |offset: u64| {
        let mut bytes = vec![0; input.size().saturating_sub(offset).min(8) as usize];
        input.read_at(file, &mut bytes, offset).map(|()| bytes)
    };
    let start = bytes_at(0)?;
    if start.starts_with(b"CDF") {
        return Ok(None);
    }
    let doubled = |&offset: &u64| Some((offset * 2).max(512)).filter(|&next| next < input.size());
    for offset in std::iter::successors(Some(0), doubled) {
        if bytes_at(offset)? == HDF5_MAGIC {
            return Ok(Some(offset));
        }
    }
    let what = match &start[..] {
        [] => "it is empty",
        [b'P', b'K', 3, 4, ..] => "it is a ZIP archive; unzip it and open the files inside",
        [b'G', b'R', b'I', b'B', ..] => {
            "it is GRIB; convert it with `cdo -f nc copy IN OUT`, or download NetCDF"
        }
        [0x1f, 0x8b, ..] => "it is compressed with gzip; decompress it first",
        [0x0e, 3, 0x13, 1, ..] => "it is HDF4; convert it with `h4tonccf` or `nccopy`",
        [b'<' | b'{', ..] => "it is text, perhaps the error page of a download that failed",
        _ => "it starts with neither `CDF` nor the signature of HDF5",
    };
    Err(Error::format(format_args!("{} is not a NetCDF file: {what}", input.path().display())))
}

/// A variable of strings, or of characters whose last dimension runs along each string.
fn text(
    file: &Ranges,
    parsed: &NcFile,
    path: &str,
    name: &str,
    stored: &NcVariable,
    record_bytes: u64,
) -> Result<Variable> {
    let (mut shape, path) = (shape(stored), path.trim_start_matches('/'));
    if shape
        .iter()
        .try_fold(1usize, |count, &len| count.checked_mul(len.max(1)))
        .is_none_or(|count| count > TEXT_ELEMENTS_MAX)
    {
        return Err(Error::format(format_args!(
            "it holds more than {TEXT_ELEMENTS_MAX} strings or characters"
        )));
    }
    let strings = match (&stored.dtype, shape.contains(&0)) {
        (NcType::String, true) => Vec::new(),
        (NcType::String, false) => file.parse(|| parsed.read_variable_as_strings(path))?,
        (_, is_empty) => {
            let (len, count) = (shape.pop().unwrap_or(1), shape.iter().product::<usize>());
            let mut bytes = vec![0; count * len];
            if parsed.as_classic().is_none() && !is_empty {
                bytes = file.parse(|| parsed.read_variable_raw_bytes(path))?;
            } else if !is_empty {
                let records =
                    if stored.is_record_var { stored.dimensions[0].size as usize } else { 1 };
                for (at, record) in (0..).zip(bytes.chunks_mut(count * len / records)) {
                    file.input.read_at(
                        &file.file,
                        record,
                        stored.data_offset.saturating_add(record_bytes.saturating_mul(at)),
                    )?;
                }
            }
            let string = |at: usize| {
                String::from_utf8_lossy(bytes.get(at * len..(at + 1) * len).unwrap_or_default())
                    .trim_end_matches(['\0', ' '])
                    .into()
            };
            (0..count).map(string).collect()
        }
    };
    let mut attrs = convert(&stored.attributes);
    attrs.retain(|key, _| !["_Encoding", "_FillValue"].contains(&key.as_str()));
    Variable::of_labels(
        name,
        stored.dimensions.iter().take(shape.len()).map(|dim| dim.name.clone()).collect(),
        &shape,
        Labels::Text(strings),
        attrs,
    )
}

fn shape(variable: &NcVariable) -> Dims {
    variable.dimensions.iter().map(|dim| dim.size as usize).collect()
}

fn classic(
    file: &InputFile,
    variable: &NcVariable,
    dtype: DType,
    record_bytes: u64,
) -> Result<Array> {
    let record_bytes = variable.is_record_var.then_some(record_bytes);
    let placement = Placement { offset: variable.data_offset, record_bytes, big_endian: true };
    Flat {
        name: variable.name.clone(),
        file: file.clone(),
        shape: shape(variable),
        dtype,
        placement,
    }
    .into_array()
}

fn dtype(stored: &NcType) -> Result<DType> {
    Ok(match stored {
        NcType::Byte => DType::I8,
        NcType::UByte => DType::U8,
        NcType::Short => DType::I16,
        NcType::UShort => DType::U16,
        NcType::Int => DType::I32,
        NcType::UInt => DType::U32,
        NcType::Int64 => DType::I64,
        NcType::UInt64 => DType::U64,
        NcType::Float => DType::F32,
        NcType::Double => DType::F64,
        NcType::Enum { base, .. } => return dtype(base),

        _ => return Err(Error::format("it has a user-defined type")),
    })
}

fn convert(attributes: &[NcAttribute]) -> Attrs {
    let convert = |NcAttribute { name, value }: &NcAttribute| {
        let attr: Attr = match value.clone() {
            NcAttrValue::Chars(text) => text.trim_end_matches('\0').into(),
            NcAttrValue::Strings(texts) => texts.join("\n").into(),
            NcAttrValue::Bytes(numbers) => numbers.into(),
            NcAttrValue::UBytes(numbers) => numbers.into(),
            NcAttrValue::Shorts(numbers) => numbers.into(),
            NcAttrValue::UShorts(numbers) => numbers.into(),
            NcAttrValue::Ints(numbers) => numbers.into(),
            NcAttrValue::UInts(numbers) => numbers.into(),
            NcAttrValue::Int64s(numbers) => numbers.into(),
            NcAttrValue::UInt64s(numbers) => numbers.into(),
            NcAttrValue::Floats(numbers) => numbers.into(),
            NcAttrValue::Doubles(numbers) => numbers.into(),
            NcAttrValue::UserDefined { .. } => return None,
        };
        Some((name.clone(), attr))
    };
    attributes.iter().filter_map(convert).collect()
}
