//! Slicing, transposing and broadcasting: another way to look at the same elements.

use serde::{Deserialize, Serialize};
use tidemill_runtime::Result;

use super::{Context, Expr};
use crate::copy::{Strided, copy};
use crate::layout::Layout;
use crate::region::{Region, Span, lens, volume};
use crate::{Reader, reader};

/// For each axis of the array that is viewed, which of its positions are seen. An axis of the view
/// that none of them names repeats the same elements.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct View(pub Vec<Seen>);

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Seen {
    pub span: Span,
    pub reversed: bool,
    /// The view's axis that runs along them. Without one, the span has one position.
    pub along: Option<usize>,
}

impl Seen {
    pub fn whole(len: usize, along: usize) -> Self {
        Self { span: (0..len).into(), reversed: false, along: Some(along) }
    }

    pub fn only(position: usize) -> Self {
        Self { span: (position..position + 1).into(), reversed: false, along: None }
    }

    /// The positions behind `asked`, ascending.
    fn behind(&self, asked: Span) -> Span {
        let first = if self.reversed { self.span.len - asked.end() } else { asked.start };
        let step = if asked.len > 1 { self.span.step * asked.step } else { 1 };
        Span { start: self.span.at(first), len: asked.len, step }
    }
}

impl View {
    /// The elements that a region of the view is made of.
    pub fn behind(&self, region: &[Span]) -> Region {
        self.0
            .iter()
            .map(|seen| seen.along.map_or(seen.span, |axis| seen.behind(region[axis])))
            .collect()
    }

    /// The view that `outer`, which looks at this one and is not empty, has of this one's array.
    pub fn then(&self, outer: &Self) -> Self {
        let through = |inner: &Seen| match inner.along.map(|axis| outer.0[axis]) {
            Some(outer) => Seen {
                span: inner.behind(outer.span),
                reversed: inner.reversed != outer.reversed,
                ..outer
            },
            None => *inner,
        };
        Self(self.0.iter().map(through).collect())
    }

    pub fn layout(&self, ndim: usize, inner: &Layout) -> Layout {
        let mut layout = Layout::free(ndim);
        for (seen, axis) in self.0.iter().zip(&inner.0) {
            if let Some(along) = seen.along {
                layout.0[along] = axis.map(|cuts| cuts.select(seen.span, seen.reversed));
                layout.0[along].hot &= seen.span.len > 1;
            }
        }
        layout
    }

    /// Whether elements have to be moved after they are read, for a view of this shape.
    pub fn moves(&self, shape: &[usize]) -> bool {
        let along = self.0.iter().filter(|seen| seen.span.len > 1).filter_map(|seen| seen.along);
        self.0.iter().any(|seen| seen.reversed && seen.span.len > 1)
            || !along.eq((0..shape.len()).filter(|&axis| shape[axis] > 1))
    }

    pub fn open<'a>(
        &'a self,
        expr: &'a Expr,
        context: &'a Context<'a>,
    ) -> Result<Box<dyn Reader + 'a>> {
        let mut inner = expr.children[0].open(context)?;
        if !self.moves(&expr.shape) {
            return reader(move |region, out| inner.read(&self.behind(region), out));
        }
        let (mut tile, size) = (context.tile(expr.dtype)?, expr.dtype.size());
        // Tiles along an axis that only repeats all ask for the same elements.
        let mut held = None;
        reader(move |region, out| {
            let behind = self.behind(region);
            let dense = Strided::dense(&lens(&behind), size);
            let mut from = Strided { offset: 0, strides: smallvec::smallvec![0; region.len()] };
            for ((seen, span), stride) in self.0.iter().zip(&behind).zip(dense.strides) {
                if let Some(axis) = seen.along {
                    from.strides[axis] = if seen.reversed { -stride } else { stride };
                    from.offset += if seen.reversed { (span.len - 1) * stride as usize } else { 0 };
                }
            }
            if held.as_ref() != Some(&behind) {
                inner.read(&behind, &mut tile[..volume(&behind) * size])?;
                held = Some(behind);
            }
            let shape = lens(region);
            copy(&shape, size, &tile, &from, out, &Strided::dense(&shape, size));
            Ok(())
        })
    }
}
