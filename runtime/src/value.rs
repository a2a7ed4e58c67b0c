//! Rust values as chunks.

use std::any::Any;
use std::io::Write;

use serde::{Serialize, de::DeserializeOwned};
use tidemill_spill::codec::{self, Codec};
use tidemill_spill::{ChunkRef, Content, Lease, Pinned, Value};

use crate::{Result, Results, Task};

/// A value that can pass between tasks: any that is `Clone`, and that serde can write and read.
///
/// Its size is estimated from how it serializes, and it is spilled that way, so a field that serde
/// skips does not survive. Wrap a value that cannot be serialized in [`Local`](crate::Local).
pub trait Data: Clone + Send + Sync + Serialize + DeserializeOwned + 'static {}

impl<T: Clone + Send + Sync + Serialize + DeserializeOwned + 'static> Data for T {}

fn encode<T: Data>(value: &dyn Any, out: &mut dyn Write) -> tidemill_spill::Result<()> {
    Codec::default().encode(value.downcast_ref::<T>().expect("stored with its own encoder"), out)
}

/// Moves the value out of a chunk that has no other handle, with its lease; or else copies it.
fn take<T: Data>(
    chunk: ChunkRef,
    pin: impl FnOnce(&ChunkRef) -> Result<Pinned>,
) -> Result<(T, Option<Lease>)> {
    const WRONG: &str = "a port's values have one type";
    match chunk.into_content() {
        Ok(Content::Value(Value { value, lease, .. })) => {
            Ok((*value.downcast().expect(WRONG), Some(lease)))
        }
        Ok(Content::Bytes(_)) => panic!("{WRONG}"),
        Err(shared) => {
            let pinned = pin(&shared)?;
            match pinned.value() {
                Some(value) => Ok((value.downcast_ref::<T>().expect(WRONG).clone(), None)),
                None => Ok((Codec::decode(&mut pinned.bytes())?, None)),
            }
        }
    }
}

impl Task {
    /// Sends a value to a port, as a chunk that spills if the value serializes.
    pub fn emit_value<T: Data>(&self, port: u32, value: T) {
        let size = codec::size(&value);
        let encoder = size.serializes.then_some(encode::<T> as _);
        let lease = self.charge("value", size.bytes);
        self.emit(port, Content::Value(Value { value: Box::new(value), encoder, lease }));
    }

    /// The value in a chunk, with a lease to hold for as long as it lives. It is moved if this is the
    /// chunk's last handle, and else cloned or decoded.
    ///
    /// # Errors
    /// As for [`lease`](Self::lease), and if it cannot be read back.
    ///
    /// # Panics
    /// If the chunk does not hold a `T`.
    pub fn value<T: Data>(&self, chunk: ChunkRef) -> Result<(T, Lease)> {
        let mut copy = None;
        let (value, moved) = take(chunk, |chunk| {
            // A task that owns its inputs cannot be run again, and was admitted with room for these.
            let lease = |name, bytes| {
                if self.is_once() { Ok(self.charge(name, bytes)) } else { self.lease(name, bytes) }
            };
            copy = Some(lease("copy of a value", chunk.bytes())?);
            chunk.pin(|bytes| lease("mapped chunk", bytes))
        })?;
        Ok((value, moved.or(copy).expect("it was moved or copied")))
    }
}

impl Results {
    /// The value in a chunk, moved if this is its last handle, and else cloned or decoded.
    ///
    /// # Errors
    /// If it was spilled and cannot be read back, or the limit leaves no room for it.
    ///
    /// # Panics
    /// If the chunk does not hold a `T`.
    pub fn value<T: Data>(&self, chunk: ChunkRef) -> Result<T> {
        let (mut copy, bytes) = (None, chunk.bytes());
        let (value, moved) = take(chunk, |chunk| {
            let pinned = self.pin(chunk)?;
            // A collection that is being decoded doubles as it grows.
            copy = Some(self.lease(chunk.bytes() * if chunk.is_resident() { 1 } else { 2 })?);
            Ok(pinned)
        })?;
        let mut lease = moved.or(copy).expect("it was moved or copied");
        lease.shrink_to(bytes);
        self.hand_over(lease);
        Ok(value)
    }
}

/// The name of a type without the paths in it, such as `Vec<String>`, for summaries.
pub fn short_type_name<T: ?Sized>() -> String {
    let words = std::any::type_name::<T>()
        .split_inclusive(|c: char| !c.is_alphanumeric() && c != '_' && c != ':');
    words.filter_map(|word| word.rsplit("::").next()).collect()
}
