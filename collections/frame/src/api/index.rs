//! A frame that is sorted by a column, and knows where each partition starts and ends.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion_expr::{ident, lit};
use tidemill_runtime::{Error, Lazy, Result};

use crate::fault::outward;
use crate::io::Persisted;
use crate::plan::{Custom, Op};
use crate::{DataFrame, Expr, Operand, Table, col};

#[derive(Clone)]
pub(super) struct Index {
    column: String,
    divisions: RecordBatch,
}

impl DataFrame {
    /// Sorts the frame by a column now, and persists it. The column stays. From then on, [`loc`](Self::loc) and
    /// any filter on that column read only the partitions that can have its rows.
    ///
    /// # Errors
    /// As for [`Lazy::compute`].
    pub fn set_index(&self, column: impl Into<String>) -> Result<Self> {
        let column = column.into();
        let stored = self.sort([&column])?.reading(|rows| Ok(rows.stored())).compute()?;
        let stored = stored.rearranged(
            stored.layout.partitions.iter().filter(|pieces| !pieces.is_empty()).cloned().collect(),
        );
        let at = super::find_column(&stored.layout.schema, &column)?;
        let plain = Self::scan(Persisted { stored: stored.clone(), divisions: None })?;
        let numbered =
            plain.derive("set_index", [], |plan| Custom::plan(Arc::new(Op::Position), plan))?;
        let partition =
            Expr::of("", [], |_, _| Ok(ident(Custom::POSITION) / lit(Custom::PARTITION_STRIDE)))
                .alias("partition");
        let ends = numbered
            .group_by([partition])
            .agg([col(&column).first().alias("first"), col(&column).last().alias("last")])?;
        let divisions = ends.sort(["partition"])?.drop(["partition"])?.compute()?.to_batch()?;
        let bounds = [0, 1].map(|end| divisions.column(end).clone());
        outward(|| {
            Ok(Self {
                index: Some(Index { column, divisions }),
                ..Self::scan(Persisted { stored, divisions: Some((at, bounds)) })?
            })
        })
    }

    /// The `first` and the `last` value of the index in each partition, if the frame comes of
    /// [`set_index`](Self::set_index) and has at most been filtered since.
    pub fn divisions(&self) -> Option<Table> {
        self.index.as_ref().map(|index| Table {
            schema: index.divisions.schema(),
            batches: vec![index.divisions.clone()],
        })
    }

    /// The rows whose index lies in a range.
    ///
    /// # Errors
    /// If the frame has no [divisions](Self::divisions), or the bounds are of another type.
    pub fn loc<T: Operand + Clone>(&self, range: impl RangeBounds<T>) -> Result<Self> {
        let index = self.index.as_ref().ok_or_else(|| {
            Error::invalid("`loc` needs an index; call `set_index` first, or use `filter`")
        })?;
        let within = |bound: Bound<&T>,
                      included: fn(Expr, T) -> Expr,
                      excluded: fn(Expr, T) -> Expr| match bound {
            Bound::Included(value) => included(col(&index.column), value.clone()),
            Bound::Excluded(value) => excluded(col(&index.column), value.clone()),
            Bound::Unbounded => crate::lit(true),
        };
        self.filter(
            within(range.start_bound(), Expr::ge, Expr::gt)
                & within(range.end_bound(), Expr::le, Expr::lt),
        )
    }
}
