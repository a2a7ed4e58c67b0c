//! What a box of an expression is made of, in terms that do not change when other files join it.

use std::sync::Arc;

use foldhash::HashMap;
use tidemill_runtime::fingerprint;

use super::{Expr, Form};
use crate::Cuts;
use crate::region::{Region, Span, lens, volume};

/// Takes fingerprints of boxes, and that of each node only once.
#[derive(Default)]
pub(crate) struct Identities(HashMap<*const Expr, Option<u128>>);

impl Identities {
    /// The same for any two boxes that are computed alike from the same data.
    pub fn of(&mut self, expr: &Arc<Expr>, region: &[Span]) -> Option<u128> {
        if volume(region) == 0 {
            return fingerprint::of(&(expr.dtype, lens(region)));
        }
        let mut once =
            |part: &dyn Fn() -> Option<u128>| *self.0.entry(Arc::as_ptr(expr)).or_insert_with(part);
        let made_of = match &expr.form {
            Form::Fill(cell) => fingerprint::of(&("fill", cell)),
            Form::Program(program) => {
                let own = once(&|| fingerprint::of(program))?;
                let each = expr.children.iter().map(|child| self.of(child, region));
                fingerprint::of(&("program", own, each.collect::<Option<Vec<_>>>()?))
            }
            Form::View(view) => {
                let ways = Vec::from_iter(view.0.iter().map(|seen| (seen.reversed, seen.along)));
                fingerprint::of(&("view", ways, self.of(&expr.children[0], &view.behind(region))?))
            }
            Form::Concat(concat) => {
                let each =
                    concat.parts(region).map(|(at, part, _)| self.of(&expr.children[at], &part));
                match each.collect::<Option<Vec<_>>>()?[..] {
                    [only] => return Some(only),
                    ref parts => fingerprint::of(&("concat", concat.axis, parts)),
                }
            }
            Form::Gather(gather) => {
                let mut behind = Region::from_slice(region);
                let each =
                    gather.runs(region[gather.axis]).into_iter().map(|(span, reversed, len)| {
                        let Some(span) = span else {
                            return fingerprint::of(&(gather.constant, len));
                        };
                        behind[gather.axis] = span;
                        fingerprint::of(&(self.of(&expr.children[0], &behind)?, reversed, len))
                    });
                fingerprint::of(&("gather", gather.axis, each.collect::<Option<Vec<_>>>()?))
            }
            Form::Source(..) | Form::Stored(_) | Form::Reshape(_) => {
                fingerprint::of(&("whole", once(&|| fingerprint::of(&**expr))?, region))
            }
        };
        fingerprint::of(&(made_of?, expr.dtype, lens(region)))
    }
}

impl Expr {
    /// Where one source ends and the next begins along an axis.
    pub fn borders(&self, axis: usize) -> Cuts {
        let len = self.shape[axis];
        let of_children = || self.children.iter().map(|child| child.borders(axis));
        match &self.form {
            _ if len == 0 => Cuts::whole(len),
            Form::Concat(concat) if concat.axis == axis => {
                let shifted =
                    |(cuts, by): (Cuts, usize)| Vec::from_iter(cuts.starts().map(|at| at + by));
                Cuts::at(of_children().zip(concat.cuts.starts()).flat_map(shifted), len)
            }
            Form::View(view) => match view.0.iter().position(|seen| seen.along == Some(axis)) {
                Some(inner) if view.0[inner].span.len == len => {
                    let seen = view.0[inner];
                    self.children[0].borders(inner).select(seen.span, seen.reversed)
                }
                _ => Cuts::whole(len),
            },
            Form::Gather(gather) if gather.axis == axis => {
                let borders = self.children[0].borders(axis);
                let sources = gather.positions().map(|at| at.map(|at| borders.locate(at).0));
                let mut last = None;
                let starts =
                    sources.enumerate().filter(|(_, own)| last.replace(*own) != Some(*own));
                if borders.count() == 1 {
                    Cuts::whole(len)
                } else {
                    Cuts::at(starts.map(|s| s.0), len)
                }
            }
            Form::Reshape(_) => Cuts::whole(len),
            _ => of_children().fold(Cuts::whole(len), |all, own| all.union(&own)),
        }
    }
}
