//! Numbers as people write them.

pub enum Number {
    Whole(i128),
    Real(f64),
}

/// Integers up to this are exact as floats.
pub const EXACT_MAX: u128 = 1 << 53;

const ZEROS: u64 = 0x3030_3030_3030_3030;
const ONES: u64 = 0x0101_0101_0101_0101;

/// The number that the low `len` bytes spell, and whether they are 1 to 8 digits.
#[inline(always)]
fn digits(word: u64, len: u32) -> (u64, bool) {
    let word = (word ^ ZEROS).wrapping_shl(64u32.wrapping_sub(len.wrapping_mul(8)));
    let is_valid = (word.wrapping_add(0x76 * ONES) | word) & (0x80 * ONES) == 0;
    let pairs = (word.wrapping_mul(0x0a01) >> 8) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs.wrapping_mul(0x0064_0001) >> 16) & 0x0000_ffff_0000_ffff;
    (fours.wrapping_mul(0x2710_0000_0001) >> 32, is_valid & (len.wrapping_sub(1) < 8))
}

/// Without a branch: the integer in the first `len` bytes of `word`, if it is a short, plain one.
#[inline(always)]
pub fn short_integer(word: u64, len: u32) -> (i64, bool) {
    let minus = u32::from(word as u8 == b'-');
    let (word, own) = (word >> (8 * minus), len.wrapping_sub(minus));
    let (value, is_valid) = digits(word, own);
    let value = if minus == 1 { (value as i64).wrapping_neg() } else { value as i64 };
    (value, is_valid & (len <= 8) & ((word as u8 != b'0') | (own == 1)))
}

/// The same for a float. Its digits and its power of ten are both exact, so their ratio is rounded right.
#[inline(always)]
pub fn short_float(word: u64, len: u32, point: u8) -> (f64, bool) {
    const POWERS: [f64; 8] = [1.0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7];
    let minus = u32::from(word as u8 == b'-');
    let (word, own) = (word >> (8 * minus), len.wrapping_sub(minus));
    let others = word ^ (u64::from(point) * ONES);
    let before =
        ((others.wrapping_sub(ONES) & !others & (0x80 * ONES)).trailing_zeros() / 8).min(own);
    let has_point = u32::from(before < own);
    let low = !((!0u64 << (4 * before)) << (4 * before));
    let (value, is_valid) = digits(word & low | (word >> 8) & !low, own.wrapping_sub(has_point));
    let value = value as i64 as f64 / POWERS[own.wrapping_sub(before + has_point) as usize % 8];
    (
        f64::from_bits(value.to_bits() | u64::from(minus) << 63),
        is_valid & (len <= 8) & ((word as u8 != b'0') | (before == 1)),
    )
}

/// A longer float in the usual spelling. It leaves alone whatever might be a code or a long integer.
#[inline]
pub fn long_float(text: &[u8]) -> Option<f64> {
    let is_plain =
        matches!(text.strip_prefix(b"-").unwrap_or(text), [b'1'..=b'9', ..] | [b'0', b'.', ..]);
    fast_float2::parse(text).ok().filter(|value: &f64| is_plain && value.abs() < EXACT_MAX as f64)
}

/// Spelling 0 is `1234.5`, 1 is `1,234.5` and 2 is `1.234,5`. The last two also group by spaces and apostrophes.
pub fn parse(text: &str, spelling: u8, allows_zeros: bool) -> Option<Number> {
    let (minus, text) = match text.strip_prefix(['-', '\u{2212}']) {
        Some(rest) => (true, rest),
        None => (false, text.strip_prefix('+').unwrap_or(text)),
    };
    let (point, group) = if spelling == 2 { (',', '.') } else { ('.', ',') };
    let is_gap = |c: char| {
        spelling > 0 && (c == group || matches!(c, ' ' | '\'' | '\u{a0}' | '\u{202f}' | '\u{2019}'))
    };
    let (whole, rest) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && !is_gap(c)).unwrap_or(text.len()));
    let mut groups = whole.split(is_gap);
    let first = groups.next()?;
    let is_grouped = first.len() < whole.len();
    if is_grouped && (!(1..=3).contains(&first.len()) || groups.any(|group| group.len() != 3)) {
        return None;
    }
    if first.starts_with('0') && whole.len() > 1 && (is_grouped || !allows_zeros) {
        return None;
    }
    let digits = whole.bytes().filter(u8::is_ascii_digit);
    if rest.is_empty() {
        let value = digits.into_iter().try_fold(0i128, |value, digit| {
            value.checked_mul(10)?.checked_add((digit - b'0').into())
        });
        let value = value.filter(|&value| !whole.is_empty() && value < 10i128.pow(38))?;
        return Some(Number::Whole(if minus { -value } else { value }));
    }
    let value: f64 = match (spelling, rest.strip_prefix(point)) {
        (0, _) => fast_float2::parse(text).ok().filter(|_| !text.starts_with(['+', '-']))?,
        (_, Some(fraction)) => {
            fast_float2::parse(Vec::from_iter(digits.chain([b'.']).chain(fraction.bytes()))).ok()?
        }
        (_, None) if rest.starts_with(['+', '-', '.']) => return None,
        (_, None) => fast_float2::parse(Vec::from_iter(digits.chain(rest.bytes()))).ok()?,
    };
    // What overflows is more likely a code, such as `12e4567`, than a number.
    (value.is_finite() || whole.is_empty()).then_some(Number::Real(if minus {
        -value
    } else {
        value
    }))
}
