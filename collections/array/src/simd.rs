//! Compiles a loop for several instruction sets, and picks one at run time.

/// Runs `$body` with the widest vectors that this processor has. All that it calls must be
/// `#[inline(always)]`. Results do not depend on the choice, since Rust never reorders or fuses
/// float operations.
macro_rules! vectorized {
    ($body:expr) => {
        $crate::simd::run(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;

#[inline(always)]
pub fn run<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        use fearless_simd::{Level, Simd};
        let level = Level::new();
        if let Some(simd) = level.as_avx512() {
            return simd.vectorize(work);
        }
        if let Some(simd) = level.as_avx2() {
            return simd.vectorize(work);
        }
    }
    work()
}

/// Asks for `bytes` to be brought into the cache. The processor does that by itself only along a
/// run of memory, and not from one short row to the next.
#[inline(always)]
pub(crate) fn prefetch(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    for line in bytes.chunks(64) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 processor has the instruction, and it changes nothing.
        #[allow(unsafe_code)]
        unsafe {
            _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().cast())
        };
    }
    let _ = bytes;
}
