//! Rust's operators on arrays.
//!
//! `+`, `-`, `*` and `/` with a number cannot fail, and give an array. Every other one gives a
//! `Result`, and takes one in place of either array, so that a chain needs a single `?`.

use std::ops;

use tidemill_runtime::{Error, Result};

use super::elementwise::binary;
use crate::expr::kernels::{Binary, Unary};
use crate::{Array, DType, Scalar};

macro_rules! operators {
    ($($Trait:ident $method:ident $op:ident $with_number:ident;)+) => {$(
        operators!(@arrays $Trait $method $op: Array, &Array);
        operators!(@numbers $Trait $method $op $with_number: Array);
        operators!(@numbers $Trait $method $op $with_number: &Array);
    )+};
    (@arrays $Trait:ident $method:ident $op:ident: $($A:ty),+) => {$(
        operators!(@one $Trait $method fallible: $A, Array, |a, b| binary(Binary::$op, a.into(), b.into()));
        operators!(@one $Trait $method fallible: $A, &Array, |a, b| binary(Binary::$op, a.into(), b.into()));
        operators!(@one $Trait $method fallible: $A, Result<Array>, |a, b| binary(Binary::$op, a.into(), b?.into()));
        operators!(@one $Trait $method fallible: Result<Array>, $A, |a, b| binary(Binary::$op, a?.into(), b.into()));
    )+};
    (@numbers $Trait:ident $method:ident $op:ident $kind:ident: $A:ty) => {
        impl<S: Into<Scalar>> ops::$Trait<S> for $A {
            type Output = operators!(@output $kind);

            fn $method(self, number: S) -> Self::Output {
                operators!(@settle $kind binary(Binary::$op, self.into(), number.into().into()))
            }
        }
        // One float and one integer type, so that a literal on the left has a type at once.
        operators!(@one $Trait $method $kind: f64, $A, |a, b| binary(Binary::$op, a.into(), b.into()));
        operators!(@one $Trait $method $kind: i64, $A, |a, b| binary(Binary::$op, a.into(), b.into()));
    };
    (@one $Trait:ident $method:ident $kind:ident: $A:ty, $B:ty, |$a:ident, $b:ident| $body:expr) => {
        impl ops::$Trait<$B> for $A {
            type Output = operators!(@output $kind);

            fn $method(self, $b: $B) -> Self::Output {
                let $a = self;
                operators!(@settle $kind $body)
            }
        }
    };
    (@output fallible) => { Result<Array> };
    (@output certain) => { Array };
    (@settle fallible $result:expr) => { $result };
    (@settle certain $result:expr) => { $result.expect("arithmetic is defined for every type") };
}

operators! {
    Add add Add certain;
    Sub sub Sub certain;
    Mul mul Mul certain;
    Div div Div certain;
    Rem rem Rem fallible;
    BitAnd bitand And fallible;
    BitOr bitor Or fallible;
    BitXor bitxor Xor fallible;
    Shl shl Shl fallible;
    Shr shr Shr fallible;
}

impl ops::Neg for &Array {
    type Output = Array;

    fn neg(self) -> Array {
        let signed =
            if self.dtype() == DType::Bool { self.astype(DType::I8) } else { self.clone() };
        signed.unary(Unary::Neg, signed.dtype())
    }
}

impl ops::Neg for Array {
    type Output = Array;

    fn neg(self) -> Array {
        -&self
    }
}

impl ops::Not for &Array {
    type Output = Result<Array>;

    fn not(self) -> Result<Array> {
        if self.dtype().real().is_float() {
            return Err(Error::invalid(format_args!("`not` is not defined for {}", self.dtype())));
        }
        Ok(self.unary(Unary::Not, self.dtype()))
    }
}

impl ops::Not for Array {
    type Output = Result<Array>;

    fn not(self) -> Result<Array> {
        !&self
    }
}
