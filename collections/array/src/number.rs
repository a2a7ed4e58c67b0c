//! The Rust types behind each [`DType`], and conversions between them.

use bytemuck::{Pod, Zeroable};
use num_complex::{Complex32, Complex64};

use crate::{DType, Scalar};

/// A `bool` that any byte is valid for, so that buffers can be viewed as it. Kernels write 0 or 1.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd, Pod, Zeroable)]
#[repr(transparent)]
pub struct Flag(pub u8);

impl From<bool> for Flag {
    #[inline(always)]
    fn from(value: bool) -> Self {
        Self(value.into())
    }
}

/// An element as kernels see it. Conversions are Rust's `as`; a complex number loses its imaginary
/// part, and anything but zero is true.
pub trait Number: Pod + PartialEq + Send + Sync {
    fn from_i64(value: i64) -> Self;
    fn from_u64(value: u64) -> Self;
    fn from_f64(value: f64) -> Self;
    #[inline(always)]
    fn from_parts(re: f64, _im: f64) -> Self {
        Self::from_f64(re)
    }
    fn to<B: Number>(self) -> B;
}

macro_rules! numbers {
    ($($($T:ty),+ => $via:ident;)+) => {$($(
        impl Number for $T {
            #[inline(always)]
            fn from_i64(value: i64) -> Self { value as _ }
            #[inline(always)]
            fn from_u64(value: u64) -> Self { value as _ }
            #[inline(always)]
            fn from_f64(value: f64) -> Self { value as _ }
            #[inline(always)]
            fn to<B: Number>(self) -> B { B::$via(self as _) }
        }
    )+)+};
}

numbers! {
    u8, i8, u16, i16, u32, i32, i64 => from_i64;
    u64 => from_u64;
    f32, f64 => from_f64;
}

macro_rules! complex_numbers {
    ($($T:ty),+) => {$(
        impl Number for $T {
            fn from_i64(value: i64) -> Self { Self::new(value as _, 0.0) }
            fn from_u64(value: u64) -> Self { Self::new(value as _, 0.0) }
            fn from_f64(value: f64) -> Self { Self::new(value as _, 0.0) }
            fn from_parts(re: f64, im: f64) -> Self { Self::new(re as _, im as _) }
            fn to<B: Number>(self) -> B { B::from_parts(self.re as _, self.im as _) }
        }
    )+};
}

complex_numbers!(Complex32, Complex64);

impl Number for Flag {
    #[inline(always)]
    fn from_i64(value: i64) -> Self {
        (value != 0).into()
    }

    #[inline(always)]
    fn from_u64(value: u64) -> Self {
        (value != 0).into()
    }

    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        (value != 0.0).into()
    }

    fn from_parts(re: f64, im: f64) -> Self {
        (re != 0.0 || im != 0.0).into()
    }

    #[inline(always)]
    fn to<B: Number>(self) -> B {
        B::from_i64((self.0 != 0).into())
    }
}

/// Evaluates an expression with `$T` standing for the [`Number`] of a [`DType`], by kinds of type.
macro_rules! for_dtype {
    ($dtype:expr, $T:ident; $($($kind:ident)|+ => $body:expr),+ $(,)?) => {
        'found: {
            let dtype: $crate::DType = $dtype;
            $(for_dtype!(@kinds 'found, dtype, $T, $body, $($kind)+);)+
            #[allow(unreachable_code)]
            {
                unreachable!("the operation was checked against {dtype} when it was built")
            }
        }
    };
    (@kinds $found:lifetime, $dtype:ident, $T:ident, $body:expr, $($kind:ident)+) => {
        $(for_dtype!(@kind $kind, $found, $dtype, $T, $body);)+
    };
    (@kind any, $($rest:tt)+) => {
        for_dtype!(@kinds $($rest)+, bool unsigned signed float complex)
    };
    (@kind integer, $($rest:tt)+) => { for_dtype!(@kinds $($rest)+, unsigned signed) };
    (@kind bool, $($rest:tt)+) => { for_dtype!(@each $($rest)+, Bool $crate::number::Flag) };
    (@kind unsigned, $($rest:tt)+) => { for_dtype!(@each $($rest)+, U8 u8, U16 u16, U32 u32, U64 u64) };
    (@kind signed, $($rest:tt)+) => { for_dtype!(@each $($rest)+, I8 i8, I16 i16, I32 i32, I64 i64) };
    (@kind float, $($rest:tt)+) => { for_dtype!(@each $($rest)+, F32 f32, F64 f64) };
    (@kind complex, $($rest:tt)+) => {
        for_dtype!(@each $($rest)+, Complex32 num_complex::Complex32, Complex64 num_complex::Complex64)
    };
    (@each $found:lifetime, $dtype:ident, $T:ident, $body:expr, $($variant:ident $type:ty),+) => {
        $(if $dtype == $crate::DType::$variant {
            #[allow(dead_code)]
            type $T = $type;
            let found = $body;
            break $found found;
        })+
    };
}
pub(crate) use for_dtype;

/// Evaluates an expression with `$N` standing for an element's size, for code that only moves bytes.
macro_rules! for_size {
    ($size:expr, $N:ident => $body:expr) => {
        for_size!($size, $N => $body; 1 2 4 8 16)
    };
    ($size:expr, $N:ident => $body:expr; $($n:literal)+) => {
        match $size {
            $($n => {
                const $N: usize = $n;
                $body
            })+
            size => unreachable!("no element has {size} bytes"),
        }
    };
}
pub(crate) use for_size;

/// The bytes of one element, in an array large enough for any.
pub(crate) type Cell = [u8; 16];

impl Scalar {
    pub(crate) fn to_cell(self, dtype: DType) -> Cell {
        let mut cell = Cell::default();
        for_dtype!(dtype, T; any => {
            let value = match self {
                Self::Bool(value) => T::from_i64(value.into()),
                Self::Int(value @ ..0) => T::from_i64(value as i64),
                Self::Int(value) => T::from_u64(value as u64),
                Self::Float(value) => T::from_f64(value),
                Self::Complex(value) => T::from_parts(value.re, value.im),
            };
            cell[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        });
        cell
    }
}
