//! Brings a scan's boxes from other processes to a consumer that has to stay in this one.

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::{Kernel, Plan, Portable, Result, Stage, Task, Wiring};

use super::store::Store;
use super::{Consumer, Needs, Prepared, Sink};
use crate::expr::Stored;
use crate::{Array, Grid};

/// Stands in for a consumer: the scan stores each box, and a stage here hands it over as one tile.
pub(super) struct Relay<'a> {
    consumer: &'a dyn Consumer,
    input: &'a Array,
    store: Store,
}

#[derive(Serialize, Deserialize)]
struct Deliver {
    sink: Portable<dyn Sink>,
    grid: Grid,
    has_prelude: bool,
}

impl<'a> Relay<'a> {
    pub fn new(consumer: &'a dyn Consumer, input: &'a Array) -> Self {
        Self { consumer, input, store: Store { size: input.dtype().size() } }
    }
}

impl Consumer for Relay<'_> {
    fn name(&self) -> String {
        self.store.name()
    }

    fn needs(&self) -> Needs {
        Needs { held_bytes: self.store.size, ..self.consumer.needs() }
    }

    fn prepare(
        &self,
        plan: &mut Plan,
        input: &Array,
        grid: &Grid,
        tile_elements: usize,
    ) -> Result<Prepared> {
        self.store.prepare(plan, input, grid, tile_elements)
    }

    fn complete(&self, plan: &mut Plan, sent: Stored) -> Result<Stored> {
        let (grid, elements) = (Grid::clone(&sent.grid), sent.grid.most_elements());
        let Prepared { sink, prelude, memory, .. } =
            self.consumer.prepare(plan, self.input, &grid, elements)?;
        let kernel = Deliver { sink, grid: grid.clone(), has_prelude: prelude.is_some() };
        let stage =
            Stage::new(self.consumer.name(), grid.tasks()?, kernel).input(sent.port, Wiring::SAME);
        let stage =
            prelude.into_iter().fold(stage, |stage, prelude| stage.input(prelude, Wiring::All));
        let stage = plan.add(
            stage.memory(memory).input_bytes(Buffer::footprint(elements * self.store.size)).here(),
        )?;
        self.consumer.complete(plan, Stored::new(stage, grid))
    }
}

impl Kernel for Deliver {
    async fn run(&self, task: &mut Task) -> Result<()> {
        let (task, region) = (&*task, self.grid.region(task.index() as usize));
        let mut drain =
            self.sink.open(task, &region, self.has_prelude.then(|| &task.input(1)[0]))?;
        if crate::region::volume(&region) > 0 {
            drain.take(&region, task.pin(&task.input(0)[0])?.bytes())?;
        }
        drain.finish(task, 0)
    }
}
