//! One certificate, parsed without copying.

use std::net::IpAddr;
use std::time::SystemTime;

use super::Rejection;
use super::der::{self, Reader};
use super::extensions::{AltName, Extensions};
use super::name::Name;
use super::signature::PublicKey;

pub struct Certificate<'a> {
    pub der: &'a [u8],
    /// The part that `signature` covers.
    pub signed: &'a [u8],
    /// The content of the AlgorithmIdentifier.
    pub signature_algorithm: &'a [u8],
    pub signature: &'a [u8],
    /// Earlier versions have no extensions.
    pub is_v3: bool,
    pub issuer: Name<'a>,
    pub subject: Name<'a>,
    pub not_before: SystemTime,
    pub not_after: SystemTime,
    /// The whole SubjectPublicKeyInfo.
    pub key_info: &'a [u8],
    pub key: PublicKey<'a>,
    pub extensions: Extensions<'a>,
}

impl<'a> Certificate<'a> {
    pub fn parse(der: &'a [u8]) -> Result<Self, Rejection> {
        Self::read(der).map_err(Rejection::Malformed)
    }

    fn read(der: &'a [u8]) -> Result<Self, &'static str> {
        let mut input = Reader(der);
        let mut outer = input.sequence().filter(|_| input.is_empty()).ok_or("it is not DER")?;
        let signed = outer.whole(der::SEQUENCE).ok_or("bad structure")?;
        let mut body = Reader(signed).sequence().ok_or("bad structure")?;

        let version = read_version(&mut body).ok_or("bad version")?;
        if body.integer(der::INTEGER).ok_or("bad serial number")?.first() >= Some(&0x80) {
            return Err("negative serial number");
        }
        let signature_algorithm = body.read(der::SEQUENCE).ok_or("bad signature algorithm")?;
        if outer.read(der::SEQUENCE) != Some(signature_algorithm) {
            return Err("its two signature algorithms differ");
        }
        let issuer = Name::read(&mut body).ok_or("bad issuer")?;
        let mut validity = body.sequence().ok_or("bad dates")?;
        let (not_before, not_after) = validity.time().zip(validity.time()).ok_or("bad dates")?;
        let subject = Name::read(&mut body).ok_or("bad subject")?;
        let key_info = body.whole(der::SEQUENCE).ok_or("bad public key")?;
        let key = PublicKey::parse(key_info).ok_or("bad public key, or an unsupported curve")?;
        let extensions = match version {
            3 => Extensions::read(&mut body)?,
            _ => Extensions::default(),
        };
        let Some((signature, 0)) = outer.bit_string() else { return Err("bad signature encoding") };

        Ok(Self {
            der,
            signed,
            signature_algorithm,
            signature,
            is_v3: version == 3,
            issuer,
            subject,
            not_before,
            not_after,
            key_info,
            key,
            extensions,
        })
    }

    /// DNS names in lower case, and addresses. The common name is not among them: Go ignores it.
    pub fn names(&self) -> Vec<String> {
        let text = |name: &AltName<'_>| match name {
            AltName::Dns(name) => Some(crate::text::printable(&name.to_ascii_lowercase(), 255)),
            AltName::Ip(address) => Some(address.to_canonical().to_string()),
            AltName::Email(_) | AltName::Uri(_) => None,
        };
        self.extensions.alt_names.iter().filter_map(text).collect()
    }

    pub fn is_for(&self, host: &str) -> bool {
        let address = host.parse::<IpAddr>().ok().map(|address| address.to_canonical());
        self.extensions.alt_names.iter().any(|name| match (name, address) {
            (AltName::Ip(ours), Some(address)) => ours.to_canonical() == address,
            (AltName::Dns(pattern), None) => dns_name_matches(pattern, host),
            _ => false,
        })
    }
}

fn read_version(body: &mut Reader<'_>) -> Option<i64> {
    let Some(field) = body.optional(der::explicit(0))? else { return Some(1) };
    let mut field = Reader(field);
    field.small_integer(der::INTEGER).filter(|number| (0..=2).contains(number) && field.is_empty()).map(|n| n + 1)
}

/// A wildcard stands for exactly one label, the leftmost.
pub fn dns_name_matches(pattern: &str, host: &str) -> bool {
    let host = host.strip_suffix('.').unwrap_or(host);
    match (pattern.strip_prefix("*."), host.split_once('.')) {
        (Some(parent), Some((label, rest))) => !label.is_empty() && parent.eq_ignore_ascii_case(rest),
        _ => !host.is_empty() && pattern.eq_ignore_ascii_case(host),
    }
}
