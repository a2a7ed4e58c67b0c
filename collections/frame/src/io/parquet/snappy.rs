//! Decompresses Snappy pages, and those of 64-bit integers twice as fast as `snap` does.
//!
//! Such integers differ in their low bytes, so Snappy writes nearly each as a short literal and a copy
//! of an earlier one's high bytes. That pair is one masked load and one store. Vector code works out
//! what pair would start at every byte, which leaves one load from each pair to the next.

use std::hint::select_unpredictable as pick;
use std::io::{self, BufRead, Read};

use super::runs::varint;
use crate::fault::{Res, refuse};

const WINDOW: usize = 1024;
/// An element of three bytes stands for 64 at most.
const RATIO_MAX: usize = 22;

/// The length that `input` has once it is decompressed.
pub fn len(input: &[u8]) -> Res<usize> {
    match snap::raw::decompress_len(input) {
        Ok(len) if len <= input.len() * RATIO_MAX => Ok(len),
        _ => refuse!("a Snappy page has a wrong length"),
    }
}

pub fn decompress(input: &[u8], has_words: bool) -> Res<Vec<u8>> {
    let len = len(input)?;
    let words = has_words.then(|| {
        tidemill_array::simd::run(
            #[inline(always)]
            || words(input, len),
        )
    });
    match words.flatten().map_or_else(|| snap::raw::Decoder::new().decompress_vec(input), Ok) {
        Err(error) if len > 0 => refuse!("a page is damaged: {error}"),
        page => Ok(page.unwrap_or_default()),
    }
}

#[inline(always)]
fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(bytes[at..at + 8].try_into().expect("it has eight bytes"))
}

/// Carries out the element at `from`, whatever it is, and returns the places after it.
#[inline(always)]
fn element(input: &[u8], from: usize, out: &mut [u8], to: usize) -> Option<(usize, usize)> {
    let tag = usize::from(*input.get(from)?);
    let number = |len: usize| {
        let bytes = input.get(from + 1..from + 1 + len)?;
        Some(bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
    };
    let (len, back, next) = match tag & 3 {
        0 => {
            let extra = (tag >> 2).saturating_sub(59);
            let len = if extra == 0 { tag >> 2 } else { number(extra)? } + 1;
            let start = from + 1 + extra;
            match (out.get_mut(to..to + 8), input.get(start..start + 8)) {
                (Some(out), Some(input)) if len <= 8 => out.copy_from_slice(input),
                _ => out.get_mut(to..to + len)?.copy_from_slice(input.get(start..start + len)?),
            }
            return Some((start + len, to + len));
        }
        1 => (4 + (tag >> 2 & 7), (tag >> 5) << 8 | number(1)?, from + 2),
        2 => (1 + (tag >> 2), number(2)?, from + 3),
        _ => (1 + (tag >> 2), number(4)?, from + 5),
    };
    if let Some(start) =
        to.checked_sub(back).filter(|_| len <= back.min(16) && to + 16 <= out.len())
    {
        out.copy_within(start..start + 16, to);
        return Some((next, to + len));
    }
    let both = out.get_mut(to.checked_sub(back).filter(|_| back > 0)?..to + len)?;
    if len <= back {
        both.copy_within(..len, back);
    } else {
        (0..len).for_each(|at| both[back + at] = both[at]);
    }
    Some((next, to + len))
}

/// `None` if the input is not mostly such pairs, or is damaged.
#[inline(always)]
fn words(input: &[u8], len: usize) -> Option<Vec<u8>> {
    let (mut from, mut to) = (input.iter().position(|byte| byte & 128 == 0)? + 1, 0);
    let (mut out, mut others) = (Vec::with_capacity(len), 0);
    let [mut steps, mut lows, mut highs, mut literals] = [[0u8; WINDOW]; 4];
    while let Some(window) = input.get(from..)?.first_chunk::<{ WINDOW + 16 }>() {
        for at in 0..WINDOW {
            let (tag, literal) = (window[at], (window[at] >> 2) + 1);
            let after = |skip: usize| {
                let byte = |literal: usize| window[at + 1 + literal + skip];
                pick(
                    tag & 8 == 0,
                    pick(tag & 4 == 0, byte(1), byte(2)),
                    pick(tag & 4 == 0, byte(3), byte(4)),
                )
            };
            let (copy, low) = (after(0), after(1));
            let is_short = copy & 3 == 1;
            let copied = pick(is_short, 4 + (copy >> 2 & 7), 1 + (copy >> 2));
            let high = pick(is_short, copy >> 5, after(2));
            let is_pair = (tag & 0xf3 == 0)
                & (is_short | (copy & 3 == 2))
                & (literal + copied == 8)
                & ((low >= 8) | (high != 0));
            steps[at] = pick(is_pair, literal + 2 + (copy & 3), 0);
            (lows[at], highs[at], literals[at]) = (low, high, tag >> 2);
        }
        // Zeroed a little at a time, so that it is in the cache when it is written.
        out.resize(len.min(to + (RATIO_MAX + 2) * WINDOW).max(out.len()), 0);
        let (out, mut at) = (&mut out[..], 0);
        while at < WINDOW {
            let back = usize::from(lows[at]) | usize::from(highs[at]) << 8;
            if steps[at] == 0 || back > to || to + 8 > out.len() {
                let next = element(input, from + at, out, to)?;
                (at, to, others) = (next.0 - from, next.1, others + 1);
                continue;
            }
            let mask = [0xff, 0xffff, 0xff_ffff, 0xffff_ffff][usize::from(literals[at] & 3)];
            let value = word(out, to - back) & !mask | word(window, at + 1) & mask;
            out[to..to + 8].copy_from_slice(&value.to_le_bytes());
            (at, to) = (at + usize::from(steps[at]), to + 8);
        }
        from += at;
        if others > WINDOW + from / 20 {
            return None;
        }
    }
    out.resize(len, 0);
    while from < input.len() {
        (from, to) = element(input, from, &mut out, to)?;
    }
    (to == len).then_some(out)
}

/// Decompresses a page as it is read. `snap` can do that only for the framed format.
pub struct Stream<R> {
    input: R,
    /// The latest bytes, which copies are made from, and how many of them have been handed out.
    out: Vec<u8>,
    given: usize,
    /// How much of a literal is still to come.
    literal: u64,
}

impl<R: BufRead> Stream<R> {
    /// Sixteen times as far as the reference compressor ever reaches back.
    const KEPT_BYTES: usize = 1 << 20;
    const STEP_BYTES: usize = 64 << 10;

    pub fn new(mut input: R) -> io::Result<Self> {
        varint(&mut (&mut input).bytes().map_while(Result::ok))
            .ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self { input, out: Vec::new(), given: 0, literal: 0 })
    }

    fn step(&mut self) -> io::Result<()> {
        if self.out.len() > 2 * Self::KEPT_BYTES {
            self.out.drain(..self.out.len() - Self::KEPT_BYTES);
        }
        self.given = self.out.len();
        while self.out.len() < self.given + Self::STEP_BYTES && !self.input.fill_buf()?.is_empty() {
            if self.literal > 0 {
                let ready = self.input.fill_buf()?;
                let len = self.literal.min(ready.len() as u64) as usize;
                self.out.extend_from_slice(&ready[..len]);
                self.input.consume(len);
                self.literal -= len as u64;
                continue;
            }
            let mut head = [0; 5];
            self.input.read_exact(&mut head[..1])?;
            let extra =
                [usize::from(head[0] >> 2).saturating_sub(59), 1, 2, 4][usize::from(head[0] & 3)];
            self.input.read_exact(&mut head[1..=extra])?;
            if head[0] & 3 == 0 {
                let long = u32::from_le_bytes(*head.last_chunk().expect("it has four more"));
                self.literal = 1 + if extra == 0 { u64::from(head[0] >> 2) } else { long.into() };
                continue;
            }
            let to = self.out.len();
            self.out.resize(to + 64, 0);
            let (_, end) =
                element(&head, 0, &mut self.out, to).ok_or(io::ErrorKind::InvalidData)?;
            self.out.truncate(end);
        }
        Ok(())
    }
}

impl<R: BufRead> Read for Stream<R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if self.given == self.out.len() {
            self.step()?;
        }
        (&self.out[self.given..]).read(bytes).inspect(|len| self.given += len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_agree_with_snap_on_sound_and_damaged_pages() {
        let (mut rng, mut fast) = (fastrand::Rng::with_seed(7), 0);
        for round in 0..400 {
            let (bits, step, mut last) = (rng.u32(1..40), rng.bool(), rng.u64(..) >> rng.u32(..64));
            let mut value = || {
                let value = last.wrapping_add(rng.u64(..1 << bits));
                last = if step { value } else { last };
                value.to_le_bytes()
            };
            let page = Vec::from_iter((0..round * 23).flat_map(|_| value()));
            let mut packed = snap::raw::Encoder::new().compress_vec(&page).unwrap();
            assert_eq!(decompress(&packed, true).unwrap(), page);
            let streamed = |packed: &[u8]| {
                let mut all = Vec::new();
                Stream::new(packed)
                    .and_then(|mut stream| stream.read_to_end(&mut all))
                    .ok()
                    .map(|_| all)
            };
            assert_eq!(streamed(&packed).unwrap(), page);
            fast += usize::from(words(&packed, page.len()).is_some());
            for _ in 0..8 {
                let at = rng.usize(..packed.len());
                packed[at] = rng.u8(..);
                let theirs = || snap::raw::Decoder::new().decompress_vec(&packed).ok();
                let ours = streamed(&packed);
                assert!(theirs().is_none_or(|theirs| ours == Some(theirs)));
                if let Some(ours) = len(&packed).ok().and_then(|len| words(&packed, len)) {
                    assert_eq!(Some(ours), theirs());
                }
            }
        }
        assert!(fast > 150, "{fast}");
    }
}
