//! Singular values and least squares, both from the small triangle of a QR.

use faer::MatRef;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tidemill_runtime::{Error, Result};

use super::dense;
use crate::lower::{Block, Blockwise, Body, Reach};
use crate::{Array, Boundary, Cuts, DType, Grid, Random, s};

/// How many more directions than are wanted a randomized SVD samples.
const OVERSAMPLING: usize = 10;

/// A matrix as `u * diag(s) * vt`.
#[derive(Debug, Clone)]
pub struct Svd {
    /// The left singular vectors, as columns.
    pub u: Array,
    /// The singular values, in descending order.
    pub s: Array,
    /// The right singular vectors, as rows.
    pub vt: Array,
}

/// Sends U, the singular values and the transpose of V, one below another.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Decompose;

/// Its input is the triangle of a matrix with its right-hand sides beside it.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Solve {
    unknowns: usize,
    /// Singular values below this share of the greatest count as zero.
    cutoff: f64,
}

impl Body for Decompose {
    fn run(&self, block: &mut Block<'_>) -> Result<()> {
        let (n, square) = (block.boxes[0][0].len, block.read(0)?);
        let (mut out, _scratch) = (
            block.task.buffer("chunk", 8 * (2 * n + 1) * n)?,
            block.task.lease("factoring", dense::svd_bytes(n) as u64)?,
        );
        let (u, s, v) = dense::svd(MatRef::from_row_major_slice(square.typed(), n, n))?;
        let elements = u
            .row_iter()
            .flat_map(|row| row.iter())
            .chain(&s)
            .chain(v.col_iter().flat_map(|column| column.iter()));
        out.typed_mut::<f64>().iter_mut().zip(elements).for_each(|(out, x)| *out = *x);
        block.emit(0, out)
    }
}

impl Body for Solve {
    fn run(&self, block: &mut Block<'_>) -> Result<()> {
        let (side, n, triangle) = (block.boxes[0][0].len, self.unknowns, block.read(0)?);
        let (mut out, _scratch) = (
            block.task.buffer("chunk", 8 * n * (side - n))?,
            block.task.lease("factoring", dense::svd_bytes(n) as u64)?,
        );
        let triangle = MatRef::from_row_major_slice(triangle.typed::<f64>(), side, side);
        let ((u, s, v), solution) = (dense::svd(triangle.get(..n, ..n))?, out.typed_mut::<f64>());
        solution.fill(0.0);
        for (at, value) in s.iter().enumerate().filter(|(_, value)| **value > self.cutoff * s[0]) {
            for column in 0..side - n {
                let weight =
                    (0..n).map(|row| u[(row, at)] * triangle[(row, n + column)]).sum::<f64>()
                        / value;
                (0..n).for_each(|row| solution[row * (side - n) + column] += weight * v[(row, at)]);
            }
        }
        block.emit(0, out)
    }
}

/// What one task makes of a whole square matrix.
fn of_square<B: Body + Copy + Serialize + DeserializeOwned + 'static>(
    square: Array,
    name: &'static str,
    shape: [usize; 2],
    body: B,
) -> Result<Array> {
    Array::staged(&shape, DType::F64, &[], vec![square], move |plan, inputs| {
        let (side, grid) = (inputs[0].shape()[0], Grid(shape.map(Cuts::whole).into()));
        let stage = Blockwise::new(&grid).input(plan, &inputs[0], vec![Reach::whole(side); 2])?;
        Ok(Array::sent(
            stage.add(plan, name, body, dense::svd_bytes(side) + 8 * shape[0] * shape[1])?,
            grid,
            DType::F64,
        ))
    })
}

impl Svd {
    fn astype(self, dtype: DType) -> Self {
        Self { u: self.u.astype(dtype), s: self.s.astype(dtype), vt: self.vt.astype(dtype) }
    }
}

impl Array {
    /// The thin singular value decomposition of a matrix that is short along one axis, as for [`qr`](Self::qr).
    ///
    /// # Errors
    /// Unless it is a real matrix.
    pub fn svd(&self) -> Result<Svd> {
        let [m, n] = self.matrix("svd")?;
        if m < n {
            return self.t().svd().map(|Svd { u, s, vt }| Svd { u: vt.t(), s, vt: u.t() });
        }
        let (q, r) = self.astype(DType::F64).qr()?;
        let all = of_square(r, "svd", [2 * n + 1, n], Decompose)?;
        Ok(Svd {
            u: q.matmul(&all.slice(s![..n])?)?,
            s: all.slice(s![n])?,
            vt: all.slice(s![n + 1..])?,
        }
        .astype(self.factor_type()))
    }

    /// An estimate of the `k` greatest singular values and their vectors, for a matrix of any shape. It is read
    /// twice, and twice more for each of the `iterations`, which sharpen the estimate; 2 is usual.
    ///
    /// # Errors
    /// Unless it is a real matrix, and `k` is from 1 to its shorter side.
    pub fn randomized_svd(&self, k: usize, iterations: usize, seed: u64) -> Result<Svd> {
        let ([m, n], matrix) = (self.matrix("randomized_svd")?, self.astype(DType::F64));
        if !(1..=m.min(n)).contains(&k) {
            return Err(Error::invalid(format_args!(
                "shape {:?} does not have {k} singular values",
                self.shape()
            )));
        }
        let mut basis = matrix
            .matmul(&Random::new(seed).normal([n, (k + OVERSAMPLING).min(m).min(n)])?)?
            .qr()?
            .0;
        for _ in 0..iterations {
            basis = matrix.matmul(&basis.t().matmul(&matrix)?.t().qr()?.0)?.qr()?.0;
        }
        let small = basis.t().matmul(&matrix)?.svd()?;
        Ok(Svd {
            u: basis.matmul(&small.u.slice(s![.., ..k])?)?,
            s: small.s.slice(s![..k])?,
            vt: small.vt.slice(s![..k])?,
        }
        .astype(self.factor_type()))
    }

    /// The `x` for which this matrix times `x` is nearest to `b`, which is a vector or has a column for each
    /// problem. If several are, it is the shortest. It takes one pass, with the limits of [`qr`](Self::qr).
    ///
    /// # Errors
    /// Unless both are real, and have as many rows.
    pub fn lstsq(&self, b: &Self) -> Result<Self> {
        if b.ndim() == 1 {
            return self.lstsq(&b.expand_dims(1)?)?.squeeze(1);
        }
        let ([m, n], [rows, problems]) = (self.matrix("lstsq")?, b.matrix("lstsq")?);
        if m != rows {
            return Err(Error::invalid(format_args!(
                "a matrix of {m} rows cannot be fitted to {rows}"
            )));
        }
        let both = Self::concatenate([self.astype(DType::F64), b.astype(DType::F64)], 1)?;
        let (_, triangle) = both
            .pad_axis(0, (0, (n + problems).saturating_sub(m)), Boundary::Constant(0.0))?
            .qr()?;
        let cutoff = (f64::EPSILON * m.max(n) as f64).max(if self.dtype() == DType::F32 {
            f32::EPSILON.into()
        } else {
            0.0
        });
        Ok(of_square(triangle, "lstsq", [n, problems], Solve { unknowns: n, cutoff })?
            .astype(self.factor_type().promote(b.factor_type())))
    }
}
