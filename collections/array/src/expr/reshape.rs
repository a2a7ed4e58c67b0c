//! The same elements in the same row-major order, in another shape.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tidemill_runtime::Result;

use super::{Context, Expr};
use crate::copy::{Strided, read_to};
use crate::layout::{AxisLayout, Layout};
use crate::region::{Dims, Region, Span, each_index, lens, try_each_pick, volume};
use crate::{Cuts, Reader, reader};

/// Neither shape has an axis of length 0 or 1.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Reshape {
    from: Dims,
    to: Dims,
    /// The shortest runs of axes, of the old shape and of the new, that hold the same elements.
    groups: Vec<(Range<usize>, Range<usize>)>,
}

/// Boxes of a group's old axes, each with its offset among the elements that were asked for.
type Boxes = Vec<(usize, Region)>;

impl Reshape {
    pub fn new(from: &[usize], to: &[usize]) -> Self {
        let (mut groups, mut starts) = (Vec::new(), (0, 0));
        while starts.0 < from.len() {
            let (mut old, mut new) = (starts.0..starts.0 + 1, starts.1..starts.1 + 1);
            loop {
                match product(&from[old.clone()]).cmp(&product(&to[new.clone()])) {
                    std::cmp::Ordering::Less => old.end += 1,
                    std::cmp::Ordering::Greater => new.end += 1,
                    std::cmp::Ordering::Equal => break,
                }
            }
            starts = (old.end, new.end);
            groups.push((old, new));
        }
        Self { from: from.into(), to: to.into(), groups }
    }

    fn boxes(&self, region: &[Span], (old, new): &(Range<usize>, Range<usize>)) -> Boxes {
        let (asked, shape) = (&region[new.clone()], &self.to[new.clone()]);
        let strides = Strided::dense(shape, 1).part(asked.iter().copied());
        let dense = Strided::dense(&lens(asked), 1);
        let mut axes = crate::copy::simplify(&lens(asked), &strides.strides, &dense.strides);
        let run = axes.pop().map_or((1, 1), |axis| (axis.len, axis.from as usize));
        let mut boxes = Boxes::new();
        each_index(&axes.iter().map(|axis| axis.len).collect::<Dims>(), |index| {
            let start = strides.offset
                + axes.iter().zip(index).map(|(axis, at)| axis.from as usize * at).sum::<usize>();
            split(Span { start, len: run.0, step: run.1 }, &self.from[old.clone()], &mut boxes);
        });
        boxes
    }

    /// Calls `visit` with each box of the old shape that is in `region`, and its place in a box that
    /// has an axis for each group.
    pub fn try_each_part<E>(
        &self,
        region: &[Span],
        mut visit: impl FnMut(&[Span], &[Span]) -> Result<(), E>,
    ) -> Result<(), E> {
        let groups: Vec<Boxes> =
            self.groups.iter().map(|group| self.boxes(region, group)).collect();
        let groups: Vec<Vec<_>> = groups.iter().map(|boxes| boxes.iter().collect()).collect();
        try_each_pick(&groups, |picked: &[&(usize, Region)]| {
            let part: Region = picked.iter().flat_map(|(_, part)| part.iter().copied()).collect();
            let place: Region = picked
                .iter()
                .map(|(offset, part)| (*offset..offset + volume(part)).into())
                .collect();
            visit(&part, &place)
        })
    }

    /// Whether each stored chunk of the source stays a box.
    pub fn keeps_grain(&self, inner: &Layout) -> bool {
        self.groups.iter().all(|(old, new)| {
            let (rows, unit) = (
                product(&self.from[old.start + 1..old.end]),
                product(&self.to[new.start + 1..new.end]),
            );
            let mut grains = inner.0[old.clone()].iter().map(|axis| axis.grain.as_ref());
            grains
                .next()
                .flatten()
                .is_none_or(|cuts| cuts.starts().all(|start| (start * rows).is_multiple_of(unit)))
                && grains.flatten().all(|cuts| cuts.count() == 1)
        })
    }

    pub fn layout(&self, inner: &Layout) -> Layout {
        let mut layout = Layout::free(self.to.len());
        for (old, new) in &self.groups {
            let (axes, old_axes) = (&mut layout.0[new.clone()], &inner.0[old.clone()]);
            if (old.len(), new.len()) == (1, 1) {
                axes[0] = old_axes[0].clone();
                continue;
            }
            let (from, to) = (&self.from[old.clone()], &self.to[new.clone()]);
            let leading = |cuts: &Cuts| {
                Cuts::at(
                    cuts.starts().map(|start| start * product(&from[1..]) / product(&to[1..])),
                    to[0],
                )
            };
            let whole_rows = |of: fn(&AxisLayout) -> &Option<Cuts>| {
                let is_whole = |axis| of(axis).as_ref().is_none_or(|cuts| cuts.count() == 1);
                of(&old_axes[0]).as_ref().filter(|cuts| {
                    old_axes[1..].iter().all(is_whole)
                        && cuts.longest() * product(&from[1..]) >= product(&to[1..])
                })
            };
            axes[new.len() - 1].hot = old_axes.iter().any(|axis| axis.hot);
            if let Some(grain) = whole_rows(|axis| &axis.grain) {
                axes.iter_mut()
                    .zip(to)
                    .for_each(|(axis, &len)| axis.grain = Some(Cuts::whole(len)));
                axes[0].grain = Some(leading(grain));
            }
            let fixed: Option<Dims> =
                old_axes.iter().map(|axis| axis.fixed.as_ref().map(Cuts::longest)).collect();
            if let Some(mut room) = fixed.map(|lens| product(&lens)) {
                for (axis, &len) in axes.iter_mut().zip(to).rev() {
                    (axis.fixed, room) = (Some(Cuts::within(len, room)), room / len);
                }
                whole_rows(|axis| &axis.fixed)
                    .inspect(|fixed| axes[0].fixed = Some(leading(fixed)));
            }
        }
        layout
    }

    pub fn open<'a>(
        &'a self,
        expr: &'a Expr,
        context: &'a Context<'a>,
    ) -> Result<Box<dyn Reader + 'a>> {
        let (mut inner, mut spare, size) =
            (expr.children[0].open(context)?, context.tile(expr.dtype)?, expr.dtype.size());
        reader(move |region, out| {
            let shape: Dims =
                self.groups.iter().map(|(_, new)| volume(&region[new.clone()])).collect();
            self.try_each_part(region, |part, place| {
                let to = Strided::dense(&shape, size).part(place.iter().copied());
                read_to(&lens(place), size, &mut spare, out, &to, |out| inner.read(part, out))
            })
        })
    }
}

fn product(lens: &[usize]) -> usize {
    lens.iter().product()
}

/// Appends the boxes of `shape` that hold a run of its elements, in order.
fn split(mut run: Span, shape: &[usize], boxes: &mut Boxes) {
    while run.len > 0 {
        let (mut part, mut rest) = (Region::new(), run.start);
        for len in shape.iter().rev() {
            part.insert(0, Span { start: rest % len, len: 1, step: 1 });
            rest /= len;
        }
        // The box runs along one axis. It holds the axes after that whole, or one position of each.
        let (mut axis, mut unit) = (shape.len() - 1, 1);
        let mut step = run.step;
        while axis > 0 && step.is_multiple_of(shape[axis]) {
            (step, axis) = (step / shape[axis], axis - 1);
        }
        while axis > 0 && step == 1 && part[axis].start == 0 && run.len >= unit * shape[axis] {
            part[axis].len = shape[axis];
            (unit, axis) = (unit * shape[axis], axis - 1);
        }
        (part[axis].len, part[axis].step) =
            ((shape[axis] - part[axis].start).div_ceil(step).min(run.len / unit), step);
        let (taken, offset) =
            (volume(&part), boxes.last().map_or(0, |(offset, last)| offset + volume(last)));
        boxes.push((offset, part));
        run = Span { start: run.at(taken), len: run.len - taken, ..run };
    }
}
