//! Moves elements between strided buffers. Only their size matters here, not their type.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u16x8, u32x8, u64x8};

use crate::number::for_size;
use crate::region::{Dims, Piece, Span, each_index, lens};
use crate::simd::{prefetch, vectorized};

/// Shorter rows of a larger buffer than these are fetched ahead.
const ROW_BYTES_MAX: usize = 2 << 10;
const CACHED_BYTES: usize = 1 << 20;

/// Where the elements of a box lie in a buffer, in bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Strided {
    /// The first element.
    pub offset: usize,
    /// The distance between neighbours along each axis.
    pub strides: Dims<isize>,
}

impl Strided {
    /// A whole row-major array.
    pub fn dense(shape: &[usize], size: usize) -> Self {
        let mut strides: Dims<isize> = smallvec::smallvec![0; shape.len()];
        let mut stride = size;
        for (slot, len) in strides.iter_mut().zip(shape).rev() {
            *slot = stride as isize;
            stride *= len;
        }
        Self { offset: 0, strides }
    }

    /// A region of this box.
    #[must_use]
    pub fn part(mut self, region: impl IntoIterator<Item = Span>) -> Self {
        for (stride, span) in self.strides.iter_mut().zip(region) {
            self.offset = self.offset.wrapping_add_signed(*stride * span.start as isize);
            // A step may be as large as it likes along an axis that has one position.
            *stride *= if span.len > 1 { span.step as isize } else { 1 };
        }
        self
    }

    /// The place of `part` in a buffer that holds `region`. Both have steps of 1.
    pub fn within(region: &[Span], part: &[Span], size: usize) -> Self {
        let relative =
            |(all, part): (&Span, &Span)| Span { start: part.start - all.start, ..*part };
        Self::dense(&lens(region), size).part(region.iter().zip(part).map(relative))
    }

    /// The places of a cell's share of a region: in the cell's buffer, and in the region's.
    pub fn of_pieces(pieces: &[Piece], region: &[Span], size: usize) -> (Self, Self, Dims) {
        let cell: Dims = pieces.iter().map(|piece| piece.cell_len).collect();
        let outer =
            pieces.iter().map(|piece| (piece.offset..piece.offset + piece.within.len).into());
        (
            Self::dense(&cell, size).part(pieces.iter().map(|piece| piece.within)),
            Self::dense(&lens(region), size).part(outer),
            pieces.iter().map(|piece| piece.within.len).collect(),
        )
    }

    /// The bytes from the first to the last element of a box that is not empty and has no reversed axis.
    pub(crate) fn extent(&self, shape: &[usize], size: usize) -> std::ops::Range<usize> {
        let last: usize =
            self.strides.iter().zip(shape).map(|(&stride, len)| stride as usize * (len - 1)).sum();
        self.offset..self.offset + last + size
    }

    /// The bytes that a box of this `shape` takes, if it has no gaps and is in row-major order.
    pub fn contiguous(&self, shape: &[usize], size: usize) -> Option<std::ops::Range<usize>> {
        let mut bytes = size;
        for (&stride, &len) in self.strides.iter().zip(shape).rev().filter(|&(_, &len)| len != 1) {
            if stride != bytes as isize {
                return None;
            }
            bytes *= len;
        }
        Some(self.offset..self.offset + bytes)
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Axis {
    pub len: usize,
    pub from: isize,
    pub to: isize,
}

/// The axes that have more than one position, with neighbours merged where both sides allow.
pub(crate) fn simplify(shape: &[usize], from: &[isize], to: &[isize]) -> Dims<Axis> {
    let mut axes = Dims::<Axis>::new();
    for axis in (0..shape.len()).filter(|&axis| shape[axis] != 1) {
        let mut next = Axis { len: shape[axis], from: from[axis], to: to[axis] };
        let spans = (next.from * next.len as isize, next.to * next.len as isize);
        if axes.last().is_some_and(|outer| (outer.from, outer.to) == spans) {
            next.len *= axes.pop().expect("just seen").len;
        }
        axes.push(next);
    }
    axes
}

/// Calls `visit` with the offsets on both sides of each position of `axes`.
#[inline(always)]
pub(crate) fn each_offset(
    axes: &[Axis],
    from: usize,
    to: usize,
    mut visit: impl FnMut(usize, usize),
) {
    let Some((last, outer)) = axes.split_last() else { return visit(from, to) };
    each_index(&outer.iter().map(|axis| axis.len).collect::<Dims>(), |index| {
        let (mut from, mut to) = (from, to);
        for (axis, &at) in outer.iter().zip(index) {
            from = from.wrapping_add_signed(axis.from * at as isize);
            to = to.wrapping_add_signed(axis.to * at as isize);
        }
        for _ in 0..last.len {
            visit(from, to);
            (from, to) = (from.wrapping_add_signed(last.from), to.wrapping_add_signed(last.to));
        }
    });
}

/// Copies a box of `shape`, whose elements have `size` bytes.
pub fn copy(
    shape: &[usize],
    size: usize,
    source: &[u8],
    from: &Strided,
    target: &mut [u8],
    to: &Strided,
) {
    if shape.contains(&0) {
        return;
    }
    let mut axes = simplify(shape, &from.strides, &to.strides);
    let unit = size as isize;
    let inner = axes.pop().unwrap_or(Axis { len: 1, from: unit, to: unit });
    if (inner.from, inner.to) == (unit, unit) {
        let bytes = inner.len * size;
        let apart = axes.last().map(|rows| rows.from.unsigned_abs()).filter(|&apart| {
            bytes <= ROW_BYTES_MAX && apart > ROW_BYTES_MAX && source.len() > CACHED_BYTES
        });
        let ahead = apart.map(|apart| apart * (2 * ROW_BYTES_MAX / bytes.max(256)));
        return each_offset(&axes, from.offset, to.offset, |from, to| {
            if let Some(row) =
                ahead.and_then(|ahead| source.get(from + ahead..from + ahead + bytes))
            {
                prefetch(row);
            }
            target[to..to + bytes].copy_from_slice(&source[from..from + bytes]);
        });
    }
    let across = axes
        .iter()
        .position(|axis| axis.from == unit)
        .filter(|_| inner.to == unit && inner.from != 0);
    let across = across.map(|at| axes.remove(at));
    for_size!(size, N => each_offset(&axes, from.offset, to.offset, |from, to| match across {
        Some(across) => transpose::<N>(across, inner, source, from, target, to),
        None => gather::<N>(inner, source, from, target, to),
    }));
}

#[inline(always)]
fn gather<const N: usize>(axis: Axis, source: &[u8], from: usize, target: &mut [u8], to: usize) {
    let element = |at: usize| -> [u8; N] { *source[at..].first_chunk().expect("inside the box") };
    let offset =
        |start: usize, stride: isize, n: usize| start.wrapping_add_signed(stride * n as isize);
    if axis.to != N as isize {
        for n in 0..axis.len {
            target[offset(to, axis.to, n)..][..N]
                .copy_from_slice(&element(offset(from, axis.from, n)));
        }
        return;
    }
    let line = target[to..to + axis.len * N].as_chunks_mut::<N>().0;
    if axis.from == 0 {
        line.fill(element(from));
    } else {
        line.iter_mut()
            .enumerate()
            .for_each(|(n, slot)| *slot = element(offset(from, axis.from, n)));
    }
}

const SIDE: usize = 8;

/// A square, transposed. Interleaving its halves three times over does that.
#[inline(always)]
fn turned<S: Simd, const N: usize>(
    simd: S,
    square: [[[u8; N]; SIDE]; SIDE],
) -> [[[u8; N]; SIDE]; SIDE] {
    let mut out = square;
    macro_rules! by_vectors {
        ($Vector:ident) => {{
            let mut lines = [$Vector::splat(simd, 0); SIDE];
            for n in 0..SIDE {
                lines[n] = $Vector::load_array(
                    simd,
                    bytemuck::pod_read_unaligned(square[n].as_flattened()),
                );
            }
            for _ in 0..3 {
                let old = lines;
                for n in 0..SIDE / 2 {
                    (lines[2 * n], lines[2 * n + 1]) = old[n].interleave(old[n + SIDE / 2]);
                }
            }
            for n in 0..SIDE {
                out[n].as_flattened_mut().copy_from_slice(bytemuck::bytes_of(&lines[n].to_array()));
            }
        }};
    }
    match N {
        2 => by_vectors!(u16x8),
        4 => by_vectors!(u32x8),
        8 => by_vectors!(u64x8),
        _ => {
            for n in 0..SIDE * SIDE {
                out[n / SIDE][n % SIDE] = square[n % SIDE][n / SIDE];
            }
        }
    }
    out
}

/// Copies a plane that is contiguous along `across` in the source and along `inner` in the target,
/// in squares that use each cache line whole on both sides.
#[inline(never)]
fn transpose<const N: usize>(
    across: Axis,
    inner: Axis,
    source: &[u8],
    from: usize,
    target: &mut [u8],
    to: usize,
) {
    let from = |i: usize, j: usize| from.wrapping_add_signed(inner.from * j as isize) + i * N;
    let to = |i: usize, j: usize| to.wrapping_add_signed(across.to * i as isize) + j * N;
    let (rows, columns) = (across.len / SIDE * SIDE, inner.len / SIDE * SIDE);
    dispatch!(Level::new(), simd => for i in (0..rows).step_by(SIDE) {
        for j in (0..columns).step_by(SIDE) {
            let mut square = [[[0; N]; SIDE]; SIDE];
            for (n, line) in square.iter_mut().enumerate() {
                line.as_flattened_mut().copy_from_slice(&source[from(i, j + n)..][..SIDE * N]);
            }
            for (n, line) in turned(simd, square).iter().enumerate() {
                target[to(i + n, j)..][..SIDE * N].copy_from_slice(line.as_flattened());
            }
        }
    });
    for i in if columns == inner.len { rows } else { 0 }..across.len {
        let j = if i < rows { columns } else { 0 };
        gather::<N>(Axis { len: inner.len - j, ..inner }, source, from(i, j), target, to(i, j));
    }
}

/// Has `read` fill the box of `shape` at `to`: in place if that is contiguous, and else by way of `spare`.
pub(crate) fn read_to<E>(
    shape: &[usize],
    size: usize,
    spare: &mut [u8],
    target: &mut [u8],
    to: &Strided,
    read: impl FnOnce(&mut [u8]) -> Result<(), E>,
) -> Result<(), E> {
    if let Some(bytes) = to.contiguous(shape, size) {
        return read(&mut target[bytes]);
    }
    read(&mut spare[..shape.iter().product::<usize>() * size])?;
    copy(shape, size, spare, &Strided::dense(shape, size), target, to);
    Ok(())
}

/// Sets every element of `target` to `element`.
pub fn fill(target: &mut [u8], element: &[u8]) {
    for_size!(element.len(), N => {
        target.as_chunks_mut::<N>().0.fill(element.try_into().expect("N is its length"));
    });
}

/// Reverses the bytes of each number of `size` bytes.
pub fn swap_bytes(bytes: &mut [u8], size: usize) {
    macro_rules! swap {
        ($T:ty) => {
            vectorized!(for number in bytes.as_chunks_mut().0 {
                *number = <$T>::from_be_bytes(*number).to_le_bytes();
            })
        };
    }
    match size {
        2 => swap!(u16),
        4 => swap!(u32),
        8 => swap!(u64),
        _ => {}
    }
}

/// Gathers elements whose bytes were stored plane by plane, as the shuffle filters of HDF5 and Blosc
/// leave them. `target` gets the elements from the `first` on.
pub fn unshuffle(planes: &[u8], size: usize, first: usize, target: &mut [u8]) {
    #[inline(always)]
    fn gather<const N: usize>(planes: &[u8], first: usize, target: &mut [[u8; N]]) {
        let (plane_len, len) = (planes.len() / N, target.len());
        let mut each: [&[u8]; N] = [&[]; N];
        for (byte, plane) in each.iter_mut().enumerate() {
            *plane = &planes[byte * plane_len + first..][..len];
        }
        for at in 0..len {
            for byte in 0..N {
                target[at][byte] = each[byte][at];
            }
        }
    }
    for_size!(size, N => vectorized!(gather::<N>(planes, first, target.as_chunks_mut().0)));
}

/// Calls `visit` with each run of a dense box that is contiguous at `to` too: its bytes in the box,
/// and its offset there.
pub(crate) fn each_run<E>(
    shape: &[usize],
    size: usize,
    to: &Strided,
    mut visit: impl FnMut(std::ops::Range<usize>, usize) -> Result<(), E>,
) -> Result<(), E> {
    let mut axes = simplify(shape, &Strided::dense(shape, size).strides, &to.strides);
    let contiguous = axes.last().is_some_and(|axis| axis.to == size as isize);
    let bytes = size * if contiguous { axes.pop().expect("just seen").len } else { 1 };
    let mut result = Ok(());
    each_offset(&axes, 0, to.offset, |from, to| {
        if result.is_ok() {
            result = visit(from..from + bytes, to);
        }
    });
    result
}
