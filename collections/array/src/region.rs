//! Boxes of elements, and how they fall on grids of chunks.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// One number for each axis.
pub type Dims<T = usize> = SmallVec<[T; 4]>;

/// Evenly spaced positions along one axis, ascending.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    /// The first position.
    pub start: usize,
    /// How many there are.
    pub len: usize,
    /// The distance between them, at least 1.
    pub step: usize,
}

impl Span {
    /// The `n`th position.
    pub fn at(&self, n: usize) -> usize {
        self.start + n * self.step
    }

    /// One past the last position.
    pub fn end(&self) -> usize {
        self.len.checked_sub(1).map_or(self.start, |last| self.at(last) + 1)
    }

    /// Cuts the span at the borders of cells. `locate` gives the cell that holds a position, and its
    /// extent.
    pub fn pieces(
        self,
        locate: impl Fn(usize) -> (usize, Range<usize>),
    ) -> impl Iterator<Item = Piece> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let position = (done < self.len).then(|| self.at(done))?;
            let (cell, extent) = locate(position);
            let len = (extent.end - position).div_ceil(self.step).min(self.len - done);
            let within = Span { start: position - extent.start, len, step: self.step };
            done += len;
            Some(Piece { cell, cell_len: extent.len(), within, offset: done - len })
        })
    }
}

impl From<Range<usize>> for Span {
    fn from(range: Range<usize>) -> Self {
        Self { start: range.start, len: range.len(), step: 1 }
    }
}

/// The part of a [`Span`] that lies in one cell.
#[derive(Debug, Clone, Copy)]
pub struct Piece {
    /// Which cell.
    pub cell: usize,
    /// The cell's length.
    pub cell_len: usize,
    /// The positions, counted from the cell's start.
    pub within: Span,
    /// How many of the span's positions come before them.
    pub offset: usize,
}

/// A box of elements: a [`Span`] for each axis.
pub type Region = Dims<Span>;

/// The region that is a whole array of this shape.
pub fn whole(shape: &[usize]) -> Region {
    shape.iter().map(|&len| (0..len).into()).collect()
}

/// The cell of `len` positions that holds one, and its extent, where even the last cell is stored whole.
pub fn regular(len: usize, position: usize) -> (usize, Range<usize>) {
    let cell = position / len;
    (cell, cell * len..(cell + 1) * len)
}

/// The shape of a region.
pub fn lens(region: &[Span]) -> Dims {
    region.iter().map(|span| span.len).collect()
}

/// How many elements a region has.
pub fn volume(region: &[Span]) -> usize {
    region.iter().map(|span| span.len).product()
}

/// Calls `visit` with each index into `shape`, in row-major order, until it fails.
#[inline(always)]
pub fn try_each_index<E>(
    shape: &[usize],
    mut visit: impl FnMut(&[usize]) -> Result<(), E>,
) -> Result<(), E> {
    if shape.contains(&0) {
        return Ok(());
    }
    let mut index: Dims = smallvec::smallvec![0; shape.len()];
    let index = &mut index[..];
    loop {
        visit(index)?;
        let Some(axis) = (0..shape.len()).rfind(|&axis| index[axis] + 1 < shape[axis]) else {
            return Ok(());
        };
        index[axis] += 1;
        index[axis + 1..].iter_mut().for_each(|position| *position = 0);
    }
}

/// Calls `visit` with each index into `shape`, in row-major order.
#[inline(always)]
pub fn each_index(shape: &[usize], mut visit: impl FnMut(&[usize])) {
    let Ok(()) = try_each_index::<std::convert::Infallible>(shape, |index| {
        visit(index);
        Ok(())
    });
}

/// Calls `visit` with each way to pick one item for each axis, in row-major order, until it fails.
pub fn try_each_pick<T: Copy, L: AsRef<[T]>, E>(
    axes: &[L],
    mut visit: impl FnMut(&[T]) -> Result<(), E>,
) -> Result<(), E> {
    let counts: Dims = axes.iter().map(|items| items.as_ref().len()).collect();
    try_each_index(&counts, |index| {
        visit(&axes.iter().zip(index).map(|(items, &at)| items.as_ref()[at]).collect::<Dims<T>>())
    })
}

/// Calls `visit` with the part of `region` in each cell that it touches, until it fails. `locate`
/// takes an axis and a position, and is as for [`Span::pieces`].
pub fn try_each_cell<E>(
    region: &[Span],
    locate: impl Fn(usize, usize) -> (usize, Range<usize>),
    visit: impl FnMut(&[Piece]) -> Result<(), E>,
) -> Result<(), E> {
    let along = |axis: usize| region[axis].pieces(|position| locate(axis, position)).collect();
    try_each_pick(&(0..region.len()).map(along).collect::<Dims<SmallVec<[Piece; 2]>>>(), visit)
}
