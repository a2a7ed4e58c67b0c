//! An array that lies uncompressed in a file, as in `.npy`, classic NetCDF and contiguous HDF5.

use std::io::IoSliceMut;

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::storage::Opened;
use tidemill_runtime::{Activity, Error, InputFile, Result, Task};

use crate::copy::{Axis, Strided, copy, each_offset, simplify, swap_bytes};
use crate::region::{Dims, Span, lens};
use crate::{Array, DType, Reader, Source, reader};

/// Reading through a gap this long costs about as much as another system call.
const GAP_BYTES_MAX: usize = 4 << 10;
/// The most that is read at once when there are gaps to leave out.
const WINDOW_BYTES: usize = 128 << 10;

/// Rows this long go straight to their places, and only the gaps between them to the window.
const SCATTERED_BYTES_MIN: usize = 2 << 10;

/// Where an array's elements are in a file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// The offset of the first.
    pub offset: u64,
    /// The distance between steps along the first axis, if other data lies between them.
    pub record_bytes: Option<u64>,
    /// Whether their bytes are in big-endian order.
    pub big_endian: bool,
}

impl Placement {
    pub(super) fn strided(&self, shape: &[usize], dtype: DType) -> Strided {
        let mut strided =
            Strided { offset: self.offset as usize, ..Strided::dense(shape, dtype.size()) };
        if let (Some(bytes), Some(first)) = (self.record_bytes, strided.strides.first_mut()) {
            *first = bytes as isize;
        }
        strided
    }

    pub(super) fn swaps(&self) -> bool {
        self.big_endian != cfg!(target_endian = "big")
    }

    /// The offset just past the last element.
    fn end(&self, shape: &[usize], dtype: DType) -> Option<u64> {
        let bytes = |shape: &[usize]| (shape.iter().product::<usize>() * dtype.size()) as u64;
        match (self.record_bytes, shape) {
            _ if shape.contains(&0) => Some(0),
            (Some(record), [records, rest @ ..]) if record >= bytes(rest) => record
                .checked_mul(*records as u64 - 1)?
                .checked_add(bytes(rest))?
                .checked_add(self.offset),
            (Some(_), _) => None,
            (None, _) => self.offset.checked_add(bytes(shape)),
        }
    }
}

/// A row-major array in a file.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Flat {
    /// What stages call it.
    pub name: String,
    /// The file.
    pub file: InputFile,
    /// The array's shape.
    pub shape: Dims,
    /// Its element type.
    pub dtype: DType,
    /// Where it is in the file.
    pub placement: Placement,
}

impl Flat {
    /// The lazy array that reads it.
    ///
    /// # Errors
    /// If the file is too short to hold it.
    pub fn into_array(self) -> Result<Array> {
        let damaged = || {
            Error::format(format_args!(
                "{} gives `{}` an impossible size",
                self.file.path().display(),
                self.name
            ))
        };
        Array::check_shape(&self.shape).map_err(|_| damaged())?;
        self.file.require(self.placement.end(&self.shape, self.dtype).ok_or_else(damaged)?)?;
        let (shape, dtype) = (self.shape.clone(), self.dtype);
        Array::from_source(self, &shape, dtype, None)
    }

    /// Fills `out` with rows of `row_bytes`, which start `stride` apart from `offset` on.
    fn read_rows(
        &self,
        file: &Opened,
        out: &mut [u8],
        row_bytes: usize,
        offset: usize,
        stride: usize,
        window: &mut [u8],
    ) -> Result<()> {
        let (gap, count) = (stride - row_bytes, (window.len() / stride).max(1));
        for (batch, offset) in
            out.chunks_mut(count * row_bytes).zip((offset..).step_by(count * stride))
        {
            let pairs = batch.chunks_mut(row_bytes).zip(window.chunks_mut(gap.max(1)));
            let mut parts: Vec<_> = pairs
                .flat_map(|(row, skipped)| {
                    [IoSliceMut::new(row), IoSliceMut::new(&mut skipped[..gap])]
                })
                .collect();
            parts.pop();
            let wanted: usize = parts.iter().map(|part| part.len()).sum();
            let read =
                |file| Activity::Read.time(|| rustix::io::preadv(file, &mut parts, offset as u64));
            if file.file().map(read) != Some(Ok(wanted)) {
                // A read that stops short is finished, or explained, row by row.
                let mut rows = batch.chunks_mut(row_bytes).zip((offset..).step_by(stride));
                rows.try_for_each(|(row, offset)| self.file.read_at(file, row, offset as u64))?;
            }
        }
        Ok(())
    }

    fn window_bytes(&self) -> usize {
        let end = self.placement.end(&self.shape, self.dtype).unwrap_or(u64::MAX);
        (WINDOW_BYTES as u64).min(end.saturating_sub(self.placement.offset)) as usize
    }
}

/// How many of the last axes are read with one call, how many positions of the first of those, and
/// the bytes that one such position spans.
fn windows(axes: &[Axis], size: usize, window_bytes: usize) -> (usize, usize, usize) {
    let (mut span, mut found) = (size, (0, 1, size));
    for (taken, axis) in axes.iter().rev().enumerate() {
        let stride = axis.from as usize;
        let fitting = window_bytes.saturating_sub(span) / stride + 1;
        if stride - span > GAP_BYTES_MAX || fitting < 2 {
            break;
        }
        found = (taken + 1, fitting.min(axis.len), span);
        if fitting < axis.len {
            break;
        }
        span += (axis.len - 1) * stride;
    }
    found
}

impl Source for Flat {
    fn name(&self) -> String {
        format!("read {}", self.name)
    }

    fn seeks(&self, region: &[Span]) -> usize {
        let (shape, size) = (lens(region), self.dtype.size());
        let from = self.placement.strided(&self.shape, self.dtype).part(region.iter().copied());
        let axes = simplify(&shape, &from.strides, &Strided::dense(&shape, size).strides);
        let (taken, positions, _) = windows(&axes, size, self.window_bytes());
        let (outer, inner) = axes.split_at(axes.len() - taken);
        // Reading a window with its gaps costs about as much as this many more.
        let weight = if taken > 1 || inner.first().is_some_and(|axis| axis.from != size as isize) {
            4
        } else {
            1
        };
        outer.iter().map(|axis| axis.len).product::<usize>()
            * inner.first().map_or(1, |axis| weight * axis.len.div_ceil(positions))
    }

    fn scratch_bytes(&self, _: usize) -> u64 {
        Buffer::footprint(self.window_bytes())
    }

    fn open<'a>(&'a self, task: &'a Task, _: usize) -> Result<Box<dyn Reader + 'a>> {
        let (file, size) = (self.file.open()?, self.dtype.size());
        let mut window = task.buffer("read window", self.window_bytes())?;
        reader(move |region, out| {
            let shape = lens(region);
            let from = self.placement.strided(&self.shape, self.dtype).part(region.iter().copied());
            let axes = simplify(&shape, &from.strides, &Strided::dense(&shape, size).strides);
            let (taken, positions, span) = windows(&axes, size, window.len());
            let mut result = Ok(());
            let is_run = |axis: &&Axis| axis.from == size as isize;
            let run = axes.last().filter(is_run).filter(|_| taken <= 1);
            if run.is_some() || taken == 0 {
                let (outer, bytes) =
                    run.map_or((&axes[..], size), |run| (&axes[..axes.len() - 1], run.len * size));
                each_offset(outer, from.offset, 0, |from, to| {
                    if result.is_ok() {
                        result = self.file.read_at(&file, &mut out[to..to + bytes], from as u64);
                    }
                });
            } else if let ([outer @ .., rows, row], 2) = (&axes[..], taken)
                && is_run(&row)
                && row.len * size >= SCATTERED_BYTES_MIN
            {
                each_offset(outer, from.offset, 0, |from, to| {
                    let out = &mut out[to..to + rows.len * row.len * size];
                    if result.is_ok() {
                        result = self.read_rows(
                            &file,
                            out,
                            row.len * size,
                            from,
                            rows.from as usize,
                            &mut window,
                        );
                    }
                });
            } else {
                let (outer, inner) = axes.split_at(axes.len() - taken);
                let mut lens: Dims = inner.iter().map(|axis| axis.len).collect();
                let source =
                    Strided { offset: 0, strides: inner.iter().map(|axis| axis.from).collect() };
                let mut target =
                    Strided { offset: 0, strides: inner.iter().map(|axis| axis.to).collect() };
                each_offset(outer, from.offset, 0, |from, to| {
                    for first in (0..inner[0].len).step_by(positions) {
                        lens[0] = positions.min(inner[0].len - first);
                        let window = &mut window[..(lens[0] - 1) * inner[0].from as usize + span];
                        if result.is_ok() {
                            result = self.file.read_at(
                                &file,
                                window,
                                (from + first * inner[0].from as usize) as u64,
                            );
                        }
                        target.offset = to + first * inner[0].to as usize;
                        copy(&lens, size, window, &source, out, &target);
                    }
                });
            }
            if self.placement.swaps() {
                swap_bytes(out, self.dtype.real().size());
            }
            if self.dtype == DType::Bool {
                out.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
            }
            result
        })
    }
}
