//! Operations on each element, with NumPy's broadcasting and types. All of them fuse.

use tidemill_runtime::{Error, Result};

use crate::expr::Operation;
use crate::expr::kernels::{Binary, Unary};
use crate::node::Op;
use crate::region::Dims;
use crate::{Array, DType, Scalar};

/// An array or a number. It converts from either, and from a reference to an array.
#[derive(Debug, Clone)]
#[allow(missing_docs, reason = "each is what its name says")]
pub enum Operand {
    Array(Array),
    Scalar(Scalar),
}

impl From<Array> for Operand {
    fn from(array: Array) -> Self {
        Self::Array(array)
    }
}

impl From<&Array> for Operand {
    fn from(array: &Array) -> Self {
        Self::Array(array.clone())
    }
}

impl<S: Into<Scalar>> From<S> for Operand {
    fn from(scalar: S) -> Self {
        Self::Scalar(scalar.into())
    }
}

impl Operand {
    pub(crate) fn shape(&self) -> &[usize] {
        match self {
            Self::Array(array) => array.shape(),
            Self::Scalar(_) => &[],
        }
    }

    /// The type that an operation on both is done in.
    pub(crate) fn promote(&self, other: &Self) -> DType {
        match (self, other) {
            (Self::Array(a), Self::Array(b)) => a.dtype().promote(b.dtype()),
            (Self::Array(array), Self::Scalar(scalar))
            | (Self::Scalar(scalar), Self::Array(array)) => scalar.beside(array.dtype()),
            (Self::Scalar(a), Self::Scalar(b)) => a.dtype().promote(b.dtype()),
        }
    }

    pub(crate) fn conform(&self, shape: &[usize], dtype: DType) -> Result<Array> {
        match self {
            Self::Array(array) => array.astype(dtype).broadcast_to(shape),
            Self::Scalar(scalar) => Ok(Array::filled(shape, *scalar, dtype)),
        }
    }
}

/// The shape that all of `shapes` stretch to.
pub(crate) fn broadcast_shape(shapes: &[&[usize]]) -> Result<Dims> {
    let ndim = shapes.iter().map(|shape| shape.len()).max().unwrap_or(0);
    let mut all: Dims = smallvec::smallvec![1; ndim];
    for shape in shapes {
        for (all, &len) in
            all.iter_mut().rev().zip(shape.iter().rev()).filter(|(_, len)| **len != 1)
        {
            if ![1, len].contains(all) {
                return Err(Error::invalid(format_args!(
                    "shapes {shapes:?} cannot be broadcast together"
                )));
            }
            *all = len;
        }
    }
    Array::check_shape(&all)?;
    Ok(all)
}

fn undefined(op: impl std::fmt::Debug, dtype: DType) -> Error {
    Error::invalid(format_args!(
        "`{}` is not defined for {dtype}",
        format!("{op:?}").to_lowercase()
    ))
}

pub(super) fn binary(op: Binary, a: Operand, b: Operand) -> Result<Array> {
    use Binary::*;
    let common = a.promote(&b);
    let (op, dtype) = match (op, common.kind()) {
        (Add, 'b') => (Or, common),
        (Mul, 'b') => (And, common),
        (Sub | FloorDiv | Rem | Pow | Shl | Shr, 'b') => (op, DType::I8),
        (Div, 'b' | 'u' | 'i') => (op, DType::F64),
        // No float tells all of these apart.
        (NanIf, 'u' | 'i') if common.size() == 8 => {
            return binary(Equal, a.clone(), b)?.r#where(f64::NAN, a);
        }
        (Atan2 | Hypot | Complex | NanIf, 'b' | 'u' | 'i') => (op, common.to_float()),
        (And | Or | Xor | Shl | Shr, 'f' | 'c') => return Err(undefined(op, common)),
        (Add | Sub | Mul | Div | Pow | Equal | NotEqual, _) | (_, 'b' | 'u' | 'i' | 'f') => {
            (op, common)
        }
        _ => return Err(undefined(op, common)),
    };
    let shape = broadcast_shape(&[a.shape(), b.shape()])?;
    let result = match op {
        Equal | NotEqual | Less | LessEqual => DType::Bool,
        Complex => dtype.promote(DType::Complex32),
        _ => dtype,
    };
    let inputs = vec![a.conform(&shape, dtype)?, b.conform(&shape, dtype)?];
    Ok(Array::fused(&shape, result, Op::Elementwise(Operation::Binary(op)), inputs))
}

macro_rules! float_functions {
    ($($name:ident $op:ident $doc:literal;)+) => {$(
        #[doc = concat!("The ", $doc, " of each element. Integers become floats.")]
        pub fn $name(&self) -> Self {
            let floats = self.astype(self.dtype().to_float());
            floats.unary(Unary::$op, floats.dtype())
        }
    )+};
}

macro_rules! roundings {
    ($($name:ident $op:ident $doc:literal;)+) => {$(
        #[doc = concat!("Each element rounded ", $doc, ".")]
        pub fn $name(&self) -> Self {
            match self.dtype().kind() {
                'f' => self.unary(Unary::$op, self.dtype()),
                'c' => self.real().$name().complex(self.imag().$name()).expect("both parts are alike"),
                _ => self.clone(),
            }
        }
    )+};
}

macro_rules! binary_functions {
    ($($name:ident $op:ident $($swap:ident)? $doc:literal;)+) => {$(
        #[doc = $doc]
        ///
        /// # Errors
        /// If the shapes cannot be broadcast together, or the types do not have this operation.
        pub fn $name(&self, other: impl Into<Operand>) -> Result<Self> {
            #[allow(unused_mut)]
            let mut operands = [self.into(), other.into()];
            $(operands.$swap();)?
            let [a, b] = operands;
            binary(Binary::$op, a, b)
        }
    )+};
}

impl Array {
    pub(super) fn unary(&self, op: Unary, dtype: DType) -> Self {
        Self::fused(self.shape(), dtype, Op::Elementwise(Operation::Unary(op)), vec![self.clone()])
    }

    /// The elements converted as Rust's `as` converts them. Anything but zero is true, and a complex
    /// number loses its imaginary part.
    #[must_use]
    pub fn astype(&self, dtype: DType) -> Self {
        if dtype == self.dtype() {
            return self.clone();
        }
        Self::fused(self.shape(), dtype, Op::Elementwise(Operation::Cast), vec![self.clone()])
    }

    /// `yes` where this array is true, and `no` elsewhere.
    ///
    /// # Errors
    /// If the three shapes cannot be broadcast together.
    pub fn r#where(&self, yes: impl Into<Operand>, no: impl Into<Operand>) -> Result<Self> {
        let (yes, no) = (yes.into(), no.into());
        let (shape, dtype) =
            (broadcast_shape(&[self.shape(), yes.shape(), no.shape()])?, yes.promote(&no));
        let condition = self.astype(DType::Bool).broadcast_to(&shape)?;
        let inputs = vec![condition, yes.conform(&shape, dtype)?, no.conform(&shape, dtype)?];
        Ok(Self::fused(&shape, dtype, Op::Elementwise(Operation::Select), inputs))
    }

    /// Each element held between `least` and `most`. NaN stays NaN.
    ///
    /// # Errors
    /// If the shapes cannot be broadcast together, or the elements are complex.
    pub fn clip(&self, least: impl Into<Operand>, most: impl Into<Operand>) -> Result<Self> {
        self.maximum(least)?.minimum(most)
    }

    /// Each element to the power of `power`.
    ///
    /// # Errors
    /// If the shapes cannot be broadcast together.
    pub fn pow(&self, power: impl Into<Operand>) -> Result<Self> {
        let power = power.into();
        let base = self.astype(Operand::from(self).promote(&power));
        match power {
            Operand::Scalar(Scalar::Int(2) | Scalar::Float(2.0)) => Ok(base.square()),
            Operand::Scalar(Scalar::Int(3) | Scalar::Float(3.0)) => base.square() * base,
            Operand::Scalar(Scalar::Int(4) | Scalar::Float(4.0)) => Ok(base.square().square()),
            Operand::Scalar(Scalar::Float(0.5)) => Ok(base.sqrt()),
            Operand::Scalar(Scalar::Int(..0)) if base.dtype().is_integer() => {
                self.astype(DType::F64).pow(power)
            }
            _ => binary(Binary::Pow, self.into(), power),
        }
    }

    /// Each element times itself.
    #[must_use]
    pub fn square(&self) -> Self {
        binary(Binary::Mul, self.into(), self.into())
            .expect("any array can be multiplied by itself")
    }

    /// The magnitude of each element.
    #[must_use]
    pub fn abs(&self) -> Self {
        match self.dtype().kind() {
            'b' | 'u' => self.clone(),
            _ => self.unary(Unary::Abs, self.dtype().real()),
        }
    }

    /// -1, 0 or 1 for each element; a complex one is scaled to magnitude 1.
    #[must_use]
    pub fn sign(&self) -> Self {
        if self.dtype() == DType::Bool {
            self.clone()
        } else {
            self.unary(Unary::Sign, self.dtype())
        }
    }

    /// The real part of each element.
    #[must_use]
    pub fn real(&self) -> Self {
        self.astype(self.dtype().real())
    }

    /// The imaginary part of each element.
    #[must_use]
    pub fn imag(&self) -> Self {
        let complex = self.astype(self.dtype().promote(DType::Complex32));
        complex.unary(Unary::Imag, complex.dtype().real())
    }

    /// The complex conjugate of each element.
    #[must_use]
    pub fn conj(&self) -> Self {
        if self.dtype().is_complex() { self.unary(Unary::Conj, self.dtype()) } else { self.clone() }
    }

    /// The angle of each element in the complex plane, in radians.
    #[must_use]
    pub fn angle(&self) -> Self {
        self.imag().arctan2(self.real()).expect("both parts are real and alike")
    }

    /// Whether each element is NaN.
    #[must_use]
    pub fn is_nan(&self) -> Self {
        self.astype(self.dtype().to_float()).unary(Unary::IsNan, DType::Bool)
    }

    /// Whether each element is infinite.
    #[must_use]
    pub fn is_infinite(&self) -> Self {
        self.astype(self.dtype().to_float()).unary(Unary::IsInf, DType::Bool)
    }

    /// Whether each element is neither NaN nor infinite.
    #[must_use]
    pub fn is_finite(&self) -> Self {
        self.astype(self.dtype().to_float()).unary(Unary::IsFinite, DType::Bool)
    }

    roundings! {
        floor Floor "down";
        ceil Ceil "up";
        round Round "to the nearest integer, and a half to the even one";
        trunc Trunc "towards zero";
    }

    float_functions! {
        sqrt Sqrt "square root";
        cbrt Cbrt "cube root";
        exp Exp "exponential";
        expm1 Expm1 "exponential, less one,";
        log Log "natural logarithm";
        log2 Log2 "base-2 logarithm";
        log10 Log10 "base-10 logarithm";
        log1p Log1p "natural logarithm of one more than the value";
        sin Sin "sine";
        cos Cos "cosine";
        tan Tan "tangent";
        arcsin Asin "inverse sine";
        arccos Acos "inverse cosine";
        arctan Atan "inverse tangent";
        sinh Sinh "hyperbolic sine";
        cosh Cosh "hyperbolic cosine";
        tanh Tanh "hyperbolic tangent";
        arcsinh Asinh "inverse hyperbolic sine";
        arccosh Acosh "inverse hyperbolic cosine";
        arctanh Atanh "inverse hyperbolic tangent";
    }

    binary_functions! {
        equal Equal "Whether each element equals the other's.";
        not_equal NotEqual "Whether each element differs from the other's.";
        less Less "Whether each element is less than the other's.";
        less_equal LessEqual "Whether each element is at most the other's.";
        greater Less reverse "Whether each element is greater than the other's.";
        greater_equal LessEqual reverse "Whether each element is at least the other's.";
        minimum Minimum "The lesser of each pair, or NaN if either is.";
        maximum Maximum "The greater of each pair, or NaN if either is.";
        fmin Fmin "The lesser of each pair, leaving NaN out.";
        fmax Fmax "The greater of each pair, leaving NaN out.";
        nan_if NanIf "NaN where an element equals the other's, and else that element. Integers become floats.";
        floor_divide FloorDiv "Each quotient, rounded down. An integer divided by zero gives 0.";
        arctan2 Atan2 "The angle of each point whose height is in this array, and whose width in the other.";
        hypot Hypot "The length of each vector with these two components.";
        complex Complex "Complex numbers with these real parts, and the other's as imaginary parts.";
    }
}
