//! A result's memory, which many tasks fill at once.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use bytemuck::Pod;
use parking_lot::Mutex;

/// Writers lock this much at a time, so that they rarely meet.
const STRIPE_BYTES: usize = 256 << 10;

pub(super) struct Canvas<T> {
    elements: Vec<T>,
    /// The vector's heap memory, which is reached only through this until the vector is taken out.
    bytes: NonNull<u8>,
    stripes: Vec<Mutex<()>>,
}

// SAFETY: the pointer is to memory that the canvas owns, and each access holds its stripe's lock.
unsafe impl<T: Send> Send for Canvas<T> {}
// SAFETY: as above.
unsafe impl<T: Send> Sync for Canvas<T> {}

impl<T: Pod> Canvas<T> {
    /// `len` zeroes, or `None` if the allocator has no room.
    pub fn new(len: usize) -> Option<Self> {
        let mut elements = bytemuck::allocation::try_zeroed_vec::<T>(len).ok()?;
        let bytes = NonNull::new(elements.as_mut_ptr().cast::<u8>())?;
        let size = len * size_of::<T>();
        #[cfg(target_os = "linux")]
        {
            const HUGE_PAGE: usize = 2 << 20;
            let skipped = bytes.align_offset(HUGE_PAGE);
            if let Some(rest @ HUGE_PAGE..) = size.checked_sub(skipped) {
                // SAFETY: the range is inside the vector, and this advice changes no content.
                let _ = unsafe {
                    let start = bytes.add(skipped).as_ptr().cast();
                    rustix::mm::madvise(
                        start,
                        rest / HUGE_PAGE * HUGE_PAGE,
                        rustix::mm::Advice::LinuxHugepage,
                    )
                };
            }
        }
        Some(Self {
            elements,
            bytes,
            stripes: (0..size.div_ceil(STRIPE_BYTES)).map(|_| Mutex::new(())).collect(),
        })
    }

    /// Calls `visit` with each stripe's part of `len` bytes at `offset`, and that part's offset in them.
    pub fn with_bytes(&self, offset: usize, len: usize, mut visit: impl FnMut(usize, &mut [u8])) {
        assert!(
            offset.checked_add(len).is_some_and(|end| end <= self.elements.len() * size_of::<T>())
        );
        let mut done = 0;
        while done < len {
            let start = offset + done;
            let part = (STRIPE_BYTES - start % STRIPE_BYTES).min(len - done);
            let _stripe = self.stripes[start / STRIPE_BYTES].lock();
            // SAFETY: the part is inside the vector and inside the locked stripe, and any bytes are
            // valid for a `Pod`.
            visit(done, unsafe {
                std::slice::from_raw_parts_mut(self.bytes.add(start).as_ptr(), part)
            });
            done += part;
        }
    }

    pub fn to_vec(&self) -> Vec<T> {
        let mut copy = vec![T::zeroed(); self.elements.len()];
        let target: &mut [u8] = bytemuck::cast_slice_mut(&mut copy);
        self.with_bytes(0, target.len(), |at, part| {
            target[at..at + part.len()].copy_from_slice(part)
        });
        copy
    }

    pub fn into_vec(self) -> Vec<T> {
        self.elements
    }
}
