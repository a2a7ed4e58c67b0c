//! Fused expressions: trees that give any box of an array without storing anything larger.
//!
//! A selection is pushed down simply by asking for less: each form turns the box that it is asked
//! for into boxes of its children.

pub(crate) mod kernels;
mod program;
mod stored;
mod view;

use std::sync::Arc;

pub(crate) use program::{Operation, Program};
use serde::{Deserialize, Serialize};
pub(crate) use stored::{Held, Stored};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::{Portable, Result, Task};
pub(crate) use view::{Seen, View};

use crate::copy::fill;
use crate::number::Cell;
use crate::region::{Dims, Span};
use crate::{DType, Reader, Source, reader};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Expr {
    pub shape: Dims,
    pub dtype: DType,
    pub form: Form,
    pub children: Vec<Arc<Expr>>,
    pub cost: Cost,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Form {
    Fill(Cell),
    Source(Portable<dyn Source>),
    Stored(Stored),
    Program(Program),
    View(View),
}

/// What it takes to evaluate one element of an expression.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Cost {
    pub steps: usize,
    /// How many times sources and stored arrays are read.
    pub reads: usize,
    /// The bytes of all the tiles that are filled.
    pub tile_bytes: usize,
    /// Whether a user's function is called.
    pub custom: bool,
    /// Whether a stored array is read.
    pub stored: bool,
}

/// What the readers of one task share.
pub(crate) struct Context<'a> {
    pub task: &'a Task,
    /// The most elements of any box that is read.
    pub elements: usize,
    pub held: Vec<Held>,
}

impl Context<'_> {
    pub fn tile(&self, dtype: DType) -> Result<Buffer> {
        self.task.buffer("tile", self.elements * dtype.size())
    }
}

impl Expr {
    pub fn new(shape: &[usize], dtype: DType, form: Form, children: Vec<Arc<Self>>) -> Arc<Self> {
        let mut cost = Cost {
            steps: if let Form::Program(program) = &form { program.len() } else { 1 },
            reads: usize::from(matches!(form, Form::Source(_) | Form::Stored(_))),
            tile_bytes: match &form {
                Form::View(view) if !view.moves(shape) => 0,
                _ => dtype.size(),
            },
            custom: matches!(&form, Form::Program(program) if program.is_custom()),
            stored: matches!(form, Form::Stored(_)),
        };
        for child in &children {
            cost.steps += child.cost.steps;
            cost.reads += child.cost.reads;
            cost.tile_bytes += child.cost.tile_bytes;
            cost.custom |= child.cost.custom;
            cost.stored |= child.cost.stored;
        }
        Arc::new(Self { shape: shape.into(), dtype, form, children, cost })
    }

    /// A few words on where the elements come from.
    pub fn name(&self) -> Option<String> {
        match &self.form {
            Form::Source(source) => Some(source.name()),
            _ => self.children.iter().find_map(|child| child.name()),
        }
    }

    /// The memory that a reader takes, for boxes of up to `elements`.
    pub fn scratch_bytes(&self, elements: usize) -> u64 {
        let own = match &self.form {
            Form::Source(source) => source.scratch_bytes(elements),
            Form::Program(program) => program.scratch_bytes(&self.children, elements),
            Form::View(view) if view.moves(&self.shape) => {
                Buffer::footprint(elements * self.dtype.size())
            }
            Form::Fill(_) | Form::Stored(_) | Form::View(_) => 0,
        };
        own + self.children.iter().map(|child| child.scratch_bytes(elements)).sum::<u64>()
    }

    /// Calls `visit` with each stored array in the tree.
    pub fn each_stored<'a>(&'a self, visit: &mut impl FnMut(&'a Stored, DType)) {
        match &self.form {
            Form::Stored(stored) => visit(stored, self.dtype),
            _ if self.cost.stored => {
                self.children.iter().for_each(|child| child.each_stored(visit))
            }
            _ => {}
        }
    }

    /// Calls `visit` with each box of a stored array that reading `region`, which is not empty, reads.
    pub fn trace(&self, region: &[Span], visit: &mut impl FnMut(&Stored, &[Span])) {
        match &self.form {
            _ if !self.cost.stored => {}
            Form::Stored(stored) => visit(stored, region),
            Form::View(view) => self.children[0].trace(&view.behind(region), visit),
            _ => self.children.iter().for_each(|child| child.trace(region, visit)),
        }
    }

    pub fn open<'a>(&'a self, context: &'a Context<'a>) -> Result<Box<dyn Reader + 'a>> {
        match &self.form {
            Form::Fill(cell) => reader(|_, out| {
                fill(out, &cell[..self.dtype.size()]);
                Ok(())
            }),
            Form::Source(source) => source.open(context.task, context.elements),
            Form::Stored(stored) => stored.open(self.dtype, context),
            Form::Program(program) => program.open(&self.children, context),
            Form::View(view) => view.open(self, context),
        }
    }
}
