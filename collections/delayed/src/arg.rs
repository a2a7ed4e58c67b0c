//! What can be passed for a delayed function's arguments.
//!
//! The `Via` parameters only tell implementations apart, and are always inferred.

use std::marker::PhantomData;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use smallvec::SmallVec;
use tidemill_runtime::{Data, Future, Result};

use crate::Delayed;
use crate::kernel::Inputs;
use crate::value::Handle;

type Handles = SmallVec<[Handle; 2]>;

/// Something that stands for a `T`: a plain one, a [`Delayed`] or a [`Future`] of one or a reference
/// to either, or a `Vec`, a slice or a tuple that has such in it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed for an argument of type `{T}`",
    note = "pass a `{T}`, or a `Delayed` or a `Future` of one; the type must be `Clone`, `Serialize` and `Deserialize`, or wrapped in `Local`"
)]
pub trait Arg<T, Via> {
    #[doc(hidden)]
    type Slot: Slot<T>;

    /// Notes the values that it waits for, in the order that its slot will take them.
    #[doc(hidden)]
    fn bind(self, handles: &mut Handles) -> Self::Slot;
}

/// A tuple with an [`Arg`] for each of a function's arguments. One argument is written `(x,)`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a tuple of arguments for `{T}`",
    note = "one argument is written `(x,)`"
)]
pub trait Args<T, Via> {
    #[doc(hidden)]
    type Slot: Slot<T>;

    #[doc(hidden)]
    fn bind(self, handles: &mut Handles) -> Self::Slot;
}

/// An argument as a task sees it.
pub trait Slot<T>: Serialize + DeserializeOwned + Send + Sync + 'static {
    fn fill(&self, inputs: &mut Inputs<'_>) -> Result<T>;
}

/// An [`Arg`] that is not plain.
pub trait Pending<T, Via> {
    type Slot: Slot<T>;
    fn bind(self, handles: &mut Handles) -> Self::Slot;
}

#[derive(Serialize, Deserialize)]
pub struct Plain<T>(T);

#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Input<T>(PhantomData<fn() -> T>);

pub struct Waits<Via>(PhantomData<Via>);

impl<T: Data> Slot<T> for Plain<T> {
    fn fill(&self, _: &mut Inputs<'_>) -> Result<T> {
        Ok(self.0.clone())
    }
}

impl<T: Data> Slot<T> for Input<T> {
    fn fill(&self, inputs: &mut Inputs<'_>) -> Result<T> {
        inputs.next()
    }
}

impl<T, S: Slot<T>> Slot<Vec<T>> for Vec<S> {
    fn fill(&self, inputs: &mut Inputs<'_>) -> Result<Vec<T>> {
        self.iter().map(|slot| slot.fill(inputs)).collect()
    }
}

impl<T: Data> Arg<T, Plain<()>> for T {
    type Slot = Plain<T>;

    fn bind(self, _: &mut Handles) -> Plain<T> {
        Plain(self)
    }
}

impl Arg<String, Plain<()>> for &str {
    type Slot = Plain<String>;

    fn bind(self, _: &mut Handles) -> Plain<String> {
        Plain(self.into())
    }
}

impl<T, Via, P: Pending<T, Via>> Arg<T, Waits<Via>> for P {
    type Slot = P::Slot;

    fn bind(self, handles: &mut Handles) -> P::Slot {
        Pending::bind(self, handles)
    }
}

macro_rules! single {
    ($($Type:ty => |$this:ident| $delayed:expr;)+) => {$(
        impl<T: Data> Pending<T, ()> for $Type {
            type Slot = Input<T>;

            fn bind(self, handles: &mut Handles) -> Input<T> {
                let $this = self;
                handles.push($delayed.handle);
                Input(PhantomData)
            }
        }
    )+};
}

single! {
    Delayed<T> => |this| this;
    &Delayed<T> => |this| this.clone();
    Future<T> => |this| Delayed::from(this);
    &Future<T> => |this| Delayed::from(this.clone());
}

impl<T, Via, P: Pending<T, Via>> Pending<Vec<T>, Vec<Via>> for Vec<P> {
    type Slot = Vec<P::Slot>;

    fn bind(self, handles: &mut Handles) -> Self::Slot {
        self.into_iter().map(|item| Pending::bind(item, handles)).collect()
    }
}

macro_rules! borrowed_lists {
    ($($Type:ty),+) => {$(
        impl<T, Via, P: Pending<T, Via> + Clone> Pending<Vec<T>, Vec<Via>> for $Type {
            type Slot = Vec<P::Slot>;

            fn bind(self, handles: &mut Handles) -> Self::Slot {
                Pending::bind(self.to_vec(), handles)
            }
        }
    )+};
}

borrowed_lists!(&Vec<P>, &[P]);

macro_rules! argument_lists {
    ($(($($A:ident $T:ident $Via:ident $at:tt),*))+) => {$(
        impl<$($T, $A: Slot<$T>),*> Slot<($($T,)*)> for ($($A,)*) {
            fn fill(&self, _inputs: &mut Inputs<'_>) -> Result<($($T,)*)> {
                Ok(($(self.$at.fill(_inputs)?,)*))
            }
        }

        #[allow(clippy::unused_unit, reason = "a function may have no arguments")]
        impl<$($T, $Via, $A: Arg<$T, $Via>),*> Args<($($T,)*), ($($Via,)*)> for ($($A,)*) {
            type Slot = ($($A::Slot,)*);

            fn bind(self, _handles: &mut Handles) -> Self::Slot {
                ($(Arg::bind(self.$at, _handles),)*)
            }
        }
    )+};
}

argument_lists! {
    ()
    (A T0 V0 0)
    (A T0 V0 0, B T1 V1 1)
    (A T0 V0 0, B T1 V1 1, C T2 V2 2)
    (A T0 V0 0, B T1 V1 1, C T2 V2 2, D T3 V3 3)
    (A T0 V0 0, B T1 V1 1, C T2 V2 2, D T3 V3 3, E T4 V4 4)
    (A T0 V0 0, B T1 V1 1, C T2 V2 2, D T3 V3 3, E T4 V4 4, F T5 V5 5)
    (A T0 V0 0, B T1 V1 1, C T2 V2 2, D T3 V3 3, E T4 V4 4, F T5 V5 5, G T6 V6 6)
    (A T0 V0 0, B T1 V1 1, C T2 V2 2, D T3 V3 3, E T4 V4 4, F T5 V5 5, G T6 V6 6, H T7 V7 7)
}

/// A tuple is pending by its first member that is: those before it are plain, so that only one of
/// these implementations fits.
macro_rules! pending_tuples {
    ($(($($Before:ident)*; $($After:ident $T:ident $Via:ident)*))+) => {$(
        impl<$($Before: Data,)* X, VX, P: Pending<X, VX>, $($T, $Via, $After: Arg<$T, $Via>),*>
            Pending<($($Before,)* X, $($T,)*), ([($($Before,)*); 0], VX, $($Via,)*)> for ($($Before,)* P, $($After,)*)
        {
            type Slot = ($(Plain<$Before>,)* P::Slot, $($After::Slot,)*);

            #[allow(non_snake_case, reason = "each member is named after its type")]
            fn bind(self, handles: &mut Handles) -> Self::Slot {
                let ($($Before,)* pending, $($After,)*) = self;
                ($(Plain($Before),)* Pending::bind(pending, handles), $(Arg::bind($After, handles),)*)
            }
        }
    )+};
}

pending_tuples! {
    (; B TB VB) (A;)
    (; B TB VB C TC VC) (A; C TC VC) (A B;)
    (; B TB VB C TC VC D TD VD) (A; C TC VC D TD VD) (A B; D TD VD) (A B C;)
}
