//! The CF conventions: packing, missing values, and what a coordinate stands for.

use tidemill_array::{Array, DType, Scalar};
use tidemill_runtime::{Error, Result};

use crate::{Attr, Attrs};

/// What NetCDF leaves in a float that was never written, unless the variable names another value.
const UNWRITTEN: f64 = 9.969_209_968_386_869e36;

/// Turns stored numbers into the values that they stand for, with NaN where one is missing, and
/// takes the attributes that said how out of `attrs`. The labels of a dimension are never missing.
pub(crate) fn decode(mut raw: Array, attrs: &mut Attrs, is_index: bool) -> Result<Array> {
    let stored = raw.dtype();
    if stored == DType::I8 && attrs.get("dtype") == Some(&"bool".into()) {
        attrs.remove("dtype");
        return Ok(raw.astype(DType::Bool));
    }
    let unsigned =
        attrs.remove("_Unsigned").map(|attr| attr.to_string().eq_ignore_ascii_case("true"));
    if let Some(unsigned) = unsigned.filter(|_| stored.is_integer()) {
        raw = raw.astype(
            DType::of_kind(if unsigned { 'u' } else { 'i' }, stored.size()).expect("an integer"),
        );
    }
    // An attribute of the stored type is read with the same sign as the data.
    let numbers = |attr: &Attr| match attr {
        Attr::Numbers(values) if values.dtype() == stored => {
            tidemill_array::Values::from_bytes(raw.dtype(), values.shape(), &values.bytes())
                .map_or_else(|_| Vec::new(), |values| Attr::Numbers(values).scalars())
        }
        other => other.scalars(),
    };

    let (scale, offset) = (attrs.remove("scale_factor"), attrs.remove("add_offset"));
    let dtype_of =
        |attr: &Attr| if let Attr::Numbers(values) = attr { values.dtype() } else { DType::F64 };
    let unpacked =
        scale.iter().chain(&offset).map(dtype_of).fold(raw.dtype().to_float(), DType::promote);
    let is_packed = scale.is_some() || offset.is_some();
    let fill = attrs.remove("_FillValue").or_else(|| stored.is_float().then(|| UNWRITTEN.into()));
    let mut markers: Vec<Scalar> =
        fill.iter().chain(&attrs.remove("missing_value")).flat_map(numbers).collect();
    markers.retain(|marker| !is_index && !matches!(marker, Scalar::Float(value) if value.is_nan()));
    markers.dedup();
    let is_changed = is_packed || !markers.is_empty();

    // A marker is found in one pass among floats, if those tell it and all stored numbers apart.
    let mut values = raw.astype(if stored.is_float() { stored } else { unpacked });
    let mut missing = Vec::new();
    for marker in markers {
        let is_whole = !matches!(marker, Scalar::Float(value) if value.fract() != 0.0);
        if stored.is_float() || (stored.is_integer() && stored.size() < 8 && is_whole) {
            values = values.nan_if(marker)?;
        } else {
            missing.push(raw.equal(marker)?);
        }
    }
    values = values.astype(unpacked);
    if let Some(scale) = scale {
        values = values * one_number("scale_factor", &scale)?;
    }
    if let Some(offset) = offset {
        values = values + one_number("add_offset", &offset)?;
    }

    for (name, low, high) in [
        ("valid_range", Some(0), Some(1)),
        ("valid_min", Some(0), None),
        ("valid_max", None, Some(0)),
    ] {
        let Some(attr) = attrs.remove(name) else { continue };
        // Bounds are in stored numbers, but files that give floats for packed integers mean values.
        let bounded = if is_packed && stored.is_integer() && dtype_of(&attr).is_float() {
            &values
        } else {
            &raw
        };
        let bounds = numbers(&attr);
        let bound = |at: Option<usize>| bounds.get(at?).copied();
        missing.extend(bound(low).map(|low| bounded.less(low)).transpose()?);
        missing.extend(bound(high).map(|high| bounded.greater(high)).transpose()?);
    }

    let mut missing = missing.into_iter().filter(|_| !is_index);
    match missing.next() {
        Some(first) => missing.try_fold(first, |any, next| any | next)?.r#where(f64::NAN, values),
        None => Ok(if is_changed { values } else { raw }),
    }
}

fn one_number(name: &str, attr: &Attr) -> Result<Scalar> {
    match attr.scalars()[..] {
        [number] => Ok(number),
        _ => Err(Error::format(format_args!("its `{name}` is `{attr}`, which is not one number"))),
    }
}

/// Whether a coordinate goes round in 360 degrees.
pub(crate) fn is_longitude(name: &str, attrs: &Attrs) -> bool {
    match attrs.get("units").and_then(Attr::text).map(str::to_lowercase) {
        Some(units) => {
            units.starts_with("degree")
                && (units.ends_with("east")
                    || units.ends_with("_e")
                    || name.to_lowercase().starts_with("lon"))
        }
        None => ["lon", "longitude"].contains(&&*name.to_lowercase()),
    }
}

/// What a coordinate measures.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is what its name says")]
pub enum AxisKind {
    Time,
    Latitude,
    Longitude,
}

impl AxisKind {
    /// How sure it is that the coordinate `name` is of this kind: most if it says so, less if its
    /// units do, least if only its name does, and `None` if nothing does.
    pub(crate) fn evidence(self, name: &str, attrs: &Attrs) -> Option<u8> {
        let text =
            |key| attrs.get(key).and_then(Attr::text).unwrap_or_default().trim().to_lowercase();
        let units = text("units");
        let in_degrees = |letter| {
            units
                .strip_prefix("degree")
                .is_some_and(|rest| rest.trim_start_matches(['s', '_', ' ']).starts_with(letter))
        };
        let (axis, standard_name, by_units, names): (_, _, _, &[_]) = match self {
            Self::Time => (
                "t",
                "time",
                units.contains(" since ") || units.contains(" as %y"),
                &["time", "valid_time"],
            ),
            Self::Latitude => ("y", "latitude", in_degrees('n'), &["lat", "latitude", "y"]),
            Self::Longitude => ("x", "longitude", in_degrees('e'), &["lon", "longitude", "x"]),
        };
        let says_so = text("axis") == axis || text("standard_name") == standard_name;
        [names.contains(&name.to_lowercase().as_str()), by_units, says_so]
            .iter()
            .rposition(|&holds| holds)
            .map(|rank| rank as u8)
    }
}
