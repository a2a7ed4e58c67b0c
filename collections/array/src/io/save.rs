//! Writes arrays into an output: uncompressed into one file, each tile straight to its place, or
//! chunk by chunk into a Zarr store.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::{Buffer, ChunkRef, Content, Value};
use tidemill_runtime::{
    Demand, DraftFile, DraftRef, Finish, InputFile, Intake, Kernel, Lazy, OutputDir, OutputFile,
    Plan, Port, Portable, Result, Saving, Stage, Task, Wiring, fingerprint,
};

use super::Placement;
use super::zarr::{Encoding, MARKS};
use crate::copy::{each_run, swap_bytes};
use crate::expr::Form;
use crate::layout::Layout;
use crate::lower::{self, Consumer, Drain, Filling, Needs, Prepared, Sink};
use crate::node::Op;
use crate::region::{Dims, Span, lens};
use crate::{Array, DType, Grid};

/// The lazy writing of a file or a store. Computing it writes that, which appears whole or not at all.
#[derive(Clone)]
#[must_use = "nothing is written until this is computed"]
pub struct Save {
    file: Arc<Create>,
    parts: Vec<(Array, Target)>,
    /// For each part, the array that stands for writing it.
    writers: Vec<Array>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Create {
    path: PathBuf,
    overwrite: bool,
    fixed: Fixed,
}

/// The bytes of an output that are known beforehand.
#[derive(Clone, Serialize, Deserialize)]
enum Fixed {
    AtOffsets(Vec<(u64, Vec<u8>)>),
    Files(Vec<(String, Vec<u8>)>, Option<Kept>),
}

/// What a store takes over from the one that it replaces: all files but its own and those of the `replaced` folders.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Kept {
    pub replaced: Vec<String>,
    /// The metadata that the change was worked out from.
    pub read: Vec<InputFile>,
}

/// Where an array goes.
#[derive(Clone)]
pub(super) enum Target {
    At(Placement),
    Chunks(Encoding),
}

enum Output {
    File(OutputFile),
    Store(OutputDir),
}

/// The output until it is committed.
type Draft = Mutex<Option<Output>>;

#[derive(Serialize, Deserialize)]
struct Commit(Option<Kept>);

struct Writer(Arc<Create>, Target);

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
        let parts =
            parts.into_iter().map(|(array, placement)| (array, Target::At(placement))).collect();
        Self::of(
            Create { path: path.as_ref().into(), overwrite: false, fixed: Fixed::AtOffsets(fixed) },
            parts,
        )
    }

    pub(super) fn of_store(
        path: &Path,
        files: Vec<(String, Vec<u8>)>,
        kept: Option<Kept>,
        parts: Vec<(Array, Target)>,
    ) -> Self {
        Self::of(
            Create {
                path: path.into(),
                overwrite: kept.is_some(),
                fixed: Fixed::Files(files, kept),
            },
            parts,
        )
    }

    /// Says whether an output that exists already is replaced. By default that is an error.
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self::of(Create { overwrite, ..(*self.file).clone() }, self.parts)
    }

    fn of(file: Create, parts: Vec<(Array, Target)>) -> Self {
        let file = Arc::new(file);
        let writer = |(array, target): &(Array, Target)| {
            let op = Op::Consume(Arc::new(Writer(file.clone(), target.clone())));
            Array::new(&[], array.dtype(), Layout::free(0), op, vec![array.clone()])
        };
        Self { writers: parts.iter().map(writer).collect(), file, parts }
    }
}

/// The port of what the writers write to. The stage's next has the output itself.
fn creation(plan: &mut Plan, file: &Arc<Create>) -> Result<Port> {
    lower::prelude(plan, file, |plan| {
        let stage = Stage::new("create the file", 1, (**file).clone());
        Ok(plan.add(stage.ports(2).saving(Saving::Never).here())?.into())
    })
}

fn draft(task: &Task, prelude: Option<&ChunkRef>) -> Result<DraftRef> {
    Ok(task.value(prelude.expect("it has a prelude").clone())?.0)
}

impl Lazy for Save {
    type Output = ();

    fn declare(&self, plan: &mut Plan) {
        self.writers.iter().for_each(|writer| lower::declare(plan, writer));
    }

    fn lower(&self, plan: &mut Plan) -> Result<Finish<()>> {
        let Create { path, overwrite, fixed } = &*self.file;
        match fixed {
            Fixed::AtOffsets(_) => OutputFile::check(path, *overwrite)?,
            Fixed::Files(..) => OutputDir::check(path, *overwrite, &MARKS)?,
        }
        let kept = if let Fixed::Files(_, kept) = fixed { kept.clone() } else { None };
        let mut commit = Stage::new("name the file", 1, Commit(kept))
            .input(creation(plan, &self.file)?.stage.port(1), Wiring::All);
        for writer in &self.writers {
            if let Form::Stored(written) = &lower::lower(plan, writer)?.expr.form {
                commit = commit.input(written.port, Wiring::All);
            }
        }
        // It takes the draft, so a second attempt would find none.
        let once = Demand { once: true, ..Demand::default() };
        plan.add(commit.intake(Intake::Handles).saving(Saving::Never).demand(once).here())?;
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
    fn fingerprints(&self, _: u32) -> Option<Vec<Option<u128>>> {
        let place = OutputFile::place(&self.path);
        Some(vec![place.and_then(|place| fingerprint::of(&(place, &self.fixed)))])
    }

    async fn run(&self, task: &mut Task) -> Result<()> {
        let output = match &self.fixed {
            Fixed::AtOffsets(parts) => {
                let file = OutputFile::resume(task, &self.path, self.overwrite)?;
                parts.iter().try_for_each(|(offset, bytes)| file.write_at(bytes, *offset))?;
                task.emit_value(0, file.draft());
                Output::File(file)
            }
            Fixed::Files(files, _) => {
                let dir = OutputDir::resume(task, &self.path, self.overwrite, &MARKS)?;
                files.iter().try_for_each(|(name, bytes)| dir.write(name, bytes))?;
                task.emit_value(0, dir.draft());
                Output::Store(dir)
            }
        };
        let value = Box::new(Draft::new(Some(output)));
        task.emit(
            1,
            Content::Value(Value { value, encoder: None, lease: task.charge("output file", 0) }),
        );
        Ok(())
    }
}

impl Kernel for Commit {
    async fn run(&self, task: &mut Task) -> Result<()> {
        let pinned = task.pin(&task.input(0)[0])?;
        let draft = pinned.value().and_then(|value| value.downcast_ref::<Draft>());
        let output = draft.expect("a draft stays in memory").lock().take();
        match output {
            Some(Output::File(file)) => file.commit(),
            Some(Output::Store(mut dir)) => {
                // The lock makes a second writer wait, and then find that the store has changed.
                let mut lock = None;
                if let Some(Kept { replaced, read }) = &self.0 {
                    lock.insert(read[0].open()?).file().map(std::fs::File::lock).transpose()?;
                    read.iter().try_for_each(|file| file.verify().map(drop))?;
                    dir.keep_others(replaced)?;
                }
                dir.commit()
            }
            None => Ok(()),
        }
    }
}

impl Consumer for Writer {
    fn name(&self) -> String {
        "write".into()
    }

    fn needs(&self) -> Needs {
        Needs { long_rows: true, ..Needs::default() }
    }

    /// Network file systems lose writes that several machines make to one page.
    fn stays_here(&self, plan: &Plan) -> bool {
        plan.is_distributed() && matches!(self.1, Target::At(_))
    }

    fn prepare(
        &self,
        plan: &mut Plan,
        input: &Array,
        grid: &Grid,
        tile_elements: usize,
    ) -> Result<Prepared> {
        let (shape, dtype) = (input.shape(), input.dtype());
        let (sink, memory) = match &self.1 {
            Target::At(placement) => {
                let swapped_bytes =
                    if placement.swaps() { tile_elements * dtype.size() } else { 0 };
                (
                    Portable::new(Part {
                        placement: placement.clone(),
                        shape: shape.into(),
                        dtype,
                        swapped_bytes,
                    }),
                    Buffer::footprint(swapped_bytes),
                )
            }
            Target::Chunks(encoding) => {
                let memory =
                    encoding.memory(shape) + Buffer::footprint(grid.most_elements() * dtype.size());
                (Portable::new((encoding.clone(), dtype)), memory)
            }
        };
        Ok(Prepared { sink, prelude: Some(creation(plan, &self.0)?), memory, replayable: false })
    }
}

impl Sink for (Encoding, DType) {
    fn open<'a>(
        &'a self,
        task: &'a Task,
        region: &'a [Span],
        store: Option<&ChunkRef>,
    ) -> Result<Box<dyn Drain + 'a>> {
        Ok(Box::new((&self.0, draft(task, store)?, Filling::new(task, region, self.1.size())?)))
    }
}

impl Drain for (&Encoding, DraftRef, Filling<'_>) {
    fn place(&mut self, tile: &[Span]) -> Option<&mut [u8]> {
        self.2.place(tile)
    }

    fn take(&mut self, tile: &[Span], elements: &[u8]) -> Result<()> {
        self.2.take(tile, elements)
    }

    fn finish(self: Box<Self>, task: &Task, _: u32) -> Result<()> {
        self.0.write(task, &self.1, self.2.region, &self.2.chunk)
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
        Ok(Box::new((self, draft(task, file)?.open()?, swapped)))
    }
}

impl Drain for (&Part, DraftFile, Buffer) {
    fn take(&mut self, tile: &[Span], elements: &[u8]) -> Result<()> {
        let mut elements = elements;
        let (Part { placement, shape, dtype, .. }, file, swapped) = self;
        if placement.swaps() {
            let swapped = &mut swapped[..elements.len()];
            swapped.copy_from_slice(elements);
            swap_bytes(swapped, dtype.real().size());
            elements = swapped;
        }
        let to = placement.strided(shape, *dtype).part(tile.iter().copied());
        each_run(&lens(tile), dtype.size(), &to, |run, offset| {
            file.write_at(&elements[run], offset as u64)
        })
    }
}
