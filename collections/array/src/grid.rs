//! Where an array is cut into chunks.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidemill_runtime::{Error, Result};

use crate::region::{Dims, Piece, Region, Span, try_each_cell};

/// The borders of the chunks along one axis: ascending, from 0 to its length. Two that are equal
/// make an empty chunk. There is always at least one chunk.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cuts(Arc<[usize]>);

impl Cuts {
    /// The most chunks along one axis.
    pub const CHUNKS_MAX: usize = 1 << 24;

    /// Chunks of `step`, and a shorter last one.
    ///
    /// # Errors
    /// If `step` is 0, or that makes more than [`CHUNKS_MAX`](Self::CHUNKS_MAX).
    pub fn regular(len: usize, step: usize) -> Result<Self> {
        if (step == 0 && len > 0) || len.div_ceil(step.max(1)) > Self::CHUNKS_MAX {
            return Err(Error::invalid(format_args!(
                "cannot cut {len} elements into chunks of {step}: an axis has 1 to {} chunks",
                Self::CHUNKS_MAX
            )));
        }
        Ok(Self::at((0..len).step_by(step.max(1)), len))
    }

    /// Chunks of these lengths.
    pub fn from_lens(lens: impl IntoIterator<Item = usize>) -> Self {
        let mut borders = vec![0];
        lens.into_iter().for_each(|len| borders.push(borders[borders.len() - 1] + len));
        borders.resize(borders.len().max(2), 0);
        Self(borders.into())
    }

    /// One chunk.
    pub fn whole(len: usize) -> Self {
        Self([0, len].into())
    }

    /// `count` chunks whose lengths differ by one at most.
    pub(crate) fn even(len: usize, count: usize) -> Self {
        Self::at((1..count).map(|n| (len as u128 * n as u128 / count as u128) as usize), len)
    }

    /// Chunks that start at these positions, in any order. None is empty, unless the axis is.
    pub(crate) fn at(starts: impl IntoIterator<Item = usize>, len: usize) -> Self {
        let mut borders: Vec<usize> = starts.into_iter().filter(|&at| at < len).collect();
        borders.push(0);
        borders.sort();
        borders.dedup();
        borders.push(len);
        Self(borders.into())
    }

    /// How many chunks there are.
    pub fn count(&self) -> usize {
        self.0.len() - 1
    }

    /// The length of the axis.
    pub fn total(&self) -> usize {
        self.0[self.count()]
    }

    /// The positions of one chunk.
    pub fn range(&self, chunk: usize) -> Range<usize> {
        self.0[chunk]..self.0[chunk + 1]
    }

    /// The length of each chunk.
    pub fn lens(&self) -> impl ExactSizeIterator<Item = usize> + Clone {
        self.0.windows(2).map(|pair| pair[1] - pair[0])
    }

    /// The length of the longest chunk.
    pub fn longest(&self) -> usize {
        self.lens().max().unwrap_or(0)
    }

    /// The chunk that holds a position, and its extent.
    pub fn locate(&self, position: usize) -> (usize, Range<usize>) {
        let chunk = self.0.partition_point(|&border| border <= position) - 1;
        (chunk, self.range(chunk))
    }

    /// Where each chunk starts.
    pub(crate) fn starts(&self) -> impl Iterator<Item = usize> {
        self.0[..self.count()].iter().copied()
    }

    /// Chunks of `step` at most, as few and as even as can be.
    pub(crate) fn within(len: usize, step: usize) -> Self {
        Self::even(len, len.div_ceil(step.max(1)).min(Self::CHUNKS_MAX))
    }

    /// Cuts wherever either does.
    pub(crate) fn union(&self, other: &Self) -> Self {
        if Arc::ptr_eq(&self.0, &other.0) || self == other {
            return self.clone();
        }
        Self::at(self.0.iter().chain(&*other.0).copied(), self.total())
    }

    /// The cuts that a selection of positions inherits.
    pub(crate) fn select(&self, span: Span, reversed: bool) -> Self {
        if span == Span::from(0..self.total()) && !reversed {
            return self.clone();
        }
        let starts = span.pieces(|position| self.locate(position)).map(|piece| piece.offset);
        Self::at(starts.map(|at| if reversed { span.len - at } else { at }), span.len)
    }

    /// Joins neighbours for as long as they stay within `len`.
    pub(crate) fn merged(&self, len: usize) -> Self {
        let mut starts = vec![0];
        for pair in self.0.windows(2) {
            if pair[1] - starts[starts.len() - 1] > len {
                starts.push(pair[0]);
            }
        }
        Self::at(starts, self.total())
    }
}

/// The chunks of a whole array, numbered in row-major order.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grid(pub Vec<Cuts>);

impl Grid {
    /// The array's shape.
    pub fn shape(&self) -> Dims {
        self.0.iter().map(Cuts::total).collect()
    }

    /// How many chunks lie along each axis.
    pub fn counts(&self) -> Dims {
        self.0.iter().map(Cuts::count).collect()
    }

    /// How many chunks there are.
    pub fn count(&self) -> usize {
        self.0.iter().fold(1, |count, cuts| count.saturating_mul(cuts.count()))
    }

    /// The length of the longest chunk along each axis.
    pub fn largest(&self) -> Dims {
        self.0.iter().map(Cuts::longest).collect()
    }

    /// A chunk's position among the chunks.
    pub fn index(&self, mut chunk: usize) -> Dims {
        let mut index = self.counts();
        for slot in index.iter_mut().rev() {
            (chunk, *slot) = (chunk / *slot, chunk % *slot);
        }
        index
    }

    /// The number of the chunk at a position among the chunks.
    pub fn number(&self, index: impl IntoIterator<Item = usize>) -> usize {
        self.0.iter().zip(index).fold(0, |number, (cuts, at)| number * cuts.count() + at)
    }

    /// The elements of one chunk.
    pub fn region(&self, chunk: usize) -> Region {
        self.0.iter().zip(self.index(chunk)).map(|(cuts, at)| cuts.range(at).into()).collect()
    }

    /// Calls `visit` with the part of `region` in each chunk that it touches.
    pub(crate) fn each_cell(&self, region: &[Span], mut visit: impl FnMut(&[Piece])) {
        let locate = |axis: usize, position| self.0[axis].locate(position);
        let Ok(()) = try_each_cell::<std::convert::Infallible>(region, locate, |pieces| {
            visit(pieces);
            Ok(())
        });
    }

    /// The elements of a box that is as long along each axis as the longest chunk.
    pub(crate) fn most_elements(&self) -> usize {
        self.largest().iter().product()
    }

    /// The number of chunks, as a stage's number of tasks.
    pub(crate) fn tasks(&self) -> Result<u32> {
        u32::try_from(self.count()).map_err(|_| {
            let most = u32::MAX;
            Error::invalid(format_args!("an array can have {most} chunks at most; use larger ones"))
        })
    }
}

impl fmt::Display for Grid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (count, largest) = (self.count(), self.largest());
        write!(f, "{count} chunk{} of {largest:?}", if count == 1 { "" } else { "s" })
    }
}
