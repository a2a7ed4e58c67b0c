//! What all lazy values have in common.

use std::sync::Arc;

use crate::{Graph, Plan, Result, Results, Runtime, Scheduler};

/// Makes a lazy value's output from its job's results. It runs on the thread that waits.
pub type Finish<T> = Arc<dyn Fn(&mut Results) -> Result<T> + Send + Sync>;

/// A value that is computed by a job. References, tuples, slices and `Vec`s of them are lazy too.
pub trait Lazy {
    /// What computing it gives.
    type Output: Send + 'static;

    /// Whether, lowered by itself, it keeps one result: a chunk that holds its output as a
    /// [value](crate::Data). Another job can then read that chunk where it is.
    const IS_VALUE: bool = false;

    /// Tells the plan what will be asked for. Every value of a job is declared before any is
    /// lowered, so that work which they share can be found.
    fn declare(&self, _plan: &mut Plan) {}

    /// Appends the value's stages to the plan.
    ///
    /// # Errors
    /// If the value cannot be computed as it stands.
    fn lower(&self, plan: &mut Plan) -> Result<Finish<Self::Output>>;

    /// Computes the value on the [current](Runtime::current) runtime.
    ///
    /// # Errors
    /// The first error of any task, or why the job cannot start.
    fn compute(&self) -> Result<Self::Output> {
        Runtime::current()?.compute(self)
    }

    /// Like [`compute`](Self::compute), on another scheduler.
    ///
    /// # Errors
    /// As for [`compute`](Self::compute).
    fn compute_with(&self, scheduler: Scheduler) -> Result<Self::Output> {
        Runtime::current()?.with_scheduler(scheduler).compute(self)
    }

    /// The graph that the current runtime would run, whose [tasks](Graph::tasks) can be listed.
    ///
    /// # Errors
    /// As for [`lower`](Self::lower).
    fn graph(&self) -> Result<Graph> {
        let mut plan = Runtime::current()?.plan();
        self.declare(&mut plan);
        self.lower(&mut plan)?;
        Ok(plan.into_graph())
    }

    /// A table of the stages that the current runtime would run, with their projected memory.
    ///
    /// # Errors
    /// As for [`lower`](Self::lower).
    fn explain(&self) -> Result<String> {
        Ok(self.graph()?.to_string())
    }

    /// Draws the graph to a `.svg` or a `.dot` file: by task if it is small, and else by stage.
    ///
    /// # Errors
    /// As for [`lower`](Self::lower) and [`Graph::visualize`].
    fn visualize(&self, path: impl AsRef<std::path::Path>) -> Result<()> {
        self.graph()?.visualize(path)
    }
}

/// A lazy value whose chunks can be computed and kept.
pub trait Collection: Lazy + Clone + Send + 'static {
    /// Like [`Lazy::declare`], before [`lower_persisted`](Self::lower_persisted).
    fn declare_persisted(&self, plan: &mut Plan) {
        self.declare(plan);
    }

    /// Appends the stages that make the collection's chunks, and keeps those.
    ///
    /// # Errors
    /// As for [`Lazy::lower`].
    fn lower_persisted(&self, plan: &mut Plan) -> Result<Finish<Self>>;

    /// The lazy value whose output is this collection, persisted. Submit it to persist in the
    /// background, or put it in a tuple to share a scan.
    fn persisted(&self) -> Persisted<Self> {
        Persisted(self.clone())
    }

    /// [Persists](Runtime::persist) the collection on the current runtime.
    ///
    /// # Errors
    /// As for [`Lazy::compute`].
    fn persist(&self) -> Result<Self> {
        self.persisted().compute()
    }
}

/// See [`Collection::persisted`].
#[derive(Debug, Clone)]
pub struct Persisted<C>(C);

impl<C: Collection> Lazy for Persisted<C> {
    type Output = C;

    fn declare(&self, plan: &mut Plan) {
        self.0.declare_persisted(plan);
    }

    fn lower(&self, plan: &mut Plan) -> Result<Finish<C>> {
        self.0.lower_persisted(plan)
    }
}

impl<L: Lazy + ?Sized> Lazy for &L {
    type Output = L::Output;

    const IS_VALUE: bool = L::IS_VALUE;

    fn declare(&self, plan: &mut Plan) {
        (**self).declare(plan);
    }

    fn lower(&self, plan: &mut Plan) -> Result<Finish<L::Output>> {
        (**self).lower(plan)
    }
}

impl<L: Lazy> Lazy for [L] {
    type Output = Vec<L::Output>;

    fn declare(&self, plan: &mut Plan) {
        self.iter().for_each(|lazy| lazy.declare(plan));
    }

    fn lower(&self, plan: &mut Plan) -> Result<Finish<Self::Output>> {
        let each = self.iter().map(|lazy| lazy.lower(plan)).collect::<Result<Vec<_>>>()?;
        Ok(Arc::new(move |results| each.iter().map(|finish| finish(results)).collect()))
    }
}

impl<L: Lazy> Lazy for Vec<L> {
    type Output = Vec<L::Output>;

    fn declare(&self, plan: &mut Plan) {
        self[..].declare(plan);
    }

    fn lower(&self, plan: &mut Plan) -> Result<Finish<Self::Output>> {
        self[..].lower(plan)
    }
}

macro_rules! lazy_tuples {
    ($(($($L:ident $at:tt),+))+) => {$(
        impl<$($L: Lazy),+> Lazy for ($($L,)+) {
            type Output = ($($L::Output,)+);

            fn declare(&self, plan: &mut Plan) {
                $(self.$at.declare(plan);)+
            }

            fn lower(&self, plan: &mut Plan) -> Result<Finish<Self::Output>> {
                let each = ($(self.$at.lower(plan)?,)+);
                Ok(Arc::new(move |results| Ok(($((each.$at)(results)?,)+))))
            }
        }
    )+};
}

lazy_tuples! {
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}
