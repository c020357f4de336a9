//! A strict reader of DER. Every function gives `None` for an encoding that Go refuses.

use std::time::{Duration, SystemTime};

pub const BOOLEAN: u8 = 0x01;
pub const INTEGER: u8 = 0x02;
pub const BIT_STRING: u8 = 0x03;
pub const OCTET_STRING: u8 = 0x04;
pub const OID: u8 = 0x06;
pub const UTC_TIME: u8 = 0x17;
pub const GENERALIZED_TIME: u8 = 0x18;
pub const SEQUENCE: u8 = 0x30;
pub const SET: u8 = 0x31;
/// A whole NULL element.
pub const NULL: &[u8] = &[0x05, 0x00];

pub const fn implicit(number: u8) -> u8 {
    0x80 | number
}

pub const fn explicit(number: u8) -> u8 {
    0xa0 | number
}

/// The elements that are still to be read.
#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn next_is(&self, tag: u8) -> bool {
        self.0.first() == Some(&tag)
    }

    pub fn sequence(&mut self) -> Option<Self> {
        self.read(SEQUENCE).map(Reader)
    }

    /// The next element with its header, as it is signed and compared.
    pub fn whole(&mut self, tag: u8) -> Option<&'a [u8]> {
        let before = self.0;
        self.read(tag)?;
        before.get(..before.len() - self.0.len())
    }

    /// The outer `None` is a malformed element, the inner an absent one.
    pub fn optional(&mut self, tag: u8) -> Option<Option<&'a [u8]>> {
        if self.next_is(tag) { self.read(tag).map(Some) } else { Some(None) }
    }

    /// An absent one is false.
    pub fn optional_boolean(&mut self) -> Option<bool> {
        match self.optional(BOOLEAN)? {
            None | Some([0x00]) => Some(false),
            Some([0xff]) => Some(true),
            Some(_) => None,
        }
    }

    /// Big-endian two's complement, of any length.
    pub fn integer(&mut self, tag: u8) -> Option<&'a [u8]> {
        self.read(tag).filter(|bytes| !matches!(bytes, [] | [0x00, 0x00..=0x7f, ..] | [0xff, 0x80..=0xff, ..]))
    }

    pub fn small_integer(&mut self, tag: u8) -> Option<i64> {
        let bytes = self.integer(tag).filter(|bytes| bytes.len() <= 8)?;
        let sign = if *bytes.first()? >= 0x80 { -1 } else { 0 };
        Some(bytes.iter().fold(sign, |value, &byte| value << 8 | i64::from(byte)))
    }

    /// Only the shortest encoding passes, so that equal identifiers have equal bytes.
    pub fn oid(&mut self) -> Option<&'a [u8]> {
        let bytes = self.read(OID).filter(|bytes| matches!(bytes.last(), Some(..0x80)))?;
        let shortest = bytes.split_inclusive(|byte| *byte < 0x80).all(|arc| arc.first() != Some(&0x80));
        shortest.then_some(bytes)
    }

    /// The bytes, and how many bits of the last one are unused.
    pub fn bit_string(&mut self) -> Option<(&'a [u8], u8)> {
        let (&unused, bytes) = self.read(BIT_STRING)?.split_first()?;
        let padded = unused == 0 || (unused < 8 && bytes.last()? & ((1 << unused) - 1) == 0);
        padded.then_some((bytes, unused))
    }

    /// A time before 1970 reads as 1970, which is as much in the past.
    pub fn time(&mut self) -> Option<SystemTime> {
        /// 9999-12-31T23:59:59Z, which an offset could otherwise pass.
        const LATEST: i64 = 253_402_300_799;
        let (tag, mut text) = self.any()?;
        let year = match (tag, two_digits(&mut text)?) {
            (UTC_TIME, year @ 50..) => 1900 + i32::from(year),
            (UTC_TIME, year) => 2000 + i32::from(year),
            (GENERALIZED_TIME, century) => i32::from(century) * 100 + i32::from(two_digits(&mut text)?),
            _ => return None,
        };
        let month = time::Month::try_from(two_digits(&mut text)?).ok()?;
        let date = time::Date::from_calendar_date(year, month, two_digits(&mut text)?).ok()?;
        let (hour, minute) = (two_digits(&mut text)?, two_digits(&mut text)?);
        let second = if tag == UTC_TIME && !text.first()?.is_ascii_digit() { 0 } else { two_digits(&mut text)? };
        let offset = match text.split_first()? {
            (b'Z', []) => 0,
            (sign @ (b'+' | b'-'), mut rest @ [_, _, _, _]) => {
                let seconds = i64::from(two_digits(&mut rest)?) * 3600 + i64::from(two_digits(&mut rest)?) * 60;
                if *sign == b'+' { seconds } else { -seconds }
            }
            _ => return None,
        };
        let seconds = date.with_hms(hour, minute, second).ok()?.assume_utc().unix_timestamp() - offset;
        Some(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.clamp(0, LATEST).unsigned_abs()))
    }

    /// The content of the next element, which must have this tag.
    pub fn read(&mut self, tag: u8) -> Option<&'a [u8]> {
        self.any().and_then(|(found, content)| (found == tag).then_some(content))
    }

    /// The tag and content of the next element.
    pub fn any(&mut self) -> Option<(u8, &'a [u8])> {
        let (&[tag, first], rest) = self.0.split_first_chunk()?;
        let (length, rest) = match first {
            _ if tag & 0x1f == 0x1f => return None,
            0..=0x7f => (usize::from(first), rest),
            0x81..=0x84 => {
                let (digits, rest) = rest.split_at_checked(usize::from(first & 0x7f))?;
                let length = digits.iter().fold(0, |length, &digit| length << 8 | usize::from(digit));
                (length >= 0x80 && digits.first() != Some(&0)).then_some((length, rest))?
            }
            _ => return None,
        };
        let (content, rest) = rest.split_at_checked(length)?;
        self.0 = rest;
        Some((tag, content))
    }
}

fn two_digits(text: &mut &[u8]) -> Option<u8> {
    let (&[tens @ b'0'..=b'9', ones @ b'0'..=b'9'], rest) = text.split_first_chunk()? else { return None };
    *text = rest;
    Some((tens - b'0') * 10 + (ones - b'0'))
}
