//! A serializer that writes nothing, and adds up what it is shown.

use serde::de::value::Error;
use serde::ser::{self, Serialize};

#[derive(Debug, Default)]
pub(super) struct Tally {
    /// What it would take if it were laid out as it serializes, without padding.
    packed: u64,
    /// The elements of sequences, and the entries of maps.
    pub nodes: u64,
    pub maps: u64,
    /// Whether a field was skipped, or a length was not known beforehand.
    pub leaves_out: bool,
    /// Whether it has `Some` of something that is written as a null.
    pub has_some_null: bool,
    /// Whether the last thing shown was a null.
    null: bool,
}

impl Tally {
    /// Also says whether the value agreed to be serialized.
    #[inline]
    pub fn of<T: Serialize + ?Sized>(value: &T) -> (Self, bool) {
        let mut tally = Self::default();
        let serializes = value.serialize(&mut tally).is_ok();
        (tally, serializes)
    }

    /// A `tagged` type is taken to be a tree of tagged nodes, as JSON values are.
    pub fn bytes(&self, inline: usize, tagged: bool) -> u64 {
        const TAGGED_NODE: u64 = 32;
        const TREE_LEAF: u64 = 512;
        let tags = if tagged { self.nodes * TAGGED_NODE + self.maps * TREE_LEAF } else { 0 };
        (self.packed + tags).max(inline as u64)
    }

    #[inline]
    fn add(&mut self, bytes: usize) -> Result<(), Error> {
        (self.packed, self.null) = (self.packed + bytes as u64, false);
        Ok(())
    }

    /// A pointer, a length and a capacity, and a block of the allocator's.
    #[inline]
    fn heap(&mut self, len: usize) -> Result<(), Error> {
        self.add(24 + if len == 0 { 0 } else { (len + 8).next_multiple_of(16).max(32) })
    }

    #[inline]
    fn null(&mut self) -> Result<(), Error> {
        (self.packed, self.null) = (self.packed + 8, true);
        Ok(())
    }
}

macro_rules! numbers {
    ($($method:ident $T:ty),+) => {$(
        #[inline]
        fn $method(self, _: $T) -> Result<(), Error> {
            self.add(size_of::<$T>())
        }
    )+};
}

macro_rules! compounds {
    ($($method:ident($($T:ty),*) $bytes:literal;)+) => {$(
        #[inline]
        fn $method(self, $(_: $T),*) -> Result<Self, Error> {
            self.add($bytes).map(|()| self)
        }
    )+};
}

impl ser::Serializer for &mut Tally {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    numbers!(
        serialize_bool bool, serialize_char char, serialize_f32 f32, serialize_f64 f64,
        serialize_i8 i8, serialize_i16 i16, serialize_i32 i32, serialize_i64 i64, serialize_i128 i128,
        serialize_u8 u8, serialize_u16 u16, serialize_u32 u32, serialize_u64 u64, serialize_u128 u128
    );

    compounds! {
        serialize_tuple(usize) 0;
        serialize_tuple_struct(&'static str, usize) 0;
        serialize_struct(&'static str, usize) 0;
        serialize_tuple_variant(&'static str, u32, &'static str, usize) 8;
        serialize_struct_variant(&'static str, u32, &'static str, usize) 8;
    }

    #[inline]
    fn serialize_str(self, text: &str) -> Result<(), Error> {
        self.heap(text.len())
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Result<(), Error> {
        self.heap(bytes.len())
    }

    fn serialize_none(self) -> Result<(), Error> {
        self.null()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<(), Error> {
        self.add(8)?;
        value.serialize(&mut *self)?;
        self.has_some_null |= self.null;
        Ok(())
    }

    fn serialize_unit(self) -> Result<(), Error> {
        self.null()
    }

    fn serialize_unit_struct(self, _: &'static str) -> Result<(), Error> {
        self.add(0)
    }

    fn serialize_unit_variant(self, _: &'static str, _: u32, _: &'static str) -> Result<(), Error> {
        self.add(8)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        value: &T,
    ) -> Result<(), Error> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        _: &'static str,
        value: &T,
    ) -> Result<(), Error> {
        value.serialize(&mut *self)?;
        self.add(8)
    }

    #[inline]
    fn serialize_seq(self, len: Option<usize>) -> Result<Self, Error> {
        self.leaves_out |= len.is_none();
        self.nodes += len.unwrap_or(0) as u64;
        self.add(40).map(|()| self)
    }

    fn serialize_map(self, len: Option<usize>) -> Result<Self, Error> {
        // Tables and trees are about half empty.
        const SLACK: usize = 24;
        self.leaves_out |= len.is_none();
        (self.nodes, self.maps) = (self.nodes + len.unwrap_or(0) as u64, self.maps + 1);
        self.add(64 + SLACK * len.unwrap_or(0)).map(|()| self)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

macro_rules! members {
    ($($Trait:ident { $($method:ident($($Key:ty)?)),+ } $($skip:ident)?;)+) => {$(
        impl ser::$Trait for &mut Tally {
            type Ok = ();
            type Error = Error;

            $(#[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $(_: $Key,)? value: &T) -> Result<(), Error> {
                value.serialize(&mut **self)
            })+

            $(fn $skip(&mut self, _: &'static str) -> Result<(), Error> {
                self.leaves_out = true;
                Ok(())
            })?

            #[inline]
            fn end(self) -> Result<(), Error> {
                self.add(0)
            }
        }
    )+};
}

members! {
    SerializeSeq { serialize_element() };
    SerializeTuple { serialize_element() };
    SerializeTupleStruct { serialize_field() };
    SerializeTupleVariant { serialize_field() };
    SerializeMap { serialize_key(), serialize_value() };
    SerializeStruct { serialize_field(&'static str) } skip_field;
    SerializeStructVariant { serialize_field(&'static str) } skip_field;
}
