//! Tables that are not in files: the program's own batches, and a frame that has been persisted.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use arrow::datatypes::SchemaRef;
use serde::{Deserialize, Serialize};
use tidemill_runtime::Portable;

use super::prune::{Bounds, prune};
use super::{Request, Scan};
use crate::exec::store::{self, Decoder, Layout, Stored};
use crate::exec::{Cx, Input, Out, Sizes, Source, batch};
use crate::fault::Res;
use crate::plan::Guess;
use crate::travel::Via;

/// Each batch is a partition.
#[derive(Serialize, Deserialize)]
pub struct Batches {
    schema: SchemaRef,
    batches: Vec<(Via<RecordBatch>, u64)>,
}

impl Batches {
    pub fn new(schema: SchemaRef, batches: Vec<RecordBatch>) -> Self {
        let weighed = |own: RecordBatch| {
            let bytes = batch::bytes(&own) as u64;
            (Via(own), bytes)
        };
        Self { schema, batches: batches.into_iter().map(weighed).collect() }
    }
}

impl Scan for Batches {
    fn name(&self) -> &'static str {
        "batches"
    }

    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn partitions(&self) -> usize {
        self.batches.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        self.batches[partition].1
    }

    fn guess(&self) -> Guess {
        Guess::of(
            &self.schema,
            self.batches.iter().map(|(batch, _)| batch.0.num_rows() as f64).sum(),
        )
    }

    fn source(self: Arc<Self>, request: &Request<'_>) -> Res<Portable<dyn Source>> {
        Ok(Portable::new(ReadBatches(
            Arc::new(self.schema.project(request.columns)?),
            request.columns.into(),
            self,
        )))
    }
}

#[derive(Serialize, Deserialize)]
struct ReadBatches(SchemaRef, Vec<usize>, Arc<Batches>);

impl Source for ReadBatches {
    fn name(&self) -> String {
        "batches".into()
    }

    fn partitions(&self) -> usize {
        self.2.batches.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        self.2.batches[partition].1
    }

    fn memory(&self, _: Sizes) -> usize {
        0
    }

    fn read(&self, cx: Cx<'_>, partition: usize, out: Out<'_>) -> Res {
        let (Via(whole), bytes) = &self.2.batches[partition];
        let rows = cx.sizes.rows(*bytes as usize / whole.num_rows().max(1));
        batch::slices(whole.project(&self.1)?, rows).try_for_each(|slice| {
            out(batch::make(&self.0, slice.columns().to_vec(), slice.num_rows())?)
        })
    }
}

pub struct Persisted {
    pub stored: Stored,
    /// A column, with its least and its greatest value in each partition.
    pub divisions: Option<(usize, [ArrayRef; 2])>,
}

impl Scan for Persisted {
    fn name(&self) -> &'static str {
        "persisted"
    }

    fn schema(&self) -> SchemaRef {
        self.stored.layout.schema.clone()
    }

    fn partitions(&self) -> usize {
        self.stored.layout.partitions.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        self.stored.layout.weight(partition)
    }

    fn guess(&self) -> Guess {
        Guess::of(&self.schema(), self.stored.rows() as f64)
    }

    fn inputs(&self) -> Vec<Input> {
        self.stored.inputs.clone()
    }

    fn source(self: Arc<Self>, request: &Request<'_>) -> Res<Portable<dyn Source>> {
        let mut layout = self.stored.layout.clone();
        if let Some((index, [least, greatest])) = &self.divisions {
            let rows: ArrayRef = Arc::new(UInt64Array::from_iter_values(
                layout.partitions.iter().map(|own| store::rows(own)),
            ));
            let bounds = |column| {
                (column == *index).then(|| Bounds {
                    least: least.clone(),
                    greatest: greatest.clone(),
                    nulls: None,
                })
            };
            let partitions = Arc::make_mut(&mut layout.partitions).iter_mut().zip(prune(
                request.tests,
                &rows,
                bounds,
            ));
            partitions.filter(|(_, kept)| !kept).for_each(|(pieces, _)| pieces.clear());
        }
        Ok(Portable::new(ReadPersisted(layout, request.columns.into())))
    }
}

#[derive(Serialize, Deserialize)]
struct ReadPersisted(Layout, Vec<usize>);

impl Source for ReadPersisted {
    fn name(&self) -> String {
        "persisted".into()
    }

    fn partitions(&self) -> usize {
        self.0.partitions.len()
    }

    fn weight(&self, partition: usize) -> u64 {
        self.0.weight(partition)
    }

    fn memory(&self, sizes: Sizes) -> usize {
        self.0.memory(sizes)
    }

    fn read(&self, cx: Cx<'_>, partition: usize, out: Out<'_>) -> Res {
        let decoder = Decoder::new(&self.0.schema)?.only(&self.1)?;
        store::read_columns(cx, decoder, &self.0.partitions[partition])?
            .try_for_each(|batch| out(batch?))
    }
}
