//! Inner joins that follow each other, as tables and conditions that can be joined in any order.

use arrow::datatypes::FieldRef;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{DFSchema, JoinType, NullEquality};
use datafusion_expr::utils::{conjunction, split_conjunction};
use datafusion_expr::{Expr, Join, LogicalPlan, ident};

use super::{Hint, SMALL_BYTES, Spec};
use crate::exec::batch;
use crate::fault::Res;
use crate::plan::{Guess, column_of, guess};

/// Columns are numbered across the whole cluster, and named by their numbers.
pub type Id = usize;

pub struct Leaf<'a> {
    pub plan: &'a LogicalPlan,
    ids: Vec<Id>,
    pub guess: Guess,
}

struct Condition {
    expr: Expr,
    ids: Vec<Id>,
    /// The two sides of an equality that can be a key, with the columns of each.
    sides: Option<[(Expr, Vec<Id>); 2]>,
}

#[derive(Default)]
pub struct Cluster<'a> {
    pub leaves: Vec<Leaf<'a>>,
    /// For each column, its leaf and its field.
    columns: Vec<(usize, FieldRef)>,
    conditions: Vec<Condition>,
    pub output: Vec<Id>,
    /// For each column, the lowest that it is known to equal.
    classes: Vec<Id>,
    pub children: Vec<Vec<usize>>,
}

fn ids_of(expr: &Expr) -> Vec<Id> {
    expr.column_refs().iter().map(|column| column.name.parse().expect("it was renamed")).collect()
}

pub fn id_of(expr: &Expr) -> Option<Id> {
    matches!(expr, Expr::Column(_)).then(|| ids_of(expr)[0])
}

fn renamed(expr: &Expr, schema: &DFSchema, ids: &[Id]) -> Res<Expr> {
    let rename = |expr| match expr {
        Expr::Column(column) => {
            Ok(Transformed::yes(ident(ids[schema.index_of_column(&column)?].to_string())))
        }
        other => Ok(Transformed::no(other)),
    };
    Ok(expr.clone().transform_up(rename)?.data)
}

pub fn inner(plan: &LogicalPlan) -> Option<&Join> {
    match plan {
        LogicalPlan::Join(join) if join.join_type == JoinType::Inner => {
            (join.null_equality == NullEquality::NullEqualsNothing).then_some(join)
        }
        _ => None,
    }
}

impl<'a> Cluster<'a> {
    pub fn new(node: &'a Join) -> Res<Self> {
        let mut cluster = Self::default();
        cluster.output = cluster.add_join(node)?;
        cluster.classes = (0..cluster.columns.len()).collect();
        for [(a, _), (b, _)] in
            cluster.conditions.iter().filter_map(|condition| condition.sides.as_ref())
        {
            if let Some((a, b)) = id_of(a).zip(id_of(b)) {
                let (a, b) = (cluster.classes[a], cluster.classes[b]);
                cluster
                    .classes
                    .iter_mut()
                    .filter(|class| **class == a.max(b))
                    .for_each(|class| *class = a.min(b));
            }
        }
        Ok(cluster)
    }

    fn add_join(&mut self, join: &'a Join) -> Res<Vec<Id>> {
        let (left, right) = (self.add(&join.left)?, self.add(&join.right)?);
        for (a, b) in &join.on {
            let (a, b) =
                (renamed(a, join.left.schema(), &left)?, renamed(b, join.right.schema(), &right)?);
            let expr = a.clone().eq(b.clone());
            let sides = Some([a, b].map(|side| (side.clone(), ids_of(&side))));
            self.conditions.push(Condition { ids: ids_of(&expr), expr, sides });
        }
        let all = [left, right].concat();
        for part in join.filter.iter().flat_map(split_conjunction) {
            let expr = renamed(part, &join.schema, &all)?;
            self.conditions.push(Condition { ids: ids_of(&expr), expr, sides: None });
        }
        Ok(all)
    }

    fn add(&mut self, plan: &'a LogicalPlan) -> Res<Vec<Id>> {
        if let Some(join) = inner(plan) {
            return self.add_join(join);
        }
        if let LogicalPlan::Projection(node) = plan
            && let Some(join) = inner(&node.input)
            && let Some(picked) = node
                .expr
                .iter()
                .map(|expr| column_of(expr, &join.schema))
                .collect::<Option<Vec<_>>>()
        {
            let all = self.add_join(join)?;
            return Ok(picked.into_iter().map(|at| all[at]).collect());
        }
        let ids =
            Vec::from_iter(self.columns.len()..self.columns.len() + plan.schema().fields().len());
        self.columns
            .extend(plan.schema().fields().iter().map(|field| (self.leaves.len(), field.clone())));
        self.leaves.push(Leaf { plan, ids: ids.clone(), guess: guess(plan) });
        Ok(ids)
    }

    fn leaf_of(&self, id: Id) -> usize {
        self.columns[id].0
    }

    /// How many values a key may have.
    fn domain(&self, (_, ids): &(Expr, Vec<Id>)) -> f64 {
        let of = |&id: &Id| {
            let leaf = &self.leaves[self.leaf_of(id)];
            leaf.guess.domain(&[id - leaf.ids[0]])
        };
        ids.iter().map(of).fold(1.0, f64::max)
    }

    /// Hangs every leaf from the largest, which it returns.
    pub fn plant(&mut self, hints: &[Hint]) -> usize {
        let size = |leaf: usize| self.leaf_bytes(leaf, hints).max(SMALL_BYTES);
        let all = 0..self.leaves.len();
        let root = all
            .clone()
            .reduce(|a, b| if size(b) > size(a) { b } else { a })
            .expect("there are two");
        let (mut placed, mut children) = (vec![root], vec![Vec::new(); all.len()]);
        while placed.len() < all.len() {
            let mut best: Option<(f64, usize, usize)> = None;
            for sides in self.conditions.iter().filter_map(|condition| condition.sides.as_ref()) {
                let leaves =
                    sides.each_ref().map(|(_, ids)| ids.first().map(|&id| self.leaf_of(id)));
                let [Some(a), Some(b)] = leaves else { continue };
                let (parent, child) = if placed.contains(&a) { (a, b) } else { (b, a) };
                let worth = self.domain(&sides[0]).min(self.domain(&sides[1]));
                if placed.contains(&parent)
                    && !placed.contains(&child)
                    && best.is_none_or(|best| worth > best.0)
                {
                    best = Some((worth, parent, child));
                }
            }
            let unlinked = || {
                (0.0, root, all.clone().find(|leaf| !placed.contains(leaf)).expect("one is left"))
            };
            let (_, parent, child) = best.unwrap_or_else(unlinked);
            children[parent].push(child);
            placed.push(child);
        }
        self.children = children;
        root
    }

    pub fn branch(&self, leaf: usize) -> Vec<usize> {
        std::iter::once(leaf)
            .chain(self.children[leaf].iter().flat_map(|&child| self.branch(child)))
            .collect()
    }

    pub fn leaf_hints(&self, leaf: usize, hints: &[Hint]) -> Vec<Hint> {
        Hint::moved(hints, |id| {
            self.leaves[leaf].ids.iter().position(|&own| self.classes[own] == self.classes[id])
        })
    }

    pub fn leaf_share(&self, leaf: usize, hints: &[Hint]) -> f64 {
        Hint::share(&self.leaf_hints(leaf, hints), &self.leaves[leaf].guess)
    }

    pub fn leaf_bytes(&self, leaf: usize, hints: &[Hint]) -> f64 {
        self.leaves[leaf].guess.bytes() * self.leaf_share(leaf, hints)
    }

    /// About how large a branch is once it has been joined, if each row finds at most one match.
    pub fn branch_bytes(&self, leaf: usize, hints: &[Hint]) -> f64 {
        let (all, own) = (self.branch(leaf), &self.leaves[leaf].guess);
        let kept: f64 = all[1..].iter().map(|&other| self.leaves[other].guess.share).product();
        let width: f64 = all.iter().map(|&other| self.leaves[other].guess.width()).sum();
        own.rows * self.leaf_share(leaf, hints) * kept * width
    }

    fn is_within(&self, ids: &[Id], leaves: &[usize]) -> bool {
        ids.iter().all(|&id| leaves.contains(&self.leaf_of(id)))
    }

    /// The columns of some leaves that are still needed once those are joined.
    fn needed(&self, leaves: &[usize]) -> Vec<Id> {
        let open =
            self.conditions.iter().filter(|condition| !self.is_within(&condition.ids, leaves));
        let wanted = Vec::from_iter(open.flat_map(|condition| &condition.ids).chain(&self.output));
        let own = (0..self.columns.len()).filter(|&id| leaves.contains(&self.leaf_of(id)));
        own.filter(|id| wanted.contains(&id)).collect()
    }

    fn schema(&self, ids: &[Id]) -> Res<DFSchema> {
        let fields = ids.iter().map(|&id| (id.to_string(), self.columns[id].1.data_type().clone()));
        Ok(DFSchema::try_from(batch::schema_of(fields))?)
    }

    /// The keys between two sets of leaves, the most telling first, and the other conditions that
    /// joining them settles.
    pub fn between(&self, sides: [&[usize]; 2]) -> (Vec<(Expr, Expr)>, Vec<Expr>) {
        let (both, mut keys, mut rest) = (sides.concat(), Vec::new(), Vec::new());
        for Condition { expr, ids, sides: equal } in &self.conditions {
            let is_settled = |side: &&[usize]| side.len() > 1 && self.is_within(ids, side);
            if !self.is_within(ids, &both) || sides.iter().any(is_settled) {
                continue;
            }
            let spans = |a: &(Expr, Vec<Id>), b: &(Expr, Vec<Id>)| {
                self.is_within(&a.1, sides[0]) && self.is_within(&b.1, sides[1])
            };
            match equal {
                Some([a, b]) | Some([b, a]) if spans(a, b) => {
                    keys.push((self.domain(b), (a.0.clone(), b.0.clone())))
                }
                _ => rest.push(expr.clone()),
            }
        }
        keys.sort_by(|a, b| b.0.total_cmp(&a.0));
        (keys.into_iter().map(|key| key.1).collect(), rest)
    }

    /// The columns that some leaves have once they are joined.
    pub fn shown(&self, leaves: &[usize]) -> Vec<Id> {
        if let [leaf] = leaves { self.leaves[*leaf].ids.clone() } else { self.needed(leaves) }
    }

    /// The join of two sets of leaves on `on`. Other conditions between them are tested on the pairs.
    pub fn spec(&self, sides: [&[usize]; 2], on: Option<&[(Expr, Expr)]>) -> Res<Spec> {
        let ((keys, mut rest), shown) = (self.between(sides), sides.map(|side| self.shown(side)));
        let on = on.unwrap_or(&keys);
        rest.extend(
            keys.iter().filter(|key| !on.contains(key)).map(|(a, b)| a.clone().eq(b.clone())),
        );
        let schemas = [&self.schema(&shown[0])?, &self.schema(&shown[1])?];
        let place = |id: Id| {
            (0..2).find_map(|side| Some((side, shown[side].iter().position(|&own| own == id)?)))
        };
        let output = self.needed(&sides.concat()).into_iter().map(place).collect();
        Ok(Spec::new(JoinType::Inner, schemas, on, conjunction(rest).as_ref())?.showing(output))
    }
}
