//! An array in memory, of any element type.

use std::fmt;

use bytemuck::{CheckedBitPattern, NoUninit};
use ndarray::{ArrayD, ArrayViewD, Dimension, IxDyn};
use num_complex::{Complex32, Complex64};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tidemill_runtime::{Error, Result};

use crate::expr::kernels;
use crate::{DType, Scalar};

/// A Rust type that arrays can hold: `bool`, the integers up to 64 bits, floats and complex floats.
pub trait Element:
    NoUninit + CheckedBitPattern + Default + Into<Scalar> + fmt::Debug + Send + Sync + sealed::Sealed
{
    /// Its tag at run time.
    const DTYPE: DType;
}

mod sealed {
    use super::*;

    pub trait Sealed: Sized {
        fn wrap(array: ArrayD<Self>) -> Values;
        fn unwrap(values: Values) -> Result<ArrayD<Self>, Values>;
        fn peek(values: &Values) -> Option<&ArrayD<Self>>;

        /// Elements that a kernel has written.
        fn view(bytes: &[u8]) -> &[Self]
        where
            Self: Element,
        {
            bytemuck::checked::cast_slice(bytes)
        }

        /// Room for elements, whatever it holds now.
        fn slots(bytes: &mut [u8]) -> &mut [Self]
        where
            Self: Element,
        {
            if Self::DTYPE == DType::Bool {
                bytes.fill(0);
            }
            bytemuck::checked::cast_slice_mut(bytes)
        }
    }
}

macro_rules! elements {
    ($($variant:ident $T:ty),+) => {
        /// A computed array: an `ndarray` of whichever element type it has.
        #[derive(Debug, Clone, PartialEq)]
        #[allow(missing_docs, reason = "each is named after its element type")]
        pub enum Values {
            $($variant(ArrayD<$T>)),+
        }

        $(
            impl Element for $T {
                const DTYPE: DType = DType::$variant;
            }

            impl sealed::Sealed for $T {
                fn wrap(array: ArrayD<Self>) -> Values {
                    Values::$variant(array)
                }

                fn unwrap(values: Values) -> Result<ArrayD<Self>, Values> {
                    if let Values::$variant(array) = values { Ok(array) } else { Err(values) }
                }

                fn peek(values: &Values) -> Option<&ArrayD<Self>> {
                    if let Values::$variant(array) = values { Some(array) } else { None }
                }
            }
        )+

        impl Values {
            /// The element type.
            pub fn dtype(&self) -> DType {
                match self { $(Self::$variant(_) => DType::$variant),+ }
            }

            /// The length along each axis.
            pub fn shape(&self) -> &[usize] {
                match self { $(Self::$variant(array) => array.shape()),+ }
            }

            /// The elements in row-major order, in this machine's byte order.
            pub fn bytes(&self) -> std::borrow::Cow<'_, [u8]> {
                match self {
                    $(Self::$variant(array) => match array.as_slice() {
                        Some(elements) => bytemuck::cast_slice(elements).into(),
                        None => array.iter().flat_map(bytemuck::bytes_of).copied().collect(),
                    }),+
                }
            }

            /// An array from its elements' bytes, as [`bytes`](Self::bytes) gives them.
            ///
            /// # Errors
            /// If there are too many or too few.
            pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
                match dtype { $(DType::$variant => from_bytes::<$T>(shape, bytes).map(Self::$variant)),+ }
            }

            pub(crate) fn zeros(dtype: DType, shape: &[usize]) -> Self {
                match dtype {
                    $(DType::$variant => Self::$variant(ArrayD::from_elem(IxDyn(shape), <$T>::default()))),+
                }
            }

            /// Sets elements of a row-major array from `at` on, and returns the position after them.
            pub(crate) fn write(&mut self, at: usize, bytes: &[u8]) -> usize {
                match self {
                    $(Self::$variant(array) => {
                        let given = <$T as sealed::Sealed>::view(bytes);
                        let all = array.as_slice_mut().expect("it is row-major");
                        all[at..at + given.len()].copy_from_slice(given);
                        at + given.len()
                    })+
                }
            }

            pub(crate) fn into_row_major(self) -> Self {
                match self {
                    $(Self::$variant(array) if !array.is_standard_layout() => {
                        Self::$variant(array.as_standard_layout().into_owned())
                    })+
                    row_major => row_major,
                }
            }
        }

        impl fmt::Display for Values {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self { $(Self::$variant(array) => array.fmt(f)),+ }
            }
        }
    };
}

elements!(
    Bool bool, U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, U64 u64, I64 i64, F32 f32, F64 f64,
    Complex32 Complex32, Complex64 Complex64
);

fn from_bytes<T: Element>(shape: &[usize], bytes: &[u8]) -> Result<ArrayD<T>> {
    let read = |bytes| bytemuck::checked::try_pod_read_unaligned(bytes).ok();
    let aligned = bytemuck::checked::try_cast_slice(bytes).ok().map(<[T]>::to_vec);
    let elements = aligned.or_else(|| bytes.chunks(size_of::<T>()).map(read).collect());
    elements.and_then(|elements| ArrayD::from_shape_vec(IxDyn(shape), elements).ok()).ok_or_else(
        || {
            Error::invalid(format_args!(
                "{} bytes are not {} of shape {shape:?}",
                bytes.len(),
                T::DTYPE
            ))
        },
    )
}

impl Values {
    /// The array, if its elements are `T`.
    ///
    /// # Errors
    /// If they are not. [`cast`](Self::cast) converts them.
    pub fn into_ndarray<T: Element>(self) -> Result<ArrayD<T>> {
        T::unwrap(self).map_err(|values| values.is_not::<T>())
    }

    /// A view of the array, if its elements are `T`.
    ///
    /// # Errors
    /// If they are not.
    pub fn view<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        T::peek(self).map(|array| array.view()).ok_or_else(|| self.is_not::<T>())
    }

    /// A copy with its elements converted to `T`, as Rust's `as` converts them.
    pub fn cast<T: Element>(&self) -> ArrayD<T> {
        let len: usize = self.shape().iter().product();
        let aligned = |bytes: usize| vec![0u128; bytes.div_ceil(size_of::<u128>())];
        let (mut from, mut to) =
            (aligned(len * self.dtype().size()), aligned(len * size_of::<T>()));
        let from = &mut bytemuck::cast_slice_mut(&mut from)[..len * self.dtype().size()];
        let to = &mut bytemuck::cast_slice_mut(&mut to)[..len * size_of::<T>()];
        from.copy_from_slice(&self.bytes());
        kernels::cast(self.dtype(), T::DTYPE)(&[from], to);
        from_bytes(self.shape(), to).expect("the sizes were worked out from the shape")
    }

    /// The only element, converted to `T`.
    ///
    /// # Errors
    /// If there is not exactly one.
    pub fn item<T: Element>(&self) -> Result<T> {
        match self.shape() {
            shape if shape.iter().all(|&len| len == 1) => Ok(*self.cast().first().expect("one")),
            shape => {
                Err(Error::invalid(format_args!("an array of shape {shape:?} is not one number")))
            }
        }
    }

    fn is_not<T: Element>(&self) -> Error {
        Error::invalid(format_args!("the array holds {}, not {}", self.dtype(), T::DTYPE))
    }
}

impl<T: Element, D: Dimension> From<ndarray::Array<T, D>> for Values {
    fn from(array: ndarray::Array<T, D>) -> Self {
        T::wrap(array.into_dyn())
    }
}

impl<T: Element> From<Vec<T>> for Values {
    fn from(elements: Vec<T>) -> Self {
        ndarray::Array1::from(elements).into()
    }
}

impl Serialize for Values {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.dtype(), self.shape(), serde_bytes::Bytes::new(&self.bytes())).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Values {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (dtype, shape, bytes) =
            <(_, Vec<usize>, serde_bytes::ByteBuf)>::deserialize(deserializer)?;
        Self::from_bytes(dtype, &shape, &bytes).map_err(serde::de::Error::custom)
    }
}
