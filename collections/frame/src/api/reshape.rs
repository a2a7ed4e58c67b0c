//! Between long tables and wide ones.

use datafusion_common::ScalarValue;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_expr as df;
use datafusion_expr::LogicalPlanBuilder;
use tidemill_runtime::{Error, Lazy, Result};

use crate::fault::outward;
use crate::{DataFrame, Expr, col, lit};

const PIVOT_COLUMNS_MAX: usize = 1000;

impl DataFrame {
    /// A row for each value of `index`, in order, and a column for each value of `columns`, which holds
    /// the `aggregate` of the rows that have both. The values of `columns` are computed now.
    ///
    /// # Errors
    /// If they are more than a thousand, and as for [`GroupBy::agg`](crate::GroupBy::agg).
    pub fn pivot(
        &self,
        index: impl IntoIterator<Item: Into<Expr>>,
        columns: impl Into<Expr>,
        aggregate: Expr,
    ) -> Result<Self> {
        let (index, key) = (Vec::from_iter(index.into_iter().map(Into::into)), columns.into());
        let found = self
            .select([key.clone().alias("key")])?
            .unique()?
            .sort(["key"])?
            .head(PIVOT_COLUMNS_MAX + 1)?
            .compute()?
            .column("key")?;
        if found.len() > PIVOT_COLUMNS_MAX {
            return Err(Error::invalid(format_args!(
                "a pivot can make {PIVOT_COLUMNS_MAX} columns, and this would make more"
            )));
        }
        let column = |row| {
            let value = ScalarValue::try_from_array(&found, row)?;
            let name = if value.is_null() {
                "null".into()
            } else {
                arrow::util::display::array_value_to_string(&found, row)?
            };
            let own = Expr::of("", [aggregate.clone(), key.clone()], move |parts, _| {
                let is_own = df::binary_expr(
                    parts[1].clone(),
                    df::Operator::IsNotDistinctFrom,
                    df::lit(value.clone()),
                );
                let restrict = |mut part| {
                    if let df::Expr::AggregateFunction(call) = &mut part {
                        call.params.filter = Some(Box::new(is_own.clone()));
                    }
                    Ok(Transformed::yes(part))
                };
                Ok(parts[0].clone().transform_up(restrict)?.data)
            });
            Ok(own.alias(name))
        };
        let wide = self
            .group_by(index.clone())
            .agg(outward(|| (0..found.len()).map(column).collect::<Result<Vec<_>, _>>())?)?;
        wide.sort(&wide.columns()[..index.len()])
    }

    /// The rows once for each of the columns `values`, or if none are named, for each but the `ids`: with
    /// the `ids`, that column's name as `variable`, and its `value`.
    ///
    /// # Errors
    /// If a name is wrong, or the values have no type in common.
    pub fn melt(
        &self,
        ids: impl IntoIterator<Item: Into<String>>,
        values: impl IntoIterator<Item: Into<String>>,
    ) -> Result<Self> {
        let ids: Vec<String> = ids.into_iter().map(Into::into).collect();
        let mut values: Vec<String> = values.into_iter().map(Into::into).collect();
        if values.is_empty() {
            values = self.drop(&ids)?.columns();
        }
        let part = |name: &String| {
            self.select(
                ids.iter()
                    .map(col)
                    .chain([lit(&**name).alias("variable"), col(name).alias("value")]),
            )
        };
        Self::concat(&values.iter().map(part).collect::<Result<Vec<_>>>()?)
    }

    /// A row for each element of a column of lists, or a column for each field of a column of structs.
    ///
    /// # Errors
    /// If it is neither.
    pub fn explode(&self, column: impl Into<String>) -> Result<Self> {
        let column = column.into();
        self.derive("explode", [], move |plan| {
            let column = datafusion_common::Column::from(
                plan.schema()
                    .qualified_field(super::find_column(plan.schema().as_arrow(), &column)?),
            );
            Ok(LogicalPlanBuilder::from(plan).unnest_column(column)?.build()?)
        })
    }
}
