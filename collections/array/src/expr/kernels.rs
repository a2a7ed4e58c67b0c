//! Elementwise loops, one for each operation and type.
#![allow(clippy::unnecessary_cast, reason = "one body serves many types")]

use serde::{Deserialize, Serialize};

use super::math;
use crate::DType;
use crate::number::{Flag, Number, for_dtype};
use crate::simd::vectorized;

/// Fills its last argument from the first ones, which hold at least as many elements.
pub(crate) type Loop = fn(&[&[u8]], &mut [u8]);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[rustfmt::skip]
pub(crate) enum Unary {
    Neg, Abs, Sign, Not, Floor, Ceil, Round, Trunc, IsNan, IsInf, IsFinite, Imag, Conj,
    Sqrt, Cbrt, Exp, Expm1, Log, Log2, Log10, Log1p,
    Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh, Tanh, Asinh, Acosh, Atanh,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[rustfmt::skip]
pub(crate) enum Binary {
    Add, Sub, Mul, Div, FloorDiv, Rem, Pow, Minimum, Maximum, Fmin, Fmax, Atan2, Hypot, Complex,
    And, Or, Xor, Shl, Shr, Equal, NotEqual, Less, LessEqual, NanIf,
}

/// A [`Loop`] that applies an expression to each element.
macro_rules! each {
    (|$($x:ident: $T:ty),+| $body:expr) => {
        (|inputs, out| {
            // The slices are cut inside the loop's own function, or the compiler keeps their bounds
            // checks, and a scalar tail for them.
            #[inline(always)]
            fn apply(out: &mut [u8], $($x: &[u8]),+) {
                let out = bytemuck::cast_slice_mut(out);
                $(let $x = &bytemuck::cast_slice::<u8, $T>($x)[..out.len()];)+
                for at in 0..out.len() {
                    $(let $x = $x[at];)+
                    out[at] = $body;
                }
            }
            let &[$($x),+] = inputs else { unreachable!("the arguments were counted when it was built") };
            vectorized!(apply(out, $($x),+))
        }) as Loop
    };
}

pub(crate) fn cast(from: DType, to: DType) -> Loop {
    for_dtype!(from, A; any => for_dtype!(to, B; any => each!(|x: A| x.to::<B>())))
}

/// Picks from the second argument where the first is true, and else from the third.
pub(crate) fn select(dtype: DType) -> Loop {
    // By masks: the compiler turns an `if` into a choice of address, which it cannot vectorize.
    macro_rules! select {
        ($T:ty) => {
            each!(|condition: u8, yes: $T, no: $T| no
                ^ ((yes ^ no) & <$T>::from(condition != 0).wrapping_neg()))
        };
    }
    match dtype.size() {
        1 => select!(u8),
        2 => select!(u16),
        4 => select!(u32),
        8 => select!(u64),
        _ => select!(u128),
    }
}

pub(crate) fn unary(op: Unary, dtype: DType) -> Loop {
    use Unary::*;
    macro_rules! method {
        ($($kind:ident)|+ => $name:ident) => {
            for_dtype!(dtype, T; $($kind)|+ => each!(|x: T| x.$name()))
        };
    }
    macro_rules! test {
        ($name:ident) => {
            for_dtype!(dtype, T; float | complex => each!(|x: T| Flag::from(x.$name())))
        };
    }
    /// A call into the C library, which vectors do not speed up.
    macro_rules! slow {
        ($($kind:ident)|+ => $name:ident) => {
            for_dtype!(dtype, T; $($kind)|+ => (|inputs, out| one_by_one(inputs, out, |x: T, _| x.$name())) as Loop)
        };
    }
    macro_rules! series {
        ($name:ident, $Function:ty) => {
            if dtype.is_complex() { slow!(complex => $name) } else { for_dtype!(dtype, T; float => math::apply::<$Function, T> as Loop) }
        };
    }
    match op {
        Neg => {
            for_dtype!(dtype, T; integer => each!(|x: T| x.wrapping_neg()), float | complex => each!(|x: T| -x))
        }
        Abs => for_dtype!(dtype, T;
            signed => each!(|x: T| x.wrapping_abs()),
            float => each!(|x: T| x.abs()),
            complex => each!(|x: T| like(x.re, math::hypot(x.re as f64, x.im as f64))),
        ),
        Sign => for_dtype!(dtype, T;
                   unsigned => each!(|x: T| x.min(1)),
                   signed => each!(|x: T| x.signum()),
                   float => each!(|x: T| if x == 0.0 { 0.0 } else { x.signum() }),
        complex => each!(|x: T| if x == T::ZERO { x } else { x / x.norm() }),
               ),
        Not => {
            for_dtype!(dtype, T; bool => each!(|x: T| Flag(x.0 ^ 1)), integer => each!(|x: T| !x))
        }
        Floor => method!(float => floor),
        Ceil => method!(float => ceil),
        Round => method!(float => round_ties_even),
        Trunc => method!(float => trunc),
        IsNan => test!(is_nan),
        IsInf => test!(is_infinite),
        IsFinite => test!(is_finite),
        Imag => for_dtype!(dtype, T; complex => each!(|x: T| x.im)),
        Conj => method!(complex => conj),
        Sqrt if dtype.is_complex() => slow!(complex => sqrt),
        Sqrt => method!(float => sqrt),
        Cbrt => slow!(float | complex => cbrt),
        Exp => series!(exp, math::Exp),
        Expm1 if dtype.is_complex() => for_dtype!(dtype, T; complex => each!(|x: T| x.exp() - 1.0)),
        Expm1 => slow!(float => exp_m1),
        Log => series!(ln, math::Log),
        Log2 => slow!(float | complex => log2),
        Log10 => slow!(float | complex => log10),
        Log1p if dtype.is_complex() => {
            for_dtype!(dtype, T; complex => each!(|x: T| (x + 1.0).ln()))
        }
        Log1p => slow!(float => ln_1p),
        Sin => series!(sin, math::Sine<0>),
        Cos => series!(cos, math::Sine<1>),
        Tan => slow!(float | complex => tan),
        Asin => slow!(float | complex => asin),
        Acos => slow!(float | complex => acos),
        Atan => slow!(float | complex => atan),
        Sinh => slow!(float | complex => sinh),
        Cosh => slow!(float | complex => cosh),
        Tanh => series!(tanh, math::Tanh),
        Asinh => slow!(float | complex => asinh),
        Acosh => slow!(float | complex => acosh),
        Atanh => slow!(float | complex => atanh),
    }
}

/// A number in the type of another.
#[inline(always)]
fn like<T: Number>(_: T, number: f64) -> T {
    T::from_f64(number)
}

/// Applies `apply` to the elements of the first and the last argument, without vectors.
fn one_by_one<T: Number>(inputs: &[&[u8]], out: &mut [u8], apply: fn(T, T) -> T) {
    let [a, b] = [inputs[0], inputs[inputs.len() - 1]].map(bytemuck::cast_slice::<u8, T>);
    bytemuck::cast_slice_mut(out)
        .iter_mut()
        .zip(a.iter().zip(b))
        .for_each(|(out, (&a, &b))| *out = apply(a, b));
}

pub(crate) fn binary(op: Binary, dtype: DType) -> Loop {
    use Binary::*;
    macro_rules! arithmetic {
        ($wrapping:ident, $op:tt) => {
            for_dtype!(dtype, T;
                integer => each!(|a: T, b: T| a.$wrapping(b)),
                float | complex => each!(|a: T, b: T| a $op b),
            )
        };
    }
    // Only the bits matter to these, so one loop serves all types of a size.
    let bits = if dtype.real().is_float() {
        dtype
    } else {
        DType::of_kind('u', dtype.size()).expect("a size")
    };
    macro_rules! bitwise {
        ($op:tt) => { for_dtype!(bits, T; unsigned => each!(|a: T, b: T| a $op b)) };
    }
    macro_rules! compare {
        ($dtype:expr, $($kind:ident)|+, $op:tt) => {
            for_dtype!($dtype, T; $($kind)|+ => each!(|a: T, b: T| Flag::from(a $op b)))
        };
    }
    macro_rules! extreme {
        ($op:tt, $nan:tt) => {
            for_dtype!(dtype, T;
                bool | integer => each!(|a: T, b: T| if a $op b { a } else { b }),
                float => each!(|a: T, b: T| if a $op b || [a, b][$nan].is_nan() { a } else { b }),
            )
        };
    }
    macro_rules! slow {
        ($($($kind:ident)|+ => |$a:ident, $b:ident| $body:expr),+ $(,)?) => {
            for_dtype!(dtype, T; $($($kind)|+ => (|inputs, out| one_by_one(inputs, out, |$a: T, $b: T| $body)) as Loop),+)
        };
    }
    match op {
        Add => arithmetic!(wrapping_add, +),
        Sub => arithmetic!(wrapping_sub, -),
        Mul => arithmetic!(wrapping_mul, *),
        Div => for_dtype!(dtype, T; float | complex => each!(|a: T, b: T| a / b)),
        FloorDiv => slow!(
            integer => |a, b| floor_div_rem(a.into(), b.into()).0 as T,
            float => |a, b| float_div_rem(a as f64, b as f64).0 as T,
        ),
        Rem => slow!(
            integer => |a, b| floor_div_rem(a.into(), b.into()).1 as T,
            float => |a, b| float_div_rem(a as f64, b as f64).1 as T,
        ),
        Pow => slow!(
            integer => |a, b| integer_power(a.into(), b.into()) as T,
            float => |a, b| a.powf(b),
            complex => |a, b| a.powc(b),
        ),
        Minimum => extreme!(<, 0),
        Maximum => extreme!(>, 0),
        Fmin => extreme!(<, 1),
        Fmax => extreme!(>, 1),
        Atan2 => slow!(float => |a, b| a.atan2(b)),
        Hypot => {
            for_dtype!(dtype, T; float => each!(|a: T, b: T| math::hypot(a as f64, b as f64) as T))
        }
        Complex => for_dtype!(dtype, T; float => each!(|re: T, im: T| [re, im])),
        NanIf => for_dtype!(dtype, T; float => each!(|a: T, b: T| if a == b { T::NAN } else { a })),
        And => bitwise!(&),
        Or => bitwise!(|),
        Xor => bitwise!(^),
        Shl => slow!(integer => |a, b| a.unbounded_shl((b as u64).min(64) as u32)),
        Shr => slow!(integer => |a, b| a.unbounded_shr((b as u64).min(64) as u32)),
        Equal => compare!(bits, unsigned | float | complex, ==),
        NotEqual => compare!(bits, unsigned | float | complex, !=),
        Less => compare!(dtype, bool | integer | float, <),
        LessEqual => compare!(dtype, bool | integer | float, <=),
    }
}

/// The quotient rounded down, and a remainder with the divisor's sign. Both are 0 for a divisor of 0.
#[inline(always)]
fn floor_div_rem(a: i128, b: i128) -> (i128, i128) {
    // The magnitude of every element fits in 64 bits, which the processor divides by itself.
    let size = (a.unsigned_abs() as u64).checked_div(b.unsigned_abs() as u64);
    let Some(size) = size.map(i128::from) else { return (0, 0) };
    let quotient = if (a < 0) == (b < 0) { size } else { -size };
    match a - quotient * b {
        rest if rest != 0 && (a < 0) != (b < 0) => (quotient - 1, rest + b),
        rest => (quotient, rest),
    }
}

fn float_div_rem(a: f64, b: f64) -> (f64, f64) {
    let rest = a % b;
    match ((a - rest) / b).round() {
        _ if b == 0.0 => (a / b, rest),
        quotient if rest != 0.0 && (rest < 0.0) != (b < 0.0) => (quotient - 1.0, rest + b),
        quotient => (quotient, if rest == 0.0 { 0f64.copysign(b) } else { rest }),
    }
}

/// Wraps like multiplication. A negative power is rounded towards zero.
fn integer_power(base: i128, power: i128) -> u64 {
    if power < 0 && base.abs() != 1 {
        return 0;
    }
    let (mut result, mut square, mut power) = (1u64, base as u64, power.unsigned_abs());
    while power > 0 {
        result = result.wrapping_mul(if power & 1 == 1 { square } else { 1 });
        (square, power) = (square.wrapping_mul(square), power >> 1);
    }
    result
}
