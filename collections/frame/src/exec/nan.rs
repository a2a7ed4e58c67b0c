//! Makes every NaN the same one, wherever floats are read or computed.
//!
//! Arrow orders and groups floats by their bits, so a NaN with its sign set would be a value of its own,
//! and less than any number. That is the NaN which `0.0 / 0.0` gives on x86.

use std::ops::BitAnd;

use arrow::array::{ArrayData, ArrayRef, RecordBatch, make_array};
use arrow::buffer::Buffer;
use arrow::datatypes::{ArrowNativeType, DataType};
use datafusion_common::float_semantics::has_float_leaf;

use super::batch;
use crate::fault::Res;

/// `None` if there is no other NaN than `nan`. All are the bits of floats.
fn replaced<T>(floats: &Buffer, [magnitude, infinity, nan]: [T; 3]) -> Option<Buffer>
where
    T: ArrowNativeType + BitAnd<Output = T>,
{
    let floats = floats.typed_data::<T>();
    let is_other = move |bits: T| (bits & magnitude > infinity) & (bits != nan);
    let has_other = tidemill_array::simd::run(
        #[inline(always)]
        || floats.iter().fold(false, |any, &bits| any | is_other(bits)),
    );
    has_other.then(|| floats.iter().map(|&bits| if is_other(bits) { nan } else { bits }).collect())
}

/// `None` if nothing changes.
fn changed(data: &ArrayData) -> Res<Option<ArrayData>> {
    let floats = || &data.buffers()[0];
    let floats = match data.data_type() {
        DataType::Float64 => replaced(floats(), [i64::MAX, 0x7ff << 52, 0xfff << 51]),
        DataType::Float32 => replaced(floats(), [i32::MAX, 0xff << 23, 0x1ff << 22]),
        DataType::Float16 => replaced(floats(), [i16::MAX, 0x1f << 10, 0x3f << 9]),
        _ => None,
    };
    let children = data.child_data().iter().map(changed).collect::<Res<Vec<_>>>()?;
    if floats.is_none() && children.iter().all(Option::is_none) {
        return Ok(None);
    }
    let children = children.into_iter().zip(data.child_data());
    let children = children.map(|(new, old)| new.unwrap_or_else(|| old.clone())).collect();
    let buffers = floats.map_or_else(|| data.buffers().into(), |floats| vec![floats]);
    Ok(Some(data.clone().into_builder().buffers(buffers).child_data(children).build()?))
}

pub fn unify(array: ArrayRef) -> Res<ArrayRef> {
    if !has_float_leaf(array.data_type()) {
        return Ok(array);
    }
    Ok(changed(&array.to_data())?.map_or(array, make_array))
}

pub fn unify_all(batch: RecordBatch) -> Res<RecordBatch> {
    let (schema, columns, rows) = batch.into_parts();
    batch::make(&schema, columns.into_iter().map(unify).collect::<Res<_>>()?, rows)
}
