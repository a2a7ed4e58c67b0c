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
pub(crate) fn run<R>(work: impl FnOnce() -> R) -> R {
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
