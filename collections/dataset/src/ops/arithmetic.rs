//! Arithmetic that broadcasts by the names of dimensions.

use std::ops;

use tidemill_array::{Array, DType, Element, Scalar};
use tidemill_runtime::{Error, Result};

use crate::variable::Variable;
use crate::{Attrs, DataArray, Dataset};

/// A labelled array or a number. It converts from either, and from a reference to an array.
#[derive(Debug, Clone)]
#[allow(missing_docs, reason = "each is what its name says")]
pub enum Operand {
    Array(DataArray),
    Scalar(Scalar),
}

impl From<DataArray> for Operand {
    fn from(array: DataArray) -> Self {
        Self::Array(array)
    }
}

impl From<&DataArray> for Operand {
    fn from(array: &DataArray) -> Self {
        Self::Array(array.clone())
    }
}

impl<S: Into<Scalar>> From<S> for Operand {
    fn from(scalar: S) -> Self {
        Self::Scalar(scalar.into())
    }
}

impl DataArray {
    /// The arrays' elements in one shape, and an array of that shape with the first's name and all their coordinates.
    pub(crate) fn broadcast(arrays: &[&Self]) -> Result<(Self, Vec<Array>)> {
        let (first, mut all) = (
            arrays.first().ok_or_else(|| Error::invalid("there are no arrays"))?,
            Dataset::default(),
        );
        for (at, array) in arrays.iter().enumerate() {
            if array.variable().text.is_some() {
                return Err(Error::invalid(format_args!(
                    "`{}` holds text, which has no arithmetic",
                    array.name()
                )));
            }
            // Names that no file has keep the variables apart.
            let apart = Dataset {
                variables: vec![array.variable().clone().with_name(format!("/{at}"))],
                ..array.0.clone()
            };
            all.absorb(&apart).map_err(|error| {
                error.context(format_args!(
                    "cannot combine `{}` with `{}`",
                    first.name(),
                    array.name()
                ))
            })?;
        }
        // The array with the most dimensions gives their order, so that it need not be transposed.
        all.variables.sort_by_key(|variable| std::cmp::Reverse(variable.dims.len()));
        let (dims, shape): (Vec<String>, Vec<usize>) =
            all.sizes().into_iter().map(|(dim, len)| (dim.into(), len)).unzip();
        let data = arrays
            .iter()
            .map(|array| array.variable().spread_over(&dims)?.broadcast_to(&shape))
            .collect::<Result<Vec<_>>>()?;
        Ok((
            Self::among(Variable::new(first.name().into(), dims, data[0].clone())?, &all.coords),
            data,
        ))
    }

    /// Applies an elementwise operation to this array and others. The result has no attributes.
    fn combine<const N: usize>(
        &self,
        others: [Operand; N],
        operation: impl FnOnce(&Array, [tidemill_array::Operand; N]) -> Result<Array>,
    ) -> Result<Self> {
        let arrays = others
            .iter()
            .filter_map(|other| if let Operand::Array(array) = other { Some(array) } else { None });
        let (frame, data) = Self::broadcast(&[self].into_iter().chain(arrays).collect::<Vec<_>>())?;
        let mut rest = data[1..].iter();
        let operands = others.map(|other| match other {
            Operand::Scalar(scalar) => scalar.into(),
            Operand::Array(_) => rest.next().expect("one for each").into(),
        });
        frame.with_data(operation(&data[0], operands)?)
    }

    fn with_attrs(mut self, attrs: &Attrs) -> Self {
        self.0.variables[0].attrs = attrs.clone();
        self
    }

    /// Applies an operation of [`Array`] that keeps the shape. The result has no attributes.
    ///
    /// # Errors
    /// What the operation returns, and if it changes the shape.
    pub fn map_data(&self, operation: impl FnOnce(&Array) -> Result<Array>) -> Result<Self> {
        self.combine([], |data, []| operation(data))
    }

    /// A function of each element; see [`Array::map`].
    ///
    /// # Errors
    /// If the array holds text.
    #[track_caller]
    pub fn map<T: Element, U: Element>(
        &self,
        function: impl Fn(T) -> U + Send + Sync + 'static,
    ) -> Result<Self> {
        let mapped = self.data().map(function);
        self.map_data(|_| Ok(mapped))
    }

    /// A function of each element and of the other array's; see [`Array::zip_map`].
    ///
    /// # Errors
    /// If their lengths or labels differ.
    #[track_caller]
    pub fn zip_map<A: Element, B: Element, U: Element>(
        &self,
        other: &Self,
        function: impl Fn(A, B) -> U + Send + Sync + 'static,
    ) -> Result<Self> {
        let (frame, data) = Self::broadcast(&[self, other])?;
        frame.with_data(data[0].zip_map(&data[1], function)?)
    }

    /// The elements in another type; see [`Array::astype`].
    #[must_use]
    pub fn astype(&self, dtype: DType) -> Self {
        Self::among(self.variable().with_data(self.data().astype(dtype)), &self.0.coords)
    }

    /// The values where `condition` is true, and missing ones elsewhere.
    ///
    /// # Errors
    /// If their lengths or labels differ.
    pub fn r#where(&self, condition: &Self) -> Result<Self> {
        self.where_else(condition, f64::NAN)
    }

    /// The values where `condition` is true, and `other` elsewhere.
    ///
    /// # Errors
    /// If their lengths or labels differ.
    pub fn where_else(&self, condition: &Self, other: impl Into<Operand>) -> Result<Self> {
        let chosen = self.combine([condition.into(), other.into()], |data, [condition, other]| {
            match condition {
                tidemill_array::Operand::Array(condition) => condition.r#where(data, other),
                tidemill_array::Operand::Scalar(_) => unreachable!("it was an array"),
            }
        });
        Ok(chosen?.with_attrs(self.attrs()))
    }

    /// The values, with `other` in the place of missing ones.
    ///
    /// # Errors
    /// If their lengths or labels differ.
    pub fn fill_nan(&self, other: impl Into<Operand>) -> Result<Self> {
        Ok(self
            .combine([other.into()], |data, [other]| data.is_nan().r#where(other, data))?
            .with_attrs(self.attrs()))
    }

    /// Each value held between `least` and `most`.
    ///
    /// # Errors
    /// If their lengths or labels differ.
    pub fn clip(&self, least: impl Into<Operand>, most: impl Into<Operand>) -> Result<Self> {
        Ok(self
            .combine([least.into(), most.into()], |data, [least, most]| data.clip(least, most))?
            .with_attrs(self.attrs()))
    }

    /// Angles in degrees, as radians.
    #[must_use]
    pub fn to_radians(&self) -> Self {
        self * 1f64.to_radians()
    }

    fn plain(&self, data: Array) -> Self {
        self.with_data(data).expect("the shape is the same").with_attrs(&Attrs::new())
    }
}

impl Dataset {
    /// [`DataArray::where`], for each variable.
    ///
    /// # Errors
    /// As for that.
    pub fn r#where(&self, condition: &DataArray) -> Result<Self> {
        self.map(|array| array.r#where(condition))
    }

    /// [`DataArray::fill_nan`], for each variable.
    ///
    /// # Errors
    /// As for that.
    pub fn fill_nan(&self, other: impl Into<Operand>) -> Result<Self> {
        let other = other.into();
        self.map(|array| array.fill_nan(other.clone()))
    }
}

macro_rules! functions {
    ([$($unary:ident)+] [$($binary:ident)+]) => { impl DataArray {
        $(
            #[doc = concat!("As [`Array::", stringify!($unary), "`]. The result has no attributes.")]
            #[must_use]
            pub fn $unary(&self) -> Self { self.plain(self.data().$unary()) }
        )+
        $(
            #[doc = concat!("As [`Array::", stringify!($binary), "`], broadcast by name.")]
            ///
            /// # Errors
            /// If their lengths or labels differ.
            pub fn $binary(&self, other: impl Into<Operand>) -> Result<Self> {
                self.combine([other.into()], |data, [other]| data.$binary(other))
            }
        )+
    } };
}

functions! {
    [abs square sqrt exp log log10 sin cos tan arcsin arccos arctan tanh floor ceil round sign is_nan is_finite]
    [equal not_equal less less_equal greater greater_equal minimum maximum pow hypot arctan2 nan_if]
}

/// A number that an operator takes beside a labelled array.
pub trait Number: Into<Scalar> {}

macro_rules! numbers { ($($T:ty),+) => {$(impl Number for $T {})+}; }

numbers!(u8, i8, u16, i16, u32, i32, u64, i64, usize, isize, f32, f64, Scalar);

fn operate(
    a: &DataArray,
    b: &DataArray,
    keeps_units: bool,
    operation: fn(&Array, &Array) -> Result<Array>,
) -> Result<DataArray> {
    let (frame, data) = DataArray::broadcast(&[a, b])?;
    let units = a.attrs().get("units").filter(|units| {
        keeps_units && b.attrs().get("units") == Some(units) && !crate::time::is_time(a.attrs())
    });
    Ok(units.into_iter().fold(frame.with_data(operation(&data[0], &data[1])?)?, |result, units| {
        result.with_attr("units", units.clone())
    }))
}

macro_rules! operators {
    (@arrays $Trait:ident $method:ident $keeps:literal: $($A:ty),+) => {$(
        operators!(@one $Trait $method $keeps: $A, DataArray, |a, b| &a, &b);
        operators!(@one $Trait $method $keeps: $A, &DataArray, |a, b| &a, b);
        operators!(@one $Trait $method $keeps: $A, Result<DataArray>, |a, b| &a, &b?);
        operators!(@one $Trait $method $keeps: Result<DataArray>, $A, |a, b| &a?, &b);
    )+};
    (@one $Trait:ident $method:ident $keeps:literal: $A:ty, $B:ty, |$a:ident, $b:ident| $left:expr, $right:expr) => {
        impl ops::$Trait<$B> for $A {
            type Output = Result<DataArray>;

            fn $method(self, $b: $B) -> Result<DataArray> {
                let $a = self;
                operate($left, $right, $keeps, |a, b| ops::$Trait::$method(a, b))
            }
        }
    };
    (@numbers $Trait:ident $method:ident: $($A:ty),+) => {$(
        impl<S: Number> ops::$Trait<S> for $A {
            type Output = DataArray;

            fn $method(self, number: S) -> DataArray {
                self.plain(ops::$Trait::$method(self.data(), number))
            }
        }

        impl ops::$Trait<$A> for f64 {
            type Output = DataArray;

            fn $method(self, array: $A) -> DataArray {
                array.plain(ops::$Trait::$method(self, array.data()))
            }
        }
    )+};
    ($($Trait:ident $method:ident $keeps:literal $($numbers:ident)?;)+) => {$(
        operators!(@arrays $Trait $method $keeps: DataArray, &DataArray);
        $(operators!(@$numbers $Trait $method: DataArray, &DataArray);)?
    )+};
}

operators! {
    Add add true numbers;
    Sub sub true numbers;
    Mul mul false numbers;
    Div div false numbers;
    BitAnd bitand false;
    BitOr bitor false;
    BitXor bitxor false;
}

impl ops::Neg for &DataArray {
    type Output = DataArray;
    fn neg(self) -> DataArray {
        self.plain(-self.data())
    }
}

impl ops::Neg for DataArray {
    type Output = Self;
    fn neg(self) -> Self {
        -&self
    }
}

impl ops::Not for &DataArray {
    type Output = Result<DataArray>;
    fn not(self) -> Result<DataArray> {
        self.map_data(|data| !data)
    }
}

impl ops::Not for DataArray {
    type Output = Result<Self>;
    fn not(self) -> Result<Self> {
        !&self
    }
}
