//! Encodes any serde type so that it comes back the same.

use std::io::Write;
use std::marker::PhantomData;

use serde::{Serialize, de::DeserializeOwned};

use super::format;
use super::measure::Tally;
use super::probe::{self, Kind};
use crate::{Error, Result};

const BINCODE: u8 = 0;
const MESSAGE_PACK: u8 = 1;

/// Writes and reads values of one type.
///
/// A value goes through `bincode` if it can. But `bincode` writes no names or tags, so it cannot read
/// back `serde_json::Value`, untagged enums, flattened structs or fields that were left out. Those go
/// through MessagePack, and a first byte says which was used.
#[derive(Debug)]
pub struct Codec<T> {
    kind: Kind,
    _of: PhantomData<fn(T) -> T>,
}

/// What a walk over a value has found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    /// An estimate of the memory that it takes, with all that it owns.
    pub bytes: u64,
    /// Whether it agreed to be serialized. If not, the estimate covers only part of it.
    pub serializes: bool,
}

/// Estimates the memory that a value takes, from how it serializes.
pub fn size<T: Serialize + DeserializeOwned>(value: &T) -> Size {
    let (tally, serializes) = Tally::of(value);
    // The probe is only worth its time when it could make a difference.
    let tagged = (tally.nodes >= 16 || tally.maps > 0) && probe::kind::<T>() == Kind::Tagged;
    Size { bytes: tally.bytes(size_of::<T>(), tagged), serializes }
}

impl<T: Serialize + DeserializeOwned> Default for Codec<T> {
    fn default() -> Self {
        Self { kind: probe::kind::<T>(), _of: PhantomData }
    }
}

impl<T: Serialize + DeserializeOwned> Codec<T> {
    /// Like [`size`], without looking into the type again.
    #[inline]
    pub fn bytes_of(&self, value: &T) -> u64 {
        if !std::mem::needs_drop::<T>() {
            return size_of::<T>() as u64;
        }
        Tally::of(value).0.bytes(size_of::<T>(), self.kind == Kind::Tagged)
    }

    /// Writes a value.
    ///
    /// # Errors
    /// [`Error::Encode`] if it refuses, or if it would not come back the same.
    #[inline]
    pub fn encode(&self, value: &T, mut out: impl Write) -> Result<()> {
        let (tally, _) = Tally::of(value);
        let plain = self.kind == Kind::Plain && !tally.leaves_out;
        out.write_all(&[if plain { BINCODE } else { MESSAGE_PACK }])
            .map_err(|e| Error::Encode(e.to_string()))?;
        if plain {
            return super::encode_into(value, out);
        }
        if tally.has_some_null {
            let why =
                "it has a `Some` that holds a null, in a type that does not keep the two apart";
            return Err(Error::Encode(why.into()));
        }
        // Serde takes what it has buffered for an untagged enum to be in the form that people read.
        value
            .serialize(&mut rmp_serde::Serializer::new(out).with_struct_map().with_human_readable())
            .map_err(|e| Error::Encode(e.to_string()))
    }

    /// Reads the value at the start of `bytes`, and moves past it.
    ///
    /// # Errors
    /// [`Error::Decode`] if the type does not accept what it wrote.
    #[inline]
    pub fn decode(bytes: &mut &[u8]) -> Result<T> {
        match bytes.split_off_first() {
            Some(&BINCODE) => {
                let decoded = bincode::serde::decode_from_slice(bytes, format());
                let (value, read) = decoded.map_err(|e| Error::Decode(e.to_string()))?;
                *bytes = &bytes[read..];
                Ok(value)
            }
            Some(&MESSAGE_PACK) => {
                T::deserialize(&mut rmp_serde::Deserializer::new(bytes).with_human_readable())
                    .map_err(|e| Error::Decode(e.to_string()))
            }
            _ => Err(Error::Decode("it does not start with a known format".into())),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::fmt::Debug;

    use serde::Deserialize;
    use serde_json::{Value, json};

    use super::*;

    #[track_caller]
    fn round_trip<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T, format: u8) {
        let mut bytes = Vec::new();
        Codec::default().encode(&value, &mut bytes).unwrap();
        assert_eq!(bytes[0], format, "{value:?}");
        bytes.push(99);
        let rest = &mut &bytes[..];
        assert_eq!(Codec::<T>::decode(rest).unwrap(), value);
        assert_eq!(*rest, [99]);
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Shape {
        Dot,
        Circle(f64),
        Path { points: Vec<(i32, i32)>, closed: Option<Option<bool>> },
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Rarely {
        Never,
        Json(Vec<Value>),
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Either {
        Number(u64),
        Host(std::net::Ipv4Addr),
        Text(String),
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Sparse {
        #[serde(default, skip_serializing_if = "is_seven")]
        rare: u8,
        after: u8,
    }

    fn is_seven(number: &u8) -> bool {
        *number == 7
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Flat {
        id: u8,
        #[serde(flatten)]
        rest: BTreeMap<String, f64>,
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct ReadOnly {
        #[serde(default, skip_serializing)]
        cache: u8,
        kept: u8,
    }

    #[test]
    fn plain_types_go_through_bincode() {
        round_trip((1u8, -2i128, "three".to_owned(), [4.5f32; 2]), BINCODE);
        round_trip(
            vec![Shape::Dot, Shape::Path { points: vec![(1, 2)], closed: Some(None) }],
            BINCODE,
        );
        round_trip(BTreeMap::from([((1, 'a'), Shape::Circle(0.5))]), BINCODE);
        round_trip(Sparse { rare: 1, after: 2 }, BINCODE);
    }

    #[test]
    fn what_bincode_cannot_read_back_still_comes_back() {
        round_trip(json!({"a": [1, -2, 0.1, null, u64::MAX], "b": {"c": "d"}}), MESSAGE_PACK);
        round_trip(vec![Rarely::Never, Rarely::Json(vec![json!(true)])], MESSAGE_PACK);
        round_trip(
            vec![Either::Number(1), Either::Host([127, 0, 0, 1].into()), Either::Text("1".into())],
            MESSAGE_PACK,
        );
        round_trip(Flat { id: 1, rest: [("x".into(), f64::INFINITY)].into() }, MESSAGE_PACK);
        round_trip(ReadOnly { cache: 0, kept: 5 }, MESSAGE_PACK);
        let mut bytes = Vec::new();
        Codec::default().encode(&Sparse { rare: 7, after: 2 }, &mut bytes).unwrap();
        assert_eq!(Codec::<Sparse>::decode(&mut &bytes[..]).unwrap().after, 2);
    }

    #[test]
    fn what_would_come_back_changed_is_refused() {
        assert!(Codec::default().encode(&Some(Value::Null), Vec::new()).is_err());
    }

    #[test]
    fn sizes_are_near_what_the_allocator_gives() {
        let near = |bytes: u64, truth: u64| (truth..2 * truth).contains(&bytes);
        assert!(near(size(&vec![0u8; 1 << 20]).bytes, 1 << 20));
        assert!(near(size(&vec!["ten bytes!".to_owned(); 1000]).bytes, 1000 * (24 + 32)));
        assert!(near(size(&json!(vec![1; 1000])).bytes, 1000 * 32));
    }
}
