//! Tidemill's memory ledger, and chunks that move to memory-mapped disk when it binds.
//!
//! A [`Budget`] counts bytes. Whoever holds memory holds a [`Lease`] on it, drawn from a job's
//! [`Account`] and refunded on drop. Data that is finished becomes a chunk, which travels as a
//! [`ChunkRef`]. The [`Store`] moves chunks into checksummed segments on disk when asked to, and a
//! reader [pins](ChunkRef::pin) a chunk wherever it is. This crate knows nothing of tasks.
//!
//! ```
//! use tidemill_spill::{Budget, Buffer, ChunkId, Content, Need, Store};
//!
//! let budget = Budget::new(1 << 20);
//! let account = budget.account(1);
//! let store = Store::new(None, None);
//!
//! let mut buffer = Buffer::new(account.lease("ones", Buffer::footprint(4096))?, 4096)?;
//! buffer.fill(1);
//! let chunk = store.insert(ChunkId::default(), Content::Bytes(buffer), Need::Later);
//!
//! for victim in store.victims(Need::Later) {
//!     store.spill(&victim)?;
//! }
//! assert!(!chunk.is_resident());
//! let pinned = chunk.pin(|bytes| account.lease("pin", bytes))?;
//! assert_eq!(pinned.bytes(), [1; 4096]);
//! # Ok::<(), tidemill_spill::Error>(())
//! ```

mod budget;
mod buffer;
pub mod checkpoint;
mod chunk;
pub mod codec;
mod disk;
mod error;
mod lease;
mod mapping;
mod pool;
mod quota;
mod record;
mod segment;
mod store;
pub mod transfer;

pub use budget::{Account, Budget};
pub use buffer::Buffer;
pub use chunk::{ChunkId, ChunkRef, Content, Encoder, Pinned, Value};
pub use disk::DiskUsage;
pub use error::{Bytes, Error, Result};
pub use lease::{Allowance, Lease};
pub use quota::Quota;
pub use store::{Need, Store};
