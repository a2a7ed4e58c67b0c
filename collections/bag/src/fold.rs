//! Reductions of a whole bag: each partition is folded, and a tree merges those in order.

use std::cmp::Ordering;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidemill_delayed::{Delayed, delayed};
use tidemill_runtime::{Data, Function, Intake, Link, Wiring};

use crate::Bag;
use crate::flow::{Context, Needs, stage};
use crate::order::{ascending, descending};

const FAN_IN: u32 = 16;

/// How items are gathered into a state, and states into one.
pub(crate) trait Folder<T>: Context {
    type State: Data;
    fn start(&self) -> Self::State;
    fn step(&self, state: Self::State, item: T) -> Self::State;
    /// `later` is of items that came after those of `earlier`.
    fn merge(&self, earlier: Self::State, later: Self::State) -> Self::State;
}

/// A folder from three functions.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub(crate) struct Functions<I, F, M>(Function<I>, Function<F>, Function<M>);

impl<I: 'static, F: 'static, M: 'static> Functions<I, F, M> {
    #[track_caller]
    pub fn new(start: I, step: F, merge: M) -> Self {
        Self(Function::new(start), Function::new(step), Function::new(merge))
    }

    pub fn id(&self) -> u64 {
        self.1.id()
    }
}

impl<T, A: Data, I, F, M> Folder<T> for Functions<I, F, M>
where
    I: Fn() -> A + Send + Sync + 'static,
    F: Fn(A, T) -> A + Send + Sync + 'static,
    M: Fn(A, A) -> A + Send + Sync + 'static,
{
    type State = A;

    fn start(&self) -> A {
        (self.0)()
    }

    fn step(&self, state: A, item: T) -> A {
        (self.1)(state, item)
    }

    fn merge(&self, earlier: A, later: A) -> A {
        (self.2)(earlier, later)
    }
}

/// Keeps the `k` items with the greatest keys. Its state says whether it has been cut to those.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
struct Top<F>(usize, Function<F>);

impl<F> Top<F> {
    fn cut<T, K: PartialOrd>(&self, mut items: Vec<T>) -> (Vec<T>, bool)
    where
        F: Fn(&T) -> K,
    {
        items.sort_by(|a, b| descending(&(self.1)(a), &(self.1)(b)));
        items.truncate(self.0);
        let full = items.len() == self.0;
        (items, full)
    }
}

impl<T: Data, K: PartialOrd, F: Fn(&T) -> K + Send + Sync + 'static> Folder<T> for Top<F> {
    type State = (Vec<T>, bool);

    fn start(&self) -> Self::State {
        (Vec::new(), self.0 == 0)
    }

    fn step(&self, (mut items, full): Self::State, item: T) -> Self::State {
        let beats_last =
            || self.0 > 0 && descending(&(self.1)(&item), &(self.1)(&items[self.0 - 1])).is_lt();
        if !full || beats_last() {
            items.push(item);
        }
        if items.len() > self.0.saturating_mul(2) { self.cut(items) } else { (items, full) }
    }

    fn merge(&self, (mut earlier, _): Self::State, (later, _): Self::State) -> Self::State {
        earlier.extend(later);
        self.cut(earlier)
    }
}

/// A number that bags can add up without losing anything on the way.
pub trait Summable: Data {
    /// What a sum of them is: `i64`, `u64` or `f64`.
    type Sum: Data;
    #[doc(hidden)]
    type Wide: Data + Default + std::ops::Add<Output = Self::Wide>;
    #[doc(hidden)]
    fn widen(self) -> Self::Wide;
    #[doc(hidden)]
    fn narrow(wide: Self::Wide) -> Option<Self::Sum>;
    #[doc(hidden)]
    fn to_f64(wide: Self::Wide) -> f64;
}

macro_rules! summable {
    ($($($T:ty),+ => $Wide:ty, $Sum:ty;)+) => {$($(
        #[allow(clippy::unnecessary_cast, clippy::useless_conversion, reason = "one body serves many types")]
        impl Summable for $T {
            type Sum = $Sum;
            type Wide = $Wide;
            fn widen(self) -> $Wide { self as $Wide }
            fn narrow(wide: $Wide) -> Option<$Sum> { wide.try_into().ok() }
            fn to_f64(wide: $Wide) -> f64 { wide as f64 }
        }
    )+)+};
}

summable! {
    u8, u16, u32, u64, usize => i128, u64;
    i8, i16, i32, i64, isize => i128, i64;
    f32, f64 => f64, f64;
}

/// The earlier of two, unless the later comes first by `order`.
fn first_by<T>(order: fn(&T, &T) -> Ordering, earlier: Option<T>, later: Option<T>) -> Option<T> {
    match (earlier, later) {
        (Some(earlier), Some(later)) => {
            Some(if order(&later, &earlier).is_lt() { later } else { earlier })
        }
        (earlier, later) => earlier.or(later),
    }
}

impl<T: Data> Bag<T> {
    fn fold_with<F: Folder<T>>(
        &self,
        name: &'static str,
        code: Option<u64>,
        folder: F,
    ) -> Delayed<F::State> {
        let folder = Arc::new(folder);
        let lower = move |plan: &mut tidemill_runtime::Plan, bag: &Self| {
            let needs = Needs::named(name).calling(code);
            let flow = bag.flow(plan)?;
            let saving = flow.saving();
            let folds = flow.end(needs.clone(), folder.clone(), |folder, task, pipe| {
                let mut state = Some(folder.start());
                pipe.run(task, &mut |item| {
                    state = state.take().map(|state| folder.step(state, item));
                    Ok(())
                })?;
                task.emit_value(0, state.expect("it is put back after each item"));
                Ok(())
            });
            let mut level = plan.add(folds.saving(saving))?;
            while let tasks @ 2.. = plan.stage(level).tasks() {
                let merges = stage(
                    format!("merge {name}"),
                    tasks.div_ceil(FAN_IN),
                    folder.clone(),
                    |folder, task| {
                        let mut merged = None;
                        for chunk in task.input(0) {
                            task.yield_now()?;
                            let (later, _lease) = task.value(chunk.clone())?;
                            merged = Some(match merged {
                                Some(earlier) => folder.merge(earlier, later),
                                None => later,
                            });
                        }
                        task.emit_value(0, merged.expect("a group is not empty"));
                        Ok(())
                    },
                );
                let merges =
                    merges.input(level, Wiring::Row(Link::Groups(FAN_IN))).intake(Intake::InTurn);
                // Merging is other work than folding, so it has an appetite of its own.
                level = plan.add(merges.demand(needs.clone().calling(code).demand()))?;
            }
            Ok(level.into())
        };
        self.values(name, 1, lower).remove(0)
    }

    /// Folds each partition with `step`, from a state that `start` makes, and joins the states with
    /// `merge`. They are joined in order, so `merge` has to be associative but need not commute.
    #[track_caller]
    pub fn fold<A: Data>(
        &self,
        start: impl Fn() -> A + Send + Sync + 'static,
        step: impl Fn(A, T) -> A + Send + Sync + 'static,
        merge: impl Fn(A, A) -> A + Send + Sync + 'static,
    ) -> Delayed<A> {
        let folder = Functions::new(start, step, merge);
        self.fold_with("fold", Some(folder.id()), folder)
    }

    /// How many items there are.
    pub fn count(&self) -> Delayed<u64> {
        self.fold_with("count", None, Functions::new(|| 0, |count, _: T| count + 1, |a, b| a + b))
    }

    /// The `k` items with the greatest keys, greatest first. Of equal ones the earlier wins, and a key
    /// that is NaN loses to any other.
    #[track_caller]
    pub fn top_k<K: PartialOrd>(
        &self,
        k: usize,
        key: impl Fn(&T) -> K + Send + Sync + 'static,
    ) -> Delayed<Vec<T>> {
        let key = Function::new(key);
        let (code, top) = (key.id(), Arc::new(Top(k, key)));
        let state = self.fold_with("top_k", Some(code), top.clone());
        let finish =
            delayed(|top: Arc<Top<_>>, (items, _): (Vec<T>, bool)| Top::cut(&top, items).0);
        finish.name("top_k").memory(0).call((top, state))
    }
}

impl<T, F: Folder<T>> Folder<T> for Arc<F> {
    type State = F::State;

    fn start(&self) -> F::State {
        (**self).start()
    }

    fn step(&self, state: F::State, item: T) -> F::State {
        (**self).step(state, item)
    }

    fn merge(&self, earlier: F::State, later: F::State) -> F::State {
        (**self).merge(earlier, later)
    }
}

impl<T: Data + PartialOrd> Bag<T> {
    /// The first of the least items, or `None` if there are none. NaN loses to any other.
    pub fn min(&self) -> Delayed<Option<T>> {
        let step = |least, item| first_by(ascending, least, Some(item));
        self.fold_with("min", None, Functions::new(|| None, step, |a, b| first_by(ascending, a, b)))
    }

    /// The first of the greatest items, or `None` if there are none. NaN loses to any other.
    pub fn max(&self) -> Delayed<Option<T>> {
        let step = |greatest, item| first_by(descending, greatest, Some(item));
        self.fold_with(
            "max",
            None,
            Functions::new(|| None, step, |a, b| first_by(descending, a, b)),
        )
    }
}

impl<T: Summable> Bag<T> {
    fn total(&self, name: &'static str) -> Delayed<(T::Wide, u64)> {
        let step = |(sum, count): (T::Wide, u64), item: T| (sum + item.widen(), count + 1);
        self.fold_with(
            name,
            None,
            Functions::new(Default::default, step, |a: (T::Wide, u64), b: (T::Wide, u64)| {
                (a.0 + b.0, a.1 + b.1)
            }),
        )
    }

    /// The sum. That of integers is exact, or an error if it does not fit in 64 bits.
    #[track_caller]
    pub fn sum(&self) -> Delayed<T::Sum> {
        let finish = delayed(|(sum, _): (T::Wide, u64)| {
            T::narrow(sum).ok_or("the sum does not fit in 64 bits")
        });
        finish.name("sum").memory(0).try_call((self.total("sum"),))
    }

    /// The mean, which is NaN if there are no items.
    #[track_caller]
    pub fn mean(&self) -> Delayed<f64> {
        let finish = delayed(|(sum, count): (T::Wide, u64)| T::to_f64(sum) / count as f64);
        finish.name("mean").memory(0).call((self.total("mean"),))
    }
}
