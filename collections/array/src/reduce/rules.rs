//! What each reduction remembers of the elements that it has seen.
//!
//! A state is a few 64-bit words. They are typed as floats, which is what most are; the others are
//! integers' bits. Every rule is free of branches, so that lanes of it run as vectors.

use crate::number::Number;

pub(super) trait Rule<T, const N: usize> {
    const EMPTY: [f64; N];

    /// The state after one more element, which is at `position` among those that are folded.
    fn step(state: [f64; N], x: T, position: u64) -> [f64; N];

    /// Whether [`Self::step_hopefully`] is the quicker.
    const HOPES: bool = false;

    /// The same as `step`, except that a NaN may instead leave NaN in the first word, for good.
    #[inline(always)]
    fn step_hopefully(state: [f64; N], x: T, position: u64) -> [f64; N] {
        Self::step(state, x, position)
    }

    /// The state after the elements of both.
    fn merge(a: [f64; N], b: [f64; N]) -> [f64; N];

    /// Renumbers the positions in a state.
    #[inline(always)]
    fn place(state: [f64; N], _position: impl Fn(u64) -> u64) -> [f64; N] {
        state
    }
}

/// A type that reductions run on; narrower ones are widened first.
pub(super) trait Wide: Number + PartialOrd {
    /// What a state keeps it as.
    type Kept: Copy + PartialOrd;
    const LEAST: f64;
    const GREATEST: f64;
    fn kept(self) -> Self::Kept;
    fn word(kept: Self::Kept) -> f64;
    fn of_word(word: f64) -> Self::Kept;
}

macro_rules! wide {
    ($($T:ty: $Kept:ty, $least:expr, $greatest:expr;)+) => {$(
        impl Wide for $T {
            type Kept = $Kept;
            const LEAST: f64 = $least;
            const GREATEST: f64 = $greatest;
            #[inline(always)]
            fn kept(self) -> $Kept { self.into() }
            #[inline(always)]
            fn word(kept: $Kept) -> f64 { f64::from_ne_bytes(kept.to_ne_bytes()) }
            #[inline(always)]
            fn of_word(word: f64) -> $Kept { <$Kept>::from_ne_bytes(word.to_ne_bytes()) }
        }
    )+};
}

wide! {
    f32: f64, f64::NEG_INFINITY, f64::INFINITY;
    f64: f64, f64::NEG_INFINITY, f64::INFINITY;
    i64: i64, f64::from_bits(i64::MIN as u64), f64::from_bits(i64::MAX as u64);
    u64: u64, f64::from_bits(0), f64::from_bits(u64::MAX);
}

#[inline(always)]
fn is_nan<T: PartialOrd>(x: T) -> bool {
    x.partial_cmp(&x).is_none()
}

/// `[sum]`.
pub(super) struct Sum;

impl<T: Wide> Rule<T, 1> for Sum {
    const EMPTY: [f64; 1] = [0.0];

    #[inline(always)]
    fn step([sum]: [f64; 1], x: T, _: u64) -> [f64; 1] {
        [sum + x.to::<f64>()]
    }

    #[inline(always)]
    fn merge([a]: [f64; 1], [b]: [f64; 1]) -> [f64; 1] {
        [a + b]
    }
}

/// `[sum or product, count]` of what is not NaN, or of all without `SKIP`.
pub(super) struct Counted<const PRODUCT: bool, const SKIP: bool>;

impl<T: Wide, const PRODUCT: bool, const SKIP: bool> Rule<T, 2> for Counted<PRODUCT, SKIP> {
    const EMPTY: [f64; 2] = [if PRODUCT { 1.0 } else { 0.0 }, 0.0];

    #[inline(always)]
    fn step(state: [f64; 2], x: T, _: u64) -> [f64; 2] {
        let (x, [nothing, _]) = (x.to::<f64>(), <Self as Rule<T, 2>>::EMPTY);
        let skipped = SKIP && x.is_nan();
        <Self as Rule<T, 2>>::merge(
            state,
            [if skipped { nothing } else { x }, if skipped { 0.0 } else { 1.0 }],
        )
    }

    const HOPES: bool = SKIP;

    #[inline(always)]
    fn step_hopefully(state: [f64; 2], x: T, position: u64) -> [f64; 2] {
        Counted::<PRODUCT, false>::step(state, x, position)
    }

    #[inline(always)]
    fn merge(a: [f64; 2], b: [f64; 2]) -> [f64; 2] {
        [if PRODUCT { a[0] * b[0] } else { a[0] + b[0] }, a[1] + b[1]]
    }
}

/// The low and the high half of an exact `i128`.
pub(super) struct Exact<const PRODUCT: bool>;

pub(super) fn exact([low, high]: [f64; 2]) -> i128 {
    i128::from(high.to_bits()) << 64 | i128::from(low.to_bits())
}

impl<T: Wide + Into<i128>, const PRODUCT: bool> Rule<T, 2> for Exact<PRODUCT> {
    const EMPTY: [f64; 2] = [f64::from_bits(PRODUCT as u64), 0.0];

    #[inline(always)]
    fn step(state: [f64; 2], x: T, _: u64) -> [f64; 2] {
        let sign = if x < T::zeroed() { u64::MAX } else { 0 };
        <Self as Rule<T, 2>>::merge(state, [f64::from_bits(x.to()), f64::from_bits(sign)])
    }

    #[inline(always)]
    fn merge(a: [f64; 2], b: [f64; 2]) -> [f64; 2] {
        if PRODUCT {
            // Once too large it stays too large, unless a zero makes it exact again.
            let product = exact(a).saturating_mul(exact(b));
            return [f64::from_bits(product as u64), f64::from_bits((product >> 64) as u64)];
        }
        let low = a[0].to_bits().wrapping_add(b[0].to_bits());
        let carry = u64::from(low < b[0].to_bits());
        [
            f64::from_bits(low),
            f64::from_bits(a[1].to_bits().wrapping_add(b[1].to_bits()).wrapping_add(carry)),
        ]
    }
}

/// `[least or greatest]`. With `SKIP`, which is for floats only, it is NaN until a number comes.
pub(super) struct Extreme<const MAX: bool, const SKIP: bool>;

impl<T: Wide, const MAX: bool, const SKIP: bool> Rule<T, 1> for Extreme<MAX, SKIP> {
    const EMPTY: [f64; 1] = [if SKIP {
        f64::NAN
    } else if MAX {
        T::LEAST
    } else {
        T::GREATEST
    }];

    #[inline(always)]
    fn step(state: [f64; 1], x: T, _: u64) -> [f64; 1] {
        <Self as Rule<T, 1>>::merge(state, [T::word(x.kept())])
    }

    #[inline(always)]
    fn merge([a]: [f64; 1], [b]: [f64; 1]) -> [f64; 1] {
        let (old, new) = (T::of_word(a), T::of_word(b));
        let better = if MAX { new > old } else { new < old };
        [T::word(if better | is_nan(if SKIP { old } else { new }) { new } else { old })]
    }
}

/// `[least or greatest, its first position]`. Without `SKIP`, a NaN beats any number.
pub(super) struct Place<const MAX: bool, const SKIP: bool>;

pub(super) const NOWHERE: u64 = u64::MAX;

impl<T: Wide, const MAX: bool, const SKIP: bool> Rule<T, 2> for Place<MAX, SKIP> {
    const EMPTY: [f64; 2] = [if MAX { T::LEAST } else { T::GREATEST }, f64::from_bits(NOWHERE)];

    #[inline(always)]
    fn step(state: [f64; 2], x: T, position: u64) -> [f64; 2] {
        <Self as Rule<T, 2>>::merge(state, [T::word(x.kept()), f64::from_bits(position)])
    }

    #[inline(always)]
    fn merge(a: [f64; 2], b: [f64; 2]) -> [f64; 2] {
        let (old, new, earlier) =
            (T::of_word(a[0]), T::of_word(b[0]), b[1].to_bits() < a[1].to_bits());
        let better = if MAX { new > old } else { new < old };
        let wins =
            better | ((new == old) & earlier) | (!SKIP & is_nan(new) & (!is_nan(old) | earlier));
        [
            if wins { b[0] } else { a[0] },
            f64::from_bits(if wins { b[1].to_bits() } else { a[1].to_bits() }),
        ]
    }

    #[inline(always)]
    fn place([value, at]: [f64; 2], position: impl Fn(u64) -> u64) -> [f64; 2] {
        [value, if at.to_bits() == NOWHERE { at } else { f64::from_bits(position(at.to_bits())) }]
    }
}

/// `[count, origin, sum of distances from the origin, sum of their squares]`. The origin is the
/// first element, and after a merge the mean, so that large values do not cancel.
pub(super) struct Moments<const SKIP: bool>;

/// The distance of the mean from the origin, and the sum of squared distances from the mean.
#[inline(always)]
pub(super) fn centred([count, _, sum, squares]: [f64; 4]) -> (f64, f64) {
    let shift = sum / count.max(1.0);
    (shift, squares - shift * sum)
}

impl<T: Wide, const SKIP: bool> Rule<T, 4> for Moments<SKIP> {
    const EMPTY: [f64; 4] = [0.0; 4];

    #[inline(always)]
    fn step([count, origin, sum, squares]: [f64; 4], x: T, _: u64) -> [f64; 4] {
        let x = x.to::<f64>();
        let (skipped, origin) = (SKIP && x.is_nan(), if count == 0.0 { x } else { origin });
        let distance = if skipped { 0.0 } else { x - origin };
        [
            count + if skipped { 0.0 } else { 1.0 },
            origin,
            sum + distance,
            squares + distance * distance,
        ]
    }

    #[inline(always)]
    fn merge(a: [f64; 4], b: [f64; 4]) -> [f64; 4] {
        if a[0] == 0.0 || b[0] == 0.0 {
            return if a[0] == 0.0 { b } else { a };
        }
        let ((shift_a, spread_a), (shift_b, spread_b)) = (centred(a), centred(b));
        let (count, apart) = (a[0] + b[0], (b[1] - a[1]) + (shift_b - shift_a));
        let shift = shift_a + apart * (b[0] / count);
        let spread = spread_a + spread_b + apart * apart * (a[0] * b[0] / count);
        // What rounding takes from the new origin is kept in the sums.
        let origin = a[1] + shift;
        let rest = shift - (origin - a[1]);
        [count, origin, rest * count, spread + rest * rest * count]
    }
}
