//! What the readers of text files share: their partitions, and giving up on a scan.

use std::io::Read;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde::{Deserialize, Serialize};
use tidemill_bag::plumbing::{Packing, TextFile};

use crate::exec::Sizes;
use crate::fault::Res;

/// Of a file and those before it. It is the same on every machine, so that partitions are too, whatever
/// files follow.
const PARTITIONS: u64 = 64;
const PARTITION_BYTES: Range<u64> = 1 << 20..32 << 20;
/// A block stays in the second-level cache while it is parsed.
pub const BLOCK_BYTES: usize = 256 << 10;

/// What a decompressor takes for its window and buffers, if the file needs one.
pub fn unpacker_bytes(file: &TextFile, sizes: Sizes) -> usize {
    if file.packing == Packing::Plain { 0 } else { (9 << 20).min(sizes.work / 4) }
}

/// The rows that start in a range of a file's text.
#[derive(Clone, Serialize, Deserialize)]
pub struct Split {
    pub file: usize,
    /// The last of a file has no end.
    pub bytes: Range<u64>,
    pub weight: u64,
}

/// Cuts the text of each file from an offset on. A file that cannot be read from the middle is one split.
pub fn splits(files: &[(&TextFile, u64)], bytes: Option<u64>) -> Vec<Split> {
    let mut total = 0;
    let cut = |(at, &(file, start)): (usize, &(&TextFile, u64))| {
        total += file.text_bytes();
        let usual = (total / PARTITIONS).clamp(PARTITION_BYTES.start, PARTITION_BYTES.end);
        let most = bytes.unwrap_or(usual).max(total >> 22).max(1);
        let len = file.text_bytes().saturating_sub(start);
        let count = if file.packing == Packing::Plain { len.div_ceil(most).max(1) } else { 1 };
        let border = move |part: u64| {
            if part == count {
                u64::MAX
            } else {
                start + (u128::from(len) * u128::from(part) / u128::from(count)) as u64
            }
        };
        (0..count).map(move |part| Split {
            file: at,
            bytes: border(part)..border(part + 1),
            weight: len / count,
        })
    };
    files.iter().enumerate().flat_map(cut).collect()
}

/// Up to `len` bytes of text from `offset` on.
pub fn sample(file: &TextFile, offset: u64, len: usize) -> Res<Vec<u8>> {
    let mut text = Vec::with_capacity(len.min(file.text_bytes() as usize) + 64);
    file.open(offset)?
        .take(len as u64)
        .read_to_end(&mut text)
        .map_err(|cause| file.failed(cause))?;
    Ok(text)
}

/// The first partition that has found a reason to plan again. Those after it need not be read.
#[derive(Serialize, Deserialize)]
pub struct Abandoned {
    from: AtomicUsize,
    /// After a few starts, one goes on to the end, to find all that there is to find.
    is_allowed: bool,
}

impl Abandoned {
    pub fn new(restarts: usize) -> Self {
        Self { from: usize::MAX.into(), is_allowed: restarts < 3 }
    }

    pub fn after(&self, partition: usize) {
        self.from.fetch_min(partition, Relaxed);
    }

    /// Whether its rows are of no use.
    pub fn spoils(&self, partition: usize) -> bool {
        partition >= self.from.load(Relaxed)
    }

    pub fn skips(&self, partition: usize) -> bool {
        self.is_allowed && partition > self.from.load(Relaxed)
    }
}
