//! The attributes of datasets and variables.

use std::collections::BTreeMap;
use std::fmt;

use tidemill_array::{Element, Scalar, Values};

/// Attributes by name.
pub type Attrs = BTreeMap<String, Attr>;

/// The value of an attribute. It converts from text, from a number and from a `Vec` of numbers.
#[derive(Debug, Clone, PartialEq)]
pub enum Attr {
    /// Text. A list of strings is joined by line breaks.
    Text(String),
    /// Any count of numbers, in a row.
    Numbers(Values),
}

impl Attr {
    /// The text, if it is that.
    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// The numbers, exactly. Text that spells numbers counts, since some files keep them so.
    pub fn scalars(&self) -> Vec<Scalar> {
        fn each<T: Element>(values: &Values) -> Vec<Scalar> {
            values.cast::<T>().into_iter().map(Into::into).collect()
        }
        match self {
            Self::Text(text) => {
                let words = text.split([',', ' ']).filter(|word| !word.is_empty());
                let numbers =
                    words.map(|word| word.trim_end_matches('f').parse().ok().map(Scalar::Float));
                numbers.collect::<Option<_>>().unwrap_or_default()
            }
            Self::Numbers(values) => match values.dtype().kind() {
                'u' => each::<u64>(values),
                'b' | 'i' => each::<i64>(values),
                _ => each::<f64>(values),
            },
        }
    }
}

impl From<&str> for Attr {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Attr {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl<T: Element> From<Vec<T>> for Attr {
    fn from(numbers: Vec<T>) -> Self {
        Self::Numbers(numbers.into())
    }
}

macro_rules! attrs_from {
    ($($T:ty),+) => {$(
        impl From<$T> for Attr {
            fn from(number: $T) -> Self {
                vec![number].into()
            }
        }
    )+};
}

attrs_from!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64);

impl fmt::Display for Attr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => f.write_str(text),
            Self::Numbers(values) if values.shape() == [1] => {
                f.write_str(values.to_string().trim_matches(['[', ']']))
            }
            Self::Numbers(values) => values.fmt(f),
        }
    }
}
