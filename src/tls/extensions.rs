//! The extensions of a certificate that bear on whether it is valid.

use std::net::IpAddr;

use super::constraints::NameConstraints;
use super::der::{self, Reader};
use super::policy::Policies;
use super::uri::Uri;

const AUTHORITY_INFO_ACCESS: &[u8] = &[0x2b, 6, 1, 5, 5, 7, 1, 1];
const SERVER_AUTH: &[u8] = &[0x2b, 6, 1, 5, 5, 7, 3, 1];
const CLIENT_AUTH: &[u8] = &[0x2b, 6, 1, 5, 5, 7, 3, 2];
const ANY_USAGE: &[u8] = &[0x55, 29, 37, 0];

/// The end of a connection that a certificate stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    Client,
    Server,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AltName<'a> {
    Dns(&'a str),
    Ip(IpAddr),
    Email(&'a str),
    Uri(Uri<'a>),
}

#[derive(Default)]
pub struct Extensions<'a> {
    /// `None` without basic constraints.
    pub is_ca: Option<bool>,
    pub max_intermediates: Option<usize>,
    /// There is a key usage, and signing certificates is not in it.
    pub forbids_signing: bool,
    pub alt_names: Vec<AltName<'a>>,
    pub name_constraints: Option<NameConstraints<'a>>,
    pub has_unknown_critical: bool,
    pub policies: Policies<'a>,
    extended_usages: Vec<&'a [u8]>,
}

impl<'a> Extensions<'a> {
    /// Reads what follows the public key in a version 3 certificate.
    pub fn read(body: &mut Reader<'a>) -> Result<Self, &'static str> {
        let mut extensions = Self::default();
        for unique_id in [der::implicit(1), der::implicit(2)] {
            body.optional(unique_id).ok_or("bad unique identifier")?;
        }
        let Some(field) = body.optional(der::explicit(3)).ok_or("bad extensions")? else { return Ok(extensions) };
        let mut list = Reader(field).sequence().ok_or("bad extensions")?;
        let mut seen = Vec::new();
        while !list.is_empty() {
            seen.push(list.sequence().and_then(|extension| extensions.add(extension)).ok_or("bad extension")?);
        }
        seen.sort_unstable();
        if seen.windows(2).any(|pair| pair[0] == pair[1]) {
            return Err("an extension appears twice");
        }
        Ok(extensions)
    }

    pub fn allows(&self, usage: Usage) -> bool {
        let wanted = match usage {
            Usage::Client => CLIENT_AUTH,
            Usage::Server => SERVER_AUTH,
        };
        self.extended_usages.is_empty() || self.extended_usages.iter().any(|&oid| oid == wanted || oid == ANY_USAGE)
    }

    /// Returns the extension's identifier.
    fn add(&mut self, mut extension: Reader<'a>) -> Option<&'a [u8]> {
        let oid = extension.oid()?;
        let critical = extension.optional_boolean()?;
        let mut value = Reader(extension.read(der::OCTET_STRING)?);
        let mut understood = true;
        match oid {
            // Key identifiers and links are hints, which RFC 5280 forbids to be critical.
            [0x55, 29, 14 | 35] | AUTHORITY_INFO_ACCESS if critical => return None,
            [0x55, 29, 14] => _ = value.read(der::OCTET_STRING)?,
            [0x55, 29, 35] => _ = value.sequence()?.optional(der::implicit(0))?,
            [0x55, 29, 31] => distribution_points(value.sequence()?)?,
            AUTHORITY_INFO_ACCESS => access_methods(value.sequence()?)?,
            [0x55, 29, 15] => self.key_usage(value.bit_string()?.0),
            [0x55, 29, 17] => {
                self.alt_names = alt_names(value.sequence()?)?;
                understood = !self.alt_names.is_empty();
            }
            [0x55, 29, 19] => self.basic_constraints(value.sequence()?)?,
            [0x55, 29, 30] => understood = self.name_constraints.insert(NameConstraints::read(value)?).understood,
            [0x55, 29, 32] => self.policies.read_list(value.sequence()?)?,
            [0x55, 29, 33] => self.policies.read_mappings(value.sequence()?)?,
            [0x55, 29, 36] => self.policies.read_constraints(value.sequence()?)?,
            [0x55, 29, 37] => {
                let mut usages = value.sequence()?;
                while !usages.is_empty() {
                    self.extended_usages.push(usages.oid()?);
                }
            }
            [0x55, 29, 54] => self.policies.read_inhibit_any(value)?,
            _ => understood = false,
        }
        self.has_unknown_critical |= critical && !understood;
        Some(oid)
    }

    fn key_usage(&mut self, bits: &[u8]) {
        const CERTIFICATE_SIGNING: u8 = 0x04;
        let first = bits.first().copied().unwrap_or(0);
        let any = first != 0 || bits.get(1).is_some_and(|second| second & 0x80 != 0);
        self.forbids_signing = any && first & CERTIFICATE_SIGNING == 0;
    }

    fn basic_constraints(&mut self, mut fields: Reader<'_>) -> Option<()> {
        self.is_ca = Some(fields.optional_boolean()?);
        if fields.next_is(der::INTEGER) {
            self.max_intermediates = Some(usize::try_from(fields.small_integer(der::INTEGER)?).ok()?);
        }
        Some(())
    }
}

/// Only their form is checked: neither Go nor we fetch revocation lists.
fn distribution_points(mut points: Reader<'_>) -> Option<()> {
    while !points.is_empty() {
        if let Some(name) = points.sequence()?.optional(der::explicit(0))? {
            Reader(name).read(der::explicit(0))?;
        }
    }
    Some(())
}

fn access_methods(mut methods: Reader<'_>) -> Option<()> {
    while !methods.is_empty() {
        methods.sequence()?.oid()?;
    }
    Some(())
}

fn alt_names(mut list: Reader<'_>) -> Option<Vec<AltName<'_>>> {
    let mut names = Vec::new();
    while !list.is_empty() {
        let (tag, value) = list.any()?;
        names.push(match tag {
            0x81 => AltName::Email(ascii(value)?),
            0x82 => AltName::Dns(ascii(value)?),
            0x86 => AltName::Uri(Uri::parse(ascii(value)?)?),
            0x87 => AltName::Ip(ip_address(value)?),
            _ => continue,
        });
    }
    Some(names)
}

pub fn ascii(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|text| text.is_ascii())
}

pub fn ip_address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}
