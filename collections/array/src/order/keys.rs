//! Turns elements into unsigned integers that have their order, so that one routine serves every type.

use bytemuck::Pod;

use crate::simd::vectorized;
use crate::{Array, DType};

pub(super) trait Key: Pod + Ord + Into<u64> + Send + Sync {
    /// The key of every NaN.
    const MAX: Self;
    fn narrow(wide: u64) -> Self;
    fn encode(keys: &mut [Self], kind: char);
    fn decode(keys: &mut [Self], kind: char);
    /// The number that a key stands for.
    fn value(self, kind: char) -> f64;
}

macro_rules! keys {
    ($($K:ident $Signed:ty, $Float:ident;)+) => {$(
        impl Key for $K {
            const MAX: Self = $K::MAX;

            #[inline(always)]
            fn narrow(wide: u64) -> Self { wide as Self }

            fn encode(keys: &mut [Self], kind: char) {
                const SIGN: $K = 1 << ($K::BITS - 1);
                vectorized!(match kind {
                    'f' => for key in keys {
                        let ordered = *key ^ (SIGN | (*key as $Signed >> ($K::BITS - 1)) as Self);
                        *key = if $Float::from_bits(*key).is_nan() { $K::MAX } else { ordered };
                    },
                    'i' => for key in keys { *key ^= SIGN },
                    _ => {}
                });
            }

            #[inline]
            fn decode(keys: &mut [Self], kind: char) {
                const SIGN: $K = 1 << ($K::BITS - 1);
                vectorized!(match kind {
                    'f' => for key in keys { *key ^= SIGN | (!*key as $Signed >> ($K::BITS - 1)) as Self },
                    'i' => for key in keys { *key ^= SIGN },
                    _ => {}
                });
            }

            fn value(mut self, kind: char) -> f64 {
                Self::decode(std::slice::from_mut(&mut self), kind);
                match kind { 'f' => $Float::from_bits(self).into(), 'i' => self as $Signed as f64, _ => self as f64 }
            }
        }
    )+};
}

keys! {
    u32 i32, f32;
    u64 i64, f64;
}

/// Evaluates an expression with `$K` standing for the key of a type that [`keyed`] gave.
macro_rules! for_key {
    ($dtype:expr, $K:ident => $body:expr) => {
        if $dtype.size() == 4 {
            type $K = u32;
            $body
        } else {
            type $K = u64;
            $body
        }
    };
}
pub(super) use for_key;

/// The array in a type of the size of a key.
pub(super) fn keyed(array: &Array) -> Array {
    if array.dtype().size() < 4 { array.astype(DType::I32) } else { array.clone() }
}

/// Like [`keyed`], with -0 turned into 0, which it equals.
pub(super) fn keyed_by_value(array: &Array) -> Array {
    if array.dtype().is_float() { array + 0.0 } else { keyed(array) }
}

/// The array as a matrix with a row for each lane along `axes`.
pub(super) fn lanes(array: &Array, axes: &[usize]) -> tidemill_runtime::Result<Array> {
    let order: Vec<usize> =
        (0..array.ndim()).filter(|axis| !axes.contains(axis)).chain(axes.iter().copied()).collect();
    let len: usize = axes.iter().map(|&axis| array.shape()[axis]).product();
    array.permuted(&order).reshaped(&[array.size() / len, len])
}
