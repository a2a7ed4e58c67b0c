//! Making calls of a function lazy.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::panic::Location;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tidemill_runtime::{Data, Demand, Error, ErrorKind, Function, IntoBytes, Portable, Result};

use crate::arg::Slot;
use crate::kernel::{Call, Inputs, Work};
use crate::value::{Kind, Node};
use crate::{Args, Delayed};

/// A function or closure of up to eight arguments, whose types are the tuple `T`.
pub trait Callable<T>: Send + Sync + 'static {
    /// What it returns.
    type Output;

    /// Calls it.
    fn invoke(&self, arguments: T) -> Self::Output;
}

macro_rules! callables {
    ($(($($T:ident $at:tt),*))+) => {$(
        impl<Fun: Fn($($T),*) -> R + Send + Sync + 'static, R, $($T),*> Callable<($($T,)*)> for Fun {
            type Output = R;

            fn invoke(&self, _arguments: ($($T,)*)) -> R {
                self($(_arguments.$at),*)
            }
        }
    )+};
}

callables! {
    ()
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}

/// A `Result` whose error can fail a job. [`Error::downcast_ref`] finds that error again.
pub trait Fallible {
    /// What it holds on success.
    type Ok;

    /// Converts the error.
    ///
    /// # Errors
    /// If it is one.
    fn into_result(self) -> Result<Self::Ok>;
}

impl<T, E: Into<Box<dyn std::error::Error + Send + Sync>>> Fallible for Result<T, E> {
    type Ok = T;

    fn into_result(self) -> Result<T> {
        self.map_err(|error| Error::wrap(ErrorKind::Function, error))
    }
}

/// A function whose calls are lazy. See [`delayed`].
#[must_use]
pub struct DelayedFn<F> {
    function: Arc<Function<F>>,
    name: Cow<'static, str>,
    demand: Result<Demand>,
}

/// Makes calls of `function` lazy. Every call runs, even with the same arguments as another.
#[track_caller]
pub fn delayed<F: 'static>(function: F) -> DelayedFn<F> {
    let function = Function::new(function);
    let path = std::any::type_name::<F>();
    let name = match path.ends_with('}') {
        true => "closure",
        false => path
            .split('<')
            .next()
            .and_then(|path| path.rsplit("::").next())
            .filter(|name| !name.is_empty())
            .unwrap_or(path),
    };
    let demand = Ok(Demand { unmetered: Some(function.id()), once: true, ..Demand::default() });
    DelayedFn { function: Arc::new(function), name: name.into(), demand }
}

/// One call, whose result `C` turns into what is sent on.
#[derive(Serialize, Deserialize)]
#[serde(bound = "S: Slot<T>")]
struct Bound<F, T, S, C> {
    function: Arc<Function<F>>,
    slots: S,
    send: Function<C>,
    _arguments: PhantomData<fn(T)>,
}

impl<F, T: 'static, S, C> Call for Bound<F, T, S, C>
where
    F: Callable<T>,
    S: Slot<T>,
    C: Fn(F::Output, &tidemill_runtime::Task) -> Result<()> + Send + Sync,
{
    fn call(&self, mut inputs: Inputs<'_>) -> Result<()> {
        let output = self.function.invoke(self.slots.fill(&mut inputs)?);
        (self.send)(output, inputs.release())
    }
}

impl<F> DelayedFn<F> {
    /// Names the calls in errors, pictures and logs.
    pub fn name(self, name: impl Into<Cow<'static, str>>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Runs a call again, up to this many times, if it returns an error or panics.
    pub fn retries(self, retries: u8) -> Self {
        Self { demand: self.demand.map(|demand| Demand { retries, ..demand }), ..self }
    }

    /// Says how much memory a call takes, with its result but without its arguments. Without this,
    /// the first call gets a large provisional share, and is measured.
    pub fn memory(self, size: impl IntoBytes) -> Self {
        let hinted = |demand| Ok(Demand { bytes: size.into_bytes()?, unmetered: None, ..demand });
        Self { demand: self.demand.and_then(hinted), ..self }
    }

    /// The lazy result of a call with a tuple of [arguments](crate::Arg).
    #[track_caller]
    pub fn call<T: 'static, Via>(&self, arguments: impl Args<T, Via>) -> Delayed<F::Output>
    where
        F: Callable<T, Output: Data>,
    {
        Delayed::of(
            self.node(arguments, 1, |output, task| {
                task.emit_value(0, output);
                Ok(())
            }),
            0,
        )
    }

    /// Like [`call`](Self::call), for a function that returns a `Result`. An error fails the job.
    #[track_caller]
    pub fn try_call<T: 'static, Via, R: Fallible<Ok: Data>>(
        &self,
        arguments: impl Args<T, Via>,
    ) -> Delayed<R::Ok>
    where
        F: Callable<T, Output = R>,
    {
        Delayed::of(
            self.node(arguments, 1, |output, task| {
                output.into_result().map(|value| task.emit_value(0, value))
            }),
            0,
        )
    }

    #[track_caller]
    fn node<T: 'static, Via>(
        &self,
        arguments: impl Args<T, Via>,
        ports: u32,
        send: impl Fn(F::Output, &tidemill_runtime::Task) -> Result<()> + Send + Sync + 'static,
    ) -> Arc<Node>
    where
        F: Callable<T>,
    {
        let (mut inputs, location) = (SmallVec::new(), Location::caller());
        let slots = arguments.bind(&mut inputs);
        let call = Bound {
            function: self.function.clone(),
            slots,
            send: Function::new(send),
            _arguments: PhantomData,
        };
        let kind = match &self.demand {
            Ok(demand) => {
                let place = (location.file().into(), location.line(), location.column());
                Kind::Call(Work {
                    call: Portable::new(call),
                    name: self.name.clone(),
                    place,
                    demand: *demand,
                    ports,
                })
            }
            Err(error) => Kind::Invalid(
                error.clone().context(format_args!("`{}` (created at {location})", self.name)),
            ),
        };
        Node::new(kind, inputs)
    }
}

impl<F> Clone for DelayedFn<F> {
    fn clone(&self) -> Self {
        Self {
            function: self.function.clone(),
            name: self.name.clone(),
            demand: self.demand.clone(),
        }
    }
}

macro_rules! splits {
    ($($len:literal: $($T:ident $at:tt),+;)+) => {$(
        impl<$($T: Data),+> Delayed<($($T,)+)> {
            /// The members of a tuple, as values that are read, spilled and released apart.
            #[track_caller]
            pub fn split(&self) -> ($(Delayed<$T>,)+) {
                let node = delayed(|all: ($($T,)+)| all).name("split").memory(0).node((self,), $len, |all, task| {
                    $(task.emit_value($at, all.$at);)+
                    Ok(())
                });
                ($(Delayed::of(node.clone(), $at),)+)
            }
        }
    )+};
}

splits! {
    2: A 0, B 1;
    3: A 0, B 1, C 2;
    4: A 0, B 1, C 2, D 3;
    5: A 0, B 1, C 2, D 3, E 4;
    6: A 0, B 1, C 2, D 3, E 4, F 5;
}
