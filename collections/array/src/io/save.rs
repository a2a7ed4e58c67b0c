//! Writes arrays uncompressed into one file, each tile straight to its place.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::{Buffer, ChunkRef, Content, Pinned, Value};
use tidemill_runtime::{
    Finish, Intake, Kernel, Lazy, OutputFile, Plan, Port, Portable, Result, Stage, Task, Wiring,
};

use super::Placement;
use crate::copy::{each_run, swap_bytes};
use crate::expr::Form;
use crate::layout::Layout;
use crate::lower::{self, Consumer, Drain, Needs, Prepared, Sink};
use crate::node::Op;
use crate::region::{Dims, Span, lens};
use crate::{Array, DType, Grid};

/// The lazy writing of a file. Computing it writes the file, which appears whole or not at all.
#[derive(Clone)]
#[must_use = "nothing is written until this is computed"]
pub struct Save {
    file: Arc<Create>,
    parts: Vec<(Array, Placement)>,
    /// For each part, the array that stands for writing it.
    writers: Vec<Array>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Create {
    path: PathBuf,
    overwrite: bool,
    fixed: Vec<(u64, Vec<u8>)>,
}

/// The file until it is committed.
type Draft = RwLock<Option<OutputFile>>;

#[derive(Serialize, Deserialize)]
struct Commit;

struct Writer(Arc<Create>, Placement);

#[derive(Serialize, Deserialize)]
struct Part {
    placement: Placement,
    shape: Dims,
    dtype: DType,
    swapped_bytes: usize,
}

impl Save {
    /// A file that holds the `fixed` bytes, each at its offset, and the arrays, each in its place.
    pub fn new(
        path: impl AsRef<Path>,
        fixed: Vec<(u64, Vec<u8>)>,
        parts: Vec<(Array, Placement)>,
    ) -> Self {
        Self::of(Create { path: path.as_ref().into(), overwrite: false, fixed }, parts)
    }

    /// Says whether a file that exists already is replaced. By default that is an error.
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self::of(Create { overwrite, ..(*self.file).clone() }, self.parts)
    }

    fn of(file: Create, parts: Vec<(Array, Placement)>) -> Self {
        let file = Arc::new(file);
        let writer = |(array, placement): &(Array, Placement)| {
            let op = Op::Consume(Arc::new(Writer(file.clone(), placement.clone())));
            Array::new(&[], array.dtype(), Layout::free(0), op, vec![array.clone()])
        };
        Self { writers: parts.iter().map(writer).collect(), file, parts }
    }
}

fn creation(plan: &mut Plan, file: &Arc<Create>) -> Result<Port> {
    lower::prelude(plan, file, |plan| {
        Ok(plan.add(Stage::new("create the file", 1, (**file).clone()))?.into())
    })
}

fn draft(pinned: &Pinned) -> &Draft {
    pinned.value().and_then(|value| value.downcast_ref()).expect("a draft stays in memory")
}

impl Lazy for Save {
    type Output = ();

    fn declare(&self, plan: &mut Plan) {
        self.writers.iter().for_each(|writer| lower::declare(plan, writer));
    }

    fn lower(&self, plan: &mut Plan) -> Result<Finish<()>> {
        OutputFile::check(&self.file.path, self.file.overwrite)?;
        let mut commit =
            Stage::new("name the file", 1, Commit).input(creation(plan, &self.file)?, Wiring::All);
        for writer in &self.writers {
            if let Form::Stored(written) = &lower::lower(plan, writer)?.expr.form {
                commit = commit.input(written.port, Wiring::All);
            }
        }
        plan.add(commit.intake(Intake::Handles))?;
        Ok(Arc::new(|_| Ok(())))
    }
}

impl fmt::Display for Save {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = tidemill_runtime::spill::Bytes(
            self.parts.iter().map(|(array, _)| array.nbytes()).sum(),
        );
        write!(f, "Save({bytes} to {})", self.file.path.display())
    }
}

impl fmt::Debug for Save {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Kernel for Create {
    async fn run(&self, task: &mut Task) -> Result<()> {
        let file = OutputFile::create(&self.path, self.overwrite)?;
        self.fixed.iter().try_for_each(|(offset, bytes)| file.write_at(bytes, *offset))?;
        let value = Box::new(Draft::new(Some(file)));
        task.emit(
            0,
            Content::Value(Value { value, encoder: None, lease: task.charge("output file", 0) }),
        );
        Ok(())
    }
}

impl Kernel for Commit {
    async fn run(&self, task: &mut Task) -> Result<()> {
        let file = draft(&task.pin(&task.input(0)[0])?).write().take();
        file.map_or(Ok(()), OutputFile::commit)
    }
}

impl Consumer for Writer {
    fn name(&self) -> String {
        "write".into()
    }

    fn needs(&self) -> Needs {
        Needs { long_rows: true, ..Needs::default() }
    }

    fn prepare(
        &self,
        plan: &mut Plan,
        input: &Array,
        _: &Grid,
        tile_elements: usize,
    ) -> Result<Prepared> {
        let swapped_bytes = if self.1.swaps() { tile_elements * input.dtype().size() } else { 0 };
        let part = Part {
            placement: self.1.clone(),
            shape: input.shape().into(),
            dtype: input.dtype(),
            swapped_bytes,
        };
        let (prelude, memory) = (Some(creation(plan, &self.0)?), Buffer::footprint(swapped_bytes));
        Ok(Prepared { sink: Portable::new(part), prelude, memory, replayable: false })
    }
}

impl Sink for Part {
    fn open<'a>(
        &'a self,
        task: &'a Task,
        _: &'a [Span],
        file: Option<&ChunkRef>,
    ) -> Result<Box<dyn Drain + 'a>> {
        let swapped = task.buffer("write buffer", self.swapped_bytes)?;
        Ok(Box::new((self, task.pin(file.expect("it has a prelude"))?, swapped)))
    }
}

impl Drain for (&Part, Pinned, Buffer) {
    fn take(&mut self, tile: &[Span], elements: &[u8]) -> Result<()> {
        let mut elements = elements;
        let (Part { placement, shape, dtype, .. }, file, swapped) = self;
        if placement.swaps() {
            let swapped = &mut swapped[..elements.len()];
            swapped.copy_from_slice(elements);
            swap_bytes(swapped, dtype.real().size());
            elements = swapped;
        }
        let file = draft(file).read();
        let file = file.as_ref().expect("it is committed after its last write");
        let to = placement.strided(shape, *dtype).part(tile.iter().copied());
        each_run(&lens(tile), dtype.size(), &to, |run, offset| {
            file.write_at(&elements[run], offset as u64)
        })
    }
}
