//! Users' functions of single elements, which fuse like the built-in ones.

use std::marker::PhantomData;

use serde::{Deserialize, Serialize};
use tidemill_runtime::{Data, Function, Portable, Result, Task};

use super::broadcast_shape;
use crate::expr::{Custom, Operation};
use crate::node::Op;
use crate::region::{Dims, Span, each_index, lens};
use crate::simd::vectorized;
use crate::{Array, Element, Reader, Source, reader};

/// A function, with the types of its arguments and its result.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub(super) struct Typed<F, S>(pub Function<F>, PhantomData<fn() -> S>);

impl<F: 'static, S> Typed<F, S> {
    #[track_caller]
    pub fn new(function: F) -> Self {
        Self(Function::new(function), PhantomData)
    }
}

impl<T: Element, U: Element, F: Fn(T) -> U + Send + Sync> Custom for Typed<F, (T, U)> {
    fn apply(&self, inputs: &[&[u8]], out: &mut [u8]) {
        let pairs = U::slots(out).iter_mut().zip(T::view(inputs[0]));
        vectorized!(for (out, &x) in pairs {
            *out = (self.0)(x);
        });
    }
}

impl<A: Element, B: Element, U: Element, F: Fn(A, B) -> U + Send + Sync> Custom
    for Typed<F, (A, B, U)>
{
    fn apply(&self, inputs: &[&[u8]], out: &mut [u8]) {
        let triples =
            U::slots(out).iter_mut().zip(A::view(inputs[0]).iter().zip(B::view(inputs[1])));
        vectorized!(for (out, (&a, &b)) in triples {
            *out = (self.0)(a, b);
        });
    }
}

impl<A: Data, T: Element, U: Element, F: Fn(&A, T) -> U + Send + Sync> Custom
    for (A, Typed<F, (T, U)>)
{
    fn apply(&self, inputs: &[&[u8]], out: &mut [u8]) {
        let pairs = U::slots(out).iter_mut().zip(T::view(inputs[0]));
        vectorized!(for (out, &x) in pairs {
            *out = (self.1.0)(&self.0, x);
        });
    }
}

impl<T: Element, F: Fn(&[usize]) -> T + Send + Sync> Source for Typed<F, T> {
    fn name(&self) -> String {
        "from_fn".into()
    }

    fn open<'a>(&'a self, _: &'a Task, _: usize) -> Result<Box<dyn Reader + 'a>> {
        reader(|region: &[Span], out| {
            let out = T::slots(out);
            let Some((last, outer)) = region.split_last() else {
                out[0] = (self.0)(&[]);
                return Ok(());
            };
            let mut rows = out.chunks_exact_mut(last.len);
            each_index(&lens(outer), |at| {
                let mut index: Dims =
                    outer.iter().zip(at).map(|(span, &at)| span.at(at)).chain([0]).collect();
                let index = &mut index[..];
                for (n, out) in rows.next().expect("a row for each index").iter_mut().enumerate() {
                    index[outer.len()] = last.at(n);
                    *out = (self.0)(index);
                }
            });
            Ok(())
        })
    }
}

impl Array {
    /// An array whose every element is a function of its index. The function may be called more than
    /// once for an index, and must give the same each time.
    ///
    /// # Errors
    /// If the shape is too large.
    #[track_caller]
    pub fn from_fn<T: Element>(
        shape: impl AsRef<[usize]>,
        function: impl Fn(&[usize]) -> T + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::from_source(Typed::<_, T>::new(function), shape.as_ref(), T::DTYPE, None)
    }

    /// A function of each element, which is first [converted](Self::astype) to the function's type.
    ///
    /// ```
    /// use tidemill_array::Array;
    /// use tidemill_runtime::Lazy;
    ///
    /// let ones = Array::arange(5, 9, 1)?.map(|x: u32| x.count_ones() as u8);
    /// assert_eq!(ones.compute()?, vec![2u8, 2, 3, 1].into());
    /// # Ok::<(), tidemill_runtime::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn map<T: Element, U: Element>(
        &self,
        function: impl Fn(T) -> U + Send + Sync + 'static,
    ) -> Self {
        let operation = Operation::Custom(Portable::new(Typed::<_, (T, U)>::new(function)));
        Self::fused(self.shape(), U::DTYPE, Op::Elementwise(operation), vec![self.astype(T::DTYPE)])
    }

    /// Like [`map`](Self::map), for a function that is given `arguments` instead of capturing them. They can
    /// then go to other processes, and a checkpoint knows when they change.
    #[must_use]
    #[track_caller]
    pub fn map_with<A: Data, T: Element, U: Element>(
        &self,
        arguments: A,
        function: impl Fn(&A, T) -> U + Send + Sync + 'static,
    ) -> Self {
        let operation =
            Operation::Custom(Portable::new((arguments, Typed::<_, (T, U)>::new(function))));
        Self::fused(self.shape(), U::DTYPE, Op::Elementwise(operation), vec![self.astype(T::DTYPE)])
    }

    /// Like [`map`](Self::map), with the other array's element too.
    ///
    /// # Errors
    /// If the shapes cannot be broadcast together.
    #[track_caller]
    pub fn zip_map<A: Element, B: Element, U: Element>(
        &self,
        other: &Self,
        function: impl Fn(A, B) -> U + Send + Sync + 'static,
    ) -> Result<Self> {
        let (shape, operation) = (
            broadcast_shape(&[self.shape(), other.shape()])?,
            Operation::Custom(Portable::new(Typed::<_, (A, B, U)>::new(function))),
        );
        let inputs = vec![
            self.astype(A::DTYPE).broadcast_to(&shape)?,
            other.astype(B::DTYPE).broadcast_to(&shape)?,
        ];
        Ok(Self::fused(&shape, U::DTYPE, Op::Elementwise(operation), inputs))
    }
}
