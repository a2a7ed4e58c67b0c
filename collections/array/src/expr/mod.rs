//! Fused expressions: trees that give any box of an array without storing anything larger.
//!
//! A selection is pushed down simply by asking for less: each form turns the box that it is asked
//! for into boxes of its children.

mod concat;
mod gather;
mod identity;
pub(crate) mod kernels;
mod math;
mod program;
mod reshape;
pub(crate) mod stored;
mod view;

use std::sync::Arc;

pub(crate) use concat::Concat;
pub(crate) use gather::{Gather, Stretch};
pub(crate) use identity::Identities;
pub(crate) use program::{Custom, Operation, Program};
pub(crate) use reshape::Reshape;
use serde::{Deserialize, Serialize};
pub(crate) use stored::{Delivered, Held, Stored};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::{Portable, Result, Task};
pub(crate) use view::{Seen, View};

use crate::copy::fill;
use crate::number::Cell;
use crate::region::{Dims, Span};
use crate::{DType, Grid, Reader, Source, reader};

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
    /// With the chunks that it decodes whole.
    Source(Portable<dyn Source>, Option<Grid>),
    Stored(Stored),
    Program(Program),
    View(View),
    Concat(Concat),
    Gather(Gather),
    Reshape(Reshape),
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
    /// Whether a source is read that decodes whole chunks, and keeps only the last.
    pub decodes: bool,
}

/// What the readers of one task share.
pub(crate) struct Context<'a> {
    pub task: &'a Task,
    /// The most elements of any box that is read.
    pub elements: usize,
    pub held: Vec<Held<'a>>,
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
            reads: usize::from(matches!(form, Form::Source(..) | Form::Stored(_))),
            tile_bytes: match &form {
                Form::View(view) if !view.moves(shape) => 0,
                _ => dtype.size(),
            },
            custom: matches!(&form, Form::Program(program) if program.is_custom()),
            stored: matches!(form, Form::Stored(_)),
            decodes: matches!(form, Form::Source(_, Some(_))),
        };
        let (costs, joins) =
            (children.iter().map(|child| child.cost), matches!(form, Form::Concat(_)));
        let total = |of: fn(Cost) -> usize, most: bool| {
            if most {
                costs.clone().map(of).max().unwrap_or(0)
            } else {
                costs.clone().map(of).sum()
            }
        };
        cost.steps += total(|cost| cost.steps, Self::in_turn(&form, &children));
        cost.reads += total(|cost| cost.reads, joins);
        cost.tile_bytes += total(|cost| cost.tile_bytes, joins);
        for child in costs {
            cost.custom |= child.custom;
            cost.stored |= child.stored;
            cost.decodes |= child.decodes;
        }
        Arc::new(Self { shape: shape.into(), dtype, form, children, cost })
    }

    /// Whether only one child is open at a time.
    fn in_turn(form: &Form, children: &[Arc<Self>]) -> bool {
        matches!(form, Form::Concat(_)) && children.len() > concat::OPEN_CHILDREN_MAX
    }

    /// The same expression, reading `new` wherever it reads `old`.
    pub fn replacing(self: &Arc<Self>, old: &Arc<Self>, new: &Arc<Self>) -> Arc<Self> {
        if self.children.is_empty() {
            return if Arc::ptr_eq(self, old) { new } else { self }.clone();
        }
        let children = self.children.iter().map(|child| child.replacing(old, new)).collect();
        Self::new(&self.shape, self.dtype, self.form.clone(), children)
    }

    /// A few words on where the elements come from.
    pub fn name(&self) -> Option<String> {
        match &self.form {
            Form::Source(source, _) => Some(source.name()),
            _ => self.children.iter().find_map(|child| child.name()),
        }
    }

    /// The memory that a reader takes, for boxes of up to `elements`.
    pub fn scratch_bytes(&self, elements: usize) -> u64 {
        let tile = Buffer::footprint(elements * self.dtype.size());
        let own = match &self.form {
            Form::Source(source, _) => source.scratch_bytes(elements),
            Form::Program(program) => program.scratch_bytes(&self.children, elements),
            Form::View(view) if !view.moves(&self.shape) => 0,
            Form::View(_) | Form::Concat(_) | Form::Reshape(_) => tile,
            Form::Gather(gather) => tile + gather.list_bytes(elements),
            Form::Fill(_) | Form::Stored(_) => 0,
        };
        let children = self.children.iter().map(|child| child.scratch_bytes(elements));
        own + if Self::in_turn(&self.form, &self.children) {
            children.max().unwrap_or(0)
        } else {
            children.sum()
        }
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

    /// Calls `visit` with each box of a source or a stored array that reading `region`, which is not
    /// empty, may read. It looks only into the parts of the tree that are `wanted`.
    pub fn trace<'a>(
        self: &'a Arc<Self>,
        region: &[Span],
        wanted: fn(&Cost) -> bool,
        visit: &mut dyn FnMut(&'a Arc<Self>, &[Span]),
    ) {
        match &self.form {
            _ if !wanted(&self.cost) => {}
            Form::Stored(_) | Form::Source(..) => visit(self, region),
            Form::View(view) => self.children[0].trace(&view.behind(region), wanted, visit),
            Form::Concat(concat) => concat
                .parts(region)
                .for_each(|(child, part, _)| self.children[child].trace(&part, wanted, visit)),
            Form::Gather(gather) => {
                let child = &self.children[0];
                gather.trace(region, child.shape[gather.axis], |part| {
                    child.trace(part, wanted, visit)
                });
            }
            Form::Reshape(reshape) => {
                let Ok(()) =
                    reshape.try_each_part::<std::convert::Infallible>(region, |part, _| {
                        self.children[0].trace(part, wanted, visit);
                        Ok(())
                    });
            }
            Form::Fill(_) | Form::Program(_) => {
                self.children.iter().for_each(|child| child.trace(region, wanted, visit))
            }
        }
    }

    pub fn open<'a>(&'a self, context: &'a Context<'a>) -> Result<Box<dyn Reader + 'a>> {
        match &self.form {
            Form::Fill(cell) => reader(|_, out| {
                fill(out, &cell[..self.dtype.size()]);
                Ok(())
            }),
            Form::Source(source, _) => source.open(context.task, context.elements),
            Form::Stored(stored) => stored.open(self.dtype, context),
            Form::Program(program) => program.open(&self.children, context),
            Form::View(view) => view.open(self, context),
            Form::Concat(concat) => concat.open(self, context),
            Form::Gather(gather) => gather.open(self, context),
            Form::Reshape(reshape) => reshape.open(self, context),
        }
    }
}
