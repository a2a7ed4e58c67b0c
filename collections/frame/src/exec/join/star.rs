//! Orders a cluster of inner joins.
//!
//! The largest table streams, and the others hang from it in a tree, by the keys that tell most rows
//! apart. Branches are run and built smallest first, and each hints at the keys that are left to all
//! that come after it. Their measured sizes then decide the order in which they are probed.

use datafusion_expr::{Expr, Join};
use futures::future::BoxFuture;

use super::broadcast::Built;
use super::cluster::{Cluster, Id, id_of};
use super::{Hint, SMALL_BYTES, Side};
use crate::exec::eval::Eval;
use crate::exec::{Engine, Rel, batch};
use crate::fault::Res;

/// A branch that has been built, and the keys by which it is probed.
struct Branch {
    leaves: Vec<usize>,
    on: Vec<(Expr, Expr)>,
    built: Built,
    share: f64,
}

impl Engine {
    pub(in crate::exec) async fn inner_joins(
        &self,
        node: &Join,
        hints: Vec<Hint>,
        shown: Option<Vec<usize>>,
    ) -> Res<Rel> {
        let mut cluster = Cluster::new(node)?;
        let hints = Hint::moved(&hints, |at| Some(cluster.output[at]));
        if let Some(shown) = shown {
            cluster.output = shown.into_iter().map(|at| cluster.output[at]).collect();
        }
        let root = cluster.plant(&hints);
        let (rel, ids) =
            (self.branch(&cluster, root, hints).await?, cluster.shown(&cluster.branch(root)));
        let column =
            |id: &Id| Eval::column(ids.binary_search(id).expect("it is needed"), &rel.schema);
        let columns: Vec<Eval> = cluster.output.iter().map(column).collect();
        Ok(rel.project(
            batch::unnamed(columns.iter().map(|column| column.data_type().clone())),
            columns,
        ))
    }

    fn branch<'a>(
        &'a self,
        cluster: &'a Cluster<'_>,
        leaf: usize,
        mut hints: Vec<Hint>,
    ) -> BoxFuture<'a, Res<Rel>> {
        Box::pin(async move {
            let (mut waiting, mut branches) =
                (cluster.children[leaf].clone(), Vec::<Branch>::new());
            let mut unbuilt = None;
            while !waiting.is_empty() {
                waiting.sort_by(|&a, &b| {
                    cluster.branch_bytes(b, &hints).total_cmp(&cluster.branch_bytes(a, &hints))
                });
                let child = waiting[waiting.len() - 1];
                let (bytes, own) =
                    (cluster.branch_bytes(child, &hints), cluster.leaf_bytes(leaf, &hints));
                if bytes > own.max(SMALL_BYTES) || bytes > 2.0 * self.sizes.broadcast() as f64 {
                    break;
                }
                waiting.pop();
                let (leaves, stored) = (
                    cluster.branch(child),
                    self.hold(self.branch(cluster, child, hints.clone()).await?).await?,
                );
                if !self.fits(&stored) {
                    unbuilt = Some((leaves, stored));
                    break;
                }
                let sides = [&[leaf], &leaves[..]];
                let (on, built) = (
                    cluster.between(sides).0,
                    self.build(cluster.spec(sides, None)?, 1, &stored).await?,
                );
                drop(stored);
                let hint = on
                    .iter()
                    .map(|key| id_of(&key.0))
                    .collect::<Option<_>>()
                    .and_then(|ids| built.hint(ids));
                let share = cluster.leaf_share(leaf, hint.as_slice());
                let growth = built.header().rows as f64 / built.header().distinct.max(1) as f64;
                hints.extend(
                    hint.filter(|_| share < 0.9 || !cluster.leaves[leaf].guess.is_measured),
                );
                branches.push(Branch { leaves, on, built, share: share * growth });
            }

            let (mut joined, bytes) = (vec![leaf], cluster.leaf_bytes(leaf, &hints));
            let mut rel =
                self.lower(cluster.leaves[leaf].plan, cluster.leaf_hints(leaf, &hints)).await?;
            branches.sort_by(|a, b| a.share.total_cmp(&b.share));
            for Branch { leaves, on, built, .. } in branches {
                rel = self
                    .probe(built.for_spec(cluster.spec([&joined, &leaves], Some(&on))?), rel)
                    .await?;
                joined.extend(leaves);
            }
            let unbuilt = unbuilt.map(|(leaves, stored)| (leaves, Side::ready(stored.rel(), 0.0)));
            let later = waiting.into_iter().rev().map(|child| {
                let (leaves, mut known) = (cluster.branch(child), hints.clone());
                let (bytes, shown) = (cluster.branch_bytes(child, &hints), cluster.shown(&leaves));
                let lower = move |more: Vec<Hint>| {
                    known.extend(Hint::moved(&more, |at| Some(shown[at])));
                    self.branch(cluster, child, known)
                };
                (leaves, Side { bytes, lower: Box::new(lower) })
            });
            for (leaves, side) in unbuilt.into_iter().chain(later).collect::<Vec<_>>() {
                rel = self
                    .join_sides(
                        cluster.spec([&joined, &leaves], None)?,
                        [Side::ready(rel, bytes), side],
                    )
                    .await?;
                joined.extend(leaves);
            }
            Ok(rel)
        })
    }
}
