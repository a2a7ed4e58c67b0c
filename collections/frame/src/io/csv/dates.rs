//! Dates and times as people write them.

use chrono::{Datelike, NaiveDate};

const SECOND: i64 = 1_000_000;
pub const DAY: i64 = 86_400 * SECOND;
const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];

pub struct Moment {
    /// Since 1970, in UTC if it has a zone.
    pub micros: i64,
    pub has_time: bool,
    pub has_zone: bool,
}

#[inline(always)]
fn days(year: u32, month: u32, day: u32) -> Option<i64> {
    const DAYS_BEFORE_1970: i32 = 719_163;
    Some(
        (NaiveDate::from_ymd_opt(year as i32, month, day)?.num_days_from_ce() - DAYS_BEFORE_1970)
            .into(),
    )
}

/// The digits of eight bytes, two by two, if the bytes are like `pattern`, whose digits are zeros.
#[inline(always)]
fn pairs(bytes: &[u8], pattern: &[u8; 8]) -> Option<[u8; 8]> {
    let word = u64::from_le_bytes(bytes.try_into().ok()?) ^ u64::from_le_bytes(*pattern);
    let slack = u64::from_le_bytes(pattern.map(|byte| if byte == b'0' { 0x76 } else { 0x7f }));
    ((word.wrapping_add(slack) | word) & 0x8080_8080_8080_8080 == 0)
        .then(|| (word.wrapping_mul(10) + (word >> 8)).to_le_bytes())
}

/// `2020-03-04`, or that with ` 05:06:07`, in microseconds.
#[inline(always)]
pub fn iso(text: &[u8]) -> Option<i64> {
    let (date, day) =
        (pairs(text.get(..8)?, b"0000-00-")?, pairs(text.get(2..10)?, b"00-00-00")?[6]);
    let start =
        days(u32::from(date[0]) * 100 + u32::from(date[2]), date[5].into(), day.into())? * DAY;
    let Some((b' ' | b'T', time)) = text[10..].split_first() else {
        return (text.len() == 10).then_some(start);
    };
    let [hour, _, _, minute, _, _, second, _] = pairs(time, b"00:00:00")?.map(i64::from);
    (hour < 24 && minute < 60 && second < 60)
        .then_some(start + (hour * 3600 + minute * 60 + second) * SECOND)
}

struct Rest<'a>(&'a str);

impl<'a> Rest<'a> {
    fn run(&mut self, belongs: fn(&u8) -> bool) -> &'a str {
        let own;
        (own, self.0) = self.0.split_at(self.0.bytes().take_while(belongs).count());
        own
    }

    fn number(&mut self, lens: std::ops::RangeInclusive<usize>) -> Option<i64> {
        Some(self.run(u8::is_ascii_digit))
            .filter(|digits| lens.contains(&digits.len()))?
            .parse()
            .ok()
    }

    fn eat(&mut self, word: &str) -> bool {
        let found = self.0.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word));
        self.0 = &self.0[if found { word.len() } else { 0 }..];
        found
    }

    fn word(&mut self) -> &'a str {
        if self.0.starts_with(|c: char| c.is_ascii_digit()) {
            self.run(u8::is_ascii_digit)
        } else {
            self.run(u8::is_ascii_alphabetic)
        }
    }

    fn date(&mut self, spelling: u8) -> Option<i64> {
        let is_gap = |byte: &u8| b"-/., ".contains(byte);
        let (a, gap, b, other_gap, c) = (
            self.word(),
            self.run(is_gap),
            self.word(),
            self.run(is_gap),
            self.run(u8::is_ascii_digit),
        );
        let small = |text: &str| text.parse::<u32>().ok().filter(|_| text.len() <= 2);
        let named = |text: &str| {
            let is_it = |month: &&str| {
                text.len() >= 3
                    && month.get(..text.len()).is_some_and(|start| start.eq_ignore_ascii_case(text))
            };
            MONTHS.iter().position(is_it).map(|at| at as u32 + 1)
        };
        let year = |text: &str| match (text.len(), text.parse::<u32>().ok()?) {
            (4, year) => Some(year),
            (2, year) => Some(year + if year < 69 { 2000 } else { 1900 }),
            _ => None,
        };
        match (named(a), named(b)) {
            _ if gap.len() > 2 || other_gap.len() > 2 => None,
            (Some(month), _) => days(year(c)?, month, small(b)?),
            (_, Some(month)) if a.len() == 4 => days(year(a)?, month, small(c)?),
            (_, Some(month)) => days(year(c)?, month, small(a)?),
            _ if gap != other_gap || !matches!(gap, "-" | "/" | ".") => None,
            _ if a.len() == 4 => days(year(a)?, small(b)?, small(c)?),
            // Otherwise versions, and dates that start with a short year, would pass.
            _ if c.len() == 2 && (gap == "-" || (gap == "." && a.len() + b.len() < 4)) => None,
            _ if spelling == 2 => days(year(c)?, small(a)?, small(b)?).filter(|_| gap != "."),
            _ => days(year(c)?, small(b)?, small(a)?)
                .filter(|_| spelling == 1 || small(a) == small(b)),
        }
    }

    fn time(&mut self) -> Option<i64> {
        let (mut hour, minute) = (self.number(1..=2)?, self.eat(":").then(|| self.number(2..=2))??);
        let (second, mut micros) = (if self.eat(":") { self.number(2..=2)? } else { 0 }, 0);
        if self.eat(".") || self.eat(",") {
            // A finer time would be rounded, so it is left as text.
            let digits = Some(self.run(u8::is_ascii_digit))
                .filter(|digits| !digits.is_empty())?
                .trim_end_matches('0');
            micros =
                10i64.pow(6u32.checked_sub(digits.len() as u32)?) * digits.parse().unwrap_or(0);
        }
        self.run(|byte| *byte == b' ');
        if let Some(half) = ["AM", "PM"].into_iter().position(|half| self.eat(half)) {
            hour = Some(hour).filter(|hour| (1..=12).contains(hour))? % 12 + 12 * half as i64;
        }
        self.run(|byte| *byte == b' ');
        (hour < 24 && minute < 60 && second < 60)
            .then_some((hour * 3600 + minute * 60 + second) * SECOND + micros)
    }

    fn offset(&mut self) -> Option<i64> {
        let is_utc = ["Z", "UTC", "GMT"].into_iter().any(|name| self.eat(name));
        let Some(sign) = ["+", "-"].into_iter().position(|sign| self.eat(sign)) else {
            return is_utc.then_some(0);
        };
        let digits = self.run(|byte| byte.is_ascii_digit() || *byte == b':').replace(':', "");
        let both = digits.parse::<i64>().ok()?
            * match digits.len() {
                2 => 100,
                4 => 1,
                _ => return None,
            };
        (both / 100 < 24 && both % 100 < 60)
            .then_some((both / 100 * 60 + both % 100) * 60 * SECOND * (1 - 2 * sign as i64))
    }
}

/// Spelling 0 takes only dates that can be read one way. 1 takes the day first, and 2 the month.
pub fn parse(text: &str, spelling: u8) -> Option<Moment> {
    let mut rest = Rest(text);
    let mut moment = Moment {
        micros: rest.date(spelling)? * DAY,
        has_time: !rest.0.is_empty(),
        has_zone: false,
    };
    if moment.has_time {
        moment.micros +=
            ["T", ", ", " "].into_iter().any(|gap| rest.eat(gap)).then(|| rest.time())??;
        moment.has_zone = !rest.0.is_empty();
    }
    if moment.has_zone {
        moment.micros -= rest.offset()?;
    }
    rest.0.is_empty().then_some(moment)
}

/// Whether a `strftime` format has a time of day, and whether it has a zone.
pub fn format_has(format: &str) -> Option<(bool, bool)> {
    use chrono::format::{Fixed, Item, Numeric};
    let items = chrono::format::StrftimeItems::new(format).parse().ok()?;
    let is_zone = |item: &Item<'_>| {
        matches!(
            item,
            Item::Fixed(Fixed::TimezoneOffset | Fixed::TimezoneOffsetColon | Fixed::RFC3339)
        )
    };
    let is_time = |item: &Item<'_>| {
        matches!(item, Item::Numeric(Numeric::Hour | Numeric::Hour12 | Numeric::Timestamp, _))
    };
    Some((items.iter().any(|item| is_time(item) || is_zone(item)), items.iter().any(is_zone)))
}

pub fn parse_with(text: &str, format: &str) -> Option<i64> {
    let mut parsed = chrono::format::Parsed::new();
    chrono::format::parse(&mut parsed, text, chrono::format::StrftimeItems::new(format)).ok()?;
    if parsed.timestamp().is_none() {
        // What the format leaves out is the start of the month or of the hour. What it has stays.
        let _ = (parsed.set_minute(0), parsed.hour_mod_12().is_none().then(|| parsed.set_hour(0)));
        let _ = parsed.month().map(|_| parsed.set_day(1));
    }
    let offset = parsed.offset().unwrap_or(0);
    Some(
        parsed.to_naive_datetime_with_offset(offset).ok()?.and_utc().timestamp_micros()
            - i64::from(offset) * SECOND,
    )
}
