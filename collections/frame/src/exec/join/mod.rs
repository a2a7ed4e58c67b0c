//! Joins. The side that looks smaller runs first. If it fits in memory it is built, and its keys go
//! down to the other side's scan as a [`Hint`].

mod broadcast;
mod build;
mod cluster;
mod index;
mod not_in;
mod partitioned;
mod probe;
mod spec;
mod star;

use std::sync::Arc;

use datafusion_common::{DFSchema, JoinType, NullEquality};
use datafusion_expr::{Expr, Join};
use futures::future::BoxFuture;

pub use cluster::inner;
pub use index::{Index, SharedIndex};
use spec::{Alone, Spec};

use super::store::Stored;
use super::{Engine, Input, Rel};
use crate::fault::Res;
use crate::plan::{Guess, guess};

/// Sides smaller than this are as good as each other. Then the right is built, which keeps the left's order.
const SMALL_BYTES: f64 = (4 << 20) as f64;

/// Says that rows whose keys are not in an index will be dropped further on.
#[derive(Clone)]
pub struct Hint {
    pub columns: Vec<usize>,
    pub index: Arc<SharedIndex>,
    pub input: Input,
}

impl Hint {
    /// The hints all of whose columns have a place further down.
    pub fn moved(hints: &[Self], place: impl Fn(usize) -> Option<usize>) -> Vec<Self> {
        let moved = |hint: &Self| {
            Some(Self {
                columns: hint.columns.iter().map(|&at| place(at)).collect::<Option<_>>()?,
                ..hint.clone()
            })
        };
        hints.iter().filter_map(moved).collect()
    }

    /// About what share of some rows the hints leave.
    pub fn share(hints: &[Self], of: &Guess) -> f64 {
        let share =
            |hint: &Self| (hint.index.header.distinct as f64 / of.domain(&hint.columns)).min(1.0);
        hints.iter().map(share).product()
    }
}

type Lower<'a> = Box<dyn FnOnce(Vec<Hint>) -> BoxFuture<'a, Res<Rel>> + Send + 'a>;

/// A side that has not run yet.
struct Side<'a> {
    bytes: f64,
    lower: Lower<'a>,
}

impl Side<'_> {
    fn ready(rel: Rel, bytes: f64) -> Self {
        let bytes = rel.stored.as_ref().map_or(bytes, |stored| stored.bytes() as f64);
        Self { bytes, lower: Box::new(|hints| Box::pin(async move { Ok(rel.hinted(hints)) })) }
    }
}

impl Engine {
    pub(super) async fn join(&self, node: &Join, hints: Vec<Hint>) -> Res<Rel> {
        if node.null_aware {
            return self.not_in(node).await;
        }
        let nulls_match = node.null_equality == NullEquality::NullEqualsNull;
        if node.join_type == JoinType::Inner && !nulls_match {
            return self.inner_joins(node, hints, None).await;
        }
        let inputs = [&*node.left, &*node.right];
        let spec = Spec::new(
            node.join_type,
            inputs.map(|input| &**input.schema()),
            &node.on,
            node.filter.as_ref(),
        )?;
        let spec = Spec { nulls_match, ..spec };
        let side = |side: usize| {
            // A row of a side that is padded with nulls must not turn into one of those.
            let place = |at: usize| {
                let (shown, column) = spec.output[at]?;
                let is_key = |keys: &Vec<usize>| keys.iter().position(|&key| key == column);
                match (&spec.key_columns[shown], &spec.key_columns[side]) {
                    _ if spec.alone[1 - shown] != Alone::None => None,
                    _ if shown == side => Some(column),
                    (Some(shown), Some(own)) => Some(own[is_key(shown)?]),
                    _ => None,
                }
            };
            let (input, mut known, guess) =
                (inputs[side], Hint::moved(&hints, place), guess(inputs[side]));
            let bytes = guess.bytes() * Hint::share(&known, &guess);
            let lower = move |more| {
                known.extend(more);
                self.lower(input, known)
            };
            Side { bytes, lower: Box::new(lower) }
        };
        let sides = [side(0), side(1)];
        self.join_sides(spec, sides).await
    }

    /// Appends to each row, in its place, the one row of a `table` that [fits](Self::fits) and has its keys.
    pub(super) async fn look_up(
        &self,
        rows: Rel,
        table: &Stored,
        schemas: [&DFSchema; 2],
        on: &[(Expr, Expr)],
    ) -> Res<Rel> {
        let spec = Spec { nulls_match: true, ..Spec::new(JoinType::Inner, schemas, on, None)? };
        let (rising, built) = (rows.rising, self.build(spec, 1, table).await?);
        Ok(Rel { rising, ..self.probe(built, rows).await? })
    }

    async fn join_sides(&self, spec: Spec, [left, right]: [Side<'_>; 2]) -> Res<Rel> {
        let first = usize::from(right.bytes <= left.bytes.max(SMALL_BYTES));
        let (small, large) = if first == 0 { (left, right) } else { (right, left) };
        let in_order = |a: Rel, b: Rel| if first == 0 { [a, b] } else { [b, a] };
        let own = (small.lower)(Vec::new()).await?;
        if small.bytes > 4.0 * self.sizes.broadcast() as f64 && own.is_whole_table() {
            let other = (large.lower)(Vec::new()).await?;
            return self.join_partitioned(spec, in_order(own, other), small.bytes as u64).await;
        }
        let own = self.hold(own).await?;
        let (fits, bytes) = (self.fits(&own), own.bytes() as f64);
        if fits && bytes <= 4.0 * large.bytes.max(SMALL_BYTES) {
            let columns = spec.key_columns[1 - first].clone();
            let built = self.build(spec, first, &own).await?;
            drop(own);
            let other = (large.lower)(
                columns.and_then(|columns| built.hint(columns)).into_iter().collect(),
            )
            .await?;
            return self.probe(built, other).await;
        }
        let mut other = (large.lower)(Vec::new()).await?;
        if fits || large.bytes < 4.0 * self.sizes.broadcast() as f64 || !other.is_whole_table() {
            let stored = self.hold(other).await?;
            if self.fits(&stored) && (!fits || stored.bytes() < own.bytes()) {
                return self.probe(self.build(spec, 1 - first, &stored).await?, own.rel()).await;
            }
            other = stored.rel();
        }
        if fits {
            return self.probe(self.build(spec, first, &own).await?, other).await;
        }
        let (sides, bytes) = (in_order(own.rel(), other), own.bytes());
        drop(own);
        self.join_partitioned(spec, sides, bytes).await
    }
}
