//! Parquet's runs of small integers, each repeated or bit-packed: dictionary codes, and null marks.

use bytes::Bytes;
use fearless_simd::{Bytes as _, Level, Simd, SimdBase, dispatch, u8x32, u32x8};

/// How far past what it is asked for [`Runs::read`] may write.
pub const SLACK: usize = 8;
/// A wider value may not lie within four bytes.
const VECTOR_WIDTH_MAX: usize = 25;

#[derive(Default)]
pub struct Runs {
    bytes: Bytes,
    width: usize,
    next_run: usize,
    /// How many values this run still has.
    left: usize,
    repeated: Option<u32>,
    /// Where the next packed value starts.
    bit: usize,
}

pub fn varint(bytes: &mut impl Iterator<Item = u8>) -> Option<u64> {
    let mut value = 0;
    for (shift, byte) in (0..64).step_by(7).zip(bytes) {
        value |= u64::from(byte & 127) << shift;
        if byte < 128 {
            return Some(value);
        }
    }
    None
}

pub fn push_varint(bytes: &mut Vec<u8>, mut value: u64) {
    while value >= 128 {
        bytes.push(value as u8 | 128);
        value >>= 7;
    }
    bytes.push(value as u8);
}

impl Runs {
    pub fn new(bytes: Bytes, width: u8) -> Option<Self> {
        (width <= 32).then(|| Self { bytes, width: width.into(), ..Self::default() })
    }

    #[inline(always)]
    fn start_run(&mut self) -> Option<()> {
        while self.left == 0 {
            let mut rest = self.bytes.get(self.next_run..)?.iter().copied();
            let header = u32::try_from(varint(&mut rest)?).ok()? as usize;
            let (at, count) = (self.bytes.len() - rest.len(), header / 2);
            if header & 1 == 0 {
                self.next_run = at + self.width.div_ceil(8);
                let bytes = self.bytes.get(at..self.next_run)?.iter().rev();
                let value = bytes.fold(0, |sum, &byte| sum << 8 | u32::from(byte));
                (self.left, self.repeated) = (count, Some(value));
            } else {
                // Some writers leave out the padding of the last run.
                let held = (8 * rest.len()).checked_div(self.width).unwrap_or(usize::MAX);
                (self.left, self.repeated) = (held.min(8 * count), None);
                (self.bit, self.next_run) = (8 * at, at + count * self.width);
            }
        }
        Some(())
    }

    /// Passes over the next `count` values if they are one run of `value`.
    pub fn skip_if_all(&mut self, value: u32, count: usize) -> Option<bool> {
        self.start_run()?;
        let are_all = self.repeated == Some(value) && self.left >= count;
        self.left -= if are_all { count } else { 0 };
        Some(are_all)
    }

    /// Fills all but the last [`SLACK`] of `out`. `None` if the runs end early.
    pub fn read(&mut self, out: &mut [u32]) -> Option<()> {
        dispatch!(Level::new(), simd => self.read_with(simd, out))
    }

    #[inline(always)]
    fn read_with<S: Simd>(&mut self, simd: S, out: &mut [u32]) -> Option<()> {
        let (width, end, mut at) = (self.width, out.len() - SLACK, 0);
        let mask = ((1u64 << width) - 1) as u32;
        let places = u8x32::from_fn(simd, |byte| (byte / 4 * width / 8 + byte % 4) as u8 % 32);
        let shifts = u32x8::from_fn(simd, |lane| (lane * width % 8) as u32);
        while at < end {
            self.start_run()?;
            let (count, bytes, mut bit) = (self.left.min(end - at), &self.bytes[..], self.bit);
            let stop = at + count;
            if let Some(value) = self.repeated {
                out[at..stop].fill(value);
                at = stop;
            }
            while at < stop {
                if bit % 8 == 0 && width <= VECTOR_WIDTH_MAX {
                    let mut rest = &bytes[bit / 8..];
                    for eight in
                        out[at..].as_chunks_mut::<8>().0.iter_mut().take((stop - at).div_ceil(8))
                    {
                        let Some(packed) = rest.first_chunk::<32>() else { break };
                        let spread = u8x32::from_slice(simd, packed).swizzle_dyn(places);
                        ((spread.bitcast::<u32x8<S>>() >> shifts) & mask).store_slice(eight);
                        (rest, at, bit) = (&rest[width..], at + 8, bit + 8 * width);
                    }
                }
                if at < stop {
                    let own = bytes[bit / 8..].iter().take(5).rev();
                    let word = own.fold(0, |sum, &byte| sum << 8 | u64::from(byte));
                    out[at] = (word >> (bit % 8)) as u32 & mask;
                    (at, bit) = (at + 1, bit + width);
                }
            }
            (at, self.left, self.bit) = (stop, self.left - count, self.bit + count * width);
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_of_every_width_are_read_in_pieces_of_any_length() {
        let mut rng = fastrand::Rng::with_seed(3);
        for width in 0..=32usize {
            let (mut bytes, mut values) = (Vec::new(), Vec::new());
            for _ in 0..40 {
                let (count, repeats) = (rng.usize(..20), rng.bool());
                let mut value = || rng.u64(..1 << width) as u32;
                push_varint(&mut bytes, 2 * count as u64 + u64::from(!repeats));
                if repeats {
                    let value = value();
                    bytes.extend(&value.to_le_bytes()[..width.div_ceil(8)]);
                    values.extend(vec![value; count]);
                    continue;
                }
                let own = Vec::from_iter((0..8 * count).map(|_| value()));
                let bit = |at: usize| (own[at / width] >> (at % width) & 1) as u8;
                bytes.extend(
                    (0..count * width).map(|at| (0..8).map(|k| bit(8 * at + k) << k).sum::<u8>()),
                );
                values.extend(own);
            }
            let (mut runs, mut rest) = (Runs::new(bytes.into(), width as u8).unwrap(), &values[..]);
            while let Some(piece) = rest.split_off(..rng.usize(1..200).min(rest.len().max(1))) {
                let mut out = vec![0; piece.len() + SLACK];
                runs.read(&mut out).unwrap();
                assert_eq!(&out[..piece.len()], piece, "width {width}");
            }
            assert_eq!(runs.read(&mut [0; 1 + SLACK]), None);
        }
    }
}
