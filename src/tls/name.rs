//! Distinguished names: the user that a subject stands for, and the text that people see.

use std::borrow::Cow;

use super::der::{self, Reader};
use super::x509::Certificate;
use crate::text::printable;

const COMMON_NAME: &[u8] = &[0x55, 4, 3];
const ORGANIZATION: &[u8] = &[0x55, 4, 10];
/// 1.3.6.1.4.1.57683.2, where Kubernetes keeps a user's UID.
const KUBERNETES_UID: &[u8] = &[0x2b, 6, 1, 4, 1, 0x83, 0xc2, 0x53, 2];
/// Longer than any honest name, and short enough for a log line.
const SHOWN_CHARACTERS: usize = 300;

/// What the apiserver reads from a client certificate. Nothing here is trimmed, escaped or verified.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Subject {
    /// The last CN. May be empty.
    pub common_name: String,
    pub organizations: Vec<String>,
    pub uids: Vec<String>,
}

impl Subject {
    /// `None` for a malformed certificate.
    pub fn of(der: &[u8]) -> Option<Self> {
        let name = Certificate::parse(der).ok()?.subject;
        let all = |oid| name.values(oid).map(str::to_owned);
        Some(Self {
            common_name: all(COMMON_NAME).last().unwrap_or_default(),
            organizations: all(ORGANIZATION).collect(),
            uids: all(KUBERNETES_UID).collect(),
        })
    }
}

pub struct Name<'a> {
    /// Names are equal when these bytes are.
    pub der: &'a [u8],
    attributes: Vec<(&'a [u8], Cow<'a, str>)>,
}

impl<'a> Name<'a> {
    pub fn read(reader: &mut Reader<'a>) -> Option<Self> {
        let der = reader.whole(der::SEQUENCE)?;
        let mut sets = Reader(der).sequence()?;
        let mut attributes = Vec::new();
        while !sets.is_empty() {
            let mut set = Reader(sets.read(der::SET)?);
            while !set.is_empty() {
                let mut attribute = set.sequence()?;
                let oid = attribute.oid()?;
                let (tag, value) = attribute.any()?;
                attributes.push((oid, decode_string(tag, value)?));
            }
        }
        Some(Self { der, attributes })
    }

    /// Such as `O=system:nodes, CN=system:node:a`, safe to print.
    pub fn text(&self) -> String {
        let parts: Vec<String> = self.attributes.iter().map(|(oid, value)| format!("{}={value}", label(oid))).collect();
        printable(&parts.join(", "), SHOWN_CHARACTERS)
    }

    fn values(&self, wanted: &'static [u8]) -> impl Iterator<Item = &str> {
        self.attributes.iter().filter(move |(oid, _)| *oid == wanted).map(|(_, value)| &**value)
    }
}

fn decode_string(tag: u8, value: &[u8]) -> Option<Cow<'_, str>> {
    const UTF8: u8 = 12;
    const NUMERIC: u8 = 18;
    const PRINTABLE: u8 = 19;
    const TELETEX: u8 = 20;
    const IA5: u8 = 22;
    const BMP: u8 = 30;
    let valid = match tag {
        UTF8 => true,
        NUMERIC => value.iter().all(|byte| byte.is_ascii_digit() || *byte == b' '),
        PRINTABLE => value.iter().all(|byte| byte.is_ascii_alphanumeric() || b" '()+,-./:=?*&".contains(byte)),
        // Latin-1, as since Go 1.25. Before, Go took the bytes as they were, which is the same for ASCII.
        TELETEX => return Some(value.iter().copied().map(char::from).collect()),
        IA5 => value.is_ascii(),
        BMP => {
            let (pairs, []) = value.as_chunks() else { return None };
            let units = pairs.strip_suffix(&[[0, 0]]).unwrap_or(pairs).iter().map(|&pair| u16::from_be_bytes(pair));
            let is_character = |unit: &u16| !matches!(unit, 0xfdd0..=0xfdef | 0xfffe..);
            return units.map(|unit| char::from_u32(Some(unit).filter(is_character)?.into())).collect();
        }
        _ => false,
    };
    str::from_utf8(value).ok().filter(|_| valid).map(Cow::Borrowed)
}

fn label(oid: &[u8]) -> &'static str {
    match oid {
        COMMON_NAME => "CN",
        ORGANIZATION => "O",
        KUBERNETES_UID => "UID",
        [0x55, 4, 5] => "serialNumber",
        [0x55, 4, 6] => "C",
        [0x55, 4, 7] => "L",
        [0x55, 4, 8] => "ST",
        [0x55, 4, 11] => "OU",
        [0x09, 0x92, 0x26, 0x89, 0x93, 0xf2, 0x2c, 0x64, 1, 25] => "DC",
        [0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 9, 1] => "emailAddress",
        _ => "other",
    }
}
