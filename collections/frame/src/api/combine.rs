//! Joining and concatenating frames.

use datafusion_common::Column;
use datafusion_expr as df;
use datafusion_expr::{LogicalPlan, LogicalPlanBuilder};
use tidemill_runtime::{Error, Result};

use super::find_column;
use super::select::{all_columns, build_all, check, project};
use crate::fault::{Res, refuse};
use crate::{DataFrame, Expr, plan};

/// Which rows a join gives. A null key matches nothing, not even another null.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JoinType {
    /// Each pair of rows that match.
    Inner,
    /// Those, and each left row without a match, beside nulls.
    Left,
    /// Those, and each right row without a match.
    Right,
    /// Those, and each row of either side without a match.
    Full,
    /// Each left row that has a match, once, with the left columns alone.
    Semi,
    /// Each left row that has none.
    Anti,
}

fn join(sides: [LogicalPlan; 2], keys: [&[Expr]; 2], kind: JoinType) -> Res<LogicalPlan> {
    let [left, right] = sides;
    let (left, right) = (
        LogicalPlanBuilder::from(left).alias("left")?.build()?,
        LogicalPlanBuilder::from(right).alias("right")?.build()?,
    );
    let pairs = Vec::from_iter(
        build_all(keys[0], left.schema())?.into_iter().zip(build_all(keys[1], right.schema())?),
    );
    let equal = Vec::from_iter(pairs.iter().map(|(a, b)| a.clone().eq(b.clone())));
    check(&equal, &left.schema().join(right.schema())?)?;
    let (mut columns, mut names) = (
        all_columns(left.schema()),
        Vec::from_iter(left.schema().fields().iter().map(|field| field.name().clone())),
    );
    for (own, field) in all_columns(right.schema())
        .into_iter()
        .zip(right.schema().fields())
        .filter(|_| !matches!(kind, JoinType::Semi | JoinType::Anti))
    {
        // A key that both sides call the same is one column.
        let twin = df::Expr::Column(Column::new(Some("left"), field.name()));
        match names.iter().position(|name| name == field.name()) {
            Some(at) if pairs.contains(&(twin.clone(), own.clone())) => match kind {
                JoinType::Right => columns[at] = own,
                JoinType::Full => columns[at] = plan::call("coalesce", vec![twin, own])?,
                _ => {}
            },
            _ => {
                let mut name = field.name().clone();
                while names.contains(&name)
                    || (name != *field.name()
                        && right.schema().has_column_with_unqualified_name(&name))
                {
                    name += "_right";
                }
                columns.push(own);
                names.push(name);
            }
        }
    }
    let kind = match kind {
        JoinType::Inner => df::JoinType::Inner,
        JoinType::Left => df::JoinType::Left,
        JoinType::Right => df::JoinType::Right,
        JoinType::Full => df::JoinType::Full,
        JoinType::Semi => df::JoinType::LeftSemi,
        JoinType::Anti => df::JoinType::LeftAnti,
    };
    let left = LogicalPlanBuilder::from(left);
    project(
        if equal.is_empty() { left.cross_join(right)? } else { left.join_on(right, kind, equal)? }
            .build()?,
        columns,
        names,
    )
}

impl DataFrame {
    /// Joins on columns that both frames have. Each of those appears once, and any other name that both
    /// have gets `_right` added. The rows come in no particular order.
    ///
    /// # Errors
    /// If a key is missing, or cannot be compared with the other side's.
    pub fn join(
        &self,
        right: &Self,
        on: impl IntoIterator<Item: Into<Expr>>,
        kind: JoinType,
    ) -> Result<Self> {
        let keys = Vec::from_iter(on.into_iter().map(Into::into));
        self.join_on(right, keys.clone(), keys, kind)
    }

    /// Like [`join`](Self::join), with keys of their own for each side.
    ///
    /// # Errors
    /// Also unless both have the same number of keys, and at least one.
    pub fn join_on(
        &self,
        right: &Self,
        left_on: impl IntoIterator<Item: Into<Expr>>,
        right_on: impl IntoIterator<Item: Into<Expr>>,
        kind: JoinType,
    ) -> Result<Self> {
        let keys: [Vec<Expr>; 2] = [
            left_on.into_iter().map(Into::into).collect(),
            right_on.into_iter().map(Into::into).collect(),
        ];
        if keys[0].len() != keys[1].len() || keys[0].is_empty() {
            return Err(Error::invalid(
                "a join needs as many left keys as right ones, and at least one",
            ));
        }
        self.joined(right, keys, kind)
    }

    /// Each left row beside each right row.
    ///
    /// # Errors
    /// If the frames have too many operations behind them.
    pub fn cross_join(&self, right: &Self) -> Result<Self> {
        self.joined(right, Default::default(), JoinType::Inner)
    }

    fn joined(&self, right: &Self, keys: [Vec<Expr>; 2], kind: JoinType) -> Result<Self> {
        let (sides, read) = ([self.clone(), right.clone()], keys.concat());
        let inputs = read.iter().flat_map(|key| &key.frames).chain([self, right]);
        Self::new("join", inputs, move || {
            join([sides[0].plan()?, sides[1].plan()?], [&keys[0], &keys[1]], kind)
        })
    }

    /// The rows of each frame in turn. Columns are matched by name.
    ///
    /// # Errors
    /// If there is no frame, or one has other columns than the first.
    pub fn concat<'a>(frames: impl IntoIterator<Item = &'a Self>) -> Result<Self> {
        let frames = Vec::from_iter(frames.into_iter().cloned());
        Self::new("concat", &frames.clone(), move || {
            let plans = frames.iter().map(Self::plan).collect::<Res<Vec<_>>>()?;
            let Some(first) = plans.first().map(|plan| plan.schema().clone()) else {
                refuse!("there are no frames")
            };
            let alike = |plan: LogicalPlan| {
                if plan.schema().fields().len() != first.fields().len() {
                    refuse!(
                        "one frame has {}, but the first has {}",
                        super::list_columns(plan.schema().as_arrow()),
                        super::list_columns(first.as_arrow())
                    );
                }
                let own = |field: &arrow::datatypes::FieldRef| {
                    Ok((
                        plan.schema()
                            .qualified_field(find_column(plan.schema().as_arrow(), field.name())?)
                            .into(),
                        field.name().clone(),
                    ))
                };
                let (columns, names) =
                    first.fields().iter().map(own).collect::<Res<(Vec<_>, Vec<_>)>>()?;
                project(plan, columns, names)
            };
            plan::union(plans.into_iter().map(alike).collect::<Res<_>>()?)
        })
    }
}
