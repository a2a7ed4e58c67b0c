//! Lowers arrays onto stages: fuses all that it can, and stores what it must.

mod canvas;
mod collect;
mod feed;
mod scan;
mod store;

use std::sync::Arc;

pub(crate) use feed::Feed;
use foldhash::HashMap;
pub(crate) use scan::{Consumer, Drain, Needs, Prepared, Sink};
use tidemill_runtime::{Plan, Port, Result};

use crate::Array;
use crate::expr::{Expr, Form, Program, Stored};
use crate::layout::Layout;
use crate::node::Op;

/// The size of automatic chunks under a roomy limit.
pub(crate) const CHUNK_BYTES_MAX: usize = 8 << 20;
/// An expression that has grown past this is stored, which bounds its depth and its scratch memory.
const FUSED_STEPS_MAX: usize = 200;

/// What a plan knows of its arrays. They are kept alive here, since their addresses are their ids.
#[derive(Default)]
struct Notes {
    arrays: HashMap<usize, Note>,
    /// The arrays that collect others, by the ids of those.
    collectors: HashMap<usize, Array>,
    /// Stages that several consumers share, by the address of what describes each.
    preludes: HashMap<usize, Port>,
}

struct Note {
    _array: Array,
    /// The arrays that read it.
    readers: Vec<Array>,
    persisted: bool,
    lowered: Option<Lowered>,
}

#[derive(Clone)]
pub(crate) struct Lowered {
    pub expr: Arc<Expr>,
    /// The array's layout, with the chunks of the stored arrays that it reads as its grain.
    pub layout: Layout,
}

impl Lowered {
    pub fn stored(array: &Array, stored: Stored) -> Self {
        let layout = Layout::stored(&stored.grid).fixing(array.0.layout.fixed());
        Self {
            expr: Expr::new(array.shape(), array.dtype(), Form::Stored(stored), Vec::new()),
            layout,
        }
    }
}

fn note<'a>(plan: &'a mut Plan, array: &Array) -> &'a mut Note {
    plan.notes::<Notes>().arrays.get_mut(&array.id()).expect("the array was declared")
}

/// Tells the plan of `root` and all that it reads.
pub(crate) fn declare(plan: &mut Plan, root: &Array) {
    let arrays = &mut plan.notes::<Notes>().arrays;
    let mut edges = vec![(root.clone(), None)];
    while let Some((array, reader)) = edges.pop() {
        let note = arrays.entry(array.id()).or_insert_with(|| {
            edges.extend(array.0.inputs.iter().map(|input| (input.clone(), Some(array.clone()))));
            Note { _array: array.clone(), readers: Vec::new(), persisted: false, lowered: None }
        });
        let is_new =
            |reader: &Array| note.readers.last().is_none_or(|last| last.id() != reader.id());
        note.readers.extend(reader.filter(is_new));
    }
}

/// Lowers `root` after all that it reads, without recursion.
pub(crate) fn lower(plan: &mut Plan, root: &Array) -> Result<Lowered> {
    declare(plan, root);
    let mut stack = vec![(root.clone(), false)];
    while let Some((array, inputs_done)) = stack.pop() {
        if note(plan, &array).lowered.is_some() {
        } else if inputs_done {
            lower_one(plan, &array)?;
        } else {
            stack.push((array.clone(), true));
            stack.extend(array.0.inputs.iter().rev().map(|input| (input.clone(), false)));
        }
    }
    Ok(lowered(plan, root))
}

fn lowered(plan: &mut Plan, array: &Array) -> Lowered {
    note(plan, array).lowered.clone().expect("inputs are lowered first")
}

/// The stage that `make` adds, added once for each `key`.
pub(crate) fn prelude<K>(
    plan: &mut Plan,
    key: &Arc<K>,
    make: impl FnOnce(&mut Plan) -> Result<Port>,
) -> Result<Port> {
    let key = Arc::as_ptr(key) as usize;
    if let Some(&port) = plan.notes::<Notes>().preludes.get(&key) {
        return Ok(port);
    }
    let port = make(plan)?;
    plan.notes::<Notes>().preludes.insert(key, port);
    Ok(port)
}

fn lower_one(plan: &mut Plan, array: &Array) -> Result<()> {
    let node = &array.0;
    let inputs: Vec<Lowered> = node.inputs.iter().map(|input| lowered(plan, input)).collect();
    let exprs: Vec<Arc<Expr>> = inputs.iter().map(|input| input.expr.clone()).collect();
    let new = |form, children| Expr::new(&node.shape, node.dtype, form, children);
    let expr = match &node.op {
        Op::Fill(cell) => new(Form::Fill(*cell), exprs),
        Op::Source(source) => new(Form::Source(source.clone()), exprs),
        Op::Rechunk => exprs[0].clone(),
        Op::View(view) => match &exprs[0].form {
            Form::Fill(cell) => new(Form::Fill(*cell), Vec::new()),
            Form::View(inner) if array.size() > 0 => {
                new(Form::View(inner.then(view)), exprs[0].children.clone())
            }
            _ => new(Form::View(view.clone()), exprs),
        },
        Op::Elementwise(operation) => {
            let (program, children) = Program::fuse(operation.clone(), node.dtype, &exprs);
            new(Form::Program(program), children)
        }
        Op::Persisted(outputs, grid) => {
            let stored =
                Stored { port: plan.given("persisted", outputs.clone()), grid: grid.clone() };
            note(plan, array).lowered = Some(Lowered::stored(array, stored));
            return Ok(());
        }
        Op::Consume(_) => return lower_consumers(plan, &node.inputs[0], &inputs[0]),
    };
    let layout = match &inputs[..] {
        [] => node.layout.clone(),
        _ => node
            .op
            .inherit(array.ndim(), inputs.iter().map(|input| &input.layout))
            .fixing(node.layout.fixed()),
    };
    let mut fused = Lowered { expr, layout };
    let Note { readers, persisted, .. } = note(plan, array);
    if *persisted || must_store(&fused.expr, readers) {
        fused = Lowered::stored(array, store::store(plan, array, &fused)?);
    }
    note(plan, array).lowered = Some(fused);
    Ok(())
}

/// Whether to compute an array once and store it. Otherwise each of its readers computes it again,
/// which is cheaper than holding it, and far cheaper than spilling it.
fn must_store(expr: &Expr, readers: &[Array]) -> bool {
    let count = |is: fn(&Op) -> bool| readers.iter().filter(|reader| is(&reader.0.op)).count();
    let consumers = count(|op| matches!(op, Op::Consume(_)));
    let passes = readers.len() - consumers + consumers.min(1);
    // Shifted views of shifted views, as in a stencil that is repeated, multiply the reads.
    let multiplies = expr.cost.reads > 2 && count(|op| matches!(op, Op::View(_))) > 1;
    expr.cost.steps > FUSED_STEPS_MAX || multiplies || (expr.cost.custom && passes > 1)
}

/// Lowers, as one scan, all the arrays that consume `input`.
fn lower_consumers(plan: &mut Plan, input: &Array, fused: &Lowered) -> Result<()> {
    let mut arrays = note(plan, input).readers.clone();
    arrays.retain(|array| {
        matches!(array.0.op, Op::Consume(_)) && note(plan, array).lowered.is_none()
    });
    let consumers: Vec<&dyn Consumer> = arrays
        .iter()
        .filter_map(
            |array| if let Op::Consume(consumer) = &array.0.op { Some(&**consumer) } else { None },
        )
        .collect();
    for (array, stored) in arrays.iter().zip(scan::scan(plan, input, fused, &consumers)?) {
        note(plan, array).lowered = Some(Lowered::stored(array, stored));
    }
    Ok(())
}

/// The chunks of `array` as a stage's outputs, computed into them if they are not there already.
pub(crate) fn stored(plan: &mut Plan, array: &Array) -> Result<Stored> {
    let fused = lower(plan, array)?;
    if let Form::Stored(stored) = &fused.expr.form
        && array
            .0
            .layout
            .fixed()
            .zip(&stored.grid.0)
            .all(|(fixed, cuts)| fixed.is_none_or(|fixed| fixed == *cuts))
    {
        return Ok(stored.clone());
    }
    let stored = store::store(plan, array, &fused)?;
    note(plan, array).lowered = Some(Lowered::stored(array, stored.clone()));
    Ok(stored)
}
