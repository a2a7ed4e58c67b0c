//! NumPy's `.npy` format.

use std::path::Path;

use tidemill_runtime::{Error, InputFile, Result};

use super::{Flat, Placement, Save};
use crate::region::Dims;
use crate::{Array, DType};

const MAGIC: &[u8] = b"\x93NUMPY";
/// Far more than any header of a plain array needs.
const HEADER_BYTES_MAX: usize = 64 << 10;

#[derive(Debug, PartialEq)]
struct Header {
    dtype: DType,
    big_endian: bool,
    column_major: bool,
    shape: Dims,
    data_offset: usize,
}

/// Reads a header from the first bytes of a file. Its text is a Python dictionary with three keys.
fn parse(start: &[u8]) -> Result<Header, String> {
    let (text_offset, text_len) = match start.strip_prefix(MAGIC).ok_or("it is not a .npy file")? {
        [1, _, a, b, ..] => (10, usize::from(u16::from_le_bytes([*a, *b]))),
        [2 | 3, _, a, b, c, d, ..] => (12, u32::from_le_bytes([*a, *b, *c, *d]) as usize),
        [major @ (0 | 4..), minor, ..] => {
            return Err(format!("it has the unknown .npy version {major}.{minor}"));
        }
        _ => return Err("it is truncated".into()),
    };
    let data_offset = text_offset + text_len;
    let text = start.get(text_offset..data_offset).ok_or(match data_offset {
        ..=HEADER_BYTES_MAX => "it is truncated",
        _ => "its header is longer than 64 KiB",
    })?;
    let text: String = String::from_utf8_lossy(text).replace('"', "'").split_whitespace().collect();
    let value = |key: &str| text.split_once(&format!("'{key}':")).map(|(_, value)| value);
    let between = |key, open, close| Some(value(key)?.strip_prefix(open)?.split_once(close)?.0);
    let damaged = |key| format!("its header has no valid `{key}`");

    if value("descr").is_some_and(|value| value.starts_with('[')) {
        return Err("it holds records, and only arrays of numbers can be read".into());
    }
    let descr = between("descr", '\'', '\'').ok_or_else(|| damaged("descr"))?;
    let mut code = descr.trim_start_matches(['<', '>', '|', '=']).chars();
    let dtype = code.next().and_then(|kind| DType::of_kind(kind, code.as_str().parse().ok()?));
    let lens = between("shape", '(', ')').ok_or_else(|| damaged("shape"))?.split_terminator(',');
    Ok(Header {
        dtype: dtype.ok_or_else(|| format!("its type `{descr}` is not one that can be read"))?,
        big_endian: descr.starts_with('>'),
        column_major: match value("fortran_order") {
            Some(value) if value.starts_with("True") => true,
            Some(value) if value.starts_with("False") => false,
            _ => return Err(damaged("fortran_order")),
        },
        shape: lens
            .map(|len| len.trim_end_matches('L').parse().map_err(|_| damaged("shape")))
            .collect::<Result<_, _>>()?,
        data_offset,
    })
}

fn print(dtype: DType, shape: &[usize]) -> Vec<u8> {
    let (order, kind, size) =
        (if dtype.size() == 1 { '|' } else { '<' }, dtype.kind(), dtype.size());
    let lens: String = shape.iter().map(|len| format!("{len},")).collect();
    let text =
        format!("{{'descr': '{order}{kind}{size}', 'fortran_order': False, 'shape': ({lens}), }}");
    let width = (text.len() + 11).next_multiple_of(64) - 11;
    [MAGIC, &[1, 0], &(width as u16 + 1).to_le_bytes(), format!("{text:width$}\n").as_bytes()]
        .concat()
}

impl Array {
    /// The array in a `.npy` file. Only its header is read now.
    ///
    /// # Errors
    /// If the file is missing, truncated, of another format, or holds something other than numbers.
    pub fn from_npy(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (file, opened) = InputFile::new(path)?;
        let mut start = vec![0; file.size().min(HEADER_BYTES_MAX as u64) as usize];
        file.read_at(&opened, &mut start, 0)?;
        let Header { dtype, big_endian, column_major, mut shape, data_offset } = parse(&start)
            .map_err(|why| Error::format(format_args!("cannot read {}: {why}", path.display())))?;
        if column_major {
            shape.reverse();
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy().into();
        let placement = Placement { offset: data_offset as u64, record_bytes: None, big_endian };
        let array = Flat { name, file, shape, dtype, placement }.into_array()?;
        Ok(if column_major { array.t() } else { array })
    }

    /// The lazy writing of the array to a `.npy` file, in bounded memory.
    pub fn to_npy(&self, path: impl AsRef<Path>) -> Save {
        let header = print(self.dtype(), self.shape());
        let placement =
            Placement { offset: header.len() as u64, record_bytes: None, big_endian: false };
        Save::new(path, vec![(0, header)], vec![(self.clone(), placement)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_reads_back_and_no_change_to_it_panics() {
        let mut random = fastrand::Rng::with_seed(1);
        for dtype in DType::ALL {
            let shape: Dims = (0..random.usize(..5)).map(|_| random.usize(..1 << 20)).collect();
            let bytes = print(dtype, &shape);
            let expected = Header {
                dtype,
                big_endian: false,
                column_major: false,
                shape,
                data_offset: bytes.len(),
            };
            assert_eq!(parse(&bytes), Ok(expected));
            assert_eq!(bytes.len() % 64, 0);
            for _ in 0..5000 {
                let mut changed = bytes.clone();
                for _ in 0..random.u8(1..4) {
                    changed[random.usize(..bytes.len())] =
                        random.choice(*b"'(),:[<9 \xff\0\x02").unwrap();
                }
                changed.truncate(random.usize(..4 * bytes.len()));
                assert!(
                    parse(&changed).is_ok_and(|header| header.data_offset <= changed.len())
                        || parse(&changed).is_err()
                );
            }
        }
    }
}
