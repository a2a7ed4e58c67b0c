//! The functions of expressions: of numbers, text and times, and aggregates.

use arrow::datatypes::{DataType, TimeUnit};
use datafusion_common::ScalarValue;
use datafusion_expr as df;
use datafusion_expr::ExprSchemable;
use datafusion_expr::expr::NullTreatment;

use crate::fault::refuse;
use crate::{Expr, Operand, col, lit, plan, when};

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident($($argument:ident),*) $function:literal;)+) => {$(
        $(#[$doc])*
        pub fn $name(self $(, $argument: impl Operand)*) -> Self {
            Self::of(stringify!($name), [self $(, $argument.into_expr())*], |parts, _| plan::call($function, parts))
        }
    )+};
}

macro_rules! parts_of_times {
    ($($(#[$doc:meta])* $name:ident $part:literal;)+) => {$(
        $(#[$doc])*
        pub fn $name(self) -> Self {
            self.map(stringify!($name), |time, _| plan::call("date_part", vec![df::lit($part), time]))
        }
    )+};
}

macro_rules! shorthands {
    ($($name:ident)+) => {$(
        #[doc = concat!("The [`", stringify!($name), "`](Expr::", stringify!($name), ") of a column.")]
        pub fn $name(column: impl Into<String>) -> Expr {
            col(column).$name()
        }
    )+};
}

shorthands!(sum mean min max);

/// The number of rows, in a column `count`.
pub fn count() -> Expr {
    lit(1).count()
}

/// Numbers, text, lists and structs.
impl Expr {
    functions! {
        /// Without its sign.
        abs() "abs";
        /// The square root.
        sqrt() "sqrt";
        /// The natural logarithm.
        ln() "ln";
        /// e to this power.
        exp() "exp";
        /// To a power.
        pow(exponent) "power";
        /// Rounded down.
        floor() "floor";
        /// Rounded up.
        ceil() "ceil";
        /// Rounded to so many decimals, with halves away from zero.
        round(decimals) "round";
        /// Whether it is NaN, which is a value and not a null.
        is_nan() "isnan";
        /// With a null in place of `value`.
        null_if(value) "nullif";
        /// In small letters.
        lower() "lower";
        /// In capitals.
        upper() "upper";
        /// Without spaces at either end.
        trim() "btrim";
        /// The number of characters.
        char_count() "character_length";
        /// Whether this text is in it.
        contains(text) "contains";
        /// Whether it starts with this text.
        starts_with(text) "starts_with";
        /// Whether it ends with this text.
        ends_with(text) "ends_with";
        /// Whether a regular expression matches anywhere in it.
        matches(pattern) "regexp_like";
        /// With every `from` replaced.
        replace(from, to) "replace";
        /// A field of a struct.
        field(name) "get_field";
    }

    /// With every match of a regular expression replaced. `\1` is the first group.
    pub fn replace_regex(self, pattern: impl Operand, to: impl Operand) -> Self {
        crate::call("regexp_replace", [self, lit(pattern), lit(to), lit("g")])
    }

    /// At most `len` characters, from the one at `start`, counted from 0.
    pub fn substring(self, start: u32, len: u32) -> Self {
        crate::call("substr", [self, lit(i64::from(start) + 1), lit(i64::from(len))])
    }

    /// One of the parts between delimiters, counted from 0.
    pub fn split_part(self, delimiter: impl Operand, part: u32) -> Self {
        crate::call("split_part", [self, lit(delimiter), lit(i64::from(part) + 1)])
    }

    /// With more text after it.
    pub fn append(self, text: impl Operand) -> Self {
        Self::of("append", [self, lit(text)], |mut parts, _| {
            Ok(df::binary_expr(parts.remove(0), df::Operator::StringConcat, parts.remove(0)))
        })
    }

    /// No less than `low` and no more than `high`.
    pub fn clip(self, low: impl Operand, high: impl Operand) -> Self {
        let (low, high) = (lit(low), lit(high));
        when(self.clone().lt(low.clone()), low)
            .when(self.clone().gt(high.clone()), high)
            .otherwise(self)
    }
}

/// Dates and times. Those with a zone are read on its clock.
impl Expr {
    parts_of_times! {
        /// The year.
        year "year";
        /// The quarter, from 1.
        quarter "quarter";
        /// The month, from 1.
        month "month";
        /// The ISO week.
        week "week";
        /// The day of the month.
        day "day";
        /// The day of the year, from 1.
        day_of_year "doy";
        /// The day of the week, from 1 for Monday.
        weekday "isodow";
        /// The hour.
        hour "hour";
        /// The minute.
        minute "minute";
        /// The second.
        second "second";
        /// The seconds since 1970, or those of a duration.
        seconds "epoch";
    }

    /// As text in a `strftime` format.
    pub fn strftime(self, format: impl Operand) -> Self {
        Self::of("strftime", [self, lit(format)], |parts, _| plan::call("to_char", parts))
    }

    /// The time that text gives in a `strftime` format.
    pub fn strptime(self, format: impl Operand) -> Self {
        crate::call("to_timestamp_micros", [self, lit(format)])
    }

    /// The date, without the time of day.
    pub fn date(self) -> Self {
        self.tz_local().cast(DataType::Date32)
    }

    /// The start of the period that it lies in, on its own clock. Periods are such as `15 minutes`,
    /// `1 day`, `1 week` (from Monday) or `3 months`, or a dataset's frequency such as `6h`, `MS` or
    /// `QS-DEC`. They are counted from 1970.
    pub fn floor_time(self, period: impl Into<String>) -> Self {
        let period = period.into();
        self.tz_local().map("floor_time", move |time, schema| {
            let (every, first_day) = super::period::parse(&period)?;
            let time = if let DataType::Timestamp(..) = time.get_type(schema)? {
                time
            } else {
                df::cast(time, DataType::Timestamp(TimeUnit::Microsecond, None))
            };
            let origin = df::lit(ScalarValue::TimestampNanosecond(Some(first_day), None));
            plan::call(
                "date_bin",
                vec![df::lit(ScalarValue::IntervalMonthDayNano(Some(every))), time, origin],
            )
        })
    }

    /// Takes a time without a zone for one on the clock of `zone`, such as `America/New_York`.
    pub fn tz_localize(self, zone: impl Into<String>) -> Self {
        self.in_zone(zone.into(), false)
    }

    /// The same instant on the clock of another zone.
    pub fn tz_convert(self, zone: impl Into<String>) -> Self {
        self.in_zone(zone.into(), true)
    }

    /// What its clock shows, as a time without a zone.
    pub fn tz_local(self) -> Self {
        self.map("tz_local", |time, schema| match time.get_type(schema)? {
            DataType::Timestamp(_, Some(_)) => plan::call("to_local_time", vec![time]),
            _ => Ok(time),
        })
    }

    fn in_zone(self, zone: String, has_zone: bool) -> Self {
        self.map("zone", move |time, schema| {
            zone.parse::<arrow::array::timezone::Tz>()?;
            match time.get_type(schema)? {
                DataType::Timestamp(unit, own) if own.is_some() == has_zone => Ok(df::cast(time, DataType::Timestamp(unit, Some(zone.as_str().into())))),
                other => refuse!("`tz_localize` takes times without a zone and `tz_convert` times with one, but this is {other}"),
            }
        })
    }
}

/// Aggregates. They leave nulls out. Beside plain columns, each row gets the value of the whole frame,
/// or of its group if the expression has an [`over`](Self::over).
impl Expr {
    functions! {
        /// How many values are not null.
        count() "count";
        /// The sum, or null if there are no values. One of integers that does not fit in 64 bits is an error.
        sum() "sum";
        /// The mean.
        mean() "avg";
        /// The least.
        min() "min";
        /// The greatest.
        max() "max";
        /// The sample variance.
        var() "var";
        /// The sample standard deviation.
        std() "stddev";
        /// Whether any is true.
        any() "bool_or";
        /// Whether all are true.
        all() "bool_and";
    }

    fn aggregate(
        self,
        function: &'static str,
        name: &'static str,
        change: fn(&mut df::expr::AggregateFunctionParams),
    ) -> Self {
        self.map(function, move |value, _| {
            let mut call = plan::aggregate_call(name, vec![value]);
            if let df::Expr::AggregateFunction(call) = &mut call {
                change(&mut call.params);
            }
            Ok(call)
        })
    }

    /// The first value, by position.
    pub fn first(self) -> Self {
        self.aggregate("first", "first_value", |params| {
            params.null_treatment = Some(NullTreatment::IgnoreNulls)
        })
    }

    /// The last value, by position.
    pub fn last(self) -> Self {
        self.aggregate("last", "last_value", |params| {
            params.null_treatment = Some(NullTreatment::IgnoreNulls)
        })
    }

    /// How many different values there are, exactly.
    pub fn count_distinct(self) -> Self {
        self.aggregate("count_distinct", "count", |params| params.distinct = true)
    }

    /// The exact median.
    pub fn median(self) -> Self {
        self.map("median", |value, _| {
            Ok(plan::aggregate_call("median", vec![df::cast(value, DataType::Float64)]))
        })
    }

    /// The exact quantile, on the line between the two nearest values.
    pub fn quantile(self, q: f64) -> Self {
        self.map("quantile", move |value, _| {
            if !(0.0..=1.0).contains(&q) {
                refuse!("a quantile is between 0 and 1, not {q}");
            }
            Ok(plan::aggregate_call(
                "percentile_cont",
                vec![df::cast(value, DataType::Float64), df::lit(q)],
            ))
        })
    }
}
