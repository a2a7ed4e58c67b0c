//! Encodes rows as Parquet. A task makes a small file of each row group, whose columns are then
//! appended to the real one as they are.

use std::io::BufWriter;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Schema, SchemaRef, TimeUnit};
use bytes::Bytes;
use parquet::arrow::ArrowWriter;
use parquet::basic::ZstdLevel;
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::ParquetMetaDataReader;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use tidemill_runtime::spill::Lease;

use super::{Appender, Draft};
use crate::exec::{Cx, Operator, Out, Sizes, Step, batch};
use crate::fault::Res;

const GROUP_ROWS_MAX: usize = 1 << 20;

/// How the pages of a Parquet file are compressed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Compression {
    /// Not at all.
    None,
    /// Quickly.
    #[default]
    Snappy,
    /// More tightly.
    Zstd,
}

pub struct Encode {
    schema: SchemaRef,
    compression: Compression,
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

impl Encode {
    pub fn new(schema: &Schema, compression: Compression) -> Self {
        Self {
            schema: batch::schema_of(
                schema.fields().iter().map(|field| (field.name(), portable(field.data_type()))),
            ),
            compression,
        }
    }

    /// The most that the row group in the making may take.
    pub fn group_bytes(sizes: Sizes) -> usize {
        (sizes.work / 12).clamp(256 << 10, 64 << 20)
    }

    pub fn writer<W: std::io::Write + Send>(
        &self,
        to: W,
        sizes: Option<Sizes>,
    ) -> Res<ArrowWriter<W>> {
        let compression = match self.compression {
            Compression::None => parquet::basic::Compression::UNCOMPRESSED,
            Compression::Snappy => parquet::basic::Compression::SNAPPY,
            Compression::Zstd => parquet::basic::Compression::ZSTD(ZstdLevel::default()),
        };
        let page = sizes.map_or(0, Self::group_bytes) / self.schema.fields().len().max(1) / 4;
        let properties = WriterProperties::builder()
            .set_compression(compression)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true)
            .set_max_row_group_row_count(Some(GROUP_ROWS_MAX))
            .set_data_page_size_limit(page.clamp(4 << 10, 1 << 20))
            .set_dictionary_page_size_limit(page.clamp(4 << 10, 256 << 10));
        Ok(ArrowWriter::try_new(to, self.schema.clone(), Some(properties.build()))?)
    }

    /// Gives a batch to a writer, and says whether its row group is full.
    pub fn write<W: std::io::Write + Send>(
        &self,
        writer: &mut ArrowWriter<W>,
        batch: &RecordBatch,
        cx: Cx<'_>,
        lease: &mut Lease,
    ) -> Res<bool> {
        writer.write(&batch::make(&self.schema, batch.columns().to_vec(), batch.num_rows())?)?;
        cx.cover(lease, writer.memory_size() + 2 * writer.in_progress_size())?;
        Ok(writer.in_progress_size() > Self::group_bytes(cx.sizes)
            || !writer.flushed_row_groups().is_empty())
    }

    pub(super) fn file(&self, draft: Draft) -> Res<impl Appender + use<>> {
        Ok(self
            .writer(BufWriter::with_capacity(256 << 10, draft), None)?
            .into_serialized_writer()?
            .0)
    }
}

impl Appender for SerializedFileWriter<BufWriter<Draft>> {
    fn append(&mut self, encoded: Bytes) -> Res {
        for group in ParquetMetaDataReader::new().parse_and_finish(&encoded)?.row_groups() {
            let mut own = self.next_row_group()?;
            for column in group.columns() {
                let closed = ColumnCloseResult {
                    bytes_written: column.compressed_size() as u64,
                    rows_written: group.num_rows() as u64,
                    metadata: column.clone(),
                    bloom_filter: None,
                    column_index: None,
                    offset_index: None,
                };
                own.append_column(&encoded, closed)?;
            }
            own.close()?;
        }
        Ok(())
    }

    fn close(self: Box<Self>) -> Res<Draft> {
        Ok((*self).into_inner()?.into_inner().map_err(|error| error.into_error())?)
    }
}

struct Encoding<'a>(&'a Encode, Cx<'a>, Option<ArrowWriter<Vec<u8>>>, Lease);

impl Step for Encode {
    fn name(&self) -> &str {
        "to_parquet"
    }

    fn memory(&self, sizes: Sizes) -> usize {
        4 * Self::group_bytes(sizes)
    }

    fn start<'a>(&'a self, cx: Cx<'a>) -> Res<Box<dyn Operator + 'a>> {
        Ok(Box::new(Encoding(self, cx, None, cx.lease("row group", 0)?)))
    }
}

impl Operator for Encoding<'_> {
    fn push(&mut self, batch: RecordBatch, out: Out<'_>) -> Res {
        let (encode, cx) = (self.0, self.1);
        batch::each_slice(batch, 2 * cx.sizes.batch(), &mut |slice, _| {
            let writer =
                self.2.take().map_or_else(|| encode.writer(Vec::new(), Some(cx.sizes)), Ok)?;
            if encode.write(self.2.insert(writer), &slice, cx, &mut self.3)? {
                self.finish(out)
            } else {
                Ok(())
            }
        })
    }

    fn finish(&mut self, _: Out<'_>) -> Res {
        self.2.take().map_or(Ok(()), |writer| self.1.send(&writer.into_inner()?))
    }
}
