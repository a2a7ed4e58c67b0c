//! Lowers arrays onto stages: fuses all that it can, and stores what it must.

mod blockwise;
pub(crate) mod by_file;
mod canvas;
mod collect;
mod exchange;
mod feed;
mod lanes;
mod relay;
mod scan;
mod store;
mod supply;

use std::sync::Arc;

pub(crate) use blockwise::{Block, Blockwise, Body, Reach};
pub(crate) use feed::Feed;
use foldhash::HashMap;
pub(crate) use lanes::{Lanes, along_lanes, lane_bytes_max};
pub(crate) use scan::{
    Consumer, Drain, HALOS_IN_A_BOX, Needs, Prepared, Sink, chunk_bytes, stencil_grid, task_grid,
};
pub(crate) use store::Filling;
pub(crate) use supply::supplied;
use tidemill_runtime::{Plan, Port, Result};

use crate::expr::{Expr, Form, Program, Stored};
use crate::layout::Layout;
use crate::node::Op;
use crate::{Array, DType, Grid};

/// The size of automatic chunks under a roomy limit.
pub(crate) const CHUNK_BYTES_MAX: usize = 8 << 20;
/// An expression that has grown past this is stored, which bounds its depth and its scratch memory.
const FUSED_STEPS_MAX: usize = 200;

/// What a plan knows of its arrays. They are kept alive here, since their addresses are their ids.
#[derive(Default)]
struct Notes {
    arrays: HashMap<usize, Note>,
    /// Arrays that are made once from another, by its id and by what they are.
    derived: HashMap<(usize, &'static str), (Array, Array)>,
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
    pub fn stored(stored: Stored, dtype: DType) -> Self {
        let layout = Layout::stored(stored.grain());
        Self {
            expr: Expr::new(&stored.grid.shape(), dtype, Form::Stored(stored), Vec::new()),
            layout,
        }
    }

    /// With the chunks that the user fixed for `array`.
    fn of(self, array: &Array) -> Self {
        Self { layout: self.layout.fixing(array.0.layout.fixed()), ..self }
    }

    pub fn into_array(self) -> Array {
        Array::new(
            &self.expr.shape.clone(),
            self.expr.dtype,
            self.layout.clone(),
            Op::Lowered(self),
            Vec::new(),
        )
    }
}

impl Array {
    /// The array whose chunks a stage of the present plan sends to `port`.
    pub(crate) fn sent(port: impl Into<Port>, grid: Grid, dtype: DType) -> Self {
        Lowered::stored(Stored::new(port, grid), dtype).into_array()
    }
}

fn note<'a>(plan: &'a mut Plan, array: &Array) -> &'a mut Note {
    plan.notes::<Notes>().arrays.get_mut(&array.id()).expect("the array was declared")
}

/// Tells the plan of `root` and all that it reads.
pub(crate) fn declare(plan: &mut Plan, root: &Array) {
    let (arrays, mut staged) = (&mut plan.notes::<Notes>().arrays, Vec::new());
    let mut edges = vec![(root.clone(), None)];
    while let Some((array, reader)) = edges.pop() {
        let note = arrays.entry(array.id()).or_insert_with(|| {
            edges.extend(array.0.inputs.iter().map(|input| (input.clone(), Some(array.clone()))));
            staged.extend(matches!(array.0.op, Op::Staged(_)).then(|| array.clone()));
            Note { _array: array.clone(), readers: Vec::new(), persisted: false, lowered: None }
        });
        let is_new =
            |reader: &Array| note.readers.last().is_none_or(|last| last.id() != reader.id());
        note.readers.extend(reader.filter(is_new));
    }
    for array in staged {
        if let Op::Staged(staged) = &array.0.op {
            staged.declare(plan);
        }
    }
}

/// The array that `make` derives from `from`, the same for each time that a plan asks.
pub(crate) fn derived(
    plan: &mut Plan,
    from: &Array,
    what: &'static str,
    make: impl FnOnce(&mut Plan) -> Result<Array>,
) -> Result<Array> {
    if let Some((_, known)) = plan.notes::<Notes>().derived.get(&(from.id(), what)) {
        return Ok(known.clone());
    }
    let made = make(plan)?;
    plan.notes::<Notes>().derived.insert((from.id(), what), (from.clone(), made.clone()));
    Ok(made)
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
    let mut inputs: Vec<Lowered> = node.inputs.iter().map(|input| lowered(plan, input)).collect();
    let fused = match &node.op {
        Op::Consume(_) => return lower_consumers(plan, &node.inputs[0], &inputs[0]),
        Op::Lowered(lowered) => lowered.clone(),
        Op::Staged(staged) => {
            let made = staged.lower(plan, &node.inputs)?;
            lower(plan, &made)?
        }
        Op::Persisted(outputs, stored) => {
            let spilled = Some(outputs.chunks().iter().any(|chunk| !chunk.is_resident()));
            let port = plan.given("persisted", outputs.clone());
            Lowered::stored(Stored { port, spilled, ..stored.clone() }, node.dtype)
        }
        op => {
            // Tiles that keep coming back to a stored chunk would have it decoded each time.
            let revisits = match op {
                Op::Gather(gather) => gather.scattered,
                Op::Reshape(reshape) => !reshape.keeps_grain(&inputs[0].layout),
                _ => false,
            };
            if revisits && inputs[0].expr.cost.decodes {
                let loose = Lowered { layout: inputs[0].layout.loose(), ..inputs[0].clone() };
                inputs[0] = store::store(plan, &loose.into_array())?;
            }
            fuse(array, &inputs)
        }
    };
    let fused = fused.of(array);
    let Note { readers, persisted, lowered, .. } = note(plan, array);
    let stores = (*persisted && !matches!(node.op, Op::Persisted(..) | Op::Staged(_)))
        || must_store(&fused.expr, readers);
    *lowered = Some(fused);
    if stores {
        note(plan, array).lowered = Some(store::store(plan, array)?);
    }
    Ok(())
}

fn fuse(array: &Array, inputs: &[Lowered]) -> Lowered {
    let node = &array.0;
    let exprs: Vec<Arc<Expr>> = inputs.iter().map(|input| input.expr.clone()).collect();
    let new = |form, children| Expr::new(&node.shape, node.dtype, form, children);
    let expr = match &node.op {
        Op::Fill(cell) => new(Form::Fill(*cell), exprs),
        Op::Source(source, stored) => new(Form::Source(source.clone(), stored.clone()), exprs),
        Op::Rechunk => exprs[0].clone(),
        Op::View(view) => match &exprs[0].form {
            Form::Fill(cell) => new(Form::Fill(*cell), Vec::new()),
            Form::View(inner) if array.size() > 0 => {
                new(Form::View(inner.then(view)), exprs[0].children.clone())
            }
            _ => new(Form::View(view.clone()), exprs),
        },
        Op::Concat(concat) => new(Form::Concat(concat.clone()), exprs),
        Op::Gather(gather) => new(Form::Gather(gather.clone()), exprs),
        Op::Reshape(reshape) => new(Form::Reshape(reshape.clone()), exprs),
        Op::Elementwise(operation) => {
            let (program, children) = Program::fuse(operation.clone(), node.dtype, &exprs);
            new(Form::Program(program), children)
        }
        Op::Persisted(..) | Op::Consume(_) | Op::Staged(_) | Op::Lowered(_) => {
            unreachable!("it does not fuse")
        }
    };
    let layout = match inputs {
        [] => node.layout.clone(),
        _ => node.op.inherit(array.ndim(), inputs.iter().map(|input| &input.layout)),
    };
    Lowered { expr, layout }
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
        note(plan, array).lowered = Some(Lowered::stored(stored, array.dtype()).of(array));
    }
    Ok(())
}

/// The chunks of `array` as a stage's outputs, computed into them if they are not there already.
pub(crate) fn stored(plan: &mut Plan, array: &Array) -> Result<Stored> {
    let mut fused = lower(plan, array)?;
    if !matches!(fused.expr.form, Form::Stored(_)) {
        fused = store::store(plan, array)?;
        note(plan, array).lowered = Some(fused.clone());
    }
    let Form::Stored(stored) = &fused.expr.form else { unreachable!("it was just stored") };
    Ok(stored.clone())
}

/// Prepares `array` for being read more than once: if it calls a user's function, it is stored.
pub(crate) fn settle(plan: &mut Plan, array: &Array) -> Result<()> {
    if lower(plan, array)?.expr.cost.custom {
        stored(plan, array)?;
    }
    Ok(())
}
