//! Making, measuring and cutting Arrow batches.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, GenericByteViewArray, RecordBatch};
use arrow::array::{RecordBatchOptions, UInt32Array};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{ByteViewType, DataType, Field, Schema, SchemaRef};

use crate::fault::Res;

/// The schema that batches of `schema` have: every column may hold nulls.
pub fn loose(schema: &Schema) -> SchemaRef {
    schema_of(schema.fields().iter().map(|field| (field.name(), field.data_type().clone())))
}

pub fn schema_of<N: Into<String>>(columns: impl IntoIterator<Item = (N, DataType)>) -> SchemaRef {
    let fields = columns.into_iter().map(|(name, of)| Field::new(name, of, true));
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

/// A schema whose names do not matter.
pub fn unnamed(types: impl IntoIterator<Item = DataType>) -> SchemaRef {
    schema_of(types.into_iter().enumerate().map(|(at, of)| (format!("c{at}"), of)))
}

/// `array` as another type. A value that does not fit is an error, not a null.
pub fn cast(array: &ArrayRef, to: &DataType) -> Res<ArrayRef> {
    if array.data_type() == to {
        return Ok(array.clone());
    }
    Ok(cast_with_options(array, to, &CastOptions { safe: false, ..CastOptions::default() })?)
}

/// A batch of `schema`, to whose types the columns are cast.
pub fn make(schema: &SchemaRef, mut columns: Vec<ArrayRef>, rows: usize) -> Res<RecordBatch> {
    for (column, field) in columns.iter_mut().zip(schema.fields()) {
        if column.data_type() != field.data_type() {
            *column = cast(column, field.data_type())?;
        }
    }
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
}

pub fn take(array: &dyn Array, rows: &UInt32Array) -> Res<ArrayRef> {
    Ok(arrow::compute::take(array, rows, None)?)
}

/// All of `array`, or these rows of it.
pub fn pick(array: &ArrayRef, rows: Option<&UInt32Array>) -> Res<ArrayRef> {
    rows.map_or_else(|| Ok(array.clone()), |rows| take(array, rows))
}

pub fn concat(arrays: &[ArrayRef], of: &DataType) -> Res<ArrayRef> {
    Ok(match arrays {
        [] => arrow::array::new_empty_array(of),
        [one] => one.clone(),
        _ => arrow::compute::concat(&arrays.iter().map(|array| &**array).collect::<Vec<_>>())?,
    })
}

/// What an array takes once it shares nothing with another.
pub fn array_bytes(array: &dyn Array) -> usize {
    fn of_views<T: ByteViewType>(array: &GenericByteViewArray<T>) -> usize {
        let long = !array.data_buffers().is_empty();
        16 * array.len() + if long { array.total_buffer_bytes_used() } else { 0 }
    }
    let nulls = array.nulls().map_or(0, |nulls| nulls.len() / 8);
    nulls
        + match array.data_type() {
            DataType::Utf8View => of_views(array.as_string_view()),
            DataType::BinaryView => of_views(array.as_binary_view()),
            DataType::Struct(_) => array.as_struct().columns().iter().map(|c| array_bytes(c)).sum(),
            DataType::List(_) => {
                let (list, ends) = (array.as_list::<i32>(), array.as_list::<i32>().value_offsets());
                let (first, last) = (ends[0] as usize, ends[list.len()] as usize);
                4 * list.len() + array_bytes(&list.values().slice(first, last - first))
            }
            other => other.primitive_width().map_or_else(
                || array.to_data().get_slice_memory_size().unwrap_or(0),
                |width| width * array.len(),
            ),
        }
}

pub fn bytes(batch: &RecordBatch) -> usize {
    batch.columns().iter().map(|column| array_bytes(column)).sum()
}

/// Lets go of the strings that an array of views holds on to and does not show.
pub fn compact(array: &ArrayRef) -> ArrayRef {
    fn of_views<T: ByteViewType>(array: &GenericByteViewArray<T>) -> Option<ArrayRef> {
        let held: usize = array.data_buffers().iter().map(|buffer| buffer.len()).sum();
        let wasteful = held > 0 && held > array.total_buffer_bytes_used() / 8 * 9;
        wasteful.then(|| Arc::new(array.gc()) as _)
    }
    let compacted = match array.data_type() {
        DataType::Utf8View => of_views(array.as_string_view()),
        DataType::BinaryView => of_views(array.as_binary_view()),
        _ => None,
    };
    compacted.unwrap_or_else(|| array.clone())
}

/// A copy that shares no memory with `array`.
pub fn owned(array: &ArrayRef) -> Res<ArrayRef> {
    Ok(match array.data_type() {
        DataType::Utf8View => Arc::new(array.as_string_view().gc()),
        DataType::BinaryView => Arc::new(array.as_binary_view().gc()),
        _ => take(array, &UInt32Array::from_iter_values(0..array.len() as u32))?,
    })
}

/// Calls `visit` with slices of at most `most` bytes, or of one row, and the size of each.
pub fn each_slice(
    batch: RecordBatch,
    most: usize,
    visit: &mut dyn FnMut(RecordBatch, usize) -> Res,
) -> Res {
    let (size, rows) = (bytes(&batch), batch.num_rows());
    if size <= most || rows <= 1 {
        return visit(batch, size);
    }
    let step = rows.div_ceil(size.div_ceil(most)).min(rows.div_ceil(2));
    let mut slices = (0..rows).step_by(step).map(|at| batch.slice(at, step.min(rows - at)));
    slices.try_for_each(|slice| each_slice(slice, most, visit))
}

/// A batch in slices of `rows`.
pub fn slices(batch: RecordBatch, rows: usize) -> impl Iterator<Item = RecordBatch> {
    let len = batch.num_rows();
    (0..len).step_by(rows).map(move |at| batch.slice(at, rows.min(len - at)))
}

/// A batch of one column.
pub fn lone(array: ArrayRef) -> Res<RecordBatch> {
    make(&unnamed([array.data_type().clone()]), vec![array.clone()], array.len())
}

/// The values of an array of numbers or times, or the views of one of strings.
pub fn fixed_bytes(array: &dyn Array) -> &arrow::buffer::Buffer {
    arrow::array::downcast_primitive_array!(
        array => array.values().inner(),
        DataType::Utf8View => array.as_string_view().views().inner(),
        _ => array.as_binary_view().views().inner(),
    )
}

/// A column of numbers or times with these bytes.
pub fn fixed(
    of: &DataType,
    rows: usize,
    values: arrow::buffer::Buffer,
    nulls: Option<arrow::buffer::NullBuffer>,
) -> Res<ArrayRef> {
    let data = arrow::array::ArrayData::builder(of.clone()).len(rows).add_buffer(values);
    Ok(arrow::array::make_array(data.nulls(nulls).align_buffers(true).build()?))
}

/// The width and the bytes of a column of plain numbers or times without nulls.
pub fn plain(array: &dyn Array) -> Option<(usize, &[u8])> {
    let width = array.data_type().primitive_width().filter(|_| array.null_count() == 0)?;
    Some((width, fixed_bytes(array)))
}

pub fn append_nulls(
    all: &mut arrow::array::NullBufferBuilder,
    array: &dyn Array,
    rows: std::ops::Range<usize>,
) {
    match array.nulls().filter(|own| own.null_count() > 0) {
        Some(own) => all.append_buffer(&own.slice(rows.start, rows.len())),
        None => all.append_n_non_nulls(rows.len()),
    }
}

/// Adds to `sums` about what each row of an array takes.
pub fn add_row_bytes(array: &dyn Array, sums: &mut [u32]) {
    let mut add = |each: &mut dyn Iterator<Item = usize>| {
        let both = sums.iter_mut().zip(each);
        both.for_each(|(sum, own)| *sum = sum.saturating_add(own.try_into().unwrap_or(u32::MAX)));
    };
    let (bytes, rows) = (array_bytes(array), array.len().max(1));
    let of_view = |view: &u128| 16 + *view as u32 as usize;
    match array.data_type() {
        DataType::Utf8View if bytes > 17 * rows => {
            add(&mut array.as_string_view().views().iter().map(of_view))
        }
        DataType::BinaryView if bytes > 17 * rows => {
            add(&mut array.as_binary_view().views().iter().map(of_view))
        }
        DataType::Struct(_) => {
            array.as_struct().columns().iter().for_each(|own| add_row_bytes(own, sums))
        }
        DataType::List(_) => {
            let lens = || array.as_list::<i32>().offsets().lengths();
            let each = bytes.div_ceil(rows + lens().sum::<usize>());
            add(&mut lens().map(|len| (len + 1) * each));
        }
        _ => sums.iter_mut().for_each(|sum| *sum = sum.saturating_add((bytes / rows) as u32)),
    }
}

/// Whether all rows are seen at a glance to be the same.
pub fn is_constant(array: &dyn Array) -> bool {
    plain(array).is_some_and(|(width, bytes)| {
        bytes.len() >= width && bytes[width..] == bytes[..bytes.len() - width]
    })
}

/// Cuts batches for a step whose rows may come out far wider than they go in, into as many rows as
/// have been seen to fit.
pub struct Stride(usize);

impl Stride {
    pub fn new() -> Self {
        Self(16)
    }

    /// `visit` returns how many bytes it made of a slice, which should be about `most`.
    pub fn each(
        &mut self,
        batch: RecordBatch,
        most: usize,
        visit: &mut dyn FnMut(RecordBatch) -> Res<usize>,
    ) -> Res {
        let (mut start, len) = (0, batch.num_rows());
        while let rows @ 1.. = self.0.min(len - start) {
            let made = visit(if rows == len { batch.clone() } else { batch.slice(start, rows) })?;
            self.0 = self.0.saturating_mul(32).min(most / (made / rows).max(1)).max(1);
            start += rows;
        }
        Ok(())
    }
}
