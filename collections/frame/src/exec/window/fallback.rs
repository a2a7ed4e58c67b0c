//! The window functions that are left to DataFusion's operators, which hold a frame or a whole partition.

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field, SchemaRef};
use datafusion_common::DFSchema;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_expr::expr::{NullTreatment, WindowFunction};
use datafusion_expr::{Expr, ExprSchemable, cast};
use datafusion_physical_expr::window::WindowExpr;
use datafusion_physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion_physical_plan::InputOrderMode;
use datafusion_physical_plan::windows::{BoundedWindowAggExec, WindowAggExec, create_window_expr};

use super::cursor::{Open, Queue};
use crate::exec::eval::physical;
use crate::exec::hosted::Hosted;
use crate::exec::{Cx, batch};
use crate::fault::Res;

pub struct Fallback {
    expr: Arc<dyn WindowExpr>,
    schema: SchemaRef,
    order: Option<LexOrdering>,
}

impl Fallback {
    /// The operator is given no views. It joins what is left of its batches to each new one, and
    /// views would so keep the strings of a whole partition.
    pub fn new(call: &WindowFunction, viewed: &DFSchema) -> Res<Self> {
        let flat = |of: &DataType| match of {
            DataType::Utf8View => Some(DataType::LargeUtf8),
            DataType::BinaryView => Some(DataType::LargeBinary),
            _ => None,
        };
        let fields = viewed.iter().map(|(table, field)| {
            let of = flat(field.data_type()).unwrap_or_else(|| field.data_type().clone());
            (table.cloned(), Arc::new(Field::new(field.name(), of, true)))
        });
        let schema =
            &DFSchema::new_with_metadata(fields.collect(), std::collections::HashMap::new())?;
        let view = |part: Expr| {
            let of = part.try_as_col().map(|_| part.get_type(viewed)).transpose()?;
            Ok(match of.filter(|of| flat(of).is_some()) {
                Some(of) => Transformed::yes(cast(part, of)),
                None => Transformed::no(part),
            })
        };
        let physical =
            |expr: &Expr, schema| physical(&expr.clone().transform_up(view)?.data, schema);
        let (mut params, own) = (call.params.clone(), batch::loose(schema.as_arrow()));
        for argument in params.args.iter_mut().filter(|own| own.as_literal().is_none()) {
            if let Some(of) = flat(&argument.get_type(viewed)?) {
                *argument = cast(argument.clone(), of);
            }
        }
        let all = |exprs: &[Expr]| {
            exprs.iter().map(|expr| physical(expr, schema)).collect::<Res<Vec<_>>>()
        };
        let key = |key: &datafusion_expr::SortExpr| {
            Ok(PhysicalSortExpr::new(
                physical(&key.expr, schema)?,
                SortOptions::new(!key.asc, key.nulls_first),
            ))
        };
        let (partition, order) =
            (all(&params.partition_by)?, params.order_by.iter().map(key).collect::<Res<Vec<_>>>()?);
        let filter = params.filter.as_ref().map(|filter| physical(filter, schema)).transpose()?;
        let (frame, skips_nulls) = (
            Arc::new(params.window_frame.clone()),
            params.null_treatment == Some(NullTreatment::IgnoreNulls),
        );
        let expr = create_window_expr(
            &call.fun,
            "__window".into(),
            &all(&params.args)?,
            &partition,
            &order,
            frame,
            own.clone(),
            skips_nulls,
            params.distinct,
            filter,
        )?;
        let ascending = partition
            .into_iter()
            .map(|key| PhysicalSortExpr::new(key, SortOptions::new(false, false)));
        Ok(Self { expr, schema: own, order: LexOrdering::new(ascending.chain(order)) })
    }

    pub fn values<'a>(&'a self, of: DataType, cx: Cx<'a>, open: Open<'a>) -> Res<Queue<'a>> {
        let Self { expr, schema, order } = self;
        let mut hosted = Hosted::new(schema.clone(), order.clone(), |input| {
            Ok(match expr.uses_bounded_memory() {
                true => Arc::new(BoundedWindowAggExec::try_new(
                    vec![expr.clone()],
                    input,
                    InputOrderMode::Sorted,
                    false,
                )?),
                false => Arc::new(WindowAggExec::try_new(vec![expr.clone()], input, false)?),
            })
        })?;
        let (mut rows, mut lease) = (open()?.map(Some).chain([None]), cx.lease("window frame", 0)?);
        let (mut held, mut width) = (0, 0);
        let mut next = move || loop {
            if let Some(batch) = hosted.next()? {
                held -= batch.num_rows();
                return Ok(batch.columns().last().cloned());
            }
            let Some(batch) = rows.next() else { return Ok(None) };
            let columns = Vec::from_iter(0..schema.fields().len());
            let batch = batch.transpose()?.map(|batch| batch.project(&columns)).transpose()?;
            if let Some(batch) = &batch {
                (held, width) =
                    (held + batch.num_rows(), width.max(batch::bytes(batch) / batch.num_rows()));
                cx.cover(&mut lease, held * (2 * width + 96))?;
            }
            hosted.feed(batch)?;
        };
        Ok(Queue::new(of, std::iter::from_fn(move || next().transpose())))
    }
}
