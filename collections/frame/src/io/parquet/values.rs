//! The values of a dictionary or of a plain page, and the arrays that are gathered from them.

use std::rc::Rc;
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryViewArray, make_view};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow::datatypes::{ArrowNativeType, DataType};
use bytes::Bytes;
use parquet::basic::{Encoding, Type};
use parquet::file::metadata::ColumnChunkMetaData;

use crate::exec::batch;
use crate::fault::{Res, refuse};

/// The code of a null.
pub const NULL: u32 = u32::MAX;
const INLINE_BYTES_MAX: u32 = 12;

/// How stored values become an array's.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Of 4 or 8 bytes, as they are.
    Same(usize),
    /// Decimals of 4 or 8 bytes.
    Widened(usize),
    BigEndian(usize),
    Bytes {
        is_text: bool,
    },
}

impl Kind {
    pub fn width(self) -> Option<usize> {
        match self {
            Self::Same(width) | Self::Widened(width) | Self::BigEndian(width) => Some(width),
            Self::Bytes { .. } => None,
        }
    }

    /// `None` for a chunk that is left to the library.
    pub fn of(chunk: &ColumnChunkMetaData, to: &DataType) -> Option<Self> {
        #[expect(deprecated)]
        let is_known = |encoding| {
            use Encoding::*;
            matches!(encoding, PLAIN | PLAIN_DICTIONARY | RLE_DICTIONARY | RLE | BIT_PACKED)
        };
        let column = chunk.encodings().all(is_known).then(|| chunk.column_descr())?;
        use DataType::*;
        Some(match (column.physical_type(), to) {
            _ if column.max_rep_level() > 0 || column.max_def_level() > 1 => return None,
            (Type::INT32, Int32 | UInt32 | Date32) | (Type::FLOAT, Float32) => Self::Same(4),
            (Type::INT64, Int64 | UInt64 | Timestamp(..)) | (Type::DOUBLE, Float64) => {
                Self::Same(8)
            }
            (Type::INT32, Decimal128(..)) => Self::Widened(4),
            (Type::INT64, Decimal128(..)) => Self::Widened(8),
            (Type::FIXED_LEN_BYTE_ARRAY, Decimal128(..)) => match column.type_length() {
                width @ 1..=16 => Self::BigEndian(width as usize),
                _ => return None,
            },
            (Type::BYTE_ARRAY, Utf8View | BinaryView) => Self::Bytes { is_text: *to == Utf8View },
            _ => return None,
        })
    }
}

pub struct Values {
    bytes: Buffer,
    /// Of strings. Those that are not inline point into `bytes`.
    views: Vec<u128>,
    has_long: bool,
    pub len: usize,
}

impl Values {
    /// The first values of `bytes`, up to `most`.
    pub fn new(kind: Kind, bytes: Bytes, most: usize) -> Res<Self> {
        let (mut views, mut has_long, mut rest) = (Vec::new(), false, &bytes[..]);
        let len = match kind.width() {
            Some(width) => most.min(bytes.len() / width),
            None => {
                // The bytes of a short length are ASCII too.
                let needs_check = kind == Kind::Bytes { is_text: true } && !bytes.is_ascii();
                views.reserve(most.min(bytes.len() / 4));
                while views.len() < most
                    && let Some((len, after)) = rest.split_first_chunk()
                    && let Some((value, after)) =
                        after.split_at_checked(u32::from_le_bytes(*len) as usize)
                {
                    if needs_check && simdutf8::basic::from_utf8(value).is_err() {
                        refuse!("its text is not UTF-8");
                    }
                    let start = bytes.len() - after.len() - value.len();
                    views.push(make_view(
                        value,
                        0,
                        u32::try_from(start).expect("a page is under 2 GiB"),
                    ));
                    (has_long, rest) =
                        (has_long | (value.len() > INLINE_BYTES_MAX as usize), after);
                }
                views.len()
            }
        };
        Ok(Self { bytes: bytes.into(), views, has_long, len })
    }

    pub fn memory(&self) -> usize {
        self.bytes.len() + 16 * self.views.capacity()
    }
}

/// Some rows of a column, not yet copied.
#[derive(Default)]
pub struct Cells {
    /// Each row's place among the values of its part.
    pub codes: Vec<u32>,
    /// Each with the row at which it ends.
    pub parts: Vec<(Rc<Values>, usize)>,
    pub has_nulls: bool,
}

impl Cells {
    /// Adds the value of each row of a part that is wanted. A null is past the end of any `values`.
    #[inline(always)]
    fn gather<V: Copy, T: ArrowNativeType>(
        &self,
        mut rows: Option<&[u32]>,
        values: impl Fn(&Values) -> &[V],
        convert: impl Fn(V, usize) -> T,
    ) -> Buffer {
        let (codes, mut start) = (&self.codes[..], 0);
        let mut out = Vec::with_capacity(rows.map_or(codes.len(), <[u32]>::len));
        for (at, (part, end)) in self.parts.iter().enumerate() {
            let values = values(part);
            let value =
                |code: u32| values.get(code as usize).map_or_else(T::default, |&v| convert(v, at));
            match &mut rows {
                None => out.extend(codes[start..*end].iter().map(|&code| value(code))),
                Some(rows) => {
                    let own = rows.split_off(..rows.partition_point(|&row| (row as usize) < *end));
                    out.extend(
                        own.unwrap_or_default().iter().map(|&row| value(codes[row as usize])),
                    );
                }
            }
            start = *end;
        }
        out.into()
    }

    fn fixed<const N: usize, T: ArrowNativeType>(
        &self,
        rows: Option<&[u32]>,
        convert: impl Fn([u8; N]) -> T,
    ) -> Buffer {
        self.gather(rows, |values| values.bytes.as_chunks().0, |bytes, _| convert(bytes))
    }

    /// All the rows, or these, which rise.
    pub fn array(&self, kind: Kind, of: &DataType, rows: Option<&[u32]>) -> Res<ArrayRef> {
        let len = rows.map_or(self.codes.len(), <[u32]>::len);
        let is_valid = |at: usize| self.codes[rows.map_or(at, |rows| rows[at] as usize)] != NULL;
        let nulls =
            self.has_nulls.then(|| NullBuffer::new(BooleanBuffer::collect_bool(len, is_valid)));
        macro_rules! big_endian {
            ($width:ident: $($each:literal)+) => {
                match $width {
                    $($each => self.fixed::<$each, _>(rows, |bytes| {
                        let mut wide = [0; 16];
                        wide[..$each].copy_from_slice(&bytes);
                        i128::from_be_bytes(wide) >> (128 - 8 * $each)
                    }),)+
                    _ => unreachable!("no decimal is wider"),
                }
            };
        }
        let values = match kind {
            Kind::Same(4) => self.fixed(rows, i32::from_le_bytes),
            Kind::Same(_) => self.fixed(rows, i64::from_le_bytes),
            Kind::Widened(4) => self.fixed(rows, |bytes| i128::from(i32::from_le_bytes(bytes))),
            Kind::Widened(_) => self.fixed(rows, |bytes| i128::from(i64::from_le_bytes(bytes))),
            Kind::BigEndian(width) => big_endian!(width: 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16),
            Kind::Bytes { is_text } => return Ok(self.strings(is_text, rows, nulls)),
        };
        batch::fixed(of, len, values, nulls)
    }

    fn strings(&self, is_text: bool, rows: Option<&[u32]>, nulls: Option<NullBuffer>) -> ArrayRef {
        let in_buffer = |view: u128, part: usize| {
            view | if view as u32 > INLINE_BYTES_MAX { (part as u128) << 64 } else { 0 }
        };
        let views = self.gather(rows, |values| &values.views[..], in_buffer);
        let has_long = self.parts.iter().any(|(part, _)| part.has_long);
        let buffers = self.parts.iter().filter(|_| has_long).map(|(part, _)| part.bytes.clone());
        // SAFETY: each view is empty, or `Values::new` made it of bytes that lie in its part's buffer
        // and checked that they are UTF-8 if they are text.
        #[allow(unsafe_code)]
        unsafe {
            let array =
                BinaryViewArray::new_unchecked(views.into(), Vec::from_iter(buffers).into(), nulls);
            if is_text { Arc::new(array.to_string_view_unchecked()) } else { Arc::new(array) }
        }
    }
}
