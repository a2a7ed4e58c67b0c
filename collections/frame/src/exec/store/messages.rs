//! Batches as Arrow IPC messages, which are read without a copy.

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::datatypes::SchemaRef;
use arrow::ipc::convert::try_schema_from_ipc_buffer;
use arrow::ipc::reader::FileDecoder;
use arrow::ipc::writer::{IpcWriteOptions, StreamEncoder};
use arrow::ipc::{Block, MessageHeader, MetadataVersion, root_as_message};
use tidemill_runtime::Task;
use tidemill_runtime::spill::{Content, Pinned};

use super::packed;
use crate::exec::batch;
use crate::fault::Res;

/// Every message is a multiple of this long, which is what the widest numbers need.
pub const ALIGNMENT: usize = 16;

/// One batch, [packed](super::Packer) or as messages that need none before them but the schema's.
pub struct Encoded {
    buffers: Vec<Buffer>,
    /// What the batch takes once it is read.
    pub bytes: usize,
}

/// A stream of one batch, and the length of its first message, which is the schema.
fn stream(batch: &RecordBatch) -> Res<(Vec<Buffer>, usize)> {
    let options = IpcWriteOptions::try_new(ALIGNMENT, false, MetadataVersion::V5)?;
    let buffers =
        StreamEncoder::try_new_with_options(batch.schema_ref(), options)?.encode(batch)?;
    let prefix: Vec<u8> =
        buffers.iter().flat_map(|buffer| buffer.iter()).take(8).copied().collect();
    Ok((buffers, head_len(&prefix)))
}

/// The length of a message without its body.
fn head_len(message: &[u8]) -> usize {
    8 + u32::from_le_bytes(message[4..8].try_into().expect("those are four bytes")) as usize
}

impl Encoded {
    pub fn new(batch: &RecordBatch) -> Res<Self> {
        let columns = batch.columns().iter().map(batch::compact).collect();
        let (mut buffers, mut skip) =
            stream(&batch::make(batch.schema_ref(), columns, batch.num_rows())?)?;
        for buffer in &mut buffers {
            let skipped = skip.min(buffer.len());
            buffer.advance(skipped);
            skip -= skipped;
        }
        Ok(Self { bytes: buffers.iter().map(Buffer::len).sum(), buffers })
    }

    /// Of these bytes as they are.
    pub fn raw(buffer: Buffer, bytes: usize) -> Self {
        Self { buffers: vec![buffer], bytes }
    }

    pub fn len(&self) -> usize {
        self.buffers.iter().map(Buffer::len).sum()
    }

    pub fn write(&self, mut to: &mut [u8]) {
        for buffer in &self.buffers {
            to.split_off_mut(..buffer.len()).expect("there is room").copy_from_slice(buffer);
        }
    }

    /// Some batches, one after the other. The buffer has `capacity` if that wastes little, since
    /// buffers of one size are recycled.
    pub fn buffer(
        all: &[Self],
        task: &Task,
        capacity: usize,
    ) -> Res<tidemill_runtime::spill::Buffer> {
        let len = all.iter().map(Self::len).sum();
        let snug = (capacity / 8 * 7..capacity).contains(&len);
        let (mut buffer, mut at) = (task.buffer("chunk", if snug { capacity } else { len })?, 0);
        buffer.truncate(len);
        buffer.populate();
        for encoded in all {
            encoded.write(&mut buffer[at..]);
            at += encoded.len();
        }
        Ok(buffer)
    }

    /// Sends such a buffer as one chunk.
    pub fn send(all: &[Self], task: &Task, port: u32, capacity: usize) -> Res {
        Self::buffer(all, task, capacity).map(|buffer| task.emit(port, Content::Bytes(buffer)))
    }
}

pub struct Decoder {
    messages: FileDecoder,
    schema: SchemaRef,
    /// The only columns that are read, in rising order, and their schema.
    wanted: Option<(Vec<usize>, SchemaRef)>,
}

impl Decoder {
    pub fn new(schema: &SchemaRef) -> Res<Self> {
        // The schema of the messages numbers any dictionaries.
        let (empty, _) = stream(&RecordBatch::new_empty(schema.clone()))?;
        let empty = Vec::from_iter(empty.iter().map(Buffer::as_slice)).concat();
        let messages =
            FileDecoder::new(try_schema_from_ipc_buffer(&empty)?.into(), MetadataVersion::V5);
        // SAFETY: it reads only what `Encoded` wrote of valid arrays of these types, which is either
        // still in this process's memory or has passed its checksum.
        #[allow(unsafe_code)]
        let messages = unsafe { messages.with_skip_validation(true) };
        Ok(Self { messages, schema: schema.clone(), wanted: None })
    }

    pub fn only(self, columns: &[usize]) -> Res<Self> {
        let wanted = Some((columns.into(), self.schema.project(columns)?.into()));
        Ok(Self { messages: self.messages.with_projection(columns.into()), wanted, ..self })
    }

    /// Takes the first batch off `bytes`.
    pub fn next(&mut self, bytes: &mut Buffer) -> Res<Option<RecordBatch>> {
        if let Some(head) = packed::head(bytes) {
            let is_wanted =
                |at| self.wanted.as_ref().is_none_or(|own| own.0.binary_search(&at).is_ok());
            let columns = packed::unpack(&self.schema, head, bytes, is_wanted)?;
            bytes.advance(head.len as usize);
            let schema = self.wanted.as_ref().map_or(&self.schema, |own| &own.1);
            return batch::make(schema, columns, head.rows as usize).map(Some);
        }
        while !bytes.is_empty() {
            let head = head_len(bytes);
            let message = root_as_message(&bytes[8..head]).expect("`Encoded` wrote it");
            let (block, kind) =
                (Block::new(0, head as i32, message.bodyLength()), message.header_type());
            let whole = bytes.slice_with_length(0, head + block.bodyLength() as usize);
            bytes.advance(whole.len());
            if kind != MessageHeader::DictionaryBatch {
                return Ok(self.messages.read_record_batch(&block, &whole)?);
            }
            self.messages.read_dictionary(&block, &whole)?;
        }
        Ok(None)
    }

    pub fn all(&mut self, mut bytes: Buffer) -> Res<Vec<RecordBatch>> {
        std::iter::from_fn(|| self.next(&mut bytes).transpose()).collect()
    }
}

pub fn decode_all(schema: &SchemaRef, bytes: Buffer) -> Res<Vec<RecordBatch>> {
    Decoder::new(schema)?.all(bytes)
}

/// Bytes that stay pinned for as long as any array shows them.
pub fn share(pinned: Pinned) -> Buffer {
    share_bytes(pinned).into()
}

pub fn share_bytes(pinned: Pinned) -> bytes::Bytes {
    struct Owner(Pinned);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            self.0.bytes()
        }
    }
    bytes::Bytes::from_owner(Owner(pinned))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, DictionaryArray, Int64Array, StringViewArray, StructArray};
    use arrow::datatypes::Int8Type;

    use super::*;

    #[test]
    fn any_columns_are_read_among_views_and_dictionaries() {
        let rows = |word: &str| {
            let coded = || Arc::new(DictionaryArray::<Int8Type>::from_iter([word, "b"])) as _;
            let columns: [(_, ArrayRef); 3] = [
                ("text", Arc::new(StringViewArray::from(vec![word.repeat(20); 2]))),
                (
                    "coded",
                    Arc::new(StructArray::try_from(vec![("a", coded()), ("b", coded())]).unwrap()),
                ),
                ("number", Arc::new(Int64Array::from(vec![1, 2]))),
            ];
            RecordBatch::try_from_iter(columns).unwrap()
        };
        let all = ["first", "second"].map(rows);
        let buffers = all.iter().flat_map(|rows| Encoded::new(rows).unwrap().buffers);
        let bytes = Buffer::from_iter(buffers.flat_map(|buffer| buffer.to_vec()));
        for columns in [&[][..], &[1], &[2], &[0, 2], &[0, 1, 2]] {
            let mut decoder = Decoder::new(all[0].schema_ref()).unwrap().only(columns).unwrap();
            let expected = all.each_ref().map(|rows| rows.project(columns).unwrap());
            assert_eq!(decoder.all(bytes.clone()).unwrap(), expected);
        }
    }
}
