//! Exponentials, logarithms and sines without branches or tables, so that they run as vectors.
//!
//! Each reduces its argument to a short range and sums a power series there, in `f64`. `TERMS` is
//! chosen so that what is left out is below the rounding of the result's type. Arguments outside the
//! reduction's range go to the C library.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, LOG2_E};

use crate::number::Number;
use crate::simd::vectorized;

/// Adding this rounds to an integer, and leaves that in the low bits.
const ROUNDER: f64 = (3u64 << 51) as f64;
/// Constants in parts, all but the last so short that a small multiple of them is exact.
const LN_2: [f64; 2] = [0.693_147_180_369_123_8, 1.908_214_929_270_587_7e-10];
const HALF_PI: [f64; 3] =
    [1.570_796_326_734_125_6, 6.077_100_506_303_966e-11, 2.022_266_248_795_950_6e-21];

const INVERSE_FACTORIALS: [f64; 20] = {
    let (mut all, mut n, mut factorial) = ([1.0; 20], 1, 1.0);
    while n < all.len() {
        factorial *= n as f64;
        all[n] = 1.0 / factorial;
        n += 1;
    }
    all
};

/// The sum of `coefficient(n) * x^n`. Even and odd powers are summed apart, which halves the chain of
/// operations that wait for each other.
#[inline(always)]
fn series(terms: usize, x: f64, coefficient: impl Fn(usize) -> f64) -> f64 {
    let (square, mut sums, mut n) = (x * x, [0.0; 2], terms);
    while n > 0 {
        n -= 1;
        sums[n % 2] =
            if n + 2 >= terms { coefficient(n) } else { sums[n % 2] * square + coefficient(n) };
    }
    sums[0] + x * sums[1]
}

pub(super) trait Function {
    /// Whether [`fast`](Self::fast) is wrong for `x`. It is right for NaN.
    fn is_outside(x: f64) -> bool;
    fn fast(x: f64, double: bool) -> f64;
    fn slow(x: f64) -> f64;
}

pub(super) fn apply<F: Function, T: Number>(inputs: &[&[u8]], out: &mut [u8]) {
    #[inline(always)]
    fn fast<F: Function, T: Number>(input: &[T], out: &mut [T]) -> bool {
        let mut outside = 0u64;
        for (out, x) in out.iter_mut().zip(input) {
            outside |= u64::from(F::is_outside(x.to()));
            *out = T::from_f64(F::fast(x.to(), size_of::<T>() == 8));
        }
        outside != 0
    }
    let (input, out) = (bytemuck::cast_slice::<u8, T>(inputs[0]), bytemuck::cast_slice_mut(out));
    if vectorized!(fast::<F, T>(input, out)) {
        let outside = out.iter_mut().zip(input).filter(|(_, x)| F::is_outside(x.to()));
        outside.for_each(|(out, x)| *out = T::from_f64(F::slow(x.to())));
    }
}

/// Squares that would overflow or vanish are scaled by a power of two, which is exact.
#[inline(always)]
pub(super) fn hypot(a: f64, b: f64) -> f64 {
    const UP: f64 = f64::from_bits((1023 + 600) << 52);
    let sum = a.abs() + b.abs();
    let (scale, back) = if sum > 1e150 {
        (1.0 / UP, UP)
    } else if sum < 1e-130 {
        (UP, 1.0 / UP)
    } else {
        (1.0, 1.0)
    };
    let length = ((a * scale) * (a * scale) + (b * scale) * (b * scale)).sqrt() * back;
    if a.is_infinite() | b.is_infinite() { f64::INFINITY } else { length }
}

/// `2^k` and `e^r - 1`, where `x = k ln 2 + r`.
#[inline(always)]
fn exponential(x: f64, double: bool) -> (f64, f64) {
    let rounded = x * LOG2_E + ROUNDER;
    let k = rounded - ROUNDER;
    let r = x - k * LN_2[0] - k * LN_2[1];
    let rest = r + r * r * series(if double { 12 } else { 7 }, r, |n| INVERSE_FACTORIALS[n + 2]);
    (f64::from_bits(rounded.to_bits().wrapping_add(1023) << 52), rest)
}

pub(super) struct Exp;

impl Function for Exp {
    #[inline(always)]
    fn is_outside(x: f64) -> bool {
        x.abs() > 708.0
    }
    #[inline(always)]
    fn fast(x: f64, double: bool) -> f64 {
        let (scale, rest) = exponential(x, double);
        scale * (1.0 + rest)
    }
    fn slow(x: f64) -> f64 {
        x.exp()
    }
}

pub(super) struct Tanh;

impl Function for Tanh {
    #[inline(always)]
    fn is_outside(_: f64) -> bool {
        false
    }
    #[inline(always)]
    fn fast(x: f64, double: bool) -> f64 {
        let (scale, rest) = exponential(if x.abs() > 20.0 { 40.0 } else { 2.0 * x.abs() }, double);
        let less_one = scale * rest + (scale - 1.0);
        (less_one / (less_one + 2.0)).copysign(x)
    }
    fn slow(x: f64) -> f64 {
        x.tanh()
    }
}

pub(super) struct Log;

impl Function for Log {
    #[inline(always)]
    fn is_outside(x: f64) -> bool {
        (x < f64::MIN_POSITIVE) | (x == f64::INFINITY)
    }
    #[inline(always)]
    fn fast(x: f64, double: bool) -> f64 {
        // x = 2^k (1 + f), with 1 + f between the roots of a half and of two.
        let biased = x.to_bits().wrapping_add(1f64.to_bits() - FRAC_1_SQRT_2.to_bits()) >> 52;
        let k = f64::from_bits(ROUNDER.to_bits() + biased) - (ROUNDER + 1023.0);
        let f = f64::from_bits(x.to_bits().wrapping_sub(biased.wrapping_sub(1023) << 52)) - 1.0;
        // ln(1 + f) = 2 atanh(s), and 2s = f - sf.
        let s = f / (2.0 + f);
        let tail = s * s * series(if double { 10 } else { 5 }, s * s, |n| 2.0 / (2 * n + 3) as f64);
        let log = k * LN_2[0] + (f - (s * (f - tail) - k * LN_2[1]));
        if x.is_nan() { x } else { log }
    }
    fn slow(x: f64) -> f64 {
        x.ln()
    }
}

/// The sine of an angle that is `QUARTERS` of a turn further on.
pub(super) struct Sine<const QUARTERS: u64>;

impl<const QUARTERS: u64> Function for Sine<QUARTERS> {
    #[inline(always)]
    fn is_outside(x: f64) -> bool {
        x.abs() > 1e6
    }
    #[inline(always)]
    fn fast(x: f64, double: bool) -> f64 {
        let rounded = x * FRAC_2_PI + ROUNDER;
        let (k, quarter) = (rounded - ROUNDER, rounded.to_bits().wrapping_add(QUARTERS));
        let r = x - k * HALF_PI[0] - k * HALF_PI[1] - k * HALF_PI[2];
        let (square, terms) = (-(r * r), if double { 8 } else { 5 });
        let sine =
            (r + r * square * series(terms, square, |n| INVERSE_FACTORIALS[2 * n + 3])).copysign(r);
        let cosine = 1.0 + square * series(terms, square, |n| INVERSE_FACTORIALS[2 * n + 2]);
        f64::from_bits(
            (if quarter & 1 == 0 { sine } else { cosine }).to_bits() ^ (quarter & 2) << 62,
        )
    }
    fn slow(x: f64) -> f64 {
        if QUARTERS == 0 { x.sin() } else { x.cos() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check<F: Function>(ulps: f64) {
        let random = &mut fastrand::Rng::with_seed(1);
        let edges =
            [0.0, -0.0, 1.0, f64::NAN, f64::INFINITY, -f64::INFINITY, 5e-324, 709.5, -745.0];
        let turns = (0..50_000).map(|k| f64::from(k * 12) * std::f64::consts::FRAC_PI_2);
        let mut input: Vec<f64> = edges.into_iter().chain(turns).collect();
        input.extend((0..200_000).map(|_| (random.f64() - 0.5) * 2f64.powi(random.i32(-30..24))));
        input.extend((0..50_000).map(|_| f64::from_bits(random.u64(..))));
        let narrow: Vec<f32> = input.iter().map(|&x| x as f32).collect();
        let (mut doubles, mut singles) = (input.clone(), narrow.clone());
        apply::<F, f64>(&[bytemuck::cast_slice(&input)], bytemuck::cast_slice_mut(&mut doubles));
        apply::<F, f32>(&[bytemuck::cast_slice(&narrow)], bytemuck::cast_slice_mut(&mut singles));
        let near = |got: f64, right: f64, error: f64| {
            got.to_bits() == right.to_bits()
                || (got.is_nan() && right.is_nan())
                || ((got - right) / right).abs() < error
        };
        for at in 0..input.len() {
            assert!(near(doubles[at], F::slow(input[at]), ulps * f64::EPSILON), "{:e}", input[at]);
            let right = F::slow(narrow[at].into()) as f32;
            assert!(
                near(singles[at].into(), right.into(), f32::EPSILON.into()),
                "{:e}",
                narrow[at]
            );
        }
    }

    #[test]
    fn they_agree_with_the_c_library_to_the_last_digits() {
        check::<Exp>(1.01);
        check::<Log>(1.01);
        check::<Sine<0>>(2.01);
        check::<Sine<1>>(2.01);
        check::<Tanh>(3.01);
    }
}
