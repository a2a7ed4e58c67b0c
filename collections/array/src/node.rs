//! The lazy array: a shape, a type, and the operation that would compute it.

use std::fmt;
use std::sync::Arc;

use tidemill_runtime::spill::Bytes;
use tidemill_runtime::{Error, Outputs, Plan, Portable, Result};

use crate::expr::{Concat, Gather, Operation, Reshape, Stored, View};
use crate::layout::{Layout, Wishes};
use crate::lower::{CHUNK_BYTES_MAX, Consumer, Lowered};
use crate::number::Cell;
use crate::region::Dims;
use crate::{DType, Grid, Source};

/// A lazy n-dimensional array. Clones are cheap, and share the work of computing it.
///
/// Building one reads no elements, and a wrong shape or type is an error at once. Operators between
/// two arrays return a `Result` for that reason; those between an array and a number do not.
///
/// ```
/// use tidemill_array::{Array, DType};
/// use tidemill_runtime::Lazy;
///
/// let x = Array::ones([1000, 1000], DType::F32)?;
/// let total = (&x * 2.0 + &x)?.sum(..)?;
/// assert_eq!(total.compute()?.item::<f32>()?, 3e6);
/// # Ok::<(), tidemill_runtime::Error>(())
/// ```
#[derive(Clone)]
pub struct Array(pub(crate) Arc<Node>);

pub(crate) struct Node {
    pub shape: Dims,
    pub dtype: DType,
    pub layout: Layout,
    pub op: Op,
    pub inputs: Vec<Array>,
}

pub(crate) enum Op {
    Fill(Cell),
    /// With the chunks that it decodes whole.
    Source(Portable<dyn Source>, Option<Grid>),
    Persisted(Outputs, Stored),
    Elementwise(Operation),
    View(View),
    Concat(Concat),
    Gather(Gather),
    Reshape(Reshape),
    /// The same elements in other chunks.
    Rechunk,
    /// Takes its input tile by tile, in one scan with the others that do.
    Consume(Arc<dyn Consumer>),
    /// Has stages of its own, or is worked out from other operations once the plan is known.
    Staged(Box<dyn Staged>),
    /// Lowered already. Such an array lives only as long as its plan.
    Lowered(Lowered),
}

/// An operation that is not fused with its inputs.
pub(crate) trait Staged: Send + Sync {
    /// Tells the plan of what it reads from other collections.
    fn declare(&self, _plan: &mut Plan) {}

    /// Adds its stages, and returns an array that reads them.
    fn lower(&self, plan: &mut Plan, inputs: &[Array]) -> Result<Array>;
}

impl<F: Fn(&mut Plan, &[Array]) -> Result<Array> + Send + Sync> Staged for F {
    fn lower(&self, plan: &mut Plan, inputs: &[Array]) -> Result<Array> {
        self(plan, inputs)
    }
}

impl Op {
    /// The layout that a fused operation inherits from its inputs'.
    pub fn inherit<'a>(&self, ndim: usize, mut inputs: impl Iterator<Item = &'a Layout>) -> Layout {
        match self {
            Self::View(view) => view.layout(ndim, inputs.next().expect("it has an input")),
            Self::Gather(gather) => gather.layout(inputs.next().expect("it has an input")),
            Self::Reshape(reshape) => reshape.layout(inputs.next().expect("it has an input")),
            Self::Concat(concat) => concat.layout(&inputs.collect::<Vec<_>>()),
            _ => inputs.fold(Layout::free(ndim), |all, input| {
                Layout(all.0.iter().zip(&input.0).map(|(a, b)| a.union(b)).collect())
            }),
        }
    }
}

impl Array {
    /// The most axes that an array can have.
    pub const AXES_MAX: usize = 32;

    pub(crate) fn new(
        shape: &[usize],
        dtype: DType,
        layout: Layout,
        op: Op,
        inputs: Vec<Self>,
    ) -> Self {
        Self(Arc::new(Node { shape: shape.into(), dtype, layout, op, inputs }))
    }

    /// An array that is fused with its inputs.
    pub(crate) fn fused(shape: &[usize], dtype: DType, op: Op, inputs: Vec<Self>) -> Self {
        let layout = op.inherit(shape.len(), inputs.iter().map(|input| &input.0.layout));
        Self::new(shape, dtype, layout, op, inputs)
    }

    /// An array that `lower` computes from `inputs`. If all their chunks are explicit then so are its
    /// own, so that results repeat to the bit; they are cut across the `whole` axes only if need be.
    pub(crate) fn staged(
        shape: &[usize],
        dtype: DType,
        whole: &[usize],
        inputs: Vec<Self>,
        lower: impl Fn(&mut Plan, &[Self]) -> Result<Self> + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::check_shape(shape)?;
        let mut layout = Layout::row_major(shape);
        if let Some(elements) = inputs
            .iter()
            .map(|input| input.0.layout.explicit().map(|grid| grid.most_elements()))
            .collect::<Option<Vec<_>>>()
            .and_then(|each| each.into_iter().max())
        {
            let wishes = Wishes {
                elements,
                folded: (0..shape.len()).map(|axis| whole.contains(&axis)).collect(),
                ..Wishes::default()
            };
            layout = layout
                .clone()
                .fixing(layout.grid_with_runs(shape, &wishes, 1).0.into_iter().map(Some));
        }
        Ok(Self::new(shape, dtype, layout, Op::Staged(Box::new(lower)), inputs))
    }

    /// Checks that an array of any type can have this shape.
    pub(crate) fn check_shape(shape: &[usize]) -> Result<()> {
        let bytes =
            shape.iter().try_fold(DType::Complex64.size(), |n, &len| n.checked_mul(len.max(1)));
        if shape.len() > Self::AXES_MAX || bytes.is_none_or(|bytes| bytes > isize::MAX as usize) {
            let (axes, elements) = (Self::AXES_MAX, isize::MAX / 16);
            return Err(Error::invalid(format_args!(
                "shape {shape:?} is too large: an array has at most {axes} axes and {elements} elements"
            )));
        }
        Ok(())
    }

    /// The length along each axis.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// The number of axes.
    pub fn ndim(&self) -> usize {
        self.0.shape.len()
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The number of elements.
    pub fn size(&self) -> usize {
        self.0.shape.iter().product()
    }

    /// The memory that all elements would take.
    pub fn nbytes(&self) -> u64 {
        self.size() as u64 * self.dtype().size() as u64
    }

    /// The chunks. Along an axis that was not [given any](Self::rechunk), these are what a roomy
    /// limit would store the array in; each job chooses its own.
    pub fn chunks(&self) -> Grid {
        match &self.0.op {
            Op::Persisted(_, stored) => {
                self.0.layout.explicit().unwrap_or_else(|| stored.grain().clone())
            }
            _ => {
                let wishes =
                    Wishes { elements: CHUNK_BYTES_MAX / self.dtype().size(), ..Wishes::default() };
                self.0.layout.grid(self.shape(), &wishes)
            }
        }
    }

    /// The position of an axis, which counts from the last if it is negative.
    pub(crate) fn axis(&self, axis: isize) -> Result<usize> {
        position(axis, self.ndim()).ok_or_else(|| {
            Error::invalid(format_args!("an array of shape {:?} has no axis {axis}", self.shape()))
        })
    }

    /// An error if the elements are complex, and so have no order.
    pub(crate) fn require_real(&self, operation: &str) -> Result<()> {
        if self.dtype().is_complex() {
            return Err(Error::invalid(format_args!(
                "`{operation}` is not defined for {}",
                self.dtype()
            )));
        }
        Ok(())
    }

    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.0) as usize
    }
}

/// `index` as a position among `len`, where a negative one counts from the end.
pub(crate) fn position(index: isize, len: usize) -> Option<usize> {
    let position = if index < 0 { len.checked_add_signed(index)? } else { index as usize };
    (position < len).then_some(position)
}

/// Unlinks a long chain one node at a time, instead of by recursion.
impl Drop for Node {
    fn drop(&mut self) {
        let mut orphans = std::mem::take(&mut self.inputs);
        while let Some(array) = orphans.pop() {
            if let Some(mut node) = Arc::into_inner(array.0) {
                orphans.append(&mut node.inputs);
            }
        }
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shape, dtype, bytes) = (self.shape(), self.dtype(), Bytes(self.nbytes()));
        let chosen = self.0.layout.fixed().all(|cuts| cuts.is_some())
            || matches!(self.0.op, Op::Persisted(..));
        write!(
            f,
            "Array({shape:?} of {dtype}, {bytes}, {}{})",
            self.chunks(),
            if chosen { "" } else { ", automatic" }
        )
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
