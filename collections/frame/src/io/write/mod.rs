//! Writes a frame to a file. Tasks encode their rows side by side, and what they make is appended in turn.

mod assembly;
mod folders;
mod parquet;
mod text;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidemill_runtime::{
    Intake, Kernel, Link, Local, OutputFile, Plan, Port, Result, Stage, Task, Wiring,
};

pub use self::parquet::Compression;
pub use folders::{FOLDER_MARKS, write_folders};
pub use text::push_field;

use crate::exec::{Engine, Rel, Tail};
use crate::fault::Res;

/// An output file that grows at its end.
pub struct Draft(OutputFile, u64);

impl Draft {
    pub fn create(path: &Path, overwrite: bool) -> Res<Self> {
        Ok(Self(OutputFile::create(path, overwrite)?, 0))
    }

    pub fn append(&mut self, bytes: &[u8]) -> Res {
        self.0.write_at(bytes, self.1)?;
        self.1 += bytes.len() as u64;
        Ok(())
    }

    pub fn commit(self) -> Res {
        Ok(self.0.commit()?)
    }
}

impl std::io::Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.append(bytes)
            .map(|()| bytes.len())
            .map_err(|fault| std::io::Error::other(tidemill_runtime::Error::from(fault)))
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Format {
    Csv(u8),
    Json,
    Parquet(Compression),
    Ipc,
}

/// A file in some format, which takes what the tasks have encoded.
trait Appender: Send {
    fn append(&mut self, encoded: Bytes) -> Res;

    fn close(self: Box<Self>) -> Res<Draft>;
}

impl Appender for Draft {
    fn append(&mut self, encoded: Bytes) -> Res {
        self.append(&encoded)
    }

    fn close(self: Box<Self>) -> Res<Draft> {
        Ok(*self)
    }
}

impl Appender for assembly::Assembly<Draft> {
    fn append(&mut self, encoded: Bytes) -> Res {
        self.add(&encoded)
    }

    fn close(self: Box<Self>) -> Res<Draft> {
        (*self).close()
    }
}

struct Ipc(arrow::ipc::writer::FileWriter<std::io::BufWriter<Draft>>, SchemaRef);

impl Appender for Ipc {
    fn append(&mut self, encoded: Bytes) -> Res {
        crate::exec::store::decode_all(&self.1, encoded.into())?
            .iter()
            .try_for_each(|batch| Ok(self.0.write(batch)?))
    }

    fn close(self: Box<Self>) -> Res<Draft> {
        Ok(self.0.into_inner()?.into_inner().map_err(|error| error.into_error())?)
    }
}

type Shared = Arc<Mutex<Option<Box<dyn Appender>>>>;

#[derive(Clone, Serialize, Deserialize)]
struct Append(Local<Shared>);

impl Tail for Append {
    fn add(&self, plan: &mut Plan, data: Port) -> Res<Port> {
        let tasks = plan.stage(data.stage).tasks();
        let previous = Wiring::Row(Link::Lists(Arc::new(
            (0..tasks).map(|task| task.checked_sub(1)).collect(),
        )));
        let stage = Stage::new("write", tasks, self.clone())
            .input(data, Wiring::SAME)
            .input(plan.next_id(), previous);
        // What has been appended cannot be taken back, so a task is never run again.
        let demand = tidemill_runtime::Demand { once: true, ..Default::default() };
        Ok(plan.add(stage.intake(Intake::InTurn).demand(demand).here())?.into())
    }
}

impl Kernel for Append {
    async fn run(&self, task: &mut Task) -> Result<()> {
        for chunk in task.take_input(0) {
            task.yield_now()?;
            let pinned = chunk.pin(|bytes| {
                Ok::<_, tidemill_runtime::Error>(task.charge("mapped chunk", bytes))
            })?;
            let mut file = self.0.lock();
            file.as_mut()
                .map_or(Ok(()), |file| file.append(crate::exec::store::share_bytes(pinned)))?;
        }
        Ok(())
    }
}

/// Closes the file if its query is dropped, even while the job's stages live on.
struct Open(Shared);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.lock().take();
    }
}

/// Writes all but the file's name, which committing the draft gives it.
pub async fn write(
    engine: &Engine,
    rel: Rel,
    format: Format,
    path: PathBuf,
    overwrite: bool,
) -> Res<Draft> {
    let (mut draft, schema) = (Draft::create(&path, overwrite)?, rel.schema.clone());
    let (rel, file): (_, Box<dyn Appender>) = match format {
        Format::Csv(_) | Format::Json => {
            let encode = text::Encode::new(format, schema, &path)?;
            draft.append(&encode.header()?)?;
            (rel.end(encode), Box::new(draft))
        }
        Format::Parquet(compression) => {
            let encode = parquet::Encode::new(&schema, compression, engine.sizes)?;
            let file = encode.file(draft, &tidemill_runtime::storage::scratch_dir(&path))?;
            (rel.end(encode), Box::new(file))
        }
        Format::Ipc => {
            let file =
                Ipc(arrow::ipc::writer::FileWriter::try_new_buffered(draft, &schema)?, schema);
            (rel.end(crate::exec::store::Store::Plain), Box::new(file))
        }
    };
    let open = Open(Arc::new(Mutex::new(Some(file))));
    engine.drain(rel, Some(Arc::new(Append(Local(open.0.clone()))))).await?;
    let file = open.0.lock().take();
    file.expect("it is closed once").close()
}
