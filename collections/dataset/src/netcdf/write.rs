//! Writes classic NetCDF. The header fixes where every element goes, so tasks write in any order.

use std::path::Path;

use tidemill_array::copy::swap_bytes;
use tidemill_array::{Array, DType, Placement, Save, Values};
use tidemill_runtime::{Error, Result};

use crate::variable::Variable;
use crate::{Attr, Attrs, Dataset, Labels};

/// The types by their codes, which count from 1. Code 2 is text, and those past 6 are CDF-5's.
const TYPES: [Option<DType>; 11] = {
    use DType::*;
    [
        Some(I8),
        None,
        Some(I16),
        Some(I32),
        Some(F32),
        Some(F64),
        Some(U8),
        Some(U16),
        Some(U32),
        Some(I64),
        Some(U64),
    ]
};
const CLASSIC_TYPES: u32 = 6;
/// Data starts on a page, so that tasks rarely share one.
const DATA_ALIGNMENT: u64 = 4096;

struct Header {
    bytes: Vec<u8>,
    /// Whether it is CDF-5, whose counts have 64 bits.
    wide: bool,
    /// Whether anything was written that only CDF-5 can hold.
    needs_wide: bool,
}

impl Header {
    fn word(&mut self, word: u32) {
        self.bytes.extend(word.to_be_bytes());
    }

    fn count(&mut self, count: u64) {
        self.needs_wide |= count > i32::MAX as u64;
        self.bytes.extend(&count.to_be_bytes()[if self.wide { 0 } else { 4 }..]);
    }

    fn padded(&mut self, count: usize, bytes: &[u8]) {
        self.count(count as u64);
        self.bytes.extend(bytes);
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
    }

    fn name(&mut self, name: &str) -> Result<()> {
        let starts_well = name.starts_with(|first: char| {
            first.is_alphanumeric() || first == '_' || !first.is_ascii()
        });
        if !starts_well
            || name.len() > 256
            || name.ends_with(' ')
            || name.contains(|c: char| c == '/' || c.is_control())
        {
            return Err(Error::invalid(format_args!("NetCDF does not allow the name {name:?}")));
        }
        self.padded(name.len(), name.as_bytes());
        Ok(())
    }

    fn list(&mut self, tag: u32, len: usize) {
        self.word(if len == 0 { 0 } else { tag });
        self.count(len as u64);
    }

    fn dtype(&mut self, name: &str, dtype: DType) -> Result<()> {
        let stored = if dtype == DType::Bool { DType::I8 } else { dtype };
        let code = TYPES.iter().position(|&known| known == Some(stored));
        let code = 1 + code.ok_or_else(|| {
            Error::invalid(format_args!("NetCDF cannot hold `{name}`, which is {dtype}"))
        })? as u32;
        self.needs_wide |= code > CLASSIC_TYPES;
        self.word(code);
        Ok(())
    }

    fn attrs(&mut self, attrs: &Attrs) -> Result<()> {
        self.list(0x0c, attrs.len());
        for (name, attr) in attrs {
            self.name(name)?;
            match attr {
                Attr::Text(text) => {
                    self.word(2);
                    self.padded(text.len(), text.as_bytes());
                }
                Attr::Numbers(values) => {
                    let values = narrowed(values);
                    self.dtype(name, values.dtype())?;
                    let mut bytes = values.bytes().into_owned();
                    if cfg!(target_endian = "little") {
                        swap_bytes(&mut bytes, values.dtype().size());
                    }
                    self.padded(bytes.len() / values.dtype().size(), &bytes);
                }
            }
        }
        Ok(())
    }

    /// The header of a file whose data starts at `offset`, and where each variable then is.
    fn of(
        dataset: &Dataset,
        variables: &[Variable],
        wide: bool,
        mut offset: u64,
    ) -> Result<(Self, Vec<u64>)> {
        let mut header = Self {
            bytes: vec![b'C', b'D', b'F', if wide { 5 } else { 2 }],
            wide,
            needs_wide: false,
        };
        header.count(0);
        let all = Dataset { variables: variables.into(), ..Dataset::default() };
        let sizes = all.sizes();
        header.list(0x0a, sizes.len());
        for &(dim, len) in &sizes {
            if len == 0 {
                return Err(Error::invalid(format_args!(
                    "classic NetCDF cannot hold the empty dimension `{dim}`"
                )));
            }
            header.name(dim)?;
            header.count(len as u64);
        }
        header.attrs(&dataset.attrs)?;
        header.list(0x0b, variables.len());
        let mut offsets = Vec::new();
        for variable in variables {
            header.name(&variable.name)?;
            header.count(variable.dims.len() as u64);
            for size in variable.sizes() {
                header
                    .count(sizes.iter().position(|known| *known == size).expect("it was listed")
                        as u64);
            }
            header.attrs(&variable.attrs)?;
            if variable.text.is_some() {
                header.word(2)
            } else {
                header.dtype(&variable.name, variable.data().dtype())?
            }
            let bytes = variable.data().nbytes().next_multiple_of(4);
            header.count(bytes);
            header.bytes.extend(offset.to_be_bytes());
            offsets.push(offset);
            offset += bytes;
        }
        Ok((header, offsets))
    }
}

/// Whole numbers in 32 bits if they fit, so that labels and attributes do not call for CDF-5.
fn narrowed(values: &Values) -> Values {
    let narrow = (values.dtype() == DType::I64)
        .then(|| values.cast::<i32>())
        .filter(|narrow| narrow.mapv(i64::from) == values.cast::<i64>());
    narrow.map_or_else(|| values.clone(), Values::from)
}

/// A variable as a classic file holds it.
fn classic(mut variable: Variable, is_coord: bool) -> Result<Variable> {
    if let Some(Labels::Text(strings)) =
        variable.text.as_ref().map(|_| variable.labels()).transpose()?
    {
        let len = strings.iter().map(String::len).max().unwrap_or(0).max(1);
        let bytes: Vec<u8> = strings
            .iter()
            .flat_map(|text| text.bytes().chain(std::iter::repeat(0)).take(len))
            .collect();
        let letters =
            Array::from_ndarray(bytes).reshape([variable.data().shape(), &[len]].concat())?;
        variable.attrs.insert("_Encoding".into(), "utf-8".into());
        return Ok(variable
            .with_dims([variable.dims.clone(), vec![format!("string{len}")]].concat(), letters));
    }
    if is_coord && variable.data().dtype() == DType::I64 && variable.dims.len() <= 1 {
        Variable::load([&variable])?;
    }
    if let Some(known) = variable.known().filter(|_| is_coord) {
        variable = variable.with_values(narrowed(known));
    }
    let (key, attr): (_, Attr) = match variable.data().dtype() {
        DType::F32 if !is_coord => ("_FillValue", f32::NAN.into()),
        DType::F64 if !is_coord => ("_FillValue", f64::NAN.into()),
        DType::Bool => ("dtype", "bool".into()),
        _ => return Ok(variable),
    };
    variable.attrs.entry(key.into()).or_insert(attr);
    Ok(variable)
}

pub(crate) fn save(dataset: &Dataset, path: &Path) -> Result<Save> {
    let variables = dataset
        .encoded()?
        .into_iter()
        .enumerate()
        .map(|(at, variable)| classic(variable, at < dataset.coords.len()))
        .collect::<Result<Vec<_>>>()?;
    let (draft, _) = Header::of(dataset, &variables, true, 0)?;
    let start = (draft.bytes.len() as u64).next_multiple_of(DATA_ALIGNMENT);
    let (header, offsets) = Header::of(dataset, &variables, draft.needs_wide, start)?;

    let (mut fixed, mut parts) = (vec![(0, header.bytes)], Vec::new());
    for (data, offset) in variables.iter().map(|variable| variable.data().clone()).zip(offsets) {
        let padding = data.nbytes().next_multiple_of(4) - data.nbytes();
        fixed.push((offset + data.nbytes(), vec![0; padding as usize]));
        parts.push((data, Placement { offset, record_bytes: None, big_endian: true }));
    }
    Ok(Save::new(path, fixed, parts))
}
