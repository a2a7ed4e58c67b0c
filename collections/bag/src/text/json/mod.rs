//! Parses a line of JSON into any serde type.
//!
//! The parser here is built for speed: it keeps no positions, borrows strings, and scans them sixteen
//! bytes at a time. On anything that it does not expect it gives up, and `serde_json` parses the line
//! again, to give the value or the error.
//!
//! It also takes what Python writes: `20.0` for an integer, and `NaN` and `Infinity` for floats.

use std::fmt;

use serde::de::value::{BorrowedStrDeserializer, StringDeserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, IgnoredAny, Visitor};
use wide::u8x16;

/// Less than `serde_json`'s 128, so that it decides about anything deeper.
const DEPTH_MAX: u8 = 100;

/// `None` for a blank line.
#[inline]
pub fn parse_line<T: DeserializeOwned>(keys: &mut Keys, line: &str) -> Result<Option<T>, String> {
    match quickly(keys, line) {
        Ok(value) => Ok(Some(value)),
        Err(GiveUp) => carefully(line),
    }
}

#[inline]
fn quickly<T: DeserializeOwned>(keys: &mut Keys, line: &str) -> Parsed<T> {
    parse_seeded(keys, line, std::marker::PhantomData).ok_or(GiveUp)
}

/// Runs only the quick parser. If that gives up, `seed` may have seen a part of the line.
#[inline]
pub fn parse_seeded<T>(
    keys: &mut Keys,
    line: &str,
    seed: impl for<'de> DeserializeSeed<'de, Value = T>,
) -> Option<T> {
    let mut parser = Parser { text: line, at: 0, depth: 0, keys, keys_seen: 0 };
    let value = seed.deserialize(&mut parser).ok()?;
    parser.peek().is_err().then_some(value)
}

#[cold]
fn carefully<T: DeserializeOwned>(line: &str) -> Result<Option<T>, String> {
    if line.trim().is_empty() {
        return Ok(None);
    }
    serde_json::from_str(line).map(Some).map_err(|error| {
        let why = error.to_string().replace(" at line 1 column ", " at column ");
        let is_document =
            matches!(line.trim(), "[" | "{") || (line.starts_with("[{") && error.is_data());
        match error.column() {
            _ if is_document => format!(
                "{why}; JSON Lines has one whole value on each line, as `jq -c '.[]'` writes them"
            ),
            1 => format!(
                "{why}; the line starts with {:?}",
                String::from_iter(line.chars().take(20))
            ),
            _ => why,
        }
    })
}

#[derive(Debug)]
struct GiveUp;

type Parsed<T> = Result<T, GiveUp>;

impl fmt::Display for GiveUp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("not plain JSON of this type")
    }
}

impl std::error::Error for GiveUp {}

impl de::Error for GiveUp {
    fn custom<M>(_: M) -> Self {
        Self
    }
}

/// The sign and the magnitude of a number such as `-20.0`.
#[cold]
fn whole_number(text: &str) -> Option<(bool, u64)> {
    let value: i64 = text.trim_end_matches('0').strip_suffix('.')?.parse().ok()?;
    (value != i64::MIN).then_some((value < 0, value.unsigned_abs()))
}

/// A bit for each quote, backslash and control character.
#[inline(always)]
fn special(bytes: &[u8; 16]) -> u32 {
    let (bytes, all) = (u8x16::from_array(*bytes), u8x16::splat);
    (bytes.simd_eq(all(b'"')) | bytes.simd_eq(all(b'\\')) | bytes.min(all(0x1f)).simd_eq(bytes))
        .to_bitmask()
}

/// The short keys of the last line, in order, each with its quotes and its colon. Lines are mostly
/// alike, and checking a guess is quicker than a search, whose result the processor must wait for.
#[derive(Default)]
pub struct Keys([Guess; 32]);

#[derive(Default, Clone, Copy)]
struct Guess {
    bytes: [u8; 16],
    len: usize,
}

struct Parser<'de> {
    text: &'de str,
    at: usize,
    depth: u8,
    keys: &'de mut Keys,
    keys_seen: usize,
}

impl<'de> Parser<'de> {
    #[inline(always)]
    fn byte(&self) -> Option<u8> {
        self.text.as_bytes().get(self.at).copied()
    }

    /// The next byte that is not a space.
    #[inline(always)]
    fn peek(&mut self) -> Parsed<u8> {
        loop {
            match self.byte().ok_or(GiveUp)? {
                b' ' | b'\t' => self.at += 1,
                byte => return Ok(byte),
            }
        }
    }

    #[inline(always)]
    fn expect(&mut self, byte: u8) -> Parsed<()> {
        let found = self.byte() == Some(byte) || self.peek()? == byte;
        self.at += 1;
        if found { Ok(()) } else { Err(GiveUp) }
    }

    fn word(&mut self, word: &str) -> Parsed<()> {
        let found = self.text.as_bytes()[self.at..].starts_with(word.as_bytes());
        self.at += word.len();
        if found { Ok(()) } else { Err(GiveUp) }
    }

    /// Moves to the next quote, backslash or control character, and returns it.
    #[inline(always)]
    fn scan(&mut self) -> Parsed<u8> {
        const LANES: usize = 16;
        let bytes = self.text.as_bytes();
        while let Some(lanes) = bytes.get(self.at..).and_then(<[u8]>::first_chunk) {
            if let found @ 1.. = special(lanes) {
                self.at += found.trailing_zeros() as usize;
                return Ok(lanes[found.trailing_zeros() as usize % LANES]);
            }
            self.at += LANES;
        }
        // Near the end of the line, its last bytes are looked at, less those that are behind.
        if let Some(lanes) = bytes.last_chunk::<LANES>() {
            let behind = (self.at + LANES - bytes.len()).min(LANES);
            self.at += (special(lanes) >> behind).trailing_zeros() as usize;
            return self.byte().ok_or(GiveUp);
        }
        while !matches!(self.byte().ok_or(GiveUp)?, b'"' | b'\\' | ..0x20) {
            self.at += 1;
        }
        self.byte().ok_or(GiveUp)
    }

    /// Passes over a string, and returns what is between its quotes and whether that has escapes.
    #[inline(always)]
    fn string(&mut self) -> Parsed<(&'de str, bool)> {
        self.expect(b'"')?;
        let (start, mut escaped) = (self.at, false);
        while self.scan()? != b'"' {
            self.escape()?;
            escaped = true;
        }
        self.at += 1;
        Ok((self.text.get(start..self.at - 1).ok_or(GiveUp)?, escaped))
    }

    /// Passes over a key and its colon. A key with escapes comes as an `Err`, unescaped.
    #[inline(always)]
    fn key(&mut self) -> Parsed<Result<&'de str, String>> {
        let (start, slot) = (self.at, self.keys_seen % self.keys.0.len());
        self.keys_seen += 1;
        let ahead = self.text.as_bytes().get(start..).and_then(<[u8]>::first_chunk::<16>);
        let Guess { bytes, len } = self.keys.0[slot];
        if let Some(ahead) = ahead.filter(|_| len > 0)
            && u8x16::from_array(*ahead)
                .simd_eq(u8x16::from_array(bytes))
                .to_bitmask()
                .trailing_ones() as usize
                >= len
        {
            self.at += len;
            return self.text.get(start + 1..start + len - 2).map(Ok).ok_or(GiveUp);
        }
        let key = match self.string()? {
            (plain, false) => Ok(plain),
            (escaped, true) => Err(self.unescape(escaped.len())?),
        };
        self.expect(b':')?;
        if let (Ok(key), Some(&bytes)) = (&key, ahead)
            && self.at - start == key.len() + 3
        {
            self.keys.0[slot] = Guess { bytes, len: key.len() + 3 };
        }
        Ok(key)
    }

    fn escape(&mut self) -> Parsed<()> {
        self.at += match &self.text.as_bytes()[self.at..] {
            [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
            [b'\\', b'u', digits @ ..]
                if digits.get(..4).is_some_and(|four| four.iter().all(u8::is_ascii_hexdigit)) =>
            {
                6
            }
            _ => return Err(GiveUp),
        };
        Ok(())
    }

    #[inline(always)]
    fn visit_string<V: Visitor<'de>>(&mut self, visitor: V) -> Parsed<V::Value> {
        match self.string()? {
            (plain, false) => visitor.visit_borrowed_str(plain),
            (escaped, true) => visitor.visit_string(self.unescape(escaped.len())?),
        }
    }

    /// The string of `len` bytes that has just been passed over.
    #[inline(never)]
    fn unescape(&self, len: usize) -> Parsed<String> {
        serde_json::from_str(&self.text[self.at - len - 2..self.at]).map_err(|_| GiveUp)
    }

    /// Passes over one digit or more, and returns their value if it did not overflow.
    #[inline(always)]
    fn digits(&mut self) -> Parsed<Option<u64>> {
        let (start, mut value) = (self.at, 0u64);
        while let Some(digit @ ..10) = self.byte().map(|byte| byte.wrapping_sub(b'0')) {
            value = value.wrapping_mul(10).wrapping_add(digit.into());
            self.at += 1;
        }
        if self.at == start { Err(GiveUp) } else { Ok((self.at - start < 20).then_some(value)) }
    }

    /// Passes over a number. If it is an integer that `serde_json` would not make a float of, returns
    /// whether it is negative, and its magnitude.
    #[inline(always)]
    fn number(&mut self) -> Parsed<Option<(bool, u64)>> {
        let negative = self.peek()? == b'-';
        self.at += usize::from(negative);
        let (start, is_zero) = (self.at, self.byte() == Some(b'0'));
        let magnitude = self.digits()?;
        if is_zero && self.at > start + 1 {
            return Err(GiveUp);
        }
        let whole = self.at;
        if self.byte() == Some(b'.') {
            self.at += 1;
            self.digits()?;
        }
        if matches!(self.byte(), Some(b'e' | b'E')) {
            self.at += 1;
            self.at += usize::from(matches!(self.byte(), Some(b'+' | b'-')));
            self.digits()?;
        }
        match magnitude {
            _ if self.at > whole || (negative && is_zero) => Ok(None),
            Some(magnitude) if !negative || magnitude <= i64::MAX as u64 => {
                Ok(Some((negative, magnitude)))
            }
            _ => Err(GiveUp),
        }
    }

    #[inline(always)]
    fn visit_number<V: Visitor<'de>>(&mut self, visitor: V, single: bool) -> Parsed<V::Value> {
        self.peek()?;
        let start = self.at;
        let Ok(number) = self.number() else {
            self.at = start;
            return visitor.visit_f64(self.not_finite()?);
        };
        match number {
            Some((false, magnitude)) => visitor.visit_u64(magnitude),
            Some((true, magnitude)) => visitor.visit_i64(-(magnitude as i64)),
            None => {
                let text = &self.text[start..self.at];
                let float = if single { text.parse::<f32>().map(f64::from) } else { text.parse() };
                visitor.visit_f64(float.ok().filter(|float| float.is_finite()).ok_or(GiveUp)?)
            }
        }
    }

    /// Like [`visit_number`](Self::visit_number), where a fraction of only zeroes is none.
    #[inline(always)]
    fn visit_integer<V: Visitor<'de>>(&mut self, visitor: V) -> Parsed<V::Value> {
        self.peek()?;
        let start = self.at;
        let integer = match self.number()? {
            Some(integer) => Some(integer),
            None => whole_number(&self.text[start..self.at]),
        };
        match integer.ok_or(GiveUp)? {
            (false, magnitude) => visitor.visit_u64(magnitude),
            (true, magnitude) => visitor.visit_i64(-(magnitude as i64)),
        }
    }

    #[cold]
    fn not_finite(&mut self) -> Parsed<f64> {
        let words =
            [("NaN", f64::NAN), ("Infinity", f64::INFINITY), ("-Infinity", f64::NEG_INFINITY)];
        let rest = &self.text.as_bytes()[self.at..];
        let (word, value) =
            words.into_iter().find(|(word, _)| rest.starts_with(word.as_bytes())).ok_or(GiveUp)?;
        self.at += word.len();
        Ok(value)
    }

    #[inline(always)]
    fn within<T>(
        &mut self,
        [open, close]: [u8; 2],
        visit: impl FnOnce(Members<'_, 'de>) -> Parsed<T>,
    ) -> Parsed<T> {
        self.expect(open)?;
        self.depth += 1;
        if self.depth > DEPTH_MAX {
            return Err(GiveUp);
        }
        let value = visit(Members { parser: self, close, first: true })?;
        self.depth -= 1;
        self.expect(close).map(|()| value)
    }

    #[inline(always)]
    fn skip(&mut self) -> Parsed<()> {
        match self.peek()? {
            b'"' => self.string().map(drop),
            b'0'..=b'9' => self.number().map(drop),
            _ => self.skip_other(),
        }
    }

    #[inline(never)]
    fn skip_other(&mut self) -> Parsed<()> {
        de::Deserializer::deserialize_any(self, IgnoredAny).map(drop)
    }
}

macro_rules! methods {
    ($($($method:ident($($T:ty),*))+ => |$parser:pat_param, $visitor:pat_param| $body:expr;)+) => {$($(
        #[inline(always)]
        fn $method<V: Visitor<'de>>(self, $(_: $T,)* $visitor: V) -> Parsed<V::Value> {
            let $parser = self;
            $body
        }
    )+)+};
}

type Name = &'static str;

impl<'de> de::Deserializer<'de> for &mut Parser<'de> {
    type Error = GiveUp;

    methods! {
        deserialize_any() => |parser, visitor| match parser.peek()? {
            b'"' => parser.visit_string(visitor),
            b'{' => parser.deserialize_map(visitor),
            b'[' => parser.deserialize_seq(visitor),
            b't' | b'f' => parser.deserialize_bool(visitor),
            b'n' => parser.deserialize_unit(visitor),
            _ => parser.visit_number(visitor, false),
        };
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_i8() deserialize_i16()
        deserialize_i32() deserialize_i64() => |parser, visitor| parser.visit_integer(visitor);
        deserialize_f64() => |parser, visitor| parser.visit_number(visitor, false);
        deserialize_f32() => |parser, visitor| parser.visit_number(visitor, true);
        deserialize_str() deserialize_string() deserialize_char() deserialize_identifier() => |parser, visitor| parser.visit_string(visitor);
        deserialize_bool() => |parser, visitor| {
            let value = parser.peek()? == b't';
            parser.word(if value { "true" } else { "false" }).and_then(|()| visitor.visit_bool(value))
        };
        deserialize_unit() deserialize_unit_struct(Name) => |parser, visitor| {
            parser.peek().and_then(|_| parser.word("null")).and_then(|()| visitor.visit_unit())
        };
        deserialize_option() => |parser, visitor| match parser.peek()? {
            b'n' => parser.word("null").and_then(|()| visitor.visit_none()),
            _ => visitor.visit_some(parser),
        };
        deserialize_seq() deserialize_tuple(usize) deserialize_tuple_struct(Name, usize) => |parser, visitor| {
            parser.within(*b"[]", |members| visitor.visit_seq(members))
        };
        deserialize_map() deserialize_struct(Name, &'static [Name]) => |parser, visitor| {
            parser.within(*b"{}", |members| visitor.visit_map(members))
        };
        deserialize_newtype_struct(Name) => |parser, visitor| visitor.visit_newtype_struct(parser);
        deserialize_enum(Name, &'static [Name]) => |parser, visitor| match parser.string()? {
            (name, false) => visitor.visit_enum(BorrowedStrDeserializer::new(name)),
            _ => Err(GiveUp),
        };
        deserialize_ignored_any() => |parser, visitor| parser.skip().and_then(|()| visitor.visit_unit());
        deserialize_bytes() deserialize_byte_buf() => |_, _| Err(GiveUp);
    }
}

/// The members of an array or an object.
struct Members<'a, 'de> {
    parser: &'a mut Parser<'de>,
    close: u8,
    first: bool,
}

impl Members<'_, '_> {
    /// Moves to the next member, if there is one.
    #[inline(always)]
    fn advance(&mut self) -> Parsed<bool> {
        if self.parser.peek()? == self.close {
            return Ok(false);
        }
        if !std::mem::take(&mut self.first) {
            self.parser.expect(b',')?;
        }
        Ok(true)
    }
}

impl<'de> de::SeqAccess<'de> for Members<'_, 'de> {
    type Error = GiveUp;

    #[inline(always)]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Parsed<Option<S::Value>> {
        if self.advance()? { seed.deserialize(&mut *self.parser).map(Some) } else { Ok(None) }
    }
}

impl<'de> de::MapAccess<'de> for Members<'_, 'de> {
    type Error = GiveUp;

    #[inline(always)]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Parsed<Option<S::Value>> {
        if !self.advance()? {
            return Ok(None);
        }
        self.parser.peek()?;
        match self.parser.key()? {
            Ok(plain) => seed.deserialize(BorrowedStrDeserializer::new(plain)).map(Some),
            Err(unescaped) => seed.deserialize(StringDeserializer::new(unescaped)).map(Some),
        }
    }

    #[inline(always)]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Parsed<S::Value> {
        seed.deserialize(&mut *self.parser)
    }

    // These are the defaults, which the compiler would not inline.
    #[inline(always)]
    fn next_key<K: de::Deserialize<'de>>(&mut self) -> Parsed<Option<K>> {
        self.next_key_seed(std::marker::PhantomData)
    }

    #[inline(always)]
    fn next_value<V: de::Deserialize<'de>>(&mut self) -> Parsed<V> {
        self.next_value_seed(std::marker::PhantomData)
    }
}

#[cfg(test)]
mod fuzz;
