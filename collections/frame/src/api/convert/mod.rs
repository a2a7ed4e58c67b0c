//! Frames from and to the other collections.

mod from_arrays;
mod rows;
mod to_array;

use arrow::datatypes::DataType;
use tidemill_array::DType;

use crate::fault::{Res, refuse};

/// The Arrow type whose values have the same bytes. A `bool` is a byte here.
fn storage_type(of: DType) -> Res<DataType> {
    Ok(match of {
        DType::Bool | DType::U8 => DataType::UInt8,
        DType::I8 => DataType::Int8,
        DType::U16 => DataType::UInt16,
        DType::I16 => DataType::Int16,
        DType::U32 => DataType::UInt32,
        DType::I32 => DataType::Int32,
        DType::U64 => DataType::UInt64,
        DType::I64 => DataType::Int64,
        DType::F32 => DataType::Float32,
        DType::F64 => DataType::Float64,
        other => refuse!("a frame has no column of {other}; take its real and imaginary parts"),
    })
}
