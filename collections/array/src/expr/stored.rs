//! Reads boxes from the chunks that another stage has made.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::{ChunkRef, Pinned};
use tidemill_runtime::{Outputs, Port, Result, Task, exchange};

use super::Context;
use crate::copy::{Strided, copy};
use crate::region::{Dims, Piece, Span, try_each_cell};
use crate::{DType, Grid, Reader, reader};

/// Rows of a spilled chunk that are further apart than this are mapped one by one.
pub(crate) const GAP_BYTES_MAX: usize = 128 << 10;

/// An array that a stage makes: task `i` sends chunk `i` of the grid to the port.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stored {
    pub port: Port,
    pub grid: Grid,
    /// Without this a chunk is row-major. With it, a chunk is a run of an exchange.
    pub parted: Option<Box<Parted>>,
    /// Whether its chunks are known to be on disk, or known not to be.
    pub spilled: Option<bool>,
}

/// A run has a row-major part for each of the readers' chunks that it meets, in row-major order.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Parted {
    pub readers: Grid,
    /// The parts of all the runs.
    pub cells: Grid,
}

/// The chunks that one task was sent.
pub(crate) enum Delivered<'a> {
    /// With their numbers, ascending.
    Listed(Vec<u32>, &'a [ChunkRef]),
    All(&'a Outputs),
}

/// What one task has of one stored array.
pub(crate) struct Held<'a> {
    pub port: Port,
    pub chunks: Delivered<'a>,
    /// Cells by their numbers, ascending, each from some offset on. Any other is pinned while it is read.
    pub pinned: Vec<(usize, usize, Pinned)>,
}

impl Stored {
    pub fn new(port: impl Into<Port>, grid: Grid) -> Self {
        Self { port: port.into(), grid, parted: None, spilled: None }
    }

    /// The boxes that are each row-major.
    pub fn cells(&self) -> &Grid {
        self.parted.as_ref().map_or(&self.grid, |parted| &parted.cells)
    }

    /// The chunks that are best read whole.
    pub fn grain(&self) -> &Grid {
        self.parted.as_ref().map_or(&self.grid, |parted| &parted.readers)
    }

    /// Calls `visit` with the number of each cell that `region` touches, and the bytes of it that span
    /// what is read.
    pub fn each_range(
        &self,
        region: &[Span],
        size: usize,
        mut visit: impl FnMut(usize, Range<usize>),
    ) {
        self.cells().each_cell(region, |pieces| {
            let (from, _, shape) = Strided::of_pieces(pieces, region, size);
            visit(
                self.cells().number(pieces.iter().map(|piece| piece.cell)),
                from.extent(&shape, size),
            );
        });
    }

    /// The chunk that holds a cell, and the cell's place among that chunk's.
    fn place(&self, cell: usize) -> (usize, usize) {
        let Some(parted) = &self.parted else { return (cell, 0) };
        let (mut chunk, mut bucket) = (0, 0);
        for ((cuts, cells), at) in
            self.grid.0.iter().zip(&parted.cells.0).zip(parted.cells.index(cell))
        {
            let (index, extent) = cuts.locate(cells.range(at).start);
            let (first, last) = (cells.locate(extent.start).0, cells.locate(extent.end - 1).0);
            (chunk, bucket) =
                (chunk * cuts.count() + index, bucket * (last + 1 - first) + at - first);
        }
        (chunk, bucket)
    }

    /// A cell's chunk, and its offset there.
    pub fn find<'a>(
        &self,
        task: &Task,
        chunks: &Delivered<'a>,
        cell: usize,
    ) -> Result<(&'a ChunkRef, usize)> {
        let (number, bucket) = self.place(cell);
        let chunk = match chunks {
            Delivered::All(outputs) => &outputs.of_task(number as u32)[0],
            Delivered::Listed(numbers, chunks) => {
                &chunks[numbers
                    .binary_search(&(number as u32))
                    .expect("the task was sent each chunk it touches")]
            }
        };
        Ok((
            chunk,
            if self.parted.is_some() { exchange::locate(task, chunk, bucket)?.start } else { 0 },
        ))
    }

    pub fn open<'a>(
        &'a self,
        dtype: DType,
        context: &'a Context<'a>,
    ) -> Result<Box<dyn Reader + 'a>> {
        let held = context
            .held
            .iter()
            .find(|held| held.port == self.port)
            .expect("the stage reads this port");
        let (cells, size) = (self.cells(), dtype.size());
        reader(move |region, out| {
            let read = |pieces: &[Piece]| {
                let cell = cells.number(pieces.iter().map(|piece| piece.cell));
                let (mut from, to, shape) = Strided::of_pieces(pieces, region, size);
                let extent = from.extent(&shape, size);
                let found = held
                    .pinned
                    .binary_search_by_key(&cell, |(cell, ..)| *cell)
                    .map(|at| &held.pinned[at]);
                if let Ok((_, start, pinned)) = found
                    && *start <= extent.start
                    && extent.end <= start + pinned.bytes().len()
                {
                    from.offset -= start;
                    copy(&shape, size, pinned.bytes(), &from, out, &to);
                    return Ok(());
                }
                let (chunk, start) = self.find(context.task, &held.chunks, cell)?;
                from.offset += start;
                copy_unpinned(context.task, chunk, shape, size, from, out, to)
            };
            try_each_cell(region, |axis, position| cells.0[axis].locate(position), read)
        })
    }
}

fn copy_unpinned(
    task: &Task,
    chunk: &ChunkRef,
    mut shape: Dims,
    size: usize,
    mut from: Strided,
    out: &mut [u8],
    mut to: Strided,
) -> Result<()> {
    if let Some(axis) = shape.iter().position(|&len| len > 1).filter(|_| !chunk.is_resident()) {
        let rows = std::mem::replace(&mut shape[axis], 1);
        if from.strides[axis] as usize > from.extent(&shape, size).len() + GAP_BYTES_MAX {
            for _ in 0..rows {
                copy_unpinned(task, chunk, shape.clone(), size, from.clone(), out, to.clone())?;
                from.offset += from.strides[axis] as usize;
                to.offset += to.strides[axis] as usize;
            }
            return Ok(());
        }
        shape[axis] = rows;
    }
    let pinned = task.pin_range(chunk, from.extent(&shape, size))?;
    copy(&shape, size, pinned.bytes(), &Strided { offset: 0, ..from }, out, &to);
    Ok(())
}
