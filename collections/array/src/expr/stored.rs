//! Reads boxes from the chunks that another stage has made.

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Pinned;
use tidemill_runtime::{Port, Result, Task};

use super::Context;
use crate::copy::{Strided, copy};
use crate::region::{Span, try_each_cell};
use crate::{DType, Grid, Reader, reader};

/// An array that a stage makes: task `i` sends chunk `i` of the grid, row-major, to the port.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stored {
    pub port: Port,
    pub grid: Grid,
}

/// The chunks that one task has of one stored array, by their numbers, ascending.
pub(crate) struct Held {
    pub port: Port,
    pub chunks: Vec<(u32, Pinned)>,
}

impl Stored {
    /// Appends the numbers of the chunks that `region` touches.
    pub fn touched(&self, region: &[Span], numbers: &mut Vec<u32>) {
        let locate = |axis: usize, position| self.grid.0[axis].locate(position);
        let Ok(()) = try_each_cell::<std::convert::Infallible>(region, locate, |pieces| {
            numbers.push(self.grid.number(pieces.iter().map(|piece| piece.cell)) as u32);
            Ok(())
        });
    }

    /// Pins the task's `input`, whose chunks have these numbers.
    pub fn hold(&self, task: &Task, input: usize, numbers: Vec<u32>) -> Result<Held> {
        let pinned =
            numbers.into_iter().zip(task.input(input)).map(|(n, chunk)| Ok((n, task.pin(chunk)?)));
        Ok(Held { port: self.port, chunks: pinned.collect::<Result<_>>()? })
    }

    pub fn open<'a>(
        &'a self,
        dtype: DType,
        context: &'a Context<'a>,
    ) -> Result<Box<dyn Reader + 'a>> {
        let held = context.held.iter().find(|held| held.port == self.port);
        let chunks = &held.expect("the stage reads this port").chunks;
        reader(move |region, out| {
            try_each_cell(
                region,
                |axis, position| self.grid.0[axis].locate(position),
                |pieces| {
                    let number = self.grid.number(pieces.iter().map(|piece| piece.cell)) as u32;
                    let at = chunks.binary_search_by_key(&number, |(number, _)| *number);
                    let chunk =
                        chunks[at.expect("the task was sent each chunk it touches")].1.bytes();
                    let (from, to, shape) = Strided::of_pieces(pieces, region, dtype.size());
                    copy(&shape, dtype.size(), chunk, &from, out, &to);
                    Ok(())
                },
            )
        })
    }
}
