//! Arrow IPC files and streams as a table. A batch is read whole, so it has to fit in memory.

use std::io::{BufReader, Read, Seek};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use arrow::ipc::reader::{FileReader, StreamReader};
use serde::{Deserialize, Serialize};
use tidemill_runtime::{InputFile, Portable};

use super::columns::Typed;
use super::{FileOptions, Request, Scan};
use crate::exec::{Cx, Out, Sizes, Source, batch};
use crate::fault::{Fault, Res};
use crate::plan::Guess;

const PARTITION_BYTES: u64 = 32 << 20;

#[derive(Serialize, Deserialize)]
struct Part {
    file: usize,
    /// `None` for all of a stream.
    batches: Option<Range<usize>>,
    bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct IpcFiles {
    files: Vec<InputFile>,
    typed: Typed,
    parts: Vec<Part>,
}

/// A file's schema, and how many batches it has unless it is a stream.
fn look_at(input: &InputFile) -> Res<(SchemaRef, Option<usize>)> {
    let (mut file, mut magic) = (input.open()?, Vec::new());
    file.by_ref().take(6).read_to_end(&mut magic)?;
    file.rewind()?;
    if magic == b"ARROW1" {
        let reader = FileReader::try_new(file, None)?;
        return Ok((reader.schema(), Some(reader.num_batches())));
    }
    if !magic.starts_with(&[0xff; 4]) {
        crate::fault::refuse!("it is not an Arrow IPC file or stream");
    }
    Ok((StreamReader::try_new(file, None)?.schema(), None))
}

impl IpcFiles {
    pub fn open(pattern: &Path, options: &FileOptions) -> Res<Self> {
        let files = InputFile::glob(pattern)?;
        let found =
            files.iter().map(|input| look_at(input).map_err(|fault| fault.in_file(input.path())));
        let (found, mut parts) = (found.collect::<Res<Vec<_>>>()?, Vec::new());
        for (file, (input, &(_, batches))) in files.iter().zip(&found).enumerate() {
            let count =
                batches.map_or(1, |all| all.min(input.size().div_ceil(PARTITION_BYTES) as usize));
            let own = |part| batches.map(|all| all * part / count..all * (part + 1) / count);
            parts.extend((0..count).map(|part| Part {
                file,
                batches: own(part),
                bytes: input.size() / count as u64,
            }));
        }
        let schemas = Vec::from_iter(
            files.iter().zip(&found).map(|(input, (schema, _))| (input.path(), &**schema)),
        );
        Ok(Self { typed: Typed::new(&schemas, Vec::new(), options)?, files, parts })
    }
}

impl Scan for IpcFiles {
    fn name(&self) -> &'static str {
        "ipc"
    }

    fn schema(&self) -> SchemaRef {
        self.typed.schema.clone()
    }

    fn partitions(&self) -> usize {
        self.parts.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        self.parts[partition].bytes
    }

    fn guess(&self) -> Guess {
        let bytes: u64 = self.parts.iter().map(|part| part.bytes).sum();
        Guess::of(&self.typed.schema, bytes as f64 / Guess::of(&self.typed.schema, 1.0).width())
    }

    fn source(self: Arc<Self>, request: &Request<'_>) -> Res<Portable<dyn Source>> {
        self.typed.require(request.columns, |file| self.files[file].path())?;
        Ok(Portable::new(ReadIpc(
            self.typed.project(request.columns)?,
            request.columns.into(),
            self,
        )))
    }
}

#[derive(Serialize, Deserialize)]
struct ReadIpc(SchemaRef, Vec<usize>, Arc<IpcFiles>);

impl ReadIpc {
    /// About what one batch of a partition takes, if it is compressed fourfold.
    fn batch_bytes(&self, partition: usize) -> usize {
        let part = &self.2.parts[partition];
        4 * part
            .batches
            .as_ref()
            .map_or(part.bytes.min(1 << 20), |all| part.bytes / all.len().max(1) as u64)
            as usize
    }
}

impl Source for ReadIpc {
    fn name(&self) -> String {
        "read_ipc".into()
    }

    fn partitions(&self) -> usize {
        self.2.parts.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        self.2.parts[partition].bytes
    }

    fn file(&self, partition: usize) -> Option<usize> {
        Some(self.2.parts[partition].file)
    }

    fn fingerprint(&self, partition: usize) -> Option<u128> {
        let (Self(_, columns, files), Part { file, batches, .. }) =
            (self, &self.2.parts[partition]);
        tidemill_runtime::fingerprint::of(&(
            "ipc",
            &files.files[*file],
            batches,
            files.typed.of_file(*file, columns),
        ))
    }

    fn memory(&self, _: Sizes) -> usize {
        (0..self.partitions()).map(|partition| self.batch_bytes(partition)).max().unwrap_or(0)
    }

    fn read(&self, cx: Cx<'_>, partition: usize, out: Out<'_>) -> Res {
        let (Self(schema, columns, files), part) = (self, &self.2.parts[partition]);
        let (input, stored) = (&files.files[part.file], files.typed.stored(part.file, columns));
        let damaged = |error: ArrowError| Fault::from(error).in_file(input.path());
        let mut lease = cx.lease("IPC batch", self.batch_bytes(partition) / 4)?;
        let (file, wanted) = (BufReader::new(input.open()?), Some(stored.clone()));
        let batches: Box<dyn Iterator<Item = Result<RecordBatch, ArrowError>>> = match &part.batches
        {
            Some(own) => {
                let mut reader = FileReader::try_new(file, wanted).map_err(damaged)?;
                reader.set_index(own.start).map_err(damaged)?;
                Box::new(reader.take(own.len()))
            }
            None => Box::new(StreamReader::try_new(file, wanted).map_err(damaged)?),
        };
        for whole in batches {
            let whole = whole.map_err(damaged)?;
            let bytes = batch::bytes(&whole);
            cx.cover(&mut lease, 2 * bytes)?;
            for read in batch::slices(whole.clone(), cx.sizes.rows(bytes / whole.num_rows().max(1)))
            {
                // Copies, so that a step which keeps a few rows does not keep the whole batch.
                let own = files.typed.complete(part.file, columns, &stored, &read)?;
                out(batch::make(
                    schema,
                    own.iter().map(batch::owned).collect::<Res<_>>()?,
                    read.num_rows(),
                )?)?;
            }
        }
        Ok(())
    }
}
