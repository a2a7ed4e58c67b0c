//! Encodes rows as Parquet row groups, for an [`Assembly`] to make a file of.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Schema, SchemaRef, TimeUnit};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::ZstdLevel;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesPtr};
use parquet::file::writer::{SerializedRowGroupWriter, TrackedWrite};
use parquet::schema::types::SchemaDescPtr;
use serde::{Deserialize, Serialize};
use tidemill_runtime::spill::{Buffer, Content, Lease};

use super::assembly::{self, Assembly};
use crate::exec::pile::Pile;
use crate::exec::{Cx, Operator, Out, Sizes, Step, batch};
use crate::fault::Res;
use crate::travel::{Travel, serde_by_travel};

const GROUP_ROWS_MAX: usize = 1 << 20;
/// What a column's writer takes before it has any values, and what its footer entry does.
const WRITER_BYTES: usize = 192 << 10;
const ENTRY_BYTES: usize = 2 << 10;

/// How the pages of a Parquet file are compressed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Compression {
    /// Not at all.
    None,
    /// Quickly.
    #[default]
    Snappy,
    /// More tightly.
    Zstd,
}

/// A type that other readers understand. Parquet has no unit of a whole second.
fn portable(of: &DataType) -> DataType {
    match of {
        DataType::Timestamp(TimeUnit::Second, zone) => {
            DataType::Timestamp(TimeUnit::Millisecond, zone.clone())
        }
        DataType::Time32(TimeUnit::Second) => DataType::Time32(TimeUnit::Millisecond),
        DataType::Date64 => DataType::Date32,
        DataType::Utf8View => DataType::Utf8,
        DataType::BinaryView => DataType::Binary,
        other => other.clone(),
    }
}

/// Some columns that are encoded side by side.
struct Set {
    columns: Range<usize>,
    schema: SchemaDescPtr,
    factory: ArrowRowGroupWriterFactory,
}

pub struct Encode {
    schema: SchemaRef,
    properties: WriterPropertiesPtr,
    /// Several if the writers of all the columns would take too much.
    sets: Vec<Set>,
    whole: SchemaDescPtr,
    /// A file of these columns and no rows.
    empty: Vec<u8>,
    compression: Compression,
    sizes: Sizes,
}

impl Travel for Encode {
    type Form = (SchemaRef, Compression, Sizes);

    fn pack(&self) -> Res<Self::Form> {
        Ok((self.schema.clone(), self.compression, self.sizes))
    }

    fn unpack((schema, compression, sizes): Self::Form) -> Res<Self> {
        Self::new(&schema, compression, sizes)
    }
}

serde_by_travel!(Encode);

/// The most that the row group in the making may take, once it is encoded.
fn group_bytes(sizes: Sizes) -> usize {
    (sizes.work / 12).clamp(256 << 10, 64 << 20)
}

impl Encode {
    pub fn new(schema: &Schema, compression: Compression, sizes: Sizes) -> Res<Self> {
        let schema = batch::schema_of(
            schema.fields().iter().map(|field| (field.name(), portable(field.data_type()))),
        );
        let (codec, codec_bytes) = match compression {
            Compression::None => (parquet::basic::Compression::UNCOMPRESSED, 0),
            Compression::Snappy => (parquet::basic::Compression::SNAPPY, 0),
            Compression::Zstd => {
                (parquet::basic::Compression::ZSTD(ZstdLevel::default()), 512 << 10)
            }
        };
        let width = schema.fields().len();
        let most = (group_bytes(sizes) / (WRITER_BYTES + codec_bytes)).max(8);
        let step = if width <= most { most } else { 8 };
        let page = group_bytes(sizes) / width.clamp(1, step) / 4;
        let properties = WriterProperties::builder()
            .set_compression(codec)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true)
            .set_data_page_size_limit(page.clamp(4 << 10, 1 << 20))
            .set_dictionary_page_size_limit(page.clamp(4 << 10, 256 << 10))
            .build();
        let writer = |schema| {
            ArrowWriter::try_new(Vec::new(), schema, Some(properties.clone()))?
                .into_serialized_writer()
        };
        let set = |start: usize| {
            let columns = start..width.min(start + step);
            let (file, factory) =
                writer(Arc::new(schema.project(&Vec::from_iter(columns.clone()))?))?;
            Ok(Set { columns, schema: Arc::new(file.schema_descr().clone()), factory })
        };
        let (sets, file) =
            ((0..width).step_by(step).map(set).collect::<Res<_>>()?, writer(schema.clone())?.0);
        let whole = Arc::new(file.schema_descr().clone());
        Ok(Self {
            schema,
            sets,
            whole,
            empty: file.into_inner()?,
            properties: Arc::new(properties),
            compression,
            sizes,
        })
    }

    /// Starts a file. A long footer waits in a nameless file in `dir`.
    pub fn file<W: std::io::Write>(&self, to: W, dir: &Path) -> Res<Assembly<W>> {
        Assembly::new(to, &self.empty, self.whole.clone(), dir)
    }

    pub fn group<'a>(&'a self, cx: Cx<'a>) -> Res<Group<'a>> {
        let (pile, lease) = (Pile::new(self.schema.clone()), cx.lease("row group", 0)?);
        Ok(Group { encode: self, cx, writers: Vec::new(), pile, rows: 0, lease })
    }
}

/// The row group in the making. Its rows are encoded as they come, or piled up if there are several sets.
pub struct Group<'a> {
    encode: &'a Encode,
    cx: Cx<'a>,
    writers: Vec<ArrowColumnWriter>,
    pile: Pile,
    rows: usize,
    lease: Lease,
}

/// Takes the pieces of row groups, which are for [`Assembly::add`].
pub type Pieces<'a> = &'a mut dyn FnMut(Buffer) -> Res;

impl Group<'_> {
    /// Encodes some rows of a set's columns, and returns the size that its chunks have by now.
    fn encode(&mut self, set: &Set, columns: &[ArrayRef], beside: usize) -> Res<usize> {
        if self.writers.is_empty() {
            self.writers = set.factory.create_column_writers(0)?;
        }
        let mut writers = self.writers.iter_mut();
        for (field, column) in self.encode.schema.fields()[set.columns.clone()].iter().zip(columns)
        {
            for (leaf, writer) in compute_leaves(field, column)?.iter().zip(&mut writers) {
                writer.write(leaf)?;
            }
        }
        let held: usize =
            self.writers.iter().map(|writer| writer.memory_size() + WRITER_BYTES / 4).sum();
        self.cx.cover(&mut self.lease, beside + held)?;
        Ok(self.writers.iter().map(ArrowColumnWriter::get_estimated_total_bytes).sum())
    }

    /// Sends a set's chunks, which come after so many bytes of the group, and describes them.
    fn close(
        &mut self,
        set: &Set,
        before: &mut u64,
        pieces: Pieces<'_>,
    ) -> Res<Vec<ColumnChunkMetaData>> {
        let chunks =
            self.writers.drain(..).map(ArrowColumnWriter::close).collect::<Result<Vec<_>, _>>()?;
        let len =
            chunks.iter().map(|chunk| chunk.close().metadata.compressed_size() as usize).sum();
        let mut piece = assembly::piece(self.cx.task, assembly::PAGES, len)?;
        let mut sink = TrackedWrite::new(&mut piece[1..]);
        let mut group = SerializedRowGroupWriter::new(
            set.schema.clone(),
            self.encode.properties.clone(),
            &mut sink,
            0,
            None,
        );
        chunks.into_iter().try_for_each(|chunk| chunk.append_to_row_group(&mut group))?;
        let described = group.close()?;
        sink.into_inner()?;
        pieces(piece)?;
        let start = std::mem::replace(before, *before + len as u64);
        described.columns().iter().map(|chunk| assembly::moved(chunk.clone(), start)).collect()
    }

    pub fn push(&mut self, batch: RecordBatch, pieces: Pieces<'_>) -> Res {
        let (encode, most) = (self.encode, group_bytes(self.cx.sizes));
        batch::each_slice(
            batch,
            if encode.sets.len() > 1 { most } else { most / 4 },
            &mut |slice, bytes| {
                let slice =
                    batch::make(&encode.schema, slice.columns().to_vec(), slice.num_rows())?;
                self.rows += slice.num_rows();
                let is_full = if let [set] = &encode.sets[..] {
                    self.encode(set, slice.columns(), 0)? > most
                } else {
                    self.pile.push(&slice, bytes);
                    self.cx.cover(&mut self.lease, self.pile.bytes())?;
                    self.pile.bytes() > 3 * most
                };
                if is_full || self.rows >= GROUP_ROWS_MAX { self.flush(pieces) } else { Ok(()) }
            },
        )
    }

    pub fn flush(&mut self, pieces: Pieces<'_>) -> Res {
        let (encode, rows @ 1..) = (self.encode, std::mem::take(&mut self.rows)) else {
            return Ok(());
        };
        let _entries = self.cx.lease("Parquet footer", ENTRY_BYTES * encode.whole.num_columns())?;
        let (beside, mut len, mut chunks) = (self.pile.bytes(), 0, Vec::new());
        let mut piled = self.pile.take_arrays();
        for set in &encode.sets {
            self.cx.task.yield_now()?;
            let own = Vec::from_iter(piled[set.columns.clone()].iter_mut().map(std::mem::take));
            for at in 0..own[0].len() {
                self.encode(
                    set,
                    &Vec::from_iter(own.iter().map(|arrays| arrays[at].clone())),
                    beside,
                )?;
            }
            chunks.extend(self.close(set, &mut len, pieces)?);
        }
        let footer = assembly::describe(&encode.whole, chunks, rows as i64)?;
        let mut piece = assembly::piece(self.cx.task, assembly::FOOTER, footer.len())?;
        piece[1..].copy_from_slice(&footer);
        pieces(piece)
    }
}

impl Step for Encode {
    fn name(&self) -> &str {
        "to_parquet"
    }

    fn memory(&self, sizes: Sizes) -> usize {
        4 * group_bytes(sizes) + ENTRY_BYTES * self.whole.num_columns()
    }

    fn start<'a>(&'a self, cx: Cx<'a>) -> Res<Box<dyn Operator + 'a>> {
        Ok(Box::new(self.group(cx)?))
    }
}

fn send(cx: Cx<'_>) -> impl FnMut(Buffer) -> Res {
    move |piece| {
        cx.task.emit(cx.data_port(), Content::Bytes(piece));
        Ok(())
    }
}

impl Operator for Group<'_> {
    fn push(&mut self, batch: RecordBatch, _: Out<'_>) -> Res {
        self.push(batch, &mut send(self.cx))
    }

    fn finish(&mut self, _: Out<'_>) -> Res {
        self.flush(&mut send(self.cx))
    }
}
