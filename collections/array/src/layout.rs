//! What is known about how to cut an array, and the choice of chunks and tiles from it.
//!
//! A fused expression can be evaluated over any box, so chunks that the user has not fixed are
//! chosen last, when the budget and the operation that consumes them are known.

use serde::{Deserialize, Serialize};
use tidemill_runtime::{Error, Result};

use crate::region::{Dims, Span, lens, try_each_pick};
use crate::{Cuts, Grid};

/// How to cut one axis into chunks.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Chunk {
    /// To suit the memory limit and the layout of the data's file.
    Auto,
    /// Not at all.
    Whole,
    /// Into chunks of this length, and a shorter last one.
    Size(usize),
    /// Into chunks of these lengths.
    Sizes(Vec<usize>),
}

/// How to cut an array. It converts from one length for every axis, from a list of lengths where
/// `-1` is the whole axis, from a list of [`Chunk`]s, and from another array's [`Grid`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Chunks {
    /// The same along every axis.
    Every(Chunk),
    /// One for each axis.
    Each(Vec<Chunk>),
}

impl From<usize> for Chunk {
    fn from(len: usize) -> Self {
        Self::Size(len)
    }
}

impl From<i32> for Chunk {
    fn from(len: i32) -> Self {
        if len == -1 { Self::Whole } else { Self::Size(len.max(0) as usize) }
    }
}

impl From<Vec<usize>> for Chunk {
    fn from(lens: Vec<usize>) -> Self {
        Self::Sizes(lens)
    }
}

impl<C: Into<Chunk>> From<C> for Chunks {
    fn from(chunk: C) -> Self {
        Self::Every(chunk.into())
    }
}

impl<C: Into<Chunk>, const N: usize> From<[C; N]> for Chunks {
    fn from(chunks: [C; N]) -> Self {
        Self::Each(chunks.map(Into::into).into())
    }
}

impl<C: Into<Chunk> + Clone> From<&[C]> for Chunks {
    fn from(chunks: &[C]) -> Self {
        Self::Each(chunks.iter().cloned().map(Into::into).collect())
    }
}

impl From<Grid> for Chunks {
    fn from(grid: Grid) -> Self {
        Self::Each(grid.0.iter().map(|cuts| Chunk::Sizes(cuts.lens().collect())).collect())
    }
}

impl Chunks {
    /// The grid with a chunk of these lengths for each of `given`, whose own length is the automatic one.
    pub(crate) fn of_blocks(self, given: &Grid) -> Result<Grid> {
        let each = match self {
            Self::Every(chunk) => vec![chunk; given.0.len()],
            Self::Each(chunks) => chunks,
        };
        let cuts = |(chunk, given): (&Chunk, &Cuts)| match chunk {
            Chunk::Auto => Some(given.clone()),
            &Chunk::Size(len) => len
                .checked_mul(given.count())
                .map(|_| Cuts::from_lens(given.lens().map(|given| len * given.min(1)))),
            Chunk::Sizes(lens) if lens.len() == given.count() => lens
                .iter()
                .try_fold(0, |sum, &len| len.checked_add(sum))
                .map(|_| Cuts::from_lens(lens.iter().copied())),
            _ => None,
        };
        let grid = each
            .iter()
            .zip(&given.0)
            .map(cuts)
            .collect::<Option<_>>()
            .filter(|_| each.len() == given.0.len());
        grid.map(Grid).ok_or_else(|| {
            Error::invalid(format_args!("block lengths of {each:?} do not fit {given}"))
        })
    }

    /// The cuts along each axis, or `None` where they are left open.
    pub(crate) fn resolve(self, shape: &[usize]) -> Result<Vec<Option<Cuts>>> {
        let chunks = match self {
            Self::Every(chunk) => vec![chunk; shape.len()],
            Self::Each(chunks) if chunks.len() == shape.len() => chunks,
            Self::Each(chunks) => {
                let count = chunks.len();
                return Err(Error::invalid(format_args!(
                    "chunks for {count} axes do not fit shape {shape:?}"
                )));
            }
        };
        let resolve = |(chunk, &len): (Chunk, &usize)| match chunk {
            Chunk::Auto => Ok(None),
            Chunk::Whole => Ok(Some(Cuts::whole(len))),
            Chunk::Size(step) => Cuts::regular(len, step).map(Some),
            Chunk::Sizes(lens)
                if lens.iter().try_fold(0, |sum, &n| n.checked_add(sum)) == Some(len) =>
            {
                Ok(Some(Cuts::from_lens(lens)))
            }
            Chunk::Sizes(lens) => {
                Err(Error::invalid(format_args!("chunks of {lens:?} do not add up to {len}")))
            }
        };
        chunks.into_iter().zip(shape).map(resolve).collect()
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct AxisLayout {
    /// The chunks that the user chose.
    pub fixed: Option<Cuts>,
    /// The borders of stored chunks, each of which is decoded whole.
    pub grain: Option<Cuts>,
    /// Whether some source is contiguous along this axis.
    pub hot: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Layout(pub Vec<AxisLayout>);

/// What a consumer wants of the boxes that it is given.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Wishes {
    pub elements: usize,
    /// The axes that it folds, so that a box should be long along them.
    pub folded: Vec<bool>,
    /// The most elements of a box along the other axes.
    pub unfolded_elements_max: Option<usize>,
}

impl Wishes {
    pub fn of(elements: usize) -> Self {
        Self { elements, ..Self::default() }
    }
}

impl AxisLayout {
    pub fn map(&self, change: impl Fn(&Cuts) -> Cuts) -> Self {
        Self {
            fixed: self.fixed.as_ref().map(&change),
            grain: self.grain.as_ref().map(&change),
            hot: self.hot,
        }
    }

    pub fn union(&self, other: &Self) -> Self {
        let union = |a: &Option<Cuts>, b: &Option<Cuts>| match (a, b) {
            (Some(a), Some(b)) => Some(a.union(b)),
            _ => a.clone().or_else(|| b.clone()),
        };
        let (fixed, grain) = (union(&self.fixed, &other.fixed), union(&self.grain, &other.grain));
        Self { fixed, grain, hot: self.hot || other.hot }
    }
}

impl Layout {
    /// Any box is as good as any other.
    pub fn free(ndim: usize) -> Self {
        Self(vec![AxisLayout::default(); ndim])
    }

    /// A row-major array, of which any box can be read.
    pub fn row_major(shape: &[usize]) -> Self {
        let mut layout = Self::free(shape.len());
        if let Some(last) = shape.iter().rposition(|&len| len > 1) {
            layout.0[last].hot = true;
        }
        layout
    }

    /// A row-major array that is stored in these chunks.
    pub fn stored(grid: &Grid) -> Self {
        let mut layout = Self::row_major(&grid.shape());
        layout.0.iter_mut().zip(&grid.0).for_each(|(axis, cuts)| axis.grain = Some(cuts.clone()));
        layout
    }

    /// This layout with the user's chunks replaced.
    pub fn fixing(mut self, fixed: impl IntoIterator<Item = Option<Cuts>>) -> Self {
        self.0.iter_mut().zip(fixed).for_each(|(axis, fixed)| axis.fixed = fixed);
        self
    }

    pub fn fixed(&self) -> impl Iterator<Item = Option<Cuts>> {
        self.0.iter().map(|axis| axis.fixed.clone())
    }

    /// The chunks, if the user fixed them along every axis.
    pub fn explicit(&self) -> Option<Grid> {
        self.fixed().collect::<Option<_>>().map(Grid)
    }

    /// This layout with no chunks fixed.
    pub fn loose(&self) -> Self {
        self.clone().fixing(std::iter::repeat(None))
    }

    /// Chunks as the user fixed them, and elsewhere whole stored chunks, to a size near the wish.
    pub fn grid(&self, shape: &[usize], wishes: &Wishes) -> Grid {
        self.grid_with_runs(shape, wishes, 32 << 10)
    }

    /// Like [`grid`](Self::grid), with contiguous runs of `run` elements coming before the wishes.
    pub fn grid_with_runs(&self, shape: &[usize], wishes: &Wishes, run: usize) -> Grid {
        let bounds =
            self.0.iter().zip(shape).map(|(axis, &len)| match (&axis.fixed, &axis.grain) {
                (Some(fixed), _) => (fixed.longest(), fixed.longest()),
                (None, Some(grain)) => (grain.longest(), len),
                (None, None) => (len.div_ceil(Cuts::CHUNKS_MAX), len),
            });
        let lens = self.pick(bounds, wishes, run);
        let cut =
            |((axis, &len), step): ((&AxisLayout, &usize), usize)| match (&axis.fixed, &axis.grain)
            {
                (Some(fixed), _) => fixed.clone(),
                (None, Some(grain)) => grain.merged(step),
                (None, None) => Cuts::even(len, len.div_ceil(step)),
            };
        Grid(self.0.iter().zip(shape).zip(lens).map(cut).collect())
    }

    /// Cuts `region` into tiles of at most the wished size, and visits them one stored chunk after
    /// another, so that a reader needs to keep only the last one that it decoded.
    pub fn try_each_tile(
        &self,
        region: &[Span],
        wishes: &Wishes,
        mut visit: impl FnMut(&[Span]) -> Result<()>,
    ) -> Result<()> {
        const RUN: usize = 8 << 10;
        match crate::region::volume(region) {
            0 => return Ok(()),
            elements if elements <= wishes.elements => return visit(region),
            _ => {}
        }
        let grain = |(axis, span): (&AxisLayout, &Span)| AxisLayout {
            fixed: None,
            grain: axis.grain.as_ref().map(|grain| grain.select(*span, false)),
            hot: axis.hot,
        };
        let local = Self(self.0.iter().zip(region).map(grain).collect());
        let bounds =
            local.0.iter().zip(region).map(|(axis, span)| {
                (axis.grain.as_ref().map_or(span.len, Cuts::longest), span.len)
            });
        let steps = local.pick(bounds, wishes, RUN);
        let cells =
            local.0.iter().zip(region).zip(steps).map(|((axis, span), step)| match &axis.grain {
                Some(grain) => spans(&grain.merged(step), span.start),
                None => vec![*span],
            });
        try_each_pick(&cells.collect::<Vec<_>>(), |cell: &[Span]| {
            let steps = local.pick(lens(cell).into_iter().map(|len| (1, len)), wishes, RUN);
            let even = |(span, step): (&Span, usize)| {
                spans(&Cuts::even(span.len, span.len.div_ceil(step)), span.start)
            };
            try_each_pick(&cell.iter().zip(steps).map(even).collect::<Vec<_>>(), &mut visit)
        })
    }

    /// The lengths of a box, each a multiple of its least and within its most. It grows until
    /// contiguous runs are `run` elements long, then along the folded axes, then along the rest.
    fn pick(
        &self,
        bounds: impl Iterator<Item = (usize, usize)>,
        wishes: &Wishes,
        run: usize,
    ) -> Dims {
        let bounds: Dims<_> = bounds.map(|(least, most)| (least.max(1), most.max(1))).collect();
        let mut lens: Dims = bounds.iter().map(|&(least, _)| least).collect();
        let is_folded = |axis: usize| wishes.folded.get(axis) == Some(&true);
        let mut grow = |axis: usize, elements: usize, len_max: usize| {
            let others = |counts: &dyn Fn(usize) -> bool| {
                let counted = (0..lens.len()).filter(|&other| other != axis && counts(other));
                counted.fold(1usize, |product, other| product.saturating_mul(lens[other]))
            };
            let mut room = (elements / others(&|_| true)).min(len_max);
            if let Some(most) = wishes.unfolded_elements_max.filter(|_| !is_folded(axis)) {
                room = room.min(most / others(&|other| !is_folded(other)));
            }
            let (least, most) = bounds[axis];
            lens[axis] = lens[axis].max(if room >= most { most } else { room / least * least });
        };

        let backwards = (0..bounds.len()).rev();
        let hot: Dims = backwards.clone().filter(|&axis| self.0[axis].hot).collect();
        if hot.len() > 1 {
            let side = (wishes.elements as f64).powf(1.0 / hot.len() as f64) as usize;
            hot.iter().for_each(|&axis| grow(axis, wishes.elements, side));
        }
        let order = hot.iter().copied().chain(backwards);
        order.clone().for_each(|axis| grow(axis, run.min(wishes.elements), usize::MAX));
        order
            .clone()
            .filter(|&axis| is_folded(axis))
            .for_each(|axis| grow(axis, wishes.elements, usize::MAX));
        order.for_each(|axis| grow(axis, wishes.elements, usize::MAX));
        lens
    }
}

fn spans(cuts: &Cuts, offset: usize) -> Vec<Span> {
    let shifted =
        |chunk| Span { start: cuts.range(chunk).start + offset, ..cuts.range(chunk).into() };
    (0..cuts.count()).map(shifted).collect()
}
