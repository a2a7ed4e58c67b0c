//! Aligned bytes that carry their own lease.

use std::fmt;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use memmap2::MmapMut;

use crate::{Budget, Error, Lease, Result};

/// From this size up a buffer is a mapping of its own, so that freeing it lowers resident memory
/// whatever the allocator does.
const MAPPED_BYTES_MIN: usize = 64 << 10;
const MAPPED_GRANULE: usize = 16 << 10;

/// Bytes aligned for any number type, with the lease that pays for them.
pub struct Buffer {
    memory: Memory,
    len: usize,
    /// Whether it is a mapping that has not been used before.
    is_fresh: bool,
    lease: Lease,
}

enum Memory {
    Heap(Vec<u128>),
    Mapped(MmapMut),
}

impl Memory {
    #[inline]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Heap(words) => bytemuck::cast_slice(words),
            Self::Mapped(map) => map,
        }
    }

    fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Heap(Vec::new()))
    }
}

/// Bytes that the program holds. Their pages serve the next result when it lets go of them.
struct Detached {
    memory: Memory,
    len: usize,
    budget: Budget,
}

impl AsRef<[u8]> for Detached {
    fn as_ref(&self) -> &[u8] {
        &self.memory.bytes()[..self.len]
    }
}

impl Drop for Detached {
    fn drop(&mut self) {
        if let Memory::Mapped(map) = self.memory.take() {
            self.budget.pool().put(map);
            self.budget.trim();
        }
    }
}

impl Buffer {
    /// The bytes to lease for a buffer of `len`.
    pub fn footprint(len: usize) -> u64 {
        let granule = if len < MAPPED_BYTES_MIN { size_of::<u128>() } else { MAPPED_GRANULE };
        len.checked_next_multiple_of(granule).unwrap_or(len) as u64
    }

    /// A buffer of `len` bytes. A large one is recycled, so it may hold old data.
    ///
    /// # Errors
    /// [`Error::Allocation`] if the operating system has no memory to give.
    ///
    /// # Panics
    /// If `lease` is smaller than the [footprint](Self::footprint).
    pub fn new(lease: Lease, len: usize) -> Result<Self> {
        let bytes = Self::footprint(len);
        assert!(lease.bytes() >= bytes, "`{}` is smaller than its buffer", lease.name());
        let (memory, is_fresh) = if len < MAPPED_BYTES_MIN {
            // Not `vec![0; n]`: `calloc` bypasses the allocator's per-thread cache.
            (Memory::Heap(std::iter::repeat_n(0, len.div_ceil(size_of::<u128>())).collect()), false)
        } else {
            let taken = lease.account().budget().pool().take(bytes as usize);
            let (map, is_fresh) = taken.map_err(|cause| Error::Allocation { bytes, cause })?;
            (Memory::Mapped(map), is_fresh)
        };
        Ok(Self { memory, len, is_fresh, lease })
    }

    /// The bytes as numbers.
    ///
    /// # Panics
    /// If the length is not a multiple of the number's size.
    pub fn typed<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(self)
    }

    /// The bytes as numbers, to write.
    ///
    /// # Panics
    /// If the length is not a multiple of the number's size.
    pub fn typed_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self)
    }

    /// Shortens the buffer. Its memory and its lease stay as they are.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Asks for all its pages at once, which costs less than a fault for each if all will be written.
    pub fn populate(&self) {
        if let (Memory::Mapped(_map), true) = (&self.memory, self.is_fresh) {
            // Only advice, which older kernels refuse.
            #[cfg(target_os = "linux")]
            let _ = _map.advise_range(memmap2::Advice::PopulateWrite, 0, self.len);
        }
    }

    /// The lease that pays for this buffer.
    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    /// The bytes, for a holder outside the budget, and the lease that has paid for them so far.
    pub fn detach(mut self) -> (impl AsRef<[u8]> + Send + 'static, Lease) {
        let none = self.lease.beside(self.lease.name(), 0);
        let budget = self.lease.account().budget().clone();
        (
            Detached { memory: self.memory.take(), len: self.len, budget },
            std::mem::replace(&mut self.lease, none),
        )
    }

    pub(crate) fn lease_mut(&mut self) -> &mut Lease {
        &mut self.lease
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory.bytes()[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.memory {
            Memory::Heap(words) => &mut bytemuck::cast_slice_mut(words)[..self.len],
            Memory::Mapped(map) => &mut map[..self.len],
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Memory::Mapped(map) = self.memory.take() {
            // Counted as idle before the refund, so that the bytes are never counted nowhere.
            self.lease.account().budget().pool().put(map);
            self.lease.shrink_to(0);
            self.lease.account().budget().trim();
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer(`{}`, {} bytes)", self.lease.name(), self.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_buffers_are_reused_and_give_way_to_leases() {
        let budget = Budget::new(4 << 20);
        let account = budget.account(1);
        let buffer = || Buffer::new(account.lease("tile", 1 << 20).unwrap(), 1 << 20).unwrap();

        buffer()[0] = 9;
        assert_eq!((budget.leased(), budget.idle()), (0, 1 << 20));
        assert_eq!(buffer()[0], 9);

        let _all = account.lease("all", 4 << 20).unwrap();
        assert_eq!(budget.idle(), 0);
    }

    #[test]
    fn detached_bytes_outlive_their_lease() {
        let budget = Budget::new(4 << 20);
        let lease = budget.account(1).lease("tile", 1 << 20).unwrap();
        let mut buffer = Buffer::new(lease, 1 << 20).unwrap();
        buffer[0] = 9;
        buffer.truncate(2);
        let (bytes, lease) = buffer.detach();
        assert_eq!(budget.leased(), 1 << 20);
        drop(lease);
        assert_eq!((budget.leased(), budget.idle(), bytes.as_ref()), (0, 0, &[9, 0][..]));
    }

    #[test]
    fn detached_bytes_are_recycled_only_while_there_is_work_and_room() {
        let budget = Budget::new(4 << 20);
        let account = budget.account(1);
        let buffer = || Buffer::new(account.lease("tile", 1 << 20).unwrap(), 1 << 20).unwrap();
        let [first, second, third] = [(); 3].map(|()| buffer().detach().0);

        drop(first);
        assert_eq!(budget.idle(), 1 << 20);
        budget.set_outside(3 << 20);
        drop(second);
        assert_eq!(budget.idle(), 1 << 20);
        budget.release_idle();
        drop(third);
        assert_eq!(budget.idle(), 0);
    }
}
