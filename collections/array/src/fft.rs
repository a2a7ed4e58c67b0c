//! Discrete Fourier transforms along an axis, scaled as NumPy's are.

use num_complex::Complex;
use realfft::RealFftPlanner;
use rustfft::{FftDirection, FftNum, FftPlanner};
use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::{Demand, Error, Result, Task};

use crate::lower::{Lanes, along_lanes};
use crate::{Array, Boundary, DType};

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Transform {
    len: usize,
    inverse: bool,
    /// Whether the signal is real, so that half of its spectrum is left out.
    real: bool,
    /// `f32` or `f64`.
    float: DType,
}

impl Transform {
    /// What the library's tables and scratch take. A length with a large prime factor is done as a
    /// convolution of up to four times that length.
    fn table_bytes(&self) -> u64 {
        let rough = [2, 3, 5, 7, 11].iter().fold(self.len, |mut len, prime| {
            while len % prime == 0 {
                len /= prime;
            }
            len
        });
        (2 * self.float.size() * (3 * self.len + if rough > 1 { 14 * self.len } else { 0 })) as u64
    }

    fn typed<T: FftNum + bytemuck::Pod>(
        &self,
        task: &Task,
        mut input: Buffer,
        count: usize,
    ) -> Result<Buffer> {
        let (_tables, len, half) =
            (task.lease("fft tables", self.table_bytes())?, self.len, self.len / 2 + 1);
        let batch = 1 + (16 << 10) / len;
        if !self.real {
            let fft = FftPlanner::<T>::new().plan_fft(
                len,
                if self.inverse { FftDirection::Inverse } else { FftDirection::Forward },
            );
            let mut scratch =
                vec![Complex::new(T::zero(), T::zero()); fft.get_inplace_scratch_len()];
            for lanes in input.typed_mut::<Complex<T>>().chunks_mut(batch * len) {
                task.yield_now()?;
                fft.process_with_scratch(lanes, &mut scratch);
            }
            return Ok(input);
        }
        let mut out = task.buffer("chunk", count * self.output().1 * self.output().0.size())?;
        let yielding =
            |lane: usize| if lane.is_multiple_of(batch) { task.yield_now() } else { Ok(()) };
        if self.inverse {
            let fft = RealFftPlanner::<T>::new().plan_fft_inverse(len);
            let mut scratch = fft.make_scratch_vec();
            for (lane, (spectrum, signal)) in input
                .typed_mut::<Complex<T>>()
                .chunks_exact_mut(half)
                .zip(out.typed_mut().chunks_exact_mut(len))
                .enumerate()
            {
                yielding(lane)?;
                // No real signal has these parts.
                spectrum[0].im = T::zero();
                if len.is_multiple_of(2) {
                    spectrum[half - 1].im = T::zero();
                }
                fft.process_with_scratch(spectrum, signal, &mut scratch).map_err(Error::invalid)?;
            }
        } else {
            let fft = RealFftPlanner::<T>::new().plan_fft_forward(len);
            let mut scratch = fft.make_scratch_vec();
            for (lane, (signal, spectrum)) in input
                .typed_mut()
                .chunks_exact_mut(len)
                .zip(out.typed_mut().chunks_exact_mut(half))
                .enumerate()
            {
                yielding(lane)?;
                fft.process_with_scratch(signal, spectrum, &mut scratch).map_err(Error::invalid)?;
            }
        }
        Ok(out)
    }
}

impl Lanes for Transform {
    fn name(&self) -> String {
        format!("{}{}fft", if self.inverse { "i" } else { "" }, if self.real { "r" } else { "" })
    }

    fn output(&self) -> (DType, usize) {
        match (self.real, self.inverse) {
            (true, true) => (self.float, self.len),
            (real, _) => (
                self.float.promote(DType::Complex32),
                if real { self.len / 2 + 1 } else { self.len },
            ),
        }
    }

    fn demand(&self) -> Demand {
        Demand { bytes: self.table_bytes(), ..Demand::default() }
    }

    fn run(&self, task: &Task, mut inputs: Vec<Buffer>, count: usize) -> Result<Buffer> {
        if self.float == DType::F32 {
            self.typed::<f32>(task, inputs.remove(0), count)
        } else {
            self.typed::<f64>(task, inputs.remove(0), count)
        }
    }
}

impl Array {
    fn transform(
        &self,
        axis: isize,
        len: Option<usize>,
        inverse: bool,
        real: bool,
    ) -> Result<Self> {
        let float = self.dtype().real().float_result();
        let (axis, last) = (self.axis(axis)?, self.ndim().saturating_sub(1));
        let transform = Transform { len: len.unwrap_or(self.shape()[axis]), inverse, real, float };
        if transform.len == 0 {
            return Err(Error::invalid(format_args!(
                "cannot take the `{}` of no elements",
                transform.name()
            )));
        }
        let (input, (dtype, len)) = (
            self.astype(if real && !inverse { float } else { float.promote(DType::Complex32) }),
            transform.output(),
        );
        let result = Self::staged(
            &self.shape_with(axis, len),
            dtype,
            &[axis],
            vec![input],
            move |plan, inputs| Ok(along_lanes(plan, inputs, &[axis], transform)?.moved(last, axis)),
        )?;
        Ok(if inverse { result * (1.0 / transform.len as f64) } else { result })
    }

    /// The discrete Fourier transform along an axis. A lane must fit in memory.
    ///
    /// # Errors
    /// If there is no such axis, or it is empty.
    pub fn fft(&self, axis: isize) -> Result<Self> {
        self.transform(axis, None, false, false)
    }

    /// Undoes [`fft`](Self::fft).
    ///
    /// # Errors
    /// As for [`fft`](Self::fft).
    pub fn ifft(&self, axis: isize) -> Result<Self> {
        self.transform(axis, None, true, false)
    }

    /// The first `len / 2 + 1` terms of the [`fft`](Self::fft) of real elements, which imply the rest.
    ///
    /// # Errors
    /// As for [`fft`](Self::fft), and if the elements are complex.
    pub fn rfft(&self, axis: isize) -> Result<Self> {
        self.require_real("rfft")?;
        self.transform(axis, None, false, true)
    }

    /// Undoes [`rfft`](Self::rfft), for a signal of `len`. Terms that are missing are zero.
    ///
    /// # Errors
    /// As for [`fft`](Self::fft).
    pub fn irfft(&self, len: usize, axis: isize) -> Result<Self> {
        let terms = self.slice_axis(axis, ..=len / 2)?;
        let missing = len / 2 + 1 - terms.shape()[self.axis(axis)?];
        terms.pad_axis(axis, (0, missing), Boundary::Constant(0.0))?.transform(
            axis,
            Some(len),
            true,
            true,
        )
    }
}
