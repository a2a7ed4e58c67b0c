//! Frames from and to Rust values, by serde: slices, bags and delayed values.

use std::marker::PhantomData;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{FieldRef, Schema, SchemaRef};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_arrow::schema::{SchemaLike, TracingOptions};
use tidemill_bag::Bag;
use tidemill_delayed::{Delayed, Origin};
use tidemill_runtime::{
    Data, Intake, Kernel, Local, Plan, Port, Portable, Result, Stage, Task, Wiring,
};

use crate::DataFrame;
use crate::api::table::rows_of;
use crate::exec::store::{self, Writer};
use crate::exec::{BATCH_ROWS, Computed, Pour, Sizes, Source, batch};
use crate::fault::{Fault, Res, outward};
use crate::io::{Request, Scan, plain_schema};
use crate::plan::Guess;

/// A frame's own partitions are known only once it has run, so a bag of it has this many.
const BAG_PARTITIONS: u32 = 32;
/// About how much larger rows are as Rust values than as columns.
const SWELLING: u64 = 4;

/// The columns of a struct.
#[derive(Clone, Serialize, Deserialize)]
struct Fields(Vec<FieldRef>, SchemaRef);

impl Fields {
    fn of<T: DeserializeOwned>() -> Res<Self> {
        let options = TracingOptions::new()
            .allow_null_fields(true)
            .enums_without_data_as_strings(true)
            .map_as_struct(false);
        let fields = Vec::from_type::<T>(options).map_err(|error| {
            Fault::from(error).context(format_args!(
                "{} is not a struct whose fields make columns",
                tidemill_runtime::short_type_name::<T>()
            ))
        })?;
        Ok(Self(fields.clone(), plain_schema(&Schema::new(fields))?))
    }

    fn batch<T: Serialize>(&self, rows: &[T]) -> Res<RecordBatch> {
        batch::make(&self.1, serde_arrow::to_arrow(&self.0, rows)?, rows.len())
    }
}

struct FromBag<T>(Bag<T>, Fields);

#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
struct Encode<T>((Fields, Sizes), PhantomData<fn() -> T>);

impl<T: Data> Kernel for Encode<T> {
    async fn run(&self, task: &mut Task) -> Result<()> {
        let (fields, sizes) = &self.0;
        let (_lease, mut writer) =
            (task.lease("rows", 2 * sizes.chunk() as u64)?, Writer::new(task, 0, *sizes));
        for chunk in task.input(0) {
            let (rows, _lease) = task.value::<Vec<T>>(chunk.clone())?;
            task.yield_now()?;
            rows.chunks(BATCH_ROWS).try_for_each(|rows| writer.write(fields.batch(rows)?))?;
        }
        Ok(writer.flush()?)
    }
}

/// The port of each bag that a plan has encoded, by the address of its table.
#[derive(Default)]
struct Encoded(Vec<(usize, Port)>);

impl<T: Data> Pour for FromBag<T> {
    fn declare(&self, plan: &mut Plan) {
        self.0.declare_batches(plan);
    }

    fn lower(&self, plan: &mut Plan) -> Result<Port> {
        let id = std::ptr::from_ref(self).addr();
        if let Some(&(_, port)) = plan.notes::<Encoded>().0.iter().find(|known| known.0 == id) {
            return Ok(port);
        }
        let (batches, sizes) = (self.0.lower_batches(plan)?, Sizes::of(plan));
        let stage = Stage::new(
            "to_frame",
            self.0.partitions() as u32,
            Encode::<T>((self.1.clone(), sizes), PhantomData),
        );
        let port = plan
            .add(
                stage
                    .input(batches, Wiring::SAME)
                    .intake(Intake::InTurn)
                    .memory(2 * Writer::memory(sizes) as u64),
            )?
            .into();
        plan.notes::<Encoded>().0.push((id, port));
        Ok(port)
    }
}

impl<T: Data> Scan for FromBag<T> {
    fn name(&self) -> &'static str {
        "bag"
    }

    fn schema(&self) -> SchemaRef {
        self.1.1.clone()
    }

    fn partitions(&self) -> usize {
        self.0.partitions()
    }

    fn weight(&self, _: usize) -> u64 {
        1 << 20
    }

    fn guess(&self) -> Guess {
        Guess::of(&self.1.1, (self.partitions() * BATCH_ROWS) as f64)
    }

    fn source(self: Arc<Self>, _: &Request<'_>) -> Res<Portable<dyn Source>> {
        unreachable!("a bag is poured")
    }

    fn pour(&self) -> Option<&dyn Pour> {
        Some(self)
    }
}

struct ToBag<T>(DataFrame, PhantomData<fn() -> T>);

#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
struct Decode<T>(Local<Computed>, PhantomData<fn() -> T>);

impl<T: Data> Kernel for Decode<T> {
    async fn run(&self, task: &mut Task) -> Result<()> {
        let layout = self.0.layout();
        let (count, at) = (layout.pieces().count(), task.index() as usize);
        let border = |at: usize| count * at / BAG_PARTITIONS as usize;
        for piece in layout.pieces().take(border(at + 1)).skip(border(at)) {
            let pinned = task.pin(&task.input(0)[piece.chunks.start])?;
            for batch in piece
                .decode(&layout.schema, store::share(pinned))?
                .into_iter()
                .flat_map(|batch| batch::slices(batch, BATCH_ROWS))
            {
                task.yield_now()?;
                // Room is asked for first, since a value that exists is never refused.
                drop(task.lease("rows", SWELLING * batch::bytes(&batch) as u64)?);
                task.emit_value(0, rows_of::<T>(&batch)?);
            }
        }
        Ok(())
    }
}

impl<T: Data> Origin for ToBag<T> {
    fn name(&self) -> String {
        "to_bag".into()
    }

    fn declare(&self, plan: &mut Plan) {
        self.0.declare_rows(plan);
    }

    fn lower(&self, plan: &mut Plan) -> Result<Port> {
        let (computed, bytes) =
            (self.0.lower_rows(plan)?, (1 + SWELLING) * Sizes::of(plan).chunk() as u64);
        let stage =
            Stage::new("to_bag", BAG_PARTITIONS, Decode::<T>(Local(computed.clone()), PhantomData));
        Ok(plan
            .add(
                stage
                    .input(computed.port, Wiring::All)
                    .intake(Intake::Handles)
                    .memory(bytes)
                    .here(),
            )?
            .into())
    }
}

impl DataFrame {
    /// A row for each struct, and a column for each of its fields.
    ///
    /// # Errors
    /// If the fields have no fixed types.
    pub fn from_rows<T: Serialize + DeserializeOwned>(rows: &[T]) -> Result<Self> {
        let fields = Fields::of::<T>()?;
        let parts = rows.chunks(16 * BATCH_ROWS).chain(rows.is_empty().then_some(rows));
        Self::from_batches(outward(|| {
            parts.map(|rows| fields.batch(rows)).collect::<Res<Vec<_>>>()
        })?)
    }

    /// Like [`from_rows`](Self::from_rows), with a partition for each of a bag's.
    ///
    /// # Errors
    /// As for that.
    pub fn from_bag<T: Data>(bag: &Bag<T>) -> Result<Self> {
        outward(|| Self::scan(FromBag(bag.clone(), Fields::of::<T>()?)))
    }

    /// Like [`from_rows`](Self::from_rows), with a partition for each delayed value.
    ///
    /// # Errors
    /// As for that.
    pub fn from_delayed<T: Data>(
        partitions: impl IntoIterator<Item = Delayed<Vec<T>>>,
    ) -> Result<Self> {
        Self::from_bag(&Bag::from_delayed(partitions))
    }

    /// The rows in order, as for [`Table::rows`](crate::Table::rows).
    pub fn to_bag<T: Data>(&self) -> Bag<T> {
        Bag::from_batches(ToBag::<T>(self.clone(), PhantomData), BAG_PARTITIONS)
    }
}
