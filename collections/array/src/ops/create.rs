//! Arrays from nothing, from memory, and from sources.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tidemill_runtime::{Error, Portable, Result, Task};

use crate::copy::{Strided, copy};
use crate::layout::Layout;
use crate::node::Op;
use crate::number::{Number, for_dtype};
use crate::region::lens;
use crate::simd::vectorized;
use crate::{Array, DType, Element, Grid, Reader, Scalar, Source, Values, reader};

#[derive(Serialize, Deserialize)]
struct InMemory(Values);

impl Source for InMemory {
    fn name(&self) -> String {
        "array".into()
    }

    fn open<'a>(&'a self, _: &'a Task, _: usize) -> Result<Box<dyn Reader + 'a>> {
        let (bytes, size) = (self.0.bytes(), self.0.dtype().size());
        reader(move |region, out| {
            let (shape, from) =
                (lens(region), Strided::dense(self.0.shape(), size).part(region.iter().copied()));
            copy(&shape, size, &bytes, &from, out, &Strided::dense(&shape, size));
            Ok(())
        })
    }
}

/// Evenly spaced numbers, each worked out from its position alone.
#[derive(Serialize, Deserialize)]
enum Ramp {
    /// Both wrap, so they serve signed and unsigned types alike.
    Integers { start: i64, step: i64, dtype: DType },
    /// `last` is the position and the value of an end that must be met exactly.
    Floats { start: f64, step: f64, last: Option<(usize, f64)>, dtype: DType },
}

impl Source for Ramp {
    fn name(&self) -> String {
        "range".into()
    }

    fn open<'a>(&'a self, _: &'a Task, _: usize) -> Result<Box<dyn Reader + 'a>> {
        reader(|region, out| {
            let span = region[0];
            match *self {
                Self::Integers { start, step, dtype } => for_dtype!(dtype, T; integer => {
                    vectorized!(for (n, out) in bytemuck::cast_slice_mut::<u8, T>(out).iter_mut().enumerate() {
                        *out = T::from_i64(start.wrapping_add(step.wrapping_mul(span.at(n) as i64)));
                    });
                }),
                Self::Floats { start, step, last, dtype } => for_dtype!(dtype, T; float => {
                    let out = bytemuck::cast_slice_mut::<u8, T>(out);
                    vectorized!(for (n, out) in out.iter_mut().enumerate() {
                        *out = T::from_f64(start + step * span.at(n) as i64 as f64);
                    });
                    if let Some((_, value)) = last.filter(|(at, _)| at + 1 == span.end()) {
                        out[span.len - 1] = T::from_f64(value);
                    }
                }),
            }
            Ok(())
        })
    }
}

impl Array {
    /// An array that reads a [`Source`]. `stored` is the chunks that the source has to decode whole,
    /// if it has such; tasks are then cut along their borders.
    ///
    /// # Errors
    /// If the shape is too large, or `stored` has another.
    pub fn from_source<S>(
        source: S,
        shape: &[usize],
        dtype: DType,
        stored: Option<&Grid>,
    ) -> Result<Self>
    where
        S: Source + Serialize + DeserializeOwned + 'static,
    {
        Self::check_shape(shape)?;
        if let Some(grid) = stored.filter(|grid| *grid.shape() != *shape) {
            return Err(Error::invalid(format_args!("{grid} do not make shape {shape:?}")));
        }
        let layout = stored.map_or_else(|| Layout::row_major(shape), Layout::stored);
        Ok(Self::new(
            shape,
            dtype,
            layout,
            Op::Source(Portable::new(source), stored.cloned()),
            Vec::new(),
        ))
    }

    /// An array that is in memory already: an `ndarray`, a `Vec` or computed [`Values`].
    pub fn from_ndarray(values: impl Into<Values>) -> Self {
        let values = values.into().into_row_major();
        let (shape, dtype) = (values.shape().to_vec(), values.dtype());
        let op = Op::Source(Portable::new(InMemory(values)), None);
        Self::new(&shape, dtype, Layout::row_major(&shape), op, Vec::new())
    }

    /// An array whose every element is `value`.
    ///
    /// # Errors
    /// If the shape is too large.
    pub fn full<T: Element>(shape: impl AsRef<[usize]>, value: T) -> Result<Self> {
        Self::check_shape(shape.as_ref())?;
        Ok(Self::filled(shape.as_ref(), value.into(), T::DTYPE))
    }

    /// An array of zeroes.
    ///
    /// # Errors
    /// If the shape is too large.
    pub fn zeros(shape: impl AsRef<[usize]>, dtype: DType) -> Result<Self> {
        Self::check_shape(shape.as_ref())?;
        Ok(Self::filled(shape.as_ref(), 0.into(), dtype))
    }

    /// An array of ones.
    ///
    /// # Errors
    /// If the shape is too large.
    pub fn ones(shape: impl AsRef<[usize]>, dtype: DType) -> Result<Self> {
        Self::check_shape(shape.as_ref())?;
        Ok(Self::filled(shape.as_ref(), 1.into(), dtype))
    }

    pub(crate) fn filled(shape: &[usize], value: Scalar, dtype: DType) -> Self {
        Self::new(
            shape,
            dtype,
            Layout::free(shape.len()),
            Op::Fill(value.to_cell(dtype)),
            Vec::new(),
        )
    }

    /// The numbers from `start` up to but without `stop`, `step` apart.
    ///
    /// # Errors
    /// If the step is zero, there would be too many, or they are not integers or floats.
    pub fn arange<T: Element>(start: T, stop: T, step: T) -> Result<Self> {
        let (len, ramp) = match (start.into(), stop.into(), step.into()) {
            (Scalar::Int(start), Scalar::Int(stop), Scalar::Int(step)) if step != 0 => {
                let len = (stop - start + step - step.signum()) / step;
                (
                    len.max(0) as usize,
                    Ramp::Integers { start: start as i64, step: step as i64, dtype: T::DTYPE },
                )
            }
            (Scalar::Float(start), Scalar::Float(stop), Scalar::Float(step))
                if ((stop - start) / step).is_finite() =>
            {
                (
                    ((stop - start) / step).ceil() as usize,
                    Ramp::Floats { start, step, last: None, dtype: T::DTYPE },
                )
            }
            _ => {
                return Err(Error::invalid(format_args!(
                    "cannot count from {start:?} to {stop:?} by {step:?}"
                )));
            }
        };
        Self::from_source(ramp, &[len], T::DTYPE, None)
    }

    /// `len` evenly spaced `f64`, from `start` to `stop`, both included.
    ///
    /// # Errors
    /// If there would be too many.
    pub fn linspace(start: f64, stop: f64, len: usize) -> Result<Self> {
        let step = (stop - start) / (len.max(2) - 1) as f64;
        let ramp = Ramp::Floats {
            start,
            step,
            last: (len > 1).then(|| (len - 1, stop)),
            dtype: DType::F64,
        };
        Self::from_source(ramp, &[len], DType::F64, None)
    }

    /// The identity matrix of `len` rows.
    ///
    /// # Errors
    /// If it would be too large.
    pub fn eye(len: usize, dtype: DType) -> Result<Self> {
        let positions = Self::arange(0, len as u64, 1)?;
        Ok(positions.expand_dims(1)?.equal(&positions)?.astype(dtype))
    }
}
