//! Running sums and products. Each task goes on from the totals of the one before it along the axis, so
//! elements are taken in the same order however they are chunked.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::{Demand, Error, Link, Lists, Plan, Result, Wiring};

use crate::layout::Layout;
use crate::lower::{self, Block, Blockwise, Body, Reach};
use crate::node::Op;
use crate::number::{Number, for_dtype};
use crate::region::volume;
use crate::simd::vectorized;
use crate::{Array, DType};

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Running {
    axis: usize,
    product: bool,
    dtype: DType,
}

/// What totals are kept in.
trait Total: Number {
    /// The sum or the product, and whether it overflowed.
    fn with(self, x: Self, product: bool) -> (Self, bool);
}

macro_rules! totals {
    ($($T:ty),+ => |$total:ident, $x:ident| $sum:expr, $product:expr) => {$(
        impl Total for $T {
            #[inline(always)]
            fn with(self, $x: Self, product: bool) -> (Self, bool) {
                let $total = self;
                if product { $product } else { $sum }
            }
        }
    )+};
}

totals!(i64, u64 => |total, x| total.overflowing_add(x), total.overflowing_mul(x));
totals!(f64, num_complex::Complex64 => |total, x| (total + x, false), (total * x, false));

#[inline(always)]
fn accumulate<T: Number, W: Total>(
    elements: &mut [T],
    totals: &mut [W],
    width: usize,
    product: bool,
) -> bool {
    let (mut overflowed, len) = (false, elements.len() / totals.len() * width);
    let mut step = |total: &mut W, x: &mut T| {
        let (next, lost) = total.with(x.to(), product);
        (*total, *x, overflowed) = (next, next.to(), overflowed | lost);
    };
    for (plane, totals) in elements.chunks_exact_mut(len).zip(totals.chunks_exact_mut(width)) {
        if let [only] = totals {
            let mut total = *only;
            for x in plane {
                step(&mut total, x);
            }
            *only = total;
        } else {
            for row in plane.chunks_exact_mut(width) {
                for (total, x) in totals.iter_mut().zip(row) {
                    step(total, x);
                }
            }
        }
    }
    overflowed
}

impl Running {
    fn name(&self) -> &'static str {
        if self.product { "cumprod" } else { "cumsum" }
    }

    fn typed<T: Number, W: Total>(&self, block: &mut Block<'_>) -> Result<()> {
        let (width, mut chunk) = (volume(&block.region[self.axis + 1..]), block.read(0)?);
        let mut totals = block
            .task
            .buffer("totals", volume(&block.region[..self.axis]) * width * size_of::<W>())?;
        match block.task.input(block.other_input) {
            [before] => totals.copy_from_slice(block.task.pin(before)?.bytes()),
            _ => totals.typed_mut().fill(W::from_i64(self.product.into())),
        }
        let (elements, sums) = (chunk.typed_mut::<T>(), totals.typed_mut::<W>());
        if !elements.is_empty()
            && vectorized!(if self.product {
                accumulate(elements, sums, width, true)
            } else {
                accumulate(elements, sums, width, false)
            })
        {
            return Err(Error::invalid(format_args!(
                "the `{}` is too large for {}; convert to f64 first",
                self.name(),
                self.dtype
            )));
        }
        block.emit(0, chunk)?;
        block.emit(1, totals)
    }

    fn lower(self, plan: &mut Plan, input: &Array) -> Result<Array> {
        let grid = lower::task_grid(plan, input, self.dtype.size())?;
        let stride: usize = grid.counts()[self.axis + 1..].iter().product();
        let before: Lists = (0..grid.tasks()? as usize)
            .map(|task| (grid.index(task)[self.axis] > 0).then(|| (task - stride) as u32))
            .collect();
        let totals = Buffer::footprint(
            grid.most_elements() / grid.0[self.axis].longest().max(1)
                * 2
                * self.dtype.size().max(8),
        );
        let blocks = Blockwise::new(&grid).input(plan, input, Reach::same(&grid))?;
        let stage =
            blocks.stage(plan, self.name(), self, Demand { bytes: totals, ..Demand::default() })?;
        let stage = stage
            .ports(2)
            .input(plan.next_id().port(1), Wiring::Row(Link::Lists(Arc::new(before))));
        Ok(Array::sent(plan.add(stage)?, grid, self.dtype))
    }
}

impl Body for Running {
    fn run(&self, block: &mut Block<'_>) -> Result<()> {
        match self.dtype {
            DType::I64 => self.typed::<i64, i64>(block),
            DType::U64 => self.typed::<u64, u64>(block),
            dtype => {
                for_dtype!(dtype, T; float => self.typed::<T, f64>(block), complex => self.typed::<T, num_complex::Complex64>(block))
            }
        }
    }
}

impl Array {
    fn running(&self, axis: isize, product: bool, skip_nan: bool) -> Result<Self> {
        let dtype = match self.dtype().kind() {
            'u' => DType::U64,
            'b' | 'i' => DType::I64,
            _ => self.dtype(),
        };
        let input = if skip_nan && dtype.real().is_float() {
            self.is_nan().r#where(product, self)?
        } else {
            self.astype(dtype)
        };
        let running = Running { axis: self.axis(axis)?, product, dtype };
        let lower = move |plan: &mut Plan, inputs: &[Self]| running.lower(plan, &inputs[0]);
        let layout = Layout::row_major(self.shape()).fixing(self.0.layout.fixed());
        Ok(Self::new(self.shape(), dtype, layout, Op::Staged(Box::new(lower)), vec![input]))
    }
}

macro_rules! running {
    ($($name:ident $product:literal $skip:literal $doc:literal;)+) => { impl Array {$(
        #[doc = $doc]
        ///
        /// # Errors
        /// If there is no such axis. The job fails if an integer does not fit in 64 bits.
        pub fn $name(&self, axis: isize) -> Result<Self> { self.running(axis, $product, $skip) }
    )+} };
}

running! {
    cumsum false false "The running sum along an axis, in the types of [`sum`](Self::sum).";
    cumprod true false "The running product along an axis, in the types of [`prod`](Self::prod).";
    nancumsum false true "Like [`cumsum`](Self::cumsum), with NaN counting as 0.";
    nancumprod true true "Like [`cumprod`](Self::cumprod), with NaN counting as 1.";
}
