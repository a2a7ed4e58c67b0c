//! Writes Parquet in a folder for each value of some columns. Rows come sorted by those, so a task has
//! one file open at a time.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{Array, RecordBatch};
use arrow::util::display::array_value_to_string;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tidemill_runtime::{Local, OutputDir};

use super::Compression;
use super::assembly::Assembly;
use super::parquet::{Encode, Group};
use crate::exec::{Cx, Engine, Operator, Out, Rel, Sizes, Step};
use crate::fault::Res;
use crate::io::folder_name;

/// Shows that a folder is an output of this kind, and so may be replaced.
pub const FOLDER_MARKS: &[&str] = &["_SUCCESS"];

type Shared = Arc<RwLock<Option<OutputDir>>>;

type Append = dyn FnMut(&[u8]) -> tidemill_runtime::Result<()> + Send;

struct Appending(Box<Append>);

impl std::io::Write for Appending {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0(bytes).map(|()| bytes.len()).map_err(std::io::Error::other)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
struct Folders {
    dir: Local<Shared>,
    beside: PathBuf,
    keys: Vec<(usize, String)>,
    others: Vec<usize>,
    encode: Encode,
}

struct Writing<'a> {
    step: &'a Folders,
    cx: Cx<'a>,
    open: Option<(String, Assembly<Appending>)>,
    group: Group<'a>,
}

impl Folders {
    fn create(&self, name: &str) -> Res<Assembly<Appending>> {
        let file = self.dir.read().as_ref().ok_or(crate::fault::Fault::Enough)?.file(name)?;
        self.encode.file(Appending(Box::new(file)), &self.beside)
    }
}

impl Step for Folders {
    fn name(&self) -> &str {
        "to_parquet"
    }

    fn memory(&self, sizes: Sizes) -> usize {
        self.encode.memory(sizes)
    }

    fn start<'a>(&'a self, cx: Cx<'a>) -> Res<Box<dyn Operator + 'a>> {
        Ok(Box::new(Writing { step: self, cx, open: None, group: self.encode.group(cx)? }))
    }
}

impl Operator for Writing<'_> {
    fn push(&mut self, batch: RecordBatch, out: Out<'_>) -> Res {
        let keys = Vec::from_iter(self.step.keys.iter().map(|key| batch.column(key.0).clone()));
        for rows in arrow::compute::partition(&keys)?.ranges() {
            let mut folder = String::new();
            for ((_, name), values) in self.step.keys.iter().zip(&keys) {
                let is_valid =
                    values.logical_nulls().is_none_or(|nulls| nulls.is_valid(rows.start));
                let value =
                    is_valid.then(|| array_value_to_string(values, rows.start)).transpose()?;
                folder += &(folder_name(name, value.as_deref()) + "/");
            }
            if self.open.as_ref().is_none_or(|open| open.0 != folder) {
                self.finish(out)?;
                let name = format!("{folder}part-{:06}.parquet", self.cx.first_partition);
                self.open = Some((folder, self.step.create(&name)?));
            }
            let (file, own) =
                (&mut self.open.as_mut().expect("it is open").1, batch.project(&self.step.others)?);
            self.group.push(own.slice(rows.start, rows.len()), &mut |piece| file.add(&piece))?;
        }
        Ok(())
    }

    fn finish(&mut self, _: Out<'_>) -> Res {
        let Some((_, mut file)) = self.open.take() else { return Ok(()) };
        self.group.flush(&mut |piece| file.add(&piece))?;
        file.close().map(drop)
    }
}

/// Writes rows that are sorted by the columns `keys`. Committing the folder gives it its name.
pub async fn write_folders(
    engine: &Engine,
    rel: Rel,
    keys: &[usize],
    compression: Compression,
    path: &Path,
    overwrite: bool,
) -> Res<OutputDir> {
    let dir = OutputDir::create(path, overwrite, FOLDER_MARKS)?;
    dir.file(FOLDER_MARKS[0])?(b"")?;
    let others = Vec::from_iter((0..rel.schema.fields().len()).filter(|at| !keys.contains(at)));
    let (dir, is_empty) =
        (Arc::new(RwLock::new(Some(dir))), rel.pipes.iter().all(|pipe| pipe.partitions.is_empty()));
    // Without rows there are no folders, so one file has to keep the columns.
    let stored = if is_empty { (*rel.schema).clone() } else { rel.schema.project(&others)? };
    let encode = Encode::new(&stored, compression, engine.sizes)?;
    let keys = keys.iter().map(|&at| (at, rel.schema.field(at).name().clone())).collect();
    let step = Folders {
        dir: Local(dir.clone()),
        beside: tidemill_runtime::parent(path).into(),
        keys,
        others,
        encode,
    };
    if is_empty {
        step.create("part-000000.parquet")?.close()?;
    }
    engine.drain(rel.end(step), None).await?;
    Ok(dir.write().take().expect("it is taken once"))
}
