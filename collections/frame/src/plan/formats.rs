//! Makes the format of `to_char` plain text. Beside any other type of text, DataFusion would turn the time
//! into nanoseconds in UTC, which end in 2262.

use arrow::datatypes::DataType;
use datafusion_common::config::ConfigOptions;
use datafusion_common::tree_node::Transformed;
use datafusion_common::{DFSchema, Result};
use datafusion_expr::expr_rewriter::FunctionRewrite;
use datafusion_expr::{Expr, ExprSchemable};

#[derive(Debug)]
pub struct PlainFormats;

impl FunctionRewrite for PlainFormats {
    fn name(&self) -> &str {
        "plain formats"
    }

    fn rewrite(
        &self,
        mut expr: Expr,
        schema: &DFSchema,
        _: &ConfigOptions,
    ) -> Result<Transformed<Expr>> {
        if let Expr::ScalarFunction(call) = &mut expr
            && let ("to_char", [_, format]) = (call.func.name(), &mut call.args[..])
            && !format.get_type(schema).is_ok_and(|of| of == DataType::Utf8)
        {
            *format = datafusion_expr::cast(format.clone(), DataType::Utf8);
            return Ok(Transformed::yes(expr));
        }
        Ok(Transformed::no(expr))
    }
}
