//! Computes an array into chunks, for later stages or to persist it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::{Buffer, ChunkRef, Content};
use tidemill_runtime::{Collection, Finish, Plan, Portable, Result, Task};

use super::{Consumer, Drain, Lowered, Needs, Prepared, Sink, scan};
use crate::copy::{Strided, copy};
use crate::layout::Layout;
use crate::node::Op;
use crate::region::{Span, lens, volume};
use crate::{Array, Grid};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Store {
    pub size: usize,
}

/// A chunk that is filled tile by tile.
pub(crate) struct Filling<'a> {
    pub region: &'a [Span],
    size: usize,
    pub chunk: Buffer,
}

impl<'a> Filling<'a> {
    pub fn new(task: &Task, region: &'a [Span], size: usize) -> Result<Self> {
        Ok(Self { region, size, chunk: task.buffer("chunk", volume(region) * size)? })
    }
}

/// Computes an array, which is lowered already, into chunks.
pub(super) fn store(plan: &mut Plan, array: &Array) -> Result<Lowered> {
    let (store, mut fused) = (Store { size: array.dtype().size() }, super::lower(plan, array)?);
    // A matrix that is kept may be read by rows or by columns, and square chunks suit both.
    if array.ndim() == 2 && super::note(plan, array).persisted {
        fused.layout.0.iter_mut().for_each(|axis| axis.hot = true);
    }
    let (grid, _) = scan::choose_grid(plan, array, &fused, &[store.needs()]);
    // Runs that have gone to disk are kept as they are, instead of being written there again.
    if let Some(runs) = super::supply::spilled_runs(plan, &fused, &grid)? {
        return Ok(runs.of(array));
    }
    Ok(Lowered::stored(scan::scan(plan, array, &fused, &[&store])?.remove(0), array.dtype())
        .of(array))
}

impl Consumer for Store {
    fn name(&self) -> String {
        "store".into()
    }

    fn needs(&self) -> Needs {
        Needs { held_bytes: self.size, ..Needs::default() }
    }

    fn prepare(&self, _: &mut Plan, _: &Array, grid: &Grid, _: usize) -> Result<Prepared> {
        let memory = Buffer::footprint(grid.most_elements() * self.size);
        Ok(Prepared { sink: Portable::new(*self), prelude: None, memory, replayable: true })
    }
}

impl Sink for Store {
    fn open<'a>(
        &'a self,
        task: &'a Task,
        region: &'a [Span],
        _: Option<&ChunkRef>,
    ) -> Result<Box<dyn Drain + 'a>> {
        Ok(Box::new(Filling::new(task, region, self.size)?))
    }
}

impl Drain for Filling<'_> {
    fn place(&mut self, tile: &[Span]) -> Option<&mut [u8]> {
        let bytes =
            Strided::within(self.region, tile, self.size).contiguous(&lens(tile), self.size)?;
        Some(&mut self.chunk[bytes])
    }

    fn take(&mut self, tile: &[Span], elements: &[u8]) -> Result<()> {
        let (shape, to) = (lens(tile), Strided::within(self.region, tile, self.size));
        copy(&shape, self.size, elements, &Strided::dense(&shape, self.size), &mut self.chunk, &to);
        Ok(())
    }

    fn finish(self: Box<Self>, task: &Task, port: u32) -> Result<()> {
        task.emit(port, Content::Bytes(self.chunk));
        Ok(())
    }
}

impl Collection for Array {
    fn declare_persisted(&self, plan: &mut Plan) {
        super::declare(plan, self);
        plan.notes::<super::Notes>().arrays.get_mut(&self.id()).expect("just declared").persisted =
            true;
    }

    fn lower_persisted(&self, plan: &mut Plan) -> Result<Finish<Self>> {
        let stored = super::stored(plan, self)?;
        let (output, dtype) = (plan.keep(stored.port), self.dtype());
        let layout = Layout::row_major(self.shape()).fixing(self.0.layout.fixed());
        Ok(Arc::new(move |results| {
            let op = Op::Persisted(results.take(output), stored.clone());
            Ok(Array::new(&stored.grid.shape(), dtype, layout.clone(), op, Vec::new()))
        }))
    }
}
