//! Goes through some columns of a part, a batch of rows at a time.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{ArrayRef, UInt32Array};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader,
    ParquetRecordBatchReaderBuilder,
};
use parquet::file::metadata::ParquetMetaData;

use super::column::Column;
use super::pages::Pages;
use super::{ParquetFiles, Part};
use crate::exec::filter::Rows;
use crate::exec::{Cx, batch};
use crate::fault::{Fault, Res, refuse};

/// A dictionary is worth testing in place of the rows if each value stands for this many.
const ROWS_PER_CODE_MIN: usize = 3;

enum Slot<'a> {
    Flat(Box<Column<'a>>),
    /// Its place among the others.
    Other(usize),
}

pub struct Batches<'a> {
    files: &'a ParquetFiles,
    part: &'a Part,
    columns: &'a [usize],
    slots: Vec<Slot<'a>>,
    /// The columns that the library reads or the file lacks, and the places of the former.
    others: (Vec<usize>, Vec<usize>),
    library: Option<ParquetRecordBatchReader>,
    /// The others' values in this batch.
    arrays: Vec<ArrayRef>,
    rows: Range<usize>,
    step: usize,
}

impl<'a> Batches<'a> {
    /// `metadata` is of the part's row group alone, and a batch has `step` rows.
    pub fn new(
        cx: Cx<'a>,
        files: &'a ParquetFiles,
        part: &'a Part,
        (pages, metadata): (&Arc<Pages>, &Arc<ParquetMetaData>),
        columns: &'a [usize],
        step: usize,
    ) -> Res<Self> {
        let (file, group) = (&files.files[part.file], metadata.row_group(0));
        let (shape, all_rows) = (&*file.shape, file.groups[part.group].rows);
        let (mut slots, mut others) = (Vec::new(), Vec::new());
        for &column in columns {
            let flat = files.typed.place(part.file, column).map(|place| {
                Column::open(
                    cx,
                    pages,
                    &shape.chunks(group, place)[0],
                    shape.arrow.field(place).data_type(),
                )
            });
            slots.push(flat.transpose()?.flatten().map_or_else(
                || {
                    others.push(column);
                    Slot::Other(others.len() - 1)
                },
                |flat| Slot::Flat(Box::new(flat)),
            ));
        }
        let stored = files.typed.stored(part.file, &others);
        let library = || {
            let options = ArrowReaderOptions::new().with_schema(shape.arrow.clone());
            let metadata = ArrowReaderMetadata::try_new(metadata.clone(), options)?;
            let leaves = stored.iter().flat_map(|&place| shape.leaves(place));
            let mut builder =
                ParquetRecordBatchReaderBuilder::new_with_metadata((**pages).clone(), metadata)
                    .with_projection(ProjectionMask::leaves(&shape.parquet, leaves))
                    .with_batch_size(step);
            if part.rows.len() != all_rows {
                builder = builder.with_offset(part.rows.start).with_limit(part.rows.len());
            }
            builder.build()
        };
        let library = (!stored.is_empty()).then(library).transpose()?;
        let rows = part.rows.start..part.rows.start;
        Ok(Self {
            files,
            part,
            columns,
            slots,
            others: (others, stored),
            library,
            arrays: Vec::new(),
            rows,
            step,
        })
    }

    /// Moves to the next batch, if there is one.
    pub fn advance(&mut self) -> Res<bool> {
        self.rows = self.rows.end..self.part.rows.end.min(self.rows.end + self.step);
        let (rows, (others, stored)) = (self.rows.len(), &self.others);
        if rows > 0 && !others.is_empty() {
            let read = match &mut self.library {
                // The library panics on some damaged pages.
                Some(reader) => match catch_unwind(AssertUnwindSafe(|| reader.next())) {
                    Ok(read) => read.transpose()?,
                    Err(_) => refuse!("a page is damaged"),
                },
                None => Some(batch::make(&batch::unnamed([]), Vec::new(), rows)?),
            };
            let Some(read) = read.filter(|read| read.num_rows() == rows) else {
                refuse!("a column has fewer rows than its row group");
            };
            self.arrays = self.files.typed.complete(self.part.file, others, stored, &read)?;
        }
        Ok(rows > 0)
    }

    /// What its own columns hold now.
    pub fn memory(&self) -> usize {
        self.slots
            .iter()
            .map(|slot| if let Slot::Flat(column) = slot { column.memory() } else { 0 })
            .sum()
    }

    fn typed(&self, at: usize, array: Res<ArrayRef>) -> Res<ArrayRef> {
        let array =
            array.map_err(|fault| fault.in_file(self.files.files[self.part.file].input.path()))?;
        batch::cast(&array, self.files.typed.schema.field(self.columns[at]).data_type())
    }
}

impl Rows for Batches<'_> {
    fn len(&self) -> usize {
        self.rows.len()
    }

    fn column(&mut self, at: usize, picked: Option<&UInt32Array>) -> Res<ArrayRef> {
        let array = match &mut self.slots[at] {
            Slot::Flat(column) => column.array(&self.rows, picked.map(|rows| &rows.values()[..])),
            Slot::Other(at) => batch::pick(&self.arrays[*at], picked),
        };
        self.typed(at, array)
    }

    fn codes(&mut self, at: usize) -> Res<Option<&[u32]>> {
        let Slot::Flat(column) = &mut self.slots[at] else { return Ok(None) };
        let in_file = |fault: Fault| fault.in_file(self.files.files[self.part.file].input.path());
        column.codes(&self.rows, self.part.rows.len() / ROWS_PER_CODE_MIN).map_err(in_file)
    }

    fn dictionary(&mut self, at: usize) -> Res<ArrayRef> {
        let Slot::Flat(column) = &self.slots[at] else { unreachable!("it has no codes") };
        self.typed(at, column.dictionary())
    }
}
