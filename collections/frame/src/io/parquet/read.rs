//! Reads row groups page by page, so that their size does not matter.

use std::fs;
use std::io::BufReader;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::file::reader::{ChunkReader, Length};

use super::ParquetFiles;
use crate::exec::filter::{Test, sift};
use crate::exec::{Cx, Out, Sizes, Source, batch};
use crate::fault::{Fault, Res};
use crate::io::Request;

/// What writers put in a page or a dictionary, unless told otherwise.
const PAGE_BYTES: usize = 1 << 20;

/// A place in an open file, which other columns read elsewhere.
struct At(Arc<fs::File>, u64);

impl std::io::Read for At {
    fn read(&mut self, bytes: &mut [u8]) -> std::io::Result<usize> {
        self.0.read_at(bytes, self.1).inspect(|&len| self.1 += len as u64)
    }
}

struct Pages(Arc<fs::File>, u64);

impl Length for Pages {
    fn len(&self) -> u64 {
        self.1
    }
}

impl ChunkReader for Pages {
    type T = BufReader<At>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        const HEADER_BYTES: usize = 256;
        Ok(BufReader::with_capacity(HEADER_BYTES, At(self.0.clone(), start)))
    }

    fn get_bytes(&self, start: u64, len: usize) -> parquet::errors::Result<Bytes> {
        if start.saturating_add(len as u64) > self.1 {
            return Err(parquet::errors::ParquetError::EOF(
                "a page lies past the end of the file".into(),
            ));
        }
        let mut bytes = vec![0; len];
        self.0.read_exact_at(&mut bytes, start)?;
        Ok(bytes.into())
    }
}

pub struct Read {
    files: Arc<ParquetFiles>,
    kept: Vec<bool>,
    columns: Vec<usize>,
    schema: SchemaRef,
    /// On the columns that are read.
    tests: Vec<Test>,
    wanted: Vec<usize>,
    wanted_schema: SchemaRef,
}

impl Read {
    pub fn new(files: Arc<ParquetFiles>, request: &Request<'_>, filters: bool) -> Res<Self> {
        let (tests, wanted) =
            if filters { (request.tests, request.wanted) } else { (&[][..], request.columns) };
        let place = |column: &usize| request.columns.binary_search(column).expect("it is read");
        Ok(Self {
            kept: files.kept(request)?,
            columns: request.columns.into(),
            schema: files.typed.project(request.columns)?,
            tests: tests.iter().map(|test| test.moved(place)).collect(),
            wanted: wanted.iter().map(place).collect(),
            wanted_schema: files.typed.project(wanted)?,
            files,
        })
    }

    /// A page and a dictionary of each column, and one more on its way.
    fn page_bytes(&self, partition: usize) -> usize {
        let part = &self.files.parts[partition];
        let stored = self.files.typed.stored(part.file, &self.columns);
        let sizes =
            Vec::from_iter(self.files.files[part.file].chunks(part.group, &stored).map(|chunk| {
                let (size, values) =
                    (chunk.uncompressed_size() as usize, chunk.num_values().max(1) as usize);
                // Writers look at the size of a page only once in 1,024 values.
                let page = PAGE_BYTES.max(size / values * 1024);
                size.min(page * if chunk.dictionary_page_offset().is_some() { 3 } else { 2 })
                    + (16 << 10)
            }));
        sizes.iter().sum::<usize>() + sizes.iter().max().unwrap_or(&0)
    }
}

impl Source for Read {
    fn name(&self) -> String {
        "read_parquet".into()
    }

    fn partitions(&self) -> usize {
        self.kept.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        let bytes = 8 * self.columns.len() * self.files.parts[partition].rows.len();
        if self.kept[partition] { bytes as u64 } else { 0 }
    }

    fn memory(&self, _: Sizes) -> usize {
        self.kept.iter().position(|&kept| kept).map_or(0, |first| self.page_bytes(first) / 8 * 9)
    }

    fn read(&self, cx: Cx<'_>, partition: usize, out: Out<'_>) -> Res {
        if !self.kept[partition] {
            return Ok(());
        }
        let (part, typed) = (&self.files.parts[partition], &self.files.typed);
        let (file, stored) = (&self.files.files[part.file], typed.stored(part.file, &self.columns));
        let _pages = cx.lease("Parquet pages", self.page_bytes(partition))?;
        let damaged = |fault: Fault| fault.in_file(file.input.path());
        let pages = Pages(Arc::new(file.input.open()?), file.input.size());
        let mut builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(pages, file.metadata.clone())
                .with_row_groups(vec![part.group])
                .with_projection(ProjectionMask::roots(
                    file.metadata.parquet_schema(),
                    stored.iter().copied(),
                ))
                .with_batch_size(cx.sizes.rows(file.width(part.group, &stored)));
        if part.rows.len() as i64 != file.groups()[part.group].num_rows() {
            builder = builder.with_offset(part.rows.start).with_limit(part.rows.len());
        }
        let mut tests = self.tests.iter().map(|test| test.start(cx)).collect::<Res<Vec<_>>>()?;
        for read in builder.build().map_err(|error| damaged(error.into()))? {
            let read: RecordBatch = read.map_err(|error| damaged(error.into()))?;
            let all = batch::make(
                &self.schema,
                typed.complete(part.file, &self.columns, &stored, &read)?,
                read.num_rows(),
            )?;
            let (columns, rows) = sift(&mut tests, &all, &self.wanted)?;
            cx.task.yield_now()?;
            out(batch::make(&self.wanted_schema, columns, rows)?)?;
        }
        Ok(())
    }
}
