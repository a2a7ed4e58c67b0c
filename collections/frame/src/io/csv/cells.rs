//! Turns the fields of one column into an array.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, NullArray, PrimitiveArray, StringViewBuilder};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::{
    Date32Type, Decimal128Type, Float64Type, Int64Type, TimestampMicrosecondType,
};

use super::kinds::{Kind, Reading, Value, is_missing};
use super::tokens::Syntax;
use super::{dates, numbers};

/// Where a field starts and ends.
pub type Span = (u32, u32);

/// How one column of one file is read.
#[derive(Clone, Copy)]
pub struct Rule<'a> {
    pub reading: Reading,
    pub syntax: Syntax,
    pub format: Option<&'a str>,
    pub null_values: &'a [String],
}

pub struct Cells<'a> {
    pub rule: Rule<'a>,
    integers: Vec<i64>,
    wide: Vec<i128>,
    floats: Vec<f64>,
    text: StringViewBuilder,
    valid: Vec<bool>,
    pub text_bytes: usize,
}

impl Rule<'_> {
    /// The text of a field, trimmed, unless it is null. It is an error if it is not UTF-8.
    pub fn with_text<T>(
        &self,
        field: &[u8],
        read: impl FnOnce(&str) -> T,
    ) -> Result<Option<T>, ()> {
        let bytes = self.syntax.unquote(field).0;
        let text = std::str::from_utf8(&bytes).map_err(drop)?.trim();
        Ok((!is_missing(text) && !self.null_values.iter().any(|null| null == text))
            .then(|| read(text)))
    }

    /// `None` for a null.
    #[cold]
    fn parse(&self, field: &[u8]) -> Result<Option<Value>, ()> {
        let parse = |text: &str| match self.format {
            Some(format) => {
                dates::parse_with(text, format).map(|micros| Value::Whole(micros.into()))
            }
            None => self.reading.parse(text),
        };
        self.with_text(field, parse)?.map(|value| value.ok_or(())).transpose()
    }

    /// Appends a value for each field: by `quick`, which gets a field's first word, or else with care.
    #[inline(always)]
    fn fill<T: Copy + Default>(
        &self,
        (values, valid): (&mut Vec<T>, &mut Vec<bool>),
        (text, spans, misfits): (&[u8], impl ExactSizeIterator<Item = Span>, &mut Vec<usize>),
        quick: impl Fn(u64, u32) -> (T, bool),
        longer: impl Fn(&[u8]) -> Option<T>,
        from: impl Fn(Value) -> T,
    ) {
        let (first, is_plain) =
            (values.len(), self.format.is_none() && self.null_values.is_empty());
        values.resize(first + spans.len(), T::default());
        valid.resize(values.len(), true);
        let slots = values[first..].iter_mut().zip(&mut valid[first..]);
        for (row, ((value, valid), (start, end))) in slots.zip(spans).enumerate() {
            let word = u64::from_le_bytes(
                *text[start as usize..].first_chunk().expect("a block has slack"),
            );
            let (own, is_read) = quick(word, end - start);
            (*value, *valid) = (own, end > start);
            // One branch that is seldom taken, and none on whether a field is empty.
            if std::hint::select_unpredictable(is_read & is_plain, 0, end - start) != 0 {
                let field = &text[start as usize..end as usize];
                let own = longer(field).filter(|_| is_plain).or_else(|| {
                    self.parse(field).inspect_err(|()| misfits.push(row)).ok().flatten().map(&from)
                });
                (*value, *valid) = (own.unwrap_or_default(), own.is_some());
            }
        }
    }
}

fn whole(value: Value) -> i128 {
    match value {
        Value::Whole(value) => value,
        Value::Real(value) => value as i128,
    }
}

impl<'a> Cells<'a> {
    pub fn new(rule: Rule<'a>) -> Self {
        let (integers, wide, floats, valid) = Default::default();
        Self {
            rule,
            integers,
            wide,
            floats,
            text: StringViewBuilder::with_capacity(0),
            valid,
            text_bytes: 0,
        }
    }

    /// Appends some fields of a block, which is also given as `checked` if it is all UTF-8. Those that
    /// cannot be read become nulls, and their places among `spans` go to `misfits`.
    #[allow(clippy::redundant_closure, reason = "only a closure can be marked to be inlined")]
    pub fn extend(
        &mut self,
        text: &[u8],
        checked: Option<&str>,
        spans: impl ExactSizeIterator<Item = Span>,
        misfits: &mut Vec<usize>,
    ) {
        let (rule, narrow) = (self.rule, |value| whole(value) as i64);
        if rule.reading.kind == Kind::Text {
            return self.extend_text(text, checked, spans, misfits);
        }
        let (integers, input) = ((&mut self.integers, &mut self.valid), (text, spans, misfits));
        tidemill_array::simd::run(
            #[inline(always)]
            || match rule.reading.kind {
                Kind::Int => {
                    let longer = |field: &[u8]| {
                        let is_plain = matches!(field, [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..]);
                        std::str::from_utf8(field).ok()?.parse().ok().filter(|_| is_plain)
                    };
                    rule.fill(integers, input, numbers::short_integer, longer, narrow);
                }
                Kind::Float => {
                    let (point, is_usual) = (
                        if rule.reading.spelling == 2 { b',' } else { b'.' },
                        rule.reading.spelling < 2,
                    );
                    let real = |value| if let Value::Real(value) = value { value } else { 0.0 };
                    let longer = |field: &[u8]| numbers::long_float(field).filter(|_| is_usual);
                    rule.fill(
                        (&mut self.floats, integers.1),
                        input,
                        #[inline(always)]
                        |word, len| numbers::short_float(word, len, point),
                        longer,
                        real,
                    );
                }
                Kind::Date => rule.fill(
                    integers,
                    input,
                    |_, _| (0, false),
                    |field| dates::iso(field).filter(|_| field.len() == 10),
                    narrow,
                ),
                Kind::Time => rule.fill(
                    integers,
                    input,
                    |_, _| (0, false),
                    #[inline(always)]
                    |field| dates::iso(field),
                    narrow,
                ),
                Kind::Wide => rule.fill(
                    (&mut self.wide, integers.1),
                    input,
                    |_, _| (0, false),
                    |_| None,
                    whole,
                ),
                _ => rule.fill(integers, input, |_, _| (0, false), |_| None, narrow),
            },
        );
    }

    fn extend_text(
        &mut self,
        text: &[u8],
        checked: Option<&str>,
        spans: impl Iterator<Item = Span>,
        misfits: &mut Vec<usize>,
    ) {
        let Rule { syntax, null_values, .. } = self.rule;
        let is_plain = !syntax.padded && null_values.is_empty();
        for (row, (start, end)) in
            spans.map(|(start, end)| (start as usize, end as usize)).enumerate()
        {
            self.text_bytes += end - start;
            match checked {
                _ if start == end => self.text.append_null(),
                Some(all) if is_plain && Some(text[start]) != syntax.quote => {
                    self.text.append_value(&all[start..end])
                }
                _ => {
                    let (bytes, is_quoted) = syntax.unquote(&text[start..end]);
                    let value =
                        simdutf8::basic::from_utf8(&bytes).inspect_err(|_| misfits.push(row)).ok();
                    let is_null = |value: &str| {
                        !is_quoted
                            && (value.is_empty() || null_values.iter().any(|null| null == value))
                    };
                    self.text.append_option(value.filter(|value| !is_null(value)));
                }
            }
        }
    }

    /// Takes out what has been appended.
    pub fn finish(&mut self) -> ArrayRef {
        fn take<T>(values: &mut Vec<T>) -> Vec<T> {
            let next = Vec::with_capacity(values.capacity());
            std::mem::replace(values, next)
        }
        let (rows, valid) = (self.valid.len(), &self.valid[..]);
        let has_nulls = !valid.iter().fold(true, |all, &valid| all & valid);
        let nulls =
            has_nulls.then(|| NullBuffer::new(BooleanBuffer::collect_bool(rows, |row| valid[row])));
        self.valid.clear();
        self.text_bytes = 0;
        let (kind, integers) = (self.rule.reading.kind, take(&mut self.integers));
        match kind {
            Kind::Blank => Arc::new(NullArray::new(rows)),
            Kind::Bool => Arc::new(BooleanArray::new(
                BooleanBuffer::collect_bool(rows, |row| integers[row] != 0),
                nulls,
            )),
            Kind::Int => Arc::new(PrimitiveArray::<Int64Type>::new(integers.into(), nulls)),
            Kind::Wide => Arc::new(
                PrimitiveArray::<Decimal128Type>::new(take(&mut self.wide).into(), nulls)
                    .with_data_type(kind.data_type()),
            ),
            Kind::Float => {
                Arc::new(PrimitiveArray::<Float64Type>::new(take(&mut self.floats).into(), nulls))
            }
            Kind::Date => Arc::new(PrimitiveArray::<Date32Type>::new(
                integers.iter().map(|micros| micros.div_euclid(dates::DAY) as i32).collect(),
                nulls,
            )),
            Kind::Time | Kind::Zoned => Arc::new(
                PrimitiveArray::<TimestampMicrosecondType>::new(integers.into(), nulls)
                    .with_data_type(kind.data_type()),
            ),
            Kind::Text => Arc::new(self.text.finish()),
        }
    }
}
