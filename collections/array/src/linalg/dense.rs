//! Factors one matrix that is in memory, with faer.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::householder::{
    apply_block_householder_sequence_on_the_left_in_place_scratch as apply_scratch,
    apply_block_householder_sequence_on_the_left_in_place_with_conj as apply,
};
use faer::linalg::qr::no_pivoting::factor::{
    qr_in_place, qr_in_place_scratch, recommended_block_size,
};
use faer::linalg::svd::{ComputeSvdVectors, svd as decompose, svd_scratch};
use faer::{Conj, Mat, MatMut, MatRef, Par, diag::Diag};
use tidemill_runtime::{Error, Result};

/// A tall matrix as Householder reflections and a triangle. The triangle's diagonal is made positive, so
/// that the factors do not depend on how a larger matrix was cut into blocks.
pub(super) struct Qr<'a> {
    packed: MatMut<'a, f64>,
    coefficients: Mat<f64>,
}

impl<'a> Qr<'a> {
    pub fn new(mut packed: MatMut<'a, f64>) -> Result<Self> {
        let (m, n) = packed.shape();
        if !packed.is_all_finite() {
            return Err(Error::invalid(
                "a matrix with NaN or infinite elements cannot be factored",
            ));
        }
        let mut coefficients = Mat::zeros(recommended_block_size::<f64>(m, n), n);
        let mut scratch = MemBuffer::new(qr_in_place_scratch::<f64>(
            m,
            n,
            coefficients.nrows(),
            Par::Seq,
            Default::default(),
        ));
        qr_in_place(
            packed.as_mut(),
            coefficients.as_mut(),
            Par::Seq,
            MemStack::new(&mut scratch),
            Default::default(),
        );
        Ok(Self { packed, coefficients })
    }

    fn sign(&self, row: usize) -> f64 {
        if self.packed[(row, row)] < 0.0 { -1.0 } else { 1.0 }
    }

    pub fn r(&self, row: usize, column: usize) -> f64 {
        if row > column { 0.0 } else { self.sign(row) * self.packed[(row, column)] }
    }

    /// Sets `out` to Q times a square matrix.
    pub fn q_times(&self, square: MatRef<'_, f64>, mut out: MatMut<'_, f64>) {
        let (m, n) = self.packed.shape();
        out.fill(0.0);
        (0..n).for_each(|column| {
            (0..n).for_each(|row| out[(row, column)] = self.sign(row) * square[(row, column)])
        });
        let mut scratch = MemBuffer::new(apply_scratch::<f64>(m, self.coefficients.nrows(), n));
        apply(
            self.packed.as_ref(),
            self.coefficients.as_ref(),
            Conj::No,
            out,
            Par::Seq,
            MemStack::new(&mut scratch),
        );
    }
}

/// What [`svd`] allocates for a square matrix of this side.
pub(super) fn svd_bytes(side: usize) -> usize {
    let thin = ComputeSvdVectors::Thin;
    svd_scratch::<f64>(side, side, thin, thin, Par::Seq, Default::default()).size_bytes()
        + 4 * 8 * side * side
}

/// U, the singular values in descending order, and V, of a square matrix. The largest element of each column
/// of V is positive.
pub(super) fn svd(square: MatRef<'_, f64>) -> Result<(Mat<f64>, Vec<f64>, Mat<f64>)> {
    let (n, thin) = (square.nrows(), ComputeSvdVectors::Thin);
    let (mut u, mut s, mut v) = (Mat::<f64>::zeros(n, n), Diag::zeros(n), Mat::<f64>::zeros(n, n));
    let mut scratch =
        MemBuffer::new(svd_scratch::<f64>(n, n, thin, thin, Par::Seq, Default::default()));
    decompose(
        square,
        s.as_mut(),
        Some(u.as_mut()),
        Some(v.as_mut()),
        Par::Seq,
        MemStack::new(&mut scratch),
        Default::default(),
    )
    .map_err(|_| Error::invalid("the singular values did not converge"))?;
    for (u, v) in u.col_iter_mut().zip(v.col_iter_mut()) {
        if v.as_ref()
            .iter()
            .max_by(|a, b| a.abs().total_cmp(&b.abs()))
            .is_some_and(|&largest| largest < 0.0)
        {
            u.iter_mut().chain(v.iter_mut()).for_each(|x| *x = -*x);
        }
    }
    Ok((u, s.column_vector().iter().copied().collect(), v))
}
