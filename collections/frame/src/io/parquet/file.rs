//! One Parquet file: its columns, and what its footer says of some row groups.

use std::path::Path;
use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef, TimeUnit};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::{ColumnOrder, Type};
use parquet::file::metadata::{
    ColumnChunkMetaData, ParquetMetaData, ParquetMetaDataOptions, ParquetMetaDataReader,
    ParquetStatisticsPolicy, RowGroupMetaData,
};
use parquet::file::reader::ChunkReader;
use parquet::schema::types::{SchemaDescPtr, TypePtr};
use serde::{Deserialize, Serialize};
use tidemill_runtime::InputFile;

use super::footer::{self, Frame, Group};
use super::large;
use super::pages::Pages;
use super::values::Kind;
use crate::exec::Sizes;
use crate::fault::{Fault, Res};
use crate::io::plain_type;
use crate::travel::{Travel, serde_by_travel};

/// A smaller chunk is counted whole. Of a larger one only its pages can tell: some writers put all of it
/// in one.
const MEASURED_BYTES_MIN: usize = 2 << 20;

/// What most files of a table have in common.
pub struct Shape {
    /// What it was made from, and the same without what a reader of row groups can do without.
    whole_frame: Frame,
    frame: Frame,
    pub parquet: SchemaDescPtr,
    pub arrow: SchemaRef,
    pub orders: Option<Vec<ColumnOrder>>,
    /// Where the leaves of each column start, and the last one's end.
    leaves: Vec<usize>,
}

impl Travel for Shape {
    type Form = Frame;

    fn pack(&self) -> Res<Frame> {
        Ok(self.whole_frame.clone())
    }

    fn unpack(frame: Frame) -> Res<Self> {
        Self::new(frame)
    }
}

serde_by_travel!(Shape);

impl Shape {
    fn new(frame: Frame) -> Res<Self> {
        let metadata =
            Arc::new(ParquetMetaDataReader::decode_metadata(&frame.around(0, 0).concat())?);
        let found = ArrowReaderMetadata::try_new(metadata.clone(), ArrowReaderOptions::new())?;
        let parquet = metadata.file_metadata().schema_descr_ptr();
        let field = |(field, root): (&FieldRef, &TypePtr)| {
            let of =
                match (field.data_type(), root.is_primitive().then(|| root.get_physical_type())) {
                    // Nanoseconds would overflow for the dates that Spark writes as INT96.
                    (DataType::Timestamp(_, zone), Some(Type::INT96)) => {
                        DataType::Timestamp(TimeUnit::Microsecond, zone.clone())
                    }
                    (of, Some(Type::BYTE_ARRAY)) => plain_type(of),
                    (of, _) => of.clone(),
                };
            (**field).clone().with_data_type(of)
        };
        let fields = found.schema().fields();
        let wished = fields.iter().zip(parquet.root_schema().get_fields()).map(field);
        let wished = Arc::new(Schema::new(Vec::from_iter(wished)));
        let options = ArrowReaderOptions::new().with_schema(wished.clone());
        let arrow = ArrowReaderMetadata::try_new(metadata.clone(), options)
            .map_or_else(|_| Arc::new(Schema::new(fields.clone())), |_| wished);
        // A group without leaves makes no column.
        let roots = Vec::from_iter(
            (0..parquet.num_columns()).map(|leaf| parquet.get_column_root_idx(leaf)),
        );
        let mut leaves =
            Vec::from_iter((0..roots.len()).filter(|&at| at == 0 || roots[at] != roots[at - 1]));
        leaves.push(roots.len());
        if leaves.len() != arrow.fields().len() + 1 {
            crate::fault::refuse!("its schema has a column that holds nothing");
        }
        let orders = metadata.file_metadata().column_orders().cloned();
        Ok(Self { frame: frame.clone().bare(), whole_frame: frame, parquet, arrow, orders, leaves })
    }

    pub fn leaves(&self, place: usize) -> std::ops::Range<usize> {
        self.leaves[place]..self.leaves[place + 1]
    }

    /// The chunks of a row group that hold one of the file's columns.
    pub fn chunks<'a>(
        &self,
        group: &'a RowGroupMetaData,
        place: usize,
    ) -> &'a [ColumnChunkMetaData] {
        &group.columns()[self.leaves(place)]
    }

    /// About the size of a column's value, once it is decoded.
    pub fn width(&self, group: &RowGroupMetaData, place: usize) -> usize {
        let bytes = |chunk: &ColumnChunkMetaData| {
            let (values, size) = (chunk.num_values() as f64, chunk.uncompressed_size() as f64);
            match chunk.column_type() {
                Type::BYTE_ARRAY => {
                    16.0 * values
                        + size.max(chunk.unencoded_byte_array_data_bytes().unwrap_or(0) as f64)
                }
                _ => size.max(8.0 * values),
            }
        };
        let all: f64 = self.chunks(group, place).iter().map(bytes).sum();
        (all / group.num_rows().max(1) as f64).min(u32::MAX.into()) as usize
    }

    pub fn needs(
        &self,
        pages: &Pages,
        group: &RowGroupMetaData,
        place: usize,
        sizes: Sizes,
    ) -> Needs {
        let bytes = |chunk: &ColumnChunkMetaData| {
            let size = chunk.uncompressed_size().clamp(0, 1 << 40) as usize;
            let most = Kind::of(chunk, self.arrow.field(place).data_type())
                .map_or(usize::MAX, |_| sizes.page());
            let measured = (size > MEASURED_BYTES_MIN).then(|| large::measure(pages, chunk, most));
            measured.flatten().unwrap_or(size) + (4 << 10)
        };
        Needs {
            pages: self.chunks(group, place).iter().map(bytes).sum(),
            width: self.width(group, place),
        }
    }
}

/// What reading a column takes.
pub struct Needs {
    pub pages: usize,
    pub width: usize,
}

impl Needs {
    /// For reading some columns side by side, in batches of `rows`.
    pub fn memory(all: &[Self], rows: usize) -> usize {
        let pages = || all.iter().map(|needs| needs.pages + 8 * rows);
        pages().sum::<usize>() + pages().max().unwrap_or(0).min(1 << 20)
    }

    pub fn width(all: &[Self]) -> usize {
        all.iter().map(|needs| needs.width).sum()
    }
}

#[derive(Serialize, Deserialize)]
pub struct File {
    pub input: InputFile,
    pub shape: Arc<Shape>,
    pub groups: Vec<Group>,
}

impl File {
    /// Its shape is the `previous` file's if they are alike.
    pub fn open(path: &Path, previous: Option<&Self>) -> Res<Self> {
        let (input, file) = InputFile::new(path)?;
        let load = || {
            let (frame, groups) = footer::read(file.clone())?;
            Ok((Shape::new(frame)?, groups))
        };
        let (own, groups) = load().map_err(|fault: Fault| fault.in_file(path))?;
        let is_same = |other: &Arc<Shape>| {
            (other.parquet.root_schema(), &other.arrow, &other.orders)
                == (own.parquet.root_schema(), &own.arrow, &own.orders)
        };
        let shared = previous.map(|file| file.shape.clone()).filter(is_same);
        Ok(Self { input, shape: shared.unwrap_or_else(|| Arc::new(own)), groups })
    }

    pub fn pages(&self) -> Res<Pages> {
        Ok(Pages(self.input.open()?))
    }

    /// What the footer says of some row groups, with the statistics of the columns at `studied`.
    pub fn describe(
        &self,
        pages: &Pages,
        groups: &[usize],
        studied: &[usize],
    ) -> Res<ParquetMetaData> {
        let rows =
            groups.iter().map(|&group| self.groups[group].rows as u64).fold(0, u64::saturating_add);
        let [mut bytes, end] = self.shape.frame.around(groups.len(), rows.min(i64::MAX as u64));
        for place in groups.iter().map(|&group| &self.groups[group].place) {
            bytes.extend_from_slice(
                &pages.get_bytes(place.start, (place.end - place.start) as usize)?,
            );
        }
        bytes.extend(end);
        let leaves = Vec::from_iter(studied.iter().flat_map(|&place| self.shape.leaves(place)));
        let options = ParquetMetaDataOptions::new()
            .with_schema(self.shape.parquet.clone())
            .with_encoding_stats_policy(ParquetStatisticsPolicy::SkipAll)
            .with_column_stats_policy(ParquetStatisticsPolicy::skip_except(&leaves));
        let metadata = ParquetMetaDataReader::decode_metadata_with_options(&bytes, Some(&options))?;
        let is_placed = |chunk: &ColumnChunkMetaData| {
            let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset());
            start >= 0 && chunk.compressed_size() >= 0
        };
        if !metadata.row_groups().iter().flat_map(RowGroupMetaData::columns).all(is_placed) {
            crate::fault::refuse!("its Parquet footer is damaged");
        }
        Ok(metadata)
    }
}
