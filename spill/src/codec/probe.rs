//! Finds out whether `bincode` can read a type back, by making up one value for each way through it.

use serde::Serialize;
use serde::de::value::{Error, U32Deserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Error as _, Visitor};

use super::measure::Tally;

/// A type with more ways through its enums than this, or deeper, or recursive, is not looked into.
const WAYS_MAX: usize = 128;
const DEPTH_MAX: usize = 24;

/// What probing a type has shown.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// Every value reads itself back without being told what comes next.
    Plain,
    /// Some part has to be told, as a JSON value does.
    Tagged,
    /// It refused a made-up value, or has too many ways through it.
    Unknown,
}

pub(super) fn kind<T: Serialize + DeserializeOwned>() -> Kind {
    let mut probe = Probe::default();
    for _ in 0..WAYS_MAX {
        (probe.enums_met, probe.depth) = (0, 0);
        // A type's own code may not expect made-up values.
        let sample =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| T::deserialize(&mut probe)));
        let Ok(Ok(sample)) = sample else {
            return if probe.was_asked { Kind::Tagged } else { Kind::Unknown };
        };
        // A field that is read but never written shows only in a round trip.
        let comes_back =
            || super::encode(&sample).and_then(|bytes| super::decode::<T>(&bytes)).is_ok();
        if !Tally::of(&sample).0.leaves_out && !comes_back() {
            return Kind::Unknown;
        }
        while probe.choices.pop_if(|(chosen, variants)| *chosen + 1 >= *variants).is_some() {}
        match probe.choices.last_mut() {
            Some((chosen, _)) => *chosen += 1,
            None => return Kind::Plain,
        }
    }
    Kind::Unknown
}

#[derive(Default)]
struct Probe {
    /// For each enum on this way through the type, the variant to make and how many it has.
    choices: Vec<(usize, usize)>,
    enums_met: usize,
    depth: usize,
    was_asked: bool,
}

/// So many members of a compound.
struct Members<'a>(&'a mut Probe, usize);

impl Probe {
    fn deeper<T>(&mut self, make: impl FnOnce(&mut Self) -> Result<T, Error>) -> Result<T, Error> {
        self.depth += 1;
        let made = if self.depth > DEPTH_MAX { Err(Error::custom("too deep")) } else { make(self) };
        self.depth -= 1;
        made
    }

    fn members<'de, V: Visitor<'de>>(&mut self, len: usize, visitor: V) -> Result<V::Value, Error> {
        self.deeper(|probe| visitor.visit_seq(Members(probe, len)))
    }
}

macro_rules! makes {
    ($($method:ident($($argument:ident: $T:ty),*) => |$probe:pat_param, $visitor:pat_param| $made:expr;)+) => {$(
        fn $method<V: Visitor<'de>>(self, $($argument: $T,)* $visitor: V) -> Result<V::Value, Error> {
            let $probe = self;
            $made
        }
    )+};
    }

macro_rules! leaves {
    ($($method:ident $visit:ident $value:expr),+) => {
        makes!($($method() => |_, visitor| visitor.$visit($value);)+);
    };
}

impl<'de> de::Deserializer<'de> for &mut Probe {
    type Error = Error;

    leaves!(
        deserialize_bool visit_bool true, deserialize_char visit_char 'a',
        deserialize_f32 visit_f32 1.0, deserialize_f64 visit_f64 1.0,
        deserialize_i8 visit_i8 1, deserialize_i16 visit_i16 1, deserialize_i32 visit_i32 1,
        deserialize_i64 visit_i64 1, deserialize_i128 visit_i128 1,
        deserialize_u8 visit_u8 1, deserialize_u16 visit_u16 1, deserialize_u32 visit_u32 1,
        deserialize_u64 visit_u64 1, deserialize_u128 visit_u128 1,
        deserialize_str visit_str "a", deserialize_string visit_str "a",
        deserialize_bytes visit_bytes b"a", deserialize_byte_buf visit_bytes b"a"
    );

    makes! {
        deserialize_unit() => |_, visitor| visitor.visit_unit();
        deserialize_unit_struct(_name: &'static str) => |_, visitor| visitor.visit_unit();
        deserialize_option() => |probe, visitor| probe.deeper(|probe| visitor.visit_some(probe));
        deserialize_newtype_struct(_name: &'static str) => |probe, visitor| probe.deeper(|probe| visitor.visit_newtype_struct(probe));
        deserialize_seq() => |probe, visitor| probe.members(1, visitor);
        deserialize_tuple(len: usize) => |probe, visitor| probe.members(len, visitor);
        deserialize_tuple_struct(_name: &'static str, len: usize) => |probe, visitor| probe.members(len, visitor);
        deserialize_struct(_name: &'static str, fields: &'static [&'static str]) => |probe, visitor| probe.members(fields.len(), visitor);
        deserialize_map() => |probe, visitor| probe.deeper(|probe| visitor.visit_map(Members(probe, 1)));
        deserialize_enum(_name: &'static str, variants: &'static [&'static str]) => |probe, visitor| {
            probe.deeper(|probe| visitor.visit_enum(Members(probe, variants.len())))
        };
        deserialize_any() => |probe, _| {
            probe.was_asked = true;
            Err(Error::custom("it has to be told what comes next"))
        };
    }

    serde::forward_to_deserialize_any!(identifier ignored_any);

    fn is_human_readable(&self) -> bool {
        false
    }
}

impl<'de> de::SeqAccess<'de> for Members<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let Some(left) = self.1.checked_sub(1) else { return Ok(None) };
        self.1 = left;
        seed.deserialize(&mut *self.0).map(Some)
    }
}

impl<'de> de::MapAccess<'de> for Members<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(&mut *self.0)
    }
}

impl<'de, 'a> de::EnumAccess<'de> for Members<'a> {
    type Error = Error;
    type Variant = &'a mut Probe;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), Error> {
        let Members(probe, variants) = self;
        if probe.enums_met == probe.choices.len() {
            probe.choices.push((0, variants));
        }
        let (chosen, _) = probe.choices[probe.enums_met];
        probe.enums_met += 1;
        Ok((seed.deserialize(U32Deserializer::<Error>::new(chosen as u32))?, probe))
    }
}

impl<'de> de::VariantAccess<'de> for &mut Probe {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self)
    }

    makes! {
        tuple_variant(len: usize) => |probe, visitor| probe.members(len, visitor);
        struct_variant(fields: &'static [&'static str]) => |probe, visitor| probe.members(fields.len(), visitor);
    }
}
