//! Keeps the rows that pass some tests, and the columns that are wanted.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::FilterBuilder;
use arrow::datatypes::SchemaRef;
use datafusion_common::DFSchema;
use datafusion_expr::Expr;

use super::eval::{Eval, narrowed};
use super::join::{Index, SharedIndex};
use super::{Cx, Operator, Out, Step, batch};
use crate::fault::Res;

/// A condition on some columns.
#[derive(Clone)]
pub struct Test {
    pub columns: Vec<usize>,
    pub kind: TestKind,
}

#[derive(Clone)]
pub enum TestKind {
    /// An expression for a batch of only those columns.
    Expr(Eval, SchemaRef),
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

    pub fn start(&self, cx: Cx<'_>) -> Res<Testing> {
        let index = match &self.kind {
            TestKind::Keys(index) => Some(index.open(cx)?),
            TestKind::Expr(..) => None,
        };
        Ok(Testing { test: self.clone(), index, seen: 0, passed: 0 })
    }
}

/// A test at work in one task.
pub struct Testing {
    pub test: Test,
    index: Option<Index>,
    seen: usize,
    passed: usize,
}

impl Testing {
    /// Whether it only saves later work, and has been seen to save little.
    pub fn is_idle(&self) -> bool {
        self.index.is_some() && self.seen > 1 << 16 && self.passed > self.seen / 8 * 7
    }

    pub fn mask(&mut self, columns: Vec<ArrayRef>, rows: usize) -> Res<BooleanBuffer> {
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

/// Some columns, of which those that are still needed lose the rows that fail.
struct Sieve {
    columns: Vec<Option<ArrayRef>>,
    rows: usize,
    /// Rows that have failed and are still there.
    pending: Option<BooleanBuffer>,
}

impl Sieve {
    fn apply(&mut self, needed: impl Fn(usize) -> bool) -> Res {
        let Some(mask) = self.pending.take() else { return Ok(()) };
        let filter = FilterBuilder::new(&BooleanArray::new(mask, None)).optimize().build();
        for (at, column) in self.columns.iter_mut().enumerate() {
            let kept = column.take().filter(|_| needed(at));
            *column = kept.map(|column| filter.filter(&column)).transpose()?;
        }
        self.rows = filter.count();
        Ok(())
    }

    fn get(&self, columns: &[usize]) -> Vec<ArrayRef> {
        columns.iter().map(|&at| self.columns[at].clone().expect("it is needed")).collect()
    }
}

/// The `wanted` columns of the rows that pass, and how many those are.
pub fn sift(
    tests: &mut [Testing],
    batch: &RecordBatch,
    wanted: &[usize],
) -> Res<(Vec<ArrayRef>, usize)> {
    let columns = batch.columns().iter().cloned().map(Some).collect();
    let mut sieve = Sieve { columns, rows: batch.num_rows(), pending: None };
    let mut rest = tests;
    while let Some((testing, later)) = std::mem::take(&mut rest).split_first_mut() {
        let own = testing.test.columns.clone();
        let needed = |at| {
            let tested = later.iter().any(|testing| testing.test.columns.contains(&at));
            tested || own.contains(&at) || wanted.contains(&at)
        };
        if sieve.pending.as_ref().is_some_and(|mask| mask.count_set_bits() < sieve.rows / 4) {
            sieve.apply(needed)?;
        }
        if sieve.rows == 0 {
            break;
        }
        if !testing.is_idle() {
            let mask = match testing.mask(sieve.get(&own), sieve.rows) {
                // An earlier test may be there to keep a row from this one.
                Err(_) if sieve.pending.is_some() => {
                    sieve.apply(needed)?;
                    testing.mask(sieve.get(&own), sieve.rows)?
                }
                mask => mask?,
            };
            sieve.pending = Some(sieve.pending.map_or_else(|| mask.clone(), |old| &old & &mask));
        }
        rest = later;
    }
    sieve.apply(|at| wanted.contains(&at))?;
    Ok((sieve.get(wanted), sieve.rows))
}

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
        let mut tests = self.tests.iter().map(|test| test.start(cx)).collect::<Res<Vec<_>>>()?;
        let mut schema = None;
        Ok(Box::new(move |batch: RecordBatch, out: Out<'_>| {
            let (columns, rows) = sift(&mut tests, &batch, &self.columns)?;
            let types = || batch::unnamed(columns.iter().map(|column| column.data_type().clone()));
            out(batch::make(&schema.get_or_insert_with(types).clone(), columns, rows)?)
        }))
    }
}
