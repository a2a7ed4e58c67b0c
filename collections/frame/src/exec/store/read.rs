//! Reads stored rows in a task.

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::datatypes::SchemaRef;
use tidemill_runtime::exchange;

use super::{Decoder, Piece, packed, share};
use crate::exec::{BATCH_ROWS, Cx, batch};
use crate::fault::Res;

/// The batches of some pieces. Only one chunk at a time is pinned.
pub fn read<'a>(
    cx: Cx<'a>,
    schema: &SchemaRef,
    pieces: impl IntoIterator<Item = &'a Piece, IntoIter: 'a>,
) -> Res<impl Iterator<Item = Res<RecordBatch>> + 'a> {
    read_columns(cx, Decoder::new(schema)?, pieces)
}

/// Like [`read`], for the columns that `decoder` reads.
pub fn read_columns<'a>(
    cx: Cx<'a>,
    mut decoder: Decoder,
    pieces: impl IntoIterator<Item = &'a Piece, IntoIter: 'a>,
) -> Res<impl Iterator<Item = Res<RecordBatch>> + 'a> {
    let mut chunks =
        pieces.into_iter().flat_map(|piece| piece.chunks.clone().map(move |at| (piece, at)));
    let (mut bytes, mut wanted, mut lease) =
        (Buffer::default(), 0..0, cx.lease("unpacked rows", 0)?);
    let mut next = move || loop {
        cx.task.yield_now()?;
        cx.cover(&mut lease, packed::head(&bytes).map_or(0, |head| head.unpacked_bytes as usize))?;
        if let Some(batch) = decoder.next(&mut bytes)? {
            return Ok(Some(Piece::trim(&mut wanted, batch)));
        }
        bytes = Buffer::default();
        let Some((piece, at)) = chunks.next() else { return Ok(None) };
        if at == piece.chunks.start {
            wanted = piece.wanted();
        }
        let chunk = &cx.chunks(piece.input)[at];
        let range = match piece.bucket {
            None => 0..chunk.raw_len().unwrap_or(0),
            Some(bucket) => exchange::locate(cx.task, chunk, bucket)?,
        };
        if !range.is_empty() {
            bytes = share(cx.task.pin_range(chunk, range)?);
        }
    };
    Ok(std::iter::from_fn(move || next().transpose()).flat_map(|batch| match batch {
        Ok(batch) => batch::slices(batch, BATCH_ROWS).map(Ok).collect(),
        Err(fault) => vec![Err(fault)],
    }))
}
