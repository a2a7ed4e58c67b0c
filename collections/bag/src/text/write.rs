//! Writes a bag as one file of lines. Partitions are encoded in parallel, and appended in turn.

use std::fmt;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tidemill_runtime::spill::{Content, Value};
use tidemill_runtime::{
    Data, Demand, Error, ErrorKind, Finish, Function, Intake, Lazy, Link, OutputFile, Plan, Result,
    Saving, Task, Wiring,
};

use super::file::Packing;
use crate::Bag;
use crate::bag::SharedStage;
use crate::flow::{Needs, Sizes, stage};

/// The lazy writing of a bag to a file. Computing it writes the file, which appears whole or not at all.
#[derive(Clone)]
#[must_use = "nothing is written until this is computed"]
pub struct WriteLines {
    blocks: SharedStage,
    path: PathBuf,
    overwrite: bool,
}

/// The file and its length so far, which each task hands to the next.
type Draft = Mutex<Option<(OutputFile, u64)>>;

fn send(task: &Task, packing: Packing, text: &[u8]) -> Result<()> {
    let bytes = &*packing.pack(text)?;
    let mut block = task.buffer("text", bytes.len())?;
    block.copy_from_slice(bytes);
    task.emit(0, Content::Bytes(block));
    Ok(())
}

impl<T: Data> Bag<T> {
    fn write(
        &self,
        name: &'static str,
        path: &Path,
        print: impl Fn(&T, &mut Vec<u8>) -> Result<()> + Copy + Send + Sync + 'static,
    ) -> WriteLines {
        let packing = Packing::of_name(path);
        let blocks = self.shared_stage(move |plan, bag| {
            let block = Sizes::of(plan).block;
            let scratch = 3 * block as u64 + packing.packer_bytes() as u64;
            let needs = Needs::named(name).memory(scratch + 2 * block as u64);
            let stage = bag.flow(plan)?.end(
                needs,
                (Function::new(print), packing, block, scratch),
                |&(print, packing, block, scratch), task, pipe| {
                    let (mut text, _lease) = (Vec::new(), task.lease("text", scratch)?);
                    pipe.run(task, &mut |item| {
                        print(&item, &mut text)?;
                        text.push(b'\n');
                        if text.len() >= block {
                            send(task, packing, &text)?;
                            text.clear();
                        }
                        Ok(())
                    })?;
                    // A compressed file needs a frame even if it has no text.
                    if !text.is_empty() || task.index() == 0 {
                        send(task, packing, &text)?;
                    }
                    Ok(())
                },
            );
            Ok(plan.add(stage.saving(Saving::Always))?.into())
        });
        WriteLines { blocks, path: path.into(), overwrite: false }
    }

    /// The lazy writing of each item as a line of JSON, in order. A name that ends in `.gz` or `.zst`
    /// is compressed. JSON has no NaN or infinity, so those become `null`.
    pub fn to_json_lines(&self, path: impl AsRef<Path>) -> WriteLines {
        self.write("to_json_lines", path.as_ref(), |item, text| {
            serde_json::to_writer(text, item)
                .map_err(|error| Error::wrap(ErrorKind::Serialize, error))
        })
    }

    /// The lazy writing of each item as a line, in order. A name that ends in `.gz` or `.zst` is
    /// compressed.
    pub fn to_text(&self, path: impl AsRef<Path>) -> WriteLines
    where
        T: fmt::Display,
    {
        self.write("to_text", path.as_ref(), |item, text| Ok(write!(text, "{item}")?))
    }
}

impl WriteLines {
    /// Says whether a file that exists already is replaced. By default that is an error.
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self { overwrite, ..self }
    }
}

impl Lazy for WriteLines {
    type Output = ();

    fn declare(&self, plan: &mut Plan) {
        self.blocks.declare(plan);
    }

    fn lower(&self, plan: &mut Plan) -> Result<Finish<()>> {
        OutputFile::check(&self.path, self.overwrite)?;
        let blocks = self.blocks.port(plan)?;
        let tasks = plan.stage(blocks.stage).tasks();
        let appending = stage(
            "write",
            tasks,
            (self.path.clone(), self.overwrite, tasks),
            |(path, overwrite, tasks), task| {
                let previous = task.input(1).first().map(|draft| task.pin(draft)).transpose()?;
                let (file, mut len) = match &previous {
                    Some(draft) => draft
                        .value()
                        .and_then(|value| value.downcast_ref::<Draft>()?.lock().take())
                        .expect("it is taken once"),
                    None => (OutputFile::create(path, *overwrite)?, 0),
                };
                for block in task.input(0) {
                    task.yield_now()?;
                    let block =
                        block.pin(|bytes| Ok::<_, Error>(task.charge("mapped chunk", bytes)))?;
                    file.write_at(block.bytes(), len)?;
                    len += block.bytes().len() as u64;
                }
                if task.index() + 1 == *tasks {
                    return Ok(file.commit()?);
                }
                let value = Box::new(Draft::new(Some((file, len))));
                task.emit(
                    0,
                    Content::Value(Value {
                        value,
                        encoder: None,
                        lease: task.charge("output file", 0),
                    }),
                );
                Ok(())
            },
        );
        let previous = Wiring::Row(Link::Lists(Arc::new(
            (0..tasks).map(|task| task.checked_sub(1)).collect(),
        )));
        let appending = appending.input(blocks, Wiring::SAME).input(plan.next_id(), previous);
        // What has been appended cannot be taken back, so a task is never run again.
        let once = Demand { once: true, ..Demand::default() };
        plan.add(appending.intake(Intake::InTurn).demand(once).saving(Saving::Never).here())?;
        Ok(Arc::new(|_| Ok(())))
    }
}

impl fmt::Display for WriteLines {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WriteLines(to {})", self.path.display())
    }
}

impl fmt::Debug for WriteLines {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
