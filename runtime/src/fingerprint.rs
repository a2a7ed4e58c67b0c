//! Hashes that stand for code and data, by which a checkpoint knows a task again.
//!
//! A value's fingerprint is that of how it serializes. A few types serialize differently meanwhile:
//! to save a copy, or to take in the state of the files that they stand for.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;

use serde::{Serialize, Serializer};
use tidemill_spill::codec;
use xxhash_rust::xxh3::Xxh3Default;

/// What was met while a stage's fingerprints were taken.
#[derive(Default)]
pub(crate) struct Met {
    pub calls_function: bool,
    pub by_task: Vec<Vec<u128>>,
    /// The strings that name a file or a directory, if those are looked for.
    pub paths: Option<BTreeSet<PathBuf>>,
}

thread_local! {
    static MET: RefCell<Option<Met>> = const { RefCell::new(None) };
}

impl Met {
    /// Takes fingerprints, and says what they met.
    pub fn during<T>(self, work: impl FnOnce() -> T) -> (T, Self) {
        struct Restore(Option<Met>);
        impl Drop for Restore {
            fn drop(&mut self) {
                MET.set(self.0.take());
            }
        }
        let _restore = Restore(MET.replace(Some(self)));
        (work(), MET.take().expect("it was just set"))
    }

    pub fn update(change: impl FnOnce(&mut Self)) {
        MET.with_borrow_mut(|met| met.as_mut().map(change));
    }
}

struct Hashing(Xxh3Default);

impl Write for Hashing {
    /// The encoder writes a string whole, and by itself.
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if (2..4096).contains(&bytes.len()) && bytes.iter().any(|byte| b"./".contains(byte)) {
            Met::update(|met| {
                if let (Some(paths), Ok(text)) = (&mut met.paths, str::from_utf8(bytes)) {
                    paths.extend(Some(PathBuf::from(text)).filter(|path| path.exists()));
                }
            });
        }
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub(crate) fn is_being_taken() -> bool {
    MET.with_borrow(Option::is_some)
}

pub(crate) fn of_encoding(
    encode: impl FnOnce(&mut dyn Write) -> tidemill_spill::Result<()>,
) -> tidemill_spill::Result<u128> {
    if !is_being_taken() {
        return Met::default().during(|| of_encoding_now(encode)).0;
    }
    of_encoding_now(encode)
}

fn of_encoding_now(
    encode: impl FnOnce(&mut dyn Write) -> tidemill_spill::Result<()>,
) -> tidemill_spill::Result<u128> {
    let mut hashing = Hashing(Xxh3Default::new());
    encode(&mut hashing).map(|()| hashing.0.digest128())
}

/// The fingerprint of a value, or `None` if it holds a closure that captures, or anything else that
/// cannot be serialized. It means something only within one executable.
pub fn of(value: &(impl Serialize + ?Sized)) -> Option<u128> {
    of_encoding(|out| codec::encode_into(value, out)).ok()
}

/// Serializes a part of a kernel of which each task uses only its own share. That share then counts
/// towards the task's fingerprint, and the others do not.
///
/// # Errors
/// If the value does not serialize.
pub fn by_task<S: Serializer>(
    whole: &impl Serialize,
    shares: impl Iterator<Item: Serialize>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    match is_being_taken().then(|| shares.map(|share| of(&share)).collect()) {
        Some(Some(shares)) => {
            Met::update(|met| met.by_task.push(shares));
            serializer.serialize_unit()
        }
        _ => whole.serialize(serializer),
    }
}
