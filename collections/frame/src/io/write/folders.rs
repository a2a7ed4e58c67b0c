//! Writes Parquet in a folder for each value of some columns. Rows come sorted by those, so a task has
//! one file open at a time.

use std::path::Path;
use std::sync::Arc;

use arrow::array::{Array, RecordBatch};
use arrow::util::display::array_value_to_string;
use parking_lot::RwLock;
use parquet::arrow::ArrowWriter;
use tidemill_runtime::OutputDir;
use tidemill_runtime::spill::Lease;

use super::Compression;
use super::parquet::Encode;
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

struct Folders {
    dir: Shared,
    keys: Vec<(usize, String)>,
    others: Vec<usize>,
    encode: Encode,
}

struct Writing<'a> {
    step: &'a Folders,
    cx: Cx<'a>,
    open: Option<(String, ArrowWriter<Appending>)>,
    lease: Lease,
}

impl Folders {
    fn create(&self, name: &str, sizes: Sizes) -> Res<ArrowWriter<Appending>> {
        let file = self.dir.read().as_ref().ok_or(crate::fault::Fault::Enough)?.file(name)?;
        self.encode.writer(Appending(Box::new(file)), Some(sizes))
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
        Ok(Box::new(Writing { step: self, cx, open: None, lease: cx.lease("row group", 0)? }))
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
                self.open = Some((folder, self.step.create(&name, self.cx.sizes)?));
            }
            let (writer, own) =
                (&mut self.open.as_mut().expect("it is open").1, batch.project(&self.step.others)?);
            self.step.encode.write(
                writer,
                &own.slice(rows.start, rows.len()),
                self.cx,
                &mut self.lease,
            )?;
            if writer.in_progress_size() > Encode::group_bytes(self.cx.sizes) {
                writer.flush()?;
            }
        }
        Ok(())
    }

    fn finish(&mut self, _: Out<'_>) -> Res {
        self.open.take().map_or(Ok(()), |(_, writer)| Ok(writer.close().map(drop)?))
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
    let (dir, encode) =
        (Arc::new(RwLock::new(Some(dir))), Encode::new(&rel.schema.project(&others)?, compression));
    if rel.pipes.iter().all(|pipe| pipe.partitions.is_empty()) {
        // Without rows there are no folders, so one file has to keep the columns.
        let all = Folders {
            dir: dir.clone(),
            keys: Vec::new(),
            others: Vec::new(),
            encode: Encode::new(&rel.schema, compression),
        };
        all.create("part-000000.parquet", engine.sizes)?.close()?;
    }
    let keys = keys.iter().map(|&at| (at, rel.schema.field(at).name().clone())).collect();
    engine.drain(rel.end(Folders { dir: dir.clone(), keys, others, encode }), None).await?;
    Ok(dir.write().take().expect("it is taken once"))
}
