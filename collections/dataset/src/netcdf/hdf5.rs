//! Finds where and how a NetCDF-4 variable is stored.

use hdf5_reader::io::Cursor;
use hdf5_reader::messages::HdfMessage;
use hdf5_reader::messages::layout::DataLayout;
use hdf5_reader::{ByteOrder, Datatype, Hdf5File};
use netcdf_reader::NcVariable;
use tidemill_array::copy::swap_bytes;
use tidemill_array::region::Dims;
use tidemill_array::{Array, DType, Flat, Placement, Values};
use tidemill_runtime::{Error, Result};

use super::chunked::{Chunked, Filter};
use super::index::ChunkIndex;
use super::storage::Ranges;

fn is_big_endian(datatype: &Datatype) -> bool {
    match datatype {
        Datatype::FixedPoint { byte_order, .. } | Datatype::FloatingPoint { byte_order, .. } => {
            *byte_order == ByteOrder::BigEndian
        }
        Datatype::Enum { base, .. } => is_big_endian(base),
        _ => false,
    }
}

pub(super) fn array(
    hdf5: &Hdf5File,
    ranges: &Ranges,
    variable: &NcVariable,
    dtype: DType,
) -> Result<Array> {
    // The parser gives a NetCDF-4 variable's header as its offset.
    let header = ranges.parse(|| hdf5.get_or_parse_header(variable.data_offset))?;
    let (mut layout, mut space, mut big_endian, mut fill, mut filters) =
        (None, None, false, None, Vec::new());
    for message in &header.messages {
        match message {
            HdfMessage::DataLayout(found) => layout = Some(&found.layout),
            HdfMessage::Dataspace(found) => space = Some(found),
            HdfMessage::Datatype(found) => big_endian = is_big_endian(&found.datatype),
            HdfMessage::FillValue(found) => fill = fill.or_else(|| found.value.clone()),
            HdfMessage::FilterPipeline(found) => {
                filters = found.filters.iter().map(Filter::new).collect::<Result<_>>()?
            }
            HdfMessage::ExternalFiles(_) => {
                return Err(Error::format("its data is in other files"));
            }
            _ => {}
        }
    }
    let (layout, space) =
        layout.zip(space).ok_or_else(|| Error::format("its header is damaged"))?;
    let fill =
        fill.filter(|fill| fill.len() == dtype.size()).unwrap_or_else(|| vec![0; dtype.size()]);
    let (name, file, shape) = (variable.name.clone(), ranges.input.clone(), super::shape(variable));
    let in_memory = |bytes: &[u8], shape: &[usize]| {
        let mut bytes = bytes.to_vec();
        if big_endian != cfg!(target_endian = "big") {
            swap_bytes(&mut bytes, dtype.size());
        }
        Values::from_bytes(dtype, shape, &bytes).map(Array::from_ndarray)
    };

    let superblock = hdf5.superblock();
    match layout {
        DataLayout::Compact { data } => in_memory(data, &shape),
        DataLayout::Contiguous { address, .. } | DataLayout::Chunked { address, .. }
            if Cursor::is_undefined_offset(*address, superblock.offset_size)
                || shape.contains(&0) =>
        {
            in_memory(&fill, &[])?.broadcast_to(&shape)
        }
        DataLayout::Contiguous { address, .. } => {
            let placement = Placement {
                offset: address.saturating_add(ranges.base),
                record_bytes: None,
                big_endian,
            };
            Flat { name, file, shape, dtype, placement }.into_array()
        }
        DataLayout::Chunked { address, dims, chunk_indexing, .. } => {
            // Older layouts list the element's size as one more dimension.
            let chunk: Dims = dims.iter().take(shape.len()).map(|&len| len as usize).collect();
            let index = ChunkIndex::new(*address, chunk_indexing.as_ref(), superblock, space);
            Chunked {
                name,
                file,
                base: ranges.base,
                shape,
                chunk,
                dtype,
                big_endian,
                fill,
                filters,
                index,
            }
            .into_array()
        }
    }
}
