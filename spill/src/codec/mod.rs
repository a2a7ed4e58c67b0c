//! Values to bytes and back. Nothing outside this module names `bincode`.
//!
//! The functions here are plain `bincode`, for types that are known to suit it. [`Codec`] takes any
//! type.

mod measure;
mod probe;
mod typed;

use std::io::Write;

use bincode::config::{self, Config};
use serde::{Serialize, de::DeserializeOwned};

pub use typed::{Codec, Size, size};

use crate::{Error, Result};

/// The most memory that one decoded value may claim. Encoded bytes are checksummed before they are
/// decoded; this bounds the harm of a type that reads something other than what it wrote.
const DECODED_BYTES_MAX: usize = 1 << (usize::BITS / 2 + 4);

fn format() -> impl Config {
    config::standard().with_limit::<DECODED_BYTES_MAX>()
}

/// Writes `value` to `out`.
///
/// # Errors
/// [`Error::Encode`] if the value refuses, or `out` fails.
pub fn encode_into<T: Serialize + ?Sized>(value: &T, mut out: impl Write) -> Result<()> {
    let written = bincode::serde::encode_into_std_write(value, &mut out, format());
    written.map(drop).map_err(|error| match error {
        bincode::error::EncodeError::OtherString(message) => Error::Encode(message),
        other => Error::Encode(other.to_string()),
    })
}

/// The bytes of `value`.
///
/// # Errors
/// [`Error::Encode`] if the value refuses.
pub fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    encode_into(value, &mut bytes)?;
    Ok(bytes)
}

/// The value that `bytes` hold.
///
/// # Errors
/// [`Error::Decode`] unless they hold exactly one `T`.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    match bincode::serde::decode_from_slice(bytes, format()) {
        Ok((value, read)) if read == bytes.len() => Ok(value),
        Ok((_, read)) => Err(Error::Decode(format!("{} bytes are left over", bytes.len() - read))),
        Err(bincode::error::DecodeError::OtherString(message)) => Err(Error::Decode(message)),
        Err(error) => Err(Error::Decode(error.to_string())),
    }
}
