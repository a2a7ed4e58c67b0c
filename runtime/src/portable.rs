//! Trait objects that can be rebuilt in another process of the same executable.
//!
//! An object travels as its serialized data and the offset of the function that decodes it. An
//! offset means something only in the executable that wrote it, so the envelope around it names
//! that executable by its hash.
#![allow(unsafe_code)]

use std::any::TypeId;
use std::cell::Cell;
use std::hash::BuildHasher;
use std::io::{Read, Write};
use std::ops::Deref;
use std::panic::Location;
use std::sync::{Arc, OnceLock};

use foldhash::fast::FixedState;
use serde::de::{DeserializeOwned, Error as _};
use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::ByteBuf;
use tidemill_spill::codec;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::fingerprint::{self, Met};
use crate::{Error, ErrorKind, Result};

/// Turns a `T` into this trait object. Implement it for `dyn YourTrait`, as `value`.
pub trait Erase<T> {
    /// The unsizing coercion, which generic code cannot write itself.
    fn erase(value: Arc<T>) -> Arc<Self>;
}

/// A shared trait object that serializes, as part of a [`Stage`](crate::Stage).
pub struct Portable<D: ?Sized> {
    object: Arc<D>,
    data: Arc<dyn Encode>,
    decode: Decode<D>,
}

type Decode<D> = fn(&[u8]) -> tidemill_spill::Result<Portable<D>>;

trait Encode: Send + Sync {
    fn encode(&self, out: &mut dyn Write) -> tidemill_spill::Result<()>;
}

impl<T: Serialize + Send + Sync> Encode for T {
    fn encode(&self, out: &mut dyn Write) -> tidemill_spill::Result<()> {
        codec::encode_into(self, out)
    }
}

impl<D: ?Sized> Portable<D> {
    /// Erases the type of `value`.
    pub fn new<T>(value: T) -> Self
    where
        T: Serialize + DeserializeOwned + Send + Sync + 'static,
        D: Erase<T>,
    {
        let data = Arc::new(value);
        let decode: Decode<D> = |bytes| codec::decode::<T>(bytes).map(Self::new);
        Self { object: D::erase(data.clone()), data, decode }
    }

    /// Stands for the erased type, within this executable.
    pub(crate) fn code(&self) -> usize {
        (self.decode as usize).wrapping_sub(&raw const ANCHOR as usize)
    }
}

impl<D: ?Sized> Clone for Portable<D> {
    fn clone(&self) -> Self {
        Self { object: self.object.clone(), data: self.data.clone(), decode: self.decode }
    }
}

impl<D: ?Sized> Deref for Portable<D> {
    type Target = D;

    fn deref(&self) -> &D {
        &self.object
    }
}

/// Offsets are taken from here, since the executable's own address differs from run to run.
static ANCHOR: u8 = 0;

thread_local! {
    /// Whether this thread is inside [`decode`], whose caller vouches for the bytes.
    static VOUCHED: Cell<bool> = const { Cell::new(false) };
}

impl<D: ?Sized> Serialize for Portable<D> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let failed = |error| match error {
            tidemill_spill::Error::Encode(message) => S::Error::custom(message),
            other => S::Error::custom(other),
        };
        if fingerprint::is_being_taken() {
            let data = fingerprint::of_encoding(|out| self.data.encode(out)).map_err(failed)?;
            return (self.code(), data).serialize(serializer);
        }
        let mut data = Vec::new();
        self.data.encode(&mut data).map_err(failed)?;
        (self.code(), ByteBuf::from(data)).serialize(serializer)
    }
}

impl<'de, D: ?Sized> Deserialize<'de> for Portable<D> {
    fn deserialize<De: Deserializer<'de>>(deserializer: De) -> Result<Self, De::Error> {
        if !VOUCHED.get() {
            return Err(De::Error::custom("a function can be decoded only as part of a stage"));
        }
        let (offset, data) = <(usize, ByteBuf)>::deserialize(deserializer)?;
        let address = (&raw const ANCHOR as usize).wrapping_add(offset) as *const ();
        // SAFETY: the caller of `decode` vouches that this executable wrote these bytes, so the offset
        // is that of a `Decode<D>`.
        let decode = unsafe { std::mem::transmute::<*const (), Decode<D>>(address) };
        decode(&data).map_err(|error| match error {
            tidemill_spill::Error::Decode(message) => De::Error::custom(message),
            other => De::Error::custom(other),
        })
    }
}

/// A function of the user's, with the place where it was given.
///
/// One that captures nothing is all type and no data, and so travels with its stage. One that
/// captures works on threads, but refuses to be serialized.
#[derive(Debug, Clone, Copy)]
pub struct Function<F> {
    function: F,
    location: &'static Location<'static>,
}

impl<F: 'static> Function<F> {
    /// Wraps `function`, and notes the caller's place.
    #[track_caller]
    pub fn new(function: F) -> Self {
        Self { function, location: Location::caller() }
    }

    /// The same for every value of this function from this place, by which its appetite is learned.
    pub fn id(&self) -> u64 {
        FixedState::default().hash_one((
            TypeId::of::<F>(),
            self.location.line(),
            self.location.column(),
        ))
    }
}

impl<F> Deref for Function<F> {
    type Target = F;

    fn deref(&self) -> &F {
        &self.function
    }
}

impl<F> Serialize for Function<F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if size_of::<F>() > 0 || std::mem::needs_drop::<F>() {
            return Err(S::Error::custom(format_args!(
                "the closure at {} captures values, which cannot go to another process; \
                 pass them as arguments, as `map_with` does",
                self.location
            )));
        }
        Met::update(|met| met.calls_function = true);
        serializer.serialize_unit()
    }
}

impl<'de, F> Deserialize<'de> for Function<F> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !VOUCHED.get() || size_of::<F>() > 0 {
            return Err(D::Error::custom("a function can be decoded only as part of a stage"));
        }
        <()>::deserialize(deserializer)?;
        // SAFETY: `F` has no bytes and nothing to drop, and the caller of `decode` vouches that a value
        // of it was serialized.
        Ok(Self { function: unsafe { std::mem::zeroed() }, location: Location::caller() })
    }
}

/// Holds a value that cannot be serialized, such as a connection or a model, so that it can pass
/// between tasks. It stays in this process's memory and is never spilled. Its size is not known, so
/// it counts as memory that the program itself holds. Put it in an `Arc` if it is not `Clone`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Local<T>(pub T);

impl<T> Deref for Local<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Serialize for Local<T> {
    fn serialize<S: Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
        Err(S::Error::custom("it holds data that cannot leave this process"))
    }
}

impl<'de, T> Deserialize<'de> for Local<T> {
    fn deserialize<De: Deserializer<'de>>(_: De) -> Result<Self, De::Error> {
        Err(De::Error::custom("it holds data that cannot leave its process"))
    }
}

/// A path to this program, which other processes can use too.
pub(crate) fn executable() -> Result<std::path::PathBuf> {
    // The link reaches the running image even after the file was replaced.
    let link = || format!("/proc/{}/exe", std::process::id()).into();
    Ok(if cfg!(target_os = "linux") { link() } else { std::env::current_exe()? })
}

pub(crate) fn executable_hash() -> Result<u128> {
    static HASH: OnceLock<Result<u128>> = OnceLock::new();
    let hash = || {
        let path = executable()?;
        let mut file = std::fs::File::open(&path).map_err(|e| Error::io("read", &path, e))?;
        let (mut hasher, mut block) = (Xxh3::new(), vec![0; 1 << 16]);
        while let len @ 1.. = file.read(&mut block)? {
            hasher.update(&block[..len]);
        }
        Ok(hasher.digest128())
    };
    HASH.get_or_init(hash).clone()
}

/// The bytes of `value`, after the executable's hash and before their own.
pub(crate) fn seal(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = executable_hash()?.to_le_bytes().to_vec();
    codec::encode_into(value, &mut bytes)?;
    bytes.extend(xxh3_128(&bytes).to_le_bytes());
    Ok(bytes)
}

/// Undoes [`seal`].
///
/// # Safety
/// The bytes must have been sealed from a `T`. Damage is detected, but forgery is not.
pub(crate) unsafe fn open<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let refuse = |why| Error::new(ErrorKind::Serialize, why);
    let (executable, body) = bytes
        .split_last_chunk::<16>()
        .filter(|(sealed, hash)| xxh3_128(sealed).to_le_bytes() == **hash)
        .and_then(|(sealed, _)| sealed.split_first_chunk::<16>())
        .ok_or_else(|| refuse("the encoded stage is damaged"))?;
    if *executable != executable_hash()?.to_le_bytes() {
        return Err(refuse("the stage was encoded by another executable"));
    }
    // SAFETY: the hash shows that this executable wrote them, unless they are forged.
    unsafe { decode(body) }
}

/// Decodes a value that may hold functions.
///
/// # Safety
/// This executable must have encoded the bytes from a `T`.
pub(crate) unsafe fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let outer = VOUCHED.replace(true);
    let value = crate::error::catch_panic(|| Ok(codec::decode(bytes)?));
    VOUCHED.set(outer);
    value
}
