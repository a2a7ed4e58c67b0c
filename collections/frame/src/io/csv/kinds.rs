//! What a column's cells may be. Each way of reading them is a bit, and each cell clears the bits of
//! those that cannot read it, so a column's type only ever widens.

use arrow::datatypes::{DataType, TimeUnit};
use serde::{Deserialize, Serialize};

use super::numbers::{self, EXACT_MAX, Number};
use super::{CsvOptions, dates};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Blank,
    Bool,
    Int,
    Wide,
    Float,
    Date,
    Time,
    Zoned,
    Text,
}

impl Kind {
    /// Narrowest first.
    pub const ALL: [Self; 9] = [
        Self::Blank,
        Self::Bool,
        Self::Int,
        Self::Wide,
        Self::Float,
        Self::Date,
        Self::Time,
        Self::Zoned,
        Self::Text,
    ];

    pub fn data_type(self) -> DataType {
        match self {
            Self::Blank => DataType::Null,
            Self::Bool => DataType::Boolean,
            Self::Int => DataType::Int64,
            Self::Wide => DataType::Decimal128(38, 0),
            Self::Float => DataType::Float64,
            Self::Date => DataType::Date32,
            Self::Time => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Zoned => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Self::Text => DataType::Utf8View,
        }
    }

    /// The kind to read a declared type as, before it is cast.
    pub fn of(of: &DataType) -> Self {
        match of {
            DataType::Boolean => Self::Bool,
            DataType::UInt64 => Self::Wide,
            DataType::Date32 | DataType::Date64 => Self::Date,
            DataType::Timestamp(TimeUnit::Nanosecond, _) => Self::Text,
            DataType::Timestamp(_, None) => Self::Time,
            _ if of.is_integer() => Self::Int,
            _ if of.is_floating() => Self::Float,
            _ => Self::Text,
        }
    }

    fn is_date(self) -> bool {
        matches!(self, Self::Date | Self::Time | Self::Zoned)
    }
}

/// A kind, in one of three spellings of numbers or of dates.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Reading {
    pub kind: Kind,
    pub spelling: u8,
    /// Then `007` is a number, and a long integer may be rounded.
    pub is_declared: bool,
}

pub enum Value {
    Whole(i128),
    Real(f64),
}

impl Reading {
    pub fn parse(self, text: &str) -> Option<Value> {
        let number = || numbers::parse(text, self.spelling, self.is_declared);
        let whole = match self.kind {
            Kind::Blank => None,
            Kind::Text => Some(0),
            Kind::Bool => match ["false", "true", "0", "1"]
                .iter()
                .position(|word| word.eq_ignore_ascii_case(text))?
            {
                2.. if !self.is_declared => None,
                at => Some(at as i128 % 2),
            },
            Kind::Int | Kind::Wide => match number()? {
                Number::Whole(value) => Some(value),
                Number::Real(value) => {
                    (self.is_declared && value.fract() == 0.0 && value.abs() < EXACT_MAX as f64)
                        .then_some(value as i128)
                }
            },
            Kind::Float => {
                return match number()? {
                    Number::Whole(value) => (self.is_declared || value.unsigned_abs() <= EXACT_MAX)
                        .then_some(Value::Real(value as f64)),
                    Number::Real(value) => Some(Value::Real(value)),
                };
            }
            Kind::Date | Kind::Time | Kind::Zoned => {
                let moment = dates::parse(text, self.spelling)?;
                let fits = moment.has_zone == (self.kind == Kind::Zoned)
                    && !(moment.has_time && self.kind == Kind::Date);
                fits.then_some(moment.micros.into())
            }
        };
        whole
            .filter(|&value| self.kind != Kind::Int || i64::try_from(value).is_ok())
            .map(Value::Whole)
    }
}

/// Whether a cell is missing, in a column that is not text.
pub fn is_missing(text: &str) -> bool {
    matches!(text, "" | "NA" | "N/A" | "n/a" | "#N/A" | "NULL" | "null" | "\\N" | "<NA>" | "NaT")
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Readings(u32);

const fn bits(kind: Kind) -> u32 {
    7 << (3 * kind as u32)
}

/// The bit of spelling 0 in every kind.
const FIRSTS: u32 = 0o111_111_111;
const NUMBERS: u32 = bits(Kind::Int) | bits(Kind::Wide) | bits(Kind::Float);
const DATES: u32 = bits(Kind::Date) | bits(Kind::Time) | bits(Kind::Zoned);

impl Readings {
    pub const ALL: Self = Self(7 * FIRSTS);

    /// Those that the options leave.
    pub fn allowed(options: &CsvOptions, declared: Option<Kind>) -> Self {
        let numbers = options.decimal_comma.map_or(7, |comma| if comma { 4 } else { 3 });
        let dates = options.day_first.map_or(7, |first| if first { 3 } else { 5 });
        let all = Self::ALL.0 & !(NUMBERS | DATES)
            | (numbers * FIRSTS) & NUMBERS
            | (dates * FIRSTS) & DATES;
        Self(all & declared.map_or(!0, bits))
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn has(self, kind: Kind, spelling: u8) -> bool {
        self.0 >> (3 * kind as u8 + spelling) & 1 == 1
    }

    /// Those that can also read a cell.
    pub fn reading(self, text: &str, is_declared: bool) -> Self {
        let (mut left, mut kept) = (self.0 & !bits(Kind::Text), self.0);
        while left != 0 && !is_missing(text) {
            let bit = left.trailing_zeros();
            let reading =
                Reading { kind: Kind::ALL[bit as usize / 3], spelling: bit as u8 % 3, is_declared };
            kept &= !(u32::from(reading.parse(text).is_none()) << bit);
            left &= left - 1;
        }
        Self(kept)
    }

    /// The spellings that can read every cell as a date, or as a number.
    fn spellings(self, dates: bool) -> u8 {
        let own = self.0 & if dates { DATES } else { NUMBERS };
        (0..3).map(|spelling| u8::from(own & FIRSTS << spelling != 0) << spelling).sum()
    }

    /// Whether the cells are dates, if two spellings would read them differently; and those two.
    pub fn doubt(self) -> Option<(bool, [u8; 2])> {
        let is_whole = self.has(Kind::Int, 0) && self.has(Kind::Int, 2) || self.has(Kind::Wide, 0);
        match (self.spellings(true), self.spellings(false)) {
            (0b110, _) => Some((true, [1, 2])),
            // `1.234` is a number either way, but `1.5e3` and `nan` are so in only one, or the same in both.
            (_, 0b111) if !is_whole && self.has(Kind::Int, 2) => Some((false, [0, 2])),
            (_, 0b110) if self.has(Kind::Int, 1) != self.has(Kind::Int, 2) => Some((false, [1, 2])),
            _ => None,
        }
    }

    /// Whether it shows that its file has the month first or decimal commas, or that it has not.
    pub fn evidence(self, dates: bool) -> Option<bool> {
        match self.spellings(dates) {
            0b100 => Some(true),
            0b010 | 0b011 => Some(false),
            _ => None,
        }
    }

    /// The spelling of a kind, if there is no doubt.
    pub fn spelling(self, kind: Kind) -> u8 {
        match kind {
            Kind::Blank | Kind::Bool | Kind::Text => 0,
            _ => self.spellings(kind.is_date()).trailing_zeros().min(2) as u8,
        }
    }
}
