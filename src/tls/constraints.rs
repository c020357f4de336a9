//! Name constraints: the names that a CA may vouch for. A name that cannot be compared is refused.

use std::net::IpAddr;

use ipnet::IpNet;

use super::der::{self, Reader};
use super::extensions::{AltName, ascii, ip_address};

pub struct NameConstraints<'a> {
    permitted: Vec<Subtree<'a>>,
    excluded: Vec<Subtree<'a>>,
    /// False if a kind of name is constrained that Go does not check, such as a directory name.
    pub understood: bool,
}

enum Subtree<'a> {
    Dns(&'a str),
    Ip(IpNet),
    Email(&'a str),
    Uri(&'a str),
}

impl<'a> NameConstraints<'a> {
    pub fn read(mut value: Reader<'a>) -> Option<Self> {
        let mut fields = value.sequence()?;
        let permitted = fields.optional(der::explicit(0))?.unwrap_or_default();
        let excluded = fields.optional(der::explicit(1))?.unwrap_or_default();
        if !value.is_empty() || !fields.is_empty() || (permitted.is_empty() && excluded.is_empty()) {
            return None;
        }
        let mut understood = true;
        let permitted = subtrees(Reader(permitted), &mut understood)?;
        let excluded = subtrees(Reader(excluded), &mut understood)?;
        Some(Self { permitted, excluded, understood })
    }

    /// How many comparisons `allow` makes at most.
    pub fn size(&self) -> usize {
        self.permitted.len() + self.excluded.len()
    }

    pub fn allow(&self, name: AltName<'_>) -> bool {
        let well_formed = match name {
            AltName::Dns(name) => is_domain(name),
            AltName::Email(address) => mailbox(address).is_some(),
            AltName::Ip(_) | AltName::Uri(_) => true,
        };
        let mut permitted = self.permitted.iter().filter_map(|subtree| subtree.holds(name, false)).peekable();
        well_formed
            && !self.excluded.iter().any(|subtree| subtree.holds(name, true) == Some(true))
            && (permitted.peek().is_none() || permitted.any(|holds| holds))
    }
}

impl Subtree<'_> {
    /// `None` for a name of another kind. A name that may or may not be inside gives `in_doubt`.
    fn holds(&self, name: AltName<'_>, in_doubt: bool) -> Option<bool> {
        Some(match (self, name) {
            (Self::Ip(network), AltName::Ip(address)) => network.contains(&address),
            (Self::Dns(domain), AltName::Dns(name)) => {
                is_within(name, domain) || (in_doubt && wildcard_reaches(name, domain))
            }
            (Self::Email(constraint), AltName::Email(address)) => match (mailbox(address), mailbox(constraint)) {
                (Some(address), Some(only)) => address.0 == only.0 && address.1.eq_ignore_ascii_case(only.1),
                (Some((_, host)), None) if !constraint.contains('@') => is_within(host, constraint),
                _ => in_doubt,
            },
            (Self::Uri(domain), AltName::Uri(uri)) => uri.domain.map_or(in_doubt, |host| is_within(host, domain)),
            _ => return None,
        })
    }
}

fn subtrees<'a>(mut list: Reader<'a>, understood: &mut bool) -> Option<Vec<Subtree<'a>>> {
    let domain = |bytes| ascii(bytes).filter(|text| is_domain(text.strip_prefix('.').unwrap_or(text)));
    let mut subtrees = Vec::new();
    while !list.is_empty() {
        let (tag, value) = list.sequence()?.any()?;
        subtrees.push(match tag {
            0x81 if value.contains(&b'@') => Subtree::Email(ascii(value)?),
            0x81 => Subtree::Email(domain(value)?),
            0x82 => Subtree::Dns(domain(value)?),
            0x86 => Subtree::Uri(domain(value).filter(|text| text.parse::<IpAddr>().is_err())?),
            0x87 => {
                let (address, mask) = value.split_at(value.len() / 2);
                Subtree::Ip(IpNet::with_netmask(ip_address(address)?, ip_address(mask)?).ok()?)
            }
            _ => {
                *understood = false;
                continue;
            }
        });
    }
    Some(subtrees)
}

/// A leading dot in `domain` leaves the domain itself out.
fn is_within(name: &str, domain: &str) -> bool {
    let Some(at) = name.len().checked_sub(domain.len()) else { return false };
    let Some((before, tail)) = name.split_at_checked(at) else { return false };
    let on_boundary = if domain.starts_with('.') { at > 0 } else { at == 0 || before.ends_with('.') };
    domain.is_empty() || (on_boundary && tail.eq_ignore_ascii_case(domain))
}

/// Whether a wildcard could stand for a name inside `domain`.
fn wildcard_reaches(name: &str, domain: &str) -> bool {
    let parents = name.split_once('.').zip(domain.trim_start_matches('.').split_once('.'));
    name.starts_with('*') && parents.is_some_and(|((_, name), (_, domain))| is_within(name, domain))
}

fn is_domain(text: &str) -> bool {
    text.is_empty() || text.split('.').all(|label| !label.is_empty() && label.bytes().all(|b| b.is_ascii_graphic()))
}

/// The local part and host of an address without quoting.
fn mailbox(address: &str) -> Option<(&str, &str)> {
    let atom = |part: &str| !part.is_empty() && part.bytes().all(|b| b.is_ascii_alphanumeric() || is_atom_mark(b));
    address.split_once('@').filter(|(local, host)| local.split('.').all(atom) && is_domain(host) && !host.contains('@'))
}

fn is_atom_mark(byte: u8) -> bool {
    b"!#$%&'*+-/=?^_`{|}~".contains(&byte)
}
