//! Expressions that look along the rows: running totals, shifts and moving windows.

use datafusion_common::ScalarValue;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_expr as df;
use datafusion_expr::expr::NullTreatment;
use datafusion_expr::{WindowFrame, WindowFrameBound, WindowFrameUnits};

use super::select::as_window;
use crate::fault::refuse;
use crate::{Expr, plan, when};

/// Functions that look along the rows, in their order and across partitions.
impl Expr {
    /// An aggregate of each row and so many before it, or all before it.
    fn trailing(self, function: &'static str, name: &'static str, before: Option<u64>) -> Self {
        self.map(function, move |value, _| {
            let start = WindowFrameBound::Preceding(ScalarValue::UInt64(before));
            let frame = WindowFrame::new_bounds(
                WindowFrameUnits::Rows,
                start,
                WindowFrameBound::CurrentRow,
            );
            plan::window_call(name, vec![value], Vec::new(), Vec::new(), Some(frame))
        })
    }

    fn cumulative(self, function: &'static str, name: &'static str) -> Self {
        let mut all = when(self.clone().is_not_null(), self.trailing(function, name, None))
            .otherwise(None::<i64>);
        all.name.function = function;
        all
    }

    /// The running total. A null stays a null, and the total goes on after it.
    pub fn cum_sum(self) -> Self {
        self.cumulative("cum_sum", "sum")
    }

    /// The least so far.
    pub fn cum_min(self) -> Self {
        self.cumulative("cum_min", "min")
    }

    /// The greatest so far.
    pub fn cum_max(self) -> Self {
        self.cumulative("cum_max", "max")
    }

    /// How many values there have been so far.
    pub fn cum_count(self) -> Self {
        self.trailing("cum_count", "count", None)
    }

    /// The value so many rows before, or after if that is negative.
    pub fn shift(self, rows: i64) -> Self {
        self.map("shift", move |value, _| {
            plan::window_call("lag", vec![value, df::lit(rows)], Vec::new(), Vec::new(), None)
        })
    }

    /// The change from the row before.
    pub fn diff(self) -> Self {
        self.clone() - self.shift(1)
    }

    /// With the last value before it in place of each null.
    pub fn fill_forward(self) -> Self {
        self.trailing("fill_forward", "last_value", None).map("fill_forward", |mut call, _| {
            if let df::Expr::WindowFunction(call) = &mut call {
                call.params.null_treatment = Some(NullTreatment::IgnoreNulls);
            }
            Ok(call)
        })
    }

    /// A window of each row and those before it, `rows` in all.
    pub fn rolling(self, rows: u64) -> Rolling {
        Rolling { value: self, rows, values_min: rows }
    }

    /// Has its aggregates and windows see only the rows that share these keys.
    pub fn over(self, keys: impl IntoIterator<Item: Into<Self>>) -> Self {
        let (name, parts) =
            (self.name.clone(), [self].into_iter().chain(keys.into_iter().map(Into::into)));
        let mut grouped = Self::of("", parts, |keys, _| {
            let within = |part| {
                let mut part = as_window(part);
                if let df::Expr::WindowFunction(call) = &mut part {
                    call.params.partition_by.extend_from_slice(&keys[1..]);
                }
                Ok(Transformed::yes(part))
            };
            Ok(keys[0].clone().transform_up(within)?.data)
        });
        grouped.name = name;
        grouped
    }
}

/// A moving window, which has yet to get its aggregate.
#[derive(Debug, Clone)]
#[must_use]
pub struct Rolling {
    value: Expr,
    rows: u64,
    values_min: u64,
}

macro_rules! rolling {
    ($($name:ident $function:literal)+) => {$(
        #[doc = concat!("The [`", stringify!($name), "`](Expr::", stringify!($name), ") of each window.")]
        pub fn $name(self) -> Expr {
            self.aggregate(concat!("rolling_", stringify!($name)), $function)
        }
    )+};
}

impl Rolling {
    /// How many values a window needs for its result not to be null. By default it has to be full.
    pub fn min_periods(self, values: u64) -> Self {
        Self { values_min: values, ..self }
    }

    rolling!(sum "sum" mean "avg" min "min" max "max" var "var" std "stddev");

    fn aggregate(self, function: &'static str, name: &'static str) -> Expr {
        let Some(before) = self.rows.checked_sub(1) else {
            return self.value.map(function, |_, _| refuse!("a window has at least one row"));
        };
        let is_full = self
            .value
            .clone()
            .trailing(function, "count", Some(before))
            .ge(self.values_min.min(i64::MAX as u64) as i64);
        let mut all =
            when(is_full, self.value.trailing(function, name, Some(before))).otherwise(None::<i64>);
        all.name.function = function;
        all
    }
}
