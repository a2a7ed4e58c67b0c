//! Reads row groups page by page, so that their size does not matter.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use parquet::file::metadata::{ParquetMetaData, RowGroupMetaData};
use serde::{Deserialize, Serialize};

use super::batches::Batches;
use super::file::Needs;
use super::pages::Pages;
use super::{ParquetFiles, Part};
use crate::exec::filter::{Rows, Sieve, Test};
use crate::exec::store::Stash;
use crate::exec::{Cx, Out, Sizes, Source, batch};
use crate::fault::{Fault, Res};
use crate::io::Request;

/// What a parsed footer takes for each of its bytes.
const PARSED_PER_BYTE: usize = 12;

#[derive(Serialize, Deserialize)]
pub struct Read {
    files: Arc<ParquetFiles>,
    kept: Vec<bool>,
    columns: Vec<usize>,
    schema: SchemaRef,
    /// On the columns that are read.
    tests: Vec<Test>,
    wanted: Vec<usize>,
    wanted_schema: SchemaRef,
    memory: usize,
}

impl Read {
    pub fn new(files: Arc<ParquetFiles>, request: &Request<'_>, filters: bool) -> Res<Self> {
        let (tests, wanted) =
            if filters { (request.tests, request.wanted) } else { (&[][..], request.columns) };
        let place = |column: &usize| request.columns.binary_search(column).expect("it is read");
        let mut read = Self {
            memory: 0,
            kept: files.kept(request)?,
            columns: request.columns.into(),
            schema: files.typed.project(request.columns)?,
            tests: tests.iter().map(|test| test.moved(place)).collect(),
            wanted: wanted.iter().map(place).collect(),
            wanted_schema: files.typed.project(wanted)?,
            files,
        };
        if let Some(first) = read.kept.iter().position(|&kept| kept) {
            let part = &read.files.parts[first];
            let (pages, metadata) = read.open(part)?;
            let needs = read.needs(part, &pages, metadata.row_group(0), request.sizes);
            let rows = request.sizes.rows(Needs::width(&needs));
            read.memory = Needs::memory(&needs, rows).min(request.sizes.pages()) / 8 * 9;
        }
        Ok(read)
    }

    fn in_file(&self, part: &Part, fault: Fault) -> Fault {
        fault.in_file(self.files.files[part.file].input.path())
    }

    fn open(&self, part: &Part) -> Res<(Arc<Pages>, Arc<ParquetMetaData>)> {
        let file = &self.files.files[part.file];
        let pages = file.pages()?;
        let metadata =
            file.describe(&pages, &[part.group], &[]).map_err(|fault| self.in_file(part, fault))?;
        Ok((Arc::new(pages), Arc::new(metadata)))
    }

    fn needs(
        &self,
        part: &Part,
        pages: &Pages,
        group: &RowGroupMetaData,
        sizes: Sizes,
    ) -> Vec<Needs> {
        let shape = &self.files.files[part.file].shape;
        let needs = |&column: &usize| match self.files.typed.place(part.file, column) {
            Some(place) => shape.needs(pages, group, place, sizes),
            None => Needs { pages: 0, width: 16 },
        };
        self.columns.iter().map(needs).collect()
    }

    fn send(&self, sieve: &mut Sieve, rows: &mut dyn Rows, out: Out<'_>) -> Res {
        match sieve.sift(rows, &self.wanted)? {
            Some((columns, rows)) => out(batch::make(&self.wanted_schema, columns, rows)?),
            None => Ok(()),
        }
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

    fn file(&self, partition: usize) -> Option<usize> {
        Some(self.files.parts[partition].file)
    }

    fn fingerprint(&self, partition: usize) -> Option<u128> {
        let (files, Part { file, group, rows }) = (&self.files, &self.files.parts[partition]);
        let own =
            (&files.files[*file].input, group, rows, files.typed.of_file(*file, &self.columns));
        tidemill_runtime::fingerprint::of(&(
            "parquet",
            own,
            self.kept[partition],
            &self.tests,
            &self.wanted,
        ))
    }

    fn memory(&self, _: Sizes) -> usize {
        self.memory
    }

    fn read(&self, cx: Cx<'_>, partition: usize, out: Out<'_>) -> Res {
        if !self.kept[partition] {
            return Ok(());
        }
        let part = &self.files.parts[partition];
        let place = &self.files.files[part.file].groups[part.group].place;
        let _footer =
            cx.lease("Parquet footer", PARSED_PER_BYTE * (place.end - place.start) as usize)?;
        let (pages, metadata) = self.open(part)?;
        let (needs, mut sieve) = (
            self.needs(part, &pages, metadata.row_group(0), cx.sizes),
            Sieve::new(&self.tests, cx)?,
        );
        let each_batch = |set: std::ops::Range<usize>,
                          step,
                          visit: &mut dyn FnMut(&mut Batches<'_>) -> Res| {
            let mut lease = cx.lease("Parquet pages", Needs::memory(&needs[set.clone()], step))?;
            let batches =
                Batches::new(cx, &self.files, part, (&pages, &metadata), &self.columns[set], step);
            let mut batches = batches.map_err(|fault| self.in_file(part, fault))?;
            while batches.advance().map_err(|fault| self.in_file(part, fault))? {
                cx.task.yield_now()?;
                visit(&mut batches)?;
                cx.cover(&mut lease, batches.memory())?;
            }
            Res::Ok(())
        };
        let rows = cx.sizes.rows(Needs::width(&needs));
        if needs.len() == 1 || Needs::memory(&needs, rows) <= cx.sizes.pages() {
            return each_batch(0..needs.len(), rows, &mut |batch| {
                self.send(&mut sieve, batch, out)
            });
        }

        // A page of each column is too much. A few columns at a time are read whole and put aside.
        let step = (8 * rows).min(crate::exec::BATCH_ROWS);
        let _batch = cx.lease("batches", 2 * step * Needs::width(&needs))?;
        let (mut sets, mut start) = (Vec::new(), 0);
        while start < needs.len() {
            let fits =
                |&end: &usize| Needs::memory(&needs[start..end], step) <= cx.sizes.pages() / 2;
            let set = start..(start + 2..=needs.len()).take_while(fits).last().unwrap_or(start + 1);
            let schema = Arc::new(self.schema.project(&Vec::from_iter(set.clone()))?);
            let mut stash = Stash::new(cx, schema.clone())?;
            each_batch(set.clone(), step, &mut |batch| {
                let columns =
                    (0..set.len()).map(|at| batch.column(at, None)).collect::<Res<_>>()?;
                stash.push(&batch::make(&schema, columns, batch.len())?)
            })?;
            sets.push(stash.into_batches()?);
            start = set.end;
        }
        for _ in part.rows.clone().step_by(step) {
            let mut columns = Vec::new();
            for set in &mut sets {
                // Copied, since a pinned part of each set would take far more than its rows.
                for column in set.next().expect("each has all the rows")?.columns() {
                    columns.push(batch::owned(column)?);
                }
            }
            cx.task.yield_now()?;
            let rows = columns[0].len();
            self.send(&mut sieve, &mut batch::make(&self.schema, columns, rows)?, out)?;
        }
        Ok(())
    }
}
