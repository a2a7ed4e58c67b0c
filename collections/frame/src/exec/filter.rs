//! Keeps the rows that pass some tests, and the columns that are wanted.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::SchemaRef;
use datafusion_common::DFSchema;
use datafusion_expr::Expr;
use serde::{Deserialize, Serialize};

use super::eval::{Eval, narrowed};
use super::join::{Index, SharedIndex};
use super::{BATCH_ROWS, Cx, Operator, Out, Step, batch, nan};
use crate::fault::Res;

/// A condition on some columns.
#[derive(Clone, Serialize, Deserialize)]
pub struct Test {
    pub columns: Vec<usize>,
    pub kind: TestKind,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum TestKind {
    /// An expression for a batch of only those columns.
    Expr(Eval, #[serde(with = "crate::travel::types")] SchemaRef),
    /// The columns are the keys of a join further on. A row may pass and yet have no match.
    Keys(Arc<SharedIndex>),
}

impl Test {
    /// A test for each part of a conjunction.
    pub fn all(predicate: &Expr, schema: &DFSchema) -> Res<Vec<Self>> {
        let test = |part: &Expr| {
            let (columns, own) = narrowed([part], schema)?;
            let (eval, own) = (Eval::new(part, &own)?, batch::loose(own.as_arrow()));
            Ok(Self { columns, kind: TestKind::Expr(eval, own) })
        };
        datafusion_expr::utils::split_conjunction(predicate).into_iter().map(test).collect()
    }

    pub fn moved(&self, place: impl FnMut(&usize) -> usize) -> Self {
        Self { columns: self.columns.iter().map(place).collect(), kind: self.kind.clone() }
    }

    fn start(&self, cx: Cx<'_>) -> Res<Testing> {
        let index = match &self.kind {
            TestKind::Keys(index) => Some(index.open(cx)?),
            TestKind::Expr(..) => None,
        };
        Ok(Testing { test: self.clone(), index, seen: 0, passed: 0 })
    }
}

/// A test at work in one task.
struct Testing {
    test: Test,
    index: Option<Index>,
    seen: usize,
    passed: usize,
}

impl Testing {
    /// Whether it only saves later work, and has been seen to save little.
    fn is_idle(&self) -> bool {
        self.index.is_some() && self.seen >= 2 * BATCH_ROWS && self.passed > self.seen / 8 * 7
    }

    fn mask(&mut self, columns: Vec<ArrayRef>, rows: usize) -> Res<BooleanBuffer> {
        // A reader may test its rows before it hands them on.
        let columns = columns.into_iter().map(nan::unify).collect::<Res<Vec<_>>>()?;
        let mask = match (&self.test.kind, &self.index) {
            (TestKind::Expr(eval, schema), _) => {
                let (values, nulls) = eval.mask(&batch::make(schema, columns, rows)?)?.into_parts();
                nulls.map_or_else(|| values.clone(), |nulls| &values & nulls.inner())
            }
            (_, index) => index.as_ref().expect("it was opened").may_hold(&columns, rows)?,
        };
        (self.seen, self.passed) = (self.seen + rows, self.passed + mask.count_set_bits());
        Ok(mask)
    }
}

/// A batch whose columns may not have been decoded yet.
pub trait Rows {
    fn len(&self) -> usize;

    /// All of a column, or the rows that are `picked`, which rise.
    fn column(&mut self, at: usize, picked: Option<&UInt32Array>) -> Res<ArrayRef>;

    /// Each row's place in a short dictionary that later batches share. A null's is past its end.
    fn codes(&mut self, _at: usize) -> Res<Option<&[u32]>> {
        Ok(None)
    }

    /// The values of a column that has [codes](Self::codes), and then a null.
    fn dictionary(&mut self, _at: usize) -> Res<ArrayRef> {
        unreachable!("it has no codes")
    }
}

impl Rows for RecordBatch {
    fn len(&self) -> usize {
        self.num_rows()
    }

    fn column(&mut self, at: usize, picked: Option<&UInt32Array>) -> Res<ArrayRef> {
        batch::pick(&self.columns()[at], picked)
    }
}

/// Some tests at work on the batches of one source.
pub struct Sieve {
    tests: Vec<Testing>,
    /// For a column that has codes, whether each passes all the tests of that column alone.
    verdicts: Vec<(usize, Option<Vec<bool>>)>,
}

/// The rows, of all or of those `picked`, whose codes pass.
fn passing(verdict: &[bool], codes: &[u32], picked: Option<&[u32]>) -> Vec<u32> {
    let (mut kept, mut count) = (vec![0; picked.map_or(codes.len(), <[u32]>::len)], 0);
    let (null, verdict) = verdict.split_last().expect("it has one for a null");
    let mut keep = |row: u32, code: u32| {
        kept[count] = row;
        count += usize::from(*verdict.get(code as usize).unwrap_or(null));
    };
    match picked {
        Some(rows) => rows.iter().for_each(|&row| keep(row, codes[row as usize])),
        None => codes.iter().enumerate().for_each(|(row, &code)| keep(row as u32, code)),
    }
    kept.truncate(count);
    kept
}

impl Sieve {
    pub fn new(tests: &[Test], cx: Cx<'_>) -> Res<Self> {
        Ok(Self {
            tests: tests.iter().map(|test| test.start(cx)).collect::<Res<_>>()?,
            verdicts: Vec::new(),
        })
    }

    /// `None` if a test fails on some value: another may be there to keep that from it.
    fn verdict(&mut self, rows: &mut dyn Rows, column: usize) -> Res<Option<&[bool]>> {
        if self.verdicts.iter().all(|known| known.0 != column) {
            let values = rows.dictionary(column)?;
            let mut own = self.tests.iter_mut().filter(|own| own.test.columns == [column]);
            let all = own.try_fold(BooleanBuffer::new_set(values.len()), |all, own| {
                Some(&all & &own.mask(vec![values.clone()], values.len()).ok()?)
            });
            self.verdicts.push((column, all.map(|all| all.iter().collect())));
        }
        Ok(self
            .verdicts
            .iter()
            .find(|known| known.0 == column)
            .and_then(|known| known.1.as_deref()))
    }

    /// The `wanted` columns of the rows that pass, and how many those are, unless none do.
    pub fn sift(
        &mut self,
        rows: &mut dyn Rows,
        wanted: &[usize],
    ) -> Res<Option<(Vec<ArrayRef>, usize)>> {
        let (mut picked, mut count, mut settled) = (None::<UInt32Array>, rows.len(), Vec::new());
        for at in 0..self.tests.len() {
            let (columns, before) = (
                self.tests[at].test.columns.clone(),
                picked.as_ref().map(|rows| &rows.values()[..]),
            );
            let kept = match columns[..] {
                [column] if settled.contains(&column) => continue,
                _ if self.tests[at].is_idle() => continue,
                [column]
                    if rows.codes(column)?.is_some()
                        && let Some(verdict) = self.verdict(rows, column)? =>
                {
                    settled.push(column);
                    passing(verdict, rows.codes(column)?.expect("it has them"), before)
                }
                _ => {
                    let values = columns.iter().map(|&column| rows.column(column, picked.as_ref()));
                    let mask = self.tests[at].mask(values.collect::<Res<_>>()?, count)?;
                    let mut kept = match mask.count_set_bits() {
                        passed if passed == count => continue,
                        passed => Vec::with_capacity(passed),
                    };
                    kept.extend(mask.set_indices_u32());
                    if let Some(before) = before {
                        kept.iter_mut().for_each(|row| *row = before[*row as usize]);
                    }
                    kept
                }
            };
            match kept.len() {
                0 => return Ok(None),
                passed if passed < count => (count, picked) = (passed, Some(kept.into())),
                _ => {}
            }
        }
        let columns = wanted.iter().map(|&column| rows.column(column, picked.as_ref()));
        Ok(Some((columns.collect::<Res<_>>()?, count)))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Filter {
    tests: Vec<Test>,
    columns: Vec<usize>,
}

impl Filter {
    pub fn new(tests: Vec<Test>, columns: Vec<usize>) -> Self {
        Self { tests, columns }
    }
}

impl Step for Filter {
    fn name(&self) -> &str {
        if self.tests.is_empty() { "select" } else { "filter" }
    }

    fn start<'a>(&'a self, cx: Cx<'a>) -> Res<Box<dyn Operator + 'a>> {
        let (mut sieve, mut schema) = (Sieve::new(&self.tests, cx)?, None);
        Ok(Box::new(move |mut batch: RecordBatch, out: Out<'_>| {
            let Some((columns, rows)) = sieve.sift(&mut batch, &self.columns)? else {
                return Ok(());
            };
            let types = || batch::unnamed(columns.iter().map(|column| column.data_type().clone()));
            out(batch::make(&schema.get_or_insert_with(types).clone(), columns, rows)?)
        }))
    }
}
