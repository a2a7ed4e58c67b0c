//! A record as bytes: its length in four, then its key, then its value.

use tidemill_runtime::spill::codec::Codec;
use tidemill_runtime::{Data, Error, ErrorKind, Result};

const PREFIX: usize = size_of::<u32>();

pub(super) struct Writer<K, V> {
    key: Codec<K>,
    value: Codec<V>,
    bytes: Vec<u8>,
}

impl<K: Data, V: Data> Writer<K, V> {
    pub fn new() -> Self {
        Self { key: Codec::default(), value: Codec::default(), bytes: Vec::new() }
    }

    #[inline]
    pub fn write(&mut self, key: &K, value: &V) -> Result<&[u8]> {
        self.bytes.clear();
        self.bytes.extend([0; PREFIX]);
        self.key.encode(key, &mut self.bytes)?;
        self.value.encode(value, &mut self.bytes)?;
        let too_large =
            |_| Error::new(ErrorKind::Serialize, "an item of 4 GiB or more cannot be shuffled");
        let len = u32::try_from(self.bytes.len()).map_err(too_large)?;
        self.bytes[..PREFIX].copy_from_slice(&len.to_le_bytes());
        Ok(&self.bytes)
    }
}

/// The record that `bytes` start with, unless they are empty.
#[inline]
pub(super) fn first(bytes: &[u8]) -> Option<&[u8]> {
    Some(&bytes[..u32::from_le_bytes(*bytes.first_chunk()?) as usize])
}

/// The records that `bytes` are made of.
pub(super) fn each(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || bytes.split_off(..first(bytes)?.len()))
}

/// A record's key, and where its value starts.
#[inline]
pub(super) fn key<K: Data>(record: &[u8]) -> Result<(K, usize)> {
    let mut rest = &record[PREFIX..];
    Ok((Codec::decode(&mut rest)?, record.len() - rest.len()))
}
