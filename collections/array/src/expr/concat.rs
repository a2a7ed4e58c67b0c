//! Arrays that lie end to end along an axis.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidemill_runtime::Result;

use super::{Context, Expr};
use crate::copy::{Strided, read_to};
use crate::layout::{AxisLayout, Layout};
use crate::region::{Region, Span, lens};
use crate::{Cuts, Reader, reader};

/// Of more children than this, only one is open at a time.
pub(super) const OPEN_CHILDREN_MAX: usize = 4;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Concat {
    pub axis: usize,
    /// The extent of each child.
    pub cuts: Cuts,
}

impl Concat {
    /// Each child that `region` touches, the part of it, and that part's offset along the axis.
    pub fn parts(&self, region: &[Span]) -> impl Iterator<Item = (usize, Region, usize)> {
        region[self.axis].pieces(|position| self.cuts.locate(position)).map(move |piece| {
            let mut part = Region::from_slice(region);
            part[self.axis] = piece.within;
            (piece.cell, part, piece.offset)
        })
    }

    pub fn layout(&self, inputs: &[&Layout]) -> Layout {
        let join = |of: fn(&AxisLayout) -> &Option<Cuts>| {
            let each = || inputs.iter().map(|input| of(&input.0[self.axis]));
            let longest = each().flatten().map(Cuts::longest).max()?;
            let lens = each()
                .zip(self.cuts.lens())
                .map(|(cuts, len)| cuts.clone().unwrap_or_else(|| Cuts::within(len, longest)));
            Some(Cuts::from_lens(lens.flat_map(|cuts| cuts.lens().collect::<Vec<_>>())))
        };
        let axis = |axis: usize| {
            let each = inputs.iter().map(|input| &input.0[axis]);
            if axis != self.axis {
                return each.fold(AxisLayout::default(), |all, next| all.union(next));
            }
            let hot = each.clone().any(|axis| axis.hot);
            let fixed = join(|axis| &axis.fixed);
            // Stacked arrays whose chunks are all explicit make one whose chunks are too.
            let explicit = || {
                inputs[0].0.len() > 1
                    && inputs.iter().all(|input| {
                        input.fixed().enumerate().all(|(at, cuts)| at == axis || cuts.is_some())
                    })
            };
            let fixed = fixed
                .or_else(|| (self.cuts.longest() == 1 && explicit()).then(|| self.cuts.clone()));
            let has_grain =
                inputs.iter().any(|input| input.0.iter().any(|axis| axis.grain.is_some()));
            let grain = join(|axis| &axis.grain)
                .or_else(|| (has_grain && self.cuts.longest() == 1).then(|| self.cuts.clone()));
            // A few elements that end each row would be written one by one if tasks shared them.
            let ends_rows = axis > 0 && axis + 1 == inputs[0].0.len();
            let is_whole = ends_rows && self.cuts.total() <= OPEN_CHILDREN_MAX;
            let grain = if is_whole { Some(Cuts::whole(self.cuts.total())) } else { grain };
            AxisLayout { fixed, grain, hot }
        };
        Layout((0..inputs[0].0.len()).map(axis).collect())
    }

    pub fn open<'a>(
        &'a self,
        expr: &'a Expr,
        context: &'a Context<'a>,
    ) -> Result<Box<dyn Reader + 'a>> {
        let (children, size): (&[Arc<Expr>], _) = (&expr.children, expr.dtype.size());
        let mut spare = context.tile(expr.dtype)?;
        let mut open: Vec<(usize, Box<dyn Reader>)> = Vec::new();
        reader(move |region, out| {
            let dense = Strided::dense(&lens(region), size);
            for (child, part, offset) in self.parts(region) {
                if !open.iter().any(|(known, _)| *known == child) {
                    open.retain(|_| children.len() <= OPEN_CHILDREN_MAX);
                    open.push((child, children[child].open(context)?));
                }
                let (_, reader) =
                    open.iter_mut().find(|(known, _)| *known == child).expect("just opened");
                let to =
                    Strided { offset: offset * dense.strides[self.axis] as usize, ..dense.clone() };
                read_to(&lens(&part), size, &mut spare, out, &to, |out| reader.read(&part, out))?;
            }
            Ok(())
        })
    }
}
