//! Computes an array into chunks, for later stages or to persist it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::{Buffer, ChunkRef, Content};
use tidemill_runtime::{Collection, Finish, Plan, Portable, Result, Task};

use super::{Consumer, Drain, Lowered, Needs, Prepared, Sink, scan};
use crate::copy::{Strided, copy};
use crate::expr::Stored;
use crate::layout::Layout;
use crate::node::Op;
use crate::region::{Span, lens, volume};
use crate::{Array, Grid};

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Store {
    size: usize,
}

struct Filling<'a> {
    region: &'a [Span],
    size: usize,
    chunk: Buffer,
}

pub(super) fn store(plan: &mut Plan, array: &Array, fused: &Lowered) -> Result<Stored> {
    let store = Store { size: array.dtype().size() };
    Ok(scan::scan(plan, array, fused, &[&store])?.remove(0))
}

impl Consumer for Store {
    fn name(&self) -> String {
        "store".into()
    }

    fn needs(&self) -> Needs {
        Needs { held_bytes: self.size, ..Needs::default() }
    }

    fn prepare(&self, _: &mut Plan, _: &Array, grid: &Grid, _: usize) -> Result<Prepared> {
        let memory = Buffer::footprint(grid.largest().iter().product::<usize>() * self.size);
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
        Ok(Box::new(Filling {
            region,
            size: self.size,
            chunk: task.buffer("chunk", volume(region) * self.size)?,
        }))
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
        let Stored { port, grid } = super::stored(plan, self)?;
        let (output, dtype) = (plan.keep(port), self.dtype());
        let layout = Layout::row_major(self.shape()).fixing(self.0.layout.fixed());
        Ok(Arc::new(move |results| {
            let op = Op::Persisted(results.take(output), grid.clone());
            Ok(Array::new(&grid.shape(), dtype, layout.clone(), op, Vec::new()))
        }))
    }
}
