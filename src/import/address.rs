//! Hosts, ports, networks and server names, as both tools write them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use super::HostEnvironment;
use super::directive::Directive;
use super::source::{ImportError, unrendered};
use crate::config::Host;

/// The widest range of ports that is spelled out as addresses.
const MAX_PORT_RANGE: u16 = 256;

/// Reads a backend's host: an address, with or without brackets, or a name.
pub(crate) fn host(at: &Directive, text: &str) -> Result<Host, ImportError> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    match bare.parse() {
        Ok(ip) => Ok(Host::Ip(ip)),
        Err(_) if is_name(text) => Ok(Host::Name(text.trim_end_matches('.').to_ascii_lowercase())),
        Err(_) => Err(invalid(at, text, "a host name or an address")),
    }
}

pub(crate) fn port(at: &Directive, text: &str) -> Result<u16, ImportError> {
    let digits = text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|port| digits && *port != 0).ok_or_else(|| invalid(at, text, "a port"))
}

/// The sockets that listening on `host` and `ports` (one, or `LOW-HIGH`) opens. `dual` says whether `::` takes
/// IPv4 too; apilb lists the two families apart.
pub(crate) fn sockets(
    at: &Directive,
    name: &str,
    ports: &str,
    dual: bool,
    machine: HostEnvironment,
) -> Result<Vec<SocketAddr>, ImportError> {
    let (low, high) = ports.split_once('-').unwrap_or((ports, ports));
    let (low, high) = (port(at, low)?, port(at, high)?);
    if high < low || high - low >= MAX_PORT_RANGE {
        return Err(at.error(format!("`{ports}` is not a range of 1 to {MAX_PORT_RANGE} ports")));
    }
    let ips = match name {
        "" | "*" => vec![Ipv4Addr::UNSPECIFIED.into()],
        "localhost" => vec![Ipv4Addr::LOCALHOST.into()],
        _ => match host(at, name)? {
            Host::Ip(ip) if dual && ip == Ipv6Addr::UNSPECIFIED => vec![Ipv4Addr::UNSPECIFIED.into(), ip],
            Host::Ip(ip) => vec![ip],
            Host::Name(name) => (machine.resolve)(&name),
        },
    };
    if ips.is_empty() {
        return Err(at.error(format!("`{name}` does not resolve here, and apilb listens on addresses; write one")));
    }
    Ok(ips.into_iter().flat_map(|ip| (low..=high).map(move |port| SocketAddr::new(ip, port))).collect())
}

/// Reads a network in CIDR notation, or one address.
pub(crate) fn network(text: &str) -> Option<IpNet> {
    text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from)).map(|net: IpNet| net.trunc())
}

/// `text` as a name that apilb can route by: exact, or with a leading `*.`.
pub(crate) fn server_name(text: &str) -> Option<String> {
    is_name(text.strip_prefix("*.").unwrap_or(text)).then(|| text.trim_end_matches('.').to_ascii_lowercase())
}

/// The server name that a regular expression stands for, where it is only `^name$` or `\.suffix$`.
pub(crate) fn server_name_of_regex(regex: &str) -> Option<String> {
    let body = regex.strip_suffix('$')?;
    let unanchored = body.strip_prefix('^').unwrap_or(body);
    let any_label = [".*", ".+", "[^.]+", "[^.]*", r"[^\.]+", r"[^\.]*"]
        .iter()
        .find_map(|any| unanchored.strip_prefix(any).or_else(|| unanchored.strip_prefix(&format!("({any})"))));
    let name = match any_label.unwrap_or(body) {
        suffix if suffix.starts_with("\\.") => format!("*{suffix}"),
        _ => body.strip_prefix('^')?.to_owned(),
    };
    server_name(&name.replace("\\.", "."))
}

fn is_name(text: &str) -> bool {
    let text = text.strip_suffix('.').unwrap_or(text);
    let label = |label: &str| {
        (1..=63).contains(&label.len())
            && !label.starts_with('-')
            && !label.ends_with('-')
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let numeric = text.rsplit('.').next().is_some_and(|last| last.bytes().all(|byte| byte.is_ascii_digit()));
    text.len() <= 253 && text.split('.').all(label) && !numeric
}

fn invalid(at: &Directive, text: &str, wanted: &str) -> ImportError {
    if text.contains(['$', '<', '>', '{', '%']) {
        at.error(unrendered(text))
    } else {
        at.error(format!("`{}` has `{text}` where {wanted} belongs", at.name))
    }
}

/// Both tools can list one address beside the wildcard that includes it; apilb needs only the wildcard.
pub(crate) fn drop_covered(addresses: &mut Vec<SocketAddr>) {
    let wildcards: Vec<_> = addresses.iter().copied().filter(|address| address.ip().is_unspecified()).collect();
    addresses.retain(|address| !wildcards.iter().any(|wide| includes(*wide, *address)));
}

/// Whether `wide` is a wildcard, and `address` one of those that it stands for.
pub(crate) fn includes(wide: SocketAddr, address: SocketAddr) -> bool {
    let alike = wide.port() == address.port() && wide.is_ipv4() == address.is_ipv4();
    alike && wide.ip().is_unspecified() && !address.ip().is_unspecified()
}
