//! Arrays whose length depends on the data.

use std::fmt;
use std::sync::Arc;

use tidemill_runtime::spill::Bytes;
use tidemill_runtime::{Error, Finish, Lazy, Outputs, Plan, Port, Result};

use crate::expr::Stored;
use crate::layout::Layout;
use crate::lower;
use crate::node::Op;
use crate::region::Dims;
use crate::{Array, Cuts, DType, Grid, Reduction, Statistic, Values};

/// A lazy array whose first axis has a length that only a job can tell, as a [mask](Array::mask) and
/// [`unique`](Array::unique) give. Compute it, [reduce](Self::reduce) it as it streams by, or
/// [persist](Self::persist) it to get an [`Array`].
#[derive(Clone)]
pub struct Ragged {
    dtype: DType,
    /// The shape after the first axis.
    row: Dims,
    /// Stands for the stage whose tasks each send some rows.
    chunks: Array,
}

/// The lazy value whose output is a [`Ragged`] array, persisted, with its length known.
#[derive(Debug, Clone)]
pub struct Measured(Ragged);

impl Ragged {
    pub(crate) fn new(
        dtype: DType,
        row: &[usize],
        inputs: Vec<Array>,
        lower: impl Fn(&mut Plan, &[Array]) -> Result<Port> + Send + Sync + 'static,
    ) -> Self {
        let lower = move |plan: &mut Plan, inputs: &[Array]| {
            Ok(Array::sent(lower(plan, inputs)?, Grid(Vec::new()), dtype))
        };
        Self {
            dtype,
            row: row.into(),
            chunks: Array::new(&[], dtype, Layout::free(0), Op::Staged(Box::new(lower)), inputs),
        }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Reduces all the elements to one, without holding them.
    ///
    /// # Errors
    /// If they are complex. The job fails if an extreme is asked of no elements.
    pub fn reduce(&self, reduction: impl Into<Reduction>) -> Result<Array> {
        crate::reduce::ragged::reduce(&self.chunks, reduction.into())
    }

    /// Computes the chunks and keeps them, spilled if need be, on the current runtime.
    ///
    /// # Errors
    /// As for [`Lazy::compute`].
    pub fn persist(&self) -> Result<Array> {
        self.persisted().compute()
    }

    /// The lazy form of [`persist`](Self::persist).
    pub fn persisted(&self) -> Measured {
        Measured(self.clone())
    }

    fn grid(&self, outputs: &Outputs) -> Grid {
        let row_bytes = self.row.iter().product::<usize>() * self.dtype.size();
        let rows = Cuts::from_lens(
            outputs
                .chunks()
                .iter()
                .map(|chunk| chunk.raw_len().expect("chunks are bytes") / row_bytes),
        );
        Grid([rows].into_iter().chain(self.row.iter().map(|&len| Cuts::whole(len))).collect())
    }
}

macro_rules! reductions {
    ($($name:ident $statistic:ident $({ $ddof:ident })?;)+) => { impl Ragged {$(
        #[doc = concat!("[Reduces](Self::reduce) the elements to their [`", stringify!($statistic), "`](Statistic::", stringify!($statistic), ").")]
        ///
        /// # Errors
        /// As for [`reduce`](Self::reduce).
        pub fn $name(&self $(, $ddof: usize)?) -> Result<Array> { self.reduce(Statistic::$statistic $({ $ddof })?) }
    )+} };
}

reductions! {
    sum Sum; mean Mean; var Var { ddof }; std Std { ddof }; min Min; max Max; count Count;
}

impl Lazy for Ragged {
    type Output = Values;

    fn declare(&self, plan: &mut Plan) {
        lower::declare(plan, &self.chunks);
    }

    fn lower(&self, plan: &mut Plan) -> Result<Finish<Values>> {
        let port = lower::stored(plan, &self.chunks)?.port;
        let (output, this) = (plan.keep(port), self.clone());
        Ok(Arc::new(move |results| {
            let outputs = results.take(output);
            let shape = this.grid(&outputs).shape();
            let bytes = (shape.iter().product::<usize>() * this.dtype.size()) as u64;
            let lease = results.lease(bytes).map_err(|error: Error| {
                error.context(format_args!("the result has {}; reduce or persist it", Bytes(bytes)))
            })?;
            let mut values = Values::zeros(this.dtype, &shape);
            outputs.into_chunks().into_iter().try_fold(0, |at, chunk| {
                Ok::<_, Error>(values.write(at, results.pin(&chunk)?.bytes()))
            })?;
            results.hand_over(lease);
            Ok(values)
        }))
    }
}

impl Lazy for Measured {
    type Output = Array;

    fn declare(&self, plan: &mut Plan) {
        self.0.declare(plan);
    }

    fn lower(&self, plan: &mut Plan) -> Result<Finish<Array>> {
        let port = lower::stored(plan, &self.0.chunks)?.port;
        let (output, this) = (plan.keep(port), self.0.clone());
        Ok(Arc::new(move |results| {
            let outputs = results.take(output);
            let grid = this.grid(&outputs);
            let shape = grid.shape();
            Ok(Array::new(
                &shape,
                this.dtype,
                Layout::row_major(&shape),
                Op::Persisted(outputs, Stored::new(port, grid)),
                Vec::new(),
            ))
        }))
    }
}

impl fmt::Display for Ragged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Ragged([?{}] of {})",
            self.row.iter().map(|len| format!(", {len}")).collect::<String>(),
            self.dtype
        )
    }
}

impl fmt::Debug for Ragged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
