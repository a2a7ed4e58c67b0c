//! Moves an array from one grid to another. Each task of a pass evaluates a large box into one run,
//! with a part for each box of the next pass, so a reader maps just its own parts.

use serde::{Deserialize, Serialize};
use tidemill_runtime::exchange::Run;
use tidemill_runtime::spill::{Buffer, ChunkRef};
use tidemill_runtime::{Plan, Portable, Result, Task};

use super::{Consumer, Drain, Lowered, Needs, Prepared, Sink, scan};
use crate::copy::{Strided, copy};
use crate::expr::Stored;
use crate::expr::stored::Parted;
use crate::region::{Span, volume};
use crate::{Array, Cuts, Grid};

/// Parts that are shorter than this cost more to map than another pass does.
const PART_BYTES_MIN: usize = 24 << 10;
const FAN_MAX: usize = 2048;

#[derive(Clone, Serialize, Deserialize)]
struct Scatter {
    readers: Grid,
    size: usize,
    run_bytes: usize,
}

struct Scattering<'a> {
    region: &'a [Span],
    /// The parts, counted from the region's corner.
    parts: Grid,
    size: usize,
    run: Run,
}

/// The grids that an exchange goes through after `from`, up to `to`. Each is as far from the one
/// before it, as a ratio of chunk lengths, as lets parts stay long.
pub(super) fn passes(from: &Grid, to: &Grid, size: usize) -> Vec<Grid> {
    let (old, new) = (from.largest(), to.largest());
    let part: usize = old.iter().zip(&new).map(|(old, new)| old.min(new)).product();
    let block = from.most_elements().min(to.most_elements());
    let fan_max = (block * size / PART_BYTES_MIN).clamp(8, FAN_MAX) as f64;
    let count = (block as f64 / part as f64).log(fan_max).ceil().max(1.0) as usize;
    let between = |pass: usize| {
        let cuts = |axis: usize| {
            let len = old[axis] as f64
                * (new[axis] as f64 / old[axis] as f64).powf(pass as f64 / count as f64);
            if old[axis] < new[axis] { &from.0[axis] } else { &to.0[axis] }
                .merged(len.round() as usize)
        };
        Grid((0..old.len()).map(cuts).collect())
    };
    (1..count).map(between).chain([to.clone()]).collect()
}

/// Adds one pass: tasks with the boxes of `grid`, whose runs have parts for those of `readers`.
pub(super) fn scatter(
    plan: &mut Plan,
    fused: &Lowered,
    grid: &Grid,
    readers: &Grid,
) -> Result<Lowered> {
    let (dtype, readers) = (fused.expr.dtype, readers.clone());
    let scatter =
        Scatter { readers, size: dtype.size(), run_bytes: grid.most_elements() * dtype.size() };
    let input = fused.clone().into_array();
    Ok(Lowered::stored(
        scan::scan_by(plan, &input, fused, &[&scatter], grid.clone(), Vec::new())?.remove(0),
        dtype,
    ))
}

impl Consumer for Scatter {
    fn name(&self) -> String {
        "rechunk".into()
    }

    fn needs(&self) -> Needs {
        Needs { scatters: true, ..Needs::default() }
    }

    fn prepare(&self, _: &mut Plan, _: &Array, _: &Grid, _: usize) -> Result<Prepared> {
        let parts = self.run_bytes / self.size / self.readers.most_elements() + FAN_MAX;
        let memory = Buffer::footprint(Run::len(parts, self.run_bytes));
        Ok(Prepared { sink: Portable::new(self.clone()), prelude: None, memory, replayable: false })
    }

    fn complete(&self, _: &mut Plan, sent: Stored) -> Result<Stored> {
        let cells = sent
            .grid
            .0
            .iter()
            .zip(&self.readers.0)
            .map(|(a, b)| Cuts::at(a.starts().chain(b.starts()), a.total()));
        Ok(Stored {
            parted: Some(Box::new(Parted {
                cells: Grid(cells.collect()),
                readers: self.readers.clone(),
            })),
            ..sent
        })
    }
}

impl Sink for Scatter {
    fn open<'a>(
        &'a self,
        task: &'a Task,
        region: &'a [Span],
        _: Option<&ChunkRef>,
    ) -> Result<Box<dyn Drain + 'a>> {
        let along = |(cuts, span): (&Cuts, &Span)| {
            Cuts::from_lens(
                span.pieces(|position| cuts.locate(position)).map(|piece| piece.within.len),
            )
        };
        let parts = Grid(self.readers.0.iter().zip(region).map(along).collect());
        let lens: Vec<usize> =
            (0..parts.count()).map(|part| volume(&parts.region(part)) * self.size).collect();
        let nearly_full = volume(region) * self.size > self.run_bytes / 8 * 7;
        let run = Run::new(task, &lens, if nearly_full { self.run_bytes } else { 0 })?;
        Ok(Box::new(Scattering { region, parts, size: self.size, run }))
    }
}

impl Drain for Scattering<'_> {
    fn take(&mut self, tile: &[Span], elements: &[u8]) -> Result<()> {
        let relative =
            |(tile, all): (&Span, &Span)| Span { start: tile.start - all.start, ..*tile };
        let tile: crate::region::Region = tile.iter().zip(self.region).map(relative).collect();
        self.parts.each_cell(&tile, |pieces| {
            let (to, from, shape) = Strided::of_pieces(pieces, &tile, self.size);
            let part = self.run.part(self.parts.number(pieces.iter().map(|piece| piece.cell)));
            copy(&shape, self.size, elements, &from, part, &to);
        });
        Ok(())
    }

    fn finish(self: Box<Self>, task: &Task, port: u32) -> Result<()> {
        self.run.send(task, port);
        Ok(())
    }
}
