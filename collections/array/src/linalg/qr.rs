//! QR of a tall matrix. Each block of rows is factored, and then the stack of their triangles, until one is
//! left. Q is made in a second pass that factors the blocks again, so nothing the size of the matrix is kept.

use faer::{Mat, MatMut, MatRef};
use serde::{Deserialize, Serialize};
use tidemill_runtime::{Error, Plan, Result};

use super::dense::Qr;
use crate::lower::{self, Block, Blockwise, Body, Reach};
use crate::{Array, Cuts, DType, Grid};

/// Blocks stay in the cache. They never depend on the limit, so neither does rounding.
const BLOCK_ELEMENTS: usize = 64 << 10;
/// faer takes a column for dependent by a threshold that grows with the rows.
const BLOCK_ROWS_MAX: usize = 4 << 10;

/// Its input is the block, transposed.
#[derive(Serialize, Deserialize)]
struct Triangle;

/// Its inputs are the block, transposed, and unless that is the whole matrix, its part of the next level's Q.
#[derive(Serialize, Deserialize)]
struct Basis;

impl Body for Triangle {
    fn run(&self, block: &mut Block<'_>) -> Result<()> {
        let (n, m, mut elements) = (block.boxes[0][0].len, block.boxes[0][1].len, block.read(0)?);
        let (mut out, _scratch) = (
            block.task.buffer("chunk", 8 * n * n)?,
            block.task.lease("factoring", 8 * (m * n) as u64)?,
        );
        let qr = Qr::new(MatMut::from_column_major_slice_mut(elements.typed_mut(), m, n))?;
        out.typed_mut::<f64>()
            .iter_mut()
            .enumerate()
            .for_each(|(at, out)| *out = qr.r(at / n, at % n));
        block.emit(0, out)
    }
}

impl Body for Basis {
    fn run(&self, block: &mut Block<'_>) -> Result<()> {
        let (n, m, mut elements) = (block.boxes[0][0].len, block.boxes[0][1].len, block.read(0)?);
        let (mut out, _scratch) = (
            block.task.buffer("chunk", 8 * m * n)?,
            block.task.lease("factoring", 8 * ((m + n) * n) as u64)?,
        );
        let square = match block.boxes.len() {
            1 => Mat::identity(n, n),
            _ => MatRef::from_row_major_slice(block.read(1)?.typed::<f64>(), n, n).to_owned(),
        };
        let qr = Qr::new(MatMut::from_column_major_slice_mut(elements.typed_mut(), m, n))?;
        qr.q_times(square.as_ref(), MatMut::from_column_major_slice_mut(out.typed_mut(), m, n));
        block.emit(0, out)
    }
}

/// The blocks of a matrix, as a stage that reads each transposed; the cuts of its rows; and a block's bytes.
fn blocks(plan: &mut Plan, matrix: &Array) -> Result<(Blockwise, Cuts, usize)> {
    let (m, n) = (matrix.shape()[0], matrix.shape()[1]);
    let rows = Cuts::even(m, (m / (BLOCK_ELEMENTS / n).min(BLOCK_ROWS_MAX).max(4 * n)).max(1));
    let grid = Grid(vec![rows.clone(), Cuts::whole(n)]);
    let supplied = lower::supplied(plan, matrix, &grid, &[], 1)?.t();
    let stage = Blockwise::new(&grid).input_as_it_is(
        plan,
        &supplied,
        vec![Reach::whole(n), Reach::along(0, &rows)],
        None,
    )?;
    Ok((stage, rows, 8 * grid.most_elements()))
}

/// The blocks' triangles, one below another.
fn stack(plan: &mut Plan, matrix: &Array) -> Result<Array> {
    lower::derived(plan, matrix, "triangles", |plan| {
        let ((stage, rows, bytes), n) = (blocks(plan, matrix)?, matrix.shape()[1]);
        let grid = Grid(vec![Cuts::regular(rows.count() * n, n)?, Cuts::whole(n)]);
        Ok(Array::sent(stage.add(plan, "qr", Triangle, bytes + 8 * n * n)?, grid, DType::F64))
    })
}

fn r(plan: &mut Plan, matrix: &Array) -> Result<Array> {
    let stack = stack(plan, matrix)?;
    if stack.shape()[0] == stack.shape()[1] { Ok(stack) } else { r(plan, &stack) }
}

fn q(plan: &mut Plan, matrix: &Array) -> Result<Array> {
    let ((mut stage, rows, bytes), n) = (blocks(plan, matrix)?, matrix.shape()[1]);
    if rows.count() > 1 {
        let stack = stack(plan, matrix)?;
        let next = q(plan, &stack)?;
        stage = stage.input_as_it_is(
            plan,
            &next,
            vec![Reach::along(0, &Cuts::regular(rows.count() * n, n)?), Reach::whole(n)],
            None,
        )?;
    }
    let port = stage.add(plan, "basis of qr", Basis, 2 * bytes + 8 * n * n)?;
    Ok(Array::sent(port, Grid(vec![Cuts::whole(n), rows]), DType::F64).t())
}

impl Array {
    /// The rows and columns of a real matrix that is not empty.
    pub(super) fn matrix(&self, operation: &str) -> Result<[usize; 2]> {
        self.require_real(operation)?;
        match *self.shape() {
            [m, n] if m > 0 && n > 0 => Ok([m, n]),
            _ => Err(Error::invalid(format_args!(
                "`{operation}` needs a matrix with elements, not shape {:?}",
                self.shape()
            ))),
        }
    }

    /// The type of factors, which are worked out in `f64`.
    pub(super) fn factor_type(&self) -> DType {
        self.dtype().float_result()
    }

    /// Q, whose columns are orthonormal, and R, which is square and upper triangular with no negative on its
    /// diagonal. Their product is this matrix. It may have any number of rows, but a few times the square of
    /// its columns must fit in memory. The job fails if an element is not finite.
    ///
    /// # Errors
    /// Unless it is a real matrix with at least as many rows as columns.
    pub fn qr(&self) -> Result<(Self, Self)> {
        let ([m, n], matrix) = (self.matrix("qr")?, self.astype(DType::F64));
        if m < n {
            return Err(Error::invalid(format_args!(
                "`qr` needs a tall matrix, not shape {:?}",
                self.shape()
            )));
        }
        let r = Self::staged(&[n, n], DType::F64, &[1], vec![matrix.clone()], |plan, inputs| {
            r(plan, &inputs[0])
        })?;
        let q = Self::staged(&[m, n], DType::F64, &[1], vec![matrix], |plan, inputs| {
            lower::settle(plan, &inputs[0])?;
            q(plan, &inputs[0])
        })?;
        Ok((q.astype(self.factor_type()), r.astype(self.factor_type())))
    }
}
