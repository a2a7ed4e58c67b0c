//! A chain of elementwise operations, run over strips that stay in the first-level cache.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::{Erase, Portable, Result};

use super::kernels::{self, Binary, Loop, Unary};
use super::{Context, Expr, Form};
use crate::copy::fill;
use crate::number::Cell;
use crate::region::volume;
use crate::{DType, Reader, reader};

/// The bytes of a strip of the widest type in a program.
const STRIP_BYTES: usize = 8192;

/// A user's function of elements.
pub(crate) trait Custom: Send + Sync {
    fn apply(&self, inputs: &[&[u8]], out: &mut [u8]);
}

impl<C: Custom + 'static> Erase<C> for dyn Custom {
    fn erase(custom: Arc<C>) -> Arc<Self> {
        custom
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Operation {
    Cast,
    Unary(Unary),
    Binary(Binary),
    Select,
    Custom(Portable<dyn Custom>),
}

impl PartialEq for Operation {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Cast, Self::Cast) | (Self::Select, Self::Select) => true,
            (Self::Unary(a), Self::Unary(b)) => a == b,
            (Self::Binary(a), Self::Binary(b)) => a == b,
            (Self::Custom(a), Self::Custom(b)) => std::ptr::addr_eq(&**a, &**b),
            _ => false,
        }
    }
}

/// One value of a program. Arguments are earlier steps.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
enum Step {
    Child(usize),
    Constant(Cell),
    Apply(Operation, Vec<usize>),
}

/// Steps without repeats, each with its type. The last is the result, and applies an operation.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Program(Vec<(Step, DType)>);

impl Program {
    /// The program that applies `operation` to `arguments`, with theirs merged into it, and the
    /// expressions that it then reads.
    pub fn fuse(
        operation: Operation,
        dtype: DType,
        arguments: &[Arc<Expr>],
    ) -> (Self, Vec<Arc<Expr>>) {
        let (mut program, mut children) = (Self::default(), Vec::new());
        let arguments =
            arguments.iter().map(|argument| program.include(argument, &mut children)).collect();
        program.0.push((Step::Apply(operation, arguments), dtype));
        (program, children)
    }

    fn include(&mut self, expr: &Arc<Expr>, children: &mut Vec<Arc<Expr>>) -> usize {
        match &expr.form {
            Form::Fill(cell) => self.intern(Step::Constant(*cell), expr.dtype),
            Form::Program(inner) => {
                let mut moved: Vec<usize> = Vec::with_capacity(inner.0.len());
                for (step, dtype) in &inner.0 {
                    moved.push(match step {
                        Step::Child(child) => self.include(&expr.children[*child], children),
                        Step::Constant(_) => self.intern(step.clone(), *dtype),
                        Step::Apply(operation, arguments) => {
                            let arguments = arguments.iter().map(|&at| moved[at]).collect();
                            self.intern(Step::Apply(operation.clone(), arguments), *dtype)
                        }
                    });
                }
                moved[moved.len() - 1]
            }
            _ => {
                let child = children
                    .iter()
                    .position(|known| Arc::ptr_eq(known, expr))
                    .unwrap_or_else(|| {
                        children.push(expr.clone());
                        children.len() - 1
                    });
                self.intern(Step::Child(child), expr.dtype)
            }
        }
    }

    fn intern(&mut self, step: Step, dtype: DType) -> usize {
        let new = (step, dtype);
        self.0.iter().position(|known| *known == new).unwrap_or_else(|| {
            self.0.push(new);
            self.0.len() - 1
        })
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_custom(&self) -> bool {
        self.0.iter().any(|(step, _)| matches!(step, Step::Apply(Operation::Custom(..), _)))
    }

    pub fn scratch_bytes(&self, children: &[Arc<Expr>], elements: usize) -> u64 {
        let tiles = children.iter().map(|child| Buffer::footprint(elements * child.dtype.size()));
        tiles.sum::<u64>() + Buffer::footprint(self.0.len() * STRIP_BYTES)
    }

    /// For each step, the strip that holds its value. A strip is used again after its last reader.
    fn assign_strips(&self) -> Vec<usize> {
        let mut last_use = vec![0; self.0.len()];
        for (at, (step, _)) in self.0.iter().enumerate() {
            if let Step::Apply(_, arguments) = step {
                arguments.iter().for_each(|&argument| last_use[argument] = at);
            }
        }
        let mut busy_until: Vec<usize> = Vec::new();
        let assign = |(at, (step, _)): (usize, &(Step, DType))| {
            let (free, until) = match step {
                Step::Child(_) => return 0,
                Step::Constant(_) => (None, usize::MAX),
                Step::Apply(..) => (busy_until.iter().position(|&until| until < at), last_use[at]),
            };
            let strip = free.unwrap_or(busy_until.len());
            busy_until.resize(busy_until.len().max(strip + 1), 0);
            busy_until[strip] = until;
            strip
        };
        self.0.iter().enumerate().map(assign).collect()
    }

    fn built_in(&self, step: &Step, dtype: DType) -> Option<Loop> {
        let Step::Apply(operation, arguments) = step else { return None };
        let given = self.0[arguments[0]].1;
        match operation {
            Operation::Cast => Some(kernels::cast(given, dtype)),
            Operation::Unary(op) => Some(kernels::unary(*op, given)),
            Operation::Binary(op) => Some(kernels::binary(*op, given)),
            Operation::Select => Some(kernels::select(dtype)),
            Operation::Custom(..) => None,
        }
    }

    pub fn open<'a>(
        &'a self,
        children: &'a [Arc<Expr>],
        context: &'a Context<'a>,
    ) -> Result<Box<dyn Reader + 'a>> {
        let open = |child: &'a Arc<Expr>| {
            Ok((child.open(context)?, context.tile(child.dtype)?, child.dtype.size()))
        };
        let mut children = children.iter().map(open).collect::<Result<Vec<_>>>()?;
        let strip_len =
            STRIP_BYTES / self.0.iter().map(|(_, dtype)| dtype.size()).max().unwrap_or(1);
        let places = self.assign_strips();
        let count = places.iter().max().map_or(0, |last| last + 1);
        let mut strips = context.task.buffer("strips", count * STRIP_BYTES)?;
        for ((step, dtype), place) in self.0.iter().zip(&places) {
            if let Step::Constant(cell) = step {
                fill(&mut strips[place * STRIP_BYTES..][..STRIP_BYTES], &cell[..dtype.size()]);
            }
        }
        let loops: Vec<_> =
            self.0.iter().map(|(step, dtype)| self.built_in(step, *dtype)).collect();

        reader(move |region, out| {
            let elements = volume(region);
            for (child, tile, size) in &mut children {
                child.read(region, &mut tile[..elements * *size])?;
            }
            for start in (0..elements).step_by(strip_len) {
                let len = strip_len.min(elements - start);
                for (at, (step, dtype)) in self.0.iter().enumerate() {
                    let Step::Apply(operation, arguments) = step else { continue };
                    let (before, rest) = strips.split_at_mut(places[at] * STRIP_BYTES);
                    let (own, after) = rest.split_at_mut(STRIP_BYTES);
                    let mut inputs = smallvec::SmallVec::<[&[u8]; 4]>::new();
                    for &argument in arguments {
                        let (size, place) = (self.0[argument].1.size(), places[argument]);
                        let from = match self.0[argument].0 {
                            Step::Child(child) => &children[child].1[start * size..],
                            _ if place < places[at] => &before[place * STRIP_BYTES..],
                            _ => &after[(place - places[at] - 1) * STRIP_BYTES..],
                        };
                        inputs.push(&from[..len * size]);
                    }
                    let target =
                        if at + 1 == self.0.len() { &mut out[start * dtype.size()..] } else { own };
                    let target = &mut target[..len * dtype.size()];
                    match (operation, loops[at]) {
                        (Operation::Custom(custom), _) => custom.apply(&inputs, target),
                        (_, built_in) => built_in.expect("it is built in")(&inputs, target),
                    }
                }
            }
            Ok(())
        })
    }
}
