//! Reads splits into batches. A task does not fail on what it finds, since its start may have been a
//! wrong guess: it tells the planner, which looks at the findings in the order of the file.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, new_null_array};
use arrow::datatypes::SchemaRef;
use serde::{Deserialize, Serialize};
use tidemill_runtime::ErrorKind;
use tidemill_runtime::spill::codec;

use super::blocks::{Block, OVERHEAD};
use super::cells::{Cells, Rule};
use super::kinds::{Kind, Reading, Readings};
use super::malformed::{Malformed, NOT_UTF8, REJECTS_MAX};
use super::rows::Rows;
use super::types::Types;
use super::{CsvFile, CsvFiles};
use crate::exec::{Cx, Out, Sizes, Source, batch};
use crate::fault::{Fault, Res};
use crate::io::columns::path_column;
use crate::io::text::{Abandoned, BLOCK_BYTES};

#[derive(Serialize, Deserialize)]
pub struct Read {
    table: Arc<CsvFiles>,
    types: Types,
    starts: Vec<Option<u64>>,
    /// `None` is the source column.
    output: Vec<Option<usize>>,
    schema: SchemaRef,
    /// For each file, the columns to parse in the order that it has them: place, column and reading.
    parsed: Vec<Vec<(usize, usize, Reading)>>,
    abandoned: Abandoned,
}

#[derive(Default, Serialize, Deserialize)]
struct Findings {
    split: usize,
    start: u64,
    /// Where its last row ends, if it was read that far.
    end: Option<u64>,
    /// Columns that turned out to be read wrong, with the readings that are left and the first cell to show it.
    narrowed: Vec<(usize, Readings, u64)>,
    rejects: Vec<Malformed>,
    fault: Option<Malformed>,
}

impl Read {
    pub fn new(table: Arc<CsvFiles>, columns: &[usize]) -> Res<Self> {
        let known = table.known.lock();
        let (types, starts, abandoned) =
            (known.types.clone(), known.starts.clone(), Abandoned::new(known.restarts));
        drop(known);
        let output = Vec::from_iter(columns.iter().map(|&at| types.shown.get(at).copied()));
        output.iter().flatten().try_for_each(|&column| {
            table.columns.require(column, |file| Some(table.files[file].text.input.path()))
        })?;
        let mut is_parsed =
            vec![output.iter().flatten().count() == types.shown.len(); types.kinds.len()];
        output.iter().flatten().for_each(|&column| is_parsed[column] = true);
        // Which rows are rejected must not depend on the query.
        let is_parsed = |column: usize| {
            is_parsed[column]
                || (table.options.rejects.is_some() && types.declared[column].is_some())
        };
        let parsed = |(file, places): (usize, &Vec<Option<usize>>)| {
            let own = places
                .iter()
                .enumerate()
                .filter_map(|(column, place)| Some((place.filter(|_| is_parsed(column))?, column)));
            let own = own.map(|(place, column)| {
                Ok((
                    place,
                    column,
                    types.reading(&table.files, file, column, &table.columns.names[column])?,
                ))
            });
            own.collect::<Res<Vec<_>>>().map(|mut own| {
                own.sort_unstable_by_key(|own| own.0);
                own
            })
        };
        let parsed = table.columns.places.iter().enumerate().map(parsed).collect::<Res<_>>()?;
        Ok(Self {
            schema: Arc::new(types.schema.project(columns)?),
            table,
            types,
            starts,
            output,
            parsed,
            abandoned,
        })
    }

    /// Whether a split that was taken to begin at `start` does.
    fn is_true_start(&self, cx: Cx<'_>, file: &CsvFile, split: usize, start: u64) -> Res<bool> {
        let before = file.head.rows.start..self.table.splits[split].bytes.start;
        Ok(self.starts[split].is_some()
            || file
                .each_block(cx, &self.table.options, before, &mut |_| Ok(()))?
                .is_ok_and(|end| end == start))
    }
}

/// One split on its way into batches.
struct Parser<'a> {
    read: &'a Read,
    file: usize,
    rows: Rows,
    cells: Vec<Cells<'a>>,
    /// How many rows the cells hold, and which of those are rejected.
    held: usize,
    rejected: Vec<usize>,
    sizes: Sizes,
    findings: Findings,
}

impl Parser<'_> {
    fn reject(&mut self, row: Malformed) {
        if self.read.table.options.rejects.is_some() && self.findings.rejects.len() <= REJECTS_MAX {
            self.findings.rejects.push(row);
        } else if self.findings.fault.as_ref().is_none_or(|first| row.offset < first.offset) {
            self.findings.fault = Some(row);
        }
    }

    /// Deals with a cell that could not be read, in the row that is held at `place`.
    fn misfit(&mut self, block: &Block<'_>, row: usize, wanted: usize, place: usize) {
        let ((field, column, reading), rule) =
            (self.read.parsed[self.file][wanted], self.cells[wanted].rule);
        let known = self.findings.narrowed.iter().position(|own| own.0 == column);
        let before = known
            .map_or(self.read.types.readings[self.file][column], |at| self.findings.narrowed[at].1);
        let cell = self.rows.field(block, row, wanted);
        let left =
            rule.with_text(cell, |text| before.reading(text, reading.is_declared)).ok().flatten();
        let mut fault = self.rows.fault(block, row, field, String::new());
        match (left, known) {
            (None, _) => {
                self.findings.fault = Some(Malformed { len: 0, why: NOT_UTF8.into(), ..fault })
            }
            (Some(left), _) if left.is_empty() || rule.format.is_some() => {
                let shown = String::from_iter(String::from_utf8_lossy(cell).chars().take(60));
                let (option, of) =
                    rule.format.map_or(("dtype", reading.kind.data_type().to_string()), |format| {
                        ("date_format", format.into())
                    });
                fault.why = format!("{shown:?} is not {of}, which `{option}` declares");
                self.rejected.push(place);
                self.reject(fault);
            }
            (Some(left), Some(at)) => self.findings.narrowed[at].1 = left,
            (Some(left), None) => self.findings.narrowed.push((column, left, fault.offset)),
        }
    }

    fn block(&mut self, block: &Block<'_>, out: Out<'_>) -> Res {
        self.rows.cut(block, &self.read.table.files[self.file].head);
        let mut sound = self.rows.len;
        for (before, row) in std::mem::take(&mut self.rows.malformed) {
            self.reject(row);
            if self.findings.fault.is_some() {
                sound = before;
                break;
            }
        }
        let has_text = self.cells.iter().any(|cells| cells.rule.reading.kind == Kind::Text);
        let whole = &block.text[..block.tokens.ends().next_back().unwrap_or(0)];
        let checked = has_text.then(|| simdutf8::basic::from_utf8(whole).ok()).flatten();
        let (most, mut start, mut misfits) =
            (self.sizes.rows(10 * self.cells.len()), 0, Vec::new());
        while start < sound {
            let (rows, first_fault) = (
                start..sound.min(start + most - self.held),
                self.findings.fault.as_ref().map(|fault| fault.offset),
            );
            for wanted in 0..self.cells.len() {
                self.cells[wanted].extend(
                    block.text,
                    checked,
                    self.rows.column(wanted, rows.clone()),
                    &mut misfits,
                );
                misfits
                    .drain(..)
                    .for_each(|at| self.misfit(block, start + at, wanted, self.held + at));
            }
            if self.findings.fault.as_ref().map(|fault| fault.offset) != first_fault {
                return Err(Fault::Enough);
            }
            (self.held, start) = (self.held + rows.len(), rows.end);
            if self.held == most
                || self.cells.iter().map(|cells| cells.text_bytes).sum::<usize>()
                    > self.sizes.batch() / 2
            {
                self.flush(out)?;
            }
        }
        if self.findings.fault.is_some() {
            // The rows before it may be all that is wanted.
            self.flush(out).inspect_err(|_| self.findings.fault = None)?;
            return Err(Fault::Enough);
        }
        Ok(())
    }

    fn flush(&mut self, out: Out<'_>) -> Res {
        let (read, rows, rejected) =
            (self.read, std::mem::take(&mut self.held), std::mem::take(&mut self.rejected));
        let mut arrays = vec![None; read.types.kinds.len()];
        self.cells
            .iter_mut()
            .zip(&read.parsed[self.file])
            .for_each(|(cells, own)| arrays[own.1] = Some(cells.finish()));
        if !self.findings.narrowed.is_empty() {
            read.abandoned.after(self.findings.split);
        }
        if read.abandoned.spoils(self.findings.split) {
            return Ok(());
        }
        let path = read.table.files[self.file].text.input.path();
        let column = |(column, field): (&Option<usize>, &arrow::datatypes::FieldRef)| match column
            .map(|column| &arrays[column])
        {
            None => path_column(path, rows),
            Some(None) => Ok(new_null_array(field.data_type(), rows)),
            Some(Some(array)) => batch::cast(array, field.data_type()).map_err(|fault| {
                fault
                    .context(format_args!("column `{}` is not what `dtype` declares", field.name()))
                    .in_file(path)
            }),
        };
        let columns = read
            .output
            .iter()
            .zip(read.schema.fields())
            .map(column)
            .collect::<Res<Vec<ArrayRef>>>()?;
        let mut batch = batch::make(&read.schema, columns, rows)?;
        if !rejected.is_empty() {
            let mut kept = vec![true; rows];
            rejected.into_iter().for_each(|row| kept[row] = false);
            batch = arrow::compute::filter_record_batch(&batch, &BooleanArray::from(kept))?;
        }
        out(batch)
    }
}

impl Source for Read {
    fn name(&self) -> String {
        "read_csv".into()
    }

    fn partitions(&self) -> usize {
        self.table.splits.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        self.table.splits[partition].weight
    }

    fn file(&self, partition: usize) -> Option<usize> {
        Some(self.table.splits[partition].file)
    }

    fn fingerprint(&self, partition: usize) -> Option<u128> {
        let (Self { table, types, starts, output, schema, parsed, .. }, split) =
            (self, &self.table.splits[partition]);
        let file = (&table.files[split.file], &parsed[split.file], &types.readings[split.file]);
        let own = (&split.bytes, starts[partition], output, schema, &types.declared);
        tidemill_runtime::fingerprint::of(&("csv", &table.options, file, own))
    }

    fn was_abandoned(&self, partition: usize) -> bool {
        self.abandoned.spoils(partition)
    }

    fn memory(&self, sizes: Sizes) -> usize {
        (OVERHEAD + 2) * BLOCK_BYTES.min(sizes.batch())
    }

    fn read(&self, cx: Cx<'_>, partition: usize, out: Out<'_>) -> Res {
        if self.abandoned.skips(partition) {
            return Ok(());
        }
        let (split, options) = (&self.table.splits[partition], &self.table.options);
        let (file, parsed) = (&self.table.files[split.file], &self.parsed[split.file]);
        let start = self.starts[partition]
            .map_or_else(|| file.guess_start(split.bytes.start, options), Ok)?;
        let cells = |&(_, column, reading): &(usize, usize, Reading)| {
            let format = self.types.declared[column].as_ref().and_then(|own| own.format.as_deref());
            Cells::new(Rule {
                reading,
                syntax: file.head.syntax,
                format,
                null_values: &options.null_values,
            })
        };
        let mut parser = Parser {
            read: self,
            file: split.file,
            rows: Rows::new(parsed.iter().map(|own| own.0)),
            cells: parsed.iter().map(cells).collect(),
            held: 0,
            rejected: Vec::new(),
            sizes: cx.sizes,
            findings: Findings { split: partition, start, ..Findings::default() },
        };
        let ended = file.each_block(cx, options, start..split.bytes.end, &mut |block| {
            if self.abandoned.skips(partition) {
                Err(Fault::Enough)
            } else {
                parser.block(&block, out)
            }
        });
        let ended = ended.and_then(|ended| parser.flush(out).map(|()| ended));
        let mut findings = parser.findings;
        let stopped = match ended {
            Ok(ended) => {
                (findings.end, findings.fault) = (ended.clone().ok(), ended.err());
                Ok(())
            }
            // Rows that were cut in the wrong places can make anything fail.
            Err(Fault::Failed(error))
                if !matches!(error.kind(), ErrorKind::Memory | ErrorKind::Cancelled)
                    && !self.is_true_start(cx, file, partition, start)? =>
            {
                self.abandoned.after(partition);
                Ok(())
            }
            Err(fault) => Err(fault),
        };
        if findings.fault.is_some() {
            self.abandoned.after(partition);
        }
        cx.note(&findings)?;
        stopped
    }

    fn review(&self, notes: Vec<Vec<u8>>) -> Res {
        let (table, mut known) = (&*self.table, self.table.known.lock());
        let (mut narrowed, mut verdict) = (Vec::new(), Ok(()));
        for note in notes {
            let findings: Findings = codec::decode(&note)?;
            let (at, file) = (findings.split, table.splits[findings.split].file);
            let is_last = table.splits[at].bytes.end == u64::MAX;
            // Past the last row there may be several places that all mean the end.
            let is_same = |known: u64| {
                known == findings.start
                    || known.min(findings.start) >= table.files[file].head.rows.end
            };
            if !known.starts[at].is_some_and(is_same) {
                known.misleading.push(file);
                verdict = Err(Fault::Replan(None));
                break;
            }
            narrowed.extend(
                findings
                    .narrowed
                    .iter()
                    .map(|&(column, left, offset)| (file, column, left, offset)),
            );
            known
                .rejects
                .iter_mut()
                .try_for_each(|rejects| rejects.add(file, findings.rejects.clone()))?;
            if let Some(fault) = findings.fault {
                return Err(fault
                    .error(&table.files[file].text, &table.files[file].head.names)
                    .into());
            }
            match findings.end {
                Some(end) if !is_last => known.starts[at + 1] = Some(end),
                Some(_) => {}
                None => break,
            }
        }
        if let Some(replan) = known.types.learn(&table.files, &table.columns, &narrowed) {
            known.restarts += 1;
            return Err(replan);
        }
        verdict?;
        known.rejects.iter_mut().try_for_each(|rejects| rejects.write(&table.files))
    }
}
