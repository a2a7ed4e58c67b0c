//! Calls to the Blosc library, in the forms that use no global state and no threads.

#![allow(unsafe_code)]

use blosc_src::{blosc_cbuffer_validate, blosc_compress_ctx, blosc_decompress_ctx};

pub(super) const BLOCK_BYTES: usize = 256 << 10;

/// Decodes `input` to the start of `out`, and returns its length.
pub(super) fn decompress(input: &[u8], out: &mut [u8]) -> Option<usize> {
    let mut len = 0;
    // SAFETY: the first call reads no more than the length it is given, and checks that the header claims just
    // that length, which is what makes the second safe. That writes no more than the length it is given.
    let written = unsafe {
        if blosc_cbuffer_validate(input.as_ptr().cast(), input.len(), &raw mut len) != 0
            || len > out.len()
        {
            return None;
        }
        blosc_decompress_ctx(input.as_ptr().cast(), out.as_mut_ptr().cast(), len, 1)
    };
    (usize::try_from(written) == Ok(len)).then_some(len)
}

/// Shuffles elements of `size` bytes and compresses them with LZ4.
pub(super) fn compress(input: &[u8], size: usize, level: u8, out: &mut [u8]) -> Option<usize> {
    // SAFETY: both buffers go with their lengths, and the name ends in a zero.
    let written = unsafe {
        blosc_compress_ctx(
            level.into(),
            1,
            size,
            input.len(),
            input.as_ptr().cast(),
            out.as_mut_ptr().cast(),
            out.len(),
            c"lz4".as_ptr(),
            0,
            1,
        )
    };
    usize::try_from(written).ok().filter(|&len| len > 0)
}
