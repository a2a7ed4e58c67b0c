//! Computes an array into memory. Its tasks write straight into the result, which is leased first.

use std::any::Any;
use std::sync::Arc;

use ndarray::{ArrayD, IxDyn};
use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::{Bytes, ChunkRef, Content, Pinned, Value};
use tidemill_runtime::{
    Error, ErrorKind, Finish, Kernel, Lazy, Local, Plan, Portable, Result, Stage, Task,
};

use super::canvas::Canvas;
use super::{Consumer, Drain, Prepared, Sink};
use crate::copy::{Strided, each_run};
use crate::expr::{Form, Stored};
use crate::layout::Layout;
use crate::node::Op;
use crate::number::for_dtype;
use crate::region::{Dims, Span, lens};
use crate::{Array, DType, Grid, Values};

#[derive(Clone, Serialize, Deserialize)]
struct Collect {
    shape: Dims,
    dtype: DType,
    /// The result is in this process's memory.
    _here: Local<()>,
}

/// Names the stage that allocates the result.
struct Collector(Arc<Collect>);

impl Collect {
    fn bytes(&self) -> u64 {
        (self.shape.iter().product::<usize>() * self.dtype.size()) as u64
    }

    fn values(
        &self,
        canvas: Result<Box<dyn Any + Send + Sync>, &(dyn Any + Send + Sync)>,
    ) -> Values {
        fn elements<T: bytemuck::Pod>(
            canvas: Result<Box<dyn Any + Send + Sync>, &(dyn Any + Send + Sync)>,
        ) -> Vec<T> {
            match canvas {
                Ok(owned) => {
                    owned.downcast::<Canvas<T>>().expect("a canvas of its type").into_vec()
                }
                Err(shared) => {
                    shared.downcast_ref::<Canvas<T>>().expect("a canvas of its type").to_vec()
                }
            }
        }
        fn shaped<T: crate::Element>(shape: &[usize], elements: Vec<T>) -> Values {
            ArrayD::from_shape_vec(IxDyn(shape), elements)
                .expect("it was allocated by its shape")
                .into()
        }
        for_dtype!(self.dtype, T;
            bool => shaped(&self.shape, elements::<T>(canvas).into_iter().map(|flag| flag.0 != 0).collect()),
            integer | float | complex => shaped(&self.shape, elements::<T>(canvas)),
        )
    }
}

impl Kernel for Collect {
    async fn run(&self, task: &mut Task) -> Result<()> {
        let lease = task.lease("result", self.bytes())?;
        let len = self.shape.iter().product();
        let canvas = for_dtype!(self.dtype, T; any => Canvas::<T>::new(len).map(|canvas| Box::new(canvas) as _));
        let refused = || {
            Error::new(ErrorKind::Memory, format_args!("cannot allocate {}", Bytes(self.bytes())))
        };
        task.emit(
            0,
            Content::Value(Value { value: canvas.ok_or_else(refused)?, encoder: None, lease }),
        );
        Ok(())
    }
}

impl Collector {
    fn allocation(&self, plan: &mut Plan) -> Result<tidemill_runtime::Port> {
        super::prelude(plan, &self.0, |plan| {
            let stage = Stage::new("allocate the result", 1, (*self.0).clone()).here();
            Ok(plan.add(stage.memory(self.0.bytes()))?.into())
        })
    }
}

impl Consumer for Collector {
    fn name(&self) -> String {
        "collect".into()
    }

    fn stays_here(&self, plan: &Plan) -> bool {
        plan.is_remote()
    }

    fn prepare(&self, plan: &mut Plan, _: &Array, _: &Grid, _: usize) -> Result<Prepared> {
        let prelude = Some(self.allocation(plan)?);
        Ok(Prepared {
            sink: Portable::new((*self.0).clone()),
            prelude,
            memory: 0,
            replayable: false,
        })
    }

    fn complete(&self, plan: &mut Plan, sent: Stored) -> Result<Stored> {
        // Nothing is sent there, but a port that is kept has all of its tasks run.
        plan.keep(sent.port);
        Ok(Stored::new(self.allocation(plan)?, Grid(Vec::new())))
    }
}

impl Sink for Collect {
    fn open<'a>(
        &'a self,
        task: &'a Task,
        _: &'a [Span],
        canvas: Option<&ChunkRef>,
    ) -> Result<Box<dyn Drain + 'a>> {
        Ok(Box::new((self, task.pin(canvas.expect("it has a prelude"))?)))
    }
}

impl Drain for (&Collect, Pinned) {
    fn take(&mut self, tile: &[Span], elements: &[u8]) -> Result<()> {
        let (size, canvas) =
            (self.0.dtype.size(), self.1.value().expect("a canvas stays in memory"));
        let to = Strided::dense(&self.0.shape, size).part(tile.iter().copied());
        let write: &dyn Fn(usize, &[u8]) = &*for_dtype!(self.0.dtype, T; any => {
            let canvas = canvas.downcast_ref::<Canvas<T>>().expect("a canvas of its type");
            Box::new(|offset, run: &[u8]| {
                canvas.with_bytes(offset, run.len(), |at, part| part.copy_from_slice(&run[at..at + part.len()]));
            }) as Box<dyn Fn(usize, &[u8])>
        });
        each_run(&lens(tile), size, &to, |run, offset| {
            write(offset, &elements[run]);
            Ok(())
        })
    }
}

impl Array {
    fn collect(&self) -> Collect {
        Collect { shape: self.shape().into(), dtype: self.dtype(), _here: Local(()) }
    }

    /// The array that stands for collecting this one, the same for each time that a plan asks.
    fn collector(&self, plan: &mut Plan) -> Self {
        let make = |_: &mut Plan| {
            let op = Op::Consume(Arc::new(Collector(Arc::new(self.collect()))));
            Ok(Self::new(&[], self.dtype(), Layout::free(0), op, vec![self.clone()]))
        };
        super::derived(plan, self, "collector", make).expect("making it cannot fail")
    }
}

impl Lazy for Array {
    type Output = Values;

    fn declare(&self, plan: &mut Plan) {
        let collector = self.collector(plan);
        super::declare(plan, &collector);
    }

    fn lower(&self, plan: &mut Plan) -> Result<Finish<Values>> {
        if self.nbytes() > plan.capacity_here() {
            let message = format_args!(
                "the result needs {} of memory but the limit leaves {}; \
                 reduce it, write it to a file, persist it, or raise the limit",
                Bytes(self.nbytes()),
                Bytes(plan.capacity_here())
            );
            return Err(Error::new(ErrorKind::Memory, message));
        }
        let collector = self.collector(plan);
        let Form::Stored(canvas) = &super::lower(plan, &collector)?.expr.form.clone() else {
            unreachable!("a consumer is lowered to a stage")
        };
        let (output, collect) = (plan.keep(canvas.port), self.collect());
        Ok(Arc::new(move |results| {
            Ok(match results.take(output).into_chunks().remove(0).into_content() {
                Ok(Content::Value(value)) => {
                    results.hand_over(value.lease);
                    collect.values(Ok(value.value))
                }
                Ok(Content::Bytes(_)) => unreachable!("a canvas is a value"),
                Err(shared) => {
                    results.hand_over(results.lease(collect.bytes())?);
                    collect.values(Err(results.pin(&shared)?.value().expect("in memory")))
                }
            })
        }))
    }
}
