//! Fuzzes the scanner against the `csv` crate, and the quick number and date parsers against the careful ones.

use super::kinds::{Kind, Reading, Value};
use super::tokens::{Syntax, Tokens};
use super::{dates, numbers};

/// Set `TIDEMILL_FUZZ` to run more cases than these.
fn cases(usual: u64) -> impl Iterator<Item = fastrand::Rng> {
    let count = std::env::var("TIDEMILL_FUZZ").ok().and_then(|count| count.parse().ok());
    (0..count.unwrap_or(usual)).map(fastrand::Rng::with_seed)
}

fn text(rng: &mut fastrand::Rng, alphabet: &[u8], len: usize) -> Vec<u8> {
    (0..len).map(|_| alphabet[rng.usize(..alphabet.len())]).collect()
}

#[test]
fn rows_and_fields_are_those_of_the_csv_crate() {
    let (syntax, mut tokens) =
        (Syntax { delimiter: b',', quote: Some(b'"'), padded: false }, Tokens::default());
    let mut compared = 0;
    for mut rng in cases(20_000) {
        let alphabets: [&[u8]; 3] =
            [b"a,\"\n\r", b"aaaaaaaaaaaaaaaaaaaaaaaab ,,\"\n", b",,,,\"\"\"\n"];
        let (alphabet, len) = (
            alphabets[rng.usize(..3)],
            if rng.u8(..20) == 0 { rng.usize(..7000) } else { rng.usize(..400) },
        );
        let mut text = text(&mut rng, alphabet, len);
        text.push(b'\n');
        tokens.scan(&text, syntax, false);
        let mut reader =
            csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(&text[..]);
        let theirs = Vec::from_iter(reader.byte_records().map(Result::unwrap));
        assert_eq!(
            tokens.rows + usize::from(tokens.is_open),
            theirs.len(),
            "{:?}",
            text.escape_ascii().to_string()
        );
        for (row, theirs) in tokens.rows(&text).zip(&theirs) {
            let fields = tokens.all_fields(row);
            assert_eq!(fields.len(), theirs.len());
            let skip = rng.usize(..fields.len());
            tokens.fields(row.start, &[skip as u32], |start, end| {
                assert_eq!(start..end, fields[skip])
            });
            // The `csv` crate keeps what follows a closing quote. Here the row is malformed.
            if !tokens.junk.iter().any(|&at| (row.start..row.end).contains(&(at as usize))) {
                assert!(fields.into_iter().map(|field| syntax.unquote(&text[field]).0).eq(theirs));
                compared += 1;
            }
        }
    }
    assert!(compared > 50_000);
}

#[test]
fn quick_numbers_are_the_careful_ones() {
    let mut read = 0;
    for mut rng in cases(200_000) {
        let (len, all) = (rng.usize(..12), text(&mut rng, b"0001234567899..-,e:/\xff", 16));
        let (word, field) =
            (u64::from_le_bytes(*all.first_chunk().unwrap()), String::from_utf8_lossy(&all[..len]));
        let careful = |kind, spelling| Reading { kind, spelling, is_declared: false }.parse(&field);
        if let (value, true) = numbers::short_integer(word, len as u32) {
            assert!(
                matches!(careful(Kind::Int, 0), Some(Value::Whole(own)) if own == value.into()),
                "{field}"
            );
        }
        let short = |point| {
            Some(numbers::short_float(word, len as u32, point)).filter(|own| own.1).map(|own| own.0)
        };
        for (value, spelling) in [
            (short(b'.'), 0),
            (short(b'.'), 1),
            (short(b','), 2),
            (numbers::long_float(&all[..len]), 0),
        ] {
            if let Some(value) = value {
                assert!(
                    matches!(careful(Kind::Float, spelling), Some(Value::Real(own)) if own == value),
                    "{field}"
                );
                assert_eq!(field.replace(',', ".").parse(), Ok(value));
                read += 1;
            }
        }
    }
    assert!(read > 50_000);
}

#[test]
fn quick_dates_are_the_careful_ones_and_none_panics() {
    let mut read = 0;
    for mut rng in cases(100_000) {
        let starts = [
            "2020-02-28 23:59:50",
            "1999-12-31",
            "3/4/20 1:05:07.25 PM +01:00",
            "5 März 2020",
            "Jan 5, 2020",
        ];
        let mut field = starts[rng.usize(..starts.len())].as_bytes().to_vec();
        for _ in 0..rng.usize(..4) {
            let at = rng.usize(..field.len());
            field[at] = text(&mut rng, b"0123456789-:/ TZ+.a", 1)[0];
        }
        let careful =
            dates::parse(&String::from_utf8_lossy(&field), rng.u8(..3)).map(|moment| moment.micros);
        if let Some(micros) = dates::iso(&field) {
            assert_eq!(Some(micros), careful);
            read += 1;
        }
    }
    assert!(read > 10_000);
}
