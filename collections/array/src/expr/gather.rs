//! Any list of positions along one axis: taking, padding and rolling.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidemill_runtime::Result;

use super::{Context, Expr};
use crate::copy::fill;
use crate::layout::{AxisLayout, Layout};
use crate::number::{Cell, for_size};
use crate::region::{Region, Span, volume};
use crate::{Cuts, Reader, reader};

/// Reading through a gap this long costs about as much as reading twice.
const GAP_BYTES: usize = 2 << 10;
/// A list that turns round more often than this has no use for the chunks of its source.
const TURNS_MAX: usize = 8;
const SHORT_LEN_MAX: usize = 16;

/// Evenly spaced positions of the source, or so many of the constant.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Stretch {
    pub first: Option<usize>,
    pub step: isize,
    pub len: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Gather {
    pub axis: usize,
    stretches: Arc<[Stretch]>,
    /// The extent of each stretch.
    cuts: Cuts,
    pub constant: Cell,
    /// Wanted positions that are no further apart than this are read together.
    reach: usize,
    /// Whether it jumps to and fro.
    pub scattered: bool,
}

/// What is asked for of one stretch.
#[derive(Clone, Copy)]
struct Wanted {
    source: Span,
    step: isize,
    len: usize,
    /// Its offset in what was asked for.
    offset: usize,
    /// Whether it may be read with its gaps.
    dense: bool,
}

impl Stretch {
    pub fn new(first: usize, step: isize, len: usize) -> Self {
        Self { first: Some(first), step, len }
    }

    /// As few stretches as give these positions.
    pub fn compress(positions: impl IntoIterator<Item = usize>) -> Vec<Self> {
        let mut stretches: Vec<Self> = Vec::new();
        for position in positions {
            match stretches.last_mut() {
                Some(last) if last.len == 1 => {
                    (last.step, last.len) = (position as isize - last.at(0) as isize, 2)
                }
                Some(last) if last.at(last.len) == position => last.len += 1,
                _ => stretches.push(Self::new(position, 1, 1)),
            }
        }
        stretches
    }

    pub fn reversed(self) -> Self {
        Self::new(self.at(self.len - 1), -self.step, self.len)
    }

    fn at(&self, n: usize) -> usize {
        self.first.unwrap_or(0).wrapping_add_signed(self.step * n as isize)
    }
}

impl Gather {
    /// `row_bytes` is the size of what lies at one position, in a row-major array.
    pub fn new(axis: usize, mut stretches: Vec<Stretch>, constant: Cell, row_bytes: usize) -> Self {
        stretches.retain(|stretch| stretch.len > 0);
        let ends = stretches
            .iter()
            .filter(|stretch| stretch.first.is_some())
            .flat_map(|s| [s.at(0), s.at(s.len - 1)]);
        let mut moves: Vec<_> = ends
            .clone()
            .zip(ends.skip(1))
            .map(|(a, b)| a.cmp(&b))
            .filter(|way| way.is_ne())
            .collect();
        moves.dedup();
        Self {
            axis,
            cuts: Cuts::from_lens(stretches.iter().map(|stretch| stretch.len)),
            stretches: stretches.into(),
            constant,
            reach: GAP_BYTES / row_bytes.max(1) + 1,
            scattered: moves.len() > TURNS_MAX,
        }
    }

    pub fn len(&self) -> usize {
        self.cuts.total()
    }

    /// For each of its positions, that of the source, unless it is the constant.
    pub fn positions(&self) -> impl Iterator<Item = Option<usize>> {
        self.stretches.iter().flat_map(|own| (0..own.len).map(|n| own.first.map(|_| own.at(n))))
    }

    /// The runs that `asked` is made of: their positions in the source, whether those fall, and their lengths.
    pub fn runs(&self, asked: Span) -> Vec<(Option<Span>, bool, usize)> {
        let run = |piece: crate::region::Piece| {
            let (stretch, Span { start, len, step }) = (&self.stretches[piece.cell], piece.within);
            let [first, last] = [start, start + (len - 1) * step].map(|n| stretch.at(n));
            let (count, step) =
                if first == last { (1, 1) } else { (len, stretch.step.unsigned_abs() * step) };
            let source = Span { start: first.min(last), len: count, step };
            (stretch.first.map(|_| source), last < first, len)
        };
        asked.pieces(|position| self.cuts.locate(position)).map(run).collect()
    }

    /// What `asked` takes from the source, by first position, and whether it takes the constant too.
    fn wanted(&self, asked: Span, all: &mut Vec<Wanted>) -> bool {
        let mut constant = false;
        all.clear();
        for piece in asked.pieces(|position| self.cuts.locate(position)) {
            let (stretch, Span { start, len, step }) = (&self.stretches[piece.cell], piece.within);
            constant |= stretch.first.is_none();
            // A few positions that are far apart are better off each by itself, beside its neighbours.
            let dense = stretch.step.unsigned_abs() <= self.reach;
            let (count, len) =
                if dense || stretch.len > SHORT_LEN_MAX { (1, len) } else { (len, 1) };
            for n in (0..count).filter(|_| stretch.first.is_some()) {
                let lowest =
                    stretch.at(start + n * step).min(stretch.at(start + (n + len - 1) * step));
                let step = if len > 1 { stretch.step * step as isize } else { 0 };
                let source = Span {
                    start: lowest,
                    len: if step == 0 { 1 } else { len },
                    step: step.unsigned_abs().max(1),
                };
                all.push(Wanted {
                    source,
                    step,
                    len,
                    offset: piece.offset + n,
                    dense: dense || stretch.len <= SHORT_LEN_MAX,
                });
            }
        }
        all.sort_unstable_by_key(|wanted| wanted.source.start);
        constant
    }

    /// Calls `visit` with boxes of the source, of `len` positions, that cover all that reading any
    /// part of `region` may read.
    pub fn trace(&self, region: &[Span], len: usize, mut visit: impl FnMut(&[Span])) {
        let (mut all, mut behind) = (Vec::new(), Region::from_slice(region));
        self.wanted(region[self.axis], &mut all);
        let mut window: Option<(usize, usize)> = None;
        let mut visit = |span: Span| {
            behind[self.axis] = span;
            visit(&behind)
        };
        let slack = if self.stretches.len() > 1 { self.reach - 1 } else { 0 };
        for Wanted { source, dense, .. } in all {
            let (start, end) = (source.start.saturating_sub(slack), len.min(source.end() + slack));
            match &mut window {
                _ if !dense => visit(source),
                Some((_, last)) if start <= *last => *last = end.max(*last),
                _ => {
                    _ = window
                        .replace((start, end))
                        .inspect(|&(start, end)| visit((start..end).into()))
                }
            }
        }
        window.inspect(|&(start, end)| visit((start..end).into()));
    }

    /// Cuts wherever the list passes from one of the source's chunks to another.
    fn follow(&self, source: &Cuts) -> Cuts {
        let (mut starts, mut cell, longest) = (vec![0], None, source.longest().max(1));
        for (stretch, offset) in self.stretches.iter().zip(self.cuts.starts()) {
            let mut n = 0;
            while n < stretch.len {
                let (found, stays) =
                    match (stretch.first.map(|_| source.locate(stretch.at(n))), stretch.step) {
                        (Some((found, extent)), step @ 1..) => {
                            (Some(found), (extent.end - stretch.at(n)).div_ceil(step as usize))
                        }
                        (Some((found, extent)), step @ ..=-1) => (
                            Some(found),
                            (stretch.at(n) + 1 - extent.start).div_ceil(step.unsigned_abs()),
                        ),
                        (found, _) => (
                            found.map(|found| found.0),
                            longest.max(stretch.len / Cuts::CHUNKS_MAX),
                        ),
                    };
                let stays = stays.min(stretch.len - n);
                if found != cell || offset + n + stays - starts[starts.len() - 1] > longest {
                    starts.push(offset + n);
                }
                (cell, n) = (found, n + stays);
            }
        }
        Cuts::at(starts, self.len())
    }

    pub fn layout(&self, inner: &Layout) -> Layout {
        let (mut layout, axis) = (inner.clone(), &inner.0[self.axis]);
        layout.0[self.axis] = match self.scattered {
            true => AxisLayout {
                grain: None,
                ..axis.map(|cuts| Cuts::within(self.len(), cuts.longest()))
            },
            false => axis.map(|cuts| self.follow(cuts)),
        };
        layout
    }

    pub fn open<'a>(
        &'a self,
        expr: &'a Expr,
        context: &'a Context<'a>,
    ) -> Result<Box<dyn Reader + 'a>> {
        let (mut inner, mut tile, size) =
            (expr.children[0].open(context)?, context.tile(expr.dtype)?, expr.dtype.size());
        let lease = context.task.lease("positions", self.list_bytes(context.elements))?;
        // Tiles that repeat a few positions all ask for the same elements.
        let (mut all, mut listed, mut held) = (Vec::new(), None, None);
        reader(move |region, out| {
            let (asked, mut behind, _) = (region[self.axis], Region::from_slice(region), &lease);
            listed.take_if(|(span, _)| *span != asked);
            if listed.get_or_insert_with(|| (asked, self.wanted(asked, &mut all))).1 {
                fill(out, &self.constant[..size]);
            } else if let [only @ Wanted { step: 1.., .. }] = all[..] {
                behind[self.axis] = only.source;
                return inner.read(&behind, out);
            }
            let (row, room) = (
                volume(&region[self.axis + 1..]) * size,
                context.elements / (volume(region) / asked.len),
            );
            let mut rest = &all[..];
            while let Some(first) = rest.first() {
                let (mut end, joins) = (first.source.end(), |next: &Wanted| {
                    next.dense && next.source.step <= self.reach
                });
                let mut count = 1;
                while let Some(next) = rest.get(count)
                    && joins(first)
                    && joins(next)
                    && next.source.start < end + self.reach
                    && end.max(next.source.end()) - first.source.start <= room
                {
                    (end, count) = (end.max(next.source.end()), count + 1);
                }
                let window =
                    if count == 1 { first.source } else { (first.source.start..end).into() };
                behind[self.axis] = window;
                let tile = &mut tile[..volume(&behind) * size];
                if held.as_ref() != Some(&behind) {
                    inner.read(&behind, tile)?;
                    held = Some(behind.clone());
                }
                let wanted = rest.split_off(..count).expect("they were counted");
                for (from, to) in
                    tile.chunks_exact(window.len * row).zip(out.chunks_exact_mut(asked.len * row))
                {
                    if row == size {
                        for_size!(size, N => spread(wanted, window, N, from, to))
                    } else {
                        spread(wanted, window, row, from, to)
                    }
                }
            }
            Ok(())
        })
    }

    /// The memory that the list of what is wanted takes, as it grows.
    pub fn list_bytes(&self, elements: usize) -> u64 {
        (2 * elements.min(SHORT_LEN_MAX * self.stretches.len()) * size_of::<Wanted>()) as u64
    }
}

/// Copies rows of `row` bytes from a window of the source to where they are wanted.
#[inline(always)]
fn spread(all: &[Wanted], window: Span, row: usize, from: &[u8], to: &mut [u8]) {
    for wanted in all {
        if wanted.len == 1 {
            let at = wanted.source.start - window.start;
            to[wanted.offset * row..][..row].copy_from_slice(&from[at * row..][..row]);
            continue;
        }
        let (lowest, step) = match window.step {
            1 => (wanted.source.start - window.start, wanted.step),
            _ => (0, wanted.step.signum()),
        };
        let to = &mut to[wanted.offset * row..][..wanted.len * row];
        if step == 1 {
            to.copy_from_slice(&from[lowest * row..][..wanted.len * row]);
            continue;
        }
        let mut at =
            if step < 0 { lowest + (wanted.len - 1) * step.unsigned_abs() } else { lowest };
        for to in to.chunks_exact_mut(row) {
            to.copy_from_slice(&from[at * row..][..row]);
            at = at.wrapping_add_signed(step);
        }
    }
}
