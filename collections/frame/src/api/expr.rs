//! Expressions of a frame's columns, and their operators.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_common::{DFSchema, ScalarValue};
use datafusion_expr as df;
use datafusion_expr::{ExprSchemable, Operator};

use crate::fault::{Res, refuse};
use crate::{DataFrame, plan};

/// Expressions are built and dropped by recursion.
const DEPTH_MAX: u32 = 200;
/// One that uses a part twice doubles in size at each step.
const PARTS_MAX: u64 = 100_000;

type Build = dyn Fn(&DFSchema) -> Res<df::Expr> + Send + Sync;

/// A value for each row, or with an aggregate such as [`mean`](Self::mean), for each group.
///
/// It is checked when it is given to a frame. Its column is named after the first that it reads,
/// unless it has an [`alias`](Self::alias). As in SQL, an operation on a null gives a null.
///
/// ```
/// use tidemill_frame::{col, when};
///
/// let share = (col("tip") / col("fare")).round(2).alias("share");
/// let kind = when(col("miles").gt(10) & col("zone").ne("EWR"), "long").otherwise("short");
/// ```
#[derive(Clone)]
#[must_use]
pub struct Expr {
    build: Arc<Build>,
    pub(super) name: Name,
    /// Other frames that it reads.
    pub(super) frames: Vec<DataFrame>,
    depth: u32,
    parts: u64,
}

#[derive(Clone, Default)]
pub(super) struct Name {
    pub alias: Option<String>,
    /// The first column that it reads.
    pub root: Option<String>,
    /// The last function that it calls.
    pub function: &'static str,
}

/// What can stand beside an operator: an expression, or a constant. Here text is a constant.
pub trait Operand {
    /// It as an expression.
    fn into_expr(self) -> Expr;
}

impl Operand for Expr {
    fn into_expr(self) -> Expr {
        self
    }
}

macro_rules! constants {
    ($($T:ty),+) => {$(
        impl Operand for $T {
            fn into_expr(self) -> Expr {
                Expr::constant(self.into())
            }
        }
    )+};
}

constants!(bool, i8, i16, i32, i64, u8, u16, u32, u64, f32, f64);

impl Operand for &str {
    fn into_expr(self) -> Expr {
        Expr::constant(ScalarValue::Utf8View(Some(self.into())))
    }
}

impl Operand for String {
    fn into_expr(self) -> Expr {
        self.as_str().into_expr()
    }
}

impl<T: Operand> Operand for Option<T> {
    fn into_expr(self) -> Expr {
        self.map_or_else(|| Expr::constant(ScalarValue::Null), T::into_expr)
    }
}

/// Where columns are listed, text is the name of one.
impl<S: AsRef<str>> From<&S> for Expr {
    fn from(name: &S) -> Self {
        col(name.as_ref())
    }
}

impl From<&str> for Expr {
    fn from(name: &str) -> Self {
        col(name)
    }
}

impl From<String> for Expr {
    fn from(name: String) -> Self {
        col(name)
    }
}

/// The column of this name. Dots and capitals mean nothing special. If there is none, it is the only one
/// whose name differs just in case.
pub fn col(name: impl Into<String>) -> Expr {
    let name = name.into();
    let root = Name { root: Some(name.clone()), ..Name::default() };
    let column = move |_: Vec<df::Expr>, schema: &DFSchema| {
        Ok(schema.qualified_field(super::find_column(schema.as_arrow(), &name)?).into())
    };
    Expr { name: root, ..Expr::of("", [], column) }
}

/// A constant.
pub fn lit(value: impl Operand) -> Expr {
    value.into_expr()
}

/// Calls any scalar or aggregate function that SQL has.
pub fn call(function: impl Into<String>, arguments: impl IntoIterator<Item = Expr>) -> Expr {
    let function = function.into();
    Expr::of("call", arguments, move |arguments, _| plan::call(&function, arguments))
}

/// The first of some columns that is not null.
pub fn coalesce(values: impl IntoIterator<Item: Into<Expr>>) -> Expr {
    call("coalesce", values.into_iter().map(Into::into))
}

/// Starts a choice: `value` where `condition` holds.
pub fn when(condition: Expr, value: impl Operand) -> When {
    When(Vec::new()).when(condition, value)
}

/// A choice that has yet to get its [`otherwise`](Self::otherwise).
#[derive(Debug, Clone)]
#[must_use]
pub struct When(Vec<Expr>);

impl When {
    /// Adds a case, for the rows that no earlier one took.
    pub fn when(mut self, condition: Expr, value: impl Operand) -> Self {
        self.0.extend([condition, value.into_expr()]);
        self
    }

    /// Ends the choice, with the value of all other rows.
    pub fn otherwise(self, value: impl Operand) -> Expr {
        Expr::of("when", self.0.into_iter().chain([value.into_expr()]), |mut parts, _| {
            let last = parts.pop().map(Box::new);
            let cases =
                parts.chunks(2).map(|case| (Box::new(case[0].clone()), Box::new(case[1].clone())));
            Ok(df::Expr::Case(df::Case::new(None, cases.collect(), last)))
        })
    }
}

/// What rows are sorted by. A name or an expression converts to one that rises, with nulls last.
#[derive(Debug, Clone)]
#[must_use]
pub struct SortKey {
    pub(super) expr: Expr,
    pub(super) ascending: bool,
    pub(super) nulls_first: bool,
}

impl<E: Into<Expr>> From<E> for SortKey {
    fn from(expr: E) -> Self {
        Self { expr: expr.into(), ascending: true, nulls_first: false }
    }
}

impl SortKey {
    /// Puts nulls before all values.
    pub fn nulls_first(self) -> Self {
        Self { nulls_first: true, ..self }
    }
}

macro_rules! comparisons {
    ($($(#[$doc:meta])* $name:ident $op:ident;)+) => {$(
        $(#[$doc])*
        pub fn $name(self, other: impl Operand) -> Self {
            self.binary(Operator::$op, other)
        }
    )+};
}

impl Expr {
    /// The expression that `build` makes of some others.
    pub(super) fn of(
        function: &'static str,
        parts: impl IntoIterator<Item = Self>,
        build: impl Fn(Vec<df::Expr>, &DFSchema) -> Res<df::Expr> + Send + Sync + 'static,
    ) -> Self {
        let parts = Vec::from_iter(parts);
        let root = parts.iter().find_map(|part| part.name.alias.clone().or(part.name.root.clone()));
        let (name, frames) = (
            Name { alias: None, root, function },
            parts.iter().flat_map(|part| part.frames.clone()).collect(),
        );
        let (depth, count) = (
            1 + parts.iter().map(|part| part.depth).max().unwrap_or(0),
            1 + parts.iter().map(|part| part.parts).sum::<u64>(),
        );
        if depth > DEPTH_MAX || count > PARTS_MAX {
            let build = |_: &DFSchema| {
                refuse!(
                    "an expression can be {DEPTH_MAX} deep and have {PARTS_MAX} parts; compute some as columns first"
                )
            };
            return Self { build: Arc::new(build), name, frames: Vec::new(), depth: 0, parts: 0 };
        }
        let build = move |schema: &DFSchema| {
            build(parts.iter().map(|part| part.build(schema)).collect::<Res<_>>()?, schema)
        };
        Self { build: Arc::new(build), name, frames, depth, parts: count }
    }

    pub(super) fn map(
        self,
        function: &'static str,
        build: impl Fn(df::Expr, &DFSchema) -> Res<df::Expr> + Send + Sync + 'static,
    ) -> Self {
        Self::of(function, [self], move |mut parts, schema| build(parts.remove(0), schema))
    }

    pub(super) fn constant(value: ScalarValue) -> Self {
        Self::of("literal", [], move |_, _| Ok(df::lit(value.clone())))
    }

    pub(super) fn build(&self, schema: &DFSchema) -> Res<df::Expr> {
        (self.build)(schema)
    }

    fn binary(self, op: Operator, other: impl Operand) -> Self {
        Self::of("value", [self, other.into_expr()], move |mut parts, schema| {
            let (right, mut left) = (parts.remove(1), parts.remove(0));
            if op == Operator::Divide
                && left.get_type(schema)?.is_integer()
                && right.get_type(schema)?.is_integer()
            {
                left = df::cast(left, DataType::Float64);
            }
            Ok(df::binary_expr(left, op, right))
        })
    }

    /// Names its column.
    pub fn alias(mut self, name: impl Into<String>) -> Self {
        self.name.alias = Some(name.into());
        self
    }

    comparisons! {
        /// Whether it is equal.
        eq Eq;
        /// Whether it differs.
        ne NotEq;
        /// Whether it is less.
        lt Lt;
        /// Whether it is less or equal.
        le LtEq;
        /// Whether it is greater.
        gt Gt;
        /// Whether it is greater or equal.
        ge GtEq;
    }

    /// Whether it lies between two values, both included.
    pub fn between(self, low: impl Operand, high: impl Operand) -> Self {
        self.clone().ge(low) & self.le(high)
    }

    /// Whether it is one of some values. A null is not.
    pub fn is_in(self, values: impl IntoIterator<Item: Operand>) -> Self {
        let values = Vec::from_iter(values.into_iter().map(Operand::into_expr));
        self.map("is_in", move |value, schema| {
            let list = values.iter().map(|value| value.build(schema)).collect::<Res<Vec<_>>>()?;
            Ok(if list.is_empty() { df::lit(false) } else { value.in_list(list, false).is_true() })
        })
    }

    /// Whether it is among the values of another frame's column. A null is not.
    pub fn is_in_column(self, values: &crate::Column) -> Self {
        let values = values.to_frame().drop_nulls([] as [&str; 0]);
        let frames = Vec::from_iter(values.iter().cloned());
        let mut found = self.map("is_in", move |value, _| {
            Ok(value
                .clone()
                .is_not_null()
                .and(df::in_subquery(value, Arc::new(values.clone()?.plan()?))))
        });
        found.frames.extend(frames);
        found
    }

    /// Whether it is null.
    pub fn is_null(self) -> Self {
        self.map("is_null", |value, _| Ok(value.is_null()))
    }

    /// Whether it is not null.
    pub fn is_not_null(self) -> Self {
        self.map("is_not_null", |value, _| Ok(value.is_not_null()))
    }

    /// With `value` in place of each null.
    pub fn fill_null(self, value: impl Operand) -> Self {
        coalesce([self, value.into_expr()])
    }

    /// As another type. A value that does not convert fails the job.
    pub fn cast(self, to: DataType) -> Self {
        self.map("cast", move |value, schema| {
            Ok(value.cast_to(&crate::io::plain_type(&to), schema)?)
        })
    }

    /// As another type. A value that does not convert becomes a null.
    pub fn try_cast(self, to: DataType) -> Self {
        self.map("try_cast", move |value, _| Ok(df::try_cast(value, crate::io::plain_type(&to))))
    }

    /// To sort by, rising.
    pub fn asc(self) -> SortKey {
        self.into()
    }

    /// To sort by, falling.
    pub fn desc(self) -> SortKey {
        SortKey { ascending: false, ..self.into() }
    }
}

macro_rules! operators {
    ($($Trait:ident $method:ident $op:ident;)+) => {$(
        impl<O: Operand> std::ops::$Trait<O> for Expr {
            type Output = Self;

            fn $method(self, other: O) -> Self {
                self.binary(Operator::$op, other)
            }
        }
    )+};
}

operators! {
    Add add Plus;
    Sub sub Minus;
    Mul mul Multiply;
    Div div Divide;
    Rem rem Modulo;
    BitAnd bitand And;
    BitOr bitor Or;
}

impl std::ops::Not for Expr {
    type Output = Self;

    fn not(self) -> Self {
        self.map("not", |value, _| Ok(!value))
    }
}

impl std::ops::Neg for Expr {
    type Output = Self;

    fn neg(self) -> Self {
        self.map("negative", |value, _| Ok(-value))
    }
}

impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Name { alias, root, function } = &self.name;
        write!(f, "Expr({function}({}))", alias.as_ref().or(root.as_ref()).map_or("", |name| name))
    }
}
