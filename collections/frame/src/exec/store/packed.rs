//! Batches with their columns narrowed, for rows that wait in a sort, an exchange or a join. Most take
//! a quarter of the room, and narrowing them costs less than the pages that it saves.
//!
//! A packed batch is a [`Head`], and then for each column a [`Column`], its null bits if it has any,
//! and its values. Each of those is padded to the [`ALIGNMENT`].

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray, RecordBatch, make_view};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow::datatypes::{DataType, SchemaRef};
use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use tidemill_array::simd;

use super::narrow::{self, Narrow};
use super::{ALIGNMENT, Encoded, decode_all};
use crate::exec::batch;
use crate::fault::Res;

/// No Arrow message starts with this.
const MARK: u64 = u64::from_le_bytes(*b"narrowed");

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Head {
    mark: u64,
    pub rows: u64,
    /// Of the whole batch, as it is and once it is unpacked.
    pub len: u64,
    pub unpacked_bytes: u64,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Column {
    /// Of all that follows.
    len: u64,
    form: u32,
    has_nulls: u32,
    narrow: Narrow,
}

// The forms of a column's values.
const MESSAGE: u32 = 0;
const RAW: u32 = 1;
const INTEGERS: u32 = 2;
/// The narrowed lengths of strings, and then their bytes.
const STRINGS: u32 = 3;
/// Floats as integers. The forms after it are those of the further scales.
const SCALED: u32 = 4;

/// A batch that is packed a column at a time.
pub struct Packer {
    bytes: Vec<u8>,
    head: Head,
}

fn pad(bytes: &mut Vec<u8>) {
    bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
}

/// Values of 4, 8 or 16 bytes as integers, if they all fit.
#[inline(always)]
fn integers(bytes: &[u8], width: usize, nulls: Option<&NullBuffer>) -> Option<Vec<i64>> {
    let mut all = vec![0; bytes.len() / width];
    match width {
        4 => all
            .iter_mut()
            .zip(bytes.as_chunks().0)
            .for_each(|(to, &from)| *to = i32::from_ne_bytes(from).into()),
        8 => bytemuck::cast_slice_mut(&mut all).copy_from_slice(bytes),
        _ => {
            let mut lost = 0;
            for (to, &from) in all.iter_mut().zip(bytes.as_chunks().0) {
                let wide = i128::from_ne_bytes(from);
                (*to, lost) = (wide as i64, lost | (wide >> 64) as i64 ^ wide as i64 >> 63);
            }
            if lost != 0 {
                return None;
            }
        }
    }
    // What lies under a null must not widen the range.
    if let Some(nulls) = nulls {
        let valid = nulls.valid_indices().next().map_or(0, |row| all[row]);
        (!nulls.inner()).set_indices().for_each(|row| all[row] = valid);
    }
    Some(all)
}

impl Packer {
    pub fn new(rows: usize) -> Self {
        let head = Head { mark: MARK, rows: rows as u64, len: 0, unpacked_bytes: 0 };
        Self { bytes: bytes_of(&head).into(), head }
    }

    pub fn all(batch: &RecordBatch) -> Res<Encoded> {
        let mut packer = Self::new(batch.num_rows());
        batch.columns().iter().try_for_each(|column| packer.push(column))?;
        Ok(packer.finish())
    }

    #[inline(always)]
    fn push_fixed(&mut self, bytes: &[u8], width: usize, array: &ArrayRef) -> (u32, Narrow) {
        if let Some(mut all) = integers(bytes, width, array.nulls()) {
            let scale = if *array.data_type() == DataType::Float64 {
                narrow::scale(&mut all)
            } else {
                None
            };
            let narrow = Narrow::of(&all);
            if (narrow.width as usize) < width {
                narrow.write(&all, &mut self.bytes);
                return (scale.map_or(INTEGERS, |scale| SCALED + scale as u32), narrow);
            }
        }
        self.bytes.extend_from_slice(bytes);
        (RAW, Narrow::default())
    }

    fn push_strings(&mut self, strings: &BinaryViewArray) -> (u32, Narrow) {
        let lens =
            Vec::from_iter(strings.iter().map(|value| value.map_or(0, |value| value.len() as i64)));
        let narrow = Narrow::of(&lens);
        narrow.write(&lens, &mut self.bytes);
        self.bytes.reserve(lens.iter().sum::<i64>() as usize + ALIGNMENT);
        strings.iter().flatten().for_each(|value| self.bytes.extend_from_slice(value));
        (STRINGS, narrow)
    }

    pub fn push(&mut self, array: &ArrayRef) -> Res {
        let (start, mut column, bytes) =
            (self.bytes.len(), Column::default(), batch::array_bytes(array));
        self.bytes.extend(bytes_of(&column));
        self.head.unpacked_bytes += bytes as u64;
        let strings = match array.data_type() {
            DataType::Utf8View => Some(array.as_string_view().clone().to_binary_view()),
            _ => array.as_binary_view_opt().cloned(),
        };
        let width = strings.as_ref().map_or(array.data_type().primitive_width(), |_| Some(16));
        // A view cannot point further into its buffer.
        if let Some(width @ (4 | 8 | 16)) = width.filter(|_| bytes < 1 << 31) {
            if let Some(nulls) = array.nulls().filter(|nulls| nulls.null_count() > 0) {
                self.bytes.extend(&nulls.inner().sliced()[..array.len().div_ceil(8)]);
                pad(&mut self.bytes);
                column.has_nulls = 1;
            }
            (column.form, column.narrow) =
                match strings.filter(|own| own.total_buffer_bytes_used() > 0) {
                    Some(strings) => self.push_strings(&strings),
                    None => {
                        let values = batch::fixed_bytes(array);
                        simd::run(
                            #[inline(always)]
                            || self.push_fixed(values, width, array),
                        )
                    }
                };
        } else {
            let (message, at) = (Encoded::new(&batch::lone(array.clone())?)?, self.bytes.len());
            self.bytes.resize(at + message.len(), 0);
            message.write(&mut self.bytes[at..]);
        }
        pad(&mut self.bytes);
        column.len = (self.bytes.len() - start - size_of::<Column>()) as u64;
        self.bytes[start..][..size_of::<Column>()].copy_from_slice(bytes_of(&column));
        Ok(())
    }

    pub fn finish(mut self) -> Encoded {
        self.head.len = self.bytes.len() as u64;
        self.bytes[..size_of::<Head>()].copy_from_slice(bytes_of(&self.head));
        self.bytes.shrink_to_fit();
        Encoded::raw(self.bytes.into(), self.head.unpacked_bytes as usize)
    }
}

/// The head of the packed batch that `bytes` start with, if they do.
pub fn head(bytes: &[u8]) -> Option<Head> {
    Some(pod_read_unaligned::<Head>(bytes.get(..size_of::<Head>())?))
        .filter(|head| head.mark == MARK)
}

fn unpack_column(of: &DataType, rows: usize, column: Column, mut bytes: Buffer) -> Res<ArrayRef> {
    if column.form == MESSAGE {
        return Ok(decode_all(&batch::unnamed([of.clone()]), bytes)?[0].column(0).clone());
    }
    let nulls = (column.has_nulls == 1).then(|| {
        let bits = Buffer::from(&bytes[..rows.div_ceil(8)]);
        bytes.advance(bits.len().next_multiple_of(ALIGNMENT));
        NullBuffer::new(BooleanBuffer::new(bits, 0, rows))
    });
    let (narrow, width, mut text) = (column.narrow, of.primitive_width(), Vec::new());
    let values: Buffer = match (column.form, width) {
        (RAW, _) => bytes.slice_with_length(0, rows * width.unwrap_or(16)),
        (INTEGERS, Some(4)) => narrow.read(&bytes, rows, |value| value as i32).into(),
        (INTEGERS, Some(8)) => narrow.read(&bytes, rows, |value| value).into(),
        (INTEGERS, _) => narrow.read(&bytes, rows, i128::from).into(),
        (STRINGS, _) => {
            let (lens, mut at) = (narrow.read(&bytes, rows, |len| len as usize), 0);
            text.push(bytes.slice_with_length(rows * narrow.width as usize, lens.iter().sum()));
            let view = |&len: &usize| {
                at += len;
                make_view(&text[0][at - len..at], 0, (at - len) as u32)
            };
            Vec::from_iter(lens.iter().map(view)).into()
        }
        (form, _) => narrow
            .read(&bytes, rows, |value| narrow::unscaled(value, (form - SCALED) as usize))
            .into(),
    };
    if width.is_some() {
        return batch::fixed(of, rows, values, nulls);
    }
    // SAFETY: these are the strings that `Packer` took from a valid array of this type, and the bytes
    // are either still in this process's memory or have passed their checksum. Views that were
    // stored as they are, are all inline.
    #[allow(unsafe_code)]
    unsafe {
        let array = BinaryViewArray::new_unchecked(values.into(), text.into(), nulls);
        Ok(if *of == DataType::Utf8View {
            Arc::new(array.to_string_view_unchecked())
        } else {
            Arc::new(array)
        })
    }
}

/// The columns of a packed batch of `schema` that are `wanted`.
pub fn unpack(
    schema: &SchemaRef,
    head: Head,
    bytes: &Buffer,
    wanted: impl Fn(usize) -> bool,
) -> Res<Vec<ArrayRef>> {
    let (mut at, mut arrays) = (size_of::<Head>(), Vec::new());
    for (place, field) in schema.fields().iter().enumerate() {
        let column: Column = pod_read_unaligned(&bytes[at..][..size_of::<Column>()]);
        let (start, len) = (at + size_of::<Column>(), column.len as usize);
        if wanted(place) {
            arrays.push(unpack_column(
                field.data_type(),
                head.rows as usize,
                column,
                bytes.slice_with_length(start, len),
            )?);
        }
        at = start + len;
    }
    Ok(arrays)
}

#[cfg(test)]
mod tests {
    use arrow::array::{
        BooleanArray, Decimal128Array, Float64Array, Int32Array, Int64Array, StringViewArray,
    };

    use super::*;

    fn round_trip(columns: Vec<ArrayRef>) -> usize {
        let schema = batch::unnamed(columns.iter().map(|column| column.data_type().clone()));
        let rows = columns[0].len();
        let batch = batch::make(&schema, columns, rows).unwrap().slice(rows / 3, rows - rows / 3);
        let packed = Packer::all(&batch).unwrap();
        let mut bytes = arrow::buffer::MutableBuffer::from_len_zeroed(packed.len());
        packed.write(&mut bytes);
        let back = decode_all(&schema, bytes.into()).unwrap().remove(0);
        back.columns().iter().for_each(|column| column.to_data().validate_full().unwrap());
        assert_eq!(back, batch);
        packed.len()
    }

    #[test]
    fn every_value_comes_back_to_the_bit() {
        const ODD: [f64; 7] =
            [-0.0, f64::NAN, f64::INFINITY, f64::MAX, f64::MIN_POSITIVE, 0.1 + 0.2, -9e15];
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..2000 {
            let (rows, gaps, base, drop, shift) =
                (rng.usize(..70), rng.u8(..4), rng.i64(..), rng.u32(..64), rng.u32(..40));
            let base = base >> rng.u32(..64);
            let mut value =
                || (rng.u8(..3) >= gaps).then(|| base.wrapping_add(rng.i64(..) >> drop << shift));
            let values = Vec::from_iter((0..rows).map(|_| value()));
            let each = || values.iter().copied();
            let float = |x: i64| {
                if x % 97 == 0 { ODD[rows % 7] } else { x as f64 / 10f64.powi(rows as i32 % 8) }
            };
            let text = |x: i64| "é7".repeat(x.unsigned_abs() as usize % (1 + rows % 9));
            round_trip(vec![
                Arc::new(Int64Array::from_iter(each())),
                Arc::new(Int32Array::from_iter(each().map(|x| x.map(|x| x as i32)))),
                Arc::new(Decimal128Array::from_iter(
                    each().map(|x| x.map(|x| i128::from(x) << (rows % 3))),
                )),
                Arc::new(Float64Array::from_iter(each().map(|x| x.map(float)))),
                Arc::new(StringViewArray::from_iter(each().map(|x| x.map(text)))),
                Arc::new(BooleanArray::from_iter(each().map(|x| x.map(|x| x > base)))),
            ]);
        }
    }

    #[test]
    fn prices_and_flags_take_a_few_bytes() {
        let prices =
            Float64Array::from_iter_values((0..3000).map(|cents| f64::from(cents) / 100.0));
        let flags = StringViewArray::from_iter_values((0..3000).map(|row| ["Y", "N"][row % 2]));
        assert!(round_trip(vec![Arc::new(prices), Arc::new(flags)]) < 3 * 2000 + 128);
    }
}
