//! Random arrays whose elements depend only on a seed and on their positions.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tidemill_runtime::{Error, Result, Task};

use crate::copy::{Axis, Strided, each_offset, simplify};
use crate::region::{Dims, lens};
use crate::simd::vectorized;
use crate::{Array, DType, Reader, Source, reader};

/// Makes random arrays, each independent of those before it. The same seed and the same calls give the
/// same elements, however they are chunked. They are not fit for cryptography.
///
/// ```
/// use tidemill_array::Random;
/// use tidemill_runtime::Lazy;
///
/// let x = Random::new(7).normal([1000, 1000])?;
/// assert!((x.std(.., 0)?.compute()?.item::<f64>()? - 1.0).abs() < 0.01);
/// # Ok::<(), tidemill_runtime::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Random {
    state: u64,
}

/// Element `i` is the `i`th output of a SplitMix64 generator, which needs none of the earlier ones.
#[derive(Serialize, Deserialize)]
struct Stream {
    state: u64,
    shape: Dims,
    /// The first integer and how many there are. Without them it makes floats.
    integers: Option<(i64, u64)>,
}

const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

#[inline(always)]
fn mix(x: u64) -> u64 {
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

impl Source for Stream {
    fn name(&self) -> String {
        "random".into()
    }

    fn open<'a>(&'a self, _: &'a Task, _: usize) -> Result<Box<dyn Reader + 'a>> {
        reader(|region, out| {
            let (shape, out) = (lens(region), bytemuck::cast_slice_mut::<u8, u64>(out));
            let from = Strided::dense(&self.shape, 1).part(region.iter().copied());
            let mut axes = simplify(&shape, &from.strides, &Strided::dense(&shape, 1).strides);
            let row = axes.pop().unwrap_or(Axis { len: 1, from: 1, to: 1 });
            each_offset(&axes, from.offset, 0, |from, to| {
                let (first, step) = (
                    self.state.wrapping_add(GOLDEN.wrapping_mul(from as u64)),
                    GOLDEN.wrapping_mul(row.from as u64),
                );
                let (bits, row) = (
                    |n: usize| mix(first.wrapping_add(step.wrapping_mul(n as u64))),
                    out[to..to + row.len].iter_mut().enumerate(),
                );
                match self.integers {
                    None => vectorized!(for (n, out) in row {
                        *out = ((bits(n) >> 11) as i64 as f64 / (1u64 << 53) as f64).to_bits();
                    }),
                    Some((least, count)) => {
                        for (n, out) in row {
                            // A fraction of 128 bits leaves no bias, even in a range of 2^63.
                            let (high, low) = (u128::from(bits(n)), u128::from(mix(bits(n))));
                            let scaled = (high * u128::from(count)
                                + ((low * u128::from(count)) >> 64))
                                >> 64;
                            *out = (least as u64).wrapping_add(scaled as u64);
                        }
                    }
                }
            });
            Ok(())
        })
    }
}

impl Random {
    /// A generator that starts from `seed`.
    pub fn new(seed: u64) -> Self {
        Self { state: mix(seed) }
    }

    /// The `n`th of a fixed row of random numbers.
    pub(crate) fn nth(n: u64) -> u64 {
        mix(GOLDEN.wrapping_mul(n + 1))
    }

    fn stream(&mut self, shape: &[usize], integers: Option<(i64, u64)>) -> Result<Array> {
        self.state = self.state.wrapping_add(GOLDEN);
        let dtype = if integers.is_some() { DType::I64 } else { DType::F64 };
        Array::from_source(
            Stream { state: mix(self.state), shape: shape.into(), integers },
            shape,
            dtype,
            None,
        )
    }

    /// `f64` from 0 up to but without 1, evenly spread.
    ///
    /// # Errors
    /// If the shape is too large.
    pub fn uniform(&mut self, shape: impl AsRef<[usize]>) -> Result<Array> {
        self.stream(shape.as_ref(), None)
    }

    /// `f64` from the normal distribution with mean 0 and deviation 1.
    ///
    /// # Errors
    /// If the shape is too large.
    pub fn normal(&mut self, shape: impl AsRef<[usize]>) -> Result<Array> {
        let radius = ((1.0 - self.uniform(&shape)?).log() * -2.0).sqrt();
        radius * (self.uniform(&shape)? * std::f64::consts::TAU).cos()
    }

    /// `i64` from a range, each as likely as any other.
    ///
    /// # Errors
    /// If the range is empty, or the shape too large.
    pub fn integers(&mut self, range: Range<i64>, shape: impl AsRef<[usize]>) -> Result<Array> {
        if range.is_empty() {
            return Err(Error::invalid(format_args!("there is no integer in {range:?}")));
        }
        self.stream(shape.as_ref(), Some((range.start, range.end.abs_diff(range.start))))
    }
}
