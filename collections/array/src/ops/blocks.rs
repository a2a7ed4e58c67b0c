//! Users' functions of whole blocks and of whole lanes.

use ndarray::{ArrayView, Dimension, IxDyn};
use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::Buffer;
use tidemill_runtime::{Demand, Error, Plan, Portable, Result, Task};

use super::closure::Typed;
use crate::copy::{Strided, copy};
use crate::layout::Layout;
use crate::lower::{self, Block, Blockwise, Body, HALOS_IN_A_BOX, Lanes, Reach, along_lanes};
use crate::node::Op;
use crate::region::{Dims, Region, Span, lens, volume};
use crate::{Array, Boundary, Chunks, Cuts, DType, Element, Grid};

const SLAB_BYTES: usize = 256 << 10;

#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
struct Blocks<F, S> {
    function: Typed<F, S>,
    overlap: Option<Overlap>,
}

#[derive(Serialize, Deserialize)]
struct Overlap {
    depth: Dims,
    /// Whether the input is padded, which puts its positions ahead of the result's by the depth.
    pads: bool,
    /// Whether the first axis is cut as the job sees fit.
    automatic: bool,
}

fn view<'a, T: Element, D: Dimension>(bytes: &'a [u8], region: &[Span]) -> ArrayView<'a, T, D> {
    let view = ArrayView::from_shape(IxDyn(&lens(region)), T::view(bytes))
        .and_then(ArrayView::into_dimensionality);
    view.expect("the number of axes was checked")
}

impl Overlap {
    /// Thin parts of a task's chunk, each with its box of the input. Those stay in the cache.
    fn slabs(&self, block: &Block<'_>, size: usize) -> Vec<(Region, Region)> {
        let (chunk, given) = (&block.region, &block.boxes[0]);
        let Some(&depth) = self.depth.first().filter(|_| self.automatic && block.is_divisible(0))
        else {
            return vec![(chunk.clone(), given.clone())];
        };
        let cuts = Cuts::within(
            chunk[0].len,
            (SLAB_BYTES / size / volume(&given[1..])).max(HALOS_IN_A_BOX * depth),
        );
        let slab = |range: std::ops::Range<usize>| {
            let (mut part, mut read, ahead) =
                (chunk.clone(), given.clone(), if self.pads { depth } else { 0 });
            part[0] = (chunk[0].start + range.start..chunk[0].start + range.end).into();
            read[0] = ((part[0].start + ahead).saturating_sub(depth)
                ..given[0].end().min(part[0].end() + ahead + depth))
                .into();
            (part, read)
        };
        (0..cuts.count()).map(|at| slab(cuts.range(at))).collect()
    }

    /// Where `part` of the result is in a block that was not trimmed.
    fn trim(&self, part: &[Span], read: &[Span], size: usize) -> Strided {
        let ahead = |(span, &depth): (&Span, &usize)| Span {
            start: span.start + if self.pads { depth } else { 0 },
            ..*span
        };
        Strided::within(read, &part.iter().zip(&self.depth).map(ahead).collect::<Region>(), size)
    }
}

impl<T: Element, U: Element, D: Dimension, F> Body for Blocks<F, (T, D, U)>
where
    F: Fn(&[usize], &[ArrayView<'_, T, D>]) -> ndarray::Array<U, D> + Send + Sync,
{
    fn run(&self, block: &mut Block<'_>) -> Result<()> {
        // Memory is leased first, so that the function is not run again for lack of it.
        let (task, size) = (block.task, size_of::<U>());
        let mut chunk = task.buffer("chunk", volume(&block.region) * size)?;
        if chunk.is_empty() {
            return block.emit(0, chunk);
        }
        let slabs = match &self.overlap {
            Some(overlap) => overlap.slabs(block, size_of::<T>()),
            None => vec![(block.region.clone(), block.boxes[0].clone())],
        };
        let bytes = slabs.iter().map(|(_, read)| volume(read) * size_of::<T>()).max().unwrap_or(0);
        let mut inputs =
            block.boxes.iter().map(|_| task.buffer("block", bytes)).collect::<Result<Vec<_>>>()?;
        for (part, read) in slabs {
            inputs
                .iter_mut()
                .enumerate()
                .try_for_each(|(input, out)| block.read_part(input, &read, out))?;
            let views: Vec<_> = inputs
                .iter()
                .map(|bytes| view(&bytes[..volume(&read) * size_of::<T>()], &read))
                .collect();
            let (result, shape) = (
                (self.function.0)(&read.iter().map(|span| span.start).collect::<Dims>(), &views),
                lens(&part),
            );
            let from = match &self.overlap {
                _ if result.shape() == &shape[..] => Strided::dense(&shape, size),
                Some(overlap) if result.shape() == &lens(&read)[..] => {
                    overlap.trim(&part, &read, size)
                }
                _ => {
                    return Err(Error::invalid(format_args!(
                        "the function returned shape {:?} for a chunk of {shape:?}",
                        result.shape()
                    )));
                }
            };
            let result = result.as_standard_layout();
            let bytes = bytemuck::cast_slice(result.as_slice().expect("it is row-major"));
            copy(
                &shape,
                size,
                bytes,
                &from,
                &mut chunk,
                &Strided::within(&block.region, &part, size),
            );
        }
        block.emit(0, chunk)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
struct EachLane<F, S> {
    function: std::sync::Arc<Typed<F, S>>,
    lens: [usize; 2],
}

impl<T: Element, U: Element, F: Fn(&[&[T]], &mut [U]) + Send + Sync + 'static> Lanes
    for EachLane<F, (T, U)>
{
    fn name(&self) -> String {
        "apply_along_axis".into()
    }

    fn output(&self) -> (DType, usize) {
        (U::DTYPE, self.lens[1])
    }

    fn demand(&self) -> Demand {
        Demand { unmetered: Some(self.function.0.id()), ..Demand::default() }
    }

    fn run(&self, task: &Task, inputs: Vec<Buffer>, count: usize) -> Result<Buffer> {
        let [given, made] = self.lens;
        let mut out = task.buffer("chunk", count * made * size_of::<U>())?;
        out.fill(0);
        let (inputs, slots): (Dims<&[T]>, _) =
            (inputs.iter().map(|input| T::view(input)).collect(), U::slots(&mut out));
        for lane in 0..count {
            if lane % (1 + 4096 / given.max(1)) == 0 {
                task.yield_now()?;
            }
            let lanes: Dims<&[T]> =
                inputs.iter().map(|input| &input[lane * given..][..given]).collect();
            (self.function.0)(&lanes, &mut slots[lane * made..][..made]);
        }
        Ok(out)
    }
}

/// The arrays in the type that a function takes, which must have one shape and its number of axes.
fn conformed<T: Element, D: Dimension>(arrays: &[&Array]) -> Result<Vec<Array>> {
    let shape =
        arrays.first().ok_or_else(|| Error::invalid("the function is given no arrays"))?.shape();
    if let Some(other) = arrays.iter().find(|other| other.shape() != shape) {
        return Err(Error::invalid(format_args!(
            "shapes {shape:?} and {:?} differ; broadcast them first",
            other.shape()
        )));
    }
    match D::NDIM {
        Some(ndim) if ndim != shape.len() => {
            Err(Error::invalid(format_args!("the function takes {ndim} axes, not shape {shape:?}")))
        }
        _ => Ok(arrays.iter().map(|array| array.astype(T::DTYPE)).collect()),
    }
}

/// A function of blocks with its types erased.
struct Call {
    body: Portable<dyn Body>,
    id: u64,
    dtype: DType,
}

impl Call {
    #[track_caller]
    fn new<T: Element, U: Element, D: Dimension + 'static>(
        function: impl Fn(&[usize], &[ArrayView<'_, T, D>]) -> ndarray::Array<U, D>
        + Send
        + Sync
        + 'static,
        overlap: Option<Overlap>,
    ) -> Self {
        let function = Typed::<_, (T, D, U)>::new(function);
        Self {
            id: function.0.id(),
            body: Portable::new(Blocks { function, overlap }),
            dtype: U::DTYPE,
        }
    }

    fn lower(
        &self,
        plan: &mut Plan,
        name: &str,
        inputs: &[Array],
        reach: &[Reach],
        grid: Grid,
    ) -> Result<Array> {
        let blocks = inputs.iter().try_fold(Blockwise::new(&grid), |blocks, input| {
            blocks.input(plan, input, reach.into())
        })?;
        // Its own result is copied into the chunk.
        let bytes = 2 * Buffer::footprint(grid.most_elements() * self.dtype.size());
        let stage = blocks.erased(
            plan,
            name,
            self.body.clone(),
            Demand { bytes, unmetered: Some(self.id), ..Demand::default() },
        )?;
        Ok(Array::sent(plan.add(stage)?, grid, self.dtype))
    }

    fn on_chunks(self, inputs: Vec<Array>, made: Grid) -> Result<Array> {
        let (reach, shape, dtype) = (Reach::same(&inputs[0].chunks()), made.shape(), self.dtype);
        Array::check_shape(&shape)?;
        let layout = Layout::row_major(&shape).fixing(made.0.iter().cloned().map(Some));
        let lower = move |plan: &mut Plan, inputs: &[Array]| {
            self.lower(plan, "map_blocks", inputs, &reach, made.clone())
        };
        Ok(Array::new(&shape, dtype, layout, Op::Staged(Box::new(lower)), inputs))
    }
}

impl Array {
    /// Applies a function to each of the array's [chunks](Self::chunks) that is not empty. It returns a
    /// block of the same shape. Elements are first [converted](Self::astype) to the function's type.
    ///
    /// # Errors
    /// If the function takes another number of axes.
    #[track_caller]
    pub fn map_blocks<T: Element, U: Element, D: Dimension + 'static>(
        &self,
        function: impl Fn(ArrayView<'_, T, D>) -> ndarray::Array<U, D> + Send + Sync + 'static,
    ) -> Result<Self> {
        let inputs = conformed::<T, D>(&[&self.rechunk(self.chunks())?])?;
        Call::new(move |_, blocks| function(blocks[0].view()), None)
            .on_chunks(inputs, self.chunks())
    }

    /// The general form of [`map_blocks`](Self::map_blocks). The function gets the index at which a chunk
    /// of the first array starts, and that box of each array. `lens` says what it returns along each axis:
    /// [`Auto`](crate::Chunk::Auto) for the length that it was given, one length for every block, or a list.
    ///
    /// # Errors
    /// If the arrays' shapes differ, or `lens` does not fit the chunks.
    #[track_caller]
    pub fn map_blocks_of<T: Element, U: Element, D: Dimension + 'static>(
        arrays: &[&Self],
        lens: impl Into<Chunks>,
        function: impl Fn(&[usize], &[ArrayView<'_, T, D>]) -> ndarray::Array<U, D>
        + Send
        + Sync
        + 'static,
    ) -> Result<Self> {
        let mut inputs = conformed::<T, D>(arrays)?;
        let given = arrays[0].chunks();
        inputs[0] = inputs[0].rechunk(given.clone())?;
        Call::new(function, None).on_chunks(inputs, lens.into().of_blocks(&given)?)
    }

    /// Applies a stencil. The function gets blocks with `depth` more positions on both sides of each axis,
    /// which may reach across several chunks. It returns a block of that shape, which is then trimmed, or one
    /// that is trimmed already. With [`Boundary::None`], blocks at the array's edges get nothing there.
    ///
    /// ```
    /// use tidemill_array::ndarray::{ArrayView1, s};
    /// use tidemill_array::{Array, Boundary};
    /// use tidemill_runtime::Lazy;
    ///
    /// let x = Array::arange(1, 6, 1)?.rechunk(2)?;
    /// let sums = x.map_overlap([1], Boundary::Wrap, |x: ArrayView1<i32>| &x.slice(s![..-2]) + &x.slice(s![2..]))?;
    /// assert_eq!(sums.compute()?, vec![7, 4, 6, 8, 5].into());
    /// # Ok::<(), tidemill_runtime::Error>(())
    /// ```
    ///
    /// # Errors
    /// Unless there is a depth for each axis, and as for [`pad`](Self::pad).
    #[track_caller]
    pub fn map_overlap<T: Element, U: Element, D: Dimension + 'static>(
        &self,
        depth: impl AsRef<[usize]>,
        boundary: Boundary,
        function: impl Fn(ArrayView<'_, T, D>) -> ndarray::Array<U, D> + Send + Sync + 'static,
    ) -> Result<Self> {
        let halo: Vec<(usize, usize)> =
            depth.as_ref().iter().map(|&depth| (depth, depth)).collect();
        let (input, pads) = (conformed::<T, D>(&[self])?.remove(0), boundary != Boundary::None);
        input.pad(&halo, boundary)?;
        let call = Call::new(
            move |_, blocks| function(blocks[0].view()),
            Some(Overlap {
                depth: depth.as_ref().into(),
                pads,
                automatic: self.0.layout.fixed().next().flatten().is_none(),
            }),
        );
        let lower = move |plan: &mut Plan, inputs: &[Array]| {
            let grid =
                lower::stencil_grid(plan, &inputs[0], size_of::<T>().max(size_of::<U>()), &halo)?;
            let widen = |(reach, &(depth, _)): (Reach, &(usize, usize))| Reach {
                halo: if pads { (0, 2 * depth) } else { (depth, depth) },
                ..reach
            };
            let reach: Vec<Reach> = Reach::same(&grid).into_iter().zip(&halo).map(widen).collect();
            call.lower(
                plan,
                "map_overlap",
                &[inputs[0].pad(&halo, boundary)?.astype(T::DTYPE)],
                &reach,
                grid,
            )
        };
        let layout = Layout::row_major(self.shape()).fixing(self.0.layout.fixed());
        Ok(Self::new(self.shape(), U::DTYPE, layout, Op::Staged(Box::new(lower)), vec![input]))
    }

    /// Applies a function to each lane along an axis. It fills `len` elements, which start as zeroes and
    /// take the lane's place. Elements are first [converted](Self::astype) to the function's type.
    ///
    /// # Errors
    /// If there is no such axis.
    #[track_caller]
    pub fn apply_along_axis<T: Element, U: Element>(
        &self,
        axis: isize,
        len: usize,
        function: impl Fn(&[T], &mut [U]) + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::apply_along_axis_of(&[self], axis, len, move |lanes, out| function(lanes[0], out))
    }

    /// Like [`apply_along_axis`](Self::apply_along_axis), with a lane of each of several arrays.
    ///
    /// # Errors
    /// If there is no such axis, or the arrays' shapes differ.
    #[track_caller]
    pub fn apply_along_axis_of<T: Element, U: Element>(
        arrays: &[&Self],
        axis: isize,
        len: usize,
        function: impl Fn(&[&[T]], &mut [U]) + Send + Sync + 'static,
    ) -> Result<Self> {
        let (inputs, function) = (
            conformed::<T, IxDyn>(arrays)?,
            std::sync::Arc::new(Typed::<_, (T, U)>::new(function)),
        );
        let axis = inputs[0].axis(axis)?;
        let (lens, last) = ([inputs[0].shape()[axis], len], inputs[0].ndim() - 1);
        Self::staged(
            &inputs[0].shape_with(axis, len),
            U::DTYPE,
            &[axis],
            inputs,
            move |plan, inputs| {
                Ok(along_lanes(
                    plan,
                    inputs,
                    &[axis],
                    EachLane { function: function.clone(), lens },
                )?
                .moved(last, axis))
            },
        )
    }
}
