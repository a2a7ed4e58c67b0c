//! Element types, and NumPy's rules for mixing them.

use std::fmt;

use num_complex::{Complex32, Complex64};
use serde::{Deserialize, Serialize};

/// The type of an array's elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each is named after its Rust type")]
pub enum DType {
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F32,
    F64,
    /// A pair of `f32`.
    Complex32,
    /// A pair of `f64`.
    Complex64,
}

impl DType {
    /// Every type, each after all those that it can hold.
    pub const ALL: [Self; 13] = {
        use DType::*;
        [Bool, U8, I8, U16, I16, U32, I32, U64, I64, F32, F64, Complex32, Complex64]
    };

    /// The bytes of one element.
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 | Self::Complex32 => 8,
            Self::Complex64 => 16,
        }
    }

    /// NumPy's letter for the kind of type: `b`, `u`, `i`, `f` or `c`.
    pub const fn kind(self) -> char {
        match self {
            Self::Bool => 'b',
            Self::U8 | Self::U16 | Self::U32 | Self::U64 => 'u',
            Self::I8 | Self::I16 | Self::I32 | Self::I64 => 'i',
            Self::F32 | Self::F64 => 'f',
            Self::Complex32 | Self::Complex64 => 'c',
        }
    }

    /// The type of this [kind](Self::kind) and size.
    pub fn of_kind(kind: char, size: usize) -> Option<Self> {
        Self::ALL.into_iter().find(|dtype| (dtype.kind(), dtype.size()) == (kind, size))
    }

    /// Whether it is a signed or unsigned integer.
    pub const fn is_integer(self) -> bool {
        matches!(self.kind(), 'u' | 'i')
    }

    /// Whether it is `f32` or `f64`.
    pub const fn is_float(self) -> bool {
        self.kind() == 'f'
    }

    /// Whether it is complex.
    pub const fn is_complex(self) -> bool {
        self.kind() == 'c'
    }

    /// The type that an operation on both gives: the smallest that holds both, as in NumPy.
    pub fn promote(self, other: Self) -> Self {
        let holds_both = |wide: &Self| wide.holds(self) && wide.holds(other);
        Self::ALL.into_iter().find(holds_both).expect("the widest complex type holds all")
    }

    /// The type itself if it has fractions, and otherwise the smallest float that holds it.
    pub fn to_float(self) -> Self {
        self.promote(Self::F32)
    }

    /// The type of a complex type's parts; any other type is its own.
    pub const fn real(self) -> Self {
        match self {
            Self::Complex32 => Self::F32,
            Self::Complex64 => Self::F64,
            real => real,
        }
    }

    /// The type of a result that is worked out in `f64` from elements of this type: only `f32` is narrowed again.
    #[must_use]
    pub const fn float_result(self) -> Self {
        if matches!(self, Self::F32) { self } else { Self::F64 }
    }

    fn holds(self, other: Self) -> bool {
        let (size, other_size) = (self.real().size(), other.real().size());
        match (self.kind(), other.kind()) {
            (_, 'b') => true,
            ('u', 'u') | ('i', 'i') | ('f', 'f') | ('c', 'f' | 'c') => size >= other_size,
            ('i', 'u') => size > other_size,
            ('f' | 'c', 'u' | 'i') => size > other_size || size == 8,
            _ => false,
        }
    }

    fn holds_integer(self, value: i128) -> bool {
        let bits = 8 * self.size() as u32;
        match self.kind() {
            'b' => false,
            'u' => (0..1 << bits).contains(&value),
            'i' => (-(1 << (bits - 1))..1 << (bits - 1)).contains(&value),
            _ => true,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A single number in an expression. It takes the type of the array that it meets, if that can hold
/// it: an `f32` array times `2.0` stays `f32`.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs, reason = "each is what its name says")]
pub enum Scalar {
    Bool(bool),
    Int(i128),
    Float(f64),
    Complex(Complex64),
}

impl Scalar {
    /// The type that it has by itself.
    pub fn dtype(self) -> DType {
        match self {
            Self::Bool(_) => DType::Bool,
            Self::Int(value) if value > i64::MAX.into() => DType::U64,
            Self::Int(_) => DType::I64,
            Self::Float(_) => DType::F64,
            Self::Complex(_) => DType::Complex64,
        }
    }

    /// The type that an operation on it and an array of `dtype` is done in.
    pub(crate) fn beside(self, dtype: DType) -> DType {
        match self {
            Self::Bool(_) => dtype,
            Self::Int(_) if dtype == DType::Bool => self.dtype(),
            Self::Int(value) => {
                let fits = |wide: &DType| wide.holds(dtype) && wide.holds_integer(value);
                let wide = DType::ALL.into_iter().find(fits).expect("a float holds any integer");
                if wide.is_float() && dtype.is_integer() { DType::F64 } else { wide }
            }
            Self::Float(_) if dtype.real().is_float() => dtype,
            Self::Complex(_) if dtype.real().is_float() => dtype.promote(DType::Complex32),
            _ => self.dtype(),
        }
    }
}

macro_rules! scalars {
    ($($variant:ident: $($T:ty),+ => |$value:ident| $into:expr;)+) => {$($(
        impl From<$T> for Scalar {
            fn from($value: $T) -> Self {
                Self::$variant($into)
            }
        }
    )+)+};
}

scalars! {
    Bool: bool => |value| value;
    Int: u8, i8, u16, i16, u32, i32, u64, i64, usize, isize => |value| value as i128;
    Float: f32, f64 => |value| value as _;
    Complex: Complex32, Complex64 => |value| Complex64::new(value.re as _, value.im as _);
}

#[cfg(test)]
mod tests {
    use super::DType::*;
    use super::*;

    #[test]
    fn promotion_follows_numpy() {
        let cases = [
            (Bool, I8, I8),
            (U8, I8, I16),
            (U32, I16, I64),
            (U64, I8, F64),
            (I16, F32, F32),
            (I32, F32, F64),
            (F64, Complex32, Complex64),
        ];
        for (a, b, both) in cases {
            assert_eq!((a.promote(b), b.promote(a)), (both, both), "{a} and {b}");
        }
        assert_eq!(Scalar::from(2.5).beside(F32), F32);
        assert_eq!(Scalar::from(2.5).beside(I16), F64);
        assert_eq!(Scalar::from(300).beside(U8), U16);
        assert_eq!(Scalar::from(-1).beside(U8), I16);
        assert_eq!(Scalar::from(1).beside(U64), U64);
    }
}
