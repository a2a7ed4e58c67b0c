//! One lazy column, and one lazy value.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use serde::de::DeserializeOwned;
use tidemill_runtime::{Finish, Lazy, Plan, Result};

use crate::{DataFrame, Expr, Operand, Table, col};

const VALUE: &str = "value";

/// A lazy column. Computing it gives an Arrow array.
#[derive(Clone)]
#[must_use = "a column does nothing until it is computed"]
pub struct Column(DataFrame);

/// A lazy value. It can be computed, or used in an expression.
#[must_use = "a scalar does nothing until it is computed"]
pub struct Scalar<T>(Result<DataFrame>, PhantomData<fn() -> T>);

impl DataFrame {
    /// One column, or the values of an expression.
    ///
    /// # Errors
    /// If a name or a type is wrong.
    pub fn col(&self, column: impl Into<Expr>) -> Result<Column> {
        self.select([column]).map(Column)
    }

    /// The number of rows.
    #[allow(clippy::len_without_is_empty, reason = "it is lazy")]
    pub fn len(&self) -> Scalar<u64> {
        Scalar(self.select([crate::count().alias(VALUE)]), PhantomData)
    }
}

macro_rules! floats {
    ($($name:ident($($argument:ident),*))+) => {$(
        #[doc = concat!("Its [`", stringify!($name), "`](Expr::", stringify!($name), "), or NaN if it has too few values.")]
        ///
        /// # Errors
        /// If it does not hold numbers.
        pub fn $name(&self $(, $argument: f64)*) -> Result<Scalar<f64>> {
            self.reduce(|values| values.$name($($argument),*).cast(DataType::Float64).fill_null(f64::NAN))
        }
    )+};
}

macro_rules! values {
    ($($name:ident)+) => {$(
        #[doc = concat!("Its [`", stringify!($name), "`](Expr::", stringify!($name), ") as a `T`, which has to be an `Option` if it may have no values.")]
        ///
        /// # Errors
        /// If its type has none.
        pub fn $name<T>(&self) -> Result<Scalar<T>> {
            self.reduce(Expr::$name)
        }
    )+};
}

impl Column {
    /// Its name.
    pub fn name(&self) -> String {
        self.0.columns().remove(0)
    }

    /// The frame of this column alone.
    pub fn to_frame(&self) -> DataFrame {
        self.0.clone()
    }

    /// The column of an expression of this one.
    ///
    /// # Errors
    /// If its types do not fit.
    pub fn map(&self, expr: impl FnOnce(Expr) -> Expr) -> Result<Self> {
        self.0.col(expr(col(self.name())))
    }

    /// The value of any aggregate of this column.
    ///
    /// # Errors
    /// If its types do not fit, or it is not an aggregate.
    pub fn reduce<T>(&self, aggregate: impl FnOnce(Expr) -> Expr) -> Result<Scalar<T>> {
        let one =
            self.0.group_by([] as [Expr; 0]).agg([aggregate(col(self.name())).alias(VALUE)])?;
        Ok(Scalar(Ok(one), PhantomData))
    }

    floats!(mean() var() std() median() quantile(q));
    values!(min max first last);

    /// Its sum, which is 0 if it has no values.
    ///
    /// # Errors
    /// If it does not hold numbers.
    pub fn sum<T>(&self) -> Result<Scalar<T>> {
        self.reduce(|values| values.sum().fill_null(0))
    }

    /// How many values are not null.
    pub fn count(&self) -> Scalar<u64> {
        self.reduce(Expr::count).unwrap_or_else(|error| Scalar(Err(error), PhantomData))
    }

    /// How many different values it has, beside null.
    pub fn count_distinct(&self) -> Scalar<u64> {
        self.reduce(Expr::count_distinct).unwrap_or_else(|error| Scalar(Err(error), PhantomData))
    }

    /// Each different value once, in no particular order.
    ///
    /// # Errors
    /// As for [`DataFrame::unique`].
    pub fn unique(&self) -> Result<Self> {
        self.0.unique().map(Self)
    }

    /// As for [`DataFrame::value_counts`].
    ///
    /// # Errors
    /// As for that.
    pub fn value_counts(&self) -> Result<DataFrame> {
        self.0.value_counts(self.name())
    }
}

fn lower<T: 'static>(
    frame: &DataFrame,
    plan: &mut Plan,
    make: fn(Table) -> Result<T>,
) -> Result<Finish<T>> {
    let table = frame.lower(plan)?;
    Ok(Arc::new(move |results| make(table(results)?)))
}

impl Lazy for Column {
    type Output = ArrayRef;

    fn declare(&self, plan: &mut Plan) {
        self.0.declare(plan);
    }

    fn lower(&self, plan: &mut Plan) -> Result<Finish<ArrayRef>> {
        lower(&self.0, plan, |table| table.column(table.schema().field(0).name()))
    }
}

impl<T: DeserializeOwned + Send + 'static> Lazy for Scalar<T> {
    type Output = T;

    fn declare(&self, plan: &mut Plan) {
        self.0.iter().for_each(|frame| frame.declare(plan));
    }

    fn lower(&self, plan: &mut Plan) -> Result<Finish<T>> {
        lower(&self.0.clone()?, plan, |table| Ok(table.values(VALUE)?.remove(0)))
    }

    fn explain(&self) -> Result<String> {
        self.0.clone()?.explain()
    }
}

impl<T> Operand for &Scalar<T> {
    fn into_expr(self) -> Expr {
        let frame = self.0.clone();
        let mut value = Expr::of(VALUE, [], move |_, _| {
            Ok(datafusion_expr::scalar_subquery(Arc::new(frame.clone()?.plan()?)))
        });
        value.frames.extend(self.0.clone());
        value
    }
}

impl<T> Operand for Scalar<T> {
    fn into_expr(self) -> Expr {
        (&self).into_expr()
    }
}

impl<T> Clone for Scalar<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<T> fmt::Debug for Scalar<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Scalar<{}>", tidemill_runtime::short_type_name::<T>())
    }
}

impl fmt::Debug for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Column({})", super::list_columns(&self.0.schema()))
    }
}
