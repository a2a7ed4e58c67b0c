//! Makes a Parquet file of row groups that were encoded elsewhere. Its footer is never held whole.

use std::io::{Cursor, Seek, Write};
use std::path::Path;

use parquet::errors::ParquetError;
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, ParquetMetaData, ParquetMetaDataOptions,
    ParquetMetaDataReader, ParquetMetaDataWriter, RowGroupMetaData,
};
use parquet::schema::types::SchemaDescPtr;
use tempfile::SpooledTempFile;
use tidemill_runtime::Task;
use tidemill_runtime::spill::Buffer;

use crate::fault::{Res, refuse};
use crate::io::parquet::footer::{self, Frame, MAGIC};

// The first byte of a piece. A row group is some pieces of pages, and then a footer of it alone.
pub const PAGES: u8 = 0;
pub const FOOTER: u8 = 1;
const HELD_FOOTER_BYTES_MAX: usize = 256 << 10;

/// A piece with `len` bytes to fill after its first.
pub fn piece(task: &Task, kind: u8, len: usize) -> Res<Buffer> {
    // Buffers of one size are recycled.
    let mut piece =
        task.buffer("row group", (len + 1).next_multiple_of((len / 16).next_power_of_two()))?;
    piece.truncate(len + 1);
    piece[0] = kind;
    Ok(piece)
}

/// A chunk that lies so many bytes further on.
pub fn moved(chunk: ColumnChunkMetaData, by: u64) -> Res<ColumnChunkMetaData> {
    let (data, dictionary) = (chunk.data_page_offset(), chunk.dictionary_page_offset());
    let moved = chunk.into_builder().set_data_page_offset(data + by as i64);
    Ok(moved.set_dictionary_page_offset(dictionary.map(|at| at + by as i64)).build()?)
}

/// The end of a file that has one row group.
pub fn describe(
    schema: &SchemaDescPtr,
    chunks: Vec<ColumnChunkMetaData>,
    rows: i64,
) -> Res<Vec<u8>> {
    let bytes = chunks.iter().map(ColumnChunkMetaData::uncompressed_size).sum();
    let group =
        RowGroupMetaData::builder(schema.clone()).set_num_rows(rows).set_total_byte_size(bytes);
    let file = FileMetaData::new(1, rows, None, None, schema.clone(), None);
    let (metadata, mut end) =
        (ParquetMetaData::new(file, vec![group.set_column_metadata(chunks).build()?]), Vec::new());
    ParquetMetaDataWriter::new(&mut end, &metadata).finish()?;
    Ok(end)
}

pub struct Assembly<W> {
    to: W,
    schema: SchemaDescPtr,
    frame: Frame,
    /// Where the open row group starts, and where it ends so far.
    open: std::ops::Range<u64>,
    /// The footer's entries for the row groups before it.
    entries: SpooledTempFile,
    groups: usize,
    rows: u64,
}

impl<W: Write> Assembly<W> {
    /// `empty` is a file with the same columns.
    pub fn new(mut to: W, empty: &[u8], schema: SchemaDescPtr, dir: &Path) -> Res<Self> {
        to.write_all(MAGIC).map_err(ParquetError::from)?;
        let (frame, start) = (footer::read(Cursor::new(empty))?.0, MAGIC.len() as u64);
        let entries = tempfile::spooled_tempfile_in(HELD_FOOTER_BYTES_MAX, dir);
        Ok(Self { to, schema, frame, open: start..start, entries, groups: 0, rows: 0 })
    }

    pub fn add(&mut self, piece: &[u8]) -> Res {
        if let [PAGES, pages @ ..] = piece {
            self.open.end += pages.len() as u64;
            return Ok(self.to.write_all(pages).map_err(ParquetError::from)?);
        }
        let options = ParquetMetaDataOptions::new()
            .with_schema(self.schema.clone())
            .with_encoding_stats_as_mask(false);
        let group =
            ParquetMetaDataReader::decode_metadata_with_options(&piece[1..], Some(&options))?;
        let group = group.into_builder().take_row_groups().remove(0);
        let (rows, chunks) = (group.num_rows(), group.into_builder().take_columns());
        let chunks =
            chunks.into_iter().map(|chunk| moved(chunk, self.open.start)).collect::<Res<_>>()?;
        let end = describe(&self.schema, chunks, rows)?;
        let place = footer::read(Cursor::new(&end))?.1.remove(0).place;
        self.entries
            .write_all(&end[place.start as usize..place.end as usize])
            .map_err(ParquetError::from)?;
        (self.open.start, self.groups, self.rows) =
            (self.open.end, self.groups + 1, self.rows + rows as u64);
        Ok(())
    }

    pub fn close(mut self) -> Res<W> {
        let [before, after] = self.frame.around(self.groups, self.rows);
        let entries = self.entries.stream_position().map_err(ParquetError::from)?;
        let Ok(len) = i32::try_from(entries + (before.len() + after.len()) as u64) else {
            refuse!(
                "the file's footer would be over 2 GiB; raise the memory limit for larger row groups, or write several files"
            );
        };
        let mut write = || {
            self.to.write_all(&before)?;
            self.entries.rewind()?;
            std::io::copy(&mut self.entries, &mut self.to)?;
            self.to.write_all(&[&after[..], &len.to_le_bytes(), MAGIC].concat())
        };
        write().map_err(ParquetError::from)?;
        Ok(self.to)
    }
}
