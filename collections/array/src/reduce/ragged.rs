//! Reduces chunks whose lengths are not known beforehand: each to a state and a count, and then those in order.

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::{Buffer, Content};
use tidemill_runtime::{Error, Intake, Kernel, Result, Stage, Task, Wiring};

use super::engine::{Tile, TileAxis};
use super::method::Method;
use super::rules::NOWHERE;
use super::{Reduction, Statistic};
use crate::expr::kernels;
use crate::{Array, DType, Grid, lower};

const TILE_ELEMENTS: usize = 8 << 10;

/// With the type of the chunks, which may differ from the method's, and whether NaN counts as false.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Partial(Method, DType, bool);

#[derive(Serialize, Deserialize)]
struct Total(Method);

pub(crate) fn reduce(chunks: &Array, reduction: Reduction) -> Result<Array> {
    chunks.require_real(&reduction.to_string())?;
    let (dtype, statistic) = (chunks.dtype(), reduction.statistic);
    let method = match statistic {
        Statistic::Any | Statistic::All => {
            Method { reduction: Statistic::Mean.into(), input: DType::Bool, folded: None }
        }
        Statistic::Count if !dtype.is_float() => {
            Method { reduction, input: DType::F64, folded: None }
        }
        _ => Method { reduction, input: dtype, folded: None },
    };
    let drops_nan = statistic == Statistic::Any && reduction.skip_nan && dtype.is_float();
    let result =
        Array::staged(&[], method.output(), &[], vec![chunks.clone()], move |plan, inputs| {
            let port = lower::stored(plan, &inputs[0])?.port;
            let partial = Stage::new(
                reduction.to_string(),
                plan.stage(port.stage).tasks(),
                Partial(method, dtype, drops_nan),
            );
            let partial = plan.add(
                partial.input(port, Wiring::SAME).memory(3 * Buffer::footprint(8 * TILE_ELEMENTS)),
            )?;
            let total = Stage::new(format!("merge {reduction}"), 1, Total(method))
                .input(partial, Wiring::All)
                .intake(Intake::InTurn);
            Ok(Array::sent(plan.add(total)?, Grid(Vec::new()), method.output()))
        })?;
    // The share that is true is NaN if there are no elements.
    match statistic {
        Statistic::Any => result.greater(0),
        Statistic::All => result.less(1).and_then(|some| !some),
        _ => Ok(result),
    }
}

impl Kernel for Partial {
    async fn run(&self, task: &mut Task) -> Result<()> {
        let (Self(method, dtype, drops_nan), chunk) = (*self, task.pin(&task.input(0)[0])?);
        let engine = method.engine();
        let mut sent = task.buffer("states", 8 * (engine.words() + 1))?;
        let (count, states) =
            sent.typed_mut::<f64>().split_last_mut().expect("a word for the count");
        let [mut narrow, mut wide] =
            [task.buffer("tile", 8 * TILE_ELEMENTS)?, task.buffer("tile", 8 * TILE_ELEMENTS)?];
        engine.clear(states);
        for (at, elements) in chunk.bytes().chunks(TILE_ELEMENTS * dtype.size()).enumerate() {
            let len = elements.len() / dtype.size();
            let (narrow, wide) =
                (&mut narrow[..len * method.input.size()], &mut wide[..len * method.wide().size()]);
            kernels::cast(dtype, method.input)(&[elements], narrow);
            if drops_nan {
                kernels::unary(kernels::Unary::IsNan, dtype)(&[elements], &mut wide[..len]);
                narrow.iter_mut().zip(&*wide).for_each(|(truth, nan)| *truth &= !nan);
            }
            kernels::cast(method.input, method.wide())(&[narrow], wide);
            let axes = [TileAxis { len, state: 0, position: 1 }].into_iter().collect();
            engine.fold(
                states,
                Tile { elements: wide, axes, state: 0, position: (at * TILE_ELEMENTS) as u64 },
            );
        }
        *count = (chunk.bytes().len() / dtype.size()) as f64;
        task.emit(0, Content::Bytes(sent));
        Ok(())
    }
}

impl Kernel for Total {
    async fn run(&self, task: &mut Task) -> Result<()> {
        let (method, engine, mut before) = (self.0, self.0.engine(), 0);
        let mut states = vec![0.0; engine.words()];
        engine.clear(&mut states);
        for chunk in task.input(0) {
            let mut later: Vec<f64> = bytemuck::cast_slice(task.pin(chunk)?.bytes()).into();
            let count = later.pop().expect("a word for the count") as u64;
            if method.has_positions() && later[1].to_bits() != NOWHERE {
                later[1] = f64::from_bits(later[1].to_bits() + before);
            }
            engine.merge(&mut states, &later);
            before += count;
        }
        if before == 0
            && (method.has_positions()
                || matches!(method.reduction.statistic, Statistic::Min | Statistic::Max))
        {
            return Err(Error::invalid(format_args!(
                "cannot take the `{}` of no elements",
                method.reduction
            )));
        }
        let mut result = task.buffer("results", method.output().size())?;
        method.finish(&mut states, &mut result)?;
        task.emit(0, Content::Bytes(result));
        Ok(())
    }
}
