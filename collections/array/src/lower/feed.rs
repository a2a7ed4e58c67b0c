//! An expression as the input of a stage: its wiring, its memory, and reading it tile by tile.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::{Link, Lists, Result, Stage, Task, Wiring};

use crate::expr::{Context, Expr, Stored};
use crate::layout::{Layout, Wishes};
use crate::region::{Region, Span, volume};
use crate::{DType, Reader};

/// All the tiles of an expression together should stay in the second-level cache.
const TILES_BYTES: usize = 512 << 10;
const TILE_ELEMENTS_MIN: usize = 4 << 10;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Feed {
    pub expr: Arc<Expr>,
    /// The layout that the array was built with. It does not depend on the limit, so neither does
    /// the order in which floats are added.
    layout: Layout,
    tile: Wishes,
    /// The stored arrays that it reads, in the order of the stage's inputs.
    stored: Vec<(Stored, DType)>,
}

impl Feed {
    /// `largest` is the most elements that a task will read.
    pub fn new(expr: Arc<Expr>, layout: Layout, folded: Vec<bool>, largest: usize) -> Self {
        let mut stored: Vec<(Stored, DType)> = Vec::new();
        expr.each_stored(&mut |found, dtype| {
            if !stored.iter().any(|(known, _)| known.port == found.port) {
                stored.push((found.clone(), dtype));
            }
        });
        let elements =
            (TILES_BYTES / expr.cost.tile_bytes.max(8)).max(TILE_ELEMENTS_MIN).min(largest);
        Self {
            expr,
            layout,
            tile: Wishes { elements, folded, unfolded_elements_max: None },
            stored,
        }
    }

    pub fn tile_elements(&self) -> usize {
        self.tile.elements
    }

    /// How many of the stage's inputs are the feed's.
    pub fn inputs(&self) -> usize {
        self.stored.len()
    }

    /// The memory that reading takes, with one tile of the result.
    pub fn scratch_bytes(&self) -> u64 {
        self.expr.scratch_bytes(self.tile.elements)
            + Buffer::footprint(self.tile.elements * self.expr.dtype.size())
    }

    /// For each stored array, the chunks that reading `region` touches, ascending.
    fn touched(&self, region: &[Span]) -> Vec<Vec<u32>> {
        let mut touched = vec![Vec::new(); self.stored.len()];
        if volume(region) > 0 {
            self.expr.trace(region, &mut |stored, part| {
                let at = self.stored.iter().position(|(known, _)| known.port == stored.port);
                stored.touched(part, &mut touched[at.expect("it was listed")]);
            });
        }
        for numbers in &mut touched {
            numbers.sort_unstable();
            numbers.dedup();
        }
        touched
    }

    /// Adds the feed's inputs to a stage whose tasks read these regions. Also returns the most bytes
    /// that one task pins.
    pub fn wire(&self, mut stage: Stage, region: impl Fn(usize) -> Region) -> (Stage, u64) {
        let mut lists = vec![Lists::default(); self.stored.len()];
        let mut most = 0;
        for task in 0..if self.stored.is_empty() { 0 } else { stage.tasks() as usize } {
            let mut bytes = 0;
            for ((numbers, list), (stored, dtype)) in
                self.touched(&region(task)).into_iter().zip(&mut lists).zip(&self.stored)
            {
                bytes += numbers
                    .iter()
                    .map(|&n| volume(&stored.grid.region(n as usize)) * dtype.size())
                    .sum::<usize>();
                list.push(numbers);
            }
            most = most.max(bytes as u64);
        }
        for ((stored, _), lists) in self.stored.iter().zip(lists) {
            let same = lists.len() == stored.grid.count()
                && (0..lists.len()).all(|at| lists.get(at) == [at as u32]);
            stage = stage.input(
                stored.port,
                if same { Wiring::SAME } else { Wiring::Row(Link::Lists(Arc::new(lists))) },
            );
        }
        (stage, most)
    }

    /// Calls `take` with each tile of `region` and a reader for it. The feed's inputs are the task's
    /// from `first_input` on.
    pub fn try_each_tile(
        &self,
        task: &Task,
        first_input: usize,
        region: &[Span],
        mut take: impl FnMut(&[Span], &mut dyn Reader) -> Result<()>,
    ) -> Result<()> {
        if volume(region) == 0 {
            return Ok(());
        }
        let inputs = self.stored.iter().zip(self.touched(region)).zip(first_input..);
        let held = inputs.map(|(((stored, _), numbers), input)| stored.hold(task, input, numbers));
        let context =
            Context { task, elements: self.tile.elements, held: held.collect::<Result<_>>()? };
        let mut reader = self.expr.open(&context)?;
        self.layout.try_each_tile(region, &self.tile, |tile| {
            task.yield_now()?;
            take(tile, &mut *reader)
        })
    }
}
