//! Integers as their distances from the least of them, in as few bytes as the greatest needs; and
//! floats that are short decimals, as integers.

use bytemuck::{Pod, Zeroable};

/// Adding this rounds a float to an integer, which then lies in its low bits.
const ROUNDER: f64 = (3u64 << 51) as f64;
const SCALES: [f64; 4] = [1.0, 1e2, 1e4, 1e6];
const SAMPLE: usize = 16;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Narrow {
    least: i64,
    /// In bytes: 0 if all are the same, or else 1, 2, 4 or 8.
    pub width: u32,
    /// The low bits in which none differ.
    shift: u32,
}

impl Narrow {
    #[inline(always)]
    pub fn of(values: &[i64]) -> Self {
        let first = values.first().copied().unwrap_or(0);
        let (mut least, mut greatest, mut differing) = (first, first, 0);
        for &value in values {
            (least, greatest, differing) =
                (least.min(value), greatest.max(value), differing | value ^ first);
        }
        let shift = differing.trailing_zeros() % 64;
        let bytes = (64 - (greatest.abs_diff(least) >> shift).leading_zeros()).div_ceil(8);
        Self { least, width: if bytes == 0 { 0 } else { bytes.next_power_of_two() }, shift }
    }

    #[inline(always)]
    fn write_as<const N: usize>(self, values: &[i64], out: &mut [u8]) {
        for (out, value) in out.as_chunks_mut::<N>().0.iter_mut().zip(values) {
            out.copy_from_slice(
                &(value.wrapping_sub(self.least) as u64 >> self.shift).to_le_bytes()[..N],
            );
        }
    }

    #[inline(always)]
    pub fn write(self, values: &[i64], out: &mut Vec<u8>) {
        let start = out.len();
        out.resize(start + self.width as usize * values.len(), 0);
        match self.width {
            0 => {}
            1 => self.write_as::<1>(values, &mut out[start..]),
            2 => self.write_as::<2>(values, &mut out[start..]),
            4 => self.write_as::<4>(values, &mut out[start..]),
            _ => self.write_as::<8>(values, &mut out[start..]),
        }
    }

    #[inline(always)]
    fn read_as<const N: usize, T>(self, bytes: &[u8], out: &mut [T], convert: impl Fn(i64) -> T) {
        for (out, bytes) in out.iter_mut().zip(bytes.as_chunks::<N>().0) {
            let mut wide = [0; 8];
            wide[..N].copy_from_slice(bytes);
            *out = convert(self.least.wrapping_add(i64::from_le_bytes(wide) << self.shift));
        }
    }

    pub fn read<T: Copy>(self, bytes: &[u8], len: usize, convert: impl Fn(i64) -> T) -> Vec<T> {
        let mut out = vec![convert(self.least); len];
        tidemill_array::simd::run(
            #[inline(always)]
            || match self.width {
                0 => {}
                1 => self.read_as::<1, T>(bytes, &mut out, convert),
                2 => self.read_as::<2, T>(bytes, &mut out, convert),
                4 => self.read_as::<4, T>(bytes, &mut out, convert),
                _ => self.read_as::<8, T>(bytes, &mut out, convert),
            },
        );
        out
    }
}

/// The float that an integer stands for at one of the scales.
#[inline(always)]
pub fn unscaled(integer: i64, scale: usize) -> f64 {
    let whole = f64::from_bits(ROUNDER.to_bits().wrapping_add_signed(integer)) - ROUNDER;
    whole / SCALES[scale % SCALES.len()]
}

/// Replaces the bits of floats by integers, if at some scale each comes back to the bit.
#[inline(always)]
pub fn scale(bits: &mut [i64]) -> Option<usize> {
    #[inline(always)]
    fn scaled(bits: i64, scale: usize) -> i64 {
        let rounded = f64::from_bits(bits as u64) * SCALES[scale] + ROUNDER;
        rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i64
    }
    'scales: for scale in 0..SCALES.len() {
        for part in [&bits[..bits.len().min(SAMPLE)], bits] {
            let mut wrong = 0;
            for &bits in part {
                // Arithmetic on a NaN may give other bits another time.
                let back = unscaled(scaled(bits, scale), scale);
                wrong |= back.to_bits() as i64 ^ bits | i64::from(back.is_nan());
            }
            if wrong != 0 {
                continue 'scales;
            }
        }
        for bits in bits {
            *bits = scaled(*bits, scale);
        }
        return Some(scale);
    }
    None
}
