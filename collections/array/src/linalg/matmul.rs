//! Products of matrices. A task adds up one block of the result, a panel of the shared axis at a time.

use faer::traits::ComplexField;
use faer::{Accum, MatMut, MatRef, Par};
use serde::{Deserialize, Serialize};
use tidemill_runtime::{Error, Plan, Result};

use crate::lower::{self, Block, Blockwise, Body, Reach};
use crate::number::{Number, for_dtype};
use crate::ops::broadcast_shape;
use crate::region::{Dims, Region, Span, each_index, lens, volume};
use crate::simd::vectorized;
use crate::{Array, Axes, Cuts, DType, Grid};

/// How the shared axis is cut never depends on the limit, so neither does rounding.
const PANEL_LEN: usize = 512;
const PANEL_ELEMENTS_MIN: usize = 64 << 10;
/// A result of fewer elements is too small to give every thread work, so the shared axis is split too.
const SPLIT_ELEMENTS_MAX: usize = 1 << 20;
const SPLIT_PANELS: usize = 16;
const THIN_COLUMNS_MAX: usize = 64;
const BLOCK_SIDE_MAX: usize = 2048;

/// The tasks' axes are the parts of the shared axis, and then the result's.
#[derive(Serialize, Deserialize)]
struct Product {
    dtype: DType,
    panel: usize,
}

/// `out = a b`, or `out += a b`, with all three row-major.
type Multiply<T> = fn(&mut [T], &[T], &[T], [usize; 3], bool);

fn floats<T: ComplexField + Number>(
    out: &mut [T],
    a: &[T],
    b: &[T],
    [m, k, n]: [usize; 3],
    adds: bool,
) {
    // faer is fastest on columns, and the transpose of a row-major matrix is column-major.
    let (a, b) =
        (MatRef::from_column_major_slice(a, k, m), MatRef::from_column_major_slice(b, n, k));
    faer::linalg::matmul::matmul(
        MatMut::from_column_major_slice_mut(out, n, m),
        if adds { Accum::Add } else { Accum::Replace },
        b,
        a,
        <T as Number>::from_i64(1),
        Par::Seq,
    );
}

fn integers(out: &mut [i64], a: &[i64], b: &[i64], [_, k, n]: [usize; 3], adds: bool) {
    if !adds {
        out.fill(0);
    }
    vectorized!(for (out, a) in out.chunks_exact_mut(n).zip(a.chunks_exact(k)) {
        for (&a, b) in a.iter().zip(b.chunks_exact(n)) {
            for (out, &b) in out.iter_mut().zip(b) {
                *out = out.wrapping_add(a.wrapping_mul(b));
            }
        }
    });
}

impl Product {
    fn typed<T: Number>(&self, block: &mut Block<'_>, multiply: Multiply<T>) -> Result<()> {
        let (task, mut boxes): (_, [Region; 2]) =
            (block.task, [0, 1].map(|input| block.boxes[input].clone()));
        let batch = boxes[0].len() - 2;
        let (m, shared, n) = (boxes[0][batch].len, boxes[0][batch + 1], boxes[1][batch + 1].len);
        let mut out = task.buffer("chunk", volume(&block.region[1..]) * size_of::<T>())?;
        if out.is_empty() {
            return block.emit(0, out);
        }
        let panel = |region: &Region| {
            task.buffer(
                "panel",
                volume(region) / shared.len * self.panel.min(shared.len) * size_of::<T>(),
            )
        };
        let (mut a, mut b) = (panel(&boxes[0])?, panel(&boxes[1])?);
        let _packed = task.lease("packed panels", (a.len() + b.len()) as u64)?;
        for start in (shared.start..shared.end()).step_by(self.panel) {
            let span = Span::from(start..shared.end().min(start + self.panel));
            (boxes[0][batch + 1], boxes[1][batch]) = (span, span);
            block.read_part(0, &boxes[0], &mut a)?;
            block.read_part(1, &boxes[1], &mut b)?;
            let (k, mut outs) = (span.len, out.typed_mut::<T>().chunks_exact_mut(m * n));
            each_index(&lens(&block.region[1..=batch]), |index| {
                let matrix = |region: &Region| {
                    region
                        .iter()
                        .zip(index)
                        .fold(0, |number, (span, at)| number * span.len + at % span.len)
                };
                let (a, b) = (
                    &a.typed()[matrix(&boxes[0]) * m * k..][..m * k],
                    &b.typed()[matrix(&boxes[1]) * k * n..][..k * n],
                );
                multiply(
                    outs.next().expect("a matrix for each index"),
                    a,
                    b,
                    [m, k, n],
                    start > shared.start,
                );
            });
        }
        block.emit(0, out)
    }
}

impl Body for Product {
    fn run(&self, block: &mut Block<'_>) -> Result<()> {
        match self.dtype {
            DType::I64 => self.typed(block, integers),
            dtype => for_dtype!(dtype, T; float | complex => self.typed(block, floats::<T>)),
        }
    }
}

/// Both operands have as many axes as the result, whose shape is given.
fn lower(plan: &mut Plan, a: &Array, b: &Array, shape: &[usize]) -> Result<Array> {
    let (batch, dtype, size) = (shape.len() - 2, a.dtype(), a.dtype().size());
    let (m, k, n, total) =
        (shape[batch], a.shape()[batch + 1], shape[batch + 1], shape.iter().product::<usize>());
    // With few columns the work is reading `a`, which goes fastest in long rows.
    let thin = n <= THIN_COLUMNS_MAX && m > 16 * n && a.0.layout.0[batch + 1].hot;
    let panel = (PANEL_ELEMENTS_MIN / (m + n))
        .max(if thin { PANEL_ELEMENTS_MIN / 4 / n.isqrt() } else { PANEL_LEN })
        .min(k);
    let parts = Cuts::regular(
        k,
        if total <= SPLIT_ELEMENTS_MAX {
            (panel * SPLIT_PANELS).max(k.div_ceil(1 << 16))
        } else {
            k
        },
    )?;

    // A block, its two panels and faer's copies of those take about half of a thread's share.
    let room = (plan.share() / 2) as usize / size;
    let side = ((room + 4 * panel * panel).isqrt() - 2 * panel).clamp(1, BLOCK_SIDE_MAX);
    let blocks =
        (2 * plan.threads()).div_ceil(parts.count()).min(1 + total.saturating_mul(k) / (1 << 22));
    let elements = (side * side).min(total.div_ceil(blocks));
    let columns = b.0.layout.0[batch + 1]
        .fixed
        .clone()
        .unwrap_or_else(|| Cuts::within(n, side.min((elements / m).max(2 * elements.isqrt()))));
    let rows_max = (room / (columns.longest() + 2 * panel)).min(if thin {
        (2 * PANEL_ELEMENTS_MIN / panel.max(n)).max(4 * n)
    } else {
        (side * PANEL_LEN / panel).max(side)
    });
    let rows = a.0.layout.0[batch].fixed.clone().unwrap_or_else(|| {
        Cuts::within(m, rows_max.min(elements.div_ceil(columns.longest().max(1))))
    });
    let mut spare = (lower::chunk_bytes(plan)
        / size
        / ((rows.longest() + panel) * (columns.longest() + panel) - panel * panel))
        .min(total.div_ceil(blocks) / (m * n));
    let mut cuts = vec![columns, rows];
    for &len in shape[..batch].iter().rev() {
        cuts.push(Cuts::within(len, spare));
        spare /= len;
    }
    let grid = Grid(
        [Cuts::regular(parts.count(), 1)?].into_iter().chain(cuts.into_iter().rev()).collect(),
    );

    let (mut stage, mut packed) = (Blockwise::new(&grid), 0);
    for (operand, shared) in [(a, batch + 1), (b, batch)] {
        let reach = |(axis, &len): (usize, &usize)| match len {
            _ if axis == shared => Reach::along(0, &parts),
            1 if shape[axis] != 1 => Reach::whole(1),
            _ => Reach::along(1 + axis, &grid.0[1 + axis]),
        };
        let reach: Vec<Reach> = operand.shape().iter().enumerate().map(reach).collect();
        let mut panels = Grid(reach.iter().map(|reach| reach.cuts.clone()).collect());
        let times = grid.count() / panels.count();
        panels.0[shared] = Cuts::regular(k, panel.max(k.div_ceil(Cuts::CHUNKS_MAX)))?;
        if times > 1 {
            lower::settle(plan, operand)?;
        }
        let supplied = lower::supplied(plan, operand, &panels, &[], times)?;
        stage = stage.input_as_it_is(plan, &supplied, reach, Some(panels.most_elements()))?;
        packed += panels.most_elements();
    }
    let port = stage.add(
        plan,
        "matmul",
        Product { dtype, panel },
        (grid.most_elements() + packed) * size,
    )?;
    let sums = Array::sent(port, grid.clone(), dtype);
    match parts.count() {
        1 => Ok(Array::sent(port, Grid(grid.0[1..].into()), dtype)),
        // Products of integers wrap, and so must the sum of the parts.
        _ if dtype == DType::I64 => {
            ((&sums >> 32)?.sum(0)? << 32)? + (&sums & 0xffff_ffff_i64)?.sum(0)
        }
        _ => sums.rechunk(grid)?.sum(0),
    }
}

impl Array {
    /// NumPy's `a @ b`: the product of the matrices in the last two axes, broadcast along the others.
    /// A vector is a row on the left and a column on the right. Integers wrap.
    ///
    /// # Errors
    /// If the shapes do not fit.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        let misfit = || {
            Error::invalid(format_args!(
                "shapes {:?} and {:?} cannot be multiplied as matrices",
                self.shape(),
                other.shape()
            ))
        };
        match (self.ndim(), other.ndim()) {
            (0, _) | (_, 0) => return Err(misfit()),
            (_, 1) => {
                return self.matmul(&other.expand_dims(1)?).map_err(|_| misfit())?.squeeze(-1);
            }
            (1, _) => return self.expand_dims(0)?.matmul(other).map_err(|_| misfit())?.squeeze(-2),
            _ => {}
        }
        let ((a_batch, &[m, k]), (b_batch, &[rows, n])) = (
            self.shape().split_last_chunk().ok_or_else(misfit)?,
            other.shape().split_last_chunk().ok_or_else(misfit)?,
        );
        let mut shape =
            broadcast_shape(&[a_batch, b_batch]).ok().filter(|_| k == rows).ok_or_else(misfit)?;
        shape.extend([m, n]);
        let dtype = self.dtype().promote(other.dtype());
        if k == 0 || shape.contains(&0) {
            return Self::zeros(shape, dtype);
        }
        let wide = if dtype.real().is_float() { dtype } else { DType::I64 };
        let lifted = |array: &Self| {
            (array.ndim()..shape.len())
                .try_fold(array.astype(wide), |array, _| array.expand_dims(0))
        };
        let inputs = vec![lifted(self)?, lifted(other)?];
        Ok(Self::staged(&shape.clone(), wide, &[], inputs, move |plan, inputs| {
            lower(plan, &inputs[0], &inputs[1], &shape)
        })?
        .astype(dtype))
    }

    /// The sum of products over some axes of each array, paired in order. The result has this array's other
    /// axes, and then the other array's.
    ///
    /// # Errors
    /// If the paired axes differ in number or length.
    pub fn tensordot(
        &self,
        other: &Self,
        axes: impl Into<Axes>,
        other_axes: impl Into<Axes>,
    ) -> Result<Self> {
        let (axes, other_axes) = (axes.into().of(self)?, other_axes.into().of(other)?);
        let free = |array: &Self, axes: &Dims| {
            (0..array.ndim()).filter(|axis| !axes.contains(axis)).collect::<Dims>()
        };
        let a = self.permuted(&[&free(self, &axes)[..], &axes].concat());
        let b = other.permuted(&[&other_axes[..], &free(other, &other_axes)].concat());
        let ((rows, shared), (paired, columns)) =
            (a.shape().split_at(a.ndim() - axes.len()), b.shape().split_at(other_axes.len()));
        if shared != paired {
            return Err(Error::invalid(format_args!(
                "axes of lengths {shared:?} cannot be paired with {paired:?}"
            )));
        }
        let [m, k, n] = [rows, shared, columns].map(|lens| lens.iter().product());
        a.reshaped(&[m, k])?.matmul(&b.reshaped(&[k, n])?)?.reshaped(&[rows, columns].concat())
    }
}
