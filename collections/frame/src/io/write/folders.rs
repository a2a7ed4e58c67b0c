//! Writes Parquet in a folder for each value of some columns. Rows come sorted by those, so a task has
//! one file open at a time.

use std::ffi::OsString;
use std::path::Path;

use arrow::array::{Array, RecordBatch};
use arrow::util::display::array_value_to_string;
use serde::{Deserialize, Serialize};
use tidemill_runtime::{DraftMember, DraftRef, OutputDir, storage};

use super::Compression;
use super::assembly::Assembly;
use super::parquet::{Encode, Group};
use crate::exec::{Cx, Engine, Operator, Out, Rel, Sizes, Step};
use crate::fault::Res;
use crate::io::folder_name;

/// Shows that a folder is an output of this kind, and so may be replaced.
pub const FOLDER_MARKS: &[&str] = &["_SUCCESS"];

#[derive(Serialize, Deserialize)]
struct Folders {
    dir: DraftRef,
    output: OsString,
    keys: Vec<(usize, String)>,
    others: Vec<usize>,
    encode: Encode,
}

struct Writing<'a> {
    step: &'a Folders,
    cx: Cx<'a>,
    open: Option<(String, Assembly<DraftMember>)>,
    group: Group<'a>,
}

impl Folders {
    fn create(&self, name: &str) -> Res<Assembly<DraftMember>> {
        self.encode.file(self.dir.create(name)?, &storage::scratch_dir(self.output.as_ref()))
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
        Ok(file.close()?.finish()?)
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
    dir.write(FOLDER_MARKS[0], b"")?;
    let others = Vec::from_iter((0..rel.schema.fields().len()).filter(|at| !keys.contains(at)));
    let is_empty = rel.pipes.iter().all(|pipe| pipe.partitions.is_empty());
    // Without rows there are no folders, so one file has to keep the columns.
    let stored = if is_empty { (*rel.schema).clone() } else { rel.schema.project(&others)? };
    let encode = Encode::new(&stored, compression, engine.sizes)?;
    let keys = keys.iter().map(|&at| (at, rel.schema.field(at).name().clone())).collect();
    let step = Folders {
        dir: dir.draft(),
        output: if storage::is_url(path) { path.into() } else { std::path::absolute(path)?.into() },
        keys,
        others,
        encode,
    };
    if is_empty {
        step.create("part-000000.parquet")?.close()?.finish()?;
    }
    engine.drain(rel.end(step), None).await?;
    Ok(dir)
}
