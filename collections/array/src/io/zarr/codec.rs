//! The steps from a stored chunk to its elements. Each writes into a buffer that is leased and of known size,
//! whatever the data claims.

use half::slice::HalfFloatSliceExt;
use serde::{Deserialize, Serialize};

use super::blosc;
use crate::DType;
use crate::copy::{swap_bytes, unshuffle};
use crate::expr::kernels;
use crate::number::for_dtype;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Step {
    Zlib,
    Gzip,
    Zstd,
    Blosc,
    Lz4,
    Crc32c,
    Unshuffle(usize),
    Swap(usize),
    Cast(DType, DType),
    /// Widens half-precision floats.
    Half,
    /// A running sum.
    Delta(DType),
    /// Of `f64`.
    Unscale {
        scale: f64,
        offset: f64,
    },
}

impl Step {
    pub fn is_in_place(self) -> bool {
        matches!(self, Self::Crc32c | Self::Swap(_) | Self::Delta(_) | Self::Unscale { .. })
    }

    /// The bytes of each element that it makes, if it changes that.
    pub fn element_bytes(self) -> usize {
        match self {
            Self::Cast(from, to) => from.size().max(to.size()),
            _ => 0,
        }
    }

    /// Takes a step that [is in place](Self::is_in_place), and returns the new length.
    pub fn in_place(self, bytes: &mut [u8]) -> Result<usize, String> {
        match self {
            Self::Crc32c => {
                let checked = bytes
                    .split_last_chunk()
                    .filter(|(data, sum)| crc32c::crc32c(data) == u32::from_le_bytes(**sum));
                return checked
                    .map(|(data, _)| data.len())
                    .ok_or_else(|| "it fails its checksum".into());
            }
            Self::Swap(size) => swap_bytes(bytes, size),
            Self::Delta(dtype) => for_dtype!(dtype, T;
                integer => running(bytes, T::wrapping_add)?,
                float => running(bytes, |sum: T, x: T| sum + x)?,
            ),
            Self::Unscale { scale, offset } => {
                typed::<f64>(bytes)?.iter_mut().for_each(|x| *x = *x / scale + offset)
            }
            _ => unreachable!("{self:?} needs a second buffer"),
        }
        Ok(bytes.len())
    }

    /// Takes any other step, into the start of `out`, and returns the length there.
    pub fn apply(self, input: &[u8], out: &mut [u8]) -> Result<usize, String> {
        let failed = |why: &dyn std::fmt::Display| {
            format!("{} cannot decode it: {why}", format!("{self:?}").to_lowercase())
        };
        let room = out.len();
        let resized = |from: usize, to: usize| {
            let fitting = room >= input.len() / from * to && input.len().is_multiple_of(from);
            fitting.then_some(input.len() / from * to).ok_or_else(|| String::from(WRONG_SIZE))
        };
        match self {
            Self::Zlib => libdeflater::Decompressor::new()
                .zlib_decompress(input, out)
                .map_err(|why| failed(&why)),
            Self::Gzip => libdeflater::Decompressor::new()
                .gzip_decompress(input, out)
                .map_err(|why| failed(&why)),
            Self::Zstd => zstd::bulk::decompress_to_buffer(input, out).map_err(|why| failed(&why)),
            Self::Blosc => {
                blosc::decompress(input, out).ok_or_else(|| failed(&"it is damaged or too long"))
            }
            Self::Lz4 => lz4_flex::block::decompress_into(input.get(4..).unwrap_or_default(), out)
                .map_err(|why| failed(&why)),
            Self::Unshuffle(size) => {
                resized(size, size).inspect(|&len| unshuffle(input, size, 0, &mut out[..len]))
            }
            Self::Cast(from, to) => resized(from.size(), to.size())
                .inspect(|&len| kernels::cast(from, to)(&[input], &mut out[..len])),
            Self::Half => resized(2, 4).inspect(|&len| {
                half::slice::HalfBitsSliceExt::reinterpret_cast::<half::f16>(
                    bytemuck::cast_slice::<u8, u16>(input),
                )
                .convert_to_f32_slice(bytemuck::cast_slice_mut(&mut out[..len]));
            }),
            _ => unreachable!("{self:?} is in place"),
        }
    }
}

pub(super) const WRONG_SIZE: &str = "it does not have the size of a chunk";

fn typed<T: bytemuck::Pod>(bytes: &mut [u8]) -> Result<&mut [T], String> {
    bytemuck::try_cast_slice_mut(bytes).map_err(|_| WRONG_SIZE.into())
}

fn running<T: bytemuck::Pod>(bytes: &mut [u8], add: impl Fn(T, T) -> T) -> Result<(), String> {
    typed(bytes)?.iter_mut().fold(T::zeroed(), |sum, x: &mut T| {
        *x = add(sum, *x);
        *x
    });
    Ok(())
}
